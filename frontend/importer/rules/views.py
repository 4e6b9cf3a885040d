"""Views, and the ops that only move elements: concatenation, padding, flips and the inverses of views."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.ops.tensor import coordinates
from braze.dialects.types import DType, TensorType
from braze.frontend.importer.builder import (
    Builder,
    Operand,
    Tensor,
    broadcast_index,
    decline_if,
    memory_order,
    reshape_index,
    unravel,
)
from braze.frontend.importer.registry import F, rule

Index = list[Size]

# Slices spell "to the end" with the greatest int64.
OPEN_END = 1 << 62


def alias(b: Builder, x: Tensor, type: TensorType, index: Sequence[Size]) -> Tensor:
    """A view that shares the memory of `x`, as in eager."""
    origin = dict.fromkeys((f"d{dim}" for dim in range(len(type.shape))), 0)
    offset = expr.dot((expr.substitute(at, origin) for at in index), x.type.strides)
    if type == x.type and offset == 0 and tuple(index) == coordinates(x.rank):
        return x
    return b.pure("braze.view", [x.value], type, index=tuple(index), offset=offset)


def view(names: str, copies: str = "") -> Callable[[F], F]:
    """Register a function from the builder, the result's coordinates and the op's arguments to the source's index."""

    def register(index_of: F) -> F:
        def build(shared: bool, b: Builder, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            index = index_of(b, list(coordinates(len(b.out.shape))), x, *args, **kwargs)
            return alias(b, x, b.out, index) if shared else b.view(x, b.out.shape, index)

        rule(names, aliases=True, cheap=True)(functools.partial(build, True))
        rule(copies, cheap=True)(functools.partial(build, False))
        return index_of

    return register


def replaced(items: Sequence[Size], dim: int, item: Size) -> Index:
    return [*items[:dim], item, *items[dim + 1 :]]


def narrow(b: Builder, x: Tensor, dim: int, start: Size, length: Size) -> Tensor:
    d = coordinates(x.rank)
    return b.view(x, replaced(x.shape, dim, length), replaced(d, dim, d[dim] + start))


def _from_end(b: Builder, at: Size, size: Size) -> Size:
    """A position that counts from the end if it is negative."""
    if b.facts.nonnegative(at):
        return at
    if b.facts.nonnegative(-1 - at):
        return at + size
    return at + size * expr.minimum(expr.maximum(-at, 0), 1)


def _slice_start(b: Builder, start: Size | None, size: Size) -> Size:
    if isinstance(start, int) and abs(start) >= OPEN_END:
        return size if start > 0 else 0
    return b.facts.simplify(expr.minimum(expr.maximum(_from_end(b, start or 0, size), 0), size))


@view(
    "view.default _unsafe_view _reshape_alias squeeze unsqueeze alias detach lift_fresh prims.view_of",
    "view_copy.default squeeze_copy unsqueeze_copy alias_copy detach_copy",
)
def _reshape(b: Builder, d: Index, x: Tensor, *_: Any) -> Index:
    return d if x.shape == b.out.shape else reshape_index(x.shape, b.out.shape)


@view("expand", "expand_copy")
def _expand(b: Builder, d: Index, x: Tensor, *_: Any, implicit: bool = False) -> Index:
    return d if x.shape == b.out.shape else broadcast_index(x.shape, len(d))


@view("permute", "permute_copy")
def _permute(b: Builder, d: Index, x: Tensor, order: list[int]) -> Index:
    order = list(map(x.dim, order))
    return [d[order.index(dim)] for dim in range(x.rank)]


@view("transpose.int t", "transpose_copy t_copy")
def _transpose(b: Builder, d: Index, x: Tensor, first: int = 0, second: int = -1) -> Index:
    if d:
        d[first], d[second] = d[second], d[first]
    return d


@view("slice.Tensor", "slice_copy")
def _slice(b: Builder, d: Index, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Size = 1) -> Index:
    dim = x.dim(dim)
    if b.out.shape[dim] == 1:
        step = 1
    return replaced(d, dim, _slice_start(b, start, x.shape[dim]) + step * d[dim])


@view("", "narrow_copy.default")
def _narrow(b: Builder, d: Index, x: Tensor, dim: int, start: Size, length: Size) -> Index:
    return _slice(b, d, x, dim, start)


@view("select.int", "select_copy")
def _select(b: Builder, d: Index, x: Tensor, dim: int, at: Size) -> Index:
    dim = x.dim(dim)
    at = _from_end(b, at, x.shape[dim])
    # A position read from data has no guard on its range, and ATen checks it.
    decline_if(any(b.facts.symbols[name].hint is None for name in expr.symbols(at)))
    return [*d[:dim], at, *d[dim:]]


@view("diagonal.default", "diagonal_copy")
def _diagonal(b: Builder, d: Index, x: Tensor, offset: Size = 0, dim1: int = 0, dim2: int = 1) -> Index:
    along = {x.dim(dim1): d[-1] + expr.maximum(-offset, 0), x.dim(dim2): d[-1] + expr.maximum(offset, 0)}
    others = iter(d)
    return [along[dim] if dim in along else next(others) for dim in range(x.rank)]


@view("unfold", "unfold_copy")
def _unfold(b: Builder, d: Index, x: Tensor, dim: int, size: Size, step: Size) -> Index:
    return replaced(d[:-1], x.dim(dim), d[x.dim(dim)] * step + d[-1]) if x.rank else []


@view("", "flip")
def _flip(b: Builder, d: Index, x: Tensor, dims: list[int]) -> Index:
    flipped = set(map(x.dim, dims))
    return [size - 1 - d[dim] if dim in flipped else d[dim] for dim, size in enumerate(x.shape)]


@view("", "repeat")
def _repeat(b: Builder, d: Index, x: Tensor, counts: list[Size]) -> Index:
    skipped = len(d) - x.rank
    parts = zip(d[skipped:], x.shape, counts[skipped:], strict=True)
    return [at if count == 1 else at % size for at, size, count in parts]


@view("", "roll")
def _roll(b: Builder, d: Index, x: Tensor, shifts: list[Size], dims: Sequence[int] = ()) -> Index:
    if 0 in x.shape:
        return d
    if not dims or not x.rank:
        position = expr.dot(d, TensorType.dense(x.shape, x.dtype).strides)
        return unravel((position - shifts[0]) % x.type.numel, x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        d[dim] = (d[dim] + -shift % x.shape[dim]) % x.shape[dim]
    return d


def _padded_dims(padding: Sequence[Size]) -> list[tuple[int, Size]]:
    return [(-1 - at, before) for at, before in enumerate(padding[::2])]


@view("", "replication_pad1d replication_pad2d replication_pad3d")
def _replication_pad(b: Builder, d: Index, x: Tensor, padding: list[Size]) -> Index:
    for dim, before in _padded_dims(padding):
        d[dim] = expr.minimum(expr.maximum(d[dim] - before, 0), x.shape[dim] - 1)
    return d


@view("", "reflection_pad1d reflection_pad2d reflection_pad3d")
def _reflection_pad(b: Builder, d: Index, x: Tensor, padding: list[Size]) -> Index:
    for dim, before in _padded_dims(padding):
        distance = expr.maximum(d[dim] - before, before - d[dim])
        d[dim] = expr.minimum(distance, 2 * (x.shape[dim] - 1) - distance)
    return d


def _pieces(b: Builder, x: Tensor, dim: int) -> list[Index]:
    d, dim = coordinates(x.rank), x.dim(dim)
    starts = itertools.accumulate((type.shape[dim] for type in b.outs[:-1]), initial=0)
    return [replaced(d, dim, d[dim] + start) for start in starts]


@rule("split.Tensor split_with_sizes unsafe_split unsafe_split_with_sizes", aliases=True, cheap=True)
def _split(b: Builder, x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    return [alias(b, x, type, index) for type, index in zip(b.outs, _pieces(b, x, dim), strict=True)]


@rule("split_copy split_with_sizes_copy")
def _split_copy(b: Builder, x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    return [b.view(x, type.shape, index) for type, index in zip(b.outs, _pieces(b, x, dim), strict=True)]


@rule("unbind.int", aliases=True, cheap=True)
def _unbind(b: Builder, x: Tensor, dim: int = 0) -> list[Tensor]:
    d: Index = list(coordinates(x.rank - 1))
    return [alias(b, x, type, _select(b, d, x, dim, at)) for at, type in enumerate(b.outs)]


@rule("unbind_copy.int")
def _unbind_copy(b: Builder, x: Tensor, dim: int = 0) -> list[Tensor]:
    d: Index = list(coordinates(x.rank - 1))
    return [b.view(x, type.shape, _select(b, d, x, dim, at)) for at, type in enumerate(b.outs)]


@rule("view.dtype", hides_alias=True, cheap=True)
def _view_dtype(b: Builder, x: Tensor, dtype: Any) -> Tensor:
    decline_if(x.dtype.bits != b.out.dtype.bits or DType.BOOL in (x.dtype, b.out.dtype) or not _is_dense(b.out))
    return x if x.dtype is b.out.dtype else b.bitcast(x, b.out.dtype)


def _is_dense(type: TensorType) -> bool:
    step: Size = 1
    for dim in reversed(memory_order(type)):
        if type.shape[dim] != 1 and type.strides[dim] != step:
            return False
        step = step * type.shape[dim]
    return True


def _storage_index(b: Builder, base: Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size) -> Index:
    """The index in `base`, which must fill its storage, of each element of a strided view of that storage."""
    op = base.value.op
    # Where an argument, or a view made by a call, starts in its storage is not known until the call.
    decline_if(op is None or "offset" in op.attrs or "aliases" in op.attrs or not _is_dense(base.type))
    decline_if(not b.facts.within(offset + expr.dot((size - 1 for size in shape), strides), base.type.numel))
    order = memory_order(base.type)
    index = unravel(offset + expr.dot(coordinates(len(shape)), strides), [base.shape[dim] for dim in order])
    return [index[order.index(dim)] for dim in range(base.rank)]


@rule("as_strided", aliases=True, cheap=True)
def _as_strided(b: Builder, x: Tensor, shape: list[Size], strides: list[Size], offset: Size | None = None) -> Tensor:
    start: Size = 0
    while (op := x.value.op) is not None and "offset" in op.attrs:
        x, start = Tensor(b, op.operands[0]), start + op.attrs["offset"]
    start = start if offset is None else offset
    index = _storage_index(b, x, shape, strides, start)
    return b.pure("braze.view", [x.value], b.out, index=tuple(index), offset=start)


def _write_at(b: Builder, base: Tensor, values: Tensor, index: Index, **how: str) -> Tensor:
    operands = [base.value, values.to(base.dtype).value]
    return b.pure("braze.scatter", operands, b.type(base.shape, base.dtype), index=tuple(index), bounds=(), **how)


@rule("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")
def _replication_pad_backward(b: Builder, grad: Tensor, x: Tensor, padding: list[Size]) -> Tensor:
    decline_if(torch.are_deterministic_algorithms_enabled())
    index = _replication_pad(b, list(coordinates(x.rank)), x, padding)
    return _write_at(b, b.constant(0, x.dtype.wide, x.shape), grad, index, combine="sum")


@rule("as_strided_scatter")
def _as_strided_scatter(b: Builder, base: Tensor, values: Tensor, shape: Any, strides: Any, offset: Any = 0) -> Tensor:
    return _write_at(b, base, values, _storage_index(b, base, shape, strides, offset or 0))


@rule("diagonal_scatter")
def _diagonal_scatter(b: Builder, base: Tensor, values: Tensor, *where: Any) -> Tensor:
    return _write_at(b, base, values, _diagonal(b, list(coordinates(values.rank)), base, *where))


def _defined(b: Builder, base: Tensor) -> Tensor:
    """Circular padding, for one, copies parts of an empty tensor that it has yet to write."""
    op = base.value.op
    return b.constant(0, base.dtype, base.shape) if op is not None and op.name == "braze.empty" else base


def require_shape(x: Tensor, shape: Sequence[Size]) -> None:
    """Tracing lets some wrong shapes through. They are left to ATen, which refuses them."""
    decline_if(x.rank != len(shape))
    decline_if(any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(x.shape, shape, strict=True)))


@rule("slice_scatter")
def _slice_scatter(
    b: Builder, base: Tensor, piece: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Tensor:
    dim = base.dim(dim)
    size = base.shape[dim]
    if isinstance(size, int) and all(isinstance(bound, int | None) for bound in (start, end, step)):
        require_shape(piece, replaced(base.shape, dim, len(range(size)[start:end:step])))
    if piece.shape == base.shape:
        return piece
    starts = replaced([0] * base.rank, dim, _slice_start(b, start, base.shape[dim]))
    return b.insert(
        _defined(b, base), piece, starts, replaced([1] * base.rank, dim, 1 if piece.shape[dim] == 1 else step)
    )


@rule("select_scatter")
def _select_scatter(b: Builder, base: Tensor, piece: Tensor, dim: int, at: Size) -> Tensor:
    require_shape(piece, [size for other, size in enumerate(base.shape) if other != base.dim(dim)])
    start = _select(b, [0] * piece.rank, base, dim, at)
    return b.insert(base, b.reshape(piece, replaced(base.shape, base.dim(dim), 1)), start)


def _into_zeros(scatter: Callable[..., Tensor], b: Builder, grad: Tensor, shape: Any, *where: Any) -> Tensor:
    return scatter(b, b.constant(0, b.out.dtype, b.out.shape), grad, *where)


rule("slice_backward")(functools.partial(_into_zeros, _slice_scatter))
rule("select_backward")(functools.partial(_into_zeros, _select_scatter))


@rule("diagonal_backward")
def _diagonal_backward(b: Builder, grad: Tensor, shape: Any, offset: Size, dim1: int, dim2: int) -> Tensor:
    """A choice for each element, which fuses with its users where a scatter would be stored."""
    if 0 in grad.shape or not isinstance(offset, int):
        return _into_zeros(_diagonal_scatter, b, grad, shape, offset, dim1, dim2)
    d, dims = coordinates(len(shape)), (dim1 % len(shape), dim2 % len(shape))
    row, column = (d[dim] for dim in dims)
    along = expr.minimum(row if offset >= 0 else column, grad.shape[-1] - 1)
    spread = b.view(grad, b.out.shape, [*(at for dim, at in enumerate(d) if dim not in dims), along])
    return b.iota(b.out.shape, column - row).eq(offset).where(spread, 0)


@rule("cat.default")
def concatenate(b: Builder, pieces: Sequence[Tensor], dim: int = 0) -> Tensor:
    shape = b.out.shape
    dim %= len(shape)
    # A piece of shape [0] is skipped whatever the others' rank.
    pieces = [piece for piece in pieces if 0 not in piece.shape]
    if len(pieces) == 1:
        return pieces[0]
    result = b.empty()
    start: Size = 0
    for piece in pieces:
        result = b.insert(result, piece, replaced([0] * len(shape), dim, start))
        start = start + piece.shape[dim]
    return result


@rule("stack")
def _stack(b: Builder, pieces: list[Tensor], dim: int = 0) -> Tensor:
    shape = replaced(b.out.shape, dim % len(b.out.shape), 1)
    return concatenate(b, [b.reshape(piece, shape) for piece in pieces], dim)


def stacked(b: Builder, pieces: Sequence[Tensor], dim: int) -> Tensor:
    """A few pieces, of size 1 along `dim`, side by side. Every element computes them all, and so shares their work."""
    at = b.positions(replaced(pieces[0].shape, dim, len(pieces)), dim).to(DType.I32)
    return functools.reduce(lambda rest, n: at.eq(n).where(pieces[n], rest), range(1, len(pieces)), pieces[0])


def pad(b: Builder, x: Tensor, shape: Sequence[Size], before: Sequence[Size], value: Operand) -> Tensor:
    """`x` moved by `before` inside a tensor of `shape`. What falls outside is cropped."""
    starts = [b.facts.simplify(expr.maximum(amount, 0)) for amount in before]
    skips = [start - amount for start, amount in zip(starts, before, strict=True)]
    kept = [
        b.facts.simplify(expr.maximum(expr.minimum(old - skip, new - start), 0))
        for old, skip, new, start in zip(x.shape, skips, shape, starts, strict=True)
    ]
    if tuple(kept) != x.shape:
        x = b.view(x, kept, [d + skip for d, skip in zip(coordinates(x.rank), skips, strict=True)])
    return x if x.shape == tuple(shape) else b.insert(b.constant(value, x.dtype, shape), x, starts)


@rule("constant_pad_nd")
def _constant_pad(b: Builder, x: Tensor, padding: list[Size], value: Operand = 0) -> Tensor:
    before = padding[::2][::-1]
    return pad(b, x, b.out.shape, [0] * (x.rank - len(before)) + before, value)


def _triangle(keep: str, b: Builder, x: Tensor, diagonal: Size = 0) -> Tensor:
    row, column = coordinates(2)
    return b.iota(x.shape[-2:], column - row).apply(keep, diagonal).where(x, 0)


rule("tril", cheap=True)(functools.partial(_triangle, "le"))
rule("triu", cheap=True)(functools.partial(_triangle, "ge"))
