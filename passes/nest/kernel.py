"""A nest with its parameters, and its translation to and from a function of the `loop` dialect."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.algebra.facts import Symbol
from braze.dialects.graph import Function, Module, Op, Value
from braze.dialects.ops.tensor import product_dtype
from braze.dialects.reducers import Number, Partial, reducer_of
from braze.dialects.reducers.fixed import FIXED_PRODUCT
from braze.dialects.reducers.products import PRODUCTS
from braze.dialects.types import TensorType
from braze.passes.nest.axes import normalized
from braze.passes.nest.nest import Nest, Node

_LOOP_OPS = ("load", "store", "index", "test", "check", "philox", "reduce", "scan")
_INDEX_ATTRIBUTE = {"load": "index", "store": "index", "index": "value", "check": "size"}


@dataclass(eq=False)
class Kernel:
    """`initial` maps an output to the argument that it starts as."""

    nest: Nest
    args: list[Value]
    outputs: list[Value]
    initial: dict[Value, Value]

    @staticmethod
    def around(nest: Nest, outputs: Sequence[Value], initial: Mapping[Value, Value]) -> tuple[Kernel, list[Value]]:
        """A kernel of the nest's stores to `outputs`, with parameters of its own, and the values to call it with."""
        nest.stores = [store for output in outputs for store in nest.stores if store.buffer is output]
        nest = normalized(nest)
        nodes = nest.nodes()
        starts = {output: initial[output] for output in outputs if output in initial}
        read = [node.tensor for node in nodes if node.op in ("load", "number")]
        operands = list(dict.fromkeys([*read, *starts.values()]))
        own = {value: Value(value.type) for value in (*operands, *outputs)}
        body = Nest(nest.symbols)
        body.stores = body.copy(nest.stores, {name: body.axis(nest.axes[name]) for name in nest.axes_of(nodes)}, own)
        starts = {own[output]: own[value] for output, value in starts.items()}
        return Kernel(body, [own[value] for value in operands], [own[value] for value in outputs], starts), operands

    @property
    def device(self) -> str | None:
        return self.outputs[0].tensor.device

    def key(self) -> tuple[Any, ...]:
        """Equal for kernels that differ only in their locations."""
        parameters = [*self.args, *self.outputs]
        number: dict[Any, int] = {item: at for at, item in enumerate([*parameters, *self.nest.nodes()])}

        def written(n: Node) -> tuple[Any, ...]:
            operands = map(number.get, (n.buffer, *n.args))
            return n.op, n.dtype, *operands, n.index, n.mask, n.kind, n.axes, repr(n.value), n.state, n.name

        body = tuple(map(written, self.nest.nodes()))
        starts = tuple(number.get(self.initial.get(output)) for output in self.outputs)
        return body, tuple(value.type for value in parameters), starts, tuple(self.nest.axes.values())

    def name(self) -> str:
        """After the ATen ops that it came from, reductions first."""
        nodes = sorted(self.nest.nodes(), key=lambda node: node.op not in ("reduce", "scan"))
        computed = [node for node in nodes if node.op not in ("load", "constant", "number", "convert", "store")]
        words = list(dict.fromkeys(map(_word, computed))) or ["copy"]
        return "_".join(["braze", *words[:3]])

    def frame(self) -> tuple[list[Op], dict[Value, Value]]:
        """The `loop.output` ops, and the value that stands for each parameter in a new function."""
        values = {arg: Value(arg.type) for arg in self.args}
        ops = []
        for output in self.outputs:
            ops.append(
                Op("loop.output", [values[self.initial[output]]] if output in self.initial else [], [output.type])
            )
            values[output] = ops[-1].result
        return ops, values

    def write(self, name: str) -> Function:
        ops, buffers = self.frame()
        ops += write_body(self.nest.nodes(), buffers)
        loc = ops[-1].loc
        ops.append(Op("func.return", [buffers[output] for output in self.outputs], loc=loc))
        attrs: dict[str, Any] = {"loop.axes": dict(self.nest.axes)}
        if self.device:
            attrs["loop.device"] = self.device
        return Function(name, [buffers[arg] for arg in self.args], ops, attrs, loc)

    def scheduled(self, old: Function, ops: list[Op], buffers: Mapping[Value, Value], narrow: bool) -> Function:
        """The function that takes the place of `old`, from a `frame` and the stages or launches that were added."""
        end = Op("func.return", [buffers[output] for output in self.outputs], loc=old.loc)
        attrs = {name: value for name, value in old.attrs.items() if name != "loop.axes"} | {"loop.narrow": narrow}
        return Function(old.name, [buffers[arg] for arg in self.args], [*ops, end], attrs, old.loc)

    @staticmethod
    def read(function: Function, symbols: Mapping[str, Symbol]) -> Kernel:
        nest, names = with_axes(symbols, function.attrs.get("loop.axes", {}))
        nest.stores = read_body(nest, [op for op in function.ops[:-1] if op.name != "loop.output"], names)
        return read_frame(function, nest)


def with_axes(symbols: Mapping[str, Symbol], axes: Mapping[str, Size]) -> tuple[Nest, dict[str, Size]]:
    """An empty nest, and the index in it of each of these axes."""
    nest = Nest(symbols)
    # By length first, so that i10 keeps its name although MLIR sorts it before i2.
    return nest, {name: nest.axis(axes[name]) for name in sorted(axes, key=lambda name: (len(name), name))}


def read_frame(function: Function, nest: Nest) -> Kernel:
    outputs = (op for op in function.ops if op.name == "loop.output")
    return Kernel(nest, function.args, function.returned, {op.result: v for op in outputs for v in op.operands})


def read_body(nest: Nest, ops: Sequence[Op], names: dict[str, Size]) -> list[Node]:
    """The stores."""
    nodes: dict[Value, Node] = {}
    stores = []
    for op in ops:
        nest.loc = op.loc
        node = _as_node(nest, op, nodes, names)
        if op.results:
            nodes[op.result] = node
        else:
            stores.append(node)
    return stores


def write_body(nodes: Sequence[Node], buffers: Mapping[Value, Value]) -> list[Op]:
    ops: list[Op] = []
    values: dict[Node, Value] = {}
    for node in nodes:
        if node.op == "number":
            values[node] = buffers[node.tensor]
            continue
        operands = [buffers[node.buffer]] if node.buffer else []
        ops.append(as_op(node, operands + [values[source] for source in node.inputs], node.index, node.mask))
        if ops[-1].results:
            values[node] = ops[-1].result
    return ops


def _word(node: Node) -> str:
    """`add`, for a node that came from `aten.add.Tensor`."""
    origin = node.loc.origin.split(".")
    word = origin[1] if len(origin) > 1 else node.kind or node.op
    return re.sub(r"\W", "", word, flags=re.ASCII).strip("_")


def as_op(node: Node, operands: list[Value], index: Size, mask: Sequence[Size]) -> Op:
    attrs: dict[str, Any] = {}
    if node.op in _INDEX_ATTRIBUTE:
        attrs[_INDEX_ATTRIBUTE[node.op]] = index
    if mask or node.op == "test":
        attrs["mask"] = tuple(mask)
    if node.axes:
        attrs["axes"] = node.axes
    if node.op == "constant":
        attrs["value"] = node.value
    elif node.op == "check":
        attrs |= {"name": node.name, "wrap": node.kind == "wrap"}
    elif node.op == "reduce" and node.reducer.multiplies:
        flags = {"tf32": node.reducer.name == PRODUCTS[True].name, "ordered": node.reducer.ordered}
        flags["fixed"] = node.reducer is FIXED_PRODUCT
        attrs |= {name: True for name, value in flags.items() if value}
        return Op("loop.contract", operands, [node.dtype], attrs, node.loc)
    elif node.op in ("reduce", "scan"):
        given = {"kind": node.reducer.name, "ordered": node.reducer.ordered, "state": node.state}
        attrs |= {name: value for name, value in given.items() if value}
    elif node.kind:
        attrs["combine"] = node.kind
    name = f"loop.{node.op}" if node.op in _LOOP_OPS else f"braze.{node.op}"
    return Op(name, operands, [] if node.op == "store" else [node.dtype], attrs, node.loc)


def _as_node(nest: Nest, op: Op, nodes: dict[Value, Node], names: dict[str, Size]) -> Node:
    short = op.name.split(".")[1]
    buffer = op.operands[0] if short in ("load", "store") else None
    counts = {"load": 0, "store": 1, "index": 0, "test": 0, "check": 1}
    operands = op.operands[buffer is not None :][: counts.get(short)]
    args = [nodes.get(value) or nest.node("number", value.dtype, buffer=value) for value in operands]
    dtype = op.result.dtype if op.results else args[0].dtype
    if short == "constant":
        return nest.constant(op.attrs["value"], dtype)
    kind = op.attrs.get("combine") or ("wrap" if op.attrs.get("wrap") else "")
    axes = {name for axis in op.attrs.get("axes", ()) for name in expr.symbols(names[axis])}
    if short == "contract":
        return contraction(nest, op, args, axes, op.attrs.get("ordered", False))
    if short in ("reduce", "scan"):
        return accumulate(nest, op, args, axes)
    index = expr.substitute(op.attrs.get(_INDEX_ATTRIBUTE.get(short, ""), 0), names)
    mask = [expr.substitute(term, names) for term in op.attrs.get("mask", ())]
    node = nest.node(short, dtype, args, buffer, index, mask, kind, axes)
    if short == "check":
        names[op.attrs["name"]] = expr.symbol(node.name)
    return node


def accumulate(nest: Nest, op: Op, args: Sequence[Node], axes: set[str]) -> Node:
    """A reduction or scan. It runs in the wide type, so that later rewrites never meet a rounding inside one."""
    reducer, state, dtype = reducer_of(op.attrs), op.attrs.get("state"), op.result.dtype
    if not axes and reducer.is_plain:
        # Adding to 0 turns -0 into 0, as a sum does.
        single = nest.apply("add", nest.constant(0, args[0].dtype), args[0]) if reducer.name == "sum" else args[0]
        return nest.convert(single, dtype)
    wide = [nest.convert(arg, arg.dtype.wide) for arg in args]
    if not axes:
        element = Partial(lambda name: reducer.states[name].of([Number(nest, arg) for arg in wide]))
        return nest.convert((element[state] if state else reducer.result(element)).value, dtype)
    if state:
        return nest.convert(nest.state(reducer, state, wide, axes), dtype)
    return nest.convert(nest.node(op.name.split(".")[1], dtype.wide, wide, kind=reducer.key, axes=axes), dtype)


def contraction(nest: Nest, op: Op, args: Sequence[Node], axes: set[str], ordered: bool) -> Node:
    """The sum of products, in the type that it accumulates in."""
    reducer = reducer_of({"kind": PRODUCTS[op.attrs.get("tf32", False)].name, "ordered": ordered})
    reducer = FIXED_PRODUCT if op.attrs.get("fixed") else reducer
    if not axes:
        single = reducer.states[""].of([Number(nest, arg) for arg in args])
        return nest.apply("add", nest.constant(0, single.dtype), single.value)
    dtype = product_dtype(args[0].dtype)
    assert dtype is not None
    return nest.node("reduce", dtype, args, kind=reducer.key, axes=axes)


def add_kernel(module: Module, kernel: Kernel) -> str:
    name = base = kernel.name()
    count = len(module.kernels)
    while name in module.kernels:
        name, count = f"{base}_{count}", count + 1
    module.kernels[name] = kernel.write(name)
    return name


def copy_kernel(module: Module, source: TensorType, result: TensorType) -> str:
    """The name of a kernel that copies a tensor from one layout to another. It is added if the module lacks it."""
    nest = Nest(module.symbols)
    index = [nest.axis(size) for size in result.shape]
    old, new = Value(source), Value(result)
    nest.stores = [nest.store(new, expr.dot(index, result.strides), nest.load(old, expr.dot(index, source.strides)))]
    kernel, _ = Kernel.around(nest, [new], {})
    for name, function in module.kernels.items():
        alike = [value.type for value in (*function.args, *function.returned)] == [source, result]
        if alike and "loop.axes" in function.attrs and Kernel.read(function, module.symbols).key() == kernel.key():
            return name
    return add_kernel(module, kernel)
