"""Replaces each call of `flex_attention`, or of its gradient, by a trace of its formula.

This follows the partitioner, which saw one dear op and so saved its operands, its result and its log-sum.
"""

import inspect
import operator
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from braze.frontend.compat import flex_adapter, internals
from braze.frontend.flex import formulas
from braze.frontend.fx.call_kinds import kind
from braze.frontend.fx.traced import examples
from braze.frontend.importer.rules import RULES
from braze.runtime.options import Options

_FORMULAS: dict[Any, Any] = {
    flex_adapter.flex_attention: formulas.attend,
    flex_adapter.flex_attention_backward: formulas.attend_backward,
}
# Of the queries, the keys and the values together.
_DTYPES = ({torch.float64}, {torch.float32}, {torch.bfloat16}, {torch.float16})


def _items(node: Node, path: tuple[Any, ...] = ()) -> Iterator[tuple[Node, tuple[Any, ...]]]:
    """The nodes that pick a tensor out of its results, each with the way there."""
    for user in node.users:
        if isinstance(user.meta.get("val"), torch.Tensor):
            yield user, (*path, user.args[1])
        else:
            yield from _items(user, (*path, user.args[1]))


def _like(x: torch.Tensor | None, example: torch.Tensor) -> torch.Tensor:
    """A new tensor with the example's type and order of strides."""
    x = x.to(example.dtype) if x is not None else torch.zeros_like(example)
    order = sorted(range(x.dim()), key=lambda dim: -internals.size_hint(example.stride()[dim]))
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.dim())]).clone()


def _trace(module: GraphModule, call: Node, inputs: list[Node], options: Options) -> GraphModule | None:
    """It returns a tensor for each of the call's `_items`. None if generated code could not compute all of it."""

    def formula(*values: Any) -> list[torch.Tensor]:
        given = dict(zip(inputs, values, strict=True))
        given |= {node: module.get_submodule(str(node.target)) for node in call.all_input_nodes if node not in given}
        args = map_arg(call.args, given.__getitem__)
        results, picked = _FORMULAS[call.target](*args, options=options), []
        for item, (first, *rest) in _items(call):
            picked.append(_like(results[first][rest[0]] if rest else results[first], item.meta["val"]))
        return picked

    values = [node.meta["val"] for node in inputs]
    tracer = make_fx(formula, {flex_adapter.zeros_and_scatter: formulas.sum_into})
    with (
        internals.fake_mode(values),
        torch.no_grad(),
        torch.autocast(values[0].device.type, enabled=False),
        flex_adapter.batching_rules_only(),
    ):
        try:
            traced = tracer(*values)
        except (RuntimeError, ValueError, AssertionError):
            # `vmap` refuses the user's function, or a size depends on data. The call then does what it does in eager.
            return None
    if any(internals.mutates(node.target) for node in traced.graph.nodes):
        return None
    traced.graph.eliminate_dead_code()
    return traced if all(node.target in RULES or kind(node.target) == "host" for node in traced.graph.nodes) else None


def _splice(module: GraphModule, call: Node, inputs: list[Node], traced: GraphModule) -> None:
    graph, copies = module.graph, dict(zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True))
    origin = {"stack_trace": call.meta.get("stack_trace"), "original_aten": call.target}
    with graph.inserting_before(call):
        for node in traced.graph.nodes:
            if node.op == "get_attr":
                name = f"{call.name}_{node.name}"
                module.register_buffer(name, getattr(traced, node.target))
                copies[node] = graph.get_attr(name)
            elif node.op == "call_function":
                copies[node] = graph.node_copy(node, copies.__getitem__)
            else:
                continue
            copies[node].meta = node.meta | origin
    results: Any = traced.graph.output_node().args[0]
    for (item, _), result in zip(list(_items(call)), results, strict=True):
        # Views of it were traced with this example's memory.
        copies[result].meta["val"] = item.meta["val"]
        item.replace_all_uses_with(copies[result])
        graph.erase_node(item)
    for group in list(call.users):
        graph.erase_node(group)
    _erase_unused([call])


def _erase_unused(nodes: list[Node]) -> None:
    """And whatever only they needed."""
    erased: set[Node] = set()
    while nodes:
        node = nodes.pop()
        if not (node.users or node in erased or node.is_impure()):
            nodes += node.all_input_nodes
            node.graph.erase_node(node)
            erased.add(node)


def _calls(module: GraphModule, options: Options) -> list[Node]:
    return [node for node in module.graph.nodes if node.target in _FORMULAS and options.products != "library"]


def _mask_at(call: Node) -> int:
    return list(inspect.signature(_FORMULAS[call.target]).parameters).index("block_mask")


def _keep_lists(call: Node, of_keys: bool) -> None:
    """The formulas read a `BlockMask`'s lists of keys, so its others need not be computed or saved."""
    parts, before = cast(Any, call.args[_mask_at(call)]), call.all_input_nodes
    mask = flex_adapter.MaskParts.of(parts)
    call.update_arg(_mask_at(call), (mask if of_keys else mask._replace(partial=(), full=())).alone(len(parts)))
    _erase_unused(before)


def agree_on_lists(joint: GraphModule, options: Options) -> None:
    """A call that stays unfused reads no lists, so the other pass must not read them either."""
    groups: dict[tuple[Any, ...], list[Node]] = {}
    for call in _calls(joint, options):
        _keep_lists(call, of_keys=True)
        if lists := flex_adapter.MaskParts.of(cast(Any, call.args[_mask_at(call)])).partial:
            groups.setdefault(lists, []).append(call)
    for group in groups.values():
        inputs = ([node for node in call.all_input_nodes if not _holds_graph(joint, node)] for call in group)
        if not all(_trace(joint, call, own, options) for call, own in zip(group, inputs, strict=True)):
            for call in group:
                _keep_lists(call, of_keys=False)


def expand_flex_attention(module: GraphModule, options: Options) -> None:
    for call in _calls(module, options):
        _keep_lists(call, of_keys=True)
        operands = examples(call.args[:3])
        if {x.dtype for x in operands} in _DTYPES and all(internals.size_hint(x.numel()) for x in operands):
            inputs = [node for node in call.all_input_nodes if not _holds_graph(module, node)]
            if traced := _trace(module, call, inputs, options):
                _splice(module, call, inputs, traced)
                module.delete_all_unused_submodules()
        module.recompile()


def _holds_graph(module: GraphModule, node: Node) -> bool:
    return node.op == "get_attr" and isinstance(operator.attrgetter(str(node.target))(module), GraphModule)
