"""Finds the part of an axis that a sweep must visit, and the part in which it needs no mask.

Both come from `known` nodes, whose condition says that the axis lies between two numbers, or in a listed block.
"""

import math
import operator
from collections.abc import Callable, Collection, Container
from typing import NamedTuple

from braze.dialects.algebra import expr
from braze.passes.nest.listing import tested_word
from braze.passes.nest.nest import Node, reachable

INF = math.inf

# What an op makes of constants.
_FOLDED: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": lambda a, b: a / b if b else math.nan,
    "convert": lambda x: x if x in (0, INF, -INF) else math.nan,
    "fast_recip": lambda x: 0 if math.isinf(x) else math.nan,
    "tanh": lambda x: 0 if x == 0 else math.nan,
    **dict.fromkeys(("exp", "exp2", "fast_exp"), lambda x: {-INF: 0, INF: INF}.get(x, math.nan)),
}


class Range(NamedTuple):
    """`condition` holds from `first` up to `end`, or with `outside` everywhere else."""

    condition: Node
    first: Node
    end: Node
    outside: bool


class Listing(NamedTuple):
    """`condition` holds in the blocks whose bit is set in `word`, or with `outside` in all others."""

    condition: Node
    word: Node
    outside: bool


class Ranges(NamedTuple):
    """Outside `live`, no reduction takes anything. Inside all of `plain`, their `known` nodes take the shorter way.

    `visited` and `unmasked` say the same of listed blocks.
    """

    live: Range | None
    plain: list[Range]
    visited: list[Listing]
    unmasked: list[Listing]


def _listing(condition: Node, axis: str) -> Listing | None:
    outside = condition.op == "not"
    word = tested_word(condition.args[0] if outside else condition, axis)
    return Listing(condition, word, outside) if word else None


def _range(condition: Node, axis: str) -> Range | None:
    outside = condition.op == "not"
    both = condition.args[0] if outside else condition
    if both.op != "and" or [side.op for side in both.args] != ["ge", "lt"]:
        return None
    (place, first), (again, end) = (side.args for side in both.args)
    along = place is again and place.op == "index" and place.index == expr.symbol(axis)
    return Range(condition, first, end, outside) if along and axis not in first.free | end.free else None


def _fold(node: Node, args: list[float]) -> float:
    """NaN stands for any finite number."""
    given = [arg for arg in args if not math.isnan(arg)]
    if node.op == "constant":
        return node.value
    if node.op == "select":
        return args[1] if args[1] == args[2] else math.nan
    if node.op == "fma":
        return args[2] if 0 in args[:2] else math.nan
    if not node.dtype.is_float or not given:
        return math.nan
    if len(given) == len(args):
        return _FOLDED[node.op](*args) if node.op in _FOLDED else math.nan
    if node.op in ("add", "sub") and math.isinf(given[0]):
        return _FOLDED[node.op](*(0 if math.isnan(arg) else arg for arg in args))
    return 0 if (node.op == "mul" and 0 in args) or (node.op == "div" and args[0] == 0) else math.nan


def _take_nothing(reductions: Collection[Node], nodes: list[Node], condition: Node) -> bool:
    values: dict[Node, float] = {}
    for node in nodes:
        args = [values.get(arg, math.nan) for arg in node.args]
        values[node] = args[1 if node.args[0] is condition else 2] if node.op == "known" else _fold(node, args)

    def is_idle(node: Node) -> bool:
        args, state = [values.get(arg) for arg in node.args], node.reducer.states.get(node.state)
        if node.reducer.multiplies:
            return 0 in args
        return state is not None and args[0] == (state.empty(node.dtype) if node.reducer.is_plain else state.ignores)

    return all(map(is_idle, reductions))


def ranges_of(reductions: Collection[Node], axis: str, inner: Container[str]) -> Ranges:
    """For a loop over `axis` that serves only these reductions. A bound cannot vary along the `inner` loops."""
    nodes = reachable((arg for node in reductions for arg in node.args), stop=lambda node: node.op == "reduce")
    conditions = dict.fromkeys(node.args[0] for node in nodes if node.op == "known")
    found = [own for condition in conditions if (own := _range(condition, axis))]
    found = [own for own in found if not any(name in inner for name in own.first.free | own.end.free)]
    live = next((own for own in found if own.outside and _take_nothing(reductions, nodes, own.condition)), None)
    listed = [listing for condition in conditions if (listing := _listing(condition, axis))]
    listed = [own for own in listed if not any(name in inner for name in own.word.free)]
    visited = [own for own in listed if own.outside and _take_nothing(reductions, nodes, own.condition)]
    return Ranges(live, [own for own in found if not own.outside], visited, [own for own in listed if not own.outside])


def lengthens(live: Range, rows: str) -> bool:
    """Whether later rows are likely to see more. Queries do, and keys are seen by fewer."""
    if loads := [node for node in reachable([live.end]) if node.op == "load" and rows in node.free]:
        return loads[0].tensor.tensor.shape[-1:] == (1,)
    return rows in live.end.free


def computed(stores: list[Node]) -> set[Node]:
    """The nodes that make code: all but `known` and its conditions."""
    nodes = reachable(stores)
    needed = set(stores)
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.args[2:] if node.op == "known" else node.inputs, (peer for _, peer in node.peers))
    return {node for node in needed if node.op != "known"}
