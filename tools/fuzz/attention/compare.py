"""Whether an attention variant is as near to its result in float64 as eager is.

A fused kernel may keep more bits than eager does, and round at other steps. So the true result is that of the whole
program in float64, and what is compared is each tensor's largest error and its root mean square.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from braze.frontend.attention.dropout import kept_by
from braze.frontend.importer.rules.random import WORD
from braze.tools.fuzz.compare import MARGIN, Disagreement, Function, Outcome, distance, identical, observe
from braze.tools.fuzz.program import Input, Settings

# Eager may be right by luck, most easily in a small tensor. So its error is also taken on inputs that are this near.
NEIGHBOURS = 24
JITTER = 0.01

Tensors = dict[str, Tensor]
Compile = Callable[[Function], Function]


def seeded(f: Function) -> Function:
    def call(*arguments: Tensor) -> Any:
        with torch.random.fork_rng([arguments[0].device] if arguments[0].is_cuda else []):
            torch.manual_seed(0)
            return f(*arguments)

    return call


def _by_elements(x: Tensor, p: float) -> list[Tensor]:
    return [torch.dropout(x, p, True) != 0]


def _by_rows_and_columns(x: Tensor, p: float) -> list[Tensor]:
    return [torch.randint_like(line, -WORD // 2, WORD // 2, dtype=torch.int32) for line in (x[..., :1], x[..., :1, :])]


def _with_drawn_mask(got: Tensors, f: Function, specs: list[Input], settings: Settings, compile: Compile) -> Function:
    """`f`, whose one dropout has the mask that compiled code draws for the seed and the shape.

    There are two ways to draw it, and the one that gives results nearer to `got` was taken.
    """
    if "dropout" not in f.__code__.co_names:
        return f

    @functools.cache
    def kept(draw: Any, shape: torch.Size, p: float) -> Tensor:
        drawn = seeded(compile(lambda x: draw(x, p)))(torch.ones(shape, device=settings.device))
        return drawn[0] if draw is _by_elements else kept_by(drawn[0], drawn[1], round((1 - p) * WORD))

    def masked(draw: Any) -> Function:
        return mock.patch.object(F, "dropout", lambda x, p: x * kept(draw, x.shape, p) / (1 - p))(f)

    def gap(other: Function) -> float:
        theirs = observe(other, specs, settings).tensors
        return sum(float(distance(x, theirs[name]).nan_to_num(0, 0).sum()) for name, x in got.items())

    return min(map(masked, (_by_elements, _by_rows_and_columns)), key=gap)


def _unspoilt(specs: list[Input]) -> list[Input]:
    return [spec if math.isfinite(spec.scale) else dataclasses.replace(spec, scale=0) for spec in specs]


def _neighbour(specs: list[Input], run: int) -> list[Input]:
    return [
        dataclasses.replace(spec, memory=spec.memory + run, like=spec.memory, jitter=JITTER)
        if spec.dtype.is_floating_point and spec.fill == "normal"
        else spec
        for spec in specs
    ]


def _both(f: Function, specs: list[Input], settings: Settings) -> tuple[Tensors, Tensors]:
    eager = observe(f, specs, settings)
    return eager.tensors, observe(f, specs, settings, widened=eager).tensors


def _errors(x: Tensor, eager: Tensor, true: Tensor) -> Tensor:
    """Over the elements where eager's is finite: an overflow of fp16 leaves nothing to compare with."""
    errors = distance(x, true).masked_fill(distance(eager, true).isinf(), 0)
    return torch.stack([errors.max(), errors.square().mean().sqrt()]) if x.numel() else errors.new_zeros(2)


def _place(mask: Tensor) -> tuple[int, ...]:
    return tuple(mask.nonzero()[0].tolist())


def _check_special(name: str, got: Tensor, want: Tensor, true: Tensor) -> None:
    if (wrong := distance(got, true).isinf() & distance(want, true).isfinite()).any():
        values = f"{got[_place(wrong)].item()!r}, and in eager {want[_place(wrong)].item()!r}"
        detail = f"{name}: {int(wrong.sum())} of {got.numel()} elements. At {list(_place(wrong))} is {values}"
        raise Disagreement("finite values" if got[_place(wrong)].isfinite() else "NaN or infinity", detail)


def compare_errors(outcome: Outcome, f: Function, specs: list[Input], settings: Settings, compile: Compile) -> None:
    """A hidden key or value that is NaN or infinite may spoil the results that it spoils in eager, or leave them as
    they would be without it: the library's kernels skip hidden blocks too.
    """
    got = dict(outcome.tensors)
    f = _with_drawn_mask(got, f, specs, settings, compile)
    want, true = _both(f, specs, settings)
    for name in want:
        if name not in got or got[name].shape != want[name].shape:
            raise Disagreement("shape", f"{name} is missing, or not {list(want[name].shape)}")
    if (clean := _unspoilt(specs)) != specs:
        clean_want, clean_true = _both(f, clean, settings)
        for name in want:
            spoilt = ~(want[name].isfinite() & true[name].isfinite())
            got[name] = torch.where(spoilt & ~got[name].isfinite(), clean_want[name], got[name])
            want[name] = torch.where(spoilt, clean_want[name], want[name])
            true[name] = torch.where(spoilt, clean_true[name], true[name])
    for name in want:
        _check_special(name, got[name], want[name], true[name])
    ours, eagers = ({name: _errors(x[name], want[name], true[name]) for name in want} for x in (got, want))
    for run in range(1, NEIGHBOURS + 2):
        if not (far := [name for name in want if (ours[name] > MARGIN * eagers[name]).any()]):
            return
        if run <= NEIGHBOURS:
            near, near_true = _both(f, _neighbour(clean, run), settings)
            eagers |= {name: eagers[name].maximum(_errors(near[name], near[name], near_true[name])) for name in far}
    name = max(far, key=lambda name: float((ours[name] / eagers[name]).nan_to_num(0).max()))
    errors = distance(got[name], true[name]).masked_fill(distance(want[name], true[name]).isinf(), 0)
    place = _place(errors == errors.max())
    figures = "off by up to {:.2g}, and {:.2g} in the root mean square; eager by {:.2g} and {:.2g}"
    values = f"At {list(place)} is {got[name][place].item()!r}, and in float64 {true[name][place].item()!r}"
    raise Disagreement("values", f"{name} is {figures.format(*ours[name].tolist(), *eagers[name].tolist())}. {values}")


def _differences(first: Outcome, second: Outcome) -> dict[str, int]:
    counts = {name: int((~identical(x, second.tensors[name], signed=True)).sum()) for name, x in first.tensors.items()}
    return {name: count for name, count in counts.items() if count}


def compare_runs(first: Outcome, second: Outcome, f: Function, specs: list[Input], settings: Settings) -> None:
    """On a GPU, atomics add up the gradient of a gathered table, and those of some of the library's attention."""
    differ = _differences(first, second)
    if differ and settings.device == "cuda":
        eager, *others = (observe(seeded(f), specs, settings) for _ in range(NEIGHBOURS))
        varying = {name for other in others for name in _differences(eager, other)}
        varying |= {f"gradient {at}" for at, spec in enumerate(specs) if spec.gathered}
        differ = {name: count for name, count in differ.items() if name not in varying}
    for name, count in differ.items():
        raise Disagreement("bits in a second run", f"{name}: {count} of {first.tensors[name].numel()} elements differ")
