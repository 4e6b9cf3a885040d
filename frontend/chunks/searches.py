"""Finds the scores that only a call of `topk` or `sort` would make a graph store, as in a search for neighbours."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from braze.frontend.chunks.rows import PRODUCTS, RANKINGS, example, is_elementwise
from braze.frontend.compat import internals
from braze.frontend.fx.traced import elements, is_forward, is_plain
from braze.frontend.importer.rules import RULES
from braze.frontend.importer.rules.irregular.sorting import MOST_SORTED
from braze.passes.fusion.products import LEAST_SPREAD, MOST_DEPTH_ON_LANES, MOST_SHALLOW

aten = torch.ops.aten

MULTIPLYING = (*PRODUCTS, aten.bmm.default)


class Ranked(NamedTuple):
    """`source` is a product, or pairs two small tensors up. Each of its rows leads to `columns` scores."""

    source: Node
    columns: Any
    scores: torch.Tensor


def _source(scores: Node) -> Node | None:
    node = scores
    while node.target in RULES and node.target not in MULTIPLYING:
        larger = [operand for operand in node.all_input_nodes if LEAST_SPREAD * elements(operand) > elements(node)]
        if not larger:
            pairs = is_elementwise(node) or node.target is aten._cdist_forward.default
            return node if pairs and len(node.all_input_nodes) > 1 else None
        node = max(larger, key=elements)
    return node if node.target in RULES else None


def _is_sifted(ranking: Node, source: Node) -> bool:
    """Whether the kernel that finds the best of each block computes the scores itself. A CPU's cannot follow ties."""
    scores, count = example(ranking.args[0]), ranking.args[1] if ranking.target is aten.topk.default else None
    if not (scores.is_cuda and isinstance(count, int) and count <= MOST_SORTED and isinstance(scores.shape[-1], int)):
        return False
    if source.target not in MULTIPLYING:
        return True
    left = example(source.args[-2])
    return internals.size_hint(left.shape[-1]) <= (MOST_SHALLOW if left.element_size() < 4 else MOST_DEPTH_ON_LANES)


def searches(graph: Graph) -> Iterator[Ranked]:
    for node in graph.nodes:
        if internals.packet(node.target) not in RANKINGS or node.target not in RULES or not is_forward(node):
            continue
        scores, source = example(node.args[0]), _source(node.all_input_nodes[0])
        if not source or not is_plain(example(source)) or _is_sifted(node, source):
            continue
        if source.target in PRODUCTS:
            yield Ranked(source, example(source).shape[1], scores)
        elif 1 < scores.dim() <= example(source).dim():
            yield Ranked(source, math.prod(example(source).shape[1 : scores.dim()]), scores)
