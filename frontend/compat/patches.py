"""The functions of torch that Braze replaces. While one is replaced, Dynamo's compile lock keeps other threads out.

Each patch lists the functions that it relies on, with a hash of their source in the newest release that is tested.
Where one of them differs, the patch is left out, and the comment above its list says what happens instead.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._C import DispatchKey
from torch._functorch import config as functorch_config
from torch._functorch import partitioners
from torch._inductor import config as inductor_config
from torch._ops import OpOverload
from torch.autograd import forward_ad

from braze.runtime.compat import versions

_AOT_CACHE = "torch._functorch._aot_autograd.autograd_cache"

# Without it, AOTAutograd's cache is not used.
OWN_ENTRIES = {
    f"{_AOT_CACHE}:AOTAutogradCache.iterate_over_candidates": "08b77c1f56d5",
    f"{_AOT_CACHE}:AOTAutogradCache.find_guarded_entry": "08ccb6bd40a3",
    f"{_AOT_CACHE}:AOTAutogradCache._write_to_local_cache": "c6dae06eb19f",
    f"{_AOT_CACHE}:AOTAutogradCache.save": "c8d2515258c4",
    f"{_AOT_CACHE}:AOTAutogradCache._handle_save_error": "e42e6aa24d7b",
}
# Without it, a key takes longer to work out.
QUICK_KEYS = {
    "torch._inductor.codecache:CacheBase.get_system": "7bea63007f79",
    "torch._inductor.codecache:init_backend_registration": "433b47d503d6",
    "torch._inductor.codecache:FxGraphCachePickler.debug_lines": "48d6805aec61",
    f"{_AOT_CACHE}:AOTAutogradCacheDetails.get_triton_source_codes_from_gm": "c53c16309c54",
    "torch.utils._config_module:ConfigModule.save_config_portable": "76a01bfd83be",
}
# Without it, the partitioner goes by its own lists of ops, and may save more.
PARTITIONER_OPS = {
    "torch._functorch.partitioners:get_default_op_list": "7f709132ee02",
    "torch._functorch.partitioners:OpTypes": "b3b5fd237a15",
}
# Without it, the op is traced as torch splits it.
TRACED_AS = {"torch._ops:OpOverload._get_dispatch": "5dcaccd51dae"}
# Without it, a dual input under `fullgraph=True` is Dynamo's error.
DUAL_INPUTS = {"torch._dynamo.variables.builder:VariableBuilder.wrap_tensor": "488d6cd70c7a"}
# Without it, a batch of gradients is an error, and second derivatives are left to torch. `transforms.py` applies it.
GUARDED_BACKWARD = {
    "torch._functorch._aot_autograd.runtime_wrappers:_codegen_compiled_backward": "213cd735b54d",
    "torch._functorch._aot_autograd.runtime_wrappers:_codegen_backward_prologue": "42db67e859a9",
}
# Without it, `aot_compile` checks no function, and refuses many models. `aot_files.py` applies it, and the next two.
AHEAD_OF_TIME = {"torch._dynamo.aot_compile:aot_compile_fullgraph": "4d684b1a8732"}
# Without it, a saved program loads only beside the Triton that compiled it, and runs only on as many threads. Nor does
# it load if its model held gradients, where torch has that fault again.
LOADING = {
    "torch._dynamo.guards:GuardsStatePickler._unpickle_tensor": "e56ab1060189",
    "torch._dynamo.package:load_guards_state": "37e55059f151",
    "torch._dynamo.aot_compile:AOTCompiledFunction.__post_init__": "29c5fda9c412",
    "torch._dynamo.package:SystemInfo.check_compatibility": "b057ca00b52e",
}
# Without it, only Braze's part of a file has a checksum.
SEALED = {
    "torch._dynamo.aot_compile:AOTCompiledFunction.serialize": "aefbdd4a359c",
    "torch._dynamo.aot_compile:AOTCompiledFunction._deserialize_payload": "5459179eb50b",
}
# Without it, the garbage collector takes a tenth of Dynamo's time.
FRAMES = {"torch._dynamo.convert_frame:ConvertFrameAssert.__call__": "081b7995ec37"}
# Without it, a write to a float64 input of rank 0 may be lost, if torch has that fault again.
MEMOS = {"torch._subclasses.fake_tensor:SymNumberMemoDescriptor.__get__": "e6a51cd54f72"}
# Without it, a report shows no graph breaks or recompiles. `observers.py` applies it.
WATCHED = {
    "torch._dynamo.convert_frame:_compile": "dfef90a8e7a6",
    "torch._dynamo.symbolic_convert:InstructionTranslatorBase.log_graph_break": "915a04a776ee",
}


def holds(targets: Mapping[str, str]) -> bool:
    return versions.may_patch("torch", torch.__version__, targets)


@contextlib.contextmanager
def _replaced(targets: Mapping[str, str], **replacements: Any) -> Iterator[None]:
    """Each keyword is the last part of a target's name."""
    with contextlib.ExitStack() as stack:
        for target in targets if holds(targets) else ():
            path = target.replace(":", ".")
            if (name := path.rpartition(".")[2]) in replacements:
                stack.enter_context(mock.patch(path, replacements[name]))
        yield


def entries_kept_by(read: Callable[..., Iterator[Any]], write: Callable[[str, bytes], None]) -> Any:
    """Inside, these stand for the folder of AOTAutograd's cache. A lack of memory while it saves is raised."""
    from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache

    usual = AOTAutogradCache._handle_save_error

    def failed(error: Exception, *args: Any, **kwargs: Any) -> None:
        # torch would log it as a graph that cannot be pickled.
        if isinstance(error, MemoryError):
            raise error
        usual(error, *args, **kwargs)

    return _replaced(OWN_ENTRIES, iterate_over_candidates=read, _write_to_local_cache=write, _handle_save_error=failed)


def entries_handed_to(save: Callable[..., None]) -> Any:
    """Inside, AOTAutograd's cache is empty, and `save` gets the key and the entry that would go there, still alive."""
    return _replaced(OWN_ENTRIES, iterate_over_candidates=lambda *_: iter(()), save=save)


@contextlib.contextmanager
def quick_keys() -> Iterator[None]:
    """Inside, a key does not hash Triton, import Inductor's code generators, or spell out each input for a log."""
    nothing = {"get_system": dict, "init_backend_registration": lambda: None, "debug_lines": lambda *_: []}
    # No graph with a user's kernel is stored.
    nothing["get_triton_source_codes_from_gm"] = lambda *_: []
    # This hook imports them too, on torch 2.16. A module of settings lets no other attribute be set.
    settings, hook = vars(inductor_config), "_cache_config_serializer"
    with _replaced(QUICK_KEYS, **nothing), contextlib.ExitStack() as stack:
        if hook in settings and holds(QUICK_KEYS):
            stack.callback(settings.update, {hook: settings.pop(hook)})
        yield


class OpCosts(NamedTuple):
    """Packets, such as `aten.add`. A `dear` one is neither fused nor computed again, whatever torch's own lists say."""

    fusible: Collection[Any]
    cheap: Collection[Any]
    dear: Collection[Any]


def min_cut_partition(
    joint: torch.fx.GraphModule, inputs: Any, costs: OpCosts, **settings: Any
) -> tuple[torch.fx.GraphModule, torch.fx.GraphModule]:
    usual = getattr(partitioners, "get_default_op_list", None)

    def extended() -> Any:
        assert usual is not None
        known = usual()
        return dataclasses.replace(
            known,
            fusible_ops=known.fusible_ops.union(costs.fusible, costs.cheap).difference(costs.dear),
            recomputable_ops=known.recomputable_ops.union(costs.cheap).difference(costs.dear),
        )

    # The partitioner has no parameter for its lists. Its own search for equal nodes imports all of Inductor.
    with _replaced(PARTITIONER_OPS, get_default_op_list=extended), functorch_config.patch(cse=False):
        return partitioners.min_cut_rematerialization_partition(joint, inputs, **settings)


@contextlib.contextmanager
def traced_as(op: OpOverload, function: Callable[..., Any]) -> Iterator[None]:
    """Inside, tracing takes `function` for an op that C++ would split before any table of decompositions sees it."""
    if not holds(TRACED_AS):
        yield
        return
    try:
        with mock.patch.dict(op.py_kernels, {DispatchKey.CompositeImplicitAutograd: function}):
            op._dispatch_cache.clear()
            yield
    finally:
        op._dispatch_cache.clear()


def backend_in(compiler: Any) -> Any:
    """The function inside Dynamo's wrappers."""
    given = getattr(compiler, "_torchdynamo_orig_backend", None)
    return getattr(given, "compiler_fn", given)


def trace_frames_inside(surroundings: Callable[[], Any], backend: Callable[..., Any]) -> None:
    """From now on, Dynamo traces for this backend inside `surroundings()`, which hold off the garbage collector.

    Later releases hold it off themselves, and are left alone.
    """
    from torch._dynamo import config
    from torch._dynamo.convert_frame import ConvertFrameAssert

    if hasattr(config, "gc_gen2_threshold_during_compile") or not holds(FRAMES):
        return
    usual = ConvertFrameAssert.__call__

    @functools.wraps(usual)
    def convert(converter: Any, *args: Any, skip: int = 0, **kwargs: Any) -> Any:
        ours = backend_in(converter._torchdynamo_orig_backend) is backend
        with surroundings() if ours else contextlib.nullcontext():
            # `skip` counts the frames between Dynamo's and the user's.
            return usual(converter, *args, skip=skip + 1, **kwargs)

    ConvertFrameAssert.__call__ = convert  # type: ignore[method-assign, assignment]


def forget_written_numbers() -> None:
    """From now on, tracing forgets the number in a tensor of rank 0 once that tensor is written.

    torch 2.11 keeps that of a float64 input on a CPU. `item()` then gives the old number, and Dynamo drops the write as
    if it were the making of a constant. Later releases look at the tensor's version, as this does.
    """
    if not holds(MEMOS):
        return
    from torch._subclasses.fake_tensor import SymNumberMemoDescriptor

    usual = SymNumberMemoDescriptor.__get__

    @functools.wraps(usual)
    def recall(memo: Any, tensor: Any, owner: Any = None) -> Any:
        number = usual(memo, tensor, owner)
        counts = isinstance(number, torch.SymFloat) and not tensor.is_inference()
        return None if counts and getattr(tensor, memo._memo_vc(tensor), None) != tensor._version else number

    SymNumberMemoDescriptor.__get__ = recall  # type: ignore[method-assign, assignment]


def admit_dual_inputs(backend: Callable[..., Any]) -> None:
    """From now on, Dynamo traces a dual input of this backend as its primal, where it may not break the graph.

    torch 2.11 always does. Later releases refuse, since other backends would drop the tangent.
    """
    if not holds(DUAL_INPUTS):
        return
    from torch._dynamo.variables.builder import VariableBuilder

    usual = VariableBuilder.wrap_tensor

    @functools.wraps(usual)
    def wrap_tensor(builder: Any, value: torch.Tensor) -> Any:
        output = builder.tx.output
        if forward_ad._current_level >= 0 and output.root_tx.one_graph and backend_in(output.compiler_fn) is backend:
            with forward_ad._set_fwd_grad_enabled(False):
                return usual(builder, value)
        return usual(builder, value)

    VariableBuilder.wrap_tensor = wrap_tensor  # type: ignore[method-assign, assignment]
