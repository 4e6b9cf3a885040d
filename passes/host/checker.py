"""Proves that a host program computes what its graph did. It shares no analysis with the passes that it checks.

Both are run on symbols. A step's results are named by the step and by what it read, and each block of memory holds the
last thing written to it. So a step that reads an overwritten value is one that the graph never took.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from braze.dialects.algebra.expr import Size
from braze.dialects.algebra.facts import Facts
from braze.dialects.graph import Function, Module, Op, Value
from braze.dialects.ops.callees import callee
from braze.dialects.ops.definitions import require
from braze.dialects.ops.host import type_of
from braze.dialects.ops.tensor import CALL
from braze.dialects.types import SizeType, TensorType, Type
from braze.passes.host.races import check_overlaps, check_streams
from braze.passes.nest import may_overwrite

UNSPECIFIED = "unspecified"


class Read(NamedTuple):
    """The elements of a layout, from `offset` elements into a named value."""

    name: Hashable
    offset: Size
    type: Type


# What is done, and to what.
Step = tuple[Hashable, tuple[Read, ...]]


def _read(name: Hashable, offset: Size, type: Type) -> Read:
    return Read(name, 0 if name == UNSPECIFIED else offset, type)


def _copied(source: Read, type: Type) -> Read:
    return source if source.type == type else Read(("copy", source), 0, type)


def _loaded(kernel: Function) -> list[int]:
    sources = {op.operands[0] for op in kernel.ops if op.name == "loop.load"}
    return [at for at, value in enumerate(kernel.args) if value in sources or not isinstance(value.type, TensorType)]


def _started(kernel: Function) -> list[Value | None]:
    """For each result, the argument that it starts as."""
    return [next(iter(op.operands), None) for op in kernel.ops if op.name == "loop.output"]


def _call_key(op: Op, reads: Sequence[Read], effects: Counter[str]) -> Step:
    effects["all"] += bool(op.attrs.get("effect"))
    turn = effects["all"] if op.attrs.get("effect") else None
    return (op.attrs["target"], repr((op.attrs.get("args", ()), op.attrs.get("kwargs", ()))), turn), tuple(reads)


class Meaning:
    """What a fused graph computes. Make it before bufferization, and `check` the module afterwards."""

    def __init__(self, module: Module) -> None:
        main = module.main
        self.steps: dict[Step, int] = {}
        reads = {value: Read(("input", at), 0, value.type) for at, value in enumerate(main.args)}
        self.inputs = list(reads.values())
        bases: dict[Value, Value] = {}
        effects: Counter[str] = Counter()
        for op in main.ops[:-1]:
            operands = [reads[value] for value in op.operands]
            if op.name == "braze.assign":
                self.inputs[main.args.index(op.operands[0])] = _copied(operands[1], op.operands[0].type)
            elif op.name == "braze.view":
                reads[op.result] = _read(operands[0].name, operands[0].offset + op.attrs["offset"], op.result.type)
                bases[op.result] = bases.get(op.operands[0], op.operands[0])
            elif op.name in (CALL, "func.call"):
                if op.name == CALL:
                    key = _call_key(op, operands, effects)
                else:
                    kernel = module.kernels[op.attrs["callee"]]
                    starts = [operands[kernel.args.index(start)] for start in _started(kernel) if start]
                    key = kernel.name, (*(operands[at] for at in _loaded(kernel)), *starts)
                step = self.steps.setdefault(key, len(self.steps))
                reads.update((value, Read((step, at), 0, value.type)) for at, value in enumerate(op.results))
            else:
                reads[op.result] = Read(UNSPECIFIED, 0, op.result.type)
        self.outputs = [reads[value] for value in main.returned]
        # Outputs with equal owners share memory, and no others do. An input's number stands for it.
        owners = [bases.get(value, value) for value in main.returned]
        self.owners = [main.args.index(owner) if owner.op is None else owner for owner in owners]

    def check(self, module: Module) -> None:
        """Raise `IRError` at the first op that goes wrong."""
        _Run(self, module).run()
        check_streams(module)
        check_overlaps(module)


@dataclass(eq=False)
class _CheckedBlock:
    layout: Type
    # The last write: what it wrote, and at which offset.
    content: Read
    start: Size = 0
    writes: int = 0
    # For a call's result that may be a view: the blocks that it may be of, and their `writes` at the time.
    views: dict["_CheckedBlock", int] = field(default_factory=dict)
    # Whether code outside the program may hold it.
    lent: bool = False


class _Run:
    def __init__(self, meaning: Meaning, module: Module) -> None:
        self.meaning, self.module = meaning, module
        self.facts = Facts(module.symbols)
        self.inputs = [_CheckedBlock(v.type, Read(("input", at), 0, v.type)) for at, v in enumerate(module.main.args)]
        self.places: dict[Value, tuple[_CheckedBlock, Size]] = {
            v: (b, 0) for v, b in zip(module.main.args, self.inputs, strict=True)
        }
        self.released: set[_CheckedBlock] = set()
        self.effects: Counter[str] = Counter()
        self.taken: set[int] = set()

    def read(self, op: Op, value: Value) -> Read:
        block, offset = self.places[value]
        type = type_of(value)
        intact = all(other.writes == writes for other, writes in block.views.items())
        require(op, intact, "reads a call's view of memory that has been overwritten")
        require(op, block not in self.released, "reads memory that has been released")
        return _read(block.content.name, block.content.offset + offset - block.start, type)

    def write(self, op: Op, value: Value, content: Read) -> None:
        block, offset = self.places[value]
        require(op, not (block.lent or block.views), "overwrites memory that a call may still hold")
        block.content, block.start = content, offset
        block.writes += 1

    def step(self, op: Op, key: Step) -> int:
        steps = self.meaning.steps
        if key not in steps:
            # Where the graph reads unspecified contents, any will do.
            key = next((known for known in steps if known[0] == key[0] and _refines(key[1], known[1])), key)
        require(op, key in steps, "reads a value that has been overwritten, or was never written")
        self.taken.add(steps[key])
        return steps[key]

    def shares(self, value: Value, block: _CheckedBlock) -> bool:
        own = self.places[value][0]
        return own is block or block in own.views

    def run(self) -> None:
        for op in self.module.main.ops[:-1]:
            if op.name == "host.launch":
                self.launch(op)
            elif op.name == "host.call":
                self.call(op)
            elif op.name in ("host.alloc", "host.size"):
                type = type_of(op.result)
                self.places[op.result] = _CheckedBlock(type, Read(UNSPECIFIED, 0, type)), 0
            elif op.name == "host.release":
                self.released.add(self.places[op.operands[0]][0])
            elif op.name not in ("host.record", "host.wait"):
                block, offset = self.places[op.operands[0]]
                self.places[op.result] = block, offset + op.attrs.get("offset", 0)
                if op.name == "host.reuse":
                    self.reuse(op, block)
        self.finish(self.module.main.ops[-1])

    def reuse(self, op: Op, block: _CheckedBlock) -> None:
        layout = op.attrs["layout"]
        assert isinstance(block.layout, TensorType)
        require(op, self.facts.nonnegative(_bytes(block.layout) - _bytes(layout)), "may need more than its block has")
        if not op.attrs.get("in_place"):
            self.write(op, op.result, Read(UNSPECIFIED, 0, layout))

    def launch(self, op: Op) -> None:
        kernel = self.module.kernels[op.attrs["kernel"]]
        arguments, results = op.operands[: len(kernel.args)], op.operands[len(kernel.args) :]
        blocks = [self.places[value][0] for value in results]
        require(op, len(set(blocks)) == len(blocks), "writes two results to one block")
        loaded = _loaded(kernel)
        for result, (value, block) in enumerate(zip(results, blocks, strict=True)):
            for at in (at for at in loaded if self.shares(arguments[at], block)):
                aligned = self.places[arguments[at]] == self.places[value]
                safe = aligned and kernel.attrs.get("loop.in_place") and may_overwrite(kernel, at, result)
                require(op, safe, f"overwrites argument {at} with result {result} while it still reads it")
        if op.attrs.get("copy"):
            self.write(op, results[0], _copied(self.read(op, arguments[0]), type_of(results[0])))
            return
        starts = [value for value, start in zip(results, _started(kernel), strict=True) if start]
        reads = [self.read(op, value) for value in (*(arguments[at] for at in loaded), *starts)]
        step = self.step(op, (kernel.name, tuple(reads)))
        for at, value in enumerate(results):
            self.write(op, value, Read((step, at), 0, type_of(value)))

    def call(self, op: Op) -> None:
        out = op.attrs.get("out", False)
        operands = op.operands[: len(op.operands) - out]
        written = [len(operands)] if out else list(op.attrs.get("writes", ()))
        for at in written:
            block = self.places[op.operands[at]][0]
            sharing = [other for other, value in enumerate(op.operands) if other != at and self.shares(value, block)]
            require(op, not sharing, f"writes operand {at}, which shares memory with another")
        step = self.step(op, _call_key(op, [self.read(op, value) for value in operands], self.effects))
        for result, at in enumerate(written, len(op.results)):
            self.write(op, op.operands[at], Read((step, result), 0, type_of(op.operands[at])))
        foreign = callee(op.attrs["target"]).is_foreign
        for at, value in enumerate(op.results):
            type = type_of(value)
            self.places[value] = _CheckedBlock(type, Read((step, at), 0, type), lent=foreign), 0
        for result, operand in op.attrs.get("aliases", ()):
            base = self.places[op.operands[operand]][0]
            self.places[op.results[result]][0].views.update({**base.views, base: base.writes})
        if foreign and "writes" not in op.attrs:
            for block in (self.places[value][0] for value in operands):
                block.lent = block.lent or block not in self.inputs

    def finish(self, end: Op) -> None:
        meaning, main = self.meaning, self.module.main
        require(end, len(self.taken) == len(meaning.steps), "is reached without a step of the graph")
        donated = main.attrs.get("braze.donated", ())
        for at, (block, expected) in enumerate(zip(self.inputs, meaning.inputs, strict=True)):
            if at not in donated or expected.name != ("input", at):
                held = _read(block.content.name, block.content.offset - block.start, expected.type)
                require(end, _refines([held], [expected]), f"leaves the wrong value in input {at}")
        owners: dict[_CheckedBlock, Hashable] = {block: at for at, block in enumerate(self.inputs) if at not in donated}
        for at, (value, expected, owner) in enumerate(zip(main.returned, meaning.outputs, meaning.owners, strict=True)):
            block, offset = self.places[value]
            if isinstance(value.type, SizeType):
                continue
            require(end, owners.setdefault(block, owner) == owner, f"returns output {at} in memory that is another's")
            if isinstance(owner, int):
                # By reference: it shows whatever has been assigned to the input.
                require(end, (block, offset) == (self.inputs[owner], expected.offset), f"must return input {owner}")
                require(end, owner not in donated or block.writes == 0, f"returns input {owner} overwritten")
                continue
            held = _read(block.content.name, block.content.offset + offset - block.start, value.type)
            require(end, block not in self.released and _refines([held], [expected]), f"returns the wrong output {at}")
            if isinstance(block.layout, TensorType):
                exact = _bytes(block.layout) == _bytes(owner.tensor)
                require(
                    end, exact or block.layout == owner.type, f"returns output {at} in a larger block than it needs"
                )


def _bytes(layout: TensorType) -> Size:
    return layout.numel * layout.dtype.itemsize


def _refines(actual: Sequence[Read], expected: Sequence[Read]) -> bool:
    pairs = zip(actual, expected, strict=False)
    return len(actual) == len(expected) and all(a == b or (b.name, b.type) == (UNSPECIFIED, a.type) for a, b in pairs)
