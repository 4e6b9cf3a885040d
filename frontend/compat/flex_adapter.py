"""The private torch names that `flex_attention` brings into a graph."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._C import _functorch
from torch._dynamo import _trace_wrapped_higher_order_op  # noqa: F401
from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward
from torch.nn.attention.flex_attention import _LARGE_SPARSE_BLOCK_SIZE

__all__ = ["flex_attention", "flex_attention_backward"]

# The gradient of indexing a captured tensor. Under `vmap`, one call takes all the scores.
zeros_and_scatter = torch.ops.flex_lib.zeros_and_scatter.default


class MaskParts(NamedTuple):
    """What matters of a `BlockMask`, which reaches the op as a tuple. A list is a pair of counts and columns."""

    partial: tuple[Any, ...]
    full: tuple[Any, ...]
    block: tuple[Any, Any]
    mask_mod: Any

    @staticmethod
    def of(parts: Sequence[Any]) -> "MaskParts":
        partial, full = (tuple(part for part in parts[at : at + 2] if part is not None) for at in (2, 4))
        # With this size, torch stands one block in for a mask that was not given.
        is_given = parts[-3:-1] != (_LARGE_SPARSE_BLOCK_SIZE,) * 2
        return MaskParts(partial * is_given, full * is_given, (parts[-3], parts[-2]), parts[-1])

    def alone(self, count: int) -> tuple[Any, ...]:
        """As a tuple of so many parts, with None for all the others."""
        lists = *self.partial, *self.full
        return None, None, *lists, *[None] * (count - len(lists) - 5), *self.block, self.mask_mod


@contextlib.contextmanager
def batching_rules_only() -> Iterator[None]:
    """Inside, `vmap` raises where it would call an op once for each element."""
    before = _functorch._is_vmap_fallback_enabled()  # type: ignore[attr-defined]
    _functorch._set_vmap_fallback_enabled(False)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        _functorch._set_vmap_fallback_enabled(before)  # type: ignore[attr-defined]
