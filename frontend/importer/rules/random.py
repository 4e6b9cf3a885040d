"""Distributions, from the 32-bit words of `braze.random`."""

import math
from typing import Any

from braze.dialects.algebra.expr import ceil_divide
from braze.dialects.ops.tensor import CALL
from braze.dialects.types import DType
from braze.frontend.importer.builder import Builder, Operand, Tensor, decline_if
from braze.frontend.importer.promotion import require_fit
from braze.frontend.importer.registry import rule
from braze.frontend.importer.rules.creation import factory
from braze.frontend.importer.rules.pointwise import is_number, multiply_add

WORD = 1 << 32
ASSERT = "aten._assert_async.msg"

# Integers are drawn with this many bits more than their range needs, which bounds the bias of any value by 2^-20.
SPARE_BITS = 20


def _top_bits(b: Builder, dtype: DType) -> tuple[Tensor, int]:
    """As many random bits as the significand of `dtype.wide` holds, as a float, and their number."""
    decline_if(not dtype.is_float)
    if dtype is DType.F64:
        high, low = (b.random(b.out.shape).to(DType.I64) for _ in range(2))
        return (high << 21 | low >> 11).to(dtype), 53
    return (b.random(b.out.shape) >> 8).to(DType.F32), 24


def _uniform(b: Builder, dtype: DType) -> Tensor:
    """In [0, 1), in the wide type."""
    bits, count = _top_bits(b, dtype)
    return bits * 2.0**-count


def _normal(b: Builder) -> Tensor:
    # The odd multiples of a step lie symmetrically inside (-1, 1), and are all exact.
    bits, count = _top_bits(b, b.out.dtype)
    return multiply_add(bits, 2.0 ** (1 - count), 2.0**-count - 1).apply("erfinv") * math.sqrt(2)


@factory("rand.default rand_like.default", cheap=False)
def _rand(b: Builder, *_: Any) -> Tensor:
    return _uniform_between(b, None)


@factory("uniform.default", cheap=False)
def _uniform_between(b: Builder, x: Any, low: Any = 0.0, high: Any = 1.0) -> Tensor:
    decline_if(isinstance(low, int | float) and isinstance(high, int | float) and low > high)
    dtype, value = b.out.dtype, _uniform(b, b.out.dtype)
    if not (is_number(low, 0) and is_number(high, 1)):
        value = multiply_add(value, high - low, low)
    elif dtype is dtype.wide:
        return value
    # Rounding may reach the upper end, which eager then folds onto the lower.
    value = value.to(dtype)
    return value.eq(b.constant(high, dtype)).where(low, value)


factory("randn.default randn_like.default", cheap=False)(lambda b, *_: _normal(b))


@factory("normal_functional", cheap=False)
def _normal_like(b: Builder, x: Any, mean: Operand = 0.0, std: Operand = 1.0) -> Tensor:
    return multiply_add(_normal(b), std, mean)


@factory("normal.float_float", cheap=False)
def _normal_of_shape(b: Builder, mean: Operand, std: Operand, shape: Any) -> Tensor:
    return multiply_add(_normal(b), std, mean)


@factory("exponential", cheap=False)
def _exponential(b: Builder, x: Any, rate: Any = 1.0) -> Tensor:
    # Never 0, since samplers divide by it.
    bits, count = _top_bits(b, b.out.dtype)
    return (-multiply_add(bits, -(2.0**-count), 1).apply("log")).apply("max", 2.0**-count) / rate


def _integers(b: Builder, low: Any, high: Any) -> Tensor:
    """`low + floor(span * u)`, for a fraction `u` of enough words, by long multiplication from its lowest word up."""
    span = high - low
    decline_if(isinstance(span, Tensor) or (isinstance(span, int) and span <= 0))
    dtype = b.out.dtype
    decline_if(dtype.is_float and dtype is not dtype.wide)
    require_fit(dtype, low, high - 1)
    bits = span.bit_length() if isinstance(span, int) else 64
    carry: Any = None
    for _ in range(ceil_divide(bits + SPARE_BITS, 32)):
        word = b.random(b.out.shape).to(DType.U64)
        if bits <= 32:
            carry = (word * span if carry is None else word * span + carry) >> 32
        else:
            carry = carry or b.constant(0, DType.U64)
            lower = word * (span % WORD) + (carry & WORD - 1)
            carry = word * (span // WORD) + (carry >> 32) + (lower >> 32)
    result: Tensor = carry.to(DType.I64)
    return result if low == 0 else result + low


factory("randint.default", cheap=False)(lambda b, high, shape: _integers(b, 0, high))
factory("randint.low", cheap=False)(lambda b, low, high, shape: _integers(b, low, high))
factory("randint_like.default", cheap=False)(lambda b, x, high: _integers(b, 0, high))
factory("randint_like.low_dtype", cheap=False)(lambda b, x, low, high: _integers(b, low, high))


@rule("multinomial.default")
def _multinomial(b: Builder, weights: Tensor, samples: Any, replacement: bool = False, generator: Any = None) -> Tensor:
    """A race: the first of exponential clocks, each at its own rate, to ring."""
    decline_if(generator is not None or samples != 1 or not weights.dtype.is_float or 0 in weights.shape)
    last, weights = weights.rank - 1, weights.to(weights.dtype.wide)
    valid = (weights >= 0) & (weights < math.inf)
    peak = b.reduce("max", valid.where(weights, math.inf), [last])
    usable = b.reduce("min", (peak > 0) & (peak < math.inf), range(weights.rank), keep=False)
    args = {"operand": 0}, "multinomial needs finite probabilities, none negative and not all zero"
    b.append(CALL, [usable.value], [], {"target": ASSERT, "kind": "library", "effect": True, "args": args})
    # Short times decide the race, so they get all 32 bits.
    uniform = multiply_add(b.random(weights.shape).to(DType.F32), 1 / WORD, 0.5 / WORD).apply("min", 1 - 2.0**-24)
    return b.reduce("argmax", (weights > 0).where(weights / -(-uniform).apply("log1p"), -1), [last])


def _chance(b: Builder, p: Any) -> Tensor:
    """True with probability `p`."""
    if isinstance(p, Tensor):
        return _uniform(b, p.dtype) < p
    decline_if(not isinstance(p, int | float) or not 0 <= p <= 1)
    threshold = round(p * WORD)
    return b.random(b.out.shape) < threshold if threshold < WORD else b.constant(True, DType.BOOL)


@rule("bernoulli.default bernoulli.p bernoulli.Tensor")
def _bernoulli(b: Builder, x: Tensor, p: Any = None, generator: Any = None) -> Tensor:
    decline_if(generator is not None)
    return _chance(b, x if p is None else p)


@rule("native_dropout")
def _dropout(b: Builder, x: Tensor, p: Any, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x, b.constant(True, DType.BOOL)
    decline_if(not isinstance(p, int | float) or not x.dtype.is_float)
    kept = _chance(b, 1 - p)
    return _masked_scale(b, x, kept, 1 / (1 - p) if p < 1 else 0.0), kept


@rule("native_dropout_backward", cheap=True)
def _masked_scale(b: Builder, x: Tensor, kept: Tensor, scale: Any) -> Tensor:
    # A product, as in eager: a dropped NaN stays NaN.
    return x * kept.to(DType.BOOL).where(b.constant(scale, x.dtype.wide), 0)
