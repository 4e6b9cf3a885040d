"""Builds tensor-level ops, for the rules. Equal pure ops are built once.

Arithmetic keeps narrow floats in f32. The importer rounds a rule's result to eager's type, so one ATen op rounds once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Expr, Size
from braze.dialects.algebra.facts import Facts
from braze.dialects.graph import UNKNOWN, Op, Value
from braze.dialects.ops.callees import PHILOX_STATE
from braze.dialects.ops.elementwise import COMPARISONS, ELEMENTWISE
from braze.dialects.ops.tensor import CALL, coordinates
from braze.dialects.reducers import REDUCERS
from braze.dialects.types import DType, TensorType, Type
from braze.frontend.compat.internals import saturates_e4m3
from braze.passes.typical import hint

Operand: TypeAlias = "Tensor | Size | float"

# What one `braze.random` uses up of the generator's offset.
DRAW_OFFSET = 4
# Ops that round their result to whatever narrow type they are given.
ROUNDING = {f"braze.{name}" for name in (*ELEMENTWISE, "reduce", "scan", "constant")} - {"braze.bitcast"}
LARGEST_E4M3 = 448.0
FEW_ON_A_CPU = 1 << 15


class Decline(Exception):
    """Raised by a rule that cannot express this call, which then runs through ATen."""


def decline_if(condition: object, why: str = "") -> None:
    if condition:
        raise Decline(why)


class Tensor:
    """A value with Python's operators. A number on the host acts as a tensor of rank 0."""

    __slots__ = ("builder", "dtype", "shape", "value")

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder, self.value, self.dtype = builder, value, value.dtype
        self.shape: tuple[Size, ...] = value.type.shape if isinstance(value.type, TensorType) else ()

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def type(self) -> TensorType:
        return self.value.tensor

    def dim(self, dim: int) -> int:
        decline_if(not isinstance(dim, int))
        return dim % max(self.rank, 1)

    def apply(self, name: str, *others: Operand) -> Tensor:
        return self.builder.elementwise(name, self, *others)

    def where(self, chosen: Operand, otherwise: Operand) -> Tensor:
        return self.builder.elementwise("select", self, chosen, otherwise)

    def to(self, dtype: DType) -> Tensor:
        return self.builder.convert(self, dtype)

    def read_as(self, dtype: DType) -> Tensor:
        """As `to`, but a narrow float is left for arithmetic to widen."""
        return self if self.dtype.wide is dtype else self.to(dtype)

    def __add__(self, other: Operand) -> Tensor:
        return self.apply("add", other)

    def __sub__(self, other: Operand) -> Tensor:
        return self.apply("sub", other)

    def __rsub__(self, other: Operand) -> Tensor:
        return self.builder.elementwise("sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return self.apply("mul", other)

    def __truediv__(self, other: Operand) -> Tensor:
        return self.apply("div", other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return self.builder.elementwise("div", other, self)

    def __neg__(self) -> Tensor:
        return self.apply("neg")

    def __abs__(self) -> Tensor:
        return self.apply("abs")

    def __and__(self, other: Operand) -> Tensor:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Tensor:
        return self.apply("or", other)

    def __invert__(self) -> Tensor:
        return self.apply("not")

    def __lshift__(self, other: Operand) -> Tensor:
        return self.apply("shl", other)

    def __rshift__(self, other: Operand) -> Tensor:
        return self.apply("shr", other)

    def __lt__(self, other: Operand) -> Tensor:
        return self.apply("lt", other)

    def __le__(self, other: Operand) -> Tensor:
        return self.apply("le", other)

    def __gt__(self, other: Operand) -> Tensor:
        return self.apply("gt", other)

    def __ge__(self, other: Operand) -> Tensor:
        return self.apply("ge", other)

    def eq(self, other: Operand) -> Tensor:
        return self.apply("eq", other)

    def ne(self, other: Operand) -> Tensor:
        return self.apply("ne", other)

    def isnan(self) -> Tensor:
        return self.ne(self)

    __radd__ = __add__
    __rmul__ = __mul__


def broadcast_shapes(shapes: Iterable[Sequence[Size]]) -> tuple[Size, ...]:
    result: list[Size] = []
    for shape in shapes:
        result[:0] = [1] * (len(shape) - len(result))
        for at, size in enumerate(shape, len(result) - len(shape)):
            if result[at] == 1:
                result[at] = size
    return tuple(result)


def _magnitude(stride: Size) -> tuple[int, int]:
    """Sorts strides, without the symbols' values."""
    return max(((len(monomial), scale) for monomial, scale in expr.terms_of(stride).items()), default=(0, 0))


def memory_order(type: TensorType) -> list[int]:
    """The dimensions, from the outermost in memory to the innermost."""
    return sorted(range(len(type.shape)), key=lambda dim: _magnitude(type.strides[dim]), reverse=True)


class Builder:
    """`outs` holds the types that eager gives the results of the op being imported, with None for an absent one.

    `library` calls an op that stays with torch, given its arguments, its keywords and the types of its results.
    """

    def __init__(self, facts: Facts, library: Callable[..., list[Tensor]]) -> None:
        self.library = library
        self.ops: list[Op] = []
        self.facts = facts
        self.loc = UNKNOWN
        self.outs: list[Any] = []
        # The positions of the results that the graph reads.
        self.used: set[int] = set()
        self.device: str | None = None
        self.on_gpu = False
        # Whether float sums must give the same bits under every schedule.
        self.ordered = False
        # Sums over one dimension that a rule knows without reducing.
        self.known_sums: dict[tuple[Value, int], Tensor] = {}
        self._built: dict[tuple[Any, ...], Tensor] = {}
        self._philox: Op | None = None

    @property
    def out(self) -> TensorType:
        type: TensorType = self.outs[0]
        return type

    def hint(self, size: Size) -> int:
        """As it was traced. That may choose between ways that are all right."""
        return hint(size, self.facts.symbols)

    def require_gpu_or_few(self, elements: Size) -> None:
        """For a rule whose code is slower on a CPU than ATen's, but for the cost of a call."""
        decline_if(not self.on_gpu and self.hint(elements) > FEW_ON_A_CPU)

    def append(self, name: str, operands: Iterable[Value], types: Iterable[Type], attrs: dict[str, Any]) -> Op:
        self.ops.append(Op(name, operands, types, attrs, self.loc))
        return self.ops[-1]

    def pure(self, name: str, operands: Sequence[Value], type: Type, **attrs: Any) -> Tensor:
        if isinstance(type, TensorType) and type.dtype is DType.F8E4M3 and name in ROUNDING and saturates_e4m3():
            # In the IR, a number that is too large for this type becomes NaN.
            wide = self.pure(name, operands, replace(type, dtype=DType.F32), **attrs)
            bounded = wide.apply("max", -LARGEST_E4M3).apply("min", LARGEST_E4M3)
            name, operands, attrs = "braze.convert", [bounded.value], {}
        # The text of a constant tells -0.0 from 0.0.
        key = (name, type, *operands, *(attrs.items() if name != "braze.constant" else [repr(attrs["value"])]))
        if key not in self._built:
            self._built[key] = Tensor(self, self.append(name, operands, [type], attrs).result)
        return self._built[key]

    def type(self, shape: Sequence[Size], dtype: DType, like: Iterable[Tensor] = ()) -> TensorType:
        """A dense type for a value inside a rule, in the memory order of the result or else of an operand."""
        shape = tuple(shape)
        for model in (*self.outs[:1], *(operand.value.type for operand in like)):
            if isinstance(model, TensorType) and model.shape == shape and 0 not in model.strides:
                strides: list[Size] = list(model.strides)
                step: Size = 1
                for dim in reversed(memory_order(model)):
                    if shape[dim] != 1:
                        strides[dim], step = step, step * (shape[dim] or 1)
                return TensorType(shape, dtype, tuple(strides), self.device)
        return TensorType.dense(shape, dtype, self.device)

    def constant(self, value: Operand, dtype: DType, shape: Sequence[Size] = ()) -> Tensor:
        """A number, a size or a tensor of rank 0, as a tensor of this type."""
        if isinstance(value, Expr):
            value = self.iota((), value)
        if isinstance(value, Tensor):
            return self.broadcast(value.to(dtype), shape)
        if dtype.is_float:
            value = float(value)
        elif dtype is DType.BOOL:
            value = bool(value)
        else:
            decline_if(value - value != 0)
            value = (int(value) + (1 << 63)) % (1 << 64) - (1 << 63)
        return self.pure("braze.constant", (), self.type(shape, dtype), value=value)

    def empty(self) -> Tensor:
        """Of the result's type. Each is a buffer of its own, so none is shared."""
        return Tensor(self, self.append("braze.empty", (), [self.out], {}).result)

    def iota(self, shape: Sequence[Size], value: Size) -> Tensor:
        return self.pure("braze.iota", (), self.type(shape, DType.I64), value=value)

    def positions(self, shape: Sequence[Size], dim: int) -> Tensor:
        """The coordinate along `dim`, in a tensor that broadcasts to `shape`."""
        sizes = [size if at == dim else 1 for at, size in enumerate(shape)]
        return self.iota(sizes, coordinates(len(shape))[dim] if shape else 0)

    def convert(self, x: Tensor, dtype: DType) -> Tensor:
        if x.dtype is dtype and isinstance(x.value.type, TensorType):
            return x
        return self.pure("braze.convert", [x.value], self.type(x.shape, dtype, [x]))

    def bitcast(self, x: Tensor, dtype: DType) -> Tensor:
        return self.pure("braze.bitcast", [x.value], self.type(x.shape, dtype, [x]))

    def elementwise(self, name: str, *operands: Operand) -> Tensor:
        """Numbers and tensors of rank 0 take the type that the other operands are computed in."""
        skipped = 1 if name == "select" else 0
        tensors = [operand for operand in operands[skipped:] if isinstance(operand, Tensor)]
        dtype = max(tensors, key=lambda x: x.rank > 0).dtype.wide if tensors else self.out.dtype.wide
        # Eager lets an empty tensor of any type through some ops.
        decline_if(dtype.kind not in ELEMENTWISE[name].kinds)
        typed = [
            x if isinstance(x, Tensor) and (at < skipped or x.dtype.wide is dtype) else self._scalar(x, dtype)
            for at, x in enumerate(operands)
        ]
        shape = broadcast_shapes(x.shape for x in typed)
        type = self.type(shape, DType.BOOL if name in COMPARISONS else dtype, typed)
        return self.pure(f"braze.{name}", [self._fitted(x, shape).value for x in typed], type)

    def _scalar(self, x: Operand, dtype: DType) -> Tensor:
        return x.to(dtype) if isinstance(x, Tensor) else self.constant(x, dtype)

    def _fitted(self, x: Tensor, shape: tuple[Size, ...]) -> Tensor:
        """Sizes that a guard makes equal can still be spelled differently."""
        tail = shape[len(shape) - x.rank :]
        if x.shape == tail or all(size in (1, full) for size, full in zip(x.shape, tail, strict=True)):
            return x
        return self.broadcast(x, [1 if size == 1 else full for size, full in zip(x.shape, tail, strict=True)])

    def view(self, x: Tensor, shape: Sequence[Size], index: Iterable[Size]) -> Tensor:
        return self.pure("braze.view", [x.value], self.type(shape, x.dtype), index=tuple(index))

    def broadcast(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        return x if x.shape == tuple(shape) else self.view(x, shape, broadcast_index(x.shape, len(shape)))

    def reshape(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        return x if x.shape == tuple(shape) else self.view(x, shape, reshape_index(x.shape, shape))

    def insert(self, base: Tensor, piece: Tensor, starts: Sequence[Size], steps: Sequence[Size] = ()) -> Tensor:
        if 0 in piece.shape:
            return base
        attrs = {"steps": tuple(steps)} if any(step != 1 for step in steps) else {}
        type = self.type(base.shape, base.dtype, [base])
        return self.pure("braze.insert", [base.value, piece.to(base.dtype).value], type, starts=tuple(starts), **attrs)

    def reduce(self, kind: str, x: Tensor, dims: Iterable[int], keep: bool = True) -> Tensor:
        reducer, dims = REDUCERS[kind], tuple(sorted(dims)) if x.rank else ()
        if not dims and (reducer.is_plain or reducer.positional):
            return self.constant(0, DType.I64, x.shape) if reducer.positional else x
        shape = [1 if dim in dims else size for dim, size in enumerate(x.shape) if keep or dim not in dims]
        dtype = DType.I64 if reducer.positional else x.dtype.wide
        order = {"ordered": True} if self.ordered and dtype.is_float and reducer.rounds else {}
        return self.pure("braze.reduce", [x.value], self.type(shape, dtype), kind=kind, dims=dims, **order)

    def segments(self, kind: str, x: Tensor, dim: int, starts: Tensor, ends: Tensor) -> Tensor:
        """Reduce each stretch of `dim` from a start up to its end. Those broadcast to the result."""
        shape = broadcast_shapes([starts.shape, [1 if at == dim else size for at, size in enumerate(x.shape)]])
        # The two share a type.
        type = TensorType.dense(shape, DType.I64, self.device)
        index = tuple(broadcast_index(starts.shape, len(shape)))
        edges = [self.pure("braze.view", [edge.to(DType.I64).value], type, index=index) for edge in (starts, ends)]
        operands = [x.value, *(edge.value for edge in edges)]
        return self.pure("braze.reduce", operands, self.type(shape, x.dtype.wide), kind=kind, dims=(dim,))

    def scan(self, kind: str, x: Tensor, dim: int, *decay: Tensor, ordered: bool = False) -> Tensor:
        if not x.rank:
            return x
        operands = [each.value for each in (x, *decay)]
        order = {"ordered": True} if ordered else {}
        return self.pure("braze.scan", operands, self.type(x.shape, x.dtype.wide), kind=kind, dim=dim, **order)

    def random(self, shape: Sequence[Size]) -> Tensor:
        """Fresh random words. One call reads the generator for all the draws of a graph."""
        if self._philox is None:
            attrs = {"target": PHILOX_STATE, "kind": "host", "effect": True, "args": (0,)}
            self._philox = self.append(CALL, (), [DType.I64, DType.I64], attrs)
        (earlier,) = self._philox.attrs["args"]
        self._philox.attrs["args"] = (earlier + 1,)
        seed, offset = self._philox.results
        if earlier:
            # Added on the host, so that draws that differ only in their offset share a kernel.
            attrs = {"target": "operator.add", "kind": "host", "args": ({"operand": 0}, DRAW_OFFSET * earlier)}
            offset = self.append(CALL, [offset], [DType.I64], attrs).result
        return Tensor(self, self.append("braze.random", [seed, offset], [self.type(shape, DType.U32)], {}).result)


def broadcast_index(shape: Sequence[Size], rank: int) -> list[Size]:
    return [0 if size == 1 else d for size, d in zip(shape, coordinates(rank)[rank - len(shape) :], strict=True)]


def unravel(position: Size, shape: Sequence[Size]) -> list[Size]:
    """The coordinates of a row-major position."""
    index = [position // expr.product(shape[dim + 1 :]) for dim in range(len(shape))]
    return index[:1] + [at % size for at, size in zip(index[1:], shape[1:], strict=True)]


def reshape_index(source: Sequence[Size], result: Sequence[Size]) -> list[Size]:
    """Maps each run of dimensions with equal products on its own, so that the others need no division."""
    index: list[Size] = [0] * len(source)
    if 0 in source:
        return index
    old = [dim for dim, size in enumerate(source) if size != 1]
    new = [(size, d) for size, d in zip(result, coordinates(len(result)), strict=True) if size != 1]
    while old:
        counts = ((m, n) for m in range(1, len(old) + 1) for n in range(1, len(new) + 1))
        runs = (
            (m, n)
            for m, n in counts
            if expr.product(source[dim] for dim in old[:m]) == expr.product(size for size, _ in new[:n])
        )
        m, n = next(runs, (len(old), len(new)))
        position: Size = 0
        for size, d in new[:n]:
            position = position * size + d
        for dim, at in zip(old[:m], unravel(position, [source[dim] for dim in old[:m]]), strict=True):
            index[dim] = at
        old, new = old[m:], new[n:]
    return index
