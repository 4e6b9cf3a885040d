"""Functions that are written out: the commonest in f32, since a call spills every register, and one that C lacks.

The polynomials are minimax fits on the intervals given. With their rounding, each function is within 2 ulp.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from braze.dialects.types import DType
from braze.passes.ttir.tiles import Tile

if TYPE_CHECKING:
    from braze.passes.llvm.arithmetic import VectorArithmetic as Ops

# (exp(r) - 1 - r) / r^2, for |r| up to log(2) / 2.
EXP = 0.49999994, 0.166665196, 0.0416683927, 0.00836878084, 0.00138144672
# erf(x) / x - 1 in x^2, up to 1; and log(erfc(x)) / x + 1, from 1 to 4.
ERF = 0.128379166, -0.37612626, 0.112836003, -0.0268544443, 0.00518953567, -0.000802084222, 7.88912294e-05
ERFC = (
    *(-0.128599584, -0.63541013, -0.105669051, 0.0230916291),
    *(-0.00318200816, 0.000138747011, 2.84358812e-05, -3.55704765e-06),
)
# (tanh(x) / x - 1) / x^2 in x^2, for x up to 0.625.
TANH = -0.333332837, 0.133314908, -0.0537434965, 0.0206505861, -0.0057170447

# Added to a small f32, this leaves the nearest integer in its last bits, with an exponent's bias.
ROUNDER = 1.5 * 2**23 + 127
# log(2) in two parts. The first has few bits, so that its multiples are exact.
LOG2_HIGH = 355 / 512
LOG2_LOW = math.log(2) - LOG2_HIGH
ERFINV_STEPS = 3


def _polynomial(ops: Ops, coefficients: Sequence[float], x: Tile) -> Tile:
    total = ops.constant(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = ops.of("fma", total, x, coefficient)
    return total


def _reduced(ops: Ops, x: Tile, low: float, high: float) -> tuple[Tile, Tile]:
    """`exp(x)` as a number near 1, and `ROUNDER` plus the power of two that scales it."""
    of = ops.of
    x = of("min", of("max", x, low), high)
    rounded = of("fma", x, math.log2(math.e), ROUNDER)
    power = of("sub", rounded, ROUNDER)
    rest = of("fma", power, -LOG2_LOW, of("fma", power, -LOG2_HIGH, x))
    return _polynomial(ops, (1, 1, *EXP), rest), ops.bitcast(rounded, DType.I32)


def _power(ops: Ops, biased: Tile) -> Tile:
    return ops.bitcast(ops.of("shl", biased, 23), DType.F32)


def fast_exp(ops: Ops, x: Tile) -> Tile:
    """Gives 0 for the least denormals, and infinity from 88.4 rather than 88.7."""
    near_one, biased = _reduced(ops, x, -88, 89)
    return ops.of("mul", near_one, _power(ops, biased))


def exp(ops: Ops, x: Tile) -> Tile:
    """Scales in two steps, since the power itself may be beyond an f32."""
    of = ops.of
    near_one, biased = _reduced(ops, x, -104, 89)
    # Only the last nine bits of each count, and those of `ROUNDER` are its bias.
    half = of("shr", of("add", biased, 127), 1)
    return of("mul", of("mul", near_one, _power(ops, half)), _power(ops, of("sub", of("add", biased, 127), half)))


def erf(ops: Ops, x: Tile) -> Tile:
    of = ops.of
    size = of("min", of("abs", x), 4)
    small = of("fma", _polynomial(ops, ERF, of("mul", size, size)), size, size)
    large = of("sub", 1, fast_exp(ops, of("fma", _polynomial(ops, ERFC, size), size, of("neg", size))))
    return of("copysign", of("select", of("lt", size, 1), small, large), x)


def tanh(ops: Ops, x: Tile) -> Tile:
    of = ops.of
    size = of("min", of("abs", x), 10)
    square = of("mul", size, size)
    small = of("fma", of("mul", _polynomial(ops, TANH, square), square), size, size)
    large = of("sub", 1, of("div", 2, of("add", fast_exp(ops, of("add", size, size)), 1)))
    return of("copysign", of("select", of("lt", size, 0.625), small, large), x)


def erfinv(ops: Ops, y: Tile) -> Tile:
    """In f64: Winitzki's estimate, and then Halley's method."""
    of, size = ops.of, ops.of("abs", y)
    log = of("add", of("log1p", size), of("log1p", of("neg", size)))
    middle = of("fma", log, 0.5, 2 / (math.pi * 0.147))
    x = of("sqrt", of("max", of("sub", of("sqrt", of("fma", log, -1 / 0.147, of("mul", middle, middle))), middle), 0))
    # The estimate cancels near 0, where the first term of the series is better.
    x = of("select", of("lt", size, 0.01), of("mul", size, math.sqrt(math.pi) / 2), x)
    for _ in range(ERFINV_STEPS):
        near, far = of("sub", of("erf", x), size), of("sub", of("sub", 1, size), of("erfc", x))
        error = of("select", of("lt", size, 0.5), near, far)
        step = of("mul", of("mul", error, math.sqrt(math.pi) / 2), of("exp", of("mul", x, x)))
        x = of("sub", x, of("div", step, of("fma", x, step, 1)))
    return of("copysign", of("select", of("eq", size, 1), math.inf, x), y)


SINGLE: dict[str, Callable[[Ops, Tile], Tile]] = {"fast_exp": fast_exp, "exp": exp, "erf": erf, "tanh": tanh}
