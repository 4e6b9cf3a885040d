"""Judges a mask a square block at a time, from the least and the greatest of what it compares there.

`document[i] == document[j]` then takes a 4096th of the work, and says whether a block may or must show its scores.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.algebra.facts import Facts
from braze.dialects.graph import Value
from braze.dialects.ops.elementwise import COMPARISONS
from braze.dialects.ops.tensor import coordinates
from braze.dialects.types import DType
from braze.passes.masks.planes import MOST_DEPTH, Index, number, operands_at
from braze.passes.masks.writer import TensorWriter
from braze.passes.nest.listing import BLOCK

# The sum of two 64-bit integers of less than this size does not wrap.
SAFE = 1 << 62


class Interval(NamedTuple):
    """For a condition: whether it must hold, and whether it may."""

    least: Value
    most: Value
    # Whether it follows from a table with an entry for each block, as the lists of a `BlockMask` give.
    is_tabled: bool = False


class Blocks:
    """Over a tensor of `shape`, whose last two dimensions are cut. `varying` says along which values vary."""

    def __init__(self, writer: TensorWriter, varying: Mapping[Value, set[int]], shape: tuple[Size, ...]) -> None:
        self.w, self.varying = writer, varying
        self.shape = (*shape[:-2], *(expr.ceil_divide(size, BLOCK) for size in shape[-2:]))
        self.index = coordinates(len(shape))
        self.lengths = dict(zip(map(str, self.index[-2:]), shape[-2:], strict=True))
        self.facts = Facts(writer.symbols)
        for at, size in enumerate((*self.shape, BLOCK, BLOCK)):
            self.facts.add_index(f"d{at}", size)

    def _at(self, e: Size, inside: Mapping[str, Size], clamps: bool = True) -> Size:
        places = {name: BLOCK * expr.symbol(name) + at for name, at in inside.items()}
        if clamps:
            places = {name: expr.minimum(at, self.lengths[name] - 1) for name, at in places.items()}
        return self.facts.simplify(expr.substitute(e, places))

    def _is_steady(self, index: Index, name: str) -> bool:
        """Whether it is the same all along one side of a block."""
        inside = f"d{len(self.shape)}"
        return all(inside not in expr.symbols(self._at(e, {name: expr.symbol(inside)}, False)) for e in index)

    def _elements(self, value: Value, index: Index, moving: list[str]) -> tuple[Value, tuple[Size, ...]]:
        """With one more dimension for each `moving` side of a block, and the shape without those."""
        names, rank = frozenset().union(*map(expr.symbols, index)), len(self.shape)
        shape = tuple(size if str(at) in names else 1 for at, size in zip(self.index, self.shape, strict=True))
        inside = dict.fromkeys(self.lengths, 0) | dict(zip(moving, coordinates(rank + 2)[rank:], strict=False))
        index = tuple(self._at(e, inside) for e in index)
        return self.w.add("view", [value], (*shape, *[BLOCK] * len(moving)), value.dtype, index=index), shape

    def read(self, value: Value, index: Index) -> Interval:
        moving = [name for name in self.lengths if not self._is_steady(index, name)]
        blocks, shape = self._elements(value, index, moving)
        if not moving:
            return Interval(blocks, blocks, shape[-2:] != (1, 1))
        return Interval(self.w.table("min", blocks, shape), self.w.table("max", blocks, shape))

    def total(self, value: Value, index: Index) -> Value:
        """The sum of each block's elements. A block that the end cuts short repeats its last ones."""
        blocks, shape = self._elements(value, index, list(self.lengths))
        return self.w.table("sum", blocks, shape)

    def _affine(self, e: Size) -> Interval | None:
        rest, corners = e, {}
        for name in self.lengths:
            slope, rest = expr.factor_out(rest, name)
            if not isinstance(slope, int):
                return None
            corners[name] = (BLOCK - 1, 0) if slope < 0 else (0, BLOCK - 1)
        if not expr.symbols(rest).isdisjoint(self.lengths):
            return None
        least, most = (self._at(e, {name: ends[at] for name, ends in corners.items()}) for at in (0, 1))
        return Interval(self.w.positions(least, self.shape), self.w.positions(most, self.shape))

    def _compared(self, name: str, found: list[Interval]) -> Interval:
        w, (left, right), is_tabled = self.w, found, any(each.is_tabled for each in found)
        if name in ("lt", "le"):
            return Interval(w(name, left.most, right.least), w(name, left.least, right.most), is_tabled)
        if name in ("gt", "ge"):
            return Interval(w(name, left.least, right.most), w(name, left.most, right.least), is_tabled)
        equal = self.logic("and", [self._compared(side, found) for side in ("le", "ge")])
        return equal if name == "eq" else self.logic("not", [equal])

    def _computed(self, name: str, found: list[Interval]) -> Interval:
        """Of 64-bit integers. Where one may wrap, it may be anything."""
        w, (first, *_, last) = self.w, found * 2
        if name == "abs":
            least = w("max", w("max", first.least, w("neg", first.most)), 0)
            most = w("max", first.most, w("neg", first.least))
        else:
            least, most = map(functools.partial(w, name), first[:2], last[:2][:: -1 if name == "sub" else 1])
        tests = (w("or", w("le", each.least, -SAFE), w("ge", each.most, SAFE)) for each in found)
        wraps = functools.reduce(functools.partial(w, "or"), tests)
        return Interval(w("select", wraps, -2 * SAFE, least), w("select", wraps, 2 * SAFE - 1, most))

    def interval(self, value: Value, index: Index, depth: int = MOST_DEPTH) -> Interval | None:
        """None if that would take each element of a block."""
        if value not in self.varying or value.dtype.is_float or not hasattr(value.type, "shape") or not depth:
            return None
        if (e := number(value, index, depth)) is not None and (affine := self._affine(e)):
            return affine
        own = tuple(e if dim - len(index) in self.varying[value] else 0 for dim, e in enumerate(index))
        steady = sum(self._is_steady(own, name) for name in self.lengths)
        # A row of flags is judged exactly by reading it, but it may come from a table.
        is_leaf = steady == 2 or (steady == 1 and value.dtype is not DType.BOOL)
        found = None if is_leaf else self._from_operands(value, index, depth)
        return self.read(value, own) if steady and not (found and found.is_tabled) else found

    def _from_operands(self, value: Value, index: Index, depth: int) -> Interval | None:
        name, operands = operands_at(value, index)
        if name == "view" or (name == "convert" and operands[0][0].dtype is value.dtype):
            return self.interval(*operands[0], depth - 1)
        is_logic = name in ("and", "or", "not", "select") and value.dtype is DType.BOOL
        if not (name in COMPARISONS or is_logic or (name in ("add", "sub", "abs") and value.dtype is DType.I64)):
            return None
        found = [self.interval(*operand, depth - 1) for operand in operands]
        if None in found and not (is_logic and any(each and each.is_tabled for each in found)):
            return None
        # A table says enough by itself.
        known = [each or Interval(self.w.constant(0, DType.BOOL), self.w.constant(1, DType.BOOL)) for each in found]
        return (self.logic if is_logic else self._compared if name in COMPARISONS else self._computed)(name, known)

    def logic(self, name: str, found: list[Interval]) -> Interval:
        first, *others = found
        if name == "not":
            return first._replace(least=self.w("not", first.most), most=self.w("not", first.least))
        if name == "select":
            sides = [self.logic("and", pair) for pair in (found[:2], [self.logic("not", [first]), found[2]])]
            return self.logic("or", sides)
        for other in others:
            least, most = (self.w(name, *sides) for sides in zip(first[:2], other[:2], strict=True))
            first = Interval(least, most, first.is_tabled or other.is_tabled)
        return first
