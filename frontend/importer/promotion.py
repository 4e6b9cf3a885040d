"""Eager's type promotion, and the decorator that applies it before an elementwise rule."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from braze.dialects.types import DType, TensorType
from braze.frontend.compat.internals import unset_fake_temporarily
from braze.frontend.importer.builder import Builder, Operand, Tensor, decline_if
from braze.frontend.importer.registry import F, rule
from braze.runtime.signatures.dtypes import DTYPE_OF, TORCH_DTYPES


def _category(dtype: DType) -> int:
    return 2 if dtype.is_float else 0 if dtype is DType.BOOL else 1


def _standing(x: Operand) -> tuple[int, DType]:
    """Tensors with dimensions outrank those without, which outrank numbers."""
    if isinstance(x, Tensor) and isinstance(x.value.type, TensorType):
        return 2 if x.rank else 1, x.dtype
    if isinstance(x, float) or (isinstance(x, Tensor) and x.dtype.is_float):
        return 0, DTYPE_OF[torch.get_default_dtype()]
    return 0, x.dtype if isinstance(x, Tensor) else DType.BOOL if isinstance(x, bool) else DType.I64


def result_type(a: Operand, b: Operand) -> DType:
    (low_rank, low), (high_rank, high) = sorted(map(_standing, (a, b)), key=lambda standing: standing[0])
    if low is high or (low_rank < high_rank and _category(low) <= _category(high)):
        return high
    return DTYPE_OF[torch.promote_types(TORCH_DTYPES[low], TORCH_DTYPES[high])]


def _is_on_host(b: Builder, x: Tensor) -> bool:
    op = x.value.op
    source = op.operands[0] if op is not None and op.name == "braze.convert" else x.value
    return not x.rank and (not b.on_gpu or not isinstance(source.type, TensorType))


def require_fit(dtype: DType, *numbers: Any) -> None:
    """Eager refuses to fill or clamp with a number that the type cannot hold. It is left to raise its own error."""
    high = torch.finfo(TORCH_DTYPES[dtype]).max if dtype.is_float else dtype.limits[1]
    # An unsigned type takes negative numbers too, and wraps them.
    low = dtype.limits[0] if dtype.kind == "signed" else -high
    finite = [x for x in numbers if isinstance(x, int | float) and math.isfinite(x)]
    decline_if(dtype is not DType.BOOL and not all(low <= x <= high for x in finite))


def term(x: Tensor) -> Tensor:
    """An operand of a sum. Eager's CPU kernels round even a number to the result's type, and its GPU kernels do not."""
    b, op = x.builder, x.value.op
    if b.on_gpu or x.rank or b.out.dtype is b.out.dtype.wide:
        return x
    if op is None or op.name != "braze.constant":
        return x.to(b.out.dtype)
    with unset_fake_temporarily():
        rounded = torch.tensor(op.attrs["value"], dtype=torch.float64, device="cpu").to(TORCH_DTYPES[b.out.dtype])
        return b.constant(rounded.item(), x.dtype)


def promote(b: Builder, x: Any, dtype: DType, round_numbers: bool = False) -> Any:
    """`x`, ready for an op that computes in `dtype`. Eager's arithmetic keeps numbers from the host in f32."""
    if x is None:
        return None
    number_type = dtype if round_numbers else dtype.wide
    if isinstance(x, Tensor):
        return x.read_as(number_type if _is_on_host(b, x) else dtype)
    return b.constant(x, number_type)


def elementwise(names: str, operands: int = 1, round_numbers: bool = False, cheap: bool = True) -> Callable[[F], F]:
    """Register a function whose first `operands` arguments are promoted to the result's type. It gets no builder."""

    def register(function: F) -> F:
        @functools.wraps(function)
        def build(b: Builder, *args: Any, **kwargs: Any) -> Any:
            promoted = [promote(b, x, b.out.dtype, round_numbers) for x in args[:operands]]
            return function(*promoted, *args[operands:], **kwargs)

        rule(names, cheap=cheap)(build)
        return function

    return register
