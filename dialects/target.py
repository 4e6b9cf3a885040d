"""What the passes know about the machine that a kernel will run on."""

import abc
import re
from dataclasses import dataclass
from typing import ClassVar

from braze.dialects.types import DType

# Multiprocessors of the usual card of each generation, for plans made without the card at hand.
USUAL_PROCESSORS = {80: 108, 86: 84, 89: 128, 90: 132, 100: 148, 120: 170}
# What the programs on one multiprocessor share.
SHARED_KIB = {80: 162, 86: 98, 90: 226, 100: 226}
# The bytes of a vector register in each kind of CPU.
CPU_VECTORS = {"avx2": 32, "avx512": 64, "neon": 16, "generic": 16}


@dataclass(frozen=True)
class Target(abc.ABC):
    """Only the ratios of the rates steer a choice."""

    arch: str
    processors: int

    cache_bytes: ClassVar[int]
    # The cache that all processors share.
    shared_cache_bytes = 32 << 20
    memory_bytes_per_us: ClassVar[float]
    cache_bytes_per_us: ClassVar[float]
    operations_per_us: ClassVar[float]
    # What one trip of a loop waits for memory, when nothing else hides it.
    trip_us: ClassVar[float]
    # Whether a vector must start at a multiple of its size.
    aligns_vectors: ClassVar[bool]
    launch_us = 2.0
    # The least that memory moves.
    sector_bytes = 32

    @staticmethod
    def named(arch: str, processors: int | None = None) -> "Target":
        if arch in CPU_VECTORS:
            return Cpu(arch, processors or Cpu.processors)
        if not re.fullmatch(r"sm_\d{2,3}", arch):
            expected = f"a GPU architecture such as sm_90, or one of {', '.join(CPU_VECTORS)}"
            raise ValueError(f"unknown target '{arch}': expected {expected}")
        return Gpu(arch, processors or USUAL_PROCESSORS.get(int(arch[3:]), Gpu.processors))

    @abc.abstractmethod
    def product_rate(self, dtype: DType, tf32: bool) -> float:
        """Multiply-adds in a microsecond, as torch's library does them in a large matrix product."""

    @property
    @abc.abstractmethod
    def vector_bytes(self) -> int: ...

    @property
    @abc.abstractmethod
    def warp_size(self) -> int:
        """The lanes that one instruction serves."""


@dataclass(frozen=True)
class Gpu(Target):
    """An NVIDIA GPU, with the rates of an H100."""

    arch: str = "sm_90"
    processors: int = 132

    cache_bytes = 32 << 20
    memory_bytes_per_us = 3.0e6
    cache_bytes_per_us = 8.0e6
    operations_per_us = 25.0e6
    trip_us = 0.3
    aligns_vectors = True

    def product_rate(self, dtype: DType, tf32: bool) -> float:
        return 1.6e8 if tf32 else {8: 6.0e8, 16: 3.5e8}.get(dtype.bits, 2.4e7)

    @property
    def capability(self) -> int:
        return int(self.arch[3:])

    @property
    def shared_bytes(self) -> int:
        return SHARED_KIB.get(self.capability, min(SHARED_KIB.values())) << 10

    @property
    def converts_fp8(self) -> bool:
        """Whether instructions convert to and from the 8-bit floats."""
        return self.capability >= 89

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start before the one ahead of it ends."""
        return self.capability >= 90

    @property
    def vector_bytes(self) -> int:
        return 16

    @property
    def warp_size(self) -> int:
        return 32


@dataclass(frozen=True)
class Cpu(Target):
    """A CPU. Plans are made for a usual number of cores, so that no result depends on how many threads run it."""

    arch: str = "avx2"
    processors: int = 8

    # One core's own cache.
    cache_bytes = 512 << 10
    memory_bytes_per_us = 4.0e4
    cache_bytes_per_us = 8.0e5
    operations_per_us = 4.0e5
    trip_us = 0.0
    aligns_vectors = False

    def product_rate(self, dtype: DType, tf32: bool) -> float:
        return self.operations_per_us * self.vector_bytes / 32 / (2 if dtype is DType.F64 else 1)

    @property
    def vector_bytes(self) -> int:
        return CPU_VECTORS[self.arch]

    @property
    def warp_size(self) -> int:
        return self.vector_bytes // 4
