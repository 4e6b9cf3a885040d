"""Plans reductions and scans along rows. A row that fits stays in registers, and a longer one gets a loop."""

import math

from braze.passes.nest.nest import reachable
from braze.passes.schedule.cores import Roles, is_product
from braze.passes.schedule.gpu.streaming import COLUMN_RUN, LEAST_RUN, SINGLE_PASS_ROW, Streaming, is_large
from braze.passes.schedule.part import Part
from braze.passes.schedule.plan import Tiling, power_below

# The longest row to keep in registers, by the number of long values that are kept. With half, `softmax_32k` takes
# 13% longer.
RESIDENT_ROW = {1: 32768, 2: 16384, 3: 16384}
# Rows that cannot be loaded as vectors are spread over the warps, an element to a thread. These lengths take 15 to 60%
# less time with two warps than with four.
SHORT_ODD_ROWS = range(33, 257)
# Long columns that a program holds: how many side by side, their most elements, and a thread's share. A softmax down
# 256 x 201330 takes 133 us so, 225 with 16 columns, and 157 with twice the share.
ABREAST, MOST_HELD, THREAD_HELD = 64, 24576, 64
# With a product of matrices on its lanes, a tile has three axes, and more warps than this would exchange most of it.
MOST_PRODUCT_WARPS = 4


def reads_again(part: Part) -> bool:
    """A value that varies along an axis, and needs a reduction over it, makes a second pass."""
    waiting = [*part.stores, *(arg for node in part.accumulations for arg in node.args)]
    return any(r.op == "reduce" and n.free.intersection(r.axes) for n in waiting for r in reachable([n]))


class Rows(Streaming):
    name = "rows"
    # In the place of too many. Over 12 kernels, 16 warps take 1.5 times as long, and 4 take 1.25 times.
    product_warps = 2

    @staticmethod
    def suits(part: Part) -> bool:
        return True

    def resident_limit(self) -> int:
        if self.part.scanned and not self.part.aligned:
            # A thread then has no neighbours to scan by itself, and every element is exchanged.
            return SINGLE_PASS_ROW
        return self.room_for(self.reads) if self.part.scanned or reads_again(self.part) else super().resident_limit()

    def room_for(self, kept: int) -> int:
        wide = any(node.dtype.is_float and node.dtype.bits == 64 for node in self.part.nodes if node.free)
        return RESIDENT_ROW.get(max(kept, 1), SINGLE_PASS_ROW) // (2 if wide else 1)

    def _whole(self, axis: str) -> Tiling:
        """A row that would lie across two warps is two tiles for one, which needs no barrier to reduce it."""
        part, whole = self.part, super()._whole(axis)
        alone = part.bound == part.leading == {axis} and part.aligned and not (part.scanned or part.ordered)
        spans_two = whole == Tiling(2 * 32 * part.vector) and part.is_static(axis) and self.share >= 2 * part.vector
        return Tiling(whole.tile // 2, 2) if alone and spans_two and is_large(part) else whole

    def _holds_large_columns(self) -> bool:
        part = self.part
        return is_large(part) and self.fits and not (self.split or part.scanned) and part.leading <= part.rows

    def resident_warps(self, lanes: int, block: int) -> int:
        usual = super().resident_warps(lanes, block)
        # Each warp repeats the work for the columns, and they exchange every result.
        fewer = max(4, power_below(block * max(self.reads, 1) // (32 * THREAD_HELD)))
        return min(usual, fewer) if self._holds_large_columns() else usual

    def _warps(self) -> int:
        part, warps = self.part, super()._warps()
        multiplies = any(is_product(node) and all(Roles.of(node)) for node in part.accumulations)
        if multiplies and warps > MOST_PRODUCT_WARPS and not self.constraints.warps:
            lanes = max(math.prod(self.tilings[axis].tile for axis in space) for space in part.spaces)
            return min(warps, max(self.product_warps, lanes // (32 * THREAD_HELD)))
        odd = not part.aligned and part.bound == part.leading and part.size(part.bound) in SHORT_ODD_ROWS
        plain = not (self.split or part.scanned or self.constraints.warps) and self.share >= 16
        return 2 if odd and plain and warps == 4 else warps

    def row_room(self, axis: str, room: int) -> int:
        """Where the rows lie side by side, a program takes enough of them to coalesce, and no more than gains."""
        part = self.part
        if axis not in part.leading:
            return room
        inner = max(1, *(self.held(space) // self.least(axis) for space in part.spaces if axis in space))
        least, long = (run // self.itemsize for run in (LEAST_RUN, COLUMN_RUN))
        if self.split:
            lanes = long if is_large(part) and len(part.leading) == 1 else least
        else:
            # With two contiguous axes, `room` has left the other its share already.
            wanted = max(least, room // inner, min(long, self.tile // inner))
            held = min(self.limit, 4 * self.tile) // inner if self.fits else wanted
            if self._holds_large_columns() and len(part.leading) == 1:
                wanted, held = max(wanted, ABREAST), min(self.limit, self.constraints.scaled(MOST_HELD)) // inner
            lanes = min(wanted, held, part.size(self.rows) // self.processors)
        return max(self.least(axis, LEAST_RUN // 2), power_below(lanes))
