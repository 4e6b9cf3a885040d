"""Has the backward graph compute a shallow matrix product again, where no kernel then needs to store its result."""

import operator
from collections.abc import Container
from typing import Any, cast

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from braze.frontend.autograd.compared_sums import needs_bits
from braze.frontend.compat import internals
from braze.frontend.fx.marks import CALLED
from braze.frontend.fx.traced import elements, is_forward, result_bytes
from braze.frontend.importer.rules import RULES
from braze.passes.fusion.products import LEAST_GROWTH, MOST_DEPTH, MOST_DEPTH_ON_LANES, MOST_SHALLOW
from braze.runtime.options import Options

aten = torch.ops.aten

PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
# To be computed again, a result has this many times the elements of its operands. A transformer's MLP has four.
AMPLE_GROWTH = 8
# A result of this many bytes crowds the device's memory, which is worth more time.
CROWDING_BYTES = 4 << 30
# From this many, the products round a saved result are bound by arithmetic or memory, and not by their launches.
LEAST_CALLED_BYTES = 8 << 20


def _depth(product: Node) -> int:
    return internals.size_hint(cast(Node, product.args[-2]).meta["val"].shape[-1])


def _grows(product: Node, times: int) -> bool:
    return elements(product) >= times * sum(elements(cast(Node, operand)) for operand in product.args[-2:]) > 0


def _is_shallow(product: Node) -> bool:
    return _grows(product, LEAST_GROWTH) and product.meta["val"].is_floating_point() and _depth(product) <= MOST_SHALLOW


def _repays(product: Node, large: list[Node], options: Options) -> bool:
    example: Any = product.meta["val"]
    has_cores = (example.is_cuda or options.simulate is not None) and example.dtype.itemsize == 2
    most = MOST_DEPTH if has_cores else MOST_DEPTH_ON_LANES
    if result_bytes(product) >= CROWDING_BYTES:
        return _depth(product) <= 2 * most
    return _depth(product) <= most and not (_sums_the_batch(product, large) or _is_normalised_operand(large))


def _large_results(product: Node) -> list[Node] | None:
    """It and all that is computed from it and is as large. None if either graph would have to store any of that."""
    found, size = {product: None}, elements(product)
    pending = [product]
    while pending:
        for user in pending.pop().users:
            rule = RULES.get(user.target)
            if rule is None and user.target is not operator.getitem:
                return None
            if 2 * elements(user) > size and user not in found:
                is_dear = is_forward(user) and rule and not rule.cheap and user.target is not aten.cat.default
                if user.target in PRODUCTS or is_dear:
                    return None
                found[user] = None
                pending.append(user)
    return list(found)


def _sums_the_batch(product: Node, large: list[Node]) -> bool:
    """As the gradient of a bias for each row and column does. That takes a sweep of its own."""
    sides = [internals.size_hint(size) for size in product.meta["val"].shape[-2:]]
    sums = (user for node in large for user in node.users if internals.packet(user.target) is aten.sum)
    shapes = (user.meta["val"].shape[-2:] for user in sums if user not in large)
    return any(list(map(internals.size_hint, shape)) == sides for shape in shapes)


def _is_normalised_operand(large: list[Node]) -> bool:
    """Whether it meets a reduction and another product, as in attention. It would be computed five times in all."""
    sinks = {user for node in large for user in node.users if is_forward(user)}.difference(large)
    return len({sink.target in PRODUCTS for sink in sinks}) == 2


def _meets_itself(graph: Graph, product: Node) -> bool:
    """As in the gradient of a maximum, which needs the same bits as the forward graph had."""
    derived = {product}
    for node in graph.nodes:
        if not derived.isdisjoint(node.all_input_nodes):
            if internals.packet(node.target) is aten.eq and len(derived.intersection(node.all_input_nodes)) > 1:
                return True
            derived.add(node)
    return False


def _call_neighbours(large: list[Node]) -> None:
    """Fused, each would compute the work between the products again, and still read the saved result."""
    size, found, pending = elements(large[0]), set(large), list(large)
    while pending:
        node = pending.pop()
        for other in (other for other in (node, *node.users) if other.target in PRODUCTS):
            other.meta[CALLED] = "a large result beside it is saved for the backward pass"
        sources = [source for source in node.all_input_nodes if source not in found and elements(source) == size]
        found.update(sources)
        pending += sources


def recompute_shallow_products(graph: Graph, options: Options, ties: Container[str]) -> None:
    for product in graph.nodes if options.products != "library" else ():
        if product.target not in PRODUCTS or product.target not in RULES or "recompute" in product.meta:
            continue
        if not (is_forward(product) and _is_shallow(product) and (large := _large_results(product))):
            continue
        tied = any(node.name in ties and needs_bits(node, product) for node in large) or _meets_itself(graph, product)
        wanted = options.products == "fused" or _repays(product, large, options)
        if wanted and _grows(product, AMPLE_GROWTH) and not tied:
            for node in filter(is_forward, large):
                node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
        elif options.products == "auto" and result_bytes(product) >= LEAST_CALLED_BYTES:
            _call_neighbours(large)
