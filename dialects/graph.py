"""The IR as plain Python objects.

The bindings' handles are slow to visit and unsafe after an erase. So a pass works on this copy: `text.parse` reads a
module into it once, and `text.format` writes it back once. It holds nothing that the MLIR text does not.

Attributes are `int`, `float`, `bool`, `str`, `None` (unit), tuples, dicts, `Raw`, and expressions where the op's
definition says so.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from braze.dialects.algebra.facts import Symbol
from braze.dialects.target import Gpu, Target
from braze.dialects.types import DType, TensorType, Type

if TYPE_CHECKING:
    from braze.dialects.algebra.claims import Claim

FORMAT_VERSION = 1


class Location(NamedTuple):
    """The user's source line, and the ATen op that was called there. With no `line`, `file` may name a layer."""

    file: str = ""
    line: int = 0
    column: int = 0
    origin: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}" if self.file and self.line else self.file or "<unknown>"


UNKNOWN = Location()


class IRError(Exception):
    """Bad IR. Prints as `file:line:col: error: message`."""

    def __init__(self, message: str, location: Location = UNKNOWN) -> None:
        super().__init__(f"{location}: error: {message}")
        self.message, self.location = message, location


@dataclass(frozen=True)
class Raw:
    """An attribute that is kept as its MLIR text."""

    text: str


@dataclass(eq=False, slots=True)
class Value:
    type: Type
    op: Op | None = field(default=None, repr=False)

    @property
    def tensor(self) -> TensorType:
        assert isinstance(self.type, TensorType), f"expected a tensor, not {self.type}"
        return self.type

    @property
    def dtype(self) -> DType:
        return self.type if isinstance(self.type, DType) else self.tensor.dtype


@dataclass(eq=False, slots=True)
class Block:
    args: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)


class Op:
    __slots__ = ("attrs", "loc", "name", "operands", "regions", "results")

    def __init__(
        self,
        name: str,
        operands: Iterable[Value] = (),
        types: Iterable[Type] = (),
        attrs: dict[str, Any] | None = None,
        loc: Location = UNKNOWN,
        regions: Sequence[Block] = (),
    ) -> None:
        self.name = name
        self.operands = list(operands)
        self.results = [Value(type, self) for type in types]
        self.attrs = attrs or {}
        self.loc = loc
        self.regions = list(regions)

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    def __repr__(self) -> str:
        return f"<{self.name} {self.attrs}>"


@dataclass(eq=False)
class Function:
    """A `func.func`. Its last op is a `func.return`."""

    name: str
    args: list[Value]
    ops: list[Op]
    attrs: dict[str, Any] = field(default_factory=dict)
    loc: Location = UNKNOWN

    @property
    def returned(self) -> list[Value]:
        return self.ops[-1].operands


@dataclass(eq=False)
class Module:
    """One graph and its kernels. `attrs` are the module's attributes, less the symbols and the target.

    `open_claims` are the bounds that the text it was read from keeps at some sizes only. The runtime checks them.
    """

    main: Function
    kernels: dict[str, Function] = field(default_factory=dict)
    symbols: dict[str, Symbol] = field(default_factory=dict)
    target: Target = field(default_factory=Gpu)
    attrs: dict[str, Any] = field(default_factory=dict)
    open_claims: tuple[Claim, ...] = ()


def walk(ops: Iterable[Op]) -> Iterator[Op]:
    """Each op, then the ops in its regions."""
    for op in ops:
        yield op
        for block in op.regions:
            yield from walk(block.ops)
