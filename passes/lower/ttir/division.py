"""Correctly rounded quotients in fewer instructions than the assembler's own division, which also branches for each.

The work on the divisor alone is done once for all the elements that share it.
"""

import math

from braze.dialects.types import DType
from braze.passes.lower.common.tiles import Tile
from braze.passes.lower.ttir.arithmetic import GpuArithmetic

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


def _between(ops: GpuArithmetic, x: Tile, low: float, high: float) -> Tile:
    size = ops.apply("abs", x)
    return ops.apply("and", ops.of("ge", size, low), ops.of("le", size, high))


def exact_inverse(divisor: float) -> float | None:
    """Of a power of two that every float type holds, such as the length of a row."""
    return 1 / divisor if 1 <= abs(divisor) <= 2**14 and abs(math.frexp(divisor)[0]) == 0.5 else None


def of_f32(ops: GpuArithmetic, a: Tile, b: Tile) -> Tile:
    """For tiles of which a thread holds several elements. The reciprocal is refined as the assembler refines it."""
    rough = ops.apply("fast_recip", b)
    inverse = ops.apply("fma", rough, ops.of("fma", ops.apply("neg", b), rough, 1), rough)
    inverse = ops.apply("select", _between(ops, b, 2.0**-40, 2.0**100), inverse, ops.constant(math.nan, DType.F32))
    return ops.assembly(SHARED_DIVISION, ",".join(["=&f"] * 4 + ["f"] * 12), 4, a, b, inverse)


def of_bf16(ops: GpuArithmetic, a: Tile, b: Tile) -> Tile:
    """To be rounded to bf16. A quotient of two is a tie or 2^-17 from one, and an approximate reciprocal is closer.

    Both are scaled where the reciprocal would leave the normal range.
    """
    size, (up, same, down) = ops.apply("abs", b), (ops.constant(2.0**power, DType.F32) for power in (64, 0, -64))
    scale = ops.apply("select", ops.of("gt", size, 2.0**100), down, same)
    scale = ops.apply("select", ops.of("lt", size, 2.0**-100), up, scale)
    return ops.apply("mul", ops.apply("mul", a, scale), ops.apply("fast_recip", ops.apply("mul", b, scale)))


def of_f16(ops: GpuArithmetic, a: Tile, b: Tile) -> Tile:
    """To be rounded to fp16. Nothing can leave an f32's range, so one step of correction always suffices."""
    inverse = ops.apply("fast_recip", b)
    rough = ops.apply("mul", a, inverse)
    rest = ops.apply("fma", ops.apply("neg", b), rough, a)
    # The step would lose the sign of a zero, and make NaN of an infinity.
    return ops.apply("select", ops.of("gt", ops.apply("abs", rest), 0), ops.apply("fma", rest, inverse, rough), rough)
