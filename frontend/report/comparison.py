"""`braze.compare()`: the user's own function under eager, Inductor and Braze."""

import contextlib
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from braze.frontend.compat import internals, observers
from braze.frontend.report.step import WARM_UP_CALLS, finished
from braze.runtime.options import Options

# Each of three batches of calls takes about this long.
BATCH_US = 1e5


@dataclass(frozen=True)
class Figures:
    """`error` is the largest, in norm and relative to eager, of an output, a tensor that is written, or all gradients.

    It is NaN if there is none of those.
    """

    us: float = 0.0
    peak_bytes: int = 0
    first_s: float = 0.0
    error: float = 0.0
    failed: str | None = None


class Comparison(dict[str, Figures]):
    """By backend."""

    def __str__(self) -> str:
        lines = [f"{'':10}{'time, us':>12}{'speed-up':>10}{'peak, MiB':>12}{'first call, s':>15}{'error':>10}"]
        for name, row in self.items():
            figures = row.failed or (
                f"{row.us:12,.1f}{self['eager'].us / row.us:10.2f}{row.peak_bytes / 2**20:12,.1f}"
                f"{row.first_s:15.2f}{row.error:10.1e}"
            )
            lines.append(f"{name:10}{figures}")
        return "\n".join(lines)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in internals.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _leaves(outputs: Sequence[torch.Tensor]) -> set[torch.Tensor]:
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def _cut_off(x: torch.Tensor) -> torch.Tensor:
    """From the graph that made it, which only one backward pass could go through."""
    return x if x.is_leaf else x.detach().requires_grad_()


class _Calls:
    """Calls of a function on one set of arguments, each with a backward pass if it has one."""

    def __init__(self, function: Callable[..., Any], *given: Any) -> None:
        has_history = not all(x.is_leaf for x in _tensors(given))
        self._given = internals.tree_map_only(torch.Tensor, _cut_off, given) if has_history else given
        self._leaves: list[torch.Tensor] | None = None
        self._upstream: list[torch.Tensor] = []
        owners = [getattr(function, "__self__", function), *internals.tree_leaves(given)]
        buffers = [x for owner in owners if isinstance(owner, torch.nn.Module) for x in owner.buffers()]
        dense = (x for x in (*_tensors(given), *buffers) if x.layout == torch.strided and not x.is_nested)
        self._held = {x: x.clone() for x in dense if not x.requires_grad}
        self._written: list[torch.Tensor] | None = None

    def first(self, function: Callable[..., Any]) -> list[list[torch.Tensor]]:
        """From the same values and the same seed each time. Each list of results is judged as one."""
        self.restore()
        torch.manual_seed(0)
        outputs, gradients = self.run(function)
        self._written = self._changed() if self._written is None else self._written
        # A gradient that is zero but for rounding, as of a bias before a norm, has no relative error of its own.
        groups = [*([x] for x in (*outputs, *self._written)), gradients]
        return [[x.detach().clone() for x in group] for group in groups if group]

    def _changed(self) -> list[torch.Tensor]:
        return [x for x, before in self._held.items() if not _same(x, before).all()]

    def restore(self) -> None:
        for x in self._changed():
            x.detach().copy_(self._held[x])

    def run(self, function: Callable[..., Any]) -> tuple[list[torch.Tensor], Sequence[torch.Tensor]]:
        """The outputs, and the gradients."""
        outputs = _tensors(function(*self._given[0], **self._given[1]))
        roots = [x for x in outputs if x.grad_fn is not None]
        if self._leaves is None:
            # Ones would give a softmax no gradient.
            self._leaves, self._upstream = list(_leaves(roots)), list(map(torch.randn_like, roots))
        if not self._leaves:
            return outputs, ()
        try:
            return outputs, torch.autograd.grad(roots, self._leaves, self._upstream, materialize_grads=True)
        except RuntimeError as error:
            if "a second time" not in str(error):
                raise
            raise ValueError("compare runs the backward pass itself, so give it a function that does not") from error


def _same(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (x == y) | ((x != x) & (y != y))


def _error(group: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor]) -> float:
    gap = size = 0.0
    for got, want in zip(group, wanted, strict=True):
        if got.shape != want.shape:
            return math.inf
        wide = torch.complex128 if want.is_complex() else torch.float64
        got, want = got.to_dense().to(wide), want.to_dense().to(wide)
        gap = math.hypot(gap, (got - want).masked_fill(_same(got, want), 0).nan_to_num(math.inf).norm())
        size = math.hypot(size, want.nan_to_num(0, 0, 0).norm())
    return gap / max(size, 1e-30)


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
    backends: Sequence[str] = ("inductor", "braze"),
    options: Mapping[str, Any] | None = None,
) -> Comparison:
    """Time `function(*args, **kwargs)` in eager and under each backend. `options` are Braze's.

    If its results need gradients, a call includes their backward pass. This resets `torch.compile`.
    """
    Options.resolve(options)
    calls, rows, want = _Calls(function, args, kwargs or {}), Comparison(), list[list[torch.Tensor]]()

    def measure(compiled: Callable[..., Any]) -> Figures:
        got: list[list[torch.Tensor]] = []
        first_us = finished(lambda: got.extend(calls.first(compiled)), 1)
        want[:] = want or got
        error = max(itertools.starmap(_error, zip(got, want, strict=True)), default=math.nan)
        call = functools.partial(calls.run, compiled)
        # Early, since a replayed CUDA graph allocates nothing.
        peak = _peak_bytes(call, any(x.is_cuda for x in _tensors((got, args, kwargs))))
        count = max(1, int(BATCH_US / finished(call, WARM_UP_CALLS)))
        return Figures(statistics.median(finished(call, count) for _ in range(3)), peak, first_us / 1e6, error)

    gpus = range(torch.cuda.device_count() * torch.cuda.is_initialized())
    with torch.random.fork_rng(gpus), contextlib.ExitStack() as stack:
        stack.callback(calls.restore)
        rows["eager"] = measure(function)
        for backend in backends:
            torch.compiler.reset()
            try:
                chosen = dict(options) if options and backend == "braze" else None
                rows[backend] = measure(torch.compile(function, backend=backend, options=chosen))
            except Exception as error:
                rows[backend] = Figures(failed=f"failed: {type(error).__name__}: {' '.join(str(error).split())[:200]}")
    return rows
