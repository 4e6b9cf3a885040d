"""`embedding_bag`: rows of a table, reduced in segments as they are gathered."""

from typing import Any

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.types import DType
from braze.frontend.importer.addressing import checked, take_along
from braze.frontend.importer.builder import Builder, Tensor, decline_if
from braze.frontend.importer.registry import rule
from braze.frontend.importer.rules.indexing import scatter_along
from braze.frontend.importer.rules.irregular.keys import key_of, position_in, with_position
from braze.frontend.importer.rules.irregular.segments import Segments
from braze.frontend.importer.rules.views import narrow, pad

SUM, MEAN, MAX = range(3)


def _column(b: Builder, x: Tensor) -> Tensor:
    return b.reshape(x, [x.type.numel, 1])


def _bags(b: Builder, indices: Tensor, offsets: Tensor, count: Size) -> Segments:
    """The last bag takes the rest of the indices. Only on a CPU can a last offset end it sooner."""
    items, source = indices.type.numel, offsets.value.op
    decline_if(indices.rank != 1 or not b.facts.nonnegative(items - 1) or not b.facts.nonnegative(count - 1))
    if source is not None and source.name == "braze.iota":
        step, start = expr.factor_out(source.attrs["value"], "d0")
        step = items if offsets.shape[0] == 1 else step
        if start == 0 and step * count == items:
            starts = b.positions([count, 1], 0) * step
            return Segments(starts, starts + step, 0, items, step)
    edges = _column(b, offsets).to(DType.I64)
    # The first must be 0.
    edges = edges + checked(b, narrow(b, edges, 0, 0, 1), 1)
    given = narrow(b, edges, 0, 0, count) if b.on_gpu else edges
    return Segments.between(b, pad(b, given, [count + 1, 1], [0, 0], items), 0, items)


def _greatest(b: Builder, table: Tensor, indices: Tensor, bags: Segments, counted: Tensor | None) -> Tensor:
    """The index whose row has each column's maximum: the first such. A NaN wins only if it comes first."""
    keys = with_position(b, key_of(b, take_along(b, table, 0, indices) + 0, nan_is_greatest=False), 0)
    first = bags.starts
    if counted is not None:
        keys = counted.where(keys, DType.I64.limits[0])
        first = bags.reduce("min", counted.where(b.positions(indices.shape, 0), bags.items))
    places = first, position_in(bags.reduce("max", keys))
    leader, best = (take_along(b, indices, 0, place.apply("min", bags.items - 1)) for place in places)
    return take_along(b, table, 0, leader).isnan().where(leader, best)


@rule("_embedding_bag.default _embedding_bag_forward_only.default")
def _embedding_bag(
    b: Builder,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scaled: bool = False,
    mode: int = SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> list[Tensor]:
    bags, indices = _bags(b, indices, offsets, b.out.shape[0]), _column(b, indices)
    counted = None if padding == -1 else indices.ne(padding)
    sizes = bags.lengths if counted is None else bags.reduce("sum", counted.to(DType.I64))
    winners = b.constant(0, DType.I64)
    if mode == MAX:
        winners = _greatest(b, table, indices, bags, counted)
        result = sizes.eq(0).where(0, take_along(b, table, 0, winners))
        winners = sizes.eq(0).where(-1 if b.on_gpu else 0, winners)
    else:
        rows = take_along(b, table, 0, indices)
        rows = rows if weights is None else rows * _column(b, weights)
        result = bags.reduce("sum", rows if counted is None else counted.where(rows, 0))
        result = result / sizes.apply("max", 1) if mode == MEAN else result
    # Some of what eager keeps for the backward pass is empty, or has room for a bag that is not there.
    owners = b.constant(0, DType.I64) if b.outs[1].shape == (0,) else b.reshape(bags.owners(), b.outs[1].shape)
    return [result, owners, pad(b, b.reshape(sizes, [bags.number]), b.outs[2].shape, [0], 0), winners]


def _shares(b: Builder, grad: Tensor, indices: Tensor, offsets: Tensor, owners: Tensor) -> Tensor:
    """For each index, the gradient of its bag."""
    bags = _bags(b, indices, offsets, grad.shape[0])
    owners = _column(b, owners) if bags.step is None and owners.shape == indices.shape else bags.owners()
    shares = take_along(b, grad, 0, owners)
    if b.on_gpu or offsets.shape[0] == bags.number:
        return shares
    return (b.positions(shares.shape, 0) < narrow(b, bags.ends, 0, bags.number - 1, 1)).where(shares, 0)


@rule("_embedding_bag_backward.default")
def _table_gradient(
    b: Builder,
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    owners: Tensor,
    sizes: Tensor,
    winners: Tensor,
    rows: Size,
    scaled: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: int = -1,
) -> Tensor:
    decline_if(scaled)
    zeros = b.constant(0, grad.dtype.wide, b.out.shape)
    sizes = narrow(b, _column(b, sizes), 0, 0, grad.shape[0]) if mode != SUM else sizes
    if mode == MAX:
        return scatter_along(b, zeros, 0, winners.apply("max", 0), sizes.eq(0).where(0, grad), "sum")
    shares = _shares(b, grad / sizes.apply("max", 1) if mode == MEAN else grad, indices, offsets, owners)
    shares = shares if weights is None else shares * _column(b, weights)
    shares = shares if padding == -1 else _column(b, indices).eq(padding).where(0, shares)
    return scatter_along(b, zeros, 0, b.broadcast(_column(b, indices), shares.shape), shares, "sum")


@rule("_embedding_bag_per_sample_weights_backward.default")
def _weights_gradient(
    b: Builder, grad: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, owners: Tensor, _: Any, padding: int = -1
) -> Tensor:
    shares = _shares(b, grad, indices, offsets, owners)
    slopes = b.reduce("sum", shares * take_along(b, table, 0, _column(b, indices)), [1], keep=False)
    return slopes if padding == -1 else indices.eq(padding).where(0, slopes)
