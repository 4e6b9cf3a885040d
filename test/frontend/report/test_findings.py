"""The report's first screen, the time of a whole step, and `compare`."""

import inspect
import re

import pytest
import torch
import torch.nn.functional as F
from support import compile_afresh

import braze
from braze.frontend.compat.observers import Event
from braze.frontend.report import folding
from braze.frontend.report.timeline import MARK, Attribution, Uncompiled, Unmarked, idle_us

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
    time = report.measure(step, 1)
    assert named(report, "A graph break", model, "graph_break") and "graph_break()" in report.breaks[0].reason
    assert named(report, "model was compiled 2 times", model, "def model") and "expected 3, actual" in str(report)
    assert named(report, "The fallback aten.linalg_pinv.* takes", model, "pinv")
    (slow,), (eager,) = ([part for part in time.parts if part.kind == kind] for kind in ("fallback", "not compiled"))
    assert sum(time.kinds.values()) == pytest.approx(time.us) and 0 < slow.floor_us < slow.us and time.kinds["kernel"]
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
        time = report.measure(lambda: torch.autograd.grad(compiled(x), x, x), 1)
    assert named(report, "A graph break left all of loop to eager", loop, "graph_break")
    # The derivative's ops too.
    assert {part.name for part in time.parts if part.line == line_of(loop, "sin")} >= {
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
def test_the_report_says_why_the_cache_would_miss(device):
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


def test_compare_gives_each_backend_a_row(device, monkeypatch):
    def f(x, count):
        count += 1
        return (x * count).exp().softmax(-1)

    monkeypatch.setattr("braze.frontend.report.comparison.BATCH_US", 0)
    x, count = torch.rand(64, 64, device=device, requires_grad=True), torch.zeros((), device=device)
    rows = braze.compare(f, x, count, backends=["absent", "braze"])
    assert count == 0 and x.grad is None and "absent" in rows["absent"].failed
    assert rows["eager"].error == 0 and 0 <= rows["braze"].error < 1e-4 and rows["braze"].first_s > 0
    assert x.nbytes <= rows["braze"].peak_bytes < rows["eager"].peak_bytes and len(str(rows).splitlines()) == 4


def test_compare_judges_writes_and_all_gradients_together(device, monkeypatch):
    def wrong(graph, _):
        return lambda x: (x.mul_(3), ())[1]

    monkeypatch.setattr("braze.frontend.report.comparison.BATCH_US", 0)
    # The gradient of the bias is zero but for rounding.
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).to(device)
    x = torch.randn(8, 4, device=device, requires_grad=True).exp()
    assert braze.compare(net, x, backends=["braze"])["braze"].error < 1e-4 and net[1].num_batches_tracked == 0
    torch._dynamo.register_backend(wrong, "triples")
    rows = braze.compare(lambda x: (x.mul_(2), None)[1], torch.ones(4, device=device), backends=["triples"])
    assert rows["triples"].error == pytest.approx(0.5)
    with pytest.raises(ValueError, match="runs the backward pass itself"):
        braze.compare(lambda x: (y := net(x).sum(), y.backward())[0], x)


def test_repeats_are_folded_and_listings_share_a_budget():
    lines = ["start", *"abcdef" * 30, "end"]
    assert list(folding.folded(lines, lines)) == ["start", *"abcdef", "    // 174 lines like earlier ones", "end"]
    assert folding.allowance([10, 500, 900], 410) == 200 and folding.allowance([10, 20], 410) == 20
