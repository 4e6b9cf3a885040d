"""Elementwise ops in TTIR, with eager's rounding."""

import math

from braze.dialects.ops.elementwise import LIBM_BINARY, LIBM_UNARY
from braze.dialects.types import DType
from braze.passes.lower.common import fp8
from braze.passes.lower.common.arithmetic import FP8_OVERFLOW, EagerArithmetic
from braze.passes.lower.common.tiles import Tile, i32
from braze.passes.lower.ttir.tiles import Tiles

LIBDEVICE = {
    **{name: name for name in (*LIBM_UNARY, *LIBM_BINARY, "rsqrt", "trunc", "sqrt")},
    "rem": "fmod",
    "round": "rint",
}

TO_TF32 = "{ .reg .b32 t; cvt.rna.tf32.f32 t, $1; mov.b32 $0, t; }"
THROUGH_BF16 = (
    "{ .reg .b32 t, u; cvt.rn.bf16x2.f32 t, $3, $2; shl.b32 u, t, 16; mov.b32 $0, u; and.b32 u, t, 0xFFFF0000; "
    "mov.b32 $1, u; }"
)
LEAST_SHARED = 64
# Four quotients, from dividends ($4..), divisors ($8..) and their reciprocals ($12..). One step of correction by the
# exact remainder rounds correctly unless something underflows or is not finite. Then a quotient is tiny (under 2^-60)
# or NaN, and is divided in the ordinary way. That is slowest for a dividend of zero, which needs only the product.
_QUICK_QUOTIENTS = [
    *(
        f"mul.rn.f32 ${at}, ${at + 4}, ${at + 12}; neg.f32 t, ${at + 8}; fma.rn.f32 t, ${at}, t, ${at + 4}; "
        f"fma.rn.f32 ${at}, t, ${at + 12}, ${at}; abs.f32 t, ${at}; "
        + ("setp.ge.and.f32 quick, t, 0f21800000, quick;" if at else "setp.ge.f32 quick, t, 0f21800000;")
        for at in range(4)
    ),
    "@quick bra DONE;",
]
_DIVISIONS = [f"div.rn.f32 ${at}, ${at + 4}, ${at + 8};" for at in range(4)]
_UNLESS_ZERO = [
    f"setp.eq.f32 zero, ${at + 4}, 0f00000000; setp.num.and.f32 zero, ${at + 12}, ${at + 12}, zero; "
    f"abs.f32 t, ${at}; setp.ge.or.f32 quick, t, 0f21800000, zero; "
    f"@zero mul.rn.f32 ${at}, ${at + 4}, ${at + 12}; @!quick {division}"
    for at, division in enumerate(_DIVISIONS)
]
SHARED_DIVISION = " ".join(["{ .reg .pred quick, zero; .reg .f32 t;", *_QUICK_QUOTIENTS, *_UNLESS_ZERO, "DONE: }"])
# The same quotients, as the files of release 0.1.0 spell them. The simulator must still know this text.
STORED_DIVISION = " ".join(["{ .reg .pred quick; .reg .f32 t;", *_QUICK_QUOTIENTS, *_DIVISIONS, "DONE: }"])


class GpuArithmetic(EagerArithmetic):
    """`converts_fp8` says that the GPU has instructions for 8-bit floats. Triton's substitutes for them are wrong.

    `in_pairs` is for a kernel that is bound by arithmetic: it works on two 16-bit floats at once wherever it can.
    """

    tiles: Tiles

    def __init__(self, tiles: Tiles, converts_fp8: bool = False, in_pairs: bool = False) -> None:
        super().__init__(tiles)
        self._converts_fp8, self.in_pairs = converts_fp8, in_pairs

    def on_floats(self, op: str, *args: Tile) -> Tile:
        each, dtype = self.tiles.each, args[-1].dtype
        match op, dtype:
            case "max" | "min", _:
                return each("arith.maximumf" if op == "max" else "arith.minimumf", *args)
            case "neg", _:
                return self.apply("sub", self.constant(-0.0, dtype), *args)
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
        if a.dtype.kind != "signed" or a.value not in self.tiles.counting or b == self.constant(1, b.dtype):
            return self.apply(op, a, b)
        unsigned = "arith.divui" if op == "truncdiv" else "arith.remui"
        size = self.tiles.each(unsigned, self.apply("abs", a), self.apply("abs", b))
        sign = self.apply("xor", a, b) if op == "truncdiv" else a
        return self.apply("select", self.apply("lt", sign, self.constant(0, a.dtype)), self.apply("neg", size), size)

    def _shares_divisor(self, a: Tile, b: Tile) -> bool:
        """Whether each thread divides several neighbouring elements by one value."""
        fastest = max(a.lanes, key=self.tiles.order.index, default=None)
        return fastest is not None and fastest not in b.lanes and self.tiles.sizes[fastest] >= LEAST_SHARED

    def _divide_by_shared(self, a: Tile, b: Tile) -> Tile:
        """The correctly rounded quotient in a third of the instructions, where one divisor serves many elements."""
        size = self.apply("abs", b)
        low, high = (self.constant(2.0**power, DType.F32) for power in (-40, 100))
        ordinary = self.apply("and", self.apply("ge", size, low), self.apply("le", size, high))
        inverse = self.tiles.each("tt.precise_divf", self.constant(1, DType.F32), b)
        inverse = self.apply("select", ordinary, inverse, self.constant(math.nan, DType.F32))
        return self._assembly(SHARED_DIVISION, ",".join(["=&f"] * 4 + ["f"] * 12), 4, a, b, inverse)

    def to_tf32(self, tile: Tile) -> Tile:
        """Tensor cores would cut the last bits off, where the library rounds them."""
        return self._assembly(TO_TF32, "=f,f", 1, tile)

    def _instruction(self, name: str, tile: Tile) -> Tile:
        return self._assembly(f"{name} $0, $1;", "=f,f", 1, tile)

    def _assembly(self, text: str, constraints: str, elements: int, *tiles: Tile) -> Tile:
        attrs = {"asm_string": text, "constraints": constraints, "pure": True, "packed_element": i32(elements)}
        return self.tiles.each("tt.elementwise_inline_asm", *tiles, to=DType.F32, **attrs)

    def bitcast(self, tile: Tile, dtype: DType) -> Tile:
        if tile.value.op and tile.value.op.name == "tt.fp_to_fp" and tile.dtype.bits == 8:
            # ptxas merges the packing for byte arithmetic into the conversion, and loses the conversion's other users.
            # A detour through a 32-bit move keeps the two apart.
            word = self.bitcast(self.convert(self.tiles.each("tt.bitcast", tile, to=DType.U8), DType.U32), DType.F32)
            tile = self.convert(self.bitcast(self._instruction("mov.b32", word), DType.U32), DType.U8)
        if tile.dtype is dtype or not (tile.dtype.is_float or dtype.is_float):
            return tile._replace(dtype=dtype)
        return self.tiles.each("tt.bitcast", tile, to=dtype)

    def convert(self, tile: Tile, to: DType) -> Tile:
        if tile.dtype is to or tile.dtype is tile.dtype.wide:
            return super().convert(tile, to)
        if tile.dtype in FP8_OVERFLOW and not self._converts_fp8:
            return self.convert(fp8.decoded(self, self.bitcast(tile, DType.U8), tile.dtype), to)
        if tile.dtype in FP8_OVERFLOW:
            return self.convert(self.tiles.each("tt.fp_to_fp", tile, to=DType.F16), to)
        op = tile.value.op
        if self.in_pairs and tile.dtype is DType.BF16 and tile.lanes and op and op.name == "arith.truncf":
            # LLVM would round one value at a time, with an instruction that runs at an eighth of the usual rate.
            unrounded = Tile(op.operands[0], tile.lanes, "f32", DType.F32)
            return self.convert(self._assembly(THROUGH_BF16, "=f,=f,f,f", 2, unrounded), to)
        return self.convert(self.tiles.each("arith.extf", tile, to=DType.F32), to)

    def disguised(self, tile: Tile) -> Tile:
        """The same f32 or f64, made by an op that MLIR's passes do not see through. They would fold a sum with -0."""
        return self.of("fma", tile, 1, -0.0)

    def narrowed(self, tile: Tile, to: DType) -> Tile:
        single = self.convert(tile, DType.F32)
        if single.value.op and single.value.op.name in ("arith.sitofp", "arith.uitofp", "arith.truncf"):
            # MLIR would fold the two roundings into one.
            single = self.disguised(single)
        if to not in FP8_OVERFLOW:
            return self.tiles.each("arith.truncf", single, to=to)
        if not self._converts_fp8:
            return self.bitcast(fp8.encoded(self, single, to), to)
        # The instruction saturates, where eager gives NaN, or infinity if the format has one.
        size, limit = self.apply("abs", single), self.constant(FP8_OVERFLOW[to], DType.F32)
        if to is DType.F8E4M3:
            single = self.apply("select", self.apply("gt", size, limit), self.constant(math.nan, DType.F32), single)
        rounded = self.tiles.each("tt.fp_to_fp", single, to=to, rounding=i32(1))
        if to is DType.F8E4M3:
            return rounded
        past = self.convert(self.apply("ge", size, limit), DType.U8)
        return self.bitcast(self.apply("add", self.bitcast(rounded, DType.U8), past), to)

    def multiply_high(self, a: Tile, b: Tile) -> Tile:
        return self.tiles.each("tt.mulhiui", a, b)
