"""Lowering for a CPU: from scheduled kernels to `scf`, `vector`, `arith`, `math` and `llvm`. It decides nothing.

Each launch becomes a module with two functions:

    @name(%parameters: !llvm.ptr, %first: i64, %last: i64) -> i32      runs those programs, and returns error flags
    @name_work(%parameters: !llvm.ptr) -> i64                          about how many instructions all of them take

The work is 0 if the programs must run in order, on one thread.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.algebra.facts import Symbol
from braze.dialects.graph import Block, Function, IRError, Module, Op, Raw, Value, walk
from braze.dialects.mlir.lowered import is_lowered
from braze.dialects.ops.elementwise import ELEMENTWISE
from braze.dialects.ops.loop import is_emitted
from braze.dialects.target import Cpu, Target
from braze.dialects.types import DType
from braze.passes.base import Pass
from braze.passes.lower.common.names import launch_names, symbol_names
from braze.passes.lower.llvm.frame import BAD_INDEX, ZERO_DIVISOR, Frame, Section, is_local
from braze.passes.lower.llvm.part import VectorPartLowering
from braze.passes.lower.llvm.vectors import number
from braze.passes.scopes import without_dead

__all__ = ["BAD_INDEX", "WORK", "ZERO_DIVISOR", "LowerToLLVM", "lowered"]

WORK = "_work"
# What a loop whose end is data counts as, in choosing the number of threads.
TRIPS_FROM_DATA = 8


def _function(name: str, args: list[Value], ops: list[Op], result: Value) -> Op:
    signature = Raw(f"({', '.join(str(arg.type) for arg in args)}) -> {result.type}")
    # The engine wraps every function, and would compile a second copy inside the wrapper.
    attrs = {"sym_name": name, "function_type": signature, "llvm.no_inline": None}
    return Op("func.func", [], [], attrs, regions=[Block(args, without_dead([*ops, Op("func.return", [result])]))])


def _instructions(ops: list[Op], symbols: Mapping[str, Symbol]) -> Size:
    """Of the first program, with every trip of a loop as long as its first."""
    total: Size = 0
    for op in ops:
        entry = ELEMENTWISE.get(op.name.removeprefix("braze."))
        inside = expr.total(_instructions(block.ops, symbols) for block in op.regions)
        if op.name == "scf.for" and (limit := op.operands[1].op):
            trips = limit.attrs["value"] if limit.name == "loop.index" else TRIPS_FROM_DATA
            inside *= expr.substitute(trips, dict.fromkeys(expr.symbols(trips) - symbols.keys(), 0))
        total += inside + (entry.cost if entry else 1)
    return total


def _work(name: str, grid: Op, frame: Frame) -> Op:
    # Stores at indices that are data may meet at one address. In order, they give eager's bits and need no atomics.
    stores = [op for op in walk([grid]) if op.name == "loop.store"]
    in_order = any(op.operands[2:] or op.attrs.get("combine") for op in stores)
    parts = [] if in_order else grid.regions[0].ops
    section = Section(frame, {})
    work = section.indices.value(
        expr.total(part.attrs["programs"] * _instructions(part.regions[0].ops, frame.symbols) for part in parts)
    )
    return _function(name + WORK, [frame.parameters], section.vectors.scopes.open[0].ops, work.value)


def _launch(name: str, grid: Op, kernel: Function, symbols: Mapping[str, Symbol], target: Target) -> Op:
    frame = Frame(kernel, grid, symbols, target)
    first, last = Value("i64"), Value("i64")
    body: list[Op] = []
    ends = [first, last]
    before: Size = 0
    for part in grid.regions[0].ops:
        if not isinstance(before, int):
            # Counting on from here, no part adds up the symbolic counts of all before it.
            section = Section(frame, {})
            skipped = section.indices.value(before)
            ends, before = [section.ops.apply("sub", number(end, DType.I64), skipped).value for end in ends], 0
            body += section.vectors.scopes.open[0].ops
        body += VectorPartLowering(part, frame).lower(ends[0], ends[1], before)
        before += part.attrs["programs"]
    errors = Op("llvm.load", [frame.errors], ["i32"])
    functions = [
        _function(name, [frame.parameters, first, last], [*frame.prologue, *body, errors], errors.result),
        _work(name, grid, Frame(kernel, grid, symbols, target)),
    ]
    for callee, signature in frame.callees.items():
        attrs = {"sym_name": callee, "function_type": Raw(signature)}
        functions.append(Op("llvm.func", [], [], attrs, regions=[Block()]))
    module = Op("builtin.module", regions=[Block([], functions)])
    return Op(grid.name, [], [], grid.attrs, grid.loc, [Block([], [module])])


def lowered(kernel: Function, symbols: Mapping[str, Symbol], target: Target) -> Function:
    names = launch_names(kernel)
    ops = [op for op in kernel.ops if not is_local(op)]
    ops = [_launch(names[op], op, kernel, symbols, target) if op in names else op for op in ops]
    parameters = tuple((name, DType.I64.text) for name in symbol_names(kernel, symbols))
    return Function(kernel.name, kernel.args, ops, kernel.attrs | {"loop.parameters": parameters}, kernel.loc)


@dataclass(frozen=True)
class LowerToLLVM(Pass):
    """Turn each launch of a kernel that is scheduled for a CPU into loops over vectors, ready for LLVM.

    Programs become a loop. A load is one instruction where its lanes are neighbours, a transposition in registers where
    several make a square, and otherwise a gather. Scratch on the device `thread` goes on the stack. A module whose
    `braze.target` is a GPU is left alone.
    """

    name = "lower-to-llvm"

    def run(self, module: Module) -> None:
        if not isinstance(module.target, Cpu):
            return
        for name, kernel in module.kernels.items():
            if not is_emitted(kernel):
                raise IRError(f"kernel '{name}' is not scheduled: run --schedule first", kernel.loc)
            if not is_lowered(kernel):
                module.kernels[name] = lowered(kernel, module.symbols, module.target)
