"""What the planners read off a set of stores: its axes' roles and extents, and how it walks memory."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from braze.dialects.algebra import expr
from braze.dialects.target import Gpu
from braze.passes.nest.nest import Nest, Node, reachable, scanned_axes
from braze.passes.nest.ragged import ragged_axes
from braze.passes.schedule.cores import is_product
from braze.passes.schedule.plan import power_above
from braze.passes.schedule.situation import LONG, Situation

# A symbolic extent is planned as the first of these that holds it, which bounds the number of variants. An axis whose
# accesses cannot be vectors gains less from a close fit.
FASTEST_EXTENTS = (128, 512, 1024, 2048, 4096, 8192, 16384, 32768)
UNALIGNED_EXTENTS = (128, 1024, 4096, 16384)
SLOWER_EXTENTS = (16, 256)
# Symbolic rows are planned as many, unless they are long and so few that they must be split.
FEW_ROWS, MANY_ROWS, LONG_ROW = 32, 1 << 16, 4096
# An access smaller than this part of the largest has no say in the layout.
HEAVY_SHARE = 1 / 8
# The stride that stands for close but not adjacent.
NEAR_SAMPLES = 2
MOST_CASES = 4
# Cases multiply, so a tensor of high rank gets copies for its innermost short axes only.
MOST_COMBINATIONS = 128
# Enough programs to fill the device, if each takes one row.
ODD_ROWS = 1024


@dataclass(frozen=True)
class Access:
    node: Node
    # Typical strides, in elements, of the axes that move the address.
    strides: dict[str, int]
    elements: int

    @property
    def bytes(self) -> int:
        return self.elements * self.node.dtype.itemsize

    @property
    def fastest(self) -> str | None:
        return min(self.strides, key=self.strides.__getitem__, default=None)


def _counts(reduction: Node) -> bool:
    return reduction.args[0].op == "constant"


class Part:
    """`rows` are the axes that every store and reduction varies along, and that none reduces: they cost nothing to
    spread over programs. `spaces` are the largest sets of axes that one value varies along.
    """

    def __init__(self, nest: Nest, stores: list[Node], situation: Situation) -> None:
        self.nest, self.stores, self.situation = nest, stores, situation
        self.nodes = reachable(stores)
        self.accumulations = [node for node in self.nodes if node.op in ("reduce", "scan")]
        self.bound = {name for node in self.accumulations for name in node.axes}
        self.scanned = scanned_axes(self.accumulations)
        self.ordered = {name for node in self.accumulations if node.reducer.ordered for name in node.axes}
        self.ragged = ragged_axes(self.accumulations)
        self.ordered.update(self.ragged)
        # A scan carries its total from trip to trip, so the reduced axes that it varies along can have no loops.
        self.held = self.bound & {a for n in self.accumulations if n.op == "scan" for a in n.free.difference(n.axes)}
        axes = nest.axes_of(self.nodes)
        # A count is the same for every row, and costs no more for being taken in each.
        everywhere = [node.free for node in (*stores, *self.accumulations) if node.op != "reduce" or not _counts(node)]
        self.rows = {name for name in axes if name not in self.bound and all(name in free for free in everywhere)}
        self.cases = self._cases() - self.scanned
        self.rows -= self.cases
        spans = {node.free.union(node.axes) for node in self.nodes}
        self.spaces = [span for span in spans if not any(span < other for other in spans)]
        self.spaces.sort(key=sorted)
        self.accesses = [self._access(node) for node in self.nodes if node.op in ("load", "store")]
        self.accesses.sort(key=lambda access: -access.bytes)
        self.heavy = [access for access in self.accesses if access.bytes >= HEAVY_SHARE * self.accesses[0].bytes]
        # Fastest first.
        self.order = sorted(axes, key=self._typical_stride)
        self.leading = {access.fastest for access in self.heavy if access.fastest} | set(self.order[:1])
        self.vector = situation.target.vector_bytes // min(access.node.dtype.itemsize for access in self.heavy)
        self.aligned = bool(axes) and (not situation.target.aligns_vectors or self._is_aligned())
        if self._has_long_odd_rows():
            self.rows.discard(self.order[0])
        self.extents = {name: self._planned_extent(name) for name in self.order if name not in self.rows}
        self.extents |= {name: self._planned_extent(name) for name in self.order if name in self.rows}

    @property
    def bytes(self) -> int:
        return sum(access.bytes for access in self.accesses)

    @property
    def largest(self) -> frozenset[str]:
        """The space with the most elements."""
        return max(self.spaces, key=self.size)

    def is_static(self, axis: str) -> bool:
        return isinstance(self.nest.axes[axis], int)

    def size(self, axes: Iterable[str]) -> int:
        return math.prod(self.extents[name] for name in axes)

    def _cases(self) -> set[str]:
        """Short axes that get a copy of the code for each value: those that masks choose by, so that the choice is made
        at compile time, and reduced ones that would leave lanes idle, such as a pooling window's.
        """
        names = (expr.symbols(term) for node in self.nodes for term in node.mask)
        chosen = {name for named in names if len(named) == 1 for name in named}
        extents = self.nest.axes
        few = {name for name in chosen if extents.get(name) in range(2, MOST_CASES + 1)}
        few -= set() if self.accumulations else self._interleaved(few)
        odd = {name for name in self.bound if extents[name] in (3, 5, 6, 7)}
        depths = (node.axes[0] for node in self.accumulations if is_product(node) and len(node.axes) == 1)
        odd |= {name for name in depths if extents[name] == 2}
        short = few | odd - self._interleaved(odd - self.ordered)
        cases: set[str] = set()
        for name in (name for name in reversed(extents) if name in short):
            spans = ((cases | {name}) & node.free.union(node.axes) for node in self.nodes)
            if all(math.prod(self.nest.hint(extents[axis]) for axis in span) <= MOST_COMBINATIONS for span in spans):
                cases.add(name)
        return cases

    def _interleaved(self, axes: set[str]) -> set[str]:
        """Those along which a GPU stores neighbours. Each copy would write a part of every sector."""
        stores = self.stores if isinstance(self.situation.target, Gpu) else ()
        return {axis for store in stores for axis in axes if expr.factor_out(store.index, axis)[0] == 1}

    def _access(self, node: Node) -> Access:
        nest = self.nest
        point: dict[str, int] = defaultdict(int)
        point.update({name: nest.hint(expr.symbol(name)) for name in expr.symbols(node.index) & nest.symbols.keys()})
        origin, span = expr.evaluate(node.index, point), max(1, nest.hint(node.tensor.tensor.span))
        # Along the axes of an index that is data, the address jumps. Points that sample an image tend to lie close.
        strides = {name: span for check in node.checks for name in check.free}
        for check in node.checks if len(node.checks) > 1 else ():
            if expr.factor_out(node.index, check.name)[0] == 1:
                strides |= dict.fromkeys(check.free, NEAR_SAMPLES)
        for name in sorted(node.free - self.cases):
            point[name] = 1
            if stride := abs(expr.evaluate(node.index, point) - origin):
                strides[name] = stride
            point[name] = 0
        return Access(node, strides, min(span, math.prod(nest.hint(nest.axes[name]) for name in node.free)))

    def _typical_stride(self, axis: str) -> float:
        votes = [(math.log2(a.strides[axis]), a.bytes + 1) for a in self.accesses if axis in a.strides]
        if not votes:
            # What is reduced without being read may as well have the lanes.
            return -1 if axis in self.bound and all(axis not in a.node.free for a in self.accesses) else 64
        return sum(stride * weight for stride, weight in votes) / sum(weight for _, weight in votes)

    def _is_aligned(self) -> bool:
        """Whether accesses along the fastest axis can be whole vectors."""
        fastest, nest = self.order[0], self.nest
        sizes = [nest.axes[fastest]]
        for access in self.accesses:
            stride, rest = expr.factor_out(access.node.index, fastest)
            if stride == 1 and access in self.heavy:
                for name in sorted(expr.symbols(rest) - nest.symbols.keys()):
                    stride, rest = expr.factor_out(rest, name)
                    sizes.append(stride)
                sizes.append(rest)
        return all(self.situation.divides(self.vector, size, nest) for size in sizes)

    def _has_long_odd_rows(self) -> bool:
        """Pointwise work on many such rows is best done a row at a time, from each row's first aligned address."""
        if self.aligned or self.accumulations or len(self.leading) != 1:
            return False
        if len({access.node.index for access in self.accesses if self.order[0] in access.strides}) > 1:
            return False
        length, *others = (self.nest.axes[axis] for axis in self.order)
        reaches = functools.partial(self.situation.reaches, nest=self.nest)
        return reaches(length, LONG_ROW + 1) and reaches(expr.product(others), ODD_ROWS)

    def _planned_extent(self, axis: str) -> int:
        extent = self.nest.axes[axis]
        if isinstance(extent, int):
            return extent
        reaches = functools.partial(self.situation.reaches, extent, nest=self.nest)
        choices: tuple[int, ...] = SLOWER_EXTENTS
        if axis in self.rows and len(self.order) == 1:
            choices = ()
        elif axis in self.leading:
            choices = FASTEST_EXTENTS if self.aligned else UNALIGNED_EXTENTS
        elif axis in self.rows:
            long = any(self.size(space - self.rows) > LONG_ROW for space in self.spaces)
            return FEW_ROWS if long and not reaches(8 * FEW_ROWS) else MANY_ROWS
        bound = self.nest.facts.interval(extent)[1]
        longest = LONG if bound > LONG else power_above(int(bound))
        if bound <= LONG_ROW // 2:
            return longest
        if choice := next((choice for choice in choices if not reaches(choice + 1)), None):
            return min(choice, longest)
        while bound > LONG and reaches(longest + 1):
            longest *= 2
        return longest
