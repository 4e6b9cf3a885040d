"""Where a program, a trip and a lane stand on each axis, as expressions."""

from collections.abc import Iterable
from typing import NamedTuple

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.algebra.facts import Facts
from braze.dialects.ops.loop import PROGRAM
from braze.passes.schedule.stage import Stage

FEW_BLOCKS = 8


class Position(NamedTuple):
    """An index on an axis, which is inside the axis where the mask holds."""

    at: Size
    mask: tuple[Size, ...] = ()
    lane: str | None = None


class Lane(NamedTuple):
    axis: str
    size: int


class Grid:
    """`lanes` collects the lanes that positions name. `coordinates` are the program's, on axes that have several."""

    def __init__(self, stage: Stage, first: "Grid | None" = None) -> None:
        self.tilings = dict(stage.plan.tilings)
        self.extents = stage.part.nest.axes
        self.lanes: dict[str, Lane] = first.lanes if first else {}
        self.facts = Facts(stage.part.nest.symbols, stage.part.situation.multiples)
        self.counts: dict[str, Size] = {}
        self.coordinates: dict[str, Size] = dict(first.coordinates) if first else {}
        used = {*stage.part.order, *stage.blocks.values()}
        # Where such an axis is empty, one program must still do the stores that do not vary along it.
        self._maybe_empty = {
            axis
            for axis in stage.part.order
            if any(axis not in store.free for store in stage.part.stores)
            and not self.facts.nonnegative(self.extents[axis] - 1)
        }
        for axis, tiling in reversed(() if first else stage.plan.tilings):
            if axis in used and (count := tiling.program_count(self.extents[axis])) != 1:
                needs_one = tiling.programs is None and axis in self._maybe_empty
                self.counts[axis] = expr.maximum(count, 1) if needs_one else count
        program: Size = expr.symbol(PROGRAM)
        for at, (axis, count) in enumerate(self.counts.items(), 1):
            self.coordinates[axis] = program if at == len(self.counts) else expr.remainder(program, count)
            if self.tilings[axis].descending:
                self.coordinates[axis] = count - 1 - self.coordinates[axis]
            program = expr.floor_divide(program, count)

    @property
    def programs(self) -> Size:
        return expr.product(self.counts.values())

    def number(self, axes: Iterable[str]) -> Size:
        """The program's place among those that differ only on these axes."""
        number: Size = 0
        for axis in axes:
            number = number * self.counts[axis] + self.coordinates[axis]
        return number

    def is_often_idle(self, axis: str) -> bool:
        """Whether a good part of all the tiles of an axis may hang over its end."""
        tiling, extent = self.tilings.get(axis), self.extents[axis]
        if tiling is None:
            return False
        return tiling.resident or (isinstance(extent, int) and extent < FEW_BLOCKS * tiling.block)

    def share(self, axis: str) -> tuple[Size, Size]:
        """The program's first block on an axis, and how many it takes."""
        blocks = expr.ceil_divide(self.extents[axis], self.tilings[axis].block)
        if axis not in self.coordinates:
            return 0, blocks
        if not self.tilings[axis].loop:
            return self.coordinates[axis], 1
        each = expr.ceil_divide(blocks, self.counts[axis])
        first = self.coordinates[axis] * each
        return first, each if each * self.counts[axis] == blocks else expr.minimum(each, blocks - first)

    def block(self, axis: str, number: Size) -> list[Position]:
        tiling, extent = self.tilings[axis], self.extents[axis]
        walked = tiling.loop or axis in self.coordinates
        filled = tiling.loop or (tiling.programs is None and axis not in self._maybe_empty)
        exact = walked and filled and self.facts.divisor(extent) % tiling.block == 0
        if isinstance(extent, int) and extent and extent % tiling.block == 0:
            exact = True
        starts = [number * tiling.block + copy * tiling.tile for copy in range(tiling.unroll)]
        return [self.tile(axis, tiling.tile, start, None if exact else extent) for start in starts]

    def tile(self, axis: str, size: int, start: Size, end: Size | None) -> Position:
        lane = f"{axis}_x{size}" if size > 1 else None
        if lane:
            self.lanes[lane] = Lane(axis, size)
            self.facts.add_index(lane, size)
        index = start + expr.symbol(lane) if lane else start
        if end is None or (isinstance(room := end - start, int) and room >= size):
            return Position(index, (), lane)
        return Position(index, (end - 1 - index,), lane)
