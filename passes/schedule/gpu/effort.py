"""How much a part computes for each element, which decides how many elements a thread should take."""

from collections.abc import Iterable

from braze.dialects.ops.elementwise import BRANCHING
from braze.passes.nest.nest import Node
from braze.passes.schedule.cost import BRANCHING_OPS, instructions_of
from braze.passes.schedule.part import Part
from braze.passes.schedule.plan import power_below

# The instructions of a thread's code. With more it runs short of registers, and then out of the instruction cache: sums
# of `lgamma` and `digamma` take 4.6 times as long with 16 elements a thread as with 2. Over 19 kernels that this
# limits, twice as many take 7% longer.
THREAD_INSTRUCTIONS = 512
LEAST_SHARE = 2


def _instructions(op: str) -> int:
    return BRANCHING_OPS if op in BRANCHING else instructions_of(op, otherwise=1)


def instructions(nodes: Iterable[Node]) -> int:
    return sum(_instructions(node.op) for node in nodes)


def thread_share(part: Part) -> int:
    """The most elements for one thread, not counting the copies that each has for the part's cases."""
    widest = max((part.size(space - part.cases) for space in part.spaces), default=1)
    each = (node for node in part.nodes if 2 * part.size(node.free - part.cases) >= widest)
    total = sum(_instructions(node.op) * part.size(node.free & part.cases) for node in each)
    return max(LEAST_SHARE, power_below(THREAD_INSTRUCTIONS // max(total, 1)))
