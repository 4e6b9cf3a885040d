"""What a call did, and whether it is as near to the result in float64 as eager is."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from braze.tools.fuzz.noise import InFloat64, Noise
from braze.tools.fuzz.program import Input, Settings, make_inputs

Function = Callable[..., Sequence[torch.Tensor]]

# Runs with noise are made only while some element is unexplained. An element that a near-tie decides has about an even
# chance of moving in each.
NOISY_RUNS = 48
# How far each run disturbs an inexact op. CUDA documents errors of up to 4 ulps for the functions that eager calls.
ULPS = (4, 4, 2, 4, 1)
# Braze may be this many times as far from float64 as eager is in the worst of those runs.
MARGIN = 2


class Undefined(Exception):
    """A rounding decides how much a mask selects, so the elements of the results cannot be paired."""


class Disagreement(AssertionError):
    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(f"wrong {kind}: {detail}")
        self.kind = kind


class Outcome(NamedTuple):
    """`tensors` has the outputs, the gradients and the inputs' memories after the call."""

    tensors: dict[str, torch.Tensor]
    strides: list[list[int]]
    sharing: list[int]


def significant_strides(tensor: torch.Tensor) -> list[int]:
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1 and tensor.numel()]


def observe(f: Function, specs: list[Input], settings: Settings, widened: Outcome | None = None) -> Outcome:
    """With `widened`, the call that had that outcome is made in float64, with the same values."""
    arguments, memories = make_inputs(specs, settings.device, settings.grad)
    if widened:
        arguments = [
            x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in arguments
        ]
    outputs = list(f(*arguments))
    tensors = {f"output {at}": output.detach() for at, output in enumerate(outputs)}
    leaves = {at: argument for at, argument in enumerate(arguments) if argument.requires_grad}
    if roots := [output for output in outputs if output.requires_grad]:
        drawn = widened.tensors.values() if widened else outputs
        alike = [x for x, output in zip(drawn, outputs, strict=False) if output.requires_grad]
        seeds = [Input(at, tuple(x.shape), x.dtype) for at, x in enumerate(alike)]
        cotangents = make_inputs(seeds, settings.device, False)[0]
        gradients = torch.autograd.grad(roots, list(leaves.values()), cotangents, materialize_grads=True)
        returned = {output.untyped_storage().data_ptr() for output in outputs}
        for (at, leaf), gradient in zip(leaves.items(), gradients, strict=True):
            # torch may make a returned view of an input by `as_strided`, whose gradient evens out over shared memory.
            evened = specs[at].expanded and leaf.untyped_storage().data_ptr() in returned
            tensors[f"gradient {at}"] = (gradient.sum(specs[at].expanded) if evened else gradient).detach()
    tensors |= {f"input memory {at}": memory for at, memory in enumerate(memories)}
    addresses = [tensor.untyped_storage().data_ptr() for tensor in (*arguments, *outputs) if tensor.numel()]
    return Outcome(tensors, list(map(significant_strides, outputs)), list(map(addresses.index, addresses)))


def identical(a: torch.Tensor, b: torch.Tensor, signed: bool) -> torch.Tensor:
    if not a.is_floating_point():
        return a == b
    equal = (a == b) & (a.signbit() == b.signbit()) if signed else a == b
    return equal | (a.isnan() & b.isnan())


def distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    apart = (a.double() - b.double()).abs().nan_to_num(torch.inf, torch.inf)
    # Large integers that differ may be the same in f64.
    return (apart if a.is_floating_point() else apart.clamp(min=1)).masked_fill(identical(a, b, signed=False), 0)


class Errors:
    """The elements of a result that eager's own errors do not yet account for."""

    def __init__(self, got: torch.Tensor, want: torch.Tensor, true: torch.Tensor, signed: bool) -> None:
        self.signed, self.count, self.shape = signed, want.numel(), want.shape
        self.places = (~(identical(got, want, signed) | identical(got, true, signed))).flatten().nonzero().flatten()
        self.got, self.true = got.flatten()[self.places], true.flatten()[self.places]
        self.eagers = torch.zeros_like(self.true, dtype=torch.float64)
        self.allow(want)

    def allow(self, eager: torch.Tensor) -> None:
        eager = eager.flatten()[self.places]
        self.eagers = self.eagers.maximum(distance(eager, self.true))
        near = (distance(self.got, self.true) <= MARGIN * self.eagers) & (self.eagers > 0)
        left = ~(near | identical(self.got, eager, self.signed))
        self.places, self.got, self.true, self.eagers = (
            tensor[left] for tensor in (self.places, self.got, self.true, self.eagers)
        )

    def __str__(self) -> str:
        at = (distance(self.got, self.true) / self.eagers).nan_to_num(0).argmax()
        place = [int(index) for index in torch.unravel_index(self.places[at], self.shape or (1,))]
        values = f"{self.got[at].item()!r}, and in float64 {self.true[at].item()!r}"
        eagers = f"eager is off by up to {self.eagers[at].item():.2g}"
        return f"{len(self.places)} of {self.count} elements are too far off. At {place} is {values}; {eagers}"


def _chain(settings: Settings) -> int:
    """How many terms a sum may add one after another. On a CPU, eager and Braze both add in a cascade."""
    if settings.device == "cpu" and not settings.simulate:
        return 0
    # A forced schedule has tiles of 16 lanes, or very few programs.
    return 4096 if settings.schedule else 256


def _shapes(outcome: Outcome) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in outcome.tensors.items()}


def compare_values(got: Outcome, want: Outcome, f: Function, specs: list[Input], settings: Settings) -> None:
    shapes, ours = _shapes(want), _shapes(got)
    reshaped = [name for name in shapes if ours.get(name) != shapes[name]]
    # Autograd leaves out the zeros that a traced graph adds, so the sign of a gradient's zero means nothing.
    signed = {name: not name.startswith("gradient") for name in shapes if name not in reshaped}
    differ = [name for name in signed if not identical(got.tensors[name], want.tensors[name], signed[name]).all()]
    if not differ and not reshaped:
        return

    def under(mode: InFloat64) -> dict[str, torch.Tensor]:
        try:
            with mode:
                outcome = observe(f, specs, settings)
        except (RuntimeError, IndexError):
            # What follows a mask may no longer fit what it selects.
            if mode.sized_by_data:
                raise Undefined from None
            raise
        if _shapes(outcome) != shapes:
            raise Undefined
        return outcome.tensors

    # torch makes a returned view outside the graph, and so adds its gradient last.
    regroups = len(set(want.sharing)) < len(want.sharing)
    true = under(InFloat64())
    errors = {name: Errors(got.tensors[name], want.tensors[name], true[name], signed[name]) for name in differ}
    for run in range(NOISY_RUNS + 1):
        errors = {name: left for name, left in errors.items() if len(left.places)}
        if run == NOISY_RUNS or not (errors or reshaped):
            break
        noisy = under(Noise(run, ULPS[run % len(ULPS)], _chain(settings), regroups))
        for name, left in errors.items():
            left.allow(noisy[name])
    for name in reshaped:
        raise Disagreement("shape", f"{name} is {ours.get(name, 'missing')}, and in eager {shapes[name]}")
    for name, left in errors.items():
        raise Disagreement("values", f"{name}: {left}")


def compare_forms(got: Outcome, want: Outcome) -> None:
    for name, tensor in want.tensors.items():
        if name in got.tensors and got.tensors[name].dtype != tensor.dtype:
            raise Disagreement("dtype", f"{name} is {got.tensors[name].dtype}, and in eager {tensor.dtype}")
    if got.sharing != want.sharing:
        raise Disagreement("aliasing", f"inputs and outputs lie in memories {got.sharing}, and in eager {want.sharing}")
