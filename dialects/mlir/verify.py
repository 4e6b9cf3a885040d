"""The invariants that span ops: which ops may stand where, and that every name in an expression is declared."""

import re

from braze.dialects.algebra import expr
from braze.dialects.graph import Function, IRError, Module, Op, Value, walk
from braze.dialects.ops.definitions import DEFINITIONS, named_symbols, require
from braze.dialects.ops.elementwise import ELEMENTWISE
from braze.dialects.ops.host import verify_program
from braze.dialects.ops.loop import PROGRAM, is_emitted
from braze.dialects.ops.tensor import CALL
from braze.dialects.reducers import reducer_of
from braze.dialects.types import DType, TensorType, type_symbols

# Passes make up names of these forms for coordinates, axes, checked indices and counters.
RESERVED = re.compile(rf"[dijv]\d+(_\w+)?|{PROGRAM}")

_SCALAR_OPS = {"braze.constant", *(f"braze.{name}" for name in ELEMENTWISE)}
_SCHEDULED_OPS = {"loop.barrier", "loop.arrive", "loop.meet", "scf.for", "scf.if", "scf.yield"}
_KERNEL_FRAME = {"loop.output", "loop.scratch", "loop.stage", "loop.grid", "func.return"}


def verify_module(module: Module) -> None:
    for name in module.symbols:
        if RESERVED.fullmatch(name):
            raise IRError(f"the symbol name '{name}' is reserved for indices", module.main.loc)
    _verify_graph(module)
    verify_program(module)
    for kernel in module.kernels.values():
        _verify_kernel(kernel, frozenset(module.symbols))


def _require_declared(op: Op, names: frozenset[str], declared: frozenset[str]) -> None:
    if undeclared := names - declared:
        require(op, False, f"names '{min(undeclared)}', which is not declared")


def _verify_signature(function: Function, declared: frozenset[str]) -> None:
    names = named_symbols(function.attrs).union(*(type_symbols(arg.type) for arg in function.args))
    _require_declared(Op("func.func", loc=function.loc), names, declared)


def _local_names(op: Op) -> set[str]:
    """The coordinates and index values that a tensor op's expressions may name."""
    if op.name not in ("braze.iota", "braze.view", "braze.gather", "braze.scatter"):
        return set()
    space = op.operands[1] if op.name == "braze.scatter" else op.result
    values = {f"v{at}" for at in range(len(op.attrs.get("bounds", ())))}
    return values | {f"d{dim}" for dim in range(len(space.tensor.shape))}


def _verify_graph(module: Module) -> None:
    declared = frozenset(module.symbols)
    _verify_signature(module.main, declared)
    tensors = {at for at, value in enumerate(module.main.args) if isinstance(value.type, TensorType)}
    for at in set(module.main.attrs.get("braze.donated", ())) - tensors:
        raise IRError(f"'braze.donated' names argument {at}, which is not a tensor of the graph", module.main.loc)
    for op in module.main.ops:
        known = op.name in (CALL, "func.call", "func.return") or op.name in DEFINITIONS
        require(op, known and not op.name.startswith("loop."), "cannot stand in a graph")
        for result in op.results:
            _require_declared(op, type_symbols(result.type), declared)
        if names := named_symbols(op.attrs):
            _require_declared(op, names - _local_names(op), declared)
        if op.name in _SCALAR_OPS:
            require(op, isinstance(op.result.type, TensorType), "must return a tensor in a graph")
        elif op.name == "braze.assign":
            require(op, op.operands[0].op is None, "must assign to an argument of the graph")
        elif op.name == "func.call":
            require(op, op.attrs["callee"] in module.kernels, "must call a kernel or a declaration")


def _verify_kernel(kernel: Function, symbols: frozenset[str]) -> None:
    _verify_signature(kernel, symbols)
    outputs = [op.result for op in kernel.ops if op.name == "loop.output"]
    require(kernel.ops[-1], kernel.returned == outputs, "must return the kernel's outputs, in order")
    axes = frozenset(kernel.attrs.get("loop.axes", ()))
    if both := axes & symbols:
        raise IRError(f"'{min(both)}' is both an axis and a symbol", kernel.loc)
    device = kernel.attrs.get("loop.device")
    if device and any(value.tensor.device != device for value in outputs):
        raise IRError(f"'loop.device' is {device}, where a result of the kernel is not", kernel.loc)
    if "loop.early" in kernel.attrs:
        tensors = {at for at, value in enumerate(kernel.args) if isinstance(value.type, TensorType)}
        if not (kernel.attrs.get("loop.waits") and tensors.issuperset(kernel.attrs["loop.early"])):
            raise IRError("'loop.early' needs 'loop.waits', and must name tensors among the arguments", kernel.loc)
    parameters = frozenset(name for name, _ in kernel.attrs.get("loop.parameters", ()))
    _require_declared(Op("func.func", loc=kernel.loc), parameters, symbols)
    body = [op for op in kernel.ops if op.name not in _KERNEL_FRAME]
    _verify_body(body, symbols | axes, axes, scheduled=False)
    _verify_names(body, symbols | axes)
    for stage in (op for op in kernel.ops if op.name == "loop.stage"):
        require(stage, not body and not is_emitted(kernel), "can stand only beside other stages")
        _require_declared(stage, named_symbols(stage.attrs), symbols)
        own = frozenset(stage.attrs["axes"])
        require(stage, own.isdisjoint(symbols), "gives an axis the name of a symbol")
        require(stage, any(op.name == "loop.store" for op in stage.regions[0].ops), "needs a store")
        _verify_body(stage.regions[0].ops, symbols | own, own, scheduled=False)
        _verify_names(stage.regions[0].ops, symbols | own)
    for grid in (op for op in kernel.ops if op.name == "loop.grid"):
        require(grid, not body, "cannot stand beside unscheduled ops")
        _require_declared(grid, named_symbols(grid.attrs), symbols)
        for part in grid.regions[0].ops:
            require(part, part.name in ("loop.part", "builtin.module"), "cannot stand directly in a grid")
            if part.name == "loop.part":
                _require_declared(part, named_symbols(part.attrs), symbols)
                lanes = frozenset(part.attrs["lanes"])
                require(part, lanes.isdisjoint(symbols | {PROGRAM}), "gives a lane a name that is taken")
                _verify_body(part.regions[0].ops, symbols | lanes | {PROGRAM}, lanes, scheduled=True)
                _verify_names(part.regions[0].ops, symbols | lanes | {PROGRAM})
        _verify_grid(grid, is_lowered="loop.parameters" in kernel.attrs)


def _verify_grid(grid: Op, is_lowered: bool) -> None:
    names = [op.name for op in grid.regions[0].ops]
    if is_lowered:
        require(grid, names == ["builtin.module"], "needs one module, since its kernel has 'loop.parameters'")
        return
    require(grid, set(names) == {"loop.part"}, "needs parts, or a module and 'loop.parameters' on its kernel")
    programs = expr.total(part.attrs["programs"] for part in grid.regions[0].ops)
    require(grid, grid.attrs["programs"] == programs, f"needs as many programs as its parts have, {programs}")


def _verify_names(ops: list[Op], declared: frozenset[str]) -> None:
    """A name stands for one range of values, on which the proofs of bounds rest."""
    made: set[str] = set()
    for op in walk(ops):
        if op.name in ("loop.check", "scf.for"):
            name = op.attrs["name" if op.name == "loop.check" else "loop.counter"]
            require(op, name not in made and name not in declared, f"takes the name '{name}', which is in use")
            made.add(name)


def _verify_for(op: Op, declared: frozenset[str], lanes: frozenset[str]) -> None:
    require(op, {"loop.counter", "loop.carried"} <= op.attrs.keys(), "needs loop.counter and loop.carried")
    require(op, len(op.attrs["loop.carried"]) == len(op.results), "needs one entry in 'loop.carried' for each result")
    _require_declared(op, frozenset().union(*op.attrs["loop.carried"]), lanes)
    ends = [value.op.attrs["value"] for value in op.operands[:3] if value.op and _defined_by(value, "loop.index")]
    if "loop.most" in op.attrs and len(ends) == 2 and not _defined_by(op.operands[1], "loop.index"):
        ends.insert(1, op.attrs["loop.most"])
    counts = len(ends) == 3 and ends[::2] == [0, 1] and expr.symbols(ends[1]) <= declared
    require(
        op, counts, "must count from 0 in steps of 1, each a loop.index, to one that is not data or has 'loop.most'"
    )


def _defined_by(value: Value, *names: str) -> bool:
    return value.op is not None and value.op.name in names


def _verify_body(ops: list[Op], declared: frozenset[str], axes: frozenset[str], scheduled: bool) -> None:
    for op in ops:
        nested = op.name.startswith("loop.") and op.name not in (*_KERNEL_FRAME, "loop.part")
        allowed = scheduled if op.name in _SCHEDULED_OPS else nested or op.name in _SCALAR_OPS
        require(op, allowed and not (scheduled and op.name == "braze.known"), "cannot stand here in a kernel")
        require(op, all(isinstance(result.type, DType) for result in op.results), "must return a number in a kernel")
        checks = {value.op.attrs["name"] for value in op.operands if value.op and value.op.name == "loop.check"}
        _require_declared(op, named_symbols(op.attrs) - checks, declared)
        _require_declared(op, frozenset(op.attrs.get("axes", ())), axes)
        if op.name == "loop.store":
            require(op, _defined_by(op.operands[0], "loop.output", "loop.scratch"), "must write an output or scratch")
        elif op.name == "loop.load":
            require(op, not _defined_by(op.operands[0], "loop.output"), "cannot read an output")
        elif op.name == "loop.reduce" and scheduled:
            require(op, reducer_of(op.attrs).is_plain, "must be of a plain kind once scheduled")
        elif op.name == "loop.contract":
            require(op, ("lanes" in op.attrs) == scheduled, "has 'lanes' exactly when it is scheduled")
            _require_declared(op, frozenset(op.attrs.get("lanes", ())), axes)
        elif op.name == "loop.philox":
            require(op, _defined_by(op.operands[2], "loop.index"), "needs a loop.index as its position")
        elif op.name == "scf.for":
            _verify_for(op, declared, axes)
        elif op.name == "loop.check":
            _require_declared(op, expr.symbols(op.attrs["size"]), declared)
            require(op, scheduled or not op.attrs.get("clamp"), "can clamp only once it is scheduled")
        for block in op.regions:
            counter = {op.attrs["loop.counter"]} if op.name == "scf.for" else set()
            _verify_body(block.ops, declared | counter, axes, scheduled)
