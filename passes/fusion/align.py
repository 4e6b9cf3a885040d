"""Finds which loops of two kernels are the same loop.

Two accesses to one tensor walk it with strides and extents. Splitting axes until those agree, and naming each pair as
one axis, makes the accesses identical. It is only ever a renaming, so it cannot change what either kernel computes.

    i0: 4096 x stride 1      j0: 32 x stride 128, j1: 128 x stride 1      ->      i0 = 128*j0 + j1
"""

from __future__ import annotations

from dataclasses import dataclass, field

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.passes.nest.nest import Nest, whole_axes


@dataclass
class Alignment:
    """`maps[side]` gives each axis of that side's nest in terms of the axes in `extents`."""

    extents: dict[str, Size] = field(default_factory=dict)
    maps: tuple[dict[str, Size], dict[str, Size]] = field(default_factory=lambda: ({}, {}))
    # The sides that use an axis, and those that must stay whole.
    sides: dict[str, frozenset[int]] = field(default_factory=dict)
    whole: set[str] = field(default_factory=set)

    @staticmethod
    def apart(first: Nest, second: Nest) -> Alignment:
        alignment = Alignment()
        for side, nest in enumerate((first, second)):
            unsplit = whole_axes(nest.nodes())
            for name, extent in nest.axes.items():
                new = alignment._axis(extent, frozenset([side]))
                alignment.maps[side][name] = expr.symbol(new)
                if name in unsplit:
                    alignment.whole.add(new)
        return alignment

    def _axis(self, extent: Size, sides: frozenset[int]) -> str:
        name = f"j{len(self.sides)}"
        self.extents[name], self.sides[name] = extent, sides
        return name

    def _rewrite(self, name: str, value: Size) -> None:
        del self.extents[name]
        for names in self.maps:
            names.update({old: expr.substitute(index, {name: value}) for old, index in names.items()})

    def _strides(self, index: Size, side: int) -> tuple[dict[str, Size], Size] | None:
        rest = expr.substitute(index, self.maps[side])
        strides = {}
        for name in sorted(expr.symbols(rest) & self.extents.keys()):
            strides[name], rest = expr.factor_out(rest, name)
        linear = all(expr.symbols(part).isdisjoint(self.extents) for part in (rest, *strides.values()))
        return (strides, rest) if linear else None

    def joined(self, first: Size, second: Size) -> Alignment | None:
        """An alignment that extends this one and makes two indices equal, if there is one."""
        new = Alignment(dict(self.extents), (dict(self.maps[0]), dict(self.maps[1])), dict(self.sides), set(self.whole))
        while True:
            left, right = new._strides(first, 0), new._strides(second, 1)
            if left is None or right is None or left[1] != right[1]:
                return None
            if left == right:
                return new
            pairs = (
                (a, b)
                for a, a_stride in left[0].items()
                for b, b_stride in right[0].items()
                if a_stride == b_stride and new.sides[a] == {0} and new.sides[b] == {1}
            )
            pair = next(pairs, None)
            if pair is None or not (new._absorb(*pair) or new._absorb(*pair[::-1])):
                return None

    def _absorb(self, large: str, small: str) -> bool:
        """Make `small` the fastest part of `large`, if its extent divides the other's."""
        times = expr.exact_quotient(self.extents[large], self.extents[small])
        if times is None or times == 0 or (times != 1 and large in self.whole):
            return False
        above = 0 if times == 1 else expr.symbol(self._axis(times, self.sides[large]))
        self.sides[small] = frozenset([0, 1])
        if large in self.whole:
            self.whole.add(small)
        self._rewrite(large, above * self.extents[small] + expr.symbol(small))
        return True
