"""Tensor types with their sizes worked out, and the checks of real tensors against them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.mlir.lowered import ALIGNMENT
from braze.dialects.types import TensorType
from braze.runtime.compat import torch_adapter
from braze.runtime.signatures.dtypes import TORCH_DTYPES


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def template(type: TensorType, device: torch.device) -> Layout:
        """It holds the type's expressions, for a formula to fill in."""
        return Layout._make((type.shape, type.strides, TORCH_DTYPES[type.dtype], device))

    def describes(self, value: Any) -> bool:
        """A quick test, which fails where only strides that do not matter differ."""
        strided = isinstance(value, torch.Tensor) and value.layout is torch.strided
        return strided and (value.shape, value.stride(), value.dtype, value.device) == self and not is_lazy(value)

    def difference(self, value: Any) -> str | None:
        """How the value differs, in anything but its strides."""
        if not isinstance(value, torch.Tensor):
            return f"is {type(value).__name__}, not a tensor"
        if value.layout != torch.strided:
            return f"has the layout {value.layout}, not {torch.strided}"
        if value.dtype != self.dtype:
            return f"has the dtype {value.dtype}, not {self.dtype}"
        if value.device != self.device:
            return f"is on {value.device}, not {self.device}"
        if value.shape != self.shape:
            return f"has the shape {list(value.shape)}, not {list(self.shape)}"
        return None

    def addresses_like(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor of this shape has the strides that matter, and holds its values as they are."""
        dims = zip(self.shape, self.strides, tensor.stride(), strict=True)
        return (0 in self.shape or all(size == 1 or a == b for size, a, b in dims)) and not is_lazy(tensor)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        copy = self.empty()
        # A dimension with no stride holds one value.
        once = tuple(slice(None if stride else 1) for stride in self.strides)
        copy[once].copy_(tensor[once])
        return copy

    def over(self, tensor: torch.Tensor, offset: int) -> torch.Tensor:
        """This layout on the memory of a tensor of another dtype, from `offset` elements of its own."""
        start = tensor.storage_offset() * tensor.element_size() // self.dtype.itemsize + offset
        empty = torch.empty(0, dtype=self.dtype, device=self.device)
        return empty.set_(tensor.untyped_storage(), start, self.shape, self.strides)


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its memory does not hold its values: torch negates some on reading, and gives some zeros no memory."""
    return tensor.is_neg() or torch_adapter.is_implicit_zeros(tensor)


def extent_bytes(type: TensorType) -> Size:
    """From the first element to past the last."""
    return expr.minimum(type.numel, 1) * type.span * type.dtype.itemsize


def conform(value: Any, layout: Layout, what: str, addressed: bool, fresh: bool) -> Any:
    """A call's result, with the strides that its type promises.

    ATen's meta functions misdescribe some results that only other calls read. Those pass as they are.
    """
    if difference := layout.difference(value):
        if addressed:
            raise RuntimeError(f"{what} {difference}, against what its meta function says")
        return value
    aligned = not (fresh and addressed and value.data_ptr() % ALIGNMENT)
    return value if aligned and layout.addresses_like(value) else layout.copy_of(value)


def span(tensor: torch.Tensor) -> int:
    """The elements of memory from its first to past its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.numel() and last + 1


def may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    def end(tensor: torch.Tensor) -> int:
        return tensor.data_ptr() + span(tensor) * tensor.element_size()

    if a.device != b.device or not (a.numel() and b.numel()):
        return False
    return a.data_ptr() < end(b) and b.data_ptr() < end(a)
