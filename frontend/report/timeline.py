"""Puts the time of a user's step down to the kernels, calls and lines that took it, by torch's profiler.

The step runs once with marks, which say where each step of a host program and each line of uncompiled code begins.
On a GPU it then runs as usual, replays included, and each kernel's time there goes to whoever launched it before.
"""

import bisect
import contextlib
import re
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from braze.frontend.compat import observers
from braze.frontend.compat.observers import Event
from braze.frontend.fx.locations import runs_users_code
from braze.runtime.compat import torch_adapter

MARK = "braze::mark"
# Ops are numbered apart from these, so one such as `custom::op` may have the same link.
_CUDA_CALL = re.compile(r"cu(da)?[A-Z]\w*")
_DERIVATIVE = "autograd::engine::evaluate_function"


class Uncompiled(NamedTuple):
    """A line that runs in eager, and one of its ops."""

    file: str = ""
    line: int = 0
    op: str = ""


class Unmarked(NamedTuple):
    """Work on a GPU that the marked run did not launch, such as a replay's copies."""

    name: str


class Markable(Protocol):
    def marked(self, timeline: "MarkedRun") -> contextlib.AbstractContextManager[None]:
        """Inside, calls tell the timeline of their steps."""

    def expected_to_stop(self) -> contextlib.AbstractContextManager[None]:
        """Inside, a call warns unless it would stop at a NaN."""


# Every compiled graph that is alive.
graphs: weakref.WeakSet[Markable] = weakref.WeakSet()


class MarkedRun:
    """`labels` has what began at each mark: a step with its sizes, a line, or `None` for a graph's own bookkeeping.

    `calls` counts each step once, though it has a mark again after each graph that it calls. `has_checks` says that a
    graph repeated its ops in eager.
    """

    def __init__(self) -> None:
        self.labels: list[Hashable] = []
        self.calls, self.has_checks = Counter[Any](), False
        self._open: list[Hashable] = [Uncompiled()]

    def _mark(self) -> None:
        self.labels.append(self._open[-1])
        with torch_adapter.profiler_event(MARK):
            pass

    def begin(self, step: Any, sizes: tuple[int, ...] = ()) -> None:
        self._open.append(step and (step, sizes))
        if step:
            self.calls[step, sizes] += 1
        self._mark()

    def end(self) -> None:
        self._open.pop()
        self._mark()

    def _trace(self, frame: Any, event: str, _: Any) -> Any:
        if event == "call":
            return self._trace if len(self._open) == 1 and runs_users_code(frame) else None
        while event == "return" and frame.f_back and not runs_users_code(frame := frame.f_back):
            pass
        if len(self._open) == 1:
            self._open[0] = Uncompiled(frame.f_code.co_filename, frame.f_lineno or 0)
            self._mark()
        return self._trace

    def record(self, run: Callable[[], object]) -> list[Event]:
        def traced() -> None:
            before = sys.gettrace()
            self.labels.clear()
            self.calls.clear()
            self._mark()
            sys.settrace(self._trace)
            try:
                run()
            finally:
                sys.settrace(before)

        with contextlib.ExitStack() as stack:
            for graph in list(graphs):
                stack.enter_context(graph.marked(self))
            # Lines that run on autograd's own thread would not be traced.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            # This makes the marked programs' plans.
            run()
            return observers.profiled(traced)


def _is_cuda_call(event: Event) -> bool:
    return not event.on_gpu and _CUDA_CALL.fullmatch(event.name) is not None


def _launches(events: Sequence[Event]) -> dict[int, int]:
    """When each link was launched."""
    return {event.link: event.start for event in events if _is_cuda_call(event)}


def after_mark(events: Sequence[Event]) -> list[Event]:
    """Work on a GPU goes by its launch where that is known, since the GPU's times are from another clock."""
    since, launches = next(event.start for event in events if event.name == MARK), _launches(events)
    return [e for e in events if (launches.get(e.link, e.start) if e.on_gpu else e.start) > since]


def steady_run(warm_up: Callable[[], object], run: Callable[[], object]) -> list[Event]:
    """The events of `run` alone. Both must wait for their work on a GPU.

    A new profiler stalls the host in its first step, and after a pause a GPU runs a few steps at a higher clock.
    """

    def both() -> None:
        warm_up()
        with torch_adapter.profiler_event(MARK):
            pass
        run()

    return after_mark(observers.profiled(both))


def _outermost(events: Sequence[Event], prefix: str) -> list[Event]:
    found: list[Event] = []
    for event in events:
        if event.name.startswith(prefix) and not event.on_gpu and (not found or event.start >= found[-1].end):
            found.append(event)
    return found


def _around(events: Sequence[Event], moment: int) -> Event | None:
    at = bisect.bisect(events, moment, key=lambda event: event.start) - 1
    return events[at] if at >= 0 and moment <= events[at].end else None


class Attribution:
    """What a marked run tells. `calls` counts the ops that were not compiled."""

    def __init__(self, labels: Sequence[Hashable], events: Sequence[Event]) -> None:
        self._labels, self._events = labels, events
        self._marks = [event for event in events if event.name == MARK and not event.on_gpu]
        if len(self._marks) != len(labels):
            raise RuntimeError("a step cannot be measured if it runs compiled code on threads of its own")
        self._ops, self._derivatives = _outermost(events, "aten::"), _outermost(events, _DERIVATIVE)
        # The node of an op such as `linear` has the number of an op inside it.
        numbered = (op for op in events if op.number >= 0 and op.name.startswith("aten::"))
        forward = (op for op in numbered if not _around(self._derivatives, op.start))
        self._makers = {op.number: self._label(op.start) for op in forward}
        owners = (self._owner(op.start) for op in self._ops)
        self.calls = Counter[Hashable](owner for owner in owners if isinstance(owner, Uncompiled))

    def _label(self, moment: int) -> Hashable:
        return self._labels[max(bisect.bisect(self._marks, moment, key=lambda mark: mark.start) - 1, 0)]

    def _owner(self, moment: int) -> Hashable:
        """An uncompiled op of the backward pass goes to the line of its forward op, unless a line of its own runs."""
        if not isinstance(label := self._label(moment), Uncompiled):
            return label
        derivative, op = _around(self._derivatives, moment), _around(self._ops, moment)
        maker = self._makers.get(derivative.number) if derivative and self._label(derivative.start) == label else None
        line = maker if isinstance(maker, Uncompiled) else label
        return line._replace(op=op.name.replace("::", ".") if op else "other work on the GPU")

    def on_cpu(self) -> dict[Hashable, float]:
        """Microseconds."""
        spent: dict[Hashable, float] = defaultdict(float)
        for label, mark, after in zip(self._labels, self._marks, self._marks[1:], strict=False):
            if label and not isinstance(label, Uncompiled):
                spent[label] += (after.start - mark.end) / 1e3
        for op in self._ops:
            if isinstance(owner := self._owner(op.start), Uncompiled):
                spent[owner] += (op.end - op.start) / 1e3
        return spent

    def between_ops(self) -> dict[Uncompiled, float]:
        """The microseconds in which each line ran no op, and did not wait for a GPU."""
        spent: dict[Uncompiled, float] = defaultdict(float)
        for label, mark, after in zip(self._labels, self._marks, self._marks[1:], strict=False):
            if isinstance(label, Uncompiled):
                spent[label] += (after.start - mark.end) / 1e3
        waits = (call for call in self._events if _is_cuda_call(call) and not _around(self._ops, call.start))
        for event in (*self._ops, *waits):
            if isinstance(label := self._label(event.start), Uncompiled):
                spent[label] -= (event.end - event.start) / 1e3
        return spent

    def on_gpu(self, usual: Sequence[Event]) -> dict[Hashable, float]:
        """Microseconds of the usual run, whose events these are."""
        launches = _launches(self._events)
        shares: dict[str, dict[Hashable, float]] = defaultdict(lambda: defaultdict(float))
        for event in (event for event in self._events if event.on_gpu):
            owner = self._owner(launches[event.link]) if event.link in launches else None
            shares[event.name][owner or Unmarked(event.name)] += max(event.end - event.start, 1)
        spent: dict[Hashable, float] = defaultdict(float)
        for name, us in _busy_us(usual).items():
            owners = shares.get(name) or {Unmarked(name): 1}
            for owner, share in owners.items():
                spent[owner] += us * share / sum(owners.values())
        return spent


def idle_us(events: Sequence[Event]) -> float:
    """The time between the first call on the host and the end of the last, in which the GPU did nothing."""
    calls = [event for event in events if event.on_gpu or _is_cuda_call(event)]
    span = max((event.end for event in calls), default=0) - min((event.start for event in calls), default=0)
    return span / 1e3 - sum(_busy_us(events).values())


def _busy_us(events: Sequence[Event]) -> dict[str, float]:
    """The GPU's time by the name of its work. What runs at once shares the time equally."""
    work = [event for event in events if event.on_gpu]
    edges = sorted([(e.start, 1, e.name) for e in work] + [(e.end, -1, e.name) for e in work])
    spent, running, last = defaultdict[str, float](float), Counter[str](), 0
    for moment, change, name in edges:
        for other, count in (active := +running).items():
            spent[other] += (moment - last) / 1e3 * count / active.total()
        running[name] += change
        last = moment
    return spent
