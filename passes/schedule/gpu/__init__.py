"""The planners for a GPU. Each offers a plan for the work that it suits, and exactly one of `STREAMING` suits any.

The times beside their constants are device times on an H100 or H200, with that constant alone changed.
"""

from collections.abc import Mapping

from braze.passes.schedule.cores import is_full_f32, on_cores
from braze.passes.schedule.gpu.balance import balanced
from braze.passes.schedule.gpu.columns import ColumnPartials, Downward, plan_stacks
from braze.passes.schedule.gpu.pairwise import plan_pairwise
from braze.passes.schedule.gpu.pointwise import Pointwise
from braze.passes.schedule.gpu.products import plan_products
from braze.passes.schedule.gpu.rows import Rows
from braze.passes.schedule.gpu.segments import Segmented
from braze.passes.schedule.gpu.states import StateScan
from braze.passes.schedule.gpu.streaming import Finishing, Streaming
from braze.passes.schedule.gpu.teams import plan_teams
from braze.passes.schedule.gpu.vectors import MatrixVector
from braze.passes.schedule.part import Part
from braze.passes.schedule.plan import Plan, Tiling
from braze.passes.schedule.stage import MOST_ROUNDS

STREAMING = (Pointwise, Segmented, StateScan, Downward, ColumnPartials, MatrixVector, Rows)


def _kind(part: Part, may_split: bool) -> type[Streaming]:
    # Without a split, too few threads would walk down the columns.
    return next(kind for kind in STREAMING if (may_split or kind is not Downward) and kind.suits(part))


def plan_streaming(part: Part, may_split: bool) -> Plan:
    return _kind(part, may_split)(part, may_split).plan()


def finishing_plan(part: Part, rows: Mapping[str, Tiling], warps: int) -> Plan:
    """For one program of a launch whose rows are tiled already. Its warps take every other axis alone."""
    return _kind(part, may_split=False)(part, False, Finishing(rows, warps)).plan()


def offers(part: Part, rounds: int) -> list[Plan]:
    """`rounds` is how many more times the work may be split."""
    # A launch of teams may be refused, and nothing of its kernel must have run by then.
    is_whole = part.situation.teams and rounds == MOST_ROUNDS and part.situation.neighbours == 1
    teams = plan_teams(part) if is_whole else None
    return _independent(part, rounds > 0) + ([teams] if teams else [])


def _independent(part: Part, may_split: bool) -> list[Plan]:
    """Lanes cannot compete with tensor cores, which all products but those in full f32 have."""
    if part.ragged:
        return [plan_streaming(part, may_split)]
    if stacks := plan_stacks(part):
        return [stacks]
    products = plan_products(part, may_split)
    tiled = [node for node in part.accumulations if products and on_cores(node, products)]
    if products and not all(map(is_full_f32, tiled)):
        return [balanced(part, products)]
    return [plan for plan in (plan_pairwise(part, may_split), plan_streaming(part, may_split), products) if plan]
