"""Pickles what a program names but cannot hold: operators and users' kernels go by the names that find them again."""

import io
import operator
import pickle
import pkgutil
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from braze.frontend.compat import aot_programs
from braze.frontend.compiled import CompiledGraph

# These take a kernel by its number in a table of the process that traced them.
NUMBERED_KERNELS = "triton_kernel_wrapper"


def find_operator(name: str) -> Any:
    try:
        return operator.attrgetter(name)(torch.ops)
    except AttributeError:
        raise ImportError(f"it calls the op {name}, so import the code that defines that first") from None


def _kernel_name(kernel: Any, function: Any) -> str:
    name = f"{function.__module__}:{function.__qualname__}"
    if "<locals>" in name or pkgutil.resolve_name(name) is not kernel:
        raise pickle.PicklingError(f"another process would not find the Triton kernel {name} under that name")
    return name


class _ProgramPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, graphs: list[CompiledGraph]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._graphs = graphs

    def persistent_id(self, item: Any) -> int | None:
        if not isinstance(item, CompiledGraph):
            return None
        self._graphs.append(item)
        return len(self._graphs) - 1

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, GraphModule) and NUMBERED_KERNELS in item.code:
            raise pickle.PicklingError("a subgraph that runs in eager calls a Triton kernel")
        if name := aot_programs.operator_name(item):
            return find_operator, (name,)
        if function := aot_programs.triton_function(item):
            return pkgutil.resolve_name, (_kernel_name(item, function),)
        return NotImplemented


class _ProgramUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, graphs: Sequence[CompiledGraph]) -> None:
        super().__init__(io.BytesIO(data))
        self._graphs = graphs

    def persistent_load(self, position: int) -> CompiledGraph:
        return self._graphs[position]


def dumps(item: Any) -> tuple[bytes, list[CompiledGraph]]:
    """The pickle, and the graphs that it leaves out."""
    file, graphs = io.BytesIO(), list[CompiledGraph]()
    _ProgramPickler(file, graphs).dump(item)
    return file.getvalue(), graphs


def loads(data: bytes, graphs: Sequence[CompiledGraph] = ()) -> Any:
    return _ProgramUnpickler(data, graphs).load()
