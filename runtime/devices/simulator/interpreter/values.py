"""The ops that only compute a value, each as a function from arrays to an array.

An array has one axis more than its type: the first runs over the programs of a batch. Along any axis where the value
does not vary, the array may have size 1, so splats and broadcasts cost nothing. Arrays are never modified.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from braze.passes.lower.ttir.arithmetic import THROUGH_BF16
from braze.passes.lower.ttir.packed import FIELDS, WIDEN_BYTES, WIDEN_PAIR
from braze.runtime.devices.simulator.checks.errors import UnsupportedKernel
from braze.runtime.devices.simulator.formats import (
    DTYPES,
    UNSIGNED,
    Array,
    decode,
    encode,
    from_numbers,
    garbage,
    is_float,
)
from braze.runtime.devices.simulator.interpreter.mathlib import (
    INLINE_ASM,
    LIBDEVICE,
    Function,
    as_tf32,
    fma,
    with_ordered_zeros,
)
from braze.runtime.devices.simulator.interpreter.reader import TtirOp

_ROUND_TO_NEAREST_EVEN = 1
_TF32 = 0
_FIELDS = {field.assembly: field for field in FIELDS}


def expand(x: Array, shape: tuple[int, ...]) -> Array:
    return x if x.shape == shape else np.broadcast_to(x, shape)


def unsigned(x: Array) -> Array:
    return x.view(UNSIGNED[x.itemsize])


def _signed(x: Array) -> Array:
    return -x.view(np.int8) if x.dtype == np.bool_ else x


def _same(x: Array) -> Array:
    return x


def _dividing(function: Function) -> Function:
    def divide(a: Array, b: Array) -> Any:
        result = function(a, b)
        return result if b.all() else np.where(b == 0, garbage(f"i{8 * b.itemsize}").view(b.dtype), result)

    return divide


def _multiply_high(a: Array, b: Array) -> Any:
    if a.itemsize < 8:
        return a.astype(np.uint64) * b >> 8 * a.itemsize
    low = 0xFFFFFFFF
    first = (a >> 32) * (b & low) + ((a & low) * (b & low) >> 32)
    second = (a & low) * (b >> 32) + (first & low)
    return (a >> 32) * (b >> 32) + (first >> 32) + (second >> 32)


_ON_BITS: dict[str, Function] = {
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "tt.broadcast": _same,
}
_ON_SIGNED: dict[str, Function] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.divsi": _dividing(lambda a, b: a // b if a.min() >= 0 and b.min() >= 0 else (a - np.fmod(a, b)) // b),
    "arith.remsi": _dividing(np.fmod),
    "arith.floordivsi": _dividing(np.floor_divide),
    "arith.ceildivsi": _dividing(lambda a, b: a // b + (a % b != 0)),
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.extsi": _same,
    "arith.trunci": _same,
    "math.absi": np.abs,
}
_ON_UNSIGNED: dict[str, Function] = {
    "arith.divui": _dividing(np.floor_divide),
    "arith.remui": _dividing(np.remainder),
    "arith.ceildivui": _dividing(lambda a, b: a // b + (a % b != 0)),
    "arith.maxui": np.maximum,
    "arith.minui": np.minimum,
    "arith.shrui": np.right_shift,
    "arith.extui": _same,
    "tt.mulhiui": _multiply_high,
}
_ON_FLOATS: dict[str, Function] = {
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.divf": np.divide,
    "arith.remf": np.fmod,
    "arith.negf": np.negative,
    "arith.maximumf": with_ordered_zeros(np.maximum, np.bitwise_and),
    "arith.minimumf": with_ordered_zeros(np.minimum, np.bitwise_or),
    "arith.maxnumf": with_ordered_zeros(np.fmax, np.bitwise_and),
    "arith.minnumf": with_ordered_zeros(np.fmin, np.bitwise_or),
    "arith.extf": _same,
    "arith.truncf": _same,
    "math.absf": np.abs,
    "math.fma": fma,
    "tt.precise_divf": np.divide,
    "tt.precise_sqrt": np.sqrt,
    **{
        f"math.{name}": LIBDEVICE[name]
        for name in ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "floor", "ceil", "erf", "sin", "cos")
    },
}

# Both are indexed by the predicate's number in `arith`.
_ORDERINGS = [np.less, np.less_equal, np.greater, np.greater_equal]
_INTEGER_PREDICATES: list[Function] = [np.equal, np.not_equal, *_ORDERINGS, *_ORDERINGS]
_FIRST_UNSIGNED_PREDICATE = 6
_FLOAT_PREDICATES: list[Function] = [
    lambda a, b: np.zeros_like(a, np.bool_),
    np.equal,
    np.greater,
    np.greater_equal,
    np.less,
    np.less_equal,
    lambda a, b: (a < b) | (a > b),
    lambda a, b: (a == a) & (b == b),
    lambda a, b: ~((a < b) | (a > b)),
    lambda a, b: ~(a <= b),
    lambda a, b: ~(a < b),
    lambda a, b: ~(a >= b),
    lambda a, b: ~(a > b),
    np.not_equal,
    lambda a, b: (a != a) | (b != b),
    lambda a, b: np.ones_like(a, np.bool_),
]


def value_function(op: TtirOp) -> Function:
    if op.name in _ON_BITS:
        return _ON_BITS[op.name]
    if op.name in _ON_SIGNED:
        return _on_integers(op, _ON_SIGNED[op.name], _signed)
    if op.name in _ON_UNSIGNED:
        return _on_integers(op, _ON_UNSIGNED[op.name], unsigned)
    if op.name in _ON_FLOATS:
        return _on_floats(op, _ON_FLOATS[op.name])
    if op.name in _RULES:
        return _RULES[op.name](op)
    raise UnsupportedKernel(f"unsupported op {op}")


def _on_integers(op: TtirOp, function: Function, view: Function) -> Function:
    source, target = op.operands[0].type.element, op.results[0].type.element
    dtype = DTYPES[target]
    if target == "i1":
        return lambda *operands: (function(*map(view, operands)) & 1).astype(dtype)
    if view is _signed and source == target:
        return function
    return lambda *operands: function(*map(view, operands)).astype(dtype)


def _on_floats(op: TtirOp, function: Function) -> Function:
    source, target = op.operands[0].type.element, op.results[0].type.element
    if source in ("f32", "f64") and target in (source, "i1") and isinstance(function, np.ufunc):
        return function
    if not is_float(target):
        return lambda *operands: function(*(decode(x, source) for x in operands))
    return lambda *operands: encode(function(*(decode(x, source) for x in operands)), target)


def _select(op: TtirOp) -> Function:
    missing_axes = (1,) * (len(op.results[0].type.shape) - len(op.operands[0].type.shape))
    return lambda condition, a, b: np.where(condition.reshape(condition.shape + missing_axes), a, b)


def _constant(op: TtirOp) -> Function:
    result, numbers = op.results[0].type, op.attributes["value"]
    array = from_numbers(numbers if result.shape else [numbers], result.element)
    array = array.reshape(1, *(result.shape if array.size > 1 else [1] * len(result.shape)))
    return lambda: array


def _make_range(op: TtirOp) -> Function:
    array = np.arange(op.attributes["start"], op.attributes["end"], dtype=np.int32)[None]
    return lambda: array


def _reshape(op: TtirOp) -> Function:
    source, target = op.operands[0].type.shape, op.results[0].type.shape
    uniform = (-1, *[1] * len(target))
    return lambda x: x.reshape(uniform) if x.size == len(x) else expand(x, (len(x), *source)).reshape(-1, *target)


def _expand_dims(op: TtirOp) -> Function:
    key = (*[slice(None)] * (op.attributes["axis"] + 1), None)
    return lambda x: x[key]


def _transpose(op: TtirOp) -> Function:
    order = (0, *(axis + 1 for axis in op.attributes["order"]))
    return lambda x: x.transpose(order)


def _dot(op: TtirOp) -> Function:
    """Triton checks the least sizes in a stage that it skips for IR that it is handed."""
    left, right, total = (value.type for value in op.operands)
    if (
        len(left.shape) != 2
        or min(*left.shape, *right.shape) < 16
        or left.shape[1] * DTYPES[left.element].itemsize < 32
    ):
        raise UnsupportedKernel(f"{op} needs matrices of at least 16 by 16, and 32 bytes of depth")
    cut = left.element == "f32" and op.attributes["inputPrecision"] == _TF32

    def matrix(x: Array, shape: tuple[int, ...]) -> Array:
        # A double holds every sum of bytes exactly.
        x = decode(x, left.element) if is_float(left.element) else x
        return expand((as_tf32(x) if cut else x).astype(np.float64), (len(x), *shape))

    def multiply(a: Array, b: Array, sums: Array) -> Array:
        a, b = matrix(a, left.shape), matrix(b, right.shape)
        # 16 terms at a time, as tensor cores take them, so that a sum does not depend on its tile's shape.
        for at in range(0, left.shape[1], 16):
            sums = sums + (a[:, :, at : at + 16] @ b[:, at : at + 16]).astype(DTYPES[total.element])
        return sums

    def in_turn(a: Array, b: Array, sums: Array) -> Array:
        """Full f32 has no tensor cores, and is a chain of fused multiply-adds. A double holds each product."""
        a, b = matrix(a, left.shape), matrix(b, right.shape)
        for at in range(left.shape[1]):
            sums = (a[:, :, at, None] * b[:, None, at] + sums).astype(np.float32)
        return sums

    return in_turn if left.element == "f32" and not cut else multiply


def _add_pointer(op: TtirOp) -> Function:
    size = DTYPES[op.results[0].type.element].itemsize
    return lambda pointer, offset: pointer + np.multiply(offset, size, dtype=np.int64)


def _bitcast(op: TtirOp) -> Function:
    result = op.results[0].type
    return _same if result.is_pointer else lambda x: x.view(DTYPES[result.element])


def _compare_integers(op: TtirOp) -> Function:
    predicate = op.attributes["predicate"]
    compare, view = _INTEGER_PREDICATES[predicate], unsigned if predicate >= _FIRST_UNSIGNED_PREDICATE else _signed
    return lambda a, b: compare(view(a), view(b))


def _integer_to_float(op: TtirOp) -> Function:
    view, target = _signed if op.name == "arith.sitofp" else unsigned, op.results[0].type.element
    return lambda x: encode(view(x).astype(np.float32 if target == "f32" else np.float64), target)


def _float_to_integer(op: TtirOp) -> Function:
    dtype = DTYPES[op.results[0].type.element]
    if dtype == np.bool_:
        raise UnsupportedKernel(f"{op} has an i1 result: compare with zero instead")
    limits = np.iinfo(dtype if op.name == "arith.fptosi" else UNSIGNED[dtype.itemsize])

    def convert(x: Array) -> Array:
        x = x.astype(np.float64)
        # The largest 64-bit integer is not a double, so clipping cannot saturate at the top.
        too_large = x >= float(limits.max + 1)
        inside = np.where(too_large | np.isnan(x), 0, np.maximum(x, float(limits.min))).astype(limits.dtype)
        return np.where(too_large, limits.dtype.type(limits.max), inside).view(dtype)

    return _on_floats(op, convert)


def _float_to_float(op: TtirOp) -> Function:
    source, target = (DTYPES[value.type.element].itemsize for value in (*op.operands, *op.results))
    if target < source and op.attributes.get("rounding") != _ROUND_TO_NEAREST_EVEN:
        raise UnsupportedKernel(f"{op} must round to nearest even")
    return _on_floats(op, _same)


def _libdevice(op: TtirOp) -> Function:
    symbol, element = op.attributes["symbol"], op.results[0].type.element
    suffix = {"f32": "f", "f64": ""}.get(element)
    for name, function in LIBDEVICE.items():
        if suffix is not None and symbol == f"__nv_{name}{suffix}":
            return _on_floats(op, function)
    raise UnsupportedKernel(f"unsupported {element} function {symbol} in {op}")


def _inline_asm(op: TtirOp) -> Function:
    text = op.attributes["asm_string"]
    if text == THROUGH_BF16:
        return lambda x: decode(encode(x, "bf16"), "bf16")
    if text == WIDEN_BYTES:
        return lambda x: x.astype(np.float32)
    if text == WIDEN_PAIR:
        return lambda x: decode(x, "bf16")
    if field := _FIELDS.get(text):
        mask = (1 << field.bits) - 1
        return lambda x: encode(
            (x if field.bits == 8 else unsigned(x) >> field.shift & mask).astype(np.float32), field.to.text
        )
    if text not in INLINE_ASM or op.results[0].type.element != "f32":
        raise UnsupportedKernel(f"unsupported assembly {text!r} in {op}")
    return _on_floats(op, INLINE_ASM[text])


_RULES: dict[str, Callable[[TtirOp], Function]] = {
    "arith.constant": _constant,
    "arith.select": _select,
    "arith.bitcast": _bitcast,
    "arith.cmpi": _compare_integers,
    "arith.cmpf": lambda op: _on_floats(op, _FLOAT_PREDICATES[op.attributes["predicate"]]),
    "arith.sitofp": _integer_to_float,
    "arith.uitofp": _integer_to_float,
    "arith.fptosi": _float_to_integer,
    "arith.fptoui": _float_to_integer,
    "tt.make_range": _make_range,
    "tt.splat": _reshape,
    "tt.reshape": _reshape,
    "tt.expand_dims": _expand_dims,
    "tt.trans": _transpose,
    "tt.dot": _dot,
    "tt.addptr": _add_pointer,
    "tt.bitcast": _bitcast,
    "tt.fp_to_fp": _float_to_float,
    "tt.extern_elementwise": _libdevice,
    "tt.elementwise_inline_asm": _inline_asm,
}
