"""Arithmetic on several narrow values in one register. Each result is exact.

The converting instructions run at an eighth of the others' rate, so they can decide whether a kernel keeps up with
memory: one that rounds at every step, or a product that uses each weight once.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from braze.dialects.graph import Op, Value, walk
from braze.dialects.types import DType
from braze.passes.lower.common.tiles import Tile, i32
from braze.passes.lower.ttir.arithmetic import GpuArithmetic

_PAIRED = {
    "braze.add": "arith.addf",
    "braze.sub": "arith.subf",
    "braze.mul": "arith.mulf",
    "braze.max": "arith.maximumf",
    "braze.min": "arith.minimumf",
}
# For each type: its name, the upper byte of the power of two whose last bit is worth 1, and the bits of -1.
_HALVES = {DType.BF16: ("bf16", 0x43, 0xBF80), DType.F16: ("f16", 0x64, 0xBC00)}
WIDEN_PAIR = "{ .reg .b32 v; mov.b32 v, $2; shl.b32 $0, v, 16; and.b32 $1, v, 0xffff0000; }"
# Under the upper bytes of 2^23, a byte with its sign flipped makes that power plus 128 plus its value.
_WIDEN_BYTE = "prmt.b32 a, v, 0x4b000000, 0x765{0}; mov.b32 f, a; sub.rn.f32 ${0}, f, 0f4b000080; "
WIDEN_BYTES = (
    "{ .reg .b32 v, a; .reg .f32 f; xor.b32 v, $4, 0x80808080; " + "".join(map(_WIDEN_BYTE.format, range(4))) + "}"
)
_MASKS = [(1 << count) - 1 for count in range(1, 8)]


class Field(NamedTuple):
    """`bits` of a byte, from bit `shift` on, as a 16-bit float. A whole byte is signed."""

    shift: int
    bits: int
    to: DType

    @property
    def assembly(self) -> str:
        """For four bytes. Under the right upper byte, seven bits make the power of two plus their value.

        Less that power, or less what the sign bit alone makes, that is the value.
        """
        name, upper, minus_one = _HALVES[self.to]
        low, sign = (1 << min(self.bits, 7)) - 1, 0x80 if self.bits == 8 else 0
        lines = [f"shr.b32 v, $2, {self.shift}", f"and.b32 s, v, {sign * 0x01010101}"]
        lines += [f"and.b32 v, v, {low * 0x01010101}", f"mov.b32 m, {minus_one * 0x10001}"]
        for result, picks in enumerate((0x4140, 0x4342)):
            lines += [f"prmt.b32 {half}, {word}, {upper}, {picks}" for half, word in ("av", "bs")]
            lines.append(f"fma.rn.{name}x2 ${result}, b, m, a")
        return "{ .reg .b32 v, s, m, a, b; " + "; ".join(lines) + "; }"


FIELDS = [Field(shift, bits, to) for to in _HALVES for shift in range(8) for bits in range(1, 9 - shift)]


def number(value: Value) -> float:
    """NaN if it is not a constant."""
    return value.op.attrs["value"] if value.op and value.op.name == "braze.constant" else math.nan


def _field(convert: Op) -> tuple[Value, Field] | None:
    """The byte that a conversion takes its bits from, through a mask and a shift."""
    (source,), shift, bits = convert.operands, 0, 8
    if source.dtype not in (DType.I8, DType.U8) or convert.result.dtype not in _HALVES:
        return None
    if (op := source.op) and op.name == "braze.and" and (mask := number(op.operands[1])) in _MASKS:
        source, bits = op.operands[0], int(mask).bit_length()
    count = number(op.operands[1]) if (op := source.op) and op.name == "braze.shr" else 0
    # A signed shift brings in copies of the sign, which only a mask can take out again.
    if op and count in range(1, 8) and (source.dtype is DType.U8 or bits + count <= 8):
        source, shift, bits = op.operands[0], int(count), min(bits, 8 - int(count))
    return (source, Field(shift, bits, convert.result.dtype)) if bits < 8 or source.dtype is DType.I8 else None


def from_bytes(ops: GpuArithmetic, convert: Op, values: Mapping[Value, Tile]) -> Tile | None:
    if (found := _field(convert)) is None or not values[found[0]].lanes:
        return None
    source, field = found
    attrs = {"asm_string": field.assembly, "constraints": "=r,=r,r", "pure": True, "packed_element": i32(4)}
    return ops.tiles.each("tt.elementwise_inline_asm", values[source], to=field.to, **attrs)


def is_on_halves(op: Op) -> bool:
    """Whether its result is a 16-bit float, and its operands are values of that type."""
    dtype = op.result.dtype
    return dtype in _HALVES and all(x.dtype is dtype or number(x) in range(-256, 257) for x in op.operands)


def in_pairs(ops: GpuArithmetic, op: Op, values: Mapping[Value, Tile]) -> Tile | None:
    """These ops on 16-bit floats round as they would through f32, and two take one instruction."""
    if op.name not in _PAIRED or not is_on_halves(op):
        return None
    return ops.tiles.each(_PAIRED[op.name], *(ops.convert(values[value], op.result.dtype) for value in op.operands))


def widen_in_pairs(ops: Iterable[Op], least: int = 1) -> None:
    """From bf16 to f32, in tiles of at least so many elements.

    Triton would take each register apart as soon as it is loaded, hold both halves, and spend three instructions.
    """
    for op in (op for op in ops if op.name == "arith.extf" and str(op.operands[0].type).endswith("bf16>")):
        *sizes, element = str(op.result.type).removeprefix("tensor<").split("x")
        if element == "f32>" and math.prod(map(int, sizes)) >= least:
            op.name = "tt.elementwise_inline_asm"
            op.attrs = {"asm_string": WIDEN_PAIR, "constraints": "=r,=r,r", "pure": True, "packed_element": i32(2)}


def widen_bytes(ops: list[Op]) -> list[Op]:
    """From i8 straight to f32, where it would go through 16 bits. That takes half the instructions on integers."""
    whole = {field.assembly for field in FIELDS if field.bits == 8}
    for op in walk(ops):
        source = op.operands[0].op if op.name == "arith.extf" and str(op.result.type).endswith("xf32>") else None
        if source and source.attrs.get("asm_string") in whole:
            op.name, op.operands = source.name, list(source.operands)
            op.attrs = source.attrs | {"asm_string": WIDEN_BYTES, "constraints": "=f,=f,=f,=f,r"}
    return ops
