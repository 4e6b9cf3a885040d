"""A check that crashes or hangs fails alone, and a sweep that is cut short keeps the failures that it has seen."""

import os
import time
from argparse import Namespace

import torch  # noqa: F401 (a forked worker then need not import it)

from braze.tools import workers


def check(task, args):
    yield "started", f"so far: {task}"
    if task == "crashes":
        os._exit(3)
    if task == "fails slowly":
        yield workers.FAILED, "found"
    if task != "passes":
        time.sleep(600)
    yield "passed", ""


def sweep(tasks, patience, seconds=None):
    found = []
    args = Namespace(device="cpu", jobs=1, seconds=seconds)
    workers.sweep(check, tasks, args, patience, lambda *verdict: found.append(verdict), forks=True)
    return found


def test_crashes_and_hangs():
    assert sweep(["crashes", "passes", "hangs", "passes"], patience=3) == [
        ("crashes", "failed", "# The process ended with status 3.\nso far: crashes"),
        ("passes", "passed", ""),
        ("hangs", "failed", "# The process was stopped after 3 seconds.\nso far: hangs"),
        ("passes", "passed", ""),
    ]


def test_a_sweep_that_is_cut_short():
    assert sweep(["fails slowly", "passes"], patience=600, seconds=2) == [("fails slowly", "failed", "found")]
