"""The private torch names that only the fuzzer uses."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast
from unittest import mock

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config, maybe_mark_dynamic
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

__all__ = ["TorchDispatchMode", "maybe_mark_dynamic"]


def selections(func: Any, args: Any) -> list[torch.Tensor]:
    """The masks among an op's arguments that decide the size of its result."""
    if func is torch.ops.aten.nonzero.default:
        return [args[0]]
    operands = tree_leaves(args[1:]) if torch.Tag.dynamic_output_shape in func.tags else []
    return [x for x in operands if isinstance(x, torch.Tensor) and x.dtype == torch.bool]


class LoneSelections(TorchDispatchMode):
    """Notes whether a mask selects exactly one element."""

    found = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found |= any(int(mask.count_nonzero()) == 1 for mask in selections(func, args))
        return func(*args, **(kwargs or {}))


def call_on_fakes(f: Callable[..., Any], arguments: Sequence[torch.Tensor]) -> Any:
    with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True) as mode, enable_python_dispatcher():
        return f(*map(mode.from_tensor, arguments))


def laid_out_as(fake: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A meta tensor with the strides that were traced, where sizes from data turned out to give `shape`."""

    def formula(size: Any) -> Any:
        return sympy.sympify(size.node.expr if isinstance(size, torch.SymInt) else size)

    found = {formula(traced): size for traced, size in zip(fake.shape, shape, strict=True)}
    found = {traced: size for traced, size in found.items() if not traced.is_number}
    strides = [formula(stride).subs(found) for stride in fake.stride()]
    known = all(stride.is_number for stride in strides)
    return torch.empty_strided(shape, [int(stride) if known else 0 for stride in strides], device="meta")


def tracing_sizes_from_data() -> AbstractContextManager[Any]:
    patch: AbstractContextManager[Any] = config.patch(capture_dynamic_output_shape_ops=True)
    return patch


def flex_gradients_on_a_cpu() -> AbstractContextManager[Any]:
    """torch refuses them before it reaches the op, whose own formulas run anywhere."""
    return mock.patch.multiple(
        flex_attention, _validate_device=lambda *_: None, _apply_kernel_options=lambda *_: {"BACKEND": "AUTO"}
    )


def without_caches() -> AbstractContextManager[Any]:
    patch: AbstractContextManager[Any] = cast(Any, torch.compiler.config).patch(force_disable_caches=True)
    return patch
