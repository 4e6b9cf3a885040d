"""Tensors that depend on no input."""

import pytest
import torch
import torch.nn.functional as F
from support import check, compile_afresh
from torch.fx.experimental.proxy_tensor import make_fx

import braze
from braze.frontend.importer import constants


def angles(x):
    length, width = x.shape[-2:]
    return torch.arange(length, device=x.device)[:, None] * 100 ** -(torch.arange(width, device=x.device) / width)


def imported(report):
    return "".join(graph.stages["import"] for graph in report.graphs)


def test_a_table_is_computed_once_for_both_passes(device):
    x = torch.randn(3, 8, 16, device=device, requires_grad=True)
    text = imported(check(lambda x: x * angles(x).cos() + x.flip(-1) * angles(x).sin(), x, grad=True))
    assert not any(f"braze.{op}" in text for op in ("cos", "sin", "pow", "iota"))


def test_a_table_that_is_returned_is_new_in_each_call(device):
    fast, x = compile_afresh(lambda x: (x + angles(x).sin(), angles(x).cos().t())), torch.ones(8, 16, device=device)
    fast(x)[1].zero_()
    torch.testing.assert_close(fast(x)[1], angles(x).cos().t())


def test_what_a_call_needs_stored_is_kept(device):
    def f(x):
        at = torch.arange(8, device=device)
        return F.conv1d(x, (at[:, None] - at).float().view(4, 4, 4))

    assert check(f, torch.randn(2, 4, 9, device=device)).graphs[0].launches == 0


@pytest.mark.parametrize("why", ["cheap", "large", "random", "scores"])
def test_what_stays_computed(device, monkeypatch, why):
    def f(x):
        at = torch.arange(16, device=device)
        if why == "scores":
            return (x @ x.mT * (-0.1 * (at[:, None] - at)).exp()).tril() @ x
        return (
            x + {"cheap": at[:, None] < at, "large": angles(x).exp(), "random": torch.rand_like(angles(x)).exp()}[why]
        )

    monkeypatch.setattr(constants, "MOST_BYTES", 32 if why == "large" else constants.MOST_BYTES)
    with braze.explain() as report:
        compile_afresh(f, products="fused")(torch.randn(2, 16, 16, device=device))
    assert ("braze.lt" if why == "cheap" else "braze.exp") in imported(report)


def test_a_tensor_whose_storage_is_read_is_not_kept_without_it(device):
    def f(x):
        middle = torch.arange(128.0, device=device).sin()[32:96]
        return x + middle.slice_scatter(torch.arange(32.0, device=device).cos(), 0, 0, 32).as_strided((64,), (1,), 0)

    check(f, torch.randn(64, device=device))


def test_a_chain_of_tables_is_computed_once_and_few_are_held(monkeypatch):
    def f(x):
        table = torch.arange(64.0)
        for _ in range(20):
            x = x + (table := table.sin().cos())
        return x

    held, evaluated = [], constants._evaluated
    monkeypatch.setattr(constants, "_evaluated", lambda *given: held.append(len(given[1])) or evaluated(*given))
    graph = make_fx(f, tracing_mode="fake")(x := torch.randn(64))
    constants.keep_constants(graph)
    assert len(list(graph.buffers())) == 20 and len(held) == 41 and max(held) == 1 and torch.equal(graph(x), f(x))


def test_a_table_that_eager_refuses_is_left_to_the_call():
    def f(x):
        at = torch.arange(64)
        return x + at.sin()[at + 1].cos(), x + at.exp()

    graph = make_fx(f, tracing_mode="fake")(x := torch.randn(64))
    constants.keep_constants(graph)
    with pytest.raises(IndexError):
        graph(x)
    assert len(list(graph.buffers())) == 1


def test_no_table_is_kept_where_bits_must_not_depend_on_sizes(device):
    report = check(lambda x: x + angles(x).sin(), torch.ones(8, 16, device=device), batch_invariant=True)
    assert "braze.sin" in imported(report)
