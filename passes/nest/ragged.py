"""Reductions over segments, whose lengths are data.

Such a reduction runs along an axis that is as long as all the segments together, and takes its identity past the end of
its own. So any schedule is right, and a good one stops at the longest segment that a program has.
"""

from collections.abc import Iterable

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.reducers import identity
from braze.dialects.types import DType
from braze.passes.nest.nest import Nest, Node


def within_segment(nest: Nest, kind: str, element: Node, inside: Size) -> Node:
    """The element where `inside` is not negative, and elsewhere what leaves a reduction of that kind as it is."""
    element = nest.convert(element, element.dtype.wide)
    test = nest.node("test", DType.BOOL, mask=[inside])
    return nest.apply("select", test, element, nest.constant(identity(kind, element.dtype), element.dtype))


def segment_length(node: Node) -> Size | None:
    """If the node reduces a segment, how many of its elements count."""
    if node.op != "reduce" or len(node.axes) != 1 or len(node.args) != 1 or node.args[0].op != "select":
        return None
    test, _, rest = node.args[0].args
    if test.op != "test" or len(test.mask) != 1 or not test.checks or rest.op != "constant" or node.state:
        return None
    (axis,) = node.axes
    slope, last = expr.factor_out(test.mask[0], axis)
    fixed = axis not in expr.symbols(last).union(*(check.free for check in test.checks))
    neutral = node.reducer.is_plain and rest.value == identity(node.reducer.name, rest.dtype)
    return last + 1 if slope == -1 and fixed and neutral else None


def ragged_axes(nodes: Iterable[Node]) -> dict[str, Node]:
    """Each with a reduction of a segment along it."""
    return {node.axes[0]: node for node in nodes if segment_length(node) is not None}
