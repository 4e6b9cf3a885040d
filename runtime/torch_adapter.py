"""The private names of torch that the runtime uses, where the public way is several times slower, or missing."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from braze.runtime import versions

versions.require("torch", torch.__version__)

_guards: Any = torch._C._dynamo.guards
_core: Any = torch._C

# (shape, strides, dtype), on the CPU or on the current GPU.
empty_cpu: Callable[..., torch.Tensor] = _guards._empty_strided_cpu
empty_cuda: Callable[..., torch.Tensor] = _guards._empty_strided_cuda
# (tensor, shape, strides, offset from the tensor's own): the same memory, with no bounds check and no autograd view.
reinterpret: Callable[..., torch.Tensor] = _guards._reinterpret_tensor

is_implicit_zeros: Callable[[torch.Tensor], bool] = torch.Tensor._is_zerotensor
is_profiling: Callable[[], bool] = _core._autograd._profiler_enabled
# A context that shows in torch's profiler under this name.
profiler_event: Callable[[str], Any] = _core._profiler._RecordFunctionFast


def cuda_queries() -> tuple[Callable[[], int], Callable[[int], int], Callable[[], bool]]:
    """The current device, the handle of a device's current stream, and whether the current stream is capturing."""
    return _core._cuda_getDevice, _core._cuda_getCurrentRawStream, _core._cuda_isCurrentStreamCapturing


def is_op(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def plain_returns(op: Any) -> int | None:
    """How many values an op returns, if none of them is a list."""
    returns = op._schema.returns
    return None if any("List" in str(value.type) for value in returns) else len(returns)


def direct(target: Callable[..., Any]) -> Callable[..., Any]:
    """An op without its Python wrapper."""
    return target._op if type(target) is torch._ops.OpOverload else target


def leaves(tree: Any) -> list[Any]:
    return torch.utils._pytree.tree_leaves(tree)


def likeness(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A test for tensors with the sizes, strides, dtypes and devices of these. It may also fail for other reasons."""
    if not tensors:
        return lambda: True
    first: dict[int, int] = {}
    twins = [first.setdefault(id(tensor), at) for at, tensor in enumerate(tensors)]
    distinct = list(first.values())
    guards = _guards.TensorGuards(*(tensors[at] for at in distinct), dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = guards.check
    if len(distinct) == len(twins):
        return check
    # The guards refuse a tensor that is passed twice.
    return lambda *given: (
        all(map(operator.is_, given, [given[at] for at in twins])) and check(*[given[at] for at in distinct])
    )


def begin_pool(device: int, pool: tuple[int, int]) -> None:
    _core._cuda_beginAllocateCurrentThreadToPool(device, pool)


def end_pool(device: int, pool: tuple[int, int]) -> None:
    _core._cuda_endAllocateToPool(device, pool)


def release_pool(device: int, pool: tuple[int, int]) -> None:
    _core._cuda_releasePool(device, pool)
