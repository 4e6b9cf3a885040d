"""Finds the op at which a NaN or an infinity began.

That is an op whose result is worse than all its operands: an infinity from finite numbers, or a NaN from anything else.
One that is masked away inside the graph, as many formulas of gradients intend, is let pass. An elementwise op is
judged element by element, so that a mask of infinities neither hides an overflow nor takes its blame.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from braze.dialects.ops.callees import callee
from braze.frontend.compat import internals

aten = torch.ops.aten

FINITE, INFINITY, NAN = range(3)
# Elementwise, though torch does not tag them so.
_COPIES = (aten._to_copy.default, aten.masked_fill.Tensor)


class Taint(NamedTuple):
    """`origin` is the op that made it, or `None` if it came from outside the graph or is a constant."""

    level: int = FINITE
    origin: Node | None = None


def _levels(value: Any) -> torch.Tensor:
    """Of each element."""
    value = torch.tensor(value, dtype=torch.float64) if isinstance(value, float) else value
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested
    if not is_dense or not (value.is_floating_point() or value.is_complex()):
        return torch.tensor(FINITE)
    value = value.float() if value.element_size() == 1 else value
    levels: torch.Tensor = (~value.isfinite()).to(torch.int8) + value.isnan()
    return levels


def _worst(levels: torch.Tensor) -> int:
    return int(levels.max()) if levels.numel() else FINITE


def _reaching(node: Node, values: dict[Node, Any]) -> list[torch.Tensor] | None:
    """Of an elementwise op, each operand's levels wherever it is used for a result that is not finite."""
    is_elementwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target in _COPIES
    if not is_elementwise or not all(operand in values for operand in node.all_input_nodes):
        return None
    operands = internals.tree_leaves((node.args, node.kwargs))
    given = [values[x] if isinstance(x, Node) else x for x in operands]
    bad = _levels(values[node]) != FINITE
    uses = [bad] * len(operands)
    if node.target is aten.where.self:
        uses[1:] = bad & given[0], bad & ~given[0]
    elif node.target in (aten.masked_fill.Scalar, aten.masked_fill.Tensor):
        uses[::2] = bad & ~given[1], bad & given[1]
    return [_levels(value).to(bad.device) * used for value, used in zip(given, uses, strict=True)]


def _maker(node: Node) -> Node:
    """Of one of several results, their op."""
    return node.all_input_nodes[0] if getattr(node.target, "__name__", "") == "getitem" else node


def _may_hold_anything(node: Node) -> bool:
    """Attention pads the statistics that follow its result."""
    known = callee(str(_maker(node).target))
    return known.is_unspecified or (known.is_attention and not known.is_gradient and node.args[1:] != (0,))


def _gravest(taints: list[Taint]) -> Taint:
    bad = (taint for taint in taints if taint.level != FINITE)
    return max(bad, key=lambda taint: (taint.level, taint.origin is not None), default=Taint())


class Taints:
    def __init__(self) -> None:
        self._of: dict[Node, Taint] = {}

    def add(self, node: Node, values: dict[Node, Any]) -> None:
        """In the graph's order. A node with no value is taken to pass on the worst of its operands."""
        operands = internals.tree_leaves((node.args, node.kwargs))
        given = [self._of[x] if isinstance(x, Node) else Taint(_worst(_levels(x))) for x in operands]
        if node not in values or isinstance(values[node], list | tuple):
            self._of[node] = _gravest(given)
        elif node.op != "call_function":
            self._of[node] = Taint(_worst(_levels(values[node])))
        elif _may_hold_anything(node) or (level := _worst(levels := _levels(values[node]))) == FINITE:
            self._of[node] = Taint()
        else:
            is_new = level > _gravest(given).level
            if reaching := _reaching(node, values):
                given = [taint._replace(level=_worst(seen)) for taint, seen in zip(given, reaching, strict=True)]
                is_new = bool((levels > functools.reduce(torch.maximum, reaching)).any())
            # An infinity of the graph's own that turns into a NaN is still the cause.
            origin = _gravest(given).origin
            self._of[node] = Taint(level, origin or (_maker(node) if is_new else None))

    def first(self) -> tuple[Node, str] | None:
        """The earliest op whose NaN or infinity leaves the graph, and which of the two it made."""
        leaving = (node for node in self._of if node.op == "output" or internals.mutates(node.target))
        origins = {self._of[operand].origin for node in leaving for operand in node.all_input_nodes}
        for origin in sorted(filter(None, origins)):
            made = max(self._of[node].level for node in self._of if _maker(node) is origin)
            return origin, "a NaN" if made == NAN else "an infinity"
        return None
