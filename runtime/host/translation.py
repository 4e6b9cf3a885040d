"""Turns a host program into one straight-line Python function.

The function is the same for all sizes. It reads the numbers that bind the symbols, looks up a plan, and unpacks from it
every shape, offset and launcher. Kernels take bare addresses, so a view or a reused buffer becomes a tensor only if a
call or the caller needs one.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.graph import Module, Op, Value
from braze.dialects.mlir.lowered import ALIGNMENT
from braze.dialects.ops.callees import PHILOX_STATE, callee
from braze.dialects.ops.host import layout_of, read_values, type_of
from braze.dialects.types import SizeType, TensorType, type_symbols
from braze.passes.host.aliasing import Aliasing, is_foreign, written_operands
from braze.runtime.compat import torch_adapter
from braze.runtime.devices.placement import Machine
from braze.runtime.host import call_encoding, rng
from braze.runtime.host.admission import Admission, Expected, wrong_integer
from braze.runtime.host.call_plans import Segment
from braze.runtime.host.python_source import PythonSource
from braze.runtime.kernels.bank import KernelBank
from braze.runtime.signatures.dtypes import TORCH_DTYPES
from braze.runtime.signatures.formulas import Code, Made, formula
from braze.runtime.signatures.layouts import Layout, conform, extent_bytes
from braze.runtime.signatures.requests import Request
from braze.runtime.signatures.symbols import find_sources, kernel_symbols


class Entry(NamedTuple):
    """A way to call a program."""

    # Whether every input is checked, and other strides are an error. Otherwise inputs are copied to the right ones.
    strict: bool = False
    # The outputs that the caller provides. They follow the inputs among the arguments.
    given: tuple[int, ...] = ()


@dataclass(eq=False)
class HeldMemory:
    """Memory that a variable holds, as a tensor of this layout."""

    name: str
    layout: TensorType
    aligned: bool
    # Whether the program may poison it.
    ours: bool = False
    # The variable that holds its address, once there is one.
    address: str | None = None


class HostProgram:
    """`run(arguments, constraints)` empties the list, so that inputs can be freed as they die. It runs on one stream.

    Inside a capture, a program that has a `captured` form hands over to it.
    """

    def __init__(
        self,
        module: Module,
        machine: Machine,
        bank: KernelBank,
        objects: Mapping[str, Any],
        entry: Entry,
        captured: Callable[..., list[Any]] | None = None,
    ) -> None:
        self._captured = captured
        self._module, self._machine, self._bank, self._objects, self._entry = module, machine, bank, objects, entry
        self._source, self._aliasing = PythonSource(), Aliasing(module.main)
        self._blocks: dict[Value, HeldMemory] = {}
        self._variables: dict[Value, str] = {}
        self._symbols_of = functools.cache(lambda name: kernel_symbols(module.kernels[name], module.symbols))
        self._survey()
        self._enter()
        self._walk()
        self._leave()
        self.segments = self._source.segments
        self.text = self._assemble()
        self.run: Callable[..., list[Any]] = self._source.function(self.text)

    def _walk(self) -> None:
        for op in self._module.main.ops[:-1]:
            self._source.loc = op.loc
            self._step(op)

    def _step(self, op: Op) -> None:
        match op.name:
            case "host.alloc":
                self._alloc(op)
            case "host.reuse":
                self._reuse(op)
            case "host.release":
                self._release(op)
            case "host.launch":
                self._launch(op)
            case "host.call":
                self._call(op)

    def _survey(self) -> None:
        main, place = self._module.main, self._aliasing.place
        self._outputs = [value.op.operands[0] if value.op and value.op.operands else value for value in main.returned]
        self._heirs = {op.operands[0]: op.result for op in main.ops if op.name == "host.reuse"}
        self._launched = {place[value].base for op in main.ops if op.name == "host.launch" for value in op.operands}
        self._used = read_values(main)
        # Values whose layout the program relies on. An op of ATen copes with any strides, but a user's may not.
        relying = [op for op in main.ops if op.name in ("host.view", "host.reuse") or is_foreign(op)]
        self._addressed = self._launched | {place[value].base for op in relying for value in op.operands}
        self._written = {place[value].base for op in main.ops for value in written_operands(self._module, op)}

    def _size(self, e: Size) -> str:
        return self._source.planned(e, expr.symbols(e))

    def _sizes(self, parts: tuple[Size, ...]) -> str:
        return self._source.planned(parts, frozenset().union(*map(expr.symbols, parts)))

    def _layout(self, type: TensorType) -> str:
        return self._source.planned(Layout.template(type, self._machine.place(type)), type.symbols)

    def _hold(self, value: Value, name: str, aligned: bool) -> None:
        type = type_of(value)
        if isinstance(type, TensorType):
            self._blocks[value] = HeldMemory(name, type, aligned)
        else:
            self._variables[value] = name

    def _address(self, block: HeldMemory) -> str:
        if block.address is None:
            block.address = f"p_{block.name}"
            # An address that goes into a plan's key is read before the plan is looked up.
            if block.aligned:
                self._source.line(f"{block.address} = {block.name}.data_ptr()")
        if not block.aligned:
            self._source.segment.unaligned[block.name] = None
        return block.address

    def _operand(self, value: Value) -> Code:
        """The value as Python has it."""
        base, offset = self._aliasing.place[value]
        if base not in self._blocks:
            assert value.op is not None
            return Code(self._size(value.op.attrs["value"]) if value.op.name == "host.size" else self._variables[value])
        block, layout = self._blocks[base], layout_of(value)
        if layout == block.layout and value is base:
            return Code(block.name)
        if layout.dtype is not block.layout.dtype:
            return Code(f"{self._layout(layout)}.over({block.name}, {self._size(offset)})")
        arguments = block.name, self._sizes(layout.shape), self._sizes(layout.strides), self._size(offset)
        return Code(f"{self._source.constant(torch_adapter.reinterpret)}({', '.join(arguments)})")

    def _shadow(self, action: str, block: HeldMemory) -> None:
        if shadow := self._machine.shadow(block.layout):
            size = "" if action == "forget" else f", {self._size(extent_bytes(block.layout))}"
            self._source.line(f"{self._source.constant(shadow)}.{action}({block.name}{size})")

    def _begin(self, values: list[Value], names: list[str], error: type[Exception]) -> None:
        sources = find_sources([type_of(value) for value in values], self._source.bound)
        self._source.begin(Segment(self._module.symbols, self._bank, sources, error))
        self._source.segment.uses.update(*(expr.symbols(s.scale) | expr.symbols(s.rest) for s in sources))
        self._observed.append([source.code(names[source.position]) for source in sources])
        # A plan is made only for sizes at which every index is in bounds.
        for claim in self._module.open_claims:
            if claim.symbols <= self._source.bound and any(source.symbol in claim.symbols for source in sources):
                self._source.planned(Made(claim.check), claim.symbols)

    def _enter(self) -> None:
        main, source, entry = self._module.main, self._source, self._entry
        source.loc = main.loc
        names = [f"a{at}" for at in range(len(main.args))]
        self._arguments = names + [f"out{at}" for at in entry.given]
        self._observed: list[list[str]] = []
        self._begin(main.args, names, ValueError)
        inputs = {op.operands[0]: op.result for op in main.ops if op.name == "host.input"}
        donated = main.attrs.get("braze.donated", ())
        checked: dict[str, tuple[str, TensorType, bool]] = {}
        for at, (argument, name) in enumerate(zip(main.args, names, strict=True)):
            type, value = argument.type, inputs.get(argument)
            if value is not None:
                self._hold(value, name, aligned=False)
            if isinstance(type, SizeType) and type.value != self._bound_by(at) and type_symbols(type) <= source.bound:
                with source.block(f"if {name} != {self._size(type.value)}"):
                    source.line(f"{source.constant(wrong_integer)}('input {at}', {name}, {self._size(type.value)})")
            elif isinstance(type, TensorType) and (
                value in self._addressed or (entry.strict and type.symbols <= source.bound)
            ):
                shared = value in self._aliasing.returned or (value in self._written and at not in donated)
                checked[name] = f"input {at}", type, not (entry.strict or shared)
        self._given: dict[Value, str] = {}
        for at in entry.given:
            self._given.setdefault(self._outputs[at], f"out{at}")
            if (layout := layout_of(self._outputs[at])).symbols - source.bound:
                raise ValueError(f"output {at} cannot be given, since its size depends on data")
            checked[f"out{at}"] = f"output {at}", layout, False
        if checked:
            self._admit(checked)
        if self._machine.simulator:
            source.line(f"{source.constant(self._machine.simulator.shadow)}.clear()")

    def _bound_by(self, position: int) -> Size | None:
        sources = (source for source in self._source.segment.sources if source.position == position)
        return next((source.scale * expr.symbol(source.symbol) + source.rest for source in sources), None)

    def _admit(self, checked: dict[str, tuple[str, TensorType, bool]]) -> None:
        source, place = self._source, self._machine.place
        expected = tuple(Expected(what, Layout.template(t, place(t)), copy) for what, t, copy in checked.values())
        source.require(frozenset().union(*(type.symbols for _, type, _ in checked.values())))
        source.segment.constants["inputs"] = Made(functools.partial(Admission, formula(expected)))
        listed = ", ".join(checked)
        with source.block(f"if not inputs.check({listed}) and (copies := inputs.admit({listed}))"):
            source.line(f"{listed}, = copies")
            source.line(f"return run([{', '.join(self._arguments)}], constraints)")

    def _allocate(self, layout: TensorType) -> HeldMemory:
        source = self._source
        block = HeldMemory(source.fresh("b"), layout, aligned=True, ours=True)
        if allocate := self._machine.allocator(layout):
            dtype = source.constant(TORCH_DTYPES[layout.dtype])
            arguments = f"{self._sizes(layout.shape)}, {self._sizes(layout.strides)}, {dtype}"
            source.line(f"{block.name} = {source.constant(allocate)}({arguments})")
        else:
            source.line(f"{block.name} = {self._layout(layout)}.empty()")
        self._shadow("poison", block)
        return block

    def _alloc(self, op: Op) -> None:
        last, layout = op.result, op.attrs["layout"]
        while last in self._heirs:
            last = self._heirs[last]
        # An output fills its block exactly. So the block can be that very tensor from the start.
        if last in self._aliasing.returned and layout_of(last).symbols <= self._source.bound:
            layout = layout_of(last)
        given = self._given.get(last)
        self._blocks[op.result] = HeldMemory(given, layout, aligned=False) if given else self._allocate(layout)

    def _reuse(self, op: Op) -> None:
        block = self._blocks[op.result] = self._blocks[op.operands[0]]
        if not op.attrs.get("in_place"):
            self._shadow("poison", block)

    def _release(self, op: Op) -> None:
        (value,) = op.operands
        if block := self._blocks.get(value):
            if block.ours:
                self._shadow("forget" if value in self._aliasing.exposed else "release", block)
            self._source.line(f"del {block.name}")
        elif value in self._variables:
            self._source.line(f"del {self._variables[value]}")

    def _request(self, op: Op) -> tuple[str, str]:
        """The variable in which a plan gives the launcher, and code that calls it."""
        source, arguments, places = self._source, [], []
        for at, value in enumerate(op.operands):
            base, offset = self._aliasing.place[value]
            if block := self._blocks.get(base):
                offset = offset * layout_of(value).dtype.itemsize
                arguments.append(self._address(block) + (f" + {self._size(offset)}" if offset != 0 else ""))
                places.append((at, block.name, offset))
            else:
                arguments.append(self._operand(value))
        source.require(self._symbols_of(op.attrs["kernel"]))
        name = source.fresh("kernel")
        source.segment.launches[name] = Request(op, tuple(places))
        return name, f"{name}({', '.join(arguments)})"

    def _launch(self, op: Op) -> None:
        source, (_, call) = self._source, self._request(op)
        other = self._machine.other_gpu(self._module.kernels[op.attrs["kernel"]].attrs.get("loop.device"))
        guard = f"with {source.constant(torch.cuda.device)}({other})"
        with contextlib.nullcontext() if other is None else source.block(guard):
            source.line(call)

    def _call_arguments(self, op: Op) -> list[str]:
        source, name = self._source, op.attrs["target"]

        def decode(attribute: Any) -> Any:
            return call_encoding.decode(
                attribute, operand, lambda e: Code(self._size(e)), self._objects, self._machine.moved
            )

        def operand(position: int) -> Code:
            if not 0 <= position < len(op.operands):
                raise ValueError(f"the call of {name} names operand {position}, and has {len(op.operands)}")
            return self._operand(op.operands[position])

        arguments = [source.constant(argument) for argument in decode(op.attrs.get("args", ()))]
        if keywords := dict(decode(op.attrs.get("kwargs", ()))):
            arguments.append("**" + source.constant(keywords))
        return arguments

    def _invocation(self, op: Op) -> str:
        source, name, arguments = self._source, op.attrs["target"], self._call_arguments(op)
        if name == PHILOX_STATE:
            state = rng.captured_state if isinstance(type_of(op.results[0]), TensorType) else rng.philox_state
            return f"{source.constant(state)}({source.constant(self._machine.device)}, {', '.join(arguments)})"
        if op.attrs.get("out"):
            # Python's own binding of a function parses arguments faster than the op does.
            target = (
                getattr(torch, name.split(".")[1])
                if callee(name).takes_out
                else call_encoding.resolve(name, self._objects)
            )
            arguments.append(f"out={self._operand(op.operands[-1])}")
        else:
            target = torch_adapter.direct(call_encoding.resolve(name, self._objects))
        return f"{source.constant(target)}({', '.join(arguments)})"

    def _call(self, op: Op) -> None:
        call_encoding.require_computation(op)
        source, invocation = self._source, self._invocation(op)
        names = [source.fresh("r") for _ in op.results]
        if not names:
            source.line(invocation)
        elif call_encoding.returns_leaves(op.attrs["target"], len(names)):
            source.line(f"{', '.join(names)} = {invocation}")
        else:
            source.line(f"{', '.join(names)}, = {source.constant(torch_adapter.leaves)}({invocation})")
        for value in written_operands(self._module, op):
            self._shadow("forget", self._blocks[self._aliasing.place[value].base])
        fresh = {value: self._aliasing.is_fresh(value) for value in op.results}
        for value, name in zip(op.results, names, strict=True):
            self._hold(value, name, aligned=fresh[value])
        news = frozenset().union(*(type_symbols(type_of(value)) for value in op.results)) - source.bound
        if news:
            self._begin(op.results, names, RuntimeError)
        for at, value in enumerate(op.results):
            if value in self._blocks and value in self._used and layout_of(value).symbols <= source.bound:
                self._conform(value, f"result {at} of {op.attrs['target']}", is_foreign(op))
        if any(value in self._launched and value in self._blocks and not fresh[value] for value in op.results):
            self._begin([], [], RuntimeError)

    def _conform(self, value: Value, what: str, foreign: bool) -> None:
        source, block = self._source, self._blocks[value]
        name, layout, addressed = block.name, block.layout, value in self._addressed
        if not addressed and value not in self._aliasing.returned:
            return
        repair = f"{source.constant(conform)}({name}, {self._layout(layout)}, {source.constant(what)}"
        repair = f"{name} = {repair}, {addressed}, {block.aligned})"
        doubts = [f"{name} is None", f"{name}.stride() != {self._sizes(layout.strides)}"]
        if addressed:
            doubts.append(f"{name}.shape != {self._sizes(layout.shape)}")
            doubts.append(f"{name}.dtype is not {source.constant(TORCH_DTYPES[layout.dtype])}")
            doubts.append(f"not (address := {name}.data_ptr())")
            doubts += [f"address & {ALIGNMENT - 1}"] * block.aligned
            doubts += [f"{name}.device != {source.constant(self._machine.place(layout))}"] * foreign
            doubts += [f"{name}.is_neg()"] * (not block.aligned)
        with source.block("if " + " or ".join(doubts)):
            source.line(repair)

    def _leave(self) -> None:
        source, results = self._source, [self._operand(value) for value in self._outputs]
        for at in self._entry.given:
            if results[at] != f"out{at}":
                results[at] = Code(f"out{at}.copy_({results[at]})")
        if self._machine.simulator:
            source.line(f"{source.constant(self._machine.simulator.shadow)}.clear()")
        source.line(f"return [{', '.join(results)}]")

    def _unpacking(self) -> list[str]:
        return [f"{', '.join(self._arguments)}, = arguments", "arguments.clear()"] if self._arguments else []

    def _assemble(self) -> str:
        source, machine = self._source, self._machine
        used: set[str] = set()
        for segment in reversed(self.segments):
            segment.carried = tuple(sorted(used))
            used = (used | segment.uses) - {found.symbol for found in segment.sources}
        lines = machine.device_guard(source.constant)
        if self._captured:
            lines.append(f"if {source.constant(torch_adapter.cuda_queries()[2])}():")
            lines.append(f"    return {source.constant(self._captured)}(arguments, constraints)")
        lines += self._unpacking()
        lane = ", ".join([f"{source.constant(threading.get_ident)}()", *machine.streams(source.constant)])
        for at, (segment, observed, body) in enumerate(zip(self.segments, self._observed, source.bodies, strict=True)):
            lines += [f"p_{name} = {name}.data_ptr()" for name in segment.unaligned]
            residues = [f"p_{name} & {ALIGNMENT - 1}" for name in segment.unaligned]
            lines.append(f"key = {', '.join(['constraints', 'known' if at else '()', *observed, *residues, lane])}")
            find, resolve = source.constant(segment.plans.get), source.constant(segment.resolve)
            lines += [f"{', '.join(segment.names)}, = {find}(key) or {resolve}(key)", *body]
        return "def run(arguments, constraints=None):\n" + "".join(f"    {line}\n" for line in lines)
