"""What the forward graph saves for the backward graph."""

import pytest
import torch
import torch.nn.functional as F
from support import check, compile_afresh

import braze


def saved_besides_arguments(f, *args):
    """The number of elements of each saved tensor that is not an argument's memory."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compile_afresh(f, strict=True)(*args)
    given = {x.untyped_storage().data_ptr() for x in args}
    return [x.numel() for x in saved if x.untyped_storage().data_ptr() not in given]


ROW_PROGRAMS = {
    "softmax": lambda x, w: x.softmax(-1) * w,
    "log_softmax": lambda x, w: x.log_softmax(-1) * w,
    "layer_norm": lambda x, w: F.layer_norm(x, w.shape, w).relu(),
    "rms_norm": lambda x, w: F.rms_norm(x, w.shape, w),
    "batch_norm": lambda x, w: F.batch_norm(x, None, None, w, training=True).relu(),
}


@pytest.mark.parametrize("name", ROW_PROGRAMS)
def test_only_statistics_are_saved(device, name):
    x, w = torch.randn(32, 32, device=device, requires_grad=True), torch.randn(32, device=device, requires_grad=True)
    assert max(saved_besides_arguments(ROW_PROGRAMS[name], x, w)) == 32


def test_cross_entropy_saves_no_widened_logits(device):
    x = torch.randn(8, 100, device=device, dtype=torch.bfloat16, requires_grad=True)
    target = torch.randint(100, (8,), device=device)
    assert max(saved_besides_arguments(lambda x, t: F.cross_entropy(x.float(), t), x, target)) == 8


def test_a_value_computed_twice_is_saved_once(device):
    x, w, v = (torch.randn(8, 8, device=device, requires_grad=True) for _ in range(3))
    assert saved_besides_arguments(lambda x, w, v: x.sin() @ w + x.sin() @ v, x, w, v) == [64]


PAIRWISE = {
    "amax": lambda a, b: (a[:, None] - b).sum(-1).amax(-1),
    "min": lambda a, b: (a[:, None] - b).square().sum(-1).min(-1).values,
    "logsumexp": lambda a, b: torch.logsumexp(-(a[:, None] - b).square().sum(-1), 1),
    "kernel sum": lambda a, b: (a[:, None] - b).abs().sum(-1).neg().exp().sum(1),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", PAIRWISE)
def test_a_pairwise_matrix_is_computed_again(device, name):
    a, b = (torch.randn(96, 6, device=device, requires_grad=True) for _ in range(2))
    assert max(saved_besides_arguments(PAIRWISE[name], a, b), default=0) <= 96 * 6
    check(PAIRWISE[name], a, b, grad=True, rtol=1e-4, atol=1e-5)


TIES = {
    "ge": lambda s: s >= s.amax(1, keepdim=True),
    "gap": lambda s: s - s.max(0).values == 0,
    "sign": lambda s: 1 + (s - s.amax(0)).detach().sign(),
}


@pytest.mark.parametrize("name", TIES)
def test_a_product_that_ties_with_its_maximum_is_saved(device, name):
    def f(a, b):
        scores = a @ b.T
        return (scores * TIES[name](scores)).sum(1)

    a, b = (torch.randn(rows, 8, device=device, requires_grad=True) for rows in (150, 160))
    assert max(saved_besides_arguments(f, a, b)) == 150 * 160


@pytest.mark.parametrize("reduce", [lambda s: s.logsumexp(1), lambda s: s.softmax(1).square().sum(1)])
def test_a_softmax_of_a_product_is_computed_again_only_in_16_bits(device, reduce):
    def f(a, b):
        return reduce(a @ b.T)

    a, b = (torch.randn(rows, 8, device=device, requires_grad=True) for rows in (150, 160))
    assert max(saved_besides_arguments(f, a, b)) == 150 * 160
    assert max(saved_besides_arguments(f, a.bfloat16(), b.bfloat16())) <= 160 * 8


def ordered_in_graphs(f, *args, **options):
    with braze.explain() as report:
        compile_afresh(f, **options)(*args).sum().backward()
    # A product is ordered by making it a call.
    return [bool(graph.library_calls) or "ordered" in graph.stages["import"] for graph in report.graphs]


@pytest.mark.parametrize("f", [lambda s: (s - s.amax(0).detach()).clamp(min=0).sum(1), lambda s: s.logsumexp(1)])
def test_a_sum_that_meets_its_maximum_has_one_order_in_both_graphs(device, f):
    a, b = (torch.randn(rows, 6, device=device, requires_grad=True) for rows in (60, 70))
    assert ordered_in_graphs(lambda a, b: f((a[:, None] - b).square().sum(-1)), a, b) == [True, True]


def test_a_softmax_leaves_a_16_bit_product_free_to_fuse(device):
    a, b = (torch.randn(rows, 8, device=device, dtype=torch.bfloat16, requires_grad=True) for rows in (150, 160))
    assert ordered_in_graphs(lambda a, b: (a @ b.T).float().logsumexp(1), a, b, products="fused") == [False, False]


@pytest.mark.sweep
def test_a_softmax_of_large_distances_meets_its_own_peak(device):
    a, b = ((torch.randn(rows, 40, device=device) * 3e4).requires_grad_() for rows in (300, 400))
    check(PAIRWISE["logsumexp"], a, b, grad=True, rtol=1e-4, atol=1)


def test_a_fallback_is_not_computed_again(device):
    report = check(
        lambda x: (x + torch.special.airy_ai(x.detach())).sin(), torch.rand(50, device=device) + 1, grad=True
    )
    assert [graph.fallbacks for graph in report.graphs] == [["aten.special_airy_ai.default"], []]
