"""Plans work that is bound by arithmetic, because each element loaded meets many others.

One long axis gets all the lanes, and the rest are unrolled. A value of the other operand is then a plain number, and
each vector that is loaded serves several of them from registers.
"""

import math
from dataclasses import replace

from braze.dialects.algebra.expr import ceil_divide
from braze.dialects.ops.elementwise import BRANCHING
from braze.passes.nest.nest import reachable
from braze.passes.schedule.part import Part
from braze.passes.schedule.plan import Plan, Tiling, elements, power_above, power_below

# The work is pairwise from this many points for each element of its largest operand.
LEAST_REUSE = 16
LEAST_LANES = 32
# `pairwise_sum_amax_k32` takes 16% longer with 4 lanes and 30% with 16; 4% with 2 warps.
LANES_PER_THREAD = 8
MOST_WARPS = 4
# Registers of a thread: for running results, and for the numbers that stay while lanes stream past.
# With 32 results, `pairwise_sum_amax_k32` takes 29% longer; with 20 numbers, `pairwise_sum_amax_k5` 2.5 times as long.
ACCUMULATORS = 64
HELD_NUMBERS = 80
# `pairwise_sum_amax_k32` takes 2% longer with 2, and 15% with 8.
INNER_UNROLL = 4
MOST_UNROLL = 32
MOST_BRANCHING = 64
PROGRAMS_PER_PROCESSOR = 4
MOST_COPIED = 12 << 20


def _innermost(part: Part) -> set[str]:
    """Axes of the reductions that make one number of a pair, such as the coordinates of a distance."""
    leaves = [n for n in part.accumulations if not any(m.op == "reduce" for m in reachable(n.args))]
    return {axis for node in leaves if len(node.free) > 1 for axis in node.axes} | part.ordered


def _lane_axis(part: Part, space: frozenset[str]) -> str | None:
    shared = [other for other in part.spaces if len(other) >= len(space)]
    outer = [a for a in part.order if all(a in other for other in shared) and a not in _innermost(part)]
    long = [a for a in outer if part.extents[a] >= LEAST_LANES]
    reduced = [a for a in long if a in part.bound and part.extents[a] >= 4 * LEAST_LANES]
    stored = next(access for access in part.accesses if access.node.op == "store").fastest
    # Along a short one, a program would be a single warp with little to do.
    along_stores = [a for a in long if a == stored and part.extents[a] >= 4 * LEAST_LANES]
    return max(reduced or along_stores or long, key=part.extents.__getitem__, default=None)


def plan_pairwise(part: Part, may_split: bool) -> Plan | None:
    constraints, extents = part.situation.constraints, part.extents
    loads = [access.elements for access in part.accesses if access.node.op == "load"]
    if not part.accumulations or part.scanned or constraints.strategy or not loads or not part.order:
        return None
    space = part.largest
    points = math.prod(part.nest.hint(part.nest.axes[axis]) for axis in space)
    if points < LEAST_REUSE * max(loads) or (lane := _lane_axis(part, space)) is None:
        return None
    innermost = _innermost(part)
    tilings: dict[str, Tiling] = {}

    # Axes that a distance does not depend on come first: each trip along one computes the distance again.
    spread = [a for a in part.order if a != lane and a not in part.rows and a not in part.bound]
    copies = 1
    for axis in spread:
        tilings[axis] = _unrolled(part, axis, MOST_UNROLL // copies, MOST_UNROLL // copies)
        copies *= tilings[axis].unroll
    per_thread = max(1, min(LANES_PER_THREAD, ACCUMULATORS // (2 * copies)))
    # An operand too large to copy is read in place, a vector of its own fastest axis for each lane.
    large = [a for a in part.accesses if a.bytes > MOST_COPIED and lane in a.strides and a.node.op == "load"]
    vectors = {a.fastest for a in large} & innermost - part.ordered
    if vectors:
        per_thread, copies = 1, copies * part.vector
    tile = dict(constraints.tiles).get(lane) or min(
        power_above(extents[lane]), constraints.scaled(32 * MOST_WARPS * power_below(per_thread))
    )
    warps = constraints.warps or max(1, min(MOST_WARPS, tile // (32 * power_below(per_thread))))
    tilings[lane] = Tiling(tile, programs=None) if lane in part.rows else Tiling(tile, loop=extents[lane] > tile)
    if tilings[lane].loop and per_thread == LANES_PER_THREAD:
        # Two tiles a trip share one set of running results, which halves both their registers and their upkeep.
        tilings[lane] = Tiling(max(1, tile // 2), 2, loop=True)
        copies *= 2 if sum(lane in node.axes for node in part.accumulations) > 1 else 1

    wanted = PROGRAMS_PER_PROCESSOR * part.situation.target.processors
    outer = sorted((a for a in part.order if a not in tilings and a not in innermost), key=lambda a: -extents[a])
    programs = part.size(part.rows - {lane}) * (ceil_divide(extents[lane], tile) if lane in part.rows else 1)
    for axis in outer:
        room = max(1, ACCUMULATORS // (per_thread * copies))
        if axis in part.rows:
            unroll = min(power_below(min(room, programs // wanted * 4)), power_above(extents[axis]))
            tilings[axis] = Tiling(1, (constraints.unroll if copies == 1 else None) or unroll, programs=None)
            programs = ceil_divide(programs, tilings[axis].unroll)
        else:
            tilings[axis] = _unrolled(part, axis, 0, min(room, INNER_UNROLL))
        copies *= tilings[axis].unroll
    for axis in innermost:
        if axis in vectors:
            tilings[axis] = Tiling(part.vector, 2, loop=True)
            continue
        tilings[axis] = _unrolled(part, axis, min(MOST_UNROLL, HELD_NUMBERS // copies), INNER_UNROLL)
    _bound_branches(part, tilings, 32 * warps)

    for axis in [*outer, lane] if may_split else []:
        tiling = tilings[axis]
        if tiling.loop and programs * 2 <= wanted:
            share = min(wanted // max(programs, 1), ceil_divide(extents[axis], tiling.block))
            tilings[axis] = replace(tiling, programs=max(share, 1))
            programs *= share
    order = [*(axis for axis in part.order[::-1] if axis != lane), lane]
    return Plan(tuple((axis, tilings[axis]) for axis in order), warps, copies=True, planner="pairwise")


def _bound_branches(part: Part, tilings: dict[str, Tiling], threads: int) -> None:
    """Halve the most copies until a thread has few enough of the ops that are slow to compile."""
    nodes = [node for node in part.nodes if node.op in BRANCHING]
    axes = sorted({axis for node in nodes for axis in node.free})
    while axes and sum(elements(tilings, node.free, threads) for node in nodes) > MOST_BRANCHING * threads:
        axis = max(axes, key=lambda axis: tilings[axis].unroll)
        if (tiling := tilings[axis]).unroll == 1:
            return
        tilings[axis] = replace(tiling, unroll=tiling.unroll // 2, loop=tiling.loop or tiling.resident)


def _unrolled(part: Part, axis: str, whole: int, unroll: int) -> Tiling:
    """All of an axis of up to `whole` elements, and otherwise a loop that takes `unroll` at a time."""
    extent = part.extents[axis]
    if part.is_static(axis) and 0 < extent <= whole:
        return Tiling(1, extent)
    return Tiling(1, max(1, min(unroll, extent)), loop=True)
