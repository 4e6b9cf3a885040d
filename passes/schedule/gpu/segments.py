"""Plans reductions of segments, whose lengths are data."""

from braze.passes.schedule.gpu.streaming import LEAST_RUN, Streaming
from braze.passes.schedule.part import Part
from braze.passes.schedule.plan import Tiling, power_above

# The items of a segment that a thread has in flight.
SEGMENT_UNROLL = 8


class Segmented(Streaming):
    """A program runs for as long as its longest segment. So it is one warp, with as few segments as fill that."""

    name = "segments"

    @staticmethod
    def suits(part: Part) -> bool:
        return bool(part.ragged)

    def tile_elements(self) -> int:
        part = self.part
        wide = any(axis not in node.args[0].args[0].free for node in part.ragged.values() for axis in node.free)
        return part.situation.target.warp_size * (min(part.vector, 4) if wide else 1)

    def least(self, axis: str, run: int = LEAST_RUN) -> int:
        first = next(name for name in self.part.order if name not in self.part.ragged or name == axis)
        return (
            min(power_above(self.part.extents[axis]), self.tile)
            if axis == first and axis not in self.part.ragged
            else 1
        )

    def ordered_loop(self, axis: str) -> Tiling:
        return Tiling(1, SEGMENT_UNROLL, loop=True) if axis in self.part.ragged else super().ordered_loop(axis)
