"""Drops attention masks that are constant, where they hide nothing or just the future.

Model code that is traced cannot look at its mask, so it builds one even where eager would pass none. With a mask in
memory the library must read it, and cannot skip the half of the work that a causal one hides.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from braze.frontend import internals
from braze.frontend.rules import RULES

MASK_NAMES = ("attn_bias", "attn_mask")
MOST_ELEMENTS = 1 << 28
# For cuDNN, torch spells a hidden score as the least fp16 rather than as -inf.
HIDDEN = torch.finfo(torch.float16).min
UNSPECIFIED = ("empty", "new_empty")


def _is_fixed(node: Node) -> bool:
    """Whether it gives the same small result whenever its operands are the same."""
    if node.target is operator.getitem:
        return True
    value, target = node.meta.get("val"), node.target
    if node.op != "call_function" or target not in RULES or not hasattr(target, "tags"):
        return False
    if torch.Tag.nondeterministic_seeded in target.tags or target.__name__.startswith(UNSPECIFIED):
        return False
    leaves = internals.tree_leaves(value)
    return all(
        isinstance(x, torch.Tensor) and isinstance(x.numel(), int) and x.numel() <= MOST_ELEMENTS for x in leaves
    )


def _evaluated(root: Node, constants: dict[Node, None]) -> torch.Tensor:
    needed, pending = {root}, [root]
    while pending:
        fresh = set(pending.pop().all_input_nodes) - needed
        needed |= fresh
        pending += fresh
    values: dict[Node, Any] = {}
    for node in (node for node in constants if node in needed):
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        assert callable(node.target)
        values[node] = node.target(*args, **kwargs)
    mask: torch.Tensor = values[root]
    return mask


def _is_causal(mask: torch.Tensor) -> bool | None:
    """False for a mask that hides nothing, and None for one that must stay."""
    if not mask.is_floating_point() or mask.dim() < 2:
        return None
    shown = mask == 0
    if shown.all():
        return False
    past = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril()
    return True if mask.shape[-1] == mask.shape[-2] and torch.where(past, shown, mask <= HIDDEN).all() else None


def _argument(node: Node, name: str) -> Any:
    names = internals.argument_names(node.target)
    return node.args[names.index(name)] if names.index(name) < len(node.args) else node.kwargs.get(name)


def _set_argument(node: Node, name: str, value: Any) -> None:
    at = internals.argument_names(node.target).index(name)
    if at < len(node.args):
        node.update_arg(at, value)
    else:
        node.update_kwarg(name, value)


def drop_constant_masks(graph: Graph) -> None:
    """In a joint graph, an attention and its gradient have the same mask, and so change together."""
    constants: dict[Node, None] = {}
    verdicts: dict[int, bool | None] = {}
    # Equal nodes share a number, since each layer builds its own copy of the mask.
    numbers: dict[Node, int] = {}
    known: dict[str, int] = {}
    for node in graph.nodes:
        if all(operand in constants for operand in node.all_input_nodes) and _is_fixed(node):
            constants[node] = None
            key = repr((node.target, map_arg((node.args, node.kwargs), lambda operand: f"%{numbers[operand]}")))
            numbers[node] = known.setdefault(key, len(known))
        if not str(node.target).startswith("aten._scaled_dot_product"):
            continue
        name = next((name for name in internals.argument_names(node.target) if name in MASK_NAMES), None)
        mask = name and _argument(node, name)
        if not name or mask not in constants or _argument(node, "is_causal"):
            continue
        if numbers[mask] not in verdicts:
            with internals.unset_fake_temporarily(), torch.no_grad():
                verdicts[numbers[mask]] = _is_causal(_evaluated(mask, constants))
        causal = verdicts[numbers[mask]]
        lengths = [_argument(node, operand).meta["val"].shape[-2] for operand in ("query", "key")]
        whole = all(isinstance(length, int) for length in lengths) and list(mask.meta["val"].shape[-2:]) == lengths
        if causal is False or (causal and whole):
            _set_argument(node, name, None)
            _set_argument(node, "is_causal", causal)
    if verdicts:
        graph.eliminate_dead_code(lambda node: node not in constants)
