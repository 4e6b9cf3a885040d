"""Nested compile regions are compiled once, and shared by their calls."""

import pytest
import torch
import torch.nn.functional as F
from support import check, compare, compile_afresh
from torch.compiler import nested_compile_region
from torch.utils.checkpoint import checkpoint

from braze.frontend.importer.graph import Importer


@nested_compile_region
def layer(x, w):
    return (F.layer_norm(x, x.shape[-1:]) @ w.t()).tanh()


def stack(x, *weights):
    for w in weights:
        x = layer(x, w)
    return x


def operands(device, layers, rows=5):
    return torch.randn(rows, 8, device=device), *(torch.randn(8, 8, device=device) / 3 for _ in range(layers))


def kinds(report):
    assert not any(graph.fallbacks for graph in report.graphs)
    return sorted(graph.kind for graph in report.graphs)


@pytest.mark.sweep
def test_layers_share_one_body(device):
    report = check(stack, *operands(device, 4), then=[operands(device, 4, 7)], dynamic=True, strict=True)
    assert kinds(report) == ["body", "inference"]


def test_layers_share_a_forward_and_a_backward_body(device):
    report = check(stack, *operands(device, 3), grad=True, strict=True)
    assert kinds(report) == ["backward", "body", "body", "forward"]


@pytest.mark.sweep
def test_training_with_symbolic_sizes(device):
    report = check(stack, *operands(device, 3), then=[operands(device, 3, 7)], grad=True, dynamic=True)
    assert kinds(report) == ["backward", "body", "body", "forward"]


@nested_compile_region
def scaled(x, w):
    return (x[1:] * w).sin()


@pytest.mark.sweep
def test_autograd_sees_a_write_to_a_result_that_a_region_saved(device):
    @nested_compile_region
    def product(x, w):
        y = (x @ w).t()
        return y.t(), y @ y.t()

    x, w = (torch.randn(4, 4, device=device, requires_grad=True) for _ in range(2))
    (first, square), (_, other) = compile_afresh(lambda x, w: (product(x, w), product(w, x)))(x, w)
    first.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (square + other).sum().backward()


def test_a_region_that_writes_its_operand_is_part_of_its_caller(device):
    @nested_compile_region
    def step(x, cache):
        cache[0] = x
        return (x + cache.sum(0)).sin()

    def f(x, a, b):
        return step(step(x, a), b)

    x, a, b = (torch.randn(shape, device=device) for shape in (4, (3, 4), (3, 4)))
    assert kinds(check(f, x, a, b, strict=True)) == ["inference"]


@pytest.mark.sweep
def test_a_region_that_is_called_once_fuses_with_its_caller(device):
    report = check(lambda x, w: scaled(x, w) + 1, torch.randn(5, device=device), torch.randn(4, device=device))
    assert kinds(report) == ["inference"] and report.graphs[0].launches == 1


@pytest.mark.sweep
@pytest.mark.parametrize("grad", [False, True])
def test_regions_nest_and_hold_checkpoints(device, grad):
    @nested_compile_region
    def pair(x, v, w):
        return checkpoint(torch.sin, layer(layer(x, v), w), use_reentrant=False), x.sum()

    def f(x, a, b):
        y, first = pair(x, a, b)
        z, second = pair(y, b, a)
        return z * first, second, y

    assert "body" in kinds(check(f, *operands(device, 2), grad=grad, strict=True))
    assert kinds(check(pair, *operands(device, 2), grad=grad, strict=True))


@pytest.mark.sweep
def test_each_call_draws_its_own_numbers(device):
    drop = nested_compile_region(lambda x: F.dropout(x, 0.5))
    x = torch.ones(256, device=device, requires_grad=True)
    first, second = compile_afresh(lambda x: (drop(x), drop(x)))(x)
    assert not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum() + 3 * second.sum(), x)[0], first + 3 * second)


def test_a_checkpoint_repeats_the_draws_of_a_region(device):
    drop = nested_compile_region(lambda x: F.dropout(x, 0.5))

    def f(x):
        return checkpoint(lambda x: (drop(x) + drop(x)).square(), x, use_reentrant=False)

    y = compile_afresh(f)(x := torch.ones(64, device=device, requires_grad=True))
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)


@pytest.mark.sweep
def test_a_region_repeats_the_draws_of_its_checkpoint(device):
    drop = nested_compile_region(lambda x: checkpoint(lambda x: F.dropout(x, 0.5).square(), x, use_reentrant=False))
    y = compile_afresh(lambda x: drop(x) + drop(x))(x := torch.ones(64, device=device, requires_grad=True))
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)


@pytest.mark.sweep
def test_a_region_may_be_called_with_and_without_gradients(device):
    def f(x, a, b):
        with torch.no_grad():
            target = layer(x, a)
        return layer(layer(x, a), b) * target

    check(f, *operands(device, 2), grad=True)


@pytest.mark.sweep
def test_a_second_compile_of_regions_traces_nothing(device, monkeypatch):
    compare(stack, compile_afresh(stack), operands(device, 2), grad=True)
    monkeypatch.delattr(Importer, "run")
    compare(stack, compile_afresh(stack), operands(device, 2), grad=True)


@pytest.mark.sweep
def test_regions_may_read_floats_that_vary(device):
    @nested_compile_region
    def attend(x, scale, shift):
        return F.scaled_dot_product_attention(x, x, x, scale=scale) + shift

    def f(x, numbers):
        return attend(attend(attend(x, *numbers[:2]), *numbers[2:4]), *numbers[4:])

    x = torch.randn(2, 3, 4, 8, device=device)
    later = [(x, [0.3, 1.5, 0.3, 2.5, 0.3, 4.5]), (x, [0.3, 1.5, 0.3, 2.5, 0.7, 4.5])]
    assert kinds(check(f, x, [0.3, 0.1, 0.3, 0.2, 0.3, 0.4], then=later, dynamic=True, rtol=1e-4, atol=1e-4))
