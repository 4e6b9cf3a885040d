"""What the planners of work that is bound by memory share: each element is read about once, in whole vectors, by
enough programs. A subclass says how large the tiles of its kind of work are.
"""

import abc
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, NamedTuple

from braze.dialects.algebra.expr import ceil_divide
from braze.passes.schedule.gpu.effort import thread_share
from braze.passes.schedule.gpu.walks import bound_copies, can_peel, shortening_warps, turn_back
from braze.passes.schedule.part import Part
from braze.passes.schedule.plan import MOST_LANES, Plan, Tiling, power_above, power_below

# Elements of one program's tile. Half or twice as many changes `transpose_add` and `entropy` by at most 2%.
TRANSPOSED_TILE = 4096
REDUCTION_TILE = 2048
LEAST_TILE = 256
# The threads of a program whose tile is cut down for the sake of its long code.
HEAVY_THREADS = 256
# Tiles that a loop loads before it waits for any. `cross_entropy_train` takes 21% longer with 2, and the same with 8.
LOOP_UNROLL = 4
# The most copies of the code that holding an axis may take, and the lanes beside it from which copies beat idle lanes.
MOST_COPIES, AMPLE_LANES = 16, 1024
# A short sum down the rows of a tile stays within each thread, if there are this many results to share out. The
# gradient of grouped keys takes 9 us so, and 88 across lanes.
MOST_SUMMED_COPIES, AMPLE_ROWS = 8, 1 << 16
# The longest row to keep in registers, if it is read once. Row sums take the same time with half or twice this.
SINGLE_PASS_ROW = 8192
# Bytes of a contiguous run: the least that coalesces well, and as much as a column reduction gains from.
# `transpose_add` takes 7% longer with a least run of 32, and the same with 128.
LEAST_RUN, COLUMN_RUN = 64, 256
# The elements from which columns are worth a long run and a split. Smaller work is bound by latency.
LEAST_LARGE = 1 << 21
# Up to this many, odd rows of this length are held whole too: 48 x 64 x 49 then takes 4.4 us, and 6.1 with a split.
MOST_SMALL, SMALL_ODD_ROW = 1 << 20, 6144
# With fewer programs than this for each processor, long rows are split. `group_norm_silu` takes 34% longer with 4.
LEAST_PROGRAMS = 2
# The last program to arrive finishes a split reduction if that takes no more elements than this.
MOST_FINISHING = 16384
# Of each of its threads, in a tile of partial results.
FINISHING_LANES = 8
# Partial results may add this share to the traffic, or more to keep this many warps on each processor.
# `layer_norm_train` takes 18% longer with half the share, and the same with twice.
LEAST_WARPS = 12
PARTIAL_SHARE = 0.08
# The tiles of the `loop` and `split` strategies, small enough that small tensors take those paths too.
FORCED_TILE = 16


class Finishing(NamedTuple):
    """The program that finishes a split reduction: its launch has tiled the rows, and chosen the warps."""

    rows: Mapping[str, Tiling]
    warps: int


class Streaming(abc.ABC):
    """With `finishing`, it plans for one program, which takes every axis alone but those rows."""

    name: ClassVar[str]

    def __init__(self, part: Part, may_split: bool, finishing: Finishing | None = None) -> None:
        self.part, self._may_split, self._finishing = part, may_split, finishing
        self.constraints = constraints = part.situation.constraints
        self.processors = ceil_divide(part.situation.target.processors, part.situation.neighbours)
        self.itemsize = part.situation.target.vector_bytes // part.vector
        self.tilings = dict(finishing.rows if finishing else {})
        self.rows = set(finishing.rows) if finishing else self.row_axes()
        self.split: list[str] = []
        self.reads = len({access.node.buffer for access in part.heavy if access.node.op == "load"})
        self.share = thread_share(part)
        self.copied = part.cases | (set() if finishing or constraints.tiles else self.copied_axes())
        self.limit = constraints.scaled(self.resident_limit())
        self.tile = constraints.scaled(self.tile_elements())
        if finishing:
            self.tile = max(self.tile, 32 * finishing.warps * FINISHING_LANES)
        if constraints.strategy in ("loop", "split") and not finishing:
            self.limit = self.tile = FORCED_TILE
        elif constraints.strategy == "resident":
            self.limit = MOST_LANES
        if not finishing and constraints.strategy in (None, "split"):
            self._choose_splits(self.copied | part.held | (part.ordered if may_split else part.bound))
        self.fits = all(self.held(space) <= self.limit for space in part.spaces)
        if constraints.strategy == "resident" and not self.fits:
            raise ValueError(f"the strategy 'resident' needs rows of at most {MOST_LANES} elements")

    @staticmethod
    @abc.abstractmethod
    def suits(part: Part) -> bool:
        """Whether the work is of its kind, given that it is of none before it in `STREAMING`."""

    def row_axes(self) -> set[str]:
        """Those that are simply shared out among programs."""
        return self.part.rows

    def resident_limit(self) -> int:
        """The most elements that a program holds at once."""
        return SINGLE_PASS_ROW if self.part.aligned else SMALL_ODD_ROW if self._is_small() else REDUCTION_TILE

    def _is_small(self) -> bool:
        return self.part.size(self.part.largest) <= MOST_SMALL

    def usual_tile(self) -> int:
        return REDUCTION_TILE

    def tile_elements(self) -> int:
        """The usual tile, or a smaller one if that would leave processors idle."""
        part = self.part
        most = max(TRANSPOSED_TILE if len(part.leading) > 1 else self.usual_tile(), 128 * part.vector)
        most = min(most, max(LEAST_TILE, HEAVY_THREADS * self.share))
        # A program takes several rows that lie side by side, and walks all of each unless they can be split.
        abreast = LEAST_RUN // self.itemsize if part.leading & self.rows and not self._may_split else 1
        long_rows = any(abreast * part.size(space - self.rows) > self.limit for space in part.spaces)
        if long_rows or not all(map(part.is_static, part.order)):
            return most
        return max(LEAST_TILE, min(most, power_below(part.size(part.largest) // (2 * self.processors))))

    def least(self, axis: str, run: int = LEAST_RUN) -> int:
        """The lanes that an axis needs for its accesses to coalesce."""
        leads = axis in self.part.leading
        return min(power_above(self.part.extents[axis]), run // self.itemsize, self.tile) if leads else 1

    def least_whole_tile(self) -> int:
        """Of the contiguous axis, where several tiles hold it whole."""
        return 64

    def least_row_tile(self) -> int:
        """Of a contiguous axis that programs share, where a smaller tile would leave fewer lanes idle."""
        return LEAST_RUN // self.itemsize if self.part.aligned and len(self.part.leading) == 1 else 64

    def row_room(self, axis: str, room: int) -> int:
        """The most lanes for an axis of rows, if the tile has `room` for so many."""
        return room

    def row_copies(self, axis: str) -> int:
        return 1

    def thread_lanes(self) -> int:
        """Of a loop's tile. Each lane has accumulators of its own, so a thread takes one vector."""
        return min(self.part.vector, 8)

    def loop_lanes(self) -> int:
        return self._looped_tile() * self.thread_lanes() // 8

    def _looped_tile(self) -> int:
        """Where no programs are gained by it, a small tile only makes a loop longer."""
        if self.split or self.constraints.shrink or self.constraints.strategy:
            return self.tile
        return max(self.tile, min(self.usual_tile(), HEAVY_THREADS * self.share))

    def loop_unroll(self, axis: str, tile: int, beside: int) -> int:
        room = 4 * self._looped_tile() // (beside * tile)
        return min(LOOP_UNROLL, max(1, room), ceil_divide(max(self.part.extents[axis], 1), tile))

    def ordered_loop(self, axis: str) -> Tiling:
        return Tiling(1, LOOP_UNROLL, loop=True)

    def resident_warps(self, lanes: int, block: int) -> int:
        """For a program with no loop, whose largest tile has `lanes`, and `block` elements with its copies."""
        return max(block // (32 * 32), min(4, block // (32 * 16)))

    def small_share(self) -> int:
        """The most elements for a thread, where the work leaves the device nearly idle."""
        return self.share

    def waves(self, warps: int) -> int:
        """Programs of a split reduction that a processor runs at once."""
        return min(8, 64 // warps)

    def least_programs(self) -> int:
        """For each processor. With fewer, long rows are split. Whole ones of odd length can load vectors."""
        return 1 if not self.part.aligned and self.part.bound == self.part.leading else LEAST_PROGRAMS

    def pipeline(self, axis: str) -> int:
        return 0

    def copied_axes(self) -> set[str]:
        """Those that each thread takes whole, with a copy of the code for each point."""
        part = self.part
        slow = part.bound - part.leading - part.scanned - part.held - part.ragged.keys()
        most = MOST_SUMMED_COPIES if stores_reduced_axes(part) else MOST_COPIES
        short = {axis for axis in slow if part.is_static(axis) and 0 < part.extents[axis] <= most}
        return short if part.size(short) <= MOST_COPIES and part.size(self.rows) >= AMPLE_ROWS else set()

    def _is_outer(self, axis: str) -> bool:
        return axis in self.rows or axis in self.split

    def held(self, space: frozenset[str]) -> int:
        """Elements of a space that one program holds, if it holds its inner axes whole."""

        def share(axis: str) -> int:
            if axis in self.tilings:
                return self.tilings[axis].block
            return self.least(axis) if self._is_outer(axis) else self.part.extents[axis]

        return math.prod(map(share, space))

    def _choose_splits(self, whole: set[str]) -> None:
        part, run = self.part, COLUMN_RUN if is_large(self.part) else LEAST_RUN
        while True:
            space = max(part.spaces, key=self.held)
            outer = (ceil_divide(part.extents[a], self.least(a, run)) for a in part.order if self._is_outer(a))
            enough = math.prod(outer) >= self.least_programs() * self.processors
            forced = self.constraints.strategy == "split" and not self.split
            if self.held(space) <= self.limit or (enough and not forced):
                return
            inner = [a for a in part.order if a in space and not self._is_outer(a) and a not in whole]
            # A scan is split only where it is alone, for its programs must then meet twice.
            inner = [a for a in inner if a not in part.scanned or (len(part.accumulations) == 1 and not self.split)]
            if not inner or part.scanned.intersection(self.split):
                return
            self.split.append(inner[-1])

    def _beside(self, axis: str, lanes_only: bool = False) -> int:
        """The most elements that the other axes bring into one tile with this one."""

        def share(other: str) -> int:
            if other in self.tilings:
                return self.tilings[other].tile if lanes_only else self.tilings[other].block
            return self.least(other)

        return max(math.prod(share(other) for other in space - {axis}) for space in self.part.spaces if axis in space)

    def _whole(self, axis: str) -> Tiling:
        """Hold all of an axis. A length such as 768 is three tiles of 256, and not one of 1024 with idle lanes."""
        extent = self.part.extents[axis]
        tile = power_above(extent)
        if axis in self.part.scanned or not self.part.is_static(axis):
            return Tiling(tile)
        lanes = self._beside(axis, lanes_only=True)
        if axis not in self.part.leading and lanes >= AMPLE_LANES and extent <= MOST_COPIES and tile != extent:
            return Tiling(1, extent)
        least = self.least_whole_tile() if axis in self.part.leading else 1
        fitting = snug(extent, tile, least=max(tile // 8, least))
        return Tiling(fitting, ceil_divide(extent, fitting))

    def _fits_whole(self, axis: str) -> bool:
        part = self.part
        # Beside a loop, each lane of a reduced axis holds accumulators too.
        accumulates = not self.fits or self.split
        shared = accumulates and any(axis in node.axes and len(node.axes) > 1 for node in part.accumulations)
        limit = min(self.limit, 2 * self.tile) if shared else self.limit
        return 0 < part.extents[axis] * self._beside(axis) <= limit

    def _row_lanes(self, axis: str, room: int) -> int:
        extent = self.part.extents[axis]
        tile = min(self.row_room(axis, room), power_above(extent))
        return snug(extent, tile, least=self.least_row_tile() if axis in self.part.leading else 1)

    def _left_for(self, axis: str, beside: int) -> int:
        """The room for an axis of rows. Slower axes that are reduced come first, or few programs would walk them."""
        part = self.part
        if self.split or axis in part.leading:
            return self.tile // beside
        waiting = part.bound - self.copied - self.tilings.keys()
        slower = max(part.size(space & waiting) for space in part.spaces if axis in space)
        # Where the faster axes are whole and short, its lanes make the run.
        run = 2 * LEAST_RUN // self.itemsize if all(tiling.resident for tiling in self.tilings.values()) else 1
        # Small work needs programs more than it needs long runs.
        most = min(self.tile, self.limit // max(slower, 1)) if self._is_small() else self.tile
        return max(self.tile // max(slower, 1), min(most, run)) // beside

    def _tiling(self, axis: str) -> Tiling:
        part, extent = self.part, self.part.extents[axis]
        forced = dict(self.constraints.tiles).get(axis)
        if axis in part.ordered & part.scanned:
            return Tiling(loop=True)
        if axis in part.held - part.cases:
            return Tiling(power_above(extent))
        if axis in part.ordered | self.copied:
            short = part.is_static(axis) and 0 < extent <= MOST_COPIES
            return Tiling(1, extent) if short else self.ordered_loop(axis)
        if not self._is_outer(axis) and self._fits_whole(axis):
            if not forced:
                return self._whole(axis)
            if extent <= MOST_COPIES * forced and axis not in part.scanned:
                return Tiling(forced, ceil_divide(extent, forced))
        beside = self._beside(axis)
        if axis in self.rows:
            tile = forced or self._row_lanes(axis, max(self.least(axis), power_below(self._left_for(axis, beside))))
            whole = part.is_static(axis) and 0 < extent <= tile
            return (
                Tiling(tile) if whole else Tiling(tile, min(self.row_copies(axis), power_above(extent // tile)), None)
            )
        lanes = 2 * self.tile if axis in part.scanned else self.loop_lanes()
        room = max(self.least(axis), power_below(lanes // beside))
        tile = forced or min(room, power_above(extent))
        if extent <= tile and not self._is_outer(axis) and extent:
            return Tiling(tile)
        unroll = min(self.loop_unroll(axis, tile, beside), max(1, 2 * self.share // self.thread_lanes()))
        if self.split and not self.part.bound.issuperset(self.split) and axis not in part.bound:
            unroll = 1
        return Tiling(tile, 1 if axis in part.scanned else self.constraints.unroll or unroll, loop=True)

    def _warps(self) -> int:
        part = self.part
        lanes = max(math.prod(self.tilings[a].tile for a in space) for space in part.spaces)
        block = max(math.prod(self.tilings[a].block for a in space) for space in part.spaces)
        looped = any(tiling.loop for tiling in self.tilings.values())
        programs = math.prod(ceil_divide(part.extents[a], self.tilings[a].block) for a in self.rows)
        if looped and part.scanned:
            warps = lanes // (32 * 16)
        elif looped or (programs < self.processors and not self.split and not part.leading & self.rows):
            warps = min(16, lanes // (32 * self.thread_lanes()))
        else:
            warps = self.resident_warps(lanes, block)
        # A small tile is bound by latency, so it takes as many threads as can load a vector each.
        warps = max(warps, min(4, lanes // (32 * part.vector)))
        warps = power_below(min(power_above(warps), lanes // (32 * 4)))
        return self.constraints.warps or min(32, max(warps, min(16, lanes // (32 * self.share))))

    def _spread(self, warps: int) -> None:
        """Give the split axes enough programs to fill the device once."""
        part = self.part
        rows = math.prod(ceil_divide(part.extents[a], self.tilings[a].block) for a in self.rows)
        cut = [node for node in part.accumulations if not set(node.axes).isdisjoint(self.split)]
        partial = sum(2 * node.dtype.itemsize * part.size(node.free - self.rows - set(self.split)) for node in cut)
        traffic = sum(access.bytes for access in part.accesses)
        affordable = int(PARTIAL_SHARE * traffic / (max(partial, 1) * self.processors))
        waves = max(1, min(self.waves(warps), max(affordable, LEAST_WARPS // warps)))
        wanted = self.constraints.programs or max(2, waves * self.processors // max(rows, 1))
        if partial <= LEAST_RUN and any(t.loop for axis, t in self.tilings.items() if axis not in self.split):
            # Each block is a long loop already, so many programs cost nothing and balance better.
            wanted = self.constraints.programs or max(wanted, MOST_FINISHING // max(part.size(self.rows), 1))
        for axis in self.split:
            tiling = self.tilings[axis]
            blocks = ceil_divide(part.extents[axis], tiling.block)
            if axis not in part.bound:
                self.tilings[axis] = replace(tiling, programs=None, loop=False)
            elif not part.is_static(axis):
                self.tilings[axis] = replace(tiling, programs=wanted)
            elif blocks:
                each = ceil_divide(blocks, wanted)
                self.tilings[axis] = replace(tiling, programs=ceil_divide(blocks, each), loop=each > 1)
            wanted = max(1, wanted // max(blocks, 1))

    def plan(self) -> Plan:
        free = [axis for axis in self.part.order if axis not in self.tilings]
        for axis in free:
            self.tilings[axis] = self._tiling(axis)
        if not (self.constraints.tiles or self.constraints.unroll):
            bound_copies(self.part, self.tilings, free)
        warps = self._warps()
        if self.split:
            self._spread(warps)
        if not (self.constraints.warps or self._finishing or is_large(self.part)):
            warps = shortening_warps(self.part, self.tilings, warps, self.small_share())
        turn_back(self.part, self.tilings)
        self.tilings |= {a: replace(self.tilings[a], pipeline=self.pipeline(a)) for a in free if self.tilings[a].loop}
        tilings = tuple((axis, self.tilings[axis]) for axis in self.part.order[::-1])
        return Plan(tilings, warps, self.part.vector * can_peel(self.part, self.tilings), planner=self.name)


def is_large(part: Part) -> bool:
    return part.size(part.largest) >= LEAST_LARGE


def stores_reduced_axes(part: Part) -> bool:
    return any(not part.bound.isdisjoint(store.free) for store in part.stores)


def snug(extent: int, tile: int, least: int) -> int:
    """The largest tile, down to `least`, that leaves at most a seventh of the lanes idle; or else `tile`."""
    size = tile
    while size >= max(least, 1):
        if ceil_divide(extent, size) * size * 6 <= extent * 7:
            return size
        size //= 2
    return tile
