"""Replays the bursts of a program that otherwise runs normally.

The program allocates every buffer as usual, and a burst looks for a graph that has the addresses of its own. So a
graph holds no memory but its kernels' scratch, and only numbers are ever patched.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from braze.dialects.graph import Module, Op
from braze.dialects.ops.host import bursts_of
from braze.passes.host.capture import is_variable
from braze.runtime.compat import torch_adapter
from braze.runtime.devices.cuda import driver
from braze.runtime.devices.interface import Launcher
from braze.runtime.devices.placement import Machine
from braze.runtime.host.translation import Entry, HostProgram
from braze.runtime.kernels.bank import KernelBank
from braze.runtime.replay import lanes
from braze.runtime.replay.captures import LONGEST_REST, MOST_GRAPHS, WARM_CALLS, Captures, NotCaptured, with_latest
from braze.runtime.replay.graph import Graph, Recording, Variables
from braze.runtime.replay.programs import bits_of
from braze.runtime.signatures.formulas import Code, Made, Sizes

# How many sets of addresses a burst remembers having run with.
MOST_SEEN = 4 * MOST_GRAPHS

# For each launch, the positions of its operands that are variables, each with that variable's number.
Patches = Sequence[Sequence[tuple[int, int]]]
# The addresses of a burst's buffers, and then the flags that steer its products.
Key = tuple[Hashable, ...]


class Bursts(Captures):
    """What the bursts of a program share. `problem` is why the latest was not captured."""

    def __init__(self, module: Module, machine: Machine) -> None:
        bursts = bursts_of(module.main)
        calls = [op for steps in bursts for op in steps if op.name == "host.call"]
        super().__init__(machine, 1, calls, free=MOST_GRAPHS * len(bursts))
        self.problem: str | None = None
        self._members: weakref.WeakSet[Burst] = weakref.WeakSet()
        self._resting_until: float = 0

    @property
    def graphs(self) -> int:
        with lanes.capturing:
            return sum(len(burst.graphs) for burst in self._members)

    def forget(self) -> None:
        for burst in self._members:
            burst.graphs = {}

    def clear(self) -> None:
        with lanes.capturing:
            self.forget()
            self._pools.clear()

    def attempt(self, burst: "Burst", numbers: Variables, body: Callable[[Recording], None]) -> Graph | None:
        if self.misses < self._resting_until:
            return None
        with lanes.capturing:
            self.problem = self.exhausted(burst.stream)
            if self.problem:
                return None
            self.captures += 1
            self._members.add(burst)
            try:
                return self.capture(burst.stream, numbers, body)
            except NotCaptured as error:
                self.problem, self._resting_until = str(error), self.misses + (error.rest or LONGEST_REST)
                return None


class Burst:
    """The graphs of one burst, for one signature, thread and stream."""

    def __init__(
        self, owner: Bursts, remade: Callable[[Any], Iterable[Launcher]], patches: Patches, sizes: Sizes
    ) -> None:
        """`remade` makes the launchers again, from the key of a plan."""
        self._owner, self._remade, self._patches, self._index = owner, remade, patches, owner.device.index
        _, current_stream, self._is_capturing = torch_adapter.cuda_queries()
        self.stream = current_stream(self._index)
        self.graphs: dict[Key, Graph] = {}
        self._seen: dict[Key, int] = {}

    def _is_free(self) -> bool:
        return not (self._is_capturing() or driver.has_other_context(self._index))

    def replays(self, key: Key, numbers: Variables) -> bool:
        if (graph := self.graphs.get(key)) is None or not self._is_free():
            return False
        graph.patch(numbers)
        graph.launch()
        return True

    def run(self, key: Key, numbers: Variables, plan: Any, steps: Callable[..., None], *launchers: Launcher) -> None:
        """Give `steps` the launchers. If this key keeps coming, capture them instead, and launch that graph."""
        self._owner.misses += 1
        self._seen[key] = count = self._seen.pop(key, 0) + 1
        if len(self._seen) > MOST_SEEN:
            del self._seen[next(iter(self._seen))]
        body = functools.partial(self._record, steps, plan)
        if count > WARM_CALLS and self._is_free() and (graph := self._owner.attempt(self, numbers, body)):
            self.graphs = with_latest(self.graphs, key, graph)
            del self._seen[key]
            graph.launch()
        else:
            steps(*launchers)

    def _record(self, steps: Callable[..., None], plan: Any, recording: Recording) -> None:
        def launch(launcher: Launcher, patches: Sequence[tuple[int, int]], *operands: int | float) -> None:
            recording.expected = patches
            launcher(*operands)

        pairs = zip(self._remade(plan), self._patches, strict=True)
        steps(*(functools.partial(launch, *pair) for pair in pairs))


class BurstingProgram(HostProgram):
    """An ordinary program, in which each burst is a function that runs only if no graph does."""

    def __init__(
        self,
        module: Module,
        machine: Machine,
        bank: KernelBank,
        objects: Mapping[str, Any],
        captured: Callable[..., list[Any]] | None,
    ) -> None:
        self.bursts = Bursts(module, machine)
        super().__init__(module, machine, bank, objects, Entry(), captured)

    def _survey(self) -> None:
        super()._survey()
        # A graph relies on the layouts of a product's operands, as a kernel does.
        steps = (op for op in self._module.main.ops if "burst" in op.attrs)
        operands = {self._aliasing.place[value].base for op in steps for value in op.operands}
        self._launched |= operands
        self._addressed |= operands

    def _walk(self) -> None:
        ends = {steps[-1]: steps for steps in bursts_of(self._module.main)}
        for op in self._module.main.ops[:-1]:
            self._source.loc = op.loc
            if op in ends:
                self._burst(ends[op])
            elif "burst" not in op.attrs:
                self._step(op)

    def _burst(self, steps: list[Op]) -> None:
        source, operands = self._source, dict.fromkeys(value for op in steps for value in op.operands)
        blocks = dict.fromkeys(filter(None, (self._blocks.get(self._aliasing.place[v].base) for v in operands)))
        key = [Code(self._address(block)) for block in blocks]
        if any(op.name == "host.call" for op in steps):
            key.append(Code(f"*{source.constant(self.bursts.flags)}()"))
        variables = list(filter(is_variable, operands))
        numbers = bits_of(source, variables, map(self._operand, variables))
        requests = {op: self._request(op) for op in steps if op.name == "host.launch"}
        names, burst = [name for name, _ in requests.values()], source.fresh("burst")
        patches = [[(at, variables.index(v)) for at, v in enumerate(op.operands) if is_variable(v)] for op in requests]
        remade = functools.partial(source.segment.launchers, names)
        source.segment.constants[burst] = Made(functools.partial(Burst, self.bursts, remade, patches))
        with source.block(f"if not {burst}.replays(held := {source.constant(tuple(key))}, numbers := {numbers})"):
            with source.block(f"def steps({', '.join(names)})"):
                for op in steps:
                    if op in requests:
                        source.line(requests[op][1])
                    else:
                        self._call(op)
            source.line(f"{burst}.run({', '.join(['held', 'numbers', 'key', 'steps', *names])})")
