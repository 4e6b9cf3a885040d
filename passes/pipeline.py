"""The passes, in order. Each leaves alone what is already past it, so the whole pipeline resumes from any stage."""

from collections.abc import Iterable, Sequence

from braze.dialects.graph import IRError, Module
from braze.dialects.mlir import text
from braze.dialects.mlir.writer import Writer
from braze.passes import clock
from braze.passes.base import Pass
from braze.passes.blame import blame
from braze.passes.fusion import FuseElementwise, FuseIndependent, FuseReductions
from braze.passes.fusion.few_rows import FuseFewRows
from braze.passes.fusion.library import CallLargeProducts, LowerToLibrary
from braze.passes.fusion.library_products import FoldBias, JoinProducts
from braze.passes.fusion.sweeps import JoinSweeps
from braze.passes.host import AssignStreams, Bufferize, MarkBursts, OrderLaunches, OverlapLaunches, ReuseBuffers
from braze.passes.lower.llvm import LowerToLLVM
from braze.passes.lower.ttir import LowerToTTIR
from braze.passes.masks import BoundMasks
from braze.passes.schedule.steps import STEPS, Schedule
from braze.passes.tensor.channels_last import ChannelsLast
from braze.passes.tensor.fold_batches import FoldBatches
from braze.passes.tensor.follow_products import FollowProducts
from braze.passes.tensor.invariance import FixOrder
from braze.passes.tensor.pad_products import PadProducts
from braze.passes.tensor.print_facts import PrintFacts

FUSION: tuple[Pass, ...] = (
    FixOrder(),
    FoldBatches(),
    FoldBias(),
    JoinProducts(),
    FollowProducts(),
    CallLargeProducts(),
    ChannelsLast(),
    PadProducts(),
    BoundMasks(),
    FuseFewRows(),
    FuseElementwise(),
    FuseReductions(),
    LowerToLibrary(),
    JoinSweeps(),
    FuseIndependent(),
)
HOST: tuple[Pass, ...] = (
    OrderLaunches(),
    Bufferize(),
    AssignStreams(),
    ReuseBuffers(),
    OverlapLaunches(),
    MarkBursts(),
)
# The executor does their work for each signature of inputs, in `variants.py`.
KERNELS: tuple[Pass, ...] = (Schedule(), LowerToLLVM(), LowerToTTIR())

LEVELS = (FUSION, HOST, KERNELS)

# The phase of a compile that only a report or a dump has.
SHOWING = "keeping the stages"


def default_pipeline() -> list[Pass]:
    return [step for level in LEVELS for step in level]


PASSES: dict[str, type[Pass]] = {step.name: type(step) for step in (*default_pipeline(), *STEPS, PrintFacts())}


def run_levels(module: Module, levels: Iterable[Sequence[Pass]], stages: dict[str, str] | None = None) -> None:
    """Run the passes, and verify through MLIR after each level. `stages` receives the text after each pass."""
    shown: dict[str, str] = {}
    for level in levels:
        for step in level:
            try:
                # Kernels come this way only to be shown.
                with clock.phase(SHOWING if level is KERNELS else f"--{step.name}"):
                    step.run(module)
                if stages is not None:
                    with clock.phase(SHOWING):
                        # Most passes change nothing, and MLIR takes far longer than the writer.
                        if (written := Writer().module(module)) not in shown:
                            shown = {written: text.format(module)}
                        stages[step.name] = shown[written]
                elif step is level[-1]:
                    text.to_mlir(module)
            except Exception as error:
                unverified = stages is None and step is level[-1] and isinstance(error, IRError)
                blame(error, f"pass --{step.name}" + " or one before it" * unverified)
                raise
