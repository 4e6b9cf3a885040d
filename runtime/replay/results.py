"""Brings a library's results into buffers that were allocated before the call, as a graph needs them.

Most ops have no `out=` form that really writes there. But some ask the dispatcher for their results' memory, and are
then handed the buffers. Any other result is copied. This is done during the capture, and costs a replay's host nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch

from braze.dialects.ops.callees import callee
from braze.runtime.compat import torch_adapter
from braze.runtime.signatures.layouts import Layout, span

# One for each result, or `None` for a result that may lie anywhere.
Buffers = Sequence[torch.Tensor | None]


def _takes_buffers(name: str) -> bool:
    return callee(name).takes_buffers


def _call_with(op: Any, buffers: list[torch.Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Each request gets the first unused buffer of its size. It may be for scratch, so the results must be checked."""
    if not (buffers and _takes_buffers(str(op))):
        return op(*args, **kwargs)

    def supply(wanted: torch.Tensor) -> torch.Tensor | None:
        for at, buffer in enumerate(buffers):
            if buffer.dtype is wanted.dtype and span(buffer) == span(wanted):
                return torch_adapter.reinterpret(buffers.pop(at), tuple(wanted.shape), wanted.stride(), 0)
        return None

    return torch_adapter.Supplied(buffers[0].device, supply, _takes_buffers).call(op, args, kwargs)


def fill(op: Any, buffers: Buffers, /, *args: Any, **kwargs: Any) -> list[Any]:
    """Call the op, and return its results with the buffers in their places."""
    given = [buffer for buffer in buffers if buffer is not None]
    results = torch_adapter.leaves(_call_with(op, given.copy(), args, kwargs))
    taken, copies = {buffer.untyped_storage().data_ptr() for buffer in given}, []
    for at, (result, buffer) in enumerate(zip(results, buffers, strict=True)):
        if buffer is not None:
            layout = Layout(tuple(buffer.shape), buffer.stride(), buffer.dtype, buffer.device)
            if difference := layout.difference(result):
                raise RuntimeError(f"result {at} of {op} {difference}, against what its meta function says")
            if result.data_ptr() == buffer.data_ptr() and layout.addresses_like(result):
                results[at] = buffer
                continue
        # A result that lies in a buffer, and not as it should, moves out before anything is written there.
        if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() in taken:
            results[at] = result = result.clone()
        if buffer is not None:
            results[at] = buffer
            copies.append((buffer, result))
    for buffer, result in copies:
        buffer.copy_(result)
    return results


def replace(op: Any, buffers: Buffers, /, *args: Any, **kwargs: Any) -> list[Any]:
    """The ordinary call. The buffers give up their memory first, or the results would take as much again."""
    for buffer in buffers:
        if buffer is not None:
            buffer.set_()  # type: ignore[call-overload]
    return torch_adapter.leaves(op(*args, **kwargs))
