"""The tensor level: values, with no mutation until the graph ends.

Index expressions name a result's coordinates `d0, d1, ...`, and the values of index operands `v0, v1, ...`.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Expr, Size
from braze.dialects.graph import Op, Value
from braze.dialects.ops.definitions import (
    DEVICE,
    FLAG,
    INT,
    NUMBER,
    SIZE,
    STRING,
    Kind,
    define,
    list_of,
    one_of,
    optional,
    pair_of,
    require,
)
from braze.dialects.reducers import REDUCERS, reducer_of
from braze.dialects.reducers.combine import COMBINATIONS
from braze.dialects.types import DType, SizeType, TensorType

COMBINERS = ("sum", "max", "min")
ORDERED = FLAG.means("it takes its elements one by one, in order")
FIXED = FLAG.means("the order of its sum depends on its depth alone, so it is never left to a library")
WRAP = FLAG.means("a negative index counts from the end")


def _reducer(name: Any) -> str:
    if not any(reducer.name == name and not reducer.multiplies for reducer in REDUCERS.values()):
        raise ValueError
    return str(name)


REDUCER = Kind("one of " + ", ".join(dict.fromkeys(r.name for r in REDUCERS.values() if not r.multiplies)), _reducer)


def coordinates(rank: int) -> tuple[Expr, ...]:
    return tuple(expr.symbol(f"d{dim}") for dim in range(rank))


def _tensors(op: Op) -> list[TensorType]:
    values = [*op.operands, *op.results]
    require(op, all(isinstance(value.type, TensorType) for value in values), "takes and returns tensors")
    return [value.tensor for value in values]


def _same_dtype(op: Op, *types: TensorType) -> None:
    require(op, len({type.dtype for type in types}) == 1, "cannot change the element type")


def _one_per_dim(op: Op, name: str, type: TensorType) -> None:
    require(op, len(op.attrs[name]) == len(type.shape), f"needs one entry in '{name}' for each dimension of {type}")


def _verify_indices(op: Op, indices: Sequence[Value], shape: tuple[Size, ...]) -> None:
    require(op, len(op.attrs["bounds"]) == len(indices), "needs one entry in 'bounds' for each index operand")
    for index in indices:
        fits = index.tensor.shape == shape and index.dtype in (DType.I32, DType.I64)
        require(op, fits, f"needs i32 or i64 indices of shape {list(shape)}")


def verify_accumulation(op: Op, source: DType, result: DType) -> None:
    reducer = reducer_of(op.attrs)
    kind = reducer.name
    if state := op.attrs.get("state"):
        require(op, state in reducer.states, f"has no state '{state}' in {kind}")
    elif reducer.positional:
        require(op, result is DType.I64, "returns indices of type i64")
    else:
        require(op, reducer.finish, f"gives no result for {kind}, only the values of its state")
        require(op, source.wide is result.wide, f"cannot accumulate {source} into {result}: convert first")
    require(op, source.kind in reducer.takes, f"has no {kind} of {source}")


@define("braze.constant", value=NUMBER)
def _constant(op: Op) -> None:
    """A number, or a tensor filled with it. A float is rounded to the type; an integer wraps."""
    require(op, isinstance(op.result.type, TensorType | DType), "returns a tensor or a number")
    require(op, op.result.dtype.is_float or not isinstance(op.attrs["value"], float), "needs an integer value")


@define("braze.empty")
def _empty(op: Op) -> None:
    """A tensor whose contents are unspecified."""
    _tensors(op)


@define("braze.iota", value=SIZE)
def _iota(op: Op) -> None:
    """Each element is the expression `value`, of its coordinates and the module's symbols."""
    require(op, _tensors(op)[0].dtype is DType.I64, "returns a tensor of i64")


@define("braze.integer")
def _integer(op: Op) -> None:
    """The integer that its type names, on the host."""
    require(op, isinstance(op.result.type, SizeType), "returns a !braze.size")


@define("braze.view", "source", index=list_of(SIZE), offset=optional(SIZE))
def _view(op: Op) -> None:
    """`result[d0, d1, ...] = source[index]`.

    With `offset`, the result shares the source's memory as it does in eager: it starts that many elements after the
    source, and has the strides of its type. Without it, the result is a tensor of its own.
    """
    source, result = _tensors(op)
    _same_dtype(op, source, result)
    _one_per_dim(op, "index", source)


@define("braze.insert", "base piece", starts=list_of(SIZE), steps=optional(list_of(SIZE)))
def _insert(op: Op) -> None:
    """`base`, with `piece[d]` at `starts + steps*d`.

    A concatenation is a chain of these on a `braze.empty`, and a padding is one on a `braze.constant`.
    """
    base, piece, result = _tensors(op)
    _same_dtype(op, base, piece, result)
    require(op, base.shape == result.shape, "has the shape of its base")
    require(op, len(piece.shape) == len(base.shape), "needs a piece of the base's rank")
    for name in {"starts", "steps"} & op.attrs.keys():
        _one_per_dim(op, name, base)
    for start, step, size, limit in zip(op.attrs["starts"], insert_steps(op), piece.shape, base.shape, strict=True):
        margins = start, step - 1, limit - 1 - start - step * (size - 1)
        inside = size == 0 or all(margin >= 0 for margin in margins if isinstance(margin, int))
        require(op, inside, "places its piece outside the base")


def insert_steps(op: Op) -> tuple[Size, ...]:
    return tuple(op.attrs.get("steps", (1,) * len(op.attrs["starts"])))


@define("braze.reduce", "source segments*", kind=REDUCER, dims=list_of(INT), ordered=ORDERED, stored=FLAG)
def _reduce(op: Op) -> None:
    """Reduces `dims`, which the result drops, or keeps with size 1.

    Narrow floats accumulate in f32. NaN wins a `max` or `min`. `argmax` and `argmin` give the first winner's position,
    counted through `dims` in row-major order. On i1, `max` is any and `min` is all. An `ordered` reduction takes its
    elements one by one, so that a value which is computed in two kernels has the same bits in both. A `stored` one
    is computed once, however small what it is made from.

    `segments` are starts and ends, each of the result's shape. An element of the result then takes those from its start
    up to its end along the one dimension, in order. A start or an end outside that dimension is an error at run time.
    """
    source, *segments, result = _tensors(op)
    dims = op.attrs["dims"]
    ordered = list(dims) == sorted(set(dims) & set(range(len(source.shape))))
    require(op, ordered, f"needs increasing dimensions of {source}")
    if segments:
        return _verify_segments(op, source, segments, result)
    kept = tuple(1 if dim in dims else size for dim, size in enumerate(source.shape))
    dropped = tuple(size for dim, size in enumerate(source.shape) if dim not in dims)
    require(op, result.shape in (kept, dropped), f"must return the shape {list(dropped)} or {list(kept)}")
    verify_accumulation(op, source.dtype, result.dtype)


def _verify_segments(op: Op, source: TensorType, segments: list[TensorType], result: TensorType) -> None:
    dims = op.attrs["dims"]
    require(op, len(dims) == 1 and op.attrs["kind"] in COMBINATIONS, "reduces segments of one dimension, to one value")
    typed = [(type.shape, type.dtype) for type in segments] == [(result.shape, DType.I64)] * 2
    require(op, typed, f"needs starts and ends of i64 and of shape {list(result.shape)}")
    others = [[size for dim, size in enumerate(type.shape) if dim != dims[0]] for type in (source, result)]
    require(op, others[0] == others[1] and len(result.shape) == len(source.shape), "keeps the other dimensions")
    verify_accumulation(op, source.dtype, result.dtype)


CONTRACT, KNOWN = "braze.contract", "braze.known"


def contract_sizes(op: Op) -> tuple[Size, Size, Size, Size]:
    """The batch, the rows, the columns and the depth."""
    left, right = (value.tensor.shape for value in op.operands[:2])
    batch, rows, depth = (1, 1, *left)[-3:]
    return batch, rows, right[-1] if len(right) > 1 else 1, depth


def product_dtype(operand: DType) -> DType | None:
    """The type that products of this one are summed in, if they can be."""
    return DType.I32 if operand is DType.I8 else operand.wide if operand.is_float and operand.bits >= 16 else None


@define(
    CONTRACT, "left right bias*", alpha=optional(NUMBER), beta=optional(NUMBER), tf32=FLAG, scores=FLAG, fixed=FIXED
)
def _contract(op: Op) -> None:
    """`alpha * (left @ right) + beta * bias`: of two matrices, two batches of them, a matrix and a vector, or vectors.

    Narrow floats accumulate in f32 and round once, and i8 gives i32. With a `beta` of 0 the bias is not read. `tf32`
    allows f32 operands to be rounded to TF32. Two batches with no bias may also give their f32 sums unrounded.

    `scores` are not to be stored: each kernel that needs them computes them, to the same bits.
    """
    left, right, *bias, result = _tensors(op)
    ranks = len(left.shape), len(right.shape)
    require(
        op, ranks in ((1, 1), (2, 1), (2, 2), (3, 3)), "needs operands of rank 1 and 1, 2 and 1, 2 and 2, or 3 and 3"
    )
    inner = (*left.shape[:-2], left.shape[-1])
    require(op, right.shape[: len(inner)] == inner, "needs operands of one batch and one depth")
    shape = (*left.shape[:-1], *right.shape[len(inner) :])
    require(op, result.shape == shape, f"must return the shape {list(shape)}")
    require(op, product_dtype(left.dtype), f"has no product of {left.dtype}")
    unrounded = (result.dtype, ranks, bias) == (left.dtype.wide, (3, 3), [])
    _same_dtype(op, left, right, *bias, *[result] * (left.dtype.is_float and not unrounded))
    require(
        op,
        left.dtype.is_float or (result.dtype, ranks, bias) == (DType.I32, (2, 2), []),
        "takes i8 only as matrices, with no bias, for i32",
    )
    require(op, len(bias) <= (ranks != (1, 1)), "takes one bias at most, and none for vectors")
    require(op, bias or op.attrs.keys().isdisjoint(("alpha", "beta")), "takes 'alpha' and 'beta' only with a bias")
    for type in bias:
        fits = all(size in (1, full) for size, full in zip(type.shape[::-1], shape[::-1], strict=False))
        require(op, fits and len(type.shape) <= len(shape), "needs a bias that broadcasts to its result")


def verify_decay(op: Op) -> None:
    source, *decay = (value.dtype for value in op.operands)
    linear = decay == [source] and source.is_float and op.attrs["kind"] == "sum"
    require(op, linear or not decay, "takes a decay only for a sum of floats, and of their type")
    require(op, linear or not op.attrs.get("ordered"), "can be ordered only with a decay")


@define("braze.scan", "source decay*", kind=one_of(*COMBINATIONS), dim=INT, ordered=ORDERED)
def _scan(op: Op) -> None:
    """The inclusive running reduction along `dim`.

    A sum with a `decay` is the linear recurrence `result[t] = decay[t] * result[t - 1] + source[t]`. The first decay
    must be finite, and then has no effect. If it is `ordered`, each product and sum is rounded, as in a loop.
    """
    source, *decay, result = _tensors(op)
    verify_decay(op)
    require(op, all(type.shape == source.shape for type in decay), "needs a decay of its source's shape")
    require(op, 0 <= op.attrs["dim"] < len(source.shape), f"needs a dimension of {source}")
    require(op, source.shape == result.shape, "has the shape of its source")
    verify_accumulation(op, source.dtype, result.dtype)


@define("braze.gather", "source indices*", index=list_of(SIZE), bounds=list_of(SIZE), wrap=WRAP)
def _gather(op: Op) -> None:
    """`result[d] = source[index]`, where `v0` is `indices[0][d]`, and so on.

    A value outside `[0, bound)` is an error at run time. With `wrap`, a negative one counts from the end.
    """
    source, *_, result = _tensors(op)
    _same_dtype(op, source, result)
    _one_per_dim(op, "index", source)
    _verify_indices(op, op.operands[1:], result.shape)


@define(
    "braze.scatter",
    "base values indices*",
    index=list_of(SIZE),
    bounds=list_of(SIZE),
    wrap=WRAP,
    combine=optional(one_of(*COMBINERS)),
)
def _scatter(op: Op) -> None:
    """`base`, with `values[d]` written at `index`, or combined into it. Indices are as in `braze.gather`."""
    base, values, *_, result = _tensors(op)
    _same_dtype(op, base, values, result)
    require(op, base.shape == result.shape, "has the shape of its base")
    _one_per_dim(op, "index", base)
    _verify_indices(op, op.operands[2:], values.shape)
    if "combine" in op.attrs:
        require(
            op, can_combine(op.attrs["combine"], base.dtype), f"has no atomic {op.attrs['combine']} of {base.dtype}"
        )


def can_combine(kind: str, dtype: DType) -> bool:
    """Whether a scatter can combine values so, with one atomic instruction."""
    return dtype in (DType.I32, DType.I64) or (kind == "sum" and dtype.is_float and dtype.bits >= 16)


@define("braze.random", "seed offset")
def _random(op: Op) -> None:
    """Random words from Philox4x32-10, laid out as cuRAND does.

    The element at row-major position `n` is word `n % 4` of subsequence `n // 4` at `offset`, which is a multiple of
    4. So a draw of any size uses up 4 of the generator's offset.
    """
    for operand in op.operands:
        single = operand.type is DType.I64 or (isinstance(operand.type, TensorType) and not operand.type.shape)
        require(op, single and operand.dtype is DType.I64, "needs a seed and an offset that are each one i64")
    require(op, isinstance(op.result.type, TensorType) and op.result.dtype is DType.U32, "returns a tensor of ui32")


@define("braze.assign", "input value", "")
def _assign(op: Op) -> None:
    """When the graph ends, the memory of `input`, an argument of the graph, holds `value`."""
    target, value = _tensors(op)
    require(op, (target.shape, target.dtype) == (value.shape, value.dtype), "needs a value like its input")


def _argument(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_argument, value))
    if not isinstance(value, dict):
        return value if value is None or isinstance(value, str) else NUMBER.read(value)
    ((tag, item),) = value.items()
    return {tag: _TAGS[one_of(*_TAGS).read(tag)].read(item)}


def argument_leaves(argument: Any) -> Iterator[Any]:
    """The constants and the tagged values in a call's arguments, at any depth."""
    if isinstance(argument, tuple):
        for item in argument:
            yield from argument_leaves(item)
    elif isinstance(argument, dict) and argument.keys() <= {"tuple", "dict", "slice"}:
        yield from argument_leaves(tuple(argument.values()))
    else:
        yield argument


_ARGUMENT = Kind("an argument", _argument)
_TAGS = {
    "operand": INT,
    "size": SIZE,
    "device": DEVICE,
    "ellipsis": FLAG,
    "complex": pair_of(NUMBER, NUMBER),
    "dict": list_of(pair_of(_ARGUMENT, _ARGUMENT)),
    **dict.fromkeys(("tuple", "slice"), list_of(_ARGUMENT)),
    **dict.fromkeys(("object", "integer", "dtype", "layout", "memory_format", "qscheme"), STRING),
}

# The namespaces of torch's own ops. Any other was registered by the program that runs the file, which trusts it.
TORCH_NAMESPACES = ("aten", "prim", "prims", "debugprims", "cuda")


# `braze.call` takes values of mixed types, which IRDL cannot declare. So its text is a `func.call` of a declaration
# that carries these attributes, each with the prefix `braze.`; the reader and the writer translate.
CALL = "braze.call"
CALL_ATTRS = {
    "target": STRING.means("what to call, such as `aten.mm.default` or `operator.mul`"),
    "kind": one_of("library", "fallback", "host").means(
        "the report lists the first two; `host` launches nothing, and is a view or arithmetic on numbers"
    ),
    "args": optional(Kind("a list of arguments", list_of(_ARGUMENT).read)).means(
        "each a constant, a list, or a dictionary such as `{operand = 0}` with one of the tags " + ", ".join(_TAGS)
    ),
    "kwargs": optional(Kind("a list of [name, argument]", list_of(pair_of(STRING, _ARGUMENT)).read)),
    "effect": FLAG.means("it is kept even if unused, and in order with other such calls"),
    "aliases": optional(list_of(list_of(INT))).means("pairs [result, operand] that may share memory"),
    "updates": optional(list_of(list_of(INT))).means(
        "pairs [result, operand]: the target writes into that operand, and the result is what it then holds; the "
        "operand keeps its value, as every tensor does, and these results come after those that the target returns"
    ),
}
GRAPH_ATTRS = {"braze.donated": optional(list_of(INT)).means("the arguments whose memory the graph may overwrite")}
