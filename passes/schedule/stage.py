"""A kernel on its way to launches: a list of stages, each of which is drafted, then planned, then rewritten."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.graph import Value
from braze.dialects.types import DType, TensorType, contiguous_strides
from braze.passes.nest.nest import Nest, Node
from braze.passes.schedule.part import Part
from braze.passes.schedule.plan import Plan
from braze.passes.schedule.situation import Situation

# Each round of splitting takes a launch, so a long chain of dependent reductions stops being split.
MOST_ROUNDS = 6


@dataclass(frozen=True, eq=False)
class Draft:
    """Stores that have no plan yet. Their reductions may be split for `rounds` more launches."""

    nest: Nest
    stores: list[Node]
    situation: Situation
    rounds: int = MOST_ROUNDS


@dataclass(frozen=True, eq=False)
class Stage:
    """Stores with a plan. `blocks` maps an axis of partial results to the split axis whose programs it counts."""

    part: Part
    plan: Plan
    rounds: int = 0
    blocks: Mapping[str, str] = field(default_factory=dict)
    # What the last program to arrive does, for each tile of the rows.
    finish: Stage | None = None

    @property
    def nest(self) -> Nest:
        return self.part.nest

    @property
    def stores(self) -> list[Node]:
        return self.part.stores

    @property
    def uncut(self) -> list[str]:
        """The reduced axes that the plan spreads over programs, while no rewrite has made these meet."""
        settled = self.blocks or self.plan.teams
        spread = (axis for axis, tiling in self.plan.tilings if axis in self.part.bound and not settled)
        return [axis for axis in spread if dict(self.plan.tilings)[axis].program_count(self.nest.axes[axis]) != 1]

    def part_of(self, stores: list[Node]) -> Part:
        return self.part if stores == self.stores else Part(self.nest, stores, self.part.situation)


Stages = list[Stage | Draft]
Rewrite = Callable[[Stages], Stages]
Launches = list[list[Stage]]


def each_whole(rewrite: Callable[[Stage], Stages]) -> Rewrite:
    """A rewrite of every planned stage that has not been cut yet."""

    def apply(stages: Stages) -> Stages:
        return [new for old in stages for new in (rewrite(old) if isinstance(old, Stage) and not old.blocks else [old])]

    return apply


def in_launches(stages: Iterable[Stage]) -> Launches:
    """Each stage runs as soon as the scratch that it reads is written. Those of one launch run side by side."""
    launches: Launches = []
    ready: dict[Value | None, int] = {}
    for stage in stages:
        accesses = [access.node for own in (stage, stage.finish) if own for access in own.part.accesses]
        at = max((ready.get(node.buffer, 0) for node in accesses if node.op == "load"), default=0)
        ready |= {node.buffer: at + 1 for node in accesses if node.op == "store"}
        if at == len(launches):
            launches.append([])
        launches[at].append(stage)
    return launches


def scratch(nest: Nest, axes: list[str], dtype: DType, padding: int = 0) -> tuple[Value, Size]:
    """A buffer with an element for each point of the axes, the last of them fastest; and the index of that element."""
    shape = [nest.axes[name] + padding * (name == axes[-1]) for name in axes]
    return Value(TensorType.dense(shape, dtype)), expr.dot(map(expr.symbol, axes), contiguous_strides(shape))
