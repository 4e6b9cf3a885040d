"""Keeps scores and their gradients in f32, from the product that makes them to the one that takes them.

Rounding them after each step would cost more than the steps do. Both graphs change together, since the backward one
must find the scores that the forward one took its statistics from.
"""

from collections.abc import Iterator
from typing import Any, cast

import torch
from torch.fx import Node, map_arg

from braze.frontend.attention.product import NARROW, scores_of
from braze.frontend.attention.scores import LEAST_SIDE, PRODUCTS, Scores
from braze.frontend.chunks.rows import example
from braze.frontend.chunks.writer import NodeWriter
from braze.frontend.fx.traced import elements, examples, is_forward
from braze.frontend.importer.builder import Builder, Tensor
from braze.frontend.importer.rules import RULES, Rule
from braze.runtime.host.wide_product import wide_bmm

aten = torch.ops.aten

TINY, LIFT = 2.0**-100, 2.0**60


def _wide_product(write: NodeWriter, product: Node, multiply: Any) -> Node:
    bias = product.args[:-2]
    left, right = (write.cast(cast(Node, operand), example(product).dtype) for operand in product.args[-2:])
    if example(left).dim() == 3:
        total = write(multiply, left, right)
    else:
        both = [write(aten.unsqueeze.default, operand, 0) for operand in (left, right)]
        total = write(aten.squeeze.dim, write(multiply, *both), 0)
    alpha, beta = (product.kwargs.get(scale, 1) for scale in ("alpha", "beta"))
    total = total if alpha == 1 else write(aten.mul.Tensor, total, alpha)
    return write(aten.add.Tensor, total, bias[0], alpha=beta) if bias and beta != 0 else total


def over_rows(x: torch.Tensor, divisor: torch.Tensor) -> torch.Tensor:
    return x / divisor


def _over_rows(b: Builder, x: Tensor, divisor: Tensor) -> Tensor:
    """One division for each row. The reciprocal of a tiny divisor would overflow, so both sides are first raised."""
    lift = (abs(divisor) < TINY).where(b.constant(LIFT, x.dtype), 1)
    return x * lift * (1 / (divisor * lift))


RULES[over_rows] = Rule(_over_rows, cheap=True)


def _divides_rows(node: Node) -> bool:
    """In 16 bits, which the last bit of an f32 does not reach."""
    if node.target is not aten.div.Tensor or example(node).dtype not in NARROW or not isinstance(node.args[1], Node):
        return False
    floats = [x for x in examples(node.args) if isinstance(x, torch.Tensor) and x.dim() and x.is_floating_point()]
    return len(floats) == 2 and LEAST_SIDE * elements(node.args[1]) <= elements(node)


def _on_wide(write: NodeWriter, node: Node) -> Node:
    def operand(x: Node) -> Node:
        return write.cast(x, torch.float32) if getattr(x.meta["val"], "dtype", None) in NARROW else x

    def setting(arg: Any) -> Any:
        return torch.float32 if isinstance(arg, torch.dtype) and arg in NARROW else arg

    args, kwargs = map_arg((node.args, node.kwargs), operand)
    return write(
        over_rows if _divides_rows(node) else node.target,
        *map(setting, args),
        **{name: setting(arg) for name, arg in kwargs.items()},
    )


def _widens(node: Node, was: dict[Node, torch.dtype]) -> bool:
    """A cast to a narrower type stays if the user wrote it, and goes if it is the gradient of a wider one."""
    dtype, follows = example(node).dtype, not was.keys().isdisjoint(node.all_input_nodes)
    if node.target is aten._to_copy.default and dtype in NARROW:
        return not is_forward(node) or was.get(node.all_input_nodes[0]) == dtype
    return follows and dtype.is_floating_point and node.target is not aten.view.dtype


def _summed_gradients(scores: Scores) -> Iterator[Node]:
    """From a product to the sum over the heads that share its keys or values. Unrounded, the two are one product."""
    for sink in {user for node in scores.nodes for user in node.users if user.target in PRODUCTS} - scores.nodes:
        chain = [sink]
        while len(chain[-1].users) == 1 and (chain[-1] is sink or RULES[chain[-1].target].aliases):
            chain += chain[-1].users
            if chain[-1].target not in RULES:
                break
        if chain[-1].target is aten.sum.dim_IntList and not is_forward(sink) and example(sink).dtype in NARROW:
            yield from chain


def widen(scores: Scores) -> None:
    # The nodes that were narrow, and their types then.
    was: dict[Node, torch.dtype] = {}
    takers: set[Node] = set()
    summed = set(_summed_gradients(scores))
    for node in sorted(scores.nodes | summed):
        if node.target in PRODUCTS or _widens(node, was):
            multiply = wide_bmm if node in summed else scores_of
            with scores.writing(node) as write:
                new = _wide_product(write, node, multiply) if node.target in PRODUCTS else _on_wide(write, node)
            takers.add(new)
            if example(node).dtype in NARROW:
                was[new] = example(node).dtype
            scores.replace(node, new)
    for node, dtype in was.items():
        if others := [user for user in node.users if user not in takers]:
            with scores.writing(node, before=node.next) as write:
                rounded = write.cast(node, dtype)
            for user in others:
                user.replace_input_with(node, rounded)
