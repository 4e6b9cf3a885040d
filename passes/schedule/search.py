"""Takes stages to the end: each planner offers a plan, the rewrites follow it through, and the cheapest is kept."""

from braze.dialects.target import Cpu
from braze.passes.schedule import cpu, gpu
from braze.passes.schedule.cost import launches_us
from braze.passes.schedule.fixed import plan_fixed
from braze.passes.schedule.part import Part
from braze.passes.schedule.rewrites.copies import copy_operands
from braze.passes.schedule.rewrites.corrections import add_corrections
from braze.passes.schedule.rewrites.last_arrival import finish_by_last_arrival
from braze.passes.schedule.rewrites.pieces import pieces
from braze.passes.schedule.rewrites.scan import split_scans
from braze.passes.schedule.rewrites.split import split_reductions
from braze.passes.schedule.rewrites.states import with_states
from braze.passes.schedule.stage import Draft, Stage, Stages, in_launches

REWRITES = (copy_operands, add_corrections, split_scans, split_reductions, finish_by_last_arrival)


def _chosen(part: Part, rounds: int) -> Stage:
    situation = part.situation
    fixed = plan_fixed(part)
    plans = [fixed] if fixed else (cpu if isinstance(situation.target, Cpu) else gpu).offers(part, rounds)
    spelled = with_states(part)
    candidates = [Stage(spelled, plan, rounds) for plan in plans]
    if len(candidates) > 1:
        candidates.sort(key=lambda stage: launches_us(in_launches(completed([stage])), part.bytes))
    return candidates[min(situation.passed_over, len(candidates) - 1)]


def planned(stages: Stages) -> Stages:
    """With a plan for each draft."""
    return [
        new
        for old in stages
        for new in ([_chosen(part, old.rounds) for part in pieces(old)] if isinstance(old, Draft) else [old])
    ]


def completed(stages: Stages) -> list[Stage]:
    """Every rewrite in turn, and then the same for the drafts that they leave."""
    for rewrite in REWRITES:
        stages = rewrite(stages)
    return [new for old in stages for new in ([old] if isinstance(old, Stage) else completed(planned([old])))]
