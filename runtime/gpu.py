"""Launches kernels on a GPU, with all but their operands packed beforehand."""

import ctypes
import struct
import threading
import weakref
from collections.abc import Callable

import torch

from braze.dialects.types import DType
from braze.runtime import driver, torch_adapter
from braze.runtime.device import Call, Fit, Kernel, Launcher, shared_memory_problem

SLOT = 8
# Triton appends two pointers to its own scratch memory, which stay null.
HIDDEN_PARAMETERS = 2
MAX_PROGRAMS = (1 << 31) - 1
# Assertions and libdevice's slow paths take a little local memory. More than this is registers that did not fit.
SPILL_BYTES = 512

SCRATCH_ALIGNMENT = 256
# Scratch up to this size is kept between calls. More comes from the allocator each time.
KEPT_SCRATCH_BYTES = 256 << 10
MIN_WORKSPACE_BYTES = 4 << 10

# By device, stream, thread, whether it is zeros, and size. Calls of kernels with one key never overlap, so they share.
_workspaces: weakref.WeakValueDictionary[tuple[int, ...], torch.Tensor] = weakref.WeakValueDictionary()


class Gpu:
    def __init__(self, device: torch.device) -> None:
        major, minor = torch.cuda.get_device_capability(device)
        self.device, self.index = device, device.index
        self.capability: int | None = 10 * major + minor
        self.current_device, self.current_stream, self.is_capturing = torch_adapter.cuda_queries()

    def fit(self, kernel: Kernel) -> Fit:
        if problem := shared_memory_problem(kernel, driver.shared_memory_limit(self.index)):
            return Fit(problem)
        with torch.cuda.device(self.index):
            function = driver.load(kernel.binary, self.index)
        if 32 * kernel.binary.warps > function.max_threads:
            return Fit(f"needs {32 * kernel.binary.warps} threads, and has registers for {function.max_threads}")
        return Fit(spills=function.local_bytes > SPILL_BYTES)

    def launcher(self, call: Call) -> Launcher:
        count = len(call.operands) + len(call.scratch) + len(call.symbols) + HIDDEN_PARAMETERS
        # The parameters, then the address of each. An i32 is the low half of its slot.
        slots = (ctypes.c_int64 * (2 * count))()
        first = ctypes.addressof(slots)
        slots[count:] = [first + SLOT * at for at in range(count)]
        for at, (value, _) in enumerate(call.symbols, len(call.operands) + len(call.scratch)):
            slots[at] = value
        formats = ("d" if isinstance(kind, DType) and kind.is_float else "q" for kind in call.operands)
        pack = struct.Struct("<" + "".join(formats)).pack_into
        index, stream = self.index, self.current_stream(self.index)
        starts = []
        for kernel, programs in call.launches:
            if programs > MAX_PROGRAMS:
                raise ValueError(f"the kernel {kernel.name} needs {programs} programs, more than a grid holds")
            starts.append((driver.starter(kernel.binary, index, programs, stream, first + SLOT * count), kernel.name))

        def launch(*operands: int | float) -> None:
            pack(slots, 0, *operands)
            for start, name in starts:
                if start()[0]:
                    driver.retry(start, index, name)

        return self._with_scratch(call, launch, slots, stream) if call.scratch else launch

    def _with_scratch(
        self, call: Call, launch: Launcher, slots: "ctypes.Array[ctypes.c_int64]", stream: int
    ) -> Launcher:
        totals = {False: 0, True: 0}
        offsets = []
        for size, zeroed in call.scratch:
            offsets.append((zeroed, totals[zeroed]))
            totals[zeroed] += size + -size % SCRATCH_ALIGNMENT
        is_capturing, all_kept = self.is_capturing, totals[False] <= KEPT_SCRATCH_BYTES
        kept: dict[bool, torch.Tensor] = {}
        bound = False

        def memory(zeroed: bool, capturing: bool) -> torch.Tensor:
            # A captured graph outlives this plan and may run on any stream, so it needs memory of its own.
            if capturing or not (zeroed or all_kept):
                return self._allocate(totals[zeroed], zeroed)
            if zeroed not in kept:
                kept[zeroed] = self._workspace(stream, totals[zeroed], zeroed)
            return kept[zeroed]

        def launch_with_scratch(*operands: int | float) -> None:
            nonlocal bound
            capturing = is_capturing()
            if capturing or not bound:
                bound = False
                held = {zeroed: memory(zeroed, capturing) for zeroed, total in totals.items() if total}
                for at, (zeroed, offset) in enumerate(offsets, len(operands)):
                    slots[at] = held[zeroed].data_ptr() + offset if zeroed in held else 0
                bound = all_kept and not capturing
            launch(*operands)

        return launch_with_scratch

    def _allocate(self, size: int, zeroed: bool) -> torch.Tensor:
        memory = torch_adapter.empty_cuda((size,), (1,), torch.uint8)
        return memory.zero_() if zeroed else memory

    def _workspace(self, stream: int, needed: int, zeroed: bool) -> torch.Tensor:
        size = max(MIN_WORKSPACE_BYTES, 1 << (needed - 1).bit_length())
        key = self.index, stream, threading.get_ident(), zeroed, size
        if (workspace := _workspaces.get(key)) is None:
            workspace = _workspaces[key] = self._allocate(size, zeroed)
        return workspace

    def time_us(self, run: Callable[[], None], repeats: int) -> float:
        """The least device time of `run`, from a cold cache."""
        flush = self._allocate(2 * torch.cuda.get_device_properties(self.device).L2_cache_size, False)
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
        run()
        for begin, end in events:
            # This also keeps the GPU busy while the host launches, so that the host's time is not counted.
            flush.zero_()
            begin.record()
            run()
            end.record()
        events[-1][1].synchronize()
        return 1e3 * min(float(begin.elapsed_time(end)) for begin, end in events)
