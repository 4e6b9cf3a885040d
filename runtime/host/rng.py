"""Where random kernels get their seed and offset: from torch's generators, which they advance."""

import threading

import torch

# One call of Philox, for each thread of cuRAND's layout.
OFFSET_PER_DRAW = 4

# Held while a generator is read and then set.
lock = threading.Lock()


def philox_state(device: torch.device, draws: int) -> tuple[int, int]:
    """A seed and an offset, as signed 64-bit numbers, for this many draws."""
    if device.type != "cuda":
        # The CPU's generator is not Philox, and has no offset. So it draws a seed.
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_()), 0
    # Setting a generator's offset also makes cuDNN's RNNs seed their dropout again. A twin shares all but that mark.
    with lock:
        generator = torch.cuda.default_generators[device.index].graphsafe_get_state()
        seed, offset = generator.initial_seed(), generator.get_offset()
        generator.set_offset(offset + OFFSET_PER_DRAW * draws)
    return seed - (seed >> 63 << 64), offset - (offset >> 63 << 64)


def captured_state(device: torch.device, draws: int) -> tuple[torch.Tensor, int]:
    """Inside a capture the generator's state is on the device, for torch's own kernels only. So one draws a seed."""
    return torch.empty((), dtype=torch.int64, device=device).random_(), 0
