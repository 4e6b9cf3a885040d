"""Elementwise ops. They take tensors in a graph, where they broadcast, and numbers in a kernel.

A float narrower than 32 bits is read as an f32, and the result is rounded once to its own type. That is what eager
does inside one op, and it lets a rule keep an op's intermediates wide without a conversion.
"""

from dataclasses import dataclass

from braze.dialects.graph import Op
from braze.dialects.ops.definitions import DEFINITIONS, Definition, require
from braze.dialects.types import DType, TensorType

FLOAT = ("float",)
INTEGER = ("signed", "unsigned")
BITS = (*INTEGER, "bool")
NUMERIC = (*INTEGER, "float")
EVERY = (*NUMERIC, "bool")


@dataclass(frozen=True)
class Elementwise:
    arity: int
    kinds: tuple[str, ...]
    doc: str
    # Roughly, instructions on a GPU.
    cost: int = 1


COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
CHOICES = ("select", "known")
LIBM_UNARY = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "erfinv", "lgamma"),
)
LIBM_BINARY = ("pow", "atan2", "hypot", "nextafter", "copysign")

# A GPU's code for these has loops and many branches. LLVM takes minutes over a few hundred copies.
BRANCHING = ("sin", "cos", "tan", "lgamma", "pow")

ELEMENTWISE = {
    **{name: Elementwise(1, FLOAT, f"C's `{name}`.", 16) for name in LIBM_UNARY},
    **{name: Elementwise(2, FLOAT, f"C's `{name}`.", 24) for name in LIBM_BINARY},
    **{name: Elementwise(2, EVERY, "A comparison. With a NaN, only `ne` is true.") for name in COMPARISONS},
    "add": Elementwise(2, NUMERIC, "The sum. Integers wrap."),
    "sub": Elementwise(2, NUMERIC, "The difference."),
    "mul": Elementwise(2, NUMERIC, "The product."),
    "neg": Elementwise(1, NUMERIC, "The negation."),
    "abs": Elementwise(1, NUMERIC, "The magnitude."),
    "div": Elementwise(2, FLOAT, "The quotient, correctly rounded.", 8),
    "truncdiv": Elementwise(2, INTEGER, "The quotient, rounded towards zero.", 16),
    "rem": Elementwise(2, NUMERIC, "The remainder, with the sign of the dividend.", 16),
    "fma": Elementwise(3, FLOAT, "`a*b + c`, rounded once."),
    "max": Elementwise(2, EVERY, "The greater operand, or NaN if either is."),
    "min": Elementwise(2, EVERY, "The lesser operand, or NaN if either is."),
    "sqrt": Elementwise(1, FLOAT, "The square root, correctly rounded.", 8),
    "rsqrt": Elementwise(1, FLOAT, "One over the square root.", 4),
    "floor": Elementwise(1, FLOAT, "Rounds down."),
    "ceil": Elementwise(1, FLOAT, "Rounds up."),
    "trunc": Elementwise(1, FLOAT, "Rounds towards zero."),
    "round": Elementwise(1, FLOAT, "Rounds to the nearest integer, and ties to even."),
    "fast_exp": Elementwise(1, FLOAT, "An approximate `exp`, for use inside an op that is itself inexact.", 4),
    "fast_recip": Elementwise(1, FLOAT, "An approximate `1/x`, for use inside an op that is itself inexact.", 4),
    "and": Elementwise(2, BITS, "Bitwise and."),
    "or": Elementwise(2, BITS, "Bitwise or."),
    "xor": Elementwise(2, BITS, "Bitwise exclusive or."),
    "not": Elementwise(1, BITS, "Bitwise not."),
    "shl": Elementwise(2, INTEGER, "Shifts left by less than the width."),
    "shr": Elementwise(2, INTEGER, "Shifts right by less than the width, keeping the sign if there is one."),
    "select": Elementwise(3, EVERY, "The second operand where the first is true, and otherwise the third."),
    "known": Elementwise(3, EVERY, "The third operand. Where the first is true, the second may stand for it.", 0),
    "convert": Elementwise(1, EVERY, "Converts as `Tensor.to` does. To the same type, a copy in the result's layout."),
    "bitcast": Elementwise(1, NUMERIC, "The same bits as another type of the same width."),
}


def _verify_shapes(op: Op) -> None:
    result = op.result.type
    shape = result.shape if isinstance(result, TensorType) else ()
    for operand in op.operands:
        if isinstance(operand.type, TensorType):
            sizes = operand.type.shape
            fits = len(sizes) <= len(shape) and all(a in (1, b) for a, b in zip(sizes[::-1], shape[::-1], strict=False))
            require(op, fits and isinstance(result, TensorType), f"cannot broadcast {operand.type} to {result}")


def _verify(op: Op) -> None:
    name = op.name.removeprefix("braze.")
    values = [*op.operands, op.result]
    require(op, all(isinstance(value.type, TensorType | DType) for value in values), "takes tensors or numbers")
    _verify_shapes(op)
    dtypes = [value.dtype for value in values]
    if name in CHOICES:
        require(op, dtypes.pop(0) is DType.BOOL, "needs a condition of type i1")
    if name in COMPARISONS:
        require(op, dtypes.pop() is DType.BOOL, "has a result of type i1")
    for dtype in dtypes:
        require(op, dtype.kind in ELEMENTWISE[name].kinds, f"is not defined on {dtype}")
    if name == "bitcast":
        require(op, dtypes[0].bits == dtypes[1].bits, "cannot change the width")
    elif name != "convert":
        require(op, len({dtype.wide for dtype in dtypes}) == 1, f"mixes {', '.join(map(str, dtypes))}: convert first")


for _name, _entry in ELEMENTWISE.items():
    _operands = ("a", "b", "c")[: _entry.arity]
    DEFINITIONS[f"braze.{_name}"] = Definition(f"braze.{_name}", _entry.doc, _operands, ("result",), {}, 0, _verify)
