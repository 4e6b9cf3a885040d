"""Keeps a page small: equal layers are shown once, and listings share a budget."""

from collections.abc import Hashable, Iterator, Sequence

# A stretch counts as a repeat only if it is this long.
LEAST_REPEAT = 6
LONGEST_LINE = 400


def repeats(keys: Sequence[Hashable]) -> list[bool]:
    """For each key, whether it lies in a stretch that has come before."""
    repeated, seen = [False] * len(keys), set()
    for at in range(len(keys) - LEAST_REPEAT + 1):
        if (stretch := tuple(keys[at : at + LEAST_REPEAT])) in seen:
            repeated[at : at + LEAST_REPEAT] = [True] * LEAST_REPEAT
        seen.add(stretch)
    return repeated


def folded(lines: Sequence[str], keys: Sequence[Hashable]) -> Iterator[str]:
    """The lines, with a note for each stretch of repeats. Very long ones, such as signatures, are cut."""
    count = 0
    for line, repeated in zip([*lines, None], [*repeats(keys), False], strict=True):
        if repeated:
            count += 1
            continue
        if count:
            yield f"    // {count} lines like earlier ones"
        count = 0
        if line is not None:
            yield line if len(line) <= LONGEST_LINE else line[:LONGEST_LINE] + " ..."


def allowance(sizes: Sequence[int], budget: int) -> int:
    """The most that each may keep, for all to fit the budget. The short ones leave their share to the long."""
    for left, size in zip(range(len(sizes), 0, -1), sorted(sizes), strict=True):
        if size * left > budget:
            return budget // left
        budget -= size
    return max(sizes, default=0)
