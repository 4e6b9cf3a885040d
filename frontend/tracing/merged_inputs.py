"""Returns an argument that shares its memory with another as a view of itself.

Where one of them is written, AOTAutograd merges such arguments into their base. It would then return the whole base for
`a.contiguous()` or `a.add_(1)`, which are `a` itself.
"""

import operator
from collections import Counter

from torch.fx import GraphModule, Node, map_arg

from braze.frontend.compat import internals
from braze.frontend.tracing.dynamo_nodes import example_of
from braze.frontend.tracing.written_views import tensors_of


def return_views_of_merged_inputs(module: GraphModule) -> None:
    """In Dynamo's graph."""
    graph, end = module.graph, module.graph.output_node()
    inputs = [x for node in graph.find_nodes(op="placeholder") for x in tensors_of(node)]
    sharers = Counter(map(internals.storage_of, inputs))
    merged = {id(x) for x in inputs if sharers[internals.storage_of(x)] > 1 and not internals.is_unchanged(x)}

    def as_view(node: Node) -> Node:
        if id(example_of(node)) not in merged:
            return node
        with graph.inserting_before(end):
            view = graph.call_function(operator.getitem, (node, ()))
        view.meta = dict(node.meta)
        return view

    if merged:
        end.args = map_arg(end.args, as_view)
        module.recompile()
