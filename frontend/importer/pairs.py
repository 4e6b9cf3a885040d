"""Imports the nodes that have complex tensors.

To the rest of the importer such a tensor is an object, which calls can take. Beside it, this keeps its two parts, and
its memory as a real tensor with one more dimension. Where only rules read it, the object is never made.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Node

from braze.dialects.graph import Op, Value
from braze.dialects.ops.tensor import coordinates
from braze.dialects.types import OBJECT, DType, TensorType
from braze.frontend.compat.internals import tree_map
from braze.frontend.fx.refusals import is_refused
from braze.frontend.fx.traced import examples
from braze.frontend.importer.builder import Tensor, decline_if
from braze.frontend.importer.calls import Calls
from braze.frontend.importer.registry import RULES, overloads
from braze.frontend.importer.rules.signals.complex import BY_PARTS, COMPLEX_RULES, Pair, by_parts
from braze.frontend.importer.rules.views import alias, stacked

aten = torch.ops.aten

# These see the same memory in another way.
_REINTERPRETING = (aten.view_as_real.default, aten.view_as_complex.default, aten._conj.default)
_PART_TYPES = {torch.complex64: DType.F32, torch.complex128: DType.F64}


class Packed(NamedTuple):
    """`memory` holds the conjugate of `parts` if the tensor is one of torch's lazy conjugates."""

    parts: Pair
    memory: Tensor


def is_complex(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and example.is_complex()


def has_complex(node: Node) -> bool:
    return any(map(is_complex, examples([node, node.args, node.kwargs])))


def with_complex(run: Callable[[list[Any]], list[Any]], inputs: dict[int, bool], outputs: dict[int, bool]) -> Any:
    """`run` takes and returns the tensors at these positions as real ones, so that a CUDA graph can hold them."""

    def converted(given: list[Any]) -> list[Any]:
        for at, is_conj in inputs.items():
            given[at] = torch.view_as_real((given[at].conj() if is_conj else given[at]).resolve_conj())
        results = run(given)
        for at, is_conj in outputs.items():
            found = torch.view_as_complex(results[at])
            # Autograd must not take it for a view.
            results[at] = (found.conj() if is_conj else found).detach()
        return results

    return converted if inputs or outputs else run


class Pairs:
    def __init__(self, calls: Calls) -> None:
        self._calls, self._builder = calls, calls.builder
        self._packed: dict[Value, Packed] = {}
        self._by_parts = {op for name in BY_PARTS.split() for op in overloads(name)}
        # The calls that only change the way in which memory is seen. They go if nothing uses them.
        self.optional: set[Op] = set()

    def can_pack(self, x: Any) -> bool:
        plain = is_complex(x) and x.layout == torch.strided and not x.is_nested and not x.is_neg()
        return plain and x.dtype in _PART_TYPES and x.device == self._calls.device

    def _part_type(self, x: torch.Tensor) -> TensorType:
        decline_if(not self.can_pack(x))
        sizes = self._calls.sizes
        return TensorType(tuple(map(sizes, x.shape)), _PART_TYPES[x.dtype], tuple(map(sizes, x.stride())))

    def memory_type(self, x: torch.Tensor) -> TensorType:
        part = self._part_type(x)
        return replace(part, shape=(*part.shape, 2), strides=(*(2 * step for step in part.strides), 1))

    def _seen_as(self, op: Any, x: Any, type: Any = OBJECT) -> Any:
        (result,) = self._calls.emit(op, [x], {}, [type], kind="host", shares=lambda *_: True)
        self.optional.add(self._builder.ops[-1])
        return result

    def hold(self, memory: Tensor, is_conj: bool = False, parts: Pair | None = None) -> Value:
        """The object for a complex tensor with this memory."""
        held: Value = self._seen_as(aten.view_as_complex.default, memory)
        held = self._seen_as(aten._conj.default, held) if is_conj else held
        self._packed[held] = Packed(parts or self._parts(memory, is_conj), memory)
        return held

    def memory_of(self, held: Any) -> Tensor | None:
        return self._packed[held].memory if isinstance(held, Value) and held in self._packed else None

    def _parts(self, memory: Tensor, is_conj: bool) -> Pair:
        b = self._builder
        b.outs, b.device = [], None
        real, imag = (b.view(memory, memory.shape[:-1], [*coordinates(memory.rank - 1), at]) for at in range(2))
        return Pair(real, -imag if is_conj else imag)

    def _unpack(self, held: Value, example: torch.Tensor) -> None:
        if held not in self._packed:
            type = self.memory_type(example)
            plain = self._seen_as(aten._conj.default, held) if example.is_conj() else held
            # A kernel may return a lazy conjugate where none was traced, or the reverse.
            memory = self._seen_as(aten.view_as_real.default, self._seen_as(aten.resolve_conj.default, plain), type)
            self._packed[held] = Packed(self._parts(memory, example.is_conj()), memory)

    def apply(self, node: Node, args: Any, kwargs: Any) -> Any:
        """Raises `Decline` for what must be a call."""
        target, example, b = node.target, cast(Any, node.meta.get("val")), self._builder
        is_view = target in RULES and RULES[target].aliases and target is not aten.as_strided.default
        computes = target in COMPLEX_RULES or (target in self._by_parts and target in RULES)
        decline_if(not (is_view or computes or target in _REINTERPRETING))
        decline_if(kwargs.get("pin_memory") or is_refused(node))
        for source in node.all_input_nodes:
            if is_complex(source.meta.get("val")) and isinstance(self._calls.env[source], Value):
                self._unpack(self._calls.env[source], source.meta["val"])
        if target in _REINTERPRETING:
            return self._reinterpret(node, args[0], example)
        results = list(example) if isinstance(example, list | tuple) else [example]
        b.outs = [self._part_type(x) if is_complex(x) else self._calls.type_of(x) for x in results]
        b.device, b.on_gpu, b.ordered = None, self._calls.device.type == "cuda", False
        decline_if(not all(isinstance(type, TensorType) and type.device is None for type in b.outs))
        if is_view:
            views = self._views(target, results, self._packed[args[0]], args[1:], kwargs)
            return views if isinstance(example, list | tuple) else views[0]
        args, kwargs = tree_map(self._operand, (args, kwargs))
        if target in COMPLEX_RULES:
            found = COMPLEX_RULES[target](b, *args, **kwargs)
        else:
            # Eager drops the imaginary part for a real result, unless that is a boolean.
            decline_if(b.out.dtype is DType.BOOL)
            found = by_parts(target, b, *args, **kwargs)
        if is_complex(example):
            return self._store(found, example)
        found = b.broadcast(found.real if isinstance(found, Pair) else found, b.out.shape)
        return b.pure("braze.convert", [found.value], b.out)

    def _reinterpret(self, node: Node, x: Any, example: Any) -> Any:
        if node.target is aten.view_as_complex.default:
            decline_if(not isinstance(x, Tensor) or not self.can_pack(example))
            return self.hold(x)
        if not isinstance(x, Value):
            # The gradient of a product takes the conjugate of a Python number.
            takes_numbers = all(user.target in (aten.mul.Tensor, aten.div.Tensor) for user in node.users)
            decline_if(not isinstance(x, complex) or not takes_numbers)
            return x.conjugate()
        (real, imag), memory = self._packed[x]
        return self.hold(memory, example.is_conj(), Pair(real, -imag)) if is_complex(example) else memory

    def _operand(self, x: Any) -> Any:
        if isinstance(x, Value):
            decline_if(x not in self._packed)
            return self._packed[x].parts
        decline_if(isinstance(x, Tensor) and isinstance(x.value.type, TensorType) and x.type.device is not None)
        return Pair(x.real, x.imag) if isinstance(x, complex) else x

    def _store(self, parts: Pair, example: torch.Tensor) -> Value:
        b, part, type = self._builder, self._builder.out, self.memory_type(example)
        decline_if(example.is_conj())
        parts = Pair(*(b.broadcast(x.to(part.dtype), part.shape) for x in parts))
        b.outs = [type]
        both = stacked(b, [b.reshape(x, [*x.shape, 1]) for x in parts], len(part.shape))
        # Not shared with an equal result, which has memory of its own in eager.
        return self.hold(Tensor(b, b.append("braze.convert", [both.value], [type], {}).result), parts=parts)

    def _views(self, target: Any, results: list[Any], source: Packed, args: Any, kwargs: Any) -> list[Value]:
        """The rule for a real tensor says where each element comes from."""
        b, probe = self._builder, Tensor(self._builder, Value(source.parts.real.type))
        built = len(b.ops)
        found = RULES[target].build(b, probe, *args, **kwargs)
        del b.ops[built:]
        views = []
        for view, example in zip(found if isinstance(found, list) else [found], results, strict=True):
            index = view.value.op.attrs["index"] if view.value.op else coordinates(view.rank)
            parts = Pair(*(b.view(part, view.shape, index) for part in source.parts))
            memory = alias(b, source.memory, self.memory_type(example), [*index, coordinates(view.rank + 1)[-1]])
            views.append(self.hold(memory, example.is_conj(), parts))
        return views
