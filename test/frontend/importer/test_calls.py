"""What is left to libraries and to ATen."""

import pytest
import torch
import torch.nn.functional as F
from support import check, compile_afresh
from torch.utils.checkpoint import checkpoint


@torch.library.custom_op("braze_frontend_test::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


@torch.library.custom_op("braze_frontend_test::bump", mutates_args=["x"])
def bump(x: torch.Tensor, by: float) -> None:
    x.add_(by)


triple.register_fake(torch.empty_like)


@pytest.mark.usefixtures("default_products")
def test_library_calls_are_not_fallbacks(device):
    def f(x, w):
        attended = F.scaled_dot_product_attention(x, x, x)
        return (attended @ w).relu().sort(-1).values, F.conv2d(x, w[:4].view(4, 2, 2, 2)), triple(x.detach() + 1)

    args = torch.randn(2, 2, 8, 8, device=device), torch.randn(8, 8, device=device)
    forward, _ = check(f, *args, grad=True, strict=True, rtol=1e-2, atol=1e-2).graphs
    assert {"aten.mm.default", "aten.convolution.default", "braze_frontend_test.triple.default"} < {
        *forward.library_calls
    }


def test_an_op_without_a_rule_is_listed(device):
    (graph,) = check(lambda x: torch.special.airy_ai(x.exp()) + 1, torch.rand(9, device=device)).graphs
    assert graph.fallbacks == ["aten.special_airy_ai.default"]


def test_ops_that_torch_traces_wrongly(device):
    def f(x, value, index, places):
        return x.index_fill(1, index, value), F.max_unpool2d(x, places, 2)

    x = torch.randn(1, 4, 2, 2, device=device).contiguous(memory_format=torch.channels_last)
    places = torch.tensor([[0, 3], [9, 14]], device=device).expand_as(x)
    check(f, x, x.sum(), torch.tensor([2, 0, 2], device=device), places.contiguous(), grad=True, strict=True)


def test_complex_tensors(device):
    def f(x, z):
        z.mul_(2)
        turned = torch.view_as_complex(x + 1) * z.conj() * 1j
        return torch.view_as_real(turned).relu(), turned, torch.fft.rfft(x).abs(), z.conj().imag + 1

    check(f, torch.randn(5, 2, device=device), torch.randn(5, dtype=torch.complex64, device=device))


def test_sparse_tensors(device):
    def f(x):
        return torch.sparse.mm(x.relu().to_sparse(), x) + 1

    check(f, torch.randn(4, 4, device=device), fullgraph=False)


def test_a_custom_op_that_mutates(device):
    def f(x):
        y = x * 2
        bump(y[1:], 1.5)
        bump(x, 2.0)
        return y + x

    check(f, torch.randn(6, device=device), strict=True)


def test_cond_and_while_loop(device):
    def f(x):
        y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 2, (x + 1,))
        start = torch.zeros((), dtype=torch.int64, device=device)
        return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * 2), (start, y))[1] + 1

    x = torch.rand(5, device=device)
    report = check(f, x, then=[(x - 9,)], strict=True)
    assert [graph.kind for graph in report.graphs] == ["inference", *["body"] * 4]
    assert report.graphs[0].library_calls == ["cond", "while_loop"]


def test_effects_keep_their_order(device, capfd):
    def f(x):
        torch.ops.aten._print("first")
        y = x + 1
        torch.ops.aten._print("second")
        return y

    assert compile_afresh(f)(torch.zeros(2, device=device)).tolist() == [1, 1]
    assert capfd.readouterr().out.split() == ["first", "second"]


def test_checkpointing_draws_the_same_mask_again(device):
    def f(x):
        return checkpoint(lambda x: F.dropout(x, 0.5), x, use_reentrant=False)

    x = torch.ones(200, device=device, requires_grad=True)
    y = compile_afresh(f)(x)
    y.sum().backward()
    assert torch.equal(x.grad, y)
    assert 0 < y.count_nonzero() < 200


@pytest.mark.gpu
def test_a_graph_that_mixes_devices(device):
    def f(x, scale, rows):
        return x * scale + scale.to(device), x[rows], (x + 1).cpu() * 2, rows + 1

    check(f, torch.randn(4, 3, device=device), torch.tensor(0.3), torch.tensor([2, 0]))


@pytest.mark.sweep
def test_products_of_rows_that_data_selects(device):
    def experts(x, w):
        result, chosen = torch.zeros_like(x), x[:, :2].argmax(1)
        for at in range(2):
            (rows,) = torch.where(chosen == at)
            result.index_add_(0, rows, torch.nn.functional.linear(x[rows], w[at], w[at, 0]).relu() @ w[at])
        return result, x[x[:, 0] > 0] @ w[0]

    x, w = torch.randn(9, 4, device=device), torch.randn(2, 4, 4, device=device)
    check(experts, x, w, then=[(-x.abs(), w)], grad=True)


def test_zeros_that_have_no_memory(device):
    """The gradient of `sgn` is such a tensor."""
    x = torch.randn(4, device=device, requires_grad=True)
    torch.sgn(compile_afresh(lambda x: x.sin() * 2)(x)).sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))
    zeros = torch._efficientzerotensor(4, device=device)
    assert torch.equal(compile_afresh(lambda x: x.cos())(zeros), torch.ones_like(x))

    @torch.library.custom_op("braze_test::lazy_zeros", mutates_args=())
    def lazy_zeros(x: torch.Tensor) -> torch.Tensor:
        return torch._efficientzerotensor(x.shape, device=x.device)

    lazy_zeros.register_fake(torch.empty_like)
    assert torch.equal(compile_afresh(lambda x: lazy_zeros(x).cos())(x.detach()), torch.ones_like(x))
