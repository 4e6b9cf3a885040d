"""What a call did, and whether that is what eager does."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from braze.tools.fuzz.noise import Noise, Undefined
from braze.tools.fuzz.program import Input, Settings, make_inputs

Function = Callable[..., Sequence[torch.Tensor]]

# Runs with noise are made only while some element is unexplained. An element that a near-tie decides has about an even
# chance of moving in each.
NOISY_RUNS = 48
MARGIN, MARGIN_AT_POLES = 3, 1000
# With none, each inexact op gives its correctly rounded result, where eager may round several times.
ULPS = (32, 8, 1, 32, 0.5, 4, 0)


class Mismatch(AssertionError):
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


def observe(f: Function, specs: list[Input], settings: Settings) -> Outcome:
    arguments, memories = make_inputs(specs, settings.device, settings.grad)
    outputs = list(f(*arguments))
    tensors = {f"output {at}": output.detach() for at, output in enumerate(outputs)}
    leaves = {at: argument for at, argument in enumerate(arguments) if argument.requires_grad}
    if roots := [output for output in outputs if output.requires_grad]:
        seeds = [Input(at, tuple(root.shape), root.dtype) for at, root in enumerate(roots)]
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


def _identical(a: torch.Tensor, b: torch.Tensor, signed: bool) -> torch.Tensor:
    if not a.is_floating_point():
        return a == b
    equal = (a == b) & (a.signbit() == b.signbit()) if signed else a == b
    return equal | (a.isnan() & b.isnan())


class Spread:
    """The elements of a result that differ from eager's, and the range that noise has moved each over."""

    def __init__(self, got: torch.Tensor, want: torch.Tensor, signed: bool) -> None:
        self.signed = signed
        self.places = (~_identical(got, want, signed)).flatten().nonzero().flatten()
        self.count, self.shape = want.numel(), want.shape
        self.got, self.want = got.flatten()[self.places], want.flatten()[self.places]
        self.reach = torch.zeros_like(self.want, dtype=torch.float64)

    def explain(self, noisy: torch.Tensor) -> None:
        noisy = noisy.flatten()[self.places]
        explained = ~_identical(noisy, self.want, self.signed)
        if noisy.is_floating_point():
            moved = (noisy.double() - self.want.double()).abs().nan_to_num(torch.inf, torch.inf)
            self.reach = torch.where(explained, self.reach.maximum(moved), self.reach)
            error = (self.got.double() - self.want.double()).abs().nan_to_num(torch.inf, torch.inf)
            # Where noise leaves no digit standing, the element may be near a pole, which few runs come as close to.
            margin = torch.where(self.reach > self.want.double().abs(), MARGIN_AT_POLES, MARGIN)
            explained = (error <= margin * self.reach) & (explained | (self.reach > 0))
        self.places, self.got, self.want, self.reach = (
            tensor[~explained] for tensor in (self.places, self.got, self.want, self.reach)
        )

    def __str__(self) -> str:
        place = [int(index) for index in torch.unravel_index(self.places[0], self.shape or (1,))]
        values = f"{self.got[0].item()!r}, and in eager {self.want[0].item()!r} (noise: {self.reach[0].item():.2g})"
        return f"{len(self.places)} of {self.count} elements differ. At {place} is {values}"


def compare_values(got: Outcome, want: Outcome, f: Function, specs: list[Input], settings: Settings) -> None:
    """Raises `Undefined` if the results differ where no order of a reduction is the right one."""
    # Autograd leaves out the zeros that a traced graph adds, so the sign of a gradient's zero means nothing.
    spreads = {
        name: Spread(got.tensors[name], tensor, signed=not name.startswith("gradient"))
        for name, tensor in want.tensors.items()
        if name in got.tensors and got.tensors[name].shape == tensor.shape
    }
    reshaped = [name for name in want.tensors if name not in spreads]
    for run in range(NOISY_RUNS):
        spreads = {name: spread for name, spread in spreads.items() if len(spread.places)}
        if not spreads and not reshaped:
            return
        noisy = _observe_noisily(f, specs, settings, Noise(run, ULPS[run % len(ULPS)], settings.device))
        if any(noisy.tensors[name].shape != tensor.shape for name, tensor in want.tensors.items()):
            raise Undefined
        for name, spread in spreads.items():
            spread.explain(noisy.tensors[name])
    for name in reshaped:
        shape = list(got.tensors[name].shape) if name in got.tensors else "missing"
        raise Mismatch("shape", f"{name} is {shape}, and in eager {list(want.tensors[name].shape)}")
    for name, spread in spreads.items():
        if len(spread.places):
            raise Mismatch("values", f"{name}: {spread}")


def _observe_noisily(f: Function, specs: list[Input], settings: Settings, noise: Noise) -> Outcome:
    try:
        with noise:
            return observe(f, specs, settings)
    except (RuntimeError, IndexError):
        # The noise has changed how much a mask selects, and what follows no longer fits.
        if noise.sized_by_data:
            raise Undefined from None
        raise


def compare_forms(got: Outcome, want: Outcome) -> None:
    for name, tensor in want.tensors.items():
        if name in got.tensors and got.tensors[name].dtype != tensor.dtype:
            raise Mismatch("dtype", f"{name} is {got.tensors[name].dtype}, and in eager {tensor.dtype}")
    if got.sharing != want.sharing:
        raise Mismatch("aliasing", f"inputs and outputs lie in memories {got.sharing}, and in eager {want.sharing}")
