"""Times several schedules of a kernel at its first launch, and remembers the winner on disk.

The trials read the real arguments, since made-up indices could be out of range. They write to spare buffers, so a
kernel that works in place or adds atomically changes nothing until the winner runs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

import torch

from braze.dialects.lowered import ALIGNMENT
from braze.runtime.cache import Cache, digest
from braze.runtime.device import Call, Device, Launcher

REPEATS = 10
# The default schedule keeps its place unless another beats it by more than the timings' noise.
MARGIN = 0.98


@runtime_checkable
class Timer(Device, Protocol):
    """A device whose timings mean something."""

    device: torch.device
    is_capturing: Callable[[], bool]

    def time_us(self, run: Callable[[], None], repeats: int) -> float: ...


def launcher(
    device: Timer,
    default: Call,
    count: int,
    candidates: Callable[[Sequence[int]], dict[int, Call]],
    adopt: Callable[[Call], None],
    cache: Cache,
) -> Launcher:
    """`candidates` compiles those at the given positions below `count`, and returns the ones that fit."""
    # Sizes within a factor of two share a winner.
    scale = [kind.bit_length() for kind in default.operands if isinstance(kind, int)]
    key = digest(
        "winner", [(kernel.ttir, kernel.warps) for kernel, _ in default.launches], scale, count, device.capability
    )

    def settle(winner: int) -> Launcher:
        call = candidates([winner]).get(winner, default) if winner >= 0 else default
        adopt(call)
        return device.launcher(call)

    if (stored := cache.get(key)) is not None:
        return settle(int(stored))
    chosen: Launcher | None = None

    def launch(*operands: int | float) -> None:
        nonlocal chosen
        if chosen is None:
            if device.is_capturing():
                return device.launcher(default)(*operands)
            winner = _fastest(device, {-1: default, **candidates(range(count))}, operands)
            cache.put(key, str(winner).encode())
            chosen = settle(winner)
        return chosen(*operands)

    return launch


def _fastest(device: Timer, calls: dict[int, Call], operands: Sequence[int | float]) -> int:
    trial, spares = list(operands), []
    for at in range(len(trial) - calls[-1].results, len(trial)):
        size = calls[-1].operands[at]
        assert isinstance(size, int)
        spares.append(torch.zeros(size + ALIGNMENT, dtype=torch.uint8, device=device.device))
        trial[at] = spares[-1].data_ptr() + int(operands[at]) % ALIGNMENT
    times = {
        at: device.time_us(functools.partial(device.launcher(call), *trial), REPEATS) for at, call in calls.items()
    }
    times[-1] *= MARGIN
    return min(times, key=times.__getitem__)
