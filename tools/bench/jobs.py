"""Shares a suite's workloads among worker processes, each with empty caches, and collects their figures."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from braze.tools.bench.suites import SUITES

Row = dict[str, Any]
# By workload, then by backend or FLOOR.
Results = dict[str, dict[str, Row]]

FLOOR = "floor"
CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "BRAZE_CACHE_DIR")
WORKER = "braze.tools.bench.worker"


def is_braze(backend: str) -> bool:
    return backend.partition(":")[0] == "braze"


@dataclass(frozen=True)
class Job:
    suite: str
    names: list[str]
    backends: list[str]
    startup: bool
    lock: str
    results: str
    # A file that a start-up job saves its program to after it is measured, or with `loads` takes it from.
    program: str | None = None
    loads: bool = False
    drawn: Sequence[int] = ()


@dataclass(frozen=True)
class Run:
    suite: str
    backends: list[str]
    startup: bool
    processes: int
    timeout_s: float
    scratch: Path
    # The seed and the count of random programs, if the workloads are such.
    drawn: Sequence[int] = ()

    def waves(self, names: list[str]) -> Iterator[Results]:
        """Workers start together, so that none starts up while another is timed."""
        if SUITES[self.suite].batched and not self.startup:
            batches = [names[first :: self.processes] for first in range(min(self.processes, len(names)))]
        else:
            batches = [[name] for name in names]
        measure = self._startup if self.startup else self._speed
        with ThreadPoolExecutor(self.processes) as pool:
            for at in range(0, len(batches), self.processes):
                done = pool.map(measure, batches[at : at + self.processes])
                yield {name: rows for results in done for name, rows in results.items()}

    def _speed(self, names: list[str]) -> Results:
        return self._work(names, self.backends, Path(tempfile.mkdtemp(dir=self.scratch)))

    def _startup(self, names: list[str]) -> Results:
        (name,), rows = names, {}
        for backend in self.backends:
            caches = Path(tempfile.mkdtemp(dir=self.scratch))
            program = str(caches / "program") if is_braze(backend) and "library_paths" not in backend else None
            cold = self._work(names, [backend], caches)[name][backend]
            warm = cold if "failed" in cold else self._work(names, [backend], caches, program)[name][backend]
            if "failed" in warm:
                rows[backend] = warm
                continue
            rows[backend] = {"cold_s": cold.pop("first_s"), "warm_s": warm["first_s"], **cold}
            if program:
                rows[backend] |= self._saved(name, backend, program, warm["saved"])
        return {name: rows}

    def _saved(self, name: str, backend: str, program: str, saving: Row) -> Row:
        """The figures of a process that has the file and empty caches."""
        if "failed" in saving:
            return saving
        row = self._work([name], [backend], Path(tempfile.mkdtemp(dir=self.scratch)), program, True)[name][backend]
        if "failed" in row:
            return row
        return {"saved_s": row["first_s"], "import_s": row["import_s"], "saved_bits": row["bits"] == saving["bits"]}

    def _work(
        self, names: list[str], backends: list[str], folder: Path, program: str | None = None, loads: bool = False
    ) -> Results:
        """Runs one worker, with its caches in `folder`."""
        lines, log = folder / "results.jsonl", folder / "log"
        lines.write_text("")
        lock = str(self.scratch / "device.lock")
        job = Job(self.suite, names, backends, self.startup, lock, str(lines), program, loads, self.drawn)
        environment = os.environ | {variable: str(folder / variable) for variable in CACHE_VARIABLES}
        if SUITES[self.suite].metric == "device_us" and not self.startup:
            # These graphs have a few kernels each, and a pool of compilers per worker costs more than it saves.
            environment.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
        command = [sys.executable, "-m", WORKER, json.dumps(dataclasses.asdict(job))]
        with log.open("w") as output:
            try:
                worker = subprocess.run(command, env=environment, stdout=output, stderr=output, timeout=self.timeout_s)
                ending = f"the worker ended with status {worker.returncode}"
            except subprocess.TimeoutExpired:
                ending = f"the worker was stopped after {self.timeout_s:g} s"
        trace = log.read_text(errors="replace")[-6000:].strip()
        lost = {"failed": f"{ending}: " + trace.rpartition("\n")[2][:300], "trace": trace}
        results: Results = {name: dict.fromkeys(backends, lost) for name in names}
        for line in lines.read_text().splitlines():
            results.update(json.loads(line))
        return results
