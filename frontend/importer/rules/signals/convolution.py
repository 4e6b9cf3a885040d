"""Depthwise and other small convolutions, as a sum of shifted views, which fuses with the work on both sides.

Tensor cores gain nothing where an output has so few terms. Every other convolution stays with the library.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Graph

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.ops.tensor import coordinates
from braze.frontend.compat.internals import size_hint
from braze.frontend.fx.refusals import is_refused
from braze.frontend.fx.traced import examples
from braze.frontend.importer.builder import FEW_ON_A_CPU, Builder, Tensor, decline_if
from braze.frontend.importer.registry import RULES, Rule, rule
from braze.frontend.importer.rules.pointwise import constant_of
from braze.frontend.importer.rules.pooling import Window, windows_of
from braze.frontend.importer.rules.views import stacked

aten = torch.ops.aten

# The most weights that one group of channels may have.
MOST_WEIGHTS = 9
# On a GPU, the sums for the gradients of more weights than this do not fit in registers.
MOST_TRAINED = 4
# On a CPU, shorter rows or strides waste lanes: 7 x 7 images take 1.8 times as long as with the library.
LEAST_ROW = 16


def _is_small(x: Sequence[int], weight: Sequence[Any], settings: Sequence[Any], on_gpu: bool) -> bool:
    """`x` has the sizes that were traced, and `settings` are the op's from `stride` on."""
    stride, padding, dilation, transposed, _, groups, *_ = settings
    is_static = all(isinstance(size, int) for size in (*weight, *stride, *padding, *dilation, groups))
    if transposed or 0 in x or not is_static:
        return False
    fills_vectors = on_gpu or (x[-1] >= LEAST_ROW and stride[-1] == 1) or math.prod(x) <= FEW_ON_A_CPU
    return bool(fills_vectors and 0 < math.prod(weight) // groups <= MOST_WEIGHTS)


class Filter(NamedTuple):
    """`inputs` and `outputs` count the channels of one group."""

    weight: Tensor
    windows: list[Window]
    inputs: int
    outputs: int

    @staticmethod
    def of(x: Tensor, weight: Tensor, settings: Sequence[Any]) -> "Filter":
        b, sizes = x.builder, cast(tuple[int, ...], weight.shape)
        decline_if(not x.dtype.is_float or not _is_small(list(map(b.hint, x.shape)), sizes, settings, b.on_gpu))
        return Filter(weight, windows_of(x.rank - 2, sizes[2:], *settings[:3]), sizes[1], sizes[0] // settings[5])

    def taps(self, channels: int) -> Iterator[tuple[int, ...]]:
        """A channel within the group, and a step along each side."""
        return itertools.product(range(channels), *(range(w.size) for w in self.windows))

    def weights(self, channels: Size, index: Sequence[Size]) -> Tensor:
        return self.weight.builder.view(self.weight, [1, channels, *[1] * len(self.windows)], index)

    def operands(self, x: Tensor, shape: Sequence[Size]) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        """For each tap, the element that it takes for each element of a result of `shape`."""
        b, (batch, channel, *places), windows = x.builder, coordinates(x.rank), self.windows
        sizes = [size + 2 * w.padding + w.span - 1 for size, w in zip(x.shape[2:], windows, strict=True)]
        index = [at * w.stride + w.span - 1 for at, w in zip(places, windows, strict=True)]
        zeros = b.constant(0, x.dtype, [*x.shape[:2], *sizes]).value
        for within, *steps in self.taps(self.inputs):
            starts = [w.padding + w.span - 1 - step * w.dilation for step, w in zip(steps, windows, strict=True)]
            # Each tap of each op pads for itself, since a padded tensor with several readers would be stored.
            moved = b.append("braze.insert", [zeros, x.value], [zeros.type], {"starts": (0, 0, *starts)}).result
            source = channel // self.outputs * self.inputs + within
            yield (within, *steps), b.view(Tensor(b, moved), shape, [batch, source, *index])


def _dot(pairs: Iterator[tuple[Tensor, Tensor]]) -> Tensor:
    x, weight = next(pairs)
    return functools.reduce(lambda total, pair: pair[0].apply("fma", pair[1], total), pairs, x * weight)


@rule("convolution.default", fusible=False)
def _convolve(b: Builder, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    filter, shape = Filter.of(x, weight, settings), b.out.shape
    channel = coordinates(x.rank)[1]
    total = _dot((each, filter.weights(shape[1], [channel, *tap])) for tap, each in filter.operands(x, shape))
    return total if bias is None else total + b.reshape(bias, [shape[1], *[1] * (x.rank - 2)])


def _without_zeros(b: Builder, grad: Tensor) -> Tensor:
    """A causal convolution's result is cut at its end, and so its gradient is padded there."""
    op = grad.value.op
    if op is None or op.name != "braze.insert" or "steps" in op.attrs or any(at != 0 for at in op.attrs["starts"]):
        return grad
    base, piece = (Tensor(b, value) for value in op.operands)
    return piece if constant_of(base) == 0 and piece.shape[:2] == grad.shape[:2] else grad


def _input_gradient(b: Builder, grad: Tensor, filter: Filter, shape: Sequence[Size]) -> Tensor:
    """Each tap's gradients, spread out to where the tap read."""
    (batch, channel, *places), windows = coordinates(grad.rank), filter.windows
    padded = [size + 2 * w.padding for size, w in zip(shape[2:], windows, strict=True)]
    zeros = b.constant(0, grad.dtype, [*grad.shape[:2], *padded])
    index = [at + w.padding for at, w in zip(places, windows, strict=True)]

    def pairs() -> Iterator[tuple[Tensor, Tensor]]:
        for within, *steps in filter.taps(filter.outputs):
            output = channel // filter.inputs * filter.outputs + within
            starts = [step * w.dilation for step, w in zip(steps, windows, strict=True)]
            spread = b.insert(zeros, grad, [0, 0, *starts], [1, 1, *(w.stride for w in windows)])
            weights = filter.weights(shape[1], [output, expr.remainder(channel, filter.inputs), *steps])
            yield b.view(spread, shape, [batch, output, *index]), weights

    return _dot(pairs())


def _convolve_backward(b: Builder, grad: Tensor, x: Tensor, weight: Tensor, _: Any, *settings: Any) -> list[Any]:
    filter, others = Filter.of(x, weight, settings), [0, *range(2, x.rank)]
    grad = _without_zeros(b, grad)

    def total(terms: Tensor) -> Tensor:
        return b.reduce("sum", terms, others, keep=False)

    taps = [b.reshape(total(grad * each), [grad.shape[1], 1]) for _, each in filter.operands(x, grad.shape)]
    return [_input_gradient(b, grad, filter, x.shape), b.reshape(stacked(b, taps, 1), weight.shape), total(grad)]


def small_convolution(*args: Any) -> Any:
    return aten.convolution.default(*args)


def small_convolution_backward(*args: Any) -> Any:
    return aten.convolution_backward.default(*args)


RULES[small_convolution] = Rule(_convolve, cheap=True)
RULES[small_convolution_backward] = Rule(_convolve_backward)


def rename_small_convolutions(graph: Graph) -> None:
    """For the partitioner, which goes by an op's name. These are cheap to compute again, and fuse."""
    if aten.convolution.default not in RULES:
        return
    renamed = set()
    for node in graph.nodes:
        if node.target not in (aten.convolution.default, aten.convolution_backward.default):
            continue
        is_forward = node.target is aten.convolution.default
        x, weight, _, *settings = node.args[not is_forward :]
        image, taps = examples([x, weight])
        traced = list(map(size_hint, image.shape))
        if not image.is_floating_point() or not _is_small(traced, taps.shape, settings, image.is_cuda):
            continue
        fits_registers = image.is_cpu or taps.numel() // settings[5] <= MOST_TRAINED
        if is_forward and not is_refused(node):
            node.target = small_convolution
            renamed.add((x, weight))
        # Eager takes the gradient of whatever it has convolved.
        elif not is_forward and (x, weight) in renamed and fits_registers:
            node.target = small_convolution_backward
