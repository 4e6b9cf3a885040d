"""The entry point of `torch.compile(..., backend="braze")`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch.fx import GraphModule

from braze.frontend.attention import prepare_attention
from braze.frontend.attention.sdpa import write_out_attention
from braze.frontend.autograd import aliases, transforms
from braze.frontend.autograd.partition import partition
from braze.frontend.chunks.wide_products import chunk_wide_products
from braze.frontend.compat import aot_cache, aot_files, aot_programs, artifacts, internals, overrides, patches
from braze.frontend.compiled import CompiledGraph, cache_for
from braze.frontend.fx.collectives import delay_waits
from braze.frontend.fx.regions import inline_regions, separate_results
from braze.frontend.importer.rules import RULES
from braze.frontend.progress import progress, without_collection
from braze.frontend.report import open_reports, recorder
from braze.frontend.saved.program import SavedProgram
from braze.frontend.tracing.decompositions import cumprod_backward, decompositions
from braze.frontend.tracing.dynamo_nodes import outside_autocast
from braze.frontend.tracing.hidden_products import product_decompositions
from braze.frontend.tracing.loops import replace_recurrences
from braze.frontend.tracing.lost_calls import refused_in_eager
from braze.frontend.tracing.masks import drop_constant_masks
from braze.frontend.tracing.merged_inputs import return_views_of_merged_inputs
from braze.frontend.tracing.shifts import detach_shifts
from braze.frontend.tracing.spellings import respell
from braze.frontend.tracing.written_layouts import keep_written_layouts
from braze.frontend.tracing.written_views import MistracedError, replace_written_expansions
from braze.passes import clock
from braze.runtime.cache.disk import Bundle
from braze.runtime.options import Options


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    chosen = Options.resolve(options, mode)
    artifacts.collect()
    if aot_programs.is_ahead_of_time():
        return _ahead_of_time(graph, example_inputs, chosen)
    try:
        compiled = None if transforms.is_always_eager(graph, example_inputs) else _trace(graph, example_inputs, chosen)
    except MistracedError as error:
        transforms.leave_to_eager(chosen, str(error))
        return graph.forward
    return transforms.guarded(graph, compiled, chosen)


aot_files.trace_for(backend)
patches.admit_dual_inputs(backend)
patches.forget_written_numbers()
patches.trace_frames_inside(without_collection, backend)


@contextlib.contextmanager
def _leaving_overrides_to_aten(options: Options) -> Iterator[dict[Any, Callable[..., Any]]]:
    """Inside, an op to which the user has given another kernel has no rule. Yields the decompositions that remain."""
    table, cumprod = decompositions() | product_decompositions(options), torch.ops.aten.cumprod_backward.default
    theirs = overrides.overridden([*RULES, *table, cumprod])
    with (
        mock.patch.dict(RULES) if theirs else contextlib.nullcontext(),
        contextlib.nullcontext() if cumprod in theirs else patches.traced_as(cumprod, cumprod_backward),
    ):
        for op in theirs:
            RULES.pop(op, None)
        yield {op: decomposition for op, decomposition in table.items() if op not in theirs}


def _ahead_of_time(graph: GraphModule, example_inputs: Sequence[Any], chosen: Options) -> SavedProgram:
    """For `aot_compile`. A file has no room for Dynamo's graph, so nothing can be left to eager."""
    if transforms.is_always_eager(graph, example_inputs):
        raise NotImplementedError(f"Braze cannot compile {transforms.TRANSFORMED} ahead of time")
    bundle: Bundle = {}
    try:
        with aot_programs.captured() as entries:
            compiled = _trace(graph, example_inputs, chosen, bundle)
    except MistracedError as error:
        raise NotImplementedError(f"Braze cannot compile {error} ahead of time") from None
    if not entries:
        raise NotImplementedError("Braze cannot compile this ahead of time, since eager refuses one of its calls")
    return SavedProgram.compiled(compiled, entries[0], bundle, chosen)


def _trace(
    graph: GraphModule, example_inputs: Sequence[Any], chosen: Options, bundle: Bundle | None = None
) -> Callable[..., Any]:
    cache = cache_for(chosen, open_reports())
    if refused := refused_in_eager(graph, cache):
        return refused
    replace_written_expansions(graph)
    drop_constant_masks(graph)
    keep_written_layouts(graph)
    return_views_of_merged_inputs(graph)
    replace_recurrences(graph)
    if chosen.products != "library":
        respell(graph)
    detach_shifts(graph)
    # After the steps that ask which examples share memory, since the copies of a region share theirs.
    inline_regions(graph)
    write_out_attention(graph, chosen, set(outside_autocast(graph.graph)))
    cache = cache if cache and bundle is None and not aot_cache.obstacle(graph, example_inputs) else None
    if recorder.current:
        recorder.current.cache = aot_cache.forecast(graph, example_inputs, chosen)

    def compiler(kind: str) -> Any:
        compile = functools.partial(_compile, chosen, bundle, kind)
        # AOTAutograd uses its cache for compilers of this class.
        return (
            aot_cache.SerializableAOTDispatchCompiler(CompiledGraph, compile)
            if cache or bundle is not None
            else compile
        )

    with (
        progress("tracing"),
        clock.phase("AOTAutograd"),
        without_collection(),
        internals.backward_traced_at_once(),
        _leaving_overrides_to_aten(chosen) as table,
        aot_cache.stored_in(cache, graph, example_inputs, chosen) if cache else contextlib.nullcontext(),
    ):
        compiled: Callable[..., Any] = internals.aot_autograd(
            inference_compiler=compiler("inference"),
            fw_compiler=compiler("forward"),
            bw_compiler=compiler("backward"),
            partition_fn=functools.partial(_partition, chosen),
            decompositions=table,
            keep_inference_input_mutations=True,
        )(graph, example_inputs)
    return compiled


def _partition(options: Options, joint: GraphModule, inputs: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
    separate_results(joint)
    return partition(options, joint, inputs, **settings)


def _compile(options: Options, bundle: Bundle | None, kind: str, graph: GraphModule, _: Sequence[Any]) -> CompiledGraph:
    if kind == "inference":
        prepare_attention(graph, options)
        chunk_wide_products(graph, options, trains=False)
    delay_waits(graph.graph)
    if kind == "forward":
        aliases.save_copies(graph.graph, internals.outputs_of_unseen_change(graph.graph))
    compiled = CompiledGraph(kind, graph, options, open_reports(), bundle)
    if kind != "backward":
        internals.forget_unsound_views(graph.graph)
        compiled.build()
    return compiled
