"""Gives a nest the fewest axes that keep its indices free of divisions."""

from collections.abc import Callable, Mapping

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Atom, Size
from braze.passes.nest.listing import listed_axes
from braze.passes.nest.nest import Nest, Node, expressions, reachable, whole_axes
from braze.passes.nest.ragged import ragged_axes


def reindexed(nest: Nest, stores: list[Node], index: Callable[[Nest, str], Size]) -> Nest:
    """A nest of `stores`, in which each axis is whatever `index` makes of it in the new nest."""
    new = Nest(nest.symbols)
    new.stores = new.copy(stores, {name: index(new, name) for name in nest.axes})
    return new


def connected(stores: list[Node]) -> list[list[Node]]:
    """The stores in groups that share no axis, and so can run side by side."""
    groups: list[tuple[frozenset[str], list[Node]]] = []
    # The axes of each node, and of all that it is made from.
    spans: dict[Node, frozenset[str]] = {}
    for node in reachable(stores):
        spans[node] = node.free.union(node.axes, *(spans.get(source, ()) for source in node.sources))
    for store in stores:
        axes = spans[store]
        linked = [group for group in groups if group[0] & axes or not (group[0] or axes)]
        groups = [group for group in groups if not any(group is other for other in linked)]
        groups.append((axes.union(*(g[0] for g in linked)), [*(s for g in linked for s in g[1]), store]))
    return [group for _, group in groups]


def normalized(nest: Nest) -> Nest:
    """Split each axis that an index divides, then join the axes that every index walks as one."""
    while split := _divided_axis(nest):
        nest = _split(nest, *split)
    return _joined(nest)


def _divided_axis(nest: Nest) -> tuple[str, Size, Size] | None:
    nodes = nest.nodes()
    whole = whole_axes(nodes).union(ragged_axes(nodes))
    atoms = [atom for e in expressions(nodes) for atom in expr.atoms(e) if isinstance(atom, Atom)]
    # Loops skip blocks along one axis, which a table of those blocks must not cut.
    listed, remainders = listed_axes(nodes), {(atom.a, atom.b) for atom in atoms if atom.op == "%"}
    for atom in atoms:
        if atom.op not in ("//", "%") or not nest.facts.nonnegative(atom.b):
            continue
        for name in expr.atoms(atom.a):
            if name in nest.axes and name not in whole and (name not in listed or (atom.a, atom.b) in remainders):
                inner = expr.exact_quotient(atom.b, expr.factor_out(atom.a, name)[0])
                if inner is None or inner == 1 or not nest.facts.nonnegative(inner):
                    continue
                outer = expr.exact_quotient(nest.axes[name], inner)
                if outer is not None and outer not in (0, 1):
                    return name, outer, inner
    return None


def _split(nest: Nest, axis: str, outer: Size, inner: Size) -> Nest:
    def index(new: Nest, name: str) -> Size:
        return new.axis(outer) * inner + new.axis(inner) if name == axis else new.axis(nest.axes[name])

    return reindexed(nest, nest.stores, index)


def _joined(nest: Nest) -> Nest:
    nodes = nest.nodes()
    used = nest.axes_of(nodes)
    whole = whole_axes(nodes)
    indices = list(expressions(nodes))
    # Two axes are one if the same loops run over both, and one's strides are the other's times its extent.
    strides = {name: tuple(expr.factor_out(e, name)[0] for e in indices) for name in used if name not in whole}
    loops = {name: tuple(name in node.axes for node in nodes if node.axes) for name in strides}
    linear = [name for name in strides if all(expr.symbols(s) <= nest.symbols.keys() for s in strides[name])]
    extents: dict[str, Size] = {name: nest.axes[name] for name in used}
    pending = list(linear)
    while pending:
        inner = pending.pop()
        if inner not in extents:
            continue
        above = tuple(stride * extents[inner] for stride in strides[inner])
        for outer in linear:
            if outer != inner and outer in extents and (strides[outer], loops[outer]) == (above, loops[inner]):
                extents[inner] = extents[inner] * extents.pop(outer)
                pending.append(inner)
                break
    return nest if len(extents) == len(used) else with_extents(nest, extents)


def with_extents(nest: Nest, extents: Mapping[str, Size]) -> Nest:
    """The nest on these axes alone. The others are held at 0."""
    return reindexed(nest, nest.stores, lambda new, name: new.axis(extents.get(name, 1)))
