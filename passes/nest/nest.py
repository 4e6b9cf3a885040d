"""A kernel's body as a graph of numbers over named axes, which is how fusion and scheduling see it.

Nodes are interned, so two computations that are written alike on the same axes are one node. That is all there is to
merging siblings: give their loops the same name.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.algebra.facts import Facts, Symbol
from braze.dialects.graph import UNKNOWN, Location, Value
from braze.dialects.ops.elementwise import CHOICES, COMPARISONS
from braze.dialects.reducers import REDUCERS, Number, Reducer, reducer_of
from braze.dialects.reducers.fixed import FIXED_PRODUCT
from braze.dialects.types import DType
from braze.passes.typical import hint

Mask = tuple[Size, ...]

# A larger number could take a kernel's indices past 32 bits.
MOST_OFFSET = 1 << 24


@dataclass(eq=False, slots=True)
class Node:
    """One op of `loop.py` or `elementwise.py`, by its short name; `number` reads an argument passed by value."""

    op: str
    dtype: DType
    args: tuple[Node, ...] = ()
    buffer: Value | None = None
    # The op's one expression: the address of an access, the value of an `index`, or the size of a `check`.
    index: Size = 0
    mask: Mask = ()
    # The reducer of a reduction or a scan; how a store combines; or "wrap", for a check.
    kind: str = ""
    axes: tuple[str, ...] = ()
    # A constant's number.
    value: Any = None
    # Which value of its reducer's state a reduction is. With none, it is the result.
    state: str = ""
    loc: Location = UNKNOWN
    # What expressions call a check.
    name: str = ""
    # The checks that its own expressions name.
    checks: tuple[Node, ...] = ()
    # The axes along which it varies.
    free: frozenset[str] = field(default_factory=frozenset)
    # The other values of the state that must be carried with it, by name. They are computed with it, and not before.
    peers: tuple[tuple[str, Node], ...] = ()

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.args + self.checks

    @property
    def sources(self) -> tuple[Node, ...]:
        """Its inputs, and those of its peers."""
        return sum((peer.inputs for _, peer in self.peers), self.inputs)

    @property
    def reducer(self) -> Reducer:
        return REDUCERS[self.kind]

    @property
    def rounds(self) -> bool:
        """Whether a reduction's last bits depend on its schedule."""
        return self.reducer.rounds and self.dtype.is_float

    @property
    def tensor(self) -> Value:
        assert self.buffer is not None
        return self.buffer


def reachable(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """The roots with all their inputs and peers, inputs first. Those where `stop` holds are listed, not entered."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if stop is None or not stop(node):
                if node.peers:
                    stack.extend((peer, False) for _, peer in reversed(node.peers))
                stack.extend((source, False) for source in reversed(node.inputs))
    return order


def scanned_axes(nodes: Iterable[Node]) -> set[str]:
    return {name for node in nodes if node.op == "scan" for name in node.axes}


def whole_axes(nodes: Iterable[Node]) -> set[str]:
    """Those that are walked in order, and so are never split or joined."""
    return {name for node in nodes if node.op == "scan" or node.kind == FIXED_PRODUCT.key for name in node.axes}


def result_dtype(op: str, operands: Sequence[DType]) -> DType:
    return DType.BOOL if op in COMPARISONS else operands[-1].wide if op not in CHOICES else operands[-1]


def _positions(args: Sequence[Node]) -> list[Size]:
    """The values of the indices and the small constants among them, if any is an index."""
    indices = [arg for arg in args if arg.op == "index" and not arg.checks]
    plain = [arg for arg in args if arg in indices or (arg.op == "constant" and abs(arg.value) <= MOST_OFFSET)]
    return [arg.index if arg in indices else arg.value for arg in plain] if indices else []


def _extends_depth(node: Node, axes: set[str]) -> bool:
    """Whether its sum along the axes is one deeper product."""
    is_product = node.op == "reduce" and node.reducer.multiplies and not node.reducer.ordered
    return is_product and axes.isdisjoint(node.axes) and all(axes <= arg.free for arg in node.args)


class Nest:
    """The stores of a kernel, and the nodes and axes that they are made from."""

    def __init__(self, symbols: Mapping[str, Symbol]) -> None:
        self.symbols = symbols
        self.facts = Facts(symbols)
        self.axes: dict[str, Size] = {}
        self.stores: list[Node] = []
        # The location given to new nodes.
        self.loc = UNKNOWN
        self._checks: dict[str, Node] = {}
        self._nodes: dict[tuple[Any, ...], Node] = {}

    def axis(self, extent: Size) -> Size:
        """A new axis, as an index. An extent of 1 needs no loop."""
        if extent == 1:
            return 0
        name = f"i{len(self.axes)}"
        self.axes[name] = extent
        self.facts.add_index(name, extent)
        return expr.symbol(name)

    def hint(self, size: Size) -> int:
        return hint(size, self.symbols)

    def node(
        self,
        op: str,
        dtype: DType,
        args: Sequence[Node] = (),
        buffer: Value | None = None,
        index: Size = 0,
        mask: Iterable[Size] = (),
        kind: str = "",
        axes: Iterable[str] = (),
        value: Any = None,
        state: str = "",
    ) -> Node:
        if op in ("add", "sub") and dtype is DType.I64 and len(terms := _positions(args)) == 2:
            # As an index, a distance between two positions has a known range, and can be computed in 32 bits.
            return self.node("index", dtype, index=terms[0] + (1 if op == "add" else -1) * terms[1])
        index, mask, axes = self.facts.simplify(index), self.simplify_mask(mask), tuple(sorted(axes))
        if (op, kind) == ("reduce", "sum") and _extends_depth(inner := args[0], set(axes)):
            return self.node(op, dtype, inner.args, kind=inner.kind, axes=axes + inner.axes)
        # repr tells 0.0 from -0.0, and makes NaN equal to itself.
        key = op, dtype, tuple(args), buffer, index, mask, kind, axes, repr(value), state
        if key in self._nodes:
            return self._nodes[key]
        node = self._nodes[key] = Node(op, dtype, tuple(args), buffer, index, mask, kind, axes, value, state, self.loc)
        named = expr.symbols(index).union(*map(expr.symbols, mask))
        node.checks = tuple(self._checks[name] for name in sorted(named & self._checks.keys()))
        free = frozenset(named & self.axes.keys()).union(*(source.free for source in node.inputs))
        node.free = free.difference(axes) if op == "reduce" else free.union(axes)
        if op == "check":
            node.name = f"v{len(self._checks)}"
            self._checks[node.name] = node
            self.facts.add_index(node.name, index)
        elif state:
            node.peers = tuple(
                (name, self.state(node.reducer, name, args, axes)) for name in node.reducer.needed(state)
            )
        return node

    def simplify_mask(self, mask: Iterable[Size]) -> Mask:
        terms = set(map(self._coarsest, mask))
        return tuple(sorted((term for term in terms if not self.facts.nonnegative(term)), key=str))

    def _coarsest(self, term: Size) -> Size:
        """`64*i + j - 64` has the sign of `i - 1` if `j` is below 64."""
        term = self.facts.simplify(term)
        unit = max((abs(scale) for monomial, scale in expr.terms_of(term).items() if monomial), default=1)
        coarse = self.facts.simplify(term // unit)
        return coarse if set(expr.atoms(coarse)) <= set(expr.atoms(term)) else term

    def constant(self, value: float, dtype: DType) -> Node:
        return self.node("constant", dtype, value=float(value) if dtype.is_float else int(value))

    def apply(self, op: str, *args: Node) -> Node:
        return self.node(op, result_dtype(op, [arg.dtype for arg in args]), args)

    def factors(self, node: Node) -> Sequence[Node] | None:
        return node.args if node.op == "mul" else None

    def convert(self, node: Node, dtype: DType) -> Node:
        return node if node.dtype is dtype else self.node("convert", dtype, [node])

    def reduce(self, kind: str, value: Node, axes: Iterable[str]) -> Node:
        return self.node("reduce", value.dtype, [value], kind=kind, axes=axes)

    def state(self, reducer: Reducer, name: str, inputs: Sequence[Node], axes: Iterable[str]) -> Node:
        """One value of the state that `reducer` has, once it has taken `inputs` along the axes."""
        state = reducer.states[name]
        start = state.of([Number(self, node) for node in inputs])
        if state.plain:
            return self.reduce(reducer_of({"kind": state.plain, "ordered": reducer.ordered}).key, start.value, axes)
        return self.node("reduce", start.dtype, inputs[: state.inputs], kind=reducer.key, axes=axes, state=name)

    def load(self, buffer: Value, index: Size, mask: Mask = ()) -> Node:
        # A condition on other axes saves nothing, and would stop a row's value from being read once for the row.
        index = self.facts.simplify(index)
        related = [term for term in mask if expr.symbols(term) & expr.symbols(index) - self.symbols.keys()]
        if len(related) < len(mask) and self._holds_element(buffer, index):
            mask = tuple(related)
        return self.node("load", buffer.dtype, buffer=buffer, index=index, mask=mask)

    def _holds_element(self, buffer: Value, index: Size) -> bool:
        filled = all(self.facts.nonnegative(size - 1) for size in buffer.tensor.shape)
        return filled and self.facts.within(index, buffer.tensor.span)

    def store(self, buffer: Value, index: Size, value: Node, kind: str = "", axes: Iterable[str] = ()) -> Node:
        return self.node("store", value.dtype, [value], buffer, index, (), kind, axes)

    def copy(
        self,
        roots: Iterable[Node],
        axes: Mapping[str, Size] | None = None,
        buffers: Mapping[Value, Value] | None = None,
        replace: Callable[[Node], Node] | None = None,
        given: Mapping[Node, Node] | None = None,
    ) -> list[Node]:
        """Rebuild nodes, of any nest, in this one: with expressions for their axes, and each passed through `replace`.

        A loop over an axis becomes loops over the axes that its expression names. `given` has copies made already.
        """
        roots = list(roots)
        names = dict(axes or {})
        copies = dict(given or {})
        for old in reachable(roots, stop=copies.__contains__):
            if old in copies:
                continue
            self.loc = old.loc
            loops = [expr.symbols(names[name]) & self.axes.keys() if name in names else {name} for name in old.axes]
            new = self.node(
                old.op,
                old.dtype,
                [copies[arg] for arg in old.args],
                buffers.get(old.buffer, old.buffer) if buffers and old.buffer else old.buffer,
                expr.substitute(old.index, names),
                [expr.substitute(term, names) for term in old.mask],
                old.kind,
                set().union(*loops),
                old.value,
                old.state,
            )
            if old.op == "check":
                names[old.name] = expr.symbol(new.name)
            copies[old] = replace(new) if replace else new
        return [copies[root] for root in roots]

    def nodes(self) -> list[Node]:
        return reachable(self.stores)

    def axes_of(self, nodes: Iterable[Node]) -> list[str]:
        used = set().union(*(node.free.union(node.axes) for node in nodes))
        return [name for name in self.axes if name in used]


def expressions(nodes: Iterable[Node]) -> Iterator[Size]:
    """Each index and mask of the nodes, and each operand of a division or the like inside them."""
    pending: list[Size] = list({e: None for node in nodes for e in (node.index, *node.mask) if not isinstance(e, int)})
    while pending:
        e = pending.pop()
        yield e
        pending += [part for atom in expr.atoms(e) if isinstance(atom, expr.Atom) for part in (atom.a, atom.b)]
