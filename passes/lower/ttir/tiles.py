"""Builds TTIR values. A tile has an axis for each lane that it varies along, in its part's order."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from braze.dialects.graph import Op, Value
from braze.dialects.types import DType
from braze.passes.lower.common.tiles import Tile, TileBuilder, i32, spelled

_ENDS_RUNS = ("tt.load", "arith.cmpi", "arith.sitofp", "arith.uitofp")

_KEEPS_DIVISORS = {f"arith.{name}" for name in ("addi", "subi", "select", "minsi", "maxsi", "remsi", "remui")}


def _is_minus_one(value: Value) -> bool:
    return value.op is not None and value.op.name == "arith.constant" and value.op.attrs["value"].text.startswith("-1 ")


def stored(dtype: DType) -> DType:
    """Triton cannot load or store an i1."""
    return DType.I8 if dtype is DType.BOOL else dtype


def pointer(dtype: DType) -> str:
    return f"!tt.ptr<{spelled(stored(dtype))}>"


def tensor_type(shape: Iterable[int], element: str) -> str:
    sizes = "".join(f"{size}x" for size in shape)
    return f"tensor<{sizes}{element}>" if sizes else element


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

    def axes(self, lanes: Collection[str]) -> list[str]:
        return [lane for lane in self.order if lane in lanes]

    def type(self, lanes: Collection[str], element: str) -> str:
        return tensor_type((self.sizes[lane] for lane in self.axes(lanes)), element)

    def pure(self, name: str, operands: Sequence[Value], type: str, attrs: dict[str, Any] | None = None) -> Value:
        value = super().pure(name, operands, type, attrs)
        if name not in _ENDS_RUNS and not self.counting.isdisjoint(operands):
            self.counting.add(value)
        return value

    def lane(self, name: str) -> Tile:
        """Lanes of one size do not share their numbers: `remakes` needs a value to say which lanes it is along."""
        size = self.sizes[name]
        numbers = Op("tt.make_range", [], [f"tensor<{size}xi32>"], {"start": i32(0), "end": i32(size)})
        value = (self.scopes.find(name) or self.scopes.hoist(name, numbers)).result
        self.counting.add(value)
        return Tile(value, frozenset([name]), "i32", DType.I32)

    def spread(self, tile: Tile, lanes: frozenset[str]) -> Tile:
        if tile.lanes == lanes:
            return tile
        assert tile.lanes < lanes, f"a tile along {sorted(tile.lanes)} cannot become one along {sorted(lanes)}"
        if tile.value in self.remakes:
            return tile._replace(value=self._remade(tile.value, lanes), lanes=lanes)
        value, present = tile.value, set(tile.lanes)
        for at, lane in enumerate(self.axes(lanes) if tile.lanes else ()):
            if lane not in present:
                present.add(lane)
                shape = (self.sizes[name] if name in tile.lanes else 1 for name in self.axes(present))
                value = self.pure("tt.expand_dims", [value], tensor_type(shape, tile.element), {"axis": i32(at)})
        value = self.pure("tt.broadcast" if tile.lanes else "tt.splat", [value], self.type(lanes, tile.element))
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

    def _may_break_run(self, name: str, tiles: Sequence[Tile]) -> bool:
        """As `64 - i` does. Triton 3.6 then takes what divides a run's first value to divide every value, and relies on
        that once the tile has another axis. Operands that are broadcast first keep their true divisors.
        """
        runs = [tile for tile in tiles if tile.value in self.counting]
        if name == "arith.muli":
            return bool(runs) and any(_is_minus_one(tile.value) for tile in tiles)
        meets = any(run.lanes & other.lanes for run in runs for other in tiles if other is not run)
        return name in _KEEPS_DIVISORS and (meets or (name == "arith.subi" and tiles[1] in runs))

    def each(self, name: str, *tiles: Tile, to: DType | None = None, **attrs: Any) -> Tile:
        dtype = to or tiles[-1].dtype
        operands, lanes = self.aligned(tiles)
        value = self.pure(name, operands, self.type(lanes, spelled(dtype)), attrs)
        if any(operand in self.remakes for operand in operands) or self._may_break_run(name, tiles):

            def again(more: frozenset[str]) -> Tile:
                return self.each(name, *(self.spread(tile, more) for tile in tiles), to=to, **attrs)

            self.remakes[value] = Remake(again, tiles)
        return Tile(value, lanes, spelled(dtype), dtype)

    def offset(self, base: Tile, offset: Tile) -> Tile:
        operands, lanes = self.aligned([base, offset])
        return base._replace(value=self.pure("tt.addptr", operands, self.type(lanes, base.element)), lanes=lanes)
