"""Plans work with no reduction or scan."""

from braze.dialects.ops.elementwise import ELEMENTWISE
from braze.passes.schedule.gpu.streaming import LEAST_RUN, LOOP_UNROLL, Streaming
from braze.passes.schedule.part import Part
from braze.passes.schedule.plan import power_below

# Elements of one program's tile. A broadcast sum takes 2% longer with half as many, and 4% with twice.
POINTWISE_TILE = 1024
# Instructions for a column alone, from which a thread takes several rows.
LEAST_SHARED_OPS = 6
# The rows that it then takes, if that leaves each processor this many programs. It takes twice as many from that cost.
LEAST_COPYING_PROGRAMS, DEAR_SHARED_OPS = 4, 20


class Pointwise(Streaming):
    name = "pointwise"

    @staticmethod
    def suits(part: Part) -> bool:
        return not part.accumulations

    def usual_tile(self) -> int:
        return POINTWISE_TILE

    def least(self, axis: str, run: int = LEAST_RUN) -> int:
        # A transpose makes both its runs longer.
        return super().least(axis, 2 * LEAST_RUN if len(self.part.leading) > 1 else run)

    def _shared(self, axis: str) -> int:
        """The instructions of a thread's own columns that are the same all along an axis."""
        ops = (node.op for node in self.part.nodes if self.part.order[0] in node.free and axis not in node.free)
        return sum(ELEMENTWISE[op].cost if op in ELEMENTWISE else 1 for op in ops)

    def row_copies(self, axis: str) -> int:
        """Several rows repay what a thread loads and computes for all of them: a norm's scales, or a rotation."""
        part = self.part
        slower = [other for other in part.order[1:] if other in part.rows and part.extents[other] >= LOOP_UNROLL]
        if len(part.leading) > 1 or axis != max(slower, key=self._shared, default=None):
            return 1
        shared = self._shared(axis)
        room = part.size(part.rows) // (LEAST_COPYING_PROGRAMS * self.processors * self.tile)
        wanted = 2 * LOOP_UNROLL if shared >= DEAR_SHARED_OPS else LOOP_UNROLL if shared >= LEAST_SHARED_OPS else 1
        return min(wanted, power_below(room))

    def resident_warps(self, lanes: int, block: int) -> int:
        return min(8, lanes // (32 * max(8, self.part.vector)))
