"""When a kernel's result may take the memory of an argument, whichever schedule the kernel is given."""

from collections.abc import Iterable

from braze.dialects.algebra import expr
from braze.dialects.algebra.facts import Symbol
from braze.dialects.graph import Function, Value
from braze.dialects.ops.loop import is_scheduled
from braze.dialects.types import TensorType, type_symbols
from braze.passes.nest.axes import connected
from braze.passes.nest.kernel import Kernel
from braze.passes.nest.nest import Node, reachable


def _accumulations(node: Node) -> set[Node]:
    return {source for source in reachable([node]) if source.op in ("reduce", "scan")}


def _computed_from(sources: set[Node], nodes: Iterable[Node]) -> set[Node]:
    """They, and those of `nodes`, which come inputs first, that they lead to."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.sources):
            found.add(node)
    return found


def may_overwrite(function: Function, argument: int, result: int) -> bool:
    """True if every element of the argument is read, by the program that writes it, before it is written."""
    if is_scheduled(function):
        return False
    types = [value.type for value in (*function.args, *function.returned)]
    names = frozenset().union(*map(type_symbols, types), *map(expr.symbols, function.attrs["loop.axes"].values()))
    kernel = Kernel.read(function, dict.fromkeys(names, Symbol()))
    return overwrites_safely(kernel, kernel.args[argument], kernel.outputs[result])


def overwrites_safely(kernel: Kernel, source: Value, output: Value) -> bool:
    if not isinstance(source.type, TensorType):
        return False
    nodes = kernel.nest.nodes()
    loads = {node for node in nodes if node.op == "load" and node.buffer is source}
    if not loads:
        return True
    stores = [store for store in kernel.nest.stores if store.buffer is output]
    if len(stores) != 1 or source.dtype.itemsize != output.dtype.itemsize:
        return False
    (store,) = stores
    if store.checks or store.kind or any(load.index != store.index for load in loads):
        return False
    # The store runs in the first sweep after the reductions that it waits for. Each other reader must be done by then.
    awaited, reading = _accumulations(store), _computed_from(loads, nodes)
    direct = _computed_from(loads, (node for node in nodes if node.op != "reduce"))
    waiting = _computed_from({node for node in nodes if node.op in ("reduce", "scan")}, nodes)
    for other in (other for other in kernel.nest.stores if other is not store and other in reading):
        needed = _accumulations(other) if other in waiting else set()
        if not needed <= awaited or (other in direct and (needed != awaited or other.free != store.free)):
            return False
        # Programs along its other axes would each take the reduction again.
        if not other.free <= store.free:
            return False
    # A reduction that does not span the store's axes is repeated by programs that write other elements.
    readers = awaited & reading
    if not all(store.free <= node.free.union(node.axes) for node in readers):
        return False
    # One that varies along more than the rows may be taken again in each trip of a loop, after some stores.
    (group,) = (stores for stores in connected(kernel.nest.stores) if store in stores)
    loops = [node for node in reachable(group) if node.op in ("store", "reduce", "scan")]
    varying = {axis for reader in readers for axis in reader.free.difference(reader.axes)}
    return all(varying <= node.free.difference(node.axes) for node in loops)
