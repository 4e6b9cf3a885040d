"""Gathers what `page.html` shows. The template escapes everything, so no name or source line can become markup."""

import linecache
from collections import Counter, defaultdict
from collections.abc import Iterable
from importlib import resources
from typing import NamedTuple

import jinja2

from braze.dialects.graph import Location
from braze.dialects.mlir.text import without_locations
from braze.dialects.ops.host import stream_of
from braze.frontend.report import Report, changes, folding, lifetimes
from braze.frontend.report.graph import GraphReport, kind_and_name, places_inside
from braze.runtime.devices.interface import CompiledKernel
from braze.runtime.kernels.timing import Timing
from braze.runtime.marked import is_shown

# Lines shown on each side of one that made an op.
CONTEXT = 2
# Characters of all stages and kernels together. Escaping and markup add about a third.
LISTINGS = 1_000_000
CUT = "// The rest is left out here. The option dump saves all of it."

Line = tuple[str, int]


class ListedStep(NamedTuple):
    """A kernel of the IR, or all the calls of one target. `kind` is "kernel", "library" or "fallback"."""

    anchor: str
    kind: str
    name: str
    uses: int
    streams: list[int]
    origins: list[str]
    lines: list[Line]
    code: list[CompiledKernel]
    timing: Timing | None


def _steps(graph: GraphReport, prefix: str) -> list[ListedStep]:
    module, kernels = graph.executor.module, graph.kernels
    places: dict[tuple[str, str], list[Location]] = defaultdict(list)
    streams: dict[tuple[str, str], Counter[int]] = defaultdict(Counter)
    for op in filter(is_shown, module.main.ops):
        key = kind_and_name(op)
        places[key] += [op.loc, *(places_inside(op, module) if key not in streams else [])]
        streams[key][stream_of(op)] += 1
    return [
        ListedStep(
            f"{prefix}-step{at}",
            kind,
            name,
            streams[kind, name].total(),
            sorted(streams[kind, name]),
            sorted({loc.origin for loc in locs if loc.origin}),
            sorted({(loc.file, loc.line) for loc in locs if loc.file}),
            [kernel for kernel in kernels if kernel.origin == name],
            graph.timings.get(name),
        )
        for at, ((kind, name), locs) in enumerate(places.items())
    ]


def _listings(lines: Iterable[Line]) -> dict[str, dict[int, str]]:
    """For each file, the text of the given lines and of those around them. It is empty where Python has none."""
    shown: dict[str, dict[int, str]] = defaultdict(dict)
    for file, line in sorted(lines):
        for number in range(line - CONTEXT, line + CONTEXT + 1):
            if (text := linecache.getline(file, number)) or number == line:
                shown[file][number] = text.rstrip()
    return {file: dict(sorted(texts.items())) for file, texts in shown.items()}


def _size(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[: text.rfind("\n", 0, most) + 1] + CUT


def _cut_runs(runs: list[tuple[str, list[str]]], most: int) -> Iterable[tuple[str, str]]:
    for mark, lines in runs:
        yield mark, _cut(text := "\n".join(lines), most)
        if (most := most - len(text)) < 0:
            return


def render(report: Report, if_empty: str) -> str:
    graphs = report.graphs
    # For each graph, the first that is equal to it. Graph breaks can make one of each layer.
    firsts: dict[str, int] = {}
    twins = [firsts.setdefault(without_locations(graph.stages["import"]), at) for at, graph in enumerate(graphs)]
    stages = {at: changes.of_stages(graphs[at].stages) for at in firsts.values()}
    sizes = [
        sum(len(line) + 1 for _, lines in stage.runs for line in lines) for own in stages.values() for stage in own
    ]
    sizes += [len(code or "") for at in stages for k in graphs[at].kernels for code in (k.ttir, k.ptx)]
    most = folding.allowance(sizes, LISTINGS)
    steps = [_steps(graph, f"graph{at}") for at, graph in enumerate(graphs)]
    # What each line became, with the number of its graph.
    made: dict[Line, list[tuple[int, ListedStep]]] = defaultdict(list)
    for at, step in ((at, step) for at, own in enumerate(steps) for step in own):
        for line in step.lines:
            made[line].append((at, step))
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(size=_size, cut=lambda text: _cut(text, most), runs=lambda runs: _cut_runs(runs, most))
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        report=report,
        graphs=graphs,
        twins=twins,
        if_empty=if_empty,
        steps=steps,
        made=dict(made),
        anchors={line: f"line{at}" for at, line in enumerate(made)},
        listings=_listings(made),
        stages=stages,
        charts={at: lifetimes.chart(graphs[at].executor.module) for at in stages},
    )
