"""What can be told of a node in Dynamo's graph, where calls are still Python's and not ATen's."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

WRITING_OPERATORS = {"setitem", *("i" + name for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"))}
WRITING_OPERATORS |= {"iand", "ior", "ixor", "ilshift", "irshift", "imatmul"}


def example_of(node: Node) -> Any:
    return node.meta.get("example_value")


def name_of(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def is_torchs_own(node: Node) -> bool:
    """Whether it calls an operator, a method or one of torch's own functions."""
    module = getattr(node.target, "__module__", None) or ""
    builtin = inspect.isbuiltin(node.target) and module.split(".")[0] in ("torch", "_operator")
    return builtin or node.op == "call_method" or module == "torch.nn.functional"


def only_reads(node: Node) -> bool:
    """Whether it is one of torch's own functions, and not a form that writes an operand."""
    name = name_of(node)
    # An operator may be spelled `and_` or `__and__`.
    writes = name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_")
    writes = writes or name.strip("_") in WRITING_OPERATORS or bool({"out", "inplace"} & node.kwargs.keys())
    return is_torchs_own(node) and not writes


def outside_autocast(graph: Graph) -> Iterator[Node]:
    """The nodes that run with autocast as the caller has it. What a bare setter does holds to the end."""
    depth = 0
    for node in graph.nodes:
        if node.op == "call_function" and "autocast" in name_of(node):
            depth += -1 if "exit" in name_of(node) else 1
        elif not depth:
            yield node


def with_gradients(graph: Graph) -> Iterator[Node]:
    """The nodes that autograd records."""
    enabled, inferring = torch.is_grad_enabled(), 0
    for node in graph.nodes:
        if node.op == "call_function" and "set_grad_enabled" in name_of(node):
            enabled = node.args[0] is True
        elif node.op == "call_function" and "inference_mode" in name_of(node):
            inferring += -1 if "exit" in name_of(node) else 1
        elif enabled and not inferring:
            yield node
