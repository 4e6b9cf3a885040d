"""Compare the entries of torch's OpInfo database with eager, forward and backward.

    braze opinfo --dtypes float32 --only 'nn.functional.*'
    braze opinfo --device cuda --jobs 14 --seconds 400 --json out.json

Entries run in an order shuffled by --seed, one dtype after another, so a run that is cut short is a fair sample.
The status is 1 if any failed that passes with the backend aot_eager. It needs the package expecttest.
"""

import argparse
import fnmatch
import json
import logging
import multiprocessing
import os
import random
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path

from braze.tools.errors import UsageError, positive

DTYPES = ["float32", "bfloat16", "int64"]

# An entry that takes longer has hung.
PATIENCE_SECONDS = 180

VERDICTS = {
    "generated": "generated",
    "library": "with library calls",
    "fallback": "fall back",
    "untraced": "not traced by Dynamo",
    "invalid": "refused by eager",
    "torch's": "fail with aot_eager too",
    "failed": "fail",
}

# An entry's name and a dtype.
Case = tuple[str, str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="NAME", help="entries, or patterns with *")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--simulate", metavar="ARCH", help="run a GPU's kernels, such as sm_90's, on the interpreter")
    parser.add_argument("--samples", type=positive, default=3, help="the most inputs for an entry")
    parser.add_argument("--seed", type=int, default=0, help="chooses the order and the samples")
    parser.add_argument("--jobs", type=positive, default=1, help="processes at a time")
    parser.add_argument("--seconds", type=positive, help="stop after this long, and say how much was covered")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every verdict, as it comes")


def _serve(connection: Connection, args: argparse.Namespace, cache: str) -> None:
    os.environ["BRAZE_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = cache
    import torch

    from braze.tools.opinfo import entries

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    settings = entries.Settings(args.device, args.simulate, args.samples, args.seed)
    while True:
        name, dtype = connection.recv()
        verdict = entries.check(name, dtype, settings)
        if args.device == "cuda":
            # A fault spoils the process for every later entry, so it must end here.
            torch.cuda.synchronize()
        connection.send(verdict)


class _Job:
    def __init__(self, args: argparse.Namespace, cache: str) -> None:
        # A fork saves importing the database again, but CUDA does not survive one.
        context = multiprocessing.get_context("spawn") if args.device == "cuda" else multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, args, cache), daemon=True)
        self.process.start()
        theirs.close()

    def start(self, case: Case) -> "_Job":
        self.case, self.deadline = case, time.monotonic() + PATIENCE_SECONDS
        self.connection.send(case)
        return self

    def verdict(self) -> tuple[str, str] | None:
        """`None` while it is at work."""
        try:
            if self.connection.poll():
                verdict, detail = self.connection.recv()
                return verdict, detail
        except (EOFError, ConnectionError):
            self.process.join()
            return "failed", f"the process ended with status {self.process.exitcode}"
        if time.monotonic() < self.deadline:
            return None
        self.stop()
        return "failed", f"the process was stopped after {PATIENCE_SECONDS} seconds"

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def _cases(args: argparse.Namespace) -> list[Case]:
    import torch

    from braze.runtime.options import Options

    try:
        Options(simulate=args.simulate)
        from braze.tools.opinfo import entries
    except ValueError as error:
        raise UsageError(str(error)) from None
    except ModuleNotFoundError as error:
        raise UsageError(f"torch's OpInfo database needs the package {error.name}") from None
    if args.device == "cuda" and not torch.cuda.is_available():
        raise UsageError("there is no GPU")
    for pattern in args.only:
        if not fnmatch.filter(entries.ENTRIES, pattern):
            raise UsageError(f"no entry matches '{pattern}'")
    cases = []
    for dtype in args.dtypes:
        names = entries.names(dtype, args.device)
        random.Random(args.seed).shuffle(names)
        cases += [(name, dtype) for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in args.only)]
    return cases


def _sweep(cases: list[Case], args: argparse.Namespace, deadline: float) -> Iterator[tuple[Case, str, str]]:
    pending, jobs = cases[::-1], []
    with tempfile.TemporaryDirectory(prefix="braze-opinfo-", ignore_cleanup_errors=True) as cache:
        try:
            jobs += [_Job(args, cache).start(pending.pop()) for _ in range(min(args.jobs, len(cases)))]
            while jobs and time.monotonic() < deadline:
                wait([job.connection for job in jobs], timeout=1)
                for job, verdict in [(job, verdict) for job in jobs if (verdict := job.verdict())]:
                    yield job.case, *verdict
                    jobs.remove(job)
                    if pending:
                        jobs.append((job if job.process.is_alive() else _Job(args, cache)).start(pending.pop()))
                    else:
                        job.stop()
        finally:
            for job in jobs:
                job.stop()


def run(args: argparse.Namespace) -> int:
    deadline = time.monotonic() + (args.seconds or float("inf"))
    cases = _cases(args)
    results: dict[str, dict[str, tuple[str, str]]] = {dtype: {} for dtype in args.dtypes}
    for (name, dtype), verdict, detail in _sweep(cases, args, deadline):
        results[dtype][name] = verdict, detail
        if verdict in ("failed", "torch's"):
            print(f"{name} in {dtype}{'' if verdict == 'failed' else ', and with aot_eager'}: {detail}", flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))
    totals = Counter(dtype for _, dtype in cases)
    for dtype, found in results.items():
        tally = Counter(verdict for verdict, _ in found.values())
        counts = ", ".join(f"{tally[verdict]} {words}" for verdict, words in VERDICTS.items())
        print(f"{dtype}: {len(found)} of {totals[dtype]} entries ran: {counts}")
    return int(any(verdict == "failed" for found in results.values() for verdict, _ in found.values()))
