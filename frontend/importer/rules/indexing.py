"""The ops that read and write at positions that come from tensors."""

import functools
from collections.abc import Sequence
from typing import Any

from braze.dialects.algebra.expr import Size
from braze.dialects.ops.tensor import coordinates
from braze.dialects.types import DType
from braze.frontend.importer.addressing import INDEX_VALUES, checked, gather, scatter
from braze.frontend.importer.builder import Builder, Operand, Tensor, broadcast_shapes, decline_if, unravel
from braze.frontend.importer.registry import rule
from braze.frontend.importer.rules.pointwise import constant_of, is_number
from braze.frontend.importer.rules.views import Index, narrow, replaced, require_shape


def _spread(b: Builder, indices: Tensor, shape: Sequence[Size], at: int) -> Tensor:
    """`indices` broadcast to `shape`, where its dimensions start at `at`."""
    if indices.shape == tuple(shape):
        return indices
    d = coordinates(len(shape))[at:]
    return b.view(indices, shape, [0 if size == 1 else d[dim] for dim, size in enumerate(indices.shape)])


def _along(x: Tensor, dim: int) -> tuple[Index, Index]:
    """The index and the bounds for replacing one coordinate. A tensor of rank 0 acts as one of size 1."""
    dim = x.dim(dim)
    return (replaced(coordinates(x.rank), dim, INDEX_VALUES[0]), [x.shape[dim]]) if x.rank else ([], [1])


def _at_least_1d(b: Builder, indices: Tensor, x: Tensor) -> Tensor:
    return b.reshape(indices, [1]) if x.rank and not indices.rank else indices


@rule("gather.default", cheap=True)
def _gather(b: Builder, x: Tensor, dim: int, indices: Tensor, sparse_grad: bool = False) -> Tensor:
    if 0 in b.out.shape:
        return b.constant(0, x.dtype)
    return b.reshape(gather(b, x, [_at_least_1d(b, indices, x)], *_along(x, dim)), b.out.shape)


def _spread_along(b: Builder, indices: Tensor, shape: Sequence[Size], dim: int) -> Tensor:
    return _spread(b, indices if shape else b.reshape(indices, ()), shape, dim % max(len(shape), 1))


@rule("index_select.default", cheap=True)
def _index_select(b: Builder, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    return gather(b, x, [_spread_along(b, indices, b.out.shape, dim)], *_along(x, dim))


@rule("embedding", cheap=True)
def _embedding(b: Builder, table: Tensor, indices: Tensor, *_: Any) -> Tensor:
    index = [INDEX_VALUES[0], *coordinates(len(b.out.shape))[indices.rank :]]
    return gather(b, table, [_spread(b, indices, b.out.shape, 0)], index, table.shape[:1])


@rule("take")
def _take(b: Builder, x: Tensor, indices: Tensor) -> Tensor:
    return gather(b, x, [indices], unravel(INDEX_VALUES[0], x.shape), [x.type.numel], wrap=True)


@rule("put.default")
def _put(b: Builder, x: Tensor, indices: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
    decline_if(indices.type.numel != values.type.numel or (0 in x.shape and 0 not in indices.shape))
    if 0 in indices.shape:
        return x
    values, index = b.reshape(values, indices.shape), unravel(INDEX_VALUES[0], x.shape)
    return scatter(b, x, values, [indices], index, [x.type.numel], "sum" if accumulate else None, wrap=True)


@rule("masked_scatter_backward")
def _masked_scatter_backward(b: Builder, grad: Tensor, mask: Tensor, shape: Any) -> Tensor:
    """Each element of the source finds where it went."""
    count, room = grad.type.numel, b.out.numel
    decline_if(not b.facts.nonnegative(count - 1) or broadcast_shapes([mask.shape, grad.shape]) != grad.shape)
    mask = b.reshape(b.broadcast(mask, grad.shape), [count])
    # The other places write past the end, each somewhere of its own.
    taken = b.scan("sum", mask.to(DType.I64), 0)
    places = mask.where(taken - 1, b.positions([count], 0) + room)
    zeros = b.constant(0, grad.dtype, [room + count])
    written = scatter(b, zeros, b.reshape(grad, [count]), [places], INDEX_VALUES[:1], zeros.shape, distinct=True)
    return b.reshape(narrow(b, written, 0, 0, room), b.out.shape)


@rule("masked_scatter")
def _masked_scatter(b: Builder, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape, available = b.out.shape, source.type.numel
    decline_if(not b.facts.nonnegative(available - 1))
    taken = b.scan("sum", b.reshape(b.broadcast(mask, shape), [b.out.numel]).to(DType.I64), 0)
    positions = b.reshape((taken - 1).apply("max", 0), shape)
    return mask.where(gather(b, source, [positions], unravel(INDEX_VALUES[0], source.shape), [available]), x)


def _advanced(b: Builder, x: Tensor, indices: Sequence[Tensor | None]) -> tuple[list[Tensor], Index, Index]:
    """The index operands, index and bounds of `x[indices]`."""
    given = {dim: each for dim, each in enumerate(indices) if each is not None}
    decline_if(not given or any(each.dtype in (DType.BOOL, DType.U8) for each in given.values()))
    dims, common = list(given), broadcast_shapes(each.shape for each in given.values())
    # Indexed dimensions that are not neighbours move to the front.
    at = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    others = [size for dim, size in enumerate(x.shape) if dim not in given]
    shape = [*others[:at], *common, *others[at:]]
    d = coordinates(len(shape))
    free = iter([*d[:at], *d[at + len(common) :]])
    index: Index = [INDEX_VALUES[dims.index(dim)] if dim in given else next(free) for dim in range(x.rank)]
    operands = [_spread(b, each, shape, at + len(common) - each.rank) for each in given.values()]
    return operands, index, [x.shape[dim] for dim in dims]


@rule("index.Tensor _unsafe_index.Tensor", cheap=True)
def _index(b: Builder, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    return gather(b, x, *_advanced(b, x, indices), wrap=True)


@rule("index_put.default _unsafe_index_put")
def _index_put(b: Builder, x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    *skipped, mask = indices
    if mask is not None and mask.dtype is DType.BOOL and not any(skipped) and values.type.numel == 1:
        require_shape(mask, x.shape[len(skipped) : len(skipped) + mask.rank])
        value = b.reshape(values, ()).to(x.dtype)
        decline_if(accumulate and x.dtype is DType.BOOL)
        return _spread(b, mask, x.shape, len(skipped)).where(x + value if accumulate else value, x)
    operands, index, bounds = _advanced(b, x, indices)
    values = b.reshape(values, values.shape[max(values.rank - operands[0].rank, 0) :])
    # On a GPU eager sorts the indices, and adds each run of equal ones in the wide type.
    return scatter(b, x, values, operands, index, bounds, "sum" if accumulate else None, wrap=True, wide=b.on_gpu)


def scatter_along(b: Builder, x: Tensor, dim: int, indices: Tensor, values: Operand, combine: str | None) -> Tensor:
    if 0 in indices.shape:
        return x
    indices = _at_least_1d(b, indices, x)
    if isinstance(values, Tensor) and values.rank and values.shape != indices.shape:
        values = b.view(values, indices.shape, coordinates(indices.rank) or [0])
    one_per_row = x.rank and list(indices.shape) == replaced(x.shape, x.dim(dim), 1)
    if one_per_row and constant_of(x) is not None and combine in (None, "sum") and x.dtype is not DType.BOOL:
        values = b.constant(values, x.dtype, indices.shape)
        place = checked(b, indices, x.shape[x.dim(dim)])
        return b.positions(x.shape, x.dim(dim)).eq(place).where(x + values if combine else values, x)
    # Eager's GPU kernels add atomically, and its CPU kernels in a buffer of the wide type.
    return scatter(b, x, values, [indices], *_along(x, dim), combine, wide=not b.on_gpu)


@rule("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def _scatter_values(b: Builder, x: Tensor, dim: int, indices: Tensor, values: Operand, reduce: Any = None) -> Tensor:
    decline_if(reduce not in (None, "add"))
    return scatter_along(b, x, dim, indices, values, reduce and "sum")


rule("scatter_add.default")(functools.partial(scatter_along, combine="sum"))


def scatter_slices(b: Builder, x: Tensor, dim: int, indices: Tensor, values: Operand, **how: Any) -> Tensor:
    shape = replaced(x.shape, x.dim(dim), indices.type.numel) if x.rank else []
    decline_if(not x.rank and indices.type.numel != 1)
    if isinstance(values, Tensor) and not x.rank:
        values = b.reshape(values, ())
    return scatter(b, x, values, [_spread_along(b, indices, shape, dim)], *_along(x, dim), **how)


rule("index_copy.default")(scatter_slices)
rule("index_fill.int_Scalar index_fill.int_Tensor")(functools.partial(scatter_slices, wrap=True))


@rule("index_add.default")
def _index_add(b: Builder, x: Tensor, dim: int, indices: Tensor, values: Tensor, alpha: Any = 1) -> Tensor:
    decline_if(x.dtype is DType.BOOL)
    scaled = values if is_number(alpha, 1) else values * alpha
    return scatter_slices(b, x, dim, indices, scaled, combine="sum", wide=not b.on_gpu)


@rule("embedding_dense_backward")
def _embedding_backward(b: Builder, grad: Tensor, indices: Tensor, rows: Size, padding: Size, scaled: bool) -> Tensor:
    row, spread = INDEX_VALUES[0], _spread(b, indices, grad.shape, 0)
    if scaled:
        counts = scatter(b, b.constant(0, DType.I32, [rows]), 1, [indices], [row], [rows], "sum")
        grad = grad / gather(b, counts, [spread], [row], [rows]).to(grad.dtype.wide)
    if padding != -1:
        grad = spread.eq(padding).where(0, grad)
    # Eager sums each row in the wide type, and rounds once.
    zeros = b.constant(0, grad.dtype.wide if scaled else b.out.dtype, b.out.shape)
    return scatter(b, zeros, grad, [spread], [row, coordinates(grad.rank)[-1]], [rows], "sum", wide=True)
