"""The first screen of a report: the few things that cost most, each with its line, its cause and its remedy."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from braze.frontend.fx.locations import place
from braze.frontend.report.compiles import ON_PURPOSE, Compile
from braze.frontend.report.graph import GraphReport, kind_and_name
from braze.frontend.report.step import Share, StepTime

# Of each kind.
MOST = 3
# A part is a loss if it is this share of the step above its floor.
LEAST_SHARE = 0.05
# Kernels and libraries rarely come closer to a floor than this.
NEAR = 4.0

FALLBACK = "Braze has no kernel for it here, so nothing fuses with it."
REWRITE = "Write it in ops that Braze has rules for, or add a rule: see docs/extending.md."
DYNAMIC = "If that size keeps changing, mark it with torch._dynamo.mark_dynamic, or compile with dynamic=True."
LIMIT = "Keep what those guards test the same, or raise torch._dynamo.config.recompile_limit."
UNSEEN = (
    "If it is outside torch.compile, compile more of the step. If it is inside, it was left to eager before this "
    "report began: call torch.compiler.reset() and measure again to see why."
)
# Dynamo fixes the sizes of parameters, and sizes of 0 and 1, whatever it is told.
_FIXED_SIZE = re.compile(r"tensor '(?![^;]*_parameters\[)[^;]*size mismatch at index[^;]*actual (?![01]\b)")


class Finding(NamedTuple):
    title: str
    place: str
    cause: str
    remedy: str = ""

    def __str__(self) -> str:
        head = f"{self.title}, at {self.place}" if self.place else self.title
        return "\n    ".join(filter(None, (head, self.cause, self.remedy)))


def _few(findings: Sequence[Finding], noun: str) -> Iterator[Finding]:
    yield from findings[:MOST]
    if len(findings) > MOST:
        yield Finding(f"{len(findings) - MOST} more {noun}", "", "")


def breaks(compiles: Sequence[Compile]) -> list[Finding]:
    """One for each line. Those that left whole functions to eager come first. Nobody can mend torch's own."""
    lines: dict[str, list[tuple[Compile, bool, str, str]]] = {}
    for compile in compiles:
        for each in (each for each in compile.breaks if each.whole or each.reason != ON_PURPOSE):
            lines.setdefault(place(each.file, each.line), []).append((compile, each.whole, each.reason, each.hint))
    found = []
    for line, alike in sorted(lines.items(), key=lambda item: not any(whole for _, whole, _, _ in item[1])):
        skipped = ", ".join(dict.fromkeys(compile.function for compile, whole, _, _ in alike if whole))
        title = f"A graph break left all of {skipped} to eager" if skipped else "A graph break"
        found.append(Finding(title, line, *alike[0][2:]))
    return found


def _recompile(last: Compile) -> Finding:
    where, cause = place(last.file, last.line), f"The guards that failed last: {last.recompiled}"
    remedy = DYNAMIC if _FIXED_SIZE.search(last.recompiled or "") else ""
    if not last.over_limit:
        return Finding(f"{last.function} was compiled {last.earlier + 1} times", where, cause, remedy)
    if not last.recompiled:
        cause = "Modules that are torch's own share one limit when they are compiled by themselves."
    count = f" after {last.earlier} compiles" * (last.earlier > 1)
    title = f"{last.function} reached Dynamo's limit{count}, and is compiled no more"
    return Finding(title, where, cause, remedy or LIMIT)


def recompiles(compiles: Sequence[Compile]) -> list[Finding]:
    latest = {compile.subject: compile for compile in compiles if compile.recompiled or compile.over_limit}
    return [_recompile(last) for last in sorted(latest.values(), key=lambda last: (not last.over_limit, -last.earlier))]


def _fallbacks(graphs: Sequence[GraphReport]) -> list[Finding]:
    calls = (op for graph in graphs for op in graph.executor.module.main.ops if op.attrs.get("kind") == "fallback")
    names = Counter((kind_and_name(op)[1], op.loc[:2]) for op in calls)
    return [
        Finding(f"{name} falls back to ATen", place(file, line), FALLBACK, REWRITE)
        for (name, (file, line)), _ in names.most_common()
    ]


def _loss(part: Share, step: StepTime, broken: bool) -> Finding | None:
    cost = f"takes {part.us / 1e3:,.2f} ms, {part.us / step.us:.0%} of the step"
    match part.kind:
        case "fallback":
            return Finding(f"The fallback {part.name} {cost}", part.place, FALLBACK, REWRITE)
        case "not compiled":
            remedy = "Mend what is named above, and compile more of the step." if broken else UNSEEN
            cause = f"It runs op by op. The line shown takes longest, in {part.name}."
            return Finding(f"Code that is not compiled {cost}", part.place, cause, remedy)
        case "host" if step.caveats:
            return None
        case "host" if part.file:
            cause = "Most is at this line, outside any op: in Python, guards, a wait, NumPy or another backend's code."
            replay = f" A graph is not replayed: {step.not_replayed[0]}." if step.not_replayed else ""
            remedy = "If the line only calls Braze's graphs, compile the step as fewer graphs, or give it more work."
            return Finding(f"The host {cost}", part.place, cause + replay, remedy)
        case "host" if step.not_replayed:
            cause = f"The GPU waits for launches, and a graph is not replayed: {step.not_replayed[0]}."
            return Finding(f"The host {cost}", "", cause, "See docs/replay.md, or give each step more work.")
        case "host":
            cause = f"That is time in which no op runs: {part.name}."
            return Finding(f"The host {cost}", "", cause, "Compile the step as fewer graphs, or give it more work.")
    if not part.floor_us or part.us < NEAR * part.floor_us:
        return None
    calls = f", in {part.calls} calls" * (part.calls > 1)
    cause = f"That is {part.us / part.floor_us:,.1f} times its floor{calls}."
    remedy = 'Try the option "autotune".' if part.kind == "kernel" else ""
    return Finding(
        f"The {'library call' if part.kind == 'library' else 'kernel'} {part.name} {cost}", part.place, cause, remedy
    )


def _losses(step: StepTime, broken: bool) -> list[Finding]:
    """Uncompiled code counts as one part, since no single op of it need be slow."""
    eager = [part for part in step.parts if part.kind == "not compiled"]
    parts = [part for part in step.parts if part.kind != "not compiled"]
    parts += [Share(first.kind, first.name, first.file, first.line, us=step.kinds[first.kind]) for first in eager[:1]]
    lost = {part: part.us - (0 if part.kind == "fallback" else part.floor_us) for part in parts}
    large = sorted((part for part in parts if lost[part] >= LEAST_SHARE * step.us), key=lambda part: -lost[part])
    return [finding for part in large if (finding := _loss(part, step, broken))][:MOST]


def findings(compiles: Sequence[Compile], graphs: Sequence[GraphReport], step: StepTime | None) -> list[Finding]:
    """Fallbacks are listed whatever they cost, until a step has been measured."""
    broken = breaks(compiles)
    is_explained = bool(broken) or any(compile.over_limit for compile in compiles)
    slow = _losses(step, is_explained) if step else _few(_fallbacks(graphs), "ops fall back")
    caveats = [Finding(title, "", cause, remedy) for title, cause, remedy in (step.caveats if step else ())]
    again = _few(recompiles(compiles), "functions were compiled again")
    return [*_few(broken, "lines break graphs"), *again, *caveats, *slow]
