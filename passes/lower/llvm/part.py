"""Lowers the ops of one `loop.part` for a CPU, each by a small rule."""

import functools
import itertools
from collections.abc import Callable, Iterable

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.graph import Block, Op, Value, walk
from braze.dialects.ops.loop import PROGRAM, most_trips
from braze.dialects.reducers import combine, decayed, identity
from braze.dialects.types import DType
from braze.passes.lower.common.tiles import Tile
from braze.passes.lower.llvm.frame import BAD_INDEX, ZERO_DIVISOR, Frame, Section
from braze.passes.lower.llvm.memory import VectorMemory
from braze.passes.lower.llvm.vectors import number
from braze.passes.scopes import without_dead


def _divides(op: Op) -> bool:
    if op.name not in ("braze.truncdiv", "braze.rem") or op.result.dtype.is_float:
        return False
    divisor = op.operands[1].op
    return divisor is None or divisor.name != "braze.constant" or divisor.attrs["value"] in (0, -1)


def _is_exact(op: Op) -> bool:
    """Whether a narrow result needs no rounding, since it is one of the operands, but for its sign."""
    zeros = [v for v in op.operands if v.op and v.op.name == "braze.constant" and v.op.attrs["value"] == 0]
    alike = all(value.dtype is op.result.dtype or value in zeros for value in op.operands)
    return alike and op.name in ("braze.max", "braze.min", "braze.neg", "braze.abs")


class VectorPartLowering(Section):
    """A division by zero is an error only in lanes that count. So it marks its result, the mark follows the values
    that are computed from it, and it is raised where one of them is stored.
    """

    def __init__(self, part: Op, frame: Frame) -> None:
        super().__init__(frame, part.attrs["lanes"])
        self._part = part
        self._memory = VectorMemory(self.vectors, self.ops, self.indices, frame.spare)
        self._values = self.numbers()
        self._marks: dict[Value, Tile] = {}
        # Whether each checked index was in range.
        self._valid: dict[Value, Tile] = {}
        self._squares: dict[Op, list[Op]] = {}
        self._couples: dict[Op, tuple[Op, Op]] = {}
        self._rules: dict[str, Callable[[Op], Tile | None]] = {
            "braze.constant": lambda op: self.ops.constant(op.attrs["value"], op.result.dtype),
            "braze.convert": lambda op: self._values[op.operands[0]],
            "braze.bitcast": lambda op: self.ops.bitcast(self._values[op.operands[0]], op.result.dtype),
            "loop.index": lambda op: self.indices.value(op.attrs["value"]),
            "loop.test": lambda op: self._mask(op) or self.ops.constant(1, DType.BOOL),
            "loop.barrier": lambda op: None,
            "loop.load": self._load,
            "loop.store": self._store,
            "loop.check": self._check,
            "loop.philox": self._philox,
            "loop.reduce": self._reduce,
            "loop.scan": self._scan,
            "scf.for": self._for,
            "scf.if": self._if,
        }

    def lower(self, first: Value, last: Value, before: Size) -> list[Op]:
        """The part's programs among the launch's from `first` to `last`. Other parts have `before` of them."""
        ops, programs = self.ops, self._part.attrs["programs"]
        begin, end = (ops.apply("sub", number(at, DType.I64), self.indices.value(before)) for at in (first, last))
        bounds = ops.of("max", begin, 0), ops.apply("min", end, self.indices.value(programs))

        def body(carried: list[Tile]) -> list[Tile]:
            self._block(self._part.regions[0].ops)
            return []

        self._loop(PROGRAM, programs, *bounds, [], body)
        return without_dead(self.vectors.scopes.open[0].ops)

    def _block(self, ops: list[Op]) -> None:
        for _, group in itertools.groupby(ops, key=lambda op: bool(op.regions) or op.name == "loop.store"):
            run = list(group)
            self._squares |= self._memory.squares(run)
            self._couples |= self._memory.couples(run)
            for op in run:
                if (tile := self._rules.get(op.name, self._elementwise)(op)) is not None:
                    self._values[op.result] = self.ops.convert(tile, op.result.dtype)
                    if self._marks or _divides(op):
                        self._mark(op)

    def _elementwise(self, op: Op) -> Tile:
        if not op.name.startswith("braze."):
            raise ValueError(f"a CPU has no {op.name}: schedule the kernel for a CPU target")
        apply = self.ops.divide if _divides(op) else self.ops.apply
        tile = apply(op.name.removeprefix("braze."), *(self._values[value] for value in op.operands))
        return tile._replace(dtype=op.result.dtype) if _is_exact(op) else tile

    def _marked(self, values: Iterable[Value]) -> Tile:
        marks = (self._marks[value] for value in values if value in self._marks)
        return functools.reduce(functools.partial(self.ops.apply, "or"), marks, self.ops.constant(0, DType.BOOL))

    def _mark(self, op: Op) -> None:
        ops = self.ops
        if not _divides(op) and self._marks.keys().isdisjoint(op.operands):
            return
        mark = self._marked(op.operands)
        if _divides(op):
            mark = ops.apply("or", mark, ops.of("eq", self._values[op.operands[1]], 0))
        elif op.name == "braze.select" and (test := op.operands[0].op) and test.name == "loop.test":
            mark = ops.apply("select", self._values[test.result], *(self._marked([v]) for v in op.operands[1:]))
        elif op.name == "loop.reduce":
            mark = self.vectors.across("or", mark)
        self._marks[op.result] = mark

    def _raise(self, error: int, wrong: Tile, mask: Tile | None) -> None:
        self.flag(error, self.vectors.across("or", self.ops.apply("and", wrong, mask) if mask else wrong))

    def _mask(self, op: Op, *also: Tile) -> Tile | None:
        return self.indices.holds(op.attrs.get("mask", ()), *also)

    def _load(self, op: Op) -> Tile:
        base, dtype = self.pointer(op.operands[0]), op.result.dtype
        if square := self._squares.get(op):
            if op.result not in self._values:
                tiles = self._memory.load_square(base, square[0].attrs["index"], dtype)
                self._values.update(zip((load.result for load in square), tiles, strict=True))
            return self._values[op.result]
        # A bad index becomes 0, which is safe to read unless the dimension is empty.
        sizes = [check.op.attrs["size"] - 1 for check in op.operands[1:] if check.op]
        mask = self.indices.holds([*op.attrs.get("mask", ()), *sizes])
        return self._memory.load(base, op.attrs["index"], dtype, mask)

    def _store(self, op: Op) -> None:
        base, value, index = self.pointer(op.operands[0]), self._values[op.operands[1]], op.attrs["index"]
        if not self._marks.keys().isdisjoint(op.operands):
            self._raise(ZERO_DIVISOR, self._marked(op.operands), self._mask(op))
        if couple := self._couples.get(op):
            if op is couple[0]:
                self._memory.store_couple(base, index, [self._values[store.operands[1]] for store in couple])
            return
        mask = self._mask(op, *(self._valid[check] for check in op.operands[2:]))
        if kind := op.attrs.get("combine"):
            stride = self.indices.stride(self.indices.split(index)[1])
            if op.attrs.get("axes") and not (stride and isinstance(stride[1], int)):
                raise ValueError("on a CPU, the lanes of a store that combines must have addresses of their own")
            old = self._memory.load(base, index, value.dtype, mask)
            value = self.ops.convert(combine(self.ops, kind, old, value, value.dtype), value.dtype)
        self._memory.store(base, index, value, mask)

    def _check(self, op: Op) -> Tile:
        ops, indices = self.ops, self.indices
        value, size = self._values[op.operands[0]], indices.value(op.attrs["size"])
        if op.attrs.get("wrap"):
            value = ops.apply("select", ops.of("lt", value, 0), ops.apply("add", value, size), value)
        if op.attrs.get("clamp"):
            valid = ops.constant(True, DType.BOOL)
            safe = ops.of("max", ops.apply("min", value, ops.of("sub", ops.convert(size, DType.I64), 1)), 0)
        else:
            valid = ops.apply("lt", ops.convert(value, DType.U64), ops.convert(size, DType.U64))
            self._raise(BAD_INDEX, ops.apply("not", valid), self._mask(op))
            safe = ops.of("select", valid, value, 0)
        self._valid[op.result], indices.variables[op.attrs["name"]] = valid, safe
        indices.facts.add_index(op.attrs["name"], expr.maximum(op.attrs["size"], 1))
        return safe

    def _philox(self, op: Op) -> Tile:
        ops, vectors, indices = self.ops, self.vectors, self.indices
        seed, offset, position = op.operands
        assert position.op is not None
        at = position.op.attrs["value"]
        draw = functools.partial(ops.philox, self._values[seed], self._values[offset])
        shared, moving = indices.split(at)
        lane, step = indices.stride(moving) or (None, 0)
        if lane is None or step != 1 or vectors.widths[lane] % 4 or indices.facts.divisor(shared) % 4:
            return draw(indices.value(at // 4), indices.value(at % 4))
        # Four lanes take the four words of one counter.
        count, lanes = vectors.widths[lane] // 4, frozenset([lane])
        steps = ops.convert(vectors.lane(*vectors.of_width(count)), indices.dtype)
        counters = ops.apply("add", steps, ops.convert(indices.value(shared // 4), indices.dtype))
        words = vectors.joined([draw(counters, ops.constant(word, DType.I32)) for word in range(4)], lanes)
        return vectors.shuffle(words, words, [at % 4 * count + at // 4 for at in range(4 * count)], lanes)

    def _along(self, op: Op, operand: int = 0) -> tuple[Tile, int]:
        tile = self._values[op.operands[operand]]
        tile = self.vectors.spread(self.ops.convert(tile, tile.dtype.wide), frozenset(op.attrs["axes"]))
        return tile, self.vectors.width(tile.lanes)

    def _reduce(self, op: Op) -> Tile:
        vectors, (tile, width) = self.vectors, self._along(op)
        while width := width // 2:
            low, high = (vectors.shuffle(tile, tile, range(start, start + width)) for start in (0, width))
            tile = combine(self.ops, op.attrs["kind"], low, high, tile.dtype)
        return vectors.element(tile, 0)

    def _scan(self, op: Op) -> Tile:
        """Each round adds the last lane of every other block to the block after it."""
        vectors, kind, (tile, width) = self.vectors, op.attrs["kind"], self._along(op)
        state = [self._along(op, at)[0] for at in range(len(op.operands))]
        nothing = [
            vectors.spread(self.ops.constant(identity(k, tile.dtype), tile.dtype), tile.lanes) for k in (kind, "prod")
        ]
        for size in (1 << power for power in range(width.bit_length() - 1)):
            picks = [at // size * size - 1 if at & size else width + at for at in range(width)]
            before = [vectors.shuffle(x, none, picks, tile.lanes) for x, none in zip(state, nothing, strict=False)]
            if state[1:]:
                # Lanes with nothing before them stay as they are, even if their decay is not finite.
                kept = [at if at & size else width + at for at in range(width)]
                pairs = zip(decayed(self.ops, before, state), state, strict=True)
                state = [vectors.shuffle(new, old, kept, tile.lanes) for new, old in pairs]
            else:
                state = [combine(self.ops, kind, before[0], state[0], tile.dtype)]
        return state[0]

    def _loop(
        self,
        name: str,
        limit: Size,
        begin: Tile,
        end: Tile,
        start: list[Tile],
        body: Callable[[list[Tile]], list[Tile]],
    ) -> list[Tile]:
        vectors, step = self.vectors, self.ops.constant(1, DType.I64)
        counter, *carried = (tile._replace(value=Value(tile.value.type)) for tile in (begin, *start))
        arguments = [tile.value for tile in (counter, *carried)]
        with vectors.scopes.nested(*arguments) as scope:
            self.indices.variables[name] = counter
            self.indices.facts.add_index(name, limit)
            ends = [vectors.spread(tile, like.lanes).value for tile, like in zip(body(carried), start, strict=True)]
        operands, types = [tile.value for tile in (begin, end, step, *start)], [tile.value.type for tile in start]
        loop = Op("scf.for", operands, types, regions=[Block(arguments, [*scope.ops, Op("scf.yield", ends)])])
        return [like._replace(value=value) for like, value in zip(start, vectors.scopes.add(loop).results, strict=True)]

    def _for(self, op: Op) -> None:
        (block,), trips = op.regions, most_trips(op)
        lanes = [frozenset(names) for names in op.attrs["loop.carried"]]
        inside = list(walk(block.ops))
        marked = bool(self._marks) or any(map(_divides, inside))

        def tiles(values: list[Value]) -> list[Tile]:
            found = [self._values[value] for value in values] + [self._marked([value]) for value in values if marked]
            return [self.vectors.spread(tile, own) for tile, own in zip(found, itertools.cycle(lanes))]

        def bind(values: list[Value], found: list[Tile]) -> None:
            self._values.update(zip(values, found, strict=False))
            self._marks.update(zip(values, found[len(values) :], strict=False))

        def body(carried: list[Tile]) -> list[Tile]:
            bind(block.args[1:], carried)
            self._block(block.ops[:-1])
            return tiles(block.ops[-1].operands)

        end = self.indices.value(trips)
        if "loop.most" in op.attrs:
            end = self.ops.apply("min", *(self.ops.convert(x, DType.I64) for x in (end, self._values[op.operands[1]])))
        bounds = self.ops.constant(0, DType.I64), end
        bind(op.results, self._loop(op.attrs["loop.counter"], trips, *bounds, tiles(op.operands[3:]), body))

    def _if(self, op: Op) -> None:
        with self.vectors.scopes.nested(sealed=True) as scope:
            self._block(op.regions[0].ops[:-1])
        blocks = [Block([], [*scope.ops, Op("scf.yield")]), Block()]
        self.vectors.scopes.add(Op("scf.if", [self._values[op.operands[0]].value], regions=blocks))
