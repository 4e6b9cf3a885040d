"""Which products a plan gives to tensor cores. The planner, the cost model and the emitter all ask here."""

from typing import NamedTuple

from braze.dialects.reducers.products import PRODUCTS
from braze.dialects.types import DType
from braze.passes.nest.nest import Node
from braze.passes.schedule.plan import Plan

# The least side of a tile that Triton multiplies, and the least bytes of its depth.
LEAST_SIDE, LEAST_DEPTH_BYTES = 16, 32
_TYPES = (DType.BF16, DType.F16, DType.F32, DType.I8)


class Roles(NamedTuple):
    """The axes of a product: those that it sums, and those that only its first or its second operand varies along."""

    depth: frozenset[str]
    first: frozenset[str]
    second: frozenset[str]

    @staticmethod
    def of(product: Node) -> "Roles":
        first, second, *others = (arg.free & product.free for arg in product.args)
        a, b = first.union(*others), second
        return Roles(frozenset(product.axes), a - b, b - a)


class TiledProduct(NamedTuple):
    """A product as tiles: the axes of its rows, columns and depth, and whether its second operand has the rows."""

    rows: str
    columns: str
    depth: str
    is_swapped: bool


def is_product(node: Node) -> bool:
    return node.op == "reduce" and node.reducer.multiplies


def may_use_cores(node: Node) -> bool:
    """So may a value of a reducer's state that sums products with its second input. Tiles take their depth in order."""
    multiplies = is_product(node) or (bool(node.state) and node.reducer.states[node.state].factor is not None)
    return multiplies and operand_dtype(node) in _TYPES and (not node.reducer.ordered or is_product(node))


def second_operand(product: Node) -> Node:
    """A state's inputs all have one type, so it takes a narrow one widened."""
    second = product.args[1]
    return second.args[0] if product.state and second.op == "convert" and second.args[0].dtype.is_float else second


def operand_dtype(product: Node) -> DType:
    return second_operand(product).dtype


def is_tf32(product: Node) -> bool:
    return product.reducer.name == PRODUCTS[True].name


def is_full_f32(product: Node) -> bool:
    """Then Triton multiplies its tiles without tensor cores."""
    return operand_dtype(product) is DType.F32 and not is_tf32(product)


def least_depth(product: Node) -> int:
    return max(LEAST_SIDE, LEAST_DEPTH_BYTES // operand_dtype(product).itemsize)


def on_cores(node: Node, plan: Plan) -> TiledProduct | None:
    """Its rows are whichever lane comes first in the plan, so that no result has to be transposed."""
    if not (plan.cores and may_use_cores(node)):
        return None
    sizes = {axis: tiling.tile for axis, tiling in plan.tilings if tiling.tile > 1}
    own, depth = ([axis for axis in sizes if axis in axes] for axes in (node.free, node.axes))
    if len(own) != 2 or len(depth) != 1 or min(map(sizes.__getitem__, own)) < LEAST_SIDE:
        return None
    roles, (rows, columns) = Roles.of(node), own
    if sizes[depth[0]] >= least_depth(node):
        if rows in roles.first and columns in roles.second:
            return TiledProduct(rows, columns, depth[0], False)
        if rows in roles.second and columns in roles.first:
            return TiledProduct(rows, columns, depth[0], True)
    return None
