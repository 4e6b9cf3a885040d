"""Scatters that reduce, bags, segments and sorting, against eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from cases import refused
from support import assert_same, check, compile_afresh

import braze
from braze.frontend.importer import addressing
from braze.frontend.importer.builder import Builder

INF, NAN = math.inf, math.nan
CLOSE = {"rtol": 1e-4, "atol": 1e-5, "strict": True}
sweep = pytest.mark.sweep


def calls(report):
    return [call for graph in report.graphs for call in graph.library_calls]


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, *(pytest.param(t, marks=sweep) for t in (torch.float64, torch.bfloat16, torch.int16, torch.int64))],
)
def test_scatters_that_take_extremes_and_means(device, dtype):
    def f(base, values, index):
        spread = index[:, None].expand_as(values)
        return [
            base.scatter_reduce(0, spread, values, how, include_self=own)
            for how in ("amax", "amin")
            for own in (True, False)
        ]

    base, values = (torch.randint(-9, 9, shape, device=device).to(dtype) for shape in ((6, 3), (20, 3)))
    index = torch.randint(5, (20,), device=device)
    if dtype.itemsize == 8:
        check(lambda x, v: x.index_reduce(0, index, v, "mean", include_self=False), base, values, strict=True)
    if dtype.is_floating_point:
        values[:4, 0], base[1:3, 1] = torch.tensor([NAN, -NAN, INF, -INF]), NAN
        values[:, 2] = -INF
    check(f, base, values, index, strict=True)


def test_deterministic_scatters_use_no_atomics_on_floats(device, deterministic):
    def f(x, values, index):
        return (
            x.index_add(0, index, values),
            x.index_put((index - 7,), values),
            x.t().scatter_add(1, index.view(3, 4), values.view(3, 12)),
        )

    args = torch.randn(7, 3, device=device), torch.randn(12, 3, device=device), torch.randint(6, (12,), device=device)
    (graph,) = check(f, *args, **CLOSE).graphs
    atomics = [line for kernel in graph.kernels for line in kernel.ttir.splitlines() if "atomic_rmw" in line]
    assert atomics and not any("f32" in line for line in atomics)


@pytest.mark.parametrize(
    ("mode", "settings"),
    [
        ("mean", {"padding_idx": 3}),
        pytest.param("sum", {"include_last_offset": True}, marks=sweep),
        pytest.param("max", {"padding_idx": 3}, marks=sweep),
        pytest.param("max", {}, marks=sweep),
    ],
)
def test_bags_of_any_length(device, mode, settings):
    def f(table, indices, offsets):
        return F.embedding_bag(indices, table.round(), offsets, mode=mode, **settings) + F.embedding_bag(
            indices, table, offsets, mode=mode, **settings
        )

    indices, offsets = torch.randint(9, (70,), device=device), torch.tensor([0, 0, 1, 2, 39, 39, 44, 70], device=device)
    indices[1] = 3
    table = torch.randn(9, 5, device=device)
    table[indices[2], 0] = table[indices[40], 1] = NAN
    check(f, table, indices, offsets, grad=True, **CLOSE)


def test_a_last_offset_in_eagers_slow_paths(device):
    """With padding or a maximum, eager's kernel writes past its result if an index lies after the last offset."""

    def f(table, indices, offsets):
        return F.embedding_bag(indices, table, offsets, mode="max", include_last_offset=True, padding_idx=1)

    indices, offsets = torch.randint(9, (12,), device=device), torch.tensor([0, 3, 3, 12], device=device)
    check(f, torch.randn(9, 5, device=device), indices, offsets, simulate=None, strict=True)


@sweep
def test_a_range_of_offsets_may_end_the_only_bag_early():
    def f(table, indices):
        return F.embedding_bag(indices, table, torch.arange(0, 4, 3), mode="sum", include_last_offset=True)

    check(f, torch.randn(9, 5), torch.randint(9, (12,)), **CLOSE)


@sweep
def test_bags_of_one_length_and_of_new_sizes(device):
    def f(table, indices, weights):
        offsets = torch.arange(0, len(indices), 3, device=device) ** 2 // len(indices)
        ragged = F.embedding_bag(indices[:, 0], table, offsets, mode="sum", per_sample_weights=weights[:, 0])
        return ragged, F.embedding_bag(indices, table, mode="sum", per_sample_weights=weights)

    def args(count):
        return (
            torch.randn(9, 5, device=device),
            torch.randint(9, (count, 4), device=device),
            torch.randn(count, 4, device=device),
        )

    check(f, *args(30), then=[args(47)], grad=True, dynamic=True, **CLOSE)


@pytest.mark.parametrize(("indices", "offsets"), [([0, 9, 1], [0, 2]), ([0, 1, 1], [1, 2]), ([0, 1, 1], [0, 4])])
def test_bad_bags_are_errors(indices, offsets):
    refused(F.embedding_bag, torch.tensor(indices), torch.ones(9, 2), torch.tensor(offsets), match=None)


@sweep
@pytest.mark.parametrize("how", ["sum", "mean", "max", "prod"])
def test_segments(device, how):
    x = torch.randint(-2, 3, (40, 3), device=device).float()
    lengths = torch.tensor([3, 0, 1, 30, 0, 6], device=device)
    check(
        lambda x: torch.segment_reduce(x * 0.5, how, lengths=lengths, initial=0.5),
        x,
        grad=True,
        fullgraph=False,
        **CLOSE,
    )


def test_a_loop_over_segments_ends_with_the_longest(device):
    """If it ran over all the items for each bag, this would take the interpreter many minutes."""
    indices, offsets = torch.randint(9, (60000,), device=device), torch.arange(0, 60000, 3, device=device)
    check(F.embedding_bag, indices, torch.randn(9, 2, device=device), offsets, **CLOSE)


@sweep
def test_jagged_and_padded(device):
    def f(x, offsets):
        padded = torch.ops.aten._jagged_to_padded_dense_forward(x, [offsets], [5], -1.0)
        runs = torch.repeat_interleave(offsets.diff(), output_size=9)
        return padded, torch.ops.aten._padded_dense_to_jagged_forward(padded * 2, [offsets], 9), runs

    check(f, torch.randn(9, 3, device=device), torch.tensor([0, 2, 2, 7, 9], device=device), strict=True)


@sweep
@pytest.mark.parametrize(("count", "bins"), [(300, 7), (50000, 200)])
def test_histogram(device, count, bins):
    x = (torch.randn(count, device=device) * 20).round() / 8
    x[:4] = torch.tensor([NAN, INF, -3, 4])
    check(lambda x: torch.histc(x, bins, -3, 4), x, strict=True)


@sweep
def test_a_histogram_whose_range_overflows_or_rounds_away_is_eagers():
    check(lambda x: (torch.histc(x * 1e37, 4, -3e38, 3e38), torch.histc(x.sign(), 4, 1, 1 + 1e-9)), torch.randn(50))


def tied(device, *shape):
    x = torch.randint(-3, 4, shape, device=device).float()
    x.view(-1)[:5] = torch.tensor([NAN, -0.0, INF, -NAN, -INF])
    return x


def test_short_rows_are_sorted_in_kernels(device):
    x = tied(device, 5, 11)
    assert calls(check(lambda x, n: (n.argsort(dim=0, stable=True), x.topk(3).values), x, (x > 0).long())) == []


@sweep
def test_sorted_floats_keep_their_ties_and_nans(device):
    report = check(lambda x: (x.sort(stable=True, descending=True), x.sort(dim=0, stable=True)), tied(device, 5, 11))
    assert len(calls(report)) == 2 * (device == "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "k"),
    [((500, 8), 1), ((500, 8), 2), ((500, 64), 4), ((256, 20011), 16), ((256, 16384), 40)],
)
def test_top_k_breaks_ties_as_the_gpu_does(device, shape, k):
    def f(x):
        return x.topk(k), (x * 2).topk(k, largest=False, sorted=k % 4 > 0)

    x = tied(device, *shape) if k <= 8 else (torch.randn(shape, device=device) * 8).round()
    x[1, 1000:] = NAN
    assert len(calls(check(f, x.bfloat16(), rtol=0, atol=0))) == 4 * (k > 8)


@pytest.fixture
def rules_of_a_gpu(monkeypatch):
    """The rules build what they would for a GPU's tensors. Eager's results differ from those only at ties."""
    monkeypatch.setattr(Builder, "on_gpu", property(lambda _: True, lambda *_: None), raising=False)


def distances(queries, points):
    return (queries[:, None] - points).square().sum(-1)


@sweep
def test_a_search_stores_no_distances(device):
    args = torch.randn(512, 3, device=device), torch.randn(8200, 3, device=device)
    (graph,) = check(lambda *args: distances(*args).topk(5, largest=False).values, *args, simulate=None).graphs
    assert "512x8200xf32" not in graph.stages["fuse-independent"]


@sweep
def test_a_gpus_search_for_positions_stores_no_distances(device, rules_of_a_gpu):
    args = torch.randn(512, 3, device=device), torch.randn(8200, 3, device=device)
    with braze.explain() as report:
        values, positions = compile_afresh(lambda *args: distances(*args).topk(32, largest=False), strict=True)(*args)
    assert_same(values, distances(*args).topk(32, largest=False).values)
    assert_same(distances(*args).gather(1, positions), values)
    assert positions.sort().values.diff().all() and "512x8200xf32" not in report.graphs[0].stages["fuse-independent"]


@sweep
def test_a_gpus_routing_makes_no_call(device, rules_of_a_gpu):
    def f(x):
        return [x.softmax(-1).topk(k, largest=k != 3) for k in (1, 2, 3, 4)]

    assert calls(check(f, torch.randn(20, 12, device=device), grad=True, **CLOSE)) == []


@pytest.mark.parametrize("ordered", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_sums_into_a_few_rows_widen_only_those(device, monkeypatch, ordered):
    def f(grad, at, table):
        added = table.index_add(0, at.flatten(), grad.flatten(0, 1))
        return torch.ops.aten.embedding_dense_backward(grad, at, 400, 7, False), added

    monkeypatch.setattr(addressing, "LEAST_SPARED", 0)
    at, table = torch.randint(5, 8, (2, 50), device=device), torch.ones(400, 16, device=device).bfloat16()
    # No bf16 holds 256 + 1, so a sum that rounds at each step would stall.
    grad = torch.ones(2, 50, 16, device=device).bfloat16()
    at[0, 0], grad[0, 0] = 5, 256
    at[0, 1], grad[0, 1], table[9] = 9, -0.0, -0.0
    torch.use_deterministic_algorithms(ordered)
    try:
        with braze.explain() as report:
            got = compile_afresh(f)(grad, at, table)
    finally:
        torch.use_deterministic_algorithms(False)
    want = f(grad.float(), at, table.float())
    assert torch.equal(got[0], want[0].bfloat16()) and "400x16xf32" not in report.graphs[0].stages["bufferize"]
    # Eager's GPU kernel of this one does round at each step.
    assert device == "cuda" or torch.equal(got[1], want[1].bfloat16())
    assert not got[0][9].signbit().any() and (ordered or got[1][9].signbit().all())
