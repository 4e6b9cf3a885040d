"""Splits the library's calls that hold a matrix product, or other work, which Braze may do better to generate."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from braze.dialects.algebra.expr import ceil_divide
from braze.frontend.compat.internals import size_hint
from braze.frontend.tracing.decompositions import unless_refused
from braze.frontend.tracing.scaled_products import scaled_decompositions
from braze.runtime.options import Options

aten = torch.ops.aten

# One token's experts are all different, so no weight is read twice. Models choose up to this many.
MOST_GROUPED_ROWS = 8
# With fewer channels, cuDNN's kernels for tensor cores load single elements: a ResNet's first layer takes 450 us,
# 180 with a row of its window as 24 channels, and 120 with those filled up to 32.
LEAST_CHANNELS, CHANNEL_STEP = 8, 16


def _distances_by_product(x: torch.Tensor, y: torch.Tensor) -> Any:
    """What `cdist` does past 25 points. Eager joins the norms to the operands, so that a narrow type rounds once."""
    own, other = ((points * points).sum(-1, keepdim=True) for points in (x, y))
    with torch.autocast(x.device.type, enabled=False):
        if x.element_size() < 4:
            left = torch.cat([x * -2, own, torch.ones_like(own)], -1)
            squares = left @ torch.cat([y, torch.ones_like(other), other], -1).mT
        else:
            squares = (x * -2) @ y.mT + own + other.mT
    return squares.clamp_min(0).sqrt()


def _few_grouped_rows(
    simulated: bool, x: torch.Tensor, weights: torch.Tensor, offs: Any = None, *rest: Any, **named: Any
) -> Any:
    """Each row reads its own expert, as when a token is generated. Rows after the last offset hold nothing in eager."""
    few = x.dim() == 2 and weights.dim() == 3 and isinstance(x.shape[0], int) and 0 < x.shape[0] <= MOST_GROUPED_ROWS
    if (
        not (few and (x.is_cuda or simulated))
        or offs is None
        or any(arg is not None for arg in (*rest, *named.values()))
        or 0 in map(size_hint, weights.shape)
    ):
        return NotImplemented
    # Eager pads other rows to whole vectors.
    if not isinstance(weights.shape[2], int) or weights.shape[2] * x.element_size() % 16:
        return NotImplemented
    experts = (torch.arange(x.shape[0], device=x.device)[:, None] >= offs[:-1]).sum(1)
    with torch.autocast(x.device.type, enabled=False):
        return torch.bmm(x[:, None], weights[experts]).squeeze(1)


def _of_patches(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """A convolution whose windows tile the image, with channels last."""
    height, width = weight.shape[2:]
    rows, columns = x.shape[2] // height, x.shape[3] // width
    patches = x[..., : rows * height, : columns * width].unflatten(3, (columns, width)).unflatten(2, (rows, height))
    flat = patches.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(0, 2)
    return (flat @ weight.flatten(1).T).unflatten(0, (x.shape[0], rows, columns)).permute(0, 3, 1, 2)


def _with_rows_as_channels(x: torch.Tensor, weight: torch.Tensor, stride: Any, padding: Any) -> Any:
    """A convolution that is one column wide. The channels that fill its vectors are zero in both operands."""
    windows = F.pad(x, (padding[1], padding[1])).unfold(3, weight.shape[3], stride[1])
    rows = (each.permute(0, 2, 3, 4, 1).flatten(3) for each in (windows, weight[:, :, :, None]))
    image, taps = (F.pad(each, (0, -each.shape[3] % CHANNEL_STEP)).contiguous().permute(0, 3, 1, 2) for each in rows)
    return aten.convolution.default(image, taps, None, [stride[0], 1], [padding[0], 0], [1, 1], False, [0, 0], 1)


def _with_more_channels(x: torch.Tensor, weight: torch.Tensor, settings: tuple[Any, ...]) -> torch.Tensor | None:
    """For the first layer of a network of images, in eager's layout."""
    stride, padding, dilation, transposed, *_ = settings
    is_static = all(isinstance(n, int) for n in (*x.shape[1:], *weight.shape, *stride, *padding, *dilation))
    if not is_static or (x.dim(), len(stride), len(padding), x.element_size()) != (4, 2, 2, 2):
        return None
    outputs, channels, _, width = weight.shape
    formats = torch.contiguous_format, torch.channels_last
    layouts, agreeing = ([each for each in formats if t.is_contiguous(memory_format=each)] for t in (x, weight))
    if transposed or set(dilation) != {1} or not 1 < channels < LEAST_CHANNELS or width == 1:
        return None
    if len(layouts) != 1 or layouts != agreeing:
        return None
    if list(stride) == list(weight.shape[2:]) and not any(padding):
        return _of_patches(x, weight).contiguous(memory_format=layouts[0])
    # The copy must be no larger than the result.
    if ceil_divide(channels * width, CHANNEL_STEP) * CHANNEL_STEP * stride[0] > outputs:
        return None
    result: torch.Tensor = _with_rows_as_channels(x, weight, stride, padding)
    return result.contiguous(memory_format=layouts[0])


def _dense_convolution(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *settings: Any) -> Any:
    """After cuDNN, eager adds the bias to the rounded result, by a slow kernel of its own."""
    by_cudnn = x.is_cuda and x.is_floating_point() and torch.backends.cudnn.enabled and settings[5] == 1
    if not by_cudnn or 0 in map(size_hint, (*x.shape, *weight.shape)):
        return NotImplemented
    with torch.autocast(x.device.type, enabled=False):
        result = _with_more_channels(x, weight, settings)
        if bias is None:
            return NotImplemented if result is None else result
        if result is None:
            result = aten.convolution.default(x, weight, None, *settings)
        return result + bias.view(-1, *[1] * (x.dim() - 2))


def product_decompositions(options: Options) -> dict[Any, Callable[..., Any]]:
    if options.products == "library" or options.batch_invariant:
        return {}
    table: dict[Any, Callable[..., Any]] = {
        aten.convolution.default: _dense_convolution,
        aten._euclidean_dist.default: _distances_by_product,
        aten._grouped_mm.default: functools.partial(_few_grouped_rows, options.simulate is not None),
    }
    checked = {op: functools.partial(unless_refused, op, decomposition) for op, decomposition in table.items()}
    return checked | scaled_decompositions(options)
