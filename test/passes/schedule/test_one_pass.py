"""Sums that wait for a reduction of their own row, against float64, on rows built to cancel, overflow and underflow."""

import pytest
import torch
import torch.nn.functional as F
from support import compile_afresh

import braze
from braze.passes.variants import Constraints, Variants

LENGTH = 1500
EPSILON = torch.finfo(torch.float32).eps


def hard_rows(device):
    """Each row is hard in a way of its own."""
    noise, ramp = torch.randn(14, LENGTH), torch.linspace(0, 1, LENGTH)
    rows = [noise[0], noise[1] + 3e4, noise[2] * 1e-3 - 1e3, noise[3] * 30, noise[4] * 1e15, noise[5] * 1e-15]
    rows += [ramp * 1e-3, ramp * 200, -ramp * 200, noise[6] + 1e3 * (ramp > 0.5), torch.full_like(ramp, 1e7)]
    for at, size in ((0, 1e4), (0, -1e4), (17, 85.0), (LENGTH - 1, 1e4)):
        rows.append(noise[7].index_fill(0, torch.tensor(at), size))
    return torch.stack(rows).to(device)


def centred(x):
    return x - x.mean(-1, True)


def below(x):
    return x - x.amax(-1, True)


def one_pass(x, y):
    log_p, mask = x.log_softmax(-1), y > y[:, :1]
    return {
        "logsumexp": x.logsumexp(-1),
        "total": below(x).exp().sum(-1),
        "entropy": -(x.softmax(-1) * log_p).sum(-1),
        "entropy from logs": (-log_p.exp() * log_p).sum(-1),
        "masked share": (x.softmax(-1) * mask).sum(-1),
        "beside a sink": (x - x.amax(-1, True).clamp(min=1)).exp().sum(-1),
        "smoothing": log_p.sum(-1),
        "soft targets": (y.abs() * log_p).sum(-1),
        "layer norm": torch.native_layer_norm(x, x.shape[-1:], None, None, 1e-30)[2][:, 0],
        "squares": centred(x).square().sum(-1),
    }


def two_passes(x, y):
    return {
        "distance": (F.normalize(x) - F.normalize(y)).norm(dim=1),
        "centred error": (centred(x) - centred(y)).square().sum(-1),
        "scaled norm": (x * 1e20 / (x * 1e20).abs().amax(-1, True)).square().sum(-1),
        "another row's maximum": (x - y.amax(-1, True)).exp().sum(-1),
        "huge weights": (x.softmax(-1) * (y.sign() + 2) * 1e38).sum(-1),
        "divergence": (x.softmax(-1) * (x.log_softmax(-1) - y.log_softmax(-1))).sum(-1),
    }


@pytest.fixture(params=["loop", "split"])
def in_pieces(request, monkeypatch):
    choose, forced = Variants.choose, Constraints(strategy=request.param, programs=3)
    monkeypatch.setattr(Variants, "choose", lambda self, sizes, off, _=None: choose(self, sizes, off, forced))


def nearly(x):
    return x * (1 + 1e-4 * torch.randn_like(x))


def errors(run, f, x, y):
    right = f(x.double(), y.double())
    return torch.stack([(value - right[name]).abs() for name, value in run(x, y).items()])


@pytest.mark.parametrize("f", [one_pass, two_passes])
def test_as_close_to_float64_as_eager(f, in_pieces, each_target, device):
    x = hard_rows(device)
    y = nearly(x)
    right = f(x.double(), y.double())
    # Eager may be right by luck, so its error is taken on many inputs of the same kind.
    # On a GPU, a row with one huge element has its worst distance, 2 ulps of that element, in a few draws of 100.
    orders = torch.rand(1024 if device == "cuda" else 64, LENGTH).argsort()
    alike = [(x, y), *((x[:, order], nearly(x[:, order])) for order in orders)]
    eager = torch.stack([errors(f, f, *pair) for pair in alike]).amax(0)
    # A GPU's quick exponential is off by the rounding of its argument, and flushes denormals.
    allowed = 4 * eager + 32 * EPSILON * torch.stack(list(right.values())).abs() + torch.finfo(torch.float32).tiny
    wrong = ~(errors(compile_afresh(f, strict=True), f, x, y) <= allowed) & eager.isfinite()
    assert [(list(right)[formula], row) for formula, row in wrong.nonzero().tolist()] == []


def test_squares_that_overflow_are_infinite(in_pieces, each_target, device):
    x = torch.randn(3, 300, device=device) * 1e25
    assert compile_afresh(lambda x: centred(x).square().sum(-1))(x).isposinf().all()


def test_infinite_weights_of_log_probabilities(in_pieces, each_target, device):
    def f(x, w):
        return (x.log_softmax(-1) * w).sum(-1)

    x, w = torch.randn(2, 6, 300, device=device)
    x[:4, 40], x[4:, 7] = torch.tensor([5.0, 5.0, 1e3, 1e3]), -torch.inf
    w[[0, 2], 40], w[[1, 3], 200], w[4, 7], w[5, 7] = torch.inf, -torch.inf, -torch.inf, 0
    torch.testing.assert_close(compile_afresh(f)(x, w), f(x, w), equal_nan=True)


def test_softmax_losses_and_norms_read_a_long_row_once():
    def f(x, labels, soft):
        return (
            F.cross_entropy(x, labels, label_smoothing=0.1, reduction="none"),
            F.cross_entropy(x, soft, reduction="none"),
            *(value for name, value in one_pass(x, x).items() if name != "masked share"),
        )

    x = torch.randn(2, 70_000)
    with braze.explain() as report:
        compile_afresh(f, simulate="sm_90")(x, torch.tensor([3, 5]), x.softmax(-1))
    # A split row that took two passes would take two launches.
    assert report.graphs[0].launches == 1
