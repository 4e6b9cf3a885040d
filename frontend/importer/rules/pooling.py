"""Pooling, as a reduction over a view with one more dimension for each side of the window.

The backward ops have the same form, over the windows that cover each input, so they need no atomics.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.ops.tensor import coordinates
from braze.dialects.types import DType, contiguous_strides
from braze.frontend.importer.addressing import INDEX_VALUES, gather
from braze.frontend.importer.builder import Builder, Operand, Tensor, decline_if, unravel
from braze.frontend.importer.registry import rule
from braze.frontend.importer.rules.views import pad


class Window(NamedTuple):
    """One side of the window."""

    size: int
    stride: int
    padding: int
    dilation: int

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def overlap(self) -> int:
        """The most windows that cover one input."""
        return expr.ceil_divide(self.span, self.stride)


def windows_of(sides: int, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1) -> list[Window]:
    def each(setting: Any) -> list[Any]:
        listed = list(setting) if isinstance(setting, list | tuple) else [setting]
        decline_if(not all(isinstance(item, int) for item in listed))
        return listed * (sides // len(listed))

    return list(map(Window, each(size), each(stride or size), each(padding), each(dilation)))


class Space:
    """The coordinates of a tensor of `shape` with window dimensions appended."""

    def __init__(self, shape: Sequence[Size], extents: Sequence[Size]) -> None:
        self.shape = (*shape, *extents)
        self.batch = len(shape) - len(extents)
        self.window_dims = range(len(shape), len(self.shape))
        d = coordinates(len(self.shape))
        self.leading, self.places, self.steps = d[: self.batch], d[self.batch : len(shape)], d[len(shape) :]

    def read(self, b: Builder, x: Tensor, places: Sequence[Size]) -> Tensor:
        return b.view(x, self.shape, [*self.leading, *places])

    def iota(self, b: Builder, value: Size) -> Tensor:
        names = expr.symbols(value)
        return b.iota([size if f"d{dim}" in names else 1 for dim, size in enumerate(self.shape)], value).to(DType.I32)

    def total(self, b: Builder, x: Tensor) -> Tensor:
        return b.reduce("sum", x, self.window_dims, keep=False)


def _unfold(b: Builder, x: Tensor, windows: list[Window], filler: Operand) -> tuple[Space, Tensor]:
    space = Space(b.out.shape, [w.size for w in windows])
    reach = [(count - 1) * w.stride + w.span for count, w in zip(b.out.shape[space.batch :], windows, strict=True)]
    if any(w.padding for w in windows) or not _fits(b, reach, x.shape[space.batch :]):
        # Large enough for the whole input, so that nothing is cropped.
        sizes = zip(reach, x.shape[space.batch :], windows, strict=True)
        shape = [*x.shape[: space.batch], *(b.facts.simplify(expr.maximum(r, n + w.padding)) for r, n, w in sizes)]
        x = pad(b, x, shape, [0] * space.batch + [w.padding for w in windows], filler)
    places = [at * w.stride + step * w.dilation for at, step, w in zip(space.places, space.steps, windows, strict=True)]
    return space, space.read(b, x, places)


def _fits(b: Builder, needed: Sequence[Size], available: Sequence[Size]) -> bool:
    return all(b.facts.nonnegative(room - need) for need, room in zip(needed, available, strict=True))


def _max_pool(
    sides: int, b: Builder, x: Tensor, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, *_: Any
) -> tuple[Tensor, Tensor]:
    windows = windows_of(sides, size, stride, padding, dilation)
    space, values = _unfold(b, x, windows, -math.inf if x.dtype.is_float else x.dtype.limits[0])
    winner = b.reduce("argmax", values, space.window_dims, keep=False).to(DType.I32)
    position: Any = None
    for at, w in enumerate(windows):
        later = math.prod(other.size for other in windows[at + 1 :])
        step = winner.apply("truncdiv", later).apply("rem", w.size)
        start = b.positions(b.out.shape, space.batch + at).to(DType.I32) * w.stride - w.padding
        place = start + step * w.dilation
        if w.padding:
            # The padding wins only a window whose values are all the least; eager names the first real one.
            place = (place < 0).where((place + w.padding * w.dilation).apply("rem", w.dilation), place)
        place = place.to(DType.I64)
        position = place if position is None else position * x.shape[space.batch + at] + place
    return b.reduce("max", values, space.window_dims, keep=False), position


def _covering(b: Builder, pooled: Sequence[Tensor], windows: list[Window]) -> tuple[Space, list[Tensor], list[Size]]:
    """For each input, the values of the windows that may cover it, and its distance from each window's start."""
    space = Space(b.out.shape, [w.overlap for w in windows])
    sizes = zip(b.out.shape[space.batch :], pooled[0].shape[space.batch :], windows, strict=True)
    reach = [
        b.facts.simplify(expr.maximum((n - 1 + w.padding) // w.stride + 1, m) + w.overlap - 1) for n, m, w in sizes
    ]
    before = [0] * space.batch + [w.overlap - 1 for w in windows]
    sides = list(zip(space.places, space.steps, windows, strict=True))
    places = [(at + w.padding) // w.stride + step for at, step, w in sides]
    distances = [(at + w.padding) % w.stride + (w.overlap - 1 - step) * w.stride for at, step, w in sides]
    padded = [pad(b, x, [*x.shape[: space.batch], *reach], before, 0) for x in pooled]
    return space, [space.read(b, x, places) for x in padded], distances


def _max_pool_backward(sides: int, b: Builder, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    *geometry, _, positions = settings
    space, (grads, winners), _ = _covering(b, [grad, positions], windows_of(sides, *geometry))
    own: Size = 0
    for at, size in zip(space.places, x.shape[space.batch :], strict=True):
        own = own * size + at
    return space.total(b, winners.to(DType.I32).eq(space.iota(b, own)).where(grads, 0))


def _divisor(
    b: Builder,
    pooled: Sequence[Size],
    whole: Sequence[Size],
    windows: list[Window],
    ceil_mode: bool = False,
    with_padding: bool = True,
    override: Any = None,
) -> Operand:
    if override:
        return int(override)
    if not ceil_mode and (with_padding or not any(w.padding for w in windows)):
        return math.prod(w.size for w in windows)
    area: Size = 1
    for at, size, w in zip(coordinates(len(windows)), whole[-len(windows) :], windows, strict=True):
        margin, start = w.padding if with_padding else 0, at * w.stride - w.padding
        area = area * (expr.minimum(start + w.size, size + margin) - expr.maximum(start, -margin))
    return b.iota(pooled[-len(windows) :], area)


def _average_pool(sides: int, b: Builder, x: Tensor, *settings: Any) -> Tensor:
    windows = windows_of(sides, *settings[:3])
    space, values = _unfold(b, x, windows, 0)
    total = space.total(b, values)
    divisor = b.constant(_divisor(b, b.out.shape, x.shape, windows, *settings[3:]), total.dtype, b.out.shape)
    return total / divisor if x.dtype.is_float else total.apply("truncdiv", divisor)


def _average_pool_backward(sides: int, b: Builder, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    windows = windows_of(sides, *settings[:3])
    space, (shares,), distances = _covering(
        b, [grad / _divisor(b, grad.shape, x.shape, windows, *settings[3:])], windows
    )
    for distance, w in zip(distances, windows, strict=True):
        if w.size % w.stride:
            shares = (space.iota(b, distance) < w.size).where(shares, 0)
    return space.total(b, shares)


def _bounds(at: Size, count: Size, size: Size) -> tuple[Size, Size]:
    """Where the adaptive window `at` of `count` starts and ends, among `size` elements."""
    return at * size // count, expr.ceil_divide((at + 1) * size, count)


def _adaptive_windows(b: Builder, x: Tensor, sides: int) -> tuple[Space, list[Size], list[Size]]:
    """The places in `x` of each window, and what is positive inside it. A short one repeats its last place."""
    pairs = list(zip(b.out.shape[-sides:], x.shape[-sides:], strict=True))
    even = [expr.exact_quotient(size, count) for count, size in pairs]
    extents = [whole or expr.ceil_divide(size, count) + 1 for whole, (count, size) in zip(even, pairs, strict=True)]
    space = Space(b.out.shape, extents)
    places, margins = [], []
    for at, step, whole, (count, size) in zip(space.places, space.steps, even, pairs, strict=True):
        start, end = _bounds(at, count, size)
        places.append(at * whole + step if whole else expr.minimum(start + step, expr.minimum(end, size) - 1))
        margins += [] if whole else [end - start - step]
    return space, places, margins


def _adaptive_sum(b: Builder, x: Tensor, sides: int, winners: Tensor | None = None) -> Tensor:
    """With `winners`, of the elements that name the result's own position."""
    space, places, margins = _adaptive_windows(b, x, sides)
    values = space.read(b, x, places)
    if winners is not None:
        own = expr.dot(space.places, contiguous_strides(b.out.shape[-sides:]))
        values = space.read(b, winners, places).to(DType.I32).eq(space.iota(b, own)).where(values, 0)
    for margin in margins:
        values = (space.iota(b, margin) > 0).where(values, 0)
    return space.total(b, values)


def _adaptive_max_pool(sides: int, b: Builder, x: Tensor, _: Any) -> tuple[Tensor, Tensor]:
    decline_if(0 in b.out.shape)
    space, places, _ = _adaptive_windows(b, x, sides)
    values, extents = space.read(b, x, places), space.shape[-sides:]
    winner = b.reduce("argmax", values, space.window_dims, keep=False)
    positions = b.iota(space.shape, expr.dot(places, contiguous_strides(x.shape[-sides:])))
    index = [*coordinates(x.rank), *unravel(INDEX_VALUES[0], extents)]
    return b.reduce("max", values, space.window_dims, False), gather(
        b, positions, [winner], index, [expr.product(extents)]
    )


def _adaptive_max_pool_backward(sides: int, b: Builder, grad: Tensor, x: Tensor, winners: Tensor) -> Tensor:
    decline_if(0 in grad.shape)
    return _adaptive_sum(b, grad, sides, winners)


def _adaptive_area(b: Builder, pooled: Sequence[Size], whole: Sequence[Size], sides: int) -> Operand:
    area: Size = 1
    for at, count, size in zip(coordinates(sides), pooled[-sides:], whole[-sides:], strict=True):
        start, end = _bounds(at, count, size)
        area = area * (expr.exact_quotient(size, count) or end - start)
    return area if isinstance(area, int) else b.iota(pooled[-sides:], area)


def _adaptive_pool(sides: int, b: Builder, x: Tensor, _: Any) -> Tensor:
    decline_if(not x.dtype.is_float)
    return _adaptive_sum(b, x, sides) / _adaptive_area(b, b.out.shape, x.shape, sides)


def _adaptive_pool_backward(sides: int, b: Builder, grad: Tensor, x: Tensor) -> Tensor:
    # The windows that cover an input are that input's own window, with the two sizes exchanged.
    return _adaptive_sum(b, grad / _adaptive_area(b, grad.shape, x.shape, sides), sides)


for _sides in (2, 3):
    rule(f"max_pool{_sides}d_with_indices")(functools.partial(_max_pool, _sides))
    rule(f"max_pool{_sides}d_with_indices_backward")(functools.partial(_max_pool_backward, _sides))
    rule(f"avg_pool{_sides}d")(functools.partial(_average_pool, _sides))
    rule(f"avg_pool{_sides}d_backward")(functools.partial(_average_pool_backward, _sides))
    rule(f"_adaptive_avg_pool{_sides}d")(functools.partial(_adaptive_pool, _sides))
    rule(f"_adaptive_avg_pool{_sides}d_backward")(functools.partial(_adaptive_pool_backward, _sides))
    rule(f"adaptive_max_pool{_sides}d")(functools.partial(_adaptive_max_pool, _sides))
    rule(f"adaptive_max_pool{_sides}d_backward")(functools.partial(_adaptive_max_pool_backward, _sides))
