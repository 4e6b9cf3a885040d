"""What a report says of one graph."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from braze.dialects.graph import Location, Module, Op, walk
from braze.dialects.ops.host import type_of
from braze.dialects.types import TensorType
from braze.frontend.report.compiles import Compile
from braze.runtime.devices.interface import CompiledKernel
from braze.runtime.executor import Executor
from braze.runtime.kernels.timing import Timing

MOST_SHAPES = 8


def kind_and_name(step: Op) -> tuple[str, str]:
    """Of a launch or a call of the host program."""
    if step.name == "host.launch":
        return "kernel", step.attrs["kernel"]
    return step.attrs["kind"], step.attrs["target"].removeprefix("object.").removesuffix(".default")


def places_inside(step: Op, module: Module) -> list[Location]:
    """Those of a kernel's ops."""
    return [op.loc for op in walk(module.kernels[step.attrs["kernel"]].ops)] if step.name == "host.launch" else []


def _tally(names: Sequence[str]) -> str:
    counts = Counter(name.removesuffix(".default") for name in names)
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts.items())


@dataclass(frozen=True)
class GraphReport:
    """`kind` is "inference", "forward", "backward", or "body". `compile` is Dynamo's, which made the graph."""

    kind: str
    executor: Executor
    compile: Compile | None = None

    @property
    def shapes(self) -> list[str]:
        """Of the tensors that it takes, such as "f32[8, s0]"."""
        types = (type for type in map(type_of, self.executor.module.main.args) if isinstance(type, TensorType))
        return [f"{type.dtype}[{', '.join(map(str, type.shape))}]" for type in types]

    @property
    def kernels(self) -> list[CompiledKernel]:
        return self.executor.kernels

    @property
    def launches(self) -> int:
        return self.executor.launches

    @property
    def library_calls(self) -> list[str]:
        return self.executor.library_calls

    @property
    def fallbacks(self) -> list[str]:
        return self.executor.fallbacks

    @property
    def refused(self) -> list[str]:
        return self.executor.refused

    @property
    def products(self) -> list[str]:
        return self.executor.products

    @property
    def not_invariant(self) -> list[str]:
        return list(self.executor.module.attrs.get("braze.not_invariant", ()))

    @property
    def buffers(self) -> int:
        return self.executor.buffers

    @property
    def peak_bytes(self) -> int:
        return self.executor.peak_bytes

    @property
    def peak_bytes_without_reuse(self) -> int:
        return self.executor.peak_bytes_without_reuse

    @property
    def streams(self) -> int:
        return self.executor.streams

    @property
    def not_replayed(self) -> str | None:
        return self.executor.not_replayed

    @property
    def stages(self) -> dict[str, str]:
        return self.executor.stages

    @property
    def timings(self) -> dict[str, Timing]:
        return self.executor.timings

    def row(self) -> dict[str, int]:
        return {
            "kernels": len(self.kernels),
            "launches": self.launches,
            "library calls": len(self.library_calls),
            "fallbacks": len(self.fallbacks),
            "buffers": self.buffers,
            "peak bytes": self.peak_bytes,
            "without reuse": self.peak_bytes_without_reuse,
            "streams": self.streams,
        }

    def details(self) -> list[str]:
        lists = {
            "kernels": [kernel.name for kernel in self.kernels],
            "library calls": self.library_calls,
            "fallbacks": self.fallbacks,
        }
        lines = self.origin() + [f"{title}: {_tally(names)}" for title, names in lists.items() if names]
        lines += [f"{name}: {us:,.1f} us, floor {floor:,.1f} us" for name, (us, floor) in self.timings.items()]
        return lines + self.remarks()

    def origin(self) -> list[str]:
        """Which function it is of, for what inputs, and why it had to be compiled."""
        compile, kinds = self.compile, list(dict.fromkeys(shapes := self.shapes))
        lines = [f"function: {compile}"] if compile else []
        shown = _tally([shape for shape in shapes if shape in kinds[:MOST_SHAPES]])
        lines += [f"inputs: {shown}" + ", ..." * (len(kinds) > MOST_SHAPES)] if shapes else []
        if compile and self.kind in ("inference", "forward"):
            lines += [f"compiled again: {compile.recompiled}"] if compile.recompiled else []
            lines += [f"cache: {compile.cache}"] if compile.cache else []
        return lines

    def remarks(self) -> list[str]:
        """Who computes each matrix product, what Braze did not do, and why."""
        counts = Counter(self.products).items()
        lines = [f"{f'{count} products' if count > 1 else 'product'}: {choice}" for choice, count in counts]
        lines += [f"not replayed: {self.not_replayed}"] if self.not_replayed else []
        if self.not_replayed and self.executor.bursts:
            lines.append(f"bursts of its steps that are replayed apart: {self.executor.bursts}")
        lines += [f"not batch-invariant: {doubt}" for doubt in self.not_invariant]
        if any(name.startswith("flex_attention") for name in self.fallbacks):
            lines.append("flex_attention ran unfused: as in eager, it stores every score and reads no lists of blocks")
        return lines + [f"not fused: {reason}" for reason in dict.fromkeys(self.refused)]
