"""The products inside `cdist`, `_grouped_mm` and convolutions are taken out where that pays."""

import pytest
import torch
import torch.nn.functional as F
from support import check

from braze.frontend.tracing import hidden_products


def test_distances_that_are_only_reduced_are_not_stored(device):
    points, centres = torch.randn(700, 3, device=device), torch.randn(300, 3, device=device) + 9
    report = check(lambda x, y: torch.cdist(x, y).sum(1), points, centres, products="fused", rtol=1e-5, atol=0)
    assert not report.graphs[0].library_calls and report.graphs[0].peak_bytes < 700 * 300


@pytest.mark.parametrize(("rows", "products", "calls"), [(6, "auto", 0), (6, "library", 1), (16, "auto", 1)])
def test_few_grouped_rows_read_their_own_experts(device, rows, products, calls):
    x, weights = (torch.randint(-3, 4, shape, device=device).bfloat16() for shape in [(rows, 64), (5, 32, 64)])
    ends = torch.tensor([0, 2, 2, 5, rows], dtype=torch.int32, device=device)
    (graph,) = check(lambda x, w, ends: torch._grouped_mm(x, w.mT, ends), x, weights, ends, products=products).graphs
    assert len(graph.library_calls) == calls


def whole(*shape, device):
    return torch.randint(-2, 3, shape, device=device).bfloat16()


def test_patches_are_a_product(device):
    x, weight = whole(2, 3, 14, 9, device=device), whole(5, 3, 4, 2, device=device)
    assert torch.equal(hidden_products._of_patches(x, weight), F.conv2d(x, weight, stride=(4, 2)))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("channels", "stride"), [(3, 4), (3, 2), (16, 4)])
def test_a_dense_convolution_loses_its_bias(channels, stride, layout, device):
    x, weight = whole(2, channels, 18, 16, device=device), whole(8, channels, 4, 4, device=device)
    args = x.contiguous(memory_format=layout), weight, torch.randn(8, device=device).bfloat16()
    report = check(lambda x, w, b: F.conv2d(x, w, b, stride).relu(), *args, then=[args], rtol=0, atol=0)
    as_product = (channels, stride, layout) == (3, 4, torch.contiguous_format)
    assert ("aten.convolution.default" in report.graphs[0].library_calls) != as_product
    assert '"braze.add"' in report.graphs[0].stages["import"]
    check(lambda x, w, b: F.conv2d(x, w, b, stride), *args, grad=True, rtol=2e-2, atol=2e-2)
