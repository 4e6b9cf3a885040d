"""Reads a mask that is computed from positions as inequalities, all of which hold where it passes a test."""

import operator
from collections.abc import Callable

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.graph import Value
from braze.dialects.ops.elementwise import COMPARISONS
from braze.dialects.types import DType

Index = tuple[Size, ...]
Test = Callable[[float], bool]
# Expressions that are not negative. None if the place is no such intersection.
Planes = list[Size] | None

EVERYWHERE: list[Size] = []
NOWHERE: list[Size] = [-1]
# A longer formula is left to be evaluated.
MOST_DEPTH = 16

_ARITHMETIC: dict[str, Callable[..., Size]] = {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")}


def _at(e: Size, index: Index) -> Size:
    return expr.substitute(e, {f"d{dim}": at for dim, at in enumerate(index)})


def operands_at(value: Value, index: Index) -> tuple[str, list[tuple[Value, Index]]]:
    """Its op's name, and the elements that the op reads."""
    if (op := value.op) is None:
        return "", []
    if op.name == "braze.view":
        return "view", [(op.operands[0], tuple(_at(e, index) for e in op.attrs["index"]))]
    shapes = (getattr(operand.type, "shape", ()) for operand in op.operands)
    places = (
        tuple(0 if size == 1 else at for size, at in zip(s[::-1], index[::-1], strict=False))[::-1] for s in shapes
    )
    return op.name.removeprefix("braze."), list(zip(op.operands, places, strict=True))


def number(value: Value, index: Index, depth: int) -> Size | None:
    name, operands = operands_at(value, index)
    if value.op is None or value.dtype is not DType.I64 or not depth:
        return None
    if name in ("iota", "constant"):
        return _at(value.op.attrs["value"], index)
    args = [number(*operand, depth - 1) for operand in operands if name in ("view", "convert", *_ARITHMETIC)]
    return None if not args or None in args else _ARITHMETIC[name](*args) if name in _ARITHMETIC else args[0]


def _both(first: Planes, second: Planes) -> Planes:
    return NOWHERE if NOWHERE in (first, second) else None if first is None or second is None else first + second


def _compared(name: str, operands: list[tuple[Value, Index]], test: Test, depth: int) -> Planes:
    left, right = operands
    inner, (magnitude, *_) = operands_at(*left)[0], operands_at(*left)[1] or [left]
    a, b = number(*(magnitude if inner == "abs" else left), depth), number(*right, depth)
    if a is None or b is None:
        other = right[0].op
        if other is None or other.name != "braze.constant":
            return None
        return planes(*left, lambda x: test(getattr(operator, name)(x, other.attrs["value"])), depth)
    below, equal, above = (test(getattr(operator, name)(gap, 0)) for gap in (-1, 0, 1))
    if inner == "abs":
        return [b - a - (not equal), b + a - (not equal)] if below and not above else None
    if below and above:
        return EVERYWHERE if equal else None
    return [b - a - (not equal)] * (not above) + [a - b - (not equal)] * (not below)


def planes(value: Value, index: Index, test: Test, depth: int = MOST_DEPTH) -> Planes:
    """Where the element at `index` passes the test."""
    name, operands = operands_at(value, index)
    if value.op is None or not depth:
        return None

    def of(at: int, own: Test = test) -> Planes:
        return planes(*operands[at], own, depth - 1)

    is_flag = value.dtype is DType.BOOL
    match name:
        case "constant":
            return EVERYWHERE if test(value.op.attrs["value"]) else NOWHERE
        case "convert" if is_flag:
            return of(0, lambda x: test(x != 0))
        case "view" | "convert" if operands[0][0].dtype in (DType.BOOL, value.dtype) or value.dtype is DType.F32:
            return of(0)
        case "not" if is_flag:
            return of(0, lambda x: test(not x))
        case "and" | "or" if is_flag and test(name == "and") and not test(name != "and"):
            return _both(of(0), of(1))
        case "select":
            chosen, other = of(1), of(2)
            if NOWHERE in (chosen, other):
                return _both(of(0, bool), chosen) if other == NOWHERE else _both(of(0, operator.not_), other)
            return EVERYWHERE if chosen == other == EVERYWHERE else None
    return _compared(name, operands, test, depth - 1) if name in COMPARISONS else None


def stretch_of(found: list[Size], name: str, length: Size) -> tuple[Size, Size] | None:
    """The first value of the coordinate `name` for which all hold, and the one past the last."""
    first: Size = 0
    end = length
    for plane in found:
        slope, rest = expr.factor_out(plane, name)
        if slope not in (1, -1) or name in expr.symbols(rest):
            return None
        first, end = (expr.maximum(first, -rest), end) if slope == 1 else (first, expr.minimum(end, rest + 1))
    return first, end
