"""Turns the words that list a mask's blocks into the trips of loops. Each word has its own loops."""

import functools
from collections.abc import Iterable

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.reducers import Number
from braze.dialects.types import DType
from braze.passes.nest.listing import BLOCK, WORD, WORD_SHIFT
from braze.passes.nest.nest import reachable
from braze.passes.schedule.emit.grid import Position
from braze.passes.schedule.emit.linearize import Linearizer, Point
from braze.passes.schedule.emit.ranged import Stretch, index_number, live_blocks
from braze.passes.schedule.ranges import Listing, Ranges


def _repeated(width: int, period: int) -> int:
    """A word with `width` ones at the start of each period."""
    return sum(((1 << width) - 1) << at for at in range(0, WORD, period))


def _converted(number: Number, dtype: DType) -> Number:
    return Number(number.ops, number.ops.convert(number.value, dtype))


def _count(word: Number) -> Number:
    """Of its ones. LLVM knows this form, and makes one instruction of it."""
    word = _converted(word, DType.U64)
    pairs = word - word.apply("shr", 1).apply("and", _repeated(1, 2))
    fours = pairs.apply("shr", 2).apply("and", _repeated(2, 4)) + pairs.apply("and", _repeated(2, 4))
    eights = (fours.apply("shr", 4) + fours).apply("and", _repeated(4, 8))
    return _converted(eights.apply("mul", _repeated(1, 8)).apply("shr", WORD - 8), DType.I32)


def take_lowest(word: Number) -> tuple[Number, Number]:
    """The place of its lowest one, and the word without that."""
    below = word.apply("sub", 1)
    return _count(below.apply("and", word.apply("not"))), word.apply("and", below)


def _doubled(word: Number) -> Number:
    """Each bit of its lower half, twice."""
    for width in (32, 16, 8, 4, 2, 1):
        word = word.apply("or", word.apply("shl", width)) if width < WORD // 2 else word
        word = word.apply("and", _repeated(width, 2 * width))
    return word.apply("or", word.apply("shl", 1))


def _below(end: Number) -> Number:
    """A word of ones up to that place, which may lie outside it."""
    end = _converted(end.apply("max", 0), DType.I64)
    return end.apply("lt", WORD).where(end.like(1).apply("shl", end.apply("and", WORD - 1)).apply("sub", 1), -1)


class ListedLoops:
    """Along one axis. Here a block is a tile of the plan, so a word of the mask may give several of these."""

    def __init__(self, writer: Linearizer, axis: str, ranges: Ranges) -> None:
        self.writer, self.axis, self.ranges = writer, axis, ranges
        self.extent, self.size = writer.grid.extents[axis], writer.grid.tilings[axis].block
        self.words = expr.ceil_divide(self.extent, self.size * WORD)

    def _point(self, listing: Listing, word: Size) -> Point:
        point = {axis: self.writer.open[axis][0] for axis in listing.word.free - {self.axis}}
        return point | {self.axis: Position(word * self.size * WORD)}

    def _is_uniform(self, listing: Listing) -> bool:
        """Whether all of the program's rows have one word, which holds all along its blocks."""
        grid, others = self.writer.grid, listing.word.free - {self.axis}
        if any(len(self.writer.open.get(axis, ())) != 1 for axis in others):
            return False
        grid.facts.add_index("in_word", BLOCK * WORD)
        names = {axis: self.writer.open[axis][0].at for axis in others}
        names[self.axis] = BLOCK * WORD * expr.symbol("word") + expr.symbol("in_word")
        parts = (e for node in reachable([listing.word]) for e in (node.index, *node.mask))
        named = (expr.symbols(grid.facts.simplify(expr.substitute(e, names))) for e in parts)
        return all(own.isdisjoint({*grid.lanes, "in_word"}) for own in named)

    @property
    def applies(self) -> bool:
        listings = [*self.ranges.visited, *self.ranges.unmasked]
        return bool(listings) and BLOCK % self.size == 0 and all(map(self._is_uniform, listings))

    @functools.cached_property
    def _live(self) -> tuple[Number, Number]:
        live = None if self.words == 1 and self.ranges.visited else self.ranges.live
        return live_blocks(self.writer, self.axis, live, *self.writer.grid.share(self.axis))

    def live_words(self) -> tuple[Number, Number]:
        """The first that matters, and their number."""
        low, high = self._live
        first = low.apply("shr", WORD_SHIFT)
        return first, high.apply("add", WORD - 1).apply("shr", WORD_SHIFT) - first

    def _narrowed(self, bits: Number, listings: Iterable[Listing], word: Size) -> Number:
        writer, parts = self.writer, BLOCK // self.size
        for listing in listings:
            own = Number(writer.ops, writer.value(listing.word, self._point(listing, word)))
            if parts > 1:
                own = own.apply("shr", _converted(index_number(writer, word % parts * (WORD // parts)), own.dtype))
            for _ in range(parts.bit_length() - 1):
                own = _doubled(own)
            bits = bits.apply("and", own)
        return bits

    def stretches(self, word: Size) -> list[Stretch]:
        """The word's blocks that need no mask, and then its others."""
        writer, (low, high), unmasked = self.writer, self._live, self.ranges.unmasked
        start, blocks = index_number(writer, word * WORD), expr.ceil_divide(self.extent, self.size)
        inside = _below(high - start).apply("and", _below(low - start).apply("not"))
        visited, whole = self._narrowed(inside, self.ranges.visited, word), self.extent // self.size
        found = []
        if unmasked and writer.stage.plan.cores and whole != 0:
            plain = self._narrowed(visited.apply("and", _below(index_number(writer, whole) - start)), unmasked, word)
            found.append((plain, whole, frozenset(listing.condition for listing in unmasked)))
            visited = visited.apply("xor", plain)
        found.append((visited, blocks, frozenset()))
        return [Stretch(_count(bits).value, start.__add__, limit, holds, bits.value) for bits, limit, holds in found]
