"""What Dynamo did while a report was open: each function that it compiled, why, and where it broke the graph."""

import contextlib
import re
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from braze.frontend.fx.locations import is_users, place
from braze.passes import clock

# Dynamo's reason may end with the code that the guard came from, and its place.
_ORIGIN = re.compile(r"\s+# .*", re.DOTALL)
_RESUMED = re.compile(r"torch_dynamo_resume_in_(\w+?)_at_(\d+)")


@dataclass(eq=False)
class GraphBreak:
    """`whole` says that all of the function was left to eager. `hint` is Dynamo's."""

    reason: str
    hint: str
    file: str
    line: int
    whole: bool


@dataclass(eq=False)
class Compile:
    """`recompiled` has the guard that failed, if this was not the function's first. `cache` is for a usual run."""

    function: str
    file: str
    line: int
    recompiled: str | None = None
    cache: str | None = None
    breaks: list[GraphBreak] = field(default_factory=list)
    seconds: clock.Account = field(default_factory=clock.new_account)

    def __str__(self) -> str:
        return f"{self.function} at {place(self.file, self.line)}"


def _field(message: str, title: str) -> str:
    found = re.search(rf"^ *{title}: (.*)", message, re.MULTILINE)
    return found[1].strip() if found else ""


class Recorder(threading.local):
    """Adds each compile to the `compiles` of the reports that are open."""

    def __init__(self, reports: Callable[[], list[Any]]) -> None:
        self._reports = reports
        self.current: Compile | None = None

    @contextlib.contextmanager
    def compiling(self, code: types.CodeType) -> Iterator[None]:
        if not (reports := self._reports()):
            yield
            return
        name, line = code.co_name, code.co_firstlineno
        if resumed := _RESUMED.fullmatch(name):
            name, line = f"the rest of {resumed[1]}", int(resumed[2])
        outer, self.current = self.current, Compile(name, code.co_filename, line)
        for report in reports:
            report.compiles.append(self.current)
        try:
            with clock.phase("Dynamo", self.current.seconds):
                yield
        finally:
            self.current = outer

    def recompiled(self, reason: str) -> None:
        if self.current:
            self.current.recompiled = _ORIGIN.sub("", reason.partition("\n")[0])

    def broke(self, message: str, stack: list[tuple[str, int]], whole: bool) -> None:
        if (compile := self.current) is None:
            return
        kind, explanation = message.strip().partition("\n")[0].rstrip("."), _field(message, "Explanation")
        file, line = next((frame for frame in reversed(stack) if is_users(frame[0])), (compile.file, compile.line))
        for known in compile.breaks:
            # Dynamo traces a function again after a break, and may then give up on it.
            if (known.file, known.line) == (file, line):
                known.whole |= whole
                return
        reason = f"{kind}: {explanation}" if explanation else kind
        compile.breaks.append(GraphBreak(reason, _field(message, "Hint"), file, line, whole))
