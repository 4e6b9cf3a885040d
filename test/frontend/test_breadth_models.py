"""Tiny models of the kinds in the suite `breadth` train as in eager, with no fallback."""

import pytest
import torch
import transformers
from support import assert_same, compile_afresh

from braze.tools.bench.workloads.breadth import GraphAttention, Recommender, rotary
from braze.tools.codegen.families import LAYER, TEXT

EXPERTS = TEXT | LAYER | {"num_key_value_heads": 1, "num_experts_per_tok": 2, "output_router_logits": True}


def language(name, length, **settings):
    kind = getattr(transformers, name)
    model, ids = kind(kind.config_class(**settings)), torch.randint(64, (2, length))
    return model, lambda ids: model(ids, labels=ids).loss, [ids]


def recommender():
    model = Recommender(tables=2, rows=9, width=4, hidden=8)
    args = torch.randn(4, 13), torch.randint(9, (2, 11)), torch.tensor([[0, 0, 3, 10], [0, 5, 6, 11]])
    return model, lambda dense, indices, offsets: model(dense, indices.unbind(), offsets.unbind()), args


def graph_attention():
    model = GraphAttention(5, 2, 3)
    return model, model, [torch.randn(7, 5), torch.randint(7, (2, 20))]


def complex_rotary():
    model, turns = torch.nn.Linear(6, 8), torch.polar(torch.ones(5, 4), torch.randn(5, 4))
    return model, lambda x, turns: rotary(model(x), turns), [torch.randn(2, 5, 3, 6), turns]


MODELS = {
    "mixtral": lambda: language("MixtralForCausalLM", 6, num_local_experts=4, **EXPERTS),
    "qwen3_moe": lambda: language("Qwen3MoeForCausalLM", 6, num_experts=4, moe_intermediate_size=8, **EXPERTS),
    "mamba": lambda: language("MambaForCausalLM", 12, hidden_size=8, state_size=4, num_hidden_layers=1, **TEXT),
    **{make.__name__: make for make in (recommender, graph_attention, complex_rotary)},
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", MODELS)
def test_training(device, each_target, name):
    model, f, args = MODELS[name]()
    parameters, args = list(model.to(device).train().parameters()), [x.to(device) for x in args]

    def step(forward):
        out = forward(*args)
        return out, torch.autograd.grad(out.square().sum(), parameters)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_same(step(compile_afresh(f, fullgraph=False, strict=True)), step(f), rtol=1e-3, atol=1e-5)
