"""Plans reductions across the contiguous axis, which keep a result for each element of a row."""

import itertools

from braze.dialects.algebra.expr import ceil_divide
from braze.dialects.target import Gpu
from braze.passes.nest.nest import Node
from braze.passes.schedule.cores import is_product
from braze.passes.schedule.gpu.effort import instructions, thread_share
from braze.passes.schedule.gpu.rows import MOST_PRODUCT_WARPS, Rows, reads_again
from braze.passes.schedule.gpu.streaming import (
    AMPLE_LANES,
    LEAST_RUN,
    MOST_SUMMED_COPIES,
    SINGLE_PASS_ROW,
    Streaming,
    is_large,
    snug,
    stores_reduced_axes,
)
from braze.passes.schedule.part import Part
from braze.passes.schedule.plan import Constraints, Plan, Tiling, elements, power_above, power_below

# A reduction down columns: its threads, the rows that each has in flight, and the programs on a processor. Over 33
# kernels, 16 rows take 5% longer, and so do 6 programs.
DOWNWARD_THREADS, DOWNWARD_UNROLL, DOWNWARD_WAVES = 128, 8, 4
# The bytes of a row in one tile. Rows that cannot be loaded as vectors take shorter runs, and twice the threads.
DOWNWARD_RUN, ODD_RUN = 2048, 256
# Trips whose loads are in flight at once, in a loop of at least so many, and their share of shared memory. Without
# a pipeline, 41 kernels take 8% longer.
PIPELINE, LEAST_TRIPS, MOST_SHARED = 3, 4, 0.6
# A loop that carries column partials is short of registers: it takes this many rows a trip, and a thread needs about
# this many registers for itself and for each tensor that it reads. `layer_norm_train` takes 12% longer with 1 row,
# 24% with 4, and 41% with 64 registers.
COLUMN_UNROLL = 2
COLUMN_REGISTERS = 32
REGISTER_FILE = 65536
# A thread takes whole columns of up to this many elements, if there are this many times their square. Statistics of
# 32 x 98304 take 9 us so, and 22 with lanes down the columns; their gradient 12 and 29.
MOST_STACKED, AMPLE_COLUMNS = 64, 64
# The elements of a thread's stack, its accesses, and its instructions.
STACKED_ELEMENTS, STACKED_ACCESSES, STACKED_INSTRUCTIONS = 32, 192, 6144
# A program's warps, and the programs for each processor below which a thread takes fewer columns.
STACK_WARPS, STACK_PROGRAMS = 4, 4


def plan_stacks(part: Part) -> Plan | None:
    """Short columns. Each thread has its own, so that none exchanges anything, or repeats the work for a column."""
    down, extents = set(part.order) - part.rows, part.extents
    if part.situation.constraints != Constraints() or not down or down != part.bound or part.scanned or part.ragged:
        return None
    if len(part.leading) != 1 or not part.leading <= part.rows or not all(map(part.is_static, down)):
        return None
    height, columns, threads = part.size(down), part.size(part.rows), 32 * STACK_WARPS
    if not 0 < height <= MOST_STACKED or columns < AMPLE_COLUMNS * height**2 or any(map(is_product, part.nodes)):
        return None
    run = part.size(itertools.takewhile(part.rows.__contains__, part.order))
    if run * part.heavy[0].node.dtype.itemsize < part.situation.target.sector_bytes:
        return None
    # A warp should read whole cache lines.
    least = max(1, 4 * part.vector // part.situation.target.vector_bytes)
    most = min(STACKED_ELEMENTS // height, 2 * thread_share(part) // height, part.vector, 8)
    programs = STACK_PROGRAMS * part.situation.target.processors
    each = max(least, power_below(min(most, columns // (threads * programs))))
    accesses = sum(part.size(access.node.free & down) for access in part.accesses)
    code = each * sum(instructions([node]) * part.size(node.free.union(node.axes) & down) for node in part.nodes)
    if accesses > STACKED_ACCESSES or code > STACKED_INSTRUCTIONS:
        return None
    tilings, room = {axis: Tiling(1, extents[axis]) for axis in down}, threads * each
    for axis in (axis for axis in part.order if axis in part.rows):
        tile = snug(extents[axis], min(room, power_above(extents[axis])), 32 * least if axis in part.leading else 1)
        tilings[axis], room = Tiling(tile, programs=None), room // tile
    warps = max(1, STACK_WARPS // room)
    return Plan(tuple((axis, tilings[axis]) for axis in part.order[::-1]), warps, planner="stacks")


def _loads_ahead(part: Part) -> bool:
    """Whether it gains from a pipeline, which copies whole vectors. A lone softmax is bound by its instructions."""
    plain = part.aligned and not any(node.checks or (node.op == "store" and node.kind) for node in part.nodes)
    return plain and (len(part.heavy) > 1 or not any(node.op in ("exp", "fast_exp") for node in part.nodes))


def _pipeline(planner: Streaming, axis: str) -> int:
    part, tilings, target = planner.part, planner.tilings, planner.part.situation.target
    assert isinstance(target, Gpu)
    loads = (access.node for access in part.accesses if access.node.op == "load" and axis in access.strides)
    staged = (PIPELINE - 1) * sum(elements(tilings, load.free) * load.dtype.itemsize for load in loads)
    trips = ceil_divide(part.extents[axis], tilings[axis].block * (tilings[axis].programs or 1))
    return PIPELINE * (_loads_ahead(part) and trips >= LEAST_TRIPS and staged <= MOST_SHARED * target.shared_bytes)


class Downward(Streaming):
    """Columns alone, read once in a launch. Each thread walks far down its own before the lanes meet."""

    name = "downward"

    @staticmethod
    def suits(part: Part) -> bool:
        if part.situation.constraints.strategy or part.scanned or len(part.leading) != 1:
            return False
        if not (part.leading <= part.rows and is_large(part)):
            return False
        # A variance or a log-sum takes one pass by the correction term.
        return not (reads_again(part) and stores_reduced_axes(part)) or bool(Rows(part, True).split)

    def resident_limit(self) -> int:
        return DOWNWARD_THREADS * min(self.part.vector, 8) * (1 if self.part.aligned else 2)

    def tile_elements(self) -> int:
        return self.resident_limit()

    def least(self, axis: str, run: int = LEAST_RUN) -> int:
        run = DOWNWARD_RUN if self.part.aligned else ODD_RUN
        lanes = min(power_above(self.part.extents[axis]), self.tile, run // self.itemsize)
        return lanes if axis in self.part.leading else 1

    def row_room(self, axis: str, room: int) -> int:
        return self.least(axis) if axis in self.part.leading else room

    def loop_lanes(self) -> int:
        return self.tile

    def loop_unroll(self, axis: str, tile: int, beside: int) -> int:
        rows = DOWNWARD_UNROLL // (2 if _loads_ahead(self.part) else 1)
        copies = beside // self._beside(axis, lanes_only=True)
        return min(
            max(1, max(2, rows // max(self.reads, 1)) // copies), ceil_divide(max(self.part.extents[axis], 1), tile)
        )

    def waves(self, warps: int) -> int:
        return min(DOWNWARD_WAVES, DOWNWARD_WAVES * 4 // warps)

    def least_programs(self) -> int:
        return DOWNWARD_WAVES

    def pipeline(self, axis: str) -> int:
        return _pipeline(self, axis)


def _columns(part: Part) -> list[Node]:
    return [node for node in part.accumulations if node.op == "reduce" and node.free & part.leading - part.rows]


class ColumnPartials(Rows):
    """Columns, while other reductions take the rows or the rows are stored: a norm's gradients, for one."""

    name = "column-partials"
    # With 2, large kernels take up to 3 times as long.
    product_warps = MOST_PRODUCT_WARPS

    @staticmethod
    def suits(part: Part) -> bool:
        return bool(_columns(part))

    def resident_limit(self) -> int:
        return self.room_for(self.reads + len(_columns(self.part)))

    def least_whole_tile(self) -> int:
        # Copies multiply a thread's accumulators, so a row of partials keeps enough lanes for four warps.
        return 4 * 32 * self.thread_lanes() if self.split else super().least_whole_tile()

    def thread_lanes(self) -> int:
        return 8

    def copied_axes(self) -> set[str]:
        """Beside a long row, a short axis would multiply the warps as lanes, and the loads as programs.

        A norm's gradient that also feeds four experts takes 36 us with copies, and 51 with lanes.
        """
        part, usual = self.part, super().copied_axes()
        others = set(part.order) - part.rows - part.leading - part.scanned - part.held - part.ragged.keys()
        short = usual | {a for a in others if part.is_static(a) and 0 < part.extents[a] <= MOST_SUMMED_COPIES}
        is_long = len(part.leading) == 1 and part.size(part.leading) >= AMPLE_LANES
        return short if is_long and part.size(short) <= MOST_SUMMED_COPIES else usual

    def loop_lanes(self) -> int:
        return self.tile // 2

    def loop_unroll(self, axis: str, tile: int, beside: int) -> int:
        if axis not in self.split:
            return super().loop_unroll(axis, tile, beside)
        return COLUMN_UNROLL if beside <= SINGLE_PASS_ROW else 1

    def waves(self, warps: int) -> int:
        registers = 32 * warps * COLUMN_REGISTERS * (1 + min(self.reads, 3))
        return min(super().waves(warps), REGISTER_FILE // registers)

    def pipeline(self, axis: str) -> int:
        return _pipeline(self, axis) if axis in self.split else 0
