import enum
from collections.abc import Iterator, Sequence
from typing import Self

class Context:
    allow_unregistered_dialects: bool
    def enable_multithreading(self, enable: bool) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

class Location:
    attr: Attribute
    @staticmethod
    def from_attr(attribute: Attribute, context: Context | None = None) -> Location: ...
    def emit_error(self, message: str) -> None: ...

class FileLineColLoc(Location):
    filename: str
    start_line: int
    start_col: int

class NameLoc(Location):
    name_str: str
    child_loc: Location

class FusedLoc(Location):
    locations: list[Location]

class DiagnosticInfo:
    location: Location
    message: str

class MLIRError(Exception):
    message: str
    error_diagnostics: list[DiagnosticInfo]

class Type: ...

class RankedTensorType(Type):
    shape: list[int]
    element_type: Type
    encoding: Attribute | None

class Attribute:
    type: Type
    @staticmethod
    def parse(asm: str, context: Context | None = None) -> Attribute: ...

class UnitAttr(Attribute): ...

class BoolAttr(Attribute):
    value: bool

class IntegerAttr(Attribute):
    value: int

class FloatAttr(Attribute):
    value: float

class StringAttr(Attribute):
    value: str

class TypeAttr(Attribute):
    value: Type

class ArrayAttr(Attribute):
    def __iter__(self) -> Iterator[Attribute]: ...

class DenseI32ArrayAttr(Attribute):
    def __iter__(self) -> Iterator[int]: ...

class DenseElementsAttr(Attribute):
    is_splat: bool
    def get_splat_value(self) -> Attribute: ...

class NamedAttribute:
    name: str
    attr: Attribute

class DictAttr(Attribute):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> NamedAttribute: ...

class OpAttributeMap:
    def __iter__(self) -> Iterator[str]: ...
    def __getitem__(self, name: str) -> Attribute: ...

class OpOperand:
    owner: OpView

class Value:
    type: Type
    uses: Iterator[OpOperand]

class Block:
    arguments: Sequence[Value]
    operations: Sequence[OpView]

class Region:
    blocks: Sequence[Block]

class _OperationBase:
    operation: Operation
    name: str
    location: Location
    operands: Sequence[Value]
    results: Sequence[Value]
    attributes: OpAttributeMap
    regions: Sequence[Region]
    def get_asm(
        self, *, enable_debug_info: bool = False, use_local_scope: bool = False, assume_verified: bool = False
    ) -> str: ...

class Operation(_OperationBase): ...
class OpView(_OperationBase): ...

class Module:
    context: Context
    operation: Operation
    body: Block
    @staticmethod
    def parse(asm: str, context: Context | None = None) -> Module: ...

class DynamicOpTrait:
    @staticmethod
    def attach(op_name: str, target: type) -> bool: ...

class NoTerminatorTrait:
    @staticmethod
    def attach(op_name: str) -> bool: ...

class MemoryEffect(enum.Enum):
    Allocate = ...

class MemoryEffectInstancesList:
    def append(self, effect: MemoryEffect, target: Value | None = None) -> None: ...

class MemoryEffectsOpInterface:
    @classmethod
    def attach(cls, op_name: str, *, context: Context | None = None) -> None: ...
