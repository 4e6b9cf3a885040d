"""The planner for a CPU."""

from braze.passes.schedule.cpu.planner import CpuPlanner
from braze.passes.schedule.part import Part
from braze.passes.schedule.plan import Plan


def offers(part: Part, rounds: int) -> list[Plan]:
    return [CpuPlanner(part, may_split=rounds > 0).plan()]
