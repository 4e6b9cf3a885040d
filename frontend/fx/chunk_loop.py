"""The host's loop over chunks of rows."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

# Keys of `meta`: the arguments that a loop's body may overwrite, and what the report says of a loop.
BODY, NOTE = "braze_chunk", "braze_note"

# The kinds of result that take two of a body's.
PAIRED = ("product", "softmax")
# A 16-bit total is rounded after each chunk. Up to this many, that is at most twice the error of one rounding.
MOST_ROUNDINGS = 4
# Chunks start at multiples of this, so that every one is aligned as the first is.
ROW_STEP = 16


def bounds(rows: int, most: int, spare: int) -> list[int]:
    """Where chunks of at most `most` rows start, and the end. They take `spare` more, if that makes them few enough.

    A body is traced for two rows or more, so a last row joins the chunk before it.
    """
    count = -(-rows // most)
    if rows <= MOST_ROUNDINGS * (most + spare):
        count = min(count, MOST_ROUNDINGS)
    step = -(-rows // count)
    step = most if most < ROW_STEP else step + -step % ROW_STEP
    return [*range(0, max(rows - 1, 1), step), rows]


def summed_in(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, widens: bool) -> Tensor:
    if not widens or left.element_size() > 2:
        return left.T @ right if total is None else total.addmm_(left.T, right)
    if not left.is_cuda:
        return (left.T @ right).float() if total is None else total.add_(left.T @ right)
    if total is None:
        return torch.mm(left.T, right, out_dtype=torch.float32)
    return torch.addmm(total, left.T, right, out_dtype=torch.float32, out=total)


def _merged(kind: str, parts: list[Tensor]) -> Tensor:
    """A statistic of each column, from those of the chunks."""
    if kind != "softmax":
        merged: Tensor = getattr(torch, kind)(torch.cat(parts), 0)
        return merged
    peaks, totals = torch.cat(parts[::2]), torch.cat(parts[1::2])
    # Where a chunk has only -inf, its own total is NaN.
    return (totals * (peaks - peaks.amax(0)).exp()).masked_fill(peaks.isneginf(), 0).sum(0)


def _run(bodies: Sequence[Any], early: int, inputs: list[Any]) -> list[Tensor]:
    """The first body's last `early` results are the loop's. Its others go to the second, which gives the rest."""
    first, *second = (
        (lambda given, body=body: body(*given)) if isinstance(body, GraphModule) else body for body in bodies
    )
    handed = list(first(list(inputs)))
    if not second:
        return handed
    results, handed[-early:] = handed[-early:], inputs
    return [*results, *second[0](handed)]


def run_in_chunks(
    bodies: Sequence[Any],
    early: int,
    split: Sequence[Tensor],
    whole: Sequence[Any],
    kinds: Sequence[str],
    most: int,
    spare: int,
) -> list[Tensor]:
    """A body takes some rows of each of `split`, and then `whole`. `kinds` says what becomes of the results.

    "rows" are joined, and a "sum" is taken over the rows, in f32 at least. A "product" takes two results, and
    adds up `first.T @ second`. For "amax", "amin" and "logsumexp" a body gives one row, and for a "softmax" its row of
    peaks and its row of totals, of which the loop returns the total below the greatest peak.
    """
    rows = len(split[0])
    edges = bounds(rows, most, spare)
    results: list[Any] = [None] * len(kinds)
    dtypes, statistics = {}, dict[int, list[Tensor]]()
    with torch.autocast(split[0].device.type, enabled=False):
        for start, stop in itertools.pairwise(edges):
            parts = _run(bodies, early, [*(x[start:stop] for x in split), *whole])
            for at, kind in enumerate(kinds):
                total = results[at]
                if kind == "product":
                    dtypes[at] = parts[0].dtype
                    results[at] = _add_product(total, parts.pop(0), parts.pop(0), len(edges) > MOST_ROUNDINGS + 1)
                elif kind == "sum":
                    wide = summed_in(parts[0].dtype)
                    part = parts.pop(0).sum(0, dtype=wide)
                    results[at] = part if total is None else total + part
                elif kind != "rows":
                    statistics.setdefault(at, []).extend(parts.pop(0) for _ in range(1 + (kind in PAIRED)))
                else:
                    results[at] = parts[0].new_empty(rows, *parts[0].shape[1:]) if total is None else total
                    results[at][start:stop] = parts.pop(0)
        for at, parts in statistics.items():
            results[at] = _merged(kinds[at], parts)
    return [result.to(dtypes.get(at, result.dtype)) for at, result in enumerate(results)]
