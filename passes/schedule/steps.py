"""`--schedule`, and each of its steps as a pass of its own. Each first plans a kernel that has no stages."""

import math
from dataclasses import dataclass
from typing import ClassVar

from braze.dialects.graph import Function, IRError, Module
from braze.dialects.ops.loop import is_emitted, is_scheduled
from braze.passes.base import Pass
from braze.passes.nest.kernel import Kernel
from braze.passes.schedule import search
from braze.passes.schedule.emit.write import emitted
from braze.passes.schedule.estimate import kernel_us
from braze.passes.schedule.plan import Constraints, Strategy
from braze.passes.schedule.rewrites import copies, corrections, last_arrival, scan, split
from braze.passes.schedule.stage import Rewrite, Stage, Stages, in_launches
from braze.passes.schedule.staged import read_stages, write_stages


def _read(module: Module, function: Function, constraints: Constraints) -> tuple[Kernel, Stages, bool]:
    kernel, stages, narrow = read_stages(module, function, constraints)
    if is_scheduled(function):
        return kernel, stages, narrow
    if kernel_us(kernel, module.target) == math.inf:
        raise IRError(f"kernel '{function.name}' has no schedule", function.loc)
    return kernel, search.planned(stages), narrow


def fully_scheduled(module: Module, function: Function, constraints: Constraints) -> Function:
    kernel, stages, narrow = _read(module, function, constraints)
    return emitted(function, kernel, in_launches(search.completed(stages)), narrow)


@dataclass(frozen=True)
class _KernelPass(Pass):
    def rewritten(self, module: Module, function: Function) -> Function:
        raise NotImplementedError

    def run(self, module: Module) -> None:
        for name, function in module.kernels.items():
            if not is_emitted(function):
                module.kernels[name] = self.rewritten(module, function)


@dataclass(frozen=True)
class _Step(_KernelPass):
    rewrite: ClassVar[Rewrite]

    def rewritten(self, module: Module, function: Function) -> Function:
        kernel, stages, narrow = _read(module, function, Constraints())
        return write_stages(function, kernel, type(self).rewrite(stages), narrow)


@dataclass(frozen=True)
class Schedule(_KernelPass):
    """Spread each kernel's axes over programs, loops and lanes, and add the scratch and counters that this needs.

    It is `--plan`, `--copy-operands`, `--correction-terms`, `--split-scans`, `--split-reductions` and `--last-arrival`,
    repeated until every stage has a plan, and then `--emit-loops`. It resumes after any of them. A kernel with symbolic
    sizes gets a schedule that suits any value of them; the runtime instead schedules it for the sizes that it meets.

    `strategy` forces rows to be `resident`, to `loop`, or to be `split`. `tiles` fixes the lanes of named axes.
    """

    name = "schedule"
    warps: int | None = None
    tiles: tuple[tuple[str, int], ...] = ()
    strategy: Strategy | None = None

    def rewritten(self, module: Module, function: Function) -> Function:
        return fully_scheduled(module, function, Constraints(self.warps, self.tiles, self.strategy))


@dataclass(frozen=True)
class PlanStages(Schedule):
    """Give each stage that has no plan the cheapest that a planner offers: a tiling for each axis, and the warps.

    Stores that share no axis become stages of their own. The options are those of `--schedule`.

        loop.reduce %x over i1      ->      loop.stage {tilings = [{axis = "i1", tile = 2048, loop = true}]} { ... }
    """

    name = "plan"

    def rewritten(self, module: Module, function: Function) -> Function:
        kernel, stages, narrow = _read(module, function, Constraints(self.warps, self.tiles, self.strategy))
        return write_stages(function, kernel, search.planned(stages), narrow)


@dataclass(frozen=True)
class CopyOperands(_Step):
    """Copy an operand whose lanes lie far apart, and that the plan reads many times, so that they are side by side.

    On a CPU it also copies one that a stage would read again after overwriting it.

        %b = loop.load %arg[32*j + k]      ->      loop.stage { loop.store %copy[4096*k + j], %arg[32*j + k] }
                                                   %b = loop.load %copy[4096*k + j]
    """

    name = "copy-operands"
    rewrite = copies.copy_operands


@dataclass(frozen=True)
class CorrectionTerms(_Step):
    """Let a sum that waits for its row's maximum or mean take the same pass, about a running value of it.

    Only forms that are sound in floating point are rewritten. In a planned stage it leaves alone the rows that stay in
    registers. In a kernel with no plan it rewrites every sum that it can, and makes no plan.

        %m = loop.reduce max %x                    %p = loop.reduce softmax.peak %x
        %s = loop.reduce sum exp(%x - %m)    ->    %s = (loop.reduce softmax.total %x) * exp(%p - %m)
    """

    name = "correction-terms"
    rewrite = corrections.add_corrections

    def rewritten(self, module: Module, function: Function) -> Function:
        if is_scheduled(function):
            return super().rewritten(module, function)
        kernel = Kernel.read(function, module.symbols)
        kernel.nest.stores = corrections.in_one_pass(kernel.nest, kernel.nest.stores, kernel.nest.axes)
        new = kernel.write(function.name)
        return Function(new.name, new.args, new.ops, function.attrs | new.attrs, function.loc)


@dataclass(frozen=True)
class SplitScans(_Step):
    """Cut a scan that the plan spreads over programs: one stage stores their totals, and the next scans on from those.

    %y = loop.scan %x      ->      loop.stage { loop.store %totals[block], loop.reduce %x }
                                   loop.stage { %y = (loop.reduce %totals[earlier blocks]) + (loop.scan %x) }
    """

    name = "split-scans"
    rewrite = scan.split_scans


@dataclass(frozen=True)
class SplitReductions(_Step):
    """Cut the reductions that the plan spreads over programs. What waits for them becomes a stage with no plan.

    A sum that both stages need is stored by the first, unless it far outnumbers what it is made from.

        %s = loop.reduce %x      ->      loop.stage { loop.store %partial[block], loop.reduce %x }
                                         loop.stage { %s = loop.reduce %partial[block] }
    """

    name = "split-reductions"
    rewrite = split.split_reductions


@dataclass(frozen=True)
class LastArrival(_Step):
    """On a GPU, give what is left of a split reduction, if it is little, to the last of its programs to finish.

    That program merges the partial results in a fixed order, so the bits do not depend on which it is.

        loop.stage {blocks} { ... }              loop.stage {blocks} { ... }
        loop.stage { ... }                 ->    loop.stage {finishes, tilings} { ... }
    """

    name = "last-arrival"
    rewrite = last_arrival.finish_by_last_arrival


@dataclass(frozen=True)
class EmitLoops(_KernelPass):
    """Write planned stages as launches of programs, with loops, lanes and masks.

    Reductions and stores that are ready together share a loop. Every stage must have a plan, and be cut if that
    spreads a reduction over programs.

        loop.stage {tile = 2048, loop = true} { loop.reduce %x }      ->      loop.grid { loop.part { scf.for ... } }
    """

    name = "emit-loops"

    def rewritten(self, module: Module, function: Function) -> Function:
        kernel, stages, narrow = _read(module, function, Constraints())
        ready = [stage for stage in stages if isinstance(stage, Stage)]
        lacks = {
            "--plan": len(ready) < len(stages),
            "--split-reductions or --split-scans": any(stage.uncut for stage in ready),
            "--copy-operands": any(not s.blocks and copies.read_after_writing(s.part, s.plan) for s in ready),
        }
        for step in (step for step, lacking in lacks.items() if lacking):
            raise IRError(f"kernel '{function.name}' needs {step} first", function.loc)
        return emitted(function, kernel, in_launches(ready), narrow)


STEPS: tuple[Pass, ...] = (
    PlanStages(),
    CopyOperands(),
    CorrectionTerms(),
    SplitScans(),
    SplitReductions(),
    LastArrival(),
    EmitLoops(),
)
