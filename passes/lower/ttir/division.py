"""Correctly rounded quotients in fewer instructions than the assembler's own division, which also branches for each.

The work on the divisor alone is done once for all the elements that share it.
"""

import math

from braze.dialects.types import DType
from braze.passes.lower.common.tiles import Tile
from braze.passes.lower.ttir.arithmetic import GpuArithmetic

_FOUR = range(4)
# The longest count that `by_count` is exact for.
MOST_COUNT = 1 << 20

# Four quotients, from dividends ($4..), divisors ($8..) and their reciprocals ($12..). One step of correction by the
# exact remainder rounds correctly unless something underflows or is not finite. Then a quotient is tiny (under 2^-60)
# or NaN.
_QUICK_QUOTIENTS = [
    *(
        f"mul.rn.f32 ${at}, ${at + 4}, ${at + 12}; neg.f32 t, ${at + 8}; fma.rn.f32 t, ${at}, t, ${at + 4}; "
        f"fma.rn.f32 ${at}, t, ${at + 12}, ${at}; abs.f32 t, ${at}; "
        + ("setp.ge.and.f32 quick, t, 0f21800000, quick;" if at else "setp.ge.f32 quick, t, 0f21800000;")
        for at in _FOUR
    ),
    "@quick bra DONE;",
]
# Most such dividends are zeros, which need only the product. Otherwise all four are divided in the ordinary way.
_OF_ZEROS = [
    *(
        f"setp.neu.f32 some, ${at + 4}, 0f00000000; @!some mul.rn.f32 ${at}, ${at + 4}, ${at + 12}; abs.f32 t, ${at}; "
        "selp.f32 least, 0f21800000, 0f00000000, some; "
        + ("setp.ge.and.f32 quick, t, least, quick;" if at else "setp.ge.f32 quick, t, least;")
        for at in _FOUR
    ),
    "@quick bra DONE;",
]
# A loop, since the assembler leaves this code in the way of the rest, where it must be fetched to be jumped over.
_ORDINARY_QUOTIENTS = [
    *(f"mov.f32 ${at}, ${at + 4}; mov.f32 d{at}, ${at + 8};" for at in _FOUR),
    'mov.u32 left, 4; NEXT: .pragma "nounroll"; div.rn.f32 t, $0, d0;',
    *(f"mov.f32 ${at}, ${at + 1}; mov.f32 d{at}, d{at + 1};" for at in _FOUR[:-1]),
    "mov.f32 $3, t; sub.u32 left, left, 1; setp.ne.u32 some, left, 0; @some bra NEXT;",
]
SHARED_DIVISION = " ".join(
    [
        "{ .reg .pred quick, some; .reg .f32 t, least, d<4>; .reg .u32 left;",
        *_QUICK_QUOTIENTS,
        *_OF_ZEROS,
        *_ORDINARY_QUOTIENTS,
        "DONE: }",
    ]
)
# The same quotients, as the files of release 0.1.0 spell them. The simulator must still know this text.
_DIVISIONS = [f"div.rn.f32 ${at}, ${at + 4}, ${at + 8};" for at in _FOUR]
STORED_DIVISION = " ".join(["{ .reg .pred quick; .reg .f32 t;", *_QUICK_QUOTIENTS, *_DIVISIONS, "DONE: }"])


def _between(ops: GpuArithmetic, x: Tile, low: float, high: float) -> Tile:
    size = ops.apply("abs", x)
    return ops.apply("and", ops.of("ge", size, low), ops.of("le", size, high))


def exact_inverse(divisor: float) -> float | None:
    """Of a power of two that every float type holds, such as the length of a row."""
    return 1 / divisor if 1 <= abs(divisor) <= 2**14 and abs(math.frexp(divisor)[0]) == 0.5 else None


def is_count(divisor: float) -> bool:
    return 1 <= divisor <= MOST_COUNT and divisor == int(divisor)


def by_count(ops: GpuArithmetic, a: Tile, count: float) -> Tile:
    """With no branch: the remainder is exact even if it underflows, and a quotient is a tie or far from one."""
    rough = ops.of("mul", a, 1 / count)
    rest = ops.of("fma", rough, -count, a)
    # Only a subnormal quotient can be a tie. Rounded at this scale, its correction is exactly half a step.
    corrected = ops.of("fma", ops.of("mul", rest, 2**21 / count), 2**-21, rough)
    return _unless_exact(ops, rest, corrected, rough)


def _unless_exact(ops: GpuArithmetic, rest: Tile, corrected: Tile, rough: Tile) -> Tile:
    """A correction would lose the sign of a zero, and make NaN of an infinity."""
    return ops.apply("select", ops.of("gt", ops.apply("abs", rest), 0), corrected, rough)


def of_few(ops: GpuArithmetic, a: Tile, b: Tile) -> Tile:
    """The assembler's division calls a subroutine for a dividend of zero, so a small number stands in for that."""
    zero = ops.of("eq", a, 0)
    quotient = ops.apply("div", ops.apply("select", zero, ops.constant(2.0**-30, DType.F32), a), b)
    return ops.apply("select", zero, ops.apply("mul", a, quotient), quotient)


def of_f32(ops: GpuArithmetic, a: Tile, b: Tile) -> Tile:
    """For tiles with at least four elements a thread. The reciprocal is refined as the assembler refines it."""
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
    return _unless_exact(ops, rest, ops.apply("fma", rest, inverse, rough), rough)
