"""Chooses the tensors that get a kernel of their own. Every other one is computed where it is used.

This is a first cut, made without looking at indices. A stored tensor whose readers all merge with its producer loses
its buffer again, so storing is the safe choice wherever there is doubt.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping
from dataclasses import dataclass

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.algebra.facts import Facts, Symbol
from braze.dialects.graph import Module, Op, Value
from braze.dialects.ops.elementwise import BRANCHING, COMPARISONS, ELEMENTWISE, LIBM_BINARY, LIBM_UNARY
from braze.dialects.ops.tensor import CONTRACT, KNOWN, contract_sizes, coordinates, insert_steps
from braze.dialects.reducers import reducer_of
from braze.dialects.types import TensorType, contiguous_strides
from braze.passes.typical import hint

COMPUTED = {
    f"braze.{name}"
    for name in (*ELEMENTWISE, "constant", "iota", "view", "insert", "reduce", "scan", "gather", "scatter", "random")
} | {CONTRACT}

# A value that is read at more places of one kernel than this is stored, or stencils would grow exponentially.
MOST_READS = 4
# Past this many ops a kernel saves no more traffic worth the time that it takes to compile.
MOST_OPS = 256
# A compiler's time grows with the square of the calls of maths functions in a kernel: 240 sines took Triton 40 times as
# long as 24. This many, where one with branches counts twice, take longer to run than a trip through memory.
MOST_CALLS = 32
# Each reshape or reflection on the way to a read can multiply the length of its index, which this bounds.
MOST_MENTIONS = 16
# A longer concatenation costs more in masks than in one trip through memory.
MOST_PIECES = 4
# It also grows with the square of a kernel's stores and loops. So a concatenation takes a kernel for each so many
# pieces, where a piece of a symbolic shape that the kernel does not have yet counts as several.
MOST_STORES = 128
SYMBOLIC_STORES = 16
# A shared value is recomputed if that reads little more than loading it would, and takes few instructions.
CHEAP_READS = 1.25
CHEAP_INSTRUCTIONS = 12
RANDOM_INSTRUCTIONS = 30
# A value with this many times the elements of all that it is made from is never worth storing.
EXPANSION = 2
# A table beside a product's weights has an element for at least this many of theirs.
TABLE_SHARE = 16
# The depth, and the rows or columns, of a tiny matrix product.
MOST_TINY = 4

_CALLS = {name: 1 + (name in BRANCHING) for name in (*LIBM_UNARY, *LIBM_BINARY, "rem")}


def maths_calls(names: Iterable[str]) -> int:
    """How much the ops of these names count towards `MOST_CALLS`."""
    return sum(_CALLS.get(name.removeprefix("braze."), 0) for name in names)


def is_computed(value: Value) -> bool:
    return value.op is not None and value.op.name in COMPUTED


def is_alias(op: Op | None) -> bool:
    return op is not None and op.name == "braze.view" and "offset" in op.attrs


def is_tiny(product: Op) -> bool:
    """Whether a matrix product is an ordinary short sum, for each element of its operands."""
    _, rows, columns, depth = (isinstance(size, int) and size <= MOST_TINY for size in contract_sizes(product))
    return depth and (rows or columns) and not product.attrs.get("fixed")


def copied_from(value: Value) -> list[Value]:
    """The value and the views and copies that it comes through, with what they begin from last."""
    chain = [value]
    while (op := chain[-1].op) and op.name in ("braze.view", "braze.convert") and op.operands[0].dtype is value.dtype:
        chain.append(op.operands[0])
    return chain


def _condition(known: Op) -> list[Value]:
    """Its condition, and all that this is computed from elementwise."""
    found = known.operands[:1]
    for op in (value.op for value in found):
        found += op.operands if op and op.name.removeprefix("braze.") in ELEMENTWISE else ()
    return found


def base_of(value: Value) -> Value:
    while value.op is not None and is_alias(value.op):
        value = value.op.operands[0]
    return value


@dataclass(frozen=True)
class _Recipe:
    """What computing a value takes, given the choices made before it."""

    ops: frozenset[Op] = frozenset()
    reads: frozenset[Value] = frozenset()
    # At most how many times one of its coordinates is spelled out in the index of a read.
    mentions: int = 1
    # The same, without the reshapes that came last. Any number of those make one.
    unreshaped: int = 1

    @staticmethod
    def of(op: Op, parts: list["_Recipe"], symbols: Mapping[str, Symbol]) -> "_Recipe":
        ops = frozenset([op]).union(*(part.ops for part in parts))
        mentions = max((part.mentions for part in parts), default=1)
        unreshaped = max((part.unreshaped for part in parts), default=1)
        # An alias of a stored tensor is read by its own strides.
        if "index" in op.attrs and not all(map(is_alias, ops)):
            own = _mentions(op.attrs["index"])
            if mentions * own > unreshaped and _is_reshape(op, symbols):
                mentions = max(mentions, unreshaped * own)
            else:
                mentions = unreshaped = mentions * own
        return _Recipe(ops, frozenset().union(*(part.reads for part in parts)), mentions, unreshaped)


def _is_reshape(op: Op, symbols: Mapping[str, Symbol]) -> bool:
    """Judged by three elements, at typical sizes. A wrong answer changes only what is stored."""
    if op.name != "braze.view":
        return False
    old, new = ([hint(size, symbols) for size in value.tensor.shape] for value in (op.operands[0], op.result))
    source = expr.dot(op.attrs["index"], contiguous_strides(old))
    gap = source - expr.dot(coordinates(len(new)), contiguous_strides(new))
    points = ({f"d{dim}": size * fifths // 5 for dim, size in enumerate(new)} for fifths in (1, 3, 4))
    gaps = (expr.substitute(gap, at) for at in points)
    return math.prod(old) == math.prod(new) > 0 and not any(hint(each * each, symbols) for each in gaps)


def _mentions(indices: Iterable[Size]) -> int:
    """How often the most used coordinate appears."""
    counts, pending = Counter[str](), list(indices)
    while pending:
        for atom in expr.atoms(pending.pop()):
            if isinstance(atom, expr.Atom):
                pending += atom.a, atom.b
            elif atom.startswith("d"):
                counts[atom] += 1
    return max(counts.values(), default=1)


class Storage:
    """`stored` are the values that kernels write, and `views` the aliases of them that the graph must keep.

    A matrix product's operands and result are stored, as the library needs them, unless it is tiny or they are
    among `unstored`. A product that has such a value is generated, and so needs no copy of its other operands.
    """

    def __init__(self, module: Module, unstored: Container[Value]) -> None:
        self._symbols = module.symbols
        self._facts = Facts(module.symbols)
        self._users: dict[Value, list[Op]] = defaultdict(list)
        ops = module.main.ops
        for op in ops:
            for operand in op.operands:
                self._users[operand].append(op)
        self.stored: set[Value] = set()
        self.views: set[Value] = set()
        # Where a long chain of inserts passes from one kernel to the next.
        self._cuts: set[Value] = set()
        self.unstored, self._read_through = unstored, set[Value]()
        self._largest = max(map(self._elements, [*module.main.args, *module.main.returned]), default=0)
        for op in ops:
            if op.name not in COMPUTED:
                for operand in op.operands:
                    self._require(operand)
            elif op.name == CONTRACT:
                needed = op.results if is_tiny(op) else (*op.operands, op.result)
                is_generated = "fixed" in op.attrs or any(value in unstored for value in (*op.operands, op.result))
                for value in (value for value in needed if value not in unstored):
                    *copies, source = copied_from(value) if is_generated else [base_of(value)]
                    self._read_through.update(copies)
                    self.stored.update(filter(is_computed, [source]))
                if not is_tiny(op):
                    self.stored.update(self._unpacked_tables(max(op.operands[:2], key=self._elements)))
            elif op.name == KNOWN:
                self.stored.update(value for value in _condition(op) if value.op and value.op.name == "braze.reduce")
                self._read_through.update(_condition(op))
            elif op.name in ("braze.scatter", "braze.scan") or op.attrs.get("stored"):
                self._require(op.result)
                if op.name == "braze.scatter":
                    self._require(op.operands[0])
        for op in ops:
            if op.name == "braze.insert" and self._ends_chain(op) and len(chain := self.pieces(op)[1]) > MOST_PIECES:
                self._require(op.result)
                self._cut(chain)
            elif op.name == "braze.assign":
                self._require_updates(*op.operands)
        self._choose(ops, self._shared(ops))
        self._order_compared(ops)

    def _unpacked_tables(self, weights: Value) -> list[Value]:
        """Such as packed zero points. Unpacked in place, they would split an axis that the weights have whole."""
        size, found, tables = self._elements(weights), [weights], []
        for op in (value.op for value in found if is_computed(value) and value not in self.unstored):
            assert op is not None
            if op.name in (CONTRACT, "braze.reduce") or len(found) > MOST_OPS:
                continue
            source = base_of(op.operands[0]) if op.name == "braze.view" else None
            merges = source and is_computed(source) and _mentions(op.attrs["index"]) > 1
            if source and merges and TABLE_SHARE * self._elements(source) <= size:
                tables.append(source)
            else:
                found += (operand for operand in op.operands if operand not in found)
        return tables

    def _cut(self, chain: list[Op]) -> None:
        """Each kernel after the first writes its pieces into the result of the one before."""
        stores, shapes = 0, set[tuple[Size, ...]]()
        for insert in chain[:-1]:
            shape = insert.operands[1].tensor.shape
            stores += 1 if shape in shapes or all(isinstance(size, int) for size in shape) else SYMBOLIC_STORES
            shapes.add(shape)
            if stores >= MOST_STORES:
                self._cuts.add(insert.result)
                self._require(insert.result)
                stores, shapes = 0, set()

    def _require_updates(self, input: Value, value: Value) -> None:
        """Store each step of a series of partial writes to an input, so that none rewrites the whole of it."""
        steps = []
        while value.op is not None and value.op.name in ("braze.insert", "braze.scatter"):
            steps.append(value)
            value = self.pieces(value.op)[0] if value.op.name == "braze.insert" else value.op.operands[0]
        if value is input:
            self.stored.update(steps)

    def _require(self, value: Value) -> None:
        while value.op is not None and is_alias(value.op):
            self.views.add(value)
            value = value.op.operands[0]
        if is_computed(value):
            self.stored.add(value)

    def _ends_chain(self, op: Op) -> bool:
        users = self._users[op.result]
        goes_on = len(users) == 1 and users[0].name == "braze.insert" and users[0].operands[1] is not op.result
        return not goes_on or op.result in self._cuts

    def pieces(self, op: Op) -> tuple[Value, list[Op]]:
        """The base of a chain of inserts that ends at `op`, and those inserts. No two of them overlap."""
        chain = [op]
        # Those along which each piece so far comes before the next.
        dims = list(range(len(op.attrs["starts"])))
        while (before := chain[-1].operands[0].op) and before.name == "braze.insert" and not self._ends_chain(before):
            dims = [dim for dim in dims if self._precedes(before, chain[-1], dim) and self._precedes(before, op, dim)]
            if not dims:
                break
            chain.append(before)
        return chain[-1].operands[0], chain[::-1]

    def _precedes(self, first: Op, second: Op, dim: int) -> bool:
        last = first.attrs["starts"][dim] + insert_steps(first)[dim] * (first.operands[1].tensor.shape[dim] - 1)
        return self._facts.nonnegative(second.attrs["starts"][dim] - last - 1)

    def _shared(self, ops: list[Op]) -> dict[Value, bool]:
        """Values that several kernels need, or that one reads at many indices (mapped to True)."""
        # A route is a kernel and the views on the way from it.
        routes: dict[Value, set[tuple[Value, Hashable]]] = defaultdict(set)
        shared = {}
        for op in reversed(ops):
            if op.name not in COMPUTED:
                continue
            value = op.result
            own = routes.pop(value, set())
            if op.name != "braze.view" and own:
                kernels = {kernel for kernel, _ in own}
                if len(kernels) > 1 or len(own) > MOST_READS:
                    shared[value] = len(own) > MOST_READS * len(kernels)
            if value in shared or op.name == "braze.reduce" or (value in self.stored and op.name != "braze.view"):
                own = {(value, None)}
            elif value in self.stored:
                own.add((value, None))
            for at, operand in enumerate(op.operands):
                moved = op.name == "braze.view" or (op.name, at) in (("braze.gather", 0), ("braze.insert", 1))
                routes[operand] |= {(kernel, hash((path, op))) for kernel, path in own} if moved else own
        return shared

    def _elements(self, value: Value) -> int:
        if not isinstance(value.type, TensorType):
            return 0
        return min(hint(value.type.numel, self._symbols), hint(value.type.span, self._symbols))

    def _bytes(self, value: Value) -> int:
        return self._elements(value) * value.dtype.itemsize

    def _choose(self, ops: list[Op], shared: dict[Value, bool]) -> None:
        recipes: dict[Value, _Recipe] = {}
        for op in (op for op in ops if op.name in COMPUTED):
            value = op.result
            if op.name == "braze.scatter" or (op.name == "braze.insert" and self.updates_in_place(op.operands[0], op)):
                # An update that reads the old contents finishes reading first, unless merging proves that needless.
                for operand in op.operands[1:]:
                    if operand in recipes and op.operands[0] in recipes[operand].reads and not is_alias(operand.op):
                        self.stored.add(operand)
                        del recipes[operand]
            parts = [recipes.get(operand, _Recipe(reads=frozenset([operand]))) for operand in op.operands]
            recipe = _Recipe.of(op, parts, self._symbols)
            inside_chain = op.name == "braze.insert" and not self._ends_chain(op)
            doubtful = (value in shared or op.name == "braze.reduce") and not inside_chain
            doubtful &= value not in self._read_through and value not in self.unstored
            long = (len(recipe.ops) > MOST_OPS or recipe.mentions >= MOST_MENTIONS) and not is_alias(op)
            if (
                long
                or self._calls_too_much(op, recipe)
                or (doubtful and self._worth_storing(op, recipe, shared.get(value, False)))
            ):
                self.stored.add(value)
            if value not in self.stored:
                recipes[value] = recipe

    def _calls_too_much(self, op: Op, recipe: _Recipe) -> bool:
        """A quicker compile is not worth storing a value that dwarfs the graph's own tensors."""
        many = maths_calls([op.name]) and maths_calls(step.name for step in recipe.ops) >= MOST_CALLS
        return bool(many) and self._elements(op.result) <= EXPANSION * self._largest

    def _order_compared(self, ops: list[Op]) -> None:
        """Several kernels may compute a sum that is not stored. In `d == d.amin()` they must agree to the bit, and so
        they must in `d - d.amax()`: in a softmax of scores near 1e7, the last bit of an f32 is a factor of e.
        """
        extremes, compared = set[Value](), set[Value]()
        for op in (op for op in ops if op.name in COMPUTED):
            is_reduction = op.name == "braze.reduce"
            if op.attrs["kind"] in ("max", "min") if is_reduction else extremes.intersection(op.operands):
                extremes.add(op.result)
        for op in reversed(ops):
            inlined = op.name in COMPUTED and op.result in compared and op.result not in self.stored
            shifts = op.name == "braze.sub" and op.result in extremes
            if inlined or shifts or op.name.removeprefix("braze.") in COMPARISONS:
                compared.update(op.operands)
            if inlined and op.name == "braze.reduce" and reducer_of(op.attrs).rounds and op.result.dtype.is_float:
                op.attrs["ordered"] = True

    def _worth_storing(self, op: Op, recipe: _Recipe, read_often: bool) -> bool:
        if read_often:
            return bool(recipe.reads)
        size, reads = self._bytes(op.result), sum(map(self._bytes, recipe.reads))
        random = any(step.name == "braze.random" for step in recipe.ops)
        sources = sum(map(self._elements, recipe.reads))
        expands = size // op.result.dtype.itemsize >= EXPANSION * sources
        if expands and not random and (reads or op.name != "braze.reduce"):
            return False
        steps = (ELEMENTWISE.get(step.name.removeprefix("braze.")) for step in recipe.ops)
        instructions = sum(step.cost for step in steps if step) + RANDOM_INSTRUCTIONS * random
        reduces = any(step.name == "braze.reduce" for step in recipe.ops)
        return reduces or reads > CHEAP_READS * size or instructions > CHEAP_INSTRUCTIONS

    def updates_in_place(self, base: Value, op: Op) -> bool:
        """Whether `op` should touch only its piece of `base`, rather than rewrite the whole tensor."""
        if base.type != op.result.type or (base.op is not None and base.op.name == "braze.empty"):
            return False
        if base.op is None:
            return any(user.name == "braze.assign" and user.operands[0] is base for user in self._users[base])
        return base in self.stored or not is_computed(base)
