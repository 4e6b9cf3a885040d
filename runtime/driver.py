"""The few calls of the CUDA driver that the runtime makes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from cuda.bindings import driver as cuda

from braze.runtime.triton_adapter import Binary

# A kernel must ask for more dynamic shared memory than this.
DEFAULT_SHARED_BYTES = 48 << 10


class DriverError(RuntimeError):
    """A call of the CUDA driver failed."""


class Function(NamedTuple):
    handle: Any
    max_threads: int
    local_bytes: int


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
    _checked(cuda.cuCtxSetCurrent, _context(device))


@functools.cache
def shared_memory_limit(device: int) -> int:
    _context(device)
    attribute = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    return int(_checked(cuda.cuDeviceGetAttribute, attribute, _checked(cuda.cuDeviceGet, device)))


@functools.cache
def load(binary: Binary, device: int) -> Function:
    """`device` must be current. Code is never unloaded, since a graph that the user captured may still run it."""
    bind_context(device)
    module = _checked(cuda.cuModuleLoadData, binary.image)
    handle = _checked(cuda.cuModuleGetFunction, module, binary.entry.encode())
    names = cuda.CUfunction_attribute
    if binary.shared_bytes > DEFAULT_SHARED_BYTES:
        _checked(
            cuda.cuFuncSetAttribute, handle, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, binary.shared_bytes
        )
    return Function(
        handle,
        _checked(cuda.cuFuncGetAttribute, names.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, handle),
        _checked(cuda.cuFuncGetAttribute, names.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, handle),
    )


def starter(binary: Binary, device: int, programs: int, stream: int, parameters: int) -> Callable[[], tuple[Any]]:
    """A launch with everything bound. `parameters` is the address of an array of the parameters' addresses."""
    sizes = programs, 1, 1, 32 * binary.warps, 1, 1, binary.shared_bytes
    return functools.partial(
        cuda.cuLaunchKernel, load(binary, device).handle, *sizes, cuda.CUstream(stream), parameters, 0
    )


def retry(start: Callable[[], tuple[Any]], device: int, name: str) -> None:
    """After a launch has failed. Checking for a context first would slow every launch."""
    bind_context(device)
    if status := start()[0]:
        raise DriverError(f"the launch of the kernel {name} failed: {status.name}")
