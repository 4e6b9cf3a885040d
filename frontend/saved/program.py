"""What the backend gives `aot_compile`: a compiled function that turns into bytes, and comes back from them.

The bytes hold AOTAutograd's entry, each graph's IR, and a bundle of all that was compiled from that IR. The bundle is
a cache: its keys cover the target, so whatever does not suit the loading process is missed, and compiled again.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from braze.dialects.graph import Function, Module
from braze.frontend.autograd import transforms
from braze.frontend.compat import aot_files, aot_programs, wrappers
from braze.frontend.compiled import CompiledGraph
from braze.frontend.progress import without_collection
from braze.frontend.saved import container, pickling
from braze.frontend.saved.container import LoadError
from braze.runtime.cache import pass_results
from braze.runtime.cache.disk import Bundle
from braze.runtime.devices.placement import Machine
from braze.runtime.options import Options


class SavedProgram(aot_files.Saveable):
    """Files name this class and its module, so both must stay where they are."""

    def __init__(
        self, run: Callable[..., Any], entry: bytes, graphs: list[CompiledGraph], bundle: Bundle, options: Options
    ) -> None:
        self._entry, self._graphs, self._bundle, self._options = entry, graphs, bundle, options
        # For the guard on its backward pass. `__call__` refuses whatever would run the graph.
        self._run = transforms.guarded(GraphModule({}, Graph()), run, options)

    @classmethod
    def compiled(cls, run: Callable[..., Any], entry: Any, bundle: Bundle, options: Options) -> "SavedProgram":
        with _saving():
            # At once, since calls change what the entry holds.
            pickled, graphs = pickling.dumps(entry)
        for graph in graphs:
            graph.compile()
        return cls(run, pickled, graphs, bundle, options)

    def __call__(self, *inputs: Any) -> Any:
        if wrappers.in_dual_level() or wrappers.in_transform():
            raise NotImplementedError("a program from aot_compile runs under neither forward-mode AD nor torch.func")
        return self._run(*inputs)

    @classmethod
    def serialize_compile_artifacts(cls, program: "SavedProgram") -> bytes:
        with _saving():
            graphs = [graph.portable() for graph in program._graphs]
            for graph in graphs:
                _check_objects(graph)
            body, _ = pickling.dumps((program._entry, graphs, dict(program._bundle)))
        device, simulate = graphs[0]["device"], program._options.simulate
        header = {
            "source": pass_results.SOURCE,
            "torch": torch.__version__,
            "device": device,
            "simulate": simulate,
            "target": _target(device, simulate),
            "names": dict(program.names),
        }
        return container.pack(header, body)

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "SavedProgram":
        header, body = container.unpack(data)
        same_source = _admit(header)
        with without_collection():
            try:
                entry, saved, bundle = pickling.loads(body)
                # Another release's entries would mostly be missed, but it may have compiled the same TTIR otherwise.
                bundle = bundle if same_source else {}
                graphs = [CompiledGraph.restored(graph, bundle, same_source) for graph in saved]
                loaded = pickling.loads(entry, graphs)
            except Exception as error:
                raise LoadError(str(error) + " (another release of Braze saved it)" * (not same_source)) from error
            program = cls(aot_programs.callable_of(loaded), entry, graphs, bundle, Options(**saved[0]["options"]))
        program.names = header["names"]
        return program


aot_files.ease_loading(without_collection)
aot_files.seal_files(container.seal)


@contextlib.contextmanager
def _saving() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RuntimeError(f"Braze cannot save this program: {error}") from error


def _check_objects(graph: dict[str, Any]) -> None:
    """Whatever would fail in the process that loads the file fails here instead."""
    if any(pickling.NUMBERED_KERNELS in name for name in graph["objects"]):
        raise ValueError("it calls a Triton kernel that takes descriptors, or tensors that are not plain")
    for name, held in graph["objects"].items():
        if name in graph["bodies"]:
            _check_objects(held)
        else:
            pickling.loads(pickling.dumps(held)[0])


def _target(device: str, simulate: str | None) -> str:
    return repr(Machine(Module(Function("main", [], [])), device, simulate).target())


def _admit(header: dict[str, Any]) -> bool:
    """Refuses a file that cannot run here, and warns of one that must be compiled again.

    Returns whether the same source of Braze saved it.
    """
    if header["torch"] != torch.__version__:
        raise LoadError(f"it was saved with torch {header['torch']}, and this is {torch.__version__}")
    try:
        target = _target(header["device"], header["simulate"])
    except ValueError:
        raise LoadError(f"it was compiled for {header['device']}, which this machine does not have") from None
    same_source: bool = header["source"] == pass_results.SOURCE
    if not same_source or target != header["target"]:
        why = f"for {header['target']}, and this is {target}" if same_source else "by another release"
        warnings.warn(f"Braze compiles this program again from its IR, since it was saved {why}", stacklevel=1)
    return same_source
