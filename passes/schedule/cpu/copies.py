"""Copies the operands that a CPU's plan would read slowly, or after overwriting them."""

import math

from braze.dialects import expr
from braze.dialects.graph import Value
from braze.dialects.types import TensorType, contiguous_strides
from braze.passes.nest.nest import Node, reachable
from braze.passes.schedule.cpu.planner import LEAST_REUSE, POINTWISE_CHUNK
from braze.passes.schedule.part import Part
from braze.passes.schedule.plan import Plan

# Rows of a copy are padded by this many elements, or a power of two would put them all in one set of the cache.
PADDING = 16


def _read_after_writing(part: Part, plan: Plan) -> set[Node]:
    """Loads that a result may overwrite, and that a reduction would then read again on another trip."""

    def loops(node: Node) -> tuple[str, ...]:
        return tuple(axis for axis, tiling in plan.tilings if tiling.loop and axis in node.free)

    found = set()
    for reduction in (node for node in part.accumulations if node.op == "reduce" and loops(node)):
        loads = [node for node in reachable([reduction]) if node.op == "load"]
        for store in part.stores:
            if any(loops(store)[: len(loops(node))] != loops(node) for node in (reduction, *part.stores)):
                found |= {load for load in loads if load.index == store.index}
    return found


def with_copies(part: Part, plan: Plan) -> tuple[list[Node], list[Node]]:
    """The stores, reading copies where lanes are far apart and read often; and the stores that make those copies."""
    nest, given, copies = part.nest, {}, []
    lanes = {axis for axis, tiling in plan.tilings if tiling.tile > 1}
    points = max(math.prod(nest.hint(nest.axes[axis]) for axis in space) for space in part.spaces)
    overwritten = _read_after_writing(part, plan) if part.situation.in_place else set()
    for access in (access for access in part.accesses if access.node.op == "load"):
        load = access.node
        apart = any(access.strides.get(lane, 0) > 1 for lane in lanes) and not load.checks
        often = math.prod(nest.hint(nest.axes[axis]) for axis in load.free) * LEAST_REUSE <= points
        if load in overwritten or (apart and often and points > POINTWISE_CHUNK):
            axes = sorted((axis for axis, _ in plan.tilings if axis in load.free), key=lanes.__contains__)
            shape = [nest.axes[axis] + PADDING * (axis == axes[-1]) for axis in axes]
            buffer = Value(TensorType.dense(shape, load.dtype))
            index = expr.dot(map(expr.symbol, axes), contiguous_strides(shape))
            nest.loc = load.loc
            copies.append(nest.store(buffer, index, load))
            given[load] = nest.load(buffer, index)
    return nest.copy(part.stores, given=given), copies
