"""Scans, and loops in Python, against the loops that they stand for."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, check, compile_afresh
from torch._higher_order_ops import scan

import braze

INF, NAN = math.inf, math.nan
CLOSE = {"rtol": 1e-4, "atol": 1e-5, "strict": True}
sweep = pytest.mark.sweep


RECURRENCE = """
func.func @main(%x: tensor<3x500xf32>, %a: tensor<3x500xf32>) -> tensor<3x500xf32> {
  %y = "braze.scan"(%x, %a) {kind = "sum", dim = 1} : (tensor<3x500xf32>, tensor<3x500xf32>) -> tensor<3x500xf32>
  return %y : tensor<3x500xf32>
}"""


def folded(combine, xs):
    states = [[x[0] for x in xs]]
    for at in range(1, len(xs[0])):
        states.append(combine(*states[-1], *(x[at] for x in xs)))
    return tuple(map(torch.stack, zip(*states, strict=True)))


def linear(a, h, decay, x):
    return a * decay, decay * h + x


def softmax(peak, total, x, weight):
    new = torch.maximum(peak, x)
    return new, total * (peak - new).exp() + weight * (x - new).exp()


def discounted(a, h, decay, x):
    return a * decay, h + x / a**0.1


def mobius(x, y):
    return ((x + y) / (1 + x * y),)


@pytest.mark.parametrize("strategy", ["resident", "loop", "split"])
def test_a_recurrence_under_each_schedule(device, each_target, strategy):
    x, decay = torch.randn(3, 500, device=device), torch.rand(3, 500, device=device) ** 0.05
    decay[0, 100::7], x[1, 300] = 0, INF
    (y,) = braze.Executor(RECURRENCE, device)(x, decay, constraints=braze.Constraints(strategy=strategy))
    assert_same(y, folded(linear, [decay.t(), x.t()])[1].t(), rtol=1e-4, atol=1e-5)


def scanner(combine):
    """Torch takes a pointwise scan only of a GPU's tensors, so this calls the op beneath."""
    return lambda *xs: torch.ops.higher_order.associative_scan(combine, tuple(xs), additional_inputs=())


@sweep
@pytest.mark.parametrize(("combine", "count"), [(linear, 2), (softmax, 2), (discounted, 2), (mobius, 1)])
def test_associative_scans_and_their_gradients(device, each_target, combine, count):
    """Torch's own gradient is wrong where one value of the state depends on another, so a loop is the reference."""
    xs = [torch.rand(11, 3, device=device, requires_grad=True) for _ in range(count)]

    def step(f):
        states = f(*xs)
        return states, torch.autograd.grad(sum(state.sin().sum() for state in states), xs)

    assert_same(
        step(compile_afresh(scanner(combine), strict=True)), step(lambda *xs: folded(combine, xs)), rtol=1e-4, atol=1e-5
    )


def test_a_selective_scan_stores_no_states(device, each_target):
    def f(scan, step, x, rate, into, out):
        _, states = scan((step[..., None] * -rate).exp(), (step * x)[..., None] * into[:, None])
        return (states * out[:, None]).sum(-1)

    args = [torch.rand(shape, device=device) for shape in ((70, 300), (70, 300), (300, 16), (70, 16), (70, 16))]
    with braze.explain() as report:
        got = compile_afresh(f, strict=True)(scanner(linear), *args)
    assert_same(got, f(lambda *xs: folded(linear, xs), *args), rtol=1e-4, atol=1e-5)
    assert "70x300x16" not in report.graphs[0].stages["fuse-independent"]


def state_space(a, x, out, h):
    ys = []
    for t in range(x.shape[1]):
        h = (a[:, t, None] * -out[0].abs()).exp() * h + x[:, t]
        ys.append((h @ out[t]).tanh())
    return torch.stack(ys, -1), h


def backwards_with_two_states(a, x, out, h):
    total, ys = h * 2, []
    for t, row in reversed(list(enumerate(x.unbind(1)))):
        total = total * 0.5 + h * row
        h = torch.addcmul(out[t : t + 1], h, a[..., t, None].sigmoid())
        ys.append(total - h)
    return torch.cat(ys), ys[3], row


def written_in_place(a, x, out, h):
    ys = torch.zeros(3, 22, 4, device=x.device)
    for t in range(1, 20):
        h = a[:, t, None] * h + x[:, t]
        ys[:, t + 1] = h * out[t]
        # The first has an infinite slope, and only the last is used.
        root = h.sqrt()
    return ys, root


@pytest.mark.parametrize(
    "f", [state_space, *(pytest.param(f, marks=sweep) for f in (backwards_with_two_states, written_in_place))]
)
def test_a_python_loop_compiles_its_step_once(device, f):
    args = [torch.rand(shape, device=device) for shape in ((3, 20), (3, 20, 4), (20, 4), (3, 4))]
    args[1][:, 1] = args[3][:] = 0
    report = check(f, *args, grad=True, **CLOSE)
    assert all('"braze.scan"' in graph.stages["import"] for graph in report.graphs)
    assert all(graph.stages["import"].count('"braze.mul"') < 20 for graph in report.graphs)


@sweep
def test_a_rolled_loop_rounds_and_overflows_as_the_loop_does(device):
    def f(a, x):
        h, ys = torch.zeros_like(x[0]), []
        for t in range(len(x)):
            h = a[t] * h + x[t]
            ys.append(h)
        return torch.stack(ys)

    a, x = torch.randn(2, 40, 5, device=device)
    a[:30, 0], x[:29, 0], a[0, 1] = 1e20, 0, INF
    assert '"braze.scan"' in check(f, a, x, rtol=0, atol=0).graphs[0].stages["import"]
    assert '"braze.scan"' not in check(f, a[:9].bfloat16(), x[:9].bfloat16(), rtol=0, atol=0).graphs[0].stages["import"]


@sweep
@pytest.mark.parametrize(
    "change", [lambda h: h.tanh(), lambda h: h.detach(), lambda h: h - h.mean(), lambda h: h.mul_(0.5), torch.clone]
)
def test_other_loops_stay_unrolled(device, change):
    def f(x, h):
        ys = []
        for t in range(len(x)):
            h = change(h * 0.5 + F.leaky_relu(x[t], 0.1, change is torch.clone))
            ys.append(h)
        return torch.stack(ys)

    report = check(f, torch.randn(9, 3, device=device), torch.randn(3, device=device), simulate=None, **CLOSE)
    assert '"braze.scan"' not in report.graphs[0].stages["import"]


def loop_of(step=lambda h, a, x: a * h + x, kept=lambda old, new: new, afterwards=lambda ys: None):
    def f(a, x, h):
        ys = []
        for t in range(len(x)):
            old, h = h, step(h, a[t], x[t])
            ys.append(kept(old, h))
        afterwards(ys)
        return torch.stack(ys, -1)

    return f


def untracked(h, a, x):
    with torch.no_grad():
        return a * h + x


def untracked_slices(a, x, h):
    with torch.no_grad():
        rows = x.unbind()
    return loop_of()(a, rows, h) + x.t()


def turned_source(a, x, h):
    x = x.repeat(1, 3)
    rows = x.unbind()
    x.t_()
    return loop_of()(a.repeat(1, 3), rows, h.repeat(3))


def with_statistics(a, x, h):
    mean, variance = a.new_zeros(3), a.new_ones(3)
    return loop_of(kept=lambda _, new: new + F.batch_norm(a, mean, variance, training=True)[0])(a, x, h), mean


def written_with_spare_dimensions(a, x, h):
    ys = torch.zeros_like(x)
    for t in range(len(x)):
        h = a[t] * h + x[t]
        ys[t] = h[None, None] * 2
    return ys


LOOKALIKES = {
    "a result changes before it is stacked": loop_of(afterwards=lambda ys: ys[-1].mul_(2)),
    "the state only gives a type": loop_of(lambda h, a, x: x.to(h) * a),
    "the first state is smaller": lambda a, x, h: loop_of(kept=lambda old, new: old.sum() + new)(a, x, h[:1]),
    "the terms round in turn": loop_of(lambda h, a, x: h + x + 2.0**23 - 2.0**23),
    "the factors overflow together": lambda a, x, h: loop_of(lambda h, a, _: h * a * a)(a * 1e30, x, h * 0),
    "the step has no gradient": lambda a, x, h: loop_of(untracked)(a, x, h) * x.t(),
    "the slices have no gradient": untracked_slices,
    "the source turns after it is sliced": turned_source,
    "the stack grows a dimension": lambda *args: loop_of()(*args).unsqueeze_(0),
    "each trip updates statistics": with_statistics,
    "a value has more dimensions than its place": written_with_spare_dimensions,
}


@pytest.mark.parametrize(
    "name", [name if at < 2 else pytest.param(name, marks=sweep) for at, name in enumerate(LOOKALIKES)]
)
def test_what_only_looks_like_a_plain_recurrence(device, name):
    args = [torch.rand(shape, device=device) for shape in ((9, 3), (9, 3), (3,))]
    check(LOOKALIKES[name], *args, grad="gradient" in name, simulate=None, **CLOSE)


@sweep
def test_a_loop_is_rolled_up_after_a_first_trip_that_differs(device):
    def f(a, x):
        h, ys = 0, [x[-1]]
        for t in range(len(x)):
            h = a[t] * h + x[t]
            ys.append(h)
        return torch.stack(ys, -1), torch.cat([*ys[::-1], a[0]])

    report = check(f, *torch.rand(2, 30, 3, device=device).clone(), grad=True, **CLOSE)
    assert '"braze.scan"' in report.graphs[0].stages["import"]
    assert all(graph.stages["import"].count('"braze.insert"') < 20 for graph in report.graphs)


@sweep
@pytest.mark.parametrize("activation", [torch.clone, torch.tanh])
def test_scan(device, each_target, activation):
    def step(h, xs):
        h = activation(xs[0] * h + xs[1])
        return h, h.sum(-1)

    def loop(h, a, x):
        ys = []
        for pair in zip(a.unbind(1), x.unbind(1), strict=True):
            h, y = step(h, pair)
            ys.append(y)
        return h, torch.stack(ys)

    def trained(f):
        results = f(*args)
        return results, torch.autograd.grad(sum(y.sin().sum() for y in results), args)

    args = [torch.rand(shape, device=device, requires_grad=True) for shape in ((3, 4), (3, 6, 4), (3, 6, 4))]
    compiled = compile_afresh(lambda h, a, x: scan(step, h, (a.movedim(1, 0), x.movedim(1, 0))), strict=True)
    assert_same(trained(compiled), trained(loop), rtol=1e-4, atol=1e-5)
