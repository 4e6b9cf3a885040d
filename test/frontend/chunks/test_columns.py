"""A product whose columns are used as well as its rows runs in chunks, and is computed again for what needs a total."""

import pytest
import torch
import torch.nn.functional as F
from chunked import TWICE, compiled, loops, results
from support import check

import braze

sweep = pytest.mark.sweep


def inputs(device, rows=23, columns=23, depth=7, dtype=torch.float32):
    a, b = (F.normalize(torch.randn(count, depth, device=device)).to(dtype) for count in (rows, columns))
    return a.requires_grad_(), b.requires_grad_(), torch.tensor(2.0, device=device, requires_grad=True)


def two_way(a, b, temperature):
    logits, pairs = a @ b.T * temperature.exp(), torch.arange(len(a), device=a.device)
    return (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2


def labelled_columns(a, b, temperature):
    logits, labels = (a @ b.T).t() * temperature, torch.arange(len(b), device=a.device) * 5 % len(a)
    weights = a[:, 0].detach().abs()
    return F.cross_entropy(logits + a[:, 1], labels, weights, ignore_index=5, reduction="none")


def by_logsumexp(a, b, temperature):
    logits = a @ b.T * temperature
    return (logits.logsumexp(0) + logits.logsumexp(1) - 2 * logits.diagonal()).mean()


def by_diagonals(a, b, temperature):
    logits = a @ b.T * temperature
    return -(logits.log_softmax(1).diagonal() + logits.T.log_softmax(1).diagonal()).mean()


def hardest(a, b, temperature):
    scores = (a @ b.T).transpose(0, 1).masked_fill(torch.eye(len(b), len(a), device=a.device).bool(), -2)
    return (scores.amax(0).sum() + scores.amin(1, keepdim=True).square().sum()) * temperature


def masked_chunks(a, b, temperature):
    """Some chunks have nothing but -inf in a column."""
    rows, columns = (torch.arange(len(x), device=a.device) for x in (a, b))
    logits = (a @ b.T * temperature).masked_fill(rows[:, None] > columns, -torch.inf)
    return F.cross_entropy(logits.T, columns) + logits.logsumexp(0).mean()


def smoothed(a, b, temperature):
    labels = torch.arange(len(b), device=a.device) % len(a)
    return F.cross_entropy((a @ b.T).T * temperature, labels, label_smoothing=0.1)


def dual_softmax(a, b, temperature):
    logits = a @ b.T * temperature
    return (logits.softmax(0) * logits.softmax(1)).square().sum(1).log().mean()


def returned(a, b, temperature):
    return (a @ b.T * temperature).T.log_softmax(1)


def symmetric(a, b, temperature):
    logits = a @ b.T * temperature
    return (logits + logits.T).logsumexp(0).sum()


@pytest.mark.parametrize(
    ("f", "columns", "expected"),
    [
        (two_way, 23, TWICE),
        *(pytest.param(f, 23, TWICE, marks=sweep) for f in (by_logsumexp, by_diagonals, masked_chunks)),
        *(
            pytest.param(f, columns, TWICE, marks=sweep)
            for f in (labelled_columns, hardest, smoothed, dual_softmax)
            for columns in (23, 31)
        ),
        *(pytest.param(f, 23, [], marks=sweep) for f in (returned, symmetric)),
    ],
)
def test_columns_are_added_up_over_the_chunks(device, f, columns, expected):
    assert loops(f, inputs(device, columns=columns)) == expected


@sweep
@pytest.mark.parametrize("f", [two_way, by_diagonals])
def test_one_pair_of_loops_serves_all_sizes(device, each_target, f):
    assert loops(f, inputs(device), inputs(device, 40, 40, 9), dynamic=True) == TWICE


@sweep
def test_inference_needs_one_loop(device):
    with torch.no_grad():
        assert loops(two_way, inputs(device), verify=True) == ["inference"]


@sweep
def test_a_label_outside_the_rows_is_an_error():
    run = compiled(lambda a, b, labels: F.cross_entropy((a @ b.T).T, labels), simulate=None)
    a, b, _ = inputs("cpu")
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        run(a, b, torch.arange(23) + 1)


@sweep
@pytest.mark.parametrize(("dtype", "depth"), [(torch.bfloat16, 128), (torch.float32, 32), (torch.bfloat16, 272)])
@pytest.mark.parametrize("f", [two_way, by_logsumexp])
def test_no_graph_stores_the_logits(device, f, dtype, depth):
    """Kernels compute a shallow 16-bit product again, and the others run in chunks."""
    count = 16 * depth if depth == 128 else 640
    args = inputs(device, count, count, depth, dtype)
    with braze.explain() as report:
        ours = results(compiled(f, simulate=None), args)
    assert all(f"{count}x{count}x" not in graph.stages["fuse-independent"] for graph in report.graphs)
    exact = results(f, [x.double() for x in args])
    for got, eager, wanted in list(zip(ours, results(f, args), exact, strict=True))[1:3]:
        assert (got - wanted).norm() <= 2 * (eager - wanted).norm()


@sweep
def test_views_of_a_transposed_result_keep_their_strides(device):
    def f(a, b):
        x = (a @ b.T).T.log_softmax(1).T
        return x[:, :3], x[:, 3].as_strided((5,), (1,)) * 1

    a, b, _ = inputs(device, columns=640)
    check(f, a.detach(), b.detach(), products="fused")
