"""Whole networks with random weights, most of them from transformers configs."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    BertConfig,
    BertModel,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    Qwen3MoeConfig,
    Qwen3MoeForCausalLM,
    ResNetConfig,
    ResNetModel,
    ViTConfig,
    ViTModel,
)

from braze.tools.bench.work import BF16, DEVICE, Work, Workloads, labels, randn

workload = Workloads()


def model_work(model: nn.Module, train: bool, output: str, **inputs: Tensor) -> Work:
    model = model.to(DEVICE, BF16).train(train).requires_grad_(train)
    params = tuple(model.parameters()) if train else ()
    return Work(lambda: getattr(model(**inputs), output), (), train=train, streaming=False, params=params)


def llama(layers: int) -> nn.Module:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device(DEVICE):
        return LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, vocab_size=128256, use_cache=False, **sizes))


@workload
def bert_infer_batch1() -> Work:
    return model_work(BertModel(BertConfig()), False, "last_hidden_state", input_ids=labels(30000, 1, 128))


@workload
def gpt2_train() -> Work:
    config = GPT2Config(use_cache=False, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    ids = labels(50257, 8, 1024)
    return model_work(GPT2LMHeadModel(config), True, "loss", input_ids=ids, labels=ids)


@workload
def llama_train() -> Work:
    ids = labels(128256, 4, 1024)
    return model_work(llama(4), True, "loss", input_ids=ids, labels=ids)


@workload
def llama_infer_short() -> Work:
    return model_work(llama(8), False, "logits", input_ids=labels(128256, 1, 16))


@workload
def vit_infer() -> Work:
    return model_work(ViTModel(ViTConfig()), False, "last_hidden_state", pixel_values=randn(64, 3, 224, 224))


@workload
def resnet50_infer() -> Work:
    return model_work(ResNetModel(ResNetConfig()), False, "pooler_output", pixel_values=randn(64, 3, 224, 224))


@workload
def experts_train() -> Work:
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
    experts = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
    config = Qwen3MoeConfig(
        num_hidden_layers=4, hidden_size=1024, vocab_size=32000, use_cache=False, **heads, **experts
    )
    ids = labels(32000, 4, 1024)
    with torch.device(DEVICE):
        model = Qwen3MoeForCausalLM(config)
    return model_work(model, True, "loss", input_ids=ids, labels=ids)


class DiffusionBlock(nn.Module):
    """A transformer's layer, whose shifts, scales and gates come from the condition."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def attend(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        layers: tuple[Callable[[Tensor], Tensor], ...] = self.attend, self.mlp
        for layer, terms in zip(layers, self.modulation(condition)[:, None].chunk(2, -1), strict=True):
            shift, scale, gate = terms.chunk(3, -1)
            x = x + gate * layer(self.norm(x) * (1 + scale) + shift)
        return x


class DiffusionTransformer(nn.Module):
    """Predicts the noise in a latent image of 4 x 32 x 32, from patches of 2 x 2."""

    def __init__(self, layers: int, width: int, heads: int) -> None:
        super().__init__()
        self.patches, self.positions = nn.Conv2d(4, width, 2, 2), nn.Parameter(torch.randn(256, width))
        self.time = nn.Sequential(nn.Linear(256, width), nn.SiLU(), nn.Linear(width, width))
        self.blocks = nn.ModuleList(DiffusionBlock(width, heads) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 16))

    def forward(self, latent: Tensor, times: Tensor) -> Tensor:
        angles = times[:, None] * 1e-4 ** (torch.arange(128, device=times.device) / 128)
        condition = self.time(torch.cat((angles.cos(), angles.sin()), -1).to(latent.dtype))
        x = self.patches(latent).flatten(2).mT + self.positions
        for block in self.blocks:
            x = block(x, condition)
        return F.pixel_shuffle(self.head(x).mT.unflatten(2, (16, 16)), 2)


@workload
def diffusion_infer() -> Work:
    with torch.device(DEVICE):
        model = DiffusionTransformer(14, 1152, 16).to(BF16).requires_grad_(False)
    return Work(lambda latent, times: model(latent, times), (randn(16, 4, 32, 32), labels(1000, 16)), streaming=False)


class Adapted(nn.Module):
    """A frozen layer, and a low-rank addition to it in f32."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False, device=DEVICE)
        self.up = nn.Linear(rank, base.out_features, bias=False, device=DEVICE)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + F.linear(F.linear(x, self.down.weight.to(x.dtype)), self.up.weight.to(x.dtype)) * 0.5


@workload
def lora_train() -> Work:
    model, ids = llama(6), labels(128256, 2, 1024)
    work = model_work(model, True, "loss", input_ids=ids, labels=ids)
    for parent in list(model.requires_grad_(False).modules()):
        for name, child in parent.named_children():
            if name.endswith("_proj") and isinstance(child, nn.Linear):
                setattr(parent, name, Adapted(child, 16))
    work.params = tuple(param for param in model.parameters() if param.requires_grad)
    # The rate is too small to move a weight, so that every step computes the same.
    work.optimizer = torch.optim.AdamW(work.params, lr=1e-15, capturable=DEVICE == "cuda")
    return work
