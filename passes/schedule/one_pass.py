"""Rewrites a sum that waits for another reduction over the same axes, so that both take one pass.

The summand is expanded about running anchors, which the pass can track, and the true values come in afterwards:

    sum(exp(x - m) * w)  =  exp(X - m) * sum(exp(x - X) * w)                  X: the peak of x
    sum((x - u)^2)       =  sum((x - X)^2) + 2*(X - u)*sum(x - X) + n*(X - u)^2      X: the center of x

These hold whatever `m` and `u` are. Sums and products of such factors expand likewise, which covers softmax, entropy,
divergences and variances without naming any. Values narrower than 32 bits round, so they are left as they are.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from braze.dialects.types import DType
from braze.passes.nest.nest import Nest, Node, reachable
from braze.passes.schedule.accumulators import Moment, lower_orders

# Terms of one product, and of a whole summand.
MOST_PRODUCTS, MOST_TERMS = 16, 64
MOST_DEGREE = 2
MOST_NODES = 64


class _NoExpansion(Exception):
    pass


@dataclass(frozen=True)
class _Term:
    """A product of `outside` factors, which are the same all along the axes, and those that a moment holds."""

    outside: tuple[Node, ...] = ()
    weights: tuple[Node, ...] = ()
    tilt: tuple[Node, str, float] | None = None
    deviations: tuple[Node, ...] = ()

    def __mul__(self, other: "_Term") -> "_Term":
        deviations = self.deviations + other.deviations
        if (self.tilt and other.tilt) or len(deviations) > MOST_DEGREE:
            raise _NoExpansion
        return _Term(self.outside + other.outside, self.weights + other.weights, self.tilt or other.tilt, deviations)


class _Expansion:
    def __init__(self, nest: Nest, total: Node) -> None:
        self.nest, self.axes, self.dtype = nest, total.axes, total.dtype
        self.nodes = reachable(total.args)
        waiting: set[Node] = set()
        for node in self.nodes:
            if (node.op == "reduce" and node.axes == self.axes) or not waiting.isdisjoint(node.inputs):
                waiting.add(node)
        # Nodes that vary along the axes and also wait for a reduction over them.
        self.mixed = {node for node in waiting if self._varies(node)}
        self.centered = True
        # A value may be used twice at every step of a chain, so each is worked out only once.
        self._known_slopes: dict[Node, dict[Node, float] | None] = {}
        self._anchored: dict[tuple[Node, bool], Node] = {}

    def _varies(self, node: Node) -> bool:
        return not node.free.isdisjoint(self.axes)

    def _reduce(self, kind: str, *args: Node, value: Moment | None = None) -> Node:
        return self.nest.node("reduce", self.dtype, args, kind=kind, axes=self.axes, value=value)

    def _anchor(self, leaf: Node) -> Node:
        leaf = self.nest.convert(leaf, self.dtype)
        if not self.centered:
            return self._reduce("peak", leaf)
        # With an infinite element a center is NaN. So is the true result only if it subtracts a mean of the same.
        if not any(node.kind == "sum" and node.args[0] is leaf for node in self.nodes):
            raise _NoExpansion
        return self._reduce("center", leaf, self._reduce("sum", self.nest.constant(1, self.dtype)))

    def _deviation(self, leaf: Node, linear: Node) -> Node:
        """The anchor of a leaf of a linear node. A peak that the node is not measured from may be an outlier."""
        wide = self.nest.convert(leaf, self.dtype)
        extremes = {node.kind for node in reachable([linear]) if node.op == "reduce" and node.args[0] is wide}
        if not self.centered and ("max" not in extremes or "min" in extremes):
            raise _NoExpansion
        return self._anchor(leaf)

    def _slopes(self, node: Node) -> dict[Node, float] | None:
        """How a node depends on the values that need no waiting, if it does so linearly."""
        if node not in self._known_slopes:
            self._known_slopes[node] = self._find_slopes(node)
        return self._known_slopes[node]

    def _find_slopes(self, node: Node) -> dict[Node, float] | None:
        if node not in self.mixed:
            return {node: 1.0} if self._varies(node) else {}
        constants = [arg for arg in node.args if arg.op == "constant"]
        if node.op == "mul" and constants:
            parts = [(arg, constants[0].value) for arg in node.args if arg is not constants[0]]
        elif node.op in ("add", "sub", "neg"):
            parts = list(zip(node.args, {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}[node.op], strict=True))
        else:
            return None
        slopes: dict[Node, float] = {}
        for arg, scale in parts:
            if (inner := self._slopes(arg)) is None:
                return None
            slopes |= {leaf: slopes.get(leaf, 0) + scale * slope for leaf, slope in inner.items()}
        return slopes

    def _at_anchors(self, node: Node) -> Node:
        """A linear node's value at the anchors. Its ops keep their order, so large terms cancel as they would."""
        if node not in self.mixed:
            return self._anchor(node) if self._varies(node) else node
        key = node, self.centered
        if key not in self._anchored:
            self._anchored[key] = self.nest.node(node.op, node.dtype, [self._at_anchors(arg) for arg in node.args])
        return self._anchored[key]

    def _terms(self, node: Node) -> list[_Term]:
        terms = self._expanded(node)
        if len(terms) > MOST_TERMS:
            raise _NoExpansion
        return terms

    def _expanded(self, node: Node) -> list[_Term]:
        nest = self.nest
        if node not in self.mixed:
            wide = (nest.convert(node, self.dtype),)
            return [_Term(weights=wide) if self._varies(node) else _Term(outside=wide)]
        if (slopes := self._slopes(node)) is not None:
            scales = {leaf: () if slope == 1 else (nest.constant(slope, self.dtype),) for leaf, slope in slopes.items()}
            linear = [_Term(scale, deviations=(self._deviation(leaf, node),)) for leaf, scale in scales.items()]
            return [*linear, _Term((self._at_anchors(node),))]
        minus = _Term((nest.constant(-1, self.dtype),))
        match node.op, node.args:
            case "exp" | "fast_exp", [power]:
                slopes = self._slopes(power) or {}
                if len(slopes) == 1 and min(slopes.values()) > 0:
                    ((leaf, slope),) = slopes.items()
                    scale = nest.apply(node.op, self._at_anchors(power))
                    return [_Term((scale,), tilt=(self._anchor(leaf), node.op, slope))]
            case "add", [a, b]:
                return self._terms(a) + self._terms(b)
            case "sub", [a, b]:
                return self._terms(a) + [minus * term for term in self._terms(b)]
            case "neg", [a]:
                return [minus * term for term in self._terms(a)]
            case "mul" | "fma", [a, b, *rest]:
                products = [left * right for left in self._terms(a) for right in self._terms(b)]
                if len(products) <= MOST_PRODUCTS:
                    return products + [term for added in rest for term in self._terms(added)]
            case "div", [a, b] if not self._varies(b):
                inverse = _Term((nest.apply("div", nest.constant(1, self.dtype), nest.convert(b, self.dtype)),))
                return [inverse * term for term in self._terms(a)]
        raise _NoExpansion

    def _product(self, factors: tuple[Node, ...]) -> Node:
        product = factors[0] if factors else self.nest.constant(1, self.dtype)
        for factor in factors[1:]:
            product = self.nest.apply("mul", product, factor)
        return product

    def _moment(self, term: _Term) -> Node:
        weight = self._product(term.weights)
        if not term.tilt and not term.deviations:
            return self._reduce("sum", weight)
        anchor, exp, slope = term.tilt or (None, None, 1.0)
        lower = [self._moment(replace(term, deviations=subset)) for subset in lower_orders(term.deviations)]
        anchors = [anchor, *term.deviations] if anchor else term.deviations
        return self._reduce("moment", weight, *anchors, *lower, value=Moment(exp, slope, len(term.deviations)))

    def total(self, summand: Node) -> Node:
        if len(self.mixed) > MOST_NODES or any(node.dtype is not self.dtype for node in self.mixed):
            raise _NoExpansion
        try:
            terms = self._terms(summand)
            if any(term.tilt or term.weights for term in terms):
                raise _NoExpansion
        except _NoExpansion:
            self.centered = False
            terms = self._terms(summand)
            # Squares about a peak that is an outlier would cancel. An exponential weight keeps the peak typical.
            if any(len(term.deviations) > 1 and not term.tilt for term in terms):
                raise
        total = None
        for term in terms:
            value = self._product((self._moment(term), *term.outside))
            total = value if total is None else self.nest.apply("add", total, value)
        assert total is not None
        return total


def mergeable(nest: Nest, stores: list[Node], in_pieces: Callable[[Node], bool], position: DType) -> list[Node]:
    """The stores, with each reduction in a form that `accumulators.py` can merge.

    Only those that are taken `in_pieces` are expanded: one that stays in registers is cheaper as it is.
    """

    def rewrite(node: Node) -> Node:
        if node.op != "reduce":
            return node
        if node.kind.startswith("arg"):
            value, at = node.args
            at = nest.node("index", position, index=at.index) if at.op == "index" else at
            extreme = nest.node("reduce", value.dtype, [value], kind=node.kind[3:], axes=node.axes)
            first = nest.node("reduce", at.dtype, [value, at, extreme], kind="first", axes=node.axes)
            return nest.convert(first, node.dtype)
        if node.kind == "sum" and node.dtype.is_float and not node.ordered and in_pieces(node):
            expansion = _Expansion(nest, node)
            if node.args[0] in expansion.mixed:
                try:
                    return expansion.total(node.args[0])
                except _NoExpansion:
                    pass
        return node

    return nest.copy(stores, replace=rewrite)
