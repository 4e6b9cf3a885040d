"""Attention written out by hand. `expert` is what someone who knows SDPA and flex_attention would write instead."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from braze.tools.bench.work import DEVICE, F32, Work, Workloads, arange, randn

HIDDEN = float("-inf")

workload = Workloads()


def qkv(batch: int, heads: int, length: int, width: int, groups: int = 1, grad: bool = False) -> tuple[Tensor, ...]:
    return tuple(randn(batch, heads // n, length, width, grad=grad) for n in (1, groups, groups))


def scores(q: Tensor, k: Tensor) -> Tensor:
    return q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5


def blocks(keep: Callable[..., Tensor], length: int) -> BlockMask:
    return create_block_mask(keep, None, None, length, length, device=DEVICE)


@workload
def causal_train() -> Work:
    def f(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        at = arange(q.shape[2])
        return scores(q, k).masked_fill(at[:, None] < at, HIDDEN).softmax(-1) @ v

    def expert(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    return Work(f, qkv(4, 16, 2048, 128, grad=True), train=True, streaming=False, expert=expert)


@workload
def capped_window_grouped_train() -> Work:
    def keep(b: object, h: object, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & (i - j < 1024)

    def f(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (t[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for t in (k, v))
        at = arange(q.shape[2])
        s = (50 * torch.tanh(scores(q, k) / 50)).masked_fill(~keep(0, 0, at[:, None], at), HIDDEN)
        return s.softmax(-1, dtype=F32).to(q.dtype) @ v

    mask = blocks(keep, 4096)

    def expert(q: Tensor, k: Tensor, v: Tensor) -> object:
        return flex_attention(q, k, v, lambda s, *_: 50 * torch.tanh(s / 50), mask, enable_gqa=True)

    return Work(f, qkv(1, 16, 4096, 128, groups=2, grad=True), train=True, streaming=False, expert=expert)


@workload
def alibi_infer() -> Work:
    slopes = torch.exp2(-(arange(16) + 1) / 2)

    def f(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        distance = arange(2048) - arange(2048)[:, None]
        s = (scores(q, k) + slopes[:, None, None] * distance).masked_fill(distance > 0, HIDDEN)
        return s.softmax(-1).to(q.dtype) @ v

    mask = blocks(lambda b, h, i, j: j <= i, 2048)

    def expert(q: Tensor, k: Tensor, v: Tensor) -> object:
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + slopes[h] * (j - i), mask)

    return Work(f, qkv(4, 16, 2048, 64), streaming=False, expert=expert)


@workload
def learned_bias_train() -> Work:
    def f(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return (scores(q, k) + bias).float().softmax(-1).type_as(q) @ v

    args = *qkv(32, 12, 512, 64, grad=True), randn(1, 12, 512, 512, grad=True)
    return Work(f, args, train=True, streaming=False, expert=F.scaled_dot_product_attention)


@workload
def flex_documents_train() -> Work:
    document = torch.bucketize(arange(8192), arange(12) ** 2 * 67 + 300)
    mask = blocks(lambda b, h, i, j: (j <= i) & (document[i] == document[j]), 8192)

    def f(q: Tensor, k: Tensor, v: Tensor) -> object:
        return flex_attention(q, k, v, block_mask=mask)

    return Work(f, qkv(1, 4, 8192, 128, grad=True), train=True, streaming=False)


@workload
def differential_infer() -> Work:
    def f(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        first, second = scores(q, k).softmax(-1).chunk(2, dim=1)
        return (first - 0.2 * second) @ v

    def expert(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        first, second = (
            F.scaled_dot_product_attention(a, b, v) for a, b in zip(q.chunk(2, 1), k.chunk(2, 1), strict=True)
        )
        return first - 0.2 * second

    return Work(f, (*qkv(4, 16, 2048, 64)[:2], randn(4, 8, 2048, 128)), streaming=False, expert=expert)


@workload
def gated_pair_bias_infer() -> Work:
    def f(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, pair: Tensor, padding: Tensor) -> Tensor:
        return gate.sigmoid() * ((scores(q, k) + pair + padding).softmax(-1) @ v)

    def expert(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, pair: Tensor, padding: Tensor) -> Tensor:
        return gate.sigmoid() * F.scaled_dot_product_attention(q, k, v, pair + padding)

    args = *qkv(256, 8, 384, 32), randn(256, 8, 384, 32), randn(1, 8, 384, 384), randn(256, 1, 1, 384)
    return Work(f, args, streaming=False, expert=expert)


@workload
def sigmoid_train() -> Work:
    def f(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (scores(q, k) - 7.6).sigmoid() @ v

    return Work(f, qkv(4, 16, 2048, 64, grad=True), train=True, streaming=False)


@workload
def small_windows_infer() -> Work:
    def f(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return (scores(q, k) + bias).softmax(-1) @ v

    return Work(f, (*qkv(8192, 3, 49, 32), randn(1, 3, 49, 49)), expert=F.scaled_dot_product_attention)


@workload
def one_query_long_cache() -> Work:
    def f(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
        s = scores(q.view(8, 8, 4, 128), k).masked_fill(arange(8192) >= lengths, HIDDEN)
        return (s.softmax(-1) @ v).view(q.shape)

    def expert(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, arange(8192) < lengths, enable_gqa=True)

    lengths = (8192 - 17 * arange(8)).view(8, 1, 1, 1)
    return Work(f, (randn(8, 32, 1, 128), *qkv(8, 8, 8192, 128)[:2], lengths), expert=expert)
