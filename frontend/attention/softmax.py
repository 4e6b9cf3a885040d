"""Splits attention's softmax, so that the backward graph needs only two numbers of each row.

The functions that have rules are the targets of new nodes, and their bodies say what those mean.
"""

import math
from typing import Any, cast

import torch
from torch.fx import Node

from braze.dialects.reducers.number import LARGEST
from braze.frontend.attention.scores import LOG_SOFTMAX, SOFTMAXES, Scores
from braze.frontend.chunks.rows import example
from braze.frontend.importer.builder import Builder, Tensor
from braze.frontend.importer.rules import RULES, Rule
from braze.frontend.importer.rules.activations import quick_exp, quick_reciprocal

aten = torch.ops.aten

# Each with the place of its dimension among its arguments.
_PICKS = {
    aten.slice.Tensor: 1,
    aten.select.int: 1,
    aten.unbind.int: 1,
    aten.split.Tensor: 2,
    aten.split_with_sizes.default: 2,
}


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


RULES[peak_and_share] = Rule(_peak_and_share)
RULES[weights_from] = Rule(lambda _, x, peak, share, safe, dtype: _powers(x, peak, safe) * share, cheap=True)
RULES[logs_from] = Rule(lambda _, x, peak, share, safe, dtype: x - peak + share.apply("log"), cheap=True)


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
