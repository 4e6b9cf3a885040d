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


LAYOUTS = [torch.contiguous_format, torch.channels_last]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("window", "stride", "padding"), [((4, 2), (4, 2), (0, 0)), ((3, 5), (2, 3), (1, 2))])
def test_few_channels_are_made_more(window, stride, padding, layout, device):
    def f(x, weight):
        return hidden_products._with_more_channels(x, weight, (stride, padding, (1, 1), False))

    shapes = (2, 3, 14, 11), (32, 3, *window)
    x, weight = (whole(*shape, device=device).contiguous(memory_format=layout) for shape in shapes)
    x[0, 1, 5, 4] = float("inf")
    want = F.conv2d(x.float().cpu(), weight.float().cpu(), None, stride, padding).to(x)
    torch.testing.assert_close(f(x, weight), want, rtol=0, atol=0, equal_nan=True, check_stride=True)
    check(f, x, weight, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("channels", "stride"), [(3, 4), (3, 2), (16, 4)])
def test_a_dense_convolution_loses_its_bias(channels, stride, layout, device):
    shapes = (2, channels, 18, 16), (32, channels, 4, 4)
    x, weight = (whole(*shape, device=device).contiguous(memory_format=layout) for shape in shapes)
    args = x, weight, torch.randn(32, device=device).bfloat16()
    (graph,) = check(lambda x, w, b: F.conv2d(x, w, b, stride).relu(), *args, rtol=0, atol=0).graphs
    assert ("aten.convolution.default" in graph.library_calls) != ((channels, stride) == (3, 4))
    assert '"braze.add"' in graph.stages["import"]
    check(lambda x, w, b: F.conv2d(x, w, b, stride), *args, grad=True, rtol=2e-2, atol=2e-2)


@pytest.mark.gpu
def test_a_convolution_under_autocast_at_any_batch(device):
    def f(x, w, b):
        with torch.autocast("cuda", torch.bfloat16):
            return F.conv2d(x, w, b, 2, 1), F.conv2d(x, w, b, 3), F.conv_transpose1d(x[:, 0], w[:12, 0], b[:3])

    weights = whole(32, 3, 3, 3, device=device).float(), torch.randn(32, device=device)
    first, *others = ((whole(batch, 3, 12, 9, device=device).float(), *weights) for batch in (4, 7))
    for args in (first, *others):
        torch._dynamo.mark_dynamic(args[0], 0)
    check(f, *first, then=others, rtol=0, atol=0, dynamic=None)
