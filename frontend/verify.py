"""`verify=True`: checks each value that a kernel stores against eager, on every call.

The program also returns all that it stores. Eager then runs just the ops that became kernels, each from the program's
own values. So the first difference is that kernel's own, no call or random draw happens twice, and nothing is mutated.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from braze.dialects.graph import Value, walk
from braze.dialects.tensor_ops import CALL
from braze.dialects.types import TensorType
from braze.frontend import call_kinds, internals
from braze.frontend.builder import Tensor
from braze.frontend.locations import location
from braze.runtime.executor import Executor

# Of the largest magnitude in the tensor, by the bits of a float. Sums in another order differ by less.
TOLERANCES = {8: 0.15, 16: 0.02, 32: 1e-3, 64: 1e-9}


class Mismatch(RuntimeError):
    """A kernel's result is not eager's."""


def _difference(got: torch.Tensor, want: torch.Tensor, narrowest: int) -> str | None:
    if not got.is_floating_point():
        wrong = got != want
        return f"{int(wrong.sum())} of {got.numel()} elements differ" if wrong.any() else None
    got, want = got.double(), want.double()
    size = float(want.nan_to_num(0, 0, 0).abs().max()) if want.numel() else 0
    wrong = ~torch.isclose(got, want, rtol=0, atol=TOLERANCES[narrowest] * size, equal_nan=True)
    if not wrong.any():
        return None
    error = float((got - want)[wrong].abs().max())
    return f"{int(wrong.sum())} of {got.numel()} elements differ, by up to {error:.3g} in values up to {size:.3g}"


class VerifyingExecutor(Executor):
    """`values` is the importer's value for each node. The other arguments are the executor's."""

    def __init__(self, graph: GraphModule, values: Mapping[Node, Any], *args: Any, **kwargs: Any) -> None:
        self._graph = graph
        self._values = {node: held.value for node, held in values.items() if isinstance(held, Tensor)}
        self._watched: list[Value] = []
        # For each kernel's result: its name and ATen ops, and the bits of the narrowest float that it computes.
        self._kernels: dict[Value, tuple[str, int]] = {}
        self._called: set[Value] = set()
        super().__init__(*args, **kwargs)
        self.run_boxed = self._checked(self.run_boxed)

    def _fuse(self, stages: dict[str, str] | None) -> None:
        """Also make the module return what it stores, after its outputs."""
        super()._fuse(stages)
        module = self.module
        main, known = module.main, set(self._values.values())
        for op in main.ops:
            results = [value for value in op.results if value in known]
            if op.name == "func.call":
                body = list(walk(module.kernels[op.attrs["callee"]].ops))
                origins = ", ".join(dict.fromkeys(step.loc.origin for step in body if step.loc.origin))
                bits = min(
                    (value.dtype.bits for step in body for value in step.results if value.dtype.is_float), default=64
                )
                self._kernels.update(dict.fromkeys(results, (f"{op.attrs['callee']} ({origins})", bits)))
            elif op.name == CALL:
                self._called.update(results)
        self._watched = [*self._kernels, *self._called]
        main.ops[-1].operands += self._watched

    def _checked(self, run: Callable[[list[Any]], list[Any]]) -> Callable[[list[Any]], list[Any]]:
        def run_and_check(inputs: list[Any]) -> list[Any]:
            before = [x.clone() if at in self._written else x for at, x in enumerate(inputs)]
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
            return getattr(target, "__module__", None) in ("_operator", "math", "torch")
        return call_kinds.is_repeatable(target) and node.meta.get("val") is not None

    def _compare(self, inputs: list[Any], stored: dict[Value, Any]) -> None:
        eager = dict(zip(self._graph.graph.find_nodes(op="placeholder"), inputs, strict=False))
        for node in self._graph.graph.nodes:
            if node.op == "get_attr":
                eager[node] = getattr(self._graph, node.target)
            elif all(operand in eager for operand in node.all_input_nodes) and self._can_repeat(node):
                args, kwargs = map_arg((node.args, node.kwargs), eager.__getitem__)
                eager[node] = node.target(*args, **kwargs)
            value = self._values.get(node)
            if value not in stored or not isinstance(value.type, TensorType):
                continue
            if node in eager and value in self._kernels:
                kernel, bits = self._kernels[value]
                if difference := _difference(stored[value], eager[node], bits):
                    raise Mismatch(
                        f"{location(node)}: the kernel {kernel} differs from eager at {node.target}: {difference}"
                    )
            eager[node] = stored[value]
