"""Turns an FX graph of ATen ops into the tensor level.

Each node becomes what a rule makes of it, or else a call. Either way its value has the type that eager gives it.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg

from braze.dialects import expr
from braze.dialects.elementwise import ELEMENTWISE
from braze.dialects.expr import Expr, Size
from braze.dialects.graph import Function, Module, Op, Value
from braze.dialects.tensor_ops import CALL, coordinates
from braze.dialects.types import OBJECT, DType, SizeType, TensorType, Type
from braze.frontend import call_kinds, internals, user_ops
from braze.frontend.builder import Builder, Decline, Tensor, decline_if
from braze.frontend.internals import storage_of, tree_leaves, tree_map
from braze.frontend.locations import location
from braze.frontend.partition import ORDERED
from braze.frontend.rules import RULES, Rule
from braze.frontend.rules.promotion import DTYPE_OF
from braze.frontend.sizes import Sizes
from braze.runtime import calls

aten = torch.ops.aten

_INTEGER_ARITHMETIC: dict[Any, Callable[..., Size]] = {
    **{op: op for op in (operator.add, operator.sub, operator.mul, operator.neg)},
    operator.floordiv: expr.floor_divide,
    operator.mod: expr.remainder,
    torch.sym_min: expr.minimum,
    torch.sym_max: expr.maximum,
    torch.sym_sum: expr.total,
}
_SIZE_QUERIES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)

# Ops that round their result to whatever narrow type they are given.
_ROUNDING = {f"braze.{name}" for name in (*ELEMENTWISE, "reduce", "scan", "constant")} - {"braze.bitcast"}


class Imported(NamedTuple):
    module: Module
    # What the calls name and the text cannot hold.
    objects: dict[str, Any]
    # The values of the trailing arguments.
    constants: list[torch.Tensor]
    # The graph's outputs that the module does not return, by position: None, and Python constants.
    fixed_outputs: dict[int, Any]


def _is_plain(tensor: torch.Tensor) -> bool:
    dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_neg()
    return dense and tensor.dtype in DTYPE_OF and tensor.device.type in ("cpu", "cuda")


def _examples(tree: Any) -> list[Any]:
    """What was traced for each node in `tree`."""
    nodes: list[Node] = []
    map_arg(tree, nodes.append)
    return [leaf for node in nodes for leaf in tree_leaves(node.meta.get("val"))]


def _storage(example: Any) -> int | None:
    return storage_of(example) if isinstance(example, torch.Tensor) and example.layout == torch.strided else None


def graph_device(graph: GraphModule) -> torch.device:
    """The first GPU that the graph uses, or else the CPU."""
    tensors = (leaf for leaf in _examples(list(graph.graph.nodes)) if isinstance(leaf, torch.Tensor))
    return next((tensor.device for tensor in tensors if tensor.is_cuda), torch.device("cpu"))


class Importer:
    """In `env`, a tensor or a number on the host is a `Tensor`, an integer is a `Size`, and an object is a `Value`."""

    def __init__(self, graph: GraphModule, device: torch.device, eager_rng: bool) -> None:
        self.graph, self.device, self.eager_rng = graph, device, eager_rng
        self.sizes = Sizes(lambda function, args, type: self._emit_call(function, args, {}, [type], kind="host")[0])
        self.builder = Builder(self.sizes.facts)
        self.env: dict[Node, Any] = {}
        self.args: list[Value] = []
        self.objects: dict[str, Any] = {}
        self.constants: list[torch.Tensor] = []
        self._numbers: dict[Value, Tensor] = {}
        self._returned = {_storage(leaf) for leaf in _examples(graph.graph.output_node().args)} - {None}
        self._mutated_objects: set[Node] = set()
        self._updaters: dict[Any, Any] = {}

    def run(self) -> Imported:
        for node in self.graph.graph.find_nodes(op="placeholder"):
            self.args.append(Value(self._type(node.meta.get("val"))))
            self.env[node] = self._wrap(self.args[-1], node.meta.get("val"))
            if self.args[-1].type == OBJECT and any(internals.mutates(user.target) for user in node.users):
                self._mutated_objects.add(node)
        self.sizes.in_signature = False
        for node in self.graph.graph.nodes:
            if node.op == "get_attr":
                self.env[node] = self._attribute(node)
            elif node.op == "call_function" and node not in self.env:
                self.builder.loc = location(node)
                self.env[node] = self._import(node)
        fixed = self._return(self.graph.graph.output_node().args[0])
        main = Function("main", self.args, _live(self.builder.ops))
        module = Module(main, symbols=self.sizes.facts.symbols, attrs={"braze.device": str(self.device)})
        return Imported(module, self.objects, self.constants, fixed)

    def _type(self, example: Any) -> Type:
        match example:
            case torch.Tensor() if _is_plain(example):
                device = None if example.device == self.device else str(example.device)
                shape, strides = tuple(map(self.sizes, example.shape)), tuple(map(self.sizes, example.stride()))
                return TensorType(shape, DTYPE_OF[example.dtype], strides, device)
            case bool() | torch.SymBool():
                return DType.BOOL
            case int() | torch.SymInt():
                return SizeType(self.sizes(example))
            case float() | torch.SymFloat():
                return DType.F64
        return OBJECT

    def _wrap(self, value: Value, example: Any = None) -> Any:
        if isinstance(value.type, SizeType):
            return value.type.value
        if value.type == OBJECT:
            return value
        wrapped = Tensor(self.builder, value)
        if isinstance(example, torch.SymFloat):
            self.sizes.floats[example.node.expr] = wrapped
        return wrapped

    def _attribute(self, node: Node) -> Any:
        held = operator.attrgetter(str(node.target))(self.graph)
        if not isinstance(held, torch.Tensor):
            return held
        type = self._type(held)
        if isinstance(type, TensorType) and type.numel == 1 and type.device is None and held.is_cpu:
            return self._conform(self.builder.constant(held.item(), type.dtype, type.shape), type, [])
        self.args.append(Value(type))
        self.constants.append(held)
        return self._wrap(self.args[-1])

    def _import(self, node: Node) -> Any:
        target, example = node.target, node.meta.get("val")
        args, kwargs = map_arg((node.args, node.kwargs), self.env.__getitem__)
        if update := user_ops.describe(node, _is_plain):
            return self._update(update)
        if target is operator.getitem and isinstance(args[0], list | tuple | dict):
            return args[0][args[1]]
        if target in _INTEGER_ARITHMETIC and all(isinstance(leaf, int | Expr) for leaf in tree_leaves(args)):
            return self.sizes.facts.simplify(_INTEGER_ARITHMETIC[target](*args))
        if target is aten._assert_tensor_metadata.default:
            return None
        if target is aten.copy_.default and isinstance(args[0], Tensor) and args[0].value.op is None:
            return self._assign(args[0], args[1])
        rule = RULES.get(target)
        if rule is None:
            return self._call(node, args, kwargs)
        if self.eager_rng and call_kinds.draws_random(target):
            return self._call(node, args, kwargs, "library")
        tensors = [leaf for leaf in tree_leaves(example) if isinstance(leaf, torch.Tensor)]
        if self.device.type != "cpu" and all(tensor.is_cpu and not tensor.dim() for tensor in tensors):
            # Beside a GPU, such tensors are Python floats that vary, and step counts.
            return self._call(node, args, kwargs, "host")
        try:
            return self._apply(rule, node, args, kwargs)
        except Decline:
            devices = {leaf.device for leaf in _examples([node, node.args]) if isinstance(leaf, torch.Tensor)}
            transfer = len(devices) > 1 and target in (aten._to_copy.default, aten.copy.default)
            return self._call(node, args, kwargs, "library" if transfer else None)

    def _apply(self, rule: Rule, node: Node, args: Any, kwargs: Any) -> Any:
        example, builder = node.meta["val"], self.builder
        several = isinstance(example, list | tuple)
        builder.outs = [None if leaf is None else self._type(leaf) for leaf in (example if several else [example])]
        present = [type for type in builder.outs if type is not None]
        decline_if(not present or not all(isinstance(type, TensorType) for type in present))
        decline_if(len({type.device for type in present}) > 1)
        decline_if(rule.hides_alias and _storage(example) in self._returned)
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
            (self._numbers[x.value],) = self._emit_call(aten._local_scalar_dense.default, [x], {}, [type], kind="host")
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
            rounds = op.name in _ROUNDING and op.name != "braze.convert" and x.dtype is type.dtype.wide
            if (rounds or x.dtype is type.dtype) and "offset" not in op.attrs:
                return builder.pure(op.name, op.operands, type, **op.attrs)
        return builder.pure("braze.convert", [x.value], type)

    def _assign(self, target: Tensor, value: Tensor) -> Tensor:
        builder = self.builder
        builder.outs, builder.device = [target.type], target.type.device
        value = builder.broadcast(value.to(target.dtype), target.shape)
        builder.append("braze.assign", [target.value, value.value], [], {})
        return value

    def _call(self, node: Node, args: Any, kwargs: Any, kind: str | None = None) -> Any:
        target, example = node.target, node.meta.get("val")
        if target in _SIZE_QUERIES and not self._is_new(example):
            return self.sizes(example)
        leaves = [] if example is None else tree_leaves(example)
        promised = [self._promise(leaf) for leaf in leaves]
        held = {
            wrapped.value if isinstance(wrapped, Tensor) else wrapped: _storage(source.meta.get("val"))
            for source in node.all_input_nodes
            if isinstance(wrapped := self.env[source], Tensor | Value)
        }
        passes_through = call_kinds.returns_its_argument(target) or internals.mutates(target)

        def shares(result: int, operand: Value) -> bool:
            storage = _storage(leaves[result])
            return passes_through or (storage is not None and storage == held.get(operand))

        effect = call_kinds.has_effect(target, args, bool(leaves)) or not self._mutated_objects.isdisjoint(
            node.all_input_nodes
        )
        kind = kind or call_kinds.kind(target)
        results = self._emit_call(target, args, kwargs, promised, kind=kind, effect=effect, shares=shares)
        settled = iter([self._settle(result, leaf) for result, leaf in zip(results, leaves, strict=True)])
        return None if example is None else tree_map(lambda _: next(settled), example)

    def _update(self, update: user_ops.Update) -> Any:
        """Call code that writes into its operands. This also gives values to the nodes that it settles."""
        updated = [self.env[node] for node in update.updated]
        args = tree_map(
            lambda leaf: self.sizes(leaf) if isinstance(leaf, torch.SymInt) else leaf,
            map_arg(update.args, self.env.__getitem__),
        )
        target = self._updaters.setdefault(update.target, update.target)
        types = [self._promise(example) for example in update.returned]
        results = self._emit_call(target, args, {}, types, "library", update.draws_random, updated=updated)
        for node, (at, views) in update.settles.items():
            self.env[node] = results[len(types) + at]
            for view in views:
                parent = view.all_input_nodes[0]
                old, self.env[parent] = self.env[parent], self.env[node]
                self.env[node], self.env[parent] = self._import(view), old
        return [self._settle(result, example) for result, example in zip(results, update.returned, strict=False)]

    def _is_new(self, size: Any) -> bool:
        return isinstance(size, torch.SymInt) and not self.sizes.is_known(size)

    def _promise(self, example: Any) -> Type:
        """The type of a call's result. A size from data that was later asserted to equal another is not trusted yet."""

        def unchecked(size: Any) -> bool:
            if not isinstance(size, torch.SymInt) or self._is_new(size):
                return False
            original = internals.original_expression(size)
            return original.is_Symbol and original.name.startswith("u") and original != size.node.expr

        if isinstance(example, torch.Tensor) and _is_plain(example) and any(map(unchecked, example.shape)):
            shape = [self.sizes.fresh() if unchecked(size) else self.sizes(size) for size in example.shape]
            device = None if example.device == self.device else str(example.device)
            return TensorType.dense(shape, DTYPE_OF[example.dtype], device)
        return SizeType(self.sizes.fresh()) if unchecked(example) else self._type(example)

    def _settle(self, result: Any, example: Any) -> Any:
        """Check what `_promise` left open, and return the result with its traced type."""
        if example is None:
            return None
        type = self._type(example)
        if isinstance(type, SizeType):
            self._assert_equal([result], [type.value])
            return type.value
        if isinstance(type, TensorType) and result.shape != type.shape:
            self._assert_equal(result.shape, type.shape)
            return self.builder.pure("braze.view", [result.value], type, index=coordinates(len(type.shape)))
        return self._wrap(result.value, example) if isinstance(result, Tensor) else result

    def _assert_equal(self, found: Any, expected: Any) -> None:
        for size, wanted in zip(found, expected, strict=True):
            if size != wanted:
                (same,) = self._emit_call(operator.eq, [size, wanted], {}, [DType.BOOL], kind="host")
                message = f"Runtime assertion failed: a size that depends on data must equal {wanted}"
                self._emit_call(aten._assert_scalar.default, [same, message], {}, [], kind="host", effect=True)

    def _emit_call(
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

        attrs: dict[str, Any] = {"target": calls.target_name(target) or f"object.{self._name_object(target)}"}
        attrs |= {"kind": kind, "args": calls.encode(list(args), operand_of)}
        if kwargs:
            attrs["kwargs"] = calls.encode_kwargs(kwargs, operand_of)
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
        return list(map(self._wrap, self.builder.append(CALL, values, types, attrs).results))

    def _name_object(self, held: Any) -> str:
        stem = name = getattr(held, "__name__", type(held).__name__)
        while self.objects.setdefault(name, held) is not held:
            name = f"{stem}_{len(self.objects)}"
        return name

    def _return(self, outputs: Any) -> dict[int, Any]:
        """Return each output. Those that share no memory in eager share none here, though they may be one value."""
        owners = {
            value: _storage(node.meta.get("val"))
            for node, value in zip(self.graph.graph.find_nodes(op="placeholder"), self.args, strict=False)
        }
        copies: dict[tuple[Value, int | None], Value] = {}

        def owned(value: Value, storage: int | None) -> Value:
            op = value.op
            if op is not None and "offset" in op.attrs:
                source = owned(op.operands[0], storage)
                if source is op.operands[0]:
                    return value
                return self.builder.pure(op.name, [source], value.type, **op.attrs).value
            if owners.setdefault(value, storage) == storage or (op is not None and "aliases" in op.attrs):
                return value
            if (value, storage) not in copies:
                copies[value, storage] = self.builder.append("braze.convert", [value], [value.type], {}).result
            return copies[value, storage]

        returned, fixed = [], {}
        for at, output in enumerate(outputs):
            result = self.env[output] if isinstance(output, Node) else output
            if isinstance(result, Tensor):
                is_tensor = isinstance(result.value.type, TensorType)
                returned.append(owned(result.value, _storage(output.meta.get("val"))) if is_tensor else result.value)
            elif isinstance(result, Expr):
                returned.append(self.builder.append("braze.integer", [], [SizeType(result)], {}).result)
            elif isinstance(result, Value):
                returned.append(result)
            else:
                fixed[at] = result
        self.builder.append("func.return", returned, [], {})
        return fixed


def _live(ops: list[Op]) -> list[Op]:
    """Drop what rules built and did not use. Calls all stay: the graph asked for them, and they may bind symbols."""
    used: set[Value] = set()
    kept = []
    for op in reversed(ops):
        if op.name == CALL or not op.results or not used.isdisjoint(op.results):
            used.update(op.operands)
            kept.append(op)
    return kept[::-1]
