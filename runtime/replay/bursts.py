"""Replays the bursts of a program that otherwise runs normally.

The program allocates every buffer as usual, and a burst looks for a graph that has the addresses of its own. That goes
for a library's results too. So a graph holds no memory but scratch, and only numbers are ever patched.
"""

import functools
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from braze.dialects.graph import Module, Op, Value
from braze.dialects.ops.host import bursts_of, draws, is_idle_seed, layout_of
from braze.passes.host.capture import is_variable
from braze.runtime.compat import torch_adapter
from braze.runtime.devices.cuda import driver
from braze.runtime.devices.interface import Launcher
from braze.runtime.devices.placement import Machine
from braze.runtime.host import call_encoding
from braze.runtime.host.translation import Entry, HostProgram
from braze.runtime.kernels.bank import KernelBank
from braze.runtime.replay import lanes, results
from braze.runtime.replay.captures import LONGEST_REST, MOST_GRAPHS, WARM_CALLS, Captures, NotCaptured, with_latest
from braze.runtime.replay.graph import Graph, Recording, Variables
from braze.runtime.replay.programs import bits_of, call_on_buffers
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
        if self.misses < self._resting_until or burst.is_hopeless:
            return None
        with lanes.capturing:
            self.problem = self.exhausted(burst.stream)
            if self.problem:
                return None
            self.captures += 1
            self._members.add(burst)
            try:
                return self.capture(burst.stream, numbers, body, burst.draws)
            except NotCaptured as error:
                self.problem = str(error)
                if error.rest == math.inf:
                    # The fault is in one of its own steps.
                    burst.is_hopeless = True
                else:
                    self._resting_until = self.misses + (error.rest or LONGEST_REST)
                return None


class Burst:
    """The graphs of one burst, for one signature, thread and stream."""

    def __init__(
        self, owner: Bursts, remade: Callable[[Any], Iterable[Launcher]], patches: Patches, draws: bool, sizes: Sizes
    ) -> None:
        """`remade` makes the launchers again, from the key of a plan."""
        self._owner, self._remade, self._patches, self._index = owner, remade, patches, owner.device.index
        _, current_stream, self._is_capturing = torch_adapter.cuda_queries()
        self.stream = current_stream(self._index)
        self.graphs: dict[Key, Graph] = {}
        self.draws, self.is_hopeless = draws, False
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
        """Give `steps` a way to call libraries, and the launchers.

        If this key keeps coming, capture them instead, and launch that graph.
        """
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
            steps(results.replace, *launchers)

    def _record(self, steps: Callable[..., None], plan: Any, recording: Recording) -> None:
        def launch(launcher: Launcher, patches: Sequence[tuple[int, int]], *operands: int | float) -> None:
            recording.expected = patches
            launcher(*operands)

        pairs = zip(self._remade(plan), self._patches, strict=True)
        steps(recording.call, *(functools.partial(launch, *pair) for pair in pairs))


def _operands(steps: Iterable[Op]) -> dict[Value, None]:
    """Those that a graph reads or writes."""
    return dict.fromkeys(value for op in steps for value in op.operands if not is_idle_seed(op, value))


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
        operands = {self._aliasing.place[value].base for value in _operands(steps)}
        self._launched |= operands
        self._addressed |= operands

    def _walk(self) -> None:
        bursts = bursts_of(self._module.main)
        starts, ends = ({steps[at]: steps for steps in bursts} for at in (0, -1))
        for op in self._module.main.ops[:-1]:
            self._source.loc = op.loc
            for value in (value for step in starts.get(op, ()) for value in step.results if value in self._used):
                self._blocks[value] = self._allocate(layout_of(value))
            if op in ends:
                self._burst(ends[op])
            elif "burst" not in op.attrs:
                self._step(op)

    def _filled(self, op: Op) -> list[Value]:
        return [value for value in op.results if value in self._used and not is_idle_seed(op, value)]

    def _burst(self, steps: list[Op]) -> None:
        source, filled = self._source, [value for op in steps for value in self._filled(op)]
        operands = _operands(steps) | dict.fromkeys(filled)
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
        source.segment.constants[burst] = Made(
            functools.partial(Burst, self.bursts, remade, patches, any(map(draws, steps)))
        )
        with source.block(f"if not {burst}.replays(held := {source.constant(tuple(key))}, numbers := {numbers})"):
            with source.block(f"def steps({', '.join(['call', *names])})"):
                for block in map(self._blocks.__getitem__, filled):
                    source.line(f"nonlocal {block.name}, {block.address}")
                for op in steps:
                    if op in requests:
                        source.line(requests[op][1])
                    elif op.results:
                        self._call_on_buffers(op)
                    else:
                        self._call(op)
            source.line(f"{burst}.run({', '.join(['held', 'numbers', 'key', 'steps', *names])})")

    def _call_on_buffers(self, op: Op) -> None:
        """Outside a capture, the library's own results take the buffers' places."""
        call_encoding.require_computation(op)
        source, blocks = self._source, {value: self._blocks[value] for value in self._filled(op)}
        names = [blocks[value].name if value in blocks else None for value in op.results]
        call = call_on_buffers(source, "call", op, map(str, names), self._call_arguments(op))
        source.line(f"{', '.join(name or '_' for name in names)}, = {call}")
        for value, block in blocks.items():
            self._conform(value, f"result {op.results.index(value)} of {op.attrs['target']}", False)
            source.line(f"{block.address} = {block.name}.data_ptr()")
