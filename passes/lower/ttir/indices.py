"""Integer expressions in TTIR, in a shape from which Triton can tell that accesses are contiguous and aligned."""

import functools
from collections import defaultdict
from collections.abc import Iterable

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Atom, Size
from braze.dialects.algebra.facts import Facts
from braze.dialects.graph import Raw
from braze.dialects.mlir.lowered import ALIGNMENT
from braze.dialects.types import DType
from braze.passes.lower.common.tiles import Tile
from braze.passes.lower.ttir.arithmetic import GpuArithmetic
from braze.passes.lower.ttir.tiles import Tiles


def alignment(divisor: int) -> int:
    """The part of a divisor that Triton can use."""
    return min(divisor & -divisor, ALIGNMENT) if divisor else ALIGNMENT


class Indices:
    """`variables` has the tile of each symbol, lane, counter and checked index, all of type `dtype`."""

    def __init__(self, tiles: Tiles, facts: Facts, dtype: DType, variables: dict[str, Tile]) -> None:
        self.facts, self.dtype, self.variables = facts, dtype, variables
        self._tiles, self._ops = tiles, GpuArithmetic(tiles)

    def _groups(self, e: Size) -> list[Size]:
        """The terms, summed by the lanes that they vary along. The scalar part is first."""
        groups: dict[frozenset[str], expr.Terms] = defaultdict(dict, {frozenset(): {}})
        for monomial, scale in expr.terms_of(e).items():
            names = expr.symbols(expr.from_terms({monomial: 1}))
            groups[frozenset().union(*(self.variables[name].lanes for name in names))][monomial] = scale
        # In the tile's order, so that Triton finds two loads equal whose lanes differ only in name.
        places = {lanes: (len(lanes), sorted(map(self._tiles.order.index, lanes))) for lanes in groups}
        return [expr.from_terms(groups[lanes]) for lanes in sorted(groups, key=places.__getitem__)]

    def _fold(self, op: str, tiles: Iterable[Tile]) -> Tile:
        """Combine scalars before tiles, and what a loop does not change before what it does."""
        depths = self._tiles.scopes.depths
        ordered = sorted(tiles, key=lambda tile: (len(tile.lanes), depths.get(tile.value, 0)))
        return functools.reduce(lambda a, b: self._ops.apply(op, a, b), ordered)

    def value(self, e: Size) -> Tile:
        if isinstance(e, int):
            return self._ops.constant(e, self.dtype)
        scalar, *varying = self._groups(e)
        parts = [self._scalar(scalar)] if scalar else []
        for group in varying:
            # Each stride is one scalar, so that what is known of it can be said.
            strides: dict[expr.Monomial, Size] = defaultdict(int)
            for monomial, scale in sorted(expr.terms_of(group).items()):
                moving = tuple(atom for atom in monomial if self._atom(atom).lanes)
                strides[moving] += expr.from_terms({tuple(atom for atom in monomial if atom not in moving): scale})
            for moving, stride in strides.items():
                parts.append(
                    self._fold("mul", [*map(self._atom, moving), *([self._scalar(stride)] if stride != 1 else [])])
                )
        return self._fold("add", parts)

    def _scalar(self, e: Size) -> Tile:
        terms = []
        for monomial, scale in sorted(expr.terms_of(e).items()):
            constant = [self._ops.constant(scale, self.dtype)] if scale != 1 or not monomial else []
            terms.append(self._fold("mul", [*map(self._atom, monomial), *constant]))
        tile = self._fold("add", terms)
        known = alignment(self.facts.divisor(e))
        # An argument carries its own claim, and Triton sees a constant's.
        if known > 1 and tile.value.op and tile.value.op.name.startswith("arith.") and not isinstance(e, int):
            tile.value.op.attrs["tt.divisibility"] = Raw(f"dense<{known}> : tensor<1xi32>")
        return tile

    def _atom(self, atom: str) -> Tile:
        if not isinstance(atom, Atom):
            return self.variables[atom]
        ops, a, b = self._ops, self.value(atom.a), self.value(atom.b)
        if atom.op in ("min", "max"):
            return ops.apply(atom.op, a, b)
        if self.facts.nonnegative(atom.a) and self.facts.nonnegative(atom.b):
            return self._tiles.each("arith.divui" if atom.op == "//" else "arith.remui", a, b)
        zero, rest = ops.constant(0, self.dtype), ops.divide("rem", a, b)
        low = ops.apply("and", ops.apply("ne", rest, zero), ops.apply("lt", ops.apply("xor", rest, b), zero))
        if atom.op == "%":
            return ops.apply("select", low, ops.apply("add", rest, b), rest)
        return ops.apply("sub", ops.divide("truncdiv", a, b), ops.convert(low, self.dtype))

    def holds(self, mask: Iterable[Size]) -> Tile | None:
        """Each term is `tile < scalar` or `tile >= scalar`: the forms in which Triton finds runs of equal answers."""
        tests = []
        for term in mask:
            scalar, *varying = self._groups(term)
            moving = expr.total(varying)
            if all(scale < 0 for scale in expr.terms_of(moving).values()):
                tests.append(self._ops.apply("lt", self.value(-moving), self.value(scalar + 1)))
            else:
                tests.append(self._ops.apply("ge", self.value(moving), self.value(-scalar)))
        return self._fold("and", tests) if tests else None
