"""Activations and their derivatives. They are inexact in eager too, so they use a quick exponential and reciprocal."""

import functools
import math
from typing import Any

from braze.dialects.types import DType
from braze.frontend.importer.builder import Builder, Tensor
from braze.frontend.importer.promotion import elementwise
from braze.frontend.importer.registry import rule
from braze.frontend.importer.rules.pointwise import bounded, clamp, is_number, multiply_add
from braze.frontend.importer.rules.views import concatenate, narrow

# The tanh form of GELU is x * sigmoid(x * (LINEAR + CUBIC * x*x)).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = GELU_LINEAR * 0.044715
# log(erfc(t / sqrt(2))) / t, from the highest power. The Gaussian's integral is then within 2e-7, and falls to 0.
LOG_TAIL = (-3.0209e-7, 5.6303934e-6, -1.8849596e-5, -3.722843e-4, 5.2602706e-3, -3.662968e-2, -0.31822687, -0.79789215)
# Even for f64, eager takes 1/6 in f32 for the gradient of hardsigmoid, and on a GPU for hardsigmoid and hardswish too.
SINGLE_SIXTH = 0.1666666716337204


def quick_exp(x: Tensor) -> Tensor:
    return x.apply("exp" if x.dtype is DType.F64 else "fast_exp")


def quick_reciprocal(x: Tensor) -> Tensor:
    return 1 / x if x.dtype is DType.F64 else x.apply("fast_recip")


def _sigmoid_of_negated(x: Tensor) -> Tensor:
    return quick_reciprocal(quick_exp(x) + 1)


@elementwise("sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return _sigmoid_of_negated(-x)


@elementwise("silu_backward", 2)
def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = sigmoid(x)
    return grad * gate * multiply_add(x, 1 - gate, 1)


def _quick_erf(x: Tensor) -> Tensor:
    """Of `x / sqrt(2)`, in under half the instructions. Its error is absolute, which is all that `1 + erf` keeps."""
    t, (first, second, *others) = abs(x), LOG_TAIL
    slope = functools.reduce(lambda total, c: multiply_add(total, t, c), others, multiply_add(t, first, second))
    tail = quick_exp(slope * t)
    return (x < 0).where(tail - 1, 1 - tail)


def _gelu_gate(x: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        return _sigmoid_of_negated(x * multiply_add(x * x, -GELU_CUBIC, -GELU_LINEAR))
    return multiply_add(_quick_erf(x) if x.dtype.bits == 16 else (x * math.sqrt(0.5)).apply("erf"), 0.5, 0.5)


@elementwise("gelu")
def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return x * _gelu_gate(x, approximate)


@elementwise("gelu_backward", 2)
def _gelu_backward(grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = gate * (1 - gate) * multiply_add(x * x, 3 * GELU_CUBIC, GELU_LINEAR)
    else:
        slope = quick_exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * multiply_add(x, slope, gate)


@elementwise("elu")
def _elu(x: Tensor, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Tensor:
    return (x > 0).where(x * scale, (x * input_scale).apply("expm1") * (alpha * scale))


@rule("elu_backward", cheap=True)
def _elu_backward(
    b: Builder, grad: Tensor, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Tensor
) -> Tensor:
    below = x + alpha * scale if is_result else quick_exp(x * input_scale) * (alpha * scale)
    return grad * (x <= 0).where(below * input_scale, scale)


@elementwise("softplus")
def _softplus(x: Tensor, beta: Any = 1, threshold: Any = 20) -> Tensor:
    if is_number(beta, 1):
        return (x > threshold).where(x, quick_exp(x).apply("log1p"))
    return (x * beta > threshold).where(x, quick_exp(x * beta).apply("log1p") / beta)


@elementwise("softplus_backward", 2)
def _softplus_backward(grad: Tensor, x: Tensor, beta: Any, threshold: Any) -> Tensor:
    return (x * beta > threshold).where(grad, grad * sigmoid(x * beta))


def _mish_gate(x: Tensor) -> Tensor:
    return quick_exp(x).apply("log1p").apply("tanh")


@elementwise("mish_backward", 2)
def _mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = _mish_gate(x)
    return grad * multiply_add(x * sigmoid(x), 1 - gate * gate, gate)


def _sixth(x: Tensor) -> Tensor:
    return x * (SINGLE_SIXTH if x.builder.on_gpu else 1 / 6)


@elementwise("hardswish_backward", 2)
def _hardswish_backward(grad: Tensor, x: Tensor) -> Tensor:
    return (x <= -3).where(0, (x < 3).where(grad * multiply_add(x, 1 / 3, 0.5), grad))


@elementwise("leaky_relu_backward", 2)
def _leaky_relu_backward(grad: Tensor, x: Tensor, slope: Any, is_result: bool) -> Tensor:
    return (x > 0).where(grad, grad * slope)


elementwise("relu")(lambda x: x.apply("max", 0))
elementwise("silu")(lambda x: x * sigmoid(x))
elementwise("mish")(lambda x: x * _mish_gate(x))
elementwise("celu")(lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / alpha))
elementwise("leaky_relu")(lambda x, slope=0.01: (x > 0).where(x, x * slope))
rule("hardtanh", cheap=True)(lambda b, x, low=-1, high=1: bounded(b, x, low, high))
elementwise("hardsigmoid")(lambda x: _sixth(clamp(x + 3, 0, 6)))
elementwise("hardswish")(lambda x: _sixth(x * clamp(x + 3, 0, 6)))
elementwise("threshold", 3)(lambda x, threshold, value: (x <= threshold).where(value, x))
elementwise("threshold_backward", 3)(lambda grad, x, threshold: (x <= threshold).where(0, grad))
elementwise("hardtanh_backward", 4)(lambda grad, x, low, high: ((x <= low) | (x >= high)).where(0, grad))
elementwise("hardsigmoid_backward", 2)(lambda grad, x: (abs(x) < 3).where(grad * SINGLE_SIXTH, 0))
elementwise("sigmoid_backward", 2)(lambda grad, y: grad * (1 - y) * y)
elementwise("tanh_backward", 2)(lambda grad, y: grad * multiply_add(-y, y, 1))
elementwise("_prelu_kernel", 2)(lambda x, slope: (x > 0).where(x, x * slope))
elementwise("_prelu_kernel_backward", 3)(
    lambda grad, x, slope: ((x > 0).where(grad, grad * slope), (x > 0).where(0, grad * x))
)


def _halves(b: Builder, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    half = x.shape[dim] // 2
    return narrow(b, x, dim, 0, half), narrow(b, x, dim, half, half)


@rule("glu", cheap=True)
def _glu(b: Builder, x: Tensor, dim: int = -1) -> Tensor:
    value, gate = _halves(b, x, x.dim(dim))
    return value * sigmoid(gate)


@rule("glu_backward")
def _glu_backward(b: Builder, grad: Tensor, x: Tensor, dim: int) -> Tensor:
    value, gate = _halves(b, x, x.dim(dim))
    gate = sigmoid(gate)
    return concatenate(b, [grad * gate, (1 - gate) * gate * grad * value], dim)
