"""Programs that hold a long row between them give eager's answers, in one cooperative launch."""

import pytest
import torch
import torch.nn.functional as F
from stand_in import installed
from support import assert_same, check, compile_afresh

import braze
from braze.passes.schedule import cost
from braze.passes.schedule.gpu import teams
from braze.runtime.devices.cuda import launcher
from braze.runtime.devices.simulator.interpreter import KernelFault

LONG = 33000
sweep = pytest.mark.sweep


def meetings(report):
    return [kernel.ttir.count("red.release") for graph in report.graphs for kernel in graph.kernels]


def centred(x):
    return x - x.mean(1, keepdim=True)


@pytest.fixture
def little_room(monkeypatch):
    """Two teams at most, which then take several rows each."""
    monkeypatch.setenv("BRAZE_CACHE_MIB", "0")
    monkeypatch.setattr(teams, "_most_programs", lambda part, warps: 40)
    monkeypatch.setattr(cost, "TURN_US", 0)


def test_rows_with_infinities_and_nans(device):
    x = torch.randn(6, LONG, device=device)
    x[0], x[1, :30000], x[2, 77], x[3, 9000], x[4] = -torch.inf, -torch.inf, torch.nan, torch.inf, x[4] + 3e4
    report = check(lambda x: (x.softmax(1), x.logsumexp(1)), x, rtol=1e-4, atol=1e-9)
    assert meetings(report) == [1]


def test_teams_take_rows_in_turn_and_one_member_stores_their_statistics(device, little_room):
    def f(x, weight, bias, mean=None, variance=None):
        return F.batch_norm(x, mean, variance, weight, bias, training=True).relu()

    x, *others = (torch.randn(shape, device=device) for shape in [(9, 5, 64, 60), *[(5,)] * 4])
    assert meetings(check(f, x + 10, *others, rtol=1e-3, atol=1e-3))[0] == 1
    assert meetings(check(f, x + 10, *others[:2], grad=True, rtol=1e-3, atol=1e-3)) == [1, 1]


@sweep
def test_a_reduction_that_waits_for_another_has_a_meeting_of_its_own(device, little_room):
    def f(x):
        gaps = (x - x.amax(1, keepdim=True)).abs()
        return gaps / gaps.mean(1, keepdim=True) + x.argmin(1, keepdim=True) + (x > 4).any(1, keepdim=True)

    assert meetings(check(f, torch.randn(5, LONG + 8, device=device), rtol=1e-5, atol=1e-5)) == [2]


@sweep
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_groups_along_two_axes(device, little_room, dtype):
    x, weight = (torch.randn(shape, device=device, dtype=dtype) for shape in [(3, 20, 64, 64), (20,)])
    assert meetings(check(lambda x, w: F.group_norm(x, 2, w), x, weight, rtol=0.02, atol=0.02)) == [1]


@sweep
def test_one_kernel_serves_any_number_of_rows(device, little_room):
    first, *later = (torch.randn(rows, LONG, device=device) for rows in (3, 2, 7))
    torch._dynamo.mark_dynamic(first, 0)
    assert meetings(check(centred, first, then=[(x,) for x in later], dynamic=None, rtol=1e-5, atol=1e-5)) == [1]


@sweep
def test_a_row_is_updated_in_place(device):
    x = torch.randn(2, LONG, device=device)
    assert meetings(check(lambda x: x.div_(x.norm(dim=1, keepdim=True)), x, rtol=1e-5, atol=1e-7)) == [1]


def test_the_simulator_sees_a_meeting_that_would_never_end():
    with braze.explain() as report:
        compile_afresh(centred, simulate="sm_90")(x := torch.randn(2, LONG))
    executor = braze.Executor(report.graphs[0].stages["import"], "cpu", {"simulate": "sm_90"})
    (kernel,) = executor.kernels
    executor.replace_kernel(kernel, kernel.ttir.replace("gpu.barrier", ""))
    with pytest.raises(KernelFault, match="race with the store"):
        executor(x)
    executor.replace_kernel(kernel, kernel.ttir.replace("constant 17 :", "constant 18 :"))
    with pytest.raises(KernelFault, match="come to a meeting"):
        executor(x)


def test_no_program_waits_in_a_process_that_communicates(device, monkeypatch):
    run = compile_afresh(centred, dynamic=None)
    first, second = (torch.randn(rows, LONG, device=device) for rows in (2, 3))
    torch._dynamo.mark_dynamic(first, 0)
    with braze.explain() as report:
        run(first)
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
        assert_same(run(second), centred(second))
    assert meetings(report) == [1, 0, 0]


@pytest.mark.parametrize("autotune", [False, pytest.param(True, marks=sweep)])
def test_without_room_for_all_the_programs_none_waits(monkeypatch, autotune):
    with installed(monkeypatch) as driver:
        monkeypatch.setattr(launcher.CudaDevice, "time_us", lambda self, run, repeats: run() or 1.0)
        run, x = compile_afresh(centred, autotune=autotune), torch.randn(2, LONG)
        for room, cooperative in [(1000, [True]), (8, [False, False])][autotune:]:
            driver.room, driver.launches = room, []
            assert_same(run(x), centred(x))
            assert [kernel.is_cooperative for kernel, _ in driver.launches][-len(cooperative) :] == cooperative


@pytest.mark.gpu
def test_a_green_context_with_few_processors(device):
    from torch.cuda.green_contexts import GreenContext

    run, x = compile_afresh(centred), torch.randn(16, 1 << 18, device=device)
    want, green = run(x), GreenContext.create(16)
    torch.cuda.synchronize()
    green.set_context()
    try:
        got = run(x)
        torch.cuda.synchronize()
    finally:
        green.pop_context()
    assert_same(got, want)


@pytest.mark.gpu
@pytest.mark.parametrize("replay", [False, True])
def test_teams_on_several_streams_repeat_their_bits(device, replay):
    def f(*rows):
        return [centred(x).softmax(1) for x in rows]

    inputs = [
        torch.randn(count, length, device=device) for count, length in [(16, 1 << 18), (700, 40960), (1, 1 << 20)]
    ]
    run, streams, results = compile_afresh(f, replay=replay), [torch.cuda.Stream() for _ in range(3)], []
    torch.cuda.synchronize()
    for stream in streams * 6:
        with torch.cuda.stream(stream):
            results.append(run(*inputs))
    torch.cuda.synchronize()
    assert_same(results[0], f(*inputs), rtol=1e-4, atol=0)
    assert all(all(map(torch.equal, one, results[0])) for one in results)
