"""What eager refuses for a dtype or a setting is refused here too. Asking eager costs little, and changes nothing."""

import pytest
import torch
import torch.nn.functional as F
from support import check, compile_afresh

from braze.frontend.backend import backend
from braze.frontend.compat import probe_adapter
from braze.frontend.fx import refusals
from braze.frontend.tracing.lost_calls import refused_in_eager

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def nothing_asked_yet(monkeypatch):
    monkeypatch.setattr(refusals, "_accepted", set())
    monkeypatch.setattr(refusals, "_undecided", set())


@pytest.fixture
def trials(monkeypatch):
    made, run = [], refusals._Call.run
    monkeypatch.setattr(refusals._Call, "run", lambda call: made.append(call) or run(call))
    return made


def assert_refused_alike(f, compiled, device):
    args = torch.randn(4, 4, device=device), torch.tensor([0, 2, 1, 1], device=device)
    with pytest.raises((RuntimeError, IndexError)) as eager:
        f(*args)
    with pytest.raises(eager.type) as ours:
        compiled(*args)
    assert str(eager.value).splitlines()[0] in str(ours.value)


REFUSED = {
    "float indices": lambda x, at: x.index_select(0, at.float()),
    "int32 classes": lambda x, at: F.nll_loss(x, at.int()),
    "mixed slices": lambda x, at: x.index_copy(0, at, x.double()),
    "mixed norm": lambda x, at: F.layer_norm(x, (4,), x[0].double()),
    "argmax of booleans": lambda x, at: (x > 0).argmax(),
    "decomposed": lambda x, at: F.huber_loss(at, at),
    "window larger than a trial": lambda x, at: F.max_pool2d((x > 0).repeat(1, 3, 3), 12),
    "value that overflows": lambda x, at: x.addcmul(x, x, value=1e300),
    "bound of a draw": lambda x, at: torch.randint_like(x > 0, 3),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name, device):
    assert_refused_alike(REFUSED[name], compile_afresh(REFUSED[name]), device)


LOST = {
    "in place": lambda x, at: at.addcmul_(x[0], x[0]),
    "out": lambda x, at: torch.cummax(x, 0, out=(x.double(), x.long())),
    "unread": lambda x, at: [(x > 0).argmax() + 1, x][1] * 2,
    "split in Python": lambda x, at: F.interpolate(at[None, None], scale_factor=2),
}


def compile_with_lost_calls(f):
    torch.compiler.reset()
    return torch.compile(
        f, backend=lambda *traced: refused_in_eager(traced[0], None) or backend(*traced), fullgraph=True
    )


@pytest.mark.parametrize("name", LOST)
def test_refused_although_tracing_loses_the_call(name, device):
    assert_refused_alike(LOST[name], compile_with_lost_calls(LOST[name]), device)


@pytest.mark.parametrize("position", [-1, 6])
def test_unpooling_checks_each_plane(position):
    """On a CPU, since a bad index ends a GPU's context."""
    positions = torch.tensor([[0, 2, max(position, 4)], [min(position, 0), 2, 4]])
    for unpool in (F.max_unpool1d, compile_afresh(lambda *args: F.max_unpool1d(*args))):
        with pytest.raises((RuntimeError, IndexError), match="index"):
            unpool(torch.ones(2, 3), positions, 2)


@pytest.mark.gpu
def test_op_with_no_deterministic_kernel():
    """The forward pass runs, and only the backward pass is refused."""
    x = torch.randn(2, 3, 9, 9, device="cuda", requires_grad=True)
    torch.use_deterministic_algorithms(True)
    try:
        for pool in (F.adaptive_avg_pool2d, compile_afresh(lambda *args: F.adaptive_avg_pool2d(*args))):
            total = pool(x, 4).sum()
            with pytest.raises(RuntimeError, match="deterministic"):
                total.backward()
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.gpu
def test_mixture_that_only_a_cpu_takes():
    def f(x, weight):
        return F.layer_norm(x, (8,), weight)

    for each in (f, compile_afresh(f)):
        with pytest.raises(RuntimeError, match="xpected"):
            each(torch.ones(4, 8, device="cuda").bfloat16(), torch.ones(8, device="cuda"))


def test_cutting_sizes_refuses_nothing(device, monkeypatch):
    """Neither where the traced sizes can be tried, nor where they are too large."""

    def f(x, at):
        return F.group_norm(x, 12), F.avg_pool2d(x, 10), F.glu(x), at // at, torch.cat([x, x.new_empty(0)])

    args = torch.randn(2, 12, 10, 10, device=device), torch.tensor([1, 2], device=device)
    for most in (0, refusals.MOST_ELEMENTS):
        monkeypatch.setattr(refusals, "MOST_ELEMENTS", most)
        check(f, *args, strict=True)


def test_each_kind_of_call_is_tried_once(trials):
    for size in (3, 1000):
        assert refusals.refusal(aten.sum.dim_IntList, (torch.ones(size, size), [1]), {}) is None
    assert [trial.arguments["self"].shape for trial in trials] == [(1, 1)]


def test_a_trial_draws_nothing(trials, device):
    x = torch.ones(3, device=device)
    want = torch.manual_seed(1) and torch.rand_like(x)
    torch.manual_seed(1)
    assert refusals.refusal(aten.native_dropout.default, (x, 0.5, True), {}) is None and trials
    assert refusals.refusal(aten.randint_like.default, (x.long(), 5), {}) is None
    assert torch.equal(torch.rand_like(x), want)


def test_a_trial_is_silent(capfd, recwarn):
    """The variance of one element warns."""
    assert refusals.refusal(aten.var.correction, (torch.ones(5),), {}) is None
    assert not capfd.readouterr().err and not recwarn


def test_adapter():
    sizes = probe_adapter.arguments_that_are_sizes(aten.slice_scatter.default)
    assert sizes == {"self": False, "src": False, "dim": False, "start": True, "end": True, "step": True}
    assert probe_adapter.is_split_in_python(aten.multilabel_margin_loss_forward.default)
    assert not any(map(probe_adapter.is_split_in_python, (aten.lstm.data, aten.add.Tensor)))


def test_a_refusal_that_tracing_loses():
    with pytest.raises(RuntimeError, match="can't be cast"):
        compile_afresh(lambda x: x.div_(2))(torch.arange(4))
