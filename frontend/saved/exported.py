"""Imports a program of `torch.export`, without Dynamo: its graph has the examples and the sizes' ranges already."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from braze.dialects.graph import Module
from braze.frontend.compat import internals
from braze.frontend.flex.expand import expand_flex_attention
from braze.frontend.fx.traced import graph_device
from braze.frontend.importer.graph import Importer
from braze.frontend.tracing.decompositions import decompositions
from braze.frontend.tracing.hidden_products import product_decompositions
from braze.runtime.options import Options


class Export(NamedTuple):
    module: Module
    # What each argument of the module is, such as "parameter fc.weight".
    arguments: list[str]
    # The program's results that the module leaves out, by their positions: `None`, and numbers that never change.
    fixed: dict[int, Any]
    # What the calls name and the text cannot hold.
    objects: list[str]
    # What tracing took for granted of the sizes, beyond what the program was exported for.
    assumptions: list[str]


def _functional(program: ExportedProgram, examples: list[Any], mode: Any) -> GraphModule:
    """The graph for inference, as the backend would get it from AOTAutograd."""
    graphs = []

    def keep(graph: GraphModule, _: Sequence[Any]) -> Any:
        graphs.append(graph)
        return graph.forward

    trace = internals.aot_autograd(
        fw_compiler=keep,
        decompositions=decompositions() | product_decompositions(Options()),
        keep_inference_input_mutations=True,
    )
    # Without oneDNN, torch 2.11 traces an LSTM's state with an axis too many.
    has_lstm = any(node.target is torch.ops.aten.lstm.input for node in program.graph.nodes)
    with (
        torch.no_grad(),
        internals.tracing_with(mode),
        # As in `torch.export`. A convolution's choice among these would tie it to batches below 16, or to the others.
        torch.backends.mkldnn.flags(enabled=has_lstm, allow_tf32=None),
        torch.backends.nnpack.flags(enabled=False),
    ):
        trace(program.graph_module, examples)
    return graphs[0]


def import_program(program: ExportedProgram) -> Export:
    examples = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    mode = internals.fake_mode(examples) or internals.separate_sizes()[0]
    internals.mend_hints(mode, examples)
    known = set(internals.guards_of(mode))
    graph = _functional(program, examples, mode)
    expand_flex_attention(graph, Options())
    imported = Importer(graph, graph_device(graph), False, lambda body: body).run()
    specs = program.graph_signature.input_specs
    arguments = [f"{spec.kind.name.lower().replace('_', ' ')} {spec.target or spec.arg.name}" for spec in specs]
    arguments += [f"a constant, {constant.tolist()}"[:200] for constant in imported.constants]
    assumptions = [str(guard) for guard in internals.guards_of(mode) if guard not in known]
    return Export(imported.module, arguments, imported.fixed_outputs, list(imported.objects), assumptions)
