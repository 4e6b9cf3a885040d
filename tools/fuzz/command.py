"""Compare random programs with eager, and print a shrunk script for each that fails.

A seed and --elements determine a program. The status is 1 if any failed.
"""

import argparse
import math
import multiprocessing
import signal
import tempfile
import time
from collections import Counter
from multiprocessing.connection import wait

from braze.dialects.target import Target
from braze.tools.errors import UsageError, positive
from braze.tools.fuzz.worker import serve

# A program that takes longer than this, beside the time to shrink it, has hung.
PATIENCE_SECONDS = 120

VERDICTS = {
    "passed": "passed",
    "failed": "failed",
    "invalid": "refused by eager",
    "undefined": "with infinities that depend on the order of operations",
    "torch's": "wrong in torch without Braze too",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="the first program's; the others count up from it")
    parser.add_argument("--count", type=positive, default=1000, help="programs to run")
    parser.add_argument("--seconds", type=positive, help="stop after this long")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--simulate", metavar="ARCH", help="run a GPU's kernels, such as sm_90's, on the interpreter")
    parser.add_argument("--skip-triton", action="store_true", help="with --simulate, do not compile the kernels too")
    parser.add_argument("--jobs", type=positive, default=1, help="processes at a time")
    parser.add_argument("--elements", type=positive, default=16384, help="about the most that an input holds")
    parser.add_argument("--shrink", type=float, default=20, metavar="SECONDS", help="time to spend on each failure")


class _Job:
    def __init__(self, args: argparse.Namespace, cache: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, args, cache), daemon=True)
        self.process.start()
        theirs.close()
        self.patience, self.state = PATIENCE_SECONDS + args.shrink, ""

    def start(self, seed: int) -> None:
        self.seed, self.report, self.deadline = seed, "", time.monotonic() + self.patience
        self.connection.send(seed)

    def verdict(self) -> str | None:
        """Take in what the process has sent. `None` while it is at work."""
        try:
            while self.connection.poll():
                self.state, self.report = self.connection.recv()
                if self.state in VERDICTS:
                    return self.state
        except (EOFError, ConnectionError):
            self.process.join()
            self.report = f"# The process ended with status {self.process.exitcode}.\n{self.report}"
            return "failed"
        if time.monotonic() < self.deadline:
            return None
        self.process.kill()
        self.process.join()
        self.report = f"# The process was stopped after {self.patience:.0f} seconds.\n{self.report}"
        return "failed"

    def finish(self) -> None:
        if self.process.is_alive():
            self.connection.send(None)
            self.process.join(PATIENCE_SECONDS)

    def print_failure(self) -> None:
        print(f"# Seed {self.seed} failed.\n{self.report}", flush=True)


def _validate(args: argparse.Namespace) -> None:
    if args.skip_triton and args.simulate is None:
        raise UsageError("--skip-triton needs --simulate")
    if args.simulate is not None:
        try:
            Target.named(args.simulate)
        except ValueError as error:
            raise UsageError(str(error)) from None
    if args.device == "cuda":
        import torch

        if not torch.cuda.is_available():
            raise UsageError("there is no GPU")


def _campaign(args: argparse.Namespace, cache: str, tally: Counter[str]) -> None:
    deadline = time.monotonic() + (args.seconds or math.inf)
    seeds = iter(range(args.seed, args.seed + args.count))
    jobs = [_Job(args, cache) for _ in range(min(args.jobs, args.count))]
    try:
        for job in jobs:
            job.start(next(seeds))
        while jobs and time.monotonic() < deadline:
            wait([job.connection for job in jobs], timeout=1)
            for job, verdict in [(job, verdict) for job in jobs if (verdict := job.verdict())]:
                tally[verdict] += 1
                if verdict == "failed":
                    job.print_failure()
                jobs.remove(job)
                if (seed := next(seeds, None)) is None:
                    job.finish()
                else:
                    jobs.append(job if job.process.is_alive() else _Job(args, cache))
                    jobs[-1].start(seed)
    finally:
        for job in jobs:
            job.process.kill()
        for job in jobs:
            job.process.join()
            if job.state == "shrinking":
                tally["failed"] += 1
                job.print_failure()


def run(args: argparse.Namespace) -> int:
    _validate(args)
    began, tally = time.monotonic(), Counter[str]()
    # A run that is cut short still gives its counts.
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="braze-fuzz-", ignore_cleanup_errors=True) as cache:
            _campaign(args, cache, tally)
    finally:
        signal.signal(signal.SIGTERM, handler)
        counts = ", ".join(f"{tally[verdict]} {words}" for verdict, words in VERDICTS.items())
        seconds = time.monotonic() - began
        print(f"# {tally.total()} programs from seed {args.seed} in {seconds:.0f} s: {counts}", flush=True)
    return int(tally["failed"] > 0)
