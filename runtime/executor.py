"""The executor: compiles a program from any stage, and runs it."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from braze.dialects.graph import IRError, Module, Op
from braze.dialects.mlir import text
from braze.dialects.ops.host import bursts_of, stream_count
from braze.dialects.ops.loop import is_scheduled
from braze.passes import clock, pipeline
from braze.passes.host.aliasing import written_inputs
from braze.passes.host.capture import Costs, obstacle
from braze.passes.host.footprint import footprint
from braze.passes.host.seed import load_seeds, seed_calls
from braze.passes.typical import typical_sizes
from braze.passes.variants import Constraints
from braze.runtime import forks
from braze.runtime.cache.pass_results import Memo
from braze.runtime.devices.interface import CompiledKernel
from braze.runtime.devices.placement import Machine
from braze.runtime.dumps import Dump
from braze.runtime.host.admission import check_apart, check_kinds, given_outputs
from braze.runtime.host.preparation import apply_options, run_host_passes
from braze.runtime.host.translation import Entry, HostProgram
from braze.runtime.kernels import floors
from braze.runtime.kernels.bank import KernelBank
from braze.runtime.kernels.timing import Timing
from braze.runtime.kernels.wishes import Wishes, checked_wishes
from braze.runtime.marked import MarkedProgram, Marks
from braze.runtime.options import Options
from braze.runtime.signatures.symbols import solve

if TYPE_CHECKING:
    from braze.runtime.replay.bursts import Bursts
    from braze.runtime.replay.policy import Replays


class Executor:
    """A program, as MLIR text or as a module that it takes over. It is safe from several threads and streams.

    Passes run here. Kernels compile when first needed, or at `compile()`. `objects` supplies what the text only names.
    The keyword-only arguments are the backend's own. `memo`, whose subject must identify the program and the options,
    keeps the passes' results between processes.
    """

    # The backend's way in: takes the inputs as a list, and empties it so that they can be freed early.
    run_boxed: Callable[[list[Any]], list[Any]]

    def __init__(
        self,
        program: str | Module,
        device: torch.device | str | int | None = None,
        options: Options | Mapping[str, Any] | None = None,
        objects: Mapping[str, Any] | None = None,
        *,
        keep_stages: bool = False,
        timed: bool = False,
        memo: Memo | None = None,
    ) -> None:
        self.options = options if isinstance(options, Options) else Options.resolve(options)
        self.module = module = text.parse(program) if isinstance(program, str) else program
        self.stages: dict[str, str] = {}
        self.timings: dict[str, Timing] = {}
        self.seconds = clock.new_account()
        self._objects = objects or {}
        memo = memo or Memo()
        self._machine = Machine(module, device, self.options.simulate, memo.bundle)
        self.device = self._machine.device
        self._dump = Dump(self.options.dump)
        try:
            passes = functools.partial(self._run_passes, keep_stages or self._dump.folder is not None)
            with forks.this.thread, clock.phase(pipeline.SHOWING if keep_stages else "verifying", self.seconds):
                module, memo = memo.recall((self.device, self._machine.target()), passes)
            self.module = module
        finally:
            self._dump.stages(self.stages)
        for kernel in module.kernels.values():
            self._machine.runner(kernel.attrs.get("loop.device"))
        self._bank = KernelBank(
            module,
            self._machine.runner,
            self.options,
            self._dump.kernel,
            memo,
            self.timings if timed else None,
            self.seconds,
        )
        self._programs: dict[Entry, HostProgram] = {}
        self._lock = threading.Lock()
        self._written = written_inputs(module)
        self._bursts: Bursts | None = None
        with clock.phase("the host program", self.seconds):
            self._boxed = self._program(Entry())
        self.run_boxed = self._boxed.run
        self._dump.write({"host.py": self._boxed.text})
        self._replays: Replays | None = None
        self._not_replayed = self._set_up_replay()

    def _set_up_replay(self) -> str | None:
        """Returns why there will be none."""
        module, always = self.module, self.options.replay is True
        if not self.options.replay:
            return "the option 'replay' is off"
        if self.device.type != "cuda" and self.options.simulate is None:
            return "it is not on a GPU"
        # With symbols, each signature is judged by itself. A simulated program is judged, and always runs normally.
        deferred = module.symbols and self._machine.has_graphs
        if problem := obstacle(module) or (None if always or deferred else Costs(module).drawback()):
            return problem
        if not self._machine.has_graphs:
            return None
        # The CUDA bindings are not installed everywhere.
        from braze.runtime.replay.policy import Replays

        try:
            self._replays = Replays(module, self._machine, self._bank, self._objects, always)
        except IRError:
            return "its inputs do not give all of its sizes"
        replay, run = self._replays.shell.run, self._boxed.run
        self._dump.write({"replay.py": self._replays.shell.text})

        def replay_or_run(inputs: list[Any]) -> list[Any]:
            outputs = replay(inputs)
            return run(inputs) if outputs is None else outputs

        self.run_boxed = replay_or_run
        return None

    def _fuse(self, stages: dict[str, str] | None) -> None:
        pipeline.run_levels(self.module, [pipeline.FUSION], stages=stages)

    def _run_passes(self, keep_stages: bool) -> Module:
        module, stages = self.module, self.stages if keep_stages else None
        target = self._machine.target()
        if target is not None and not any(map(is_scheduled, module.kernels.values())):
            module.target = target
        apply_options(module, self.options)
        if keep_stages:
            self.stages["import"] = text.format(module)
        self._fuse(stages)
        run_host_passes(module, self.options, stages)
        return module

    def _program(self, entry: Entry) -> HostProgram:
        with forks.this.thread, self._lock:
            if entry not in self._programs:
                self._programs[entry] = self._translate(entry)
            return self._programs[entry]

    def _translate(self, entry: Entry) -> HostProgram:
        draws = self._machine.has_graphs and seed_calls(self.module)
        captured = functools.partial(self._run_captured, entry) if draws else None
        parts = self.module, self._machine, self._bank, self._objects
        if entry != Entry() or not (self._machine.has_graphs and self.bursts):
            return HostProgram(*parts, entry, captured)
        # The CUDA bindings are not installed everywhere.
        from braze.runtime.replay.bursts import BurstingProgram

        program = BurstingProgram(*parts, captured)
        self._bursts = program.bursts
        return program

    @functools.cached_property
    def _captured(self) -> "Executor":
        """The same program for a user's capture, where a seed that is passed by value would never change."""
        module = text.parse(text.format(self.module))
        load_seeds(module)
        return Executor(module, self.device, dataclasses.replace(self.options, replay=False, dump=None), self._objects)

    def _run_captured(self, entry: Entry, arguments: list[Any], constraints: Wishes) -> list[Any]:
        return self._captured._program(entry).run(arguments, constraints)

    def marked(self, marks: Marks, label: Callable[[Op, list[str]], object]) -> Callable[[list[Any]], list[Any]]:
        """Like `run_boxed`, but it never replays, and tells `marks` of each step."""
        return MarkedProgram(self.module, self._machine, self._bank, self._objects, marks, label).run

    def floor_us(self, op: Op, sizes: Mapping[str, int]) -> float:
        """Of a launch or a call amid the program, or 0 if none is known."""
        if not isinstance(timer := self._machine.runner(None), floors.Timer):
            return 0.0
        is_call = op.name == "host.call"
        load = floors.call_load(op, sizes) if is_call else floors.kernel_load(self.module, op.attrs["kernel"], sizes)
        return floors.floor_us(timer, load, warm=True)

    def __call__(
        self,
        *inputs: Any,
        outputs: Sequence[torch.Tensor | None] | None = None,
        constraints: Constraints | Mapping[str, Constraints] | None = None,
    ) -> list[Any]:
        """Check the inputs and run. `outputs` has a tensor to write into, or `None`, for each output.

        `constraints` binds the schedules of all kernels, or of some by their names in the IR.
        """
        main = self.module.main
        check_kinds("input", [value.type for value in main.args], inputs)
        given = given_outputs([value.type for value in main.returned], outputs)
        check_apart(inputs, self._written, outputs or ())
        run = self._program(Entry(strict=True, given=tuple(given))).run
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            return run([*inputs, *given.values()], checked_wishes(self.module.kernels, constraints))

    def compile(self) -> "Executor":
        """Compile every kernel now, for aligned inputs of the sizes that the program hints at."""
        self._compile(pending_only=False)
        return self

    def start_compiling(self) -> None:
        """Let the first kernels that `compile` would make for a GPU compile in the background."""
        self._bank.start(list(self._boxed.segments[0].launches.values()), typical_sizes(self.module))

    def _compile(self, pending_only: bool) -> None:
        requests = [request for segment in self._boxed.segments for request in segment.launches.values()]
        requests = [request for request in requests if not (pending_only and request.op in self._bank.launches)]
        self._bank.prepare(requests, typical_sizes(self.module))

    @property
    def is_simulated(self) -> bool:
        """Whether any kernel runs on the checking interpreter."""
        return self._machine.simulator is not None

    @property
    def is_compiled(self) -> bool:
        return all(op in self._bank.launches for op in self.module.main.ops if op.name == "host.launch")

    @property
    def kernels(self) -> list[CompiledKernel]:
        """The distinct kernels that have been needed, variants included."""
        self._compile(pending_only=True)
        return list(self._bank.used)

    @property
    def launches(self) -> int:
        """Of generated kernels, in a call with the signature that was planned last."""
        self._compile(pending_only=True)
        return sum(self._bank.launches.values())

    def _calls(self, kind: str) -> list[str]:
        calls = (op.attrs for op in self.module.main.ops if op.name == "host.call" and op.attrs["kind"] == kind)
        return [call["target"].removeprefix("object.") for call in calls]

    @property
    def library_calls(self) -> list[str]:
        return self._calls("library")

    @property
    def fallbacks(self) -> list[str]:
        return self._calls("fallback")

    @property
    def refused(self) -> list[str]:
        return list(self.module.attrs.get("braze.refused", ()))

    @property
    def products(self) -> list[str]:
        """A line for each matrix product: its sizes, where it is, "generated" or "library", and why."""
        return list(self.module.attrs.get("braze.product_choices", ()))

    @property
    def streams(self) -> int:
        """How many a replay uses. An ordinary call uses one."""
        return stream_count(self.module.main)

    @property
    def not_replayed(self) -> str | None:
        """Why the program, or the latest of its signatures to be refused, is not replayed whole."""
        problem = self._replays.problem if self._replays else self._not_replayed
        if problem and self._bursts and self._bursts.problem:
            return f"{problem}; nor is a burst of it, since {self._bursts.problem}"
        return problem

    @property
    def bursts(self) -> int:
        """How many runs of steps are replayed apart, when the whole is not."""
        return len(bursts_of(self.module.main)) if self.options.replay else 0

    @property
    def graphs(self) -> int:
        """How many CUDA graphs are held."""
        return sum(held.graphs for held in (self._replays, self._bursts) if held)

    @property
    def buffers(self) -> int:
        return len(footprint(self.module).blocks)

    @property
    def peak_bytes(self) -> int:
        return footprint(self.module).peak_bytes

    @property
    def peak_bytes_without_reuse(self) -> int:
        return footprint(self.module).bytes_without_reuse

    @property
    def plans(self) -> int:
        """How many signatures have a cached plan. Each thread and stream has its own."""
        return sum(len(program.segments[0].plans) for program in list(self._programs.values()))

    def evict(self, *inputs: Any) -> None:
        """Drop the plans and graphs for inputs of these sizes and strides, or all if none are given."""
        sizes: dict[str, int] | None = None
        if inputs:
            check_kinds("input", [value.type for value in self.module.main.args], inputs)
            sources, sizes = self._boxed.segments[0].sources, {}
            solve(sources, [source.read(inputs[source.position]) for source in sources], sizes, self.module.symbols)
        for program in list(self._programs.values()):
            for segment in program.segments[: 1 if inputs else None]:
                segment.evict(sizes)
        if self._replays:
            self._replays.evict(sizes)
        if self._bursts and not inputs:
            self._bursts.clear()

    def replace_kernel(self, kernel: CompiledKernel | str, code: str) -> None:
        """Run edited TTIR or PTX in the place of one of `kernels`, with the same parameters and grid."""
        found = [known for known in self.kernels if known is kernel or known.name == kernel]
        if len(found) != 1:
            names = ", ".join(known.name for known in self.kernels)
            raise ValueError(f"{len(found)} kernels match {kernel!r}: pass one of `kernels`, which are {names}")
        self._bank.replace(found[0], code)
        self.evict()
