"""Lays out the chart of a host program's buffers: a row for each block of memory, and a column for each step."""

import itertools
from typing import NamedTuple

from braze.dialects.graph import Module
from braze.dialects.ops.host import layout_of
from braze.frontend.report import folding
from braze.passes.host.footprint import footprint
from braze.runtime.marked import is_shown


class Bar(NamedTuple):
    """One tensor's stay in a block, from the column `first` to just before `end`."""

    first: int
    end: int
    label: str
    is_output: bool


class Chart(NamedTuple):
    # Each step's name, and the bytes that are held while it runs.
    columns: list[tuple[str, int]]
    # Each block's bytes, and its tenants.
    rows: list[tuple[int, list[Bar]]]
    # How many steps are left out.
    repeated: int = 0


def chart(module: Module) -> Chart:
    """Steps that repeat earlier ones, as the layers of a model do, are left out."""
    whole = _whole(module)
    kept = [not repeated for repeated in folding.repeats([name for name, _ in whole.columns])]
    column = [0, *itertools.accumulate(kept)]
    rows = []
    for size, bars in whole.rows:
        # A tensor is shown if the step that makes it is.
        shown = [bar for bar in bars if bar.first >= len(kept) or kept[bar.first]]
        rows.append((size, [bar._replace(first=column[bar.first], end=column[bar.end]) for bar in shown]))
    return Chart(list(itertools.compress(whole.columns, kept)), [row for row in rows if row[1]], kept.count(False))


def _whole(module: Module) -> Chart:
    ops = module.main.ops
    names = [op.attrs.get("kernel") or op.attrs["target"] for op in ops if is_shown(op)]
    # How many steps come before each op.
    column = [0, *itertools.accumulate(map(is_shown, ops))]
    growth, rows = [0] * (len(names) + 1), []
    for block in footprint(module).blocks:
        edges = [column[at] for at, _ in block.tenants] + [column[-1 if block.end is None else block.end]]
        growth[edges[0]] += block.bytes
        growth[edges[-1]] -= block.bytes
        bars = []
        for (_, value), (first, end) in zip(block.tenants, itertools.pairwise(edges), strict=True):
            layout = layout_of(value)
            label = f"{layout.dtype}[{', '.join(map(str, layout.shape))}]"
            bars.append(Bar(first, end, label, block.end is None and value is block.tenants[-1][1]))
        rows.append((block.bytes, bars))
    return Chart(list(zip(names, itertools.accumulate(growth), strict=False)), rows)
