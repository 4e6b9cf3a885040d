"""Plans scans that carry a short vector of states, which a reduction then takes: a state-space model's."""

from braze.passes.schedule.gpu.rows import Rows
from braze.passes.schedule.part import Part
from braze.passes.schedule.plan import Tiling, power_above, power_below

# The states of one thread, and the most rows along one axis that they come from. A selective scan takes 200 us with
# these, 380 or more with four warps, and 1300 with the tiles of an ordinary scan.
THREAD_STATES, MOST_ABREAST = 128, 4


class StateScan(Rows):
    """One warp, with a step of the scan in each thread. So the states meet, and share their inputs, within a thread."""

    name = "states"

    @staticmethod
    def suits(part: Part) -> bool:
        alone = set(part.order) == part.rows | part.held | part.scanned
        return bool(part.held) and alone and part.scanned.isdisjoint(part.ordered)

    def _tiling(self, axis: str) -> Tiling:
        part, extent = self.part, self.part.extents[axis]
        if self.constraints.tiles or self.constraints.strategy or not (axis in self.rows or axis in part.scanned):
            return super()._tiling(axis)
        if axis in part.scanned:
            return Tiling(min(part.situation.target.warp_size, power_above(extent)), loop=True)
        taken = part.size(part.held)
        for other in self.rows & self.tilings.keys():
            taken *= self.tilings[other].tile
        tile = min(MOST_ABREAST, power_above(extent), power_below(self.constraints.scaled(THREAD_STATES) // taken))
        return Tiling(tile, programs=None)

    def _warps(self) -> int:
        return self.constraints.warps or (super()._warps() if self.constraints.tiles else 1)
