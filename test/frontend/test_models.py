"""Whole networks and optimizers, against eager."""

import copy

import pytest
import torch
from support import assert_same, compile_afresh
from transformers import GPT2Config, GPT2LMHeadModel

import braze

TINY = {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 101, "bos_token_id": 0, "eos_token_id": 0}


@pytest.mark.parametrize(
    ("sizes", "length"), [pytest.param(TINY, 12, id="tiny"), pytest.param({}, 128, id="full", marks=pytest.mark.gpu)]
)
def test_gpt2_loss_and_gradients(device, sizes, length):
    config = GPT2Config(use_cache=False, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, **sizes)
    model = GPT2LMHeadModel(config).to(device)
    ids = torch.randint(config.vocab_size, (2, length), device=device)

    def step(forward):
        loss = forward(input_ids=ids, labels=ids).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    want = step(model)
    with braze.explain() as report:
        got = step(compile_afresh(model, fullgraph=False, strict=True))
    assert_same(got, want, rtol=1e-3, atol=1e-5)
    assert {graph.kind for graph in report.graphs} >= {"forward", "backward"}


@pytest.mark.parametrize("foreach", [False, True])
def test_adamw(device, foreach):
    ours = [torch.randn(shape, device=device, requires_grad=True) for shape in [(5, 7), (9,)]]
    theirs = copy.deepcopy(ours)
    compiled = compile_afresh(torch.optim.AdamW(ours, foreach=foreach).step, fullgraph=False, strict=True)
    eager = torch.optim.AdamW(theirs, foreach=foreach).step
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        compiled()
        eager()
    assert_same(ours, theirs)
