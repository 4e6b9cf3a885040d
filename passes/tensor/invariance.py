"""Makes a row's bits the same, whichever rows are beside it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.graph import Module, Op, Value
from braze.dialects.ops.callees import callee
from braze.dialects.ops.tensor import CALL, CONTRACT, contract_sizes, coordinates
from braze.dialects.reducers import reducer_of
from braze.dialects.target import Gpu
from braze.dialects.types import OBJECT, DType, TensorType
from braze.passes.base import Pass

# Past this, the anchor of a grid could overflow.
LARGEST_ANCHOR = 1e307
# A deeper product is cut into a few parts. One row by 8192 x 2048 takes 15 us whole, where reading it takes 8.
MOST_WHOLE, MOST_PARTS = 4096, 4


class _Rewrite:
    """Writes `ops`, after which the op is just a conversion of their result."""

    def __init__(self, op: Op) -> None:
        self._op, self.ops = op, list[Op]()

    def _add(self, name: str, operands: list[Value], dtype: DType, like: Value | None = None, **attrs: Any) -> Value:
        """Its shape is that of `like`, or else of its first operand."""
        type = (like or operands[0]).tensor
        result = TensorType.dense(type.shape, dtype, type.device)
        self.ops.append(Op(f"braze.{name}", operands, [result], attrs, self._op.loc))
        return self.ops[-1].result

    def _number(self, value: float, like: Value) -> Value:
        return self._add("constant", [], like.dtype, like, value=value)

    def _finish(self, result: Value) -> list[Op]:
        self._op.name, self._op.operands, self._op.attrs = "braze.convert", [result], {}
        return self.ops


class _BiasApart(_Rewrite):
    """Rounds a product before it adds the bias, as `linear` does for strided rows. A single row is never strided."""

    def rewrite(self) -> list[Op]:
        op, (left, right, bias) = self._op, self._op.operands
        product = self._add("contract", [left, right], op.result.dtype, op.result)
        return self._finish(self._add("add", [product, bias], DType.F32))


class _InParts(_Rewrite):
    """Cuts a deep product into a batch of shallower ones, whose sums are then added from the first to the last."""

    def _view(self, value: Value, shape: Sequence[Size], index: Sequence[Size]) -> Value:
        like = Value(TensorType.dense(shape, value.dtype, value.tensor.device))
        return self._add("view", [value], value.dtype, like, index=tuple(index))

    def rewrite(self, parts: int) -> list[Op]:
        op, (left, right, *bias), wide = self._op, self._op.operands, DType.F32
        (batch, rows, columns, depth), (d0, d1, d2) = contract_sizes(op), coordinates(3)
        length, rank, has_columns = depth // parts, len(left.tensor.shape), len(right.tensor.shape) > 1
        outer, start = [d0 // parts] * (rank == 3), d0 % parts * length
        left = self._view(left, (batch * parts, rows, length), [*outer, *[d1] * (rank > 1), start + d2])
        right = self._view(right, (batch * parts, length, columns), [*outer, start + d1, *[d2] * has_columns])
        like = Value(TensorType.dense((batch * parts, rows, columns), wide, left.tensor.device))
        sums = self._add("contract", [left, right], wide, like, fixed=True)
        place = coordinates(len(op.result.tensor.shape))
        first, row, column = [0] * (rank < 3) + [0] * (rank < 2) + list(place) + [0] * (not has_columns)
        terms = [self._view(sums, op.result.tensor.shape, (first * parts + at, row, column)) for at in range(parts)]
        total = functools.reduce(lambda a, b: self._add("add", [a, b], wide), terms)
        if bias:
            total = self._add("mul", [total, self._number(float(op.attrs.get("alpha", 1)), total)], wide)
        if bias and (beta := op.attrs.get("beta", 1)) != 0:
            scaled = self._add("mul", [self._number(float(beta), total), *bias], wide)
            total = self._add("add", [total, scaled], wide)
        return self._finish(total)


def _parts(module: Module, product: Op) -> int:
    """From its depth and its type alone."""
    depth = contract_sizes(product)[3]
    if not (isinstance(module.target, Gpu) and isinstance(depth, int) and product.operands[0].dtype.bits == 16):
        return 1
    return math.gcd(depth // 16, MOST_PARTS) if depth > MOST_WHOLE and depth % 16 == 0 else 1


def _fixed(module: Module, product: Op) -> list[Op]:
    """The ops that go before it."""
    scales = {name: product.attrs[name] for name in ("alpha", "beta") if product.attrs.get(name, 1) != 1}
    if product.operands[2:] and product.result.dtype.bits == 16 and not scales:
        plain, add = _BiasApart(product).rewrite()
        return [*_fixed(module, plain), plain, add]
    product.attrs, parts = scales | {"fixed": True}, _parts(module, product)
    return _InParts(product).rewrite(parts) if parts > 1 and 0 not in product.result.tensor.shape else []


class _InOrder(_Rewrite):
    """Takes a running sum term by term. On a grid, a large term would round away the small results before it."""

    def rewrite(self) -> list[Op]:
        terms = self._add("convert", self._op.operands, DType.F64)
        attrs = {"kind": "sum", "dim": self._op.attrs["dim"], "ordered": True}
        sums = self._add("scan", [terms, self._number(1.0, terms)], DType.F64, **attrs)
        return self._finish(self._add("convert", [sums], self._op.result.dtype.wide))


class _ExactSum(_Rewrite):
    """Rounds each term to a grid on which f64 adds them all exactly, and so in any order.

    Adding an anchor of four times the largest possible sum, and taking it away again, does that rounding. What it takes
    from an f64 term is summed likewise, on a finer grid.
    """

    def _below(self, x: Value, limit: float, kept: Value) -> Value:
        """`kept` where `x` is below the limit, and otherwise 0."""
        inside = self._add("lt", [x, self._number(limit, x)], DType.BOOL)
        return self._add("select", [inside, kept, self._number(0.0, kept)], kept.dtype)

    def rewrite(self) -> list[Op]:
        op, (source,), wide = self._op, self._op.operands, DType.F64
        dims = op.attrs["dims"]
        shape = [1 if dim in dims else size for dim, size in enumerate(source.tensor.shape)]
        row = Value(TensorType.dense(shape, wide, source.tensor.device))
        size = self._add("abs", [source], source.dtype.wide)
        peak = self._add("reduce", [self._below(size, math.inf, size)], size.dtype, row, kind="max", dims=dims)
        count = self._add("iota", [], DType.I64, row, value=4 * expr.product(source.tensor.shape[dim] for dim in dims))
        count = self._add("convert", [count], wide)
        anchor = self._add("mul", [self._add("convert", [peak], wide), count], wide)
        terms = self._add("convert", [source], wide)

        def total(terms: Value, anchor: Value) -> tuple[Value, Value]:
            on_grid = self._add("sub", [self._add("add", [terms, anchor], wide), anchor], wide)
            return self._add("reduce", [on_grid], wide, op.result, kind="sum", dims=dims), on_grid

        if source.dtype is wide:
            anchor = self._below(anchor, LARGEST_ANCHOR, anchor)
            coarse, on_grid = total(terms, anchor)
            rest = self._below(size, math.inf, self._add("sub", [terms, on_grid], wide))
            finer = self._add("mul", [anchor, self._add("mul", [count, self._number(2.0**-52, count)], wide)], wide)
            result = self._add("add", [coarse, total(rest, finer)[0]], wide)
        else:
            result = self._add("convert", [total(terms, anchor)[0]], DType.F32)
        return self._finish(result)


def _may_round(value: Value) -> bool:
    """A complex tensor is an object."""
    return value.type == OBJECT or (isinstance(value.type, TensorType) and value.dtype.is_float)


def _doubt(op: Op) -> str | None:
    """Why the op may treat a row otherwise beside other rows."""
    if op.name == "braze.random":
        return "its random numbers follow the row's place"
    if op.name == CONTRACT and op.result.dtype.is_float:
        return "products='library'"
    if op.name == CALL:
        if op.attrs["kind"] == "host" or callee(op.attrs["target"]).is_exact:
            return None
        may_draw = op.attrs.get("effect") and op.results
        return "it is a call" if may_draw or any(map(_may_round, op.operands)) else None
    if op.name == "braze.scatter":
        return "its additions are atomic" if op.attrs.get("combine") == "sum" and op.result.dtype.is_float else None
    if op.name in ("braze.reduce", "braze.scan") and op.result.dtype.is_float:
        rounds = op.attrs["kind"] == "logsumexp" or reducer_of({"kind": op.attrs["kind"]}).rounds
        return "only plain sums have a fixed order" if rounds else None
    return None


@dataclass(frozen=True)
class FixOrder(Pass):
    """In a module with `braze.batch_invariant`, make no sum depend on the sizes that it does not run along.

    Sums become exact, so that any schedule gives the same bits. Running sums become `ordered`, and matrix products
    `fixed`. The attribute `braze.not_invariant` names the ops for which none of these works.

        %s = braze.reduce %x {kind = "sum"}      ->      %c = 4 * n * max(abs(%x))
                                                         %s = braze.reduce ((f64(%x) + %c) - %c) {kind = "sum"}
    """

    name = "fix-order"

    def run(self, module: Module) -> None:
        if not module.attrs.get("braze.batch_invariant") or "braze.not_invariant" in module.attrs or module.kernels:
            return
        ops, doubts = [], []
        for op in module.main.ops:
            adds = op.name in ("braze.reduce", "braze.scan") and op.attrs["kind"] == "sum" and len(op.operands) == 1
            if op.name == CONTRACT and op.result.dtype.is_float and module.attrs.get("braze.products") != "library":
                ops += _fixed(module, op)
            elif adds and op.result.dtype.is_float:
                if 0 not in op.operands[0].tensor.shape:
                    ops += (_ExactSum if op.name == "braze.reduce" else _InOrder)(op).rewrite()
            elif doubt := _doubt(op):
                name = op.attrs["target"].removeprefix("object.") if op.name == CALL else op.loc.origin or op.name
                doubts.append(f"{name} at {op.loc}: {doubt}")
            ops.append(op)
        module.main.ops, module.attrs["braze.not_invariant"] = ops, tuple(dict.fromkeys(doubts))
