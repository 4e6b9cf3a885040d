"""Cuts a stage whose reductions are spread over programs: each stores partial results, for a later stage to merge."""

from collections.abc import Collection

from braze.dialects.algebra import expr
from braze.dialects.reducers import Merge, Number, Partial
from braze.dialects.target import Gpu
from braze.passes.nest.nest import Node, reachable
from braze.passes.schedule.part import Part
from braze.passes.schedule.stage import Draft, Stage, Stages, each_whole, scratch

# A sum is kept for the later stage if it has at most this many times the elements that it is made from. Fusion
# orders the larger ones, so this must be no less than `EXPANSION` in `fusion/storage.py`.
MOST_KEPT = 2


def block_axes(stage: Stage) -> dict[str, str]:
    """For each axis that is to be cut, a new one that counts its programs."""
    nest, tilings = stage.nest, dict(stage.plan.tilings)
    return {axis: str(nest.axis(tilings[axis].program_count(nest.axes[axis]))) for axis in stage.uncut}


def _taken_twice(part: Part, cut: Collection[Node], later: list[Node]) -> list[Node]:
    """The sums that go into a reduction that is cut, and that the later stores need again.

    Their stage has a plan of its own, and may add in another order. Then `s == s.amax()` could miss, and
    `exp(s - s.amax())` pass 1. Where that matters to a sum that is too large to keep, fusion has made it `ordered`.
    """
    sums = {node for node in reachable(arg for node in cut for arg in node.args) if node.op == "reduce" and node.rounds}
    read = {access.node: access.elements for access in part.accesses}

    def is_kept(node: Node) -> bool:
        if node not in sums or node.free & part.ragged.keys():
            return False
        size = part.nest.hint(expr.product(part.nest.axes[axis] for axis in node.free))
        return size <= MOST_KEPT * sum(read.get(source, 0) for source in reachable([node]))

    return list(filter(is_kept, reachable(later, stop=lambda node: node in cut or is_kept(node)))) if sums else []


def _handed_over(part: Part, nodes: list[Node]) -> tuple[list[Node], dict[Node, Node]]:
    """Stores of the nodes to scratch, and the load that stands for each in a later stage."""
    nest, stores, loads = part.nest, [], {}
    for node in nodes:
        nest.loc = node.loc
        buffer, index = scratch(nest, [axis for axis in part.order[::-1] if axis in node.free], node.dtype)
        stores.append(nest.store(buffer, index, node))
        loads[node] = nest.load(buffer, index)
    return stores, loads


def _cut(part: Part, blocks: dict[str, str]) -> tuple[list[Node], list[Node]]:
    """The stores that the split programs can do, with their partial results; and the rest, which merge those."""
    nest, stores = part.nest, part.stores
    waiting: set[Node] = set()
    partials: dict[Node, Node] = {}
    now = []
    for node in reachable(stores):
        if not waiting.isdisjoint(node.inputs):
            waiting.add(node)
        elif node.op == "reduce" and not blocks.keys().isdisjoint(node.axes):
            waiting.add(node)
            nest.loc = node.loc
            free = [axis for axis in part.order[::-1] if axis in node.free | part.rows]
            over = [blocks[axis] for axis in node.axes if axis in blocks]
            # Neighbouring lanes write neighbouring addresses if there are any. Otherwise they read them.
            buffer, index = scratch(nest, over + free if part.order[0] in free else free + over, node.dtype)
            now.append(nest.store(buffer, index, node))
            partials[node] = nest.load(buffer, index)

    def merge(node: Node) -> Node:
        over = [blocks[axis] for axis in node.axes if axis in blocks]

        named = {node.state: node, **dict(node.peers)}
        found = Partial(lambda name: Number(nest, partials[named[name]]))
        nest.loc = node.loc
        return Merge(node.reducer, [found], lambda kind, value: nest.reduce(kind, value, over))[node.state].value

    later, given = [store for store in stores if store in waiting], {node: merge(node) for node in partials}
    kept, loads = _handed_over(part, _taken_twice(part, partials, later))
    return [*(store for store in stores if store not in waiting), *now, *kept], nest.copy(later, given=given | loads)


def _merged_once(part: Part, blocks: dict[str, str], later: list[Node]) -> list[list[Node]]:
    """The later stores, after a stage for what they need of each column. Or else every program would merge those."""
    if not isinstance(part.situation.target, Gpu):
        return [later]
    nodes = reachable(later)
    merged: set[Node] = set()
    for node in nodes:
        is_merge = node.op == "reduce" and not set(node.axes).isdisjoint(blocks.values())
        is_narrow = blocks.keys().isdisjoint(node.free.union(node.axes))
        if is_narrow and (is_merge or not merged.isdisjoint(node.inputs)):
            merged.add(node)
    # What waits for a second reduction over the long axes is left to the next cut.
    merged = {node for node in merged if all(blocks.keys().isdisjoint(source.axes) for source in reachable([node]))}
    handed = list(dict.fromkeys(s for node in nodes if node not in merged for s in node.inputs if s in merged))
    if not any(part.order[0] in node.free for node in handed):
        return [later]
    stores, loads = _handed_over(part, handed)
    rest = part.nest.copy([store for store in later if store not in merged], given=loads)
    return [[*(store for store in later if store in merged), *stores], rest]


@each_whole
def split_reductions(stage: Stage) -> Stages:
    if not stage.uncut or stage.part.scanned.intersection(stage.uncut):
        return [stage]
    blocks = block_axes(stage)
    now, later = _cut(stage.part, blocks)
    counted = {block: axis for axis, block in blocks.items()}
    stages: Stages = [Stage(stage.part_of(now), stage.plan, blocks=counted)]
    for stores in _merged_once(stage.part, blocks, later):
        # Partial results are too few to be worth splitting again.
        more = any(node.op == "reduce" and not counted.keys() & node.axes for node in reachable(stores))
        stages.append(Draft(stage.nest, stores, stage.part.situation, max(0, stage.rounds - 1) if more else 0))
    return stages
