"""Compiles one program, and compares it with eager."""

import contextlib
import dataclasses
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, Literal
from unittest import mock

import torch

from braze.dialects.mlir import text
from braze.frontend.backend import backend
from braze.frontend.compat import internals
from braze.frontend.report import Report, explain
from braze.passes import pipeline
from braze.passes.blame import is_blamed
from braze.passes.variants import Constraints, Variants
from braze.runtime.cache.disk import Cache
from braze.runtime.devices.simulator.launcher import Simulator
from braze.tools.fuzz import second_process
from braze.tools.fuzz.attention.compare import compare_errors, compare_runs, seeded
from braze.tools.fuzz.compare import (
    Disagreement,
    Function,
    Undefined,
    compare_forms,
    compare_values,
    observe,
    significant_strides,
)
from braze.tools.fuzz.program import Input, Settings, make_inputs
from braze.tools.fuzz.torch_adapter import (
    LoneSelections,
    call_on_fakes,
    flex_gradients_on_a_cpu,
    laid_out_as,
    maybe_mark_dynamic,
    tracing_sizes_from_data,
    without_caches,
)

# A program is "warm" if it passed in a second process too, which found all that it needed in the cache. It is "invalid"
# if eager refuses it, and "untraced" if torch raises an error with ATen in the place of Braze too.
Verdict = Literal["passed", "warm", "invalid", "undefined", "untraced"]


def _as_graph(f: Function, count: int) -> torch.fx.GraphModule:
    # FX needs a function's module, and that of a script has none.
    def program(*arguments: torch.Tensor) -> Any:
        return f(*arguments)

    graph = torch.fx.Graph()
    graph.output(graph.call_function(program, tuple(graph.placeholder(f"a{at}") for at in range(count))))
    return torch.fx.GraphModule(torch.nn.Module(), graph)


def _with_symbolic_lengths(compiled: Function, settings: Settings) -> Function:
    lengths = {size for sizes in settings.resizes for pair in sizes.items() for size in pair}

    def call(*arguments: torch.Tensor) -> Any:
        for argument in arguments:
            maybe_mark_dynamic(argument, [dim for dim, size in enumerate(argument.shape) if size in lengths])
        return compiled(*arguments)

    return call


def _compiled(f: Function, compiler: Callable[..., Any], settings: Settings) -> Function:
    if settings.attention:
        torch.compiler.reset()
        return seeded(_with_symbolic_lengths(torch.compile(f, backend=compiler), settings))
    if settings.dynamo:
        torch.compiler.reset()
        return torch.compile(f, backend=compiler, dynamic=bool(settings.resizes))
    # AOTAutograd traces through a call of the whole function, in much less time.
    compiled: list[Function] = []

    def call(*arguments: torch.Tensor) -> Any:
        compiled[:] = compiled or [compiler(_as_graph(f, len(arguments)), list(arguments))]
        return compiled[0](*arguments)

    return call


@contextlib.contextmanager
def _conditions(settings: Settings) -> Iterator[None]:
    choose, construct = Variants.choose, Simulator.__init__

    def forced(self: Variants, sizes: Any, misaligned: Any, constraints: Constraints | None = None) -> Any:
        wishes = dict(settings.schedule or {})
        # The runtime shrinks a schedule that does not fit the device.
        wishes["shrink"] = wishes.get("shrink", 0) + (constraints.shrink if constraints else 0)
        try:
            return choose(self, sizes, misaligned, Constraints(**wishes))
        except ValueError:
            return choose(self, sizes, misaligned, constraints)

    with contextlib.ExitStack() as stack:
        stack.enter_context(tracing_sizes_from_data())
        if not settings.warm:
            stack.enter_context(without_caches())
        if settings.schedule:
            stack.enter_context(mock.patch.object(Variants, "choose", forced))
        if settings.skip_triton:
            stack.enter_context(mock.patch.object(Simulator, "__init__", lambda self, _: construct(self, None)))
        yield


def _same_text(got: str, want: str, what: str) -> None:
    for ours, theirs in itertools.zip_longest(got.splitlines(), want.splitlines()):
        if ours != theirs:
            raise Disagreement("text", f"{what} changes the line\n{theirs}\nto\n{ours}")


def _check_text(report: Report) -> None:
    """Each stage reads back as it was written, and holds all that the next pass needs."""
    for graph in report.graphs:
        for (name, stage), following in itertools.zip_longest(graph.stages.items(), list(graph.stages)[1:]):
            module = text.parse(stage)
            _same_text(text.format(module), stage, f"reading and writing the stage {name}")
            if following is not None:
                pipeline.PASSES[following]().run(module)
                _same_text(text.format(module), graph.stages[following], f"starting --{following} from text")


def _traced_strides(f: Function, specs: list[Input], settings: Settings) -> list[list[int]]:
    """Torch's tracing does not always predict eager's strides, and a backend has nothing else to go by."""
    fakes = call_on_fakes(f, make_inputs(specs, settings.device, settings.grad)[0])
    reals = f(*make_inputs(specs, settings.device, settings.grad)[0])
    return [significant_strides(laid_out_as(fake, real.shape)) for fake, real in zip(fakes, reals, strict=True)]


def _compare(f: Function, compiler: Callable[..., Any], calls: list[list[Input]], settings: Settings) -> None:
    compiled = _compiled(f, compiler, settings)
    for specs in calls:
        want, got = observe(f, specs, settings), observe(compiled, specs, settings)
        if settings.attention:
            compare_errors(got, f, specs, settings, lambda other: torch.compile(other, backend=compiler, dynamic=False))
            compare_runs(got, observe(compiled, specs, settings), f, specs, settings)
        else:
            compare_values(got, want, f, specs, settings)
        compare_forms(got, want)
        if got.strides != want.strides:
            traced = _traced_strides(f, specs, settings)
            for at, (ours, *theirs) in enumerate(zip(got.strides, want.strides, traced, strict=True)):
                if ours not in theirs:
                    raise Disagreement("strides", f"output {at} has {ours}, and in eager {theirs[0]}")


def _runs(f: Function, specs: list[Input], settings: Settings) -> bool:
    try:
        observe(f, specs, settings)
    except Exception:
        return False
    return True


def _is_untraceable(f: Function, calls: list[list[Input]], settings: Settings, error: Exception) -> bool:
    """Whether the error is torch's refusal of the program. A wrong result never is."""
    if isinstance(error, Disagreement) or is_blamed(getattr(error, "inner_exception", error)):
        return False
    if str(error).startswith("Runtime assertion failed: a size that depends on data must equal"):
        # torch traces such a size as if it were never 1, and so never broadcast.
        with LoneSelections() as watch:
            for specs in calls:
                observe(f, specs, settings)
        if watch.found:
            return True
    aten = internals.aot_autograd(
        fw_compiler=lambda graph, _: internals.boxed(lambda inputs: graph(*inputs)), keep_inference_input_mutations=True
    )
    compiled = _compiled(f, aten, settings)
    return not all(_runs(compiled, specs, settings) for specs in calls)


def _check_calls(f: Function, calls: list[list[Input]], settings: Settings) -> None:
    def braze(graph: Any, arguments: list[Any]) -> Any:
        return backend(graph, arguments, options={"simulate": settings.simulate, "products": settings.products})

    with _conditions(settings), explain() if settings.round_trip else contextlib.nullcontext(Report()) as report:
        _compare(f, braze, calls, settings)
    _check_text(report)


def _check_twice(f: Function, calls: list[list[Input]], settings: Settings) -> Verdict:
    with tempfile.TemporaryDirectory(prefix="braze-fuzz-") as cache, mock.patch.dict(os.environ, BRAZE_CACHE_DIR=cache):
        _check_calls(f, calls, settings)
        entries = Cache.default().entries().keys()
        # Backwards, an entry with symbolic sizes first meets others than it was traced with.
        second_process.call(_check_calls, f, calls if settings.warm == "forwards" else calls[::-1], settings)
        return "warm" if entries and entries == Cache.default().entries().keys() else "passed"


def check(f: Function, inputs: list[Input], settings: Settings) -> Verdict:
    """Raises `Disagreement`, or whatever the compile or the call raised."""
    # Eager's `flex_attention` is compiled too, for a limited number of programs.
    torch.compiler.reset()
    with flex_gradients_on_a_cpu() if settings.device == "cpu" else contextlib.nullcontext():
        return _check(f, inputs, settings)


def _check(f: Function, inputs: list[Input], settings: Settings) -> Verdict:
    if not _runs(f, inputs, settings):
        return "invalid"
    resized = ([spec.resized(sizes) for spec in inputs] for sizes in settings.resizes)
    refilled = ([spec.refilled(call) for spec in inputs] for call in range(1, settings.calls))
    calls = [inputs, *(specs for specs in (*refilled, *resized) if _runs(f, specs, settings))]
    try:
        if settings.warm:
            return _check_twice(f, calls, settings)
        _check_calls(f, calls, settings)
    except Undefined:
        return "undefined"
    except Exception as error:
        with _conditions(dataclasses.replace(settings, warm=None)):
            if _is_untraceable(f, calls, settings, error):
                return "untraced"
        raise
    return "passed"
