"""Segments: stretches of one dimension that follow each other, with lengths that are data."""

import math
from typing import Any, NamedTuple

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.ops.tensor import coordinates
from braze.dialects.types import DType
from braze.frontend.importer.addressing import checked, take_along
from braze.frontend.importer.builder import Builder, Tensor, decline_if
from braze.frontend.importer.registry import rule
from braze.frontend.importer.rules.indexing import scatter_along
from braze.frontend.importer.rules.views import narrow, replaced

# On a GPU a thread walks its segment alone. Where there is one number to a row, ATen gives a segment many threads.
MOST_SINGLE_ITEMS = 4096


class Segments(NamedTuple):
    """Of `items` along `dim`. The edges broadcast to the data's other dimensions."""

    starts: Tensor
    ends: Tensor
    dim: int
    items: Size
    # The length of each, if that is known to be the same and they cover all the items.
    step: Size | None = None

    @staticmethod
    def between(b: Builder, edges: Tensor, dim: int, items: Size) -> "Segments":
        starts, ends = (narrow(b, edges.to(DType.I64), dim, at, edges.shape[dim] - 1) for at in (0, 1))
        return Segments(starts, starts + checked(b, ends - starts, items + 1), dim, items)

    @staticmethod
    def of_lengths(b: Builder, lengths: Tensor, dim: int, items: Size, exact: bool = True) -> "Segments":
        """With `exact`, it is an error if they do not add up to the items."""
        lengths = checked(b, lengths, items + 1)
        ends = b.scan("sum", lengths, dim)
        if exact:
            decline_if(not b.facts.nonnegative(ends.shape[dim] - 1))
            ends = ends + checked(b, narrow(b, ends, dim, ends.shape[dim] - 1, 1) - items, 1)
        return Segments(ends - lengths, ends, dim, items)

    @property
    def number(self) -> Size:
        return self.starts.shape[self.dim]

    @property
    def lengths(self) -> Tensor:
        return self.ends - self.starts

    def reduce(self, kind: str, x: Tensor) -> Tensor:
        b, dim = x.builder, self.dim
        if self.step is None:
            return b.segments(kind, x, dim, self.starts, self.ends)
        return b.reduce(
            kind, b.reshape(x, [*x.shape[:dim], self.number, self.step, *x.shape[dim + 1 :]]), [dim + 1], False
        )

    def owners(self) -> Tensor:
        """For each item, the last segment that starts at it or before it. Items before them all go to the first."""
        b, dim = self.starts.builder, self.dim
        shape = replaced(self.starts.shape, dim, self.items)
        if self.step is not None:
            return b.iota(shape, coordinates(len(shape))[dim] // self.step)
        marks = scatter_along(
            b, b.constant(0, DType.I32, replaced(shape, dim, self.items + 1)), dim, self.starts, 1, "sum"
        )
        return (b.scan("sum", narrow(b, marks, dim, 0, self.items), dim) - 1).apply("max", 0).to(DType.I64)


def _require_types(edges: Tensor, *data: Tensor) -> None:
    decline_if(
        edges.dtype not in (DType.I32, DType.I64) or any(x.dtype.bits < 16 or x.dtype.kind == "unsigned" for x in data)
    )


def _segments_of(b: Builder, x: Tensor, lengths: Any, offsets: Any, axis: int, exact: bool) -> Segments:
    given, dim = offsets or lengths, x.dim(axis)
    decline_if(given is None or given.rank != dim + 1 or given.shape[:dim] != x.shape[:dim] or not x.dtype.is_float)
    _require_types(given, x)
    decline_if(b.on_gpu and x.rank == 1 and b.hint(x.shape[0]) > MOST_SINGLE_ITEMS)
    given = b.reshape(given, [*given.shape, *[1] * (x.rank - given.rank)])
    if offsets is None:
        return Segments.of_lengths(b, given, dim, x.shape[dim], exact)
    return Segments.between(b, given, dim, x.shape[dim])


_KINDS = {"sum": "sum", "mean": "sum", "prod": "prod", "max": "max", "min": "min", "amax": "max", "amin": "min"}


@rule("segment_reduce.default")
def _segment_reduce(
    b: Builder,
    x: Tensor,
    reduce: str,
    lengths: Any = None,
    indices: Any = None,
    offsets: Any = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Any = None,
) -> Tensor:
    decline_if(indices is not None or reduce not in _KINDS)
    segments, kind = _segments_of(b, x, lengths, offsets, axis, not unsafe), _KINDS[reduce]
    result = segments.reduce(kind, x)
    if initial is not None:
        result = result.apply({"sum": "add", "prod": "mul"}.get(kind, kind), initial)
    if reduce == "mean":
        result = segments.lengths.eq(0).where(math.nan if initial is None else result, result / segments.lengths)
    return result


@rule("_segment_reduce_backward.default")
def _segment_reduce_backward(
    b: Builder,
    grad: Tensor,
    result: Tensor,
    x: Tensor,
    reduce: str,
    lengths: Any = None,
    offsets: Any = None,
    axis: int = 0,
    initial: Any = None,
) -> Tensor:
    segments = _segments_of(b, x, lengths, offsets, axis, exact=False)
    decline_if(not b.facts.nonnegative(segments.number - 1))
    owners, at = segments.owners(), b.positions(x.shape, segments.dim)

    def spread(each: Tensor) -> Tensor:
        return take_along(b, each, segments.dim, owners)

    def others(flags: Tensor) -> Tensor:
        return spread(segments.reduce("sum", flags.to(DType.I32))) - flags.to(DType.I32)

    slope = spread(grad / segments.lengths if reduce == "mean" else grad)
    if reduce == "prod":
        odd = x.eq(0) | x.isnan()
        rest = spread(segments.reduce("prod", odd.where(1, x))) * (1 if initial is None else initial)
        rest = (others(x.isnan()) > 0).where(math.nan, (others(x.eq(0)) > 0).where(rest * 0, rest))
        slope = odd.where(slope * rest, slope * spread(result) / x)
    elif _KINDS[reduce] != "sum":
        wins = x.eq(spread(result)) | x.isnan()
        # Eager shares a gradient between ties only if it is positive.
        slope = wins.where((slope > 0).where(slope / (others(wins) + 1).to(x.dtype.wide), slope), 0)
    return ((at >= spread(segments.starts)) & (at < spread(segments.ends))).where(slope, 0)


@rule("repeat_interleave.Tensor")
def _repeat_interleave(b: Builder, repeats: Tensor, output_size: Any = None) -> Tensor:
    # The lengths are checked as the items are counted, so there must be some.
    decline_if(output_size is None or not b.facts.nonnegative(output_size - 1))
    _require_types(repeats)
    decline_if(repeats.rank != 1)
    return Segments.of_lengths(b, repeats, 0, output_size).owners()


def _jagged(b: Builder, x: Tensor, offsets: list[Tensor], items: Size) -> Segments:
    decline_if(len(offsets) != 1 or offsets[0].rank != 1 or offsets[0].dtype is not DType.I64)
    _require_types(offsets[0], x)
    decline_if(not b.facts.nonnegative(items - 1) or not b.facts.nonnegative(offsets[0].shape[0] - 2))
    return Segments.between(b, b.reshape(offsets[0], [*offsets[0].shape, *[1] * (len(b.out.shape) - 1)]), 0, items)


@rule("_jagged_to_padded_dense_forward.default")
def _to_padded(b: Builder, x: Tensor, offsets: list[Tensor], longest: Any, padding_value: Any = 0.0) -> Tensor:
    shape = b.out.shape
    rows = _jagged(b, x, offsets, x.shape[0])
    place = rows.starts + b.positions(shape, 1)
    inside = place < rows.ends
    items = take_along(b, b.reshape(x, [1, *x.shape]), 1, inside.where(place, 0))
    return inside.where(items, b.constant(padding_value, x.dtype))


@rule("_padded_dense_to_jagged_forward.default")
def _to_jagged(b: Builder, x: Tensor, offsets: list[Tensor], total_L: Any = None) -> Tensor:
    shape = b.out.shape
    decline_if(total_L is None or x.rank != len(shape) + 1)
    rows = _jagged(b, x, offsets, shape[0])
    decline_if(rows.number != x.shape[0] or not b.facts.nonnegative(x.shape[1] - 1))
    owners = rows.owners()
    step = b.positions(shape, 0) - take_along(b, rows.starts, 0, owners)
    flat = b.reshape(x, [expr.product(x.shape[:2]), *shape[1:]])
    # On a GPU, the items that padding cut off are zeros. On a CPU they are an error.
    place = step.apply("min", x.shape[1] - 1) if b.on_gpu else checked(b, step, x.shape[1])
    return (step < x.shape[1]).where(take_along(b, flat, 0, owners * x.shape[1] + place), b.constant(0, x.dtype))
