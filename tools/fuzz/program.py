"""A random program, and the script that checks it. The fuzzer runs the same text that it prints."""

import dataclasses
import functools
import math
import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

HEADER = """\
import torch
import torch.nn.functional as F
from braze.tools.fuzz.check import check
from braze.tools.fuzz.program import Input, Settings
"""
ATTENTION_HEADER = """\
from math import inf, nan
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

outside = torch.compiler.disable(lambda make: make())
"""

Fill = Literal["normal", "ties", "shifted", "special", "positive", "sorted", "outliers"]


def _terse(record: Any) -> str:
    fields = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    given = (f"{field.name}={value!r}" for field, value in fields if value != field.default)
    return f"{type(record).__name__}({', '.join(given)})"


@dataclass(frozen=True, repr=False)
class Input:
    """`order` lists the dimensions from outermost in memory, and `step` and `gap` space out elements and rows.

    Inputs with the same `memory` overlap. It also seeds their values, unless they are those of the memory `like` with
    `jitter` times their own added. Floats are then moved by `shift`, and multiplied by `scale`. The program
    reads a `gathered` input at computed indices.
    """

    memory: int
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    fill: Fill = "normal"
    order: tuple[int, ...] = ()
    step: int = 1
    gap: int = 0
    offset: int = 0
    expanded: tuple[int, ...] = ()
    like: int | None = None
    jitter: float = 0
    shift: float = 0
    scale: float = 1
    gathered: bool = False

    __repr__ = _terse

    def strides(self) -> list[int]:
        strides, stride = [0] * len(self.shape), self.step
        for dim in reversed(self.order or range(len(self.shape))):
            if dim not in self.expanded:
                strides[dim], stride = stride, stride * max(self.shape[dim], 1) + self.gap
        return strides

    def extent(self) -> int:
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides(), strict=True))
        return self.offset + (reach + 1 if math.prod(self.shape) else 0)

    def refilled(self, call: int) -> "Input":
        return dataclasses.replace(
            self, memory=self.memory + call, like=None if self.like is None else self.like + call
        )

    def resized(self, sizes: dict[int, int]) -> "Input":
        return dataclasses.replace(self, shape=tuple(sizes.get(size, size) for size in self.shape))


@dataclass(frozen=True, repr=False)
class Settings:
    """After `calls` with new values comes one for each map in `resizes`. `schedule` has fields of `Constraints`.

    With `warm`, a second process makes the calls again, in that order, from the cache that the first has filled. With
    `attention`, values are judged by `attention/compare.py`, and only the sizes that change are symbolic.
    """

    device: str = "cpu"
    simulate: str | None = None
    skip_triton: bool = False
    products: str = "auto"
    grad: bool = False
    dynamo: bool = False
    calls: int = 1
    resizes: tuple[dict[int, int], ...] = ()
    schedule: dict[str, Any] | None = None
    round_trip: bool = False
    warm: Literal["forwards", "backwards"] | None = None
    attention: bool = False

    __repr__ = _terse


class Statement(NamedTuple):
    """`name` is empty for an update in place."""

    name: str
    code: str

    def __str__(self) -> str:
        return f"{self.name} = {self.code}" if self.name else self.code

    @property
    def uses(self) -> list[str]:
        return re.findall(r"\b[av]\d+\b", self.code)


@dataclass(frozen=True)
class RandomProgram:
    inputs: dict[str, Input]
    statements: tuple[Statement, ...]
    outputs: tuple[str, ...]
    settings: Settings

    def script(self) -> str:
        body = "".join(f"    {statement}\n" for statement in self.statements)
        function = f"def f({', '.join(self.inputs)}):\n{body}    return [{', '.join(self.outputs)}]\n"
        inputs = "".join(f"    {spec},\n" for spec in self.inputs.values())
        call = f"inputs = [\n{inputs}]\ncheck(f, inputs, {self.settings})\n"
        header = HEADER + ATTENTION_HEADER * self.settings.attention
        return f"{header}\ndevice = {self.settings.device!r}\n\n\n{function}\n\n{call}"


def _drawn(fill: Fill, count: int, generator: torch.Generator) -> torch.Tensor:
    values = torch.randn(count, generator=generator, dtype=torch.float64)
    if fill == "outliers" and count:
        # A running maximum or mean starts from the first element.
        values[[0, *torch.randint(count, (2,), generator=generator).tolist()]] *= 100
    return values.abs() if fill == "positive" else values.sort().values if fill == "sorted" else values


# A check runs eager many times on the same inputs.
@functools.lru_cache(maxsize=32)
def _values(spec: Input, count: int) -> torch.Tensor:
    generator, dtype = torch.Generator().manual_seed(spec.memory), spec.dtype
    if dtype == torch.bool:
        return torch.rand(count, generator=generator) < {"ties": 0.02, "shifted": 0.98}.get(spec.fill, 0.5)
    if spec.like is None:
        values = _drawn(spec.fill, count, generator)
    else:
        values = _drawn(spec.fill, count, torch.Generator().manual_seed(spec.like))
        values += spec.jitter * _drawn("normal", count, generator)
    if spec.fill == "ties":
        values = values.round()
    elif not dtype.is_floating_point:
        values = (values * 20).round()
    if spec.fill == "shifted":
        values += 100
    if dtype.is_floating_point:
        values = ((values + spec.shift if spec.shift else values) * spec.scale).to(dtype)
    else:
        values = values.long().to(dtype)
    if spec.fill != "special":
        return values
    special: list[float]
    if dtype.is_floating_point:
        special = [math.nan, math.inf, -math.inf, -math.inf, 0.0, -0.0, 1.0, torch.finfo(dtype).min, 0.5]
    else:
        special = [torch.iinfo(dtype).min, torch.iinfo(dtype).max, 0, 1]
    # A few kinds at a time, or every long row would hold a NaN.
    kinds = torch.tensor(special, dtype=dtype)[torch.randint(len(special), (2,), generator=generator)]
    share = (0.01, 0.1, 0.5, 0.97)[spec.memory % 4]
    chosen = kinds[torch.randint(2, (count,), generator=generator)]
    return torch.where(torch.rand(count, generator=generator) < share, chosen, values)


def make_inputs(specs: list[Input], device: str, grad: bool) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The arguments, and the whole memories that they lie in."""
    memories: dict[int, torch.Tensor] = {}
    for spec in specs:
        if spec.memory not in memories:
            count = max(other.extent() for other in specs if other.memory == spec.memory)
            memories[spec.memory] = _values(spec, count).to(device, copy=True)
    arguments = [memories[spec.memory].as_strided(spec.shape, spec.strides(), spec.offset) for spec in specs]
    if grad:
        arguments = [argument.detach().requires_grad_(argument.is_floating_point()) for argument in arguments]
    return arguments, list(memories.values())
