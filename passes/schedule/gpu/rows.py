"""Plans reductions and scans along rows. A row that fits stays in registers, and a longer one gets a loop."""

from braze.passes.nest.nest import reachable
from braze.passes.schedule.gpu.streaming import COLUMN_RUN, LEAST_RUN, SINGLE_PASS_ROW, Streaming, is_large
from braze.passes.schedule.part import Part
from braze.passes.schedule.plan import power_below

# The longest row to keep in registers, by the number of long values that are kept. With half, `softmax_32k` takes
# 13% longer.
RESIDENT_ROW = {1: 32768, 2: 16384, 3: 16384}
# Rows that cannot be loaded as vectors are spread over the warps, an element to a thread. These lengths take 15 to 60%
# less time with two warps than with four.
SHORT_ODD_ROWS = range(33, 257)


def reads_again(part: Part) -> bool:
    """A value that varies along an axis, and needs a reduction over it, makes a second pass."""
    waiting = [*part.stores, *(arg for node in part.accumulations for arg in node.args)]
    return any(r.op == "reduce" and n.free.intersection(r.axes) for n in waiting for r in reachable([n]))


class Rows(Streaming):
    name = "rows"

    @staticmethod
    def suits(part: Part) -> bool:
        return True

    def resident_limit(self) -> int:
        return self.room_for(self.reads) if self.part.scanned or reads_again(self.part) else super().resident_limit()

    def room_for(self, kept: int) -> int:
        wide = any(node.dtype.is_float and node.dtype.bits == 64 for node in self.part.nodes if node.free)
        return RESIDENT_ROW.get(max(kept, 1), SINGLE_PASS_ROW) // (2 if wide else 1)

    def _warps(self) -> int:
        part, warps = self.part, super()._warps()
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
            lanes = long if is_large(part) else least
        else:
            # With two contiguous axes, `room` has left the other its share already.
            wanted = max(least, room // inner, min(long, self.tile // inner))
            held = min(self.limit, 4 * self.tile) // inner if self.fits else wanted
            lanes = min(wanted, held, part.size(self.rows) // self.processors)
        return max(self.least(axis, LEAST_RUN // 2), power_below(lanes))
