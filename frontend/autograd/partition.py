"""Chooses what the forward graph saves, and what the backward graph computes again.

The cut is torch's min-cut, told which ops Braze fuses and which of them are cheap.
"""

import operator
from typing import Any, cast

from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from braze.dialects.ops.callees import callee
from braze.frontend.attention import prepare_attention
from braze.frontend.autograd import aliases
from braze.frontend.autograd.compared_sums import find_ties, order_compared_sums
from braze.frontend.autograd.index_fill import mask_filled_slices
from braze.frontend.autograd.recompute import (
    recompute_activated_norms,
    recompute_large_reductions,
    recompute_views_of_inputs,
)
from braze.frontend.autograd.shallow_products import recompute_shallow_products
from braze.frontend.chunks.wide_products import chunk_wide_products
from braze.frontend.compat import internals, patches
from braze.frontend.flex.expand import agree_on_lists
from braze.frontend.fx.call_kinds import draws_random, is_foreign, kind
from braze.frontend.fx.marks import EXPOSED, UNSAVED_IN_EAGER
from braze.frontend.fx.traced import examples, is_forward, storage
from braze.frontend.importer.rules import RULES
from braze.frontend.importer.rules.signals.convolution import rename_small_convolutions
from braze.frontend.importer.statistics import split_statistics
from braze.runtime.options import Options


def _merge_equal_nodes(graph: Graph) -> None:
    """So that a value computed twice, such as autocast's copy of an activation, is saved once."""
    returned = set(map(storage, examples(graph.output_node().args)))
    first: dict[tuple[Any, ...], Node] = {}
    for node in list(graph.nodes):
        if internals.mutates(node.target):
            first.clear()
        pure = node.target in RULES and not draws_random(node.target) and not callee(str(node.target)).is_unspecified
        if (pure or node.target is operator.getitem) and returned.isdisjoint(
            set(map(storage, examples(node))) - {None}
        ):
            tags = (node.meta.get(tag) for tag in ("partitioner_tag", "recompute", "ac_graph_id"))
            twin = first.setdefault((node.target, repr((node.args, node.kwargs)), *tags), node)
            if twin is not node:
                node.replace_all_uses_with(twin)
                graph.erase_node(node)


def _save_copies_of_mutated_inputs(forward: Graph, backward: Graph) -> None:
    """The min-cut takes an input as free to save, even if the forward graph goes on to overwrite it."""
    # The backward graph may write the same input, and must then be given the real one.
    written = {node.name for node in internals.mutated_inputs(backward)}
    aliases.save_copies(forward, internals.mutated_inputs(forward), but=written)


def _save_copies_of_results(forward: Graph, own: int) -> None:
    returned = set(map(storage, examples(cast(Any, forward.output_node().args[0])[:own])))
    marked = (node for node in forward.nodes if UNSAVED_IN_EAGER in node.meta)
    aliases.save_copies(forward, [node for node in marked if storage(node.meta["val"]) in returned])


def _mark_exposed(forward: Graph, backward: Graph) -> None:
    """AOTAutograd donates a saved tensor to the backward graph even if a user's op has kept it."""
    calls = [node for node in forward.nodes if is_foreign(node.target)]
    items = [user for node in calls for user in node.users if user.target is operator.getitem]
    exposed = set(map(storage, examples([calls, items, [node.all_input_nodes for node in calls]])))
    for node in backward.find_nodes(op="placeholder"):
        node.meta[EXPOSED] = storage(node.meta.get("val")) in exposed


def _draws_again(forward: Graph, backward: Graph) -> bool:
    """Whether both graphs make one draw, with nothing around it to restore the generator."""
    bare = [node for node in forward.nodes if isinstance(node.target, internals.OpOverload)]
    drawn = {(node.name, node.target) for node in bare if draws_random(node.target)}
    return any((node.name, node.target) in drawn for node in backward.nodes)


def partition(options: Options, joint: GraphModule, inputs: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
    agree_on_lists(joint, options)
    mask_filled_slices(joint.graph)
    prepare_attention(joint, options)
    split_statistics(joint.graph)
    rename_small_convolutions(joint.graph)
    _merge_equal_nodes(joint.graph)
    recompute_large_reductions(joint.graph)
    ties = find_ties(joint.graph)
    recompute_shallow_products(joint.graph, options, ties)
    chunk_wide_products(joint, options, trains=True)
    recompute_activated_norms(joint.graph)
    recompute_views_of_inputs(joint.graph)
    fusible = [internals.packet(target) for target, rule in RULES.items() if rule.fusible]
    cheap = [internals.packet(target) for target, rule in RULES.items() if rule.cheap]
    fallbacks = {internals.packet(node.target) for node in joint.graph.nodes if kind(node.target) == "fallback"}
    costs = patches.OpCosts(fusible, cheap, dear=fallbacks.difference(fusible))
    forward, backward = patches.min_cut_partition(joint, inputs, costs, **settings)
    if _draws_again(forward.graph, backward.graph):
        # A memory budget recomputes draws too, and torch restores the generator only for those that ask for it.
        for node in joint.graph.nodes:
            if draws_random(node.target) and is_forward(node):
                node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        forward, backward = patches.min_cut_partition(joint, inputs, costs, **settings)
    internals.describe_outputs(forward.graph, joint.graph, settings["num_fwd_outputs"])
    order_compared_sums(forward.graph, backward.graph, ties)
    _save_copies_of_mutated_inputs(forward.graph, backward.graph)
    _save_copies_of_results(forward.graph, settings["num_fwd_outputs"])
    _mark_exposed(forward.graph, backward.graph)
    return forward, backward
