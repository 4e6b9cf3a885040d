"""The ops that torch splits for us. Hot ops have rules instead, which are quicker to import and round once."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from braze.frontend.internals import get_decompositions, suggest_memory_format, tree_leaves, tree_map_only
from braze.frontend.rules import RULES

# These only move elements, or compute in f32 already.
_AS_THEY_ARE = """
    _chunk_cat _unsafe_masked_index _unsafe_masked_index_put_accumulate affine_grid_generator block_diag
    channel_shuffle col2im diag_embed im2col max_unpool3d pixel_shuffle
    pixel_unshuffle rot90 trace unfold_backward hardshrink softshrink resize_as
    cudnn_batch_norm cudnn_batch_norm_backward miopen_batch_norm_backward
    _batch_norm_no_update _batch_norm_with_update_functional batch_norm_backward
    upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d grid_sampler_2d
"""

# These would round their intermediates to a narrow type, so they run in f32.
_WIDENED = """
    addr binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits huber_loss
    huber_loss_backward linalg_cross log_sigmoid_backward log_sigmoid_forward logit logit_backward mse_loss
    mse_loss_backward multi_margin_loss mvlgamma norm renorm smooth_l1_loss smooth_l1_loss_backward soft_margin_loss
    soft_margin_loss_backward special_entr reflection_pad1d_backward reflection_pad2d_backward
    reflection_pad3d_backward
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


def _for_floats(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """To integers, these truncate otherwise than eager's kernels do."""

    def run(*args: Any, **kwargs: Any) -> Any:
        dtype = kwargs.get("dtype")
        return decomposition(*args, **kwargs) if dtype is None or dtype.is_floating_point else NotImplemented

    return run


def _named(names: str) -> dict[Any, Callable[..., Any]]:
    table = get_decompositions([getattr(torch.ops.aten, name) for name in names.split()])
    return {op: decomposition for op, decomposition in table.items() if op not in RULES}


def _max_unpool2d(x: torch.Tensor, *args: Any) -> Any:
    """Eager's kernel for the CPU keeps channels last, and torch's decomposition does not."""
    result = _named("max_unpool2d")[torch.ops.aten.max_unpool2d.default](x, *args)
    return result.contiguous(memory_format=suggest_memory_format(x)) if x.is_cpu else result


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    widened = {op: _widened(decomposition) for op, decomposition in _named(_WIDENED).items()}
    spaced = {op: _for_floats(decomposition) for op, decomposition in _named("linspace logspace").items()}
    return _named(_AS_THEY_ARE) | widened | spaced | {torch.ops.aten.max_unpool2d.default: _max_unpool2d}
