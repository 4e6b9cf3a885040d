"""The associative operations that reductions, scans and combining stores are built on."""

import math
from collections.abc import Sequence

from braze.dialects.reducers.number import Arithmetic, V
from braze.dialects.types import DType

_OPS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
COMBINATIONS = (*_OPS, "logsumexp")


def combine(ops: Arithmetic[V], kind: str, a: V, b: V, dtype: DType) -> V:
    if kind != "logsumexp":
        return ops.apply(_OPS[kind], a, b)
    # Equal operands are taken apart, since equal infinities have no difference.
    gap = ops.apply("select", ops.apply("eq", a, b), ops.constant(0, dtype), ops.apply("sub", a, b))
    return ops.apply(
        "add", ops.apply("max", a, b), ops.apply("log1p", ops.apply("exp", ops.apply("neg", ops.apply("abs", gap))))
    )


def decayed(ops: Arithmetic[V], earlier: Sequence[V], later: Sequence[V]) -> list[V]:
    """Two steps of a linear recurrence as one. Each is what it adds, and its decay."""
    return [ops.apply("fma", later[1], earlier[0], later[0]), ops.apply("mul", earlier[1], later[1])]


def identity(kind: str, dtype: DType) -> float:
    match kind:
        case "max" | "logsumexp":
            return -math.inf if dtype.is_float else dtype.limits[0]
        case "min":
            return math.inf if dtype.is_float else dtype.limits[1]
    return 1 if kind == "prod" else 0
