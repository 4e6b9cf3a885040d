"""Models beyond dense transformers: experts, state spaces, recommenders, graphs and signals."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch._higher_order_ops import associative_scan

from braze.tools.bench.work import BF16, DEVICE, F32, Work, Workloads, labels, randn

workload = Workloads()


def _work(model: nn.Module, *args: Any, train: bool, dtype: torch.dtype = BF16) -> Work:
    model = model.to(DEVICE, dtype).train(train).requires_grad_(train)
    return Work(model, args, train=train, streaming=False, params=tuple(model.parameters()) * train)


def _language(name: str, batch: int, length: int, train: bool, **settings: Any) -> Work:
    """With no head."""
    settings = {"num_hidden_layers": 2, "vocab_size": 8192, "use_cache": False} | settings
    kind = getattr(transformers, name)
    with torch.device(DEVICE):
        model = kind(kind.config_class(**settings))
    work = _work(model, labels(8192, batch, length), train=train)
    work.fn = lambda ids: model(ids).last_hidden_state
    return work


@workload
def mixtral_train() -> Work:
    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2}
    return _language("MixtralModel", 4, 1024, True, **sizes)


@workload
def qwen3_moe_infer_short() -> Work:
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 384, "num_attention_heads": 8, "num_key_value_heads": 2}
    return _language("Qwen3MoeModel", 1, 128, False, num_experts=64, num_experts_per_tok=8, **sizes)


@workload
def mamba_train() -> Work:
    """Short, since its scan may be a loop in Python."""
    return _language("MambaModel", 16, 64, True, hidden_size=768, num_hidden_layers=1)


def _in_turn(earlier: Any, later: Any) -> tuple[Tensor, Tensor]:
    return earlier[0] * later[0], later[0] * earlier[1] + later[1]


@workload
def selective_scan() -> Work:
    def f(x: Tensor, step: Tensor, gate: Tensor, into: Tensor, out: Tensor, rate: Tensor) -> Tensor:
        step = F.softplus(step.float())[..., None]
        terms = (step * -rate.exp()).exp(), step * x[..., None] * into[:, :, None]
        _, states = associative_scan(_in_turn, terms, 1, combine_mode="pointwise" if x.is_cuda else "generic")
        return (states * out[:, :, None]).sum(-1).to(x.dtype) * F.silu(gate)

    tokens, states = (randn(4, 1024, 1536) for _ in range(3)), (randn(4, 1024, 16) for _ in range(2))
    return Work(f, (*tokens, *states, randn(1536, 16, dtype=F32)))


class Recommender(nn.Module):
    """DLRM: a bag of rows from each table, and the products of all pairs of features."""

    def __init__(self, tables: int, rows: int, width: int, hidden: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="sum") for _ in range(tables))
        self.bottom = nn.Sequential(nn.Linear(13, hidden), nn.ReLU(), nn.Linear(hidden, width), nn.ReLU())
        features = width + tables * (tables + 1) // 2
        self.top = nn.Sequential(nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, 1), nn.Sigmoid())
        self.pairs = nn.Buffer(torch.tril_indices(tables + 1, tables + 1, -1))

    def forward(self, dense: Tensor, indices: list[Tensor], offsets: list[Tensor]) -> Tensor:
        x = self.bottom(dense)
        features = torch.stack(
            [x, *(table(*bags) for table, *bags in zip(self.tables, indices, offsets, strict=True))], 1
        )
        products = (features @ features.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        clicks: Tensor = self.top(torch.cat([x, products], 1))
        return clicks


def _recommender(train: bool) -> Work:
    tables, rows, batch, items = 8, 200_000, 4096, 4096 * 20
    offsets = [F.pad(labels(items, batch - 1).sort().values, (1, 0)) for _ in range(tables)]
    args = randn(batch, 13, dtype=F32), [labels(rows, items) for _ in range(tables)], offsets
    with torch.device(DEVICE):
        return _work(Recommender(tables, rows, 64, 256), *args, train=train, dtype=F32)


@workload
def dlrm_infer() -> Work:
    return _recommender(train=False)


@workload
def dlrm_train() -> Work:
    return _recommender(train=True)


class GraphAttention(nn.Module):
    """A softmax over the edges that end at each node."""

    def __init__(self, inputs: int, heads: int, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(inputs, heads * width, bias=False)
        self.attend = nn.Parameter(torch.randn(2, heads, width) * width**-0.5)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        (source, target), h = edges, self.project(x).view(len(x), *self.attend.shape[1:])
        scores = F.leaky_relu((h * self.attend[0]).sum(-1)[source] + (h * self.attend[1]).sum(-1)[target], 0.2)
        zeros, index = scores.new_zeros(h.shape[:2]), target[:, None].expand_as(scores)
        weights = (scores - zeros.scatter_reduce(0, index, scores.detach(), "amax", include_self=False)[target]).exp()
        weights = weights / zeros.index_add(0, target, weights)[target]
        return F.elu(torch.zeros_like(h).index_add(0, target, h[source] * weights[..., None])).flatten(1)


@workload
def graph_attention_train() -> Work:
    args = randn(100_000, 128, dtype=F32, grad=True), labels(100_000, 2, 1_000_000)
    return _work(GraphAttention(128, 4, 32), *args, train=True, dtype=F32)


@workload
def neighbour_mean_and_max() -> Work:
    def f(x: Tensor, edges: Tensor) -> Tensor:
        messages = x[edges[0]].relu()
        index = edges[1][:, None].expand_as(messages)
        pooled = (x.scatter_reduce(0, index, messages, how, include_self=False) for how in ("mean", "amax"))
        return torch.cat([x, *pooled], 1)

    return Work(f, (randn(100_000, 64, dtype=F32), labels(100_000, 2, 1_000_000)), streaming=False)


def rotary(x: Tensor, turns: Tensor) -> Tensor:
    """As the first Llama has it."""
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns[:, None]).flatten(3).type_as(x)


@workload
def complex_rotary_train() -> Work:
    turns = torch.polar(torch.ones(2048, 64, device=DEVICE), randn(2048, 64, dtype=F32))
    args = randn(4, 2048, 32, 128, grad=True), randn(4, 2048, 8, 128, grad=True), turns
    return Work(lambda q, k, turns: (rotary(q, turns), rotary(k, turns)), args, train=True)


@workload
def spectral_gate() -> Work:
    def f(x: Tensor, response: Tensor, floor: Tensor) -> Tensor:
        spectrum = torch.fft.rfft(x) * response
        return torch.fft.irfft(torch.polar((spectrum.abs() - floor).relu(), spectrum.angle()))

    args = randn(16384, 1024, dtype=F32), randn(513, dtype=torch.complex64), randn(513, dtype=F32).abs()
    return Work(f, args, streaming=False)


@workload
def causal_convolution_train() -> Work:
    def f(x: Tensor, gate: Tensor, taps: Tensor, bias: Tensor) -> Tensor:
        return F.silu(F.conv1d(x, taps, bias, padding=3, groups=len(taps))[..., : x.shape[-1]]) * gate

    shapes = (8, 2048, 2048), (8, 2048, 2048), (2048, 1, 4), (2048,)
    return Work(f, tuple(randn(*shape, grad=True) for shape in shapes), train=True)


def _inverted_residual(narrow: int, wide: int) -> nn.Module:
    convolutions = nn.Conv2d(narrow, wide, 1), nn.Conv2d(wide, wide, 3, padding=1, groups=wide)
    activated = itertools.chain(*((each, nn.BatchNorm2d(wide), nn.ReLU6()) for each in convolutions))
    return nn.Sequential(*activated, nn.Conv2d(wide, narrow, 1), nn.BatchNorm2d(narrow))


@workload
def mobile_blocks_infer() -> Work:
    return _work(nn.Sequential(*(_inverted_residual(32, 192) for _ in range(2))), randn(64, 32, 56, 56), train=False)


@workload
def nearest_neighbours() -> Work:
    def f(queries: Tensor, points: Tensor) -> Tensor:
        nearest = (queries[:, None] - points).square().sum(-1).topk(16, largest=False)
        return (points[nearest.indices] / (nearest.values[..., None] + 1)).mean(1)

    return Work(f, (randn(8192, 3, dtype=F32), randn(32768, 3, dtype=F32)), streaming=False)


@workload
def warp_image_train() -> Work:
    def f(image: Tensor, target: Tensor, grid: Tensor, flow: Tensor) -> Tensor:
        warped = F.grid_sample(image, grid + flow.tanh() / 32, padding_mode="border", align_corners=False)
        return ((warped - target).square() + 1e-6).sqrt().mean()

    grid = F.affine_grid(torch.eye(2, 3, device=DEVICE)[None], [1, 3, 512, 512], align_corners=False)
    images = (randn(16, 3, 512, 512, dtype=F32) for _ in range(2))
    return Work(f, (*images, grid, randn(16, 512, 512, 2, dtype=F32, grad=True)), train=True)


@workload
def dirichlet_divergence_train() -> Work:
    def f(logits: Tensor, prior: Tensor) -> Tensor:
        counts = F.softplus(logits) + 0.1
        total = counts.sum(-1, keepdim=True)
        terms = prior.lgamma() - counts.lgamma() + (counts - prior) * (counts.digamma() - total.digamma())
        return terms.sum(-1) + total.lgamma()[:, 0] - prior.sum().lgamma()

    return Work(f, (randn(65536, 256, dtype=F32, grad=True), randn(256, dtype=F32).exp()), train=True)
