"""Plans rows that are used after they are reduced, and that fit in the registers of several programs but not of one.

A team of programs holds a row between them. They meet to exchange their partial results, so the row is read once. All
the teams must be on the device at once, and each takes its share of the rows in turn.
"""

import itertools
import math
from collections.abc import Mapping

from braze.dialects.algebra.expr import ceil_divide
from braze.dialects.mlir.lowered import MEETING_THREADS
from braze.dialects.target import Gpu
from braze.passes.schedule.cores import is_product
from braze.passes.schedule.gpu.rows import Rows, reads_again
from braze.passes.schedule.gpu.streaming import COLUMN_RUN, snug, stores_reduced_axes
from braze.passes.schedule.part import Part
from braze.passes.schedule.plan import Constraints, Plan, Tiling, power_above, power_below

# The 32-bit values that a thread holds of the row. With half as many, rows take up to 1.5 times as long.
HELD_VALUES = 32
# A program's warps. A batch norm takes 19% longer with twice as many, but a team of more members than this 13% less.
WARPS, MOST_MEMBERS = 4, 256
# Work that would leave processors idle takes smaller tiles, down to this.
LEAST_TILE = 2048


def can_meet(part: Part) -> bool:
    """Whether every program of a team reaches each reduction once for each row."""
    plain = isinstance(part.situation.target, Gpu) and not (part.ordered or part.ragged or part.cases)
    whole = all(node.op == "reduce" and set(node.axes) == part.bound for node in part.accumulations)
    by_rows = all(node.free == part.rows for node in part.accumulations) and part.rows | part.bound == set(part.order)
    simple = not any(node.op == "known" or is_product(node) for node in part.nodes)
    return plain and whole and by_rows and simple and all(map(part.is_static, part.bound))


def are_teams(part: Part, tilings: Mapping[str, Tiling], warps: int) -> bool:
    """Whether these tilings spread each row over a team, and the device has room for all the teams."""
    if not can_meet(part) or any(tilings[axis].block > 1 for axis in part.rows):
        return False
    if any(tilings[axis].loop or tilings[axis].programs is not None for axis in part.bound):
        return False
    counts = {a: part.nest.facts.interval(tilings[a].program_count(part.nest.axes[a]))[1] for a in part.order}
    return math.prod(map(counts.__getitem__, part.bound)) > 1 and math.prod(counts.values()) <= _most_programs(
        part, warps
    )


def _most_programs(part: Part, warps: int) -> int:
    return part.situation.target.processors * (MEETING_THREADS // (32 * warps))


def _shares(part: Part, teams: int) -> dict[str, int]:
    """The teams along each axis of the rows, for the fewest turns."""

    def shared(order: tuple[str, ...]) -> dict[str, int]:
        counts: dict[str, int] = {}
        for axis in order:
            extent, room = part.extents[axis], teams // math.prod(counts.values())
            counts[axis] = ceil_divide(extent, ceil_divide(extent, room)) if part.is_static(axis) else room
        return counts

    rows = [axis for axis in part.order if axis in part.rows]
    trials = map(shared, itertools.islice(itertools.permutations(rows), 24))
    return min(trials, key=lambda counts: math.prod(ceil_divide(part.extents[a], n) for a, n in counts.items()))


def plan_teams(part: Part) -> Plan | None:
    """For a part that is the whole of its kernel."""
    if part.situation.constraints != Constraints() or not (part.bound and can_meet(part) and part.aligned):
        return None
    if not (part.leading == set(part.order[:1]) <= part.bound and reads_again(part) and stores_reduced_axes(part)):
        return None
    alone = Rows(part, may_split=False)
    if alone.fits or not part.size(part.rows):
        return None
    words = max(1, *(access.node.dtype.itemsize // 4 for access in part.heavy))
    each = power_below(min(HELD_VALUES // (max(alone.reads, 1) * words), 2 * alone.share))
    warps = WARPS * (2 if part.size(part.bound) > MOST_MEMBERS * 32 * WARPS * each else 1)
    room = min(32 * warps * each, max(LEAST_TILE, power_below(part.size(part.order) // alone.processors)))
    lanes, tilings = 32 * warps * part.vector, {}
    for axis in (axis for axis in part.order if axis in part.bound):
        least = COLUMN_RUN // alone.itemsize if axis in part.leading else 1
        block = snug(part.extents[axis], min(room, power_above(part.extents[axis])), least)
        # A thread merges its copies before any lanes are reduced.
        tile = block if axis in part.leading else min(block, max(lanes, 1))
        tilings[axis], room, lanes = Tiling(tile, block // tile, None), room // block, lanes // tile
    members = math.prod(ceil_divide(part.extents[axis], tiling.block) for axis, tiling in tilings.items())
    if not 1 < members <= _most_programs(part, warps):
        return None
    for axis, count in _shares(part, _most_programs(part, warps) // members).items():
        tilings[axis] = Tiling(programs=count, loop=not part.is_static(axis) or count < part.extents[axis])
    # The members of a team are neighbours in the grid.
    return Plan(tuple(reversed(tilings.items())), warps, teams=True, planner="teams")
