"""Writes the graphs that Braze imports for each workload. Of the compiler it uses `explain` and `Executor` alone.

Arguments: the folder, and the patterns of the workloads.
"""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import torch

import braze
from braze.tools.bench.suites import SUITES
from braze.tools.bench.work import Work, tensors, use_device, workloads_of
from braze.tools.codegen.folders import IMPORTED, is_chosen
from braze.tools.codegen.torch_adapter import WithoutValues, calls_through

FAMILIES = "families"


class NotRun(Exception):
    """An executor was about to run its program."""


def _refuse(inputs: list[Any]) -> NoReturn:
    raise NotRun


def _build(compiled: Callable[[list[Any]], Any], inputs: list[Any]) -> None:
    """A backward graph gets its executor at its first call."""
    with contextlib.suppress(NotRun):
        compiled(inputs)


def imported(work: Work, simulate: str | None) -> list[str]:
    torch.compiler.reset()
    options: dict[str, Any] = {"simulate": simulate}
    compiled = torch.compile(work.fn, backend="braze", dynamic=work.dynamic, options=options)
    never_runs = property(lambda _: _refuse, lambda *_: None)
    with (
        braze.explain() as report,
        mock.patch.object(braze.Executor, "run_boxed", never_runs, create=True),
        calls_through(_build),
        torch.set_grad_enabled(work.train),
    ):
        roots = [output for output in tensors(compiled(*work.args)) if output.requires_grad]
        if work.train:
            leaves = [tensor for tensor in (*tensors(work.args), *work.params) if tensor.requires_grad]
            torch.autograd.grad(roots, leaves, [torch.empty_like(root) for root in roots], allow_unused=True)
    return [graph.stages["import"] for graph in report.graphs]


def _workloads(patterns: list[str]) -> Iterator[tuple[str, Callable[[], Work], str | None]]:
    for suite in (*SUITES, FAMILIES):
        # Its calls have no one set of sizes.
        if suite in SUITES and SUITES[suite].has_lengths:
            continue
        # Some suites take seconds to import.
        if not is_chosen(suite, [pattern.split("/")[0] for pattern in patterns]):
            continue
        natively = suite in SUITES and SUITES[suite].device == "cpu"
        use_device("cpu", full_size=not natively)
        if suite == FAMILIES:
            from braze.tools.codegen.families import workload
        else:
            workload = workloads_of(suite)
        for name, make in workload.items():
            if is_chosen(f"{suite}/{name}", patterns):
                yield f"{suite}/{name}", make, None if natively else "sm_90"


def main(folder: str, *patterns: str) -> None:
    warnings.simplefilter("ignore")
    for name, make, simulate in _workloads(list(patterns)):
        print(name, file=sys.stderr)
        with WithoutValues():
            work = make()
        Path(folder, name).parent.mkdir(exist_ok=True)
        try:
            texts = imported(work, simulate)
        except NotImplementedError as error:
            # Such as the gradient of flex_attention.
            print(f"{name} is left out, since torch traces it only on a GPU: {error}", file=sys.stderr)
            continue
        for number, text in enumerate(texts):
            Path(folder, f"{name}.{number}{IMPORTED}").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
