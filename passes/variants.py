"""The forms of one kernel for what is known only at launch: sizes' ranges and divisors, and pointers' alignment."""

import contextlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from braze.dialects.algebra.expr import Size
from braze.dialects.graph import Function, Module
from braze.dialects.mlir.lowered import Lowered, describe, is_lowered
from braze.dialects.ops.loop import is_emitted, is_scheduled
from braze.dialects.target import Cpu, Target
from braze.dialects.types import TensorType
from braze.passes.lower import llvm, ttir
from braze.passes.nest.kernel import Kernel
from braze.passes.schedule.cost import thread_ops
from braze.passes.schedule.emit.write import emitted
from braze.passes.schedule.plan import Constraints
from braze.passes.schedule.search import completed
from braze.passes.schedule.situation import Question, Situation, is_narrow
from braze.passes.schedule.stage import Draft, Launches, Stage, in_launches
from braze.passes.schedule.steps import fully_scheduled

__all__ = ["Constraints", "Question", "Variant", "Variants"]

# Triton takes minutes over code that is much longer.
MOST_THREAD_OPS = 4096

# What `autotune` tries, beside the default.
ALTERNATIVES = (
    Constraints(shrink=1),
    Constraints(shrink=-1),
    Constraints(warps=2),
    Constraints(warps=4),
    Constraints(warps=8),
    Constraints(warps=16),
    Constraints(unroll=2),
)


@dataclass(frozen=True)
class Variant:
    """Sizes that lead to the same plans and rely on the same facts share a variant. Its `repr` identifies it.

    It is also the choice for any sizes that answer `asked` as those did for which it was chosen.
    """

    plans: tuple[Hashable, ...] = ()
    multiples: tuple[tuple[Size, int], ...] = ()
    misaligned: tuple[int, ...] = ()
    narrow: bool = False
    launches: Launches = field(default_factory=list, compare=False, repr=False)
    asked: tuple[Question, ...] = field(default=(), compare=False, repr=False)


def _signature(stage: Stage | None) -> Hashable:
    if stage is None:
        return None
    extents = tuple(stage.part.nest.axes[axis] for axis, _ in stage.plan.tilings)
    return stage.plan, extents, _signature(stage.finish)


def _require_short(name: str, launches: Launches) -> None:
    if (ops := max(map(thread_ops, launches), default=0)) > MOST_THREAD_OPS:
        raise ValueError(
            f"these constraints give each thread of the kernel '{name}' {ops} ops, and the most is {MOST_THREAD_OPS}: "
            "ask for more warps, or smaller tiles"
        )


class Variants:
    def __init__(self, module: Module, kernel: Function, target: Target | None = None, teams: bool = True) -> None:
        """`target` is for a kernel that runs elsewhere than the rest of its module. `teams` allows those."""
        self._teams = teams
        self._module, self._function, self._target = module, kernel, target or module.target
        self._kernel = None if is_scheduled(kernel) else Kernel.read(kernel, module.symbols)

    def choose(
        self,
        sizes: Mapping[str, int],
        misaligned: frozenset[int],
        constraints: Constraints | None = None,
        passed_over: int = 0,
    ) -> Variant:
        """`misaligned` has the positions, among arguments and then results, of tensors that are off 16 bytes."""
        constraints = constraints or Constraints()
        misaligned = misaligned if self._target.aligns_vectors else frozenset()
        kernel, name = self._kernel, self._function.name
        if kernel is None:
            if constraints != Constraints():
                raise ValueError(f"kernel '{name}' is already scheduled, so it takes no constraints")
            if misaligned and is_lowered(self._function):
                raise ValueError(f"kernel '{name}' is already lowered, for tensors that are aligned to 16 bytes")
            return Variant(misaligned=tuple(sorted(misaligned)))
        situation = Situation(self._target, constraints, sizes, passed_over=passed_over, teams=self._teams)
        situation.narrow = is_narrow(kernel, situation)
        situation.in_place = self._function.attrs.get("loop.in_place", False)
        launches = in_launches(completed([Draft(kernel.nest, kernel.nest.stores, situation)]))
        if not isinstance(self._target, Cpu) and constraints != Constraints(shrink=max(constraints.shrink, 0)):
            _require_short(name, launches)
        plans = tuple(tuple(map(_signature, launch)) for launch in launches)
        multiples = tuple(sorted(situation.multiples.items(), key=str))
        return Variant(plans, multiples, self._coarse(misaligned), situation.narrow, launches, tuple(situation.asked))

    def _coarse(self, misaligned: frozenset[int]) -> tuple[int, ...]:
        """One misaligned tensor has a variant of its own. Any more share the one that trusts no pointer."""
        values = [*self._function.args, *self._function.returned]
        every = tuple(at for at, value in enumerate(values) if isinstance(value.type, TensorType))
        return every if len(misaligned) > 1 else tuple(misaligned)

    def candidates(self, sizes: Mapping[str, int], misaligned: frozenset[int]) -> list[Variant]:
        """The cheapest, then the next planner's, then the cheapest under other constraints. Some may be equal."""
        found = [self.choose(sizes, misaligned), self.choose(sizes, misaligned, passed_over=1)]
        for constraints in ALTERNATIVES if self._kernel else ():
            with contextlib.suppress(ValueError):
                found.append(self.choose(sizes, misaligned, constraints))
        return found

    def lower(self, variant: Variant) -> Lowered:
        function = self._function
        if self._kernel is not None:
            function = emitted(function, self._kernel, variant.launches, variant.narrow)
        elif not is_emitted(function):
            function = fully_scheduled(self._module, function, Constraints())
        if is_lowered(function):
            return describe(function)
        if isinstance(self._target, Cpu):
            return describe(llvm.lowered(function, self._module.symbols, self._target))
        multiples = dict(variant.multiples)
        return describe(ttir.lowered(function, self._module.symbols, multiples, variant.misaligned, self._target))
