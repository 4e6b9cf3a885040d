"""Copies MLIR into the plain objects of `graph.py`."""

import contextlib
from typing import Any

from braze.dialects.algebra import expr
from braze.dialects.algebra.facts import Symbol
from braze.dialects.graph import FORMAT_VERSION, UNKNOWN, Block, Function, IRError, Location, Module, Op, Raw, Value
from braze.dialects.mlir.bindings import ir
from braze.dialects.ops.definitions import (
    ANY,
    DEFINITIONS,
    DEVICE,
    FLAG,
    INT,
    SIZE,
    STRING,
    Kind,
    at_least,
    dict_of,
    list_of,
    one_of,
    optional,
    read_attrs,
    refuse_unknown,
)
from braze.dialects.ops.loop import FOR_ATTRS, KERNEL_ATTRS
from braze.dialects.ops.tensor import CALL, CALL_ATTRS, GRAPH_ATTRS
from braze.dialects.target import Gpu, Target
from braze.dialects.types import DTYPES, SizeType, TensorType, Type, contiguous_strides

MODULE_ATTRS = {
    "braze.version": optional(INT).means("the version of the format"),
    "braze.target": optional(STRING).means("what the passes plan for: a GPU such as `sm_90`, or a CPU such as `avx2`"),
    "braze.processors": optional(at_least(1)).means("the target's multiprocessors or threads"),
    "braze.device": optional(DEVICE).means("where it runs, unless the executor is given a device"),
    "braze.symbols": optional(dict_of(dict_of(INT))).means("each symbol's `min`, `max`, `divisor` and `hint`"),
    "braze.batch_invariant": FLAG.means("a row's bits must not depend on the other rows"),
    "braze.not_invariant": optional(list_of(STRING)).means("set by --fix-order: the ops for which they may"),
    "braze.products": optional(one_of("auto", "fused", "library")).means("who may compute matrix products"),
    "braze.product_choices": optional(list_of(STRING)).means("who computes each matrix product, and why"),
    "braze.refused": optional(list_of(STRING)).means("why kernels stayed apart"),
}
# The attributes of the upstream ops that a graph or a kernel may hold.
_UPSTREAM: dict[str, dict[str, Kind]] = {
    "func.call": {"callee": ANY},
    "func.return": {},
    "scf.for": FOR_ATTRS,
    "scf.if": {},
    "scf.yield": {},
}
_DECLARATION_ATTRS = {f"braze.{name}": kind for name, kind in CALL_ATTRS.items()}


def check_version(version: int, loc: Location) -> None:
    if version > FORMAT_VERSION:
        raise IRError(f"format version {version} is newer than {FORMAT_VERSION}: upgrade Braze", loc)
    if version < 1:
        raise IRError(f"there is no format version {version}", loc)


def location(loc: ir.Location) -> Location:
    if isinstance(loc, ir.NameLoc):
        return location(loc.child_loc)._replace(origin=loc.name_str)
    if isinstance(loc, ir.FileLineColLoc):
        return Location(loc.filename, loc.start_line, loc.start_col)
    if isinstance(loc, ir.FusedLoc) and loc.locations:
        return location(loc.locations[0])
    return UNKNOWN


def _attribute(attr: ir.Attribute) -> Any:
    if isinstance(attr, ir.StringAttr | ir.BoolAttr):
        return attr.value
    if isinstance(attr, ir.IntegerAttr | ir.FloatAttr) and str(attr.type) in ("i64", "f64"):
        return attr.value
    if isinstance(attr, ir.ArrayAttr):
        return tuple(map(_attribute, attr))
    if isinstance(attr, ir.DictAttr):
        return {attr[at].name: _attribute(attr[at].attr) for at in range(len(attr))}
    if isinstance(attr, ir.TypeAttr):
        # A bad type stays raw, for the op's definition to refuse.
        with contextlib.suppress(ValueError):
            if not isinstance(type := _type(attr.value), str):
                return type
    return None if isinstance(attr, ir.UnitAttr) else Raw(str(attr))


def _tensor_type(type: ir.RankedTensorType) -> TensorType:
    fields = {} if type.encoding is None else _attribute(type.encoding)
    if not isinstance(fields, dict) or fields.keys() - {"sizes", "strides", "device"}:
        raise ValueError("its encoding may hold only sizes, strides and device")
    named = list(list_of(SIZE).read(fields.get("sizes", ())))
    if len(named) != sum(size < 0 for size in type.shape):
        raise ValueError("'sizes' must name each ?")
    shape = tuple(size if size >= 0 else named.pop(0) for size in type.shape)
    strides = list_of(SIZE).read(fields["strides"]) if "strides" in fields else contiguous_strides(shape)
    if len(strides) != len(shape) or any(isinstance(size, int) and size < 0 for size in shape + strides):
        raise ValueError("it needs one stride for each dimension, and nothing negative")
    device = DEVICE.read(fields["device"]) if "device" in fields else None
    return TensorType(shape, DTYPES[str(type.element_type)], strides, device)


def _type(type: ir.Type) -> Type:
    text = str(type)
    if isinstance(type, ir.RankedTensorType) and str(type.element_type) in DTYPES:
        return _tensor_type(type)
    if text.startswith("!braze.size<"):
        return SizeType(expr.parse(text[len("!braze.size<") : -1].removesuffix(" : i64").strip('"')))
    return DTYPES.get(text, text)


class Reader:
    """Reads the IR of one context."""

    def __init__(self) -> None:
        self._types: dict[ir.Type, Type] = {}
        self._attributes: dict[ir.Attribute, Any] = {}

    def _type(self, type: ir.Type, loc: Location) -> Type:
        if (known := self._types.get(type)) is not None:
            return known
        try:
            result = self._types[type] = _type(type)
        except ValueError as error:
            raise IRError(f"bad type {type}: {str(error) or 'a field has the wrong kind'}", loc) from None
        return result

    def _attrs(self, op: ir.Operation) -> dict[str, Any]:
        attrs = {}
        for name in op.attributes:
            attr = op.attributes[name]
            if attr not in self._attributes:
                self._attributes[attr] = _attribute(attr)
            attrs[name] = self._attributes[attr]
        return attrs

    def _op(self, op: ir.Operation, operands: list[Value], loc: Location) -> Op:
        copy = Op(op.name, operands, [self._type(result.type, loc) for result in op.results], self._attrs(op), loc)
        if definition := DEFINITIONS.get(copy.name):
            read_attrs(copy, definition.attrs)
        return copy

    def lone_op(self, op: ir.Operation) -> Op:
        """The op without its regions, and with operands that have only a type: what its verifier sees."""
        loc = location(op.location)
        return self._op(op, [Value(self._type(operand.type, loc)) for operand in op.operands], loc)

    def _block(self, region: ir.Region, values: dict[ir.Value, Value], loc: Location) -> Block:
        block = Block()
        if len(region.blocks) > 1:
            raise IRError("a region may have only one block", loc)
        for source in region.blocks:
            for argument in source.arguments:
                values[argument] = Value(self._type(argument.type, loc))
                block.args.append(values[argument])
            for view in source.operations:
                op = view.operation
                at = location(op.location)
                try:
                    operands = [values[operand] for operand in op.operands]
                except KeyError:
                    raise IRError(f"'{op.name}' op uses a value before its definition", at) from None
                copy = self._op(op, operands, at)
                copy.regions = [self._block(inner, values, at) for inner in op.regions]
                values.update(zip(op.results, copy.results, strict=True))
                block.ops.append(copy)
        return block

    def module(self, source: ir.Module) -> Module:
        top = self.lone_op(source.operation)
        top.attrs.pop("sym_name", None)
        read_attrs(top, MODULE_ATTRS)
        check_version(top.attrs.pop("braze.version", FORMAT_VERSION), top.loc)
        graphs, kernels, declared = [], {}, {}
        for op in self._block(source.operation.regions[0], {}, top.loc).ops:
            if op.name != "func.func":
                raise IRError(f"'{op.name}' op must be inside a function", op.loc)
            name, body = op.attrs.pop("sym_name"), op.regions[0]
            private = op.attrs.pop("sym_visibility", None) == "private"
            del op.attrs["function_type"]
            for attrs in (*op.attrs.pop("arg_attrs", ()), *op.attrs.pop("res_attrs", ())):
                refuse_unknown(op, attrs, ())
            if not body.ops:
                refuse_unknown(op, op.attrs, _DECLARATION_ATTRS)
                op.attrs = {key.removeprefix("braze."): value for key, value in op.attrs.items()}
                read_attrs(op, CALL_ATTRS)
                declared[name] = op.attrs
                continue
            read_attrs(op, KERNEL_ATTRS if private else GRAPH_ATTRS)
            _read_upstream(body.ops)
            function = Function(name, body.args, body.ops, op.attrs, op.loc)
            if private:
                kernels[name] = function
            else:
                graphs.append(function)
        if len(graphs) != 1:
            raise IRError(f"a module needs one public function, and this has {len(graphs)}", top.loc)
        for op in graphs[0].ops:
            if op.name == "func.call":
                callee = op.attrs["callee"].text[1:].strip('"')
                if callee in declared:
                    op.name, op.attrs = CALL, dict(declared[callee])
                else:
                    op.attrs = {"callee": callee}
        return Module(graphs[0], kernels, _symbols(top), _target(top), top.attrs)


def _read_upstream(ops: list[Op]) -> None:
    """A module inside a kernel is lowered code, whose attributes are Triton's or LLVM's."""
    for op in ops:
        if op.name in _UPSTREAM:
            read_attrs(op, _UPSTREAM[op.name])
        for block in op.regions if op.name != "builtin.module" else ():
            _read_upstream(block.ops)


def _symbols(top: Op) -> dict[str, Symbol]:
    symbols = {}
    for name, fields in top.attrs.pop("braze.symbols", {}).items():
        if fields.keys() - {"min", "max", "divisor", "hint"} or fields.get("divisor", 1) < 1:
            raise IRError(f"symbol '{name}' may have only a min, a max, a positive divisor and a hint", top.loc)
        low, high, divisor = fields.get("min"), fields.get("max"), fields.get("divisor", 1)
        if low is not None and high is not None and low > high - high % divisor:
            raise IRError(f"symbol '{name}' has no value that meets its min, max and divisor", top.loc)
        symbols[name] = Symbol(low, high, divisor, fields.get("hint"))
    return symbols


def _target(top: Op) -> Target:
    try:
        return Target.named(top.attrs.pop("braze.target", Gpu.arch), top.attrs.pop("braze.processors", None))
    except ValueError as error:
        raise IRError(str(error), top.loc) from None
