"""Fits the rates of the GPU's cost model to the times of random programs, and lists what it still gets wrong.

    braze bench shapes --seed 7 --backends braze --json times.json
    python -m braze.tools.bench.fit times.json

The file holds each program's fused kernels. They are planned again here, so it should come from the same planners.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from braze.dialects.mlir import text
from braze.dialects.target import Gpu
from braze.passes.schedule.cost import launches_us
from braze.passes.schedule.stage import Launches
from braze.passes.variants import Variants
from braze.tools.errors import UsageError, exit_status

Vector = NDArray[np.float64]

RATES = ("memory_bytes_per_us", "cache_bytes_per_us", "operations_per_us", "trip_us", "launch_us")
# Steps of Gauss and Newton's method, on logarithms. A rate that the times say nothing of is held where it is.
STEPS, NUDGE, DAMPING = 12, 0.01, 0.01
WORST_SHOWN = 15


class Timed(NamedTuple):
    name: str
    launches: Launches
    us: float


def _launches(fused: str) -> Launches:
    module = text.parse(fused)
    kernels = (module.kernels[op.attrs["callee"]] for op in module.main.ops if op.name == "func.call")
    return [launch for kernel in kernels for launch in Variants(module, kernel).choose({}, frozenset()).launches]


def read(path: Path) -> list[Timed]:
    try:
        rows = {name: rows.get("braze", {}) for name, rows in json.loads(path.read_bytes()).items()}
    except (ValueError, AttributeError):
        raise UsageError(f"{path} is not a file that `braze bench --json` wrote") from None
    return [
        Timed(name, [launch for fused in row["fused"] for launch in _launches(fused)], row["device_us"])
        for name, row in rows.items()
        if row.get("fused") and "device_us" in row
    ]


def errors(programs: Sequence[Timed], rates: Vector) -> Vector:
    """The logarithm of each estimate over its measured time."""
    with mock.patch.multiple(Gpu, **dict(zip(RATES, rates.tolist(), strict=True))):
        return np.log([launches_us(program.launches, 1 << 62) / program.us for program in programs])


def fitted(programs: Sequence[Timed], rates: Vector) -> Vector:
    for _ in range(STEPS):
        now, nudges = errors(programs, rates), np.exp(NUDGE * np.eye(len(rates)))
        slopes = np.stack([(errors(programs, rates * nudge) - now) / NUDGE for nudge in nudges], 1)
        step = np.linalg.solve(slopes.T @ slopes + DAMPING * np.eye(len(rates)), -slopes.T @ now)
        rates = rates * np.exp(step.clip(-1, 1))
    return rates


def report(paths: Sequence[Path]) -> int:
    if not (programs := [program for path in paths for program in read(path)]):
        raise UsageError("no program here has both a time and its kernels: run `braze bench shapes` with --seed")
    before = np.array([getattr(Gpu, name) for name in RATES])
    after = fitted(programs, before)
    for name, old, new in zip(RATES, before, after, strict=True):
        print(f"{name:24}{old:12.3g}{new:12.3g}")
    old, new = (errors(programs, rates) for rates in (before, after))
    typical = "".join(f"{np.exp(np.sqrt(np.mean(each**2))):12.2f}" for each in (old, new))
    print(f"{'typical factor off':24}{typical}\n\nmeasured over estimated, with the fitted rates:")
    for at in np.argsort(-np.abs(new))[:WORST_SHOWN]:
        print(f"{np.exp(-new[at]):6.2f}  {programs[at].name}")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    return exit_status("fit", lambda: report(parser.parse_args(argv).files))


if __name__ == "__main__":
    raise SystemExit(main())
