"""Lowers the ops of one `loop.part`, each by a small rule."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping

from braze.dialects.algebra import expr
from braze.dialects.algebra.facts import Facts
from braze.dialects.graph import Block, Op, Raw, Value, walk
from braze.dialects.mlir.lowered import ALIGNMENT, MEET
from braze.dialects.ops.loop import PROGRAM, most_trips
from braze.dialects.target import Gpu, Target
from braze.dialects.types import DType
from braze.passes.lower.common.tiles import Tile, i32, spelled
from braze.passes.lower.ttir import across, division, packed
from braze.passes.lower.ttir.arithmetic import GpuArithmetic
from braze.passes.lower.ttir.indices import Indices
from braze.passes.lower.ttir.tiles import Remake, Tiles, stored
from braze.passes.scopes import without_dead

# Triton's numbers for atomic operations, memory orders, scopes and cache hints.
ATOMIC_ADD, ATOMIC_FLOAT_ADD = 4, 5
ATOMICS = {"sum": ATOMIC_ADD, "max": 6, "min": 7}
RELAXED, ACQUIRE_RELEASE = 1, 4
DEVICE_SCOPE = 1
BYPASS_L1 = 3
# They mark an access whose addresses jump along several axes, and say where the shortest jumps are. Under so many
# bytes, any will do. A store loses far more than a load by a wrong choice, so only stores ask for the first axis.
NEAREST_LATER, NEAREST_FIRST, LEAST_JUMP = "braze.nearest_later", "braze.nearest_first", 64
# From this many elements for each thread, f32 is divided four at a time. Triton would fill a smaller group with
# whatever a register holds, and that takes the slow path.
LEAST_DIVIDED = 4


class PartLowering:
    """`parameters` are the function's, by value or symbol, and the program's number within the part."""

    def __init__(
        self, part: Op, parameters: Mapping[Value | str, Tile], facts: Facts, index: DType, warps: int, target: Target
    ) -> None:
        self._part, self._threads, self._has_met = part, 32 * warps, False
        self._tiles = tiles = Tiles(part.attrs["lanes"], part.attrs["order"])
        in_pairs = isinstance(target, Gpu) and target.capability >= 80
        self._ops = ops = GpuArithmetic(tiles, isinstance(target, Gpu) and target.converts_fp8, in_pairs)
        self._values = {key: tile for key, tile in parameters.items() if isinstance(key, Value)}
        # A number comes as an f64 or an i64.
        self._values |= {v: ops.convert(tile, v.dtype) for v, tile in self._values.items() if isinstance(v.type, DType)}
        variables = {key: ops.convert(tile, index) for key, tile in parameters.items() if isinstance(key, str)}
        variables |= {lane: ops.convert(tiles.lane(lane), index) for lane in tiles.order}
        for lane, size in tiles.sizes.items():
            facts.add_index(lane, size)
        facts.add_index(PROGRAM, part.attrs["programs"])
        self._indices = Indices(tiles, facts, index, variables)
        self._rules: dict[str, Callable[[Op], Tile | None]] = {
            "braze.constant": lambda op: ops.constant(op.attrs["value"], op.result.dtype),
            "braze.convert": self._convert,
            "braze.div": self._divide,
            "braze.bitcast": lambda op: ops.bitcast(self._values[op.operands[0]], op.result.dtype),
            "loop.index": lambda op: self._indices.value(op.attrs["value"]),
            "loop.test": lambda op: self._mask(op) or ops.constant(1, DType.BOOL),
            "loop.barrier": lambda op: self._effect("gpu.barrier", []),
            "loop.load": self._load,
            "loop.store": self._store,
            "loop.check": self._check,
            "loop.philox": self._philox,
            "loop.scan": self._scan,
            "loop.contract": self._contract,
            "loop.arrive": self._arrive,
            "loop.meet": self._meet,
            "scf.for": self._for,
            "scf.if": self._if,
        }

    def lower(self) -> list[Op]:
        self._block(self._part.regions[0].ops)
        return self._finished()

    def _finished(self) -> list[Op]:
        ops = packed.widen_bytes(without_dead(self._tiles.scopes.open[0].ops))
        if not any(op.name == "tt.dot" for op in walk(ops)):
            packed.widen_in_pairs(walk(ops), 2 * self._threads)
        return ops

    def _block(self, ops: list[Op]) -> None:
        for reducing, run in itertools.groupby(ops, key=lambda op: op.name == "loop.reduce"):
            if reducing:
                self._reduce(list(run))
                continue
            for op in run:
                if (tile := self._rules.get(op.name, self._elementwise)(op)) is not None:
                    self._values[op.result] = self._ops.convert(tile, op.result.dtype)

    def _elementwise(self, op: Op) -> Tile:
        name, tiles = op.name.removeprefix("braze."), [self._values[value] for value in op.operands]
        if self._ops.in_pairs and (tile := packed.in_pairs(self._ops, op, self._values)):
            return tile
        if name in ("truncdiv", "rem") and not self._is_natural(op.operands[0].op):
            return self._ops.divide(name, *tiles)
        return self._ops.apply(name, *tiles)

    def _divide(self, op: Op) -> Tile:
        ops, sizes, dtype = self._ops, self._tiles.sizes, op.result.dtype
        a, b = (ops.convert(self._values[value], value.dtype.wide) for value in op.operands)
        if inverse := division.exact_inverse(divisor := packed.number(op.operands[1])):
            return ops.of("mul", a, inverse)
        if packed.is_on_halves(op):
            return (division.of_bf16 if dtype is DType.BF16 else division.of_f16)(ops, a, b)
        if b.dtype is not DType.F32:
            return ops.apply("div", a, b)
        if division.is_count(divisor):
            return division.by_count(ops, a, divisor)
        many = math.prod(sizes[lane] for lane in a.lanes | b.lanes) >= LEAST_DIVIDED * self._threads
        return (division.of_f32 if many else division.of_few)(ops, a, b)

    def _convert(self, op: Op) -> Tile:
        return (self._ops.in_pairs and packed.from_bytes(self._ops, op, self._values)) or self._values[op.operands[0]]

    def _is_natural(self, op: Op | None) -> bool:
        return op is not None and op.name == "loop.index" and self._indices.facts.nonnegative(op.attrs["value"])

    def _effect(self, name: str, operands: list[Value], **attrs: object) -> None:
        self._tiles.scopes.add(Op(name, operands, [], attrs))

    def _assembly(self, text: str, constraints: str = "", *tiles: Tile) -> None:
        """Triton wants a result of it."""
        operands, lanes = self._tiles.aligned(tiles)
        attrs = {"asm_string": text, "constraints": "=r" + constraints, "pure": False, "packed_element": i32(1)}
        self._tiles.scopes.add(Op("tt.elementwise_inline_asm", operands, [self._tiles.type(lanes, "i32")], attrs))

    def _mask(self, op: Op) -> Tile | None:
        return self._indices.holds(op.attrs.get("mask", ()))

    def _address(self, op: Op) -> Tile:
        return self._tiles.offset(self._values[op.operands[0]], self._indices.value(op.attrs["index"]))

    def _marks(self, op: Op) -> dict[str, object]:
        index, near = op.attrs["index"], LEAST_JUMP // op.operands[0].dtype.itemsize
        strides = (expr.factor_out(index, lane)[0] for lane in self._tiles.axes(self._indices.value(index).lanes))
        # A stride of 0 here is of a lane that moves the address through data or a division.
        jumps = [abs(stride) if isinstance(stride, int) and stride else math.inf for stride in strides if stride != 1]
        if len(jumps) < 2 or max(jumps) < near:
            return {}
        if jumps[0] >= min(jumps[1:]):
            return {NEAREST_LATER: None}
        return {NEAREST_FIRST: None} if op.name == "loop.store" else {}

    def _load(self, op: Op, along: frozenset[str] = frozenset()) -> Tile:
        dtype, mask = stored(op.result.dtype), self._mask(op)
        zeros = self._ops.constant(0, dtype) if mask and op.attrs.get("zeros") else None
        operands, lanes = self._tiles.aligned([self._address(op), *filter(None, [mask, zeros])], along)
        attrs = self._marks(op)
        attrs["operandSegmentSizes"] = Raw(f"array<i32: 1, {int(bool(mask))}, {int(bool(zeros))}>")
        source = op.operands[0].op
        if source is not None and source.name == "loop.scratch" and (self._has_met or self._tiles.scopes.depth([])):
            # Other processors wrote this during the launch, and their writes do not reach this one's L1.
            attrs["cache"] = i32(BYPASS_L1)
        value = self._tiles.pure("tt.load", operands, self._tiles.type(lanes, spelled(dtype)), attrs)
        # Triton gives a load with an element for each thread a layout of its own. If that is less than a vector, every
        # tile that the value meets is moved through shared memory. Loading it again at their shape is cheaper.
        # But a value for each row would then give the whole tile a layout along the rows.
        elements = math.prod(self._tiles.sizes[lane] for lane in lanes)
        leading = lanes if len(lanes) > 1 else lanes.intersection(self._tiles.order[-1:])
        contiguous = any(expr.factor_out(op.attrs["index"], lane)[0] == 1 for lane in leading)
        if not along and contiguous and self._threads <= elements < self._threads * ALIGNMENT // dtype.itemsize:
            self._tiles.remakes[value] = Remake(functools.partial(self._load, op))
        return Tile(value, lanes, spelled(dtype), dtype)

    def _store(self, op: Op) -> None:
        value, mask = self._values[op.operands[1]], self._mask(op)
        tiles = [self._address(op), self._ops.convert(value, stored(value.dtype)), *filter(None, [mask])]
        operands, _ = self._tiles.aligned(tiles, op.attrs.get("axes", ()))
        marks = self._marks(op)
        if kind := op.attrs.get("combine"):
            self._atomic(operands, ATOMIC_FLOAT_ADD if value.dtype.is_float else ATOMICS[kind], RELAXED, **marks)
        else:
            # Indices that are data may repeat, and then any of the writes may win.
            self._effect("tt.store", operands, **marks, **({"braze.unordered": None} if op.operands[2:] else {}))

    def _atomic(self, operands: list[Value], kind: int, order: int, **marks: object) -> Value:
        attrs = {"atomic_rmw_op": i32(kind), "sem": i32(order), "scope": i32(DEVICE_SCOPE), **marks}
        return self._tiles.scopes.add(Op("tt.atomic_rmw", operands, [operands[1].type], attrs)).result

    def _check(self, op: Op) -> Tile:
        ops, indices = self._ops, self._indices
        value, size = self._values[op.operands[0]], ops.convert(indices.value(op.attrs["size"]), DType.I64)
        zero = ops.constant(0, DType.I64)
        if op.attrs.get("clamp"):
            size, value = (ops.convert(tile, indices.dtype) for tile in (size, value))
            return self._named(op, ops.of("max", ops.apply("min", value, ops.of("sub", size, 1)), 0))
        if op.attrs.get("wrap"):
            value = ops.apply("select", ops.apply("lt", value, zero), ops.apply("add", value, size), value)
        valid = ops.apply("lt", ops.convert(value, DType.U64), ops.convert(size, DType.U64))
        mask = self._mask(op)
        passes = ops.apply("or", valid, ops.apply("not", mask)) if mask else valid
        scopes = self._tiles.scopes
        message = f"index out of bounds for a dimension of size {op.attrs['size']}"
        scopes.add(Op("tt.assert", [passes.value], [], {"message": message}), scopes.depth([passes.value]))
        # Threads run on for a while after an assertion fails, so a bad index must not reach an access.
        return self._named(op, ops.apply("select", valid, value, zero))

    def _named(self, check: Op, index: Tile) -> Tile:
        self._indices.variables[check.attrs["name"]] = self._ops.convert(index, self._indices.dtype)
        self._indices.facts.add_index(check.attrs["name"], check.attrs["size"])
        return index

    def _philox(self, op: Op) -> Tile:
        seed, offset, position = op.operands
        assert position.op is not None
        at = position.op.attrs["value"]
        return self._ops.philox(self._values[seed], self._values[offset], *map(self._indices.value, (at // 4, at % 4)))

    def _reduce(self, ops: list[Op]) -> None:
        """Neighbouring reductions go together where they can: on the same lanes, and with their operands at hand."""
        while ops:
            ready = {op: self._exchanged(op) for op in ops if op.operands[0] in self._values}
            axes, shape = ops[0].attrs["axes"], ready[ops[0]].lanes
            batch = [op for op, tile in ready.items() if (op.attrs["axes"], tile.lanes) == (axes, shape)]
            results = across.reduce(self._tiles, [op.attrs["kind"] for op in batch], [ready[op] for op in batch], axes)
            for op, tile in zip(batch, results, strict=True):
                self._values[op.result] = self._ops.convert(tile, op.result.dtype)
            ops = [op for op in ops if op not in batch]

    def _contract(self, op: Op) -> Tile:
        left, right, total = (self._values[value] for value in op.operands)
        # TF32 came with the GPUs that work on pairs of bf16.
        if tf32 := self._ops.in_pairs and op.attrs.get("tf32", False):
            left, right = map(self._ops.to_tf32, (left, right))
        (rows, columns), (depth,) = op.attrs["lanes"], op.attrs["axes"]
        return across.contract(self._tiles, left, right, total, rows, columns, depth, tf32)

    def _scan(self, op: Op) -> Tile:
        return across.scan(self._tiles, op.attrs["kind"], [self._values[v] for v in op.operands], *op.attrs["axes"])

    def _exchanged(self, op: Op) -> Tile:
        return across.exchanged(self._tiles, self._values[op.operands[0]], op.attrs["axes"])

    def _arrive(self, op: Op) -> Tile:
        ops, address = self._ops, self._address(op)
        # One thread does the atomic, and it must not announce stores that the others have yet to make.
        self._effect("gpu.barrier", [])
        one = ops.constant(1, DType.I32)
        earlier = one._replace(value=self._atomic([address.value, one.value], ATOMIC_ADD, ACQUIRE_RELEASE))
        last = ops.apply("eq", earlier, ops.convert(self._indices.value(op.attrs["count"] - 1), DType.I32))
        self._effect("tt.store", [address.value, ops.constant(0, DType.I32).value, last.value])
        return last

    def _meet(self, op: Op) -> None:
        """One thread waits, between two barriers."""
        numbers = (self._ops.constant(count, DType.I32) for count in (op.attrs["count"], 2 * op.attrs["count"] - 1))
        self._effect("gpu.barrier", [])
        self._assembly(MEET, ",l,r,r", self._address(op), *numbers)
        self._effect("gpu.barrier", [])
        self._has_met = True

    def _for(self, op: Op) -> None:
        tiles, indices, (block,) = self._tiles, self._indices, op.regions
        bounds = [self._values[value] for value in op.operands[:3]]
        if "loop.most" in op.attrs:
            bounds[1] = self._ops.apply("min", bounds[1], self._ops.convert(indices.value(most_trips(op)), DType.I32))
        lanes = [frozenset(names) for names in op.attrs["loop.carried"]]
        start = [tiles.spread(self._values[value], own) for value, own in zip(op.operands[3:], lanes, strict=True)]
        counter, *carried = (tile._replace(value=Value(tile.value.type)) for tile in (bounds[0], *start))
        arguments = [tile.value for tile in (counter, *carried)]
        self._values.update(zip(block.args[1:], carried, strict=True))
        with tiles.scopes.nested(*arguments) as scope:
            name = op.attrs["loop.counter"]
            indices.variables[name] = self._ops.convert(counter, indices.dtype)
            indices.facts.add_index(name, most_trips(op))
            self._block(block.ops[:-1])
            ends = [
                tiles.spread(self._values[v], own).value for v, own in zip(block.ops[-1].operands, lanes, strict=True)
            ]
        body = Block(arguments, [*scope.ops, Op("scf.yield", ends)])
        types = [tile.value.type for tile in start]
        # Asked of a loop round another, it would only take shared memory.
        innermost = not any(inner.name == "scf.for" for inner in block.ops)
        attrs = {"tt.num_stages": i32(op.attrs["loop.pipeline"])} if "loop.pipeline" in op.attrs and innermost else {}
        operands = [tile.value for tile in (*bounds, *start)]
        loop = tiles.scopes.add(Op("scf.for", operands, types, attrs, regions=[body]))
        for old, new, like in zip(op.results, loop.results, start, strict=True):
            self._values[old] = like._replace(value=new)

    def _if(self, op: Op) -> None:
        with self._tiles.scopes.nested(sealed=True) as scope:
            self._block(op.regions[0].ops[:-1])
        self._tiles.scopes.add(conditional(self._values[op.operands[0]], scope.ops))


def conditional(condition: Tile, ops: list[Op], otherwise: list[Op] | None = None) -> Op:
    blocks = [Block([], [*body, Op("scf.yield")]) if body is not None else Block() for body in (ops, otherwise)]
    return Op("scf.if", [condition.value], regions=blocks)
