"""What Dynamo did while a report was open: each function that it compiled, why, and where it broke the graph."""

import contextlib
import inspect
import re
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from braze.frontend.fx.locations import is_users, place, runs_users_code
from braze.passes import clock

# Dynamo's reason may end with the code that the guard came from, and its place.
_ORIGIN = re.compile(r"\s+# .*", re.DOTALL)
_RESUMED = re.compile(r"torch_dynamo_resume_in_(\w+?)_at_(\d+)")
ON_PURPOSE = "torch's own code ends the graph here, as in an optimizer's step"
MOST_GUARDS = 3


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
    """`recompiled` has the guards that failed, if this was not the function's first. `cache` is for a usual run.

    `earlier` counts the function's compiles before it. With `over_limit`, Dynamo refused this one.
    """

    function: str
    file: str
    line: int
    recompiled: str | None = None
    cache: str | None = None
    breaks: list[GraphBreak] = field(default_factory=list)
    seconds: clock.Account = field(default_factory=clock.new_account)
    earlier: int = 0
    over_limit: bool = False
    # Equal for the compiles of one function.
    subject: object = field(default=None, repr=False)

    def __str__(self) -> str:
        return f"{self.function} at {place(self.file, self.line)}" if self.file else self.function


def _field(message: str, title: str) -> str:
    found = re.search(rf"^ *{title}: (.*)", message, re.MULTILINE)
    return found[1].strip() if found else ""


def _calling_line() -> tuple[str, int]:
    frame = inspect.currentframe()
    while frame and not runs_users_code(frame):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)


def _subject(code: types.CodeType, wrapped: Any) -> object:
    """It keeps no module alive. Each lookup of a method makes a new object, so its owner stands for it."""
    try:
        return code if wrapped is None else weakref.ref(wrapped.__self__ if inspect.ismethod(wrapped) else wrapped)
    except TypeError:
        return id(wrapped)


# By the number of each compile. Dynamo takes all that it wraps for one function.
_subjects: dict[str, object] = {}


class Recorder(threading.local):
    """Adds each compile to the `compiles` of the reports that are open."""

    def __init__(self, reports: Callable[[], list[Any]]) -> None:
        self._reports = reports
        self.current: Compile | None = None

    @contextlib.contextmanager
    def compiling(self, code: types.CodeType, wrapped: Any, number: str) -> Iterator[None]:
        _subjects[number] = subject = _subject(code, wrapped)
        if not (reports := self._reports()):
            yield
            return
        name, line = code.co_name, code.co_firstlineno
        if resumed := _RESUMED.fullmatch(name):
            name, line = f"the rest of {resumed[1]}", int(resumed[2])
        if wrapped is not None:
            name = getattr(wrapped, "__qualname__", type(wrapped).__name__)
        where = (code.co_filename, line) if is_users(code.co_filename) else _calling_line()
        outer, self.current = self.current, Compile(name, *where, subject=subject)
        for report in reports:
            report.compiles.append(self.current)
        try:
            with clock.phase("Dynamo", self.current.seconds):
                yield
        finally:
            self.current = outer

    def recompiled(self, reasons: dict[str, str]) -> None:
        if (compile := self.current) is None:
            return
        is_shared = not isinstance(compile.subject, types.CodeType)
        own = [why for number, why in reasons.items() if not is_shared or _subjects.get(number) == compile.subject]
        # Dynamo gives only the first guard that fails for each, so none is known to be the closest.
        kinds: dict[str, str] = {}
        for guard in (_ORIGIN.sub("", why.partition("\n")[0]) for why in own):
            kinds.setdefault(re.sub(r"\b\d+\b(?!])", "", guard), guard)
        compile.earlier, compile.recompiled = len(own), "; ".join(list(kinds.values())[:MOST_GUARDS]) or None

    def reached_limit(self) -> None:
        if self.current:
            self.current.over_limit = True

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
        is_torchs = "graph_break()" in kind and bool(stack) and not is_users(stack[-1][0])
        reason, hint = (ON_PURPOSE, "") if is_torchs else (reason, _field(message, "Hint"))
        compile.breaks.append(GraphBreak(reason, hint, file, line, whole))
