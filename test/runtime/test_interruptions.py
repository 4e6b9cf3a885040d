"""Ctrl-C, a lack of memory and other threads' compiles leave the next call working."""

import gc
import inspect
import itertools
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import assert_same, compile_afresh

import braze
from braze.frontend.compat import aot_cache

PAIRWISE = (Path(__file__).parents[2] / "examples" / "pairwise.mlir").read_text()


def interrupted(action, error, at):
    """Raise `error` as the `at`th function of Braze's begins. Returns how many began."""
    calls = itertools.count()

    def trace(frame, event, argument):
        # Python drops what is raised in a generator that it is closing, whoever raises it.
        ours = frame.f_globals.get("__name__", "").startswith("braze.")
        if ours and not frame.f_code.co_flags & inspect.CO_GENERATOR and next(calls) == at:
            raise error

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)
    return next(calls)


def f(x, w):
    y = (x @ w).softmax(-1)
    return y[1:].square().sum() + y.sum(0)


@pytest.mark.usefixtures("each_target")
@pytest.mark.parametrize("error", [KeyboardInterrupt, pytest.param(MemoryError, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("points", [2, pytest.param(100, marks=pytest.mark.sweep)])
def test_a_compile_that_is_cut_short(error, points, device, tmp_path, monkeypatch):
    x, w = torch.randn(5, 8, device=device), torch.randn(8, 8, device=device)

    def attempt(at):
        monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path / str(at)))
        compiled = compile_afresh(f)
        return compiled, lambda: interrupted(lambda: compiled(x, w), error, at)

    attempt(-1)[1]()
    count = attempt(-2)[1]()
    for at in random.Random(error.__name__).sample(range(count * 9 // 10), points):
        compiled, run = attempt(at)
        with pytest.raises(BaseException) as caught:
            run()
        assert isinstance(getattr(caught.value, "inner_exception", caught.value), error), at
        assert gc.isenabled()
        assert_same(compiled(x, w), f(x, w), f"after call {at}")


def test_a_failure_to_store_a_graph_is_raised_only_if_memory_ran_out(device, tmp_path, monkeypatch):
    x = torch.randn(5, device=device)
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))
    with mock.patch.object(aot_cache, "_last_compile", side_effect=MemoryError), pytest.raises(Exception) as caught:
        compile_afresh(torch.sin)(x)
    assert isinstance(caught.value.inner_exception, MemoryError)
    with mock.patch.object(aot_cache, "_last_compile", side_effect=ValueError) as storing:
        assert_same(compile_afresh(torch.cos)(x), x.cos())
    assert storing.called


@pytest.mark.usefixtures("each_target")
def test_a_call_that_is_cut_short(device):
    """The sum is split, so a GPU's kernel has counters, which must be zeros again."""
    x = torch.randint(3, (40_000,), device=device).float()
    compiled = compile_afresh(lambda x: (x - x.sum()).amax())
    want = compiled(x)
    count = interrupted(lambda: compiled(x), KeyboardInterrupt, -1)
    for at in random.Random(0).sample(range(count), min(count, 12)):
        with pytest.raises(KeyboardInterrupt):
            interrupted(lambda: compiled(x), KeyboardInterrupt, at)
        assert_same(compiled(x), want, f"after call {at}")
    assert_same(want, (x - x.sum()).amax())


@pytest.mark.usefixtures("each_target")
def test_a_call_that_runs_out_of_memory(device):
    def outer(x):
        return (x[:, None, None] * x[:, None] * x).sin()

    compiled, small = compile_afresh(outer, dynamic=True), torch.randn(5, device=device)
    assert_same(compiled(small), outer(small))
    # Four exabytes, which no system promises.
    with pytest.raises(RuntimeError, match="allocate"):
        compiled(torch.ones(1 << 20, device=device))
    assert_same(compiled(small), outer(small))


@pytest.mark.usefixtures("each_target")
def test_threads_compile_at_once(device):
    """Dynamo takes one thread at a time. Executors, backward graphs and variants are compiled outside its lock."""
    # With no GPU, torch crashes once the first thread that ever traced has ended. So that must be this one.
    compile_afresh(torch.sin)(torch.ones(1))
    # torch also refuses to enter a compiled function while another thread traces.
    together, tracing = threading.Barrier(4, timeout=60), threading.Lock()

    def work(at):
        rows = 9 + at // 2
        a, b = torch.randn(rows, 1, 5, device=device), torch.randn(1, rows, 5, device=device)
        together.wait()
        assert_same(braze.Executor(PAIRWISE.replace("16384", str(rows)), device)(a, b)[0], (a - b).sum(-1).amax(-1))
        g = eval(f"lambda x: (x * {at + 2}).softmax(0).square().sum()")
        with tracing:
            y = torch.compile(g, backend="braze")(a.requires_grad_())
        together.wait()
        assert_same(torch.autograd.grad(y, a), torch.autograd.grad(g(a), a))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert gc.isenabled()
