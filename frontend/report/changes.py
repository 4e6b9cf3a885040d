"""What each pass changed in the text of a module."""

import difflib
import itertools
import re
from collections.abc import Mapping
from typing import NamedTuple

from braze.dialects.mlir.text import without_locations
from braze.frontend.report import folding

# One new op renumbers every value after it.
_VALUE = re.compile(r"%\w+")
# Lines that are shown on each side of a change.
CONTEXT = 8


class StageChanges(NamedTuple):
    """`runs` are stretches of lines, each marked "same", "removed" or "added"."""

    name: str
    runs: list[tuple[str, list[str]]]

    def lines(self, mark: str) -> int:
        return sum(len(lines) for own, lines in self.runs if own == mark)


def _runs(old: list[str], new: list[str]) -> list[tuple[str, list[str]]]:
    a, b = ([_VALUE.sub("%", line) for line in lines] for lines in (old, new))
    runs = []
    for kind, first, end, new_first, new_end in difflib.SequenceMatcher(a=a, b=b).get_opcodes():
        if kind != "equal":
            runs.append(("removed", old[first:end]))
        runs.append(("same" if kind == "equal" else "added", new[new_first:new_end]))
    return [(mark, _around_changes(lines) if mark == "same" else lines) for mark, lines in runs if lines]


def _around_changes(lines: list[str]) -> list[str]:
    hidden = len(lines) - 2 * CONTEXT
    return [*lines[:CONTEXT], f"    // {hidden} lines with no change", *lines[-CONTEXT:]] if hidden > 1 else lines


def _lines(text: str) -> list[str]:
    lines = without_locations(text).rstrip().split("\n")
    return list(folding.folded(lines, [_VALUE.sub("%", line) for line in lines]))


def of_stages(stages: Mapping[str, str]) -> list[StageChanges]:
    """A stage that is the same as the one before has no runs. Layers like an earlier one are left out."""
    texts = list(map(_lines, stages.values()))
    runs = [[("same", texts[0])], *([] if old == new else _runs(old, new) for old, new in itertools.pairwise(texts))]
    return list(map(StageChanges, stages, runs))
