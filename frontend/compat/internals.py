"""The private torch names that the frontend uses, in one place."""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Hashable
from typing import Any, cast

import sympy
import torch
from torch._decomp import get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.source import ConstantSource
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.descriptors import (
    ForwardTokenAOTInput,
    InputMutationAOTOutput,
    PlainAOTOutput,
    SavedForBackwardsAOTOutput,
    SyntheticBaseAOTInput,
    ViewBaseAOTInput,
)
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._higher_order_ops.auto_functionalize import try_use_slice
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, is_nested_int, statically_known_true
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = [
    "HigherOrderOperator",
    "OpOverload",
    "TorchDispatchMode",
    "aot_autograd",
    "enable_python_dispatcher",
    "get_decompositions",
    "is_nested_int",
    "suggest_memory_format",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "unset_fake_temporarily",
]


def packet(target: Any) -> Any:
    """`aten.add` for `aten.add.Tensor`."""
    return target._overloadpacket if isinstance(target, OpOverload) else target


def mutates(target: Any) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable


def is_unchanged(tensor: torch.Tensor) -> bool:
    """Whether no op that counts versions has written it, or a view of it, since it was made."""
    return not tensor.is_inference() and tensor._version == 0


def below_autograd() -> Any:
    """Inside, an op goes to the kernel beneath its derivative."""
    return torch._C._AutoDispatchBelowAutograd()


def mark_cacheable(node: torch.fx.Node) -> None:
    """For a call of one of Braze's functions in Dynamo's graph. A key covers their source already."""
    if inspect.isfunction(node.target):
        node.meta.update(is_wrapped=True, user_cache_hash="braze")


def running_derivative() -> str:
    """The name of the node of autograd's graph that is running, or none outside a backward pass."""
    node = torch._C._current_autograd_node()
    return node.name() if node else ""


def mutated_inputs(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    """Those that the graph writes, and those that AOTAutograd writes afterwards with one of its outputs."""
    outputs = graph.output_node().meta.get("desc", ())
    later = [output.mutated_input for output in outputs if isinstance(output, InputMutationAOTOutput)]
    return [
        node
        for node in graph.find_nodes(op="placeholder")
        if node.meta.get("desc") in later or any(mutates(user.target) and user.args[0] is node for user in node.users)
    ]


def describe_outputs(forward: torch.fx.Graph, joint: torch.fx.Graph, own: int) -> None:
    """The partitioner drops the role of each output where it makes the backward graph draw random numbers again."""
    end = forward.output_node()
    saved = map(SavedForBackwardsAOTOutput, range(len(cast(Any, end.args[0])) - own))
    # A region's outputs have none to begin with.
    roles = joint.output_node().meta.get("desc") or list(map(PlainAOTOutput, range(own)))
    end.meta.setdefault("desc", [*roles[:own], *saved])


def saved_outputs(graph: torch.fx.Graph) -> set[int]:
    """The positions of the outputs that only the backward graph gets."""
    outputs = graph.output_node().meta.get("desc", ())
    return {at for at, output in enumerate(outputs) if type(output).__name__.startswith("SavedForBackwards")}


def _output_records() -> list[Any]:
    """What AOTAutograd has noted of each output of the forward graph being compiled."""
    context = TracingContext.try_get()
    return context.fw_metadata.output_info if context and context.fw_metadata else []


def outputs_of_unseen_change(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    """The views that AOTAutograd hands out as tensors of their own, so that a write to one counts no version."""
    kinds = [record.output_type for record in _output_records()]
    hidden = [PlainAOTOutput(at) for at, kind in enumerate(kinds) if kind is OutputType.unsafe_view_alias]
    end = graph.output_node()
    return [node for node, role in zip(cast(Any, end.args[0]), end.meta["desc"], strict=True) if role in hidden]


def _merged_inputs(graph: torch.fx.Graph) -> set[int]:
    """The positions of those that stand for several arguments in one memory, of which the graph writes one."""
    roles = [node.meta.get("desc") for node in graph.find_nodes(op="placeholder")]
    given = [role for role in roles if not isinstance(role, ForwardTokenAOTInput)]
    return {at for at, role in enumerate(given) if isinstance(role, ViewBaseAOTInput | SyntheticBaseAOTInput)}


def forget_unsound_views(graph: torch.fx.Graph) -> None:
    """AOTAutograd records the views that lead to an output, to repeat them. Without a record it goes by the strides.

    A record starts at the tensor that owns the memory, but the `detach()` of a view repeats it on that view. One that
    starts at an argument is repeated on the input that the argument was merged into. And on torch 2.11, pickling two
    kinds of view reads freed memory, so an entry of the cache would hold garbage sizes.
    """
    records, merged = _output_records(), _merged_inputs(graph)
    for at, record in enumerate(records):
        views = record.view_meta_sequence.sequence if record.view_meta_sequence else ()
        detached = (
            record.output_type is OutputType.alias_of_intermediate_base_is_user_output and not record.requires_grad
        )
        moved = record.output_type is OutputType.alias_of_input and record.base_idx in merged
        unsafe = any(type(view).__name__ in ("_unsafe_view_ViewMeta", "resize__ViewMeta") for view in views)
        if detached or moved or unsafe:
            records[at] = dataclasses.replace(record, view_meta_sequence=None)


def written_arguments(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.alias_info and argument.alias_info.is_write]


def slices_count_from_storage() -> bool:
    """Whether `auto_functionalized_v2` counts a slice's start from its base's storage, and not from the base."""
    base = torch.empty(4, device="meta")[1:]
    return bool(try_use_slice(base, base[1:])[1] == 2)


@functools.cache
def saturates_e4m3() -> bool:
    """Whether a number that is too large for `float8_e4m3fn` becomes its largest. In torch 2.11 it becomes NaN."""
    with unset_fake_temporarily():
        return not torch.tensor(1e9, dtype=torch.float32, device="cpu").to(torch.float8_e4m3fn).float().isnan()


def triton_kernel(kernel: int, constants: int) -> tuple[Any, dict[str, Any]]:
    """A user's kernel, and its arguments that a graph cannot hold, from the numbers that stand for them."""
    return kernel_side_table.get_kernel(kernel), kernel_side_table.get_constant_args(constants)


def storage_of(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, fake ones too."""
    return tensor.untyped_storage()._cdata


def fake_mode(examples: list[Any]) -> Any:
    return detect_fake_mode(examples)


def tracing_with(mode: Any) -> Any:
    """Inside, AOTAutograd takes examples of this fake mode as it would take Dynamo's."""
    return tracing(TracingContext(mode))


def mend_hints(mode: Any, examples: list[Any]) -> None:
    """Of a program that `torch.export.load` has read. Tracing needs a hint for each symbol, and for nothing else."""
    if mode.shape_env is None:
        return
    hints = mode.shape_env.backed_var_to_val
    for key in [key for key in hints if not isinstance(key, sympy.Symbol)]:
        del hints[key]
    sizes = (size for x in examples for size in (x.shape if isinstance(x, torch.Tensor) else [x]))
    for node in (size.node for size in sizes if isinstance(size, torch.SymInt) and size.node.hint is not None):
        # A derived size, such as `2*n`, is linear in one symbol.
        for symbol in node.expr.free_symbols - hints.keys():
            (hints[symbol],) = sympy.solve(node.expr - node.hint, symbol)


def guards_of(mode: Any) -> list[sympy.Basic]:
    return [guard.expr for guard in mode.shape_env.guards] if mode.shape_env else []


def separate_sizes() -> tuple[Any, Callable[[str, int], Any]]:
    """A fake mode whose guards Dynamo never sees, and a function from a name and a hint to a size of that mode."""
    env, made = ShapeEnv(), dict[str, Any]()

    def size(name: str, hint: int) -> Any:
        if name not in made:
            symbol = env.create_symbol(hint, ConstantSource(f"size_{len(made)}"), DimDynamic.DYNAMIC)
            made[name] = env.create_symintnode(symbol, hint=hint)
        return made[name]

    return FakeTensorMode(shape_env=env), size


def fills_storage(tensor: torch.Tensor) -> bool:
    return statically_known_true(tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size()) and all(
        not statically_known_true(stride == 0) for stride in tensor.stride()
    )


def size_hint(size: int | torch.SymInt) -> int:
    """The size that was traced, or 1 if it depends on data."""
    return size if isinstance(size, int) else size.node.hint or 1


def is_plain_fake(x: Any) -> bool:
    """Not a subclass, nor a tensor of a transform, nor a sparse one."""
    return type(x) is FakeTensor and x.layout == torch.strided and not x.is_nested


def is_guarded_one(size: torch.SymInt) -> bool:
    return size.node.hint == 1 and statically_known_true(size == 1)


def shape_key(tensor: torch.Tensor) -> tuple[Hashable, ...]:
    """Comparing these adds no guard."""
    return tuple(size if isinstance(size, int) else size.node.expr for size in tensor.shape)


def original_expression(size: torch.SymInt) -> sympy.Expr:
    """The size as it was traced, before any equality learned later was put into it."""
    return size.node._expr


def symbol_hint(shape_env: Any, symbol: sympy.Symbol) -> int | None:
    values = shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val
    return int(values[symbol]) if symbol in values else None


def known_conditions(shape_env: Any) -> list[sympy.Basic]:
    """What the guards and the runtime assertions enforce."""
    asserted = [check.expr for checks in shape_env.deferred_runtime_asserts.values() for check in checks]
    return [*(guard.expr for guard in shape_env.guards), *asserted]


def take_donated_positions() -> list[int]:
    """The arguments of the backward graph being compiled that nothing else holds.

    AOTAutograd forgets them, or it would refuse `retain_graph`. The caller must ask `retains_graph` at each call.
    """
    context = TracingContext.try_get()
    held = (context and context.fw_metadata and context.fw_metadata.bw_donated_idxs) or []
    positions, held[:] = list(held), []
    return positions


def retains_graph() -> bool:
    """Whether the backward pass under way must leave its saved tensors as they are."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def holds_alone(tensors: list[Any], at: int) -> bool:
    """Whether nothing but the list holds that tensor, and no other tensor its storage. Asking adds one to each."""
    return sys.getrefcount(tensors[at]) <= 2 and torch._C._storage_Use_Count(tensors[at].untyped_storage()._cdata) <= 2


def outside_alias_check() -> Any:
    """AOTAutograd makes its first call in a mode that watches custom ops. There, a kernel that is built from other
    ops reads its own lazy conjugates as plain tensors.
    """
    is_on = type(_get_current_dispatch_mode()).__name__ == "_AnalyzeCustomOpInputOutputMode"
    return _pop_mode_temporarily() if is_on else contextlib.nullcontext()


def backward_traced_at_once() -> Any:
    """Inside, AOTAutograd hands over a backward graph with its forward graph, so that one cache entry holds both."""
    return functorch_config.patch(force_non_lazy_backward_lowering=True)


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Tell AOTAutograd that `function` takes one list, which it may clear."""
    vars(function)["_boxed_call"] = True
    return function


def graph_modules(graph: torch.fx.GraphModule) -> list[torch.fx.GraphModule]:
    """It, and all the subgraphs that it holds."""
    return [module for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]
