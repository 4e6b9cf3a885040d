"""`grid_sample` in two and three dimensions, and its gradients."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from braze.dialects.ops.tensor import coordinates
from braze.dialects.types import DType
from braze.frontend.importer.addressing import INDEX_VALUES, gather, scatter
from braze.frontend.importer.builder import Builder, Operand, Tensor, decline_if
from braze.frontend.importer.registry import rule
from braze.frontend.importer.rules.views import stacked

LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)
# Keys' parameter of the cubic kernel.
A = -0.75


class Tap(NamedTuple):
    """A neighbour of each point along one side. `slope` is the weight's, by the grid's coordinate."""

    place: Tensor
    inside: Tensor
    weight: Operand
    slope: Operand


class Side(NamedTuple):
    size: Tensor
    padding: int
    corners: bool
    # Eager rounds each step towards a coordinate to this type.
    dtype: DType

    def rounded(self, x: Tensor) -> Tensor:
        return x.to(self.dtype)

    def position(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """In pixels, and its slope."""
        span = self.rounded(self.size - 1 if self.corners else self.size)
        scaled = self.rounded(self.rounded(x + 1) * span)
        return self.rounded(scaled if self.corners else scaled - 1) * 0.5, span * 0.5

    def padded(self, x: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        if self.padding == ZEROS:
            return x, slope
        if self.padding == REFLECTION:
            low, span = (0, self.size - 1) if self.corners else (-0.5, self.size)
            distance = self.rounded(x - low)
            rest = abs(distance).apply("rem", span * 2)
            returns = rest >= span
            x = self.rounded(self.rounded(returns.where(span * 2 - rest, rest)) + low)
            slope = returns.ne(distance < 0).where(-slope, slope)
        last = self.size - 1
        return (x > 0).where(x.apply("min", last), 0), ((x > 0) & (x < last)).where(slope, 0)

    def tap(self, place: Tensor, weight: Operand, slope: Operand) -> Tap:
        inside = (place >= 0) & (place < self.size)
        return Tap(inside.where(place, 0).to(DType.I32), inside, weight, slope)

    def taps(self, coordinate: Tensor, mode: int) -> list[Tap]:
        x, slope = self.position(coordinate)
        x, slope = (x, slope) if mode == CUBIC else self.padded(x, slope)
        if mode == NEAREST:
            return [self.tap(x.apply("round"), 1, 0)]
        start = x.apply("floor")
        t = self.rounded(x - start)
        if mode == LINEAR:
            return [self.tap(start, self.rounded(1 - t), -slope), self.tap(start + 1, t, slope)]
        near = [(((A + 2) * d - (A + 3)) * d * d + 1, (3 * (A + 2) * d - 2 * (A + 3)) * d) for d in (t, 1 - t)]
        far = [(((A * d - 5 * A) * d + 8 * A) * d - 4 * A, (3 * A * d - 10 * A) * d + 8 * A) for d in (t + 1, 2 - t)]
        return [
            self.tap(self.padded(start + step, slope)[0], weight, rate * (slope if step < 1 else -slope))
            for step, (weight, rate) in enumerate([far[0], *near, far[1]], -1)
        ]


def _corners(b: Builder, x: Tensor, grid: Tensor, settings: Sequence[Any], dtype: DType, rank: int) -> Iterator[Any]:
    """Each neighbour of the points, as a tap for each side.

    They have the shape of the samples, and then sizes of 1 up to `rank`. With no view on the way to their readers, and
    a rank of its own for each kernel, none is stored.
    """
    (mode, padding, corners, *_), sides, (batch, _, *point) = settings, x.rank - 2, coordinates(x.rank)
    # In a narrow type, eager's cubic weights are mostly its rounding.
    decline_if(not x.dtype.is_float or 0 in x.shape or (mode == CUBIC and (sides != 2 or dtype is not dtype.wide)))
    shape, taps = [grid.shape[0], x.shape[1], *grid.shape[1:-1], *[1] * (rank - x.rank)], []
    for at, size in enumerate(x.shape[2:]):
        coordinate = b.view(grid, shape, [batch, *point, sides - 1 - at])
        taps.append(Side(b.constant(size, dtype.wide), padding, corners, dtype).taps(coordinate, mode))
    return itertools.product(*taps)


def _product(factors: Any) -> Any:
    return functools.reduce(operator.mul, factors)


def _inside(corner: Sequence[Tap]) -> Tensor:
    return functools.reduce(operator.and_, (tap.inside for tap in corner))


def _pixels(b: Builder, x: Tensor, corner: Sequence[Tap]) -> Tensor:
    return gather(b, x, [tap.place for tap in corner], [*coordinates(2), *INDEX_VALUES[: len(corner)]], x.shape[2:])


def _term(b: Builder, corner: Sequence[Tap], value: Tensor, factor: Any) -> Tensor:
    """A point that is not finite has no neighbours. A CPU's kernel for images then gives NaN, and the others 0."""
    keeps_nan = len(corner) == 2 and not b.on_gpu
    return _inside(corner).where(value, 0) * factor if keeps_nan else _inside(corner).where(value * factor, 0)


@rule("grid_sampler_2d.default grid_sampler_3d.default")
def _sample(b: Builder, x: Tensor, grid: Tensor, *settings: Any) -> Tensor:
    # A GPU computes in the wide type, though not for the gradients. A CPU rounds at every step.
    dtype = x.dtype.wide if b.on_gpu else x.dtype

    def term(corner: Sequence[Tap]) -> Tensor:
        weight = b.constant(_product(tap.weight for tap in corner), dtype, b.out.shape)
        return _term(b, corner, _pixels(b, x, corner), weight).to(dtype)

    return functools.reduce(
        lambda total, new: (total + new).to(dtype), map(term, _corners(b, x, grid, settings, dtype, x.rank))
    )


def _image_gradient(b: Builder, grad: Tensor, x: Tensor, corners: list[Sequence[Tap]]) -> Tensor:
    """The neighbours lie along one more dimension, so that one kernel writes them all."""
    grad, sides = b.reshape(grad, [*grad.shape, 1, 1]), x.rank - 2
    shares = stacked(b, [_inside(c).where(grad * _product(tap.weight for tap in c), 0) for c in corners], x.rank)
    places = [stacked(b, [corner[side].place for corner in corners], x.rank) for side in range(sides)]
    index = [*coordinates(2), *INDEX_VALUES[:sides]]
    return scatter(b, b.constant(0, x.dtype.wide, x.shape), shares, places, index, x.shape[2:], "sum")


def _grid_gradient(b: Builder, grad: Tensor, x: Tensor, corners: list[Sequence[Tap]]) -> Tensor:
    def slope(side: int) -> Tensor:
        factors = (_product(tap.slope if at == side else tap.weight for at, tap in enumerate(c)) for c in corners)
        terms = (_term(b, c, _pixels(b, x, c), factor) for c, factor in zip(corners, factors, strict=True))
        return functools.reduce(operator.add, terms)

    slopes = stacked(b, [slope(side) for side in reversed(range(x.rank - 2))], x.rank)
    return b.reduce("sum", slopes * b.reshape(grad, [*grad.shape, 1]), [1], keep=False)


@rule("grid_sampler_2d_backward.default grid_sampler_3d_backward.default")
def _sample_backward(b: Builder, grad: Tensor, x: Tensor, grid: Tensor, *settings: Any) -> list[Tensor]:
    b.require_gpu_or_few(grad.type.numel)
    read, written = (list(_corners(b, x, grid, settings, x.dtype, x.rank + more)) for more in (1, 2))
    by_grid = b.constant(0, grid.dtype) if settings[0] == NEAREST else _grid_gradient(b, grad, x, read)
    return [_image_gradient(b, grad, x, written), by_grid]
