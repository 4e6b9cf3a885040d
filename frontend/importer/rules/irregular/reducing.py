"""Scatters that take a mean, a maximum or a minimum, and histograms."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from braze.dialects.types import DType
from braze.frontend.importer.builder import Builder, Operand, Tensor, decline_if
from braze.frontend.importer.registry import rule
from braze.frontend.importer.rules.indexing import scatter_along, scatter_slices
from braze.frontend.importer.rules.irregular.keys import key_of, number_of
from braze.frontend.importer.rules.pointwise import floor_divide
from braze.runtime.signatures.dtypes import TORCH_DTYPES

# Takes a base, the values, and how they combine.
Scatter = Callable[[Tensor, Operand, "str | None"], Tensor]

# A histogram compares each element with each bin if there are few bins, or few such pairs. Otherwise it counts with
# atomics, which wait for each other: ATen's own are in shared memory, and win on more elements.
FEW_BINS, FEW_PAIRS, FEW_ELEMENTS = 8, 1 << 23, 1 << 16


def _extremum(b: Builder, scatter: Scatter, x: Tensor, values: Tensor, kind: str, include_self: bool) -> Tensor:
    base, keys = (key_of(b, each, nan_is_greatest=kind == "max") for each in (x, values))
    nothing = base.dtype.limits[kind == "min"]
    if include_self:
        return number_of(b, scatter(base, keys, kind), x.dtype)
    if base.dtype is x.dtype:
        return scatter(scatter(base, nothing, None), keys, kind)
    # No number has that key.
    found = scatter(b.constant(nothing, base.dtype, x.shape), keys, kind)
    return found.eq(nothing).where(x, number_of(b, found, x.dtype))


def _reduced(
    write: Callable[..., Tensor],
    b: Builder,
    x: Tensor,
    dim: int,
    indices: Tensor,
    values: Tensor,
    reduce: str,
    include_self: bool = True,
) -> Tensor:
    def scatter(base: Tensor, written: Operand, combine: str | None) -> Tensor:
        return write(b, base, dim, indices, written, combine=combine)

    decline_if(reduce not in ("sum", "mean", "amax", "amin") or x.dtype is DType.BOOL)
    if reduce in ("amax", "amin"):
        return _extremum(b, scatter, x, values, reduce[1:], include_self)
    if reduce == "sum":
        return scatter(x if include_self else scatter(x, 0, None), values, "sum")
    count = scatter(b.constant(include_self, DType.I32, x.shape), 1, "sum")
    total = scatter(x if include_self else b.constant(0, x.dtype, x.shape), values, "sum")
    divisor = count.apply("max", 1).to(x.dtype.wide)
    return count.eq(0).where(x, total / divisor if x.dtype.is_float else floor_divide(total, divisor))


rule("scatter_reduce.two")(functools.partial(_reduced, scatter_along))
rule("index_reduce.default")(functools.partial(_reduced, scatter_slices))


def _is_measurable(low: float, high: float, bins: int, dtype: DType) -> bool:
    """Whether the range has a width in this type, and a place in it can be found without overflow."""
    limits = torch.finfo(TORCH_DTYPES[dtype])
    return max(limits.eps * max(-low, high), limits.tiny) < high - low < limits.max / bins


@rule("histc.default")
def _histogram(b: Builder, x: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Tensor:
    # Without a range, eager looks at the data, and refuses any that is not finite.
    decline_if(not all(isinstance(item, int | float) for item in (bins, low, high)) or not low < high)
    decline_if(x.dtype.is_float and x.dtype is not x.dtype.wide)
    decline_if(not x.dtype.is_float and (int(low), int(high)) != (low, high))
    decline_if(x.dtype.is_float and not _is_measurable(low, high, bins, x.dtype))
    x = b.reshape(x, [1, x.type.numel]).to(x.dtype if x.dtype.is_float else DType.I64)
    start, elements = b.constant(low, x.dtype), b.hint(x.shape[1])
    counted = (x >= start) & (x <= high)
    place = (counted.where(x - start, 0) * bins).apply("div" if x.dtype.is_float else "truncdiv", high - start)
    place = place.to(DType.I32).apply("min", bins - 1)
    if bins <= FEW_BINS or (b.on_gpu and bins * elements <= FEW_PAIRS):
        hits = counted & place.eq(b.positions([bins, 1], 0).to(DType.I32))
        return b.reduce("sum", hits.to(DType.I64), [1], keep=False)
    decline_if(elements > FEW_ELEMENTS)
    counts = scatter_along(b, b.constant(0, DType.I32, [1, bins]), 1, place, counted.to(DType.I32), "sum")
    return b.reshape(counts, [bins])
