"""The private names by which a report watches Dynamo compile, and reads torch's profiler."""

import functools
import inspect
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.utils import counters
from torch._guards import TracingContext

from braze.frontend.compat import patches
from braze.runtime.compat import torch_adapter


class Watcher(Protocol):
    def compiling(self, code: types.CodeType, wrapped: Any, number: str) -> Any:
        """A context round the compile of one function. Torch's own modules all share one, and are then `wrapped`."""

    def recompiled(self, reasons: dict[str, str]) -> None:
        """The guard that failed, by the number of each earlier compile of the same code."""

    def reached_limit(self) -> None:
        """Dynamo compiles the function no more."""

    def broke(self, message: str, stack: list[tuple[str, int]], whole: bool) -> None:
        """`whole` says that all of the function is left to eager."""


@functools.cache
def watch_dynamo(watcher: Watcher) -> bool:
    """From now on, the watcher is told of Dynamo's compiles for Braze. Returns whether this release allows that."""
    if not patches.holds(patches.WATCHED):
        return False
    from torch._dynamo import convert_frame, exc, external_utils
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase

    compile_frame, log_break = convert_frame._compile, InstructionTranslatorBase.log_graph_break
    find_reasons = vars(convert_frame)["get_and_maybe_log_recompilation_reasons"]

    wrapper = external_utils.wrap_inline(print).__code__

    def tell(error: Any, whole: bool) -> None:
        stack = getattr(error, "real_stack", None) or TracingContext.extract_stack()
        watcher.broke(str(error), [(frame.filename, frame.lineno or 0) for frame in stack], whole)

    @functools.wraps(compile_frame)
    def compile(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(compile_frame).bind(*args, **kwargs).arguments
        if not getattr(patches.backend_in(given["compiler_fn"]), "__module__", "").startswith("braze."):
            return compile_frame(*args, **kwargs)
        wrapped = given["locals"].get("fn") if given["code"] == wrapper else None
        with watcher.compiling(given["code"], wrapped, str(given["compile_id"])):
            try:
                return compile_frame(*args, **kwargs)
            except (exc.Unsupported, exc.FailOnRecompileLimitHit) as error:
                if isinstance(error, exc.FailOnRecompileLimitHit) or "recompile limit exceeded" in str(error):
                    watcher.reached_limit()
                else:
                    # Where a break is an error, nothing runs in eager.
                    traced = getattr(error, "_torch_dynamo_tracer_output", None)
                    tell(error, not (given["one_graph"] or getattr(traced, "error_on_graph_break", False)))
                raise

    def log_graph_break(translator: Any, code_options: Any, reason: str, exc: Any) -> None:
        tell(exc, False)
        log_break(translator, code_options, reason, exc)

    def reasons(*args: Any, **kwargs: Any) -> Any:
        found = find_reasons(*args, **kwargs)
        if found and not kwargs.get("skip_logging"):
            watcher.recompiled(dict(reason.partition(": ")[::2] for reason in found))
        return found

    vars(convert_frame).update(_compile=compile, get_and_maybe_log_recompilation_reasons=reasons)
    InstructionTranslatorBase.log_graph_break = log_graph_break  # type: ignore[method-assign, assignment]
    return True


def graphs_compiled() -> int:
    """So far, for any backend."""
    return int(counters["stats"]["unique_graphs"])


def uncompiled(function: Any) -> Any:
    """What `torch.compile` was given, if it made this. A module that was compiled in place has no such twin."""
    if isinstance(function, OptimizedModule):
        return uncompiled(function._orig_mod)
    if getattr(function, "_compiled_call_impl", None):
        raise ValueError("this module was compiled in place by its compile(), so it cannot run in eager")
    # A decorator may have copied the attribute from what it wraps.
    if getattr(function, "_torchdynamo_wrapper_id", None) == id(function):
        return uncompiled(function._torchdynamo_orig_callable)
    return function


class Event(NamedTuple):
    """Times are in nanoseconds. A launch shares its `link` with the work that it put on a GPU."""

    name: str
    start: int
    end: int
    on_gpu: bool
    link: int
    # An op shares this with the node of autograd's graph that it made. It is negative if there is none.
    number: int
    # Allocated, or if negative freed.
    bytes: int


def _events_of(profile: torch.profiler.profile) -> Iterator[Event]:
    """In no order. The public list takes seconds to build for a large model."""
    results: Any = profile.profiler
    for event in results.kineto_results.events():
        if not event.is_user_annotation():
            start, on_gpu = event.start_ns(), event.device_type() == torch.autograd.DeviceType.CUDA
            facts = on_gpu, event.correlation_id(), event.sequence_nr(), event.nbytes()
            yield Event(event.name(), start, start + event.duration_ns(), *facts)


def profiled(run: Callable[[], object], memory: bool = False) -> list[Event]:
    """By their starts. `run` must wait for its own work on a GPU."""
    if torch_adapter.is_profiling():
        raise RuntimeError("Braze measures with torch's profiler, so it cannot do so while that is running")
    kinds = torch.profiler.ProfilerActivity
    activities = [kinds.CPU, kinds.CUDA] if torch.cuda.is_initialized() else [kinds.CPU]
    warnings.filterwarnings("ignore", ".*Profiler clears events at the end of each cycle")
    with torch.profiler.profile(activities=activities, profile_memory=memory) as profile:
        run()
    return sorted(_events_of(profile), key=lambda event: (event.start, -event.end))
