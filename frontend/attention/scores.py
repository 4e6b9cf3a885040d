"""Finds the large values between two products, where it pays to compute them in each kernel that needs them."""

import contextlib
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from braze.frontend.attention.product import is_unstored, scores_of
from braze.frontend.chunks.rows import example
from braze.frontend.chunks.writer import NodeWriter
from braze.frontend.compat import internals
from braze.frontend.fx.traced import elements, examples, is_forward
from braze.frontend.importer.rules import RULES
from braze.passes.fusion.products import MOST_SHALLOW
from braze.runtime.host.wide_product import wide_bmm
from braze.runtime.options import Options

aten = torch.ops.aten

PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default, wide_bmm, scores_of)
SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
LOG_SOFTMAX = aten._log_softmax.default
# A batch of matrices with fewer rows and columns than this would leave tensor cores idle.
LEAST_SIDE = 16
# Single matrices are as likely a narrow layer, unless both sides are this many times their depth.
LEAST_GROWTH = 8

_GRADIENTS = (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default)
_JOINS = (aten.cat.default, aten.constant_pad_nd.default, aten.slice_backward.default)
_STATISTICS = (aten.sum, aten.mean, aten.logsumexp, aten.amax, aten.max, aten.linalg_vector_norm)


@dataclass
class Scores:
    """`nodes` are the products that make them, in both graphs, and all that lies between those and the next ones."""

    graph: Graph
    nodes: set[Node]
    size: int

    def is_large(self, node: Node) -> bool:
        """As the scores are, or a share of the heads."""
        return 4 * elements(node) >= self.size

    def find(self, *targets: Any) -> list[Node]:
        return sorted(node for node in self.nodes if node.target in targets)

    @contextlib.contextmanager
    def writing(self, model: Node, before: Node | None = None) -> Iterator[NodeWriter]:
        """What is written before the model or another node, and follows from the scores, joins them."""
        before = before or model
        last = before.prev
        with self.graph.inserting_before(before):
            yield NodeWriter(self.graph, internals.fake_mode(examples(model)), model)
        while (last := last.next) is not before:
            if last.target in (wide_bmm, scores_of) or not self.nodes.isdisjoint(last.all_input_nodes):
                self.nodes.add(last)

    def replace(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(new)
        self.nodes.discard(old)
        self.graph.erase_node(old)


def _sides(product: Node) -> tuple[int, ...]:
    """Rows, depth and columns."""
    left, right = map(example, product.args[-2:])
    return tuple(map(internals.size_hint, (*left.shape[-2:], right.shape[-1])))


def _is_cheap(node: Node) -> bool:
    return node.target is operator.getitem or (
        node.target in RULES and (RULES[node.target].cheap or node.target in _JOINS)
    )


def _tests_range(node: Node) -> bool:
    """Whether it asks only if a value is NaN or infinite."""
    op = internals.packet(node.target)
    if op in (aten.eq, aten.ne):
        return node.args[1] in (node.args[0], math.inf, -math.inf)
    return op in (aten.isnan, aten.isinf, aten.isneginf, aten.isposinf)


class _Search:
    def __init__(self, product: Node, options: Options) -> None:
        self.scores = Scores(product.graph, set(), elements(product))
        self.sides = slice(2, None) if options.batch_invariant else slice(None, None, 2)
        draws = (aten.native_dropout.default,) if options.rng != "eager" else ()
        self.passed = {op for op in (*SOFTMAXES, LOG_SOFTMAX, *_GRADIENTS, *draws) if op in RULES}

    def _passes(self, node: Node) -> bool:
        # A length from data may be 0, and such a row has no maximum.
        if node.target in (*SOFTMAXES, LOG_SOFTMAX) and not statically_known_true(example(node).size(node.args[1]) > 0):
            return False
        is_statistic = internals.packet(node.target) in _STATISTICS and node.target in RULES
        return is_statistic or node.target in self.passed or _is_cheap(node)

    def _decides(self, node: Node) -> bool:
        """An index or a comparison needs eager's rounding, and a tie needs the same bits in every kernel."""
        if example(node).is_floating_point() or _tests_range(node):
            return False
        if node.target is operator.getitem and example(node).dtype is torch.bool:
            return False
        floats = [x for x in node.all_input_nodes if x in self.scores.nodes and example(x).is_floating_point()]
        return len(floats) > (0 if is_forward(node) else 1)

    def follow(self, product: Node) -> bool:
        """False if a graph would have to store any of it."""
        nodes, pending = self.scores.nodes, [product]
        nodes.add(product)
        for node in pending:
            for user in (user for user in node.users if user not in nodes and user.target not in PRODUCTS):
                if self._passes(user) and isinstance(example(user), torch.Tensor):
                    nodes.add(user)
                    pending.append(user)
                elif self.scores.is_large(node) and (is_forward(user) or user.op == "output"):
                    return False
        return True

    def _sinks(self) -> set[Node]:
        users = {user for node in self.scores.nodes for user in node.users}
        return {user for user in users if user.target in PRODUCTS and is_forward(user)}

    def follow_gradients(self) -> bool:
        """The gradient of the weights is a product of their size, with the values transposed."""
        values = {x for sink in self._sinks() for x in sink.all_input_nodes if x not in self.scores.nodes}
        users = {user for x in values for flipped in x.users if not is_forward(flipped) for user in flipped.users}
        products = (user for user in users if user.target in PRODUCTS and self.scores.nodes.isdisjoint(user.args))
        return all(self.follow(user) for user in sorted(products) if self.scores.is_large(user))

    def finished(self) -> Scores | None:
        """Without what only leads away from the scores. An op of several results keeps all its items."""
        nodes = self.scores.nodes
        for node in sorted(nodes, reverse=True):
            if not self.scores.is_large(node) and nodes.isdisjoint(node.users):
                nodes.remove(node)
        nodes |= {user for node in nodes for user in node.users if user.target is operator.getitem}
        sinks = self._sinks()
        narrow = all(min(_sides(sink)[self.sides]) <= MOST_SHALLOW and sink not in nodes for sink in sinks)
        return self.scores if sinks and narrow and not any(map(self._decides, nodes)) else None


def _makes_scores(product: Node, options: Options) -> bool:
    if product.target not in PRODUCTS or product.target not in RULES or not is_forward(product):
        return False
    (left, right), (rows, depth, columns) = map(example, product.args[-2:]), _sides(product)
    if left.dtype != right.dtype or not is_unstored(left, right, options):
        return False
    if options.batch_invariant:
        # How it rounds must not depend on its rows.
        return left.dim() == 3
    repays = max(rows, columns) >= LEAST_SIDE if left.dim() == 3 else min(rows, columns) >= LEAST_GROWTH * depth
    return repays or options.products == "fused"


def _is_asked_for(scores: Scores) -> bool:
    """By a call of attention. A user's own `matmul` may be one product for a single row and a batch for several."""
    return bool(scores.find(aten._safe_softmax.default, scores_of, wide_bmm))


def find_scores(graph: Graph, options: Options) -> list[Scores]:
    found: list[Scores] = []
    taken: set[Node] = set()
    for product in graph.nodes:
        # The product that ends one attention does not begin another.
        if not _makes_scores(product, options) or not taken.isdisjoint(product.args[-2:]):
            continue
        search = _Search(product, options)
        scores = search.finished() if search.follow(product) and search.follow_gradients() else None
        if scores and (_is_asked_for(scores) or not options.batch_invariant):
            # Two products may meet in one set of weights.
            for other in [other for other in found if not other.nodes.isdisjoint(scores.nodes)]:
                found.remove(other)
                scores.nodes |= other.nodes
            found.append(scores)
            taken |= scores.nodes
    return found


def _copies(operand: Node) -> Iterator[Node]:
    """The views and copies that bring a tensor into the shape of a batch of matrices."""
    while operand.target is aten.clone.default or (operand.target in RULES and RULES[operand.target].aliases):
        yield operand
        operand = operand.all_input_nodes[0]


def _spread(operand: Node) -> set[Node]:
    """How a mask or a bias is computed, if that is cheap and it dwarfs what it comes from."""
    steps, roots, pending = set[Node](), set[Node](), [operand]
    for node in pending:
        if node not in steps and node not in roots:
            (steps if _is_cheap(node) and node.target is not operator.getitem else roots).add(node)
            pending += node.all_input_nodes if node in steps else ()
    return steps if elements(operand) >= LEAST_GROWTH * sum(map(elements, roots)) else set()


def save_none(scores: Scores) -> None:
    """Nor a mask that is computed, nor a copy of an operand, such as repeated keys: kernels read the original."""
    large = {node for node in scores.nodes if scores.is_large(node)}
    products = {user for node in large for user in (node, *node.users) if user.target in PRODUCTS}
    copies = [copy for product in products for operand in product.all_input_nodes for copy in _copies(operand)]
    beside = {x for node in large - products for x in node.all_input_nodes} - scores.nodes
    for node in filter(is_forward, large.union(copies, *map(_spread, beside))):
        # An item comes from the op that made it, and a statistic is saved however large it is.
        source = node.all_input_nodes[0] if node.target is operator.getitem else node
        if source.target in PRODUCTS or _is_cheap(source):
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
