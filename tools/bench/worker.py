"""The process that compiles and measures some workloads. It is given a `Job`, and appends a line of JSON for each."""

import contextlib
import fcntl
import functools
import hashlib
import importlib
import json
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
import torch._dynamo
from torch import Tensor

import braze
from braze.tools.bench import timing
from braze.tools.bench.drawn import drawn_workloads
from braze.tools.bench.jobs import FLOOR, Job, Row, is_braze
from braze.tools.bench.suites import SUITES, Suite
from braze.tools.bench.work import (
    EXPERT,
    Step,
    Work,
    in_float64,
    loaded_step,
    make_step,
    relative_error,
    save_program,
    tensors,
    use_device,
    workloads_of,
)


def _bits(step: Step) -> list[Tensor]:
    torch.manual_seed(0)
    return [t.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8) for t in step()]


def same_bits(step: Step) -> bool:
    return all(map(torch.equal, _bits(step), _bits(step)))


def _digests(step: Step) -> list[str]:
    return [hashlib.sha256(bits.cpu().numpy().data).hexdigest() for bits in _bits(step)]


def _failure(error: Exception) -> Row:
    return {"failed": f"{type(error).__name__}: {error}"[:300], "trace": traceback.format_exc()}


def floor_us(work: Work, results: list[Tensor]) -> float:
    """Time to move the unavoidable bytes at this device's measured copy bandwidth."""
    inputs = work.weights + sum(t.nbytes for t in tensors(work.args))
    moved = inputs + sum(t.nbytes for t in results)
    if work.train:  # backward reads the inputs again, and a gradient for the output
        moved += inputs + results[0].nbytes
    return moved / timing.copy_bytes_per_us()


def allocated_mib(step: Step) -> float:
    """The most that one call allocates. Replaying a CUDA graph allocates nothing, so this takes an early call."""
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return (torch.cuda.max_memory_allocated() - held) / 2**20


class Trial:
    """One workload under every backend."""

    def __init__(self, work: Work, backends: list[str], on_cpu: bool) -> None:
        self._work, self._on_cpu = work, on_cpu
        self._steps: dict[str, Step] = {}
        self.rows: dict[str, Row] = {backend: {} for backend in backends}

    @contextlib.contextmanager
    def attempt(self, backend: str) -> Iterator[None]:
        """A backend that fails leaves the others their figures."""
        try:
            yield
        except Exception as error:
            self.rows[backend] = _failure(error)
            self._steps.pop(backend, None)

    def compile(self, keeps_kernels: bool = False) -> None:
        """Kernels are kept for `fit.py`, where they are all of the work."""
        for backend in self.rows:
            if backend == EXPERT and not self._work.expert:
                continue
            with self.attempt(backend):
                step = self._steps[backend] = make_step(self._work, backend)
                if self._on_cpu:
                    # A report would slow the compile down, by keeping every stage.
                    self.rows[backend]["first_s"] = timing.seconds_per_call(step, 1)
                elif is_braze(backend):
                    with braze.explain() as report:
                        timing.seconds_per_call(step, 1)
                    self.rows[backend]["launches"] = sum(graph.launches for graph in report.graphs)
                    self.rows[backend]["fallbacks"] = [name for graph in report.graphs for name in graph.fallbacks]
                    if keeps_kernels and not any(graph.library_calls or graph.fallbacks for graph in report.graphs):
                        self.rows[backend]["fused"] = [graph.stages["fuse-independent"] for graph in report.graphs]
                elif backend != "eager":
                    timing.seconds_per_call(step, 1)

    def measure(self, suite: Suite) -> None:
        want = make_step(self._work, "eager")()
        exact = in_float64(self._work) if suite.exact else None
        if exact:
            self.rows.setdefault("eager", {})["float64_error"] = relative_error(want, exact)
            torch.cuda.empty_cache()
        if self._work.streaming and not self._on_cpu:
            self.rows[FLOOR] = dict.fromkeys(("wall_us", "device_us"), floor_us(self._work, want))
        for backend, step in list(self._steps.items()):
            with self.attempt(backend):
                row = self.rows[backend]
                if not self._on_cpu:
                    row["peak_mib"] = allocated_mib(step)
                timing.seconds_per_call(step, 3)
                if not self._work.random:
                    row["error"] = relative_error(step(), want)
                if exact:
                    row["float64_error"] = relative_error(step(), exact)
                if self._on_cpu:
                    row["wall_us"] = timing.wall_us(step)
                elif suite.batched:
                    row["device_us"] = timing.device_us(step, samples=7, sleep_cycles=2_500_000)
                else:
                    row |= {"wall_us": timing.wall_us(step), "device_us": timing.device_us(step)}
                if is_braze(backend):
                    row["same_bits"] = same_bits(step)


def _load(job: Job, name: str) -> Work:
    torch.manual_seed(0)
    return (drawn_workloads(*job.drawn) if job.drawn else workloads_of(job.suite))[name]()


def _record(job: Job, name: str, rows: dict[str, Row]) -> None:
    with Path(job.results).open("a") as results:
        print(json.dumps({name: rows}), file=results)


def measure_speed(job: Job) -> None:
    """Processes compile at the same time, and then each has the device to itself."""
    # A batch compiles one function for many shapes.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1024
    with Path(job.lock).open("w") as device:
        fcntl.flock(device, fcntl.LOCK_SH)
        if on_cpu := SUITES[job.suite].device == "cpu":
            # What a compiler does once in a process, or once for a machine, is not charged to the first workload.
            Trial(Work(lambda x: x.cos().sum(), (torch.ones(1 << 20),)), job.backends, on_cpu).compile()
        trials = {name: Trial(_load(job, name), job.backends, on_cpu) for name in job.names}
        for trial in trials.values():
            trial.compile(keeps_kernels=bool(job.drawn))
            torch.cuda.empty_cache()
        fcntl.flock(device, fcntl.LOCK_UN)
        fcntl.flock(device, fcntl.LOCK_EX)
        for name, trial in trials.items():
            trial.measure(SUITES[job.suite])
            _record(job, name, trial.rows)
        torch.cuda.empty_cache()
        fcntl.flock(device, fcntl.LOCK_UN)


def _start(work: Work, backend: str, on_cpu: bool) -> Row:
    if on_cpu:
        return {"first_s": timing.seconds_per_call(make_step(work, backend), 1)}
    torch.cuda.empty_cache()
    held = torch.cuda.memory_reserved()
    step = make_step(work, backend)
    first_s = timing.seconds_per_call(step, 1)
    timing.seconds_per_call(step, 3)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    step()
    return {"first_s": first_s, "peak_mib": (torch.cuda.max_memory_reserved() - held) / 2**20}


def _start_from(work: Work, program: str) -> Row:
    import_s = timing.seconds_per_call(lambda: importlib.import_module("braze.frontend.saved.program"), 1)
    load = functools.cache(functools.partial(loaded_step, work, program))
    return {"import_s": import_s, "first_s": timing.seconds_per_call(lambda: load()(), 1), "bits": _digests(load())}


def measure_startup(job: Job) -> None:
    (name,), (backend,) = job.names, job.backends
    work = _load(job, name)
    torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(1))  # imports that every backend pays for
    if job.program and job.loads:
        return _record(job, name, {backend: _start_from(work, job.program)})
    row = _start(work, backend, SUITES[job.suite].device == "cpu")
    if job.program:
        try:
            row["saved"] = {"bits": _digests(save_program(work, backend, job.program))}
        except Exception as error:
            row["saved"] = _failure(error)
    _record(job, name, {backend: row})


def measure_lengths(job: Job) -> None:
    # It needs transformers.
    from braze.tools.bench.workloads import lengths

    for name in job.names:
        trial = Trial(work := _load(job, name), job.backends, SUITES[job.suite].device == "cpu")
        for backend in job.backends:
            with trial.attempt(backend):
                trial.rows[backend] = lengths.measure(work, backend)
        _record(job, name, trial.rows)


def main() -> None:
    job = Job(**json.loads(sys.argv[1]))
    use_device(SUITES[job.suite].device)
    measure = measure_lengths if SUITES[job.suite].has_lengths else measure_speed
    (measure_startup if job.startup else measure)(job)


if __name__ == "__main__":
    main()
