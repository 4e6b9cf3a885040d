"""Calls a user's function again and again from the same state, and judges its results, for `compare`."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from braze.frontend.compat import internals

# Each list is judged as one.
Results = list[list[torch.Tensor]]

UNSTEADY = "so the function keeps state that compare cannot put back, such as a growing cache. Make that anew inside it"
BACKWARD = "compare runs the backward pass itself, so give it a function that does not, and that steps no optimizer"
HISTORY = "the function uses a tensor whose autograd history was made outside it. Detach it, or pass it as an argument"
REENTRANT = "compare takes gradients by torch.autograd.grad, so a checkpoint needs use_reentrant=False"
# By whether it runs on a GPU, how far apart two calls in eager may be. Atomic sums there round in any order.
NOISE = {False: 1e-5, True: 2e-2}
# A result is only rounding if a few ulps of noise in the inputs move it by this share in any of so many calls.
CANCELLED, NOISY_CALLS = 0.1, 3


def tensors_in(tree: Any) -> Iterator[torch.Tensor]:
    for leaf in internals.tree_leaves(tree):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            yield from tensors_in([getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)])


def _history(outputs: Sequence[torch.Tensor]) -> set[Any]:
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return seen


def _cut_off(x: torch.Tensor) -> torch.Tensor:
    """From the graph that made it, which only one backward pass could go through."""
    return x if x.is_leaf else x.detach().requires_grad_()


def _can_hold(x: torch.Tensor) -> bool:
    """Not a lazy tensor, nor one that lives only inside a trace or a transform such as `vmap`."""
    is_plain = type(x) in (torch.Tensor, torch.nn.Parameter) and torch.func.debug_unwrap(x) is x
    return is_plain and x.layout == torch.strided and not (x.is_nested or x.is_meta)


class _Uses(TorchFunctionMode):
    """Tells `found` of each tensor that comes from outside a call, before the op that first uses it."""

    def __init__(self, found: Callable[[Iterable[torch.Tensor]], None]) -> None:
        super().__init__()
        self._found = found
        self.made, self.outside = WeakTensorKeyDictionary(), set[torch.Tensor]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Even in eager, Dynamo traces ops such as `cond`.
        if torch.compiler.is_compiling():
            return func(*args, **kwargs or {})
        if func in (torch.Tensor.backward, torch.autograd.backward):
            raise ValueError(BACKWARD)
        given = list(tensors_in((args, kwargs)))
        # A lazy module's tensors have no values until this call gives them some.
        self.made.update((x, None) for x in given if torch.nn.parameter.is_lazy(x))
        fresh = [x for x in given if x not in self.made and x not in self.outside]
        self.outside.update(fresh)
        self._found(fresh)
        result = func(*args, **kwargs or {})
        if func != torch.Tensor.grad.__get__:  # type: ignore[union-attr]
            self.made.update((x, None) for x in tensors_in(result) if x not in self.outside)
        return result


class RepeatedCalls:
    """Calls of a function on one set of arguments, each with a backward pass if it has one."""

    def __init__(self, function: Callable[..., Any], *given: Any) -> None:
        has_history = not all(x.is_leaf for x in tensors_in(given))
        self._given = internals.tree_map_only(torch.Tensor, _cut_off, given) if has_history else given
        self._leaves: list[torch.Tensor] = []
        self._upstream: list[torch.Tensor] = []
        self._held: dict[torch.Tensor, torch.Tensor] = {}
        self._written: list[torch.Tensor] | None = None
        # A part that is compiled already may use these unseen.
        owners = [getattr(function, "__self__", function), *internals.tree_leaves(given)]
        self._hold(x for owner in owners if isinstance(owner, torch.nn.Module) for x in owner.buffers())
        self._hold(tensors_in(self._given))

    def _hold(self, tensors: Iterable[torch.Tensor]) -> None:
        """On the CPU, since a GPU may have no room for a second copy of the weights."""
        for x in tensors:
            if x not in self._held and _can_hold(x):
                self._held[x] = x.detach().to("cpu", copy=True)

    def _outputs(self, function: Callable[..., Any]) -> list[torch.Tensor]:
        return list(tensors_in(function(*self._given[0], **self._given[1])))

    def _watched(self, function: Callable[..., Any]) -> tuple[_Uses, list[torch.Tensor]]:
        with _Uses(self._hold) as uses:
            roots = [x for x in self._outputs(function) if x.grad_fn is not None]
        self.restore()
        return uses, roots

    def find_state(self, function: Callable[..., Any]) -> None:
        """Hold each tensor that it uses, and find its leaves. Raises if one call hands a tensor to the next."""
        # The first may set things up that then stay as they are.
        self._watched(function)
        before = self._watched(function)[0]
        uses, roots = self._watched(function)
        if any(x in before.made for x in uses.outside):
            raise ValueError(f"each call uses a tensor that the one before made, {UNSTEADY}")
        nodes = _history(roots)
        if any(x.grad_fn in nodes for x in uses.outside & before.outside):
            raise ValueError(HISTORY)
        self._leaves = list({node.variable for node in nodes if hasattr(node, "variable")})
        # Ones would give a softmax no gradient.
        self._upstream = list(map(torch.randn_like, roots))

    def first(self, function: Callable[..., Any]) -> Results:
        """From the same seed each time."""
        torch.manual_seed(0)
        outputs, gradients = self.run(function)
        self._written = self._changed() if self._written is None else self._written
        # A gradient that is zero but for rounding, as of a bias before a norm, has no relative error of its own.
        groups = [*([x] for x in (*outputs, *self._written)), gradients]
        return [[x.detach().clone() for x in group] for group in groups if group]

    def reference(self, function: Callable[..., Any]) -> Results:
        """Its results, with an empty list for each that cancels to zero, and so has no relative error."""
        want = self.first(function)
        self.restore()
        on_gpu = any(x.is_cuda for x in (*self._held, *tensors_in(want)))
        if (error := largest_error(self.first(function), want)) > NOISE[on_gpu]:
            raise ValueError(f"two calls in eager differ by {error:.1e}, {UNSTEADY}")
        for _ in range(NOISY_CALLS):
            self.restore()
            for x in self._held:
                if x.dtype in (torch.float32, torch.float64) and x.is_contiguous() and not x.is_inference():
                    x.data.mul_(1 + torch.finfo(x.dtype).eps * torch.randn_like(x))
            # Whole numbers may be held as floats, and then the function may refuse these.
            with contextlib.suppress(RuntimeError, ValueError):
                pairs = zip(self.first(function), want, strict=True)
                want = [[] if own and _cancels(moved, own) else own for moved, own in pairs]
        return want

    def _changed(self) -> list[torch.Tensor]:
        return [x for x, old in self._held.items() if x.shape != old.shape or not _same(x, old.to(x.device)).all()]

    def restore(self) -> None:
        # A second view of some memory may have been held after a write through the first.
        for x, old in reversed(self._held.items()):
            if x.shape != old.shape:
                raise ValueError(f"a call changes the shape of a tensor that outlives it, {UNSTEADY}")
            if not _same(x, old.to(x.device)).all():
                x.data.copy_(old)

    def run(self, function: Callable[..., Any]) -> tuple[list[torch.Tensor], Sequence[torch.Tensor]]:
        """The outputs, and the gradients."""
        outputs = self._outputs(function)
        if not self._leaves:
            return outputs, ()
        roots = [x for x in outputs if x.grad_fn is not None]
        try:
            return outputs, torch.autograd.grad(roots, self._leaves, self._upstream, materialize_grads=True)
        except RuntimeError as error:
            for words, message in (("a second time", BACKWARD), ("use_reentrant", REENTRANT)):
                if words in str(error):
                    raise ValueError(message) from error
            raise


def _same(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (x == y) | ((x != x) & (y != y))


def _error(group: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor]) -> float:
    gap = size = 0.0
    for got, want in zip(group, wanted, strict=True):
        if got.shape != want.shape:
            return math.inf
        wide = torch.complex128 if want.is_complex() else torch.float64
        got, want = got.to_dense().to(wide), want.to_dense().to(wide)
        gap = math.hypot(gap, (got - want).masked_fill(_same(got, want), 0).nan_to_num(math.inf).norm())
        size = math.hypot(size, want.nan_to_num(0, 0, 0).norm())
    return gap / max(size, 1e-30)


def _cancels(moved: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor]) -> bool:
    return all(x.is_floating_point() for x in wanted) and CANCELLED < _error(moved, wanted) < math.inf


def largest_error(got: Results, want: Results) -> float:
    """NaN if there is nothing to judge."""
    if len(got) != len(want):
        return math.inf
    return max((_error(group, own) for group, own in zip(got, want, strict=True) if own), default=math.nan)
