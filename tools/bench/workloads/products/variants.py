"""More formats of weights, and more losses over pairs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from braze.tools.bench.work import BF16, F32, Work, Workloads, arange, labels, randn

workload = Workloads()

FP8 = torch.float8_e4m3fn


def nibbles(words: Tensor, dim: int) -> Tensor:
    return ((words.movedim(dim, -1)[..., None] >> 4 * arange(8).int()) & 15).flatten(-2).movedim(-1, dim)


@workload
def reordered_groups_8_rows() -> Work:
    """GPTQ's format, in which an index gives each input its group."""

    def f(x: Tensor, words: Tensor, zeros: Tensor, scales: Tensor, groups: Tensor) -> Tensor:
        return x @ ((nibbles(words, 0) - nibbles(zeros, 1)[groups]).to(x.dtype) * scales[groups])

    words, zeros = labels(1 << 31, 512, 14336).int(), labels(1 << 31, 32, 1792).int()
    return Work(f, (randn(8, 4096), words, zeros, randn(32, 14336), labels(32, 4096)))


@workload
def fp8_mlp_4_rows() -> Work:
    def layer(x: Tensor, w: Tensor, scale: Tensor) -> Tensor:
        own = x.abs().amax().float() / 448
        return torch._scaled_mm((x / own).to(FP8), w.T, own, scale, out_dtype=BF16)

    def f(x: Tensor, up: Tensor, down: Tensor, scale: Tensor) -> Tensor:
        return x + layer(F.gelu(layer(x, up, scale)), down, scale)

    return Work(f, (randn(4, 4096), randn(14336, 4096).to(FP8), randn(4096, 14336).to(FP8), randn(dtype=F32).exp()))


@workload
def queue_of_negatives_train() -> Work:
    def f(queries: Tensor, keys: Tensor, queue: Tensor) -> Tensor:
        queries, keys = F.normalize(queries), F.normalize(keys)
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ queue], 1).float() / 0.2
        return -logits.log_softmax(1)[:, 0].mean()

    return Work(f, (randn(4096, 64, grad=True), randn(4096, 64), randn(64, 65536) / 8), True, streaming=False)


@workload
def image_text_pairs_train() -> Work:
    def f(images: Tensor, texts: Tensor) -> Tensor:
        logits = (F.normalize(images) @ F.normalize(texts).T).float() * 14
        return (logits.logsumexp(0) + logits.logsumexp(1) - 2 * logits.diagonal()).mean()

    return Work(f, (randn(32768, 512, grad=True), randn(32768, 512, grad=True)), True, streaming=False)
