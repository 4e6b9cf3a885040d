"""The two halves of a replayed program: the shell that runs at each call, and the body that is captured."""

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from braze.dialects.graph import Module, Op, Value
from braze.dialects.ops.host import draws, is_idle_seed, layout_of, stream_count, stream_of, type_of
from braze.dialects.types import DType, TensorType
from braze.passes.host.aliasing import Aliasing, written_operands
from braze.passes.host.capture import is_elsewhere, is_host_work, is_number, is_step, varying_numbers
from braze.runtime.devices.placement import Machine
from braze.runtime.host import call_encoding
from braze.runtime.host.python_source import PythonSource
from braze.runtime.host.translation import Entry, HeldMemory, HostProgram
from braze.runtime.kernels.bank import KernelBank
from braze.runtime.signatures.formulas import Code, Made, Sizes

_MAKERS = ("host.alloc", "host.reuse", "host.call")


class Interface:
    """What passes between the halves. The graph's variables are the addresses of `tensors`, and then `numbers`."""

    def __init__(self, module: Module) -> None:
        main, aliasing = module.main, Aliasing(module.main)
        self._place = aliasing.place
        self._roots: dict[Value, Value] = {}
        for op in main.ops:
            # An output gets memory of its own, so that a library that wrote an earlier tenant does not pin it.
            if op.name == "host.reuse" and op.result not in aliasing.returned:
                self._roots[op.result] = self.root(op.operands[0])
        steps = list(filter(is_step, main.ops))
        # An idle seed may lie on the host after an ordinary forward call, and on the device after a replayed one.
        touched = {self.root(value) for op in steps for value in op.operands if not is_idle_seed(op, value)}
        made = [value for op in main.ops if op.name in _MAKERS and not is_host_work(op) for value in op.results]
        inputs = {op.result: op.operands[0] for op in main.ops if op.name == "host.input"}
        positions = {value: at for at, value in enumerate(main.args)}
        # The inputs that the graph uses, with their positions, and the memory that the caller gets.
        self.inputs = {v: positions[given] for v, given in inputs.items() if v in touched and _is_on_device(v)}
        self.outputs = [value for value in made if value in aliasing.returned]
        self.tensors = [*self.inputs, *filter(_is_on_device, self.outputs)]
        self.varying = varying_numbers(module)
        self.numbers = list(dict.fromkeys(v for op in steps for v in op.operands if v in self.varying))
        self.variables = {value: at for at, value in enumerate((*self.tensors, *self.numbers))}
        called = {self.root(v) for op in steps if op.name == "host.call" for v in (*op.operands, *op.results)}
        written = {self.root(value) for op in steps for value in written_operands(module, op)}
        # A library hides the addresses that it is given, so these cannot be patched.
        self.pinned = [at for at, value in enumerate(self.tensors) if value in called]
        self.mutated = {at for at, value in enumerate(self.inputs) if value in written}

    def root(self, value: Value) -> Value:
        """The value that first had this memory."""
        base = self._place[value].base
        return self._roots.get(base, base)


def _is_on_device(value: Value) -> bool:
    return isinstance(type_of(value), TensorType) and not is_elsewhere(value)


def bits_of(source: PythonSource, numbers: Sequence[Value], codes: Iterable[str]) -> str:
    """Code for the numbers as a graph's variables."""
    kinds = "".join("d" if type_of(value) is DType.F64 else "q" for value in numbers)
    pack, unpack = struct.Struct(kinds).pack, struct.Struct("q" * len(kinds)).unpack
    return f"{source.constant(unpack)}({source.constant(pack)}({', '.join(codes)}))" if numbers else "()"


class Shell(HostProgram):
    """Allocates the outputs, does the host's own work, and launches a graph.

    If there is none for this call, `run` returns `None`, and has had no effect.
    """

    def __init__(
        self, module: Module, machine: Machine, bank: KernelBank, interface: Interface, replayer: Callable[[Sizes], Any]
    ) -> None:
        self._interface, self._replayer = interface, replayer
        super().__init__(module, machine, bank, {}, Entry())

    def _admit(self, checked: dict[str, tuple[str, TensorType, bool]]) -> None:
        # On the device, the replayer takes only inputs that are like those it captured.
        if hosts := {name: expected for name, expected in checked.items() if expected[1].device}:
            super()._admit(hosts)

    def _unpacking(self) -> list[str]:
        return super()._unpacking()[:1]

    def _walk(self) -> None:
        source, interface, ops = self._source, self._interface, self._module.main.ops
        source.segment.constants["replayer"] = Made(self._replayer)
        with source.block(f"if not replayer.is_ready({', '.join(self._blocks[v].name for v in interface.inputs)})"):
            source.line("return None")
        self._blocks.update((value, self._allocate(layout_of(value))) for value in interface.outputs)
        addresses = source.constant(tuple(Code(f"{self._blocks[v].name}.data_ptr()") for v in interface.tensors))
        blocks = ", ".join(self._blocks[value].name for value in interface.outputs)
        source.line(f"graph = replayer.find({addresses}, arguments, [{blocks}])")
        with source.block("if graph is None"):
            source.line("return None")
        for op in filter(is_host_work, ops):
            source.loc = op.loc
            self._step(op)
        if interface.numbers:
            bits = bits_of(source, interface.numbers, map(self._operand, interface.numbers))
            source.line(f"graph.patch({bits}, {len(interface.tensors)})")
        source.line("graph.launch()")
        source.line("arguments.clear()")


def call_on_buffers(source: PythonSource, way: str, op: Op, buffers: Iterable[str], arguments: Iterable[str]) -> str:
    """Code for a call through `way`, which takes what the functions of `results.py` do."""
    target = source.constant(call_encoding.resolve(op.attrs["target"], {}))
    return f"{way}({', '.join([target, source.constant(tuple(map(Code, buffers))), *arguments])})"


class Body(HostProgram):
    """Runs under capture, on its streams. Its arguments are the inputs, the shell's outputs, and a `Recording`."""

    def __init__(
        self, module: Module, machine: Machine, bank: KernelBank, objects: Mapping[str, Any], interface: Interface
    ) -> None:
        self._interface, self._stream = interface, 0
        self._provided = {value: f"given{at}" for at, value in enumerate(interface.outputs)}
        super().__init__(module, machine, bank, objects, Entry())

    def _admit(self, checked: dict[str, tuple[str, TensorType, bool]]) -> None:
        # A copy would hide which of the kernels' parameters follow the input.
        super()._admit({name: (what, type, False) for name, (what, type, _) in checked.items()})

    def _unpacking(self) -> list[str]:
        return [f"{', '.join([*self._arguments, *self._provided.values(), 'recording'])}, = arguments"]

    def _walk(self) -> None:
        source, interface = self._source, self._interface
        # They are patched in before each launch.
        self._variables.update(dict.fromkeys(interface.varying, "0"))
        vacated: list[str] = []
        one_stream = stream_count(self._module.main) == 1
        for op in self._module.main.ops[:-1]:
            source.loc = op.loc
            if (op.name == "host.alloc" or is_step(op)) and stream_of(op) != self._stream:
                self._stream = stream_of(op)
                source.line(f"recording.switch({self._stream})")
            if op.name in ("host.record", "host.wait"):
                source.line(f"recording.{op.name.removeprefix('host.')}({op.attrs['event']}, {stream_of(op)})")
            elif op.name in ("host.alloc", "host.reuse") and op.result in self._provided:
                self._blocks[op.result] = HeldMemory(self._provided[op.result], layout_of(op.result), aligned=True)
                vacated += [self._blocks[value].name for value in op.operands]
            elif not is_host_work(op) or any(is_number(v) and v not in interface.varying for v in op.results):
                self._step(op)
            # With several streams, only the end of the program is known to be a safe time.
            if vacated and is_step(op) and one_stream:
                source.line(f"del {', '.join(vacated)}")
                vacated.clear()

    def _launch(self, op: Op) -> None:
        variables = (self._interface.variables.get(self._interface.root(value)) for value in op.operands)
        expected = tuple((at, variable) for at, variable in enumerate(variables) if variable is not None)
        self._source.line(f"recording.expected = {self._source.constant(expected)}")
        super()._launch(op)

    def _is_filled(self, op: Op, value: Value) -> bool:
        return value in self._provided and not is_idle_seed(op, value)

    def _invocation(self, op: Op) -> str:
        buffers = [self._provided[value] if self._is_filled(op, value) else "None" for value in op.results]
        if set(buffers) <= {"None"} and not draws(op):
            return super()._invocation(op)
        call = call_on_buffers(self._source, "recording.call", op, buffers, self._call_arguments(op))
        return call + "[0]" * (len(buffers) == 1)

    def _conform(self, value: Value, what: str, foreign: bool) -> None:
        if value not in self._provided:
            super()._conform(value, what, foreign)

    def _leave(self) -> None:
        self._source.line("return []")
