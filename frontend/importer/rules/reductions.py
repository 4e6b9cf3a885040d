"""Reductions and scans."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.types import DType
from braze.frontend.importer.addressing import INDEX_VALUES, gather, take_along
from braze.frontend.importer.builder import Builder, Tensor, decline_if
from braze.frontend.importer.promotion import promote
from braze.frontend.importer.registry import rule
from braze.frontend.importer.rules.activations import quick_exp
from braze.frontend.importer.rules.pointwise import power, sign

Dims = int | Sequence[int] | None


def chosen_dims(x: Tensor, dims: Dims) -> list[int]:
    """No dimensions means all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted(map(x.dim, listed)) if x.rank else []


def count(x: Tensor, dims: Sequence[int]) -> Size:
    return expr.product(x.shape[dim] for dim in dims)


def average(b: Builder, x: Tensor, dims: Sequence[int], keep: bool = True) -> Tensor:
    return b.reduce("sum", x, dims, keep) / count(x, dims)


def refined(b: Builder, x: Tensor, mean: Tensor, dims: Sequence[int]) -> Tensor:
    return mean + average(b, x - mean, dims)


def moments(b: Builder, x: Tensor, dims: Sequence[int], dtype: DType | None = None) -> tuple[Tensor, Tensor]:
    """The mean and the sum of squared deviations, with `dims` kept. They are computed in `dtype`, if it is given."""
    given, x = x.dtype, x.read_as(dtype or x.dtype.wide)
    mean = average(b, x, dims)
    if given is x.dtype.wide:
        # The sum's rounding would show in a constant row, or beside a large mean. Narrow inputs leave bits to spare.
        mean = refined(b, x, mean, dims)
    return mean, b.reduce("sum", (x - mean) * (x - mean), dims)


def _accumulate(kind: str, b: Builder, x: Tensor, dims: Dims = None, keep: bool = False, dtype: Any = None) -> Tensor:
    if b.out.dtype is DType.BOOL:
        kind = "max" if kind == "sum" else "min"
    return b.reduce(kind, x.read_as(b.out.dtype), chosen_dims(x, dims), keep)


def _extremum(kind: str, b: Builder, x: Tensor, dims: Dims = None, keep: bool = False) -> Tensor:
    return b.reduce(kind, x, chosen_dims(x, dims), keep)


def _with_position(kind: str, b: Builder, x: Tensor, dim: int, keep: bool = False) -> tuple[Tensor, Tensor]:
    ranked = x.to(DType.U8) if x.dtype is DType.BOOL else x
    return _extremum(kind, b, x, dim, keep), _extremum(f"arg{kind}", b, ranked, dim, keep)


def _logical(kind: str, b: Builder, x: Tensor, dims: Dims = None, keep: bool = False) -> Tensor:
    return b.reduce(kind, x.to(DType.BOOL), [] if dims == [] else chosen_dims(x, dims), keep)


rule("sum.default sum.dim_IntList")(functools.partial(_accumulate, "sum"))
rule("prod.default prod.dim_int")(functools.partial(_accumulate, "prod"))
rule("any")(functools.partial(_logical, "max"))
rule("all")(functools.partial(_logical, "min"))
for _kind in ("max", "min"):
    rule(f"a{_kind} {_kind}.default")(functools.partial(_extremum, _kind))
    rule(f"arg{_kind}")(functools.partial(_extremum, f"arg{_kind}"))
    rule(f"{_kind}.dim")(functools.partial(_with_position, _kind))


@rule("aminmax")
def _aminmax(b: Builder, x: Tensor, dim: Dims = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _extremum("min", b, x, dim, keepdim), _extremum("max", b, x, dim, keepdim)


@rule("mean.default mean.dim")
def _mean(b: Builder, x: Tensor, dims: Dims = None, keep: bool = False, dtype: Any = None) -> Tensor:
    return average(b, x.read_as(b.out.dtype), chosen_dims(x, dims), keep)


@rule("nansum")
def _nansum(b: Builder, x: Tensor, dims: Dims = None, keep: bool = False, dtype: Any = None) -> Tensor:
    return _accumulate("sum", b, x.isnan().where(0, x).to(x.dtype), dims, keep)


@rule("count_nonzero")
def _count_nonzero(b: Builder, x: Tensor, dims: Dims = None) -> Tensor:
    return _accumulate("sum", b, x.to(DType.BOOL), dims)


@rule("var_mean.correction")
def _var_mean(b: Builder, x: Tensor, dims: Dims = None, correction: Any = None, keepdim: bool = False) -> list[Tensor]:
    dims = chosen_dims(x, dims)
    # Eager takes f64 on a CPU, so that a deviation's square stays in range.
    mean, squares = moments(b, x, dims, None if b.on_gpu else DType.F64)
    samples, correction = count(x, dims), 1 if correction is None else correction
    if isinstance(samples, int) and isinstance(correction, int | float):
        variance = squares / max(samples - correction, 0)
    else:
        variance = squares / (b.constant(samples, squares.dtype.wide) - correction).apply("max", 0)
    # Eager's running mean turns to NaN once it has passed an infinity.
    mean = squares.isnan().where(squares, mean)
    return [b.reshape(variance, b.out.shape), b.reshape(mean, b.out.shape)]


@rule("std_mean.correction")
def _std_mean(b: Builder, *args: Any, **kwargs: Any) -> list[Tensor]:
    variance, mean = _var_mean(b, *args, **kwargs)
    return [variance.apply("sqrt"), mean]


rule("var.correction")(lambda b, *args, **kwargs: _var_mean(b, *args, **kwargs)[0])
rule("std.correction")(lambda b, *args, **kwargs: _std_mean(b, *args, **kwargs)[0])


@rule("linalg_vector_norm")
def vector_norm(
    b: Builder, x: Tensor, order: Any = 2, dims: Dims = None, keep: bool = False, dtype: Any = None
) -> Tensor:
    decline_if(not isinstance(order, int | float))
    x, dims = x.read_as(b.out.dtype), chosen_dims(x, dims)
    if order == 0:
        return b.reduce("sum", x.ne(0).to(x.dtype.wide), dims, keep)
    if math.isinf(order) or count(x, dims) == 1:
        decline_if(count(x, dims) == 0)
        return b.reduce("max" if order > 0 else "min", abs(x), dims, keep)
    return power(b.reduce("sum", power(x if order == 2 else abs(x), order), dims, keep), 1 / order)


def _gaps(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    """Each row of `x` less each row of `y`."""
    return b.reshape(x, [*x.shape[:-1], 1, x.shape[-1]]) - b.reshape(y, [*y.shape[:-2], 1, *y.shape[-2:]])


@rule("_cdist_forward")
def _distances(b: Builder, x: Tensor, y: Tensor, order: float, mode: Any) -> Tensor:
    return vector_norm(b, _gaps(b, x, y), order, -1)


def _slopes(gaps: Tensor, distances: Tensor, order: float) -> Tensor:
    """Of each distance, by the gaps along the last dimension."""
    if order in (0, 1):
        return sign(gaps) * order
    if math.isinf(order):
        return abs(gaps).eq(distances).where(sign(gaps), 0)
    # A distance is a root, so its reciprocal is in range. A gradient over it may not be.
    shares = gaps * distances.eq(0).where(0, 1 / distances)
    return shares if order == 2 else shares.eq(0).where(0, power(abs(shares), order - 1) * sign(gaps))


@rule("_cdist_backward")
def _distances_backward(b: Builder, grad: Tensor, x: Tensor, y: Tensor, order: float, distances: Tensor) -> Tensor:
    pairs = [*grad.shape, 1]
    slopes = _slopes(_gaps(b, x, y), b.reshape(distances, pairs), order)
    return b.reduce("sum", slopes * b.reshape(grad, pairs), [grad.rank - 1], keep=False)


def _pairs_before(row: Tensor, rows: Size) -> Tensor:
    """In the upper triangle, read row by row."""
    return row * (-row + (2 * rows - 1)) >> 1


@rule("_pdist_forward")
def _distances_within(b: Builder, x: Tensor, order: float = 2) -> Tensor:
    rows, pair = x.shape[0], b.positions([b.out.numel, 1], 0)
    if 0 in (*x.shape, *b.out.shape):
        return b.constant(0, x.dtype)
    b.require_gpu_or_few(b.out.numel * x.shape[1])
    # Counted from the end, each row has one more pair than the row before.
    later = ((-pair + (b.out.numel - 1)).to(DType.F64) * 2 + 0.25).apply("sqrt") - 0.5
    first = -later.to(DType.I64) + (rows - 2)
    second = pair - _pairs_before(first, rows) + first + 1
    return vector_norm(b, take_along(b, x, 0, first) - take_along(b, x, 0, second), order, -1)


@rule("_pdist_backward")
def _distances_within_backward(b: Builder, grad: Tensor, x: Tensor, order: float, distances: Tensor) -> Tensor:
    rows = x.shape[0]
    if 0 in (*x.shape, *grad.shape):
        return b.constant(0, x.dtype)
    b.require_gpu_or_few(grad.type.numel * x.shape[1])
    own, other = (b.positions([rows, rows, 1], dim) for dim in range(2))
    first, second = own.apply("min", other), own.apply("max", other)
    pair = own.eq(other).where(0, _pairs_before(first, rows) + second - first - 1)
    grad, distances = (gather(b, each, [pair], INDEX_VALUES[:1], each.shape) for each in (grad, distances))
    return b.reduce("sum", own.eq(other).where(0, _slopes(_gaps(b, x, x), distances, order) * grad), [1], keep=False)


@rule("dist.default")
def _distance(b: Builder, x: Tensor, y: Tensor, order: Any = 2) -> Tensor:
    return vector_norm(b, (promote(b, x, b.out.dtype) - promote(b, y, b.out.dtype)).to(b.out.dtype), order)


@rule("logsumexp.default")
def _logsumexp(b: Builder, x: Tensor, dims: Dims, keep: bool = False) -> Tensor:
    x, dims = x.read_as(b.out.dtype), chosen_dims(x, dims)
    if count(x, dims) == 0:
        return b.constant(-math.inf, b.out.dtype)
    peak = b.reduce("max", x, dims)
    total = b.reduce("sum", quick_exp(x - peak), dims)
    return b.reshape(abs(peak).eq(math.inf).where(peak, total.apply("log") + peak), b.out.shape)


def _running(kind: str, b: Builder, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    decline_if(b.out.dtype is DType.BOOL)
    x = x.read_as(b.out.dtype)
    # On a CPU, eager's running value for f32 is an f64.
    return b.scan(kind, x.to(DType.F64) if b.out.dtype is DType.F32 and not b.on_gpu else x, x.dim(dim))


def _running_extremum(kind: str, b: Builder, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    dim = x.dim(dim)
    best = b.scan(kind, x, dim)
    return best, b.scan("max", (x.eq(best) | x.isnan()).where(b.positions(x.shape, dim), 0), dim)


rule("cumsum.default")(functools.partial(_running, "sum"))
rule("cumprod.default")(functools.partial(_running, "prod"))
rule("logcumsumexp.default _logcumsumexp")(functools.partial(_running, "logsumexp"))
rule("cummax.default")(functools.partial(_running_extremum, "max"))
rule("cummin.default")(functools.partial(_running_extremum, "min"))
