"""What `flex_attention` and its gradient compute, in plain torch.

These follow eager, except that they also read a `BlockMask`'s lists. Scores are at least f32 from the start, and the
log-sum and the maximum are in base 2.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from braze.frontend.attention.product import is_unstored, scores_of
from braze.frontend.compat import flex_adapter
from braze.frontend.importer.rules import RULES, Rule, activations
from braze.runtime.host.wide_product import wide_bmm
from braze.runtime.options import Options

Mod = Callable[..., Any]

LN2 = math.log(2)

# The exponential that a softmax uses, as an op that tracing keeps.
torch.library.define("braze::quick_exp", "(Tensor x) -> Tensor")
torch.library.impl("braze::quick_exp", "default", torch.exp)
quick_exp = torch.ops.braze.quick_exp.default
RULES[quick_exp] = Rule(lambda _, x: activations.quick_exp(x))


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


class SharedKeys:
    """Queries that share keys, in a group of heads or across the batch, are more rows of one matrix."""

    def __init__(self, query: Tensor, key: Tensor, options: Options) -> None:
        self.is_unstored = is_unstored(query, key.mT, options)
        (self.batch, self.heads, self.length), (key_batch, key_heads) = query.shape[:3], key.shape[:2]
        self.matrices, self.across_batch = key_batch * key_heads, bool(key_batch != self.batch)
        self.sharing = (self.batch if self.across_batch else 1, self.heads // key_heads * self.length)

    def fold(self, x: Tensor) -> Tensor:
        """From batch x heads x length x any."""
        if self.across_batch:
            x = x.reshape(self.batch, self.matrices, self.sharing[1], x.shape[-1]).transpose(0, 1)
        return x.reshape(self.matrices, math.prod(self.sharing), x.shape[-1])

    def unfold(self, x: Tensor) -> Tensor:
        if self.across_batch:
            x = x.unflatten(1, self.sharing).transpose(0, 1)
        return x.reshape(self.batch, self.heads, self.length, x.shape[-1])

    def scores(self, x: Tensor, keys: Tensor) -> Tensor:
        """`x @ keys.mT`, in at least f32."""
        multiply = scores_of if self.is_unstored else wide_bmm if x.element_size() == 2 else torch.bmm
        return self.unfold(multiply(self.fold(x), keys.mT.flatten(0, 1)))

    def per_query(self, weights: Tensor, keys: Tensor) -> Tensor:
        """`weights @ keys`."""
        return self.unfold(torch.bmm(self.fold(weights), keys.flatten(0, 1)))

    def per_key(self, weights: Tensor, x: Tensor) -> Tensor:
        """`weights.mT @ x`, summed over the queries that share a key."""
        return torch.bmm(self.fold(weights).mT, self.fold(x))


def _at_each_score(mod: Mod, like: Tensor, *tensors: Tensor, out_dims: Any = 0) -> Any:
    """`mod` takes a score's batch, head, row and column, and then its element of each tensor."""
    for dim in reversed(range(4)):
        in_dims = [0 if other == dim else None for other in range(4)] + [0] * len(tensors)
        mod = torch.vmap(mod, tuple(in_dims), out_dims)
    return mod(*(torch.arange(size, device=like.device) for size in like.shape), *tensors)


def _is_listed(scores: Tensor, lists: Sequence[Tensor], block: tuple[int, int]) -> Tensor:
    """Whether a score's block is among the first `counts` of the `columns` in its row of blocks."""
    (counts, columns), (rows, length) = lists, scores.shape[2:]
    blocks, places = (torch.arange(n, device=scores.device) for n in (-(-length // block[1]), columns.shape[-1]))
    table = ((columns[..., None, :] == blocks[:, None]) & (places < counts[..., None, None])).any(-1)
    table = table[(None,) * (4 - table.dim())]
    for dim, count in enumerate(scores.shape[:2]):
        # A mask that was made for another number of batches or heads is cut short, or repeated.
        if table.shape[dim] != 1 and table.shape[dim] != count:
            table = table.index_select(dim, torch.arange(count, device=scores.device) % table.shape[dim])
    table = table[..., None, :, None].expand(*table.shape[:-1], block[0], -1, block[1])
    return table.flatten(-2).flatten(-3, -2).narrow(-2, 0, rows).narrow(-1, 0, length)


def _visible(scores: Tensor, block_mask: Sequence[Any], captured: Sequence[Any]) -> Tensor:
    mask = flex_adapter.MaskParts.of(block_mask)
    visible: Tensor = _at_each_score(lambda *place: mask.mask_mod(*place, *captured), scores)
    if mask.partial:
        visible = visible & _is_listed(scores, mask.partial, mask.block)
    return visible | _is_listed(scores, mask.full, mask.block) if mask.full else visible


def _modified(scores: Tensor, visible: Tensor, score_mod: Mod, captured: Sequence[Any]) -> Tensor:
    changed = _at_each_score(lambda b, h, i, j, score: score_mod(score, b, h, i, j, *captured), scores, scores)
    return torch.where(visible, changed.to(scores.dtype), -math.inf)


def _softmax(scores: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Weights of at most 1, and for each row one over their sum, the log-sum and the maximum."""
    peak, limits = scores.amax(-1, keepdim=True), torch.finfo(scores.dtype)
    # The two limits give a row with no visible key weights of zero, and a result of zero.
    weights = quick_exp(scores - peak.clamp_min(limits.min))
    total = weights.sum(-1, keepdim=True)
    log_sum = torch.where(peak == math.inf, peak, peak + total.log())
    return weights, total.clamp_min(limits.tiny).reciprocal(), log_sum, peak


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod,
    block_mask: Sequence[Any],
    scale: float,
    _kernel_options: Any,
    score_captured: Sequence[Any] = (),
    mask_captured: Sequence[Any] = (),
    *,
    options: Options,
) -> tuple[Tensor, Tensor, Tensor]:
    shared = SharedKeys(query, key, options)
    scores = shared.scores(query, key) * scale
    scores = _modified(scores, _visible(scores, block_mask, mask_captured), score_mod, score_captured)
    weights, share, log_sum, peak = _softmax(scores)
    out = shared.per_query((weights * share).to(value.dtype), value)
    return out, log_sum.squeeze(-1) / LN2, peak.squeeze(-1) / LN2


def attend_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    log_sum: Tensor,
    grad_out: Tensor | None,
    grad_log_sum: Tensor | None,
    score_mod: Mod,
    joint: Mod,
    block_mask: Sequence[Any],
    scale: float,
    _kernel_options: Any,
    score_captured: Sequence[Any] = (),
    mask_captured: Sequence[Any] = (),
    *,
    options: Options,
) -> tuple[Tensor, Tensor, Tensor, list[Tensor | None]]:
    shared = SharedKeys(query, key, options)
    scores = shared.scores(query, key) * scale
    visible = _visible(scores, block_mask, mask_captured)
    modified = _modified(scores, visible, score_mod, score_captured)
    # torch traces the log-sum as f32, which is too coarse for f64.
    origin = log_sum.unsqueeze(-1) * LN2 if log_sum.dtype == scores.dtype else _softmax(modified)[2]
    weights = quick_exp(modified - origin.clamp_min(torch.finfo(origin.dtype).min))

    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    # A row's mean of the weights' gradients, under those weights, follows from the saved result.
    mean = (_wide(out) * _wide(grad_out)).sum(-1)
    mean = mean if grad_log_sum is None else mean - grad_log_sum / LN2
    grad_modified = weights * (shared.scores(grad_out, value) - mean.unsqueeze(-1))

    def pull_back(b: Tensor, h: Tensor, i: Tensor, j: Tensor, score: Tensor, grad: Tensor) -> Any:
        grad_score, _, _, _, _, *others = joint(score, b, h, i, j, grad, *score_captured)
        return grad_score, {at: other for at, other in enumerate(others) if other is not None}

    grad_scores, found = _at_each_score(pull_back, scores, scores, grad_modified, out_dims=(0, None))
    grad_scores = torch.where(visible, _wide(grad_scores) * scale, 0).to(query.dtype)
    return (
        shared.per_query(grad_scores, key),
        shared.per_key(grad_scores, query).view(key.shape),
        shared.per_key(weights.to(query.dtype), grad_out).view(value.shape),
        [found.get(at) for at in range(len(score_captured))],
    )


def sum_into(shape: Sequence[int], indices: Sequence[Tensor], values: Tensor) -> Tensor:
    """Add each value at its index. Along a dimension where no index changes, an ordinary sum comes first."""
    sums = _wide(values)
    if steady := [dim for dim in range(values.dim()) if all(index.stride(dim) == 0 for index in indices)]:
        sums = sums.sum(steady, keepdim=True)
        first = tuple(slice(1) if dim in steady else slice(None) for dim in range(values.dim()))
        indices = [index[first] for index in indices]
    total = sums.new_zeros(shape).index_put(tuple(indices), sums, accumulate=True) if indices else sums.view(shape)
    return total.to(values.dtype)
