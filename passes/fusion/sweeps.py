"""Puts the kernels that compute the same scores, and do not need each other, into one launch."""

from collections import defaultdict
from dataclasses import dataclass

from braze.dialects.graph import Module, Value
from braze.dialects.target import Gpu
from braze.passes.base import Pass
from braze.passes.fusion.merge import scores_read, side_by_side
from braze.passes.fusion.program import Program, Step, can_fuse
from braze.passes.fusion.search import MOST_NODES
from braze.passes.schedule.estimate import shares_launch

# Two kernels, each with the product of the scores and one that takes them.
LEAST_PRODUCTS = 4


@dataclass(frozen=True)
class JoinSweeps(Pass):
    """Run side by side the kernels that sum the same scores along different axes, as attention's gradients do.

    Under a mask their programs differ much in length. In one launch, the next kernel's fill the gaps that those leave.

        %dq = call @over_keys(%q, %k, ...)
        %dk = call @over_queries(%q, %k, ...)      ->      %dq, %dk = call @both(%q, %k, ...)
    """

    name = "join-sweeps"

    def run(self, module: Module) -> None:
        products = (op for kernel in module.kernels.values() for op in kernel.ops if op.name == "loop.contract")
        if not (isinstance(module.target, Gpu) and can_fuse(module)) or sum(1 for _ in products) < LEAST_PRODUCTS:
            return
        program = Program(module)
        groups: dict[tuple[int, frozenset[Value]], list[Step]] = defaultdict(list)
        for step in program.linked():
            if step.kernel and not step.kernel.initial and (tensors := scores_read(step)):
                groups[step.depth, frozenset(tensors)] += [step] * shares_launch(step.kernel, module.target)
        for steps in (steps for steps in groups.values() if len(steps) > 1):
            steps.sort(key=program.step_us, reverse=True)
            kernel, operands = side_by_side(steps)
            if len(kernel.nest.nodes()) <= MOST_NODES:
                results = [result for step in steps for result in step.results]
                program.replace(steps, Step(operands, results, steps[0].loc, program.intern(kernel)))
        program.write()
