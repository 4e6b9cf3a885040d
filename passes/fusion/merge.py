"""The rewrite that makes one kernel of two, and the conditions under which it is legal."""

from collections.abc import Collection, Sequence

from braze.dialects.algebra import expr
from braze.dialects.graph import Value
from braze.passes.fusion.align import Alignment
from braze.passes.fusion.program import Step
from braze.passes.nest.kernel import Kernel
from braze.passes.nest.nest import Nest, Node, reachable
from braze.passes.nest.overwrite import overwrites_safely
from braze.passes.schedule.cores import is_product

# Kernels that pass only numbers gain just a launch from merging. `--fuse-independent` gathers many at less cost.
MOST_NODES_APART = 40


class Refused(Exception):
    """Two kernels stay apart, for this reason."""


def kernel_of(step: Step) -> Kernel:
    assert step.kernel is not None
    return step.kernel


def graph_values(step: Step) -> dict[Value, Value]:
    """The graph's value for each of the kernel's parameters."""
    kernel = kernel_of(step)
    return dict(zip([*kernel.args, *kernel.outputs], [*step.operands, *step.results], strict=True))


def initial_values(steps: Sequence[Step]) -> dict[Value, Value]:
    return {
        graph_values(s)[output]: graph_values(s)[start] for s in steps for output, start in kernel_of(s).initial.items()
    }


def _accesses(step: Step, op: str) -> list[tuple[Value, Node]]:
    """The loads or stores whose addresses do not depend on data, the largest first."""
    nest, values = kernel_of(step).nest, graph_values(step)
    nodes = [node for node in nest.nodes() if node.op == op and not node.checks and not node.kind]
    nodes.sort(key=lambda node: -nest.hint(expr.product(nest.axes[name] for name in node.free)))
    return [(values[node.tensor], node) for node in nodes]


def _inner_operands(step: Step) -> set[Node]:
    """Of the products whose results are reduced in turn."""
    reductions = [node for node in kernel_of(step).nest.nodes() if node.op == "reduce"]
    inner = reachable(arg for node in reductions for arg in node.args)
    return {arg for node in inner if is_product(node) for arg in node.args}


def scores_read(step: Step) -> set[Value]:
    """The tensors of the products whose results it reduces."""
    return {graph_values(step)[node.buffer] for node in _inner_operands(step) if node.buffer}


def shares_scores(first: Step, second: Step) -> bool:
    """Whether both reduce a product of the same tensors, and the second needs what the first finds."""
    mine, theirs = scores_read(first), scores_read(second)
    return bool(mine) and mine <= theirs and not set(first.results).isdisjoint(second.operands)


def _aligned(first: Step, second: Step) -> Alignment:
    """Match what the second reads with what the first writes, and then with what it reads."""
    alignment = Alignment.apart(kernel_of(first).nest, kernel_of(second).nest)
    loads, inner = _accesses(second, "load"), _inner_operands(first) | _inner_operands(second)
    accesses = [*_accesses(first, "store"), *_accesses(first, "load")]
    pairs = [(access, load) for tensor, access in accesses for other, load in loads if other is tensor]
    # A product that both compute on their way is then computed once.
    for access, load in sorted(pairs, key=lambda pair: (pair[0].op != "store", not inner.issuperset(pair))):
        alignment = alignment.joined(access.index, load.index) or alignment
    return alignment


def merged(first: Step, second: Step, results: Collection[Value]) -> tuple[Kernel, list[Value]]:
    """One kernel that stores `results`, and its operands. What the second loaded of the first, it now computes."""
    initial = initial_values([first, second])
    if any(start in first.results for start in initial.values()):
        raise Refused("one updates the other's result in place")
    if (
        scores_read(second)
        and not scores_read(first)
        and any(v in results and v in second.operands for v in first.results)
    ):
        raise Refused("its result is stored anyway, and the other kernel is bound by its products")
    alignment = _aligned(first, second)
    apart = all(len(sides) == 1 for sides in alignment.sides.values())
    nodes = [node for step in (first, second) for node in kernel_of(step).nest.nodes()]
    if apart and (len(nodes) > MOST_NODES_APART or (_inner_operands(first) and _inner_operands(second))):
        raise Refused("they have no loop in common")
    nest = Nest(kernel_of(first).nest.symbols)
    axes = {name: nest.axis(extent) for name, extent in alignment.extents.items()}
    maps = [{name: expr.substitute(index, axes) for name, index in names.items()} for names in alignment.maps]
    nest.stores = nest.copy(kernel_of(first).nest.stores, maps[0], graph_values(first))
    written = {
        (store.buffer, store.index): store.args[0]
        for store in nest.stores
        if not (store.checks or store.kind or store.mask) and store.free <= expr.symbols(store.index)
    }

    def forward(node: Node) -> Node:
        if node.op != "load" or node.buffer not in first.results:
            return node
        if (node.buffer, node.index) not in written:
            raise Refused("it reads the other's result at indices that the other's loops do not match")
        return written[node.buffer, node.index]

    nest.stores += nest.copy(kernel_of(second).nest.stores, maps[1], graph_values(second), forward)
    kernel, operands = Kernel.around(nest, list(results), initial)
    if not all(overwrites_safely(kernel, start, output) for output, start in kernel.initial.items()):
        raise Refused("one reads what the other updates in place")
    return kernel, operands


def side_by_side(steps: Sequence[Step]) -> tuple[Kernel, list[Value]]:
    """One kernel of independent ones, each on axes of its own."""
    nest = Nest(kernel_of(steps[0]).nest.symbols)
    for step in steps:
        own = kernel_of(step).nest
        nest.stores += nest.copy(
            own.stores, {name: nest.axis(size) for name, size in own.axes.items()}, graph_values(step)
        )
    return Kernel.around(nest, [result for step in steps for result in step.results], initial_values(steps))
