"""Splits softmax and the norms into their statistics and an elementwise step, for the partitioner.

It can then save an op's input and statistics, and compute the result again. The functions here are the targets of the
new nodes: each has a rule, and its body says what it means.
"""

import operator
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch.fx import Graph, Node

from braze.frontend.importer.builder import Builder, Tensor
from braze.frontend.importer.rules import RULES, Rule, norms

aten = torch.ops.aten


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def softmax_statistics(x: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    peak = x.amax(dim, keepdim=True).to(_wide(x.dtype))
    return peak, (x - peak).exp().sum(dim, keepdim=True)


def softmax_from(x: torch.Tensor, peak: torch.Tensor, total: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return ((x - peak).exp() / total).to(dtype).contiguous()


def log_softmax_from(x: torch.Tensor, peak: torch.Tensor, total: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return (x - peak - total.log()).to(dtype).contiguous()


def log_softmax_gradient_from(grad: torch.Tensor, y: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    """`total` is the sum of `grad` along the softmax."""
    return (grad - y.to(total.dtype).exp() * total).to(grad.dtype).contiguous()


def layer_norm_from(x: torch.Tensor, mean: torch.Tensor, rstd: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
    return ((x - mean) * rstd * (1 if weight is None else weight) + (0 if bias is None else bias)).to(x.dtype)


def batch_norm_from(x: torch.Tensor, *channels: Any) -> torch.Tensor:
    spread: list[Any] = [each if each is None else each.view(-1, *[1] * (x.dim() - 2)) for each in channels]
    return layer_norm_from(x, *spread)


def _batch_norm_from(b: Builder, x: Tensor, *channels: Any) -> Tensor:
    return norms.normalize_channels(x, *(norms.per_channel(b, each, x) for each in channels))


RULES[softmax_statistics] = Rule(norms.softmax_statistics)
RULES[softmax_from] = Rule(lambda b, x, peak, total, _: norms.softmax_from(x, peak, total), cheap=True)
RULES[log_softmax_from] = Rule(lambda b, x, peak, total, _: norms.log_softmax_from(x, peak, total), cheap=True)
RULES[log_softmax_gradient_from] = Rule(lambda b, *args: norms.log_softmax_gradient_from(*args))
RULES[layer_norm_from] = Rule(lambda b, *args: norms.normalize(*args), cheap=True)
RULES[batch_norm_from] = Rule(_batch_norm_from, cheap=True)

NORM_STEPS = (layer_norm_from, batch_norm_from)

_SOFTMAXES: dict[Any, Any] = {aten._softmax.default: softmax_from, aten._log_softmax.default: log_softmax_from}

# Each norm's elementwise step, and where its weight, its bias and the flag for training are among its arguments.
_NORMS: dict[Any, tuple[Any, int, int, int | None]] = {
    aten.native_layer_norm.default: (layer_norm_from, 2, 3, None),
    aten._native_batch_norm_legit_functional.default: (batch_norm_from, 1, 2, 5),
    aten._native_batch_norm_legit.no_stats: (batch_norm_from, 1, 2, 3),
}


def _add(graph: Graph, model: Node, target: Any, args: tuple[Any, ...], example: Any) -> Node:
    node = graph.call_function(target, args)
    node.meta = {**model.meta, "val": example}
    return node


def _split_softmax(graph: Graph, node: Node) -> None:
    x, dim, _ = cast(tuple[Node, int, bool], node.args)
    result: Any = node.meta["val"]
    # Eager takes an empty tensor of any type, and it has no maximum.
    if not result.dim() or not result.is_floating_point() or any(isinstance(n, int) and not n for n in result.shape):
        return
    shape = list(result.shape)
    shape[dim] = 1
    examples = tuple(result.new_empty(shape, dtype=_wide(result.dtype)) for _ in range(2))
    with graph.inserting_before(node):
        both = _add(graph, node, softmax_statistics, (x, dim), examples)
        peak, total = (_add(graph, node, operator.getitem, (both, at), examples[at]) for at in range(2))
    node.target, node.args = _SOFTMAXES[node.target], (x, peak, total, result.dtype)


def _split_norm(graph: Graph, node: Node) -> None:
    step, weight, bias, training = _NORMS[node.target]
    examples = node.meta["val"]
    # Statistics that eager rounds would change the result.
    if examples[1].dtype != _wide(examples[0].dtype) or (training is not None and not node.args[training]):
        return
    for result in [user for user in node.users if user.args[1] == 0]:
        with graph.inserting_before(result):
            mean, rstd = (_add(graph, result, operator.getitem, (node, at), examples[at]) for at in (1, 2))
        result.target, result.args = step, (node.args[0], mean, rstd, node.args[weight], node.args[bias])
        result.meta.setdefault("original_aten", node.target)


def split_statistics(graph: Graph, among: Iterable[Node] | None = None) -> None:
    for node in list(graph.nodes if among is None else among):
        if node.target in _SOFTMAXES:
            _split_softmax(graph, node)
        elif node.target in _NORMS:
            _split_norm(graph, node)
