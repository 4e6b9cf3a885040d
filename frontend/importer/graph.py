"""Turns an FX graph of ATen ops into the tensor level.

Each node becomes what a rule makes of it, or else a call. Either way its value has the type that eager gives it.
"""

import contextlib
import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch.fx import GraphModule, Node, map_arg

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Expr, Size
from braze.dialects.graph import Function, Module, Op, Value
from braze.dialects.ops.callees import callee
from braze.dialects.ops.tensor import CALL
from braze.dialects.types import OBJECT, DType, SizeType, TensorType
from braze.frontend.compat import internals
from braze.frontend.compat.internals import tree_leaves
from braze.frontend.fx import call_kinds, control
from braze.frontend.fx.chunk_loop import NOTE
from braze.frontend.fx.locations import location
from braze.frontend.fx.marks import CALLED, ORDERED
from braze.frontend.fx.refusals import is_refused
from braze.frontend.fx.storage_ops import storage_bound
from braze.frontend.fx.traced import examples, is_plain, repair_examples, storage
from braze.frontend.importer import user_ops
from braze.frontend.importer.builder import ROUNDING, Decline, Tensor, decline_if
from braze.frontend.importer.calls import Calls
from braze.frontend.importer.pairs import Pairs, has_complex
from braze.frontend.importer.rules import RULES, Rule

aten = torch.ops.aten

_INTEGER_ARITHMETIC: dict[Any, Callable[..., Size]] = {
    **{op: op for op in (operator.sub, operator.neg)},
    # torch traces some strides as one product of three sizes.
    operator.mul: lambda *factors: expr.product(factors),
    operator.add: lambda *terms: expr.total(terms),
    operator.floordiv: expr.floor_divide,
    operator.mod: expr.remainder,
    torch.sym_min: expr.minimum,
    torch.sym_max: expr.maximum,
    torch.sym_sum: expr.total,
}
_SIZE_QUERIES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)


class Imported(NamedTuple):
    module: Module
    # What the calls name and the text cannot hold.
    objects: dict[str, Any]
    # The values of the trailing arguments.
    constants: list[torch.Tensor]
    # The graph's outputs that the module does not return, by position: None, and Python constants.
    fixed_outputs: dict[int, Any]


class Importer:
    """In `env`, a tensor or a number on the host is a `Tensor`, an integer is a `Size`, and an object is a `Value`.

    `compile_body` compiles the subgraphs of control flow. With `packs`, the caller converts complex inputs and outputs.
    """

    def __init__(
        self,
        graph: GraphModule,
        device: torch.device,
        eager_rng: bool,
        compile_body: Callable[[GraphModule], Any],
        packs: bool = False,
    ) -> None:
        self.graph, self.device, self.eager_rng, self._compile_body = graph, device, eager_rng, compile_body
        self.env: dict[Node, Any] = {}
        self.calls = Calls(device, self.env)
        self.sizes, self.builder = self.calls.sizes, self.calls.builder
        self._pairs, self._packs = Pairs(self.calls), packs
        # The complex inputs and outputs that the module has as real tensors, and whether each is conjugated.
        self.complex_inputs: dict[int, bool] = {}
        self.complex_outputs: dict[int, bool] = {}
        self.args: list[Value] = []
        self.constants: list[torch.Tensor] = []
        self._numbers: dict[Value, Tensor] = {}
        self._product_choices: list[str] = []
        self._returned = {storage(leaf) for leaf in examples(graph.graph.output_node().args)} - {None}
        self._by_storage = storage_bound(graph.graph)

    def run(self) -> Imported:
        repair_examples(self.graph)
        self._arguments(self.graph.graph.find_nodes(op="placeholder"))
        for node in self.graph.graph.nodes:
            if node.op == "get_attr":
                self.env[node] = self._attribute(node)
            elif node.op == "call_function" and node not in self.env:
                self.builder.loc = location(node)
                self.env[node] = self._import(node)
        fixed = self._return(self.graph.graph.output_node().args[0])
        main = Function("main", self.args, _live(self.builder.ops, self._pairs.optional))
        module = Module(main, symbols=self.sizes.facts.symbols, attrs={"braze.device": str(self.device)})
        notes = [node.meta[NOTE] for node in self.graph.graph.nodes if NOTE in node.meta]
        if choices := (*notes, *self._product_choices):
            module.attrs["braze.product_choices"] = choices
        return Imported(module, self.calls.objects, self.constants, fixed)

    def _arguments(self, nodes: list[Node]) -> None:
        packed = self.complex_inputs
        for at, node in enumerate(nodes):
            example, is_written = cast(Any, node.meta.get("val")), any(internals.mutates(u.target) for u in node.users)
            if self._packs and self._pairs.can_pack(example) and not is_written:
                packed[at] = example.is_conj()
            self.args.append(Value(self._pairs.memory_type(example) if at in packed else self.calls.type_of(example)))
            self.env[node] = self.calls.wrap(self.args[-1], example)
            if self.args[-1].type == OBJECT and is_written:
                self.calls.mutated_objects.add(node)
        self.sizes.in_signature = False
        self.env.update((nodes[at], self._pairs.hold(self.env[nodes[at]], is_conj)) for at, is_conj in packed.items())

    def _attribute(self, node: Node) -> Any:
        held = operator.attrgetter(str(node.target))(self.graph)
        if isinstance(held, GraphModule) and control.is_body(node):
            return self._compile_body(held)
        if not isinstance(held, torch.Tensor):
            return held
        type = self.calls.type_of(held)
        if isinstance(type, TensorType) and type.numel == 1 and type.device is None and held.is_cpu:
            return self._conform(self.builder.constant(held.item(), type.dtype, type.shape), type, [])
        self.args.append(Value(type))
        self.constants.append(held)
        return self.calls.wrap(self.args[-1])

    def _import(self, node: Node) -> Any:
        target, example = node.target, cast(Any, node.meta.get("val"))
        args, kwargs = cast(Any, map_arg((node.args, node.kwargs), self.env.__getitem__))
        if update := user_ops.describe(node, is_plain):
            return self._update(update)
        if target is operator.getitem and isinstance(args[0], list | tuple | dict):
            return args[0][args[1]]
        if target in _SIZE_QUERIES and (isinstance(example, int) or self.sizes.is_known(example)):
            return self.sizes(example)
        if target in _INTEGER_ARITHMETIC and all(isinstance(leaf, int | Expr) for leaf in tree_leaves(args)):
            return self.sizes.facts.simplify(_INTEGER_ARITHMETIC[target](*args))
        if isinstance(example, torch.SymInt) and inspect.isroutine(target) and self.sizes.is_known(example):
            return self.sizes(example)
        if target is aten._assert_tensor_metadata.default:
            return None
        if target is aten.copy_.default and isinstance(args[0], Tensor) and args[0].value.op is None:
            return self._assign(args[0], args[1])
        # A kernel that read a written object would not keep its place among the calls.
        if has_complex(node) and not self.calls.mutated_objects and node not in self._by_storage:
            with contextlib.suppress(Decline):
                return self._pairs.apply(node, args, kwargs)
        rule = RULES.get(target)
        if rule is None or node.meta.get("unbacked_bindings"):
            self._note_call(target, "Braze has no rule for it")
            return self.calls.call(node, args, kwargs)
        if self.eager_rng and call_kinds.draws_random(target):
            return self.calls.call(node, args, kwargs, "library")
        tensors = [leaf for leaf in tree_leaves(example) if isinstance(leaf, torch.Tensor)]
        if self.device.type != "cpu" and all(tensor.is_cpu and not tensor.dim() for tensor in tensors):
            # Beside a GPU, such tensors are Python floats that vary, and step counts.
            return self.calls.call(node, args, kwargs, "host")
        try:
            return self._apply(rule, node, args, kwargs)
        except Decline as decline:
            self._note_call(target, str(decline) or "its operands are not plain tensors on one device")
            devices = {leaf.device for leaf in examples([node, node.args]) if isinstance(leaf, torch.Tensor)}
            transfer = len(devices) > 1 and target in (aten._to_copy.default, aten.copy.default)
            return self.calls.call(node, args, kwargs, "library" if transfer else None)

    def _note_call(self, target: Any, why: str) -> None:
        if callee(str(target)).is_product:
            self._product_choices.append(
                f"{str(target).removesuffix('.default')} at {self.builder.loc}: library: {why}"
            )

    def _apply(self, rule: Rule, node: Node, args: Any, kwargs: Any) -> Any:
        example, builder = node.meta["val"], self.builder
        several = isinstance(example, list | tuple)
        builder.outs = [
            None if leaf is None else self.calls.type_of(leaf) for leaf in (example if several else [example])
        ]
        items = [user.args[1] for user in node.users if user.target is operator.getitem]
        builder.used = set(cast(Any, items)) if len(items) == len(node.users) else set(range(len(builder.outs)))
        present = [type for type in builder.outs if type is not None]
        decline_if(not present or not all(isinstance(type, TensorType) for type in present))
        decline_if(len({type.device for type in present}) > 1)
        decline_if(rule.hides_alias and storage(example) in self._returned)
        decline_if(CALLED in node.meta, node.meta.get(CALLED, ""))
        decline_if(node in self._by_storage or is_refused(node))
        builder.device, builder.ordered = present[0].device, ORDERED in node.meta
        builder.on_gpu = (builder.device or self.device.type).startswith("cuda")
        sources: list[Value] = []

        def operand(leaf: Any) -> Any:
            if isinstance(leaf, list | tuple):
                return list(map(operand, leaf))
            decline_if(isinstance(leaf, Value | complex))
            if not isinstance(leaf, Tensor):
                return leaf
            if isinstance(leaf.value.type, TensorType) and leaf.type.device != builder.device and rule.reads_operands:
                decline_if(leaf.rank or leaf.type.device != "cpu")
                leaf = self._read_number(leaf).to(leaf.dtype)
            sources.append(leaf.value)
            return leaf

        types = builder.outs
        results = rule.build(builder, *operand(args), **{name: operand(item) for name, item in kwargs.items()})
        if not several:
            return self._conform(results, types[0], sources, rule.aliases)
        pairs = zip(results, types, strict=True)
        return [None if type is None else self._conform(result, type, sources, rule.aliases) for result, type in pairs]

    def _read_number(self, x: Tensor) -> Tensor:
        if x.value not in self._numbers:
            type = DType.F64 if x.dtype.is_float else DType.BOOL if x.dtype is DType.BOOL else DType.I64
            (self._numbers[x.value],) = self.calls.emit(aten._local_scalar_dense.default, [x], {}, [type], kind="host")
        return self._numbers[x.value]

    def _conform(self, x: Tensor, type: TensorType, sources: list[Value], aliases: bool = False) -> Tensor:
        """Give a rule's result eager's type, by building its last op again with that type where that is the same."""
        builder = self.builder
        if aliases:
            return x
        if x.shape != type.shape or not isinstance(x.value.type, TensorType):
            x = builder.broadcast(x.to(type.dtype), type.shape)
        op = x.value.op
        if op is not None and x.value not in sources and op.name not in (CALL, "braze.random"):
            if x.type == type:
                return x
            rounds = op.name in ROUNDING and op.name != "braze.convert" and x.dtype is type.dtype.wide
            if (rounds or x.dtype is type.dtype) and "offset" not in op.attrs:
                return builder.pure(op.name, op.operands, type, **op.attrs)
        return builder.pure("braze.convert", [x.value], type)

    def _update(self, update: user_ops.Update) -> Any:
        """This also gives values to the later nodes that the call settles."""
        returned, updated = self.calls.update(update)
        for node, (at, views) in update.settles.items():
            self.env[node] = updated[at]
            for view in views:
                parent = view.all_input_nodes[0]
                old, self.env[parent] = self.env[parent], self.env[node]
                self.env[node], self.env[parent] = self._import(view), old
        return returned

    def _assign(self, target: Tensor, value: Tensor) -> Tensor:
        builder = self.builder
        builder.outs, builder.device = [target.type], target.type.device
        value = builder.broadcast(value.to(target.dtype), target.shape)
        builder.append("braze.assign", [target.value, value.value], [], {})
        return value

    def _return(self, outputs: Any) -> dict[int, Any]:
        """Return each output. Those that share no memory in eager share none here, though they may be one value."""
        owners = {
            value: storage(node.meta.get("val"))
            for node, value in zip(self.graph.graph.find_nodes(op="placeholder"), self.args, strict=False)
        }
        copies: dict[tuple[Value, int | None], Value] = {}

        def owned(value: Value, memory: int | None) -> Value:
            op = value.op
            if op is not None and "offset" in op.attrs:
                source = owned(op.operands[0], memory)
                if source is op.operands[0]:
                    return value
                return self.builder.pure(op.name, [source], value.type, **op.attrs).value
            if owners.setdefault(value, memory) == memory or (op is not None and "aliases" in op.attrs):
                return value
            if (value, memory) not in copies:
                copies[value, memory] = self.builder.append("braze.convert", [value], [value.type], {}).result
            return copies[value, memory]

        returned, fixed = [], {}
        for at, output in enumerate(outputs if isinstance(outputs, list | tuple) else [outputs]):
            result = self.env[output] if isinstance(output, Node) else output
            if self._packs and (memory := self._pairs.memory_of(result)):
                result, self.complex_outputs[at] = memory, output.meta["val"].is_conj()
            if isinstance(result, Tensor):
                is_tensor = isinstance(result.value.type, TensorType)
                returned.append(owned(result.value, storage(output.meta.get("val"))) if is_tensor else result.value)
            elif isinstance(result, Expr):
                returned.append(self.builder.append("braze.integer", [], [SizeType(result)], {}).result)
            elif isinstance(result, Value):
                returned.append(result)
            else:
                fixed[at] = result
        self.builder.append("func.return", returned, [], {})
        return fixed


def _live(ops: list[Op], optional: set[Op]) -> list[Op]:
    """Drop what rules built and did not use. A call stays unless it only computes numbers: it may bind symbols."""
    used: set[Value] = set()
    kept = []
    for op in reversed(ops):
        numbers = all(isinstance(result.type, DType) for result in op.results)
        if (
            (op.name == CALL and op not in optional and ("effect" in op.attrs or not numbers))
            or not op.results
            or not used.isdisjoint(op.results)
        ):
            used.update(op.operands)
            kept.append(op)
    return kept[::-1]
