"""Writes through a view from `unfold` or `expand`, which torch traces wrongly.

It carries such a view back to its base with the formula of the gradient. For `unfold` that gives zero to each element
that is in no window. For `expand` it is `old + (new - old).sum()`, which rounds, and keeps an old NaN.
"""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from braze.frontend.compat import internals, wrappers
from braze.frontend.tracing.dynamo_nodes import is_torchs_own, name_of, only_reads

aten = torch.ops.aten

EXPANSIONS = ("expand", "expand_as", "broadcast_to", "broadcast_tensors", "meshgrid")
# After one of these, a node's example may no longer have the shape that the node made.
RESHAPES = ("squeeze_", "unsqueeze_", "resize_", "resize_as_", "as_strided_", "set_")


class MistracedError(Exception):
    """The traced graph would not do what the program does. The message describes the graph."""


def unfold_backward(windows: torch.Tensor, shape: list[int], dim: int, size: int, step: int) -> Any:
    # torch itself refuses a write through windows that overlap.
    if shape and not internals.running_derivative().startswith("Unfold") and size <= step:
        dim %= len(shape)
        if windows.shape[dim] * size != shape[dim]:
            raise MistracedError("a graph that writes through an unfold whose windows leave elements out")
        # A sum with zeros would lose the sign of a zero, and a contiguous copy the base's strides.
        return windows.movedim(-1, dim + 1).clone().reshape(shape)
    op = aten.unfold_backward.default
    return internals.get_decompositions([op])[op](windows, shape, dim, size, step)


def tensors_of(node: Node) -> list[torch.Tensor]:
    """Those whose memory can be told."""
    leaves = internals.tree_leaves(node.meta.get("example_value"))
    return [
        x for x in leaves if isinstance(x, torch.Tensor) and x.layout == torch.strided and not wrappers.is_wrapped(x)
    ]


def _written(node: Node) -> list[Node]:
    if not is_torchs_own(node) or only_reads(node) or not node.kwargs.get("inplace", True):
        return []
    return [x for x in internals.tree_leaves(node.kwargs.get("out", node.args[:1])) if isinstance(x, Node)]


def _written_expansions(module: GraphModule) -> set[Node]:
    # For each node, the expansions that it is a view of.
    sources: dict[Node, set[Node]] = {}
    found: set[Node] = set()
    for node in module.graph.nodes:
        if is_torchs_own(node) and name_of(node) in EXPANSIONS:
            sources[node] = {node}
        for operand in filter(sources.__contains__, node.all_input_nodes):
            if set(map(internals.storage_of, tensors_of(node))) & set(map(internals.storage_of, tensors_of(operand))):
                sources.setdefault(node, set()).update(sources[operand])
            if operand in _written(node) and not all(map(internals.is_unchanged, tensors_of(operand))):
                found |= sources[operand]
    return found


def replace_written_expansions(graph: GraphModule) -> None:
    """In Dynamo's graph. One that only adds dimensions of size 1 becomes an index, which torch carries back exactly."""
    for module in internals.graph_modules(graph):
        for node in _written_expansions(module):
            base, view = node.all_input_nodes[0], node.meta["example_value"]
            reshaped = any(name_of(other) in RESHAPES for other in module.graph.nodes)
            if reshaped or not isinstance(view, torch.Tensor) or view.numel() != tensors_of(base)[0].numel():
                raise MistracedError("a graph that writes through an expanded tensor")
            node.op, node.target, node.kwargs = "call_function", operator.getitem, {}
            node.args = base, (None,) * (view.dim() - tensors_of(base)[0].dim())
            module.recompile()
