"""Plans work whose matrix products run on tensor cores.

Each product gets one lane for its rows, one for its columns and one for its depth, and its other axes get none. One
lane is the rows of every tile that has it, and programs share it out. Short axes stay whole, so that a result can be
the operand of the next product. Long ones that are reduced get a pipelined loop, and the rest get programs.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import ceil_divide
from braze.dialects.ops.elementwise import ELEMENTWISE
from braze.dialects.target import Gpu
from braze.passes.nest.listing import blockwise
from braze.passes.nest.nest import Node, reachable
from braze.passes.schedule.cores import LEAST_SIDE, Roles, is_full_f32, least_depth, may_use_cores
from braze.passes.schedule.gpu.streaming import FORCED_TILE
from braze.passes.schedule.part import Part
from braze.passes.schedule.plan import Plan, Tiling, power_above, power_below
from braze.passes.schedule.ranges import lengthens, ranges_of
from braze.passes.schedule.situation import LONG

# A symbolic extent is planned as the first of these that holds it.
EXTENTS = (16, 64, 256, 2048)
# Below these, a tile would be mostly padding: the depth, and the multiply-adds of one matrix.
LEAST_DEPTH, LEAST_WORK = 8, 2048
# The rows that four warps multiply at once.
GROUP_ROWS = 64
# The longest axis that a program holds whole, and the columns of a tile along a longer one. `nearest_code` takes
# 204 us, and 222 with 128 columns; `late_interaction` 173, and 311 with 32.
MOST_WHOLE, COLUMNS = 256, 64
# Bytes of each row of the largest operand that one trip along the depth reads: with few columns, and with many.
STREAMED_RUN, DEPTH_RUN = 256, 128
# Elements of such a run. With 256, 64 rows by int8 weights take 47 us instead of 37.
MOST_DEPTH = 128
# Results that one thread holds.
ACCUMULATORS = 128
# Programs for each processor: the fewest that fill it, and those that stay to walk the rows.
LEAST_PROGRAMS, RESIDENT_PROGRAMS = 2, 4
# An operand that takes this many ops binds the kernel by arithmetic, and then more programs share the work out more
# evenly: 4-bit weights of 28672 x 8192 take 73 us with 8 for each processor, 84 with 2 and 85 with 14.
BUSY_OPS, BUSY_PROGRAMS = 4, 8
LEAST_TRIPS = 4
# Trips whose loads are in flight at once. With 2, `late_interaction` takes 14% longer, and with 5, 4-bit weights 25%.
PIPELINE = 3
# Bytes of a tile, from which it waits in shared memory.
LEAST_STAGED = 1024
# The rest of a processor's shared memory is left for changes of layout.
MOST_SHARED = 0.8
# With more matrices than this taken side by side, too few programs at a time would share each one's operands.
MOST_INTERLEAVED = 128
# Of an axis that no product has: the elements of a tile along it, and the longest to unroll.
OTHER_TILE, MOST_UNROLLED = 4096, 4
# The most weights that copies of the code unpack from one word, and the weights of a row that a trip then takes.
MOST_UNPACKED, UNPACKED_DEPTH = 16, 128


class _ProductPlanner:
    def __init__(self, part: Part, may_split: bool) -> None:
        self.part, self.may_split, self.constraints = part, may_split, part.situation.constraints
        self.processors = ceil_divide(part.situation.target.processors, part.situation.neighbours)
        self.extents = {axis: self._extent(axis) for axis in part.order}
        self.products = [node for node in part.accumulations if may_use_cores(node) and self._fills_tiles(node)]
        self.products.sort(key=lambda node: -self._size(node.free.union(node.axes)))
        self.lanes: list[str] = []
        # The other axes of the products.
        self.flat: set[str] = set()
        self.tilings: dict[str, Tiling] = {}
        # The two lanes of a product that is far from the last work on its tile, such as attention's first.
        self.scores: set[str] = set()

    def _extent(self, axis: str) -> int:
        part = self.part
        if isinstance(extent := part.nest.axes[axis], int):
            return extent
        return next((bound for bound in EXTENTS if not part.situation.reaches(extent, bound + 1, part.nest)), LONG)

    def _size(self, axes: Iterable[str]) -> int:
        return math.prod(self.extents[axis] for axis in axes)

    def _fills_tiles(self, product: Node) -> bool:
        roles = Roles.of(product)
        depth, first, second = map(self._size, roles)
        large = max(first, second) >= LEAST_SIDE and depth >= LEAST_DEPTH and depth * first * second >= LEAST_WORK
        return all(roles) and large

    def _choose_lanes(self) -> bool:
        """False if the products cannot agree. An axis that fills a tile is best, and then a contiguous one."""
        for product in self.products:
            for role, enough in zip(Roles.of(product), (LEAST_SIDE, GROUP_ROWS, GROUP_ROWS), strict=True):
                free = [axis for axis in self.part.order if axis in role - self.flat]
                if role.isdisjoint(self.lanes) and free:
                    self.lanes.append(max(free, key=lambda axis: min(self.extents[axis], enough)))
                if len(role.intersection(self.lanes)) != 1:
                    return False
            span = product.free.union(product.axes)
            if len(span.intersection(self.lanes)) != 3:
                return False
            self.flat |= span.difference(self.lanes)
        return True

    def _rows(self) -> tuple[str, str]:
        """The lanes of the largest product's rows and columns. Rows are best many, and not reduced."""
        own = [axis for axis in self.lanes if axis in self.products[0].free]

        def merit(axis: str) -> tuple[bool, bool, bool, int, int]:
            extent, is_free = self.extents[axis], axis not in self.part.bound
            everywhere = sum(axis in node.free for node in (*self.part.stores, *self.part.accumulations))
            # A loop along the depth of a later product keeps that one's results where they are.
            walked = extent > MOST_WHOLE and any(axis in node.axes for node in self.products)
            length = min(extent, MOST_WHOLE) * 64 + self.part.order.index(axis)
            return not walked, extent >= GROUP_ROWS, is_free, everywhere, length

        rows, columns = sorted(own, key=merit, reverse=True)
        return rows, columns

    def _least(self, axis: str) -> int:
        return max([LEAST_SIDE, *(least_depth(node) for node in self.products if axis in node.axes)])

    def _tile(self, axis: str, usual: int) -> int:
        usual = FORCED_TILE if self.constraints.strategy in ("loop", "split") else self.constraints.scaled(usual)
        # Without tensor cores, each thread has all of a tile's multiplications spelled out.
        usual //= 2 if axis in self.scores and is_full_f32(self.products[0]) else 1
        chosen = dict(self.constraints.tiles).get(axis) or min(usual, power_above(self.extents[axis]))
        return max(chosen, self._least(axis))

    def _depth_tile(self, axis: str, streams: bool) -> int:
        """Enough for each row of the largest operand to be read in long runs."""
        sources = reachable(node for node in self.products if axis in node.axes)
        loads = [access for access in self.part.accesses if access.node in sources and axis in access.strides]
        if (unpacked := self._size(filter(self._unpacks, self.flat))) > 1:
            return UNPACKED_DEPTH // unpacked
        if not loads or loads[0].fastest != axis:
            return COLUMNS
        return min(MOST_DEPTH, (STREAMED_RUN if streams else DEPTH_RUN) // loads[0].node.dtype.itemsize)

    def _unpacks(self, axis: str) -> bool:
        """Whether it counts the weights in a word of the largest operand, which should be read only once."""
        largest, part = self.part.accesses[0].node, self.part
        fits = part.is_static(axis) and MOST_UNROLLED < self.extents[axis] <= MOST_UNPACKED
        served = (arg for node in self.products for arg in node.args if largest in reachable([arg]))
        return fits and axis in self.flat and axis not in largest.free and any(axis in arg.free for arg in served)

    def _is_between(self, axis: str) -> bool:
        """Whether a product's result varies along it, and is then reduced along it."""
        reducing = (node for node in self.part.accumulations if axis in node.axes)
        sources = reachable(arg for node in reducing for arg in node.args)
        return any(node in sources and axis in node.free for node in self.products)

    def _has_scores(self, rows: str, columns: str) -> bool:
        """Whether several products meet on a tile, with operands of their own for it. A narrow layer's stay on chip."""
        meeting = [node for node in self.products if {rows, columns} <= node.free.union(node.axes)]
        tile = [node for node in meeting if {rows, columns} <= node.free]
        batched = any(arg.free & self.flat for node in tile for arg in node.args if columns in arg.free)
        is_shallow = all(self._size(node.axes) <= MOST_WHOLE for node in tile)
        return len(meeting) > 1 and bool(tile) and is_shallow and (batched or self.extents[columns] > MOST_WHOLE)

    def _shared_part(self, stages: int) -> float:
        """Of a processor's shared memory, what one program's tiles take. Two loads of one tile share theirs."""
        target, sizes = self.part.situation.target, {}
        assert isinstance(target, Gpu)
        for load in (node for node in reachable(self.products) if node.op == "load"):
            own = [self.tilings[axis] for axis in load.free - blockwise(load)]
            size, looped = math.prod(t.block for t in own) * load.dtype.itemsize, any(t.loop for t in own)
            start = expr.substitute(load.index, dict.fromkeys(load.free, 0))
            sizes[load.buffer, start, looped] = size * (stages if looped else 1) * (size > LEAST_STAGED)
        return sum(sizes.values()) / target.shared_bytes

    def _fit_scores(self, rows: str) -> int:
        """Returns the pipeline. Two programs on a processor hide each other's work, which is worth a shorter one."""
        (columns,) = self.scores - {rows}
        tiling = self.tilings[columns]
        if self._shared_part(PIPELINE - 1) > MOST_SHARED and tiling.loop and tiling.tile > self._least(columns):
            self.tilings[columns] = replace(tiling, tile=tiling.tile // 2)
        fit = [int(1 / max(self._shared_part(stages), 1 / 2)) for stages in (PIPELINE - 1, PIPELINE)]
        return PIPELINE if fit[1] >= fit[0] and self._shared_part(PIPELINE) <= MOST_SHARED else PIPELINE - 1

    def _in_order(self, lanes: list[str]) -> list[str]:
        """From the slowest axis. Where a mask makes the rows' work unequal, the longest of all the heads go first."""
        others, rows = [axis for axis in self.part.order[::-1] if axis not in lanes], lanes[0]
        reductions = [node for node in self.part.accumulations if self.scores & set(node.axes)]
        live = ranges_of(reductions, min(self.scores - {rows}), ()).live if self.scores else None
        if live is None or rows not in live.condition.free or self.tilings[rows].loop:
            return [*others, *lanes]
        self.tilings[rows] = replace(self.tilings[rows], descending=lengthens(live, rows))
        few = self._size(axis for axis in others if self.tilings[axis].on_grid) <= MOST_INTERLEAVED
        return [rows, *others, *lanes[1:]] if few else [*others, *lanes]

    def _along_lane(self, axis: str, streams: bool) -> Tiling:
        extent, is_depth = self.extents[axis], any(axis in node.axes for node in self.products)
        in_results = any(axis in node.free for node in self.products)
        # A product that does not vary along the axis would be computed again by each program along it.
        shared = any(axis not in node.free.union(node.axes) for node in self.products)
        most = COLUMNS if axis in self.scores else MOST_WHOLE if axis in self.part.bound or shared else 2 * COLUMNS
        if extent <= most:
            tile = self._tile(axis, COLUMNS if self._is_between(axis) else MOST_WHOLE)
            if extent <= MOST_UNROLLED * tile and (extent <= tile or self.constraints.shrink <= 0):
                return Tiling(tile, ceil_divide(extent, tile))
        if axis not in self.part.bound:
            usual = COLUMNS if axis in self.scores else 2 * COLUMNS
            return Tiling(self._tile(axis, usual), loop=True) if shared else self._spread(axis, usual)
        usual = self._depth_tile(axis, streams) if is_depth and not in_results else COLUMNS
        return Tiling(self._tile(axis, usual), self.constraints.unroll or 1, loop=True)

    def _spread(self, axis: str, usual: int) -> Tiling:
        tile = self._tile(axis, usual)
        return Tiling(tile, programs=1 if self.part.is_static(axis) and self.extents[axis] <= tile else None)

    def _along_other(self, axis: str) -> Tiling:
        extent, tile = self.extents[axis], 1
        if any(self._sums_both(axis, lane) and self._is_between(lane) for lane in self.lanes):
            # Each trip along it has scores of its own, so copies of the code would share nothing.
            return Tiling(loop=True)
        is_short = self.part.is_static(axis) and extent <= MOST_UNROLLED and axis in self.part.bound | self.part.cases
        if is_short or self._unpacks(axis):
            return Tiling(1, extent)
        if axis not in self.flat:
            spaces = (space & self.tilings.keys() for space in self.part.spaces if axis in space)
            beside = max(math.prod(self.tilings[other].block for other in space) for space in spaces)
            tile = min(power_above(extent), power_below(OTHER_TILE // beside))
        if axis not in self.part.bound:
            return Tiling(tile, programs=None)
        # Beside a short depth, such as a small group of weights, a trip takes several.
        depths = [self.tilings[lane].block for lane in self.lanes if self._sums_both(axis, lane)]
        depth = min(depths, default=COLUMNS) * self._size(filter(self._unpacks, self.flat))
        unroll = self.constraints.unroll or min(power_below(COLUMNS // depth), extent)
        return Tiling(tile, unroll, loop=True) if extent > tile else Tiling(tile)

    def _sums_both(self, axis: str, lane: str) -> bool:
        return lane in self.tilings and any({axis, lane}.issubset(node.axes) for node in self.products)

    def _width(self, rows: str) -> int:
        """The columns of results that a program holds at once: those of its two widest products."""
        spans = (node.free - {rows} for node in self.products)
        widths = [math.prod(self.tilings[axis].block for axis in span if axis in self.tilings) for span in spans]
        return sum(sorted(widths)[-2:])

    def _programs(self) -> int:
        spread = ((axis, tiling) for axis, tiling in self.tilings.items() if tiling.on_grid)
        return math.prod(t.programs or ceil_divide(self.extents[axis], t.block) for axis, t in spread)

    def _along_rows(self, rows: str, streams: bool) -> Tiling:
        many = self._programs() * self.extents[rows] >= 2 * GROUP_ROWS * LEAST_PROGRAMS * self.processors
        tiling = self._spread(rows, 2 * GROUP_ROWS if many and not (streams or self.scores) else GROUP_ROWS)
        if rows in self.part.bound and tiling.on_grid and not (self.may_split and self.part.is_static(rows)):
            # Even an empty axis needs a program, to write the result of reducing nothing.
            return Tiling(tiling.tile, programs=RESIDENT_PROGRAMS * self.processors if self.may_split else 1, loop=True)
        return tiling

    def _share(self, axis: str, programs: int) -> None:
        tiling = self.tilings[axis]
        blocks = ceil_divide(self.extents[axis], tiling.block)
        if self.part.is_static(axis):
            programs = ceil_divide(blocks, ceil_divide(blocks, programs))
        self.tilings[axis] = replace(tiling, programs=programs, loop=True)

    def _least_programs(self, rows: str, columns: str) -> int:
        own = [node for node in reachable(self.products[0].args) if rows in node.free]
        looks_up = any(check.free & self.part.bound for node in own for check in node.checks)
        ops = sum(node.op in ELEMENTWISE for node in own)
        is_busy = (ops >= BUSY_OPS or looks_up) and self.extents[columns] <= LEAST_SIDE
        return (BUSY_PROGRAMS if is_busy else LEAST_PROGRAMS) * self.processors

    def _fill_device(self, rows: str, least: int) -> None:
        looped = [axis for axis in self.part.order[::-1] if self.tilings[axis].loop]
        if not looped:
            # What does not vary along the rows, such as weights, is then loaded once for many of them.
            wanted = self.constraints.programs or RESIDENT_PROGRAMS * self.processors
            if self.tilings[rows].on_grid and ceil_divide(self.extents[rows], self.tilings[rows].block) >= 2 * wanted:
                self._share(rows, wanted)
        is_brief = self.scores or least > LEAST_PROGRAMS * self.processors
        for axis in looped:
            tiling, forced = self.tilings[axis], self.constraints.strategy == "split"
            if not tiling.on_grid and axis not in self.part.ordered and (self.may_split or axis not in self.part.bound):
                blocks = ceil_divide(self.extents[axis], tiling.block)
                # One query's attention takes 6.9 us with a trip for each processor, and 9.4 with four for a quarter.
                trips = max(1, self._programs() * blocks // self.processors) if is_brief else LEAST_TRIPS
                most = blocks // (1 if forced else min(trips, LEAST_TRIPS))
                wanted = self.constraints.programs or max(2 * forced, least // self._programs())
                if min(most, wanted) > 1 and self.constraints.strategy != "loop":
                    return self._share(axis, min(most, wanted))

    def plan(self) -> Plan | None:
        part = self.part
        unserved = any(node.reducer.ordered and node not in self.products for node in part.accumulations)
        if not self.products or part.scanned or unserved or 0 in self.extents.values() or not self._choose_lanes():
            return None
        rows, columns = self._rows()
        # With few columns, the time goes to reading the operand that has the rows.
        streams = (
            self.extents[columns] <= COLUMNS and max(map(self.extents.__getitem__, self.products[0].axes)) > COLUMNS
        )
        self.scores = next(
            ({rows, axis} for axis in self.lanes if axis != rows and self._has_scores(rows, axis)), set()
        )
        results = [axis for axis in self.lanes if axis != rows and any(axis in node.free for node in self.products)]
        lanes = [rows, *results, *(axis for axis in self.lanes if axis != rows and axis not in results)]
        self.tilings = {axis: self._along_lane(axis, streams) for axis in lanes[1:]}
        self.tilings |= {axis: self._along_other(axis) for axis in part.order if axis in self.flat}
        self.tilings[rows] = self._along_rows(rows, streams)
        for axis in (axis for axis in part.order if axis not in self.tilings):
            self.tilings[axis] = self._along_other(axis)
        pipeline = self._fit_scores(rows) if self.scores else PIPELINE
        self._fill_device(rows, self._least_programs(rows, columns))
        held = self.tilings[rows].tile * self._width(rows)
        warps = min(4, power_below(held // 256)) if held <= 4 * 32 * ACCUMULATORS // 2 else 8
        order = self._in_order(lanes)
        tilings = tuple((axis, self.tilings[axis]) for axis in order)
        warps = self.constraints.warps or min(warps, max(4, self.tilings[rows].tile // 16))
        return Plan(tilings, warps, copies=True, cores=pipeline, planner="products")


def plan_products(part: Part, may_split: bool) -> Plan | None:
    return _ProductPlanner(part, may_split).plan() if any(map(may_use_cores, part.accumulations)) else None
