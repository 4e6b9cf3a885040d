"""One CUDA graph, and the parameters of our own kernels in it, which can be patched.

A graph's *variables* are what may differ between its launches: addresses, and then the bits of numbers.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from braze.dialects.ops.callees import callee
from braze.runtime.devices.cuda import driver, launcher
from braze.runtime.devices.interface import Call
from braze.runtime.replay import results
from braze.runtime.replay.capturers import Capturer
from braze.runtime.replay.lanes import COUNTER_BYTES, CaptureLane, Pool

Variables = tuple[int, ...]


class _Use(NamedTuple):
    """A parameter that is a variable plus an offset, and the nodes that take it."""

    slots: launcher.Slots
    position: int
    offset: int
    nodes: tuple[driver.GraphNode, ...]


class Recording:
    """What a program that is being captured calls, in the place of launching."""

    def __init__(self, device: int, lane: CaptureLane, variables: Variables, capturer: Capturer) -> None:
        self._device, self._lane, self._variables, self._capturer = device, lane, variables, capturer
        self._events: dict[int, torch.cuda.Event] = {}
        self._stream = 0
        self.uses: dict[int, list[_Use]] = defaultdict(list)
        # For the next launch: positions among its operands, each with the variable that it follows.
        self.expected: Sequence[tuple[int, int]] = ()

    def switch(self, stream: int) -> None:
        self._stream = stream
        torch.cuda.set_stream(self._lane.streams[stream])

    def record(self, event: int, stream: int) -> None:
        self._events[event] = self._lane.streams[stream].record_event()

    def wait(self, event: int, stream: int) -> None:
        self._lane.streams[stream].wait_event(self._events[event])

    def call(self, op: Any, buffers: results.Buffers, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Of a library, whose results go into the buffers."""
        target = callee(str(op))
        with (
            self._capturer.drawing() if target.drops_out(args) and not target.is_gradient else contextlib.nullcontext()
        ):
            return results.fill(op, buffers, *args, **kwargs)

    def launch(self, call: Call, operands: Sequence[int | float]) -> None:
        slots, stream = launcher.Slots(call), self._lane.streams[self._stream].cuda_stream
        scratch = launcher.ScratchBlocks(call)
        held = {zeroed: self._scratch(total, zeroed) for zeroed, total in scratch.totals.items()}
        slots.pack(slots.values, 0, *(value for value, _ in call.symbols), *scratch.addresses(held), *operands)
        nodes = tuple(
            driver.capture_launch(kernel.binary, self._device, programs, stream, slots.address)
            for kernel, programs in call.launches
        )
        for operand, variable in self.expected:
            position = slots.first + operand
            self.uses[variable].append(_Use(slots, position, slots.values[position] - self._variables[variable], nodes))

    def _scratch(self, size: int, zeroed: bool) -> torch.Tensor:
        if zeroed and size <= COUNTER_BYTES:
            return self._lane.counters[self._stream]
        return launcher.allocate(size, zeroed)


class Graph:
    """What `body` does, given the recording."""

    def __init__(
        self,
        device: int,
        capturer: Capturer,
        lane: CaptureLane,
        pool: Pool,
        variables: Variables,
        body: Callable[[Recording], Any],
    ) -> None:
        recording, caller = Recording(device, lane, variables, capturer), torch.cuda.current_stream(device)
        driver.bind_context(device)
        try:
            recording.switch(0)
            with launcher.recorded_by(recording.launch):
                capturer.capture(caller, lane.streams[0], pool, lambda: body(recording))
        finally:
            torch.cuda.set_stream(caller)
        self._device, self._capturer, self._pool, self._uses = device, capturer, pool, dict(recording.uses)
        self._variables = list(variables)

    def patch(self, values: Sequence[int], first: int = 0) -> None:
        """Set the variables from `first` on. Launches that are already queued keep theirs."""
        stale: dict[int, tuple[driver.GraphNode, ...]] = {}
        for variable, value in enumerate(values, first):
            if value != self._variables[variable]:
                self._variables[variable] = value
                for slots, position, offset, nodes in self._uses.get(variable, ()):
                    slots.values[position] = value + offset
                    stale[slots.address] = nodes
        for nodes in stale.values():
            for node in nodes:
                driver.update(self._capturer.executable, node, self._device)

    def launch(self) -> None:
        self._capturer.launch()
