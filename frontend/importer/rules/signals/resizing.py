"""Antialiased resizing: one side after the other, each output a weighted sum of a window of inputs.

The gradient is the same sum with the two exchanged, so it needs no atomics.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from braze.dialects.ops.tensor import coordinates
from braze.dialects.types import DType
from braze.frontend.importer.addressing import INDEX_VALUES, gather, take_along
from braze.frontend.importer.builder import Builder, Tensor, decline_if
from braze.frontend.importer.registry import rule
from braze.frontend.importer.rules.views import replaced

# Keys' parameter of the cubic kernel.
A = -0.5


def _linear(d: Tensor) -> Tensor:
    return (1 - d).apply("max", 0)


def _cubic(d: Tensor) -> Tensor:
    return (d < 1).where(((A + 2) * d - (A + 3)) * d * d + 1, (d < 2).where((((d - 5) * d + 8) * d - 4) * A, 0))


class Stretching(NamedTuple):
    """One side. `scale` is the inputs to an output, and the kernel reaches `radius` of whichever are wider."""

    b: Builder
    kernel: Callable[[Tensor], Tensor]
    radius: int
    inputs: int
    outputs: int
    scale: float
    dtype: DType

    @property
    def reach(self) -> float:
        return self.radius * max(self.scale, 1)

    def _window(self, first: Tensor, length: float) -> Tensor:
        return first.apply("floor").apply("max", 0) + self.b.positions([math.ceil(length) + 1], 0).to(self.dtype)

    def _weights(self, output: Tensor, input: Tensor) -> tuple[Tensor, Tensor]:
        """Whether the output's window has the input, and its weight there."""
        center = (output + 0.5) * self.scale
        first, end = ((center + side + 0.5).apply("trunc") for side in (-self.reach, self.reach))
        inside = (input >= first) & (input < end) & (input < self.inputs) & (output < self.outputs)
        return inside, inside.where(self.kernel(abs((input - center + 0.5) * (1 / max(self.scale, 1)))), 0)

    def table(self, backward: bool) -> tuple[Tensor, Tensor, Tensor]:
        """A row for each element of the result: the places that it reads, whether each counts, and their weights."""
        b = self.b
        output, input = (b.positions([size, 1], 0).to(self.dtype) for size in (self.outputs, self.inputs))
        places = self._window((output + 0.5) * self.scale - self.reach + 0.5, 2 * self.reach)
        inside, weights = self._weights(output, places)
        totals = b.reduce("sum", weights, [1])
        if backward:
            span = min(2 * self.reach / self.scale, self.outputs) if self.scale else self.outputs
            places = self._window((input + 0.5 - self.reach) / self.scale - 0.5 if self.scale else input * 0, span + 1)
            inside, weights = self._weights(places, input)
        places = inside.where(places, 0).to(DType.I32)
        totals = take_along(b, totals, 0, places) if backward else totals
        return places, inside, totals.eq(0).where(weights, weights / totals)


def _resize(kernel: Any, radius: int, backward: bool, b: Builder, x: Tensor, _: Any, *settings: Any) -> Tensor:
    corners, *scales = (*settings[backward:], None, None)
    sizes: list[Any] = [*x.shape[2:], *b.out.shape[2:], *scales[:2]]
    decline_if(not x.dtype.is_float or 0 in x.shape or not all(isinstance(n, int | float | None) for n in sizes))
    # Gathering along a row is the slower pass, so it gets the fewer rows.
    for dim in (2, 3) if sizes[2] < sizes[0] else (3, 2):
        old, new, given = sizes[dim - 2 :: 2]
        inputs, outputs = (new, old) if backward else (old, new)
        # Eager's kernels disagree on whether such a side is resampled.
        decline_if(inputs == outputs and given not in (None, 1) and not corners)
        if inputs == outputs and not b.on_gpu:
            continue
        scale = (
            (inputs - 1) / max(outputs - 1, 1) * (outputs > 1) if corners else 1 / given if given else inputs / outputs
        )
        table = Stretching(b, kernel, radius, inputs, outputs, scale, x.dtype.wide).table(backward)
        d, shape = coordinates(5), [*replaced(x.shape, dim, new), table[0].shape[1]]
        places, inside, weights = (b.view(each, shape, [d[dim], d[4]]) for each in table)
        values = gather(b, x, [places], replaced(d[:4], dim, INDEX_VALUES[0]), [old])
        x = b.reduce("sum", inside.where(values * weights, 0), [4], keep=False)
    return x


for _name, _kernel, _radius in (("bilinear", _linear, 1), ("bicubic", _cubic, 2)):
    rule(f"_upsample_{_name}2d_aa.default")(functools.partial(_resize, _kernel, _radius, False))
    rule(f"_upsample_{_name}2d_aa_backward.default")(functools.partial(_resize, _kernel, _radius, True))
