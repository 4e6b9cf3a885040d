"""Finds the op at which a NaN or an infinity began.

That is an op whose result is worse than all its operands: an infinity from finite numbers, or a NaN from anything else.
One that is masked away inside the graph, as many formulas of gradients intend, is let pass.
"""

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from braze.dialects.ops.callees import callee
from braze.frontend.compat import internals

FINITE, INFINITY, NAN = range(3)


class Taint(NamedTuple):
    """`origin` is the op that made it, or `None` if it came from outside the graph or is a constant."""

    level: int = FINITE
    origin: Node | None = None


def _level(value: Any) -> int:
    if isinstance(value, float):
        return NAN if math.isnan(value) else INFINITY if math.isinf(value) else FINITE
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        return FINITE
    if not (value.is_floating_point() or value.is_complex()):
        return FINITE
    value = value.float() if value.element_size() == 1 else value
    return FINITE if value.isfinite().all() else NAN if value.isnan().any() else INFINITY


def _maker(node: Node) -> Node:
    """Of one of several results, their op."""
    return node.all_input_nodes[0] if getattr(node.target, "__name__", "") == "getitem" else node


def _may_hold_anything(node: Node) -> bool:
    """Attention pads the statistics that follow its result."""
    known = callee(str(_maker(node).target))
    return known.is_unspecified or (known.is_attention and not known.is_gradient and node.args[1:] != (0,))


class Taints:
    def __init__(self) -> None:
        self._of: dict[Node, Taint] = {}

    def add(self, node: Node, values: dict[Node, Any]) -> None:
        """In the graph's order. A node with no value is taken to pass on the worst of its operands."""
        constants = (Taint(_level(leaf)) for leaf in internals.tree_leaves((node.args, node.kwargs)))
        given = [*(self._of[operand] for operand in node.all_input_nodes), *constants]
        worst = max(given, key=lambda taint: (taint.level, taint.origin is not None), default=Taint())
        if node not in values or isinstance(values[node], list | tuple):
            self._of[node] = worst
        elif node.op == "call_function" and _may_hold_anything(node):
            self._of[node] = Taint()
        elif (level := _level(values[node])) <= worst.level:
            self._of[node] = Taint(level, worst.origin if level else None)
        else:
            # An infinity of the graph's own that turns into a NaN is still the cause.
            self._of[node] = Taint(level, (worst.origin or _maker(node)) if node.op == "call_function" else None)

    def first(self) -> tuple[Node, str] | None:
        """The earliest op whose NaN or infinity leaves the graph, and which of the two it made."""
        leaving = (node for node in self._of if node.op == "output" or internals.mutates(node.target))
        origins = {self._of[operand].origin for node in leaving for operand in node.all_input_nodes}
        for origin in sorted(filter(None, origins)):
            made = max(self._of[node].level for node in self._of if _maker(node) is origin)
            return origin, "a NaN" if made == NAN else "an infinity"
        return None
