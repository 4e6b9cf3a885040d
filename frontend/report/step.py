"""A user's whole step: its time, and the parts that it is made of, ranked."""

import dataclasses
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from braze.dialects.graph import Op
from braze.frontend.compat import observers
from braze.frontend.fx import locations
from braze.frontend.report.graph import kind_and_name, places_inside
from braze.frontend.report.timeline import Attribution, MarkedRun, Uncompiled, Unmarked, idle_us, steady_run
from braze.runtime.executor import Executor

KINDS = ("kernel", "library", "fallback", "not compiled", "host")
# The first compiles, and a CUDA graph is captured after a few more.
WARM_UP_CALLS = 4
SHOWN = 12

# What makes a measurement unlike a usual step: each with a title, a cause and a remedy.
COMPILED = (
    "The step compiled while it was measured",
    "Its times may include compiles, or mix calls that ran in different ways.",
    "Measure a step whose sizes and arguments stay the same.",
)
CHECKED = (
    "The step was measured with checks on",
    "Under verify and stop_at_nan, each graph repeats its ops in eager, and that time is counted.",
    "Call torch.compiler.reset(), and measure without them.",
)


@dataclass(frozen=True, eq=False)
class StepSite:
    """A step of a host program. `symbols` names the sizes that it is marked with."""

    executor: Executor
    op: Op
    symbols: list[str]


@dataclass(frozen=True)
class Share:
    """All the calls of one kernel or op from one line. `floor_us` is 0 where none is known."""

    kind: str
    name: str
    file: str = ""
    line: int = 0
    calls: int = 0
    us: float = 0.0
    floor_us: float = 0.0

    @property
    def place(self) -> str:
        return locations.place(self.file, self.line)

    def cells(self, total_us: float) -> list[str]:
        distance = f"{self.us / self.floor_us:,.1f}x" if self.floor_us else ""
        return [f"{self.us:,.0f}", f"{self.us / total_us:.0%}", str(self.calls or ""), distance, self.kind, self.name]


@dataclass(frozen=True)
class StepTime:
    """`parts` are ranked, and add up to `us`. `not_replayed` has why the step's graphs are not."""

    us: float
    parts: list[Share]
    on_gpu: bool
    not_replayed: list[str]
    caveats: tuple[tuple[str, str, str], ...] = ()

    TITLES = ("us", "share", "calls", "over floor", "kind", "name")

    @property
    def kinds(self) -> dict[str, float]:
        return {kind: sum(part.us for part in self.parts if part.kind == kind) for kind in KINDS}

    def summary(self) -> str:
        shares = ", ".join(f"{kind} {us / self.us:.0%}" for kind, us in self.kinds.items() if us)
        return f"A step takes {self.us / 1e3:,.2f} ms: {shares}."

    def __str__(self) -> str:
        rows = [[*self.TITLES, "line"], *([*part.cells(self.us), part.place] for part in self.parts[:SHOWN])]
        if rest := self.parts[SHOWN:]:
            rows.append([*Share("", f"{len(rest)} more", us=sum(part.us for part in rest)).cells(self.us), ""])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        # The first four hold numbers.
        layout = "  ".join(f"{{:{'>' if at < 4 else '<'}{width}}}" for at, width in enumerate(widths))
        lines = (layout.format(*row).rstrip() for row in rows)
        return "\n".join([self.summary(), *lines])


def _wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def finished(step: Callable[[], object], calls: int) -> float:
    """Runs it that many times, waits for the GPU, and returns the microseconds of a call."""
    _wait()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    _wait()
    return 1e6 * (time.perf_counter() - start) / calls


def _share(owner: Any, calls: int) -> Share:
    """With its floor, and without its time."""
    if isinstance(owner, Uncompiled):
        return Share("not compiled", owner.op, owner.file, owner.line, calls)
    if isinstance(owner, Unmarked):
        return Share("library", owner.name)
    site, sizes = owner
    op, floor_us = site.op, site.executor.floor_us(site.op, dict(zip(site.symbols, sizes, strict=True)))
    loc = next((loc for loc in (op.loc, *places_inside(op, site.executor.module)) if loc.file), op.loc)
    return Share(*kind_and_name(op), loc.file, loc.line, calls, floor_us=floor_us * calls)


def _host(us: float, lines: dict[Uncompiled, float], repeats: int, on_gpu: bool) -> Share:
    """With a line, if one takes most of it."""
    line = max(lines, key=lines.__getitem__, default=Uncompiled())
    line = line if 2 * lines.get(line, 0) > max(us * repeats, sum(lines.values())) else Uncompiled()
    name = "the GPU waits for Python" if on_gpu else "Python, guards and other work outside ops"
    return Share("host", name, line.file, line.line, us=us)


def measure(step: Callable[[], object], repeats: int) -> StepTime:
    finished(step, WARM_UP_CALLS)
    compiled = observers.graphs_compiled()
    total = statistics.median(finished(step, repeats) for _ in range(3))
    timeline = MarkedRun()
    events = timeline.record(lambda: finished(step, repeats))
    found, on_gpu = Attribution(timeline.labels, events), any(event.on_gpu for event in events)
    executors = {site.executor for site, _ in timeline.calls}
    if not on_gpu and any(executor.device.type == "cuda" for executor in executors):
        raise RuntimeError("torch's profiler saw no work on the GPU: it needs CUPTI, which no other tool may hold")
    calls = found.calls + timeline.calls
    usual = steady_run(lambda: finished(step, WARM_UP_CALLS), lambda: finished(step, repeats)) if on_gpu else []
    spent = found.on_gpu(usual) if on_gpu else found.on_cpu()
    busy = sum(spent.values()) / repeats
    # Profiling slows small parts a little, so they can come to more than the whole. They can also come to less while
    # the GPU never waits, since it lowers its clock under a long load.
    host = max(0.0, min(total - busy, idle_us(usual) / repeats if on_gpu else total))
    scale = (total - host) / (busy or 1) / repeats
    sums: dict[Hashable, list[Share]] = defaultdict(list)
    for owner, us in spent.items():
        share = dataclasses.replace(_share(owner, calls[owner]), us=us)
        sums[share.kind, share.name, share.file, share.line].append(share)
    parts = [
        dataclasses.replace(
            alike[0],
            calls=round(sum(share.calls for share in alike) / repeats),
            us=scale * sum(share.us for share in alike),
            floor_us=sum(share.floor_us for share in alike) / repeats,
        )
        for alike in sums.values()
    ]
    parts.append(_host(host, found.between_ops(), repeats, on_gpu))
    caveats = (COMPILED,) * (observers.graphs_compiled() > compiled) + (CHECKED,) * timeline.has_checks
    reasons = sorted({executor.not_replayed for executor in executors if executor.not_replayed and on_gpu})
    return StepTime(total, sorted(parts, key=lambda part: -part.us), on_gpu, reasons, caveats)
