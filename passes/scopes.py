"""Builds ops inside nested loops, each op once and as far out as its operands allow."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from braze.dialects.graph import Op, Value

_EFFECTS = ("loop.check", "tt.atomic_rmw")


@dataclass
class Scope:
    ops: list[Op] = field(default_factory=list)
    known: dict[Hashable, Op] = field(default_factory=dict)
    # Nothing leaves the body of a condition.
    sealed: bool = False


class Scopes:
    """A loop's own op is added only once its body is complete, so whatever was hoisted from the body precedes it."""

    def __init__(self) -> None:
        self.open = [Scope()]
        # The scope of each value and variable. Any other is defined outside them all.
        self.depths: dict[Value | str, int] = {}

    def depth(self, needs: Iterable[Value | str]) -> int:
        floor = max((at for at, scope in enumerate(self.open) if scope.sealed), default=0)
        return max([floor, *(self.depths.get(need, 0) for need in needs)])

    def find(self, key: Hashable) -> Op | None:
        return next((scope.known[key] for scope in self.open if key in scope.known), None)

    def hoist(self, key: Hashable, op: Op, variables: frozenset[str] = frozenset()) -> Op:
        """Add an op that has no effects, under a key that says what it computes."""
        depth = self.depth([*op.operands, *variables])
        self.open[depth].known[key] = op
        return self.add(op, depth)

    def add(self, op: Op, depth: int | None = None) -> Op:
        depth = len(self.open) - 1 if depth is None else depth
        self.open[depth].ops.append(op)
        self.depths.update(dict.fromkeys(op.results, depth))
        return op

    @contextlib.contextmanager
    def nested(self, *defined: Value | str, sealed: bool = False) -> Iterator[Scope]:
        self.open.append(Scope(sealed=sealed))
        self.depths.update(dict.fromkeys(defined, len(self.open) - 1))
        yield self.open[-1]
        self.open.pop()

    @contextlib.contextmanager
    def outside(self, depth: int) -> Iterator[None]:
        """Set the deeper scopes aside, to build a loop that does not depend on them."""
        self.open, deeper = self.open[: depth + 1], self.open[depth + 1 :]
        yield
        self.open += deeper


def without_dead(ops: list[Op], live: set[Value] | None = None) -> list[Op]:
    """Drop the ops whose results nothing uses. One with no results, or with a region, stays."""
    live = set() if live is None else live
    kept = []
    for op in reversed(ops):
        if (
            not op.results
            or op.regions
            or op.name in _EFFECTS
            or op.attrs.get("pure") is False
            or not live.isdisjoint(op.results)
        ):
            for block in op.regions:
                block.ops = without_dead(block.ops, live)
            live.update(op.operands)
            kept.append(op)
    return kept[::-1]
