"""Runs the passes that make a fused module a host program, as the options ask."""

from braze.dialects.graph import Module
from braze.dialects.mlir import text
from braze.dialects.ops.host import is_bufferized
from braze.passes import pipeline
from braze.passes.host import AssignStreams, MarkBursts
from braze.passes.host.checker import Meaning
from braze.runtime.options import Options


def apply_options(module: Module, options: Options) -> None:
    if options.products != "auto":
        module.attrs["braze.products"] = options.products
    if options.batch_invariant:
        module.attrs["braze.batch_invariant"] = True


def _require_invariance(module: Module, options: Options) -> None:
    if options.batch_invariant and "braze.not_invariant" not in module.attrs:
        raise ValueError("the option 'batch_invariant' needs a program that has not been fused without it")
    if options.strict and (doubts := module.attrs.get("braze.not_invariant")):
        raise NotImplementedError("Braze is strict, and these may depend on the batch:\n  " + "\n  ".join(doubts))


def run_host_passes(module: Module, options: Options, stages: dict[str, str] | None) -> None:
    """`stages` gets the text after each of them, and after each pass on the kernels."""
    _require_invariance(module, options)
    checked = options.simulate is not None or options.verify
    meaning = Meaning(module) if checked and not is_bufferized(module.main) else None
    most = AssignStreams.streams if options.streams == "auto" else options.streams
    streams = AssignStreams(most if options.replay else 1, replayed=options.replay is True)
    bursts = MarkBursts("auto" if options.replay == "auto" else "always" if options.replay else "never")
    chosen = {step.name: step for step in (streams, bursts)}
    host = [chosen.get(step.name, step) for step in pipeline.HOST]
    pipeline.run_levels(module, [host], stages=stages)
    if meaning:
        meaning.check(module)
    if stages is not None:
        # On a copy: the kernels that run are specialised for each signature.
        pipeline.run_levels(text.parse(stages[pipeline.HOST[-1].name]), [pipeline.KERNELS], stages=stages)
