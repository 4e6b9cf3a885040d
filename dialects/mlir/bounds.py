"""What each op claims of its indices, so that it reads and writes nothing but its own tensors.

Only IR that was read from text is held to this. The importer's sizes are those that torch has checked and guards.
"""

from collections.abc import Iterator
from dataclasses import replace

from braze.dialects.algebra import expr
from braze.dialects.algebra.claims import Claim
from braze.dialects.algebra.expr import Size
from braze.dialects.graph import Function, Module, Op, Value
from braze.dialects.ops.host import layout_of
from braze.dialects.ops.loop import PROGRAM, most_trips
from braze.dialects.ops.tensor import coordinates, insert_steps
from braze.dialects.types import TensorType

Extents = tuple[tuple[str, Size], ...]


def open_claims(module: Module) -> tuple[Claim, ...]:
    """Raises `IRError` for an index that is out of bounds. Returns the claims that depend on a call's sizes."""
    claims = [claim for op in module.main.ops for claim in _tensor_claims(op)]
    claims += _host_claims(module.main)
    for kernel in module.kernels.values():
        claims += _kernel_claims(kernel)
    # Layers repeat, and so do their claims.
    distinct = {(claim.index, claim.limit, claim.extents, claim.mask): claim for claim in reversed(claims)}
    first = set(map(id, distinct.values()))
    return tuple(claim for claim in claims if id(claim) in first and claim.stays_open(module.symbols))


def _claim(op: Op, what: str, index: Size, limit: Size | None = None, extents: Extents = ()) -> Claim:
    return Claim(op.loc, f"'{op.name}' op {what}", index, limit, extents)


def _space(type: TensorType) -> Extents:
    return tuple((f"d{dim}", size) for dim, size in enumerate(type.shape))


def _address(type: TensorType) -> Size:
    return expr.dot(coordinates(len(type.shape)), type.strides)


def _span(type: TensorType) -> Size:
    return 0 if 0 in type.shape else type.span


def _tensor_claims(op: Op) -> Iterator[Claim]:
    if op.name not in ("braze.view", "braze.gather", "braze.scatter", "braze.insert"):
        return
    writes = op.name in ("braze.scatter", "braze.insert")
    indexed, walked = op.operands[0].tensor, (op.operands[1] if writes else op.result).tensor
    bounds = op.attrs.get("bounds", ())
    extents = _space(walked) + tuple((f"v{at}", bound) for at, bound in enumerate(bounds))
    if op.name == "braze.insert":
        places = zip(op.attrs["starts"], insert_steps(op), coordinates(len(walked.shape)), strict=True)
        index = [start + step * at for start, step, at in places]
        yield from (_claim(op, "leaves gaps of", step - 1, None, extents) for step in insert_steps(op))
    else:
        index = op.attrs["index"]
    yield from (_claim(op, "has the bound", bound) for bound in bounds)
    for dim, (at, size) in enumerate(zip(index, indexed.shape, strict=True)):
        yield _claim(op, f"{'writes' if writes else 'reads'} dimension {dim} at", at, size, extents)
    if "offset" in op.attrs:
        address = op.attrs["offset"] + _address(walked)
        yield _claim(op, "shares its source's memory at", address, _span(indexed), extents)


def _host_claims(main: Function) -> Iterator[Claim]:
    # The buffer that each view is of, and its offset there; and the first tenant of each buffer's memory.
    places: dict[Value, tuple[Value, Size]] = {}
    blocks: dict[Value, Value] = {}
    for op in main.ops:
        if op.name == "host.view":
            base, offset = places.get(op.operands[0], (op.operands[0], 0))
            places[op.result] = base, (offset := offset + op.attrs["offset"])
            layout = op.attrs["layout"]
            yield _claim(op, "reaches element", offset + _address(layout), _span(layout_of(base)), _space(layout))
        elif op.name == "host.reuse":
            blocks[op.result] = blocks.get(op.operands[0], op.operands[0])
            yield _fits(op, "reaches byte", op.result, blocks[op.result])
        elif op.name == "host.output" and (base := places.get(op.operands[0], op.operands)[0]) in blocks:
            # The runtime gives such memory the size of the output from the start.
            yield _fits(op, "must fill its memory, whose first buffer reaches byte", blocks[base], base)


def _fits(op: Op, what: str, tenant: Value, block: Value) -> Claim:
    layout, room = layout_of(tenant), layout_of(block)
    last = (_address(layout) + 1) * layout.dtype.itemsize - 1
    return _claim(op, what, last, _span(room) * room.dtype.itemsize, _space(layout))


def _kernel_claims(kernel: Function) -> Iterator[Claim]:
    frame = Op("func.func", loc=kernel.loc)
    axes = tuple(kernel.attrs.get("loop.axes", {}).items())
    yield from (_claim(frame, f"gives the axis '{name}' the extent", extent) for name, extent in axes)
    for value in (*kernel.args, *kernel.returned) if kernel.attrs.get("loop.narrow") else ():
        if isinstance(value.type, TensorType):
            last = _address(value.type)
            yield _claim(frame, "is narrow, and has a tensor that reaches", last, 1 << 31, _space(value.type))
    yield from _body_claims(kernel.ops, axes, ())


def _body_claims(ops: list[Op], extents: Extents, around: tuple[Size, ...]) -> Iterator[Claim]:
    """Lowered code is Triton's or LLVM's, and is not looked into."""
    for op in ops:
        if op.name in ("loop.load", "loop.store", "loop.arrive", "loop.meet"):
            checks = [value.op for value in op.operands if value.op and value.op.name == "loop.check"]
            # A value that is stored may be a check too, and then says nothing of the address.
            named = expr.symbols(op.attrs["index"]).union(*map(expr.symbols, op.attrs.get("mask", ())))
            data = {check.attrs["name"]: check.attrs["size"] for check in checks if check.attrs["name"] in named}
            limit = _span(op.operands[0].tensor)
            claim = _claim(op, "accesses element", op.attrs["index"], limit, (*extents, *data.items()))
            yield replace(claim, mask=(*around, *op.attrs.get("mask", ())))
        elif op.name == "loop.check":
            yield _claim(op, "has the size", op.attrs["size"], None, extents)
        elif op.name == "loop.stage":
            axes = tuple(op.attrs["axes"].items())
            yield from (_claim(op, f"gives the axis '{name}' the extent", extent) for name, extent in axes)
            yield from _body_claims(op.regions[0].ops, axes, ())
        elif op.name == "loop.grid":
            yield from _body_claims(op.regions[0].ops, (), ())
        elif op.name == "loop.part":
            yield from _body_claims(
                op.regions[0].ops, ((PROGRAM, op.attrs["programs"]), *op.attrs["lanes"].items()), ()
            )
        elif op.name == "scf.for":
            yield from _body_claims(op.regions[0].ops, (*extents, (op.attrs["loop.counter"], most_trips(op))), around)
        elif op.name == "scf.if":
            test = op.operands[0].op
            holds = test.attrs["mask"] if test and test.name == "loop.test" and not test.operands else ()
            yield from _body_claims(op.regions[0].ops, extents, (*around, *holds))
