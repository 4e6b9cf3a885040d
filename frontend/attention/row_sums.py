"""Spares the backward graph the sweep that sums each row of the weights times their gradient.

With `out = weights @ v`, that sum is the row's sum of `grad_out * out`. It serves the gradient of a softmax, and of any
other division of a row by its sum. At full precision the sweep stays: the errors of a sum that is taken from the
gradient itself largely cancel, as they do in eager.
"""

import itertools
import math
from collections import Counter
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Node

from braze.frontend.attention.product import NARROW, is_tf32
from braze.frontend.attention.scores import PRODUCTS, Scores
from braze.frontend.chunks.rows import example, same
from braze.frontend.compat import internals
from braze.frontend.fx.marks import UNSAVED_IN_EAGER
from braze.frontend.fx.traced import is_forward
from braze.frontend.importer.builder import Builder, Tensor
from braze.frontend.importer.rules import RULES, Rule

aten = torch.ops.aten

_COPIES = (aten.clone.default, aten._to_copy.default)
_FACTORS = (aten.mul.Tensor, aten.mul.Scalar, aten.native_dropout_backward.default)


def row_sums(grad_out: torch.Tensor, out: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    """In f32, and in the shape of `grad`'s rows. This and the next are the targets of new nodes."""
    return (grad_out.float() * out.float()).sum(-1).view(*grad.shape[:-1], 1)


def _row_sums(b: Builder, grad_out: Tensor, out: Tensor, grad: Tensor) -> Tensor:
    return b.reshape(b.reduce("sum", grad_out * out, [out.rank - 1]), [*grad.shape[:-1], 1])


def softmax_gradient(
    grad: torch.Tensor, weights: torch.Tensor, grad_out: torch.Tensor, out: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    return (weights * (grad - row_sums(grad_out, out, grad))).to(dtype).contiguous()


def _softmax_gradient(b: Builder, grad: Tensor, weights: Tensor, grad_out: Tensor, out: Tensor, _: Any) -> Tensor:
    return weights * (grad - _row_sums(b, grad_out, out, grad))


RULES[row_sums] = Rule(_row_sums)
RULES[softmax_gradient] = Rule(_softmax_gradient)


def _is_in_order(x: torch.Tensor) -> bool:
    strides = [
        internals.size_hint(step) for step, size in zip(x.stride(), x.shape, strict=True) if not same([size], [1])
    ]
    return all(slower > faster for slower, faster in itertools.pairwise([*strides, 0]))


def _ends_of_row(node: Node) -> tuple[Any, ...] | None:
    """If it cuts the ends off each row, as for a sink, or is the gradient of that."""
    if node.target not in (aten.slice.Tensor, aten.slice_backward.default):
        return None
    dim, *ends = (*node.args, 1)[1 + (node.target is not aten.slice.Tensor) :][:4]
    return tuple(ends) if dim in (-1, example(node).dim() - 1) and len(ends) == 3 else None


def _stripped(node: Node, scores: Scores) -> tuple[Node | None, list[tuple[Any, ...]]]:
    """What it is made from by reshapes, casts and factors, and those factors. None if its elements change places."""
    factors = list[tuple[Any, ...]]()
    while True:
        view = example(node)
        while node in scores.nodes and node.target in RULES and RULES[node.target].aliases and not _ends_of_row(node):
            node = node.all_input_nodes[0]
        if not (_is_in_order(view) and _is_in_order(example(node)) and same([view.numel()], [example(node).numel()])):
            return None, factors
        sources = [x for x in node.args if x in scores.nodes and example(x).is_floating_point()]
        ends = _ends_of_row(node)
        if node not in scores.nodes or len(sources) != 1 or not (ends or node.target in (*_FACTORS, *_COPIES)):
            return node, factors
        if not ends and not same(example(sources[0]).shape, example(node).shape):
            return None, factors
        if node.target not in _COPIES:
            factors.append(ends or (example(node).shape, *(arg for arg in node.args if arg is not sources[0])))
        node = cast(Node, sources[0])


def _is_transpose(node: Any, of: Any) -> bool:
    if node.target not in (aten.t.default, aten.transpose.int) or node.args[0] is not of:
        return False
    return example(of).dim() == 2 or {dim % 3 for dim in node.args[1:]} == {1, 2}


def _sink_of(grad: Node, scores: Scores) -> tuple[Node, Node, Node] | None:
    """The weights whose whole gradient it is, the product that takes them, and the gradient of its result.

    The same factors must lie between the weights and that product as between their gradients.
    """
    source, factors = _stripped(grad, scores)
    if not source or source.target not in PRODUCTS or is_forward(source):
        return None
    for sink in sorted({user for node in scores.nodes for user in node.users if user.target in PRODUCTS}):
        if len(sink.args) == len(source.args) == 2 and _is_transpose(source.args[1], sink.args[1]):
            weights, applied = _stripped(sink.all_input_nodes[0], scores)
            fits = same([math.prod(example(grad).shape[:-1])], [math.prod(example(sink).shape[:-1])])
            fits = fits and same(example(source).shape, example(sink.args[0]).shape)
            rounds = example(sink).dtype in NARROW or is_tf32(example(sink))
            if weights and fits and rounds and repr(applied) == repr(factors[::-1]):
                return weights, sink, source.all_input_nodes[0]
    return None


def _of_softmax(node: Node, scores: Scores) -> None:
    grad, weights, dim, dtype = cast(tuple[Node, Node, int, Any], node.args)
    found = _sink_of(grad, scores) if dim in (-1, example(node).dim() - 1) else None
    if found and _stripped(weights, scores) == (found[0], []):
        found[1].meta[UNSAVED_IN_EAGER] = True
        with scores.writing(node) as write:
            new = write(softmax_gradient, grad, weights, found[2], found[1], dtype)
        scores.replace(node, new)


class _Term(NamedTuple):
    """The product of `factors`, over that of `divisors`, which each have one number for a row."""

    negative: bool
    factors: Counter[Node]
    divisors: Counter[Node]


def _term(node: Node) -> _Term:
    source: Any = node.args[0] if node.args else None
    if not isinstance(source, Node) or not same(getattr(example(source), "shape", ()), example(node).shape):
        return _Term(False, Counter([node]), Counter())
    if node.target in (aten.detach.default, aten.alias.default, aten.neg.default):
        inner = _term(source)
        return inner._replace(negative=inner.negative != (node.target is aten.neg.default))
    other = node.args[1] if len(node.args) == 2 and isinstance(example(node.args[1]), torch.Tensor) else None
    if isinstance(other, Node) and node.target is aten.div.Tensor and same(example(other).shape[-1:], [1]):
        inner = _term(source)
        return inner._replace(divisors=inner.divisors + Counter([other]))
    if isinstance(other, Node) and node.target is aten.mul.Tensor and same(example(other).shape, example(node).shape):
        left, right = _term(source), _term(other)
        return _Term(left.negative != right.negative, left.factors + right.factors, left.divisors + right.divisors)
    return _Term(False, Counter([node]), Counter())


def _of_sum(node: Node, scores: Scores) -> None:
    x, dims = cast(tuple[Node, list[int]], node.args[:2])
    shape = example(x).shape
    if is_forward(node) or dims not in ([-1], [len(shape) - 1]) or not same(example(node).shape, [*shape[:-1], 1]):
        return
    term = _term(x)
    for grad in term.factors:
        if not (found := _sink_of(grad, scores)) or not same(example(found[0]).shape, shape):
            continue
        weights, sink, grad_out = _term(found[0]), *found[1:]
        if term.factors != weights.factors + Counter([grad]) or not weights.divisors <= term.divisors:
            continue
        sink.meta[UNSAVED_IN_EAGER] = True
        with scores.writing(node) as write:
            new = write(row_sums, grad_out, sink, grad)
            for divisor in (term.divisors - weights.divisors).elements():
                new = write(aten.div.Tensor, new, divisor)
            new = write(aten.neg.default, new) if term.negative != weights.negative else new
            new = write.cast(new, example(node).dtype)
        scores.replace(node, new)
        return


def take_row_sums_from_results(scores: Scores) -> None:
    for node in scores.find(aten._softmax_backward_data.default):
        _of_softmax(node, scores)
    for node in scores.find(aten.sum.dim_IntList):
        _of_sum(node, scores)
