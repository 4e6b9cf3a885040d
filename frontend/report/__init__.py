"""`braze.explain()`: what was made of each graph, what that cost, and where a step's time goes.

It imports `fx` and `compat`.
"""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from braze.frontend.compat import observers
from braze.frontend.report import findings, step, timeline
from braze.frontend.report.compiles import Compile, GraphBreak, Recorder
from braze.frontend.report.findings import Finding
from braze.frontend.report.graph import GraphReport
from braze.frontend.report.step import StepTime
from braze.passes import clock

NOTHING = "Braze compiled no graph. A function that was compiled earlier is not compiled again."

# Not for each thread: autograd compiles a backward graph on a thread of its own.
_open_reports: list["Report"] = []


@dataclass(eq=False)
class Report:
    graphs: list[GraphReport] = field(default_factory=list)
    timed: bool = False
    stop_at_nan: bool = False
    compiles: list[Compile] = field(default_factory=list)
    step: StepTime | None = None
    nan: Finding | None = None

    def measure(self, run: Callable[[], object], repeats: int = 3) -> StepTime:
        """Time a whole step, and rank its parts. It is called `8 + 6 * repeats` times at most."""
        if type(repeats) is not int or repeats < 1:
            raise ValueError(f"repeats must be a positive integer, not {repeats!r}")
        self.step = step.measure(run, repeats)
        return self.step

    @property
    def breaks(self) -> list[GraphBreak]:
        return [each for compile in self.compiles for each in compile.breaks]

    @property
    def findings(self) -> list[Finding]:
        return [*filter(None, [self.nan]), *findings.findings(self.compiles, self.graphs, self.step)]

    @property
    def compile_seconds(self) -> dict[str, float]:
        """By phase, longest first."""
        total = clock.new_account()
        for account in (*(each.seconds for each in self.compiles), *(each.executor.seconds for each in self.graphs)):
            for name, seconds in list(account.items()):
                total[name] += seconds
        return dict(sorted(total.items(), key=lambda item: -item[1]))

    def _table(self) -> list[str]:
        names = [f"{at} {graph.kind}" for at, graph in enumerate(self.graphs)]
        rows = [graph.row() for graph in self.graphs]
        columns = [[title, *(f"{row[title]:,}" for row in rows)] for title in rows[0]]
        width = max(map(len, names))
        return [
            "  ".join([name.ljust(width), *(column[at].rjust(max(map(len, column))) for column in columns)])
            for at, name in enumerate(["graph", *names])
        ]

    def __str__(self) -> str:
        blocks = ["\n".join(map(str, self.findings)), str(self.step or "")]
        if not self.graphs:
            return "\n\n".join(filter(None, [*blocks, NOTHING]))
        blocks.append("\n".join(self._table()))
        seconds = self.compile_seconds
        phases = ", ".join(f"{name} {spent:.2f}" for name, spent in seconds.items() if spent >= 0.005)
        blocks.append(f"Compiling took {sum(seconds.values()):.2f} s: {phases}")
        for at, graph in enumerate(self.graphs):
            blocks.append("\n  ".join([f"graph {at} {graph.kind}", *graph.details()]))
        return "\n\n".join(filter(None, blocks))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page, which needs no other file and runs no script."""
        # No compile should wait for Jinja to load.
        from braze.frontend.report.page import render

        Path(path).write_text(render(self, NOTHING), encoding="utf-8", errors="backslashreplace")


def open_reports() -> list[Report]:
    return list(_open_reports)


recorder = Recorder(open_reports)


@contextlib.contextmanager
def explain(*, timed: bool = False, stop_at_nan: bool = False) -> Iterator[Report]:
    """Collect the graphs that are compiled inside. A backward graph joins its forward graph's report.

    With `timed`, each kernel is also timed alone, before its first launch. With `stop_at_nan`, those graphs raise a
    `FloatingPointError` that names the op at which a NaN or an infinity began.
    """
    if not observers.watch_dynamo(recorder):
        warnings.warn("on this release of torch, Braze's report shows no graph breaks or recompiles", stacklevel=3)
    report = Report(timed=timed, stop_at_nan=stop_at_nan)
    with contextlib.ExitStack() as stack:
        for graph in list(timeline.graphs) if stop_at_nan else ():
            stack.enter_context(graph.expected_to_stop())
        _open_reports.append(report)
        stack.callback(_open_reports.remove, report)
        yield report
