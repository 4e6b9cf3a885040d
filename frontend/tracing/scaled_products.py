"""Writes out a product of 8-bit floats that has few rows, so that it fuses with the work before and after it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from braze.frontend.compat.internals import shape_key
from braze.frontend.compat.probe_adapter import arguments_that_are_sizes
from braze.frontend.fx.refusals import error_of
from braze.runtime.host.wide_product import wide_bmm
from braze.runtime.options import Options

aten = torch.ops.aten

# Generated code multiplies in f16, at half the library's rate, so it keeps up only while the weights' bytes decide.
MOST_SCALED_ROWS = 32
# A GPU's library takes only depths, widths and strides that are multiples of this.
SIDE_STEP = 16

_OPERANDS = (torch.float8_e4m3fn, torch.float8_e5m2)
# An 8-bit result saturates in the library, and not in a cast.
_RESULTS = (torch.float16, torch.bfloat16, torch.float32)


class ScaledProduct(NamedTuple):
    left: Tensor
    right: Tensor
    left_scale: Tensor
    right_scale: Tensor
    bias: Tensor | None = None

    def has_one_scale_each(self) -> bool:
        return all(set(shape_key(scale)) <= {1} for scale in (self.left_scale, self.right_scale))

    def is_usual(self) -> bool:
        """Whether it has the sizes and layouts that every library takes, with scales for whole tensors or rows."""
        left, right, left_scale, right_scale, bias = self
        if (left.dim(), right.dim()) != (2, 2) or not all(x.dtype in _OPERANDS for x in (left, right)):
            return False
        (rows, depth), (_, columns) = shape_key(left), shape_key(right)
        sides = *right.shape, left.stride(0), right.stride(1)
        return (
            all(statically_known_true(side % SIDE_STEP == 0) and statically_known_true(side > 0) for side in sides)
            and statically_known_true(left.shape[0] > 0)
            and depth == shape_key(right)[0]
            and all(statically_known_true(x.stride(1) == 1) for x in (left, right.T))
            and all(statically_known_true(x.stride(0) >= x.shape[1]) for x in (left, right.T))
            and all(x.is_contiguous() for x in self[2:] if x is not None)
            and (
                self.has_one_scale_each()
                or (shape_key(left_scale), shape_key(right_scale)) == ((rows, 1), (1, columns))
            )
            and (bias is None or shape_key(bias) == (columns,))
        )

    def error(self, call: Callable[["ScaledProduct"], Any]) -> Exception | None:
        """Eager's, for small operands of the same kinds. Which types it takes depends on the device and the release."""
        kinds = [
            x if x is None else (x.dtype, x.device, [1 if n == 1 else SIDE_STEP for n in shape_key(x)]) for x in self
        ]

        def trial() -> None:
            small: list[Any] = [kind and torch.zeros(kind[2], dtype=kind[0], device=kind[1]) for kind in kinds]
            call(ScaledProduct(small[0], small[1].T, *small[2:]))

        return error_of(trial)

    def written_out(self, dtype: torch.dtype, on_cores: bool) -> Tensor:
        """f16 holds every value of both formats, and the sums are rounded only after the scales and the bias."""
        left, right, *scales, bias = self
        with torch.autocast(left.device.type, enabled=False):
            total: Tensor = (
                wide_bmm(left.half()[None], right.half()[None])[0] if on_cores else left.float() @ right.float()
            )
            for scale in scales[::-1]:
                total = total * (scale.reshape(()) if self.has_one_scale_each() else scale)
            return (total if bias is None else total + bias).to(dtype)


def _scaled(options: Options, *args: Any, **kwargs: Any) -> Any:
    op = aten._scaled_mm.default
    given = dict(zip(arguments_that_are_sizes(op), args, strict=False)) | kwargs
    product = ScaledProduct(*(given.pop(name, None) for name in ("self", "mat2", "scale_a", "scale_b", "bias")))
    if given.get("scale_result") is not None or given.get("out_dtype") not in _RESULTS or not product.is_usual():
        return NotImplemented
    few = statically_known_true(product.left.shape[0] <= MOST_SCALED_ROWS)
    if not (few or options.products == "fused") or product.error(lambda small: op(*small, **given)):
        return NotImplemented
    return product.written_out(given["out_dtype"], product.left.is_cuda or options.simulate is not None)


def scaled_decompositions(options: Options) -> dict[Any, Callable[..., Any]]:
    return {aten._scaled_mm.default: functools.partial(_scaled, options)}
