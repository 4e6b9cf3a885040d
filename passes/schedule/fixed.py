"""Plans products whose order of addition is fixed. One program walks the whole depth, from its start.

Tensor cores take 16 terms at a time, whatever the tile, so on a GPU even a single row goes through them. A CPU has 16
running sums for each result.
"""

import math
from collections.abc import Iterable

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import ceil_divide
from braze.dialects.reducers.fixed import FIXED_PRODUCT
from braze.dialects.target import Cpu, Target
from braze.dialects.types import DType
from braze.passes.nest.axes import connected
from braze.passes.nest.nest import Nest, Node, reachable
from braze.passes.schedule.cores import LEAST_SIDE, Roles, may_use_cores
from braze.passes.schedule.cpu.planner import Loop
from braze.passes.schedule.part import Part
from braze.passes.schedule.plan import Plan, Tiling, power_above, power_below

CPU_LANES, CPU_COPIES = 16, 4
# The longest side of a tile, and the bytes of the larger operands that one trip reads.
MOST_SIDE, TRIP_BYTES = 64, 16 << 10
MOST_DEPTH, PIPELINE = 256, 4


def fixed_products(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.op == "reduce" and node.reducer is FIXED_PRODUCT]


def can_keep_order(nest: Nest) -> bool:
    """Whether the products among each group of stores are alike, and share their loops with nothing else."""
    for stores in connected(nest.stores) if fixed_products(nest.nodes()) else ():
        nodes = reachable(stores)
        if products := fixed_products(nodes):
            loops = [node for node in nodes if node.op in ("reduce", "scan")]
            kinds = {(frozenset(Roles.of(node)[1:]), node.axes, node.free, node.args[0].dtype) for node in products}
            if loops != products or len(kinds) > 1 or any(products[0].free - store.free for store in stores):
                return False
            if fixed_products(reachable(arg for node in products for arg in node.args)):
                return False
    return True


def with_both_sides(nest: Nest, target: Target) -> Nest:
    """An operand with no axis of its own gets one, of which only the first point counts: a tile needs two sides."""
    products = fixed_products(nest.nodes())
    if isinstance(target, Cpu) or not products or not may_use_cores(products[0]):
        return nest
    added: dict[frozenset[str], expr.Size] = {}

    def widened(product: Node, at: int) -> Node:
        operand = product.args[at]
        if Roles.of(product)[1 + at]:
            return operand
        # With no axis on either side, each gets its own.
        key = operand.free | ({str(at)} if not Roles.of(product)[2 - at] else set())
        first = added[key] = added[key] if key in added else -nest.axis(LEAST_SIDE)
        if operand.op == "load":
            return nest.node("load", operand.dtype, (), operand.buffer, operand.index, (*operand.mask, first))
        test = nest.node("test", DType.BOOL, mask=[first])
        return nest.apply("select", test, operand, nest.constant(0, operand.dtype))

    given = {p: nest.node(p.op, p.dtype, [widened(p, 0), widened(p, 1)], kind=p.kind, axes=p.axes) for p in products}
    nest.stores = [
        nest.node(s.op, s.dtype, s.args, s.buffer, s.index, (*s.mask, *added.values()), s.kind, s.axes)
        for s in nest.copy(nest.stores, given=given)
    ]
    return nest


def plan_fixed(part: Part) -> Plan | None:
    if not (products := fixed_products(part.accumulations)):
        return None
    extents, situation, product = part.extents, part.situation, products[0]
    (depth,), sides = product.axes, sorted(Roles.of(product)[1:], key=part.size, reverse=True)
    # The longest axis of each operand's own: of the larger operand, and then of the smaller.
    lanes = [max(sorted(side), key=extents.__getitem__) for side in sides if side]
    tilings = {axis: Tiling(programs=None) for axis in part.order[::-1] if axis not in (*lanes, depth)}
    if isinstance(situation.target, Cpu):
        tilings |= {axis: Tiling(1, min(CPU_COPIES, power_below(extents[axis])), None) for axis in lanes}
        tilings[depth] = Loop(CPU_LANES, chained=True)
        return Plan(tuple(tilings.items()), warps=1, copies=True, planner="fixed")
    if not may_use_cores(product):
        tilings |= {axis: Tiling(min(LEAST_SIDE, power_above(extents[axis])), programs=None) for axis in lanes}
        return Plan((*tilings.items(), (depth, Tiling(loop=True))), warps=1, planner="fixed")

    def tile(axis: str, usual: int) -> int:
        return max(LEAST_SIDE, min(situation.constraints.scaled(usual), power_above(extents[axis])))

    rows, columns = lanes
    others = math.prod(extents[axis] for axis in tilings) * ceil_divide(extents[columns], tile(columns, MOST_SIDE))
    # The depth is never shared out, so it takes short tiles to fill the device.
    processors = ceil_divide(situation.target.processors, situation.neighbours)
    height = tile(rows, min(MOST_SIDE, power_above(ceil_divide(others * extents[rows], 2 * processors))))
    width = tile(columns, MOST_SIDE)
    run = power_below(TRIP_BYTES // (max(height * len(products), width) * product.args[0].dtype.itemsize))
    tilings |= {rows: Tiling(height, programs=None), columns: Tiling(width, programs=None)}
    tilings[depth] = Tiling(tile(depth, min(MOST_DEPTH, run)), loop=True)
    return Plan(tuple(tilings.items()), warps=4, copies=True, cores=PIPELINE, planner="fixed")
