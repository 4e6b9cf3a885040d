"""Plans for a CPU. A tile is a vector or two, and a program is one turn of a loop that the threads share."""

import math
from dataclasses import dataclass, replace

from braze.dialects.algebra.expr import Size, ceil_divide, product
from braze.passes.nest.nest import reachable
from braze.passes.schedule.cpu.lanes import lane_axes
from braze.passes.schedule.part import Part
from braze.passes.schedule.plan import Plan, Tiling, power_above, power_below

# Elements of one program: of pointwise work, and at least of a split reduction.
POINTWISE_CHUNK, SPLIT_CHUNK = 8192, 32768
# The side of a transposed block. Its cache lines are all used before they are evicted.
TRANSPOSED_SIDE = 64
# With fewer programs than this, long rows are split; into at most this many each.
LEAST_PROGRAMS, MOST_SPLIT = 16, 256
# Elements that a split program reads for each partial result that it writes.
PARTIAL_RATIO = 32
# A reduction that walks rows at least this many bytes apart takes few enough at a time for the prefetcher to follow.
FAR_ROWS = 2048
# The one bound on the length of all cached rows of symbolic length.
CACHED_ROW = 32768
# Copies of the code: of a short axis taken whole, of a loop's body, and of results that share one costly value.
SHORT_AXIS, UNROLL, SHARING = 8, 4, 16
# A pair's sum of this length is one chain of additions. More results then share it, and several run side by side.
# Training attention of width 64 took 2.7 s with 16 results and 2 chains, 1.9 s with 8 chains, 1.4 s with 32 results.
LONG_SUM, SHARING_SUMS, CHAINS = 16, 32, 8
# Ops that are long chains of dependent instructions, and the least extent on which wider tiles repay their tail.
POLYNOMIALS, LONG_AXIS = ("exp", "fast_exp", "log", "erf", "erfinv", "tanh", "philox"), 512
# Copies stop at about this many nodes, which keeps LLVM quick.
MOST_NODES = 160
# Work is pairwise from this many points for each element that it loads.
LEAST_REUSE = 8
# A float sum takes this many trips before it adds their total to the level above.
CASCADE, MOST_LEVELS = 16, 4


@dataclass(frozen=True)
class Loop(Tiling):
    """A loop over whole blocks, with no mask, and then one over the tiles that are left."""

    loop: bool = True
    # With `programs` None, the most blocks of one program.
    trips: int = 1
    # Levels of partial sums above the innermost.
    levels: int = 0
    # If the row stays in the cache, a bound on its length.
    cached: int = 0
    # Whether elements join a running result one by one. Otherwise a trip's own are merged first.
    chained: bool = False

    @property
    def resident(self) -> bool:
        return self.cached > 0

    def program_count(self, extent: Size) -> Size:
        if self.programs is None:
            return ceil_divide(extent, self.block * self.trips)
        return super().program_count(extent)


class CpuPlanner:
    def __init__(self, part: Part, may_split: bool) -> None:
        self.part, self.may_split = part, may_split
        self.constraints = part.situation.constraints
        double = any(node.dtype.is_float and node.dtype.bits == 64 for node in part.nodes if node.free)
        self.width = part.situation.target.vector_bytes // (8 if double else 4)
        self.lanes = lane_axes(part, self.width)
        self.space = part.largest
        loaded = max((part.size(a.node.free) for a in part.accesses if a.node.op == "load"), default=math.inf)
        self.pairwise = bool(part.accumulations) and part.size(self.space) >= LEAST_REUSE * loaded
        inner = reachable(arg for node in part.accumulations for arg in node.args) if self.pairwise else []
        # The axes of the pairs that each take a long sum of their own, such as attention's scores.
        self.summed = {a for n in inner if n.op == "reduce" and part.size(n.axes) >= LONG_SUM for a in n.free}
        self.tilings = {axis: Tiling(1, part.extents[axis]) for axis in sorted(part.cases)}

    def plan(self) -> Plan:
        part = self.part
        if not part.accumulations and part.rows | part.cases == set(part.order):
            self._pointwise()
        else:
            self._accumulating()
        # A scan carries its total from trip to trip, so its loop is the innermost.
        order = sorted(part.order[::-1], key=part.scanned.__contains__)
        return Plan(tuple((axis, self.tilings[axis]) for axis in order), warps=1, copies=True, planner="vectors")

    def _tile(self, axis: str, vectors: int = 2) -> int:
        if axis not in self.lanes:
            return 1
        usual = min(vectors * self.width, power_above(self.part.extents[axis]))
        return dict(self.constraints.tiles).get(axis, usual)

    def _room(self, axis: str, least: int = 1) -> int:
        """How many copies the axis may have, beside those of the axes that are planned already."""
        copies = (
            math.prod(self.tilings[other].unroll for other in span if other in self.tilings)
            for node in self.part.nodes
            if axis in (span := node.free.union(node.axes))
        )
        return max(least, MOST_NODES // sum(copies))

    def _is_short(self, axis: str, most: int, tile: int = 1) -> bool:
        return self.part.is_static(axis) and 0 < self.part.extents[axis] <= most * tile

    def _pointwise(self) -> None:
        part, room = self.part, POINTWISE_CHUNK
        if across := self._transposed():
            trips = TRANSPOSED_SIDE // self.width
            self.tilings[self.lanes[0]] = Loop(self.width, programs=None, trips=trips)
            self.tilings[across] = Loop(1, self.width, programs=None, trips=trips)
            room = 1
        # A polynomial is one long chain, and four side by side run a fifth quicker than two.
        chains = any(node.op in POLYNOMIALS for node in part.nodes)
        for axis in (axis for axis in part.order if axis not in self.tilings):
            extent = part.extents[axis]
            tile = self._tile(axis, 4 if chains and extent >= LONG_AXIS else 2)
            # Copies pay only where a loop would do next to nothing in each trip.
            copies = (
                min(UNROLL, self._room(axis)) if axis not in self.lanes and room * SHARING >= POINTWISE_CHUNK else 1
            )
            if self._is_short(axis, copies, tile):
                self.tilings[axis] = Tiling(tile, ceil_divide(extent, tile))
            elif room >= 2 * tile:
                self.tilings[axis] = Loop(tile, self.constraints.unroll or 1, programs=None, trips=room // tile)
            else:
                self.tilings[axis] = Tiling(tile, programs=None)
            room = room // max(extent, 1) if part.is_static(axis) else 1

    def _transposed(self) -> str | None:
        """The axis along which a large operand is contiguous, if that is not the lanes' and squares of both fit."""
        part = self.part
        if not self.lanes or self.constraints.tiles or part.extents[self.lanes[0]] < self.width:
            return None
        for access in part.heavy:
            across = access.fastest
            crossed = access.strides.get(self.lanes[0], 0) > 1 and not access.node.checks
            if crossed and across and access.strides[across] == 1 and part.extents[across] >= self.width:
                return across if across not in self.tilings and self._room(across) * 4 >= self.width else None
        return None

    def _accumulating(self) -> None:
        part = self.part
        for axis in sorted(part.held):
            self.tilings[axis] = Tiling(tile := self._tile(axis), ceil_divide(part.extents[axis], tile))
        others = [axis for axis in part.order if axis not in self.lanes and axis not in self.tilings]
        # Each trip along such an axis would compute a pair's value again.
        sharing = [axis for axis in others if self.pairwise and axis not in part.rows | part.bound | part.scanned]
        for axis in sharing:
            most = SHARING_SUMS if self.summed else SHARING
            copies = max(1, most // math.prod(tiling.unroll for tiling in self.tilings.values()))
            whole = self._is_short(axis, copies)
            self.tilings[axis] = Tiling(1, part.extents[axis]) if whole else Loop(1, copies)
        for axis in (axis for axis in self.lanes if axis not in part.held):
            self.tilings[axis] = self._along_lanes(axis, 1 if sharing or axis in part.scanned else 2)
        if not sharing and (blocked := self._blocked()):
            unroll = min(UNROLL, power_below(part.extents[blocked]))
            self.tilings[blocked] = Tiling(1, unroll, programs=None) if blocked in part.rows else Loop(1, unroll)
        for axis in (axis for axis in others if axis not in self.tilings):
            if axis in part.rows:
                self.tilings[axis] = Tiling(programs=None)
            elif sharing and axis in self.summed - part.ordered - part.scanned and part.extents[axis] >= CHAINS:
                self.tilings[axis] = Loop(1, self.constraints.unroll or CHAINS, chained=True)
            else:
                self.tilings[axis] = self._inner(axis)
        split = self._split()
        for axis, tiling in self.tilings.items():
            if isinstance(tiling, Loop):
                cached = 0 if split else self._cached(axis, tiling)
                self.tilings[axis] = replace(tiling, levels=self._levels(axis, tiling), cached=cached)

    def _along_lanes(self, axis: str, vectors: int) -> Tiling:
        part, tile = self.part, self._tile(axis, vectors)
        tiles = ceil_divide(part.extents[axis], tile)
        if axis in part.scanned:
            return Tiling(tile) if self._is_short(axis, 1, tile) else Loop(tile)
        unroll = 1 if self.pairwise else power_below(min(UNROLL, self._room(axis) // 2))
        if axis in part.rows:
            return Tiling(tile, max(1, min(unroll, tiles)), programs=None)
        if self._is_short(axis, unroll, tile) and self.constraints.strategy not in ("loop", "split"):
            return Tiling(tile, tiles)
        return Loop(tile, self.constraints.unroll or unroll)

    def _blocked(self) -> str | None:
        """The axis whose copies share each vector that pairwise work loads."""
        part = self.part
        lanes = [axis for axis in self.lanes if axis in self.space]
        if not self.pairwise or not lanes or part.scanned:
            return None
        vectors = [access.node.free for access in part.accesses if access.node.op == "load"]
        shared = max((free for free in vectors if lanes[0] in free), key=part.size, default=self.space)
        return max(sorted(self.space - shared - part.ordered - part.cases), key=part.extents.__getitem__, default=None)

    def _inner(self, axis: str) -> Tiling:
        part, room = self.part, self._room(axis, least=0)
        if axis in part.scanned:
            return Loop()
        if self._is_short(axis, min(SHORT_AXIS, 2 * room)) and self.constraints.strategy not in ("loop", "split"):
            return Tiling(1, part.extents[axis])
        # Copies help only the innermost loop of a reduction.
        looped = {other for other, tiling in self.tilings.items() if tiling.loop}
        innermost = any(axis in node.axes and looped.isdisjoint(node.axes) for node in part.accumulations)
        unroll = power_below(min(UNROLL, room)) if innermost and (self.pairwise or not looped) else 1
        return Loop(1, self.constraints.unroll or unroll, chained=axis in part.ordered or self.pairwise)

    def _split(self) -> bool:
        """Share out the slowest loop that can be, where rows are few or a reduction walks down columns."""
        part, strategy = self.part, self.constraints.strategy
        if strategy not in (None, "split") or part.scanned:
            return False
        programs = product(ceil_divide(part.nest.axes[axis], self.tilings[axis].block) for axis in part.rows)
        work = part.size(self.space - part.rows) * math.prod(self.tilings[axis].block for axis in part.rows)
        heaviest, split = part.heavy[0], False
        for axis in part.order[::-1]:
            tiling = self.tilings[axis]
            fixed = axis in part.ordered or (axis in part.bound and not self.may_split)
            if fixed or axis not in self.space or not isinstance(tiling, Loop):
                continue
            results = [node.free for node in part.accumulations if axis in node.axes]
            partial = max(map(part.size, results), default=0)
            most = min(MOST_SPLIT, part.size(self.space) // max(PARTIAL_RATIO * partial, 1))
            far = heaviest.strides.get(axis, 0) * heaviest.node.dtype.itemsize >= FAR_ROWS
            columns = far and not self.pairwise and any(not free.isdisjoint(self.lanes) for free in results)
            if strategy == "split":
                count = 1 if split else self.constraints.programs or 2
            elif columns and heaviest.bytes > 4 * part.situation.target.cache_bytes:
                count = most
            else:
                count = min(most, work // SPLIT_CHUNK)
                count = 1 if count > 1 and part.situation.reaches(programs, LEAST_PROGRAMS, part.nest) else count
            if count > 1:
                blocks = ceil_divide(part.extents[axis], tiling.block)
                if part.is_static(axis):
                    count = ceil_divide(blocks, ceil_divide(blocks, count)) if blocks else 1
                elif strategy is None:
                    count = LEAST_PROGRAMS if count < MOST_SPLIT else MOST_SPLIT
                self.tilings[axis] = replace(tiling, programs=count)
                programs, work, split = programs * count, work // count, split or count > 1
        return split

    def _levels(self, axis: str, tiling: Loop) -> int:
        part = self.part
        rounds = any(node.op == "reduce" and node.rounds and axis in node.axes for node in part.accumulations)
        if not rounds or axis in part.ordered:
            return 0
        trips = part.extents[axis] // (tiling.block * (tiling.programs or 1))
        levels = sum(trips > 2 * CASCADE**level for level in range(1, MOST_LEVELS + 1))
        # Short rows of symbolic length share the variant of longer ones.
        return levels if part.is_static(axis) else max(levels, 1)

    def _cached(self, axis: str, tiling: Loop) -> int:
        part = self.part
        held = part.size(self.space - part.rows) * math.prod(self.tilings[row].block for row in part.rows)
        if (
            self.pairwise
            or self.constraints.strategy == "loop"
            or not (part.is_static(axis) or part.extents[axis] <= CACHED_ROW)
        ):
            return 0
        if held * part.heavy[0].node.dtype.itemsize > part.situation.target.cache_bytes // 2:
            return 0
        return ceil_divide(part.extents[axis] if part.is_static(axis) else CACHED_ROW, tiling.tile) * tiling.tile
