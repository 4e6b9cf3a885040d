"""Softmax and the normalisations, forward and backward."""

import math
from collections.abc import Sequence
from typing import Any

from braze.dialects.algebra.expr import Size
from braze.frontend.importer.builder import Builder, Tensor, decline_if
from braze.frontend.importer.registry import rule
from braze.frontend.importer.rules.activations import quick_exp, quick_reciprocal
from braze.frontend.importer.rules.pointwise import multiply_add
from braze.frontend.importer.rules.reductions import chosen_dims, count, moments, refined

Maybe = Tensor | None


def softmax_statistics(b: Builder, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The greatest value, and the sum of the exponentials below it."""
    dims = chosen_dims(x, dim)
    peak = b.reduce("max", x, dims) if 0 not in x.shape else b.reduce("sum", x, dims)
    return peak, b.reduce("sum", quick_exp(x - peak), dims)


def softmax_from(x: Tensor, peak: Tensor, total: Tensor) -> Tensor:
    return quick_exp(x - peak) * quick_reciprocal(total)


def log_softmax_from(x: Tensor, peak: Tensor, total: Tensor) -> Tensor:
    return x - peak - total.apply("log")


def log_softmax_gradient_from(grad: Tensor, y: Tensor, total: Tensor) -> Tensor:
    return multiply_add(quick_exp(y), -total, grad)


@rule("_softmax")
def _softmax(b: Builder, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return softmax_from(x, *softmax_statistics(b, x, dim))


@rule("_log_softmax")
def _log_softmax(b: Builder, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return log_softmax_from(x, *softmax_statistics(b, x, dim))


@rule("_safe_softmax")
def _safe_softmax(b: Builder, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    x = x.read_as(b.out.dtype)
    peak, total = softmax_statistics(b, x, dim)
    return peak.eq(-math.inf).where(0, softmax_from(x, peak, total))


@rule("_softmax_backward_data")
def _softmax_backward(b: Builder, grad: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    return y * (grad - b.reduce("sum", grad * y, chosen_dims(y, dim)))


@rule("_log_softmax_backward_data")
def _log_softmax_backward(b: Builder, grad: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    total = b.known_sums.get((grad.value, grad.dim(dim))) or b.reduce("sum", grad, chosen_dims(y, dim))
    return log_softmax_gradient_from(grad, y, total)


def _affine(x: Tensor, weight: Maybe, bias: Maybe) -> Tensor:
    if weight is None:
        return x if bias is None else x + bias
    return x * weight if bias is None else multiply_add(x, weight, bias)


def normalize(x: Tensor, mean: Maybe, rstd: Tensor, weight: Maybe, bias: Maybe) -> Tensor:
    return _affine((x if mean is None else x - mean) * rstd, weight, bias)


def _per_element(x: Tensor, dims: Sequence[int]) -> Tensor:
    """One over the number of elements reduced."""
    size = count(x, dims)
    if isinstance(size, int):
        return x.builder.constant(1 / size if size else math.nan, x.dtype.wide)
    return 1 / x.builder.constant(size, x.dtype.wide)


def _statistics(b: Builder, x: Tensor, dims: Sequence[int], eps: float) -> tuple[Tensor, Tensor]:
    mean, squares = moments(b, x, dims)
    return mean, multiply_add(squares, _per_element(x, dims), eps).apply("rsqrt")


def _saved_mean(b: Builder, x: Tensor, mean: Tensor, dims: Sequence[int]) -> Tensor:
    """A CPU saves the mean of a narrow input in that type. At 50, a bf16 is off by as much as an eighth.

    A GPU does so only for a group norm, where eager's gradient has that error too, and another pass would show.
    """
    return mean if b.on_gpu or mean.dtype is mean.dtype.wide else refined(b, x, mean, dims)


def _input_gradient(
    b: Builder, grad: Tensor, unit: Tensor, scale: Tensor, dims: Sequence[int], centred: bool
) -> Tensor:
    """`grad` is the gradient of the normalised value `unit`."""
    share = -_per_element(unit, dims)
    result = multiply_add(unit, b.reduce("sum", grad * unit, dims) * share, grad)
    return (result + b.reduce("sum", grad, dims) * share if centred else result) * scale


def _trailing(x: Tensor, shape: Sequence[Size]) -> tuple[range, range]:
    return range(x.rank - len(shape)), range(x.rank - len(shape), x.rank)


@rule("native_layer_norm")
def _layer_norm(b: Builder, x: Tensor, shape: list[Size], weight: Maybe, bias: Maybe, eps: float) -> list[Tensor]:
    mean, rstd = _statistics(b, x, _trailing(x, shape)[1], eps)
    return [normalize(x, mean, rstd, weight, bias), mean, rstd]


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    b: Builder, grad: Tensor, x: Tensor, shape: list[Size], mean: Maybe, rstd: Tensor, weight: Maybe, *_: Any
) -> list[Tensor]:
    outer, inner = _trailing(x, shape)
    unit = normalize(x, mean and _saved_mean(b, x, mean, inner), rstd, None, None)
    return [
        _input_gradient(b, _affine(grad, weight, None), unit, rstd, inner, centred=mean is not None),
        b.reduce("sum", grad * unit, outer, keep=False),
        b.reduce("sum", grad, outer, keep=False),
    ]


@rule("_fused_rms_norm")
def _rms_norm(b: Builder, x: Tensor, shape: list[Size], weight: Maybe, eps: float | None) -> list[Tensor]:
    dims = _trailing(x, shape)[1]
    if eps is None:
        eps = 2.0**-52 if x.dtype.bits == 64 else 2.0**-23
    rstd = multiply_add(b.reduce("sum", x * x, dims), _per_element(x, dims), eps).apply("rsqrt")
    return [normalize(x, None, rstd, weight, None), b.reshape(rstd, b.outs[1].shape)]


@rule("_fused_rms_norm_backward")
def _rms_norm_backward(b: Builder, grad: Tensor, x: Tensor, shape: Any, rstd: Tensor, weight: Maybe, _: Any) -> Any:
    rstd = b.reshape(rstd, [*x.shape[: -len(shape)], *[1] * len(shape)])
    return _layer_norm_backward(b, grad, x, shape, None, rstd, weight)[:2]


def _grouped(b: Builder, x: Tensor, groups: int) -> Tensor:
    """Channels, the second dimension, as groups and their members."""
    return b.reshape(x, [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])


def _per_group(b: Builder, values: Any, x: Tensor) -> Any:
    """One value for each channel, to broadcast against the grouped `x`."""
    return values and b.reshape(values, [*x.shape[1:3], *[1] * (x.rank - 3)])


@rule("native_group_norm")
def _group_norm(
    b: Builder, x: Tensor, weight: Maybe, bias: Maybe, n: Size, c: Size, area: Size, groups: int, eps: float
) -> list[Tensor]:
    grouped = _grouped(b, x, groups)
    mean, rstd = _statistics(b, grouped, range(2, grouped.rank), eps)
    result = normalize_channels(grouped, mean, rstd, _per_group(b, weight, grouped), _per_group(b, bias, grouped))
    return [b.reshape(result, x.shape), *(b.reshape(value, b.outs[1].shape) for value in (mean, rstd))]


@rule("native_group_norm_backward")
def _group_norm_backward(
    b: Builder, grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Maybe, *sizes: Any
) -> list[Tensor]:
    shape, groups = x.shape, sizes[3]
    grad, x = _grouped(b, grad, groups), _grouped(b, x, groups)
    mean, rstd = (b.reshape(value, [*x.shape[:2], *[1] * (x.rank - 2)]) for value in (mean, rstd))
    mean = _saved_mean(b, x, mean, range(2, x.rank))
    unit, weight = normalize(x, mean, rstd, None, None), _per_group(b, weight, x)
    # The sums for each sample and channel serve both the input's gradient and the parameters'.
    sums = [b.reduce("sum", value, range(3, x.rank)) for value in (grad * unit, grad)]
    share = -_per_element(x, range(2, x.rank))
    slope, shift = (b.reduce("sum", _affine(value, weight, None), [2]) * share for value in sums)
    result = (multiply_add(unit, slope, _affine(grad, weight, None)) + shift) * rstd
    return [b.reshape(result, shape), *(b.reshape(b.reduce("sum", value, [0]), shape[1:2]) for value in sums)]


def per_channel(b: Builder, values: Any, x: Tensor) -> Any:
    return values and b.reshape(values, [1, x.shape[1], *[1] * (x.rank - 2)]).read_as(x.dtype.wide)


def normalize_channels(x: Tensor, mean: Tensor, rstd: Tensor, weight: Maybe, bias: Maybe) -> Tensor:
    """As `normalize`, where the weight varies so slowly that it is cheaper to fold into the scale."""
    return _affine(x - mean, _affine(rstd, weight, None), bias)


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.rank)]


def _running_statistics(b: Builder, x: Tensor, mean: Maybe, variance: Maybe, eps: float) -> tuple[Tensor, Tensor]:
    decline_if(mean is None or variance is None)
    return per_channel(b, mean, x), (per_channel(b, variance, x) + eps).apply("rsqrt")


@rule("_native_batch_norm_legit_functional")
def _batch_norm(
    b: Builder,
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    running_mean: Any,
    running_variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Tensor]:
    dims, channels = _other_dims(x), x.shape[1:2]
    if training:
        mean, rstd = _statistics(b, x, dims, eps)
    else:
        mean, rstd = _running_statistics(b, x, running_mean, running_variance, eps)
    result = normalize_channels(x, mean, rstd, per_channel(b, weight, x), per_channel(b, bias, x))
    # Outside training, a CPU returns empty statistics.
    saved = [
        b.reshape(value, channels) if b.outs[1].shape == channels else b.constant(0, x.dtype) for value in (mean, rstd)
    ]
    running = [running_mean, running_variance]
    if training and running_mean is not None:
        batch = mean, moments(b, x, dims)[1] / (count(x, dims) - 1)
        running = [
            multiply_add(b.reshape(new, channels), momentum, old * (1 - momentum))
            for new, old in zip(batch, running, strict=True)
        ]
    return [result, *saved, *running][: len(b.outs)]


@rule("_native_batch_norm_legit.no_stats")
def _batch_norm_no_stats(b: Builder, x: Tensor, weight: Maybe, bias: Maybe, *settings: Any) -> list[Tensor]:
    return _batch_norm(b, x, weight, bias, None, None, *settings)


@rule("_native_batch_norm_legit_no_training")
def _batch_norm_no_training(b: Builder, *args: Any) -> list[Tensor]:
    x, weight, bias, mean, variance, momentum, eps = args
    return _batch_norm(b, x, weight, bias, mean, variance, False, momentum, eps)


@rule("native_batch_norm_backward")
def _batch_norm_backward(
    b: Builder,
    grad: Tensor,
    x: Tensor,
    weight: Maybe,
    running_mean: Maybe,
    running_variance: Maybe,
    saved_mean: Maybe,
    saved_rstd: Maybe,
    training: bool,
    eps: float,
    wanted: list[bool],
) -> list[Tensor]:
    if training:
        mean, rstd = _saved_mean(b, x, per_channel(b, saved_mean, x), _other_dims(x)), per_channel(b, saved_rstd, x)
    else:
        mean, rstd = _running_statistics(b, x, running_mean, running_variance, eps)
    dims, unit = _other_dims(x), normalize(x, mean, rstd, None, None)
    scale = _affine(rstd, per_channel(b, weight, x), None)
    result = _input_gradient(b, grad, unit, scale, dims, centred=True) if training else grad * scale
    return [result, *(b.reshape(b.reduce("sum", value, dims), x.shape[1:2]) for value in (grad * unit, grad))]
