"""Removes the ways in which nodes only seem to depend on other rows, on a wide tensor, or on the tangents."""

from typing import Any, cast

import torch
from torch.fx import Graph, Node

from braze.frontend.chunks.rows import RowUses, example
from braze.frontend.chunks.writer import NodeWriter
from braze.frontend.compat import internals
from braze.frontend.fx.traced import examples, is_plain
from braze.frontend.importer.rules.losses import MEAN, NO_REDUCTION

aten = torch.ops.aten

_FACTORIES: dict[Any, Any] = {
    aten.new_zeros.default: aten.zeros.default,
    aten.new_ones.default: aten.ones.default,
    aten.new_full.default: aten.full.default,
}


def split_loss(node: Node) -> None:
    """A loss for each row, and then their mean or sum. The total weight then no longer waits for the logits."""
    write = NodeWriter(node.graph, internals.fake_mode(examples(node)), node)
    x, target, weight, reduction, ignored = cast(Any, node.args)
    dtype = example(x).dtype
    wide = torch.promote_types(dtype, torch.float32)
    with node.graph.inserting_before(node):
        labels = write.cast(target, torch.int64)
        skipped = write(aten.eq.Scalar, labels, ignored)
        classes = write(aten.masked_fill.Scalar, labels, skipped, 0)
        picked = write(aten.gather.default, x, 1, write(aten.unsqueeze.default, classes, 1))
        loss, weights = (
            write(aten.neg.default, write(aten.squeeze.dim, picked, 1)),
            write(aten.logical_not.default, skipped),
        )
        if weight is not None:
            weights = write(aten.masked_fill.Scalar, write(aten.gather.default, weight, 0, classes), skipped, 0)
            loss = write(aten.mul.Tensor, loss, weights)
        loss = write(aten.masked_fill.Scalar, loss, skipped, 0)
        total = write(aten.sum.default, weights, dtype=wide)
        if reduction != NO_REDUCTION:
            loss = write(aten.sum.default, loss, dtype=wide)
            loss = write.cast(write(aten.div.Tensor, loss, total) if reduction == MEAN else loss, dtype)
        results = loss, write.cast(total, dtype)
    for item in list(node.users):
        item.replace_all_uses_with(results[cast(int, item.args[1])])
        node.graph.erase_node(item)
    node.graph.erase_node(node)


def _spread_gradient(node: Node) -> None:
    """The gradient of `split_loss`."""
    write = NodeWriter(node.graph, internals.fake_mode(examples(node)), node)
    grad, x, target, weight, reduction, ignored, total = node.args
    if reduction != NO_REDUCTION:
        with node.graph.inserting_before(node):
            grad = write(aten.div.Tensor, grad, total) if reduction == MEAN else grad
            rows = example(target).shape[0]
            grad = write(
                aten.expand.default, grad, [rows if isinstance(rows, int) else write(aten.sym_size.int, target, 0)]
            )
        node.args = grad, x, target, weight, NO_REDUCTION, ignored, total


def _split_mean(node: Node, lead: int) -> None:
    """A mean for each row, and then theirs."""
    write, (x,) = NodeWriter(node.graph, internals.fake_mode(examples(node)), node), node.all_input_nodes
    dtype = example(node).dtype
    with node.graph.inserting_before(node):
        tail, wide = list(range(lead, example(x).dim())), torch.promote_types(dtype, torch.float32)
        means = write(aten.mean.dim, write.cast(x, dtype), tail, dtype=wide)
        node.replace_all_uses_with(write.cast(write(aten.mean.default, means), dtype))
    node.graph.erase_node(node)


def split_across_rows(rows: RowUses, uses: set[Node]) -> None:
    for node in sorted(uses, reverse=True):
        if node.target is aten.nll_loss_backward.default:
            _spread_gradient(node)
        elif node.target is aten.nll_loss_forward.default:
            split_loss(node)
        elif node.target is aten.mean.default:
            _split_mean(node, rows.lead(node.args[0]))


def _made_alone(write: NodeWriter, node: Node, like: torch.Tensor) -> Node:
    settings = {"dtype": like.dtype, "device": like.device}
    if node.target in _FACTORIES:
        return write.add(_FACTORIES[node.target], node.args[1:], settings, like)
    rows, columns = (write(aten.arange.default, node.args[at], device=like.device) for at in (0, -1))
    return write.cast(write(aten.eq.Tensor, write(aten.unsqueeze.default, rows, 1), columns), like.dtype)


def make_without_models(graph: Graph) -> None:
    """`x.new_zeros()` takes only its type from `x`, and each row of an identity needs only its number."""
    for node in [node for node in graph.nodes if node.target in (*_FACTORIES, aten.eye.default, aten.eye.m)]:
        if is_plain(like := example(node)):
            with graph.inserting_before(node):
                node.replace_all_uses_with(
                    _made_alone(NodeWriter(graph, internals.fake_mode([like]), node), node, like)
                )
            graph.erase_node(node)
