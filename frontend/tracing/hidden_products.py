"""Splits the library's calls that hold a matrix product, or other work, which Braze may do better to generate."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from braze.frontend.compat.internals import size_hint
from braze.frontend.tracing.decompositions import unless_refused
from braze.runtime.options import Options

aten = torch.ops.aten

# One token's experts are all different, so no weight is read twice. Models choose up to this many.
MOST_GROUPED_ROWS = 8
# With fewer channels, cuDNN's kernels for tensor cores load single elements: a ViT's patches take 590 us.
LEAST_CHANNELS = 8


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


def _tiles_image(x: torch.Tensor, weight: torch.Tensor, settings: tuple[Any, ...]) -> bool:
    stride, padding, dilation, transposed, *_ = settings
    if x.dim() != 4 or transposed or not all(isinstance(n, int) for n in (*weight.shape, *stride, *padding, *dilation)):
        return False
    plain = list(stride) == list(weight.shape[2:]) != [1, 1] and not any(padding) and set(dilation) == {1}
    return plain and 1 < weight.shape[1] < LEAST_CHANNELS and x.element_size() == 2


def _dense_convolution(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *settings: Any) -> Any:
    """After cuDNN, eager adds the bias to the rounded result, by a slow kernel of its own."""
    by_cudnn = x.is_cuda and x.is_floating_point() and torch.backends.cudnn.enabled and settings[5] == 1
    if not by_cudnn or 0 in map(size_hint, (*x.shape, *weight.shape)):
        return NotImplemented
    with torch.autocast(x.device.type, enabled=False):
        if _tiles_image(x, weight, settings) and x.is_contiguous() and weight.is_contiguous():
            result = _of_patches(x, weight).contiguous()
        elif bias is None:
            return NotImplemented
        else:
            result = aten.convolution.default(x, weight, None, *settings)
        return result if bias is None else result + bias.view(-1, *[1] * (x.dim() - 2))


def product_decompositions(options: Options) -> dict[Any, Callable[..., Any]]:
    if options.products == "library" or options.batch_invariant:
        return {}
    table: dict[Any, Callable[..., Any]] = {
        aten.convolution.default: _dense_convolution,
        aten._euclidean_dist.default: _distances_by_product,
        aten._grouped_mm.default: functools.partial(_few_grouped_rows, options.simulate is not None),
    }
    return {op: functools.partial(unless_refused, op, decomposition) for op, decomposition in table.items()}
