"""The rewrite that computes a kernel's result where another kernel reads it, at whatever indices that does.

A merge only renames loops, so it needs each element to be read where it is written. This copies the computation.

    y[n] = sum(W[n, k] * x[k])
    z[n] = silu(y[n]) * y[n + N]      ->      z[n] = silu(sum(W[n, k] * x[k])) * sum(W[n + N, k] * x[k])
"""

import itertools
import math
from collections.abc import Sequence

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.graph import Value
from braze.dialects.types import DType
from braze.passes.fusion.merge import Refused, graph_values, initial_values, kernel_of
from braze.passes.fusion.program import Step
from braze.passes.nest.kernel import Kernel
from braze.passes.nest.nest import Nest, Node, reachable
from braze.passes.nest.overwrite import overwrites_safely

# The most copies of a reader's code, one for each piece of a concatenation.
MOST_PIECES = 8


def _pieces(nest: Nest, tensor: Value) -> dict[str, int]:
    """For each axis along which masks choose among reads of the tensor, the length of a piece that they leave whole."""
    lengths: dict[str, int] = {}
    for term in (term for node in nest.nodes() if node.op == "load" and node.buffer is tensor for term in node.mask):
        name = min(expr.symbols(term), default="")
        (slope, rest), extent = expr.factor_out(term, name), nest.axes.get(name)
        if not (slope in (1, -1) and isinstance(rest, int) and isinstance(extent, int)):
            raise Refused("it reads the other's result under a mask")
        lengths[name] = math.gcd(lengths.get(name, extent), -rest if slope == 1 else rest + 1)
    bound = {axis for node in nest.nodes() if node.op != "store" for axis in node.axes}
    if bound & lengths.keys() or math.prod(nest.hint(nest.axes[a]) // n for a, n in lengths.items()) > MOST_PIECES:
        raise Refused("it reads the other's result in too many pieces")
    return lengths


def _decided(nest: Nest, node: Node) -> Node:
    if node.op == "test" and (not node.mask or any(nest.facts.nonnegative(-term - 1) for term in node.mask)):
        return nest.constant(not node.mask, DType.BOOL)
    if node.op == "select" and node.args[0].op == "constant":
        return nest.convert(node.args[1 if node.args[0].value else 2], node.dtype)
    return node


def unmasked(reader: Step, tensor: Value) -> Nest:
    """The reader's nest on the graph's values, with stores of their own for the pieces of what it concatenates."""
    old, values = kernel_of(reader).nest, graph_values(reader)
    lengths = _pieces(old, next(own for own, value in values.items() if value is tensor))
    nest = Nest(old.symbols)
    axes = {name: nest.axis(lengths.get(name, extent)) for name, extent in old.axes.items()}
    for starts in itertools.product(*(range(0, old.hint(old.axes[name]), n) for name, n in lengths.items())):
        shifted = axes | {name: axes[name] + start for name, start in zip(lengths, starts, strict=True)}
        stores = (
            s for s in old.stores if not any(at and a not in s.free for a, at in zip(lengths, starts, strict=True))
        )
        nest.stores += nest.copy(stores, shifted, values, lambda node: _decided(nest, node))
    return nest


def reads(nest: Nest, tensor: Value) -> list[Node]:
    return [node for node in nest.nodes() if node.op == "load" and node.buffer is tensor]


def are_disjoint(nests: Sequence[Nest], tensor: Value) -> bool:
    """Whether no two reads can be of one element: their indices differ, or leave different remainders."""

    def ends(nest: Nest, load: Node, modulus: int) -> tuple[float, float]:
        return nest.facts.interval(nest.facts.simplify(load.index % modulus) if modulus else load.index)

    loads = [(nest, load) for nest in nests for load in reads(nest, tensor)]
    for pair in itertools.combinations(loads, 2):
        moduli = {abs(scale) for _, load in pair for term, scale in expr.terms_of(load.index).items() if term}
        ranges = (sorted(ends(*one, modulus) for one in pair) for modulus in (0, *moduli))
        if not any(first[1] < second[0] for first, second in ranges):
            return False
    return True


def _strides(producer: Kernel) -> dict[str, Size]:
    """Of the one store, which must fill its result. The fastest axis is first."""
    nest, (store, *others) = producer.nest, producer.nest.stores
    strides = {name: expr.factor_out(store.index, name)[0] for name in sorted(store.free)}
    linear = all(expr.symbols(stride) <= nest.symbols.keys() for stride in strides.values())
    order = sorted(strides, key=lambda name: nest.hint(strides[name])) if linear else []
    dense = [expr.product(nest.axes[name] for name in order[:at]) for at in range(len(order) + 1)]
    fills = store.index == expr.dot(map(expr.symbol, order), dense[:-1]) and dense[-1] == store.tensor.tensor.span
    scans = any(node.op == "scan" for node in nest.nodes())
    if others or scans or store.kind or store.mask or producer.initial or not (linear and fills):
        raise Refused("the first does not simply fill one tensor")
    return dict(zip(order, dense, strict=False))


def recomputed(producer: Step, reader: Step, shares_loops: bool) -> tuple[Kernel, list[Value]]:
    """The reader with its reads of the producer's result computed, and its operands.

    With `shares_loops`, a reduction of the producer's runs along an axis that the reader reduces, if one is as long.
    """
    source, (tensor, *_) = kernel_of(producer).nest, producer.results
    if tensor in initial_values([reader]).values():
        raise Refused("one updates the other's result in place")
    strides, nest = _strides(kernel_of(producer)), unmasked(reader, tensor)
    loads = reads(nest, tensor)
    if any(load.mask or load.checks for load in loads):
        raise Refused("it reads the other's result under a mask, or at indices that are data")
    bound = {axis for node in nest.nodes() if node.op == "reduce" for axis in node.axes}
    spare = sorted(bound.difference(*(load.free for load in loads))) if shares_loops else []
    # A reduction along an axis that the result varies along too gets a loop apart.
    if any(axis in strides for node in source.nodes() if node.op == "reduce" for axis in node.axes):
        raise Refused("the first reduces an axis of its own result")
    loops: dict[str, Size] = {}
    for name in (name for name in source.axes if name not in strides):
        if alike := [axis for axis in spare if nest.axes[axis] == source.axes[name]]:
            spare.remove(alike[0])
        loops[name] = expr.symbol(alike[0]) if alike else nest.axis(source.axes[name])
    given = {}
    for load in loads:
        at = {name: nest.facts.simplify(load.index // stride % source.axes[name]) for name, stride in strides.items()}
        (value,) = nest.copy(source.stores[0].args, loops | at, graph_values(producer))
        given[load] = nest.convert(value, load.dtype)
    nest.stores = nest.copy(nest.stores, given=given)
    kernel, operands = Kernel.around(nest, reader.results, initial_values([reader]))
    if not all(overwrites_safely(kernel, start, output) for output, start in kernel.initial.items()):
        raise Refused("one reads what the other updates in place")
    return kernel, operands


def feeds_only_products(reader: Step, tensor: Value) -> bool:
    values, stores = graph_values(reader), kernel_of(reader).nest.stores
    outside = reachable(stores, stop=lambda node: node.op == "reduce" and node.reducer.multiplies)
    return not any(node.op == "load" and values[node.tensor] is tensor for node in outside)
