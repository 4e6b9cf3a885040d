"""Drops attention masks that are constant, where they hide nothing or just the future.

Model code that is traced cannot look at its mask, so it builds one even where eager would pass none. The library must
then read it, cannot skip the work that a causal one hides, and for some layouts has no fused kernel at all. This runs
on Dynamo's graph, before torch chooses the kernel.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Interpreter, Node

from braze.frontend.attention.sdpa import arguments_of
from braze.frontend.compat import internals
from braze.frontend.fx import call_kinds
from braze.frontend.fx.traced import ancestry
from braze.frontend.tracing.dynamo_nodes import only_reads, outside_autocast

MOST_ELEMENTS = 1 << 28


class _NotConstant(Exception):
    pass


class _OnlyRepeatable(internals.TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not call_kinds.is_repeatable(op):
            raise _NotConstant
        return op(*args, **(kwargs or {}))


def _storages(nodes: Iterable[Node]) -> set[int]:
    values = internals.tree_leaves([node.meta.get("example_value") for node in nodes])
    tensors = (torch.func.debug_unwrap(x) for x in values if isinstance(x, torch.Tensor))
    return {internals.storage_of(x) for x in tensors if x.layout == torch.strided}


def _may_be_constant(node: Node, exposed: set[int]) -> bool:
    """Whether it is a small tensor that one of torch's own functions makes, and that nothing changes afterwards."""
    value = node.meta.get("example_value")
    if not only_reads(node) or not isinstance(value, torch.Tensor) or _storages([node]) & exposed:
        return False
    return isinstance(value.numel(), int) and value.numel() <= MOST_ELEMENTS and internals.is_unchanged(value)


def _evaluated(graph: GraphModule, root: Node, constants: set[Node]) -> torch.Tensor:
    interpreter = Interpreter(graph, garbage_collect_values=False)
    with _OnlyRepeatable():
        for node in ancestry(root, constants):
            interpreter.env[node] = interpreter.run_node(node)
    mask: torch.Tensor = interpreter.env[root]
    return mask


def _is_causal(mask: torch.Tensor) -> bool | None:
    """False for a mask that hides nothing, and None for one that must stay."""
    shown = mask if mask.dtype is torch.bool else mask == 0
    if shown.all():
        return False
    if mask.dim() < 2 or mask.shape[-1] != mask.shape[-2]:
        return None
    # A finite number only lowers a score, and some score may outweigh it.
    hidden = ~mask if mask.dtype is torch.bool else mask.isneginf()
    past = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril()
    return True if torch.where(past, shown, hidden).all() else None


def _verdict(graph: GraphModule, mask: Node, constants: set[Node]) -> bool | None:
    try:
        with internals.unset_fake_temporarily(), torch.no_grad():
            return _is_causal(_evaluated(graph, mask, constants))
    except _NotConstant:
        return None


def _keeps_hidden(scale: Any) -> bool:
    """Told that attention is causal, a kernel may hide the future with -inf first, and scale afterwards."""
    return scale is None or (isinstance(scale, int | float) and scale >= torch.finfo(torch.float32).tiny)


def drop_constant_masks(graph: GraphModule) -> None:
    if not graph.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        return
    writers = [node for node in graph.graph.nodes if node.op != "output" and not only_reads(node)]
    exposed = _storages(operand for node in writers for operand in node.all_input_nodes)
    # A node is evaluated alone, outside the regions of autocast that the graph opens.
    plain = set(outside_autocast(graph.graph))
    constants: set[Node] = set()
    verdicts: dict[Node, bool | None] = {}
    for node in graph.graph.nodes:
        if node in plain and constants.issuperset(node.all_input_nodes) and _may_be_constant(node, exposed):
            constants.add(node)
        if node.target is not F.scaled_dot_product_attention:
            continue
        given = arguments_of(node)
        mask = given.get("attn_mask")
        if mask not in constants or given.get("is_causal") or mask.meta["example_value"].requires_grad:
            continue
        if mask not in verdicts:
            verdicts[mask] = _verdict(graph, mask, constants)
        if verdicts[mask] is False or (verdicts[mask] and _keeps_hidden(given.get("scale"))):
            node.args, node.kwargs = (), given | {"attn_mask": None, "is_causal": verdicts[mask]}
    if verdicts:
        graph.recompile()
