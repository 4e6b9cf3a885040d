"""Users' Triton kernels and mutating custom ops. Without a GPU, Triton's own interpreter runs the users' kernels."""

from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from support import check
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction


@pytest.fixture(autouse=True)
def triton_anywhere(device, monkeypatch):
    if device == "cuda":
        return

    def run(self, *args, grid, warmup, **kwargs):
        named = dict(zip(self.arg_names, args, strict=False)) | kwargs
        InterpretedFunction(self.fn).run(*args, grid=grid(named) if callable(grid) else grid, warmup=warmup, **kwargs)

    def benchmark(call, quantiles):
        call()
        benchmark.time -= 1
        return [benchmark.time] * len(quantiles)

    benchmark.time = 1000
    driver = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32), get_benchmarker=lambda: benchmark)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", run)
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda **_: True)


@triton.jit
def scale(source, target, count, FACTOR: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, at < count) * FACTOR, at < count)


@triton.jit
def bump(values, count, stride, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(values + at * stride, tl.load(values + at * stride, at < count) + 1, at < count)


@triton.jit
def signs(source, above, below, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + at, at < count)
    tl.store(above + at, x, (at < count) & (x > 0))
    tl.store(below + at, x, (at < count) & (x < 0))


def blocks(count):
    return lambda meta: (triton.cdiv(count, meta["BLOCK"]),)


def doubled(x):
    out = torch.empty_like(x)
    scale[blocks(x.numel())](x, out, x.numel(), FACTOR=2, BLOCK=64)
    return out


def bumped(x):
    bump[blocks(x.numel())](x, x.numel(), x.stride(0), BLOCK=64)


@pytest.mark.parametrize("steps", [4, pytest.param(40, marks=pytest.mark.sweep)])
def test_a_chain_takes_two_buffers(device, steps):
    def f(x):
        for _ in range(steps):
            x = doubled(x)
        return x + 1

    (graph,) = check(f, torch.randn(100, device=device)).graphs
    assert (graph.buffers, graph.launches, graph.library_calls) == (2, 1, ["scale"] * steps)


def test_symbolic_sizes(device):
    sizes = [(torch.randn(size, 3, device=device),) for size in (5, 70, 33)]
    assert len(check(lambda x: doubled(x.sin()).cos(), *sizes[0], then=sizes[1:], dynamic=True).graphs) == 1


def test_autotune_and_heuristics(device):
    tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (128, 16)], key=["count"])(scale)
    guessed = triton.heuristics({"BLOCK": lambda args: 32 if args["count"] > 50 else 8})(scale)

    def f(x):
        a, b = torch.empty_like(x), torch.empty_like(x)
        tuned[blocks(x.numel())](x, a, x.numel(), FACTOR=3)
        guessed[blocks(x.numel())](a, b, x.numel(), FACTOR=5)
        return b

    (graph,) = check(f, torch.randn(100, device=device)).graphs
    assert graph.launches == 0


def test_a_saved_program_finds_a_kernel_by_its_name(device):
    tuned, x = triton.autotune([triton.Config({"BLOCK": 16})], key=[])(scale), torch.randn(100, device=device)

    def unnamed(x):
        tuned[blocks(100)](x, out := torch.empty_like(x), 100, FACTOR=3)
        return out

    def reloaded(f):
        with torch._dynamo.config.patch(enable_aot_compile=True):
            program = torch.compile(f, backend="braze", fullgraph=True).aot_compile(((x,), {}))
        return type(program).deserialize(type(program).serialize(program).serialized_data)

    assert torch.equal(reloaded(doubled)(x), 2 * x)
    with pytest.raises(RuntimeError, match=r"would not find the Triton kernel .*scale"):
        reloaded(unnamed)


def test_several_outputs_keep_what_is_not_written(device):
    def f(x):
        above, below = torch.zeros_like(x), torch.zeros_like(x)
        signs[blocks(x.numel())](x, above, below, x.numel(), BLOCK=64)
        return above, below

    check(f, torch.randn(100, device=device))


def test_an_input_is_updated_with_no_copy(device):
    def f(x):
        bumped(x[:, 3])
        bumped(x[1, 2:7])
        bumped(x.view(-1)[::3])

    (graph,) = check(f, torch.randn(6, 8, device=device)).graphs
    assert (graph.buffers, graph.launches) == (0, 0)


def test_an_argument_is_copied_if_its_old_value_is_needed(device):
    def f(x):
        old = x.sin()
        new = old.clone()
        bumped(new)
        return old * new

    def overlapping(x):
        scale[(1,)](x[:50], x[50:], 50, FACTOR=2, BLOCK=64)

    check(f, torch.randn(100, device=device))
    check(overlapping, torch.randn(100, device=device))


def test_triton_op(device):
    @torch.library.triton_op("braze_test::tripled", mutates_args=())
    def tripled(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        torch.library.wrap_triton(scale)[blocks(x.numel())](x, out, x.numel(), FACTOR=3, BLOCK=64)
        return out

    (graph,) = check(lambda x: tripled(tripled(x)) + 1, torch.randn(100, device=device)).graphs
    assert (graph.buffers, graph.library_calls) == (2, ["scale", "scale"])


@torch.library.custom_op("braze_test::accumulate", mutates_args=["total", "counts"])
def accumulate(total: torch.Tensor, x: torch.Tensor, counts: list[torch.Tensor], weight: float) -> torch.Tensor:
    total.add_(x, alpha=weight)
    for count in counts:
        count.add_(1)
    return total.sum()


accumulate.register_fake(lambda total, x, counts, weight: total.new_empty(()))


@torch.library.custom_op("braze_test::clear", mutates_args=["x"])
def clear(x: torch.Tensor) -> None:
    x.zero_()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_mutating_op_works_on_the_inputs_themselves(device, dynamic):
    def f(total, x, counts):
        clear(total[1:3])
        return accumulate(total[:, 2], x, [counts[0], counts[2:]], 0.5)

    def arguments(offset):
        total = torch.randn(50, device=device)[offset : offset + 30].view(6, 5)
        return total, torch.randn(6, device=device), torch.zeros(4, device=device)

    (graph,) = check(f, *arguments(10), then=[arguments(15)], dynamic=dynamic).graphs
    assert graph.launches == 0
    assert graph.library_calls == ["braze_test.clear.default", "braze_test.accumulate.default"]


def test_a_mutating_op_leaves_an_old_value_that_is_needed(device):
    def f(x):
        y = x.clone()
        clear(y[2:4])
        return accumulate(y, x, [], 2.0), y, x + 1

    check(f, torch.randn(8, device=device))


def test_what_a_user_s_op_keeps_is_not_overwritten(device):
    kept = []

    @torch.library.custom_op("braze_test::keep", mutates_args=())
    def keep(x: torch.Tensor) -> torch.Tensor:
        kept.extend([x, x + 1])
        return kept[-1]

    keep.register_fake(torch.empty_like)

    def f(x):
        y = x.sin()
        return keep(y) * y

    check(f, torch.randn(8, device=device))
    torch.testing.assert_close(kept[2::4] + kept[3::4], kept[0::4] + kept[1::4])


def test_what_a_user_s_op_keeps_is_not_donated_to_the_backward_graph(device):
    seen, table = [], torch.arange(4.0, device=device).view(2, 2)

    @torch.library.custom_op("braze_test::look_up", mutates_args=())
    def look_up(x: torch.Tensor) -> torch.Tensor:
        seen.append(x.detach())
        return table

    look_up.register_fake(torch.empty_like)

    def f(x):
        y = x @ x
        return y.sin(), x * look_up(y.detach())

    check(f, torch.ones(2, 2, device=device), grad=True)
    assert table.tolist() == [[0, 1], [2, 3]] and all(y.tolist() == [[2, 2], [2, 2]] for y in seen)
