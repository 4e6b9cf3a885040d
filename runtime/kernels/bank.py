"""A program's kernels: picks a variant for the sizes at hand, compiles it, and makes sure that it fits the device."""

import contextlib
import dataclasses
import functools
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch

from braze.dialects.algebra import expr
from braze.dialects.graph import Function, Module, Op
from braze.dialects.mlir.lowered import Lowered
from braze.dialects.ops.loop import is_scheduled
from braze.dialects.target import Cpu, Target
from braze.dialects.types import DType, TensorType
from braze.passes import clock
from braze.passes.blame import blame, is_blamed
from braze.passes.typical import typical_sizes
from braze.passes.variants import Constraints, Question, Variant, Variants
from braze.runtime import forks, reproducer
from braze.runtime.cache.disk import Cache
from braze.runtime.cache.pass_results import Memo
from braze.runtime.compat.triton_adapter import Binary
from braze.runtime.devices.cpu import Processor, host_target
from braze.runtime.devices.interface import Call, CompiledKernel, Device, Fit, Launcher, NoRoom
from braze.runtime.devices.simulator.launcher import Simulator
from braze.runtime.kernels import autotune, binaries, floors, timing
from braze.runtime.kernels.choices import Choice, Choices
from braze.runtime.kernels.decisions import Decisions
from braze.runtime.kernels.wishes import Wishes
from braze.runtime.options import Options
from braze.runtime.signatures.formulas import Formula, Sizes, formula
from braze.runtime.signatures.layouts import extent_bytes
from braze.runtime.signatures.requests import Request, Requests, Use, Uses

MAX_SHRINK = 6


class _Built(NamedTuple):
    kernels: tuple[CompiledKernel, ...]
    # Gives the call, with the launches that have no programs.
    form: Formula

    def call(self, sizes: Sizes) -> Call:
        call: Call = self.form(sizes)
        for _, programs in call.launches:
            if programs <= 0:
                return call._replace(launches=tuple(launch for launch in call.launches if launch[1] > 0))
        return call


class KernelBank:
    def __init__(
        self,
        module: Module,
        device_of: Callable[[str | None], Device],
        options: Options,
        on_use: Callable[[CompiledKernel, int], None],
        memo: Memo,
        timings: dict[str, timing.Timing] | None,
        seconds: clock.Account,
    ) -> None:
        """Given `timings`, each kernel is timed at its first launch, and the figures go there by its name in the IR."""
        self._module, self._device_of, self._options, self._on_use = module, device_of, options, on_use
        self._typical, self._memo, self._cache = typical_sizes(module), memo, Cache.default()
        self._timings, self._choices, self._seconds = timings, Choices(memo), seconds
        self._devices: dict[str, Device] = {}
        self._variants: dict[str, Variants] = {}
        self._built: dict[tuple[str, str], _Built] = {}
        self._chosen: dict[tuple[Use, Wishes], Decisions[_Built]] = defaultdict(Decisions)
        self._alternatives: dict[Use, Decisions[list[Choice]]] = defaultdict(Decisions)
        self._kernels: dict[tuple[str, int, int | None], CompiledKernel] = {}
        self._lock, self._teams = threading.RLock(), not _may_communicate()
        # What the plans have used, and how many launches each `host.launch` took in the latest.
        self.used: dict[CompiledKernel, None] = {}
        self.launches: dict[Op, int] = {}

    def _device(self, name: str) -> Device:
        if name not in self._devices:
            self._devices[name] = self._device_of(self._module.kernels[name].attrs.get("loop.device"))
        return self._devices[name]

    def _target(self, name: str) -> Target | None:
        """The kernel's own, where it may differ from the module's."""
        device = self._device(name)
        if isinstance(device, Processor):
            return host_target()
        return Target.named(f"sm_{device.capability}") if isinstance(self._module.target, Cpu) else None

    def _variants_of(self, name: str) -> Variants:
        if name not in self._variants:
            self._variants[name] = Variants(self._module, self._module.kernels[name], self._target(name), self._teams)
        return self._variants[name]

    def _choose(self, use: Use, sizes: Sizes, constraints: Constraints | None) -> list[Choice]:
        """The one for these constraints, or without them those that `autotune` tries."""
        name, misaligned = use

        def plan() -> list[Variant]:
            variants = self._variants_of(name)
            if constraints is None:
                return variants.candidates(sizes, misaligned)
            return [variants.choose(sizes, misaligned, constraints)]

        with clock.phase("scheduling", self._seconds):
            subject = name, self._target(name), tuple(sorted(misaligned)), constraints, self._teams
            return self._choices.find(subject, sizes, plan)

    def _build(self, name: str, choice: Choice) -> _Built:
        """Lower a variant, and start compiling it."""
        if (name, choice.identity) not in self._built:
            subject, capability = (name, self._target(name), choice.identity), self._device(name).capability
            with clock.phase("lowering", self._seconds):
                lowered, _ = self._memo.recall(subject, lambda: self._variants_of(name).lower(choice.variant()))
            kernels = []
            for launch in lowered.launches:
                key = launch.ttir, launch.warps, capability
                if key not in self._kernels:
                    self._kernels[key] = CompiledKernel(launch.name, launch.ttir, launch.warps, self._start(*key), name)
                kernels.append(self._kernels[key])
            form = formula(_template(self._module.kernels[name], lowered, kernels))
            self._built[name, choice.identity] = _Built(tuple(kernels), form)
        return self._built[name, choice.identity]

    def _start(self, ttir: str, warps: int, capability: int | None) -> Future[Binary] | None:
        return None if capability is None else binaries.start(ttir, warps, capability, self._cache, self._memo.bundle)

    def _fit(self, name: str, built: _Built) -> Fit:
        device, bundle = self._device(name), self._memo.bundle
        with clock.phase("LLVM" if isinstance(device, Processor) else "waiting for Triton", self._seconds):
            fits = [device.fit(kernel) for kernel in built.kernels]
        if bundle is not None and device.capability is not None:
            for kernel in built.kernels:
                binaries.keep(kernel.ttir, kernel.warps, device.capability, kernel.binary, bundle)
        return Fit(next((fit.problem for fit in fits if fit.problem), None), any(fit.spills for fit in fits))

    def _fitted(self, name: str, choose: Callable[[Constraints], Choice], constraints: Constraints) -> _Built:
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

    def prepare(self, requests: Sequence[Request], sizes: Sizes) -> None:
        """Compile for blocks that are all aligned."""
        with forks.this.thread, self._lock:
            self._calls(Requests(requests).uses(sizes), sizes, None)

    def start(self, requests: Sequence[Request], sizes: Sizes) -> None:
        """Hand Triton's threads what `prepare` would compile, and do not wait."""
        try:
            with forks.this.thread, self._lock:
                for use in Requests(requests).uses(sizes).distinct:
                    if self._device(use[0]).capability is not None:
                        self._build(use[0], self._choose(use, sizes, Constraints())[0])
        except MemoryError:
            raise
        except Exception:
            # A call that needs the kernel meets it again.
            return

    def launchers(self, uses: Uses, sizes: Sizes, wishes: Wishes) -> Iterator[Launcher]:
        """They are for one thread and stream, where calls never overlap. So equal launches share one."""
        sizes = {**self._typical, **sizes}
        with forks.this.thread, self._lock:
            calls = zip(uses.distinct, self._calls(uses, sizes, wishes), strict=True)
            launchers = [self._launcher(use, sizes, call, wishes) for use, call in calls]
        return map(launchers.__getitem__, uses.positions)

    def _calls(self, uses: Uses, sizes: Sizes, wishes: Wishes) -> list[Call]:
        if _may_communicate():
            self._forgo_teams()
        found = {use: self._chosen[use, wishes].find(sizes) for use in uses.distinct}
        planned = self._plan([use for use, built in found.items() if built is None], sizes, wishes)
        calls = [(built or planned[use]).call(sizes) for use, built in found.items()]
        self._adopt(calls)
        counts = [len(call.launches) for call in calls]
        self.launches.update(zip(uses.ops, map(counts.__getitem__, uses.positions), strict=True))
        return calls

    def _plan(self, uses: list[Use], sizes: Sizes, wishes: Wishes) -> dict[Use, _Built]:
        variants: dict[Use, dict[Constraints, Choice]] = defaultdict(dict)

        def choose(use: Use, constraints: Constraints) -> Choice:
            if constraints not in variants[use]:
                (variants[use][constraints],) = self._choose(use, sizes, constraints)
            return variants[use][constraints]

        wanted, planned = {use: _constraints(wishes, use[0]) for use in uses}, {}
        # Start them all before waiting for any.
        for use, constraints in wanted.items():
            with self._blaming(*use, sizes, constraints):
                self._build(use[0], choose(use, constraints))
        for use, constraints in wanted.items():
            with self._blaming(*use, sizes, constraints):
                planned[use] = self._fitted(use[0], functools.partial(choose, use), constraints)
            self._chosen[use, wishes].add(sizes, _asked(variants[use].values()), planned[use])
        return planned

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

    def _adopt(self, calls: Iterable[Call]) -> None:
        for call in calls:
            for kernel, _ in call.launches:
                if kernel not in self.used:
                    self.used[kernel] = None
                    self._on_use(kernel, len(self.used))

    def _candidates(self, use: Use, sizes: Sizes) -> list[Choice]:
        if (variants := self._alternatives[use].find(sizes)) is None:
            found = self._choose(use, sizes, None)
            variants = list({choice.identity: choice for choice in found}.values())
            self._alternatives[use].add(sizes, _asked(found), variants)
        return variants

    def _forgo_teams(self) -> None:
        if self._teams:
            self._teams = False
            for chosen in (self._variants, self._chosen, self._alternatives):
                chosen.clear()

    def _launcher(self, use: Use, sizes: Sizes, call: Call, wishes: Wishes) -> Launcher:
        """Where a green context leaves no room for teams, a schedule without them takes their place."""
        launch = self._watched_launcher(use, sizes, call, wishes)
        may_meet = self._options.autotune or any(kernel.is_cooperative for kernel, _ in call.launches)
        if not (may_meet and self._teams) or is_scheduled(self._module.kernels[use[0]]):
            return launch

        def either(*operands: int | float) -> None:
            nonlocal launch
            try:
                launch(*operands)
            except NoRoom:
                with forks.this.thread, self._lock:
                    self._forgo_teams()
                    apart = self._plan([use], sizes, wishes)[use].call(sizes)
                    self._adopt([apart])
                    launch = self._watched_launcher(use, sizes, apart, wishes)
                launch(*operands)

        return either

    def _watched_launcher(self, use: Use, sizes: Sizes, call: Call, wishes: Wishes) -> Launcher:
        name = use[0]
        device = self._device(name)
        watched = self._options.autotune or self._timings is not None
        if not (watched and call.launches and isinstance(device, floors.Timer)):
            return device.launcher(call)

        def adopt(winner: Call) -> Launcher:
            with forks.this.thread, self._lock:
                self._adopt([winner])
            if self._timings is None or name in self._timings:
                return device.launcher(winner)
            load = floors.kernel_load(self._module, name, sizes)
            return timing.launcher(device, winner, load, functools.partial(self._timings.__setitem__, name))

        variants = self._candidates(use, sizes) if self._options.autotune else []
        if len(variants) < 2 or _constraints(wishes, name) != Constraints():
            return adopt(call)

        def candidates(positions: Sequence[int]) -> dict[int, Call]:
            with forks.this.thread, self._lock:
                built = {at: self._build(name, variants[at]) for at in positions}
                fitting = {at: one for at, one in built.items() if self._fit(name, one).problem is None}
                return {at: one.call(sizes) for at, one in fitting.items()}

        return autotune.launcher(device, call, len(variants), candidates, adopt, self._cache, self._memo.bundle)

    def replace(self, kernel: CompiledKernel, text: str) -> None:
        """Put edited TTIR or PTX in the place of a kernel's code. The parameters and the grid stay as they are."""
        with forks.this.thread, self._lock:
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


def _may_communicate() -> bool:
    """Teams need nearly all of the device, and a kernel that holds some of it may be waiting for a peer."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _template(kernel: Function, lowered: Lowered, kernels: Sequence[CompiledKernel]) -> Call:
    """The call, with expressions for its sizes."""
    types = (value.type for value in (*kernel.args, *kernel.returned))
    operands = (
        extent_bytes(t) if isinstance(t, TensorType) else t if isinstance(t, DType) else DType.I64 for t in types
    )
    fields = (
        tuple(zip(kernels, (launch.programs for launch in lowered.launches), strict=True)),
        tuple(operands),
        len(kernel.returned),
        tuple((extent_bytes(scratch.type), scratch.zeroed) for scratch in lowered.scratch),
        tuple((expr.symbol(symbol), dtype) for symbol, dtype in lowered.symbols),
    )
    return Call._make(fields)


def _asked(choices: Iterable[Choice]) -> list[Question]:
    return [question for choice in choices for question in choice.asked]


def _constraints(wishes: Wishes, name: str) -> Constraints:
    return wishes if isinstance(wishes, Constraints) else dict(wishes or ()).get(name, Constraints())
