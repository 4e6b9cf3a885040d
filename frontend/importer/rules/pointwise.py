"""Arithmetic, comparisons, logic and C's functions."""

import functools
import math
from typing import Any

import torch

from braze.dialects.ops.elementwise import COMPARISONS, LIBM_BINARY, LIBM_UNARY
from braze.dialects.types import DType
from braze.frontend.importer.builder import Builder, Operand, Tensor, decline_if
from braze.frontend.importer.promotion import elementwise, promote, require_fit, result_type, term
from braze.frontend.importer.registry import rule
from braze.runtime.signatures.dtypes import TORCH_DTYPES

INF = math.inf
# The bias of the exponent, the bits of the fraction, and the integer of that width.
_FORMATS = {DType.F32: (127, 23, DType.I32), DType.F64: (1023, 52, DType.I64)}


def _primitive(name: str, x: Tensor, *others: Tensor) -> Tensor:
    return x.apply(name, *others)


def _rounding(name: str, x: Tensor) -> Tensor:
    return x.apply(name) if x.dtype.is_float else x


def _compare(name: str, b: Builder, x: Operand, y: Operand) -> Tensor:
    dtype = result_type(x, y)
    return b.elementwise(name, promote(b, x, dtype, round_numbers=True), promote(b, y, dtype, round_numbers=True))


for _name in (*LIBM_UNARY, "sqrt", "rsqrt", "neg"):
    elementwise(_name)(functools.partial(_primitive, _name))
for _name in LIBM_BINARY:
    elementwise(_name, 2, round_numbers=True)(functools.partial(_primitive, _name))
for _name in ("floor", "ceil", "trunc", "round"):
    elementwise(f"{_name}.default")(functools.partial(_rounding, _name))
for _name in COMPARISONS:
    rule(_name, cheap=True)(functools.partial(_compare, _name))
for _name in ("and", "or", "xor"):
    elementwise(f"bitwise_{_name} logical_{_name} __{_name}__", 2)(functools.partial(_primitive, _name))
elementwise("bitwise_not logical_not")(functools.partial(_primitive, "not"))
elementwise("maximum", 2)(functools.partial(_primitive, "max"))
elementwise("minimum", 2)(functools.partial(_primitive, "min"))
elementwise("fmod", 2, round_numbers=True)(functools.partial(_primitive, "rem"))
elementwise("prims.fma", 3)(functools.partial(_primitive, "fma"))


def multiply_add(x: Tensor, y: Operand, z: Operand) -> Tensor:
    return x.apply("fma", y, z) if x.dtype.is_float else x * y + z


def is_number(x: Any, value: float) -> bool:
    return isinstance(x, int | float) and x == value


def constant_of(x: Tensor) -> Any:
    """The number that fills `x`, or None."""
    op = x.value.op
    return op.attrs["value"] if op is not None and op.name == "braze.constant" else None


@elementwise("add", 2)
def add(x: Tensor, y: Tensor, alpha: Any = 1) -> Tensor:
    if x.dtype is DType.BOOL:
        return x | y & alpha
    x, y = term(x), term(y)
    return x + y if is_number(alpha, 1) else multiply_add(y, alpha, x)


@elementwise("sub", 2)
def sub(x: Tensor, y: Tensor, alpha: Any = 1) -> Tensor:
    x, y = term(x), term(y)
    return x - y if is_number(alpha, 1) else multiply_add(y, -alpha, x)


@elementwise("rsub", 2)
def _rsub(x: Tensor, y: Tensor, alpha: Any = 1) -> Tensor:
    return sub(y, x, alpha)


@elementwise("mul", 2)
def _mul(x: Tensor, y: Tensor) -> Tensor:
    return x & y if x.dtype is DType.BOOL else x * y


def _true_divide(x: Tensor, y: Tensor) -> Tensor:
    divisor = constant_of(y)
    # A constant of a narrow type has yet to be rounded.
    if not divisor or y.dtype is not y.dtype.wide or not 1e-30 < abs(divisor) < 1e30:
        return x / y
    # Eager's CUDA kernel multiplies by the reciprocal of any number. With a power of two that is exact anywhere.
    if (x.builder.on_gpu and not y.rank) or abs(math.frexp(divisor)[0]) == 0.5:
        return x * x.builder.constant(1 / divisor, y.dtype.wide, y.shape)
    return x / y


def _signs_differ(rest: Tensor, y: Tensor) -> Tensor:
    return rest.ne(0) & (rest < 0).ne(y < 0)


@elementwise("floor_divide", 2)
def floor_divide(x: Tensor, y: Tensor) -> Tensor:
    if not x.dtype.is_float:
        quotient = x.apply("truncdiv", y)
        if x.dtype.kind == "unsigned":
            return quotient
        return _signs_differ(x - quotient * y, y).where(quotient - 1, quotient)
    # Python's algorithm, as in eager: floor(x / y) is wrong where the quotient rounds up to an integer.
    rest = x.apply("rem", y)
    quotient = (x - rest) / y
    quotient = _signs_differ(rest, y).where(quotient - 1, quotient)
    whole = quotient.apply("floor")
    whole = (quotient - whole > 0.5).where(whole + 1, whole)
    # SLEEF has no remainder where the quotient overflows.
    endless = y.eq(0) | (abs(x / y).eq(INF) & abs(x).ne(INF))
    return endless.where(x / y, quotient.eq(0).where(whole.apply("copysign", x / y), whole))


@elementwise("div true_divide", 2)
def _div(x: Tensor, y: Tensor, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor":
        return floor_divide(x, y)
    if not x.dtype.is_float:
        return x.apply("truncdiv", y)
    quotient = _true_divide(x, y)
    if rounding_mode is None:
        return quotient
    # Eager rounds a narrow quotient before it truncates, unless the divisor is a number.
    b = x.builder
    rounds = y.dtype is b.out.dtype and (y.rank or b.on_gpu)
    return (quotient.to(y.dtype) if rounds else quotient).apply("trunc")


@elementwise("remainder", 2, round_numbers=True)
def _remainder(x: Tensor, y: Tensor) -> Tensor:
    rest = x.apply("rem", y)
    return rest if x.dtype.kind == "unsigned" else _signs_differ(rest, y).where(rest + y, rest)


def _integer_power(x: Tensor, exponent: int) -> Tensor:
    if exponent <= 1:
        return x if exponent else x.builder.constant(1, x.dtype)
    half = _integer_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def power(x: Tensor, exponent: float) -> Tensor:
    """With the exponents that eager treats specially."""
    if exponent in (0, 1, 2, 3):
        return _integer_power(x, int(exponent))
    if exponent in (-1, -2):
        return 1 / _integer_power(x, -int(exponent))
    if exponent in (0.5, -0.5):
        return x.apply("sqrt" if exponent > 0 else "rsqrt")
    return x.apply("pow", exponent)


@elementwise("pow", 2, round_numbers=True)
def _pow(x: Tensor, y: Tensor) -> Tensor:
    exponent = constant_of(y)
    if x.dtype.is_float:
        # A root differs from a power at -0 and -inf, and a square may overflow. Eager takes them only for a number.
        special = exponent in (0, 1, 2, 3, -1) or (exponent in (0.5, -0.5, -2) and not y.rank)
        return power(x, exponent) if special else x.apply("pow", y)
    # Eager refuses a negative Python number here.
    decline_if(x.dtype is DType.BOOL or (exponent is not None and exponent < 0 and not y.rank))
    if exponent is not None and exponent >= 0:
        return _integer_power(x, exponent)
    result, square = x.builder.constant(1, x.dtype), x
    for bit in range(x.dtype.bits):
        result, square = (y >> bit & 1).ne(0).where(result * square, result), square * square
    return result if x.dtype.kind == "unsigned" else ((y < 0) & abs(x).ne(1)).where(0, result)


@elementwise("nextafter", 2)
def _next_after(x: Tensor, y: Tensor) -> Tensor:
    # A step in f32 would be rounded away.
    decline_if(x.builder.out.dtype is not x.builder.out.dtype.wide)
    return x.apply("nextafter", y)


@elementwise("bitwise_left_shift __lshift__", 2)
def _shift_left(x: Tensor, count: Tensor) -> Tensor:
    return ((count >= 0) & (count < x.dtype.bits)).where(x << (count & x.dtype.bits - 1), 0)


@elementwise("bitwise_right_shift __rshift__", 2)
def _shift_right(x: Tensor, count: Tensor) -> Tensor:
    top, op = x.dtype.bits - 1, count.value.op
    if op is not None and op.name == "braze.constant" and 0 <= op.attrs["value"] <= top:
        return x >> count
    return ((count >= 0) & (count <= top)).where(x >> (count & top), x >> top if x.dtype.kind == "signed" else 0)


@elementwise("abs")
def _abs(x: Tensor) -> Tensor:
    return x if x.dtype.kind in ("unsigned", "bool") else abs(x)


@elementwise("sign sgn")
def sign(x: Tensor) -> Tensor:
    return x if x.dtype is DType.BOOL else (x > 0).to(x.dtype.wide) - (x < 0).to(x.dtype.wide)


def clamp(x: Tensor, low: "Operand | None" = None, high: "Operand | None" = None) -> Tensor:
    x = x if low is None else x.apply("max", low)
    return x if high is None else x.apply("min", high)


@rule("clamp clamp_min", cheap=True)
def bounded(b: Builder, x: Tensor, low: "Operand | None" = None, high: "Operand | None" = None) -> Tensor:
    require_fit(b.out.dtype.wide, low, high)
    # What a NaN does as a bound differs between eager's overloads.
    decline_if(any(isinstance(bound, float) and math.isnan(bound) for bound in (low, high)))
    return clamp(*(promote(b, operand, b.out.dtype) for operand in (x, low, high)))


rule("clamp_max", cheap=True)(lambda b, x, high: bounded(b, x, None, high))


@elementwise("round.decimals")
def _round_decimals(x: Tensor, decimals: int) -> Tensor:
    decline_if(not x.dtype.is_float or x.dtype is not x.dtype.wide)
    scale = 10.0 ** abs(decimals)
    return (x * scale).apply("round") / scale if decimals >= 0 else (x / scale).apply("round") * scale


@elementwise("addcmul", 3)
def _addcmul(x: Tensor, y: Tensor, z: Tensor, value: Any = 1) -> Tensor:
    """Eager scales first on a CPU and last on a GPU. The order decides what overflows."""
    if is_number(value, 1):
        return multiply_add(y, z, x)
    return multiply_add(y * z, value, x) if x.builder.on_gpu else multiply_add(y * value, z, x)


@elementwise("addcdiv", 3)
def _addcdiv(x: Tensor, y: Tensor, z: Tensor, value: Any = 1) -> Tensor:
    return multiply_add(y / z, value, x) if x.builder.on_gpu else x + y * value / z


@elementwise("lerp", 3)
def _lerp(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    near = abs(weight) < 0.5
    return multiply_add(end - start, near.where(weight, weight - 1), near.where(start, end))


def _log_add_exp(exp: str, scale: float, x: Tensor, y: Tensor) -> Tensor:
    total = x.apply("max", y) + (-abs(x - y)).apply(exp).apply("log1p") * scale
    return (x.eq(y) & abs(x).eq(INF)).where(x, total)


def _x_log_y(log: str, x: Tensor, y: Tensor) -> Tensor:
    return (x.eq(0) & ~y.isnan()).where(0, x * y.apply(log))


elementwise("logaddexp", 2)(functools.partial(_log_add_exp, "exp", 1.0))
elementwise("logaddexp2", 2)(functools.partial(_log_add_exp, "exp2", 1 / math.log(2)))
elementwise("xlogy", 2, round_numbers=True)(functools.partial(_x_log_y, "log"))
elementwise("special_xlog1py", 2, round_numbers=True)(functools.partial(_x_log_y, "log1p"))
elementwise("fmax", 2)(lambda x, y: ((x >= y) | y.isnan()).where(x, y))
elementwise("fmin", 2)(lambda x, y: ((x <= y) | y.isnan()).where(x, y))
elementwise("heaviside", 2)(lambda x, at_zero: x.eq(0).where(at_zero, (x > 0).to(x.dtype)))
elementwise("angle")(lambda x: x.isnan().where(x, (x < 0).where(math.pi, 0)))
elementwise("reciprocal")(lambda x: 1 / x)
elementwise("frac")(lambda x: x - x.apply("trunc"))
elementwise("deg2rad")(lambda x: x * (math.pi / 180))
elementwise("rad2deg")(lambda x: x * (180 / math.pi))
elementwise("sinc")(lambda x: x.eq(0).where(1, (x * math.pi).apply("sin") / (x * math.pi)))
elementwise("clone lift_fresh_copy _to_copy prims.convert_element_type", round_numbers=True)(lambda x, *_, **__: x)

rule("isnan", cheap=True)(lambda b, x: x.isnan())
rule("isinf", cheap=True)(lambda b, x: abs(x).eq(INF) if x.dtype.is_float else b.constant(False, DType.BOOL))
rule("isposinf", cheap=True)(lambda b, x: x.eq(INF) if x.dtype.is_float else b.constant(False, DType.BOOL))
rule("isneginf", cheap=True)(lambda b, x: x.eq(-INF) if x.dtype.is_float else b.constant(False, DType.BOOL))
rule("copy.default", cheap=True)(lambda b, x, source, non_blocking=False: source.to(b.out.dtype))


def _power_of_two(b: Builder, exponent: Tensor, dtype: DType) -> Tensor:
    """For an exponent of a normal number."""
    bias, fraction, bits = _FORMATS[dtype]
    return b.bitcast((exponent.to(bits) + bias) << fraction, dtype)


@rule("frexp.Tensor", cheap=True)
def _frexp(b: Builder, x: Tensor) -> list[Tensor]:
    x = x.to(x.dtype.wide)
    bias, fraction, bits = _FORMATS[x.dtype]
    denormal, odd = abs(x) < 2.0 ** (1 - bias), x.eq(0) | ~(abs(x) < INF)
    word, field = b.bitcast(denormal.where(x * 2.0**fraction, x), bits), 2 * bias + 1 << fraction
    exponent = ((word & field) >> fraction) - (bias - 1) - denormal.to(bits) * fraction
    return [odd.where(x, b.bitcast(word & ~field | bias - 1 << fraction, x.dtype)), odd.where(0, exponent)]


@rule("ldexp.Tensor", cheap=True)
def _ldexp(b: Builder, x: Tensor, exponent: Tensor) -> Tensor:
    decline_if(not x.dtype.is_float or exponent.dtype is DType.BOOL)
    x, dtype = promote(b, x, b.out.dtype), b.out.dtype.wide
    if exponent.dtype.is_float:
        return x * exponent.to(exponent.dtype.wide).apply("exp2").to(exponent.dtype).to(dtype)
    # The power may be out of range where the result is not. The steps that could round come last.
    most, left = _FORMATS[dtype][0] - 1, exponent.to(DType.I64)
    steps = []
    for _ in range(3):
        steps.append(clamp(left, -most, most))
        left = left - steps[-1]
    return functools.reduce(lambda x, step: x * _power_of_two(b, step, dtype), steps[::-1], x)


@rule("signbit", cheap=True)
def _signbit(b: Builder, x: Tensor) -> Tensor:
    return (b.elementwise("copysign", 1, x) if x.dtype.is_float else x) < 0


@rule("where", cheap=True)
def _where(b: Builder, condition: Tensor, x: Operand, y: Operand) -> Tensor:
    return condition.to(DType.BOOL).where(promote(b, x, b.out.dtype), promote(b, y, b.out.dtype))


@rule("masked_fill", cheap=True)
def _masked_fill(b: Builder, x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    require_fit(x.dtype, value)
    return _where(b, mask, value, x)


@elementwise("nan_to_num")
def _nan_to_num(x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    if not x.dtype.is_float:
        return x
    largest = torch.finfo(TORCH_DTYPES[x.builder.out.dtype]).max
    finite = x.eq(INF).where(largest if posinf is None else posinf, x)
    finite = x.eq(-INF).where(-largest if neginf is None else neginf, finite)
    return x.isnan().where(0.0 if nan is None else nan, finite)
