"""Builds gathers and scatters, for the rules. A scatter is repeatable where torch is asked to be deterministic."""

from collections.abc import Sequence
from typing import Any

import torch

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.ops.tensor import can_combine, coordinates
from braze.dialects.types import DType, TensorType, contiguous_strides
from braze.frontend.importer.builder import (
    Builder,
    Operand,
    Tensor,
    broadcast_index,
    broadcast_shapes,
    decline_if,
    unravel,
)

aten = torch.ops.aten

# What index expressions call the values of the index operands. No tensor has more dimensions than this.
INDEX_VALUES = tuple(expr.symbol(f"v{at}") for at in range(64))
# A narrow tensor of so many elements is not widened whole, for sums into a small part of its long slices.
LEAST_SPARED, LEAST_SLICE, SMALL_PART = 1 << 21, 16, 1 / 4


def _addressing(indices: Sequence[Tensor], index: Sequence[Size], bounds: Sequence[Size], wrap: bool) -> Any:
    # The index operands of one op share a type.
    dtype = DType.I32 if all(each.dtype is DType.I32 for each in indices) else DType.I64
    type = TensorType.dense(indices[0].shape, dtype, indices[0].builder.device)
    if len(indices) > 1:
        indices = [x if x.type == type else x.builder.pure("braze.convert", [x.value], type) for x in indices]
    attrs = {"index": tuple(index), "bounds": tuple(bounds), **({"wrap": True} if wrap else {})}
    return [each.to(dtype).value for each in indices], attrs


def gather(
    b: Builder, x: Tensor, indices: Sequence[Tensor], index: Sequence[Size], bounds: Sequence[Size], wrap: bool = False
) -> Tensor:
    operands, attrs = _addressing(indices, index, bounds, wrap)
    return b.pure("braze.gather", [x.value, *operands], b.type(indices[0].shape, x.dtype), **attrs)


def take_along(b: Builder, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    """The two have one rank, and broadcast along the other dimensions."""
    shape = broadcast_shapes([indices.shape, [1 if at == dim else size for at, size in enumerate(x.shape)]])
    index = broadcast_index(x.shape, x.rank)
    index[dim] = INDEX_VALUES[0]
    return gather(b, x, [b.broadcast(indices, shape)], index, [x.shape[dim]])


def checked(b: Builder, x: Tensor, bound: Size) -> Tensor:
    """As an i64. Where it is used, a value that is negative or not below `bound` is an error at run time."""
    return gather(b, b.positions([bound], 0), [x], INDEX_VALUES[:1], [bound])


def _repeats_along(x: Tensor, dim: int) -> bool:
    op = x.value.op
    viewed = (
        op is not None and op.name == "braze.view" and not any(f"d{dim}" in expr.symbols(e) for e in op.attrs["index"])
    )
    return viewed or x.type.strides[dim] == 0 or (op is not None and op.name == "braze.constant")


def _first_along(b: Builder, x: Tensor, dims: Sequence[int]) -> Tensor:
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    return b.view(x, shape, [0 if dim in dims else d for dim, d in enumerate(coordinates(x.rank))]) if dims else x


def _slices(b: Builder, base: Tensor, indices: Sequence[Tensor], index: Sequence[Size]) -> dict[int, int]:
    """The dimensions that a scatter moves whole: each of the values', with the base's."""
    d, shape = coordinates(indices[0].rank), indices[0].shape
    pairs = {d.index(at): dim for dim, at in enumerate(index) if at in d}
    return {
        own: dim
        for own, dim in pairs.items()
        if shape[own] == base.shape[dim] != 1 and b.facts.nonnegative(shape[own] - 1)
        if all(_repeats_along(x, own) for x in indices)
    }


def scatter(
    b: Builder,
    base: Tensor,
    values: Operand,
    indices: Sequence[Tensor],
    index: Sequence[Size],
    bounds: Sequence[Size],
    combine: str | None = None,
    wrap: bool = False,
    wide: bool = False,
    distinct: bool = False,
) -> Tensor:
    """With `wide`, a sum of narrow floats is rounded once, and not after each addition, where it could stall.

    `distinct` says that no two values go to one place.
    """
    shape = indices[0].shape
    if 0 in shape:
        return base
    decline_if(combine is not None and not can_combine(combine, base.dtype))
    written, slices = b.constant(values, base.dtype, shape), _slices(b, base, indices, index)
    alike = {own: dim for own, dim in slices.items() if _repeats_along(written, own) and _repeats_along(base, dim)}
    if alike:
        # One column stands for all, as when a graph's edges are counted for each feature.
        written, *indices = (_first_along(b, x, list(alike)) for x in (written, *indices))
        narrowed = _first_along(b, base, list(alike.values()))
        index = [0 if dim in alike.values() else at for dim, at in enumerate(index)]
        return b.broadcast(scatter(b, narrowed, written, indices, index, bounds, combine, wrap, wide), base.shape)
    if wide and combine == "sum" and _reaches_few(b, base, written, slices):
        moved = _Slices(b, base, written, slices, _targets(b, base, indices, index, bounds, wrap, slices))
        return moved.summed_apart()
    # With repeated indices, the order of the writes shows in the result.
    order_shows = isinstance(values, Tensor) and not distinct and (combine is None or base.dtype.is_float)
    if order_shows and torch.are_deterministic_algorithms_enabled():
        moved = _Slices(b, base, written, slices, _targets(b, base, indices, index, bounds, wrap, slices))
        return moved.summed_in_order() if combine else moved.last_written()
    operands, attrs = _addressing(indices, index, bounds, wrap)
    attrs |= {"combine": combine} if combine else {}
    if wide and combine == "sum":
        base, written = base.to(base.dtype.wide), written.to(base.dtype.wide)
    return b.pure("braze.scatter", [base.value, written.value, *operands], b.type(base.shape, base.dtype), **attrs)


def _others(shape: Sequence[Size], whole: Any) -> list[Size]:
    return [1 if dim in whole else size for dim, size in enumerate(shape)]


def _targets(
    b: Builder, base: Tensor, indices: Sequence[Tensor], index: Sequence[Size], bounds: Any, wrap: bool, slices: Any
) -> Tensor:
    """Where each slice of the values goes, with the slices of both counted in row-major order."""
    shape = _others(base.shape, slices.values())
    numbers = b.iota(shape, expr.dot(broadcast_index(shape, base.rank), contiguous_strides(shape)))
    index = [0 if dim in slices.values() else at for dim, at in enumerate(index)]
    found = gather(b, numbers, [_first_along(b, x, list(slices)) for x in indices], index, bounds, wrap)
    return b.reshape(found, [found.type.numel])


def _reaches_few(b: Builder, base: Tensor, values: Tensor, slices: dict[int, int]) -> bool:
    whole, length = b.hint(base.type.numel), b.hint(expr.product(values.shape[own] for own in slices))
    few = b.hint(values.type.numel) <= SMALL_PART * whole and b.facts.nonnegative(values.type.numel - 1)
    return base.dtype is not base.dtype.wide and whole >= LEAST_SPARED and length >= LEAST_SLICE and few


class _Slices:
    """A scatter as the `rows` of its values, each with one of the `room` slices of the base for its target.

    Each slice of the result then gathers what it gets.
    """

    def __init__(self, b: Builder, base: Tensor, values: Tensor, slices: dict[int, int], targets: Tensor) -> None:
        self.b, self.base, self.targets, self._dims = b, base, targets, list(slices.values())
        (self.count,), self.room = targets.shape, expr.product(_others(base.shape, self._dims))
        d = coordinates(len(slices) + 1)
        index = unravel(d[0], _others(values.shape, slices))
        for at, own in enumerate(slices, 1):
            index[own] = d[at]
        self.rows = b.view(values, [self.count, *(values.shape[own] for own in slices)], index)

    def _column(self, x: Tensor) -> Tensor:
        return self.b.reshape(x, [*x.shape, *[1] * len(self._dims)])

    def _placed(self, x: Tensor) -> Tensor:
        """In the base's shape, from a row or a number for each of its slices."""
        base = self.base
        shape, own = _others(base.shape, self._dims), broadcast_index(base.shape, base.rank)
        slot = expr.dot(broadcast_index(shape, base.rank), contiguous_strides(shape))
        return self.b.view(x, base.shape, [slot, *(own[dim] for dim in self._dims)][: x.rank])

    def _by_target(self, start: int, values: Operand, combine: str) -> Tensor:
        b, room = self.b, [self.room]
        return scatter(b, b.constant(start, DType.I64, room), values, [self.targets], INDEX_VALUES[:1], room, combine)

    def _last(self) -> Tensor:
        """The last row that goes to each slice, or -1."""
        decline_if(not self.b.facts.nonnegative(self.count - 1))
        return self._by_target(-1, self.b.positions([self.count], 0), "max")

    def _row_at(self, rows: Tensor, last: Tensor) -> Tensor:
        return self._placed(take_along(self.b, rows, 0, self._column(last.apply("max", 0))))

    def last_written(self) -> Tensor:
        last = self._last()
        return (self._placed(last) < 0).where(self.base, self._row_at(self.rows, last)).to(self.base.dtype)

    def summed_apart(self) -> Tensor:
        """Rows with one target are added up in the place of the last of them, in a wide tensor of the values' size."""
        b, base, rows, last = self.b, self.base, self.rows, self._last()
        places = b.broadcast(self._column(take_along(b, last, 0, self.targets)), rows.shape)
        index = [INDEX_VALUES[0], *coordinates(rows.rank)[1:]]
        # Only -0.0 changes nothing that it is added to.
        sums = scatter(b, b.constant(-0.0, base.dtype.wide, rows.shape), rows, [places], index, [self.count], "sum")
        return (self._placed(last) < 0).where(base, base + self._row_at(sums, last)).to(base.dtype)

    def summed_in_order(self) -> Tensor:
        b, base = self.b, self.base
        order = b.library(aten.sort.stable, [self.targets], {"stable": True}, [self.targets.type] * 2)[1]
        sizes = self._by_target(0, 1, "sum")
        ends = b.scan("sum", sizes, 0)
        in_order = take_along(b, self.rows, 0, self._column(order))
        totals = b.segments("sum", in_order, 0, self._column(ends - sizes), self._column(ends))
        return self._placed(sizes).eq(0).where(base, base + self._placed(totals)).to(base.dtype)
