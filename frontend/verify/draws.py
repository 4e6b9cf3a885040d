"""Eager cannot repeat a fused random draw. So the program stores each, and eager goes on from what was drawn."""

import operator
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from braze.frontend.fx.call_kinds import draws_random

aten = torch.ops.aten


def separate_masks(graph: Graph) -> None:
    """Make the result of each dropout a product with its mask, which is how its rule computes it."""
    for node in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        x, p, train = node.args
        if train is False or not isinstance(p, int | float):
            continue
        for result in [user for user in node.users if user.args[1] == 0]:
            with graph.inserting_before(result):
                mask = graph.call_function(operator.getitem, (node, 1))
            mask.meta = {**result.meta, "val": node.meta["val"][1]}
            result.target, result.args = aten.native_dropout_backward.default, (x, mask, 1 / (1 - p) if p < 1 else 0.0)


def is_drawn(node: Node) -> bool:
    return draws_random((node.all_input_nodes[0] if node.target is operator.getitem else node).target)


def around_draws(graph: Graph) -> Iterator[Node]:
    """Each draw, and the operands that shape its distribution, which no later value would check."""
    for node in filter(is_drawn, graph.nodes):
        yield node
        if node.target is not aten.native_dropout.default:
            yield from node.all_input_nodes
