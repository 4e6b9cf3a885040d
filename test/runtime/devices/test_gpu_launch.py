"""The launch path without a GPU, on the stand-in for the driver."""

import threading

import pytest
import torch
from cuda.bindings import driver as cuda
from stand_in import installed

from braze.runtime.compat.triton_adapter import Binary
from braze.runtime.devices.cuda import driver
from braze.runtime.executor import Executor

X = 'tensor<?xf32, {sizes = ["s0"]}>'
SCALED_TOTAL = f"""
module attributes {{braze.symbols = {{s0 = {{min = 2}}}}}} {{
  func.func @main(%x: {X}, %scale: f64) -> tensor<f32> {{
    %narrow = "braze.convert"(%scale) : (f64) -> tensor<f32>
    %y = "braze.mul"(%x, %narrow) : ({X}, tensor<f32>) -> {X}
    %s = "braze.reduce"(%y) {{kind = "sum", dims = [0]}} : ({X}) -> tensor<f32>
    return %s : tensor<f32>
  }}
}}
"""
DOUBLE_IN_PLACE = """
func.func @main(%x: tensor<5000xf32>) {
  %y = "braze.add"(%x, %x) : (tensor<5000xf32>, tensor<5000xf32>) -> tensor<5000xf32>
  "braze.assign"(%x, %y) : (tensor<5000xf32>, tensor<5000xf32>) -> ()
  return
}
"""


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))
    with installed(monkeypatch) as fake:
        yield fake


def test_parameters_are_packed_as_the_ptx_declares(stand_in):
    executor = Executor(SCALED_TOTAL, "cpu")
    for size in (5, 100_000, 100_003):
        assert executor(torch.ones(size), 0.5)[0] == size / 2
    assert {stream for _, stream in stand_in.launches} == {7}


def test_scratch_is_kept_for_each_stream_but_not_for_a_capture(stand_in):
    executor, x = Executor(SCALED_TOTAL, "cpu"), torch.ones(200_000)

    def allocations():
        stand_in.allocations.clear()
        assert executor(x, 2.0)[0] == 400_000
        return len(stand_in.allocations)

    assert [allocations(), allocations()] == [2, 0]
    stand_in.stream = 8
    assert [allocations(), allocations()] == [2, 0]
    stand_in.capturing = True
    assert [allocations(), allocations()] == [2, 2]
    stand_in.capturing = False
    assert allocations() == 0


def test_a_thread_without_a_context_gets_one(stand_in):
    executor, x = Executor(DOUBLE_IN_PLACE, "cpu").compile(), torch.ones(5000)
    thread = threading.Thread(target=executor, args=(x,))
    thread.start()
    thread.join()
    assert (x == 2).all()


def test_a_failed_launch_names_the_kernel(stand_in):
    stand_in.failure = cuda.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
    with pytest.raises(RuntimeError, match=r"kernel \w+ failed: CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        Executor(DOUBLE_IN_PLACE, "cpu")(torch.ones(5000))


def test_large_shared_memory_is_asked_for(stand_in):
    for size in (48 << 10, 64 << 10):
        driver.load(Binary("kernel", 4, size, "", b""), 0)
    assert [size for *_, size in stand_in.attributes] == [64 << 10]


def test_autotune_keeps_the_data_and_remembers_the_winner(stand_in):
    trials = []

    def time_us(run, repeats):
        run()
        trials.append(stand_in.launches[-1][0])
        return 1 / trials[-1].warps

    stand_in.gpu.time_us = time_us
    x = torch.ones(5000)
    Executor(DOUBLE_IN_PLACE, "cpu", {"autotune": True})(x)
    count, winner = len(trials), max(trials, key=lambda kernel: kernel.warps)
    assert count > 2 and stand_in.launches[-1][0] is winner and (x == 2).all()
    Executor(DOUBLE_IN_PLACE, "cpu", {"autotune": True})(x)
    assert len(trials) == count and stand_in.launches[-1][0].ttir == winner.ttir and (x == 4).all()


@pytest.mark.parametrize(("programs", "share"), [(32, 1), (132, 1), (133, 2), (256, 2), (528, 4)])
def test_early_programs_that_live_in_shared_memory_spread_evenly(monkeypatch, programs, share):
    monkeypatch.setattr(driver, "_attribute", lambda name, device: 132)
    monkeypatch.setattr(driver, "shared_memory_limit", lambda device: 227 << 10)
    monkeypatch.setattr(driver, "_starts_early", lambda binary: bool(binary.ptx))

    def asked(own, early):
        return driver._shared_bytes(Binary("k", 4, own, "early" * early, b""), 0)(programs)

    # An H100's processor has 228 KiB, and keeps one for each program.
    assert (228 << 10) // (asked(20 << 10, True) + 1024) == share
    assert (asked(20 << 10, False), asked(64, True), asked(200 << 10, True)) == (20 << 10, 64, 200 << 10)
