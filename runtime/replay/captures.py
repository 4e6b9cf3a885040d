"""What the graphs of one program share: their pools, the flags that they depend on, and a count of their captures."""

import abc
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from braze.dialects.graph import Op
from braze.dialects.ops.callees import callee
from braze.dialects.ops.host import stream_of
from braze.runtime.compat import torch_adapter
from braze.runtime.devices.placement import Machine
from braze.runtime.replay import lanes
from braze.runtime.replay.capturers import Capturer, DrawingCapturer
from braze.runtime.replay.graph import Graph, Recording, Variables

# Ordinary calls come first, in which kernels compile and libraries set themselves up.
WARM_CALLS = 2
# Graphs for one signature, and streams of callers with a pool.
MOST_GRAPHS = 4
MOST_POOLS = 8
# A capture costs about ten ordinary calls. Past the first few, each must be earned by this many.
FREE_CAPTURES = 64
CALLS_PER_CAPTURE = 200
LONGEST_REST = 4096

Key = TypeVar("Key")


def with_latest(graphs: dict[Key, Graph], key: Key, graph: Graph) -> dict[Key, Graph]:
    return {**dict(list(graphs.items())[1 - MOST_GRAPHS :]), key: graph}


class NotCaptured(Exception):
    """Nothing has run. `rest` is how many calls should pass before another try, if the cause says."""

    def __init__(self, problem: str, rest: float | None = None) -> None:
        super().__init__(problem)
        self.rest = rest


class Captures(abc.ABC):
    """Of graphs that use so many `streams`, and make these `calls` of libraries. `misses` found no graph."""

    def __init__(self, machine: Machine, streams: int, calls: Sequence[Op], free: int = 0) -> None:
        self.device, self._streams, self._free = machine.device, streams, free
        # Plans are keyed by the streams of the GPUs that run kernels, and this program may have none.
        machine.runner(None)
        self._pools: dict[int, lanes.Pool] = {}
        # Convolutions seldom need cuBLAS.
        self._library_streams = {stream_of(op) for op in calls if not callee(op.attrs["target"]).is_convolution}
        self._may_add_workspace = any(stream_of(op) not in self._library_streams for op in calls)
        # A graph keeps the kernels that the libraries chose under the flags of its capture.
        self._flags = torch_adapter.flag_readers(all(op.attrs.get("out") for op in calls)) if calls else []
        self.captures = self.misses = 0

    @abc.abstractmethod
    def forget(self) -> None:
        """Drop every graph."""

    def flags(self) -> list[object]:
        return list(map(operator.call, self._flags))

    def exhausted(self, stream: int) -> str | None:
        """The limit that another graph for this stream would pass."""
        if self.captures >= FREE_CAPTURES + self._free + self.misses // CALLS_PER_CAPTURE:
            return f"it has been captured {self.captures} times, and may be again once in {CALLS_PER_CAPTURE} calls"
        if stream not in self._pools and len(self._pools) >= MOST_POOLS:
            return f"it has graphs for {MOST_POOLS} other streams, which is the limit"
        return None

    def capture(self, stream: int, variables: Variables, body: Callable[[Recording], Any], draws: bool) -> Graph:
        """`draws` says that a library in it does, from torch's generator."""
        try:
            with lanes.capturing:
                return self._capture(stream, variables, body, draws)
        except torch.OutOfMemoryError:
            raise NotCaptured("its capture ran out of memory", LONGEST_REST) from None
        except lanes.UnfitAllocator as error:
            raise NotCaptured(str(error)) from None
        except Exception as error:
            # If the fault is not the capture's, the ordinary call raises it again.
            raise NotCaptured("its capture failed: " + str(error).partition("\n")[0], math.inf) from None

    def _capture(self, stream: int, variables: Variables, body: Callable[[Recording], Any], draws: bool) -> Graph:
        index, lane = self.device.index, lanes.lane(self.device, stream)
        lane.prepare(self._streams, self._library_streams)
        pool = self._pools.setdefault(stream, lanes.Pool(index))
        owned = pool.segments()
        try:
            return Graph(index, (DrawingCapturer if draws else Capturer)(index, stream), lane, pool, variables, body)
        finally:
            # Under `max_split_size_mb`, an allocator that runs short frees blocks that older graphs still use.
            if not pool.owns(owned):
                self.forget()
            if self._may_add_workspace and pool.is_occupied():
                lane.keep(pool)
