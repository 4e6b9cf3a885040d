"""Respells products and losses whose traced ops would hide that they work row by row.

    einsum("btd,vd->btv", x, w)                   is a batch of one matrix, between permutations
    cross_entropy(logits.transpose(1, 2), y)      has its classes in the middle
    scores[arange(len(y)), y]                     may take any row
    scores.fill_diagonal_(-inf)                   writes to places in memory

This runs on Dynamo's graph, so that autograd derives the plain gradients too.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from braze.frontend.compat import internals
from braze.frontend.tracing.dynamo_nodes import example_of, name_of, only_reads, with_gradients

_PERMUTATIONS = ("transpose", "permute", "movedim", "swapaxes", "swapdims")
# With no other tensor, these treat every element alike.
_UNIFORM = ("float", "double", "to", "contiguous", "clone", "mul", "truediv", "div", "tanh")
_PRODUCTS = ("matmul", "mm", "einsum", "linear", "cdist")

Respelled = tuple[Callable[..., Tensor], tuple[Any, ...]]


def _rows_times(x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
    return (x.flatten(0, -2) @ (weight.T if transposed else weight)).unflatten(0, x.shape[:-1])


def _cross_entropy_of_rows(logits: Tensor, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    loss = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), *args, **kwargs)
    return loss.view(labels.shape).clone() if loss.dim() else loss


def one_of_each_row(x: Tensor, columns: Tensor) -> Tensor:
    return x.gather(1, columns.where(columns >= 0, columns + x.shape[1])[:, None]).squeeze(1).clone()


def _mask_diagonal(x: Tensor, value: float) -> Tensor:
    return x.masked_fill_(torch.eye(x.shape[0], x.shape[1], dtype=torch.bool, device=x.device), value)


def _example(node: Any) -> Any:
    """If it is a plain tensor with elements, which the graph never writes. Otherwise None."""
    x = example_of(node) if isinstance(node, Node) else None
    if x is None or not internals.is_plain_fake(x):
        return None
    return x if internals.is_unchanged(x) and all(statically_known_true(size > 0) for size in x.shape) else None


def _einsum(node: Node) -> Respelled | None:
    if len(node.args) != 3 or not isinstance(node.args[0], str) or "->" not in node.args[0]:
        return None
    (x, weight), result = map(_example, node.args[1:]), _example(node)
    left, right, out = node.args[0].replace(" ", "").replace("...", ".").replace("->", ",").split(",")
    if x is None or weight is None or result is None or x.dim() < 2 or len(right) != 2 or "." in right + left[-1]:
        return None
    transposed = right[1] == left[-1]
    columns, depth = right[not transposed], right[transposed]
    plain = depth == left[-1] and out == left[:-1] + columns and len(set(left + columns)) == len(left) + 1
    # Unlike a product, it broadcasts a depth of 1, keeps that out of autocast, and sums integers.
    alike = internals.shape_key(x)[-1] == internals.shape_key(weight)[transposed] != 1 and x.dtype is weight.dtype
    fits = plain and alike and x.is_floating_point() and result.is_contiguous()
    return (_rows_times, (*node.args[1:], transposed)) if fits else None


def _classes_last(node: Any) -> list[Node] | None:
    """A tensor that has the second dimension of this one last, its permutation, and the steps that follow."""
    chain = [node]
    while (x := _example(node)) is not None and only_reads(node) and len(node.all_input_nodes) == 1:
        (source,) = node.all_input_nodes
        if _example(source) is None:
            return None
        if name_of(node) in _PERMUTATIONS:
            # Distinct sizes show where each dimension goes.
            sizes = list(range(2, x.dim() + 2))
            with internals.unset_fake_temporarily():
                probe = torch.empty(sizes, device="meta")
                moved = getattr(probe, name_of(node))(*node.args[1:], **node.kwargs) if node.args else probe
            return [source, *chain[::-1]] if list(moved.shape) == [sizes[0], sizes[-1], *sizes[1:-1]] else None
        if name_of(node) not in _UNIFORM or "memory_format" in node.kwargs:
            return None
        chain.append(node := source)
    return None


def _cross_entropy(node: Node) -> Respelled | None:
    logits, labels = map(_example, (*node.args, None, None)[:2])
    if logits is None or labels is None or logits.dim() < 3 or labels.dtype is not torch.int64:
        return None
    if not (chain := _classes_last(node.args[0])):
        return None
    source, permutation, *steps = chain
    recorded = set(with_gradients(node.graph))
    if (permutation in recorded) != (node in recorded):
        return None
    for step in steps:
        with node.graph.inserting_before(step):
            source = node.graph.node_copy(step, lambda _, source=source: source)  # type: ignore[misc]
        source.meta["example_value"] = step.meta["example_value"].movedim(1, -1)
    return _cross_entropy_of_rows, (source, *node.args[1:])


def _index(node: Node) -> Respelled | None:
    source, index = cast(Any, node.args)
    if not isinstance(index, tuple) or len(index) != 2 or getattr(index[0], "target", None) is not torch.arange:
        return None
    x, rows, columns = map(_example, (source, *index))
    counts_from_zero = len(index[0].args) == 1 and index[0].kwargs.keys().isdisjoint(("end", "step"))
    if x is None or rows is None or columns is None or not counts_from_zero:
        return None
    each = internals.shape_key(x)[:-1] == internals.shape_key(rows) == internals.shape_key(columns)
    fits = each and rows.dtype is columns.dtype is torch.int64 and columns.device == x.device
    return (one_of_each_row, (source, index[1])) if fits and x.is_floating_point() and x.element_size() > 1 else None


def _fill_diagonal(node: Node) -> Respelled | None:
    """A pass over the whole matrix costs nothing only where it joins the work on a product's result."""
    source: Any = node.args[0]
    x = example_of(source)
    if len(node.args) != 2 or node.kwargs or type(node.args[1]) not in (int, float):
        return None
    while name_of(source) in _UNIFORM:
        source = max(source.all_input_nodes, key=lambda each: getattr(example_of(each), "ndim", -1))
    fits = internals.is_plain_fake(x) and x.dim() == 2 and x.is_floating_point() and x.element_size() > 1
    # Eager rounds a number that is too large for the type, where `masked_fill_` may refuse it.
    fits = fits and not torch.finfo(x.dtype).max < abs(cast(float, node.args[1])) < math.inf
    return (_mask_diagonal, node.args) if fits and name_of(source) in _PRODUCTS else None


_RULES: dict[Any, Callable[[Node], Respelled | None]] = {
    torch.einsum: _einsum,
    F.cross_entropy: _cross_entropy,
    operator.getitem: _index,
    "fill_diagonal_": _fill_diagonal,
}


def respell(graph: GraphModule) -> None:
    for module in internals.graph_modules(graph):
        for node in [
            node for node in module.graph.nodes if node.op in ("call_function", "call_method") and node.target in _RULES
        ]:
            if found := _RULES[node.target](node):
                node.op, (node.target, node.args) = "call_function", found
                internals.mark_cacheable(node)
                module.recompile()
