"""Arranges a loop's body so that the product's result is the only wide tensor that it stores."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from braze.frontend.chunks.rows import SHAPE_AT, dims_of, example, is_elementwise, reached, same
from braze.frontend.chunks.writer import NodeWriter
from braze.frontend.compat import internals
from braze.frontend.fx.chunk_loop import BODY
from braze.frontend.importer.statistics import split_statistics

aten = torch.ops.aten


def pick(write: NodeWriter, x: Node, dim: int, index: Node, picked: dict[Node, Node]) -> Node:
    """`x.gather(dim, index)` of what broadcasts to a matrix, or `x` itself if it is the same all along `dim`."""
    sizes = (1, 1, *value.shape)[-2:] if isinstance(value := example(x), torch.Tensor) else (1, 1)
    if same([sizes[dim]], [1]):
        return x
    if x not in picked:
        if same([sizes[1 - dim]], [1]):
            picked[x] = write(
                aten.index.Tensor, x if value.dim() == 1 else write(aten.squeeze.dim, x, 1 - dim), [index]
            )
        elif is_elementwise(x) and internals.packet(x.target) not in SHAPE_AT:
            args, kwargs = map_arg((x.args, x.kwargs), lambda operand: pick(write, operand, dim, index, picked))
            picked[x] = write(x.target, *args, **kwargs)
        else:
            picked[x] = write(aten.gather.default, x, dim, index)
    return picked[x]


def gather_first(write: NodeWriter) -> None:
    """`f(x).gather()` becomes `f(x.gather())`. A gather cannot join the kernel of a row, which would store `f(x)`."""
    with write.mode:
        split_statistics(write.graph)
    for node in write.graph.find_nodes(op="call_function", target=aten.gather.default):
        source, _, index = node.args[:3]
        assert isinstance(source, Node) and isinstance(index, Node)
        if example(source).dim() == 2 and dims_of(node) == [1] and not same(example(source).shape[1:], [1]):
            write.model = node
            with write.graph.inserting_before(node):
                node.replace_all_uses_with(pick(write, source, 1, index, {}))


def _module(arguments: Sequence[Node], results: Sequence[Node], donated: tuple[int, ...]) -> GraphModule:
    graph, copies = Graph(), dict[Node, Any]()
    for argument in arguments:
        copies[argument] = graph.placeholder(argument.name)
        copies[argument].meta["val"] = argument.meta["val"]
    for node in sorted(reached(results, down=False, cut=arguments) - set(arguments)):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[result] for result in results])
    module = GraphModule(torch.nn.Module(), graph)
    module.meta[BODY] = donated
    return module


def stages(
    arguments: list[Node], losses: list[Node], gradients: list[Node], products: list[Node], narrow: Collection[Node]
) -> list[GraphModule]:
    """One graph, or one for the losses and one for the gradients, which may overwrite the first product's result.

    The first hands over the products' results, and what the second needs of the `narrow` values.
    """
    if not (losses and gradients):
        return [_module(arguments, losses + gradients, ())]
    needed = reached(gradients, down=False, cut=narrow)
    kept = {operand for node in needed for operand in node.all_input_nodes if operand in narrow}
    handed = [*products, *sorted(kept - {*products, *arguments})]
    return [_module(arguments, handed + losses, ()), _module(handed + arguments, gradients, (0,))]
