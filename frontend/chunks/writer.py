"""Adds nodes to a traced graph, each with its example."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from braze.frontend.chunks.rows import example, reached, same
from braze.frontend.compat import internals

aten = torch.ops.aten


class NodeWriter:
    """New nodes go to the graph's insertion point, and take their place in the source from `model`."""

    def __init__(self, graph: Graph, mode: Any, model: Node) -> None:
        self.graph, self.mode, self.model = graph, mode, model
        self._padded: dict[tuple[Node, int], Node] = {}

    def add(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], val: Any) -> Node:
        node = self.graph.call_function(target, args, kwargs)
        kept = ("stack_trace", "original_aten", "partitioner_tag")
        node.meta = {key: self.model.meta[key] for key in kept if key in self.model.meta} | {"val": val}
        return node

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        given, named = map_arg((args, kwargs), lambda node: node.meta["val"])
        uncast = torch.autocast(example(self.model).device.type, enabled=False)
        # Without Python's dispatcher, a kernel in C++ may fix each symbolic size at its traced value.
        with self.mode, internals.enable_python_dispatcher(), torch.no_grad(), uncast:
            return self.add(target, args, kwargs, target(*given, **named))

    def item(self, node: Node, at: int) -> Node:
        return self.add(operator.getitem, (node, at), {}, node.meta["val"][at])

    def dense(self, x: Node) -> Node:
        return x if example(x).is_contiguous() else self(aten.clone.default, x, memory_format=torch.contiguous_format)

    def reshape(self, x: Node, shape: Sequence[Any]) -> Node:
        """The result is contiguous."""
        x = self.dense(x)
        sizes = [example(size) if isinstance(size, Node) else size for size in shape]
        return x if same(example(x).shape, sizes) else self(aten.view.default, x, list(shape))

    def cast(self, x: Node, dtype: torch.dtype) -> Node:
        return x if example(x).dtype == dtype else self(aten._to_copy.default, x, dtype=dtype)

    def transpose(self, x: Node) -> Node:
        return x.all_input_nodes[0] if x.target is aten.t.default else self(aten.t.default, x)

    def pad(self, x: Node, dim: int, zeros: int) -> Node:
        """At the end of a dimension, counted from the last. A matrix and its transpose share one copy."""
        if not zeros:
            return x
        if x.target is aten.t.default:
            return self(aten.t.default, self.pad(x.all_input_nodes[0], -3 - dim, zeros))
        if (x, dim) not in self._padded:
            self._padded[x, dim] = self(aten.constant_pad_nd.default, x, [0, 0] * (-1 - dim) + [0, zeros])
        return self._padded[x, dim]


def erase_unused(nodes: Iterable[Node]) -> None:
    """Among these, and all that they are computed from."""
    for node in sorted(reached(nodes, down=False), reverse=True):
        if not node.users and node.op == "call_function" and not node.is_impure():
            node.graph.erase_node(node)


def hoist(graph: Graph) -> None:
    """Move each node that is needed before its place up to its first use."""
    placed: set[Node] = set()
    for node in list(graph.nodes):
        late, pending = set[Node](), [node] * (node not in placed)
        while pending:
            fresh = set(pending.pop().all_input_nodes) - placed - late
            late |= fresh
            pending += fresh
        while late:
            ready = min(each for each in late if late.isdisjoint(each.all_input_nodes))
            node.prepend(ready)
            late.remove(ready)
            placed.add(ready)
        placed.add(node)
