"""Fusion: from tensor ops to calls of kernels. Each pass first gives a kernel to any tensor op that is left.

It imports `nest`, and `schedule` for prices.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from braze.dialects.graph import Module, Value
from braze.passes.base import Pass
from braze.passes.fusion.merge import initial_values, side_by_side
from braze.passes.fusion.program import Program, Step, can_fuse
from braze.passes.fusion.search import MOST_NODES, MOST_PARAMETERS, Search
from braze.passes.nest.kernel import Kernel
from braze.passes.schedule.cores import is_product
from braze.passes.schedule.estimate import shares_launch

# The longest that a product may take, to share a launch with another that has the same input.
MOST_BRIEF_US = 50.0


def _merge(module: Module, eligible: Callable[[Kernel], bool]) -> None:
    if not can_fuse(module):
        return
    program = Program(module)
    search = Search(program, eligible)
    search.run()
    program.write()
    name = functools.cache(Kernel.name)
    refused = [
        f"{name(first.kernel)} and {name(second.kernel)} at {second.loc}: {reason}"
        for (first, second), reason in search.refusals.items()
        if first.kernel and second.kernel and min(first.position, second.position) >= 0
    ]
    module.attrs.pop("braze.refused", None)
    if refused:
        module.attrs["braze.refused"] = tuple(dict.fromkeys(refused))


@dataclass(frozen=True)
class FuseElementwise(Pass):
    """Fuse elementwise ops and views into the kernels that use them.

    Each reduction and each tensor that must be stored becomes a kernel, which computes what it needs in place. Then
    kernels without reductions merge, where they share a tensor and the cost model agrees.

        %0 = braze.add %a, %b
        %1 = braze.exp %0          ->      %1 = call @braze_add_exp(%a, %b)
    """

    name = "fuse-elementwise"

    def run(self, module: Module) -> None:
        _merge(module, lambda kernel: not any(node.op in ("reduce", "scan") for node in kernel.nest.nodes()))


@dataclass(frozen=True)
class FuseReductions(Pass):
    """Merge reductions with their producers, their consumers and each other.

    Loops that walk a shared tensor alike become one loop, split first if need be. A result that only the merged kernel
    reads is no longer stored.

        %m = call @max(%x)
        %s = call @sum_exp(%x, %m)          ->      %y = call @softmax(%x)
        %y = call @divide(%x, %m, %s)
    """

    name = "fuse-reductions"

    def run(self, module: Module) -> None:
        _merge(module, lambda kernel: True)


@dataclass(frozen=True)
class FuseIndependent(Pass):
    """Put small kernels that do not depend on each other side by side in one launch.

    Brief matrix products that share an input join likewise.

        %a = call @f(%x)
        %b = call @g(%y)          ->      %a, %b = call @f_g(%x, %y)
    """

    name = "fuse-independent"
    # A kernel that takes longer than this many launches gains little from losing one.
    launches: float = 3.0

    def run(self, module: Module) -> None:
        if not can_fuse(module):
            return
        program = Program(module)
        small: dict[Kernel, bool] = {}
        # The most launches on a path to each step. Kernels with the same number cannot depend on each other.
        earlier: dict[Step, int] = {}
        levels: dict[tuple[int, str | Value | None], list[Step]] = defaultdict(list)
        for step in program.linked():
            earlier[step] = max((earlier[source] + _launches(source) for source in step.before), default=0)
            if (kernel := step.kernel) is not None and step.product is None and _updates_alone(program, step):
                if kernel not in small:
                    quick = program.kernel_us(kernel) <= self.launches * module.target.launch_us
                    small[kernel] = quick and shares_launch(kernel, module.target)
                # The latest input that it shares, unless others have gathered round another already.
                keys = [(earlier[step], value) for value in _shared_inputs(program, step)]
                if step in program.deferred and small[kernel]:
                    levels[-1, kernel.device].append(step)
                elif keys:
                    levels[next((key for key in keys if key in levels), keys[0])].append(step)
                elif small[kernel]:
                    levels[earlier[step], kernel.device].append(step)
        for level in levels.values():
            for bundle in _bundles(level):
                kernel, operands = side_by_side(bundle)
                results = [result for step in bundle for result in step.results]
                program.replace(bundle, Step(operands, results, bundle[0].loc, program.intern(kernel)))
        program.write()


def _updates_alone(program: Program, step: Step) -> bool:
    """Whether no other step reads a tensor that this one updates in place."""
    readers = (reader for value in initial_values([step]).values() for reader in program.readers[value])
    return all(reader is step or (reader.op and reader.op.name == "braze.assign") for reader in readers)


def _shared_inputs(program: Program, step: Step) -> list[Value]:
    """What another step reads too, if this one is a brief product. Together they fill the device better."""
    assert step.kernel is not None
    brief = program.kernel_us(step.kernel) <= MOST_BRIEF_US
    if not brief or not any(map(is_product, step.kernel.nest.nodes())):
        return []
    shared = [value for value in step.operands if len(program.readers[value]) > 1]
    return sorted(shared, key=lambda value: -program.writers[value].depth if value in program.writers else 1)


def _launches(step: Step) -> bool:
    return step.op is None or step.op.attrs.get("kind") in ("library", "fallback")


def _bundles(steps: list[Step]) -> list[list[Step]]:
    bundles: list[list[Step]] = [[]]
    nodes = parameters = 0
    for step in steps:
        assert step.kernel is not None
        more_nodes, more_parameters = len(step.kernel.nest.nodes()), len(step.operands) + len(step.results)
        nodes, parameters = nodes + more_nodes, parameters + more_parameters
        if nodes > MOST_NODES or parameters > MOST_PARAMETERS:
            bundles.append([])
            nodes, parameters = more_nodes, more_parameters
        bundles[-1].append(step)
    return [bundle for bundle in bundles if len(bundle) > 1]
