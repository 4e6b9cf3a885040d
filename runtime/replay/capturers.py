"""The two ways to turn queued work into a graph: the driver's own, and torch's for a library that draws numbers."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from braze.runtime.devices.cuda import driver
from braze.runtime.host import rng
from braze.runtime.replay.lanes import Pool


class Capturer:
    """Of one graph, to be launched on `stream`."""

    executable: Any

    def __init__(self, device: int, stream: int) -> None:
        self._device, self._stream = device, stream

    def capture(self, caller: torch.cuda.Stream, first: torch.cuda.Stream, pool: Pool, body: Callable[[], Any]) -> None:
        """What `body` queues on `first`, which is the current stream, and on those that fork from it."""
        with pool:
            graph = driver.capture(first.cuda_stream, body)
        self.executable = driver.instantiate(graph)
        # The nodes that name the kernels belong to the graph, so it stays too.
        weakref.finalize(self, driver.destroy, graph, self.executable).atexit = False
        self._start = driver.graph_starter(self.executable, self._stream)

    def drawing(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds each call that draws."""
        raise RuntimeError("this graph has no generator")

    def launch(self) -> None:
        if self._start()[0]:
            driver.retry(self._start, self._device, "graph")


class DrawingCapturer(Capturer):
    """Only a graph of torch's can hold a draw. It draws from a twin of the generator, which each launch sets.

    A generator refuses other threads while it is captured, and everyone after a capture has failed. The twin takes
    that on itself, and stands in the generator's place only for moments.
    """

    def __init__(self, device: int, stream: int) -> None:
        super().__init__(device, stream)
        self._generator = torch.cuda.default_generators[device]
        self._twin, self._graph = self._generator.clone_state(), torch.cuda.CUDAGraph(keep_graph=True)
        weakref.finalize(self, driver.release, self._graph.reset).atexit = False

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        with rng.lock:
            usual = self._generator.graphsafe_get_state()
            self._generator.graphsafe_set_state(self._twin)
            try:
                yield
            finally:
                self._generator.graphsafe_set_state(usual)

    def capture(self, caller: torch.cuda.Stream, first: torch.cuda.Stream, pool: Pool, body: Callable[[], Any]) -> None:
        # Torch allocates and writes the graph's seed on this stream now, and writes it on the caller's at each launch.
        first.wait_stream(caller)
        with self.drawing(), torch.inference_mode(False):
            self._graph.capture_begin(pool.lent_to(self), capture_error_mode="relaxed")
        try:
            try:
                body()
            finally:
                torch.cuda.set_stream(first)
                self._graph.capture_end()
        except BaseException:
            pool.recall()
            raise
        caller.wait_stream(first)
        self._graph.instantiate()
        self.executable = driver.executable_at(self._graph.raw_cuda_graph_exec())

    def launch(self) -> None:
        with rng.lock:
            # As in `rng.philox_state`.
            generator, twin = self._generator.graphsafe_get_state(), self._twin
            twin.manual_seed(generator.initial_seed())
            twin.set_offset(generator.get_offset())
            self._graph.replay()
            generator.set_offset(twin.get_offset())
