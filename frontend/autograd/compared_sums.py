"""Makes a sum that both graphs compute, and that the backward graph compares, give the same bits in both."""

import operator
from typing import Any, cast

import torch
from torch.fx import Graph, Node

from braze.frontend.compat import internals
from braze.frontend.fx.marks import ORDERED
from braze.frontend.fx.traced import ancestry, examples
from braze.frontend.importer.rules import RULES
from braze.frontend.importer.statistics import log_softmax_from, softmax_from, softmax_statistics

aten = torch.ops.aten

# Each gives one of the operand's elements, to the bit. The last two do where that one is far above the rest.
_EXTREMES = {aten.amax, aten.amin, aten.max, aten.min, aten.aminmax, aten.logsumexp, softmax_statistics}
# In `exp(s - s.amax())` at scores of 1e7, the last bit of an f32 is a factor of e.
_POWERS = {aten.exp, aten.exp2, softmax_from, log_softmax_from}
# The result jumps where the operands are equal, or where the only one is 0.
_STEPS = {
    *(aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.sign, aten.sgn, aten.signbit, aten.heaviside),
    *(aten.logical_not, aten.logical_and, aten.logical_or, aten.logical_xor, aten.threshold, aten.threshold_backward),
    *(aten.floor, aten.ceil, aten.trunc, aten.floor_divide),
}


def _is_step(node: Node) -> bool:
    truncates = node.target is aten._to_copy.default and not node.meta["val"].is_floating_point()
    return truncates or internals.packet(node.target) in _STEPS


def find_ties(joint: Graph) -> dict[str, set[str]]:
    """The nodes that may turn on two values being equal, as in `d <= d.amin()`, and the extremes they meet. By name."""
    extremes: dict[Node, set[str]] = {}
    ties = {}
    for node in joint.nodes:
        op, rule = internals.packet(node.target), RULES.get(node.target)
        met = set[str]().union(*(extremes.get(operand, ()) for operand in node.all_input_nodes))
        if met and (op in _POWERS or _is_step(node)):
            ties[node.name] = met
        passes_on = node.target is operator.getitem or (rule is not None and rule.cheap)
        floats = (isinstance(x, torch.Tensor) and x.is_floating_point() for x in examples(node))
        if (op in _EXTREMES or (met and passes_on)) and any(floats):
            extremes[node] = {node.name} if op in _EXTREMES else met
    return ties


def needs_bits(tie: Node, source: Node) -> bool:
    """A power needs only those of an f32. Rounding to a narrower type nearly always hides the order of a sum."""
    dtypes = (x.dtype for x in examples(source) if isinstance(x, torch.Tensor))
    return internals.packet(tie.target) not in _POWERS or torch.float32 in dtypes


def _own_steps(forward: Graph, backward: Graph) -> set[Node]:
    """The nodes of the backward graph alone that need no gradient."""
    known, steps = {node.name for node in forward.nodes}, set[Node]()
    for node in backward.nodes:
        is_own = node.op == "call_function" and node.name not in known
        if is_own and all(operand in steps or operand.name in known for operand in node.all_input_nodes):
            steps.add(node)
    return steps


def order_compared_sums(forward: Graph, backward: Graph, ties: dict[str, set[str]]) -> None:
    """A maximum's gradient looks for the value that equals it, so what is computed twice must give the same bits."""
    twins = {node.name: node for node in forward.nodes if node.op == "call_function"}
    # An extreme that is computed again, as in a checkpoint, already agrees with what it meets.
    again, steps = {node.name for node in backward.nodes if node.op == "call_function"}, _own_steps(forward, backward)
    tied = [node for node in backward.nodes if not again.issuperset(ties.get(node.name, ()))]
    pending = [(node, node) for node in backward.nodes if internals.packet(node.target) is aten.eq]
    pending += [(tie, step) for tie in tied for step in ancestry(tie, steps)]
    # Powers go last, since they stop early.
    pending.sort(key=lambda pair: internals.packet(pair[0].target) not in _POWERS)
    while pending:
        tie, node = pending.pop()
        for operand in node.all_input_nodes:
            is_twin = operand.op == "call_function" and operand.name in twins
            if is_twin and ORDERED not in operand.meta and needs_bits(tie, operand):
                operand.meta[ORDERED] = twins[operand.name].meta[ORDERED] = True
                pending.append((tie, operand))
    for node in [node for node in backward.nodes if ORDERED in node.meta]:
        if node.target in RULES and RULES[node.target].fusible and not RULES[node.target].cheap:
            _round_terms_alike(twins[node.name], node)


def _round_terms_alike(first: Node, second: Node) -> None:
    """A sum takes in a product unrounded. If the product has another use, one graph may store it and the other not."""
    term, again = (cast(Any, node.args[0]) for node in (first, second))
    example = term.meta.get("val") if isinstance(term, Node) and term.target in RULES else None
    if not isinstance(example, torch.Tensor) or not example.is_floating_point():
        return
    if term.target == again.target and len(term.users) == len(again.users) == 1 and not RULES[term.target].aliases:
        return
    for node in (first, second):
        with node.graph.inserting_before(node):
            # Adding -0 changes no value.
            rounded = node.graph.call_function(aten.add.Tensor, (node.args[0], -0.0))
        with internals.fake_mode(examples(node.args[0])):
            rounded.meta["val"] = examples(node.args[0])[0] + 0.0
        node.update_arg(0, rounded)
