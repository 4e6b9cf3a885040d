"""Mends torch's part of a saved program: how it is traced, what its guards hold to, and the file round it."""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import io
import json
import pickle
import sys
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch._dynamo import aot_compile, guards, package
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._guards import TracingContext, tracing

from braze.frontend.compat import patches

_NAMED = (
    *(type, enum.Enum, types.ModuleType, types.CodeType, types.BuiltinFunctionType, types.MethodDescriptorType),
    *(torch._ops.OpOverload, torch._ops.OpOverloadPacket),
)

_loading = threading.RLock()


class Saveable(SerializableCallable):
    """No file can hold a guard on an identity. So `names` has each such object's name, by the code that reaches it."""

    names: Mapping[str, str] = types.MappingProxyType({})


def _named(item: Any) -> Any:
    """What gives it a name that holds in every process: its code, itself, or its class."""
    return item if isinstance(item, _NAMED) else getattr(item, "__code__", type(item))


def _name(named: Any) -> str:
    """It has no module, since a script's is `__main__` only where it is run."""
    if inspect.iscode(named):
        body = hashlib.sha256(named.co_code + repr(named.co_names).encode()).hexdigest()[:8]
        return f"{named.co_qualname} {body}" if named.co_name == "<lambda>" else named.co_qualname
    return named.__name__ if inspect.isroutine(named) or isinstance(named, type | types.ModuleType) else str(named)


def _guard_names(artifacts: Any) -> None:
    names, accepted = artifacts.compiled_fn.names, list[Any]()
    read = eval(f"lambda L: [{', '.join(names)}]", dict(guards._get_closure_vars()))

    def check(arguments: Mapping[str, Any]) -> bool:
        if (items := list(map(_named, read(arguments)))) != accepted:
            for (source, name), found in zip(names.items(), map(_name, items), strict=True):
                if found != name:
                    # torch gives this as the reason.
                    raise ValueError(f"{source} is {found}, and the program was compiled for {name}")
            accepted[:] = items
        return True

    if names:
        artifacts.guard_manager.root.add_epilogue_lambda_guard(check, ["the names of functions and constants"], None)


def _is_on_identity(guard: Any) -> bool:
    """torch's own filter drops the first kind. It misses those on code objects and builtins, and then cannot save."""
    if guard.guard_type in guards.CheckFunctionManager.UNSUPPORTED_SERIALIZATION_GUARD_TYPES:
        return True
    return "ID_MATCH" in guard.derived_guard_types and (inspect.iscode(guard.value) or callable(guard.value))


def _filter_guards(names: dict[str, str], entries: Sequence[Any]) -> list[bool]:
    """Globals are not guarded, as in torch. Nor is the inside of a class that no other process could import."""
    local = {guard.orig_guard.name for guard in entries if guard.orig_guard._unserializable}
    kept = []
    for guard in entries:
        source = guard.orig_guard.name
        by_name = _is_on_identity(guard) or guard.orig_guard._unserializable
        if by_name and guard.has_value and not guard.is_global and "G[" not in source:
            names[source] = _name(_named(guard.value))
        in_class = any(f"type({owner})" in source for owner in local)
        kept.append(not (by_name or guard.is_global or in_class))
    return kept


def trace_for(backend: Callable[..., Any]) -> None:
    """From now on, `aot_compile` with this backend guards on names, and starts again if a float must be a constant."""
    if not patches.holds(patches.AHEAD_OF_TIME):
        return
    from torch._dynamo.exc import TensorifyScalarRestartAnalysis
    from torch._dynamo.symbolic_convert import TensorifyState

    usual = aot_compile.aot_compile_fullgraph

    @functools.wraps(usual)
    def compile(model: Any, example_inputs: Any, hooks: Any, **settings: Any) -> Any:
        if getattr(settings["backend"], "compiler_fn", None) is not backend:
            return usual(model, example_inputs, hooks, **settings)
        names: dict[str, str] = {}
        hooks = dataclasses.replace(
            hooks, guard_filter_fn=hooks.guard_filter_fn or functools.partial(_filter_guards, names)
        )
        function = None
        try:
            while function is None:
                # Each time, Dynamo knows of more floats that cannot vary.
                with contextlib.suppress(TensorifyScalarRestartAnalysis):
                    function = usual(model, example_inputs, hooks, **settings)
        finally:
            TensorifyState.clear()
        artifacts: Any = function._artifacts
        artifacts.compiled_fn.names = names
        _guard_names(artifacts)
        return function

    vars(aot_compile)["aot_compile_fullgraph"] = compile


def _without_missing_gradients() -> Any:
    """torch 2.11 leaves a gradient out of the file, and then cannot set the mark that it wrote in its place."""
    usual: Callable[..., Any] = guards.GuardsStatePickler._unpickle_tensor

    def rebuild(*parts: Any) -> Any:
        return usual(*(None if isinstance(part, guards._Missing) else part for part in parts))

    return mock.patch.object(guards.GuardsStatePickler, "_unpickle_tensor", rebuild)


def _with_our_threads(load: Callable[[bytes], Any], ours: bytes, data: bytes) -> Any:
    """Dynamo guards on the number of threads, which by default is the number of the machine's cores."""
    state = load(data)
    if data is ours:
        guard = state.output_graph.global_state_guard
        settings = json.loads(guard.__getstate__()) | {"num_threads": torch.get_num_threads()}
        state.output_graph.global_state_guard = guard = guard.__new__(type(guard))
        guard.__setstate__(json.dumps(settings))
    return state


def ease_loading(surroundings: Callable[[], Any]) -> None:
    """From now on, a `Saveable` loads with no Triton and any number of threads, inside `surroundings()`."""
    if not patches.holds(patches.LOADING):
        return
    usual, load_guards = aot_compile.AOTCompiledFunction.__post_init__, package.load_guards_state

    @functools.wraps(usual)
    def post_init(function: Any) -> None:
        artifacts = function._artifacts
        if not isinstance(artifacts.compiled_fn, Saveable):
            return usual(function)
        # torch takes this to mean that it was made without.
        artifacts.system_info = dataclasses.replace(artifacts.system_info, triton_version=(0, 0))
        load = functools.partial(_with_our_threads, load_guards, artifacts.guards_state)
        # On torch 2.11, a guard on an imported name, as `cond` leaves, can be read only while something is traced.
        with (
            _loading,
            mock.patch.object(package, "load_guards_state", load),
            _without_missing_gradients(),
            surroundings(),
            tracing(TracingContext(None)),
        ):
            usual(function)
        return _guard_names(artifacts)

    aot_compile.AOTCompiledFunction.__post_init__ = post_init  # type: ignore[method-assign, assignment]


def seal_files(seal: Callable[[bytes], bytes]) -> None:
    """From now on, `seal` changes the pickle that torch writes for a `Saveable`."""
    if not patches.holds(patches.SEALED):
        return
    usual = aot_compile.AOTCompiledFunction.serialize

    @functools.wraps(usual)
    def serialize(_: type, function: Any, *args: Any, **kwargs: Any) -> Any:
        result = usual(function, *args, **kwargs)
        if isinstance(function._artifacts.compiled_fn, Saveable):
            # Later releases put a header before it.
            head, start, rest = result.serialized_data.partition(pickle.PROTO)
            result.serialized_data = head + seal(start + rest)
        return result

    aot_compile.AOTCompiledFunction.serialize = classmethod(serialize)  # type: ignore[method-assign, assignment]


def file_being_loaded() -> bytes | None:
    """For a function that the unpickler calls. It leaves no frame, so the caller's caller is torch's loader."""
    file = sys._getframe(2).f_locals.get("f")
    return file.getvalue() if isinstance(file, io.BytesIO) else None
