"""Writes the ops that reduce a chain of masks to what each row shows, or each column.

Three ways are tried, the cheapest first: solving inequalities, judging blocks, and reading every element. The first
gives a stretch, and so does a mask of one row or column. Otherwise the blocks are listed, so that gaps are skipped too.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.algebra.facts import Facts
from braze.dialects.graph import Value
from braze.dialects.ops.tensor import coordinates
from braze.dialects.reducers.stretch import BITS, CHANGED, HIDDEN, STRETCH, UNTOUCHED
from braze.dialects.types import DType
from braze.passes.fusion.storage import copied_from
from braze.passes.masks.blocks import Blocks
from braze.passes.masks.chains import Chain
from braze.passes.masks.planes import planes, stretch_of
from braze.passes.masks.sites import MaskSite
from braze.passes.masks.writer import TensorWriter
from braze.passes.nest.listing import BLOCK, BLOCK_SHIFT, WORD

# So many keys round a query's own are tried, to prove that its row shows something.
NEAR = 16


class _Shown(NamedTuple):
    """What a mask shows lies from `first` up to `end`, and in the blocks that `words` list."""

    first: Value
    end: Value
    # Where it changes nothing.
    plain: Value
    words: Value | None = None


class Bounds:
    """Along the dimension `dim`, counted from the last."""

    def __init__(self, writer: TensorWriter, varying: Mapping[Value, set[int]], chain: Chain, dim: int) -> None:
        self.w, self.chain, self.dim = writer, chain, dim
        self.shape = chain.sites[0].op.result.tensor.shape
        self.index, self.blocks = coordinates(len(self.shape)), Blocks(writer, varying, self.shape)
        self.effects = list(map(self._effect, chain.sites))
        self.effect = functools.reduce(functools.partial(writer, "min"), self.effects)
        self.is_line = any(all(site.shape[dim] == 1 for site in chain.sites) for dim in (-1, -2))
        self.shown = self._solved() or self._judged() or self._read()

    def _choice(self, condition: Value, *effects: int) -> Value:
        return self.w("select", condition, *(self.w.constant(effect, DType.I32) for effect in effects))

    def _place(self, shape: tuple[Size, ...]) -> tuple[Size, ...]:
        return tuple(0 if size == 1 else at for size, at in zip(shape, self.index, strict=True))

    def _effect(self, site: MaskSite) -> Value:
        w, rank = self.w, len(site.mask.tensor.shape)
        mask = w.add("view", [site.mask], site.shape, site.mask.dtype, index=self._place(site.shape)[-rank:])
        if site.kind in ("shows", "hides"):
            return self._choice(mask, *(UNTOUCHED, HIDDEN)[:: 1 if site.kind == "shows" else -1])
        hides = w("le", mask, self.chain.level) if site.kind == "added" else w("eq", mask, 0)
        return w("select", hides, HIDDEN, self._choice(w("eq", mask, site.kind != "added"), UNTOUCHED, CHANGED))

    def _number(self, value: Size) -> Value:
        return self.w.positions(value, self.shape)

    def _planes(self, least: int, dim: int) -> tuple[Size, Size] | None:
        found = [planes(effect, self.index, lambda x: x >= least) for effect in self.effects]
        if None in found:
            return None
        return stretch_of([plane for own in found for plane in own or ()], str(self.index[dim]), self.shape[dim])

    def _solved(self) -> _Shown | None:
        """If inequalities say it all, and prove that each row of a softmax shows something."""
        shown, untouched = (self._planes(least, self.dim) for least in (CHANGED, UNTOUCHED))
        rows = (
            self._planes(UNTOUCHED if self.chain.is_moderate else CHANGED, self.chain.across)
            if self.chain.across
            else (0, 1)
        )
        facts = Facts(self.w.symbols)
        for at, size in enumerate(self.shape):
            facts.add_index(f"d{at}", size)
        if shown is None or rows is None or not facts.nonnegative(rows[1] - rows[0] - 1):
            return None
        first, end, *plain = (self._number(facts.simplify(bound)) for bound in (*shown, *(untouched or (0, 0))))
        return _Shown(first, end, self._between(*plain))

    def _judged(self) -> _Shown | None:
        """Blocks gain nothing on a mask of one row or column, unless a table has them."""
        found = [own for site in self.chain.sites if (own := site.judged(self.blocks))]
        if len(found) < len(self.chain.sites):
            return None
        (must, may, is_tabled), across = self.blocks.logic("and", found), self.chain.across
        if self.is_line and (across or not is_tabled):
            return None
        if across is None:
            return self._listed(must, may)
        if self.shape[-1] != self.shape[-2]:
            return None
        # Blocks cannot tell whether a softmax's row shows anything. Nearly all show a whole block, or a neighbour.
        has_block = self.w.along("max", self._spread(must, across), across)
        return self._listed(must, self.w("or", may, self.w("not", self.w("or", has_block, self._has_near(across)))))

    def _has_near(self, across: int) -> Value:
        """Whether each row of a block shows something near the diagonal."""
        shape, index = list(self.effect.tensor.shape), list(self._place(self.effect.tensor.shape))
        near = self.index[-3 - across] + self.index[across] - NEAR // 2
        index[across], shape[across] = expr.minimum(expr.maximum(near, 0), self.shape[across] - 1), NEAR
        effect = self.w.add("view", [self.effect], tuple(shape), DType.I32, index=tuple(index))
        rows = self.w.along("max", effect, across)
        return self.w("eq", self.blocks.read(rows, self._place(rows.tensor.shape)).least, UNTOUCHED)

    def _by_block(self, value: Value, words: bool = False) -> Value:
        """At each score, from a value for each block, or for each word of them along the dimension."""
        index = list(self._place(value.tensor.shape))
        for dim in (-1, -2):
            index[dim] //= BLOCK * WORD if words and dim == self.dim else BLOCK
        shape = tuple(size if at != 0 else 1 for size, at in zip(self.shape, index, strict=True))
        return self.w.add("view", [value], shape, value.dtype, index=tuple(index))

    def _spread(self, flags: Value, dim: int) -> Value:
        """With an entry for each block along the dimension."""
        shape = [1] * (len(self.shape) - len(flags.tensor.shape)) + list(flags.tensor.shape)
        index = self._place(tuple(shape))[len(shape) - len(flags.tensor.shape) :]
        shape[dim] = self.blocks.shape[dim]
        return self.w.add("view", [flags], tuple(shape), flags.dtype, index=index)

    def _words(self, flags: Value) -> Value:
        """Bits past the last block repeat its own."""
        w, shape, rank = self.w, list(flags.tensor.shape), len(self.shape)
        count, bit, index = shape[self.dim], coordinates(rank + 1)[-1], list(self._place(flags.tensor.shape))
        shape[self.dim] = expr.ceil_divide(count, WORD)
        index[self.dim] = expr.minimum(WORD * self.index[self.dim] + bit, count - 1)
        flags = w.add("view", [flags], (*shape, WORD), flags.dtype, index=tuple(index))
        bits = w("select", flags, w("shl", 1, w.positions(bit, (*shape, WORD))), 0)
        return self._by_block(w.table("sum", bits, tuple(shape)), words=True)

    def _has_bit(self, words: Value) -> Value:
        w = self.w
        bit = w("and", w("shr", self._number(self.index[self.dim]), BLOCK_SHIFT), WORD - 1)
        return w("ne", w("and", w("shr", words, bit), 1), 0)

    def _listed(self, *flags: Value) -> _Shown:
        """From whether each block must show its scores, and whether it may."""
        must, may = (self._spread(each, self.dim) for each in flags)
        ends = self._ends(self._by_block(self._packed(self._choice(may, UNTOUCHED, HIDDEN), self.dim)))
        first, end = (self.w("mul", bound, BLOCK) for bound in ends)
        return _Shown(first, end, self._has_bit(self._words(must)), self._words(may))

    def _packed(self, effect: Value, dim: int) -> Value:
        return self.w.along(STRETCH.name, effect, dim, DType.I64, stored=True)

    def _ends(self, packed: Value) -> tuple[Value, Value]:
        return self.w("shr", packed, BITS + 1), self.w("and", self.w("shr", packed, 1), (1 << BITS) - 1)

    def _stretch(self, effect: Value, dim: int) -> _Shown:
        w = self.w
        if effect.tensor.shape[dim] == 1:
            zero, length = self._number(0), self._number(self.shape[dim])
            end, plain_end = (w("select", w("ge", effect, least), length, zero) for least in (CHANGED, UNTOUCHED))
            return _Shown(zero, end, self._between(zero, plain_end))
        first, end = self._ends(packed := self._packed(effect, dim))
        return _Shown(first, end, self._between(first, w("select", w("eq", w("and", packed, 1), 1), end, first)))

    def _read(self) -> _Shown:
        """A softmax's row that shows nothing is visited whole. It comes out as NaN, or as the mean of all."""
        w, effect, across, empty = self.w, self.effect, self.chain.across, None
        if across is not None:
            empty = w(
                "lt", w.along("max", effect, across, stored=True), UNTOUCHED if self.chain.is_moderate else CHANGED
            )
        if not self.is_line:
            total = self.blocks.total(effect, self._place(effect.tensor.shape))
            may = w("ne", total, HIDDEN)
            if empty is not None:
                may = w("or", may, self.blocks.read(empty, self._place(empty.tensor.shape)).most)
            return self._listed(w("eq", total, UNTOUCHED * BLOCK * BLOCK), may)
        if empty is None:
            return self._stretch(effect, self.dim)
        if across != self.dim:
            return self._stretch(w("select", empty, CHANGED, effect), self.dim)
        return self._whole_where(empty, self._stretch(effect, across))

    def _whole_where(self, condition: Value, shown: _Shown) -> _Shown:
        first = self.w("select", condition, self._number(0), shown.first)
        end = self.w("select", condition, self._number(self.shape[self.dim]), shown.end)
        return _Shown(first, end, shown.plain, shown.words and self.w("select", condition, -1, shown.words))

    def _greatest(self, operand: Value) -> Value:
        source = copied_from(operand)[-1]
        dims = tuple(range(len(source.tensor.shape)))
        return self.w.add("reduce", [self.w("abs", source)], (), source.dtype.wide, kind="max", dims=dims)

    def _between(self, first: Value, end: Value) -> Value:
        w, position = self.w, self._number(self.index[self.dim])
        return w("and", w("ge", position, first), w("lt", position, end))

    def hidden(self) -> list[Value]:
        w, shown = self.w, self.shown
        if guard := self.chain.guard:
            is_small = w("lt", w("mul", *map(self._greatest, guard.product.operands)), guard.limit)
            shown = self._whole_where(w("not", is_small), shown)
        # A row that shows nothing must not widen the stretch of its neighbours.
        first = w("select", w("eq", shown.end, 0), self._number(self.shape[self.dim]), shown.first)
        inside = [self._between(first, shown.end), *([self._has_bit(shown.words)] if shown.words else [])]
        return [w("not", condition) for condition in inside]
