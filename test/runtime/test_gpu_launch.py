"""The launch path without a GPU: a stand-in for the driver unpacks each launch as the PTX says, and interprets it."""

import contextlib
import ctypes
import re
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from cuda.bindings import driver as cuda

from braze.runtime import driver, gpu, machine, torch_adapter
from braze.runtime.executor import Executor
from braze.runtime.interpreter import Interpreter, Memory, Pointer
from braze.runtime.triton_adapter import Binary

OK = cuda.CUresult.CUDA_SUCCESS
PARAMETERS = {"u64": ctypes.c_int64, "u32": ctypes.c_int32, "f64": ctypes.c_double}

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


class StandIn:
    def __init__(self):
        self.thread = threading.local()
        self.kernels, self.launches, self.allocations, self.attributes = {}, [], [], []
        self.stream, self.capturing, self.failure = 7, False, OK

    def bind(self, context):
        self.thread.bound = True
        return (OK,)

    def allocate(self, *layout):
        self.allocations.append(layout)
        return torch_adapter.empty_cpu(*layout)

    def launch(self, image, programs, y, z, threads, height, depth, shared, stream, parameters, extra):
        if not getattr(self.thread, "bound", False):
            return (cuda.CUresult.CUDA_ERROR_INVALID_CONTEXT,)
        kernel = self.kernels[image]
        assert f".reqntid {threads}" in kernel.ptx and (y, z, height, depth, extra) == (1, 1, 1, 1, 0)
        declared = re.findall(rf"\.param \.(\w+)( \.ptr)?[^,)]*{kernel.name}_param_\d+", kernel.ptx)
        addresses = (ctypes.c_void_p * len(declared)).from_address(parameters)
        arguments = []
        for (kind, pointer), address in zip(declared, addresses, strict=True):
            value = PARAMETERS[kind].from_address(address).value
            if pointer and value:
                value = Pointer(Memory(np.frombuffer((ctypes.c_uint8 * (1 << 20)).from_address(value), np.uint8)), 0)
            arguments.append(value)
        assert arguments[-gpu.HIDDEN_PARAMETERS :] == [0] * gpu.HIDDEN_PARAMETERS
        Interpreter(kernel.ttir).run(programs, arguments[: -gpu.HIDDEN_PARAMETERS])
        self.launches.append((kernel, int(stream)))
        return (self.failure,)


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    fake = StandIn()
    functions = {
        "cuInit": lambda flags: (OK,),
        "cuDeviceGet": lambda index: (OK, index),
        "cuDevicePrimaryCtxRetain": lambda index: (OK, "context"),
        "cuCtxSetCurrent": fake.bind,
        "cuDeviceGetAttribute": lambda name, index: (OK, 227 << 10),
        "cuModuleLoadData": lambda image: (OK, image),
        "cuModuleGetFunction": lambda module, name: (OK, module),
        "cuFuncSetAttribute": lambda *arguments: fake.attributes.append(arguments) or (OK,),
        "cuFuncGetAttribute": lambda name, function: (OK, 1024 if "THREADS" in name.name else 0),
        "cuLaunchKernel": fake.launch,
    }
    assert all(hasattr(cuda, name) for name in functions)
    types = {name: getattr(cuda, name) for name in ("CUstream", "CUdevice_attribute", "CUfunction_attribute")}
    monkeypatch.setattr(driver, "cuda", SimpleNamespace(**functions, **types))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())
    monkeypatch.setattr(torch_adapter, "cuda_queries", lambda: (int, lambda index: fake.stream, lambda: fake.capturing))
    monkeypatch.setattr(torch_adapter, "empty_cuda", fake.allocate)
    monkeypatch.setattr(gpu, "_workspaces", {})
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))

    class Recording(gpu.Gpu):
        def fit(self, kernel):
            fake.kernels[kernel.binary.image] = kernel
            return super().fit(kernel)

    fake.gpu = Recording(torch.device("cpu", 0))
    monkeypatch.setattr(machine.Machine, "runner", lambda self, name: self._gpus.setdefault(0, fake.gpu))
    cached = driver._context, driver.shared_memory_limit, driver.load
    for function in cached:
        function.cache_clear()
    yield fake
    for function in cached:
        function.cache_clear()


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
