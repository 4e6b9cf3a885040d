"""Time torch.compile backends side by side, on one GPU or on the CPU.

    braze bench kernels --backends eager inductor braze --json out.json
    braze bench shapes --only 'softmax_*' '*_bf16_1x*'
    braze bench shapes --seed 7 --count 200 --backends inductor braze
    braze bench products --backends inductor inductor-tuned braze
    braze bench cpu --timeout 3000
    braze bench lengths
    braze bench models --startup --backends inductor braze

A backend is `eager`, a registered name, `name:mode` or `name:option=value,...`. The ratio is the best of the other
compilers over the last backend named. Each workload, or batch of shapes, runs in a process of its own with empty
caches. They compile in parallel and take turns on the device. The suite `cpu` runs in one process, on all of torch's
threads, and also reports each workload's first call.

Here alone, Braze also takes `library_paths=false`. That leaves out channels last, the padding of products and the
dropping of constant masks, and so shows what they give.

Three more backends are Inductor at its best. `inductor-tuned` tunes by coordinate descent and replays CUDA graphs,
`inductor-searched` searches its kernels more widely, and `expert` compiles a workload's rewrite round SDPA or
flex_attention, where it has one.

The suites `lengths` and `lengths-cpu` leave Inductor out unless it is named. They report a step at a new length that
needs no new kernel, at a length seen before, and at one length in a row; then the first step, the later steps that
compiled kernels, and the whole run after the first step, those included.

--startup gives each backend its own process and reports the first call with empty caches, the first call of a second
process with those caches, and peak reserved memory, pools included. Braze's second process also saves the program
from `aot_compile`. A third, with empty caches, is timed from loading that file to its first result, whose bits are
compared with the second's; the import of Braze is timed apart. Use --jobs 1 for a start-up time to publish.
"""

import argparse
import fnmatch
import json
import os
import tempfile
from pathlib import Path

from braze.tools.bench import tables
from braze.tools.bench.jobs import Results, Run, is_braze
from braze.tools.bench.suites import SUITES
from braze.tools.errors import UsageError, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    suites = "; ".join(f"{name}: {suite.description}" for name, suite in SUITES.items())
    parser.add_argument("suite", choices=SUITES, help=suites)
    parser.add_argument("--backends", nargs="+", metavar="BACKEND")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="workloads, by name or by a pattern with *")
    parser.add_argument("--seed", type=int, help="for `shapes`: draw random programs, and list the worst first")
    parser.add_argument("--count", type=positive, default=200, help="how many programs --seed draws")
    parser.add_argument("--startup", action="store_true", help="measure the first call and peak memory")
    parser.add_argument("--jobs", type=positive, default=min(16, os.cpu_count() or 1), help="processes at a time")
    parser.add_argument("--timeout", type=positive, default=900, metavar="SECONDS", help="the limit for one process")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure, and failures' tracebacks")


def _select(known: list[str], patterns: list[str]) -> list[str]:
    for pattern in patterns:
        if not fnmatch.filter(known, pattern):
            raise UsageError(f"no workload matches '{pattern}'; the workloads are {', '.join(known)}")
    return [name for name in known if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]


def run(args: argparse.Namespace) -> int:
    import torch

    from braze.tools.bench.drawn import drawn_workloads
    from braze.tools.bench.work import workloads_of

    drawn = () if args.seed is None else (args.seed, args.count)
    if drawn and (args.suite != "shapes" or args.startup):
        raise UsageError("--seed draws programs only for the suite 'shapes', without --startup")
    try:
        names = _select(list(drawn_workloads(*drawn) if drawn else workloads_of(args.suite)), args.only or ["*"])
    except ModuleNotFoundError as error:
        raise UsageError(f"the suite '{args.suite}' needs the package {error.name}") from None
    suite = SUITES[args.suite]
    args.backends = args.backends or list(suite.backends)
    if suite.has_lengths and args.startup:
        raise UsageError(f"the suite '{args.suite}' reports its first step without --startup")
    on_cpu = suite.device == "cpu"
    if not on_cpu and not torch.cuda.is_available():
        raise UsageError("the benchmarks other than `cpu` and `lengths-cpu` need an NVIDIA GPU, and torch finds none")
    processes = 1 if on_cpu else args.jobs
    done: Results = {}
    results: Results = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        whole = Run(args.suite, args.backends, args.startup, processes, args.timeout, Path(scratch), drawn)
        for wave in whole.waves(names):
            done |= wave
            results = {name: done[name] for name in names if name in done}
            if args.json:
                args.json.write_text(json.dumps(results, indent=1))
    cpu = f"{torch.backends.cpu.get_cpu_capability()} on {torch.get_num_threads()} threads"
    print(f"{cpu if on_cpu else torch.cuda.get_device_name()}, torch {torch.__version__}")
    if drawn:
        results = tables.worst_first(results, args.backends, suite.metric)
    metrics = ["cold_s", "warm_s"] + ["peak_mib"] * (not on_cpu) if args.startup else [suite.metric]
    for metric in metrics:
        print("\n" + (tables.lengths(results) if suite.has_lengths else tables.table(results, args.backends, metric)))
    if drawn:
        print("\n" + tables.farthest_from_floor(results, args.backends[-1]))
    if args.startup and is_braze(args.backends[-1]):
        print("\n" + tables.saved(results, args.backends))
    compilers = [backend for backend in args.backends if backend != "eager"]
    if on_cpu and compilers and not (args.startup or suite.has_lengths):
        print("\n" + tables.table(tables.only(results, compilers, "first_s"), compilers, "first_s"))
    if not (on_cpu or args.startup or suite.has_lengths or suite.batched):
        print("\n" + tables.table(tables.only(results, args.backends, "peak_mib"), args.backends, "peak_mib"))
    if suite.exact and not args.startup:
        print("\n" + tables.errors(results, args.backends))
    for note in tables.notes(results):
        print(note)
    return int(any("failed" in row for rows in results.values() for row in rows.values()))
