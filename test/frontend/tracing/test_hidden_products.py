"""The products inside `cdist` and `_grouped_mm` are generated where that pays."""

import pytest
import torch
from support import check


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
