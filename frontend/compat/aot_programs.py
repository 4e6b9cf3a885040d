"""The private names behind `aot_compile`: how torch asks for a program that can be saved, and what one is made of.

An *entry* is AOTAutograd's record of a trace, as its cache would store it: the compiled graphs, and what rebuilds the
wrappers round them.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._functorch import config as functorch_config
from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry

from braze.frontend.compat import patches

# For logs, and for compiled autograd, which refuses an entry that lacks its graph.
_UNSAVED = ("aot_joint_graph_str", "aot_forward_graph_str", "aot_backward_graph_str", "serialized_bw_module")


def is_ahead_of_time() -> bool:
    """Whether it is `aot_compile` that calls the backend."""
    return bool(functorch_config.force_autograd_cache)


@contextlib.contextmanager
def captured() -> Iterator[list[Any]]:
    """Inside, AOTAutograd traces every graph, and its entry joins the list instead of a cache."""
    if not patches.holds(patches.OWN_ENTRIES):
        raise NotImplementedError(f"Braze cannot save programs on torch {torch.__version__}, which it does not know")
    entries: list[Any] = []

    def save(key: str, entry: Any, remote: bool) -> None:
        entries.append(dataclasses.replace(entry, **dict.fromkeys(_UNSAVED)))

    with (
        functorch_config.patch(enable_autograd_cache=True, enable_remote_autograd_cache=False),
        patches.quick_keys(),
        patches.entries_handed_to(save),
    ):
        yield entries


def callable_of(entry: Any) -> Callable[..., Any]:
    return deserialize_bundled_cache_entry(entry)


def operator_name(item: Any) -> str | None:
    """The path of one of torch's operators below `torch.ops`. They do not pickle."""
    if isinstance(item, torch._ops.HigherOrderOperator):
        return f"{item.namespace}.{item.name()}"
    return str(item) if isinstance(item, torch._ops.OpOverload | torch._ops.OpOverloadPacket) else None


def triton_function(item: Any) -> Callable[..., Any] | None:
    """The Python function inside a user's Triton kernel, tuned or not."""
    is_kernel: bool = isinstance(item, getattr(sys.modules.get("triton.runtime.jit"), "KernelInterface", ()))
    return getattr(item, "base_fn", item.fn) if is_kernel else None
