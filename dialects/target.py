"""What the passes know about the machine that a kernel will run on."""

import re
from dataclasses import dataclass

# Multiprocessors of the usual card of each generation, for plans made without the card at hand.
USUAL_PROCESSORS = {80: 108, 86: 84, 89: 128, 90: 132, 100: 148, 120: 170}


@dataclass(frozen=True)
class Target:
    """An NVIDIA GPU. The rates are an H100's; only their ratios steer a choice."""

    arch: str = "sm_90"
    processors: int = 132

    warp_size = 32
    vector_bytes = 16
    cache_bytes = 32 << 20
    launch_us = 2.0
    memory_bytes_per_us = 3.0e6
    cache_bytes_per_us = 8.0e6
    operations_per_us = 25.0e6

    @staticmethod
    def named(arch: str, processors: int | None = None) -> "Target":
        if not re.fullmatch(r"sm_\d{2,3}", arch):
            raise ValueError(f"unknown target '{arch}': expected a GPU architecture such as sm_90")
        return Target(arch, processors or USUAL_PROCESSORS.get(int(arch[3:]), Target.processors))

    @property
    def capability(self) -> int:
        return int(self.arch[3:])
