"""Computes once, with ATen, the tensors that depend on no input and cost more to make than to read.

Those are tables of sines, powers or running sums, and anything that a call needs stored, such as attention's mask.
Masks and positions that a kernel can work out from its indices stay as they are.
"""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch.fx import GraphModule, Node, map_arg

from braze.dialects.ops.elementwise import LIBM_BINARY, LIBM_UNARY
from braze.frontend.compat import internals
from braze.frontend.fx.call_kinds import is_foreign, is_repeatable, kind
from braze.frontend.fx.marks import SCORES
from braze.frontend.fx.storage_ops import storage_bound
from braze.frontend.fx.traced import elements, examples, is_plain, result_bytes, storage
from braze.frontend.importer.rules import RULES

# What one graph's constants may hold.
MOST_BYTES = 16 << 20
# Fewer elements are computed once by each thread, or are a number that rules can see.
FEWEST_ELEMENTS = 32
# A table may be this many times as large as the costly value that it is made from.
MOST_GROWTH = 4

_FUNCTIONS = {*LIBM_UNARY, *LIBM_BINARY, "sigmoid", "sqrt"}


def _is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or (node.target in RULES and RULES[node.target].aliases)


def _is_call(node: Node) -> bool:
    return kind(node.target) != "host" and not (node.target in RULES and RULES[node.target].fusible)


def _is_costly(node: Node) -> bool:
    name = str(node.target).split(".")[1]
    if name == "pow":
        return isinstance(node.args[1], Node) or node.args[1] not in (2, 3)
    return name in _FUNCTIONS or (bool(node.all_input_nodes) and not RULES[node.target].cheap and name != "cat")


def _costly_sizes(module: GraphModule) -> dict[Node, int]:
    """For each node that depends on no input, the most elements that a costly op makes on the way to it."""
    sizes: dict[Node, int] = {}
    # A table holds only a tensor's own elements.
    by_storage = storage_bound(module.graph)
    for node in module.graph.nodes:
        example = node.meta.get("val")
        if not (isinstance(node.target, internals.OpOverload) and node.target in RULES and is_repeatable(node.target)):
            continue
        is_static = isinstance(example, torch.Tensor) and all(isinstance(size, int) for size in example.shape)
        if not (is_static and is_plain(example) and all(operand in sizes for operand in node.all_input_nodes)):
            continue
        if node not in by_storage and (_is_view(node) or result_bytes(node) <= MOST_GROWTH * MOST_BYTES):
            sizes[node] = max([elements(node) * _is_costly(node), *map(sizes.__getitem__, node.all_input_nodes)])
    return sizes


def _users(node: Node) -> list[Node]:
    """Of its memory, through any views."""
    found = list(node.users)
    for user in found:
        found += user.users if _is_view(user) else ()
    return [user for user in found if not _is_view(user)]


def _may_keep(node: Node, returned: set[int | None]) -> bool:
    """A table is never returned, or given to code that might write it."""
    targets = (user.target for user in _users(node))
    trusted = all(
        isinstance(op, internals.OpOverload) and not (is_foreign(op) or internals.mutates(op)) for op in targets
    )
    return trusted and not _is_view(node) and storage(node.meta["val"]) not in returned


def _chosen(module: GraphModule, sizes: dict[Node, int]) -> Iterator[Node]:
    """The last that are worth keeping. Attention skips blocks by what it can prove of the work on its scores."""
    returned = set(map(storage, examples(module.graph.output_node().args)))
    computed, in_scores, room = set[Node](), set[Node](), MOST_BYTES
    for node in reversed(sizes):
        if all(user in sizes and user not in computed for user in node.users):
            continue
        if any(SCORES in user.meta or user in in_scores for user in node.users):
            in_scores.add(node)
        repays = elements(node) <= MOST_GROWTH * sizes[node] or any(map(_is_call, _users(node)))
        fits = elements(node) >= FEWEST_ELEMENTS and result_bytes(node) <= room
        if repays and fits and node not in in_scores and _may_keep(node, returned):
            room -= result_bytes(node)
            yield node
        else:
            computed.add(node)


def _evaluated(node: Node, values: dict[Node, Any]) -> torch.Tensor:
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    with torch.autocast(node.meta["val"].device.type, enabled=False):
        return cast(torch.Tensor, cast(Any, node.target)(*args, **kwargs))


def _laid_out(value: torch.Tensor, example: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=example.device).copy_(value)


def _tables(chosen: Iterable[Node], nodes: Sequence[Node]) -> dict[Node, torch.Tensor]:
    """Each node on the way is computed once, and dropped after its last use."""
    roots, uses = set(chosen), Counter[Node]()
    for node in reversed(nodes):
        uses.update(node.all_input_nodes if node in roots or uses[node] else ())
    values: dict[Node, Any] = {}
    tables: dict[Node, torch.Tensor] = {}
    for node in [node for node in nodes if node in roots or uses[node]]:
        # What eager refuses is left for the call to raise, and so is all that needs it.
        with contextlib.suppress(RuntimeError, IndexError):
            if all(operand in values for operand in node.all_input_nodes):
                values[node] = _evaluated(node, values)
                if node in roots:
                    tables[node] = _laid_out(values[node], node.meta["val"])
        uses.subtract(node.all_input_nodes)
        for dead in (each for each in (node, *node.all_input_nodes) if not uses[each]):
            values.pop(dead, None)
    return tables


def keep_constants(module: GraphModule) -> None:
    graph, sizes = module.graph, _costly_sizes(module)
    # In the caller's capture, nothing would run.
    if not sizes or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        return
    with internals.unset_fake_temporarily(), torch.no_grad():
        tables = _tables(_chosen(module, sizes), list(sizes))
    for node, table in tables.items():
        module.register_buffer(name := f"_kept_{node.name}", table)
        node.op, node.target, node.args, node.kwargs = "get_attr", name, (), {}
    for node in reversed(sizes) if tables else ():
        if not node.users:
            graph.erase_node(node)
    if tables:
        module.recompile()
