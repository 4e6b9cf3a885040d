"""`flex_attention` as ordinary products and reductions, forward and backward."""

import pytest
import torch
from support import check, compile_afresh
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import braze

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
sweep = pytest.mark.sweep


@pytest.fixture(autouse=True)
def gradients_on_a_cpu(monkeypatch, device):
    """torch refuses them, and the maximum, before it reaches the op. The op's own formulas run anywhere."""
    if device == "cpu":
        monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
        monkeypatch.setattr(flex, "_apply_kernel_options", lambda *_: {"BACKEND": "AUTO"})


def normal(device, *shapes, dtype=torch.float32):
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def documents(device, rows, columns):
    """Causal within each, and the first two rows see nothing."""
    document = torch.arange(max(rows, columns), device=device) // 50

    def keep(b, h, i, j):
        return (j <= i - 2) & (document[i] == document[j])

    return create_block_mask(keep, None, None, rows, columns, device=device)


def assert_expanded(report):
    assert [graph.fallbacks for graph in report.graphs] == [[]] * len(report.graphs) != []


@pytest.mark.sweep
def test_grouped_heads_a_shared_batch_captured_tensors_and_the_statistics(device):
    mask = create_block_mask(lambda b, h, i, j: j < i + b - 1, 2, None, 5, 7, device=device)

    def f(q, k, v, slopes, table):
        def tilt(score, b, h, i, j):
            return score.tanh() * slopes[h] + table[i - j + 6] + table[0]

        wanted = AuxRequest(lse=True, max_scores=True)
        out, aux = flex_attention(q.transpose(1, 2), k, v, tilt, mask, enable_gqa=True, return_aux=wanted)
        return out, aux.lse, aux.max_scores

    args = normal(device, (2, 5, 4, 8), (1, 2, 7, 8), (1, 2, 7, 3), (4,), (11,))
    assert_expanded(check(f, *args, grad=True, rtol=1e-4, atol=1e-5))


@pytest.mark.parametrize(
    ("dtype", "products", "shape"),
    [
        (torch.bfloat16, "fused", (1, 2, 130, 16)),
        pytest.param(torch.bfloat16, "auto", (2, 2, 70, 300), marks=sweep),
        pytest.param(torch.float16, "fused", (2, 4, 130, 24), marks=sweep),
        pytest.param(torch.float32, "fused", (2, 4, 130, 24), marks=sweep),
        pytest.param(torch.bfloat16, "auto", (1, 4, 2048, 128), marks=pytest.mark.gpu),
        pytest.param(torch.float16, "auto", (2, 8, 1000, 64), marks=pytest.mark.gpu),
        pytest.param(torch.bfloat16, "auto", (2, 2, 70, 300), marks=pytest.mark.gpu),
    ],
)
def test_it_is_as_near_to_float64_as_eager(dtype, products, shape, device):
    (batch, heads, length, width), mask = shape, documents(device, shape[2], shape[2])
    q, k, v, upstream = normal(device, shape, *[(batch, heads // 2, length, width)] * 2, shape, dtype=dtype)

    def f(q, k, v):
        # Scores this large would lose much if they were rounded to 16 bits.
        return flex_attention(q, k, v, block_mask=mask, scale=1.0, enable_gqa=True)

    def results(function, dtype):
        leaves = [x.detach().to(dtype).requires_grad_() for x in (q, k, v)]
        out = function(*leaves)
        return [x.double() for x in (out, *torch.autograd.grad(out, leaves, upstream.to(dtype)))]

    exact, eager = results(f, torch.float64), results(f, dtype)
    with braze.explain() as report:
        ours = results(compile_afresh(f, products=products), dtype)
    for got, theirs, want in zip(ours, eager, exact, strict=True):
        assert (got - want).norm() <= 2 * (theirs - want).norm()
    assert_expanded(report)
    if width <= 128:
        assert all(not graph.library_calls for graph in report.graphs)
    if length >= 1000:
        assert max(graph.peak_bytes for graph in report.graphs) < batch * heads * length**2 * dtype.itemsize


@sweep
def test_lengths_may_be_symbolic(device):
    def f(q, k, v):
        length = k.shape[2]
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + (j - i) / length, enable_gqa=True)

    first, second = (normal(device, (b, 4, m, 8), *[(b, 2, n, 8)] * 2) for b, m, n in ((3, 9, 11), (5, 21, 6)))
    report = check(f, *first, then=[second], grad=True, dynamic=True, rtol=1e-4, atol=1e-5)
    assert_expanded(report)
    assert len(report.graphs) == 2


@sweep
def test_gradients_in_float64_lose_nothing_to_the_saved_log_sum(device):
    args = normal(device, *[(2, 2, 12, 8)] * 3, dtype=torch.float64)
    assert_expanded(check(flex_attention, *args, grad=True, rtol=1e-12, atol=1e-12))


@sweep
@pytest.mark.parametrize("grad", [False, True])
def test_without_a_mask_no_lists_are_made(grad, device):
    q, k, v = normal(device, *[(1, 2, 40, 16)] * 3)
    report = check(flex_attention, q, k, v, grad=grad, products="fused", rtol=1e-4, atol=1e-5)
    assert (report.graphs[0].launches, report.graphs[0].library_calls) == (1, [])


@pytest.mark.parametrize(
    ("mod", "products"),
    [
        pytest.param(lambda score, *_: score * 2, "library", id="library"),
        pytest.param(lambda score, *_: torch.special.airy_ai(score), "auto", id="no rule", marks=sweep),
    ],
)
def test_what_is_not_expanded_is_a_listed_fallback(mod, products, device):
    report = check(lambda q: flex_attention(q * 2, q, q, mod) + 1, *normal(device, (1, 2, 8, 16)), products=products)
    assert "flex_attention ran unfused" in str(report)
