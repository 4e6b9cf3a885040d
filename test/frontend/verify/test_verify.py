import pytest
import torch
import torch.nn.functional as F
from support import assert_same, check, compile_afresh

from braze.frontend.verify import Mismatch
from braze.passes.lower.ttir import arithmetic


@pytest.mark.sweep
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


@pytest.mark.usefixtures("default_products")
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


def test_verify_names_the_op_inside_the_kernel(device, monkeypatch):
    def f(x):
        y = x.exp()
        y = y.sin()
        return (y * 2).sum(1)

    monkeypatch.setitem(arithmetic.LIBDEVICE, "sin", "cos")
    line = f.__code__.co_firstlineno + 2
    with pytest.raises(Mismatch, match=rf"test_verify.py:{line}:.*aten.sum.* differs from eager at aten.sin"):
        compile_afresh(f, verify=True, dynamic=True)(torch.randn(8, 6, device=device))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: F.dropout(x.sin(), 0.2),
        lambda x: x.sin() + torch.randn_like(x) / 100,
        pytest.param(lambda x: F.dropout(x, 0.2).sin(), marks=pytest.mark.sweep),
        pytest.param(lambda x: torch.bernoulli(x.sin()), marks=pytest.mark.sweep),
        pytest.param(lambda x: F.layer_norm(x, (8,)).sin(), marks=pytest.mark.sweep),
    ],
)
def test_verify_checks_past_draws_and_split_ops(f, device, monkeypatch):
    monkeypatch.setitem(arithmetic.LIBDEVICE, "sin", "cos")
    with pytest.raises(Mismatch, match=r"differs from eager at aten.sin"):
        compile_afresh(f, verify=True)(torch.rand(4, 8, device=device, requires_grad=True))


def test_verify_warns_of_what_it_cannot_check(device, monkeypatch):
    monkeypatch.setattr("braze.frontend.fx.call_kinds.is_repeatable", lambda op: "sin" not in str(op))
    with pytest.warns(UserWarning, match=r"verify does not check aten.cos .*test_verify.py.* cannot repeat aten.sin"):
        compile_afresh(lambda x: x.sin().cos(), verify=True)(torch.rand(4, device=device))


def written_in_part(x):
    y = x * 2
    y[:, :2].mul_(3)
    return y


@pytest.mark.filterwarnings("error:verify does not check")
@pytest.mark.parametrize(
    ("f", "dynamic"),
    [
        (written_in_part, False),
        (lambda x: x.var(0), True),
        (lambda x: torch.empty_like(x, dtype=torch.bool).index_copy(0, x[:, 0].argsort(), x > 0.5) * x, False),
    ],
)
def test_verify_checks_what_follows_empty_tensors_and_numbers_from_sizes(f, dynamic, device):
    x = torch.rand(3, 4, device=device, requires_grad=True)
    got, want = compile_afresh(f, dynamic=dynamic, verify=True)(x), f(x)
    torch.testing.assert_close((got, torch.autograd.grad(got.sum(), x)), (want, torch.autograd.grad(want.sum(), x)))


@pytest.mark.sweep
@pytest.mark.filterwarnings("error:verify does not check")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("products", ["library", "fused"])
def test_verify_checks_all_of_a_layer_with_dropout_and_keeps_its_draws(dtype, products, device):
    def gradient(**options):
        torch.manual_seed(1)
        return torch.autograd.grad(compile_afresh(layer, products=products, **options)(x), x, x)

    layer = torch.nn.TransformerEncoderLayer(32, 2, 32, 0.3, "gelu", batch_first=True, device=device, dtype=dtype)
    x = torch.randn(2, 32, 32, device=device, dtype=dtype, requires_grad=True)
    torch.testing.assert_close(gradient(verify=True), gradient(), rtol=0.05, atol=0.05)


def pool_of_nans(x):
    return F.max_pool2d(x.log()[None], 2, return_indices=True)


def reads_around_an_input(x):
    window = x.as_strided((2, 2), (40, 1)) * 3
    x.mul_(2)
    return window


def many_narrow_additions(x):
    rows = torch.zeros(x.numel(), dtype=torch.int64, device=x.device)
    return x.new_zeros(1, 1, dtype=torch.bfloat16).index_put((rows,), x.new_ones(()).bfloat16(), accumulate=True)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: (x - x.mean(0)).mean(0),
        lambda x: (x.softmax(-1).sum(-1) - 1, x.softmax(-1).cumsum(-1) >= 1),
        lambda x: torch.stack([x.sum(-1), x.flip(-1).sum(-1)]).argmax(0),
        pool_of_nans,
        reads_around_an_input,
        many_narrow_additions,
    ],
)
def test_rounding_raises_no_alarm(f, device):
    x, twin = torch.randn(50, 40, device=device).repeat(2, 1, 1)[:, 1:, ::2]
    assert_same(compile_afresh(f, verify=True)(x), compile_afresh(f)(twin), rtol=0, atol=1e-6)


def test_gradients_that_cancel_raise_no_alarm(device):
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.BatchNorm1d(16), torch.nn.LayerNorm(16)).to(device)
    compile_afresh(model, verify=True)(torch.randn(30, 8, device=device)).softmax(-1).sum().backward()
    assert model[0].bias.grad.abs().max() < 1e-5


def test_a_small_fault_in_a_backward_kernel_names_the_line(device, monkeypatch):
    def f(x):
        return x.sin().sum()

    monkeypatch.setitem(arithmetic.LIBDEVICE, "cos", "cosh")
    loss = compile_afresh(f, verify=True)(torch.full((9,), 0.1, device=device, requires_grad=True))
    with pytest.raises(Mismatch, match=rf"test_verify.py:{f.__code__.co_firstlineno + 1}:.*9 of 9 elements differ"):
        loss.backward()
