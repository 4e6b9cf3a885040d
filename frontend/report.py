"""`braze.explain()`: what was made of each graph."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from braze.runtime.device import Kernel
from braze.runtime.executor import Executor

# Not for each thread: autograd compiles a backward graph on a thread of its own.
_open_reports: list["Report"] = []


def _tally(names: Sequence[str]) -> str:
    counts = Counter(name.removesuffix(".default") for name in names)
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts.items())


@dataclass(frozen=True)
class GraphReport:
    """`kind` is "inference", "forward", "backward", or "body" for a branch or a loop's test or step."""

    kind: str
    executor: Executor

    @property
    def kernels(self) -> list[Kernel]:
        return self.executor.kernels

    @property
    def launches(self) -> int:
        return self.executor.launches

    @property
    def library_calls(self) -> list[str]:
        return self.executor.library_calls

    @property
    def fallbacks(self) -> list[str]:
        return self.executor.fallbacks

    @property
    def refused(self) -> list[str]:
        return self.executor.refused

    @property
    def buffers(self) -> int:
        return self.executor.buffers

    @property
    def peak_bytes(self) -> int:
        return self.executor.peak_bytes

    @property
    def peak_bytes_without_reuse(self) -> int:
        return self.executor.peak_bytes_without_reuse

    @property
    def streams(self) -> int:
        return self.executor.streams

    @property
    def not_replayed(self) -> str | None:
        return self.executor.not_replayed

    @property
    def stages(self) -> dict[str, str]:
        return self.executor.stages

    def row(self) -> dict[str, int]:
        return {
            "kernels": len(self.kernels),
            "launches": self.launches,
            "library calls": len(self.library_calls),
            "fallbacks": len(self.fallbacks),
            "buffers": self.buffers,
            "peak bytes": self.peak_bytes,
            "without reuse": self.peak_bytes_without_reuse,
            "streams": self.streams,
        }

    def details(self) -> list[str]:
        lists = {
            "kernels": [kernel.name for kernel in self.kernels],
            "library calls": self.library_calls,
            "fallbacks": self.fallbacks,
        }
        lines = [f"{title}: {_tally(names)}" for title, names in lists.items() if names]
        if self.not_replayed:
            lines.append(f"not replayed: {self.not_replayed}")
        if any(name.startswith("flex_attention") for name in self.fallbacks):
            lines.append("flex_attention ran unfused: it stores every score")
        return lines + [f"not fused: {reason}" for reason in dict.fromkeys(self.refused)]


@dataclass(eq=False)
class Report:
    graphs: list[GraphReport] = field(default_factory=list)

    def __str__(self) -> str:
        if not self.graphs:
            return "Braze compiled no graph. A function that was compiled earlier is not compiled again."
        names = [f"{at} {graph.kind}" for at, graph in enumerate(self.graphs)]
        rows = [graph.row() for graph in self.graphs]
        columns = [[title, *(f"{row[title]:,}" for row in rows)] for title in rows[0]]
        width = max(map(len, names))
        lines = [
            "  ".join([name.ljust(width), *(column[at].rjust(max(map(len, column))) for column in columns)])
            for at, name in enumerate(["graph", *names])
        ]
        for name, graph in zip(names, self.graphs, strict=True):
            if details := graph.details():
                lines += ["", f"graph {name}", *(f"  {line}" for line in details)]
        return "\n".join(lines)


def open_reports() -> list[Report]:
    return list(_open_reports)


@contextlib.contextmanager
def explain() -> Iterator[Report]:
    """Collect the graphs that are compiled inside. A backward graph joins its forward graph's report."""
    report = Report()
    _open_reports.append(report)
    try:
        yield report
    finally:
        _open_reports.remove(report)
