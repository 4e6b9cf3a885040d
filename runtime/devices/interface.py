"""What the executor asks of something that runs kernels."""

import functools
import struct
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from braze.dialects.mlir.lowered import MEETS
from braze.dialects.types import DType
from braze.runtime.compat.triton_adapter import Binary

# Takes an address for each tensor and the value of each number: a kernel's arguments, then its results.
Launcher = Callable[..., None]


@dataclass(eq=False)
class CompiledKernel:
    """One function of TTIR. `origin` names a kernel of the IR, which has one for each launch of each variant."""

    name: str
    ttir: str = field(repr=False)
    warps: int
    compilation: Future[Binary] | None = field(repr=False)
    origin: str = field(repr=False)

    @property
    def binary(self) -> Binary:
        assert self.compilation is not None
        return self.compilation.result()

    @property
    def ptx(self) -> str | None:
        return None if self.compilation is None else self.binary.ptx

    @property
    def is_cooperative(self) -> bool:
        return MEETS in self.ttir


class Call(NamedTuple):
    """One call of a kernel, with every size worked out."""

    # Each with its number of programs, which is not 0.
    launches: tuple[tuple[CompiledKernel, int], ...]
    # For each argument and result, a tensor's bytes or a number's type.
    operands: tuple[int | DType, ...]
    results: int
    # The bytes of each, and whether it must be zeros.
    scratch: tuple[tuple[int, bool], ...]
    symbols: tuple[tuple[int, DType], ...]


class NoRoom(RuntimeError):
    """The device, or the caller's share of it, cannot hold all the programs of a cooperative launch. None has run."""


class Fit(NamedTuple):
    """`problem` says why a kernel cannot run. One that `spills` can, slowly."""

    problem: str | None = None
    spills: bool = False


class Device(Protocol):
    # The GPU generation to compile for, or `None` if TTIR is all that it needs.
    capability: int | None

    def fit(self, kernel: CompiledKernel) -> Fit: ...

    def launcher(self, call: Call) -> Launcher:
        """For this thread, and the stream that is current now."""


@functools.cache
def _pack_into(formats: str) -> Callable[..., None]:
    return struct.Struct("=" + formats).pack_into


def packer(call: Call, integers: int = 0) -> Callable[..., None]:
    """Takes a buffer, an offset, that many integers and the operands, and writes each as 8 bytes."""
    formats = ["d" if type(kind) is DType and kind.is_float else "q" for kind in call.operands]
    return _pack_into("q" * integers + "".join(formats))


def shared_memory_problem(kernel: CompiledKernel, limit: int) -> str | None:
    needed = kernel.binary.shared_bytes
    return f"needs {needed} bytes of shared memory, and the device has {limit}" if needed > limit else None
