"""Gives a product of few rows the small work before and after it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from braze.dialects.graph import Module, Value
from braze.passes.base import Pass
from braze.passes.fusion.library import FEW_ROWS
from braze.passes.fusion.merge import Refused, kernel_of, side_by_side
from braze.passes.fusion.products import elements, note
from braze.passes.fusion.program import Program, Step, can_fuse, has_few_rows
from braze.passes.fusion.recompute import are_disjoint, feeds_only_products, recomputed, unmasked
from braze.passes.fusion.search import MOST_NODES, MOST_PARAMETERS, Search
from braze.passes.fusion.storage import base_of
from braze.passes.nest.kernel import Kernel
from braze.passes.schedule.cores import is_product

# The most kernels that one is copied into, and the most that are copied together.
MOST_READERS, MOST_STEPS = 4, 4


class _Copies(NamedTuple):
    # For each reader, its new kernel and where its operands stand among those of all the steps.
    readers: list[tuple[Kernel, list[int]]]
    reason: str


def _multiplies(kernel: Kernel) -> bool:
    return any(map(is_product, kernel.nest.nodes()))


class _Copier:
    """Works before the steps are linked. Each keeps its place, and only takes on work from earlier ones."""

    def __init__(self, program: Program) -> None:
        self._program = program
        # Layers repeat, and so do the questions asked of them.
        self._outcomes: dict[tuple[Any, ...], _Copies | None] = {}
        # The steps that hold a product of few rows, and nothing else that reduces.
        self._holders = {
            step: None
            for step in program.steps
            if step.product and has_few_rows(program.module, step.product, FEW_ROWS)
        }

    def run(self) -> None:
        program, sides = self._program, {}
        for step in list(self._holders):
            assert step.product is not None
            sides[step] = sorted(map(base_of, step.product.operands[:2]), key=lambda v: elements(program.module, v))
            self._take_operand(step, sides[step][1])
            self._join_readers(step)
        for small in dict.fromkeys(small for small, _ in sides.values()):
            self._take_prologue(small)

    def neighbours(self) -> set[Kernel]:
        """The brief kernels that are left between these products and any others."""
        program, found = self._program, dict.fromkeys(self._holders)
        for step in (pending := list(found)):
            writers = filter(None, map(program.writers.get, step.operands))
            for other in (*writers, *(reader for value in step.results for reader in program.readers[value])):
                kernel = other.kernel
                if other not in found and kernel and not _multiplies(kernel) and program.is_brief(kernel):
                    found[other] = None
                    pending.append(other)
        return {kernel_of(step) for step in found if step not in self._holders}

    def _plain_writer(self, value: Value) -> Step | None:
        step = self._program.writers.get(value)
        return step if step and step.kernel and not _multiplies(step.kernel) else None

    def _readers(self, step: Step) -> list[Step]:
        return list(self._program.readers[step.results[0]])

    def _take_operand(self, product: Step, large: Value) -> None:
        """Such as weights that are dequantised."""
        if (writer := self._plain_writer(large)) and self._readers(writer) == [product] and not _reduces(writer):
            self._copy([writer], [product], is_asked=self._program.module.attrs.get("braze.products") == "fused")

    def _join_readers(self, product: Step) -> None:
        """And then theirs. Each element is computed once, for two kernels could add its terms in different orders."""
        pending = [product]
        for step in pending:
            readers = self._readers(step)
            plain = all(not r.product and (r in self._holders or (r.kernel and not _reduces(r))) for r in readers)
            if plain and step in self._holders and self._copy([step], readers, once=step.results[0]):
                del self._holders[step]
                self._holders.update(dict.fromkeys(readers))
                pending += readers

    def _take_prologue(self, small: Value) -> None:
        """All of the steps that work only for these products, such as a norm and its statistics, or none."""
        if not (last := self._plain_writer(small)):
            return
        readers, steps = self._readers(last), [last]
        if all(reader in self._holders and feeds_only_products(reader, small) for reader in readers):
            while len(steps) < MOST_STEPS and (more := next(self._serving(steps), None)):
                steps.append(more)
            # What is left of a chain that is cut short would still take a launch.
            if not any(self._serving(steps)):
                self._copy(steps, readers)

    def _serving(self, steps: list[Step]) -> Iterator[Step]:
        writers = filter(None, (self._plain_writer(value) for step in steps for value in step.operands))
        return (step for step in writers if step not in steps and set(steps).issuperset(self._readers(step)))

    def _copy(self, steps: list[Step], readers: list[Step], once: Value | None = None, is_asked: bool = False) -> bool:
        """Compute `steps`, the latest first, in each reader and drop them, if that is cheaper or `is_asked` for.

        No element of `once` may then be computed in two places.
        """
        program, everything = self._program, [*steps, *readers]
        if len(readers) > MOST_READERS or len({kernel_of(step).device for step in everything}) > 1:
            return False
        values = list(dict.fromkeys(value for step in everything for value in (*step.operands, *step.results)))
        places = {value: at for at, value in enumerate(values)}
        key = (
            len(steps),
            is_asked,
            *((s.kernel, s.product is None, *map(places.get, (*s.operands, *s.results))) for s in everything),
        )
        if key not in self._outcomes:
            self._outcomes[key] = self._outcome(steps, readers, once, places, is_asked)
        if not (outcome := self._outcomes[key]):
            return False
        for step in everything:
            if step.product:
                note(program.module, step.product, "generated", outcome.reason)
            for value in step.operands:
                program.readers[value].pop(step, None)
        for reader, (kernel, operands) in zip(readers, outcome.readers, strict=True):
            reader.kernel, reader.operands, reader.product = kernel, [values[at] for at in operands], None
            program.register(reader)
        for step in steps:
            step.position = -1
            del program.writers[step.results[0]]
        return True

    def _apart_us(self, steps: Sequence[Step], readers: Sequence[Step]) -> float:
        """The steps would merge into one kernel."""
        return max(map(self._program.step_us, steps)) + self._together_us(readers)

    def _together_us(self, readers: Sequence[Step]) -> float:
        """They may yet share a launch."""
        program, results = self._program, {value for step in readers for value in step.results}
        us = sum(map(program.step_us, readers))
        if len(readers) == 1 or any(results.intersection(step.operands) for step in readers):
            return us
        return min(us, program.kernel_us(program.intern(side_by_side(readers)[0])))

    def _outcome(
        self, steps: list[Step], readers: list[Step], once: Value | None, places: dict[Value, int], is_asked: bool
    ) -> _Copies | None:
        try:
            if once and not are_disjoint([unmasked(reader, once) for reader in readers], once):
                return None
            choices = [[self._copied(steps, reader, shares) for shares in (True, False)] for reader in readers]
        except Refused:
            return None
        found = [min(choice, key=self._program.step_us) for choice in choices]
        together, apart = self._together_us(found), self._apart_us(steps, readers)
        if together == math.inf or (together > apart and not is_asked):
            return None
        kernels = [(kernel_of(step), [places[value] for value in step.operands]) for step in found]
        return _Copies(kernels, f"about {together:.0f} us fused, and {apart:.0f} us apart")

    def _copied(self, steps: list[Step], reader: Step, shares_loops: bool) -> Step:
        for step in (step for step in steps if step.results[0] in reader.operands):
            kernel, operands = recomputed(step, reader, shares_loops)
            if len(kernel.nest.nodes()) > MOST_NODES or len(operands) > MOST_PARAMETERS:
                raise Refused("the kernel would be too large")
            reader = Step(operands, reader.results, reader.loc, self._program.intern(kernel))
        return reader


def _reduces(step: Step) -> bool:
    return any(node.op in ("reduce", "scan") for node in kernel_of(step).nest.nodes())


@dataclass(frozen=True)
class FuseFewRows(Pass):
    """Compute a product of few rows in the kernels that read it, and there too the small steps that feed it.

    Such a product is brief, so each launch round it counts. Its readers may take slices of it, or swap its halves, as
    long as each element is computed once. What feeds it is computed again by every program. Both need a lower price.

        %h = call @norm(%x)
        %y = braze.contract %h, %w            %q = call @norm_mm_rotate(%x, %w)
        %q = call @rotate(%y)          ->     %v = call @norm_mm_scatter(%x, %w, %cache)
        %v = call @scatter(%y, %cache)
    """

    name = "fuse-few-rows"

    def run(self, module: Module) -> None:
        if (
            module.kernels
            or not can_fuse(module)
            or not any(has_few_rows(module, op, FEW_ROWS) for op in module.main.ops)
        ):
            return
        program = Program(module)
        copier = _Copier(program)
        copier.run()
        program.steps = [step for step in program.steps if step.position >= 0]
        # What is left of the small work comes together first. A product would take a part of it, and save no launch.
        Search(program, copier.neighbours().__contains__).run()
        program.write()
