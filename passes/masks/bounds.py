"""Writes the ops that reduce a chain of masks to a stretch of each row, or of each column.

Three ways are tried, the cheapest first: solving inequalities, judging blocks, and reading every element.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from braze.dialects.algebra.expr import Size
from braze.dialects.algebra.facts import Facts
from braze.dialects.graph import Value
from braze.dialects.ops.tensor import coordinates
from braze.dialects.reducers.stretch import BITS, CHANGED, HIDDEN, STRETCH, UNTOUCHED
from braze.dialects.types import DType
from braze.passes.fusion.storage import copied_from
from braze.passes.masks.blocks import BLOCK, Blocks
from braze.passes.masks.chains import Chain
from braze.passes.masks.planes import planes, stretch_of
from braze.passes.masks.sites import MaskSite
from braze.passes.masks.writer import TensorWriter


class _Stretch(NamedTuple):
    """What a mask shows lies from `first` up to `end`. From `plain_first` up to `plain_end`, it changes nothing."""

    first: Value
    end: Value
    plain_first: Value
    plain_end: Value


class Bounds:
    """Along the dimension `dim`, counted from the last."""

    def __init__(self, writer: TensorWriter, varying: Mapping[Value, set[int]], chain: Chain, dim: int) -> None:
        self.w, self.varying, self.chain, self.dim = writer, varying, chain, dim
        self.shape = chain.sites[0].op.result.tensor.shape
        self.index = coordinates(len(self.shape))
        self.effects = list(map(self._effect, chain.sites))
        self.stretch = self._solved() or self._judged() or self._read()

    def _choice(self, condition: Value, *effects: int) -> Value:
        return self.w("select", condition, *(self.w.constant(effect, DType.I32) for effect in effects))

    def _effect(self, site: MaskSite) -> Value:
        w, rank = self.w, len(site.mask.tensor.shape)
        index = tuple(0 if size == 1 else at for size, at in zip(site.shape, self.index, strict=True))
        mask = w.add("view", [site.mask], site.shape, site.mask.dtype, index=index[-rank:])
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

    def _solved(self) -> _Stretch | None:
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
        return _Stretch(*(self._number(facts.simplify(bound)) for bound in (*shown, *(untouched or (0, 0)))))

    def _judged(self) -> _Stretch | None:
        """Blocks cannot tell whether a row shows anything, and gain nothing on a mask of one row or column."""
        w, sites = self.w, self.chain.sites
        if self.chain.across or any(all(site.shape[dim] == 1 for site in sites) for dim in (-1, -2)):
            return None
        blocks, found = Blocks(w, self.varying, self.shape, self.dim), []
        for site in sites:
            own = blocks.interval(site.mask, self.index[-len(site.mask.tensor.shape) :])
            if own is None or site.kind not in ("shows", "hides"):
                return None
            found.append(own if site.kind == "shows" else (w("not", own[1]), w("not", own[0])))
        must, may = (functools.reduce(functools.partial(w, "and"), sides) for sides in zip(*found, strict=True))
        plain, shown = (self._stretch(self._choice(x, UNTOUCHED, HIDDEN), self.dim) for x in (must, may))
        return _Stretch(*(w("mul", bound, BLOCK) for bound in (*shown[:2], *plain[2:])))

    def _stretch(self, effect: Value, dim: int) -> _Stretch:
        w, shape = self.w, effect.tensor.shape
        if shape[dim] == 1:
            zero, length = self._number(0), self._number(self.shape[dim])
            end, plain_end = (w("select", w("ge", effect, least), length, zero) for least in (CHANGED, UNTOUCHED))
            return _Stretch(zero, end, zero, plain_end)
        kept = tuple(1 if at - len(shape) == dim else size for at, size in enumerate(shape))
        packed = w.add("reduce", [effect], kept, DType.I64, kind=STRETCH.name, dims=(dim % len(shape),))
        first, end = w("shr", packed, BITS + 1), w("and", w("shr", packed, 1), (1 << BITS) - 1)
        return _Stretch(first, end, first, w("select", w("eq", w("and", packed, 1), 1), end, first))

    def _read(self) -> _Stretch:
        """A softmax's row that shows nothing is visited whole. It comes out as NaN, or as the mean of all."""
        w, across = self.w, self.chain.across
        effect = functools.reduce(functools.partial(w, "min"), self.effects)
        if across is None:
            return self._stretch(effect, self.dim)
        rows = self._stretch(effect, across)
        witness = self._choice(w("eq", effect, UNTOUCHED), UNTOUCHED, HIDDEN) if self.chain.is_moderate else effect
        empty = w("eq", self._stretch(witness, across).end, 0)
        if across != self.dim:
            return self._stretch(w("select", empty, CHANGED, effect), self.dim)
        return rows._replace(**self._whole_where(empty, rows.first, rows.end))

    def _whole_where(self, condition: Value, first: Value, end: Value) -> dict[str, Value]:
        whole = {"first": (0, first), "end": (self.shape[self.dim], end)}
        return {name: self.w("select", condition, self._number(at), own) for name, (at, own) in whole.items()}

    def _greatest(self, operand: Value) -> Value:
        source = copied_from(operand)[-1]
        dims = tuple(range(len(source.tensor.shape)))
        return self.w.add("reduce", [self.w("abs", source)], (), source.dtype.wide, kind="max", dims=dims)

    def _between(self, first: Value, end: Value) -> Value:
        w, position = self.w, self._number(self.index[self.dim])
        return w("and", w("ge", position, first), w("lt", position, end))

    def hidden(self) -> Value:
        w, (first, end, *_) = self.w, self.stretch
        if guard := self.chain.guard:
            is_small = w("lt", w("mul", *map(self._greatest, guard.product.operands)), guard.limit)
            first, end = self._whole_where(w("not", is_small), first, end).values()
        # A row that shows nothing must not widen the stretch of its neighbours.
        return w("not", self._between(w("select", w("eq", end, 0), self._number(self.shape[self.dim]), first), end))

    def plain(self) -> Value:
        return self._between(*self.stretch[2:])
