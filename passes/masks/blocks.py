"""Judges a computed mask a block at a time, from the least and the greatest of what it compares there.

`document[i] == document[j]` then takes a 64th of the work, and says whether a block may or must show its scores.
"""

from collections.abc import Mapping

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.algebra.facts import Facts
from braze.dialects.graph import Value
from braze.dialects.ops.elementwise import COMPARISONS
from braze.dialects.ops.tensor import coordinates
from braze.dialects.types import DType
from braze.passes.masks.planes import MOST_DEPTH, Index, number, operands_at
from braze.passes.masks.writer import TensorWriter

BLOCK = 64

# The least and the greatest value. For a condition: whether it must hold, and whether it may.
Interval = tuple[Value, Value]


class Blocks:
    """Over a tensor of `shape`, whose dimension `dim` is cut. `varying` has the dimensions along which values vary."""

    def __init__(
        self, writer: TensorWriter, varying: Mapping[Value, set[int]], shape: tuple[Size, ...], dim: int
    ) -> None:
        self.w, self.varying, self.length = writer, varying, shape[dim]
        self.shape = tuple(expr.ceil_divide(n, BLOCK) if at - len(shape) == dim else n for at, n in enumerate(shape))
        *self.index, self.inside = coordinates(len(shape) + 1)
        self.cut, self.other = str(self.index[dim]), str(self.index[-3 - dim])
        self.facts = Facts(writer.symbols)
        for at, size in enumerate((*self.shape, BLOCK)):
            self.facts.add_index(f"d{at}", size)

    def _at(self, e: Size, inside: Size) -> Size:
        position = expr.minimum(BLOCK * expr.symbol(self.cut) + inside, self.length - 1)
        return self.facts.simplify(expr.substitute(e, {self.cut: position}))

    def _leaf(self, value: Value, index: Index, names: frozenset[str]) -> Interval:
        shape = tuple(size if str(at) in names else 1 for at, size in zip(self.index, self.shape, strict=True))
        index = tuple(
            self._at(e, self.inside) if dim - len(index) in self.varying[value] else 0 for dim, e in enumerate(index)
        )
        if self.cut not in names:
            return (whole := self.w.add("view", [value], shape, value.dtype, index=index)), whole
        blocks = self.w.add("view", [value], (*shape, BLOCK), value.dtype, index=index)
        least, most = (
            self.w.add("reduce", [blocks], shape, value.dtype, kind=k, dims=(len(shape),)) for k in ("min", "max")
        )
        return least, most

    def _compared(self, name: str, left: Interval, right: Interval) -> Interval:
        w = self.w
        if name in ("lt", "le"):
            return w(name, left[1], right[0]), w(name, left[0], right[1])
        if name in ("gt", "ge"):
            return w(name, left[0], right[1]), w(name, left[1], right[0])
        below, above = (self._compared(side, left, right) for side in ("le", "ge"))
        must, may = (w("and", a, b) for a, b in zip(below, above, strict=True))
        return (must, may) if name == "eq" else (w("not", may), w("not", must))

    def interval(self, value: Value, index: Index, depth: int = MOST_DEPTH) -> Interval | None:
        if value not in self.varying or value.dtype.is_float or not hasattr(value.type, "shape") or not depth:
            return None
        if (e := number(value, index, depth)) is not None:
            slope, rest = expr.factor_out(e, self.cut)
            if isinstance(slope, int) and self.cut not in expr.symbols(rest):
                least, most = (
                    self.w.positions(self._at(e, at), self.shape) for at in (0, BLOCK - 1)[:: -1 if slope < 0 else 1]
                )
                return least, most
        names = frozenset().union(*(expr.symbols(index[dim]) for dim in self.varying[value]))
        if not {self.cut, self.other} <= names:
            return self._leaf(value, index, names)
        name, operands = operands_at(value, index)
        is_logic = name in ("and", "or", "not", "select") and value.dtype is DType.BOOL
        if not (name in ("view", *COMPARISONS) or is_logic):
            return None
        found = [own for operand in operands if (own := self.interval(*operand, depth - 1))]
        if len(found) < len(operands):
            return None
        if name in COMPARISONS:
            return self._compared(name, *found)
        return found[0] if name == "view" else self._logic(name, found)

    def _logic(self, name: str, found: list[Interval]) -> Interval:
        if name == "not":
            return self.w("not", found[0][1]), self.w("not", found[0][0])
        if name == "select":
            sides = [self._logic("and", pair) for pair in (found[:2], [self._logic("not", found[:1]), found[2]])]
            return self._logic("or", sides)
        must, may = (self.w(name, *sides) for sides in zip(*found, strict=True))
        return must, may
