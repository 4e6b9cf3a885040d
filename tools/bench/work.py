"""What a workload is, and how one call of it is made under a backend."""

import dataclasses
import functools
import importlib
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from logging import Logger
from pathlib import Path
from typing import Any, cast
from unittest import mock

import torch
import torch._dynamo
from torch import Tensor
from torch.overrides import TorchFunctionMode

from braze.tools.bench.jobs import is_braze
from braze.tools.bench.suites import SUITES

BF16, F32 = torch.bfloat16, torch.float32
DEVICE = "cuda"
_FULL_SIZE = False
EXPERT = "expert"
# Backends that are Inductor with these options.
RIVALS: dict[str, dict[str, Any]] = {
    EXPERT: {},
    "inductor-tuned": {"coordinate_descent_tuning": True, "triton.cudagraphs": True},
    "inductor-searched": {"coordinate_descent_tuning": True, "max_autotune_pointwise": True, "triton.multi_kernel": 1},
}

# One forward call, or one forward and one backward, that returns its outputs and gradients.
Step = Callable[[], list[Tensor]]


@dataclass
class Work:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    train: bool = False  # time forward and backward
    dynamic: bool | None = None  # as for torch.compile
    random: bool = False  # values are not comparable with eager's
    streaming: bool = True  # reading inputs and writing outputs once is the floor
    params: tuple[Tensor, ...] = ()  # differentiated besides the arguments
    expert: Callable[..., Any] | None = None  # the same function, rewritten round a library's kernel
    weights: int = 0  # bytes that a call reads besides its arguments
    optimizer: torch.optim.Optimizer | None = None  # of `params`; its step follows the backward pass


class Workloads(dict[str, Callable[[], Work]]):
    """A suite's workloads by name. As a decorator, it adds one."""

    def __call__(self, make: Callable[[], Work]) -> Callable[[], Work]:
        self[make.__name__] = make
        return make


def workloads_of(suite: str) -> Workloads:
    module = SUITES[suite].module or suite
    workloads: Workloads = importlib.import_module(f"braze.tools.bench.workloads.{module}").workload
    return workloads


def use_device(device: str, full_size: bool = False) -> None:
    """`full_size` gives workloads a GPU's sizes even on the CPU."""
    global DEVICE, _FULL_SIZE
    DEVICE, _FULL_SIZE = device, full_size


def size(on_gpu: int, on_cpu: int) -> int:
    return on_cpu if DEVICE == "cpu" and not _FULL_SIZE else on_gpu


def randn(*shape: int, dtype: torch.dtype = BF16, grad: bool = False) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=grad)


def weight(*shape: int, grad: bool = False) -> Tensor:
    return (randn(*shape) * shape[-1] ** -0.5).requires_grad_(grad)


def arange(count: int) -> Tensor:
    return torch.arange(count, device=DEVICE)


def labels(classes: int, *shape: int) -> Tensor:
    return torch.randint(classes, shape, device=DEVICE)


def tensors(tree: Any) -> list[Tensor]:
    if isinstance(tree, tuple | list):
        return [tensor for item in tree for tensor in tensors(item)]
    return [tree] if isinstance(tree, Tensor) else []


def _option(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def relative_error(got: list[Tensor], want: list[Tensor]) -> float:
    """The largest error, in norm, of any one output or gradient."""
    wide = torch.float64 if want[0].dtype == torch.float64 else F32
    pairs = ((g.to(wide), w.to(wide)) for g, w in zip(got, want, strict=True))
    return float(torch.stack([(g - w).norm() / w.norm().clamp(min=1e-30) for g, w in pairs]).max())


def _library_paths_left_out(*args: Any, **kwargs: Any) -> Any:
    """Braze under another identity, or Dynamo would reuse what it compiled with the same options and the steps in."""
    from braze.frontend import backend as frontend

    if not isinstance(frontend.drop_constant_masks, mock.Mock):
        raise RuntimeError("library_paths=false serves only a workload that compiles in its first call")
    return frontend.backend(*args, **kwargs)


def _without_library_paths(step: Step) -> Step:
    """A backward graph is compiled when it first runs, so what steers library calls stays out for all of that step."""
    is_first = True

    def run() -> list[Tensor]:
        nonlocal is_first
        if not is_first:
            return step()
        is_first = False
        with (
            # By name, since importing Braze belongs to the time of a first call.
            mock.patch("braze.frontend.backend.drop_constant_masks"),
            mock.patch("braze.passes.pipeline.ChannelsLast.run"),
            mock.patch("braze.passes.pipeline.PadProducts.run"),
            # The cache's keys know nothing of this.
            torch.compiler.config.patch(force_disable_caches=True),  # type: ignore[attr-defined]
        ):
            return step()

    return run


def _options(backend: str) -> dict[str, Any]:
    settings = backend.partition(":")[2]
    return dict(map(_option, settings.split(","))) if "=" in settings else {}


def _has_library_paths(backend: str) -> bool:
    return not is_braze(backend) or _options(backend).get("library_paths") is not False


def compiled(work: Work, backend: str, fullgraph: bool = False) -> Callable[..., Any]:
    name, _, settings = backend.partition(":")
    if name == "eager":
        return work.fn
    compile = functools.partial(torch.compile, dynamic=work.dynamic, fullgraph=fullgraph)
    if backend in RIVALS:
        return compile(work.expert if backend == EXPERT and work.expert else work.fn, options=RIVALS[backend])
    options = _options(backend)
    if not _has_library_paths(backend):
        del options["library_paths"]
        return compile(work.fn, backend=_library_paths_left_out, options=options)
    if options:
        return compile(work.fn, backend=name, options=options)
    return compile(work.fn, backend=name, mode=settings or None)


def make_step(work: Work, backend: str) -> Step:
    update = compiled(Work(work.optimizer.step, ()), backend) if work.optimizer else None
    step = _step(work, compiled(work, backend), update)
    return step if _has_library_paths(backend) else _without_library_paths(step)


def _closed_over(work: Work) -> dict[str, Any]:
    """What the function holds, such as a model. A file leaves that to the process that loads it."""
    return dict(inspect.getclosurevars(work.fn).nonlocals) if inspect.isfunction(work.fn) else {}


def save_program(work: Work, backend: str, path: str) -> Step:
    """Returns the step of the program that was saved."""
    # transformers adds this method, and a call of it would break the graph.
    logging = {getattr(Logger, "warning_once", Logger.warning)}
    settings = torch._dynamo.config.patch(enable_aot_compile=True, ignore_logging_functions=logging)
    with settings, torch.set_grad_enabled(work.train):
        program = cast(Any, compiled(work, backend, fullgraph=True)).aot_compile((work.args, {}))
    step = _step(work, program)
    step()
    program.save_compiled_function(path, external_data=_closed_over(work))
    return step


def loaded_step(work: Work, path: str) -> Step:
    with Path(path).open("rb") as file:
        scope = getattr(work.fn, "__globals__", None)
        return _step(
            work, torch.compiler.load_compiled_function(file, f_globals=scope, external_data=_closed_over(work))
        )


def _step(work: Work, fn: Callable[..., Any], update: Callable[[], object] | None = None) -> Step:
    """Without an `update`, an optimizer's step runs in eager."""
    if not work.train:
        return torch.no_grad()(lambda: tensors(fn(*work.args)))
    leaves = [t for t in tensors(work.args) if t.requires_grad] + list(work.params)
    upstream: list[Tensor] = []

    def step() -> list[Tensor]:
        outputs = tensors(fn(*work.args))
        if not upstream:
            seeded = torch.Generator(DEVICE).manual_seed(1)
            # Drawn in bf16, so that a run in float64 gets the same values.
            drawn = (torch.randn(o.shape, dtype=BF16, device=DEVICE, generator=seeded) for o in outputs)
            upstream.extend(g.to(o.dtype) for g, o in zip(drawn, outputs, strict=True))
        grads = torch.autograd.grad(outputs, leaves, upstream, allow_unused=True)
        return [o.detach() for o in outputs] + tensors(grads)

    return _then_updated(step, work.params, update or work.optimizer.step) if work.optimizer else step


def _then_updated(step: Step, params: tuple[Tensor, ...], update: Callable[[], object]) -> Step:
    """The results are copied out first, since Inductor's next CUDA graph may overwrite those of its last."""
    kept: list[Tensor] = []

    def run() -> list[Tensor]:
        results = step()
        if not kept:
            kept.extend(map(torch.empty_like, results))
        torch._foreach_copy_(kept, results)
        for param, grad in zip(params, kept[-len(params) :], strict=True):
            param.grad = grad
        update()
        return kept

    return run


class _FloatIsDouble(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (Tensor.double if func is Tensor.float else func)(*args, **kwargs or {})


def in_float64(work: Work) -> list[Tensor]:
    """Eager's outputs and gradients in float64, for a workload whose arguments are all tensors."""
    args = [t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t for t in work.args]
    with _FloatIsDouble():
        return make_step(dataclasses.replace(work, args=tuple(args)), "eager")()
