"""A stand-in for the CUDA driver, on the CPU's memory. It unpacks each launch as the PTX says, and interprets it.

Like the real one, a graph keeps bare addresses: those in its kernels' parameters, and those that ATen's ops were given.
"""

import contextlib
import ctypes
import functools
import gc
import itertools
import re
import threading
from types import SimpleNamespace

import numpy as np
import torch
from cuda.bindings import driver as cuda
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from braze.dialects.target import Gpu
from braze.runtime.compat import torch_adapter
from braze.runtime.devices import placement
from braze.runtime.devices.cuda import driver, launcher
from braze.runtime.devices.simulator.interpreter import Interpreter, Memory, Pointer
from braze.runtime.replay import lanes

OK = cuda.CUresult.CUDA_SUCCESS
PRIMARY = 1
PARAMETERS = {"u64": ctypes.c_int64, "u32": ctypes.c_int32, "f64": ctypes.c_double}
# A kernel may reach this far from each pointer.
REACH = 1 << 20


def _at_same_address(tensor):
    if not tensor.numel():
        return tensor
    memory = (ctypes.c_uint8 * REACH).from_address(tensor.data_ptr())
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())


class _Capture(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.nodes, self.pool = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        held = tree_map_only(torch.Tensor, _at_same_address, (args, kwargs))
        if op._schema.is_mutable:
            self.nodes.append(lambda: op(*held[0], **held[1]))
            return kwargs.get("out", args[0])
        results = op(*args, **kwargs)
        self.pool.append(results)
        if not op.is_view:
            self.nodes.append(
                lambda: list(map(torch.Tensor.copy_, *map(tree_leaves, (results, op(*held[0], **held[1])))))
            )
        return results


class Stream:
    def __init__(self, handle, device=None):
        self.cuda_stream = handle
        self.record_event = self.wait_event = self.wait_stream = lambda *other: None


class StandIn:
    def __init__(self):
        self.thread = threading.local()
        self.kernels, self.launches, self.allocations, self.attributes = {}, [], [], []
        self.stream, self.capturing, self.failure = 7, False, OK
        self.images, self.homes, self.capture = [], [], None
        self.allocator, self.caching = "native", True
        # The most programs of a cooperative launch.
        self.room = 1 << 20
        # With `recycles`, a freed block serves the next request of its size, as in torch's allocator on a GPU.
        self.recycles, self.blocks = False, []

    @property
    def contexts(self):
        """This thread's stack. 0 is no context."""
        return vars(self.thread).setdefault("contexts", [0])

    def bind(self, context):
        self.contexts[-1] = context
        return (OK,)

    def snapshot(self, pool, include_traces):
        return [{"address": 0, "total_size": 1 << 62, "allocated_size": 0}] if self.caching else []

    def allocate(self, *layout):
        self.allocations.append(layout)
        return self.allocate_quietly(*layout)

    def allocate_quietly(self, *layout):
        tensor = torch_adapter.empty_cpu(*layout)
        if self.capture:
            self.capture.pool.append(tensor)
        elif self.recycles:
            return tensor.set_(self.free_block(tensor.untyped_storage()), 0, *layout[:2])
        return tensor

    def free_block(self, new):
        for block in self.blocks:
            if block.nbytes() == new.nbytes() and torch._C._storage_Use_Count(block._cdata) == 1:
                return block
        self.blocks.append(new)
        return new

    def function(self, image, name):
        self.images.append(image)
        self.homes.append(self.contexts[-1])
        return OK, cuda.CUfunction(len(self.images))

    def unpack(self, function, programs, threads, parameters):
        kernel = self.kernels[self.images[int(function) - 1]]
        assert f".reqntid {threads}" in kernel.ptx
        declared = re.findall(rf"\.param \.(\w+)( \.ptr)?[^,)]*{kernel.name}_param_\d+", kernel.ptx)
        addresses = (ctypes.c_void_p * len(declared)).from_address(parameters)
        values = [PARAMETERS[kind].from_address(at).value for (kind, _), at in zip(declared, addresses, strict=True)]
        assert values[-launcher.HIDDEN_PARAMETERS :] == [0] * launcher.HIDDEN_PARAMETERS

        def run():
            arguments = [
                Pointer(Memory(np.frombuffer((ctypes.c_uint8 * REACH).from_address(value), np.uint8)), 0)
                if pointer and value
                else value
                for (_, pointer), value in zip(declared, values, strict=True)
            ]
            _interpreter(kernel.ttir).run(programs, arguments[: -launcher.HIDDEN_PARAMETERS])

        return kernel, run

    def launch(self, config, function, parameters, extra):
        if self.contexts[-1] != self.homes[int(function) - 1]:
            return (cuda.CUresult.CUDA_ERROR_INVALID_CONTEXT,)
        assert (config.gridDimY, config.gridDimZ, config.blockDimY, config.blockDimZ, extra) == (1, 1, 1, 1, 0)
        kernel, run = self.unpack(function, config.gridDimX, config.blockDimX, parameters)
        assert config.numAttrs == ("griddepcontrol.wait" in kernel.ptx or kernel.is_cooperative)
        if kernel.is_cooperative:
            assert config.attrs[0].id == cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
            if config.gridDimX > self.room:
                return (cuda.CUresult.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE,)
        if self.capture:
            self.capture.nodes.append(run)
        else:
            run()
            self.launches.append((kernel, int(config.hStream)))
        return (self.failure,)

    def begin_capture(self, stream, mode):
        self.capture = _Capture().__enter__()
        return (OK,)

    def end_capture(self, stream):
        capture, self.capture = self.capture, None
        capture.__exit__(None, None, None)
        return OK, capture

    def set_parameters(self, graph, node, launch):
        graph.nodes[int(node) - 1] = self.unpack(launch.func, launch.gridDimX, launch.blockDimX, launch.kernelParams)[1]
        return (OK,)

    def launch_graph(self, graph, stream):
        for node in graph.nodes:
            node()
        return (OK,)

    def driver(self):
        handles = itertools.count(100)
        functions = {
            "cuInit": lambda flags: (OK,),
            "cuDeviceGet": lambda index: (OK, index),
            "cuDevicePrimaryCtxRetain": lambda index: (OK, PRIMARY),
            "cuCtxGetCurrent": lambda: (OK, self.contexts[-1]),
            "cuCtxGetId": lambda context: (OK, context),
            "cuCtxPushCurrent": lambda context: self.contexts.append(context) or (OK,),
            "cuCtxPopCurrent": lambda: (OK, self.contexts.pop()),
            "cuCtxSetCurrent": self.bind,
            "cuDeviceGetAttribute": lambda name, index: (OK, 227 << 10),
            "cuModuleLoadData": lambda image: (OK, image),
            "cuModuleGetFunction": self.function,
            "cuFuncSetAttribute": lambda *arguments: self.attributes.append(arguments) or (OK,),
            "cuFuncGetAttribute": lambda name, function: (OK, 1024 if "THREADS" in name.name else 0),
            "cuDriverGetVersion": lambda: (OK, 13000),
            "cuLaunchKernelEx": self.launch,
            "cuThreadExchangeStreamCaptureMode": lambda mode: (OK, mode),
            "cuStreamCreate": lambda flags: (OK, next(handles)),
            "cuStreamBeginCapture": self.begin_capture,
            "cuStreamEndCapture": self.end_capture,
            "cuStreamGetCaptureInfo": lambda stream: (OK, None, None, None, [len(self.capture.nodes)]),
            "cuGraphInstantiate": lambda graph, flags: (OK, graph),
            "cuGraphExecKernelNodeSetParams": self.set_parameters,
            "cuGraphLaunch": self.launch_graph,
            "cuGraphExecDestroy": lambda graph: (OK,),
            "cuGraphDestroy": lambda graph: (OK,),
            "cuMemcpyDtoDAsync": lambda target, source, size, stream: ctypes.memmove(target, source, size) and (OK,),
        }
        assert all(hasattr(cuda, name) for name in functions)
        types = {name: item for name, item in vars(cuda).items() if name.startswith("CU")}
        return SimpleNamespace(**functions, **types | {"CUDA_KERNEL_NODE_PARAMS": SimpleNamespace})


_interpreter = functools.cache(Interpreter)


@contextlib.contextmanager
def installed(monkeypatch, graphs=False):
    """Programs for the CPU take the GPU's launch path, and with `graphs` are replayed too."""
    fake = StandIn()
    monkeypatch.setattr(driver, "cuda", fake.driver())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())
    monkeypatch.setattr(torch_adapter, "cuda_queries", lambda: (int, lambda index: fake.stream, lambda: fake.capturing))
    monkeypatch.setattr(torch_adapter, "empty_cuda", fake.allocate)
    monkeypatch.setattr(launcher, "_workspaces", {})

    class Recording(launcher.CudaDevice):
        def fit(self, kernel):
            fake.kernels[kernel.binary.image] = kernel
            return super().fit(kernel)

    fake.gpu = Recording(torch.device("cpu", 0))
    monkeypatch.setattr(placement.Machine, "runner", lambda self, name: self._gpus.setdefault(0, fake.gpu))
    monkeypatch.setattr(placement.Machine, "target", lambda self: Gpu())
    if graphs:
        monkeypatch.setenv("BRAZE_OPTIONS", "simulate=sm_90")
        monkeypatch.setattr(placement.Machine, "has_graphs", True)
        monkeypatch.setattr(placement.Machine, "allocator", lambda self, type: fake.allocate_quietly)
        monkeypatch.setattr(lanes, "_lanes", {})
        for name in ("begin_pool", "end_pool", "release_pool"):
            monkeypatch.setattr(torch_adapter, name, lambda device, pool: None)
        # A capture here sees only the ops that pass the dispatcher's modes.
        monkeypatch.setattr(torch_adapter.Supplied, "call", lambda self, op, args, kwargs: op(*args, **kwargs))
        streams = SimpleNamespace(
            ExternalStream=Stream,
            current_stream=lambda device: Stream(fake.stream),
            set_stream=lambda stream: setattr(fake, "stream", stream.cuda_stream),
            stream=lambda stream: contextlib.nullcontext(),
            graph_pool_handle=lambda: (0, 1),
            get_allocator_backend=lambda: fake.allocator,
            memory_snapshot=fake.snapshot,
        )
        for module in ("lanes", "graph"):
            monkeypatch.setattr(
                f"braze.runtime.replay.{module}.torch", SimpleNamespace(**vars(torch) | {"cuda": streams})
            )
    cached = driver._context, driver.shared_memory_limit, driver.load, driver._load
    for function in cached:
        function.cache_clear()
    try:
        yield fake
    finally:
        if graphs:
            # Graphs are destroyed through the driver, so this one must still be in place.
            torch.compiler.reset()
            gc.collect()
        for function in cached:
            function.cache_clear()
