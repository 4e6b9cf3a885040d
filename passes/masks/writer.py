"""Adds tensor ops to a list."""

from collections.abc import Mapping
from typing import Any

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.algebra.facts import Symbol
from braze.dialects.graph import UNKNOWN, Op, Value
from braze.dialects.types import DType, TensorType
from braze.passes.nest.nest import result_dtype


class TensorWriter:
    """Equal ops are written once, so layers that share a mask share its bounds."""

    def __init__(self, symbols: Mapping[str, Symbol]) -> None:
        self.symbols = symbols
        self.ops: list[Op] = []
        self.loc = UNKNOWN
        self._written: dict[tuple[Any, ...], Value] = {}

    def add(self, name: str, operands: list[Value], shape: tuple[Size, ...], dtype: DType, **attrs: Any) -> Value:
        key = name, shape, dtype, *operands, *attrs.items()
        if key not in self._written:
            self.ops.append(Op(f"braze.{name}", operands, [TensorType.dense(shape, dtype)], attrs, self.loc))
            self._written[key] = self.ops[-1].result
        return self._written[key]

    def along(self, kind: str, value: Value, dim: int, dtype: DType | None = None, **attrs: bool) -> Value:
        """A reduction of one dimension, which is counted from the last and kept."""
        shape = value.tensor.shape
        kept = tuple(1 if at - len(shape) == dim else size for at, size in enumerate(shape))
        return self.add("reduce", [value], kept, dtype or value.dtype, kind=kind, dims=(dim % len(shape),), **attrs)

    def table(self, kind: str, value: Value, shape: tuple[Size, ...]) -> Value:
        """A stored reduction of the last dimensions, which leaves `shape`."""
        dims = tuple(range(len(shape), len(value.tensor.shape)))
        return self.add("reduce", [value], shape, value.dtype, kind=kind, dims=dims, stored=True)

    def constant(self, value: float, dtype: DType) -> Value:
        return self.add("constant", [], (), dtype, value=float(value) if dtype.is_float else int(value))

    def __call__(self, name: str, *operands: Value | float) -> Value:
        """An elementwise op on tensors of one rank, and on numbers."""
        tensors = [x for x in operands if isinstance(x, Value)]
        values = [x if isinstance(x, Value) else self.constant(x, tensors[-1].dtype.wide) for x in operands]
        sizes = zip(*(x.tensor.shape for x in tensors if x.tensor.shape), strict=True)
        shape = tuple(next((size for size in each if size != 1), 1) for each in sizes)
        return self.add(name, values, shape, result_dtype(name, [value.dtype for value in values]))

    def positions(self, value: Size, shape: tuple[Size, ...]) -> Value:
        """An expression of the coordinates, in a tensor that broadcasts to `shape`."""
        own = tuple(size if f"d{at}" in expr.symbols(value) else 1 for at, size in enumerate(shape))
        return self.add("iota", [], own, DType.I64, value=value)
