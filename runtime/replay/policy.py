"""Decides, call by call, whether to replay, and what to do about addresses that have moved.

Torch's allocator mostly hands out the same addresses in each round of a loop, so most calls find a graph as it is.
Otherwise, from the cheapest on: patch our own kernels, capture a graph for addresses that recur, copy the few small
tensors that a library uses and that keep moving, or run without replay for a while.
"""

import functools
import math
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from braze.dialects.graph import Module
from braze.dialects.mlir.lowered import ALIGNMENT
from braze.dialects.ops.host import draws, stream_count
from braze.passes.host.capture import Costs, is_step
from braze.runtime.compat import torch_adapter
from braze.runtime.devices.cuda import driver, launcher
from braze.runtime.devices.placement import Machine
from braze.runtime.kernels.bank import KernelBank
from braze.runtime.replay import lanes, segments
from braze.runtime.replay.captures import LONGEST_REST, MOST_GRAPHS, WARM_CALLS, Captures, NotCaptured, with_latest
from braze.runtime.replay.graph import Graph, Recording, Variables
from braze.runtime.replay.programs import Body, Interface, Shell
from braze.runtime.signatures.formulas import Sizes

# Signatures with graphs.
MOST_SIGNATURES = 16
# A signature takes the place of the least used one after this many calls.
DESERVING_CALLS = 500
# Judging a signature costs several calls. Past the first few, it waits until the signature has had this many.
FREE_JUDGEMENTS = 32
CALLS_PER_JUDGEMENT = 64
# This many misses, each within `CALM_CALLS` of the last, mean that the addresses will not settle.
RESTLESS_MISSES = 8
RESTLESS = "the addresses of tensors that a library uses keep changing"
CALM_CALLS = 64
# The host's time for one copy. Copies may take this share of what replay saves.
COPY_US = 5.0
COPY_SHARE = 0.5


class Replays(Captures):
    """All the graphs of a program that is replayed whole."""

    def __init__(
        self, module: Module, machine: Machine, bank: KernelBank, objects: Mapping[str, Any], always: bool
    ) -> None:
        calls = [op for op in module.main.ops if op.name == "host.call" and is_step(op)]
        super().__init__(machine, stream_count(module.main), calls)
        self.module, self._always, self._draws = module, always, any(map(draws, calls))
        self.interface = Interface(module)
        self.shell = Shell(module, machine, bank, self.interface, functools.partial(Replayer, self))
        self._body = functools.cache(functools.partial(Body, module, machine, bank, objects, self.interface))
        self._seated: weakref.WeakSet[Replayer] = weakref.WeakSet()
        # The latest signature to be refused, and why. It is struck out if that signature is replayed after all.
        self.refusals: dict[int, str] = {}
        self._judgements = 0

    @property
    def problem(self) -> str | None:
        return next(iter(self.refusals.copy().values()), None)

    def forget(self) -> None:
        for replayer in self._seated:
            replayer.forget()

    @property
    def graphs(self) -> int:
        with lanes.capturing:
            return sum(len(replayer.graphs) for replayer in self._seated)

    def evict(self, sizes: Sizes | None) -> None:
        self.shell.segments[0].evict(sizes)
        if sizes is None:
            self._body.cache_clear()
            self._pools.clear()
            self.refusals = {}

    def may_judge(self, replayer: "Replayer") -> bool:
        return self._always or self._judgements < FREE_JUDGEMENTS or replayer.calls >= CALLS_PER_JUDGEMENT

    def drawback(self, sizes: Sizes) -> str | None:
        self._judgements += 1
        return None if self._always else Costs(self.module, sizes).drawback()

    def limit(self, replayer: "Replayer") -> str | None:
        """The one that another graph for this signature would pass."""
        if limit := self.exhausted(replayer.stream):
            return limit
        if replayer.calls < DESERVING_CALLS and len(self._seated) >= MOST_SIGNATURES and replayer not in self._seated:
            return f"it has graphs for {MOST_SIGNATURES} other signatures, which is the limit"
        return None

    def reserve(self, replayer: "Replayer") -> str | None:
        """Make room for a capture, or return the limit that is in the way."""
        with lanes.capturing:
            if limit := self.limit(replayer):
                return limit
            if replayer not in self._seated and len(self._seated) >= MOST_SIGNATURES:
                loser = min(self._seated, key=lambda other: other.calls)
                self._seated.remove(loser)
                loser.forget()
                for other in (loser, replayer, *self._seated):
                    other.calls = WARM_CALLS + 1
            self._seated.add(replayer)
            self.captures += 1
            return None

    def whole(self, stream: int, sizes: Sizes, addresses: Variables, arguments: list[Any]) -> Graph:
        def body(recording: Recording) -> None:
            # Each stream has segments of its own, and other graphs have left theirs.
            if self._streams == 1 and not self._pools[stream].segments():
                first = segments.first_segments(segments.pool_requests(self.module, sizes))
                held = [launcher.allocate(size, zeroed=False) for size in first]
                held.clear()
            self._body().run([*arguments, recording])

        variables = addresses + (0,) * len(self.interface.numbers)
        return self.capture(stream, variables, body, self._draws)


class _Staged:
    """A graph that works on fixed buffers in the place of some tensors, with the copies for one call."""

    def __init__(self, graph: Graph, before: Sequence[Callable[[], None]], after: Sequence[Callable[[], None]]) -> None:
        self.patch, self._steps = graph.patch, [*before, graph.launch, *after]

    def launch(self) -> None:
        for step in self._steps:
            step()


class Replayer:
    """The graphs for one signature, thread and stream, by the addresses that they hold."""

    def __init__(self, owner: Replays, sizes: Sizes) -> None:
        self._owner, self._sizes, self._interface = owner, sizes, owner.interface
        _, current_stream, self._is_capturing = torch_adapter.cuda_queries()
        self._index = owner.device.index
        self.stream = current_stream(self._index)
        self.calls = self._last_miss = self._strikes = self._unlike = 0
        self._resting: float = WARM_CALLS
        self._next_rest = CALM_CALLS
        self._judged, self._flags = False, owner.flags()
        self._is_alike: Callable[..., bool] | None = None
        self.graphs: dict[Variables, Graph] = {}
        self._buffers: dict[int, torch.Tensor] = {}
        self._missed: deque[Variables] = deque(maxlen=2 * RESTLESS_MISSES)

    def forget(self) -> None:
        self.graphs = {}

    def is_ready(self, *inputs: torch.Tensor) -> bool:
        owner = self._owner
        self.calls += 1
        if self._resting:
            self._resting -= 1
            owner.misses += 1
            return False
        if self._is_capturing():
            return self._refuse("the caller is capturing a graph of its own")
        if driver.has_other_context(self._index):
            return self._refuse("the caller has a CUDA context of its own")
        if (flags := owner.flags()) != self._flags:
            # The libraries must set themselves up again, as in the first calls.
            self._flags, self._resting, self.graphs = flags, WARM_CALLS - 1, {}
            return self._refuse("a flag of torch's backends has just changed")
        if not self.graphs and (limit := owner.limit(self)):
            owner.misses += 1
            return self._refuse(limit)
        if owner.refusals:
            owner.refusals.pop(id(self), None)
        return (self._is_alike is not None and self._is_alike(*inputs)) or self._meet(inputs)

    def _refuse(self, problem: str) -> bool:
        self._owner.refusals = {id(self): problem}
        return False

    def _rest(self, problem: str, calls: float | None = None) -> None:
        """By default, for twice as long as the last time."""
        self._refuse(problem)
        self._resting, self._next_rest = calls or self._next_rest, min(2 * self._next_rest, LONGEST_REST)
        if calls == math.inf:
            self.graphs, self._buffers = {}, {}

    def _meet(self, inputs: Sequence[torch.Tensor]) -> bool:
        """Take these inputs as the model, if there is none or if it has gone out of use."""
        if not self._judged:
            if not self._owner.may_judge(self):
                return self._refuse(f"it has many signatures, so each waits for {CALLS_PER_JUDGEMENT} calls")
            self._judged = True
            if problem := self._owner.drawback(self._sizes):
                self._rest(problem, math.inf)
                return False
        self._unlike += 1
        if self._is_alike is not None and self._unlike % CALM_CALLS:
            self._owner.misses += 1
            return self._refuse("its inputs have other strides or properties than those that were captured")
        self.graphs, self._buffers, self._is_alike = {}, {}, torch_adapter.likeness(inputs)
        return True

    def find(self, addresses: Variables, arguments: list[Any], outputs: list[torch.Tensor]) -> Graph | _Staged | None:
        if not self._buffers:
            return self.graphs.get(addresses) or self._miss(addresses, arguments, outputs)
        fixed, before, after = list(addresses), [], []
        for at, buffer in self._buffers.items():
            fixed[at] = buffer.data_ptr()
            copy = functools.partial(driver.copy, buffer.untyped_storage().nbytes(), self.stream, self._index)
            if at < len(self._interface.inputs):
                before.append(functools.partial(copy, fixed[at], addresses[at]))
            else:
                after.append(functools.partial(copy, addresses[at], fixed[at]))
        graph = self.graphs.get(tuple(fixed)) or self._miss(tuple(fixed), arguments, outputs)
        return graph and _Staged(graph, before, after)

    def _miss(self, addresses: Variables, arguments: list[Any], outputs: list[torch.Tensor]) -> Graph | None:
        graphs, pinned = self.graphs, self._interface.pinned
        self._owner.misses += 1
        recurs = addresses in self._missed
        if twin := next((held for held in graphs if _may_become(held, addresses, pinned)), None):
            self._missed.append(addresses)
            if not (recurs and len(graphs) < MOST_GRAPHS and not self._owner.reserve(self)):
                graph = graphs[addresses] = graphs.pop(twin)
                graph.patch(addresses)
                return graph
            return self._capture(addresses, arguments, outputs)
        recurs = recurs or any(_may_become(missed, addresses, pinned) for missed in self._missed)
        self._missed.append(addresses)
        self._strikes = 1 + self._strikes * (self.calls - self._last_miss < CALM_CALLS)
        self._last_miss = self.calls
        if self._strikes >= RESTLESS_MISSES:
            self._strikes = 0
            if not (graphs and self._stage(arguments, outputs)):
                self._rest(RESTLESS)
        elif recurs or not graphs:
            if not (limit := self._owner.reserve(self)):
                return self._capture(addresses, arguments, outputs)
            self._refuse(limit)
        return None

    def _places(self, arguments: list[Any]) -> list[int]:
        """For each address, the position of its tensor among the arguments and outputs."""
        interface = self._interface
        outputs = (at for at, value in enumerate(interface.outputs, len(arguments)) if value in interface.variables)
        return [*interface.inputs.values(), *outputs]

    def _capture(self, addresses: Variables, arguments: list[Any], outputs: list[torch.Tensor]) -> Graph | None:
        given, places = [*arguments, *outputs], self._places(arguments)
        for at, buffer in self._buffers.items():
            given[places[at]] = buffer
        try:
            graph = self._owner.whole(self.stream, self._sizes, addresses, given)
        except NotCaptured as error:
            self._rest(str(error), error.rest)
            return None
        self.graphs = with_latest(self.graphs, addresses, graph)
        return graph

    def _stage(self, arguments: list[Any], outputs: list[torch.Tensor]) -> bool:
        """Give fixed buffers to the tensors that keep moving, if copying them costs little enough."""
        recent, module = list(self._missed)[-RESTLESS_MISSES:], self._owner.module
        moving = {at for at in self._interface.pinned if len({addresses[at] for addresses in recent}) > 1}
        if moving <= self._buffers.keys() or moving & self._interface.mutated:
            return False
        given, places = [*arguments, *outputs], self._places(arguments)
        tensors = {at: given[places[at]] for at in moving | self._buffers.keys()}
        cost = sum(COPY_US + 2 * tensor.nbytes / module.target.memory_bytes_per_us for tensor in tensors.values())
        if cost > COPY_SHARE * sum(map(Costs(module, self._sizes).host_us, filter(is_step, module.main.ops))):
            return False
        self.graphs = {}
        self._buffers = {at: torch_adapter.empty_cuda(tuple(t.shape), t.stride(), t.dtype) for at, t in tensors.items()}
        return True


def _may_become(held: Variables, wanted: Variables, pinned: Sequence[int]) -> bool:
    """Whether patching can turn a graph for the first addresses into one for the second."""
    same = all(held[at] == wanted[at] for at in pinned)
    return same and not any((a - b) % ALIGNMENT for a, b in zip(held, wanted, strict=True))
