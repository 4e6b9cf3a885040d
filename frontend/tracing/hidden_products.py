"""Splits the library's calls that hold a matrix product which Braze may do better to generate."""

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


def product_decompositions(options: Options) -> dict[Any, Callable[..., Any]]:
    if options.products == "library" or options.batch_invariant:
        return {}
    table: dict[Any, Callable[..., Any]] = {
        aten._euclidean_dist.default: _distances_by_product,
        aten._grouped_mm.default: functools.partial(_few_grouped_rows, options.simulate is not None),
    }
    return {op: functools.partial(unless_refused, op, decomposition) for op, decomposition in table.items()}
