"""A program's kernels: picks a variant for the sizes at hand, compiles it, and makes sure that it fits the device."""

import contextlib
import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from braze.dialects import expr
from braze.dialects.expr import Size
from braze.dialects.graph import Module, Op
from braze.dialects.lowered import ALIGNMENT, Lowered, is_scheduled
from braze.dialects.target import Cpu, Target
from braze.dialects.types import DType, TensorType
from braze.passes.blame import blame, is_blamed
from braze.passes.typical import typical_sizes
from braze.passes.variants import Constraints, Variant, Variants
from braze.runtime import autotune, binaries, reproducer, timing
from braze.runtime.cache import Cache
from braze.runtime.cpu import Processor, host_target
from braze.runtime.device import Call, Device, Fit, Kernel, Launcher
from braze.runtime.layouts import extent_bytes
from braze.runtime.memo import Memo
from braze.runtime.options import Options
from braze.runtime.simulator import Simulator
from braze.runtime.triton_adapter import Binary

MAX_SHRINK = 6

# Constraints for all kernels, or for some of them by name.
Wishes = Constraints | tuple[tuple[str, Constraints], ...] | None
# A kernel's name, and the positions of its misaligned operands.
Use = tuple[str, frozenset[int]]


class Request(NamedTuple):
    """A `host.launch`, and for each of its tensors the block that it is in and its offset there in bytes."""

    op: Op
    places: tuple[tuple[int, str, Size], ...]


class _Built(NamedTuple):
    lowered: Lowered
    kernels: tuple[Kernel, ...]


class KernelBank:
    def __init__(
        self,
        module: Module,
        device_of: Callable[[str | None], Device],
        options: Options,
        on_use: Callable[[Kernel, int], None],
        memo: Memo,
        timings: dict[str, timing.Timing] | None,
    ) -> None:
        """Given `timings`, each kernel is timed at its first launch, and the figures go there by its name in the IR."""
        self._module, self._device_of, self._options, self._on_use = module, device_of, options, on_use
        self._typical, self._memo, self._cache = typical_sizes(module), memo, Cache.default()
        self._timings = timings
        self._variants: dict[str, Variants] = {}
        self._built: dict[tuple[str, Variant], _Built] = {}
        self._kernels: dict[tuple[str, int, int | None], Kernel] = {}
        self._lock = threading.RLock()
        # What the plans have used, and how many launches each `host.launch` took in the latest.
        self.used: dict[Kernel, None] = {}
        self.launches: dict[Op, int] = {}

    def _device(self, name: str) -> Device:
        return self._device_of(self._module.kernels[name].attrs.get("loop.device"))

    def _target(self, name: str) -> Target | None:
        """The kernel's own, where it may differ from the module's."""
        device = self._device(name)
        if isinstance(device, Processor):
            return host_target()
        return Target.named(f"sm_{device.capability}") if isinstance(self._module.target, Cpu) else None

    def _variants_of(self, name: str) -> Variants:
        if name not in self._variants:
            self._variants[name] = Variants(self._module, self._module.kernels[name], self._target(name))
        return self._variants[name]

    def _build(self, name: str, variant: Variant) -> _Built:
        """Lower a variant, and start compiling it."""
        if (name, variant) not in self._built:
            lower, capability = functools.partial(self._variants_of(name).lower, variant), self._device(name).capability
            lowered, _ = self._memo.recall((name, self._target(name), variant), lower)
            kernels = []
            for launch in lowered.launches:
                key = launch.ttir, launch.warps, capability
                if key not in self._kernels:
                    self._kernels[key] = Kernel(launch.name, launch.ttir, launch.warps, self._start(*key), name)
                kernels.append(self._kernels[key])
            self._built[name, variant] = _Built(lowered, tuple(kernels))
        return self._built[name, variant]

    def _start(self, ttir: str, warps: int, capability: int | None) -> Future[Binary] | None:
        return None if capability is None else binaries.start(ttir, warps, capability, self._cache)

    def _fit(self, name: str, built: _Built) -> Fit:
        fits = [self._device(name).fit(kernel) for kernel in built.kernels]
        return Fit(next((fit.problem for fit in fits if fit.problem), None), any(fit.spills for fit in fits))

    def _fitted(self, name: str, choose: Callable[[Constraints], Variant], constraints: Constraints) -> _Built:
        """The chosen schedule, or the first smaller one that fits. Spilling is a last resort."""
        tried: list[tuple[_Built, Fit]] = []
        for shrink in range(constraints.shrink, constraints.shrink + MAX_SHRINK + 1):
            built = self._build(name, choose(dataclasses.replace(constraints, shrink=shrink)))
            fit = self._fit(name, built)
            if fit.problem is None and not (fit.spills and constraints == Constraints()):
                return built
            tried.append((built, fit))
            if constraints.tiles or is_scheduled(self._module.kernels[name]):
                break
        for built, fit in tried:
            if fit.problem is None:
                return built
        raise ValueError(f"the kernel {name} {tried[0][1].problem}")

    def prepare(self, requests: Sequence[Request], sizes: Mapping[str, int]) -> None:
        """Compile for blocks that are all aligned."""
        with self._lock:
            self._calls(requests, _uses(requests, sizes, {}), sizes, None)

    def launchers(
        self, requests: Sequence[Request], sizes: Mapping[str, int], residues: Mapping[str, int], wishes: Wishes
    ) -> list[Launcher]:
        """`residues` has the address modulo 16 of each block that is not known to be aligned."""
        keys, sizes = _uses(requests, sizes, residues), {**self._typical, **sizes}
        with self._lock:
            calls = self._calls(requests, keys, sizes, wishes)
            # Launchers are for one thread and stream, where calls never overlap. So equal launches share one.
            launchers = {key: self._launcher(*key, sizes, call, wishes) for key, call in calls.items()}
        return [launchers[key] for key in keys]

    def _calls(
        self, requests: Sequence[Request], keys: list[Use], sizes: Mapping[str, int], wishes: Wishes
    ) -> dict[Use, Call]:
        choices = {}
        # Start them all before waiting for any.
        for name, misaligned in dict.fromkeys(keys):
            choose = functools.cache(functools.partial(self._variants_of(name).choose, sizes, misaligned))
            constraints = _constraints(wishes, name)
            with self._blaming(name, misaligned, sizes, constraints):
                self._build(name, choose(constraints))
            choices[name, misaligned] = choose, constraints
        calls = {}
        for (name, misaligned), (choose, constraints) in choices.items():
            with self._blaming(name, misaligned, sizes, constraints):
                calls[name, misaligned] = self._call(name, self._fitted(name, choose, constraints), sizes)
            self._adopt(calls[name, misaligned])
        self.launches.update((op, len(calls[key].launches)) for (op, _), key in zip(requests, keys, strict=True))
        return calls

    @contextlib.contextmanager
    def _blaming(
        self, name: str, misaligned: frozenset[int], sizes: Mapping[str, int], constraints: Constraints
    ) -> Iterator[None]:
        """A failure is Braze's own, unless the caller chose the schedule."""
        kernel = self._module.kernels[name]
        try:
            yield
        except Exception as error:
            if not (isinstance(error, ValueError) and (constraints != Constraints() or is_scheduled(kernel))):
                blame(error, f"scheduling and lowering of the kernel {name}", kernel.loc)
            if is_blamed(error):
                reproducer.attach(error, reproducer.lone_launch(self._module, name, misaligned), self._options, sizes)
            raise

    def _adopt(self, call: Call) -> None:
        with self._lock:
            for kernel, _ in call.launches:
                if kernel not in self.used:
                    self.used[kernel] = None
                    self._on_use(kernel, len(self.used))

    def _call(self, name: str, built: _Built, sizes: Mapping[str, int]) -> Call:
        kernel, lowered = self._module.kernels[name], built.lowered
        grids = zip(built.kernels, (expr.evaluate(launch.programs, sizes) for launch in lowered.launches), strict=True)
        operands = [
            extent_bytes(type, sizes)
            if isinstance(type, TensorType)
            else type
            if isinstance(type, DType)
            else DType.I64
            for type in (value.type for value in (*kernel.args, *kernel.returned))
        ]
        return Call(
            tuple((compiled, programs) for compiled, programs in grids if programs > 0),
            tuple(operands),
            len(kernel.returned),
            tuple((extent_bytes(scratch.type, sizes), scratch.zeroed) for scratch in lowered.scratch),
            tuple((sizes[symbol], dtype) for symbol, dtype in lowered.symbols),
        )

    def _launcher(
        self, name: str, misaligned: frozenset[int], sizes: Mapping[str, int], call: Call, wishes: Wishes
    ) -> Launcher:
        device = self._device(name)
        watched = self._options.autotune or self._timings is not None
        if not (watched and call.launches and isinstance(device, timing.Timer)):
            return device.launcher(call)

        def adopt(winner: Call) -> Launcher:
            self._adopt(winner)
            if self._timings is None or name in self._timings:
                return device.launcher(winner)
            moved = timing.least_bytes(self._module, name, sizes)
            return timing.launcher(device, winner, moved, functools.partial(self._timings.__setitem__, name))

        variants = self._variants_of(name).candidates(sizes, misaligned) if self._options.autotune else []
        if len(variants) < 2 or _constraints(wishes, name) != Constraints():
            return adopt(call)

        def candidates(positions: Sequence[int]) -> dict[int, Call]:
            with self._lock:
                built = {at: self._build(name, variants[at]) for at in positions}
                fitting = {at: one for at, one in built.items() if self._fit(name, one).problem is None}
                return {at: self._call(name, one, sizes) for at, one in fitting.items()}

        return autotune.launcher(device, call, len(variants), candidates, adopt, self._cache)

    def replace(self, kernel: Kernel, text: str) -> None:
        """Put edited TTIR or PTX in the place of a kernel's code. The parameters and the grid stay as they are."""
        with self._lock:
            warps, capability = next(key[1:] for key, known in self._kernels.items() if known is kernel)
            entry = re.search(r"^\s*\.visible\s+\.entry\s+(\w+)", text, re.MULTILINE)
            if entry is None:
                compilation = self._start(text, warps, capability)
                if compilation is not None:
                    compilation.result()
                kernel.ttir, kernel.compilation = text, compilation
                return
            device = self._device(kernel.origin)
            if isinstance(device, Processor | Simulator):
                raise ValueError("PTX runs only on a GPU: the simulator runs TTIR")
            # The driver compiles PTX as it loads it.
            edited: Future[Binary] = Future()
            edited.set_result(kernel.binary._replace(entry=entry[1], ptx=text, image=text.encode() + b"\0"))
            device.fit(dataclasses.replace(kernel, compilation=edited))
            kernel.compilation = edited


def _uses(requests: Sequence[Request], sizes: Mapping[str, int], residues: Mapping[str, int]) -> list[Use]:
    uses = []
    for op, places in requests:
        addresses = ((at, residues.get(block, 0) + expr.evaluate(offset, sizes)) for at, block, offset in places)
        uses.append((op.attrs["kernel"], frozenset(at for at, address in addresses if address % ALIGNMENT)))
    return uses


def _constraints(wishes: Wishes, name: str) -> Constraints:
    return wishes if isinstance(wishes, Constraints) else dict(wishes or ()).get(name, Constraints())
