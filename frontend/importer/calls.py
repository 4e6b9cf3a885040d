"""Gives traced values their types, and builds the calls of everything that is not generated code."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node, map_arg

from braze.dialects.graph import Value
from braze.dialects.ops.tensor import CALL, coordinates
from braze.dialects.types import OBJECT, DType, SizeType, TensorType, Type
from braze.frontend.compat import internals
from braze.frontend.compat.internals import tree_leaves, tree_map
from braze.frontend.fx import call_kinds, control
from braze.frontend.fx.storage_ops import copies_storage
from braze.frontend.fx.traced import examples, is_plain, storage
from braze.frontend.importer import user_ops
from braze.frontend.importer.builder import Builder, Tensor
from braze.frontend.importer.sizes import SizeConverter
from braze.runtime.host import call_encoding
from braze.runtime.signatures.dtypes import DTYPE_OF

aten = torch.ops.aten


def _original_sizes(nodes: Any) -> set[Any]:
    sizes = (size for x in examples(nodes) for size in (x.shape if isinstance(x, torch.Tensor) else [x]))
    return {internals.original_expression(size) for size in sizes if isinstance(size, torch.SymInt)}


class Calls:
    """`env` is the importer's. `objects` collects what the calls name and the text cannot hold."""

    def __init__(self, device: torch.device, env: dict[Node, Any]) -> None:
        self.device, self.env = device, env
        self.sizes = SizeConverter(lambda function, args, type: self.emit(function, args, {}, [type], kind="host")[0])
        self.builder = Builder(self.sizes.facts, functools.partial(self.emit, kind="library"))
        self.objects: dict[str, Any] = {}
        # Arguments that only calls can read and write, so that those calls must keep their order.
        self.mutated_objects: set[Node] = set()
        self._updaters: dict[Any, Any] = {}

    def type_of(self, example: Any) -> Type:
        match example:
            case torch.Tensor() if is_plain(example):
                device = None if example.device == self.device else str(example.device)
                shape, strides = tuple(map(self.sizes, example.shape)), tuple(map(self.sizes, example.stride()))
                return TensorType(shape, DTYPE_OF[example.dtype], strides, device)
            case bool() | torch.SymBool():
                return DType.BOOL
            # The ragged size of a nested tensor stands for no number.
            case int() | torch.SymInt() if not internals.is_nested_int(example):
                return SizeType(self.sizes(example))
            case float() | torch.SymFloat():
                return DType.F64
        return OBJECT

    def wrap(self, value: Value, example: Any = None) -> Any:
        if isinstance(value.type, SizeType):
            return value.type.value
        if value.type == OBJECT:
            return value
        wrapped = Tensor(self.builder, value)
        if isinstance(example, torch.SymFloat):
            self.sizes.floats[example.node.expr] = wrapped
        return wrapped

    def call(self, node: Node, args: Any, kwargs: Any, kind: str | None = None) -> Any:
        target, example = node.target, node.meta.get("val")
        leaves = [] if example is None else tree_leaves(example)
        promised = [self._promise(leaf, node.all_input_nodes) for leaf in leaves]
        held = {
            wrapped.value if isinstance(wrapped, Tensor) else wrapped: storage(source.meta.get("val"))
            for source in node.all_input_nodes
            if isinstance(wrapped := self.env[source], Tensor | Value)
        }
        # A copy of a whole storage counts as a view, so that nothing assumes where it starts or moves it elsewhere.
        passes_through = call_kinds.is_wait(target) or internals.mutates(target) or copies_storage(node)

        def shares(result: int, operand: Value) -> bool:
            memory = storage(leaves[result])
            return passes_through or (memory is not None and memory == held.get(operand))

        effect = call_kinds.has_effect(target, args, bool(leaves)) or not self.mutated_objects.isdisjoint(
            node.all_input_nodes
        )
        kind = kind or call_kinds.kind(target)
        target = control.RUNNERS.get(target, target)
        results = self.emit(target, args, kwargs, promised, kind=kind, effect=effect, shares=shares)
        settled = iter([self._settle(result, leaf) for result, leaf in zip(results, leaves, strict=True)])
        return None if example is None else tree_map(lambda _: next(settled), example)

    def update(self, update: user_ops.Update) -> tuple[list[Any], list[Tensor]]:
        """Call code that writes into its operands. Returns its results, and those operands' new values."""
        updated = [self.env[node] for node in update.updated]
        args = tree_map(
            lambda leaf: self.sizes(leaf) if isinstance(leaf, torch.SymInt) else leaf,
            map_arg(update.args, self.env.__getitem__),
        )
        target = self._updaters.setdefault(update.target, update.target)
        types = [self._promise(example, [update.updated, update.args]) for example in update.returned]
        results = self.emit(target, args, {}, types, "library", update.draws_random, updated=updated)
        returned = [self._settle(result, example) for result, example in zip(results, update.returned, strict=False)]
        return returned, results[len(types) :]

    def _promise(self, example: Any, operands: Any) -> Type:
        """The type of a call's result. A size from data that was later asserted to equal another is not trusted yet,
        unless it comes from an operand.
        """

        def unchecked(size: Any) -> bool:
            if not isinstance(size, torch.SymInt) or not self.sizes.is_known(size):
                return False
            original = internals.original_expression(size)
            replaced = original.is_Symbol and original.name.startswith("u") and original != size.node.expr
            return replaced and original not in _original_sizes(operands)

        if isinstance(example, torch.Tensor) and is_plain(example) and any(map(unchecked, example.shape)):
            shape = [self.sizes.fresh() if unchecked(size) else self.sizes(size) for size in example.shape]
            device = None if example.device == self.device else str(example.device)
            return TensorType.dense(shape, DTYPE_OF[example.dtype], device)
        return SizeType(self.sizes.fresh()) if unchecked(example) else self.type_of(example)

    def _settle(self, result: Any, example: Any) -> Any:
        """Check what `_promise` left open, and return the result with its traced type."""
        if example is None:
            return None
        type = self.type_of(example)
        if isinstance(type, SizeType):
            self._assert_equal([result], [type.value])
            return type.value
        if isinstance(type, TensorType) and result.shape != type.shape:
            self._assert_equal(result.shape, type.shape)
            return self.builder.pure("braze.view", [result.value], type, index=coordinates(len(type.shape)))
        return self.wrap(result.value, example) if isinstance(result, Tensor) else result

    def _assert_equal(self, found: Any, expected: Any) -> None:
        for size, wanted in zip(found, expected, strict=True):
            if size != wanted:
                (same,) = self.emit(operator.eq, [size, wanted], {}, [DType.BOOL], kind="host")
                message = f"Runtime assertion failed: a size that depends on data must equal {wanted}"
                self.emit(aten._assert_scalar.default, [same, message], {}, [], kind="host", effect=True)

    def emit(
        self,
        target: Any,
        args: Any,
        kwargs: Any,
        types: list[Type],
        kind: str,
        effect: bool = False,
        shares: Callable[[int, Value], bool] = lambda result, operand: False,
        updated: list[Tensor] | None = None,
    ) -> list[Any]:
        operands: dict[Value, int] = {}

        def operand_of(leaf: Any) -> int | dict[str, Any]:
            if isinstance(leaf, Tensor | Value):
                return operands.setdefault(leaf.value if isinstance(leaf, Tensor) else leaf, len(operands))
            return {"object": self._name_object(leaf)}

        attrs: dict[str, Any] = {"target": call_encoding.target_name(target) or f"object.{self._name_object(target)}"}
        attrs |= {"kind": kind, "args": call_encoding.encode(list(args), operand_of)}
        if kwargs:
            attrs["kwargs"] = call_encoding.encode_kwargs(kwargs, operand_of)
        if effect:
            attrs["effect"] = True
        pairs = tuple((at, slot) for at in range(len(types)) for value, slot in operands.items() if shares(at, value))
        if pairs:
            attrs["aliases"] = pairs
        values = list(operands)
        if updated is not None:
            # Each has an operand of its own, even if another argument has the same value.
            slots = range(len(values), len(values) + len(updated))
            attrs["args"] = (tuple({"operand": slot} for slot in slots), *attrs["args"])
            attrs["updates"] = tuple(enumerate(slots, len(types)))
            values += [tensor.value for tensor in updated]
            types = [*types, *(tensor.type for tensor in updated)]
        return list(map(self.wrap, self.builder.append(CALL, values, types, attrs).results))

    def _name_object(self, held: Any) -> str:
        stem = name = getattr(held, "__name__", type(held).__name__)
        while self.objects.setdefault(name, held) is not held:
            name = f"{stem}_{len(self.objects)}"
        return name
