"""Decides whether a kernel's result differs from eager's by more than rounding can explain.

A plain tolerance comes first. It fails where the true result is zero, where a rounding decides a comparison, and where
eager itself is the less accurate. So what is left must also lie outside the results that eager gives in f64, and with
a few ulps of noise in each op.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch

from braze.frontend.compat.internals import tree_leaves, tree_map, tree_map_only

# Of the largest magnitude in the tensor, by the bits of a float. Sums in another order differ by less.
TOLERANCES = {8: 0.15, 16: 0.02, 32: 1e-3, 64: 1e-9}
# Noise, by the bytes of a float.
ULPS = {1: 1, 2: 1, 4: 16, 8: 16}
# An element that a near-tie decides has about an even chance of moving in each run.
NOISY_RUNS = 40
# A float may be off by this many times as much as noise moves any element.
MARGIN = 3

# Calls an op, given the op, its arguments and its keywords.
Caller = Callable[[Any, Any, Any], Any]


def _is_float(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def _in_f64(op: Any, args: Any, kwargs: Any) -> Any:
    def widened(x: Any) -> Any:
        if isinstance(x, torch.dtype) and x.is_floating_point:
            return torch.float64
        return x.double() if _is_float(x) else x

    return op(*tree_map(widened, args), **tree_map(widened, kwargs))


def _noisily(seed: int, device: torch.device) -> Caller:
    generator = torch.Generator(device).manual_seed(seed)

    def shaken(x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point() or x.layout != torch.strided:
            return x
        noise = torch.rand(x.shape, generator=generator, dtype=torch.float64, device=device).to(x.device) * 2 - 1
        moved = x.double() * (1 + noise * ULPS[x.itemsize] * torch.finfo(x.dtype).eps)
        return torch.empty_like(x).copy_(moved)

    def call(op: Any, args: Any, kwargs: Any) -> Any:
        exact = op(*args, **kwargs)
        if op is operator.getitem or getattr(op, "is_view", False) or not any(map(_is_float, tree_leaves(exact))):
            return exact
        args, kwargs = tree_map_only(torch.Tensor, shaken, (args, kwargs))
        return tree_map_only(torch.Tensor, shaken, op(*args, **kwargs))

    return call


def _largest(x: torch.Tensor) -> float:
    return float(x.nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0


def _apart(got: torch.Tensor, want: torch.Tensor, allowed: float) -> torch.Tensor:
    if not got.is_floating_point():
        return got != want
    return ~torch.isclose(got.double(), want.double(), rtol=0, atol=allowed, equal_nan=True)


def difference(
    got: torch.Tensor, want: torch.Tensor, narrowest: int, again: Callable[[Caller], torch.Tensor]
) -> str | None:
    """`narrowest` is the fewest bits of a float in the kernel, and `again` computes `want` through another caller."""
    size = _largest(want.double())
    allowed = TOLERANCES[narrowest] * size
    wrong = _apart(got, want, allowed)
    for caller in (_in_f64, *(_noisily(seed, got.device) for seed in range(NOISY_RUNS))) if wrong.any() else ():
        try:
            other = again(caller).reshape(want.shape)
        except RuntimeError:
            # Some ops take no f64, and a view of a float's bits changes its size.
            continue
        if caller is not _in_f64 and got.is_floating_point():
            allowed = max(allowed, MARGIN * _largest(other.double() - want.double()))
            wrong &= _apart(got, want, allowed)
        wrong &= _apart(got, other, allowed)
        if not wrong.any():
            break
    if not wrong.any():
        return None
    count = f"{int(wrong.sum())} of {got.numel()} elements differ"
    if not got.is_floating_point():
        return count
    error = float((got.double() - want.double())[wrong].abs().max())
    return f"{count}, by up to {error:.3g} in values up to {size:.3g}"
