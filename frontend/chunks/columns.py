"""Spells work on the columns of a product so that a loop over its rows can hold it.

    cross_entropy(logits.T, y)      ->      peak, total = softmax_statistics(logits, 0)
                                            picked = log_softmax_from(logits.gather(0, y[None]), peak, total)

Every value as large as the product is written again in the product's orientation, and so no gradient is transposed.
"""

import operator
from typing import Any, cast

import torch
from torch.fx import Node, map_arg

from braze.frontend.chunks.body import pick
from braze.frontend.chunks.prepare import split_loss
from braze.frontend.chunks.rows import COLUMN_TOTALS, DIMS_AT, SHAPE_AT, SUMS, dims_of, example, is_elementwise, same
from braze.frontend.chunks.writer import NodeWriter, erase_unused
from braze.frontend.compat import internals
from braze.frontend.fx.call_kinds import draws_random
from braze.frontend.fx.traced import examples, is_forward
from braze.frontend.importer.rules import RULES
from braze.frontend.importer.rules.losses import MEAN
from braze.frontend.importer.statistics import log_softmax_gradient_from, softmax_statistics, split_statistics

aten = torch.ops.aten

_SOFTMAXES = (aten._softmax.default, aten._log_softmax.default)
_GRADIENTS = (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
_DIAGONALS = (aten.diagonal.default, aten.diagonal_copy.default)
_ALONG = (*COLUMN_TOTALS, *SUMS, softmax_statistics, aten.gather.default)

# A value, and whether it is wanted transposed.
Wanted = tuple[Node, bool]


def _transposes(node: Node) -> bool:
    dims = [dim % 2 for dim in internals.tree_leaves(node.args[1:]) if isinstance(dim, int)]
    if node.target is aten.permute.default:
        return dims == [1, 0]
    return node.target is aten.t.default or (node.target is aten.transpose.int and len(set(dims)) == 2)


def _is_main_diagonal(node: Node, matrix: Any, first: int) -> bool:
    """Of a square. Its settings begin at the argument `first`."""
    return not node.kwargs and not any(node.args[first:][:1]) and same(matrix.shape[:1], matrix.shape[1:])


def _is_each(node: Node) -> bool:
    plain = node.target in RULES and not draws_random(node.target) and internals.packet(node.target) not in SHAPE_AT
    return plain and is_elementwise(node)


class Columns:
    """`turned` says of each value that comes from the product and is as large, whether it is transposed."""

    def __init__(self, product: Node) -> None:
        self.product, self.turned = product, {product: False}
        self.sinks: list[Node] = []
        self._values: dict[Wanted, Node] = {}
        # For a gradient that has one element in each column, those elements.
        self._sums: dict[Node, Node] = {}
        found = [product]
        for node in found:
            for user in (user for user in node.users if user not in self.turned and user not in self.sinks):
                if self._passes_on(user):
                    self.turned[user] = self.turned[node] != _transposes(user)
                    found.append(user)
                else:
                    self.sinks.append(user)

    def _is_large(self, node: Any) -> bool:
        x, shape = example(node), example(self.product).shape
        return isinstance(x, torch.Tensor) and (same(x.shape, shape) or same(x.shape, shape[::-1]))

    def _passes_on(self, node: Node) -> bool:
        known = node.target in (*_SOFTMAXES, *_GRADIENTS, aten.nll_loss_backward.default)
        return self._is_large(node) and (known or _is_each(node) or _transposes(node))

    def _is_known(self, sink: Node) -> bool:
        source, *others = (node for node in sink.all_input_nodes if node in self.turned)
        if others or sink.target is aten.mm.default:
            return not others and not is_forward(sink)
        if source is not sink.args[0] or self._is_large(sink):
            return False
        if sink.target in _DIAGONALS:
            # It becomes a copy, whose strides no user may show.
            copied = all(user.target in RULES and not getattr(user.target, "is_view", False) for user in sink.users)
            return (copied or sink.target is aten.diagonal_copy.default) and _is_main_diagonal(sink, example(source), 1)
        either_way = sink.target in (*_ALONG, aten.nll_loss_forward.default, aten.mean.default, aten.sym_size.int)
        as_it_is = not self.turned[source] and example(source).is_contiguous()
        return either_way or (as_it_is and internals.packet(sink.target) in DIMS_AT)

    def _crosses_rows(self, node: Node) -> bool:
        if node.target not in (*_ALONG, *_SOFTMAXES) or node.args[0] not in self.turned:
            return node.target in _DIAGONALS
        return dims_of(node) == [self.turned[node.all_input_nodes[0]]] and is_forward(node)

    def are_used(self) -> bool:
        """Whether the forward graph works on columns, and all that either graph does can be written again."""
        return any(map(self._crosses_rows, [*self.turned, *self.sinks])) and all(map(self._is_known, self.sinks))

    def _writer(self, node: Node) -> NodeWriter:
        return NodeWriter(node.graph, internals.fake_mode(examples(self.product)), node)

    def _needs(self, node: Node, turn: bool) -> list[Wanted]:
        if (
            node is self.product
            or not self._passes_on(node)
            or (turn and node.target is aten.nll_loss_backward.default)
        ):
            return []
        return [(source, turn != _transposes(node)) for source in node.all_input_nodes if self._is_large(source)]

    def _operand(self, write: NodeWriter, node: Node, turn: bool) -> Node:
        if (node, turn) in self._values:
            return self._values[node, turn]
        rank = x.dim() if turn and isinstance(x := example(node), torch.Tensor) else 0
        return (write.transpose(node) if rank == 2 else write(aten.unsqueeze.default, node, 1)) if rank else node

    def _rows(self, write: NodeWriter) -> Node:
        left = self.product.args[-2]
        count = size if isinstance(size := example(left).shape[0], int) else write(aten.sym_size.int, left, 0)
        return write(aten.arange.default, count, device=example(left).device)

    def _one_in_each_column(self, write: NodeWriter, rows: Node, values: Node) -> Node:
        own, chosen = (write.cast(each, torch.int32) for each in (self._rows(write), rows))
        hit = write(aten.eq.Tensor, write(aten.unsqueeze.default, own, 1), chosen)
        zero = write(aten.zeros.default, [], dtype=example(values).dtype, device=example(values).device)
        self._sums[result := write(aten.where.self, hit, values, zero)] = values
        return result

    def _loss_gradient(self, write: NodeWriter, node: Node) -> Node:
        grad, _, target, weight, reduction, ignored, total = node.args
        labels = write.cast(cast(Node, target), torch.int64)
        skipped = write(aten.eq.Scalar, labels, ignored)
        slope = write(aten.neg.default, write(aten.div.Tensor, grad, total) if reduction == MEAN else grad)
        if weight is not None:
            classes = write(aten.masked_fill.Scalar, labels, skipped, 0)
            slope = write(aten.mul.Tensor, slope, write(aten.gather.default, weight, 0, classes))
        zero = write(aten.zeros.default, [], dtype=example(slope).dtype, device=example(slope).device)
        return self._one_in_each_column(write, labels, write(aten.where.self, skipped, zero, slope))

    def _column_gradient(self, write: NodeWriter, node: Node, grad: Node, y: Node) -> Node:
        """Of a softmax along each column, with the sum over the rows apart."""
        dtype = example(node).dtype
        wide = torch.promote_types(dtype, torch.float32)
        if node.target is aten._log_softmax_backward_data.default:
            total = self._sums.get(grad) or write(aten.sum.dim_IntList, grad, [0], dtype=wide)
            return write.cast(write(log_softmax_gradient_from, grad, y, write.cast(total, wide)), dtype)
        grad, y = write.cast(grad, wide), write.cast(y, wide)
        total = write(aten.sum.dim_IntList, write(aten.mul.Tensor, grad, y), [0])
        return write.cast(write(aten.mul.Tensor, y, write(aten.sub.Tensor, grad, total)), dtype)

    def _value(self, write: NodeWriter, node: Node, turn: bool) -> Node:
        if node.target is aten.diagonal_backward.default and _is_main_diagonal(node, example(node), 2):
            return self._one_in_each_column(write, self._rows(write), node.all_input_nodes[0])
        if node is self.product or not self._passes_on(node):
            return write.transpose(node) if turn else node
        if _transposes(node):
            return self._values[node.all_input_nodes[0], not turn]
        if turn and node.target is aten.nll_loss_backward.default:
            return self._loss_gradient(write, node)
        args, kwargs = cast(Any, map_arg((node.args, node.kwargs), lambda each: self._operand(write, each, turn)))
        if node.target in _GRADIENTS:
            is_column = dims_of(node) == [turn]
            return (
                self._column_gradient(write, node, *args[:2])
                if is_column
                else write(node.target, *args[:2], 1, args[3])
            )
        if node.target in _SOFTMAXES:
            args = args[0], dims_of(node)[0] ^ turn, args[2]
        return write(node.target, *args, **kwargs)

    def _picked(self, write: NodeWriter, x: Node, dim: int, index: Node) -> Node:
        """Elementwise steps come after it, since they may need a total of all the rows."""
        spans = same([example(x).shape[1 - dim]], [example(index).shape[1 - dim]])
        return pick(write, x, dim, index, {}) if spans else write(aten.gather.default, x, dim, index)

    def _sink(self, write: NodeWriter, sink: Node, source: Node) -> Node:
        turn = self.turned[source]
        x = self._values[source, turn]
        if sink.target is aten.mm.default:
            left, right = cast(tuple[Node, Node], sink.args)
            if left is source or not turn:
                given = write.transpose(x) if turn else x
                return write(sink.target, *(given if each is source else each for each in (left, right)))
            return write.dense(write.transpose(write(sink.target, x, write.transpose(left))))
        if sink.target in _DIAGONALS:
            picked = self._picked(write, x, 1, write(aten.unsqueeze.default, self._rows(write), 1))
            return write(aten.squeeze.dim, picked, 1)
        if sink.target is aten.sym_size.int:
            return write(sink.target, x, cast(int, sink.args[1]) % 2 ^ turn)
        if sink.target is aten.gather.default:
            index = self._operand(write, cast(Node, sink.args[2]), turn)
            result = self._picked(write, x, dims_of(sink)[0] ^ turn, index)
        elif turn and sink.target in _ALONG and len(dims := dims_of(sink)) == 1:
            along = 1 - dims[0] if sink.target is softmax_statistics else [1 - dims[0]]
            result = write(sink.target, x, along, *sink.args[2:], **sink.kwargs)
        else:
            result = write(sink.target, x, *sink.args[1:], **sink.kwargs)
        if sink.target is softmax_statistics:
            for item in list(sink.users) if turn else ():
                item.replace_all_uses_with(write.dense(write.transpose(write.item(result, cast(int, item.args[1])))))
            return result
        return write.dense(write.transpose(result)) if turn and example(result).dim() == 2 else result

    def rewrite(self) -> None:
        """In the graph's order, so that what a step needs has been written."""
        sources = {sink: next(node for node in sink.all_input_nodes if node in self.turned) for sink in self.sinks}
        wanted = list(dict.fromkeys((source, self.turned[source]) for source in sources.values()))
        for each in wanted:
            wanted += (need for need in self._needs(*each) if need not in wanted)
        items = [user for sink in sources for user in sink.users if user.target is operator.getitem]
        for node in sorted({*sources, *(node for node, _ in wanted)}):
            write = self._writer(node)
            with node.graph.inserting_before(node.next):
                if node in sources:
                    node.replace_all_uses_with(self._sink(write, node, sources[node]))
                for turn in (turn for turn in (False, True) if (node, turn) in wanted):
                    self._values[node, turn] = self._value(write, node, turn)
        erase_unused([*sources, *items, *self._values.values()])


def write_by_rows(product: Node) -> None:
    if not (found := Columns(product)).are_used():
        return
    split_statistics(product.graph, [node for node in found.turned if node.target in _SOFTMAXES])
    for loss in (sink for sink in found.sinks if sink.target is aten.nll_loss_forward.default):
        split_loss(loss)
    Columns(product).rewrite()
