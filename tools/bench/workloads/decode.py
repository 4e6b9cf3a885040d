"""One token of a language model with a static cache."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from braze.tools.bench.work import BF16, DEVICE, F32, Work, Workloads, arange, labels, randn, weight
from braze.tools.bench.workloads.kernels import rms_norm, rotate

Layer = Callable[..., Tensor]

workload = Workloads()


def decoder(batch: int, layers: int, width: int, hidden: int, head: int, int8: bool = False) -> Work:
    heads, groups, length, vocabulary = width // head, 8, 1024, 128256
    held: list[Tensor] = []

    def state(tensor: Tensor) -> Tensor:
        torch._dynamo.mark_static_address(tensor)
        held.append(tensor)
        return tensor

    def linear(rows: int, columns: int) -> Layer:
        if not int8:
            w = state(weight(rows, columns))
            return lambda x: F.linear(x, w)
        w = state((labels(255, rows, columns) - 127).to(torch.int8))
        scale = state(randn(rows).sign() / (74 * columns**0.5))
        return lambda x: F.linear(x, w.to(x.dtype)) * scale

    def norm() -> Layer:
        w = state(1 + randn(width) / 8)
        return lambda x: rms_norm(x, w)

    def layer() -> Layer:
        first, second = norm(), norm()
        project, out = linear((heads + 2 * groups) * head, width), linear(width, width)
        gate, up, down = linear(hidden, width), linear(hidden, width), linear(width, hidden)
        keys, values = (state(randn(batch, groups, length, head)) for _ in range(2))

        def step(x: Tensor, at: Tensor, cos: Tensor, sin: Tensor, seen: Tensor) -> Tensor:
            q, k, v = project(first(x)).view(batch, -1, 1, head).split([heads, groups, groups], dim=1)
            keys[:, :, at], values[:, :, at] = rotate(k, cos, sin), v
            mixed = F.scaled_dot_product_attention(rotate(q, cos, sin), keys, values, seen, enable_gqa=True)
            x = x + out(mixed.reshape(batch, width))
            h = second(x)
            return x + down(F.silu(gate(h)) * up(h))

        return step

    stack, last, logits = [layer() for _ in range(layers)], norm(), linear(vocabulary, width)
    weights = sum(t.nbytes for t in held)
    table, angles = state(randn(vocabulary, width)), randn(length, head // 2, dtype=F32).repeat(1, 2)
    cos, sin = state(angles.cos().to(BF16)), state(angles.sin().to(BF16))

    def f(token: Tensor, at: Tensor) -> Tensor:
        x, seen = table[token], (arange(length) <= at).view(1, 1, 1, length)
        for step in stack:
            x = step(x, at, cos[at], sin[at], seen)
        return logits(last(x))

    return Work(f, (labels(vocabulary, batch), arange(1) + 1000), weights=weights)


@workload
def llama_1b() -> Work:
    return decoder(1, layers=16, width=2048, hidden=8192, head=64)


@workload
def llama_1b_batch16() -> Work:
    return decoder(16, layers=16, width=2048, hidden=8192, head=64)


@workload
def llama_1b_int8() -> Work:
    return decoder(1, layers=16, width=2048, hidden=8192, head=64, int8=True)


@workload
def llama_8b_quarter() -> Work:
    return decoder(1, layers=8, width=4096, hidden=14336, head=128)


def _sizes(layers: int, width: int, hidden: int, heads: int, groups: int, head: int, vocabulary: int) -> dict[str, int]:
    names = (
        "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim vocab_size"
    )
    return dict(zip(names.split(), (layers, width, hidden, heads, groups, head, vocabulary), strict=True))


# Llama 3.2 1B, Qwen3 1.7B and Gemma 2 2B.
FAMILIES = {
    "llama": _sizes(16, 2048, 8192, 32, 8, 64, 128256),
    "qwen3": _sizes(28, 2048, 6144, 16, 8, 128, 151936),
    "gemma2": _sizes(26, 2304, 9216, 8, 4, 256, 256000),
}


def from_transformers(family: str, batch: int, **changes: Any) -> Work:
    """The 1001st token. Each call takes it back, so that the cache never fills."""
    from transformers import AutoConfig, AutoModelForCausalLM, StaticCache

    config = AutoConfig.for_model(family, tie_word_embeddings=True, **FAMILIES[family] | changes)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=BF16).eval().requires_grad_(False)
    cache, filled = StaticCache(config, max_cache_len=1024), 1000
    past = [[randn(batch, config.num_key_value_heads, filled, config.head_dim) for _ in range(2)] for _ in cache.layers]
    for at, (keys, values) in enumerate(past):
        cache.update(keys, values, at)

    def f(token: Tensor, at: Tensor) -> Tensor:
        logits: Tensor = model(token, None, at, cache).logits
        for layer in cache.layers:
            layer.cumulative_length.sub_(1)
            if layer.is_sliding:
                layer.cumulative_length_int -= 1
        return logits

    weights = sum(t.nbytes for t in (*model.parameters(), *(t for pair in past for t in pair)))
    return Work(f, (labels(config.vocab_size, batch, 1), (arange(1) + filled).repeat(batch, 1)), weights=weights)


for _family in FAMILIES:
    workload[f"transformers_{_family}"] = functools.partial(from_transformers, _family, 1)
    workload[f"transformers_{_family}_batch8"] = functools.partial(from_transformers, _family, 8)
