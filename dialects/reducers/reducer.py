"""What a reducer is. An element is the state of a reduction over just itself, so one rule for each value of the state
takes new elements into a loop, merges the lanes of a tile, and merges what several programs found.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from braze.dialects.reducers.combine import combine, identity
from braze.dialects.reducers.number import Number
from braze.dialects.types import DType

Rule = Callable[["Merge"], Number]
Start = Callable[..., Number | float]


@dataclass(frozen=True)
class State:
    """One value of a reducer's state. It takes as many of the reducer's inputs as `start` does."""

    # Its value for one element, and for none.
    start: Start
    empty: Callable[[DType], float]
    merge: Rule
    # The other values that its rule reads.
    needs: tuple[str, ...] = ()
    # If it is an ordinary reduction of `start`, its kind. It is then shared with any equal one in the kernel.
    plain: str | None = None
    # An element whose first input is this changes nothing.
    ignores: float | None = None
    # If it sums products with its second input, the other factor: from the merged state, and then the inputs.
    factor: Callable[..., Number] | None = None

    @property
    def inputs(self) -> int:
        return self.start.__code__.co_argcount

    def of(self, inputs: Sequence[Number]) -> Number:
        return inputs[0].like(self.start(*inputs[: self.inputs]))


@dataclass(eq=False)
class Reducer:
    """Making one registers it: `name` is then a `kind` of `loop.reduce`, and of `braze.reduce` if it has a `finish`."""

    name: str
    # The result, from the state.
    finish: Callable[[Partial], Number] | None = None
    # The kinds of element type that it takes.
    takes: tuple[str, ...] = ("float",)
    # Whether the order of floats changes the result's last bits.
    rounds: bool = False
    # Whether it must take its elements one by one, in order, under every schedule.
    ordered: bool = False
    # Whether its second input is the element's position, and its result a position too.
    positional: bool = False
    # Whether it takes two inputs and sums their products. The IR calls it `loop.contract`.
    multiplies: bool = False
    states: dict[str, State] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.key = _key(self.name, self.ordered)
        REDUCERS[self.key] = self
        if self.rounds:
            # The same states, taken in order.
            replace(self, rounds=False, ordered=True)

    def state(
        self, start: Start, empty: Callable[[DType], float] | None = None, needs: str = "", **traits: Any
    ) -> Callable[[Rule], Rule]:
        """Define a value of the state by its rule, whose name it takes. Of no elements it is 0, or else `empty`."""

        def define(rule: Rule) -> Rule:
            self.states[rule.__name__] = State(start, empty or (lambda dtype: 0), rule, tuple(needs.split()), **traits)
            return rule

        return define

    def plain(self, name: str, kind: str, start: Start = lambda x: x) -> None:
        """Define a value of the state as an ordinary reduction."""

        def rule(merge: Merge) -> Number:
            return merge.total(kind, lambda part: part[name])

        self.states[name] = State(start, functools.partial(identity, kind), rule, plain=kind)

    @property
    def is_plain(self) -> bool:
        return "" in self.states

    def result(self, state: Partial) -> Number:
        assert self.finish is not None, f"{self.name} gives only the values of its state"
        return self.finish(state)

    def needed(self, name: str) -> list[str]:
        """The other values that must be carried along with this one."""
        found = [name]
        for known in found:
            found += [other for other in self.states[known].needs if other not in found]
        return [other for other in self.states if other in found[1:]]


REDUCERS: dict[str, Reducer] = {}


def _key(name: str, ordered: bool) -> str:
    return f"ordered {name}" if ordered else name


def reducer_of(attrs: Mapping[str, Any]) -> Reducer:
    """Of an op that reduces or scans. Order means nothing to a kind that does not round."""
    return REDUCERS.get(_key(attrs["kind"], attrs.get("ordered", False))) or REDUCERS[attrs["kind"]]


@dataclass(frozen=True)
class Partial:
    """The state of a reduction over some of the elements. It counts only where `mask` holds."""

    of: Callable[[str], Number]
    mask: Number | None = None
    is_element: bool = False
    # Whether it has no lanes left to reduce. Such parts come last.
    is_reduced: bool = False

    def __getitem__(self, name: str) -> Number:
        return self.of(name)


class Merge:
    """The state of `parts` together, and then of whatever `across` reduces: lanes, or an axis of partial results.

    `merged` has the values that are known already.
    """

    def __init__(
        self,
        reducer: Reducer,
        parts: Sequence[Partial],
        across: Callable[[str, Any], Any] | None = None,
        merged: Mapping[str, Number] | None = None,
    ) -> None:
        self.parts, self._reducer, self._across = parts, reducer, across
        self._merged = dict(merged or {})

    def __getitem__(self, name: str) -> Number:
        if name not in self._merged:
            self._merged[name] = self._reducer.states[name].merge(self)
        return self._merged[name]

    @property
    def running(self) -> Partial | None:
        """The state that a loop carries, if this merge just takes more elements into it."""
        carried = [part for part in self.parts if not part.is_element]
        return carried[0] if len(carried) == 1 < len(self.parts) and self._across is None else None

    def total(self, kind: str, term: Callable[[Partial], Number]) -> Number:
        """The sum, product, maximum or minimum of a term for each part. A product joins a float sum unrounded."""
        total, across = None, self._across
        # Elements first, where order means nothing: two states then share their extreme.
        any_order = kind in ("max", "min") and not across
        for part in sorted(self.parts, key=lambda part: any_order and not part.is_element):
            if part.is_reduced and across:
                total, across = across(kind, total), None
            new = term(part)
            ops, dtype, value = new.ops, new.dtype, new.value
            if total is not None:
                factors = ops.factors(value) if kind == "sum" and dtype.is_float else None
                value = ops.apply("fma", *factors, total) if factors else combine(ops, kind, total, value, dtype)
            if part.mask is not None:
                before = ops.constant(identity(kind, dtype), dtype) if total is None else total
                value = ops.apply("select", part.mask.value, value, before)
            total = value
        return Number(ops, across(kind, total) if across else total)
