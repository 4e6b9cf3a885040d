"""The private torch names that only the fuzzer uses."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "call_on_fakes", "tracing_sizes_from_data", "without_caches"]


def call_on_fakes(f: Callable[..., Any], arguments: Sequence[torch.Tensor]) -> Any:
    with FakeTensorMode() as mode, enable_python_dispatcher():
        return f(*map(mode.from_tensor, arguments))


def tracing_sizes_from_data() -> AbstractContextManager[Any]:
    patch: AbstractContextManager[Any] = config.patch(capture_dynamic_output_shape_ops=True)
    return patch


def without_caches() -> AbstractContextManager[Any]:
    patch: AbstractContextManager[Any] = cast(Any, torch.compiler.config).patch(force_disable_caches=True)
    return patch
