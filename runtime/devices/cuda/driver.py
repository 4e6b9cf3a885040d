"""The few calls of the CUDA driver that the runtime makes. None of them takes the caller's context away."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from cuda.bindings import driver as cuda

from braze.dialects.mlir.lowered import MEETS, WAIT
from braze.runtime.compat.triton_adapter import Binary
from braze.runtime.devices.interface import NoRoom

# A kernel must ask for more dynamic shared memory than this.
DEFAULT_SHARED_BYTES = 48 << 10
# The first driver that captures early launches.
EARLY_DRIVER = 12030
# The shared memory from which a kernel lives in it, and a little more than enough to keep a further program out.
LEAST_SPREAD_BYTES, SPARE_BYTES = 16 << 10, 256


class DriverError(RuntimeError):
    """A call of the CUDA driver failed."""


class LoadedFunction(NamedTuple):
    handle: Any
    max_threads: int
    local_bytes: int


class GraphNode(NamedTuple):
    """A launch in a graph."""

    handle: Any
    launch: Any


def _checked(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise DriverError(f"{function.__name__} failed: {status.name}")
    return results[0] if results else None


@functools.cache
def _context(device: int) -> Any:
    """The context that torch uses."""
    _checked(cuda.cuInit, 0)
    return _checked(cuda.cuDevicePrimaryCtxRetain, _checked(cuda.cuDeviceGet, device))


def bind_context(device: int) -> None:
    """A thread has no context until it makes a call of the CUDA runtime, and autograd's may not have made one."""
    if not int(_checked(cuda.cuCtxGetCurrent)):
        _checked(cuda.cuCtxSetCurrent, _context(device))


def has_other_context(device: int) -> bool:
    """Whether the caller has made a context of its own current."""
    return int(cuda.cuCtxGetCurrent()[1] or 0) not in (0, int(_context(device)))


@functools.cache
def shared_memory_limit(device: int) -> int:
    _context(device)
    return _attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", device)


@functools.cache
def load(binary: Binary, device: int) -> LoadedFunction:
    """Into torch's context."""
    _checked(cuda.cuCtxPushCurrent, _context(device))
    try:
        return _load(binary, device, int(_checked(cuda.cuCtxGetId, _context(device))))
    finally:
        _checked(cuda.cuCtxPopCurrent)


@functools.cache
def _load(binary: Binary, device: int, context: int) -> LoadedFunction:
    """Into the current context, which has that id. Code is never unloaded: a graph of the user's may still run it."""
    with _beside_captures():
        module = _checked(cuda.cuModuleLoadData, binary.image)
        handle = _checked(cuda.cuModuleGetFunction, module, binary.entry.encode())
    names = cuda.CUfunction_attribute
    if (most := _shared_bytes(binary, device)(1)) > DEFAULT_SHARED_BYTES:
        _checked(cuda.cuFuncSetAttribute, handle, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most)
    return LoadedFunction(
        handle,
        _checked(cuda.cuFuncGetAttribute, names.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, handle),
        _checked(cuda.cuFuncGetAttribute, names.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, handle),
    )


@functools.cache
def _starts_early(binary: Binary) -> bool:
    return WAIT in binary.ptx and MEETS not in binary.ptx and _checked(cuda.cuDriverGetVersion) >= EARLY_DRIVER


def _attribute(name: str, device: int) -> int:
    attribute = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(_checked(cuda.cuDeviceGetAttribute, attribute, _checked(cuda.cuDeviceGet, device)))


def _shared_bytes(binary: Binary, device: int) -> Callable[[int], int]:
    """What a launch of so many programs asks for.

    Programs that start early fill whichever processors are free first, and the others would then have none. Those that
    live in shared memory ask for so much that a processor cannot take more than its share.
    """
    own = binary.shared_bytes
    if own < LEAST_SPREAD_BYTES or not _starts_early(binary):
        return lambda programs: own
    processors, whole = _attribute("MULTIPROCESSOR_COUNT", device), shared_memory_limit(device)
    return lambda programs: max(own, whole // ((programs - 1) // processors + 2) + SPARE_BYTES)


def _configuration(binary: Binary, stream: int) -> Any:
    """Of a launch, but for its number of programs and its shared memory."""
    config = cuda.CUlaunchConfig()
    config.gridDimY, config.gridDimZ, config.hStream = 1, 1, cuda.CUstream(stream)
    config.blockDimX, config.blockDimY, config.blockDimZ = 32 * binary.warps, 1, 1
    attribute, names = cuda.CUlaunchAttribute(), cuda.CUlaunchAttributeID
    if _starts_early(binary):
        attribute.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    elif MEETS in binary.ptx:
        attribute.id, attribute.value.cooperative = names.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


def launcher(
    binary: Binary, device: int, stream: int, pack: Callable[..., None], values: Any, parameters: int
) -> Callable[..., None]:
    """Takes the number of programs, and what `pack` writes into `values`.

    `parameters` is the address of an array of the parameters' addresses.
    """
    start, function, config = cuda.cuLaunchKernelEx, load(binary, device).handle, _configuration(binary, stream)

    shared, configured = _shared_bytes(binary, device), 0

    def launch(programs: int, *numbers: int | float) -> None:
        nonlocal configured
        pack(values, 0, *numbers)
        if programs != configured:
            config.gridDimX, config.sharedMemBytes, configured = programs, shared(programs), programs
        if start(config, function, parameters, 0)[0]:
            _launch_in_current_context(binary, device, programs, stream, parameters)

    return launch


def _launch_in_current_context(binary: Binary, device: int, programs: int, stream: int, parameters: int) -> None:
    """Torch's own kernels run there, whoever made it."""
    bind_context(device)
    function = _load(binary, device, int(_checked(cuda.cuCtxGetId, _checked(cuda.cuCtxGetCurrent))))
    config = _configuration(binary, stream)
    config.gridDimX, config.sharedMemBytes = programs, _shared_bytes(binary, device)(programs)
    if status := cuda.cuLaunchKernelEx(config, function.handle, parameters, 0)[0]:
        error = NoRoom if status == cuda.CUresult.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE else DriverError
        raise error(f"the launch of the kernel {binary.entry} failed: {status.name}")


def retry(start: Callable[[], tuple[Any]], device: int, what: str) -> None:
    """After a launch has failed. Checking for a context first would slow every launch."""
    bind_context(device)
    if status := start()[0]:
        raise DriverError(f"the launch of the {what} failed: {status.name}")


@contextlib.contextmanager
def _beside_captures() -> Iterator[None]:
    """For calls that would otherwise ruin a capture that the user has under way."""
    mode = _checked(cuda.cuThreadExchangeStreamCaptureMode, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        _checked(cuda.cuThreadExchangeStreamCaptureMode, mode)


def new_stream(device: int) -> int:
    bind_context(device)
    return int(_checked(cuda.cuStreamCreate, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING.value))


def copy(size: int, stream: int, device: int, target: int, source: int) -> None:
    if size and cuda.cuMemcpyDtoDAsync(target, source, size, stream)[0]:
        retry(functools.partial(cuda.cuMemcpyDtoDAsync, target, source, size, stream), device, "copy")


def capture(stream: int, body: Callable[[], Any]) -> Any:
    """The graph of what `body` queues on the stream, and on others that fork from it. None of it runs."""
    _checked(cuda.cuStreamBeginCapture, stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        body()
    except BaseException:
        status, graph = cuda.cuStreamEndCapture(stream)
        if not status:
            cuda.cuGraphDestroy(graph)
        raise
    return _checked(cuda.cuStreamEndCapture, stream)


def capture_launch(binary: Binary, device: int, programs: int, stream: int, parameters: int) -> GraphNode:
    """Launch on a stream that is being captured."""
    _launch_in_current_context(binary, device, programs, stream, parameters)
    # What the stream's next node would depend on.
    (node,) = cuda.cuStreamGetCaptureInfo(stream)[4]
    launch = cuda.CUDA_KERNEL_NODE_PARAMS()
    launch.func, launch.kernelParams, launch.sharedMemBytes = (
        load(binary, device).handle,
        parameters,
        _shared_bytes(binary, device)(programs),
    )
    launch.gridDimX, launch.gridDimY, launch.gridDimZ = programs, 1, 1
    launch.blockDimX, launch.blockDimY, launch.blockDimZ = 32 * binary.warps, 1, 1
    # By value: the bindings may point into the driver's own list.
    return GraphNode(cuda.CUgraphNode(int(node)), launch)


def instantiate(graph: Any) -> Any:
    return _checked(cuda.cuGraphInstantiate, graph, 0)


def executable_at(handle: int) -> Any:
    return cuda.CUgraphExec(handle)


def graph_starter(executable: Any, stream: int) -> Callable[[], tuple[Any]]:
    return functools.partial(cuda.cuGraphLaunch, executable, cuda.CUstream(stream))


def update(executable: Any, node: GraphNode, device: int) -> None:
    """Read a node's parameters again."""
    if cuda.cuGraphExecKernelNodeSetParams(executable, *node)[0]:
        retry(functools.partial(cuda.cuGraphExecKernelNodeSetParams, executable, *node), device, "patched graph")


def release(free: Callable[[], object]) -> None:
    """For what the collector frees. That may be at any time, so a failure is not raised."""
    with contextlib.suppress(DriverError), _beside_captures():
        free()


def destroy(graph: Any, executable: Any) -> None:
    """Launches that are queued still run."""
    release(lambda: (cuda.cuGraphExecDestroy(executable), cuda.cuGraphDestroy(graph)))
