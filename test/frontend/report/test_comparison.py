"""`braze.compare`."""

import dataclasses
import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import braze
from braze.frontend.report.comparison import Comparison, Figures


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setenv("BRAZE_OPTIONS", "")
    monkeypatch.setattr("braze.frontend.report.comparison.BATCH_US", 0)


def test_compare_gives_each_backend_a_row(device):
    def f(x, count):
        count += 1
        return (x * count).exp().softmax(-1)

    x, count = torch.rand(64, 64, device=device, requires_grad=True), torch.zeros((), device=device)
    rows = braze.compare(f, x, count, backends=["absent", "braze"])
    assert count == 0 and x.grad is None and "absent" in rows["absent"].failed
    assert rows["eager"].error == 0 and 0 <= rows["braze"].error < 1e-4 and rows["braze"].first_s > 0
    assert x.nbytes <= rows["braze"].peak_bytes < rows["eager"].peak_bytes and len(str(rows).splitlines()) == 4


def test_compare_judges_writes_and_all_gradients_together(device):
    def wrong(graph, _):
        return lambda x: (x.mul_(3), ())[1]

    # The gradient of the bias is zero but for rounding.
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).to(device)
    x = torch.randn(8, 4, device=device, requires_grad=True).exp()
    assert braze.compare(net, x, backends=["braze"])["braze"].error < 1e-4 and net[1].num_batches_tracked == 0
    torch._dynamo.register_backend(wrong, "triples")
    rows = braze.compare(lambda x: (x.mul_(2), None)[1], torch.ones(4, device=device), backends=["triples"])
    assert rows["triples"].error == pytest.approx(0.5)
    with pytest.raises(ValueError, match="runs the backward pass itself"):
        braze.compare(lambda x: (y := net(x).sum(), y.backward())[0], x)


def test_state_in_a_closure_is_put_back_and_a_result_that_cancels_is_not_judged(device):
    @dataclasses.dataclass
    class Result:
        moved: torch.Tensor
        cancelled: torch.Tensor

    def f(x):
        return Result(x * count.add_(1), net(x).sum())

    net = torch.nn.Sequential(torch.nn.LazyLinear(8), torch.nn.BatchNorm1d(8)).to(device)
    x, count = torch.randn(16, 8, device=device), torch.zeros((), device=device)
    assert braze.compare(f, x, backends="braze")["braze"].error < 1e-4
    assert count == 0 and net[1].num_batches_tracked == 0 and not net[1].running_mean.any()


def test_what_cannot_be_compared_is_refused_with_its_cause(device):
    def train(x):
        net(x).sum().backward()
        torch.optim.SGD(net.parameters()).step()

    def grow(x):
        cache[0] = torch.cat([cache[0], x])
        return cache[0][:1]

    net, x = torch.nn.Linear(4, 4, device=device), torch.ones(2, 4, device=device)
    cache, counter, hidden, weight = [x], itertools.count(1), net(x), net.weight.detach().clone()
    for f, cause in [
        (train, "runs the backward pass itself"),
        (grow, "a tensor that the one before made"),
        (lambda x: x * next(counter), "two calls in eager differ"),
        (lambda x: x * hidden, "history was made outside"),
        (lambda x: checkpoint(torch.sin, net(x), use_reentrant=True), "needs use_reentrant=False"),
    ]:
        with pytest.raises(ValueError, match=cause):
            braze.compare(f, x, backends=[])
    assert net.weight.equal(weight) and net.weight.grad is None
    hidden.sum().backward()


@pytest.mark.parametrize("f", [torch.nn.Tanh(), lambda x: x.tanh()])
def test_eager_is_eager_and_no_compile_is_left_behind(f, device):
    def counting(graph, _):
        graphs.append(graph)
        return graph.forward

    graphs, x = [], torch.ones(4, device=device)
    braze.compare(torch.compile(f, backend=counting), x, backends=["braze"])
    with braze.explain() as report:
        torch.compile(f, backend="braze")(x)
    assert not graphs and len(report.graphs) == 1


@pytest.mark.sweep
def test_ops_that_eager_traces_can_be_compared(device):
    def f(x):
        return torch.cond(x.sum() > 0, lambda x: x @ w, lambda x: x.cos(), (x,)) + torch.vmap(torch.sin)(x)

    w = torch.randn(4, 4, device=device, requires_grad=True)
    assert braze.compare(f, torch.ones(4, 4, device=device), backends="braze")["braze"].error < 1e-4


def test_a_small_peak_is_not_shown_as_zero():
    assert "0.0039" in str(Comparison(eager=Figures(1.0, 4096)))
