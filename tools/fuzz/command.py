"""Compare random programs with eager, and print a shrunk script for each that fails.

A seed, --elements, --static, --products and --attention determine a program. The status is 1 if any failed.
"""

import argparse
import time
from collections import Counter
from collections.abc import Iterator

from braze.tools import workers
from braze.tools.errors import UsageError, positive
from braze.tools.workers import FAILED

# A program that takes longer than this, beside the time to shrink it, has hung.
PATIENCE_SECONDS = 120

VERDICTS = {
    "passed": "passed",
    "warm": "passed from a warm cache too",
    FAILED: "failed",
    "invalid": "refused by eager",
    "undefined": "with sizes that a rounding decides",
    "untraced": "refused by torch's tracing",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="the first program's; the others count up from it")
    parser.add_argument("--count", type=positive, default=1000, help="programs to run")
    workers.add_arguments(parser)
    parser.add_argument("--skip-triton", action="store_true", help="with --simulate, do not compile the kernels too")
    parser.add_argument(
        "--elements", type=positive, default=16384, help="about the most that an input holds, but for long rows"
    )
    parser.add_argument("--static", action="store_true", help="no symbolic sizes, which take most of the time")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--products", action="store_true", help="only programs built round matrix products")
    kinds.add_argument("--attention", action="store_true", help="only variants of attention")
    parser.add_argument("--shrink", type=float, default=20, metavar="SECONDS", help="time to spend on each failure")


def _check(seed: int, args: argparse.Namespace) -> Iterator[workers.Verdict]:
    from braze.tools.fuzz.attention import generate as attention
    from braze.tools.fuzz.generate import generate
    from braze.tools.fuzz.program import RandomProgram, Settings
    from braze.tools.fuzz.shrink import Failure, run, shrink

    def report(program: RandomProgram, failure: Failure) -> str:
        return "".join(f"# {line}\n" for line in failure.message.splitlines()) + program.script()

    settings = Settings(args.device, args.simulate, args.skip_triton)
    if args.attention:
        program = attention.generate(seed, args.elements, settings, args.static)
    else:
        program = generate(seed, args.elements, settings, args.static, args.products)
    yield "started", program.script()
    result = run(program)
    if isinstance(result, Failure):
        yield FAILED, report(program, result)
        yield FAILED, report(*shrink(program, result, args.shrink))
    else:
        yield result, program.script()


def run(args: argparse.Namespace) -> int:
    if args.skip_triton and args.simulate is None:
        raise UsageError("--skip-triton needs --simulate")
    workers.check_target(args)
    began, tally = time.monotonic(), Counter[str]()

    def record(seed: int, verdict: str, report: str) -> None:
        tally[verdict] += 1
        if verdict == FAILED:
            print(f"# Seed {seed} failed.\n{report}\n", flush=True)

    try:
        workers.sweep(_check, range(args.seed, args.seed + args.count), args, PATIENCE_SECONDS + args.shrink, record)
    finally:
        counts = ", ".join(f"{tally[verdict]} {words}" for verdict, words in VERDICTS.items())
        seconds = time.monotonic() - began
        print(f"# {tally.total()} programs from seed {args.seed} in {seconds:.0f} s: {counts}", flush=True)
    return int(tally[FAILED] > 0)
