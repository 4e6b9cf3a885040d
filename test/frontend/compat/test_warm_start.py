"""A second compile of the same graph skips AOTAutograd and the passes, and never runs stale code."""

import contextlib
import gc
import io
import os
import subprocess
import sys
import threading
from collections import Counter
from unittest import mock

import pytest
import torch
from support import assert_same, compare, compile_afresh

import braze
from braze.frontend import progress
from braze.frontend.compat import aot_cache
from braze.frontend.importer.graph import Importer
from braze.frontend.tracing import lost_calls
from braze.passes import pipeline, variants
from braze.runtime.cache import pass_results


@pytest.fixture
def work(monkeypatch, tmp_path):
    """Counts what a compile did. A graph is imported only if AOTAutograd traced it."""
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("BRAZE_OPTIONS", "")
    counts = Counter()

    def count(owner, name, label):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kw: counts.update([label]) or original(*args, **kw))

    count(Importer, "run", "traced")
    count(pipeline, "run_levels", "passes")
    count(variants.Variants, "lower", "lowered")

    def run(f, *args, grad=False, **options):
        counts.clear()
        compare(f, compile_afresh(f, **options), args, grad=grad)
        return set(counts)

    return run


EVERYTHING = {"traced", "passes", "lowered"}

SCRIPT = """
import sys, torch
from braze.frontend.importer.graph import Importer
from braze.passes import pipeline, variants
from braze.runtime.compat import triton_adapter
if sys.argv[1] == "warm":
    Importer.run = pipeline.run_levels = variants.Variants.lower = triton_adapter.compile_ttir = sys.exit
def f(x):
    return (x[: len(x) // 2] * torch.tensor([1.0, 2.0], device=x.device)).sin()
x = torch.randn(7, 2, device=sys.argv[2], requires_grad=True)
results = [g(x) for g in (f, torch.compile(f, backend="braze", dynamic=True))]
torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), x)) for y in results])
assert sys.argv[1] == "cold" or "torch._inductor.lowering" not in sys.modules
"""


def test_a_second_process_compiles_nothing(device, tmp_path):
    for seed, state in enumerate(["cold", "warm"]):
        environment = os.environ | {"BRAZE_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": str(seed)}
        subprocess.run([sys.executable, "-c", SCRIPT, state, device], env=environment, check=True)


def test_the_key_covers_options_settings_and_source(work, device, monkeypatch):
    def f(x):
        return x @ x + 1

    x = torch.ones(4, 4, device=device)
    assert work(f, x) == EVERYTHING
    assert work(f, x) == set()
    assert work(f, x, rng="eager") >= {"traced", "passes"}
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(device, dtype):
            assert work(f, x) == EVERYTHING
    monkeypatch.setattr(aot_cache, "FRONTEND", "edited")
    monkeypatch.setattr(pass_results, "COMPILER", "edited")
    assert work(f, x) == EVERYTHING


def test_a_graph_with_folded_tables_is_stored(work, device):
    def f(x):
        return x * torch.arange(16, device=x.device).cos() + x.sin() * torch.arange(16, device=x.device).exp()

    x = torch.randn(4, 16, device=device)
    assert work(f, x, grad=True) == EVERYTHING
    assert work(f, x, grad=True) == set()


def test_eager_is_asked_once_about_calls_that_it_takes(work, device, monkeypatch):
    def f(x):
        x.sum(0).sigmoid_()
        return x + 1

    def asks(x):
        asked.clear()
        work(f, x)
        return bool(asked)

    asked, ask, x = [], lost_calls._first_refusal, torch.ones(4, device=device)
    monkeypatch.setattr(lost_calls, "_first_refusal", lambda calls: asked.extend(calls) or ask(calls))
    assert [asks(x), asks(x), asks(x.double())] == [True, False, True]
    for _ in range(2):
        with pytest.raises(RuntimeError, match="can't be cast"):
            compile_afresh(f)(x.long())


def test_the_source_digest_sees_an_edit(tmp_path):
    package = type("package", (), {"__file__": tmp_path / "__init__.py"})
    (tmp_path / "inner").mkdir()
    digests = set()
    for code in ("a = 1", "a = 2"):
        (tmp_path / "inner" / "rule.py").write_text(code)
        digests.add(pass_results.source_digest(package))
    assert len(digests) == 2


def test_an_entry_serves_only_the_sizes_that_it_is_guarded_for(work, device):
    def f(x):
        return x[:8] + 1

    for expected in ({"traced"}, set()):
        for size in (20, 5):
            assert work(f, torch.randn(size, device=device), dynamic=True) & {"traced"} == expected


def test_an_optimizers_step_is_traced_once(work, device):
    def traces(shape, rate, steps_before):
        values, grad = torch.randn(2, *shape, device=device)
        params = [torch.nn.Parameter(values.clone()) for _ in range(2)]
        optimizers = [torch.optim.AdamW([param], rate) for param in params]
        for param, optimizer in zip(params, optimizers, strict=True):
            param.grad = grad.clone()
            for _ in range(steps_before):
                optimizer.step()
        with mock.patch.object(Importer, "run", autospec=True, side_effect=Importer.run) as run:
            compile_afresh(optimizers[0].step, fullgraph=False)()
        optimizers[1].step()
        assert_same(*params)
        return run.called

    cases = ((4, 3), 0.1, 1), ((4, 3), 0.1, 5), ((4, 3), 0.2, 1), ((3, 4), 0.1, 1)
    assert [traces(*case) for case in cases] == [True, False, True, True]


def test_a_users_op_is_traced_again(work, device):
    for factor in (2, 3):

        @torch.library.custom_op("braze_warm_test::scale", mutates_args=())
        def scale(x: torch.Tensor) -> torch.Tensor:
            return x.clone()

        scale.register_fake(torch.empty_like)
        scale.register_autograd(lambda _, grad, factor=factor: grad * factor)
        assert "traced" in work(lambda x: scale(x), torch.ones(3, device=device), grad=True)


def test_a_graph_that_must_be_traced_again_still_skips_the_passes(work, device):
    def f(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    assert [work(f, torch.ones(3, device=device)) for _ in range(2)] == [EVERYTHING, {"traced"}]


def test_reports_dumps_and_damage_compile_again(work, device, tmp_path):
    def f(x):
        return x + 1

    x = torch.ones(3, device=device)
    assert work(f, x) == EVERYTHING
    assert work(f, x) == set()
    with braze.explain():
        assert work(f, x) == EVERYTHING
    assert work(f, x, dump=tmp_path / "dump") == EVERYTHING
    for path in (tmp_path / "entries").iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert work(f, x) == EVERYTHING
    assert work(f, x) == set()


def test_a_graph_can_be_retained_after_one_that_was_not(work, device):
    def f(x):
        return (x @ x).sin()

    x = torch.randn(8, 8, device=device, requires_grad=True)
    work(f, x, grad=True)
    y = compile_afresh(f)(x).sum()
    for retain in (True, True, False):
        assert_same(torch.autograd.grad(y, x, retain_graph=retain), torch.autograd.grad(f(x).sum(), x))


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(monkeypatch, terminal):
    shown = threading.Event()

    class Screen(io.StringIO):
        def isatty(self):
            return terminal

        def flush(self):
            if "fusing" in self.getvalue():
                shown.set()

    monkeypatch.setattr(sys, "stderr", screen := Screen())
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    with progress.progress("tracing"), progress.without_collection(), progress.progress("fusing"):
        assert shown.wait(30 if terminal else 0.05) == terminal
    assert screen.getvalue().endswith("\r\x1b[K") == terminal
    assert gc.isenabled()


def test_an_entry_does_not_freeze_a_float_that_varies(work, device):
    def f(x, slope):
        return torch.nn.functional.leaky_relu(x * slope, slope)

    compiled, x = compile_afresh(f, dynamic=None), torch.tensor([-1.0, 2.0], device=device)
    for slope in (0.5, 0.25, 0.125, 3.0):
        compare(f, compiled, (x, slope))


def test_an_entry_serves_only_inputs_that_lie_alike_in_memory(work, device):
    def f(a, b):
        return a.add_(1) * b

    def g(a):
        return a.as_strided((2,), (1,), 1) + 1

    x, y = torch.arange(8.0, device=device), torch.arange(8.0, device=device)
    for other in (y[2:6], x[4:], x[2:6], x[1:5]):
        assert "traced" in work(f, x[:4], other)
    for window in (x[:4], x[1:5], x[3:7]):
        work(g, window)


def test_an_entry_rebuilds_the_views_of_a_reshaped_product(work, device):
    def f(x, w):
        y = x @ w
        return y, y[:, 1:], y.transpose(0, 1)

    x, w = torch.randn(2, 3, 4, device=device), torch.randn(4, 5, device=device)
    assert ["traced" in work(f, x, w, grad=True) for _ in range(2)] == [True, False]


def test_an_entry_serves_only_code_that_knows_the_same_of_its_sizes(work, device):
    def f(x):
        if limit and len(x) > limit:
            return x
        return x * 2

    x = torch.randn(5, device=device)
    for limit in (9, 0):  # noqa: B007
        assert "traced" in work(f, x, dynamic=True)


@contextlib.contextmanager
def kernel(name, function, key):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, function, key)
        yield


@contextlib.contextmanager
def decomposition(op, function):
    with mock.patch.dict(op.py_kernels, {torch.DispatchKey.CompositeImplicitAutograd: function}):
        op._dispatch_cache.clear()
        yield
    op._dispatch_cache.clear()


OVERRIDES = {
    "composite": lambda _: kernel("square", lambda x: x * x.abs(), "CompositeImplicitAutograd"),
    "kernel": lambda device: kernel("mish", lambda x: x * x.abs() - x * x, device.upper()),
    "decomposition": lambda _: decomposition(torch.ops.aten.square.default, lambda x: x * x.abs()),
    "method": lambda _: mock.patch.object(torch.Tensor, "square", lambda x: x * x.abs(), create=True),
}


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize("name", OVERRIDES)
def test_an_override_is_not_lost_to_an_entry_nor_kept_in_one(work, device, name):
    def f(x):
        return x.square() + torch.nn.functional.mish(x)

    x = torch.randn(8, device=device) - 1
    assert "traced" in work(f, x)
    want = x * x.abs() + (0 if name == "kernel" else torch.nn.functional.mish(x))
    with OVERRIDES[name](device):
        assert_same(compile_afresh(f)(x), want)
    assert work(f, x) == set()
