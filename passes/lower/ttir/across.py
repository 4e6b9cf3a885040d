"""Reductions, scans and products across the lanes of tiles."""

from collections.abc import Sequence

from braze.dialects.graph import Block, Op, Raw, Value
from braze.dialects.reducers import combine, decayed
from braze.dialects.types import DType
from braze.passes.lower.common.tiles import Tile, i32
from braze.passes.lower.ttir.arithmetic import GpuArithmetic
from braze.passes.lower.ttir.tiles import Tiles, tensor_type

# Triton's numbers for the precision of f32 operands.
TF32, IEEE = 0, 2


def exchanged(tiles: Tiles, tile: Tile, axes: Sequence[str]) -> Tile:
    """The tile along `axes` too, in a type that threads can exchange."""
    if not tile.dtype.is_float and tile.dtype.bits < 32:
        tile = GpuArithmetic(tiles).convert(tile, DType.I32)
    return tiles.spread(tile, tile.lanes.union(axes))


def _combiner(kinds: Sequence[str], operands: Sequence[Tile], end: str) -> Block:
    """An operand with no kind is the decay of the one before it."""
    tiles = Tiles({}, [])
    left, right = ([tile._replace(value=Value(tile.element), lanes=frozenset()) for tile in operands] for _ in range(2))
    ops = GpuArithmetic(tiles)
    if len(kinds) < len(operands):
        results = [tile.value for tile in decayed(ops, left, right)]
    else:
        results = [combine(ops, kind, a, b, a.dtype).value for kind, a, b in zip(kinds, left, right, strict=True)]
    return Block([tile.value for tile in (*left, *right)], [*tiles.scopes.open[0].ops, Op(end, results)])


def reduce(tiles: Tiles, kinds: Sequence[str], operands: Sequence[Tile], axes: Sequence[str]) -> list[Tile]:
    """Reduce several tiles of one shape at once, so that they share the barriers between warps."""
    (first, *others), lanes = operands, operands[0].lanes
    if not others and len(lanes) > 1 and first.dtype in (DType.F32, DType.F64) and tiles.scopes.depth([first.value]):
        # Triton's OptimizeThreadLocality moves such a reduction of a load out of a loop that carries its total. It
        # aborts unless the last total has just one use, and does not see that a scan reads the total on every trip.
        # Any operand may be a load once Triton has folded it.
        first = GpuArithmetic(tiles).disguised(first)
    values = [tile.value for tile in (first, *others)]
    # The fastest axis first, since most of it lies within each thread.
    for lane in reversed(tiles.axes(axes)):
        attrs = {"axis": i32(tiles.axes(lanes).index(lane))}
        lanes -= {lane}
        types = [tiles.type(lanes, tile.element) for tile in operands]
        op = Op("tt.reduce", values, types, attrs, regions=[_combiner(kinds, operands, "tt.reduce.return")])
        values = tiles.scopes.add(op, tiles.scopes.depth(values)).results
    return [tile._replace(value=value, lanes=lanes) for tile, value in zip(operands, values, strict=True)]


def scan(tiles: Tiles, kind: str, operands: Sequence[Tile], lane: str) -> Tile:
    lanes = frozenset([lane]).union(*(tile.lanes for tile in operands))
    state = [exchanged(tiles, tile, sorted(lanes)) for tile in operands]
    values, attrs = [tile.value for tile in state], {"axis": i32(tiles.axes(lanes).index(lane)), "reverse": False}
    op = Op("tt.scan", values, [v.type for v in values], attrs, regions=[_combiner([kind], state, "tt.scan.return")])
    return state[0]._replace(value=tiles.scopes.add(op).results[0])


def _matrix(tiles: Tiles, tile: Tile, rows: str, columns: str) -> Value:
    value = tiles.spread(tile, frozenset((rows, columns))).value
    if tiles.axes((rows, columns)) == [rows, columns]:
        return value
    type = tensor_type((tiles.sizes[rows], tiles.sizes[columns]), tile.element)
    return tiles.pure("tt.trans", [value], type, {"order": Raw("array<i32: 1, 0>")})


def contract(
    tiles: Tiles, left: Tile, right: Tile, total: Tile, rows: str, columns: str, depth: str, tf32: bool
) -> Tile:
    if tiles.axes((rows, columns)) != [rows, columns]:
        return contract(tiles, right, left, total, columns, rows, depth, tf32)
    total = tiles.spread(total, frozenset((rows, columns)))
    operands = [_matrix(tiles, left, rows, depth), _matrix(tiles, right, depth, columns), total.value]
    attrs = {"inputPrecision": i32(TF32 if tf32 else IEEE), "maxNumImpreciseAcc": i32(0)}
    return total._replace(value=tiles.pure("tt.dot", operands, str(total.value.type), attrs))
