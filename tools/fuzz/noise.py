"""Runs eager with the errors that docs/numerics.md allows, to learn how far each result may move.

An op that is exact stays so. Any other is computed in f32 or wider, from operands that are a few ulps off, and rounded
once. The spread of such runs is wide just where a program is ill-conditioned, and nil where it must match bit for bit.
"""

import math
from typing import Any

import torch

from braze.frontend.internals import packet, tree_leaves, tree_map_only
from braze.tools.fuzz.torch_adapter import TorchDispatchMode, selections


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Their results are within a few ulps of the true ones, however small.
FUNCTIONS = _names("""
    exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc
    erfinv sqrt rsqrt pow hypot deg2rad div xlogy
""")
# These round several times, and may cancel.
FORMULAS = _names("""
    sigmoid gelu silu mish elu celu softplus hardswish hardsigmoid leaky_relu log_sigmoid_forward glu sinc lgamma
    logaddexp lerp addcmul sigmoid_backward tanh_backward gelu_backward silu_backward mish_backward elu_backward
    softplus_backward hardswish_backward hardsigmoid_backward leaky_relu_backward log_sigmoid_backward glu_backward
""")
PRODUCTS = _names("prod cumprod")
# These add in any order, and may round to the tensor's own type at each step, or only at the end.
ACCUMULATIONS = _names("""
    scatter_add scatter_reduce index_add index_put embedding_dense_backward unfold_backward mm bmm addmm mv dot
    reflection_pad1d_backward replication_pad2d_backward max_pool2d_with_indices_backward
""")
SUMS = _names("""
    sum nansum mean var std var_mean logsumexp linalg_vector_norm cumsum logcumsumexp _softmax _log_softmax
    _softmax_backward_data _log_softmax_backward_data native_layer_norm native_layer_norm_backward native_group_norm
    native_group_norm_backward native_batch_norm native_batch_norm_backward _fused_rms_norm _fused_rms_norm_backward
    cudnn_batch_norm cudnn_batch_norm_backward nll_loss_forward nll_loss_backward nll_loss2d_forward
    nll_loss2d_backward mse_loss mse_loss_backward avg_pool2d avg_pool2d_backward _adaptive_avg_pool2d
    _adaptive_avg_pool2d_backward upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward
""")
# Eager's errors in these do not cancel: it adds equal elements one after another, or overflows early.
BIASED = ACCUMULATIONS | {"cumsum", "sinh", "cosh"}
# The sign of a zero from these is unspecified: eager's own kernels disagree on most of them.
EITHER_ZERO = _names("""
    maximum minimum fmax fmin max min amax amin aminmax clamp clamp_min clamp_max relu hardtanh max_pool2d_with_indices
    remainder floor_divide frac sign sgn threshold_backward hardtanh_backward cummax cummin
""")
# In a narrow type, eager's CPU kernels round a Python number or a step where its GPU kernels do not.
ARITHMETIC = _names("add sub rsub mul remainder fmod floor_divide")

TINY = torch.finfo(torch.float32).tiny


class Undefined(Exception):
    """The result depends on whether a step overflows or underflows, and so on the order of a reduction."""


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _wide(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _finite(x: torch.Tensor) -> torch.Tensor:
    return x.double().abs().nan_to_num(0, 0, 0)


def _check_range(name: str, args: Any, operands: list[torch.Tensor]) -> None:
    # Eager folds the mean into the bias, where an infinite weight gives NaN.
    if name.endswith(("_batch_norm", "_group_norm")) and any(x.isinf().any() for x in operands[1:]):
        raise Undefined
    if name == "native_layer_norm_backward" and args[5] is not None and args[5].isinf().any():
        raise Undefined
    # These keep a running mean, which is an infinity or NaN by where in the row an infinity stands.
    if name in ("var_mean", "_fused_rms_norm") and operands[0].isinf().any():
        raise Undefined
    for x in operands:
        limit = torch.finfo(x.dtype if name in ACCUMULATIONS else _wide(x).dtype).max
        if name in PRODUCTS:
            logs = _finite(x).log().nan_to_num(0, 0, 0).abs()
            if (logs.sum(*args[1:2]) > math.log(limit) - 2).any():
                raise Undefined
        elif (_finite(x) > (limit / 64 if name in ACCUMULATIONS else math.sqrt(limit) / 1024)).any():
            raise Undefined


class Noise(TorchDispatchMode):
    """Errors reach `ulps`, and more in a long sum."""

    def __init__(self, seed: int, ulps: float, device: str) -> None:
        super().__init__()
        self._generator, self._ulps = torch.Generator(device).manual_seed(seed), ulps
        self._in_f64 = seed % 4 == 3
        self.sized_by_data = False

    def _uniform(self, x: torch.Tensor) -> torch.Tensor:
        drawn = torch.rand(x.shape, generator=self._generator, dtype=torch.float64, device=self._generator.device)
        return drawn.to(x.device) * 2 - 1

    def _shaken(self, x: torch.Tensor, ulps: float, floor: torch.Tensor | float = 0.0) -> torch.Tensor:
        info = torch.finfo(x.dtype)
        error = self._uniform(x) * (ulps * info.eps * (_finite(x) + floor) + info.tiny * info.eps * (x != 0))
        return torch.where(error == 0, x, (x + error).to(x.dtype))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = packet(func).__name__, kwargs or {}
        self.sized_by_data |= bool(selections(func, args))
        results = func(*args, **kwargs)
        floats = [result for result in tree_leaves(results) if _is_float(result)]
        # Eager's CPU kernel stops the gradient at a NaN in its vector loop, and passes it in the loop for the rest.
        if name == "hardtanh_backward" and args[1].isnan().any():
            raise Undefined
        scaled = name in ("add", "sub") and kwargs.get("alpha", 1) != 1
        if name == "index_put" and not (len(args) > 3 and args[3]):
            return results
        inexact = scaled or any(name in names for names in (FUNCTIONS, FORMULAS, PRODUCTS, ACCUMULATIONS, SUMS))
        if floats and (inexact or (name in ARITHMETIC and self._ulps)):
            again = self._again(func, "addcmul" if scaled else name, args, kwargs, floats[0].dtype)
            for result, other in zip(floats, again, strict=True):
                # A sum within its error of zero may cancel exactly, and a GPU's quick exponential flushes denormals.
                flushed = (result.abs() < (other - result).abs() + TINY) & (self._uniform(result) < 0)
                result.copy_(other.masked_fill(flushed, 0) if name in SUMS or name in FORMULAS else other)
        if inexact or name in ARITHMETIC or name in EITHER_ZERO:
            # The sign of a NaN that an op makes differs between eager's own devices.
            for result in floats:
                result.copy_(torch.where(result.isnan() & (self._uniform(result) < 0), -result, result))
        if name in EITHER_ZERO or (inexact and name not in FUNCTIONS):
            for result in floats:
                result.copy_(torch.where((result == 0) & (self._uniform(result) < 0), -result, result))
        return results

    def _again(self, func: Any, name: str, args: Any, kwargs: Any, dtype: torch.dtype) -> list[torch.Tensor]:
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if _is_float(leaf)]
        ulps = 0.0 if name in ARITHMETIC else self._ulps
        floor: torch.Tensor | float = 0.0
        if name in FORMULAS and not name.startswith(("glu", "log_sigmoid")):
            floor = sum(map(_finite, operands), torch.tensor(1.0))
        elif name not in FUNCTIONS | ARITHMETIC:
            _check_range(name, args, operands)
            ulps *= max(1, math.sqrt(max((x.numel() for x in operands), default=0)) / 16)
            floor = 0.0 if name in PRODUCTS else 1.0
        if name in ACCUMULATIONS and dtype.itemsize < 4:
            ulps = min(ulps, 4)

        def operand(x: torch.Tensor) -> torch.Tensor:
            if self._in_f64 and name in BIASED and (x.is_floating_point() or name in FUNCTIONS):
                return x.double()
            if not x.is_floating_point():
                # An integer is rounded to the result's type before the op.
                return x.to(dtype) if name in ARITHMETIC and x.dim() else x
            if name == "log_sigmoid_backward" and x is args[-1]:
                # Only eager's CPU kernel reads this saved step, which it has rounded to the narrow type.
                x = self._shaken(x, 1)
            x = x if name in ACCUMULATIONS else _wide(x)
            return x if name in FUNCTIONS | ARITHMETIC else self._shaken(x, ulps)

        args, kwargs = tree_map_only(torch.Tensor, operand, (args, kwargs))
        if name in ("_softmax", "_log_softmax"):
            args = (*args[:2], False)
        elif name in ("_softmax_backward_data", "_log_softmax_backward_data"):
            args = (*args[:3], args[0].dtype)
        results = [result for result in tree_leaves(func(*args, **kwargs)) if _is_float(result)]
        if name in PRODUCTS and dtype.itemsize < 4:
            # Eager's GPU kernels round each step, and so do the formulas for the gradients.
            return [self._shaken(result.to(dtype), 2) for result in results]
        return [self._shaken(result, ulps, floor) if ulps else result for result in results]
