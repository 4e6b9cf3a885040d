"""Loads and stores: of a number, of a run of neighbours, or of lanes that lie apart."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.graph import Block, Op, Raw, Value
from braze.dialects.types import DType
from braze.passes.lower.common.tiles import Tile, i32, spelled
from braze.passes.lower.llvm.arithmetic import VectorArithmetic, in_memory
from braze.passes.lower.llvm.indices import VectorIndices
from braze.passes.lower.llvm.vectors import POINTER, SCALAR, Vectors, array

# How `llvm.getelementptr` marks an index that is an operand.
DYNAMIC = array("i32", [-(1 << 31)])


def offset(vectors: Vectors, base: Value, index: Tile, dtype: DType) -> Value:
    attrs = {"elem_type": Raw(spelled(dtype)), "rawConstantIndices": DYNAMIC}
    return vectors.pure("llvm.getelementptr", [base, index.value], vectors.type(index.lanes, POINTER), attrs)


class VectorMemory:
    """An access whose mask fails in every lane at once goes to `spare` instead, which takes no branch."""

    def __init__(self, vectors: Vectors, ops: VectorArithmetic, indices: VectorIndices, spare: Value) -> None:
        self._vectors, self._ops, self._indices, self._spare = vectors, ops, indices, spare

    def _place(
        self, base: Value, index: Size, dtype: DType, lanes: frozenset[str]
    ) -> tuple[Value, frozenset[str], bool]:
        """The address, the lanes of the access, and whether they are neighbours. If not, there is an address each."""
        vectors, indices = self._vectors, self._indices
        shared, moving = indices.split(index)
        address = offset(vectors, base, indices.value(shared), dtype)
        if moving == 0 and not lanes:
            return address, SCALAR, True
        if (found := indices.stride(moving)) and found[1] == 1:
            return address, frozenset([found[0]]), True
        steps = indices.value(moving)
        lanes |= steps.lanes
        return offset(vectors, address, vectors.spread(steps, lanes), dtype), lanes, False

    def _guarded(self, address: Value, mask: Tile | None) -> Value:
        if mask is None:
            return address
        return self._vectors.pure("llvm.select", [mask.value, address, self._spare], POINTER)

    def _either(self, mask: Tile, type: str | None, whole: Callable[[], Op], partly: Callable[[], Op]) -> Op:
        """Masked instructions are slow where they exist at all, so a full vector goes round them."""
        vectors, blocks = self._vectors, []
        full = vectors.across("and", mask)
        for branch in (whole, partly):
            with vectors.scopes.nested(sealed=True) as scope:
                results = branch().results
            blocks.append(Block([], [*scope.ops, Op("scf.yield", results)]))
        return vectors.scopes.add(Op("scf.if", [full.value], [type] if type else [], regions=blocks))

    def _load_bits(self, base: Value, index: Size, dtype: DType, mask: Tile | None) -> Tile:
        vectors = self._vectors
        address, lanes, adjacent = self._place(base, index, dtype, mask.lanes if mask else SCALAR)
        type, alignment = vectors.type(lanes, spelled(dtype)), dtype.itemsize

        def plain(address: Value) -> Op:
            return vectors.effect("llvm.load", [address], type, alignment=alignment)

        def masked(name: str) -> Op:
            tiles = mask or self._ops.constant(1, DType.BOOL), self._ops.constant(0, dtype)
            operands = [address, *(vectors.spread(tile, lanes).value for tile in tiles)]
            return vectors.effect(f"llvm.intr.masked.{name}", operands, type, alignment=i32(alignment))

        def alternate() -> Op:
            """From two runs, which overlap so that they end at the last element."""
            (lane,), (shared, _), last = lanes, self._indices.split(index), vectors.width(lanes) - 1
            low, high = (self._load_bits(base, shared + start + expr.symbol(lane), dtype, None) for start in (0, last))
            picked = vectors.shuffle(low, high, [2 * at + (2 * at > last) for at in range(last + 1)], lanes).value.op
            assert picked is not None
            return picked

        if self._alternates(index):
            gathered = functools.partial(masked, "gather")
            value = (self._either(mask, type, alternate, gathered) if mask else alternate()).result
        elif not adjacent:
            value = masked("gather").result
        elif mask and mask.lanes:
            value = self._either(mask, type, lambda: plain(address), lambda: masked("load")).result
        else:
            value = plain(self._guarded(address, mask)).result
            value = vectors.pure("llvm.freeze", [value], type) if mask else value
        return Tile(value, lanes, spelled(dtype), dtype)

    def load(self, base: Value, index: Size, dtype: DType, mask: Tile | None) -> Tile:
        shared, moving = self._indices.split(index)
        lane, step = self._indices.stride(moving) or ("", 0)
        if step != -1 or (mask and mask.lanes):
            return self._ops.decoded(self._load_bits(base, index, in_memory(dtype), mask), dtype)
        last = self._vectors.widths[lane] - 1
        bits = self._load_bits(base, shared - last - moving, in_memory(dtype), mask)
        return self._ops.decoded(self._vectors.shuffle(bits, bits, range(last, -1, -1), bits.lanes), dtype)

    def store(self, base: Value, index: Size, value: Tile, mask: Tile | None) -> None:
        vectors, bits = self._vectors, self._ops.encoded(value)
        address, lanes, adjacent = self._place(base, index, bits.dtype, bits.lanes | (mask.lanes if mask else SCALAR))
        bits, alignment = vectors.spread(bits, lanes), bits.dtype.itemsize

        def plain(address: Value) -> Op:
            return vectors.effect("llvm.store", [bits.value, address], alignment=alignment)

        def masked(name: str) -> Op:
            operands = [bits.value, address, vectors.spread(mask or self._ops.constant(1, DType.BOOL), lanes).value]
            return vectors.effect(f"llvm.intr.masked.{name}", operands, alignment=i32(alignment))

        if not adjacent:
            masked("scatter")
        elif mask and mask.lanes:
            self._either(mask, None, lambda: plain(address), lambda: masked("store"))
        else:
            plain(self._guarded(address, mask))

    def _alternates(self, index: Size) -> bool:
        """Whether it takes every other element, as a part of complex numbers does. A gather would be far slower."""
        return (self._indices.stride(self._indices.split(index)[1]) or ("", 0))[1] == 2

    def couples(self, run: Sequence[Op]) -> dict[Op, tuple[Op, Op]]:
        """Stores of every other element that together write a whole run."""
        plain = (
            op for op in run if op.name == "loop.store" and not op.operands[2:] and op.attrs.keys() <= {"index", "axes"}
        )
        stores = {(op.operands[0], op.attrs["index"]): op for op in plain if self._alternates(op.attrs["index"])}
        found: dict[Op, tuple[Op, Op]] = {}
        for (tensor, index), first in stores.items():
            if (second := stores.get((tensor, index + 1))) and found.keys().isdisjoint((first, second)):
                found |= dict.fromkeys((first, second), (first, second))
        return found

    def store_couple(self, base: Value, index: Size, values: Sequence[Tile]) -> None:
        vectors, (shared, moving) = self._vectors, self._indices.split(index)
        lanes = frozenset(expr.symbols(moving))
        first, second = (vectors.spread(self._ops.encoded(value), lanes) for value in values)
        width, address = vectors.width(lanes), offset(vectors, base, self._indices.value(shared), first.dtype)
        both = vectors.shuffle(first, second, [at // 2 + at % 2 * width for at in range(2 * width)])
        vectors.effect("llvm.store", [both.value, address], alignment=first.dtype.itemsize)

    def squares(self, run: Sequence[Op]) -> dict[Op, list[Op]]:
        """Loads with lanes far apart that together read a square, which is contiguous the other way."""
        groups: dict[tuple[Value, Size], dict[int, Op]] = defaultdict(dict)
        for op in run:
            if op.name == "loop.load" and len(op.operands) == 1 and not op.attrs.get("mask"):
                start = expr.terms_of(op.attrs["index"]).get((), 0)
                groups[op.operands[0], op.attrs["index"] - start][start] = op
        found: dict[Op, list[Op]] = {}
        for (_, index), loads in groups.items():
            stride = self._indices.stride(self._indices.split(index)[1]) if len(loads) > 1 else None
            side = self._vectors.widths[stride[0]] if stride and stride[1] != 1 else 0
            for start in sorted(loads) if side else ():
                if all(start + at in loads for at in range(side)):
                    square = [loads.pop(start + at) for at in range(side)]
                    found |= dict.fromkeys(square, square)
        return found

    def load_square(self, base: Value, index: Size, dtype: DType) -> list[Tile]:
        """The loads at `index`, `index + 1` and so on. Each round swaps the blocks off the diagonal, of one size."""
        vectors = self._vectors
        shared, moving = self._indices.split(index)
        stride = self._indices.stride(moving)
        assert stride is not None
        lane, step = stride
        side = size = vectors.widths[lane]
        starts = (shared + at * step + expr.symbol(lane) for at in range(side))
        rows = [self._load_bits(base, start, in_memory(dtype), None) for start in starts]
        while size := size // 2:
            low = [at + (side - size if at & size else 0) for at in range(side)]
            for at in (at for at in range(side) if not at & size):
                a, b = rows[at], rows[at + size]
                rows[at] = vectors.shuffle(a, b, low, a.lanes)
                rows[at + size] = vectors.shuffle(a, b, [pick + size for pick in low], a.lanes)
        return [self._ops.decoded(row, dtype) for row in rows]
