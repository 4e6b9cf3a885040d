"""The entry point of `torch.compile(..., backend="braze")`."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from braze.frontend import aot_cache, internals
from braze.frontend.collectives import delay_waits
from braze.frontend.compiled import CompiledGraph, cache_for
from braze.frontend.decompositions import cumprod_backward, decompositions
from braze.frontend.masks import drop_constant_masks
from braze.frontend.partition import partition
from braze.frontend.progress import progress, without_collection
from braze.frontend.report import open_reports
from braze.runtime.options import Options


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    chosen = Options.resolve(options, mode)
    drop_constant_masks(graph)
    cache = cache_for(chosen, open_reports()) if aot_cache.has_key(graph, example_inputs) else None

    def compiler(kind: str) -> Any:
        compile = functools.partial(_compile, chosen, kind)
        # AOTAutograd uses its cache for compilers of this class.
        return aot_cache.SerializableAOTDispatchCompiler(CompiledGraph, compile) if cache else compile

    with (
        progress("tracing"),
        without_collection(),
        internals.backward_traced_at_once(),
        internals.traced_as(torch.ops.aten.cumprod_backward.default, cumprod_backward),
        aot_cache.stored_in(cache, graph, example_inputs, chosen) if cache else contextlib.nullcontext(),
    ):
        compiled: Callable[..., Any] = internals.aot_autograd(
            inference_compiler=compiler("inference"),
            fw_compiler=compiler("forward"),
            bw_compiler=compiler("backward"),
            partition_fn=partition,
            decompositions=decompositions(),
            keep_inference_input_mutations=True,
        )(graph, example_inputs)
    return compiled


def _compile(options: Options, kind: str, graph: GraphModule, _: Sequence[Any]) -> CompiledGraph:
    delay_waits(graph.graph)
    compiled = CompiledGraph(kind, graph, options, open_reports())
    if kind != "backward":
        compiled.build()
    return compiled
