"""Complex numbers, as pairs of real tensors. `importer/pairs.py` applies these rules.

A rule gets a `Pair` for each complex tensor or number, and returns a `Pair` where the result is complex. The builder's
`out` is the type of one part.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from braze.dialects.types import DType
from braze.frontend.compat.internals import tree_map
from braze.frontend.importer.builder import Builder, Tensor, decline_if
from braze.frontend.importer.promotion import result_type
from braze.frontend.importer.registry import RULES, F, overloads

aten = torch.ops.aten


class Pair(NamedTuple):
    real: Any
    imag: Any


COMPLEX_RULES: dict[Any, Callable[..., Any]] = {}

# These do to each part what they do to a real tensor.
BY_PARTS = """
    clone _to_copy prims.convert_element_type lift_fresh_copy copy.default neg where.self cat.default stack flip roll
    repeat tril triu sum.default sum.dim_IntList mean.default mean.dim cumsum.default index.Tensor index_select.default
    gather.default embedding index_put.default _unsafe_index_put scatter_add.default slice_scatter select_scatter
    slice_backward select_backward diagonal_backward zeros zeros_like new_zeros
"""
# The arguments that may be real beside a complex one, where those are not just the first.
_OPERANDS = {aten.where.self: (1, 2)}
_OPERANDS |= dict.fromkeys((aten.copy.default, aten.slice_scatter.default, aten.select_scatter.default), (0, 1))


def complex_rule(names: str) -> Callable[[F], F]:
    def register(build: F) -> F:
        COMPLEX_RULES.update((op, build) for name in names.split() for op in overloads(name))
        return build

    return register


def _is_pair(x: Any) -> bool:
    return isinstance(x, Pair)


def by_parts(op: Any, b: Builder, *args: Any, **kwargs: Any) -> Pair:
    def lifted(x: Any) -> Any:
        return Pair(x, b.constant(0, x.dtype, x.shape)) if isinstance(x, Tensor) else x

    def part(at: int) -> Any:
        own, keywords = tree_map(lambda x: x[at] if _is_pair(x) else x, (operands, kwargs), is_leaf=_is_pair)
        return RULES[op].build(b, *own, **keywords)

    places = _OPERANDS.get(op, (0,))
    operands = [tree_map(lifted, x, is_leaf=_is_pair) if at in places else x for at, x in enumerate(args)]
    return Pair(part(0), part(1))


def _pairs(b: Builder, *operands: Any, dtype: DType | None = None) -> list[Pair]:
    """Promoted as in eager, which gives a real operand an imaginary part of zero."""
    dtype = dtype or (b.out.dtype if b.out.dtype.is_float else DType.F64)

    def part(x: Any) -> Tensor:
        return x.to(dtype) if isinstance(x, Tensor) else b.constant(x, dtype)

    return [Pair(*map(part, x if _is_pair(x) else (x, 0))) for x in operands]


def arithmetic(names: str, operands: int = 1) -> Callable[[F], F]:
    def register(function: F) -> F:
        def build(b: Builder, *args: Any, **kwargs: Any) -> Any:
            return function(*_pairs(b, *args[:operands]), *args[operands:], **kwargs)

        complex_rule(names)(build)
        return function

    return register


@arithmetic("mul", 2)
def _times(x: Pair, y: Pair) -> Pair:
    return Pair(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


def _sum(op: str, x: Pair, y: Pair, alpha: Any = 1) -> Pair:
    y = y if alpha == 1 else _times(y, *_pairs(y.real.builder, alpha))
    return Pair(x.real.apply(op, y.real), x.imag.apply(op, y.imag))


arithmetic("add", 2)(functools.partial(_sum, "add"))
arithmetic("sub", 2)(functools.partial(_sum, "sub"))
arithmetic("rsub", 2)(lambda x, y, alpha=1: _sum("sub", y, x, alpha))


@arithmetic("div.Tensor div.Scalar true_divide", 2)
def _over(x: Pair, y: Pair) -> Pair:
    """By Smith's method, which divides through by the larger part of `y`, so that no square overflows."""
    wide = abs(y.real) >= abs(y.imag)
    large, small = wide.where(y.real, y.imag), wide.where(y.imag, y.real)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    real = wide.where(x.real + x.imag * ratio, x.real * ratio + x.imag)
    imag = wide.where(x.imag - x.real * ratio, x.imag * ratio - x.real)
    zero = y.real.eq(0) & y.imag.eq(0)
    return Pair(zero.where(x.real * math.inf, real * scale), zero.where(x.imag * math.inf, imag * scale))


arithmetic("reciprocal")(lambda x: _over(_pairs(x.real.builder, 1)[0], x))
arithmetic("_conj_physical conj_physical")(lambda x: Pair(x.real, -x.imag))
arithmetic("angle")(lambda x: x.imag.apply("atan2", x.real))
complex_rule("complex.default")(lambda b, real, imag: Pair(real, imag))
complex_rule("polar.default")(lambda b, size, angle: Pair(size * angle.apply("cos"), size * angle.apply("sin")))
complex_rule("ones ones_like new_ones")(lambda b, *_, **__: _pairs(b, 1)[0])
complex_rule("full full_like new_full scalar_tensor")(lambda b, *args, **_: _pairs(b, args[-1])[0])


@complex_rule("eq")
def _equal(b: Builder, *operands: Any) -> Tensor:
    dtype = result_type(*(x.real if _is_pair(x) else x for x in operands))
    decline_if(dtype is DType.F16)
    x, y = _pairs(b, *operands, dtype=dtype.wide)
    same: Tensor = x.real.eq(y.real) & x.imag.eq(y.imag)
    return same


complex_rule("ne")(lambda *args: ~_equal(*args))


@arithmetic("abs")
def _size(x: Pair) -> Tensor:
    size: Tensor = x.real.apply("hypot", x.imag)
    return size


@arithmetic("sgn")
def _direction(x: Pair) -> Pair:
    size = _size(x)
    return Pair(*(size.eq(0).where(0, part / size) for part in x))


@arithmetic("exp")
def _exp(x: Pair) -> Pair:
    # In two halves, since the size may overflow where neither part does.
    half = (x.real * 0.5).apply("exp")
    real, imag = (half.eq(0).where(0, half * x.imag.apply(name) * half) for name in ("cos", "sin"))
    return Pair(real, x.imag.eq(0).where(x.imag, imag))


@arithmetic("pow.Tensor_Scalar")
def _power(x: Pair, exponent: Any) -> Pair:
    decline_if(not isinstance(exponent, int | float) or exponent not in (1, 2, 3))
    return functools.reduce(_times, [x] * int(exponent))


@complex_rule("constant_pad_nd")
def _pad(b: Builder, x: Pair, padding: Any, value: Any = 0) -> Pair:
    return by_parts(aten.constant_pad_nd.default, b, x, padding, value if _is_pair(value) else Pair(value, 0))


@complex_rule("masked_fill")
def _masked_fill(b: Builder, x: Pair, mask: Tensor, value: Any) -> Pair:
    return Pair(*map(mask.where, *_pairs(b, value, x)))
