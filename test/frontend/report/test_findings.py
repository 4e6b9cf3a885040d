"""The report's first screen, and the time of a whole step."""

import inspect
import itertools
import re
import time

import pytest
import torch
import torch.nn.functional as F
from support import compile_afresh
from torch.utils.checkpoint import checkpoint

import braze
from braze.frontend.compat.observers import Event
from braze.frontend.report import folding
from braze.frontend.report.timeline import MARK, Attribution, Uncompiled, Unmarked, after_mark, idle_us, steady_run

SCREEN = 24


@pytest.fixture(autouse=True)
def natively(monkeypatch, tmp_path):
    monkeypatch.setenv("BRAZE_OPTIONS", "")
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))


def line_of(function, words):
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if words in line)


def named(report, title, function, words):
    screen = "\n".join(str(report).splitlines()[:SCREEN])
    return re.search(rf"^{title}.*, at .*test_findings.py:{line_of(function, words)}$", screen, re.MULTILINE)


def model(x, w):
    y = (x @ w).relu()
    torch._dynamo.graph_break()
    return torch.linalg.pinv(y).sum()


def test_a_break_a_recompile_and_a_slow_fallback_are_named_with_their_lines(device, tmp_path):
    compiled, w = compile_afresh(model, fullgraph=False), torch.randn(8, 128, device=device)
    x = torch.randn(64 if device == "cpu" else 512, 8, device=device)

    def step():
        return compiled(x, w).cos()

    with braze.explain() as report:
        compiled(x[:3], w)
        step()
    assert named(report, "aten.linalg_pinv.* falls back", model, "pinv")
    taken = report.measure(step, 1)
    assert named(report, "A graph break", model, "graph_break") and "graph_break()" in report.breaks[0].reason
    assert named(report, "model was compiled 2 times", model, "def model") and "expected 3, actual" in str(report)
    assert named(report, "The fallback aten.linalg_pinv.* takes", model, "pinv")
    (slow,), (eager,) = ([part for part in taken.parts if part.kind == kind] for kind in ("fallback", "not compiled"))
    assert (
        sum(taken.kinds.values()) == pytest.approx(taken.us) and 0 < slow.floor_us < slow.us and taken.kinds["kernel"]
    )
    assert (eager.name, eager.line, eager.calls) == ("aten.cos", line_of(step, "cos"), 1)
    assert {"Dynamo", "AOTAutograd", "the importer", "--fuse-elementwise", "lowering"} <= report.compile_seconds.keys()
    assert report.graphs[0].shapes == ["f32[3, 8]", "f32[8, 128]"] and "function: the rest of model" in str(report)
    report.save(tmp_path / "page.html")
    assert "The fallback aten.linalg_pinv" in (tmp_path / "page.html").read_text()


@pytest.mark.sweep
def test_a_function_that_is_left_to_eager_is_named(device):
    def loop(x):
        for _ in range(2):
            x = F.linear(x.sin().view(-1, 4, 4), weight).flatten()
            torch._dynamo.graph_break()
        return x

    x, weight = torch.ones(1 << 16, device=device, requires_grad=True), torch.ones(4, 4, device=device)
    with braze.explain() as report:
        compiled = compile_afresh(loop, fullgraph=False)
        taken = report.measure(lambda: torch.autograd.grad(compiled(x), x, x), 1)
    assert named(report, "A graph break left all of loop to eager", loop, "graph_break")
    # The derivative's ops too.
    assert {part.name for part in taken.parts if part.line == line_of(loop, "sin")} >= {
        "aten.sin",
        "aten.cos",
        "aten.mm",
    }


def test_a_gpus_time_goes_to_whoever_launched_the_work():
    def event(name, start, end, on_gpu=False, link=0):
        return Event(name, 1000 * start, 1000 * end, on_gpu, link, -1, 0)

    line, step = Uncompiled("f.py", 3), ("step", ())
    marked = [event(MARK, 0, 1), event("aten::mm", 2, 6), event("cudaLaunchKernel", 3, 4, link=7), event(MARK, 7, 8)]
    marked += [event("cuLaunchKernel", 9, 10, link=8), event("gemm", 11, 12, True, 7), event("gemm", 12, 15, True, 8)]
    # An op's number is no launch's.
    marked.append(event("custom::op", 16, 17, link=7))
    # In the usual run the two overlap, so together they take 8 and not 12.
    usual = [event("gemm", 0, 6, True), event("gemm", 2, 8, True), event("memcpy", 9, 10, True)]
    spent = Attribution([line, step], marked).on_gpu(usual)
    assert spent == {line._replace(op="aten.mm"): 2, step: 6, Unmarked("memcpy"): 1}
    assert idle_us([event("cuLaunchKernel", -3, -2), event("aten::view", 20, 21), *usual]) == 3 + 1


@pytest.mark.sweep
def test_a_call_of_a_region_counts_once(device):
    layer, x = torch.compiler.nested_compile_region(lambda x: x.sin()), torch.ones(4, device=device)
    compiled = compile_afresh(lambda x: layer(layer(layer(x))))
    with braze.explain() as report:
        parts = report.measure(lambda: compiled(x), 1).parts
    assert {part.calls for part in parts if part.kind != "host"} == {3}
    with torch.profiler.profile(), pytest.raises(RuntimeError, match="while that is running"):
        report.measure(lambda: compiled(x), 1)


def test_the_op_that_makes_a_nan_is_named(device):
    def f(x):
        y = (x * 2).relu().sqrt()
        y = (y - 1).log()
        return y.exp().sum()

    with braze.explain(stop_at_nan=True) as report, pytest.raises(FloatingPointError, match=r"aten.log made a NaN"):
        compile_afresh(f)(torch.linspace(-1, 1, 3, device=device))
    assert named(report, "aten.log made a NaN", f, "log") and "[3] from -1 to 0.414" in str(report)


def test_blame_follows_the_elements(device):
    def f(x, mask):
        y = torch.where(x > 0, x.log(), -torch.inf)
        return y, (x + mask).exp()

    x, mask = torch.tensor([[0.0, 1.0, 2.0], [0.0, -torch.inf, 0.0]], device=device)
    with braze.explain(stop_at_nan=True):
        compiled = compile_afresh(f)
        # The infinity of `log` is dropped, and the one that takes its place is a constant.
        compiled(x, mask)
        with pytest.raises(FloatingPointError, match=r"aten.exp made an infinity"):
            compiled(x * 50, mask)


def test_the_backward_pass_is_checked_too(device):
    def f(x):
        y = torch.where(x > 0, x.sqrt(), 0)
        return y.sum()

    with braze.explain(stop_at_nan=True) as report:
        loss = compile_afresh(f)(torch.tensor([0.0, 4.0], device=device, requires_grad=True))
    with pytest.raises(FloatingPointError):
        loss.backward()
    assert named(report, "aten.div.* made a NaN, in the backward pass", f, "sqrt")


@pytest.mark.sweep
def test_masks_and_bad_inputs_are_not_blamed_but_a_row_that_is_all_masked_is(device):
    def f(x, mask):
        return F.dropout(x, 0.1).masked_fill(mask, -torch.inf).softmax(-1), torch.where(mask, 0, x.log())

    x, mask = torch.eye(4, device=device), ~torch.eye(4, dtype=torch.bool, device=device)
    with braze.explain(stop_at_nan=True) as report:
        compiled = compile_afresh(f)
        compiled(x, mask), compiled(x * torch.nan, mask)
        assert report.nan is None
        with pytest.raises(FloatingPointError, match="made a NaN"):
            compiled(x, torch.ones_like(mask))
    assert report.nan.place.endswith(f":{line_of(f, 'softmax')}")


@pytest.mark.sweep
def test_the_report_says_why_the_cache_would_miss(device, monkeypatch):
    def verdict(*args, **options):
        with braze.explain() as report:
            compile_afresh(f, **options)(*args)
        return report.compiles[0].cache

    def f(x, y):
        return x + y

    x, y = torch.ones(4, device=device), torch.ones(4, device=device)
    assert verdict(x, y) == "a miss, since no run has stored this function"
    compile_afresh(f)(x, y)
    assert verdict(x, y) == "an earlier run stored this graph"
    assert verdict(x.double(), y, strict=True) == "a miss, since these have changed: the options; the inputs' types"
    assert verdict(x[:2], x[2:]) == "traced in every process, since inputs share memory"
    monkeypatch.setenv("BRAZE_CACHE_MIB", "0")
    assert verdict(x, y) == "nothing is stored, since BRAZE_CACHE_MIB is 0"


def test_the_profile_of_a_gpu_leaves_out_its_warm_up():
    def event(name, start, end, on_gpu=False, link=0):
        return Event(name, 1000 * start, 1000 * end, on_gpu, link, -1, 0)

    # The GPU's clock is ahead, so work that was waited for seems to start after the mark.
    early = [event("cuLaunchKernel", 0, 1, link=1), event("copy", 2, 3, True, 9), event("gemm", 51, 52, True, 1)]
    late = [event("cudaGraphLaunch", 52, 53, link=2), event("gemm", 54, 60, True, 2), event("copy", 60, 61, True, 8)]
    assert after_mark([*early, event(MARK, 50, 51), *late]) == late and idle_us(late) == 2
    x = torch.ones(2)
    assert {"aten::sin", "aten::cos"} & {event.name for event in steady_run(x.sin, x.cos)} == {"aten::cos"}


def test_the_hosts_time_has_its_line_and_unlike_steps_are_flagged(device):
    def step():
        time.sleep(0.01)
        compiled(torch.ones(next(sizes), device=device))

    compiled, sizes = compile_afresh(lambda x: x.sin(), dynamic=False), itertools.repeat(2)
    with braze.explain() as report:
        report.measure(step, 1)
    assert named(report, "The host takes", step, "sleep")
    with braze.explain(stop_at_nan=True) as report, pytest.warns(UserWarning, match="compiled earlier"):
        sizes = itertools.chain([2] * 5, itertools.repeat(3))
        report.measure(step, 1)
    assert "compiled while it was measured" in str(report) and "with checks on" in str(report)
    assert "The host takes" not in str(report)


def test_recomputed_ops_go_to_their_own_lines(device):
    def block(x):
        y = x.sin()
        return y.tanh()

    x = torch.ones(1 << 16, device=device, requires_grad=True)
    with braze.explain() as report:
        parts = report.measure(lambda: checkpoint(block, x, use_reentrant=False).sum().backward(), 1).parts
    sines = [(part.line, part.calls) for part in parts if part.name == "aten.sin"]
    assert sines == [(line_of(block, "sin"), 2)]
    assert device != "cpu" or "left to eager before this report" in str(report)


@pytest.mark.parametrize("file", ["<stdin>", "<string>", "<ipython-input-3-ab>"])
def test_typed_code_has_lines(file, device):
    scope = {"__name__": "__main__", "x": torch.ones(4, device=device)}
    exec(compile("def step():\n    x.sin()", file, "exec"), scope)
    with braze.explain() as report:
        assert f"{file}:2" in {part.place for part in report.measure(scope["step"], 1).parts if part.calls}


def test_a_nan_is_named_by_its_layer_and_by_the_users_op(device):
    net = torch.nn.Sequential(torch.nn.PReLU(), torch.nn.Softmax(-1)).to(device)
    with braze.explain(stop_at_nan=True) as report, pytest.raises(FloatingPointError):
        compile_afresh(net)(torch.full((2, 4), -torch.inf, device=device))
    assert report.nan[:3] == (
        "aten._softmax made a NaN",
        "Sequential.1 (Softmax)",
        "Its operands: [2, 4] from -inf to -inf",
    )


def test_repeats_are_folded_and_listings_share_a_budget():
    lines = ["start", *"abcdef" * 30, "end"]
    assert list(folding.folded(lines, lines)) == ["start", *"abcdef", "    // 174 lines like earlier ones", "end"]
    assert folding.allowance([10, 500, 900], 410) == 200 and folding.allowance([10, 20], 410) == 20
