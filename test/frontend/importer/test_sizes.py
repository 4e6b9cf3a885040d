"""Symbolic sizes, numbers that change between calls, and sizes that depend on data."""

import pytest
import torch
import torch.nn.functional as F
from support import check, compile_afresh

from braze.dialects.mlir import text


@pytest.fixture
def data_dependent():
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        yield


def test_one_graph_serves_every_size_and_offset(device):
    def f(x, w):
        return F.layer_norm(x, w.shape, w), x.softmax(-1)

    calls = [(torch.randn(m, n, device=device), torch.randn(n, device=device)) for m, n in [(5, 64), (33, 1000)]]
    odd = torch.randn(7 * 48 + 1, device=device)[1:].view(7, 48).detach(), torch.randn(48, device=device)
    report = check(f, *calls[0], then=[calls[1], odd], dynamic=True, strict=True)
    assert len(report.graphs) == 1


@pytest.mark.sweep
def test_views_and_gradients_of_symbolic_sizes(device):
    def f(x):
        half = x.shape[1] // 2
        joined = torch.cat([x[:, half:], x[:, :half].flip(0)], 1)
        return F.pad(joined, (1, half)).flatten()[::3].exp(), x[-1, -3:] / x.shape[0], x.var(1), x.roll(1, 0).tril()

    first, second = ((torch.randn(shape, device=device),) for shape in [(5, 12), (9, 17)])
    report = check(f, *first, then=[second], dynamic=True, grad=True, strict=True)
    assert [graph.kind for graph in report.graphs] == ["forward", "backward"]


@pytest.mark.sweep
def test_pooling_of_symbolic_sizes(device):
    def f(x):
        return F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2), F.interpolate(x, scale_factor=1.5)

    first, second = ((torch.randn(1, 1, h, w, device=device),) for h, w in [(8, 11), (13, 6)])
    check(f, *first, then=[second], dynamic=True, grad=True, strict=True)


def test_integers_as_arguments_and_results(device):
    def f(x, n):
        return x * n + torch.arange(n, device=device).sum(), n * x.shape[0] + 1, x.shape[0] / n, x.new_ones(int(n**0.5))

    first, second = ((torch.randn(size, device=device), n) for size, n in [(5, 7), (8, 30)])
    assert len(check(f, *first, then=[second], dynamic=True, strict=True).graphs) == 1


def test_a_float_that_changes_is_not_compiled_in(device):
    x = torch.randn(9, device=device)
    report = check(lambda x, rate: x * rate + 1, x, 0.5, then=[(x, 0.3), (x, -7.0)], dynamic=True, strict=True)
    assert len(report.graphs) == 1


def test_symbols_carry_the_users_checks(device):
    def f(x):
        torch._check(x.shape[0] % 16 == 0)
        torch._check(x.shape[0] <= 4096)
        return x + 1

    report = check(f, torch.randn(48, device=device), dynamic=True)
    (known,) = text.parse(report.graphs[0].stages["import"]).symbols.values()
    assert (known.divisor, known.max, known.hint) == (16, 4096, 48)


def test_sizes_from_data(device, data_dependent):
    def f(x, count):
        picked = x[x > 0]
        return picked * 2, picked.sum(), x.nonzero() + 1, x.new_ones(count.sum().item()) * x.amax().item()

    values = [([1.0, -2, 3, 4], [3]), ([-1.0, -1, 0, -5], [0]), ([0.0, 0, 0, 2], [1])]
    calls = [(torch.tensor(x, device=device), torch.tensor(n, device=device)) for x, n in values]
    assert len(check(f, *calls[0], then=calls[1:]).graphs) == 1


def test_a_failed_assertion_raises_with_its_condition(device, data_dependent):
    def f(x, count):
        n = count.sum().item()
        torch._check(n >= 2)
        torch._check(n <= 6)
        return x[:n] + 1

    compiled, x = compile_afresh(f), torch.randn(6, device=device)
    assert compiled(x, torch.tensor([1, 3], device=device)).shape == (4,)
    with pytest.raises(RuntimeError, match=r"u\d+ <= 6"):
        compiled(x, torch.tensor([4, 3], device=device))


def test_an_asserted_equality_is_still_checked(device, data_dependent):
    def f(x, y):
        picked = x[x > 0]
        torch._check(picked.shape[0] == y.shape[0])
        return picked + y

    compiled, y = compile_afresh(f), torch.ones(2, device=device)
    assert compiled(torch.tensor([1.0, -1, 2], device=device), y).tolist() == [2, 3]
    with pytest.raises(RuntimeError, match="assertion failed"):
        compiled(torch.tensor([1.0, 1, 2], device=device), y)
