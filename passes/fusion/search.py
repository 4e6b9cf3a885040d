"""Chooses which kernels to merge: each, in order, joins the producers and siblings that the cost model favours."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from braze.dialects.graph import Value
from braze.dialects.types import TensorType
from braze.passes.fusion.merge import Refused, kernel_of, merged, shares_scores
from braze.passes.fusion.products import note
from braze.passes.fusion.program import Program, Step
from braze.passes.fusion.storage import MOST_CALLS, maths_calls
from braze.passes.nest.kernel import Kernel
from braze.passes.schedule.cores import is_product
from braze.passes.typical import hint

# These bounds keep the search linear in the size of the graph, and each kernel quick to compile.
MOST_SIBLINGS = 4
MOST_VISITS = 128
MOST_NODES = 640
MOST_PARAMETERS = 96
# Of a kernel on integers alone. The lists of a mask's blocks take 2.5 s to compile as one of 8 axes, to save a launch.
MOST_TABLE_AXES = 4
# A shared read smaller than this part of a kernel's largest operand is no reason to share loops.
LEAST_SHARE = 1 / 8
# A kernel as long as this many launches gains little by storing a result of this share, which another could store.
LONG_LAUNCHES, TINY_SHARE = 10, 1 / 256
# A kernel that needs several statistics of its own scores gains only once the last has joined it.
ONE_PASS_MARGIN = 1.1

# A merged kernel, and where its operands stand among those of the two.
Outcome = tuple[Kernel, list[int]] | Refused


class Search:
    def __init__(self, program: Program, eligible: Callable[[Kernel], bool]) -> None:
        self._program = program
        self._eligible = eligible
        # Layers repeat, and so do the questions asked of them.
        self._outcomes: dict[tuple[Any, ...], Outcome] = {}
        self._seen: set[Step] = set()
        self._ops = functools.cache(lambda kernel: [node.op for node in kernel.nest.nodes()])
        self._has_product = functools.cache(lambda kernel: any(map(is_product, kernel.nest.nodes())))
        self.refusals: dict[tuple[Step, Step], str] = {}

    def run(self) -> None:
        for step in self._program.linked():
            if step.kernel is None or not self._eligible(step.kernel) or step in self._program.deferred:
                continue
            current: Step | None = step
            while current is not None:
                self._seen.add(current)
                attempts = (self._try(other, current) for other in self._partners(current))
                current = next(filter(None, attempts), None)

    def _bytes(self, value: Value) -> int:
        if not isinstance(value.type, TensorType):
            return 0
        return hint(value.type.numel, self._program.module.symbols) * value.dtype.itemsize

    def _partners(self, step: Step) -> Iterator[Step]:
        """Producers, then consumers, then readers of the same large tensors. The largest tensors come first."""
        program = self._program
        operands = sorted(step.operands, key=self._bytes, reverse=True)
        least = max(1, LEAST_SHARE * max(map(self._bytes, [*operands, *step.results])))
        found = [program.writers[value] for value in operands if value in program.writers]
        found += itertools.islice(step.after, MOST_SIBLINGS)
        for value in (value for value in operands if self._bytes(value) >= least):
            readers = (reader for reader in program.readers[value] if reader in self._seen and reader is not step)
            found += sorted(readers, key=lambda reader: -reader.position)[:MOST_SIBLINGS]
        return (other for other in dict.fromkeys(found) if other in self._seen)

    def _try(self, a: Step, b: Step) -> Step | None:
        first, second = (a, b) if a.depth <= b.depth else (b, a)
        readers = self._program.readers
        pair = {first, second}
        results = [value for value in (*first.results, *second.results) if not readers[value].keys() <= pair]
        values = list(dict.fromkeys([*first.operands, *second.operands, *first.results, *second.results]))
        places = {value: at for at, value in enumerate(values)}
        try:
            _require_no_path(first, second)
            self._require_no_siblings(first, second, results)
        except Refused as refusal:
            self.refusals[first, second] = str(refusal)
            return None
        sharing = tuple(places[value] for value in (*first.operands, *second.operands, *first.results, *results))
        key = first.kernel, second.kernel, sharing, first.product is None, second.product is None
        if key not in self._outcomes:
            try:
                kernel, operands = self._profitable(first, second, results)
                self._outcomes[key] = kernel, [places[value] for value in operands]
            except Refused as refusal:
                self._outcomes[key] = refusal
        outcome = self._outcomes[key]
        if isinstance(outcome, Refused):
            self.refusals[first, second] = str(outcome)
            return None
        step = Step([values[at] for at in outcome[1]], results, second.loc, outcome[0])
        for product in filter(None, (first.product, second.product)):
            us = self._program.kernel_us(outcome[0]), self._program.step_us(first) + self._program.step_us(second)
            note(self._program.module, product, "generated", "about {:.0f} us fused, and {:.0f} us apart".format(*us))
        self._seen -= pair
        self._program.replace([first, second], step)
        return step

    def _require_no_siblings(self, first: Step, second: Step, results: list[Value]) -> None:
        """Products with a small input in common can share a launch, unless one of them is what computes it."""
        program, kept = self._program, set(results).intersection(first.results, second.operands)
        others = (reader for value in kept for reader in program.readers[value] if reader is not second)
        feeds = self._multiplies(second) and not self._multiplies(first) and any(map(self._multiplies, others))
        if feeds and program.is_brief(kernel_of(first)):
            raise Refused("other products read the result too, and would have to wait for this one")
        # Such as a small weight's cast, which the backward pass needs too.
        is_cast = not first.before and "reduce" not in self._ops(kernel_of(first))
        share = max(map(self._bytes, kept), default=0) / max([1, *map(self._bytes, second.operands)])
        if kept and is_cast and share < LEAST_SHARE and self._multiplies(second):
            raise Refused("its result is stored anyway, and each program of the product would store it again")
        if kept and is_cast and share < TINY_SHARE and self._is_long_reduction(second):
            raise Refused("its result is stored anyway, and would keep the reduction's rows from having a program each")

    def _is_long_reduction(self, step: Step) -> bool:
        kernel, program = kernel_of(step), self._program
        return (
            "reduce" in self._ops(kernel)
            and program.kernel_us(kernel) > LONG_LAUNCHES * program.module.target.launch_us
        )

    def _multiplies(self, step: Step) -> bool:
        return step.kernel is not None and self._has_product(step.kernel)

    def _profitable(self, first: Step, second: Step, results: list[Value]) -> tuple[Kernel, list[Value]]:
        assert first.kernel is not None and second.kernel is not None
        if first.kernel.device != second.kernel.device:
            raise Refused("they run on different devices")
        nodes = len(self._ops(first.kernel)) + len(self._ops(second.kernel))
        if nodes > MOST_NODES or len({*first.operands, *second.operands, *results}) > MOST_PARAMETERS:
            raise Refused("the kernel would be too large")
        kernel, operands = merged(first, second, results)
        program = self._program
        kernel = program.intern(kernel)
        calls, *before = (maths_calls(self._ops(one)) for one in (kernel, first.kernel, second.kernel))
        if calls > max(MOST_CALLS, *before):
            raise Refused("the kernel would call too many maths functions to compile quickly")
        axes, *before = (len(one.nest.axes) for one in (kernel, first.kernel, second.kernel))
        if axes > max(MOST_TABLE_AXES, *before) and all(map(_makes_table, (first.kernel, second.kernel))):
            raise Refused("the kernel would have too many axes to compile quickly")
        together, apart = program.kernel_us(kernel), program.step_us(first) + program.step_us(second)
        if together == float("inf"):
            raise Refused("their loops have no schedule in common")
        if together > apart * (ONE_PASS_MARGIN if shares_scores(first, second) else 1):
            raise Refused(f"it would take about {together:.0f} us, against {apart:.0f} us apart")
        return kernel, operands


def _makes_table(kernel: Kernel) -> bool:
    return not any(node.dtype.is_float for node in kernel.nest.nodes())


def _require_no_path(first: Step, second: Step) -> None:
    """Merging the ends of a path through other steps would make a cycle."""
    pending = [step for step in second.before if step is not first and step.depth > first.depth]
    seen = set(pending)
    while pending:
        step = pending.pop()
        if first in step.before:
            raise Refused("another step must run between them")
        if len(seen) > MOST_VISITS:
            raise Refused("they are too far apart")
        fresh = [source for source in step.before if source.depth > first.depth and source not in seen]
        seen.update(fresh)
        pending += fresh
