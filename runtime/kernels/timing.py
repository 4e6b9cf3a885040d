"""Times one call of a kernel, apart from its program.

A trial reads the real arguments, since made-up indices could be out of range. It writes to spare buffers, so a kernel
that works in place or adds atomically changes nothing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from braze.dialects.mlir.lowered import ALIGNMENT
from braze.runtime.devices.interface import Call, Launcher
from braze.runtime.kernels.floors import Load, Timer, floor_us

REPEATS = 10


class Timing(NamedTuple):
    """`floor_us` is the least that the kernel's bytes and its arithmetic need."""

    us: float
    floor_us: float


def trials_us(device: Timer, calls: Sequence[Call], operands: Sequence[int | float]) -> list[float]:
    """The time of each of several schedules of one kernel."""
    trial, spares = list(operands), []
    for at in range(len(trial) - calls[0].results, len(trial)):
        size = calls[0].operands[at]
        assert isinstance(size, int)
        spares.append(torch.zeros(size + ALIGNMENT, dtype=torch.uint8, device=device.device))
        trial[at] = spares[-1].data_ptr() + int(operands[at]) % ALIGNMENT
    return [device.time_us(functools.partial(device.launcher(call), *trial), REPEATS) for call in calls]


def launcher(device: Timer, call: Call, load: Load, record: Callable[[Timing], None]) -> Launcher:
    """One that also times the call at its first use."""
    launch, pending = device.launcher(call), True

    def time_and_launch(*operands: int | float) -> None:
        nonlocal pending
        if pending and not device.is_capturing():
            pending = False
            (us,) = trials_us(device, [call], operands)
            # A GPU's trials start from a cold cache.
            record(Timing(us, floor_us(device, load, warm=device.device.type == "cpu")))
        launch(*operands)

    return time_and_launch
