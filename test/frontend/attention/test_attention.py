"""Attention in several spellings: what it launches and stores, what it skips, and how near to float64 it is."""

import math
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from attending import BF16, LENGTH, near_float64, qkv, results
from support import compile_afresh

import braze
from braze.dialects.mlir import text
from braze.frontend.attention.dropout import kept_by
from braze.passes.variants import Constraints, Variants

LOWEST = torch.finfo(BF16).min


def distances(q):
    at = torch.arange(q.shape[2], device=q.device)
    return at[:, None] - at


def stores_no_scores(graphs, heads=2):
    return all(graph.peak_bytes < heads * LENGTH * LENGTH * 2 and not graph.library_calls for graph in graphs)


def test_a_window_over_repeated_keys_is_one_kernel_and_its_gradients_two(device):
    def f(q, k, v):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        far = (distances(q) < 0) | (distances(q) >= 64)
        return (q @ k.mT / 4).masked_fill(far, -math.inf).softmax(-1) @ v

    graphs = near_float64(f, *qkv(device, groups=2))
    assert [graph.launches for graph in graphs] == [1, 2] and stores_no_scores(graphs)


def by_hand(s, _):
    powers = (s - s.max(-1, keepdim=True).values).exp()
    return powers / powers.sum(-1, keepdim=True)


def in_place(s, hidden):
    s *= 0.5
    s += hidden * LOWEST
    s /= 2
    return s.softmax(-1)


def without_nan(s, hidden):
    weights = s.masked_fill(hidden, -math.inf).softmax(-1)
    return weights.masked_fill(weights.isnan(), 0)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "weigh", [by_hand, in_place, without_nan, lambda s, _: s.softmax(-1).nan_to_num(), lambda s, _: s.log_softmax(-1)]
)
def test_other_spellings_store_no_scores(weigh, device):
    def f(q, k, v):
        return weigh(q @ k.mT, (distances(q) < 0).to(q.dtype if weigh is in_place else torch.bool)) @ v

    assert stores_no_scores(near_float64(f, *qkv(device)))


@pytest.mark.parametrize(
    "weigh", [by_hand, pytest.param(lambda s, _: (s - s.logsumexp(-1, True)).exp(), marks=pytest.mark.sweep)]
)
def test_a_softmax_written_by_hand_takes_no_more_launches(weigh, device):
    graphs = near_float64(lambda q, k, v: weigh(q @ k.mT / 4, None) @ v, *qkv(device))
    assert [graph.launches for graph in graphs] == [1, 2]


@pytest.mark.sweep
def test_rows_are_divided_by_a_number_whose_reciprocal_overflows(device):
    def f(q, k, v, tiny):
        return (q @ k.mT / 4).sigmoid() * 1e-30 / tiny @ v

    tiny = torch.full((LENGTH, 1), 1e-39, device=device, dtype=BF16)
    assert stores_no_scores(near_float64(f, *qkv(device), tiny, trains=False))


def test_a_sink_follows_a_symbolic_number_of_keys(device):
    def f(q, k, v, sink):
        scores = q @ k.mT / 4
        return torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1] @ v

    near_float64(f, *qkv(device, length=40), torch.randn(2, 1, 1, device=device).to(BF16), trains=False, dynamic=True)


MASKED = {
    "filled": lambda s, shown, _: s.masked_fill(~shown, -math.inf).softmax(-1),
    "stored": lambda s, _, given: (s + given).softmax(-1),
    "lowest": lambda s, shown, _: (s + (1 - shown.to(s.dtype)) * LOWEST).float().softmax(-1).to(s.dtype),
    "sigmoid": lambda s, shown, _: torch.where(shown, s, -math.inf).sigmoid(),
    "unnormalised": lambda s, *_: s.tril(),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.sweep] * (name != "stored")) for name in MASKED]
)
def test_hidden_blocks_are_not_read(name, device):
    def f(q, k, v, given):
        return MASKED[name](q @ k.mT / 4, distances(q) >= 0, given) @ v

    q, k, v = qkv(device)
    given = torch.zeros(LENGTH, LENGTH, device=device, dtype=BF16).masked_fill(distances(q) < 0, LOWEST)
    spoilt = v.index_fill(2, torch.arange(128, LENGTH, device=device), math.nan)
    compiled = compile_afresh(f)
    torch.testing.assert_close(compiled(q, k, v, given), f(q, k, v, given), atol=0.1, rtol=0.02)
    assert torch.equal(compiled(q, k, spoilt, given)[:, :, :128], compiled(q, k, v, given)[:, :, :128])


@pytest.mark.sweep
def test_a_cpu_skips_hidden_blocks_and_gives_a_lone_key_no_gradient():
    def f(q, k, v):
        return (q @ k.mT / 4).masked_fill(distances(q) < 0, -math.inf).softmax(-1) @ v

    (q, k, v), compiled = qkv("cpu", dtype=torch.float32), compile_afresh(f, simulate=None, products="fused")
    with braze.explain() as report:
        got = results(compiled, (q, k, v), trains=True)
    # Text is verified as it is read.
    assert all(text.parse(graph.stages["schedule"]).kernels for graph in report.graphs)
    torch.testing.assert_close(got, results(f, (q, k, v), trains=True))
    assert not got[1][:, :, 0].any()
    spoilt, _, _, _ = results(compiled, (q, k, v.index_fill(2, torch.arange(128, LENGTH), math.nan)), trains=True)
    assert torch.equal(spoilt[:, :, :128], got[0][:, :, :128])


@pytest.mark.sweep
def test_a_cpu_skips_blocks_where_programs_outnumber_them(monkeypatch):
    def f(q, k, v, shown):
        return (q @ k.mT).masked_fill(~shown, -math.inf).softmax(-1) @ v

    choose, forced = Variants.choose, Constraints(strategy="split", programs=20)
    monkeypatch.setattr(Variants, "choose", lambda self, sizes, off, _=None: choose(self, sizes, off, forced))
    q, k, v = qkv("cpu", dtype=torch.float32)
    args = q[:, :, :3], k, v, torch.arange(LENGTH) > 150
    torch.testing.assert_close(compile_afresh(f, dynamic=True, simulate=None, products="fused")(*args), f(*args))


@pytest.mark.parametrize("fill", [pytest.param(-math.inf, marks=pytest.mark.sweep), LOWEST])
def test_rows_with_no_visible_key_are_as_in_eager(fill, device):
    def f(q, k, v, padding):
        return (q @ k.mT / 4).masked_fill(distances(q) < 0, fill).masked_fill(padding, fill).softmax(-1) @ v

    assert stores_no_scores(near_float64(f, *qkv(device), torch.arange(LENGTH, device=device) < 70))


@pytest.mark.sweep
def test_a_finite_mask_is_not_skipped_beside_a_bias_that_may_outweigh_it(device):
    def f(q, k, v, bias):
        return (q @ k.mT + bias).masked_fill(distances(q) < 0, LOWEST).softmax(-1) @ v

    near_float64(f, *qkv(device), torch.full((1, 2, LENGTH, LENGTH), LOWEST, device=device, dtype=BF16), trains=False)


@pytest.mark.sweep
@pytest.mark.parametrize("mask", [lambda s, far: s.masked_fill(far, -1e4), lambda s, far: s + far * -1e4])
def test_a_moderate_fill_hides_only_the_scores_that_it_outweighs(mask, device):
    def f(q, k, v):
        return mask(q @ k.mT / 4, distances(q) < 0).softmax(-1).to(v.dtype) @ v

    (q, k, v), compiled = qkv(device, length=512), compile_afresh(f)
    spoilt = v.index_fill(2, torch.arange(128, 512, device=device), math.nan)
    assert compiled(q, k, spoilt)[:, :, :128].isfinite().all()
    assert compiled(q * 100, k * 100, spoilt).isnan().all()
    near_float64(f, q, k, v)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_sdpa_with_a_mask_joins_the_nest(dynamic, device):
    def f(q, k, v, document):
        shown = (document[:, None] == document) & (distances(q) >= 0)
        return F.scaled_dot_product_attention(q, k, v, shown, enable_gqa=True)

    document = torch.arange(LENGTH, device=device) // 150
    assert stores_no_scores(near_float64(f, *qkv(device, groups=2), document, trains=dynamic, dynamic=dynamic))


def test_sdpa_stays_a_call_where_the_library_is_quicker(device):
    with braze.explain() as report:
        compile_afresh(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True))(*qkv(device))
    assert (report.graphs[0].launches, len(report.graphs[0].library_calls)) == (0, 1)


def two_softmaxes(q, k, v):
    first, second = (q @ k.mT / 4).softmax(-1).chunk(2, dim=1)
    return (first - 0.2 * second) @ v[:, :1]


def sinks(q, k, v):
    scores = q @ k.mT / 4
    return torch.cat([scores, q[:, :, :1, :1].expand(-1, -1, LENGTH, 1)], -1).softmax(-1)[..., :-1] @ v


def by_hand(q, k, v):
    scores = torch.einsum("bhid,bhjd->bhij", q, k) * 64
    powers = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return torch.einsum("bhij,bhjd->bhid", powers / powers.sum(-1, keepdim=True), v)


@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("f", [two_softmaxes, sinks, pytest.param(by_hand, marks=pytest.mark.sweep)])
def test_other_work_between_the_products(f, trains, device):
    graphs = near_float64(f, *qkv(device), trains=trains)
    assert stores_no_scores(graphs) and (trains or graphs[0].launches == 1)


@pytest.mark.sweep
def test_a_gradient_that_the_user_changed_is_not_taken_from_the_result(device):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, grad: 2 * grad)

    near_float64(lambda q, k, v: Doubled.apply((q @ k.mT / 4).softmax(-1)) @ v, *qkv(device))


@pytest.mark.sweep
@pytest.mark.usefixtures("each_target")
@pytest.mark.parametrize("after", [lambda p: p, torch.nan_to_num], ids=["plain", "cleared"])
def test_huge_scores_in_f32_have_the_same_bits_in_every_kernel(after, device):
    q, k, v = qkv(device, dtype=torch.float32)
    f = compile_afresh(lambda q, k, v: after((q @ k.mT).softmax(-1)) @ v, products="fused")
    with braze.explain() as report:
        out, _, _, grad_v = results(f, [q * 1e4, k * 1e4, v], trains=True)
    chosen = F.one_hot((q.double() @ k.double().mT).argmax(-1), LENGTH).float()
    want, want_grad_v = results(lambda v: chosen @ v, [v], trains=True)
    torch.testing.assert_close((out, grad_v), (want, want_grad_v))
    assert not any(graph.library_calls for graph in report.graphs)


@pytest.mark.sweep
def test_the_result_may_be_changed_before_the_backward_pass(device):
    def f(q, k, v):
        return torch.bmm(torch.bmm(q, k.mT).softmax(-1), v)

    args, compiled = [x[0] for x in qkv(device, length=32)], compile_afresh(f)
    got = results(lambda *x: compiled(*x).mul_(2), args, trains=True)
    torch.testing.assert_close(got, results(lambda *x: 2 * compiled(*x), args, trains=True), rtol=0, atol=0)


def test_the_gradient_drops_the_weights_that_the_result_did(device):
    q, k, _ = qkv(device, length=32)
    eye = torch.eye(32, device=device, dtype=BF16).repeat(1, 2, 1, 1).requires_grad_()
    weights = compile_afresh(lambda q, k, v: F.dropout((q @ k.mT / 4).softmax(-1), 0.25) @ v)(q, k, eye)
    (grad,) = torch.autograd.grad(weights, eye, eye.detach())
    assert torch.equal(grad.mT == 0, weights == 0) and 0.2 < (weights == 0).float().mean() < 0.3


def test_dropped_scores_are_independent_of_their_neighbours():
    generator = torch.Generator().manual_seed(0)
    rows, columns = torch.randint(-(2**31), 2**31, (2, 2048), generator=generator, dtype=torch.int32)
    signs = kept_by(rows[:, None], columns, 2**31).float() * 2 - 1
    pairs = signs[1:] * signs[:-1]
    for terms in (signs, pairs, signs[:, 1:] * signs[:, :-1], pairs[:, 1:] * pairs[:, :-1]):
        assert terms.mean().abs() < 4 / 2048


@pytest.mark.sweep
def test_the_example_is_one_kernel(device, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["attention.py", "--device", device])
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "attention.py"), run_name="__main__")
    assert "launches: 1, library calls: 0" in capsys.readouterr().out
