import pytest
import torch
import torch.nn.functional as F
from support import check, compile_afresh

from braze.frontend.verify import Mismatch
from braze.passes.ttir import arithmetic


def test_verify_accepts_right_kernels_and_keeps_mutation(device):
    def f(x, w, total):
        y = F.layer_norm(x @ w, (16,)).softmax(-1)
        total.add_(y.sum(0).detach())
        return y[:, 3:] * 2, y.argmax(1)

    x, w, total = (torch.randn(shape, device=device) for shape in ((9, 16), (16, 16), (16,)))
    check(f, x, w, total, verify=True)
    check(lambda x, w: F.layer_norm(x @ w, (16,)).tanh(), x, w, grad=True, verify=True, rtol=1e-4, atol=1e-4)


def test_verify_leaves_the_random_state_alone(device):
    def draws(**options):
        torch.manual_seed(1)
        return compile_afresh(lambda x: F.dropout(x, 0.5).exp(), **options)(x), torch.rand(3, device=device)

    x = torch.ones(50, device=device)
    torch.testing.assert_close(draws(verify=True), draws(), rtol=0, atol=0)


def test_verify_names_the_first_wrong_kernel(device, monkeypatch):
    def f(x):
        y = x.exp() @ x
        return y.sin() @ x + 1

    monkeypatch.setitem(arithmetic.LIBDEVICE, "sin", "cos")
    line = f.__code__.co_firstlineno + 2
    with pytest.raises(
        Mismatch, match=rf"test_verify.py:{line}:.*braze_sin \(aten.sin.*of 64 elements differ, by up to"
    ):
        compile_afresh(f, verify=True)(torch.randn(8, 8, device=device))
