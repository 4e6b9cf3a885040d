"""Builds TTIR values. A tile has an axis for each lane of its part, of size 1 where it does not vary."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from braze.dialects.graph import Value
from braze.dialects.types import DType
from braze.passes.lowering.tiles import Tile, TileBuilder, i32, spelled

_ENDS_RUNS = ("tt.load", "arith.cmpi", "arith.sitofp", "arith.uitofp")


def stored(dtype: DType) -> DType:
    """Triton cannot load or store an i1."""
    return DType.I8 if dtype is DType.BOOL else dtype


def pointer(dtype: DType) -> str:
    return f"!tt.ptr<{spelled(stored(dtype))}>"


class Remake(NamedTuple):
    """How to make a tile again along more lanes, from its operands along those."""

    make: Callable[[frozenset[str]], Tile]
    operands: Sequence[Tile] = ()


class Tiles(TileBuilder):
    def __init__(self, lanes: Mapping[str, int], order: Sequence[str]) -> None:
        super().__init__()
        self.sizes, self.order = lanes, list(order)
        # Tiles to make again in a larger shape, where they would otherwise be broadcast to it.
        self.remakes: dict[Value, Remake] = {}
        # Integers computed from lanes' numbers, in which Triton may find runs of consecutive values.
        self.counting: set[Value] = set()

    def type(self, lanes: Iterable[str], element: str, order: Sequence[str] | None = None) -> str:
        order = self.order if order is None else order
        if not lanes or not order:
            return element
        return "tensor<" + "".join(f"{self.sizes[lane] if lane in lanes else 1}x" for lane in order) + element + ">"

    def pure(self, name: str, operands: Sequence[Value], type: str, attrs: dict[str, Any] | None = None) -> Value:
        value = super().pure(name, operands, type, attrs)
        if name == "tt.make_range" or (name not in _ENDS_RUNS and not self.counting.isdisjoint(operands)):
            self.counting.add(value)
        return value

    def lane(self, name: str) -> Tile:
        size = self.sizes[name]
        value = self.pure("tt.make_range", [], f"tensor<{size}xi32>", {"start": i32(0), "end": i32(size)})
        return self.restored(value, [name], frozenset([name]), DType.I32)

    def restored(self, value: Value, axes: Sequence[str], lanes: frozenset[str], dtype: DType) -> Tile:
        """A tensor that has only `axes`, with the others put back."""
        present = set(axes)
        for at, lane in enumerate(self.order):
            if lane not in present:
                present.add(lane)
                type = self.type(lanes, spelled(dtype), [name for name in self.order if name in present])
                value = self.pure("tt.expand_dims", [value], type, {"axis": i32(at)})
        return Tile(value, lanes, spelled(dtype), dtype)

    def spread(self, tile: Tile, lanes: frozenset[str]) -> Tile:
        if tile.lanes == lanes:
            return tile
        assert tile.lanes < lanes, f"a tile along {sorted(tile.lanes)} cannot become one along {sorted(lanes)}"
        if tile.value in self.remakes:
            return tile._replace(value=self._remade(tile.value, lanes), lanes=lanes)
        value = self.pure("tt.broadcast" if tile.lanes else "tt.splat", [tile.value], self.type(lanes, tile.element))
        return tile._replace(value=value, lanes=lanes)

    def _remade(self, root: Value, lanes: frozenset[str]) -> Value:
        """Operands first, and each once: the chain of ops from a load may be long, and may use a value twice a step."""
        made = self.scopes.open[-1].known
        stack = [(root, iter(self.remakes[root].operands))]
        while (root, lanes) not in made:
            value, operands = stack[-1]
            operand = next(operands, None)
            if operand is None:
                op = self.remakes[value].make(lanes).value.op
                assert op is not None
                made[value, lanes] = op
                stack.pop()
            elif operand.value in self.remakes and (operand.value, lanes) not in made:
                stack.append((operand.value, iter(self.remakes[operand.value].operands)))
            else:
                self.spread(operand, lanes)
        return made[root, lanes].result

    def each(self, name: str, *tiles: Tile, to: DType | None = None, **attrs: Any) -> Tile:
        dtype = to or tiles[-1].dtype
        operands, lanes = self.aligned(tiles)
        value = self.pure(name, operands, self.type(lanes, spelled(dtype)), attrs)
        if any(operand in self.remakes for operand in operands):

            def again(more: frozenset[str]) -> Tile:
                return self.each(name, *(self.spread(tile, more) for tile in tiles), to=to, **attrs)

            self.remakes[value] = Remake(again, tiles)
        return Tile(value, lanes, spelled(dtype), dtype)

    def offset(self, base: Tile, offset: Tile) -> Tile:
        operands, lanes = self.aligned([base, offset])
        return base._replace(value=self.pure("tt.addptr", operands, self.type(lanes, base.element)), lanes=lanes)
