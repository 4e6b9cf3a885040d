"""Leaves the backward graph of attention's softmax with three numbers for each row, and no sweep to find them.

The functions that have rules are the targets of new nodes, and their bodies say what those mean.
"""

import math
from typing import Any, cast

import torch
from torch.fx import Node

from braze.dialects.reducers.number import LARGEST
from braze.frontend.attention.scores import PRODUCTS, SOFTMAXES, Scores
from braze.frontend.chunks.rows import example, same
from braze.frontend.importer.builder import Builder, Tensor
from braze.frontend.importer.rules import RULES, Rule
from braze.frontend.importer.rules.activations import quick_exp, quick_reciprocal

aten = torch.ops.aten

_COPIES = (aten.clone.default, aten._to_copy.default)
# Each with the place of its dimension among its arguments.
_PICKS = {
    aten.slice.Tensor: 1,
    aten.select.int: 1,
    aten.unbind.int: 1,
    aten.split.Tensor: 2,
    aten.split_with_sizes.default: 2,
}
_FACTORS = (aten.mul.Tensor, aten.mul.Scalar, aten.native_dropout_backward.default)


def peak_and_share(x: torch.Tensor, dim: int, safe: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """A row's maximum, and one over its sum. If `safe`, that is zero for a row that is all -inf."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    peak = x.amax(dim, keepdim=True)
    share = (x - peak).exp().sum(dim, keepdim=True).reciprocal()
    return peak, torch.where(peak == -math.inf, 0, share) if safe else share


def _peak_and_share(b: Builder, x: Tensor, dim: int, safe: bool) -> tuple[Tensor, Tensor]:
    peak = b.reduce("max", x, [x.dim(dim)])
    share = quick_reciprocal(b.reduce("sum", _powers(x, peak, safe), [x.dim(dim)]))
    return peak, peak.eq(-math.inf).where(0, share) if safe else share


def _powers(x: Tensor, peak: Tensor, safe: bool) -> Tensor:
    return quick_exp(x - (peak.apply("max", -LARGEST[peak.dtype]) if safe else peak))


def weights_from(x: torch.Tensor, peak: torch.Tensor, share: torch.Tensor, safe: bool, dtype: Any) -> torch.Tensor:
    return ((x - (peak.clamp_min(torch.finfo(peak.dtype).min) if safe else peak)).exp() * share).to(dtype).contiguous()


def softmax_gradient(
    grad: torch.Tensor, weights: torch.Tensor, grad_out: torch.Tensor, out: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """With `out = weights @ v`, a row's sum of `grad * weights` is its sum of `grad_out * out`."""
    mean = (grad_out.float() * out.float()).sum(-1).view(*grad.shape[:-1], 1)
    return (weights * (grad - mean)).to(dtype).contiguous()


def _softmax_gradient(b: Builder, grad: Tensor, weights: Tensor, grad_out: Tensor, out: Tensor, _: Any) -> Tensor:
    mean = b.reduce("sum", grad_out * out, [out.rank - 1])
    return weights * (grad - b.reshape(mean, [*grad.shape[:-1], 1]))


RULES[peak_and_share] = Rule(_peak_and_share)
RULES[weights_from] = Rule(lambda _, x, peak, share, safe, dtype: _powers(x, peak, safe) * share, cheap=True)
RULES[softmax_gradient] = Rule(_softmax_gradient)


def _stripped(node: Node, scores: Scores) -> tuple[Node | None, list[tuple[Any, ...]]]:
    """What it is made from by reshapes, casts and factors, and those factors. None if its elements change places."""
    factors, size = list[tuple[Any, ...]](), example(node).numel()
    while example(node).is_contiguous() and same([example(node).numel()], [size]):
        while node in scores.nodes and node.target in RULES and RULES[node.target].aliases:
            node = node.all_input_nodes[0]
        if not (example(node).is_contiguous() and same([example(node).numel()], [size])):
            break
        sources = [x for x in node.args if x in scores.nodes and example(x).is_floating_point()]
        if node not in scores.nodes or node.target not in (*_FACTORS, *_COPIES) or len(sources) != 1:
            return node, factors
        if node.target in _FACTORS:
            factors.append((example(node).shape, *(arg for arg in node.args if arg is not sources[0])))
        node = cast(Node, sources[0])
    return None, factors


def _is_transpose(node: Any, of: Any) -> bool:
    if node.target is aten.transpose.int:
        return node.args[0] is of and sorted(dim % example(of).dim() - example(of).dim() for dim in node.args[1:]) == [
            -2,
            -1,
        ]
    return node.target is aten.t.default and node.args[0] is of


def take_row_sums_from_results(scores: Scores) -> None:
    """Where a product takes the weights, and their gradient comes from that product alone, by the same factors."""
    sinks = {user for node in scores.nodes for user in node.users if user.target in PRODUCTS and len(user.args) == 2}
    for node in scores.find(aten._softmax_backward_data.default):
        grad, weights, dim, dtype = node.args
        assert isinstance(grad, Node) and isinstance(weights, Node)
        (source, factors), (softmax, others) = _stripped(grad, scores), _stripped(weights, scores)
        shape = example(node).shape
        if not (source and softmax) or others or dim not in (-1, len(shape) - 1):
            continue
        if source.target not in PRODUCTS or len(source.args) != 2:
            continue
        for sink in sorted(sink for sink in sinks if _is_transpose(source.args[1], sink.args[1])):
            taken, applied = _stripped(sink.all_input_nodes[0], scores)
            rows = same(example(source).shape, example(sink.args[0]).shape) and same(
                shape[-1:], example(source).shape[-1:]
            )
            if rows and taken is softmax and repr(applied) == repr(factors[::-1]):
                with scores.writing(node) as write:
                    new = write(softmax_gradient, grad, weights, source.args[0], sink, dtype)
                scores.replace(node, new)
                break


def _takes_heads(node: Node) -> bool:
    """Whether it picks whole matrices out of a batch."""
    if node.target not in _PICKS:
        return False
    rank, dim = example(node.args[0]).dim(), (*node.args, 0)[_PICKS[node.target]]
    return isinstance(dim, int) and dim % rank < rank - 2


def softmax_each_part(scores: Scores) -> None:
    """Where the weights are used only some heads at a time. Each part can then share a loop with its statistics."""
    for node in scores.find(*SOFTMAXES):
        x, dim, *settings = node.args
        if dim not in (-1, example(x).dim() - 1) or not node.users or not all(map(_takes_heads, node.users)):
            continue
        for pick in list(node.users):
            several = isinstance(pick.meta["val"], list | tuple)
            for part in list(pick.users) if several else [pick]:
                with scores.writing(part) as write:
                    picked = write(pick.target, x, *pick.args[1:])
                    picked = write.item(picked, cast(int, part.args[1])) if several else picked
                    new = write(node.target, picked, -1, *settings)
                scores.replace(part, new)
            if several:
                scores.replace(pick, node)
        scores.replace(node, cast(Node, x))


def split_softmaxes(scores: Scores) -> None:
    for node in scores.find(*SOFTMAXES):
        x, dim = node.args[:2]
        dtype, safe = example(node).dtype, node.target is aten._safe_softmax.default
        with scores.writing(node) as write:
            x = write.cast(x, dtype) if safe else x  # type: ignore[arg-type]
            both = write(peak_and_share, x, dim, safe)
            new = write(weights_from, x, write.item(both, 0), write.item(both, 1), safe, dtype)
        scores.replace(node, new)
