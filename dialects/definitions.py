"""How an op is defined: its operands, results, attributes and verifier. `context.py` registers these with MLIR."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from braze.dialects import expr
from braze.dialects.expr import Expr, Size
from braze.dialects.graph import IRError, Op
from braze.dialects.types import DType, SizeType, TensorType

Verifier = Callable[[Op], None]


@dataclass(frozen=True)
class Kind:
    """A kind of attribute. `read` turns what the text held into what passes use, or raises `ValueError`."""

    description: str
    read: Callable[[Any], Any]
    required: bool = True


def _instance(*types: type) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        if type(value) not in types:
            raise ValueError
        return value

    return read


def _size(value: Any) -> Size:
    return expr.parse(value) if isinstance(value, str) else _instance(int, Expr)(value)


def list_of(kind: Kind) -> Kind:
    return Kind(f"a list, each {kind.description}", lambda value: tuple(map(kind.read, _instance(tuple)(value))))


def dict_of(kind: Kind) -> Kind:
    def read(value: Any) -> dict[str, Any]:
        return {key: kind.read(item) for key, item in _instance(dict)(value).items()}

    return Kind(f"a dictionary, each value {kind.description}", read)


def one_of(*choices: str) -> Kind:
    return Kind("one of " + ", ".join(choices), lambda value: choices[choices.index(value)])


def optional(kind: Kind) -> Kind:
    return Kind(kind.description, kind.read, required=False)


ANY = Kind("any attribute", lambda value: value)
INT = Kind("an integer", _instance(int))
NUMBER = Kind("a number", _instance(int, float, bool))
STRING = Kind("a string", _instance(str))
SIZE = Kind("an integer expression", _size)
LAYOUT = Kind("a tensor type", _instance(TensorType))
TYPE = Kind("a type, or unit for an object", _instance(TensorType, SizeType, DType, type(None)))
FLAG = optional(Kind("true or false", lambda value: value is None or _instance(bool)(value)))


@dataclass(frozen=True)
class Definition:
    """`operands` and `results` are names. One of each may end in `*`: any number of values, all of one type."""

    name: str
    doc: str
    operands: tuple[str, ...]
    results: tuple[str, ...]
    attrs: Mapping[str, Kind]
    regions: int
    verify: Verifier


DEFINITIONS: dict[str, Definition] = {}


def define(
    name: str, operands: str = "", results: str = "result", regions: int = 0, /, **attrs: Kind
) -> Callable[[Verifier], Verifier]:
    """Define an op by its verifier, whose docstring is the op's documentation."""

    def register(verify: Verifier) -> Verifier:
        parts = tuple(operands.split()), tuple(results.split())
        DEFINITIONS[name] = Definition(name, verify.__doc__ or "", *parts, attrs, regions, verify)
        return verify

    return register


def require(op: Op, condition: object, message: str) -> None:
    if not condition:
        raise IRError(f"'{op.name}' op {message}", op.loc)


def read_attrs(op: Op, kinds: Mapping[str, Kind]) -> None:
    """Check the attributes that `kinds` names, and put them in the form that passes use."""
    for name, kind in kinds.items():
        if name not in op.attrs:
            require(op, not kind.required, f"needs the attribute '{name}': {kind.description}")
            continue
        try:
            op.attrs[name] = kind.read(op.attrs[name])
        except ValueError as error:
            reason = f" ({error})" if "expression" in kind.description and str(error) else ""
            require(op, False, f"attribute '{name}' must be {kind.description}{reason}")


def expressions(attribute: Any) -> Iterator[Expr]:
    """The symbolic expressions anywhere in an attribute."""
    if isinstance(attribute, Expr):
        yield attribute
    elif isinstance(attribute, TensorType):
        yield from expressions(attribute.shape + attribute.strides)
    elif isinstance(attribute, SizeType):
        yield from expressions(attribute.value)
    elif isinstance(attribute, tuple | dict):
        for item in attribute.values() if isinstance(attribute, dict) else attribute:
            yield from expressions(item)


def named_symbols(attribute: Any) -> frozenset[str]:
    return frozenset().union(*(e.symbols for e in expressions(attribute)))
