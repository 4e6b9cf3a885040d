"""The op `braze::recur`, a linear recurrence along the first dimension, with its gradient."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from braze.frontend.compat.internals import below_autograd, size_hint

torch.library.define("braze::recur", "(Tensor added, Tensor decay, bool reverse, bool ordered) -> Tensor")
recur = torch.ops.braze.recur.default


def shifted(x: Tensor, steps: int) -> Tensor:
    """Moved along the first dimension, with zeros moving in."""
    return F.pad(x, [0, 0] * (x.dim() - 1) + [steps, -steps])


def order_of(x: Tensor) -> list[int]:
    """Its dimensions, from the outermost in memory."""
    return sorted(range(x.dim()), key=lambda dim: -size_hint(x.stride()[dim]))


def laid_out(x: Tensor, order: list[int]) -> Tensor:
    """A copy, with its dimensions in that order in memory."""
    copy = x.permute(order).clone(memory_format=torch.contiguous_format)
    return copy.permute([order.index(dim) for dim in range(len(order))])


@torch.library.impl("braze::recur", "default")
def _recur(added: Tensor, decay: Tensor, reverse: bool, ordered: bool) -> Tensor:
    """`state[t] = decay[t] * state[t - 1] + added[t]`, or with `t + 1` if `reverse`. The first decay is not read.

    Unless it is `ordered`, steps may be joined in any grouping, by products of their decays.
    """
    states, state = torch.empty_like(added), None
    wide = torch.promote_types(added.dtype, torch.float32)
    for at in range(len(added))[:: -1 if reverse else 1]:
        states[at] = state = added[at].to(wide) if state is None else decay[at] * state + added[at]
    return states


@torch.library.register_fake("braze::recur")
def _example(added: Tensor, decay: Tensor, reverse: bool, ordered: bool) -> Tensor:
    return torch.empty_like(added)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, added: Tensor, decay: Tensor, reverse: bool, ordered: bool) -> Tensor:
        with below_autograd():
            states: Tensor = recur(added, decay, reverse, ordered)
        context.save_for_backward(decay, states)
        context.save_for_forward(decay, states)
        context.step, context.ordered = -1 if reverse else 1, ordered
        return states

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (decay, states), step = context.saved_tensors, context.step
        # In the states' layout, which the work on both sides has too.
        carried = recur(laid_out(grads[0], order_of(states)), shifted(decay, -step), step > 0, context.ordered)
        return carried, carried * shifted(states, step), None, None

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> Any:
        (decay, states), step = context.saved_tensors, context.step
        return recur(tangents[0] + tangents[1] * shifted(states, step), decay, step < 0, context.ordered)


torch.library.impl("braze::recur", "Autograd", _Recurrence.apply)
