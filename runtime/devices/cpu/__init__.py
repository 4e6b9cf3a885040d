"""Runs kernels natively on the CPU."""

import ctypes
import functools
import threading
import timeit
from collections.abc import Callable

import torch

from braze.passes.lower.llvm import BAD_INDEX, WORK
from braze.runtime.cache.disk import Bundle, Cache
from braze.runtime.compat import torch_adapter
from braze.runtime.devices.cpu import code, threads
from braze.runtime.devices.cpu.host import host_target
from braze.runtime.devices.interface import Call, CompiledKernel, Fit, Launcher, packer

__all__ = ["BadIndex", "Processor", "host_target"]

# Instructions that are worth waking the pool for: about 10 us of work.
LEAST_PARALLEL = 40_000
SCRATCH_ALIGNMENT = 64
# Each thread keeps this much scratch, which all its launches share. More comes from the allocator each time.
KEPT_SCRATCH_BYTES = 256 << 10

_Work = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


class _Kept(threading.local):
    def __init__(self) -> None:
        self.scratch = functools.cache(lambda: torch_adapter.empty_cpu((KEPT_SCRATCH_BYTES,), (1,), torch.uint8))


_kept = _Kept()


class BadIndex(IndexError, RuntimeError):
    """An index is out of range. Eager raises an `IndexError` in some ops, and a `RuntimeError` in others."""


class Processor:
    capability: int | None = None
    device = torch.device("cpu")
    is_capturing: Callable[[], bool] = bool

    def __init__(self, bundle: Bundle | None = None) -> None:
        self._cache, self._bundle = Cache.default(), bundle
        self._loaded: dict[str, code.MachineCode] = {}
        self._worker = functools.cache(functools.partial(threads.load_worker, self._cache, bundle))

    def _code(self, kernel: CompiledKernel) -> code.MachineCode:
        if kernel.ttir not in self._loaded:
            names = kernel.name, kernel.name + WORK
            self._loaded[kernel.ttir] = code.load(kernel.ttir, names, self._cache, self._bundle)
        return self._loaded[kernel.ttir]

    def fit(self, kernel: CompiledKernel) -> Fit:
        self._code(kernel)
        if self._bundle is not None:
            # A program may be saved before its first launch.
            self._worker()
        return Fit()

    def launcher(self, call: Call) -> Launcher:
        count = len(call.operands)
        parameters = (ctypes.c_int64 * (count + len(call.scratch) + len(call.symbols)))()
        parameters[count + len(call.scratch) :] = [value for value, _ in call.symbols]
        pack = packer(call)
        steps = []
        for kernel, programs in call.launches:
            entry, work = self._code(kernel).addresses
            parallel = programs > 1 and _Work(work)(parameters) >= LEAST_PARALLEL
            worker = self._worker() if parallel else None
            steps.append(_profiled(kernel.name, threads.starter(entry, parameters, programs, worker)))

        def launch(*operands: int | float) -> None:
            pack(parameters, 0, *operands)
            for step in steps:
                if errors := step():
                    # `self` is named here so that the code lives as long as the launcher.
                    raise self._error(errors, call)

        return _with_scratch(call, launch, parameters) if call.scratch else launch

    def time_us(self, run: Callable[[], object], repeats: int) -> float:
        """The least wall time of `run`. Its operands stay in the cache if they fit, as they do in a program."""
        return 1e6 * min(timeit.repeat(run, repeat=repeats, number=1))

    def _error(self, errors: int, call: Call) -> Exception:
        if errors & BAD_INDEX:
            return BadIndex(f"index out of bounds, in Braze's kernel {call.launches[0][0].name}")
        return RuntimeError("ZeroDivisionError")


def _profiled(name: str, step: Callable[[], int]) -> Callable[[], int]:
    """torch's profiler sees a GPU's kernels by itself, but must be told of these."""
    is_profiling, event = torch_adapter.is_profiling, torch_adapter.profiler_event

    def run() -> int:
        if not is_profiling():
            return step()
        with event(name):
            return step()

    return run


def _with_scratch(call: Call, launch: Launcher, parameters: "ctypes.Array[ctypes.c_int64]") -> Launcher:
    offsets, total = [], 0
    for size, _ in call.scratch:
        offsets.append(total)
        total += size + -size % SCRATCH_ALIGNMENT
    places = slice(len(call.operands), len(call.operands) + len(offsets))

    def bind(memory: torch.Tensor) -> torch.Tensor:
        start = memory.data_ptr()
        parameters[places] = [start + offset for offset in offsets]
        return memory

    kept = bind(_kept.scratch()) if total <= KEPT_SCRATCH_BYTES else None

    def launch_with_scratch(*operands: int | float) -> None:
        _held = bind(torch_adapter.empty_cpu((total,), (1,), torch.uint8)) if kept is None else kept
        launch(*operands)

    return launch_with_scratch
