"""Rewrites a sum that waits for another reduction of the same row, so that both take one pass.

The sum is taken about a running value, which a reducer carries, and a correction brings in the true one afterwards:

    sum(exp(x - m))  =  exp(peak - m) * softmax.total(x)                    if m is at least the maximum of x
    exp(x - m) @ v   =  exp(peak - m) * softmax.mixed(x, v)                 if, too, a product gives x and v has 16 bits
    sum((x - u)^2)   =  moments.squares(x) + g * (2*excess + count*g)       if u is the mean of x; g = center - u

A form is rewritten only if it is sound in floating point: no two of its terms can cancel, and what leaves the sum
cannot take the rest out of range. Any other sum keeps its own pass, and so does one whose steps round to 16 bits.
"""

from collections.abc import Callable, Container
from dataclasses import replace
from typing import NamedTuple

from braze.dialects.reducers import Number, Partial, Reducer
from braze.dialects.reducers.moments import MOMENTS, excess_about, squares_about
from braze.dialects.reducers.softmax import SOFTMAX, gaps_about
from braze.dialects.types import DType
from braze.passes.nest.nest import Nest, Node, reachable
from braze.passes.schedule.cores import is_product
from braze.passes.schedule.stage import Stage, each_whole

# The steps that are followed from a summand to its factors, or from a bound to the maximum in it.
MOST_STEPS = 8
# An fp16's range, which also holds every mask and byte. Weights in it keep a sum of any length in an f32's.
LEAST_WEIGHT, MOST_WEIGHT = 2.0**-24, 2.0**16


class _Gap(NamedTuple):
    """`x - bound - logs[0] - ...`, where `bound` is at least the maximum of `x` and no log is negative."""

    x: Node
    bound: Node
    logs: tuple[Node, ...] = ()


def _is_positive(node: Node, steps: int = MOST_STEPS) -> bool:
    """Whether it is a count, or a product or quotient of counts and positive numbers."""
    if node.op in ("convert", "mul", "div", "fast_recip"):
        return steps > 0 and all(_is_positive(arg, steps - 1) for arg in node.args)
    return node.value > 0 if node.op == "constant" else node.op == "index" and not node.free


def _is_moderate(weight: Node) -> bool:
    """Whether a weight is provably far from overflow and underflow, or zero."""
    if weight.op == "constant":
        return LEAST_WEIGHT <= abs(weight.value) <= MOST_WEIGHT
    source = weight.args[0] if weight.op == "convert" else weight
    return not source.dtype.is_float or (source.dtype.bits <= 16 and source.dtype is not DType.BF16)


class _Sum:
    """`totals` has the sums that are known to be of `exp(x - max(x))`, and so at least 1."""

    def __init__(self, nest: Nest, total: Node, totals: set[Node]) -> None:
        self.nest, self.axes, self.dtype, self.totals = nest, total.axes, total.dtype, totals
        self.waiting: set[Node] = set()
        for node in reachable(total.args):
            if (node.op == "reduce" and node.axes == self.axes) or not self.waiting.isdisjoint(node.inputs):
                self.waiting.add(node)

    def _varies(self, node: Node) -> bool:
        return not node.free.isdisjoint(self.axes)

    def _is(self, node: Node, *ops: str) -> bool:
        """Whether it is one of these ops, unrounded, on a value that both waits and varies."""
        return node.op in ops and node.dtype is self.dtype and node in self.waiting and self._varies(node)

    def _reduces(self, node: Node, kind: str, x: Node) -> bool:
        return (node.op, node.kind, node.axes, node.args) == ("reduce", kind, self.axes, (x,))

    def _wide(self, node: Node) -> Number:
        return Number(self.nest, self.nest.convert(node, self.dtype))

    def _state(self, reducer: Reducer, *inputs: Node) -> Partial:
        wide = [self._wide(node).value for node in inputs]
        return Partial(lambda name: Number(self.nest, self.nest.state(reducer, name, wide, self.axes)))

    def _measured(self, x: Node, origin: Node, holds: Callable[[Node, Node], bool]) -> bool:
        """Whether `x` needs no waiting, and `origin` is a value for the whole row of which `holds` is true."""
        return x not in self.waiting and not self._varies(origin) and holds(origin, self._wide(x).value)

    def _is_mean(self, node: Node, x: Node, steps: int = MOST_STEPS) -> bool:
        """Or near enough: all that counts is that an infinite element makes it infinite or NaN too."""
        if node.op in ("add", "convert") and node.dtype.is_float:
            return steps > 0 and any(self._is_mean(arg, x, steps - 1) for arg in node.args)
        pairs = {"div": [node.args], "mul": [node.args, node.args[::-1]]}.get(node.op, [])
        return any(self._reduces(total, "sum", x) and _is_positive(scale) for total, scale in pairs)

    def _central(self, summand: Node) -> Node | None:
        squared = self._is(summand, "mul") and summand.args[0] is summand.args[1]
        deviation = summand.args[0] if squared else summand
        if self._is(deviation, "sub"):
            for x, mean in (deviation.args, deviation.args[::-1])[: 1 + squared]:
                if self._measured(x, mean, self._is_mean):
                    about = squares_about if squared else excess_about
                    return about(self._state(MOMENTS, x), self._wide(mean)).value
        return None

    def _is_maximum(self, node: Node, x: Node) -> bool:
        exact = {x.dtype, x.args[0].dtype if x.op == "convert" else x.dtype}
        while node.op == "convert" and node.dtype.is_float and node.dtype in exact:
            (node,) = node.args
        return self._reduces(node, "max", x)

    def _is_log_total(self, node: Node) -> bool:
        return node.op == "log" and node.dtype is self.dtype and node.args[0] in self.totals

    def _is_bound(self, node: Node, x: Node, steps: int = MOST_STEPS) -> bool:
        """Whether it is at least the maximum of `x`."""
        if node.op not in ("max", "add", "select") or node.dtype is not self.dtype or not steps:
            return self._is_maximum(node, x)
        a, b = (self._is_bound(arg, x, steps - 1) for arg in node.args[-2:])
        if node.op == "add":
            return (a and self._is_log_total(node.args[1])) or (b and self._is_log_total(node.args[0]))
        return a or b if node.op == "max" else a and b

    def _gap(self, node: Node) -> _Gap | None:
        logs: list[Node] = []
        while self._is(node, "sub") and self._is_log_total(node.args[1]) and not self._varies(node.args[1]):
            node, logs = node.args[0], [node.args[1], *logs]
        if self._is(node, "sub") and self._measured(node.args[0], node.args[1], self._is_bound):
            return _Gap(self._wide(node.args[0]).value, node.args[1], tuple(logs))
        return None

    def _at_peak(self, gap: _Gap, state: Partial) -> Number:
        value = state["peak"] - self._wide(gap.bound)
        for log in gap.logs:
            value -= self._wide(log)
        return value

    def _factors(self, summand: Node) -> tuple[list[Node], list[Node], bool]:
        """Those that stay in the sum; the reciprocals of totals, which are at most 1; and whether it is negated."""
        inside, shares, negated, pending = [], [], False, [summand]
        for step, node in enumerate(pending):
            if step < MOST_STEPS and self._is(node, "mul", "neg"):
                pending += node.args
                negated ^= node.op == "neg"
            elif step < MOST_STEPS and self._is(node, "div") and self._is_share(node.args[1]):
                pending.append(node.args[0])
                shares.append(self.nest.apply("div", self.nest.constant(1, self.dtype), node.args[1]))
            elif node.op == "fast_recip" and node.dtype is self.dtype and self._is_share(node.args[0]):
                shares.append(node)
            else:
                inside.append(node)
        return inside, shares, negated

    def _is_share(self, total: Node) -> bool:
        return total in self.totals and not self._varies(total)

    def _about_peak(self, summand: Node) -> Node | None:
        inside, shares, negated = self._factors(summand)
        weights = [node for node in inside if node not in self.waiting]
        powers = [(n.op, gap) for n in inside if self._is(n, *SOFTMAX) and (gap := self._gap(n.args[0]))]
        gaps = [gap for node in inside if (gap := self._gap(node))]
        if len(weights) + len(powers) + len(gaps) < len(inside) or len(shares) > len(powers):
            return None
        match powers, gaps, weights:
            case [(exp, power)], [], [] | [_] if all(map(_is_moderate, weights)):
                state = self._state(SOFTMAX[exp], power.x, *weights)
                value = state["weighted" if weights else "total"] * self._at_peak(power, state).apply(exp)
                if not weights and not power.logs and self._is_maximum(power.bound, power.x):
                    self.totals.add(value.value)
            case [(exp, power)], [gap], [] if gap.x is power.x:
                state = self._state(SOFTMAX[exp], gap.x)
                value = state["moment"] + state["total"] * self._at_peak(gap, state)
                value *= self._at_peak(power, state).apply(exp)
            # With a log in the gap, the weights' own sum overflows only if the summands' does.
            case [], [gap], [] | [_] if gap.logs or all(map(_is_moderate, weights)):
                state = self._state(SOFTMAX["fast_exp"], gap.x, *weights or [self.nest.constant(1, self.dtype)])
                value = gaps_about(state, self._at_peak(gap, state))
            case _:
                return None
        for share in shares:
            value *= self._wide(share)
        return (value.apply("neg") if negated else value).value

    def _mixed(self, weights: Node, values: Node, steps: int = MOST_STEPS) -> Number | None:
        """The product with `values` of a power and its factors, or of a sum of such terms.

        A choice between a weight and 0 is no factor: it also clears the NaN of a row that is all -inf.
        """
        outside: list[Node] = []
        inside: list[Node] = []
        gates: list[Node] = []
        pending = [weights]
        for step, node in enumerate(pending):
            if step < 2 * MOST_STEPS and self._is(node, "mul"):
                pending += node.args
            elif step < 2 * MOST_STEPS and self._is(node, "div") and not self._varies(node.args[1]):
                pending += [node.args[0], self.nest.apply("div", self.nest.constant(1, self.dtype), node.args[1])]
            else:
                (outside if not self._varies(node) else inside if node in self.waiting else gates).append(node)
        if len(inside) != 1 or len(gates) > 1 or not all(gate.free <= inside[0].free for gate in gates):
            return None
        # A gate may shut out the peak, and leave only powers that are below an fp16's range.
        if gates and values.dtype is DType.F16 and self._renormalises(outside):
            return None
        if steps and not gates and self._is(inside[0], "add", "sub"):
            a, b = (self._mixed(term, values, steps // 2) for term in inside[0].args)
            value = a and b and a.apply(inside[0].op, b)
        else:
            value = self._mixed_power(inside[0], values, gates[0] if gates else self.nest.constant(1, self.dtype))
        for factor in outside:
            value = value and value * self._wide(factor)
        return value

    def _renormalises(self, factors: list[Node]) -> bool:
        """Whether they hold a sum of the row other than a softmax's total, which may scale tiny weights up again."""
        sums = (node for node in reachable(factors) if node.op == "reduce" and node.axes == self.axes)
        return any(node.kind != "max" and node.state not in ("peak", "total") for node in sums)

    def _mixed_power(self, power: Node, values: Node, gate: Node) -> Number | None:
        gap = self._gap(power.args[0]) if self._is(power, *SOFTMAX) else None
        if gap is None or not any(map(is_product, reachable([gap.x]))):
            return None
        state = self._state(SOFTMAX[power.op], gap.x, values, gate)
        return state["mixed"] * self._at_peak(gap, state).apply(power.op)

    def multiplied(self, first: Node, second: Node) -> Node | None:
        """One operand may then be rounded before it is normalised."""
        weights, values = (first, second) if first in self.waiting else (second, first)
        if weights.op != "convert" or weights.dtype.bits != 16 or values in self.waiting:
            return None
        value = self._mixed(weights.args[0], values)
        return value.value if value else None

    def corrected(self, summand: Node) -> Node | None:
        if summand not in self.waiting or not self._varies(summand):
            return None
        return self._central(summand) or self._about_peak(summand)


def in_one_pass(nest: Nest, stores: list[Node], in_pieces: Container[str]) -> list[Node]:
    """The stores, with the sums rewritten that run along any of these axes."""
    totals: set[Node] = set()

    def rewrite(node: Node) -> Node:
        summed = (node.op, node.kind) == ("reduce", "sum") and node.dtype.is_float
        if not (summed or is_product(node)) or not any(axis in in_pieces for axis in node.axes):
            return node
        own = _Sum(nest, node, totals)
        return (own.corrected(*node.args) if summed else own.multiplied(*node.args)) or node

    return nest.copy(stores, replace=rewrite)


def corrected(stage: Stage) -> Stage:
    """A sum that stays in registers is cheaper as it is."""
    in_pieces = {axis for axis, tiling in stage.plan.tilings if not tiling.resident and axis in stage.part.bound}
    if len(stage.part.accumulations) < 2 or not in_pieces:
        return stage
    return replace(stage, part=stage.part_of(in_one_pass(stage.nest, stage.stores, in_pieces)))


add_corrections = each_whole(lambda stage: [corrected(stage)])
