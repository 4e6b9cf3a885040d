"""Detaches a maximum that is subtracted only to keep exponentials in range, where it provably cancels.

    e = (s - s.amax(-1, keepdim=True)).exp()      ->      e = (s - s.amax(-1, keepdim=True).detach()).exp()
    p = e / e.sum(-1, keepdim=True)

Its gradient is zero but for rounding. Computing that takes a search for the maximum's position, which needs the same
bits in both graphs, and so keeps attention's scores stored.

The proof follows the maximum `m`. Each value that depends on it is `a + k * m` or `a * exp(k * m)`, where `a` does not.
Every path must reach a `k` of zero.
"""

import itertools
import math
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import GraphModule, Node

from braze.frontend.compat import internals
from braze.frontend.tracing.dynamo_nodes import example_of, name_of, only_reads, with_gradients
from braze.frontend.tracing.spellings import one_of_each_row

_COPIES = ("to", "float", "double", "half", "bfloat16", "type_as", "contiguous", "clone")
_RESHAPES = ("unsqueeze", "squeeze", "view", "reshape", "getitem")
_SIGNS = {"add": 1, "sub": -1, "mul": 1, "truediv": -1, "div": -1}


class _Unproved(Exception):
    pass


class _Dependence(NamedTuple):
    """`form` is the shape in which the maximum is broadcast over the value, from its last dimension backwards."""

    is_factor: bool
    k: float
    form: tuple[str, ...]


def _require(condition: Any) -> None:
    if not condition:
        raise _Unproved


def _trimmed(form: list[str]) -> tuple[str, ...]:
    return tuple(reversed(list(itertools.dropwhile("1".__eq__, reversed(form)))))


def _form_of(node: Node) -> tuple[str, ...]:
    return _trimmed([str(size) for size in reversed(example_of(node).shape)])


def _argument(node: Node, at: int, name: str) -> Any:
    return node.args[at] if len(node.args) > at else node.kwargs.get(name)


def _reduced_form(node: Node, form: tuple[str, ...], dims: Any) -> tuple[str, ...]:
    """After a reduction, along which the maximum must not vary."""
    rank = example_of(node.all_input_nodes[0]).dim()
    dims = [dims] if isinstance(dims, int | Node) else dims or range(rank)
    _require(rank and all(isinstance(dim, int) for dim in dims))
    places = {rank - 1 - dim % rank for dim in dims}
    _require(all(size == "1" for at, size in enumerate(form) if at in places))
    kept = example_of(node).dim() == rank
    return form if kept else _trimmed([size for at, size in enumerate(form) if at not in places])


def _of_two(name: str, operands: tuple[Any, ...], known: dict[Node, _Dependence]) -> _Dependence:
    left, right = (known.get(x) if isinstance(x, Node) else None for x in operands)
    either = left or right
    assert either is not None
    _require(not (left and right) or (left.is_factor, left.form) == (right.is_factor, right.form))
    if (name in ("add", "sub")) != either.is_factor:
        return either._replace(k=(left.k if left else 0) + _SIGNS[name] * (right.k if right else 0))
    if either.is_factor:
        _require(left == right)
        return either
    number = operands[1] if left else operands[0]
    _require(isinstance(number, int | float) and number and math.isfinite(number) and (left or name == "mul"))
    return either._replace(k=either.k * number ** _SIGNS[name])


def _follow(node: Node, known: dict[Node, _Dependence]) -> _Dependence:
    name, result = name_of(node), example_of(node)
    _require(isinstance(result, Tensor) and result.is_floating_point())
    if node.target is one_of_each_row:
        picked = known[node.all_input_nodes[0]]
        return picked._replace(form=_reduced_form(node, picked.form, 1))
    _require(only_reads(node))
    if name in _SIGNS and len(node.args) == 2 and not node.kwargs:
        return _of_two(name, node.args, known)
    source, *others = node.all_input_nodes
    _require(node.args[:1] == (source,) and source in known and source not in node.args[1:])
    _require(name == "type_as" or known.keys().isdisjoint(others))
    given = known[source]
    match name, given.is_factor:
        case _ if name in _COPIES:
            return given
        case _ if name in _RESHAPES:
            # One value for each maximum, in their order.
            indices = internals.tree_leaves(node.args[1:]) if name == "getitem" else ()
            _require(all(index in (None, ..., slice(None)) for index in indices) and _form_of(source) == given.form)
            _require(result.dtype is example_of(source).dtype)
            return given._replace(form=_form_of(node))
        case ("exp", False) | ("log", True):
            return given._replace(is_factor=not given.is_factor)
        case "neg", _:
            return given if given.is_factor else given._replace(k=-given.k)
        case "dropout" | "tril" | "triu", True:
            return given
        case "masked_fill", _:
            _require(_argument(node, 2, "value") in ((0,) if given.is_factor else (math.inf, -math.inf)))
            return given
        case "gather", _:
            form = _reduced_form(node, given.form, dim := _argument(node, 1, "dim"))
            # An index may cover only the first rows.
            sizes = zip(internals.shape_key(result), internals.shape_key(example_of(source)), strict=True)
            _require(all(new == old or at == dim % result.dim() for at, (new, old) in enumerate(sizes)))
            return given._replace(form=form)
        case "sum", True:
            return given._replace(form=_reduced_form(node, given.form, _argument(node, 1, "dim")))
        case "matmul" | "bmm" | "mm", True:
            _require(given.form[:1] in ((), ("1",)) and result.dim() == example_of(source).dim() > 1)
            _require(len(others) == 1 and example_of(others[0]).dim() > 1)
            return given
        case "softmax" | "log_softmax", False:
            _require(isinstance(dim := _argument(node, 1, "dim"), int))
            return given._replace(k=0, form=_reduced_form(node, given.form, dim))
    raise _Unproved


def _cancels(peak: Node, source: Node, recorded: set[Node]) -> bool:
    """On paths that all carry a gradient. It must be subtracted from its own source, which thereby keeps one."""
    known, pending, meets = {peak: _Dependence(False, 1, _form_of(peak))}, set(peak.users), False
    while pending:
        pending.remove(node := min(pending))
        try:
            _require(node in recorded)
            found = _follow(node, known)
        except _Unproved:
            return False
        meets |= name_of(node) in ("add", "sub") and source in node.args
        if found.k:
            known[node] = found
            pending.update(node.users)
    return meets


def _peaks(module: GraphModule) -> list[tuple[Node, Node]]:
    """Each maximum that has a gradient, and what it is taken of."""
    found = []
    for node in module.graph.nodes:
        if name_of(node) in ("amax", "max") and only_reads(node) and len(node.all_input_nodes) == 1:
            values = [node] if isinstance(example_of(node), Tensor) else node.users
            found += [(peak, node.all_input_nodes[0]) for peak in values]
    return [pair for pair in found if getattr(example_of(pair[0]), "requires_grad", False)]


def detach_shifts(graph: GraphModule) -> None:
    """In Dynamo's graph."""
    for module in internals.graph_modules(graph):
        peaks = _peaks(module)
        recorded = set(with_gradients(module.graph)) if peaks else set()
        for peak in (peak for peak, source in peaks if _cancels(peak, source, recorded)):
            users = list(peak.users)
            with module.graph.inserting_after(peak):
                detached = module.graph.call_method("detach", (peak,))
            detached.meta = dict(peak.meta)
            peak.replace_all_uses_with(detached, users.__contains__)
            module.recompile()
