"""More spellings and shapes of attention, SDPA's among them, and one variant at three lengths."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from braze.tools.bench.work import BF16, Work, Workloads, arange, labels, randn
from braze.tools.bench.workloads.attention import HIDDEN, blocks, qkv, scores

workload = Workloads()


def causal(length: int) -> Tensor:
    return arange(length)[:, None] >= arange(length)


@workload
def sdpa_padded_train() -> Work:
    padding = arange(512) < 128 + labels(384, 32, 1, 1, 1)
    return Work(F.scaled_dot_product_attention, (*qkv(32, 12, 512, 64, grad=True), padding), True, streaming=False)


@workload
def sdpa_stored_causal_train() -> Work:
    mask = causal(2048) & (arange(2048) < 2048 - 100 * arange(4).view(4, 1, 1, 1))
    return Work(F.scaled_dot_product_attention, (*qkv(4, 16, 2048, 128, grad=True), mask), True, streaming=False)


@workload
def sdpa_bias_infer() -> Work:
    return Work(F.scaled_dot_product_attention, (*qkv(16, 16, 1024, 64), randn(1, 16, 1024, 1024)), streaming=False)


@workload
def sdpa_short_infer() -> Work:
    return Work(F.scaled_dot_product_attention, qkv(4096, 4, 49, 32))


def one_query(batch: int, groups: int, keys: int, width: int) -> Work:
    def f(q: Tensor, k: Tensor, v: Tensor, at: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, (arange(keys) <= at).view(1, 1, 1, keys), enable_gqa=True)

    return Work(f, (randn(batch, 32, 1, width), *qkv(batch, 32 // groups, keys, width)[:2], arange(1) + keys - 24))


workload["sdpa_one_query"] = functools.partial(one_query, 16, 1, 4096, 128)
workload["sdpa_one_query_grouped"] = functools.partial(one_query, 1, 4, 1024, 64)


@workload
def dropout_train() -> Work:
    def f(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.dropout(scores(q, k).masked_fill(~causal(1024), HIDDEN).softmax(-1), 0.1) @ v

    expert = functools.partial(F.scaled_dot_product_attention, dropout_p=0.1, is_causal=True)
    return Work(f, qkv(8, 12, 1024, 64, grad=True), True, random=True, streaming=False, expert=expert)


@workload
def decay_train() -> Work:
    rates = torch.exp2(-5 - arange(8)).view(8, 1, 1)

    def f(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        distance = arange(2048)[:, None] - arange(2048)
        return (scores(q, k) * (-rates * distance.abs()).exp()).tril().to(BF16) @ v

    return Work(f, qkv(4, 8, 2048, 128, grad=True), True, streaming=False)


@workload
def sinks_infer() -> Work:
    def f(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
        s = scores(q, k).masked_fill(~causal(2048), HIDDEN)
        return torch.cat([s, sinks.expand(4, -1, 2048, 1)], -1).softmax(-1)[..., :-1] @ v

    return Work(f, (*qkv(4, 16, 2048, 64), randn(1, 16, 1, 1)), streaming=False)


@workload
def packed_einsum_train() -> Work:
    def f(packed: Tensor) -> Tensor:
        q, k, v = packed.unflatten(-1, (3, 16, 80)).unbind(2)
        weights = torch.einsum("bihd,bjhd->bhij", q * 80**-0.5, k).softmax(-1)
        return torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2)

    def expert(packed: Tensor) -> Tensor:
        q, k, v = packed.unflatten(-1, (3, 16, 80)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)

    return Work(f, (randn(16, 730, 3 * 16 * 80, grad=True),), True, streaming=False, expert=expert)


@workload
def first_keys_and_window_train() -> Work:
    def keep(i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & ((j < 4) | (i - j < 512))

    def f(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scores(q, k).masked_fill(~keep(arange(8192)[:, None], arange(8192)), HIDDEN).softmax(-1) @ v

    expert = functools.partial(flex_attention, block_mask=blocks(lambda b, h, i, j: keep(i, j), 8192))
    return Work(f, qkv(1, 8, 8192, 64, grad=True), True, streaming=False, expert=expert)


@workload
def image_neighbours_infer() -> Work:
    def keep(i: Tensor, j: Tensor) -> Tensor:
        return ((i // 256 - j // 256).abs() <= 3) & ((i % 256 - j % 256).abs() <= 3)

    def f(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scores(q, k).masked_fill(~keep(arange(8192)[:, None], arange(8192)), HIDDEN).softmax(-1) @ v

    expert = functools.partial(flex_attention, block_mask=blocks(lambda b, h, i, j: keep(i, j), 8192))
    return Work(f, qkv(2, 8, 8192, 64), streaming=False, expert=expert)


@workload
def flex_chosen_blocks_train() -> Work:
    """Each head has its own eight blocks of keys, for each block of queries."""
    chosen = randn(1, 8, 64, 64).argsort(-1).int()
    mask = BlockMask.from_kv_blocks(torch.full_like(chosen[..., 0], 8), chosen)
    f = functools.partial(flex_attention, block_mask=mask, enable_gqa=True)
    # Eager reads no lists, so its values are not comparable.
    return Work(f, qkv(1, 8, 8192, 128, groups=2, grad=True), True, random=True, streaming=False)


def window_train(length: int) -> Work:
    def f(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        distance = arange(length)[:, None] - arange(length)
        return scores(q, k).masked_fill((distance < 0) | (distance >= 512), HIDDEN).softmax(-1) @ v

    return Work(f, qkv(1, 2, length, 64, grad=True), True, streaming=False)


workload.update({f"window_train_{n}k": functools.partial(window_train, 1024 * n) for n in (2, 8, 32)})
