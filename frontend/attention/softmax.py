"""Leaves the backward graph of attention's softmax with three numbers for each row, and no sweep to find them.

The functions that have rules are the targets of new nodes, and their bodies say what those mean.
"""

import itertools
import math
from typing import Any, cast

import torch
from torch.fx import Node

from braze.dialects.reducers.number import LARGEST
from braze.frontend.attention.product import NARROW, is_tf32
from braze.frontend.attention.scores import LOG_SOFTMAX, PRODUCTS, SOFTMAXES, Scores
from braze.frontend.chunks.rows import example, same
from braze.frontend.compat import internals
from braze.frontend.fx.marks import UNSAVED_IN_EAGER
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


def logs_from(x: torch.Tensor, peak: torch.Tensor, share: torch.Tensor, _: bool, dtype: Any) -> torch.Tensor:
    return (x - peak + share.log()).to(dtype).contiguous()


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
RULES[logs_from] = Rule(lambda _, x, peak, share, safe, dtype: x - peak + share.apply("log"), cheap=True)
RULES[softmax_gradient] = Rule(_softmax_gradient)


def _is_in_order(x: torch.Tensor) -> bool:
    strides = [
        internals.size_hint(step) for step, size in zip(x.stride(), x.shape, strict=True) if not same([size], [1])
    ]
    return all(slower > faster for slower, faster in itertools.pairwise([*strides, 0]))


def _ends_of_row(node: Node) -> tuple[Any, ...] | None:
    """If it cuts the ends off each row, as for a sink, or is the gradient of that."""
    if node.target not in (aten.slice.Tensor, aten.slice_backward.default):
        return None
    dim, *ends = (*node.args, 1)[1 + (node.target is not aten.slice.Tensor) :][:4]
    return tuple(ends) if dim in (-1, example(node).dim() - 1) and len(ends) == 3 else None


def _stripped(node: Node, scores: Scores) -> tuple[Node | None, list[tuple[Any, ...]]]:
    """What it is made from by reshapes, casts and factors, and those factors. None if its elements change places."""
    factors = list[tuple[Any, ...]]()
    while True:
        view = example(node)
        while node in scores.nodes and node.target in RULES and RULES[node.target].aliases and not _ends_of_row(node):
            node = node.all_input_nodes[0]
        if not (_is_in_order(view) and _is_in_order(example(node)) and same([view.numel()], [example(node).numel()])):
            return None, factors
        sources = [x for x in node.args if x in scores.nodes and example(x).is_floating_point()]
        ends = _ends_of_row(node)
        if node not in scores.nodes or len(sources) != 1 or not (ends or node.target in (*_FACTORS, *_COPIES)):
            return node, factors
        if not ends and not same(example(sources[0]).shape, example(node).shape):
            return None, factors
        if node.target not in _COPIES:
            factors.append(ends or (example(node).shape, *(arg for arg in node.args if arg is not sources[0])))
        node = cast(Node, sources[0])


def _is_transpose(node: Any, of: Any) -> bool:
    if node.target not in (aten.t.default, aten.transpose.int) or node.args[0] is not of:
        return False
    return example(of).dim() == 2 or {dim % 3 for dim in node.args[1:]} == {1, 2}


def _sink_of(gradient: Node, scores: Scores) -> tuple[Node, Node] | None:
    """The product that takes the weights, and the one that is their whole gradient, if both are by the same factors."""
    grad, weights, dim, _ = cast(tuple[Node, Node, int, Any], gradient.args)
    (source, factors), (softmax, others) = _stripped(grad, scores), _stripped(weights, scores)
    rows = example(gradient).shape[:-1]
    if not (source and softmax) or others or dim not in (-1, len(rows)) or source.target not in PRODUCTS:
        return None
    for sink in sorted({user for node in scores.nodes for user in node.users if user.target in PRODUCTS}):
        if len(sink.args) == len(source.args) == 2 and _is_transpose(source.args[1], sink.args[1]):
            taken, applied = _stripped(sink.all_input_nodes[0], scores)
            fits = same([math.prod(rows)], [math.prod(example(sink).shape[:-1])])
            fits = fits and same(example(source).shape, example(sink.args[0]).shape)
            if fits and taken is softmax and repr(applied) == repr(factors[::-1]):
                return sink, source
    return None


def take_row_sums_from_results(scores: Scores) -> None:
    """Not at full precision. Summed from the gradient itself, its errors largely cancel, and in eager they do."""
    for node in scores.find(aten._softmax_backward_data.default):
        if (found := _sink_of(node, scores)) and (example(found[0]).dtype in NARROW or is_tf32(example(found[0]))):
            (sink, source), (grad, weights, _, dtype) = found, node.args
            sink.meta[UNSAVED_IN_EAGER] = True
            with scores.writing(node) as write:
                new = write(softmax_gradient, grad, weights, source.args[0], sink, dtype)
            scores.replace(node, new)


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
    for node in scores.find(*SOFTMAXES, LOG_SOFTMAX):
        x, dim = node.args[:2]
        dtype, safe = example(node).dtype, node.target is aten._safe_softmax.default
        with scores.writing(node) as write:
            x = write.cast(x, dtype) if safe else x  # type: ignore[arg-type]
            both = write(peak_and_share, x, dim, safe)
            finish = logs_from if node.target is LOG_SOFTMAX else weights_from
            new = write(finish, x, write.item(both, 0), write.item(both, 1), safe, dtype)
        scores.replace(node, new)
