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
# A correctly rounded root with no branch. The assembler's own calls a subroutine for a zero, such as a masked row's
# variance. A tiny number is scaled by 2^64 first. Zero and infinity, which give NaN on the way, are their own roots.
SQUARE_ROOT = (
    "{ .reg .pred tiny, own; .reg .f32 x, r, s, t; setp.lt.f32 tiny, $1, 0f0F800000; mov.f32 x, $1; "
    "@tiny mul.rn.f32 x, x, 0f5F800000; rsqrt.approx.ftz.f32 r, x; mul.rn.f32 s, x, r; mul.rn.f32 r, r, 0f3F000000; "
    "neg.f32 t, s; fma.rn.f32 t, t, s, x; fma.rn.f32 s, t, r, s; @tiny mul.rn.f32 s, s, 0f2F800000; "
    "setp.ge.f32 own, x, 0f00000000; setp.nan.and.f32 own, t, t, own; selp.f32 $0, x, s, own; }"
)


class GpuArithmetic(EagerArithmetic):
    """`converts_fp8` says that the GPU has instructions for 8-bit floats. Triton's substitutes for them are wrong.

    `in_pairs` says that it has instructions for two bf16s at once.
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
            case "div", _:
                return each("tt.precise_divf" if dtype is DType.F32 else "arith.divf", *args)
            case "sqrt", DType.F32:
                return self.assembly(SQUARE_ROOT, "=f,f", 1, *args)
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

    def to_tf32(self, tile: Tile) -> Tile:
        """Tensor cores would cut the last bits off, where the library rounds them."""
        return self.assembly(TO_TF32, "=f,f", 1, tile)

    def _instruction(self, name: str, tile: Tile) -> Tile:
        return self.assembly(f"{name} $0, $1;", "=f,f", 1, tile)

    def assembly(self, text: str, constraints: str, elements: int, *tiles: Tile) -> Tile:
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
            return self.convert(self.assembly(THROUGH_BF16, "=f,=f,f,f", 2, unrounded), to)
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
