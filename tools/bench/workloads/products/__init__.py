"""Matrix products with work before and after them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from braze.tools.bench.work import F32, Work, Workloads, arange, labels, randn, weight

workload = Workloads()


@workload
def linear_cross_entropy_train() -> Work:
    args = randn(8192, 2048, grad=True), weight(128256, 2048, grad=True), labels(128256, 8192)
    return Work(lambda x, w, t: F.cross_entropy(F.linear(x, w).float(), t), args, train=True, streaming=False)


@workload
def contrastive_loss_train() -> Work:
    def f(a: Tensor, b: Tensor) -> Tensor:
        logits, pairs = (F.normalize(a) @ F.normalize(b).T).float() * 14, arange(len(a))
        return F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)

    return Work(f, (randn(16384, 256, grad=True), randn(16384, 256, grad=True)), train=True, streaming=False)


@workload
def nearest_code() -> Work:
    def f(x: Tensor, codes: Tensor) -> Tensor:
        return (codes.float().square().sum(1) - 2 * (x @ codes.T)).min(1).values

    return Work(f, (randn(65536, 64), randn(8192, 64)), streaming=False)


@workload
def late_interaction() -> Work:
    def f(queries: Tensor, documents: Tensor) -> Tensor:
        return torch.einsum("qid,pjd->qpij", queries, documents).amax(-1).float().sum(-1)

    return Work(f, (randn(64, 32, 128), randn(1000, 180, 128)), streaming=False)


@workload
def swiglu_mlp_infer() -> Work:
    def f(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    return Work(f, (randn(8192, 1024), weight(4096, 1024), weight(4096, 1024), weight(1024, 4096)), streaming=False)


@workload
def narrow_mlp_infer() -> Work:
    def f(x: Tensor, *ws: Tensor) -> Tensor:
        for w in ws[:-1]:
            x = F.linear(x, w).relu()
        return F.linear(x, ws[-1]).sigmoid()

    return Work(f, (randn(1 << 21, 32), weight(64, 32), weight(64, 64), weight(64, 64), weight(16, 64)))


@workload
def int8_weights_one_row() -> Work:
    def f(x: Tensor, w: Tensor, scale: Tensor) -> Tensor:
        return F.linear(x, w.to(x.dtype)) * scale

    return Work(f, (randn(1, 8192), (labels(255, 28672, 8192) - 127).to(torch.int8), randn(28672)))


@workload
def int4_groups_16_rows() -> Work:
    def f(x: Tensor, packed: Tensor, scale: Tensor) -> Tensor:
        w = torch.stack([packed & 15, packed >> 4], -1).view(28672, 64, 128).to(x.dtype) - 8
        return F.linear(x, (w * scale).flatten(1))

    return Work(f, (randn(16, 8192), labels(256, 28672, 4096).to(torch.uint8), randn(28672, 64, 1)))


@workload
def chosen_experts_few_tokens() -> Work:
    def f(x: Tensor, chosen: Tensor, share: Tensor, up: Tensor, down: Tensor) -> Tensor:
        hidden = F.silu(torch.einsum("td,tehd->teh", x, up[chosen]))
        return (torch.einsum("teh,tedh->ted", hidden, down[chosen]) * share[..., None]).sum(1)

    chosen = (arange(16) * 7 % 32).view(2, 8)
    args = randn(2, 2048), chosen, randn(2, 8), weight(32, 2048, 2048), weight(32, 2048, 2048)
    return Work(f, args, streaming=False)


@workload
def tiny_matrices() -> Work:
    def f(rotation: Tensor, scale: Tensor) -> Tensor:
        m = rotation * scale[:, None]
        return m @ m.transpose(1, 2)

    return Work(f, (randn(3000000, 3, 3, dtype=F32), randn(3000000, 3, dtype=F32)))
