"""The ops that torch splits for us. Hot ops have rules instead, which are quicker to import and round once."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from braze.frontend.compat.internals import (
    get_decompositions,
    size_hint,
    suggest_memory_format,
    tree_leaves,
    tree_map_only,
)
from braze.frontend.fx.refusals import refusal
from braze.frontend.fx.storage_ops import SCATTERS
from braze.frontend.importer.registry import overloads
from braze.frontend.importer.rules import RULES
from braze.frontend.importer.rules.losses import MEAN
from braze.frontend.tracing.written_views import unfold_backward

aten = torch.ops.aten

# These only move elements, or compute in f32 already.
_AS_THEY_ARE = """
    _chunk_cat _unsafe_masked_index _unsafe_masked_index_put_accumulate block_diag
    channel_shuffle col2im diag_embed im2col pixel_shuffle
    pixel_unshuffle rot90 trace hardshrink softshrink softshrink_backward resize_as
    cudnn_batch_norm cudnn_batch_norm_backward miopen_batch_norm_backward
    _batch_norm_no_update _batch_norm_with_update_functional batch_norm_backward
    upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
"""

# These would round their intermediates to a narrow type, so they run in f32.
_WIDENED = """
    binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits huber_loss
    huber_loss_backward linalg_cross log_sigmoid_backward log_sigmoid_forward logit logit_backward mse_loss
    mse_loss_backward multi_margin_loss mvlgamma norm renorm smooth_l1_loss soft_margin_loss
    special_entr reflection_pad1d_backward reflection_pad2d_backward
    reflection_pad3d_backward
"""


# Norms, which a CPU runs on a narrow input with parameters in f32.
_MIXED = """
    native_layer_norm native_group_norm _native_batch_norm_legit_functional _native_batch_norm_legit.no_stats
    _native_batch_norm_legit_no_training native_layer_norm_backward native_group_norm_backward
    native_batch_norm_backward
"""


def _widened(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(decomposition)
    def run(*args: Any, **kwargs: Any) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
        if dtypes not in ({torch.float16}, {torch.bfloat16}) or kwargs.get("dtype") is not None:
            return decomposition(*args, **kwargs)
        (narrow,) = dtypes
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.float() if x.dtype == narrow else x, (args, kwargs))
        results = decomposition(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda x: x.to(narrow) if x.dtype == torch.float32 else x, results)

    return run


def _mixed_norm(op: Any, x: torch.Tensor, *args: Any) -> Any:
    """Eager then keeps the statistics and the parameters' gradients in f32, and the traced ops would round them."""
    if not x.is_cpu or x.element_size() >= 4:
        return NotImplemented
    if not any(isinstance(arg, torch.Tensor) and arg.dtype == torch.float32 for arg in args):
        return NotImplemented
    first, *rest = op(*tree_map_only(torch.Tensor, torch.Tensor.float, (x, *args)))
    return None if first is None else first.to(x.dtype), *rest


def cumprod_backward(grad: torch.Tensor, x: torch.Tensor, dim: int, products: torch.Tensor) -> torch.Tensor:
    """Torch traces this with a few ops for each position, since it cannot look for zeros.

    Before the first zero, an element's gradient is the sum of the later terms over that element. The first zero's is
    the sum of the terms up to the next, as they would be with 1 in its place. Past it there is none.
    """
    if not x.dim() or x.shape[dim] == 1:
        return grad
    zeros = (x == 0).cumsum(dim)
    first = (x == 0) & (zeros == 1)
    later = torch.where(zeros == 0, grad * products.conj(), 0).flip(dim).cumsum(dim).flip(dim)
    revived = torch.where(zeros == 1, grad * x.masked_fill(first, 1).cumprod(dim).conj(), 0).sum(dim, keepdim=True)
    return torch.where(zeros == 0, later / x.conj(), torch.where(first, revived, 0))


def _for_wide_floats(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """To other types, these round otherwise than eager's kernels do. They also refuse a negative base."""

    def run(*args: Any, **kwargs: Any) -> Any:
        wide = (kwargs.get("dtype") or torch.get_default_dtype()) in (torch.float32, torch.float64)
        return decomposition(*args, **kwargs) if wide and all(base >= 0 for base in args[3:]) else NotImplemented

    return run


def _named(names: str) -> dict[Any, Callable[..., Any]]:
    table = get_decompositions([getattr(aten, name) for name in names.split()])
    return {op: decomposition for op, decomposition in table.items() if op not in RULES}


def _addr(base: torch.Tensor, left: torch.Tensor, right: torch.Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    """Eager scales a factor, where torch's decomposition scales a product that may have overflowed."""
    if base.dtype == left.dtype == right.dtype and base.is_floating_point():
        left, alpha = left * alpha, 1
    return _named("addr")[aten.addr.default](base, left, right, beta=beta, alpha=alpha)


def _soft_margin_loss_backward(grad: torch.Tensor, x: torch.Tensor, target: torch.Tensor, reduction: int) -> Any:
    """Torch's decomposition takes 1 from a sigmoid, which leaves nothing of a small gradient."""
    slope = -target * torch.sigmoid(-target * x) * grad
    return slope / x.numel() if reduction == MEAN else slope


def _smooth_l1_loss_backward(
    grad: torch.Tensor, x: torch.Tensor, target: torch.Tensor, reduction: int, beta: float
) -> Any:
    """Torch's decomposition gives a gradient of zero for a NaN."""
    gap = x - target
    slope = torch.where(gap.abs() >= beta, gap.sign(), gap / beta) * grad
    return slope / gap.numel() if reduction == MEAN else slope


def _power_of_booleans(x: torch.Tensor, exponent: Any) -> Any:
    """Eager gives booleans, and torch traces integers."""
    if x.dtype != torch.bool or not isinstance(exponent, bool):
        return NotImplemented
    return x.clone() if exponent else torch.ones_like(x)


def _max_unpool(op: Any, x: torch.Tensor, positions: torch.Tensor, size: list[int], *args: Any) -> Any:
    """Torch's decomposition lets a bad position reach another plane. Eager's 2-d CPU kernel keeps channels last."""
    # The others move past the end of the whole result, where the write refuses them.
    positions = positions.where((positions >= 0) & (positions < math.prod(size)), 1 << 62)
    result = get_decompositions([op])[op](x, positions, size, *args)
    return result.contiguous(memory_format=suggest_memory_format(x)) if x.is_cpu and len(size) == 2 else result


def _border_pad(op: Any, x: torch.Tensor, padding: list[int]) -> Any:
    """Eager's kernels for the CPU keep channels last, and the traced ops do not."""
    layout = suggest_memory_format(x)
    if not x.is_cpu or x.dim() != len(padding) // 2 + 2 or layout == torch.contiguous_format or x.is_contiguous():
        return NotImplemented
    return op(x.contiguous(), padding).contiguous(memory_format=layout)


def _scatter_into(op: Any, base: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """The traced result would keep an expanded base's stride of 0, where eager's has room for every element."""
    if not _is_expanded(base) or _is_expanded(copy := base.clone()):
        return NotImplemented
    return op(copy, *args, **kwargs)


def _is_expanded(x: torch.Tensor) -> bool:
    sizes = [size for size, step in zip(x.shape, x.stride(), strict=True) if isinstance(step, int) and step == 0]
    return any(not isinstance(size, int) or size > 1 for size in sizes)


def _affine_grid(theta: torch.Tensor, *args: Any) -> Any:
    """The decomposition would round each product to a narrow type, where eager has a matrix product."""
    if theta.element_size() < 4:
        return NotImplemented
    return _named("affine_grid_generator")[aten.affine_grid_generator.default](theta, *args)


def _real_fft(x: torch.Tensor, dims: list[int], *args: Any) -> Any:
    """With MKL, eager's result has the transformed dimensions innermost, and the traced one does not."""

    def by_stride(some: Any) -> list[int]:
        return sorted(some, key=lambda dim: -size_hint(x.stride()[dim]))

    order = [*by_stride(dim for dim in range(x.dim()) if dim not in dims), *by_stride(dims[:-1]), dims[-1]]
    if not x.is_cpu or not torch.backends.mkl.is_available() or order == sorted(order):
        return NotImplemented
    result = aten._fft_r2c(x.permute(order), list(range(x.dim() - len(dims), x.dim())), *args)
    return result.permute([order.index(dim) for dim in range(x.dim())])


def unless_refused(op: Any, decomposition: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if refusal(op, args, kwargs) else decomposition(*args, **kwargs)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    widened = {op: _widened(decomposition) for op, decomposition in _named(_WIDENED).items()}
    spaced = {op: _for_wide_floats(decomposition) for op, decomposition in _named("linspace logspace").items()}
    pads = (aten.reflection_pad2d, aten.reflection_pad3d, aten.replication_pad2d, aten.replication_pad3d)
    own: dict[Any, Callable[..., Any]] = {
        aten.addr.default: _widened(_addr),
        aten.soft_margin_loss_backward.default: _widened(_soft_margin_loss_backward),
        aten.smooth_l1_loss_backward.default: _widened(_smooth_l1_loss_backward),
        aten.pow.Tensor_Scalar: _power_of_booleans,
        aten.affine_grid_generator.default: _affine_grid,
        aten._fft_r2c.default: _real_fft,
        aten.unfold_backward.default: unfold_backward,
    }
    own |= {op.default: functools.partial(_max_unpool, op.default) for op in (aten.max_unpool2d, aten.max_unpool3d)}
    own |= {op.default: functools.partial(_border_pad, op.default) for op in pads}
    own |= {op.default: functools.partial(_scatter_into, op.default) for op in SCATTERS}
    own |= {op: functools.partial(_mixed_norm, op) for name in _MIXED.split() for op in overloads(name)}
    table = _named(_AS_THEY_ARE) | widened | spaced | own
    return {op: functools.partial(unless_refused, op, decomposition) for op, decomposition in table.items()}
