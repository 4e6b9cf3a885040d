"""Timers."""

import functools
import statistics
import time
from collections.abc import Callable

import torch

from braze.tools.bench.work import DEVICE

Call = Callable[[], object]


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def seconds_per_call(step: Call, calls: int) -> float:
    _synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    _synchronize()
    return (time.perf_counter() - start) / calls


def wall_us(step: Call) -> float:
    """Median wall time per call over batches of back-to-back calls."""
    calls = max(2, min(500, int(0.03 / seconds_per_call(step, 2))))
    return statistics.median(seconds_per_call(step, calls) for _ in range(7)) * 1e6


@functools.cache
def _cache_filler() -> torch.Tensor:
    return torch.ones(1 << 25, device=DEVICE)


def device_us(step: Call, samples: int = 15, sleep_cycles: int = 6_000_000) -> float:
    """Median device time with a cold L2. The device sleeps while the host enqueues, so host time is left out."""
    times, filler = [], _cache_filler()
    for _ in range(samples):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(sleep_cycles)
        filler.sum()
        start.record()
        step()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return statistics.median(times)


@functools.cache
def copy_bytes_per_us() -> float:
    """The device's bandwidth in a large copy, reads and writes together."""
    source = torch.randn(1 << 28, device=DEVICE)
    target = torch.empty_like(source)
    return 2 * source.nbytes / wall_us(lambda: target.copy_(source))
