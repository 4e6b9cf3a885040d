"""Turns the ranges of a program's rows into the blocks that its loops take. All of it is scalar work on data."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.graph import Value
from braze.dialects.reducers import Number, identity
from braze.dialects.types import DType
from braze.passes.nest.nest import Node
from braze.passes.nest.ragged import segment_length
from braze.passes.schedule.emit.linearize import Linearizer
from braze.passes.schedule.ranges import Range, Ranges


class Stretch(NamedTuple):
    """A loop of `trips`, whose counter `block` turns into the number of a block. Those are all below `limit`."""

    trips: Value
    block: Callable[[Number], Number]
    limit: Size
    # The conditions that hold throughout. With any, its blocks are whole too.
    holds: frozenset[Node] = frozenset()
    # A word with a one for each trip. `block` then takes the place of that one, and not the counter.
    bits: Value | None = None


def _extreme(writer: Linearizer, kind: str, bounds: Iterable[Node]) -> Number:
    """Over the rows that the program holds."""
    ops, found = writer.ops, []
    for bound in bounds:
        for point in writer.points(bound.free, {}):
            value = ops.convert(writer.value(bound, point), DType.I32)
            if inside := ops.test(writer.mask(bound.free, point)):
                value = ops.apply("select", inside, value, ops.constant(identity(kind, DType.I32), DType.I32))
            if lanes := tuple(writer.lanes(bound.free, point)):
                value = ops.value("loop.reduce", [value], DType.I32, kind=kind, axes=lanes)
            found.append(value)
    return Number(ops, functools.reduce(functools.partial(ops.apply, kind), found))


def index_number(writer: Linearizer, value: Size) -> Number:
    return Number(writer.ops, writer.ops.value("loop.index", [], DType.I32, value=value))


def _block_of(writer: Linearizer, axis: str, place: Number, rounds_up: bool) -> Number:
    place, size = place.apply("max", 0), writer.grid.tilings[axis].block
    place = place.apply("min", index_number(writer, writer.grid.extents[axis]))
    return (place.apply("add", size - 1) if rounds_up else place).apply("truncdiv", size)


def live_blocks(writer: Linearizer, axis: str, live: Range | None, start: Size, count: Size) -> tuple[Number, Number]:
    """The first and the end of those that matter, among `count` from `start`."""
    low, high = index_number(writer, start), index_number(writer, start + count)
    if live:
        low = low.apply("max", _block_of(writer, axis, _extreme(writer, "min", [live.first]), rounds_up=False))
        high = high.apply("min", _block_of(writer, axis, _extreme(writer, "max", [live.end]), rounds_up=True))
    return low, high.apply("max", low)


def stretches(writer: Linearizer, axis: str, ranges: Ranges) -> list[Stretch]:
    """The blocks that need no mask, and then those on either side of them."""
    extent, size = writer.grid.extents[axis], writer.grid.tilings[axis].block
    blocks, whole, block_of = expr.ceil_divide(extent, size), extent // size, functools.partial(_block_of, writer, axis)
    low, high = live_blocks(writer, axis, ranges.live, *writer.grid.share(axis))
    if not ranges.plain or not writer.stage.plan.cores or whole == 0:
        return [Stretch((high - low).value, lambda trip: trip + low, blocks)]
    first = block_of(_extreme(writer, "max", (own.first for own in ranges.plain)), rounds_up=True)
    end = block_of(_extreme(writer, "min", (own.end for own in ranges.plain)), rounds_up=False)
    first = first.apply("max", low).apply("min", high)
    plain = (end.apply("min", high) - first).apply("max", 0)

    def beside(trip: Number) -> Number:
        block = trip + low
        return block.apply("lt", first).where(block, block + plain)

    return [
        Stretch(plain.value, lambda trip: trip + first, whole, frozenset(own.condition for own in ranges.plain)),
        Stretch((high - low - plain).value, beside, blocks),
    ]


def longest_segment(writer: Linearizer, axis: str, reductions: Iterable[Node]) -> Value | None:
    """In blocks, for a loop that only reduces segments."""
    lengths, block = list(map(segment_length, dict.fromkeys(reductions))), writer.grid.tilings[axis].block
    known = [expr.ceil_divide(length, block) for length in lengths if length is not None]
    if not known or len(known) < len(lengths) or axis in writer.grid.coordinates:
        return None
    trips: Value = _extreme(writer, "max", (writer.stage.nest.node("index", DType.I64, index=e) for e in known)).value
    return trips
