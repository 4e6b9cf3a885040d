"""Plans products with a single row or column."""

from dataclasses import replace

from braze.dialects.algebra.expr import ceil_divide
from braze.passes.nest.nest import Node
from braze.passes.schedule.cores import is_product
from braze.passes.schedule.gpu.rows import Rows
from braze.passes.schedule.gpu.streaming import MOST_COPIES, Finishing, snug
from braze.passes.schedule.part import Part
from braze.passes.schedule.plan import Plan, Tiling, power_above, power_below

# The bytes of matrices that a thread loads at once, if that leaves each processor this many programs. A Llama layer
# takes 3% longer with half the bytes or twice, and 2% with twice the programs.
THREAD_BYTES, LEAST_VECTOR_PROGRAMS = 128, 2
# The rows that share one read of the vector.
LEAST_ROWS, MOST_ROWS = 2, 8
# The elements of the vector that a thread takes, and the longest vector to hold whole. With 32, 3% longer.
THREAD_DEPTH, WHOLE_DEPTH = 16, 16384
MOST_WARPS = 8


def _products(part: Part) -> list[Node]:
    along = (node for node in part.accumulations if is_product(node) and not part.leading.isdisjoint(node.axes))
    return [node for node in along if node.args[0].free < node.args[1].free or node.args[1].free < node.args[0].free]


class MatrixVector(Rows):
    """Each thread takes several rows, which share its part of the vector. Each program takes its statistics."""

    name = "matrix-vector"

    def __init__(self, part: Part, may_split: bool, finishing: Finishing | None = None) -> None:
        self.products = _products(part)
        super().__init__(part, may_split, finishing)

    @staticmethod
    def suits(part: Part) -> bool:
        return bool(_products(part))

    def row_axes(self) -> set[str]:
        part = self.part
        statistics = {node for node in part.accumulations if not is_product(node) and self._is_of_vector(node)}
        spans = [node.free for node in (*part.stores, *part.accumulations) if node not in statistics]
        return part.rows | (set(part.order).intersection(*spans) - part.bound - part.cases)

    def _is_of_vector(self, reduction: Node) -> bool:
        return all(reduction.free <= arg.free for product in self.products for arg in product.args)

    def resident_limit(self) -> int:
        return WHOLE_DEPTH if self.part.aligned else super().resident_limit()

    def _whole(self, axis: str) -> Tiling:
        """A thread takes one vector of each tile, so that its later tiles multiply and add in one instruction."""
        extent, warp = self.part.extents[axis], 32 * self.part.vector
        if not self._is_long_depth(axis):
            return super()._whole(axis)
        warps = self.constraints.warps or min(MOST_WARPS, power_above(extent // (32 * THREAD_DEPTH)))
        tile = snug(extent, warps * warp, least=max(warp, extent // MOST_COPIES))
        return Tiling(tile, ceil_divide(extent, tile))

    def _is_long_depth(self, axis: str) -> bool:
        part = self.part
        alone = all(product.axes == (axis,) for product in self.products) and axis not in part.scanned
        return alone and part.is_static(axis) and part.extents[axis] >= self.tile // 2 >= 32 * part.vector

    def row_copies(self, axis: str) -> int:
        part, first = self.part, axis == next(axis for axis in self.part.order if axis in self.rows)
        depth = max(part.size(space - self.rows) for space in part.spaces)
        if not first or depth < self.tile // 2:
            return 1
        share = max(THREAD_DEPTH, depth // (32 * MOST_WARPS))
        rows = min(MOST_ROWS, max(LEAST_ROWS, THREAD_BYTES // (share * self.itemsize)))
        room = part.size(self.rows) // (LEAST_VECTOR_PROGRAMS * self.processors)
        return power_below(min(rows // len(self.products), room))

    def _warps(self) -> int:
        held = (t.tile for axis, t in self.tilings.items() if t.resident and self._is_long_depth(axis))
        tile = max(held, default=0)
        return self.constraints.warps or min(32, tile // (32 * self.part.vector)) or super()._warps()

    def resident_warps(self, lanes: int, block: int) -> int:
        return min(MOST_WARPS, lanes // (32 * THREAD_DEPTH))

    def plan(self) -> Plan:
        return replace(super().plan(), copies=True)
