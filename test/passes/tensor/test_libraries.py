"""Rewrites around library calls keep eager's answers and layouts."""

import pytest
import torch
import torch.nn.functional as F
from support import check

from braze.passes.tensor import pad_products


def on_gpu_plan(device):
    return {"simulate": "sm_90"} if device == "cpu" else {}


def small_integers(*shape, device):
    return torch.randint(-2, 3, shape, device=device).bfloat16()


@pytest.mark.usefixtures("default_products")
def test_padded_products(device, monkeypatch):
    monkeypatch.setattr(pad_products, "LEAST_WORK", 0)
    monkeypatch.setattr(pad_products, "LEAST_INTENSITY", 0)

    def f(x, w, bias):
        y = F.linear(x, w, bias)
        return y, y.t() @ x, x @ x.t()

    args = (small_integers(*shape, device=device) for shape in ((5, 11), (13, 11), (13,)))
    (graph,) = check(f, *args, strict=True, **on_gpu_plan(device)).graphs
    assert "tensor<5x16xbf16>" in graph.stages["pad-products"]


@pytest.mark.usefixtures("default_products")
def test_padding_meets_no_infinity(device, monkeypatch):
    """An infinity times the padding's zero is NaN, which must stay in the part that is cut off."""
    monkeypatch.setattr(pad_products, "LEAST_WORK", 0)
    monkeypatch.setattr(pad_products, "LEAST_INTENSITY", 0)
    x, w = (small_integers(*shape, device=device).abs() + 1 for shape in ((5, 11), (11, 11)))
    x[2, -1] = torch.inf
    (graph,) = check(lambda x, w: x @ w @ w, x, w, rtol=1e-2, **on_gpu_plan(device)).graphs
    assert "tensor<5x16xbf16>" in graph.stages["pad-products"]


def test_channels_last(device):
    def f(x, wide, point):
        y = F.max_pool2d(F.conv2d(x, wide, padding=1).clamp(0, 2), 3, 2, 1)
        z = F.conv2d(torch.cat([y[:, :3], y[:, 3:] - 1], 1), point).sign()
        return (F.conv2d(z, wide, padding=1) + y).relu(), z.flatten(1)[:, :7] * 2

    args = (small_integers(*shape, device=device) for shape in ((2, 8, 6, 6), (8, 8, 3, 3), (8, 8, 1, 1)))
    (graph,) = check(f, *args, strict=True, **on_gpu_plan(device)).graphs
    assert "strides = [72, 1, 24, 8]" in graph.stages["channels-last"]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("lead, dropped", [(0, True), (16, True), (1, False)])
def test_constant_attention_masks(lead, dropped, grad, device):
    def f(q, k, v):
        at = torch.arange(16, device=q.device)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=(at[None] <= at[:, None] + lead).__and__(at >= 0))

    args = (torch.randn(2, 2, 16, 32, device=device) for _ in range(3))
    report = check(f, *args, grad=grad, rtol=1e-4, atol=1e-4)
    assert ("tensor<16x16x" not in report.graphs[0].stages["import"]) == dropped


def test_masks_that_only_look_constant_stay(device):
    def f(q):
        changed = torch.ones(16, 16, dtype=torch.bool, device=q.device)
        changed[:, 5] = False
        drawn = torch.rand(16, 16, device=q.device) < 2
        # Neither of these writes counts as a new version while Dynamo traces.
        behind, listed = torch.zeros(16, 16, device=q.device), torch.zeros(16, 16, device=q.device)
        behind.data[:, 5] = -1e9
        torch._foreach_add_([listed], [torch.eye(16, device=q.device)])
        return [F.scaled_dot_product_attention(q, q, q, attn_mask=mask) for mask in (changed, drawn, behind, listed)]

    (graph,) = check(f, torch.randn(2, 2, 16, 32, device=device), rtol=1e-4, atol=1e-4).graphs
    assert "braze.random" in graph.stages["import"]


@pytest.mark.parametrize("products", ["auto", pytest.param("library", marks=pytest.mark.sweep)])
def test_products_of_adjacent_weights_are_one_call(device, products):
    def f(x, w, bias):
        gate, up = (F.linear(x, *pair) for pair in zip(w[300:].chunk(2), bias[300:].chunk(2), strict=True))
        return gate.relu() * up

    args = (small_integers(*shape, device=device).float() for shape in ((2, 40, 300), (460, 300), (460,)))
    (graph,) = check(f, *args, strict=True, products=products).graphs
    assert graph.stages["join-products"].count('"braze.contract"') == (1 if products == "auto" else 2)


def test_a_bias_joins_its_product(device):
    args = (small_integers(*shape, device=device).float() for shape in ((300, 300), (300, 300), (300,)))
    (graph,) = check(lambda x, w, bias: x @ w + bias, *args).graphs
    assert (graph.library_calls, graph.launches) == (["aten.addmm.default"], 0)


def test_a_transposed_stream_follows_its_products(device):
    def f(x, w):
        for _ in range(2):
            x = x + F.layer_norm(x, x.shape[-1:]) @ w
        return x, x.amax(1)

    x, w = torch.randn(2, 8, 6, device=device).mT, torch.randn(8, 8, device=device)
    stages = check(f, x, w, rtol=1e-4, atol=1e-4).graphs[0].stages
    assert stages["follow-products"].count("[48, 1, 6]") < stages["join-products"].count("[48, 1, 6]")


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_a_batch_with_one_right_operand_is_one_product(dynamic, device):
    def f(sliced, reversed, w):
        return sliced @ w, reversed @ w, (reversed @ w).amax(0)

    def inputs(batch):
        shapes = (batch, 7, 40), (20, 7, batch), (20, 9)
        sliced, reversed, w = (torch.randn(*shape, device=device) for shape in shapes)
        torch._dynamo.mark_static(w)
        return sliced[..., 20:], reversed.permute(2, 1, 0), w

    options = {"dynamic": dynamic, "products": "auto", **on_gpu_plan(device)}
    (graph,) = check(f, *inputs(5), then=[inputs(6)][:dynamic], **options).graphs
    assert dynamic or "tensor<35x20xf32, {strides = [1, 35]}>" in graph.stages["fold-batches"]
    assert dynamic or "tensor<35x20xf32, {strides = [40, 1]}>" in graph.stages["fold-batches"]
