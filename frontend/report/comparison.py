"""`braze.compare()`: the user's own function under eager, Inductor and Braze."""

import contextlib
import functools
import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from braze.frontend.compat import observers
from braze.frontend.report.calls import RepeatedCalls, Results, largest_error, tensors_in
from braze.frontend.report.step import WARM_UP_CALLS, finished
from braze.runtime.options import Options

# Each of three batches of calls takes about this long.
BATCH_US = 1e5


@dataclass(frozen=True)
class Figures:
    """`error` is the largest, in norm and relative to eager, of an output, a tensor that is written, or all gradients.

    It is NaN if there is none of those. Eager's own is between two of its calls.
    """

    us: float = 0.0
    peak_bytes: int = 0
    first_s: float = 0.0
    error: float = 0.0
    failed: str | None = None


def _mib(count: int) -> str:
    return f"{count / 2**20:,.1f}" if count >= 1 << 20 else f"{count / 2**20:.4f}"


class Comparison(dict[str, Figures]):
    """By backend."""

    def __str__(self) -> str:
        lines = [f"{'':10}{'time, us':>12}{'speed-up':>10}{'peak, MiB':>12}{'first call, s':>15}{'error':>10}"]
        for name, row in self.items():
            figures = row.failed or (
                f"{row.us:12,.1f}{self['eager'].us / row.us:10.2f}{_mib(row.peak_bytes):>12}"
                f"{row.first_s:15.2f}{row.error:10.1e}"
            )
            lines.append(f"{name:10}{figures}")
        return "\n".join(lines)


def _peak_bytes(call: Callable[[], object], on_gpu: bool) -> int:
    if on_gpu:
        held = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        call()
        return torch.cuda.max_memory_allocated() - held
    events = observers.profiled(call, memory=True)
    return max(itertools.accumulate((event.bytes for event in events), initial=0))


def compare(
    function: Callable[..., Any],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    backends: str | Sequence[str] = ("inductor", "braze"),
    options: Mapping[str, Any] | None = None,
) -> Comparison:
    """Time `function(*args, **kwargs)` in eager and under each backend. `options` are Braze's.

    If its results need gradients, a call includes their backward pass. This resets `torch.compile`.
    """
    Options.resolve(options)
    function = observers.uncompiled(function)
    calls, rows = RepeatedCalls(function, args, dict(kwargs or {})), Comparison()

    def measure(compiled: Callable[..., Any], want: Results) -> Figures:
        got: Results = []
        calls.restore()
        first_us = finished(lambda: got.extend(calls.first(compiled)), 1)
        error, on_gpu = largest_error(got, want), any(x.is_cuda for x in tensors_in((got, args, kwargs)))
        call = functools.partial(calls.run, compiled)
        # Early, since a replayed CUDA graph allocates nothing.
        peak = _peak_bytes(call, on_gpu)
        count = max(1, int(BATCH_US / finished(call, WARM_UP_CALLS)))
        return Figures(statistics.median(finished(call, count) for _ in range(3)), peak, first_us / 1e6, error)

    gpus = range(torch.cuda.device_count() * torch.cuda.is_initialized())
    with torch.random.fork_rng(gpus), contextlib.ExitStack() as stack:
        stack.callback(torch.compiler.reset)
        stack.callback(calls.restore)
        calls.find_state(function)
        want = calls.reference(function)
        rows["eager"] = measure(function, want)
        for backend in [backends] if isinstance(backends, str) else backends:
            torch.compiler.reset()
            try:
                chosen = dict(options) if options and backend == "braze" else None
                rows[backend] = measure(torch.compile(function, backend=backend, options=chosen), want)
            except Exception as error:
                rows[backend] = Figures(failed=f"failed: {type(error).__name__}: {' '.join(str(error).split())[:200]}")
    return rows
