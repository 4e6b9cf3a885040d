"""`verify=True`: checks each value that a kernel stores against eager, on every call.

The program also returns all that it stores. Eager then runs just the ops that became kernels, each from the program's
own values. So the first difference is that kernel's own, no call or random draw happens twice, and nothing is mutated.
A kernel that differs is compiled again with every op's value stored, to find the op. The same values show where a NaN
began.

It imports `importer`, `fx` and `compat`.
"""

import dataclasses
import functools
import operator
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from braze.dialects.graph import Location, Value, walk
from braze.dialects.ops.callees import callee
from braze.dialects.ops.tensor import CALL
from braze.dialects.types import TensorType
from braze.frontend.compat import internals
from braze.frontend.fx import call_kinds
from braze.frontend.fx.locations import location, place
from braze.frontend.fx.traced import ancestry
from braze.frontend.importer.builder import Tensor
from braze.frontend.importer.graph import Importer
from braze.frontend.importer.rules import RULES
from braze.frontend.verify.draws import around_draws, is_drawn
from braze.frontend.verify.nans import Taints
from braze.frontend.verify.tolerance import Caller, difference
from braze.runtime.executor import Executor


class Mismatch(RuntimeError):
    """A kernel's result is not eager's. It is first seen at `node`."""

    node: Node
    found: str


class NotFinite(NamedTuple):
    op: str
    made: str
    loc: Location
    operands: str


class _Kernel(NamedTuple):
    description: str
    # The bits of the narrowest float that it computes.
    narrowest: int
    loc: Location


def _snapshot(x: torch.Tensor) -> torch.Tensor:
    """Of its whole storage, which `as_strided` may read."""
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def _call(op: Any, args: Any, kwargs: Any) -> Any:
    return op(*args, **kwargs)


def _is_empty(node: Node) -> bool:
    return hasattr(node.target, "tags") and callee(str(node.target)).is_unspecified


def _evaluate(node: Node, values: Mapping[Node, Any], caller: Caller) -> Any:
    result = caller(node.target, *map_arg((node.args, node.kwargs), values.__getitem__))
    if _is_empty(node):
        result.untyped_storage().fill_(0)
    return result


def _again(root: Node, eager: Mapping[Node, Any], computed: Collection[Node], caller: Caller) -> Any:
    """Compute a node once more, from the program's own values."""
    values = dict(eager)
    for node in ancestry(root, computed):
        values[node] = _evaluate(node, values, caller)
    return values[root]


def _pools_a_nan(node: Node, eager: Mapping[Node, Any]) -> bool:
    """Of several NaNs in a window, eager names the last and Braze the first."""
    return "max_pool" in str(node.target) and bool(eager[node.all_input_nodes[0]].isnan().any())


def _check(node: Node, got: torch.Tensor, kernel: _Kernel, eager: Mapping[Node, Any], computed: set[Node]) -> None:
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    if not got.is_floating_point() and _pools_a_nan(source, eager):
        return
    if found := difference(got, eager[node], kernel.narrowest, functools.partial(_again, node, eager, computed)):
        raise _mismatch(source, kernel, found)


def _is_ours(node: Node) -> bool:
    """Whether it is a step of an op that Braze has split. Its body says what it means."""
    return node.target in RULES and not hasattr(node.target, "tags")


def _name(node: Node) -> str:
    return str(node.target).removesuffix(".default") if hasattr(node.target, "tags") else location(node).origin


def _mismatch(node: Node, kernel: _Kernel, found: str) -> Mismatch:
    loc = location(node) if location(node).file else kernel.loc
    error = Mismatch(f"{loc}: the kernel {kernel.description} differs from eager at {_name(node)}: {found}")
    error.node, error.found = node, found
    return error


def _op_by_op(root: Node, eager: Mapping[Node, Any], computed: set[Node]) -> tuple[GraphModule, list[Any]]:
    """A graph that returns every value on the way to the node from what the program stored, and its inputs."""
    nodes, graph, copies = ancestry(root, computed), Graph(), dict[Node, Node]()
    # Those of the whole graph that are sizes bind the symbols.
    given = [node for node in root.graph.find_nodes(op="placeholder") if isinstance(node.meta.get("val"), torch.SymInt)]
    given += [operand for node in nodes for operand in node.all_input_nodes if operand not in computed]
    for node in dict.fromkeys(given):
        copies[node] = graph.placeholder(node.name)
        copies[node].meta["val"] = node.meta.get("val")
    inputs = [eager[node] for node in copies]
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in nodes if isinstance(eager[node], torch.Tensor)))
    return GraphModule({}, graph), inputs


def _ranges(node: Node, eager: Mapping[Node, Any]) -> str:
    def describe(x: Any) -> str:
        if isinstance(x, torch.Tensor) and x.layout == torch.strided and x.numel() and not x.is_complex():
            return f"{list(x.shape)} from {x.double().min():.4g} to {x.double().max():.4g}"
        return "a tensor" if isinstance(x, torch.Tensor | Node) else repr(x)

    # The rest of a step's operands are not the user's.
    operands = map_arg(node.args[:1] if _is_ours(node) else node.args, lambda operand: eager.get(operand, operand))
    return "; ".join(map(describe, internals.tree_leaves(operands)))


class VerifyingExecutor(Executor):
    """`values` is the importer's value for each node. The other arguments are the executor's.

    It compares with eager if its options say `verify`, and tells `on_nan`, if given, where a NaN began.
    """

    # Whether a mismatch is traced to its op.
    _narrows = True

    def __init__(
        self,
        graph: GraphModule,
        values: Mapping[Node, Any],
        on_nan: Callable[[NotFinite], None] | None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self._graph, self._on_nan = graph, on_nan
        self._values = {node: held.value for node, held in values.items() if isinstance(held, Tensor)}
        self._watched: list[Value] = []
        self._kernels: dict[Value, _Kernel] = {}
        self._called: set[Value] = set()
        super().__init__(*args, **kwargs)
        self.run_boxed = self._checked(self.run_boxed)

    def _fuse(self, stages: dict[str, str] | None) -> None:
        """Also make the module return its draws and what it stores, after its outputs."""
        module = self.module
        # An empty tensor may hold anything, so both sides can take zeros.
        for op in module.main.ops if self.options.verify else ():
            if op.name == "braze.empty":
                op.name, op.attrs = "braze.constant", {"value": 0.0 if op.result.dtype.is_float else 0}
        live = {value for op in module.main.ops for value in op.results}
        is_fused = self.options.rng != "eager"
        draws = [self._values[x] for x in around_draws(self._graph.graph) if is_fused and self._values.get(x) in live]
        module.main.ops[-1].operands += draws
        super()._fuse(stages)
        main, known = module.main, set(self._values.values())
        for op in main.ops:
            results = [value for value in op.results if value in known]
            if op.name == "func.call":
                body = list(walk(module.kernels[op.attrs["callee"]].ops))
                origins = ", ".join(dict.fromkeys(step.loc.origin for step in body if step.loc.origin))
                bits = min(
                    (value.dtype.bits for step in body for value in step.results if value.dtype.is_float), default=64
                )
                # TF32 has the precision of f16.
                bits = min(bits, 16) if any(step.attrs.get("tf32") for step in body) else bits
                loc = next((step.loc for step in (op, *body) if step.loc.file), op.loc)
                self._kernels.update(dict.fromkeys(results, _Kernel(f"{op.attrs['callee']} ({origins})", bits, loc)))
            elif op.name == CALL and not (op.attrs["kind"] == "host" and "aliases" in op.attrs):
                # Eager takes a view again, since by the end the program may have written its memory.
                self._called.update(results)
        self._watched = [*draws, *self._kernels, *self._called]
        main.ops[-1].operands += self._watched[len(draws) :]

    def marked(self, *args: Any) -> Callable[[list[Any]], list[Any]]:
        return self._checked(super().marked(*args))

    def _checked(self, run: Callable[[list[Any]], list[Any]]) -> Callable[[list[Any]], list[Any]]:
        def run_and_check(inputs: list[Any]) -> list[Any]:
            before = [_snapshot(x) if at in self._written else x for at, x in enumerate(inputs)]
            outputs = run(inputs)
            own = len(outputs) - len(self._watched)
            with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                self._compare(before, dict(zip(self._watched, outputs[own:], strict=True)))
            return outputs[:own]

        return run_and_check

    def _can_repeat(self, node: Node) -> bool:
        target, value = node.target, self._values.get(node)
        if node.op != "call_function" or value in self._called or internals.mutates(target):
            return False
        if not hasattr(target, "tags"):
            return _is_ours(node) or getattr(target, "__module__", None) in ("_operator", "math", "torch")
        is_settled = call_kinds.is_repeatable(target) or (self.options.verify and _is_empty(node))
        return is_settled and node.meta.get("val") is not None

    def _compare(self, inputs: list[Any], stored: dict[Value, Any]) -> None:
        eager = dict(zip(self._graph.graph.find_nodes(op="placeholder"), inputs, strict=False))
        computed, taints = set[Node](), Taints()
        for node in self._graph.graph.nodes:
            if node.op == "get_attr":
                eager[node] = getattr(self._graph, node.target)
            elif all(operand in eager for operand in node.all_input_nodes) and self._can_repeat(node):
                eager[node] = _evaluate(node, eager, _call)
                computed.add(node)
            value = self._values.get(node)
            if value in stored and isinstance(value.type, TensorType):
                if value in self._kernels and self.options.verify:
                    self._verify(node, stored[value], self._kernels[value], eager, computed)
                eager[node] = stored[value]
                computed.discard(node)
            elif value in stored and isinstance(stored[value], int | float):
                eager[node] = stored[value]
            if self._on_nan:
                taints.add(node, eager)
        if self._on_nan and (first := taints.first()):
            node, made = first
            self._on_nan(NotFinite(_name(node), made, location(node), _ranges(node, eager)))

    def _verify(
        self, node: Node, got: torch.Tensor, kernel: _Kernel, eager: Mapping[Node, Any], computed: set[Node]
    ) -> None:
        if node in eager:
            try:
                _check(node, got, kernel, eager, computed)
            except Mismatch as error:
                raise self._narrowed(error, node, kernel, eager, computed) from None
        elif not is_drawn(node) and (cause := ancestry(node, set(node.graph.nodes) - eager.keys())[0]) is not node:
            warnings.warn(
                f"verify does not check {_name(node)} at {place(*location(node)[:2]) or 'an unknown line'}, since "
                f"eager cannot repeat {_name(cause)}. Pass the result of that op in as an input to check the rest.",
                stacklevel=1,
            )

    def _narrowed(
        self, error: Mismatch, node: Node, kernel: _Kernel, eager: Mapping[Node, Any], computed: set[Node]
    ) -> Mismatch:
        """The same error, at the first op of the kernel that differs."""
        if not self._narrows:
            return error
        try:
            graph, inputs = _op_by_op(node, eager, computed)
            importer = Importer(graph, self.device, True, lambda body: body)
            module, objects, _, _ = importer.run()
            options = dataclasses.replace(self.options, dump=None, replay=False)
            trial = VerifyingExecutor(graph, importer.env, None, module, self.device, options, objects)
            trial._narrows = False
            trial.run_boxed(inputs)
        except Mismatch as inner:
            return _mismatch(inner.node, kernel, inner.found)
        except Exception as failure:
            error.add_note(f"Its ops could not be tried one by one: {failure}")
        else:
            error.add_note(
                "Each of its ops agrees with eager when all are stored, so the fault is in how they are fused."
            )
        return error
