"""The entry point of `torch.compile(..., backend="braze")`."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from braze.dialects.graph import Module
from braze.dialects.tensor_ops import CALL
from braze.frontend import internals
from braze.frontend.decompositions import decompositions
from braze.frontend.importer import Imported, Importer
from braze.frontend.masks import drop_constant_masks
from braze.frontend.partition import partition
from braze.frontend.report import GraphReport, Report, open_reports
from braze.frontend.traced import graph_device
from braze.frontend.verify import VerifyingExecutor
from braze.runtime.executor import Executor
from braze.runtime.options import Options


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    # Weakly, so that the backward graph of a function that outlives its report keeps no stages.
    compile_as = functools.partial(_compile, Options.resolve(options, mode), weakref.WeakSet(open_reports()))
    compiled: Callable[..., Any] = internals.aot_autograd(
        inference_compiler=functools.partial(compile_as, "inference"),
        fw_compiler=functools.partial(compile_as, "forward"),
        bw_compiler=functools.partial(compile_as, "backward"),
        partition_fn=partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )(graph, example_inputs)
    return compiled


def _compile(
    options: Options, earlier_reports: "weakref.WeakSet[Report]", kind: str, graph: GraphModule, _: Sequence[Any]
) -> Callable[[list[Any]], Any]:
    reports = {*earlier_reports, *open_reports()}
    device = graph_device(graph)
    if kind == "inference":
        drop_constant_masks(graph.graph)
    with internals.unset_fake_temporarily():
        importer = Importer(graph, device, eager_rng=options.rng == "eager")
        imported = importer.run()
        if options.strict:
            _refuse_fallbacks(imported.module)
        if kind == "backward" and (donated := _donated(graph)):
            imported.module.main.attrs["braze.donated"] = donated
        make = functools.partial(VerifyingExecutor, graph, importer.env) if options.verify else Executor
        executor = make(imported.module, device, options, imported.objects, keep_stages=bool(reports))
    for report in reports:
        report.graphs.append(GraphReport(kind, executor))
    return internals.boxed(_runner(executor, imported))


def _refuse_fallbacks(module: Module) -> None:
    ops = [op for op in module.main.ops if op.name == CALL and op.attrs["kind"] == "fallback"]
    if ops:
        places = dict.fromkeys(f"{op.attrs['target'].removeprefix('object.')} at {op.loc}" for op in ops)
        raise NotImplementedError("Braze is strict, and these would fall back to ATen:\n  " + "\n  ".join(places))


def _donated(graph: GraphModule) -> tuple[int, ...]:
    """The saved tensors that may be overwritten: those that fill a storage which no other argument shares."""
    examples = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
    dense = {at: x for at, x in enumerate(examples) if isinstance(x, torch.Tensor) and x.layout == torch.strided}
    holders = Counter(map(internals.storage_of, dense.values()))
    return tuple(
        at
        for at in internals.donated_positions()
        if at in dense and holders[internals.storage_of(dense[at])] == 1 and internals.fills_storage(dense[at])
    )


def _runner(executor: Executor, imported: Imported) -> Callable[[list[Any]], list[Any]]:
    run, constants, fixed = executor.run_boxed, imported.constants, list(imported.fixed_outputs.items())

    def run_graph(inputs: list[Any]) -> list[Any]:
        inputs += constants
        outputs = run(inputs)
        for at, value in fixed:
            outputs.insert(at, value)
        return outputs

    return run_graph if constants or fixed else functools.partial(run)
