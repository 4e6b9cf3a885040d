"""Cuts a draft into the pieces that are planned apart, and gives each the axes that suit it."""

import math
from dataclasses import replace

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.target import Gpu
from braze.passes.nest.axes import connected, normalized, reindexed
from braze.passes.nest.nest import Nest, Node, reachable, whole_axes
from braze.passes.schedule.cores import is_product
from braze.passes.schedule.fixed import with_both_sides
from braze.passes.schedule.part import MOST_CASES, Part
from braze.passes.schedule.situation import Situation
from braze.passes.schedule.stage import MOST_ROUNDS, Draft

# The shortest piece of a concatenation that is worth code of its own.
LEAST_PIECE = 16
# From this length, a flat tensor is taken as whole vectors and a short tail.
LEAST_TAILED = 1 << 16
# A store with this many times fewer elements than its neighbours gets programs of its own.
LEAST_RATIO = 256


def pieces(draft: Draft) -> list[Part]:
    nest, stores = draft.nest, draft.stores
    if draft.rounds < MOST_ROUNDS:
        # A rewrite made it, on the axes of another stage.
        nest = normalized(_apart(nest, stores))
        stores = nest.stores
    groups = connected(stores)
    balances = draft.situation.balances and len(groups) == 1
    situations = (replace(draft.situation, neighbours=count, balances=balances) for count in _neighbours(nest, groups))
    nests = (with_both_sides(_by_cases(nest, group), draft.situation.target) for group in groups)
    return [part for own, situation in zip(nests, situations, strict=True) for part in _vectorized(own, situation)]


def _apart(nest: Nest, stores: list[Node]) -> Nest:
    return reindexed(nest, stores, lambda new, name: new.axis(nest.axes[name]))


def _neighbours(nest: Nest, groups: list[list[Node]]) -> list[int]:
    """Each group gets an equal share of the device, but products get theirs by their work."""
    products = ([node for node in reachable(group) if is_product(node)] for group in groups)
    spans = ([expr.product(nest.axes[axis] for axis in n.free.union(n.axes)) for n in own] for own in products)
    work = [sum(map(nest.hint, own)) for own in spans] if len(groups) > 1 else [0]
    return [sum(work) // own if own else len(groups) for own in work]


def _by_cases(nest: Nest, stores: list[Node]) -> Nest:
    """The stores on axes of their own. An axis that masks cut into a few equal pieces becomes two."""
    nodes = reachable(stores)
    unsplit = whole_axes(nodes)
    lengths = {name: extent for name, extent in nest.axes.items() if isinstance(extent, int) and name not in unsplit}
    for term in {term for node in nodes for term in node.mask}:
        for name in expr.symbols(term) & lengths.keys():
            slope, rest = expr.factor_out(term, name)
            if slope in (1, -1) and isinstance(rest, int):
                lengths[name] = math.gcd(lengths[name], -rest if slope == 1 else rest + 1)

    def index(new: Nest, name: str) -> Size:
        extent, piece = nest.axes[name], lengths.get(name, 0)
        if piece >= LEAST_PIECE and extent // piece in range(2, MOST_CASES + 1):
            return new.axis(extent // piece) * piece + new.axis(piece)
        return new.axis(extent)

    return reindexed(nest, stores, index)


def _is_minor(part: Part, store: Node) -> bool:
    """Whether it lacks the axis that would run flat, or is a far smaller store along that axis."""
    if not part.order or part.order[0] not in store.free:
        return not part.aligned and len(part.leading) == 1
    return part.size(store.free) * LEAST_RATIO <= part.size(part.largest)


def _vectorized(nest: Nest, situation: Situation) -> list[Part]:
    """Pointwise work on rows of odd length runs flat, as whole vectors and then a tail."""
    part = Part(nest, nest.stores, situation)
    if part.accumulations or situation.constraints.tiles:
        return [part]
    # Stores of a norm's statistics, say, would keep the large one beside them from having every axis as rows.
    small = [store for store in nest.stores if _is_minor(part, store)]
    if isinstance(situation.target, Gpu) and 0 < len(small) < len(nest.stores):
        groups = small, [store for store in nest.stores if store not in small]
        return [piece for group in groups for piece in _vectorized(normalized(_apart(nest, group)), situation)]
    if part.aligned or len(part.leading) != 1 or part.rows != set(part.order):
        return [part]
    inner, extent = part.order[0], nest.axes[part.order[0]]
    if len(part.order) == 1:
        if not situation.reaches(extent, LEAST_TAILED, nest) or situation.divides(part.vector, extent, nest):
            return [part]
        body = extent // part.vector * part.vector
        whole = reindexed(nest, nest.stores, lambda new, name: new.axis(body) if name == inner else 0)
        tail = reindexed(nest, nest.stores, lambda new, name: body + new.axis(extent - body) if name == inner else 0)
        return [Part(own, own.stores, situation) for own in (whole, tail)]
    outer = part.order[1]
    strides = [[expr.factor_out(access.node.index, axis)[0] for axis in (inner, outer)] for access in part.heavy]
    if situation.divides(part.vector, extent, nest) or any(pair != [1, extent] for pair in strides):
        return [part]
    flat = Nest(nest.symbols)
    names: dict[str, Size] = {name: flat.axis(nest.axes[name]) for name in part.order[2:]}
    position = flat.axis(nest.axes[outer] * extent)
    flat.stores = flat.copy(nest.stores, names | {outer: position // extent, inner: position % extent})
    return _vectorized(flat, situation)
