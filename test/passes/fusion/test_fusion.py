"""What fusion promises, counted in launches and buffers."""

import pytest
import torch
import torch.nn.functional as F
from support import check, compare, compile_afresh

import braze
from braze.dialects.mlir import text
from braze.passes.variants import Constraints, Variants


def rms_norm(x, w):
    h = x.float()
    return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * w


def pairwise(a, b):
    return (a - b).sum(-1).amax(-1)


ONE_LAUNCH = {
    "pairwise": (pairwise, (300, 1, 5), (1, 300, 5)),
    "row_statistics": (lambda x: (x.mean(1), x.var(1), x.amin(1), x.argmax(1)), (64, 1000)),
    "block_maximum": (lambda x, w: rms_norm(x, w).unflatten(-1, (-1, 128)).abs().amax(-1), (64, 1024), (1024,)),
    "whole_sum": (lambda x, w: (x * w).square().sum(), (700, 512), (512,)),
    "whole_statistics": (lambda x: (x.mean(), x.var(), x.amin(), x.amax()), (300_000,)),
    "entropy": (lambda x: -(x.softmax(-1) * x.log_softmax(-1)).sum(-1), (4, 70_000)),
    "scan": (lambda x: x.exp().cumsum(-1).log(), (64, 500)),
    "independent": (lambda *xs: [x.sin() for x in xs], (10,), (3, 7), (129,)),
    "transposed": (lambda x, y: x + y.t(), (100, 72), (72, 100)),
}


@pytest.mark.parametrize("name", ONE_LAUNCH)
def test_one_launch_and_only_the_outputs(name, device):
    f, *shapes = ONE_LAUNCH[name]
    args = [torch.randn(shape, device=device) for shape in shapes]
    (graph,) = check(f, *args, strict=True, rtol=1e-4, atol=1e-4).graphs
    outputs = f(*args)
    assert graph.launches == 1
    assert graph.buffers == (1 if isinstance(outputs, torch.Tensor) else len(outputs))


@pytest.mark.sweep
@pytest.mark.parametrize("k", [5, 32, 70])
def test_pairwise_programs_store_no_matrix(k, device):
    def f(x, y):
        distances = (x[:, None] - y[None]).square().sum(-1)
        return distances.amin(1), (-distances / k).logsumexp(1)

    x, y = torch.randn(600, k, device=device), torch.randn(640, k, device=device)
    report = check(f, x, y, grad=True, strict=True, rtol=1e-3, atol=1e-3)
    assert len(report.graphs) == 2
    assert all("600x640" not in graph.stages["fuse-reductions"] for graph in report.graphs)


def test_a_row_sum_is_not_spread_in_the_layout_of_its_row(device):
    """In one kernel, Triton would have each of the 32 threads of a row compute all of its exponentials."""

    def f(x, w):
        return (x.sum(-1, keepdim=True) * w).exp().sum(-1)

    x, w = torch.randn(20_000, 32, device=device) / 32, torch.randn(64, device=device)
    (graph,) = check(f, x, w, rtol=1e-4, atol=1e-4).graphs
    assert max(kernel.ptx.count("ex2.approx") for kernel in graph.kernels) <= 64


def test_a_chain_of_stencils_stays_small(device):
    def f(x):
        for step in range(12):
            x = x.roll(1 << step % 5) + x.flip(0)
        return x

    (graph,) = check(f, torch.randint(-3, 3, (96,), device=device), strict=True).graphs
    assert max(kernel.ttir.count("tt.load") for kernel in graph.kernels) <= 64


@pytest.mark.sweep
def test_a_long_chain_meets_no_recursion_limit(device):
    def f(x):
        for step in range(400):
            x = (x ^ step) * 3
        return x

    check(f, torch.arange(50, device=device), strict=True)


def test_two_runs_give_the_same_bits(device):
    def f(x):
        return x.sum(), x.sum(0), x.var()

    x = torch.randn(3000, 200, device=device)
    compiled = compile_afresh(f)
    assert all(map(torch.equal, compiled(x), compiled(x)))


def test_sixteen_byte_accesses_on_symbolic_sizes(device):
    for width in (16, 48):
        x = torch.randn(37, width, device=device, dtype=torch.bfloat16)
        torch._dynamo.mark_dynamic(x, 0)
        with braze.explain() as report:
            compile_afresh(lambda x: (x * 2).relu(), dynamic=None, simulate="sm_90" if device == "cpu" else None)(x)
        (kernel,) = report.graphs[0].kernels
        assert "ld.global.v4.b32" in kernel.ptx
        assert "st.global.v4.b32" in kernel.ptx


def test_one_graph_serves_every_size_and_offset(device):
    def f(x):
        return F.layer_norm(x, x.shape[-1:]), x.softmax(-1)

    first, *others = (torch.randn(shape, device=device) for shape in ((5, 64), (33, 1000), (3, 70001)))
    odd = torch.randn(4 * 256 + 1, device=device)[1:].view(4, 256).detach()
    report = check(f, first, then=[(x,) for x in (*others, odd)], dynamic=True, strict=True, rtol=1e-4, atol=1e-5)
    assert len(report.graphs) == 1


def test_halves_of_a_row_are_computed_once(device):
    def f(x, w, cos):
        a, b = rms_norm(x, w).chunk(2, dim=-1)
        return torch.cat((-b, a), dim=-1) * cos

    args = (torch.randn(shape, device=device) for shape in ((40, 6, 128), (128,), (40, 1, 128)))
    (graph,) = check(f, *args, strict=True).graphs
    assert graph.launches == 1
    assert "arith.select" not in graph.kernels[0].ttir


@pytest.mark.sweep
def test_many_lengths_need_few_variants():
    """Through a transformer block, forward and backward, without running it."""

    def block(x, w, gain):
        q, k, v = (F.layer_norm(x, gain.shape, gain) @ w).unflatten(-1, (3, 4, 16)).permute(1, 2, 0, 3)
        scores = (q @ k.transpose(1, 2) / 4).softmax(-1)
        return F.gelu(x + (scores @ v).transpose(0, 1).flatten(1))

    x, w, gain = (torch.randn(shape, requires_grad=True) for shape in ((24, 64), (64, 192), (64,)))
    torch._dynamo.mark_dynamic(x, 0)
    with braze.explain() as report:
        compile_afresh(block, dynamic=None, simulate="sm_90")(x, w, gain).sum().backward()
    for graph in report.graphs:
        module = text.parse(graph.stages["reuse-buffers"])
        for kernel in module.kernels.values():
            variants = Variants(module, kernel)
            lengths = range(2, 2002, 10)
            assert len({variants.choose(dict.fromkeys(module.symbols, n), frozenset()) for n in lengths}) <= 8


@pytest.mark.gpu
@pytest.mark.parametrize("k", [5, 32, 256])
def test_pairwise_memory_is_linear(k):
    a, b = torch.randn(16384, 1, k, device="cuda"), torch.randn(1, 16384, k, device="cuda")
    compiled = compile_afresh(pairwise)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with braze.explain() as report:
        got = compiled(a, b)
    used = torch.cuda.max_memory_allocated() - before
    torch.testing.assert_close(got, torch.cat([pairwise(rows, b) for rows in a.split(256)]), rtol=1e-4, atol=1e-4)
    assert used < 16 << 20
    if k == 5:
        assert (report.graphs[0].launches, used) == (1, got.nbytes)


@pytest.mark.gpu
def test_more_elements_than_32_bits_can_index():
    def f(x, at):
        return x + 1, x.view(-1, 4096).amax(1), x.sum(), x[at]

    size = (1 << 31) + 4096 * 5
    x = torch.randint(100, (size,), device="cuda", dtype=torch.int8)
    x[-1] = 120
    at = torch.tensor([0, 1 << 31, size - 1, -2], device="cuda")
    for dynamic in (False, True):
        assert all(map(torch.equal, compile_afresh(f, dynamic=dynamic, strict=True)(x, at), f(x, at)))


@pytest.mark.parametrize(("rows", "error"), [(0, "should be positive"), (3, "out of")])
def test_an_index_is_checked_even_if_the_source_ignores_it(rows, error):
    def f(at):
        return F.embedding(at, torch.ones(rows, 4)) + 1

    with pytest.raises((IndexError, RuntimeError), match=error):
        compile_afresh(f)(torch.tensor([1, 7]))


def test_a_size_that_shrinks_as_data_grows(device):
    def f(x, count):
        start = count.item()
        torch._check(start >= 0)
        torch._check(start <= 8)
        return x[start:] * 2

    x, (first, *others) = torch.randn(8, device=device), torch.tensor([3, 0, 8], device=device)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check(f, x, first, then=[(x, count) for count in others])


@pytest.mark.usefixtures("default_products")
def test_a_sum_that_is_computed_twice_equals_itself(device):
    def f(x, y, w):
        distances = (x[:, None] * y[None]).sum(-1)
        # The product keeps the minimum and the comparison in kernels of their own.
        least = distances.amin(1, keepdim=True) @ w
        totals = x.sum(1)
        return (distances == least).sum(1), (totals == totals.amax()).sum()

    x, y = torch.randn(700, 24, device=device), torch.randn(60, 24, device=device)
    (graph,) = check(f, x, y, torch.ones(1, 1, device=device), strict=True).graphs
    assert graph.stages["fuse-reductions"].count("ordered = true") == 2


@pytest.mark.parametrize("normalise", [torch.softmax, lambda s, dim: s.log_softmax(dim).exp()])
def test_the_weights_of_large_sums_that_are_computed_twice_add_up_to_one(normalise, each_target, device):
    x, y = torch.randn(64, 8, device=device) * 1e3, torch.randn(20_000, 8, device=device) * 1e3
    weights = compile_afresh(lambda x, y: normalise((x[:, None] * y).sum(-1), -1))(x, y)
    torch.testing.assert_close(weights.sum(-1), x.new_ones(64))


def test_sums_are_stored_before_a_maximum_that_is_split(each_target, device, monkeypatch):
    def f(x, y):
        sums, totals = (x[:, None] * y).sum(-1), (y * y).sum(-1)
        others = (x[:, None] * y).abs().sum(-1).softmax(-1)
        return sums.softmax(-1), others.sqrt().sum(0).sum(), (totals == totals.amax()).sum()

    choose, forced = Variants.choose, Constraints(strategy="split", shrink=4)
    monkeypatch.setattr(Variants, "choose", lambda self, sizes, off, _=None: choose(self, sizes, off, forced))
    x, y = torch.randn(24, 67, device=device) * 1e3, torch.randn(9, 67, device=device) * 1e3
    weights, roots, greatest = compile_afresh(f)(x, y)
    torch.testing.assert_close((weights.sum(-1), roots, greatest.item()), (x.new_ones(24), x.new_tensor(24), 1))


def test_a_softmax_of_sums_that_is_split_and_then_summed_has_no_nan(each_target, device, monkeypatch):
    def f(a, b, c, keys, scales):
        low_a, low_b = a - a.amin(1, True), b - b.amin(1, True)
        weights = (b[..., None, :] * keys).sum(-1).softmax(-1)
        beside = (low_a * (low_a - low_b)).sum(1), (a[..., None, :] - c).square().sum(-1)
        return beside, (weights[..., None] * scales).sin().sum(1)

    choose, forced = Variants.choose, Constraints(strategy="split", programs=3)
    monkeypatch.setattr(Variants, "choose", lambda self, sizes, off, _=None: choose(self, sizes, off, forced))
    a, b, c, keys, scales = (torch.randn(s, device=device) for s in [(5, 8, 12), (5, 8, 12), (8, 12), (4, 12), (32,)])
    compare(f, compile_afresh(f), (a, b, c, keys * 3e15, scales))


def test_a_maximum_of_sums_that_is_compared_only_with_a_number_still_merges(device):
    """`logsumexp` asks whether its maximum is infinite."""
    x, y = torch.randn(300, 16, device=device), torch.randn(200, 16, device=device)
    (graph,) = check(lambda x, y: (x[:, None] * y[None]).sum(-1).logsumexp(1), x, y, strict=True).graphs
    assert graph.refused == []
