"""Plans work with no reduction or scan."""

from braze.passes.schedule.gpu.effort import instructions
from braze.passes.schedule.gpu.streaming import LEAST_RUN, LOOP_UNROLL, Streaming
from braze.passes.schedule.part import Part
from braze.passes.schedule.plan import power_above, power_below

# Elements of one program's tile. A broadcast sum takes 2% longer with half as many, and 4% with twice.
POINTWISE_TILE = 1024
ODD_TILE, LIGHT_SHARE = 256, 32
# Instructions for a column alone, from which a thread takes several rows.
LEAST_SHARED_OPS = 6
# It takes as many as bring its instructions down to what memory hides. More only scatter its accesses.
OPS_PER_BYTE = 3
# The programs that must be left for each processor, and the instructions from which it may take eight rows.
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

    def least_row_tile(self) -> int:
        # Programs write parts of a sector wherever their tiles meet in an odd row. Light work can afford idle lanes.
        part = self.part
        splits_sectors = part.extents[part.order[0]] * self.itemsize % part.situation.target.sector_bytes
        if len(part.leading) > 1 or (part.aligned and not splits_sectors):
            return super().least_row_tile()
        return ODD_TILE if self.share >= LIGHT_SHARE and not part.aligned else LEAST_RUN

    def _shared(self, axis: str) -> int:
        """The instructions of a thread's own columns that are the same all along an axis."""
        columns = self.part.order[0]
        return instructions(node for node in self.part.nodes if columns in node.free and axis not in node.free)

    def row_copies(self, axis: str) -> int:
        """Several rows repay what a thread loads and computes for all of them: a norm's scales, or a rotation."""
        part = self.part
        slower = [other for other in part.order[1:] if other in part.rows and part.extents[other] >= LOOP_UNROLL]
        if len(part.leading) > 1 or axis != max(slower, key=self._shared, default=None):
            return 1
        if (shared := self._shared(axis)) < LEAST_SHARED_OPS:
            return 1
        own = instructions(node for node in part.nodes if {axis, part.order[0]} <= node.free)
        spare = OPS_PER_BYTE * part.bytes // max(part.size(part.rows), 1) - own
        wanted = max(2, power_above(shared // max(spare, 1)))
        room = part.size(part.rows) // (LEAST_COPYING_PROGRAMS * self.processors * self.tile)
        most = LOOP_UNROLL * (2 if shared >= DEAR_SHARED_OPS else 1)
        return power_below(min(wanted, most, room, 2 * self.share // self.thread_lanes()))

    def small_share(self) -> int:
        # Nothing is reduced, so more warps exchange no more. Small transposes take a fifth less time.
        return min(self.share, 8)

    def resident_warps(self, lanes: int, block: int) -> int:
        # Four warps transpose 16-bit tiles in up to 17% less time than eight.
        most = 4 if len(self.part.leading) > 1 and self.itemsize < 4 else 8
        return min(most, lanes // (32 * max(8, self.part.vector)))
