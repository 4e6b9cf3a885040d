"""Elementwise ops in TTIR, with eager's rounding."""

import math
from collections.abc import Sequence

from braze.dialects.elementwise import COMPARISONS, LIBM_BINARY, LIBM_UNARY
from braze.dialects.types import DType
from braze.passes.ttir.tiles import Tile, Tiles, i32

# For a float, a signed integer, and an unsigned one or a boolean.
NATIVE = {
    "add": ("arith.addf", "arith.addi", "arith.addi"),
    "sub": ("arith.subf", "arith.subi", "arith.subi"),
    "mul": ("arith.mulf", "arith.muli", "arith.muli"),
    "max": ("arith.maximumf", "arith.maxsi", "arith.maxui"),
    "min": ("arith.minimumf", "arith.minsi", "arith.minui"),
    "truncdiv": (None, "arith.divsi", "arith.divui"),
    "rem": (None, "arith.remsi", "arith.remui"),
    "and": (None, "arith.andi", "arith.andi"),
    "or": (None, "arith.ori", "arith.ori"),
    "xor": (None, "arith.xori", "arith.xori"),
    "shl": (None, "arith.shli", "arith.shli"),
    "shr": (None, "arith.shrsi", "arith.shrui"),
    "abs": ("math.absf", "math.absi", None),
    "fma": ("math.fma", None, None),
    "floor": ("math.floor", None, None),
    "ceil": ("math.ceil", None, None),
}
PREDICATES = {"eq": (1, 0, 0), "ne": (13, 1, 1), "lt": (4, 2, 6), "le": (5, 3, 7), "gt": (2, 4, 8), "ge": (3, 5, 9)}
LIBDEVICE = {name: name for name in (*LIBM_UNARY, *LIBM_BINARY, "rsqrt", "trunc", "sqrt")} | {
    "rem": "fmod",
    "round": "rint",
}
# Halfway from the largest value of each 8-bit format to the next step. Only in the second does a tie round up.
FP8_OVERFLOW = {DType.F8E4M3: 464.0, DType.F8E5M2: 61440.0}

LEAST_SHARED = 64
# Four quotients, from dividends ($4..), divisors ($8..) and their reciprocals ($12..). One step of correction by the
# exact remainder rounds correctly unless something underflows or is not finite. Then a quotient is tiny (under 2^-60)
# or NaN, and all four are divided in the ordinary way.
SHARED_DIVISION = " ".join(
    [
        "{ .reg .pred quick; .reg .f32 t;",
        *(
            f"mul.rn.f32 ${at}, ${at + 4}, ${at + 12}; neg.f32 t, ${at + 8}; fma.rn.f32 t, ${at}, t, ${at + 4}; "
            f"fma.rn.f32 ${at}, t, ${at + 12}, ${at}; abs.f32 t, ${at}; "
            + ("setp.ge.and.f32 quick, t, 0f21800000, quick;" if at else "setp.ge.f32 quick, t, 0f21800000;")
            for at in range(4)
        ),
        "@quick bra DONE;",
        *(f"div.rn.f32 ${at}, ${at + 4}, ${at + 8};" for at in range(4)),
        "DONE: }",
    ]
)

PHILOX_ROUNDS = 10
PHILOX_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
PHILOX_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


class Arithmetic:
    def __init__(self, tiles: Tiles) -> None:
        self._tiles = tiles

    def constant(self, value: float, dtype: DType) -> Tile:
        return self.convert(self._tiles.scalar(value, dtype.wide), dtype)

    def factors(self, value: Tile) -> Sequence[Tile] | None:
        return None

    def apply(self, op: str, *args: Tile) -> Tile:
        """The result is in the wide type."""
        each = self._tiles.each
        if op == "select" and args[1].dtype is args[2].dtype and args[1].dtype not in FP8_OVERFLOW:
            return each("arith.select", *args)
        args = tuple(self.convert(arg, arg.dtype.wide) for arg in args)
        dtype = args[-1].dtype
        column = 0 if dtype.is_float else 1 if dtype.kind == "signed" else 2
        if op in COMPARISONS:
            name = "arith.cmpf" if dtype.is_float else "arith.cmpi"
            return each(name, *args, to=DType.BOOL, predicate=PREDICATES[op][column])
        if dtype is DType.BOOL and op in ("max", "min"):
            return self.apply("or" if op == "max" else "and", *args)
        if native := NATIVE.get(op, (None,) * 3)[column]:
            return each(native, *args)
        match op, dtype:
            case "select", _:
                return each("arith.select", *args)
            case "abs", _:
                return args[0]
            case "not", _:
                return self.apply("xor", *args, self.constant(-1, dtype))
            case "neg", _:
                return self.apply("sub", self.constant(-0.0 if dtype.is_float else 0, dtype), *args)
            case "div", DType.F32 if self._shares_divisor(*args):
                return self._divide_by_shared(*args)
            case "div", _:
                return each("tt.precise_divf" if dtype is DType.F32 else "arith.divf", *args)
            case "sqrt", DType.F32:
                return each("tt.precise_sqrt", *args)
            case "fast_exp", DType.F32:
                return self._instruction(
                    "ex2.approx.ftz.f32", self.apply("mul", *args, self.constant(math.log2(math.e), dtype))
                )
            case "fast_exp", _:
                return self.apply("exp", *args)
            case "fast_recip", DType.F32:
                return self._instruction("rcp.approx.ftz.f32", *args)
            case "fast_recip", _:
                return self.apply("div", self.constant(1, dtype), *args)
        symbol = f"__nv_{LIBDEVICE[op]}{'f' if dtype is DType.F32 else ''}"
        return each("tt.extern_elementwise", *args, libname="", libpath="", symbol=symbol, pure=True)

    def divide(self, op: str, a: Tile, b: Tile) -> Tile:
        """A `truncdiv` or `rem` whose dividend may be negative.

        Triton takes a run of consecutive dividends to be positive, and would give -8 and -7 the same quotient by 8.
        It knows nothing about their magnitudes.
        """
        if a.dtype.kind != "signed" or a.value not in self._tiles.counting or b == self.constant(1, b.dtype):
            return self.apply(op, a, b)
        unsigned = "arith.divui" if op == "truncdiv" else "arith.remui"
        size = self._tiles.each(unsigned, self.apply("abs", a), self.apply("abs", b))
        sign = self.apply("xor", a, b) if op == "truncdiv" else a
        return self.apply("select", self.apply("lt", sign, self.constant(0, a.dtype)), self.apply("neg", size), size)

    def _shares_divisor(self, a: Tile, b: Tile) -> bool:
        """Whether each thread divides several neighbouring elements by one value."""
        fastest = max(a.lanes, key=self._tiles.order.index, default=None)
        return fastest is not None and fastest not in b.lanes and self._tiles.sizes[fastest] >= LEAST_SHARED

    def _divide_by_shared(self, a: Tile, b: Tile) -> Tile:
        """The correctly rounded quotient in a third of the instructions, where one divisor serves many elements."""
        size = self.apply("abs", b)
        low, high = (self.constant(2.0**power, DType.F32) for power in (-40, 100))
        ordinary = self.apply("and", self.apply("ge", size, low), self.apply("le", size, high))
        inverse = self._tiles.each("tt.precise_divf", self.constant(1, DType.F32), b)
        inverse = self.apply("select", ordinary, inverse, self.constant(math.nan, DType.F32))
        return self._assembly(SHARED_DIVISION, ",".join(["=&f"] * 4 + ["f"] * 12), 4, a, b, inverse)

    def _instruction(self, name: str, tile: Tile) -> Tile:
        return self._assembly(f"{name} $0, $1;", "=f,f", 1, tile)

    def _assembly(self, text: str, constraints: str, elements: int, *tiles: Tile) -> Tile:
        attrs = {"asm_string": text, "constraints": constraints, "pure": True, "packed_element": i32(elements)}
        return self._tiles.each("tt.elementwise_inline_asm", *tiles, to=DType.F32, **attrs)

    def bitcast(self, tile: Tile, dtype: DType) -> Tile:
        if tile.value.op and tile.value.op.name == "tt.fp_to_fp" and tile.dtype.bits == 8:
            # ptxas merges the packing for byte arithmetic into the conversion, and loses the conversion's other users.
            # A detour through a 32-bit move keeps the two apart.
            word = self.bitcast(self.convert(self._tiles.each("tt.bitcast", tile, to=DType.U8), DType.U32), DType.F32)
            tile = self.convert(self.bitcast(self._instruction("mov.b32", word), DType.U32), DType.U8)
        same = not tile.dtype.is_float and not dtype.is_float
        return (
            tile._replace(dtype=dtype)
            if same or tile.dtype is dtype
            else self._tiles.each("tt.bitcast", tile, to=dtype)
        )

    def convert(self, tile: Tile, to: DType) -> Tile:
        each, source = self._tiles.each, tile.dtype
        if source is to:
            return tile
        if source in FP8_OVERFLOW:
            return self.convert(each("tt.fp_to_fp", tile, to=DType.F16), to)
        if source is not source.wide:
            return self.convert(each("arith.extf", tile, to=DType.F32), to)
        if to is DType.BOOL:
            return self.apply("ne", tile, self.constant(0, source))
        if to is not to.wide:
            return self._narrowed(tile, to)
        if source.is_float and to.is_float:
            return each("arith.extf" if to is DType.F64 else "arith.truncf", tile, to=to)
        if source.is_float:
            # Eager goes through a wider integer, so that a value out of a small type's range wraps.
            through = DType.I64 if to in (DType.U8, DType.I64) else to if to.bits >= 32 else DType.I32
            return self.convert(
                each("arith.fptosi" if through.kind == "signed" else "arith.fptoui", tile, to=through), to
            )
        if to.is_float:
            return each("arith.sitofp" if source.kind == "signed" else "arith.uitofp", tile, to=to)
        if source is not DType.BOOL and source.bits >= to.bits:
            return tile._replace(dtype=to) if source.bits == to.bits else each("arith.trunci", tile, to=to)
        return each("arith.extsi" if source.kind == "signed" else "arith.extui", tile, to=to)

    def _narrowed(self, tile: Tile, to: DType) -> Tile:
        """Eager rounds to f32 first, and then to the narrow type."""
        single = self.convert(tile, DType.F32)
        if single.value.op and single.value.op.name in ("arith.sitofp", "arith.uitofp", "arith.truncf"):
            # MLIR would fold the two roundings into one. Adding -0 changes no value, but it would fold that away too.
            single = self.apply("fma", single, self.constant(1, DType.F32), self.constant(-0.0, DType.F32))
        if to not in FP8_OVERFLOW:
            return self._tiles.each("arith.truncf", single, to=to)
        # The instruction saturates, where eager gives NaN, or infinity if the format has one.
        size, limit = self.apply("abs", single), self.constant(FP8_OVERFLOW[to], DType.F32)
        if to is DType.F8E4M3:
            single = self.apply("select", self.apply("gt", size, limit), self.constant(math.nan, DType.F32), single)
        rounded = self._tiles.each("tt.fp_to_fp", single, to=to, rounding=i32(1))
        if to is DType.F8E4M3:
            return rounded
        past = self.convert(self.apply("ge", size, limit), DType.U8)
        return self.bitcast(self.apply("add", self.bitcast(rounded, DType.U8), past), to)

    def philox(self, seed: Tile, offset: Tile, subsequence: Tile, word: Tile) -> Tile:
        """Lanes that differ only in `word` compute the same rounds, which the code generator then does once."""

        def halves(tile: Tile) -> list[Tile]:
            if tile.dtype.bits == 32:
                return [self.convert(tile, DType.U32), self.constant(0, DType.U32)]
            high = self.apply("shr", tile, self.constant(32, tile.dtype))
            return [self.convert(tile, DType.U32), self.convert(high, DType.U32)]

        key = halves(seed)
        state = [*halves(self.apply("shr", offset, self.constant(2, offset.dtype))), *halves(subsequence)]
        for _ in range(PHILOX_ROUNDS):
            mixed = []
            for source, other, which in ((2, 1, 1), (0, 3, 0)):
                scale = self.constant(PHILOX_MULTIPLIERS[which], DType.U32)
                high = self._tiles.each("tt.mulhiui", state[source], scale)
                mixed.append(self.apply("xor", self.apply("xor", high, state[other]), key[1 - which]))
                mixed.append(self.apply("mul", state[source], scale))
            state = mixed
            steps = zip(key, PHILOX_KEY_STEPS, strict=True)
            key = [self.apply("add", half, self.constant(step, DType.U32)) for half, step in steps]
        result = state[3]
        for at in range(3):
            result = self.apply("select", self.apply("eq", word, self.constant(at, word.dtype)), state[at], result)
        return result
