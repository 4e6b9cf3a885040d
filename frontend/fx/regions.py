"""Nested compile regions: code that Dynamo traces once, and that a graph calls many times.

Such a region is compiled once, as a body. One that gains nothing by that is copied into its caller instead.
"""

import operator
from collections import Counter
from typing import Any

import torch
from torch.fx import GraphModule, Node

from braze.frontend.compat import internals
from braze.frontend.fx.control import REGION
from braze.frontend.fx.traced import storage


def _calls(module: GraphModule) -> list[tuple[Node, GraphModule]]:
    calls = module.graph.find_nodes(op="call_function", target=REGION)
    return [(call, operator.attrgetter(call.args[0].target)(module)) for call in calls]


def _may_write_operands(region: GraphModule) -> bool:
    """Tracing counts the versions of its examples, though not who changed them."""
    examples = (node.meta.get("example_value") for node in region.graph.find_nodes(op="placeholder"))
    return not all(internals.is_unchanged(x) for x in examples if isinstance(x, torch.Tensor))


def _has_varying_floats(region: GraphModule) -> bool:
    """As under `dynamic=True`. Inside a region, AOTAutograd knows no value for them, and raises if an op needs one."""
    nodes = (node for module in internals.graph_modules(region) for node in module.graph.nodes)
    return any(isinstance(node.meta.get("example_value"), torch.SymFloat) for node in nodes)


def _mistraced(graph: GraphModule) -> set[GraphModule]:
    """The subgraphs to which AOTAutograd would give wrong gradients if they stayed regions.

    It keeps one trace of a region whatever the grad mode. And one that a checkpoint runs again draws other numbers.
    """
    seen = set[tuple[GraphModule, bool, bool]]()
    pending = [(graph, torch.is_grad_enabled(), False)]
    while pending:
        if (visit := pending.pop()) in seen:
            continue
        seen.add(visit)
        module, grad, repeated = visit
        for node in module.graph.nodes:
            name = getattr(node.target, "__name__", "")
            grad = bool(node.args[0]) if name == "_set_grad_enabled" else grad
            held = (operator.attrgetter(str(x.target))(module) for x in node.all_input_nodes if x.op == "get_attr")
            pending += [(x, grad, repeated or "checkpoint" in name) for x in held if isinstance(x, GraphModule)]
    ways = Counter(module for module, _, _ in seen)
    return {module for module, _, repeated in seen if repeated or ways[module] > 1}


def inline_regions(graph: GraphModule) -> None:
    """In Dynamo's graph: those that are called once, take floats that vary, write an operand, or would be mistraced.

    In the caller, a write to a cache stays in place, and is part of what a CUDA graph replays.
    """
    modules = internals.graph_modules(graph)
    if not (counts := Counter(region for module in modules for _, region in _calls(module))):
        return
    inlined = {r for r, count in counts.items() if count == 1 or _may_write_operands(r) or _has_varying_floats(r)}
    inlined |= _mistraced(graph)
    for module in reversed(modules):
        chosen = [(call, region) for call, region in _calls(module) if region in inlined]
        for call, region in chosen:
            _inline(module, call, region)
        if chosen:
            module.recompile()


def _inline(module: GraphModule, call: Node, region: GraphModule) -> None:
    graph, held = module.graph, call.all_input_nodes[0]
    copies: dict[Node, Any] = dict(zip(region.graph.find_nodes(op="placeholder"), call.args[2:], strict=True))
    with graph.inserting_before(call):
        results: Any = graph.graph_copy(region.graph, copies)
    for node, copy in copies.items():
        if node.op == "get_attr":
            copy.target = f"{held.target}_{node.target}"
            setattr(module, copy.target, getattr(region, str(node.target)))
    for item in list(call.users):
        item.replace_all_uses_with(results[item.args[1]])
        graph.erase_node(item)
    graph.erase_node(call)
    if not held.users:
        graph.erase_node(held)


def separate_results(joint: GraphModule) -> None:
    """Give each call of a region examples of its own, which share memory as its results will.

    AOTAutograd cuts a region into a forward and a backward part, and gives every call the examples of that part itself.
    Then all layers would seem to save one tensor, and none of them its own operand.
    """
    for call, region in _calls(joint):
        returned: Any = region.graph.output_node().args[0]
        own: list[Any] = [None if node is None else node.meta["val"] for node in returned]
        items: dict[Node, Any] = {item: item.args[1] for item in call.users}
        # For each memory of the region, an example in it, and the node that stands for that in this call.
        given = [node.meta.get("val") for node in region.graph.find_nodes(op="placeholder")]
        pairs: list[tuple[Any, Any]] = list(zip(given, call.args[2:], strict=True))
        pairs += [(own[at], item) for item, at in items.items() if storage(item.meta["val"]) != storage(own[at])]
        places = {storage(x): (x, node.meta["val"]) for x, node in reversed(pairs) if storage(x) is not None}
        call.meta["val"] = results = tuple(x if storage(x) is None else _moved(x, places) for x in own)
        for item, at in items.items():
            if storage(item.meta["val"]) == storage(own[at]):
                item.meta["val"] = results[at]


def _moved(x: torch.Tensor, places: dict[int | None, tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
    with internals.fake_mode([x]), torch.no_grad():
        if storage(x) not in places:
            memory = x.new_empty(x.untyped_storage().nbytes() // x.element_size())
            places[storage(x)] = x, memory.as_strided(x.shape, x.stride(), x.storage_offset())
        inner, outer = places[storage(x)]
        shift = (outer.storage_offset() - inner.storage_offset()) * inner.element_size() // x.element_size()
        return x.new_empty(0).set_(outer.untyped_storage(), x.storage_offset() + shift, x.shape, x.stride())
