"""Float functions on float32 and float64 arrays: libdevice, the approximate PTX instructions, and what NumPy lacks."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from braze.passes.lower.ttir.arithmetic import SQUARE_ROOT, TO_TF32
from braze.passes.lower.ttir.division import SHARED_DIVISION, STORED_DIVISION
from braze.runtime.devices.simulator.formats import UNSIGNED, Array, round_to_odd

Function = Callable[..., Any]


def _each(function: Callable[[float], float]) -> Function:
    return lambda x: np.fromiter(map(function, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _in_double(function: Function) -> Function:
    """NumPy's float32 routines are off by a few ulp, and differently on each CPU."""
    return lambda *operands: function(*(x.astype(np.float64, copy=False) for x in operands))


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


_erf, _erfc = _each(math.erf), _each(math.erfc)
_ERF_STEPS = 256
_ERF_KNOTS = np.arange(4 * _ERF_STEPS + 1) / _ERF_STEPS  # erf(4) rounds to 1 in float32
_ERF_VALUES = _erf(_ERF_KNOTS)
_ERF_SLOPES = np.exp(-(_ERF_KNOTS**2)) * (2 / math.sqrt(math.pi))


def erf(x: Array) -> Any:
    if x.dtype == np.float64:
        return _erf(x)
    # GELU is too common for a Python call per element: use a cubic Taylor step from the nearest knot.
    magnitude = np.minimum(np.abs(x), 4).astype(np.float64)
    index = np.rint(np.fmin(magnitude, 4) * _ERF_STEPS).astype(np.intp)
    knot = index / _ERF_STEPS
    step = magnitude - knot
    series = step * (1 + step * (step * (2 * knot * knot - 1) / 3 - knot))
    return np.copysign(_ERF_VALUES.take(index) + _ERF_SLOPES.take(index) * series, x)


def _erfinv(y: Array) -> Any:
    """Winitzki's estimate, then Halley's iteration. The tail goes through erfc, which keeps its digits."""
    target = np.abs(y)
    log = np.log1p(-target) + np.log1p(target)
    middle = 2 / (math.pi * 0.147) + log / 2
    x = np.where(target < 0.01, target * (math.sqrt(math.pi) / 2), np.sqrt(np.sqrt(middle**2 - log / 0.147) - middle))
    for _ in range(3):
        residual = np.where(target < 0.5, _erf(x) - target, 1 - target - _erfc(x))
        x = x - residual / (2 / math.sqrt(math.pi) * np.exp(-x * x) + x * residual)
    return np.copysign(np.where(target == 1, np.inf, x), y)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _halves(x: Array) -> tuple[Array, Array]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def fma(a: Array, b: Array, c: Array) -> Any:
    """Rounds to the exact result in float32 and narrower; float64 is exact but for rare ties and extreme exponents."""
    if a.dtype == np.float32:
        return round_to_odd(*_two_sum(a.astype(np.float64) * b, c.astype(np.float64)))
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    total, error = _two_sum(product, c)
    error = error + (a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low)
    return np.where(np.isfinite(error) & (error != 0), total + error, total)


def with_ordered_zeros(extremum: Function, merge_bits: Function) -> Function:
    """The GPU's min and max put -0 below +0, where NumPy returns either."""

    def function(a: Array, b: Array) -> Any:
        result, equal = extremum(a, b), a == b
        if not equal.any():
            return result
        bits = UNSIGNED[a.itemsize]
        return np.where(equal, merge_bits(a.view(bits), b.view(bits)).view(a.dtype), result)

    return function


def _flushing(function: Function) -> Function:
    def flush(x: Array) -> Array:
        subnormal = np.abs(x) < 2.0**-126
        return np.where(subnormal, np.copysign(np.float32(0), x), x) if subnormal.any() else x

    return lambda x: flush(function(flush(x)).astype(np.float32))


LIBDEVICE: dict[str, Function] = {
    **{
        name: _in_double(getattr(np, name))
        for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "hypot", "cbrt")
    },
    **{name: _in_double(getattr(np, name)) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": _in_double(getattr(np, f"arc{name}")) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(np, name) for name in ("fmod", "rint", "floor", "ceil", "trunc", "sqrt", "copysign", "nextafter")},
    "atan2": _in_double(np.arctan2),
    # np.power takes a root for an exponent of 0.5, which differs at -0 and -inf.
    "pow": _in_double(np.float_power),
    "rsqrt": _in_double(lambda x: 1 / np.sqrt(x)),
    "erf": erf,
    "erfc": _erfc,
    "erfinv": _in_double(_erfinv),
    "lgamma": _each(_lgamma),
}


def _shared_division(a: Array, b: Array, inverse: Array) -> Array:
    rough = a * inverse
    quotient = fma(fma(rough, -b, a).astype(a.dtype), inverse, rough).astype(a.dtype)
    return np.where(np.abs(quotient) >= 2.0**-60, quotient, np.where((a == 0) & ~np.isnan(inverse), rough, a / b))


def as_tf32(x: Array, rounding: int = 0) -> Array:
    """With 13 bits cut off, after `rounding` was added to them."""
    return np.where(np.isnan(x), x, (x.view(np.int32) + np.int32(rounding) & -0x2000).view(np.float32))


INLINE_ASM: dict[str, Function] = {
    TO_TF32: lambda x: as_tf32(x, 0x1000),
    SQUARE_ROOT: np.sqrt,
    SHARED_DIVISION: _shared_division,
    STORED_DIVISION: _shared_division,
    "mov.b32 $0, $1;": np.copy,
    "ex2.approx.ftz.f32 $0, $1;": _flushing(LIBDEVICE["exp2"]),
    "lg2.approx.ftz.f32 $0, $1;": _flushing(LIBDEVICE["log2"]),
    "rcp.approx.ftz.f32 $0, $1;": _flushing(np.reciprocal),
    "rsqrt.approx.ftz.f32 $0, $1;": _flushing(LIBDEVICE["rsqrt"]),
    "tanh.approx.f32 $0, $1;": LIBDEVICE["tanh"],
}
