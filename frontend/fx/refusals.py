"""Finds the calls that eager refuses for a dtype or a setting, by asking its own kernels.

Tracing checks shapes, but little else: which types a kernel takes is written nowhere but in the kernel. So each kind
of call is tried once, on tiny tensors of zeros. A call that is refused stays with ATen, which raises when it runs.
"""

import math
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from braze.frontend.compat import internals
from braze.frontend.compat.internals import OpOverload
from braze.frontend.compat.probe_adapter import arguments_that_are_sizes, hint
from braze.frontend.fx import call_kinds

# A call is tried with its sizes cut to each of these in turn. A window or a group may not fit the first.
LIMITS = (1, 8)
# It is then tried at the sizes that were traced, if no tensor has more elements than this.
MOST_ELEMENTS = 1 << 24

# Offsets of zero are not valid for these, and some kernels then read out of bounds. Their rules check the types
# themselves, or follow a forward call that was tried.
_RAGGED = (
    "segment_reduce",
    "_segment_reduce_backward",
    "_jagged_to_padded_dense_forward",
    "_padded_dense_to_jagged_forward",
    "repeat_interleave",
    "_embedding_bag_backward",
    "_embedding_bag_per_sample_weights_backward",
)

_CPU = torch.device("cpu")
_USUAL_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# The kinds of call that eager took, and those that were too large to tell.
_accepted: set[str] = set()
_undecided: set[str] = set()


class _Operand(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    # Zero is a valid index and a valid probability, so no device asserts. A divisor and weights to draw by get 1.
    fill: int


class _Heard(torch.autograd.Function):
    """Inside, a kernel's warning is Python's. From a bare call in `torch.ops` it goes straight to stderr."""

    @staticmethod
    def forward(context: Any, call: Callable[[], Any]) -> None:
        call()


def error_of(trial: Callable[[], Any]) -> Exception | None:
    """On a thread of its own, where none of the modes of tracing is on, and none of the user's."""
    errors: list[Exception] = []

    def run() -> None:
        try:
            trial()
        except Exception as error:
            errors.append(error.with_traceback(None))

    thread = threading.Thread(target=run)
    with warnings.catch_warnings(action="ignore"):
        thread.start()
        thread.join()
    return errors[0] if errors else None


class _Call(NamedTuple):
    """Plain data, by the arguments' names."""

    op: OpOverload
    arguments: dict[str, Any]

    @staticmethod
    def of(op: OpOverload, args: Any, kwargs: Any, limit: float, device: torch.device | None = None) -> "_Call":
        def cut(size: Any) -> int:
            return int(min(hint(size), limit))

        def plain(item: Any, name: str, is_size: bool) -> Any:
            match item:
                case list() | tuple():
                    return [plain(each, name, is_size) for each in item]
                case torch.Tensor():
                    fill = name == "other" or op is torch.ops.aten.multinomial.default
                    return _Operand(tuple(map(cut, item.shape)), item.dtype, device or item.device, fill)
                case torch.device():
                    # Each thread has a current GPU of its own.
                    current = item.type == "cuda" and item.index is None
                    return device or (torch.device("cuda", torch.cuda.current_device()) if current else item)
                case int() | torch.SymInt() if is_size:
                    return cut(item)
                case torch.SymInt() | torch.SymFloat() | torch.SymBool():
                    return hint(item)
            return item

        sizes = arguments_that_are_sizes(op)
        given = dict(zip(sizes, args, strict=False)) | dict(kwargs)
        if "include_last_offset" in given:
            # A last offset of zero leaves indices outside every bag, and eager then writes past its result.
            given["include_last_offset"] = False
        return _Call(op, {name: plain(item, name, sizes[name]) for name, item in given.items()})

    def run(self) -> None:
        gpus: set[torch.device] = set()

        def real(item: Any) -> Any:
            if isinstance(item, _Operand):
                return torch.full(item.shape, item.fill, dtype=item.dtype, device=real(item.device))
            if isinstance(item, torch.device) and item.type == "cuda":
                torch.cuda.set_device(item)
                gpus.add(item)
            return list(map(real, item)) if isinstance(item, list) else item

        values = {name: real(item) for name, item in self.arguments.items()}
        with torch.random.fork_rng(gpus, enabled=call_kinds.draws_random(self.op)):
            _Heard.apply(lambda: self.op(**values))


def _is_usual(tensors: list[torch.Tensor]) -> bool:
    """Whether a GPU takes the call if a CPU does. Asking there would load a kernel, or even compile one."""
    floats = {x.dtype for x in tensors if x.is_floating_point()}
    return len(floats) == 1 and floats.pop() in _USUAL_FLOATS and not torch.are_deterministic_algorithms_enabled()


def _trials(op: OpOverload, args: Any, kwargs: Any, tensors: list[torch.Tensor], large: bool) -> Iterator[_Call]:
    # No index is valid in an empty tensor, and only a CPU recovers from a bad one.
    device = _CPU if any(hint(x.numel()) == 0 for x in tensors) else None
    if any(x.is_cuda for x in tensors) and _is_usual(tensors):
        yield from (_Call.of(op, args, kwargs, limit, _CPU) for limit in LIMITS)
    yield from (_Call.of(op, args, kwargs, limit, device) for limit in LIMITS)
    if not large:
        yield _Call.of(op, args, kwargs, math.inf, device)


def refusal(op: OpOverload, args: Any, kwargs: Any, results: Any = ()) -> Exception | None:
    """Eager's error, if it refuses these traced arguments. `results` are the traced results, where they are known."""
    # A view has no kernel, and torch chooses one of a library's only for a call that it takes.
    if op.is_view or op.__name__.startswith(("cudnn", "miopen", *_RAGGED)):
        return None
    leaves = internals.tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if not all(x.layout == torch.strided and not x.is_nested and (x.is_cpu or x.is_cuda) for x in tensors):
        return None
    # A trial would draw from the user's generator.
    if any(isinstance(leaf, torch.Generator) for leaf in leaves):
        return None
    mode = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    key = repr((_Call.of(op, args, kwargs, LIMITS[0]), mode, torch.get_default_dtype()))
    every = [*tensors, *(leaf for leaf in internals.tree_leaves(results) if isinstance(leaf, torch.Tensor))]
    large = any(hint(x.numel(), math.inf) > MOST_ELEMENTS for x in every)
    if key in _accepted or (large and key in _undecided):
        return None
    # Nothing can be cut from `arange`.
    if large and not tensors and not any(arguments_that_are_sizes(op).values()):
        return None
    errors = []
    for trial in _trials(op, args, kwargs, tensors, large):
        if (error := error_of(trial.run)) is None:
            _accepted.add(key)
            return None
        errors.append(error)
    # An error that changes with the sizes may come from having cut them.
    if isinstance(errors[-1], torch.OutOfMemoryError) or (large and str(errors[-1]) != str(errors[-2])):
        _undecided.add(key)
        return None
    return errors[-1]


def is_refused(node: Node) -> bool:
    args, kwargs = map_arg((node.args, node.kwargs), lambda operand: operand.meta.get("val"))
    return isinstance(node.target, OpOverload) and bool(refusal(node.target, args, kwargs, node.meta["val"]))
