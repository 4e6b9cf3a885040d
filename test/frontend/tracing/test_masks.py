"""A constant attention mask is dropped only where that changes no result."""

import pytest
import torch
import torch.nn.functional as F
from support import check


def future(q):
    return torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool, device=q.device).triu(1)


def lowered_by(amount):
    return lambda q: torch.zeros(future(q).shape, dtype=q.dtype, device=q.device).masked_fill(future(q), amount)


def is_dropped(mask, *args, scale=None, tolerance=1e-4):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask(q), scale=scale)

    (graph,) = check(attend, *args, rtol=tolerance, atol=tolerance).graphs
    return "tensor<16x16x" not in graph.stages["import"]


def qkv(device):
    return [torch.randn(1, 2, 16, 32, device=device) for _ in range(3)]


@pytest.mark.parametrize("scale, dropped", [(0.5, True), (0.0, False), (-0.5, False), (1e-50, False)])
def test_causal_mask_needs_a_positive_scale(scale, dropped, device):
    assert is_dropped(lowered_by(-torch.inf), *qkv(device), scale=scale) == dropped


@pytest.mark.parametrize("dtype, size", [(torch.float16, 300), (torch.float32, 1)])
def test_finite_mask_stays(dtype, size, device):
    q, k, v = (x.to(dtype) for x in qkv(device))
    assert not is_dropped(lowered_by(torch.finfo(dtype).min), size * q, size * k, v, tolerance=1e-2)


def test_mask_made_under_autocast_stays(device):
    def mask(q):
        with torch.autocast(q.device.type, torch.bfloat16):
            rounded = (torch.arange(16, device=q.device)[:, None] + 1000.0) @ torch.ones(1, 1, device=q.device)
        return rounded >= rounded.transpose(0, 1)

    assert not is_dropped(mask, *qkv(device))


def test_mask_made_after_autocast_is_dropped(device):
    def mask(q):
        with torch.autocast(q.device.type, enabled=False):
            q = q * 2
        return ~future(q)

    assert is_dropped(mask, *qkv(device))
