"""The passes, in order. Each leaves alone what is already past it, so the whole pipeline resumes from any stage."""

from collections.abc import Iterable

from braze.dialects import text
from braze.dialects.graph import Module
from braze.passes.base import Pass
from braze.passes.channels_last import ChannelsLast
from braze.passes.fusion import FuseElementwise, FuseIndependent, FuseReductions
from braze.passes.host import AssignStreams, Bufferize, OrderLaunches, ReuseBuffers
from braze.passes.llvm import LowerToLLVM
from braze.passes.pad_products import PadProducts
from braze.passes.print_facts import PrintFacts
from braze.passes.schedule import Schedule
from braze.passes.ttir import LowerToTTIR

FUSION: tuple[Pass, ...] = (ChannelsLast(), PadProducts(), FuseElementwise(), FuseReductions(), FuseIndependent())
HOST: tuple[Pass, ...] = (OrderLaunches(), Bufferize(), AssignStreams(), ReuseBuffers())
# The executor does these for each signature of inputs, through `variants.py`.
KERNELS: tuple[Pass, ...] = (Schedule(), LowerToLLVM(), LowerToTTIR())

LEVELS = (FUSION, HOST, KERNELS)


def default_pipeline() -> list[Pass]:
    return [step for level in LEVELS for step in level]


PASSES: dict[str, type[Pass]] = {step.name: type(step) for step in (*default_pipeline(), PrintFacts())}


def run_levels(
    module: Module, levels: Iterable[Iterable[Pass]], verify_each: bool = False, stages: dict[str, str] | None = None
) -> None:
    """Run the passes, and verify through MLIR after each level. `stages` receives the text after each pass."""
    for level in levels:
        verified = True
        for step in level:
            try:
                step.run(module)
                if stages is not None:
                    stages[step.name] = text.format(module)
                elif verify_each:
                    text.to_mlir(module)
            except Exception as error:
                error.add_note(f"in Braze's pass --{step.name}")
                raise
            verified = verify_each or stages is not None
        if not verified:
            text.to_mlir(module)
