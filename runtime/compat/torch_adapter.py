"""The private names of torch that the runtime uses, where the public way is several times slower, or missing."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from braze.runtime.compat import versions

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

# From a tensor on the meta device to a real one of that layout, if there is one.
Supply = Callable[[torch.Tensor], torch.Tensor | None]
_FACTORIES = frozenset(f"aten::{name}" for name in "empty empty_strided empty_like new_empty new_empty_strided".split())  # noqa: SIM905

# What reads each global flag that steers a matrix product on a GPU, and each that steers only other ops. Precisions are
# read apart. The older `allow_tf32` flags set those too, and raise when they are read after a mix of the two.
PRODUCT_FLAGS = """
    _get_deterministic_algorithms _get_deterministic_algorithms_warn_only _get_blas_preferred_backend
    _get_cublas_allow_fp16_reduced_precision_reduction _get_cublas_allow_bf16_reduced_precision_reduction
    _get_cublas_allow_fp16_accumulation _get_sm_carveout_experimental _cuda_tunableop_is_enabled
    """.split()  # noqa: SIM905
# These ask the device for their defaults.
WORKSPACE_FLAGS = ["_cuda_getCublasWorkspaceSize", "_cuda_getCublasLtWorkspaceSize"]
OTHER_FLAGS = """
    _get_cudnn_enabled _get_cudnn_benchmark _cuda_get_cudnn_benchmark_limit _get_cudnn_deterministic
    _get_cudnn_depthwise_kernel _get_deterministic_fill_uninitialized_memory _get_linalg_preferred_backend
    _get_cublaslt_prefer_grouped_gemm _get_flash_sdp_enabled _get_fa3_sdp_enabled _get_fa4_sdp_enabled
    _get_mem_efficient_sdp_enabled _get_cudnn_sdp_enabled _get_math_sdp_enabled _get_overrideable_sdp_enabled
    _get_math_sdp_allow_fp16_bf16_reduction
    """.split()  # noqa: SIM905


def flag_readers(products_only: bool) -> list[Callable[[], object]]:
    """For those of the flags that this release has. What they read can be hashed."""
    names = PRODUCT_FLAGS + WORKSPACE_FLAGS * torch.cuda.is_available() + OTHER_FLAGS * (not products_only)
    ops = ["matmul"] if products_only else ["matmul", "conv", "rnn"]
    precisions = [functools.partial(_core._get_fp32_precision_getter, "cuda", op) for op in ops]
    order = [lambda: tuple(_core._get_sdp_priority_order())] * (not products_only)
    return [*precisions, *order, *(getattr(_core, name) for name in names if hasattr(_core, name))]


def cuda_queries() -> tuple[Callable[[], int], Callable[[int], int], Callable[[], bool]]:
    """The current device, the handle of a device's current stream, and whether the current stream is capturing."""
    return _core._cuda_getDevice, _core._cuda_getCurrentRawStream, _core._cuda_isCurrentStreamCapturing


def is_op(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload)


class Signature(NamedTuple):
    # Whether it is the dispatcher's, and not a builtin of TorchScript's interpreter.
    is_dispatched: bool
    reads_tensors: bool
    takes_text: bool
    has_results: bool


def op_signature(op: Any) -> Signature:
    types = [str(argument.type) for argument in op._schema.arguments if not argument.is_out]
    reads, text = (any(word in type for type in types) for word in ("Tensor", "str"))
    return Signature(_core._dispatch_has_kernel(op.name()), reads, text, bool(op._schema.returns))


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


class Supplied(TorchDispatchMode):
    """Runs ops' kernels for a device so that `supply` may give each empty tensor that they ask the dispatcher for.

    The same goes for the kernels of the ops that those call, where `enters` says so of their names.
    """

    def __init__(self, device: torch.device, supply: Supply, enters: Callable[[str], bool]) -> None:
        super().__init__()
        self._device, self._supply, self._enters = device, supply, enters
        self._keys = _core.DispatchKeySet(_core._dispatch_key_parse(device.type.upper()))

    def call(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with self:
            return op.redispatch(self._keys, *args, **kwargs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op._schema.name in _FACTORIES:
            device = kwargs.get("device") or getattr(args[0], "device", torch.device("cpu"))
            is_here = device.type == self._device.type and device.index in (None, self._device.index)
            if is_here and (given := self._supply(op(*args, **kwargs | {"device": "meta"}))) is not None:
                return given
        return self.call(op, args, kwargs) if self._enters(str(op)) else op(*args, **kwargs)


def begin_pool(device: int, pool: tuple[int, int]) -> None:
    _core._cuda_beginAllocateCurrentThreadToPool(device, pool)


def end_pool(device: int, pool: tuple[int, int]) -> None:
    _core._cuda_endAllocateToPool(device, pool)


def release_pool(device: int, pool: tuple[int, int]) -> None:
    _core._cuda_releasePool(device, pool)
