"""Every schedule gives eager's answers. Small inputs would not choose most of them, so each is forced."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, check, compile_afresh

from braze.dialects.target import Target
from braze.passes.variants import Constraints, Variants

INF, NAN = float("inf"), float("nan")


STRATEGIES = [None, "resident", "loop", "split"]


@pytest.fixture(params=STRATEGIES)
def strategy(request, monkeypatch):
    choose = Variants.choose
    forced = Constraints(strategy=request.param, programs=3)
    if request.param:
        monkeypatch.setattr(Variants, "choose", lambda self, sizes, off, _=None: choose(self, sizes, off, forced))


def swept(*slow):
    """Leaves these strategies to the sweep, for a test whose kind of reduction another runs under them."""
    each = [pytest.param(name, marks=[pytest.mark.sweep] * (name in slow)) for name in STRATEGIES]
    return pytest.mark.parametrize("strategy", each, indirect=True)


def awkward_rows(device, length=203):
    x = torch.randn(12, length, device=device)
    x[0] = -INF
    x[1, :150] = -INF
    x[2, 170:] = -INF
    x[3, 77] = NAN
    x[4, 190] = INF
    x[5, [3, 130]] = INF
    x[6] = 2.5
    x[7] += 3e4
    x[8] = torch.finfo(torch.float32).min
    x[9, [20, 199]] = NAN
    x[10] *= 1e3
    return x


def test_exponentials_about_a_maximum(strategy, device):
    def f(x, y):
        p, log_p = x.softmax(-1), x.log_softmax(-1)
        return p, x.logsumexp(-1), -(p * log_p).sum(-1), (p * (log_p - y.log_softmax(-1))).sum(-1), (p * y).sum(-1)

    x = awkward_rows(device)
    check(f, x, torch.randn_like(x) + 100, strict=True, rtol=1e-4, atol=1e-4)


def test_extremes_and_their_positions(strategy, device):
    def f(x, ties):
        return *x.max(1), *x.min(1), x.argmax(), ties.argmax(1), ties.argmin(0), ties.bool().all(1), (ties > 1).any()

    check(f, awkward_rows(device), torch.randint(3, (70, 90), device=device), strict=True)


@pytest.mark.sweep
def test_variances(strategy, device):
    def f(x, shifted):
        return *torch.var_mean(x, 1), shifted.var(1), shifted.var(), F.layer_norm(x[6:], x.shape[1:])

    x = awkward_rows(device)
    x[6], x[7], x[8] = 1e20, 0, -3
    check(f, x, torch.randn(5, 300, device=device) * 0.1 + 1e3, strict=True, rtol=1e-3, atol=1e-5)


def test_empty_axes(strategy, device):
    def f(x):
        return x.sum(1), x.prod(1), x.mean(1), x.sum(0), x.logsumexp(1), x.cumsum(1), (x > 0).all(1)

    check(f, torch.empty(7, 0, device=device))


def test_scans(strategy, device):
    def f(x, y, whole):
        return y.exp().cumsum(1) * 2, (1 + y / 50).cumprod(0), *x.cummax(1), x.logcumsumexp(1), whole.cumsum(0)

    x = awkward_rows(device)
    whole = torch.randint(-9, 9, (333,), device=device)
    check(f, x, torch.randn(37, 70, device=device), whole, strict=True, rtol=1e-4, atol=1e-4)


def test_rows_and_columns(strategy, device):
    def f(x, w, b):
        return F.layer_norm(x, w.shape, w, b), x.sum(0), x.sum(1)

    x, w, b = (torch.randn(shape, device=device) for shape in ((45, 24), (24,), (24,)))
    check(f, x, w, b, grad=True, strict=True, rtol=1e-4, atol=1e-4)


@pytest.mark.sweep
@swept("loop", "split")
def test_norms_over_several_axes(strategy, device):
    def f(x, w, b):
        last = x.contiguous(memory_format=torch.channels_last)
        return F.batch_norm(last, None, None, w, b, training=True), F.group_norm(x, 2, w, b)

    x, w, b = (torch.randn(shape, device=device) for shape in ((3, 6, 5, 7), (6,), (6,)))
    check(f, x, w, b, grad=True, strict=True, rtol=1e-4, atol=1e-4)


@swept(None)
def test_nested_reductions(strategy, device):
    def f(x, y):
        distances = (x[:, None] - y[None]).square().sum(-1)
        return distances.amin(1), (-distances).logsumexp(1).sum()

    x, y = torch.randn(40, 3, device=device), torch.randn(50, 3, device=device)
    check(f, x, y, grad=True, strict=True, rtol=1e-4, atol=1e-4)


@swept(None, "resident")
def test_symbolic_sizes(strategy, device):
    def f(x):
        return x.softmax(-1), x.var(1), x.argmax(1), x.sum(0), x.cumsum(1)

    first, *others = (torch.randn(shape, device=device) for shape in ((5, 64), (19, 37), (2, 2)))
    check(f, first, then=[(x,) for x in others], dynamic=True, strict=True, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_long_rows_of_odd_length(dtype, device):
    def f(x, labels):
        return F.cross_entropy(x.float(), labels), x.log_softmax(-1)

    choose = Variants.choose
    x = torch.randn(5, 1003, device=device, dtype=dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Variants, "choose", lambda s, sizes, off, _=None: choose(s, sizes, off, Constraints(strategy="loop"))
        )
        rtol = 2e-2 if dtype is torch.bfloat16 else 1e-5
        check(f, x, torch.randint(1003, (5,), device=device), grad=True, strict=True, rtol=rtol, atol=rtol)


@pytest.mark.sweep
def test_copies_of_the_code_are_bounded(device):
    """Each window of 6 x 6 would get 36 copies of every load and store."""

    def f(x):
        return [x.amax(3, keepdim=True) * scale + x.amin(2, keepdim=True) - x for scale in range(2, 8)]

    x = torch.randn(2, 4, 6, 6, device=device).contiguous(memory_format=torch.channels_last)
    (graph,) = check(f, x, strict=True).graphs
    assert all(kernel.ttir.count("tt.store") + kernel.ttir.count("tt.load") <= 128 for kernel in graph.kernels)


def test_one_tensor_along_two_lanes_of_the_same_size(device):
    check(lambda x: x[:, None] - x[None], torch.randn(4, 9, device=device), strict=True)


@pytest.mark.parametrize("scan", [torch.cumsum, pytest.param(torch.cumprod, marks=pytest.mark.sweep)])
def test_a_scan_carries_the_total_of_a_tile_as_it_was_loaded(scan, device):
    """Triton would take the total out of the loop. A CPU's f32 is widened first, so it takes f64 to show that there."""

    def f(x, w):
        return ((x - x.abs().amax(1, True)) * w).sum(1), scan(x, 1)

    x = 1 + torch.randn(2, 2, 16384, dtype=torch.float64, device=device).permute(1, 2, 0) / 1000
    check(f, x, torch.randn(2, 16384, 6, dtype=torch.float64, device=device)[..., ::3], dynamic=True, strict=True)


@pytest.mark.parametrize("strategy", [pytest.param(None, marks=pytest.mark.sweep), "loop"], indirect=True)
def test_sweeps_that_turn_back(strategy, device, monkeypatch):
    monkeypatch.setattr(Target, "shared_cache_bytes", 0)
    x, y = torch.randn(3, 75, device=device), torch.randn(70, 48, device=device)
    check(lambda x, y: (x.softmax(1), y - y[0]), x, y)


def test_zeros_and_idle_lanes_in_divisions(device):
    x, divisors = torch.randn(6, 100, device=device).relu(), torch.tensor([3, -7, 0, INF, 1e-42, NAN], device=device)
    x[:, ::3] *= -1
    quotients = compile_afresh(lambda x, d: (x / d[:, None], x / x[0].abs().sqrt()))(x, divisors)
    for got, want in zip(quotients, (x / divisors[:, None], x / x[0].double().abs().sqrt().float()), strict=True):
        assert_same(got, want, rtol=0, atol=0)
        assert torch.equal(got.nan_to_num().signbit(), want.nan_to_num().signbit())


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_columns_in_a_pipelined_loop(dynamic, device):
    def f(x, total):
        total += x.amax(0)
        return (x - x.mean(0)) / x.std(0)

    calls = [(torch.randn(rows, 48, device=device) + 3, torch.ones(48, device=device)) for rows in (100003, 99840)]
    (graph,) = check(f, *calls[0], then=calls[1 : 1 + dynamic], dynamic=dynamic, rtol=1e-4, atol=1e-4).graphs
    assert dynamic or any("tt.num_stages" in kernel.ttir for kernel in graph.kernels)


def test_a_thread_takes_short_columns_whole(device):
    def f(x):
        return x.softmax(1), *x.max(1), x.var(1)

    x = awkward_rows(device)[:, [0, 3, 20, 77, 130, 149, 150, 169, 170, 190, 199, 202]].T.repeat(2, 1, 401)
    # A GPU's variance needs the sum to be in range.
    x[..., 8::12] /= 16
    assert "tt.reduce" not in "".join(kernel.ttir for kernel in check(f, x, rtol=1e-3, atol=1e-5).graphs[0].kernels)


def test_a_product_on_lanes_keeps_few_warps(device):
    def f(x, w):
        y = x @ w
        return y - y.mean(1, keepdim=True)

    x, w = torch.randn(512, 24, 32, device=device), torch.randn(32, 16, device=device)
    assert [kernel.warps for kernel in check(f, x, w, rtol=1e-4, atol=1e-4).graphs[0].kernels] == [2]


def test_a_short_axis_beside_column_partials_adds_no_warps(device):
    def f(x, experts):
        y = x * x.mean(1, keepdim=True)
        return x.sum(0), (y[:, None] * experts).sum(2)

    x, experts = torch.randn(512, 1024, device=device), torch.randn(512, 4, 1024, device=device)
    assert max(kernel.warps for kernel in check(f, x, experts, rtol=1e-4, atol=1e-4).graphs[0].kernels) == 4
