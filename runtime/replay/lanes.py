"""The streams and memory of captures.

Graphs that are launched on one stream run one after another, and keep nothing from call to call but counters at zero.
So they may share all of this, and graphs for different streams none of it.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from braze.runtime.compat import torch_adapter
from braze.runtime.devices.cuda import driver

COUNTER_BYTES = 16 << 10

# One capture at a time: they share their streams.
capturing = threading.RLock()


class UnfitAllocator(Exception):
    """Memory that a capture frees could go to other tensors, while the graph still uses it."""


class Pool:
    """A private pool of torch's allocator. Memory that is freed to it goes to no tensor outside."""

    def __init__(self, device: int) -> None:
        self._device, self._id = device, torch.cuda.graph_pool_handle()
        self._held = False
        self._borrower: object = None

    def __enter__(self) -> None:
        """This thread allocates here."""
        torch_adapter.begin_pool(self._device, self._id)

    def __exit__(self, *_: object) -> None:
        torch_adapter.end_pool(self._device, self._id)
        # Each beginning counts as a user. The first stays for as long as this object.
        if self._held:
            torch_adapter.release_pool(self._device, self._id)
        else:
            self._held = True
            weakref.finalize(self, torch_adapter.release_pool, self._device, self._id).atexit = False

    def lent_to(self, capturer: object) -> Any:
        """Its id, for a graph of torch's. The first of those stays: a pool that they have all left takes no more."""
        with self:
            self._borrower = self._borrower or capturer
        return self._id

    def recall(self) -> None:
        """After a capture of torch's has failed, which may have left it allocating here."""
        with contextlib.suppress(RuntimeError):
            torch_adapter.end_pool(self._device, self._id)

    def _snapshot(self) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = torch.cuda.memory_snapshot(self._id, include_traces=False)
        return found

    def segments(self) -> list[range]:
        """The addresses that it owns."""
        return [range(segment["address"], segment["address"] + segment["total_size"]) for segment in self._snapshot()]

    def is_occupied(self) -> bool:
        return any(segment["allocated_size"] for segment in self._snapshot())

    def owns(self, spans: Iterable[range]) -> bool:
        segments = self.segments()
        return all(any(span[0] in segment and span[-1] in segment for segment in segments) for span in spans)

    def check(self) -> None:
        """Raise unless what this thread allocates in the pool really comes from it. Not every setting can be read."""
        if (backend := torch.cuda.get_allocator_backend()) != "native":
            raise UnfitAllocator(f"torch's allocator is the {backend} one, which keeps no pool for a graph")
        with self:
            probe = torch_adapter.empty_cuda((1,), (1,), torch.uint8)
        if not self.owns([range(probe.data_ptr(), probe.data_ptr() + 1)]):
            raise UnfitAllocator("torch's allocator gives a graph no pool: caching is off, or a MemPool is in use")


class CaptureLane:
    """The streams to capture on, for graphs that will run on one stream of the caller's.

    Torch may keep a cuBLAS workspace for each stream, and never free it. So all programs share these streams.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._workspaces = Pool(device.index)
        self._kept: set[Pool] = set()
        self.streams: list[torch.cuda.Stream] = []
        self.counters: list[torch.Tensor] = []

    def keep(self, pool: Pool) -> None:
        """For good, since a workspace that all graphs share has landed there."""
        self._kept.add(pool)

    def prepare(self, count: int, libraries: Iterable[int]) -> None:
        """Make `count` streams, and the workspaces of those that multiply matrices."""
        self._workspaces.check()
        while len(self.streams) < count:
            self.counters.append(torch.zeros(COUNTER_BYTES, dtype=torch.uint8, device=self._device))
            # Torch's own streams are handed out to anyone.
            self.streams.append(torch.cuda.ExternalStream(driver.new_stream(self._device.index), self._device))
        caller = torch.cuda.current_stream(self._device)
        for stream in (self.streams[at] for at in libraries):
            stream.wait_stream(caller)
            # In a pool, so that a graph's workspace stays its own even if someone tells torch to drop them all.
            with self._workspaces, torch.cuda.stream(stream):
                square = torch.ones(16, 16, dtype=torch.float16, device=self._device)
                torch.addmm(square[0], square, square @ square)
            caller.wait_stream(stream)


_lanes: dict[tuple[int, int], CaptureLane] = {}


def lane(device: torch.device, stream: int) -> CaptureLane:
    with capturing:
        if (device.index, stream) not in _lanes:
            _lanes[device.index, stream] = CaptureLane(device)
        return _lanes[device.index, stream]
