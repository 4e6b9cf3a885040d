"""How reductions merge partial results.

One rule for each kind serves three purposes: to take new elements into a loop's running state, to merge the lanes of
a tile, and to merge what several programs found. An element is the state of a reduction over just itself.

Besides the plain kinds, the scheduler uses four whose states are relative to other reductions, their companions:

- `first(x, position, extreme)`: the least position at which `x` is the extreme.
- `peak(y)`: the maximum, kept finite.
- `center(y, count)`: a typical value, such as the mean of some of the elements.
- `moment(weight, anchors..., lower moments...)`: the sum of `weight * exp(slope*(t - T)) * (y1 - Y1) * (y2 - Y2)`,
  where the capitals are peaks or centers, and any factor may be absent.
"""

import itertools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from braze.dialects.types import DType
from braze.passes.nest.nest import Node

V = TypeVar("V")

COMBINE = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
LARGEST = {DType.F32: 3.4028234663852886e38, DType.F64: sys.float_info.max}


class Moment(NamedTuple):
    """A moment's `value`. `exp` is the op of its exponential, if it has one."""

    exp: str | None
    slope: float
    degree: int


class Arithmetic(Protocol[V]):
    def constant(self, value: float, dtype: DType) -> V: ...

    def apply(self, op: str, *args: V) -> V: ...

    def factors(self, value: V) -> Sequence[V] | None:
        """The operands of a product, if `value` is one."""


def combine(ops: Arithmetic[V], kind: str, a: V, b: V, dtype: DType) -> V:
    if kind != "logsumexp":
        return ops.apply(COMBINE[kind], a, b)
    # Equal operands are taken apart, since equal infinities have no difference.
    gap = ops.apply("select", ops.apply("eq", a, b), ops.constant(0, dtype), ops.apply("sub", a, b))
    return ops.apply(
        "add", ops.apply("max", a, b), ops.apply("log1p", ops.apply("exp", ops.apply("neg", ops.apply("abs", gap))))
    )


def _accumulate(ops: Arithmetic[V], kind: str, total: V, term: V, dtype: DType) -> V:
    factors = ops.factors(term) if kind == "sum" and dtype.is_float else None
    return ops.apply("fma", *factors, total) if factors else combine(ops, kind, total, term, dtype)


def companions(node: Node) -> tuple[Node, ...]:
    return node.args[{"first": 2, "center": 1, "moment": 1}.get(node.kind, len(node.args)) :]


def sources(node: Node) -> tuple[Node, ...]:
    """What a node is computed from. A reduction's companions are computed with it, and not before."""
    if node.op != "reduce":
        return node.inputs
    own = node.args[: len(node.args) - len(companions(node))]
    return own + tuple(source for companion in companions(node) for source in sources(companion))


def element(node: Node) -> Node | None:
    """The state that one element starts. None is zero."""
    if node.kind == "moment" and node.value.degree:
        return None
    return node.args[1] if node.kind == "first" else node.args[0]


def identity(kind: str, dtype: DType) -> float:
    """The state of no elements."""
    match kind:
        case "max" | "logsumexp":
            return -math.inf if dtype.is_float else dtype.limits[0]
        case "min" | "first":
            return math.inf if dtype.is_float else dtype.limits[1]
        case "peak":
            return -LARGEST[dtype]
    return 1 if kind == "prod" else 0


@dataclass(frozen=True)
class State(Generic[V]):
    """A partial result of each reduction, which counts only where `mask` holds."""

    of: Callable[[Node], V | None]
    mask: V | None = None
    is_element: bool = False

    def __getitem__(self, node: Node) -> V:
        value = self.of(node)
        assert value is not None
        return value


def lower_orders(deviations: Sequence[V]) -> list[tuple[V, ...]]:
    """The proper subsets of a moment's deviations, in the order in which it lists their moments."""
    return [subset for size in range(len(deviations)) for subset in itertools.combinations(deviations, size)]


class Merge(Generic[V]):
    """Merges `states`, and then whatever `across` reduces: lanes, or an axis of partial results."""

    def __init__(
        self, ops: Arithmetic[V], states: Sequence[State[V]], across: Callable[[str, V], V] | None = None
    ) -> None:
        self._ops, self._states, self._across = ops, states, across
        self._merged: dict[Node, V] = {}
        # In a loop, a lane's center is its first element and stays there, so its moments never need moving.
        self._running = not states[0].is_element and states[-1].is_element

    def __getitem__(self, node: Node) -> V:
        if node not in self._merged:
            rules = {"first": self._first, "peak": self._peak, "center": self._center, "moment": self._moment}
            self._merged[node] = rules.get(node.kind, self._plain)(node)
        return self._merged[node]

    def _total(self, kind: str, dtype: DType, term: Callable[[State[V]], V]) -> V:
        ops = self._ops
        total = None
        for state in self._states:
            value = term(state) if total is None else _accumulate(ops, kind, total, term(state), dtype)
            if state.mask is not None:
                before = ops.constant(identity(kind, dtype), dtype) if total is None else total
                value = ops.apply("select", state.mask, value, before)
            total = value
        assert total is not None
        return self._across(kind, total) if self._across else total

    def _plain(self, node: Node) -> V:
        return self._total(node.kind, node.dtype, lambda state: state[node])

    def _first(self, node: Node) -> V:
        ops, extreme = self._ops, node.args[2]

        def position(state: State[V]) -> V:
            wins = ops.apply("eq", state[extreme], self[extreme])
            if extreme.dtype.is_float:
                wins = ops.apply("or", wins, ops.apply("ne", state[extreme], state[extreme]))
            return ops.apply("select", wins, state[node], ops.constant(identity("min", node.dtype), node.dtype))

        return self._total("min", node.dtype, position)

    def _peak(self, node: Node) -> V:
        # A finite peak never leaves inf - inf in an exponent, not even while all elements so far are -inf.
        ops, largest = self._ops, LARGEST[node.dtype]
        peak = ops.apply("min", self._total("max", node.dtype, lambda s: s[node]), ops.constant(largest, node.dtype))
        bounded = any(not state.is_element and state.mask is None for state in self._states)
        return peak if bounded else ops.apply("max", peak, ops.constant(-largest, node.dtype))

    def _center(self, node: Node) -> V:
        # Measured from one of the values, so that equal values have exactly that center, however large they are.
        ops, count, dtype = self._ops, node.args[1], node.dtype
        zero, lowest = ops.constant(0, dtype), ops.constant(-math.inf, dtype)
        if self._running:
            before, first = self._states[:2]
            sample = first[node] if first.mask is None else ops.apply("select", first.mask, first[node], zero)
            return ops.apply("select", ops.apply("gt", before[count], zero), before[node], sample)

        def counted(state: State[V]) -> V:
            if state.is_element:
                return state[node]
            return ops.apply("select", ops.apply("gt", state[count], zero), state[node], lowest)

        pivot = self._total("max", dtype, counted)
        excess = self._total("sum", dtype, lambda s: self._times(s, count, ops.apply("sub", s[node], pivot)))
        center = ops.apply("fma", excess, ops.apply("fast_recip", self[count]), pivot)
        return ops.apply("select", ops.apply("gt", self[count], zero), center, zero)

    def _times(self, state: State[V], moment: Node, factor: V) -> V:
        start = moment.args[0]
        if state.is_element and start.op == "constant" and start.value == 1:
            return factor
        return self._ops.apply("mul", state[moment], factor)

    def _moment(self, node: Node) -> V:
        ops, (exp, slope, degree) = self._ops, node.value
        tilt = node.args[1] if exp else None
        anchors = node.args[1 + bool(exp) :][:degree]
        lower = node.args[1 + bool(exp) + degree :]
        moments = dict(zip(lower_orders(range(degree)), lower, strict=True)) | {tuple(range(degree)): node}

        def shift(state: State[V], anchor: Node) -> V:
            gap = ops.apply("sub", state[anchor], self[anchor])
            if state.is_element or anchor.kind != "peak":
                return gap
            return ops.apply("max", gap, ops.constant(-LARGEST[node.dtype], node.dtype))

        def moved(state: State[V]) -> V:
            """The state's moment about the merged anchors, by the binomial theorem."""
            if (
                self._running
                and not state.is_element
                and all(anchor.kind == "center" for anchor in anchors)
                and not exp
            ):
                return state[node]
            scale = []
            if tilt is not None:
                gap = ops.apply("sub", state[tilt], self[tilt])
                scale = [ops.apply(exp, gap if slope == 1 else ops.apply("mul", gap, ops.constant(slope, node.dtype)))]
            total = None
            for kept, moment in moments.items():
                if state.of(moment) is None:
                    continue
                factors = [*scale, *(shift(state, anchors[at]) for at in range(degree) if at not in kept)]
                term = self._times(state, moment, factors[0]) if factors else state[moment]
                for factor in factors[1:]:
                    term = ops.apply("mul", term, factor)
                total = term if total is None else ops.apply("add", total, term)
            assert total is not None
            return total

        return self._total("sum", node.dtype, moved)
