"""Finds a call that eager refuses, among those that never reach the importer as they were written.

Tracing drops a call whose result nobody reads, turns a write in place into a pure call and a conversion, and splits
some ops in Python. So this looks at Dynamo's graph, and asks about the ATen ops that eager would run for each node.
"""

import contextlib
import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node, map_arg

from braze.frontend.compat import aot_cache, internals
from braze.frontend.compat.probe_adapter import FakeTensor, FakeTensorMode, hint, is_split_in_python
from braze.frontend.fx.refusals import refusal
from braze.frontend.importer.rules import RULES
from braze.frontend.tracing.decompositions import decompositions
from braze.frontend.tracing.dynamo_nodes import example_of, is_torchs_own, name_of, only_reads, outside_autocast
from braze.runtime.cache.disk import Cache


def _stem(op: Any) -> str:
    """The same for all forms of an op, in place or not."""
    return str(op.__name__).split(".")[0].strip("_")


@functools.cache
def _replaced() -> set[str]:
    """The ops that may become generated code. Others check themselves, and zeros may be no input for them."""
    return set(map(_stem, [*RULES, *decompositions()]))


class _Asking(internals.TorchDispatchMode):
    error: Exception | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = op(*args, **(kwargs or {}))
        replaced = op.namespace == "aten" and (_stem(op) in _replaced() or is_split_in_python(op))
        if replaced and torch.Tag.inplace_view not in op.tags:
            self.error = self.error or refusal(op, args, kwargs or {}, results)
        return results


def _unread(graph: GraphModule) -> set[Node]:
    found: set[Node] = set()
    for node in reversed(graph.graph.nodes):
        if node.op != "output" and found.issuperset(node.users):
            found.add(node)
    return found


def _may_be_lost(node: Node, unread: bool) -> bool:
    """A call that is read loses only its dtypes: if it writes, or is in `torch.nn.functional`, and so may be split."""
    if not is_torchs_own(node) or not (unread or not only_reads(node) or hasattr(F, name_of(node))):
        return False
    made, given = (internals.tree_leaves(list(map(example_of, nodes))) for nodes in ([node], node.all_input_nodes))
    tensors = [x for x in made + given if isinstance(x, torch.Tensor)]
    computes = node.target is operator.setitem or any(isinstance(x, torch.Tensor) for x in made)
    if not computes or any(x is None for x in given):
        return False
    if any(type(x) is not FakeTensor or x.layout != torch.strided or hint(x.numel(), -1) < 0 for x in tensors):
        return False
    return unread or not all(x.dtype == tensors[0].dtype and x.is_floating_point() for x in tensors)


def _arguments(node: Node, tensor: Callable[[torch.Tensor], Any]) -> Any:
    def replaced(leaf: Any) -> Any:
        return tensor(leaf) if isinstance(leaf, torch.Tensor) else hint(leaf)

    return map_arg((node.args, node.kwargs), lambda operand: internals.tree_map(replaced, example_of(operand)))


def _blank(x: torch.Tensor) -> torch.Tensor:
    return torch.empty(list(map(hint, x.shape)), dtype=x.dtype, device=x.device)


def _doubtful(graph: GraphModule) -> list[Node]:
    """One call of each kind."""
    unread = _unread(graph)
    kinds = {
        (node.target, repr(_arguments(node, lambda x: (x.dtype, x.device, x.dim())))): node
        for node in outside_autocast(graph.graph)
        if _may_be_lost(node, node in unread)
    }
    return list(kinds.values())


def _key(calls: list[Node]) -> str | None:
    def described(node: Node) -> object:
        arguments = _arguments(node, lambda x: (x.dtype, x.device, list(map(hint, x.shape))))
        return node.op, getattr(node.target, "__module__", None), name_of(node), arguments

    tensors = internals.tree_leaves([example_of(each) for node in calls for each in (node, *node.all_input_nodes)])
    return aot_cache.eagers_key(tensors, list(map(described, calls)))


def _first_refusal(calls: list[Node]) -> Exception | None:
    asking = _Asking()
    with internals.unset_fake_temporarily(), FakeTensorMode(), warnings.catch_warnings(action="ignore"):
        for node in calls:
            args, kwargs = _arguments(node, _blank)
            # Dynamo has traced the call, so what fails here needs something that a blank tensor lacks.
            with contextlib.suppress(Exception), asking:
                function: Any = getattr(torch.Tensor, str(node.target)) if node.op == "call_method" else node.target
                function(*args, **kwargs)
    return asking.error


def refused_in_eager(graph: GraphModule, cache: Cache | None) -> Callable[..., Any] | None:
    """If eager refuses the graph, a function that runs it there, and so raises eager's own error in its place.

    The cache keeps a note of calls that were taken, since asking a GPU loads its kernels.
    """
    calls = _doubtful(graph)
    key = _key(calls) if cache and calls else None
    if cache and key and cache.get(key):
        return None
    if (error := _first_refusal(calls)) is None:
        if cache and key:
            cache.put(key, b"taken")
        return None
    reason = f"Braze left a graph to eager, which refused one of its calls on zeros: {error}"

    def run(*args: Any) -> Any:
        results = graph.forward(*args)
        warnings.warn(reason, stacklevel=2)
        return results

    return run
