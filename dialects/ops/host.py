"""The host level: the steps that the runtime takes, in order.

A `!host.value` is a buffer, a view of one, a number or an object. Its type at the tensor level is in the attributes of
the op that makes it, and `type_of` finds it. The graph keeps its signature: `host.input` and `host.output` convert.
"""

from collections.abc import Container

from braze.dialects.graph import Function, Module, Op, Value
from braze.dialects.ops.callees import callee
from braze.dialects.ops.definitions import FLAG, INT, LAYOUT, SIZE, STRING, TYPE, define, list_of, optional, require
from braze.dialects.ops.tensor import CALL, CALL_ATTRS, TORCH_NAMESPACES, argument_leaves
from braze.dialects.types import OBJECT, DType, SizeType, TensorType, Type

VALUE = "!host.value"
STREAM = optional(INT).means("0, or none, is the caller's")
MOST_STREAMS = 32
BURST = optional(INT).means("the steps with one number may be replayed together")
# They only name memory or a size.
NAMING = ("host.input", "host.output", "host.size", "host.view", "host.reuse")


def is_bufferized(main: Function) -> bool:
    return any(op.name.startswith("host.") for op in main.ops)


def stream_of(op: Op) -> int:
    """0 is the caller's."""
    return int(op.attrs.get("stream", 0))


def stream_count(main: Function) -> int:
    return 1 + max(map(stream_of, main.ops))


def bursts_of(main: Function) -> list[list[Op]]:
    """The steps of each."""
    bursts: dict[int, list[Op]] = {}
    for op in main.ops:
        if "burst" in op.attrs:
            bursts.setdefault(op.attrs["burst"], []).append(op)
    return list(bursts.values())


def type_of(value: Value) -> Type:
    """What the value holds, at either level."""
    op = value.op
    if op is None or value.type != VALUE:
        return value.type
    if op.name == "host.input":
        return op.operands[0].type
    if op.name == "host.size":
        return SizeType(op.attrs["value"])
    held: Type | None = op.attrs["types"][op.results.index(value)] if op.name == "host.call" else op.attrs["layout"]
    return held or OBJECT


def layout_of(value: Value) -> TensorType:
    layout = type_of(value)
    assert isinstance(layout, TensorType), f"expected a tensor, not {layout}"
    return layout


def drops_out(op: Op) -> bool:
    return op.name == "host.call" and callee(op.attrs["target"]).drops_out(op.attrs.get("args", ()))


def draws(op: Op) -> bool:
    """Whether it is attention that advances torch's generator."""
    return drops_out(op) and not callee(op.attrs["target"]).is_gradient


def is_idle_seed(op: Op, value: Value) -> bool:
    """Attention passes a seed and an offset from forward to backward. Without dropout their values mean nothing."""
    type = type_of(value)
    small = isinstance(type, TensorType) and type.numel in (1, 2) and type.dtype in (DType.I64, DType.U64)
    return small and op.name == "host.call" and callee(op.attrs["target"]).is_attention and not drops_out(op)


def has_effect_on_host(call: Op) -> bool:
    """A graph could not repeat it. It can repeat dropout, if the seed never leaves the device."""
    if drops_out(call):
        return not callee(call.attrs["target"]).seeds_on_device
    return bool(call.attrs.get("effect") and call.results)


def may_burst(step: Op, read: Container[Value]) -> bool:
    """Whether a graph could do it on buffers that the program has allocated. Of its results, only those `read` matter.

    A library would keep the numbers of its capture, and an object has no address by which to tell it from the next.
    """
    values = (*step.operands, *(value for value in step.results if value in read))
    types = [type_of(value) for value in values if not is_idle_seed(step, value)]
    if stream_of(step) or any(isinstance(type, TensorType) and type.device for type in types):
        return False
    if step.name != "host.call":
        return step.name == "host.launch"
    if not all(isinstance(type, TensorType) for type in types):
        return False
    target = callee(step.attrs["target"])
    if step.attrs.get("out"):
        return target.takes_out
    is_fresh = bool(step.results) and not (step.attrs.get("aliases") or step.attrs.get("writes"))
    return target.is_library and is_fresh and not (target.may_wait or has_effect_on_host(step))


def read_values(main: Function) -> set[Value]:
    return {value for op in main.ops if op.name != "host.release" for value in op.operands}


def _host_values(op: Op, values: list[Value] | None = None) -> None:
    values = [*op.operands, *op.results] if values is None else values
    require(op, all(value.type == VALUE for value in values), f"works on {VALUE}")


@define("host.input", "argument")
def _input(op: Op) -> None:
    """An argument of the graph."""
    _host_values(op, op.results)


@define("host.output", "value")
def _output(op: Op) -> None:
    """A result of the graph. From here on its memory is the caller's."""
    _host_values(op, op.operands)


@define("host.size", value=SIZE)
def _size(op: Op) -> None:
    """The value of an expression."""
    _host_values(op)


@define("host.alloc", layout=LAYOUT, stream=STREAM)
def _alloc(op: Op) -> None:
    """A new buffer, with unspecified contents. Once released, its memory may serve later work on its `stream`."""
    _host_values(op)


@define("host.reuse", "buffer", layout=LAYOUT, in_place=FLAG)
def _reuse(op: Op) -> None:
    """A new buffer in the memory of an old one, which ends here. With `in_place`, the next launch may still read it."""
    _host_values(op)


@define("host.view", "source", layout=LAYOUT, offset=SIZE)
def _view(op: Op) -> None:
    """The source's memory, from `offset` elements on, under another layout."""
    _host_values(op)


@define("host.launch", "values*", "", kernel=STRING, copy=FLAG, stream=STREAM, burst=BURST)
def _launch(op: Op) -> None:
    """Runs a kernel on its arguments, then the buffers for its results. `copy` marks one that only copies.

    The buffer for a result that has an initial value must already hold that value.
    """
    _host_values(op)


@define(
    "host.call",
    "values*",
    "results*",
    **{name: kind for name, kind in CALL_ATTRS.items() if name != "updates"},
    types=list_of(TYPE),
    writes=optional(list_of(INT)),
    out=FLAG,
    stream=STREAM,
    burst=BURST,
)
def _call(op: Op) -> None:
    """A `braze.call` with results of these `types`, that updates the operands at `writes`.

    With `out`, the last operand is passed as `out=`, and is overwritten.
    """
    _host_values(op)
    require(op, len(op.attrs["types"]) == len(op.results), "needs one entry in 'types' for each result")
    require(op, all(0 <= at < len(op.operands) for at in op.attrs.get("writes", ())), "writes an operand that it lacks")
    require(op, not op.attrs.get("out") or (op.operands and not op.results), "with 'out' needs a buffer and no results")


@define("host.release", "buffer", "")
def _release(op: Op) -> None:
    """Ends a buffer, an input or a call's result, and the views of it."""
    _host_values(op)


@define("host.record", "", "", event=INT, stream=STREAM)
def _record(op: Op) -> None:
    """Numbers the point that a stream has reached. An op with no `stream` is on the caller's."""


@define("host.wait", "", "", event=INT, stream=STREAM)
def _wait(op: Op) -> None:
    """Holds back the later work of a stream until the event's point is reached."""


def verify_program(module: Module) -> None:
    """The invariants that span ops: operands have the layouts that their users expect, and none has ended."""
    for op in module.main.ops:
        if op.name in (CALL, "host.call"):
            _verify_pairs(op)
            _verify_arguments(op)
    if not is_bufferized(module.main):
        return
    base: dict[Value, Value] = {}
    ended: set[Value] = set()
    ending: list[Value] = []
    _verify_events(module.main)
    _verify_bursts(module.main)
    for op in module.main.ops[:-1]:
        require(op, op.name.startswith("host."), "cannot stand in a host program")
        _verify_operands(op, module)
        live = all(base.get(value, value) not in ended for value in op.operands)
        require(op, live, "uses a buffer that has been released or reused")
        if op.name == "host.view":
            base[op.result] = base.get(op.operands[0], op.operands[0])
        elif op.name in ("host.reuse", "host.release"):
            require(op, op.operands[0] not in base, "cannot end a view")
            require(op, op.operands[0] not in ending, "uses a buffer that has been released or reused")
            if op.attrs.get("in_place"):
                ending.append(op.operands[0])
            else:
                ended.add(op.operands[0])
        elif op.name == "host.launch":
            ended.update(ending)
            ending.clear()
    for value in module.main.returned:
        require(module.main.ops[-1], value.op and value.op.name == "host.output", "must return results of host.output")
        assert value.op is not None
        held = value.op.operands[0]
        require(value.op, base.get(held, held) not in ended, "returns a buffer that is later released or reused")


def _verify_events(main: Function) -> None:
    recorded: set[int] = set()
    for op in main.ops:
        require(op, 0 <= stream_of(op) < MOST_STREAMS, f"needs a stream from 0 to {MOST_STREAMS - 1}")
        if op.name == "host.record":
            require(op, op.attrs["event"] not in recorded, "records an event for the second time")
            recorded.add(op.attrs["event"])
        elif op.name == "host.wait":
            require(op, op.attrs["event"] in recorded, "waits for an event that has not been recorded")


def _verify_bursts(main: Function) -> None:
    places = {op: at for at, op in enumerate(op for op in main.ops if op.name not in NAMING)}
    read = read_values(main)
    for steps in bursts_of(main):
        for at, op in enumerate(steps, places[steps[0]]):
            require(op, places[op] == at, "must follow the other steps of its burst directly")
            require(op, may_burst(op, read), "is in a burst, and so may only write this device's buffers, on stream 0")


def _verify_arguments(op: Op) -> None:
    keywords = dict(op.attrs.get("kwargs", ()))
    require(op, len(keywords) == len(op.attrs.get("kwargs", ())), "gives a keyword argument twice")
    leaves = list(argument_leaves((op.attrs.get("args", ()), *keywords.values())))
    used = [leaf["operand"] for leaf in leaves if isinstance(leaf, dict) and "operand" in leaf]
    for at in used:
        require(op, 0 <= at < len(op.operands), f"names operand {at}, and has {len(op.operands)}")
    # This much shows in the text. The runtime, which has the op's schema, applies the rule in full.
    target, gives = op.attrs["target"], op.results or op.attrs.get("out")
    if gives and not used and target.partition(".")[0] in TORCH_NAMESPACES:
        text = any(isinstance(leaf, str) and leaf != keywords.get("device") for leaf in leaves)
        require(op, not text, f"calls '{target}' on text alone, which is no tensor computation")


def _verify_pairs(op: Op) -> None:
    for name in ("aliases", "updates"):
        for pair in op.attrs.get(name, ()):
            valid = len(pair) == 2 and 0 <= pair[0] < len(op.results) and 0 <= pair[1] < len(op.operands)
            require(op, valid, f"needs pairs [result, operand] in '{name}'")
    updates = op.attrs.get("updates", ())
    last = [result for result, _ in updates] == list(range(len(op.results) - len(updates), len(op.results)))
    require(op, last, "needs its last results in 'updates', in order")
    for result, operand in updates:
        type = op.results[result].type
        require(op, isinstance(type, TensorType) and type == op.operands[operand].type, "updates a tensor to its type")


def _verify_operands(op: Op, module: Module) -> None:
    if op.name == "host.input":
        require(op, op.operands[0].op is None, "must take an argument of the graph")
        return
    types = [type_of(value) for value in op.operands]
    if op.name == "host.output":
        require(op, types[0] == op.result.type, f"returns {types[0]} as {op.result.type}")
    elif op.name == "host.view":
        alike = isinstance(types[0], TensorType) and types[0].dtype is op.attrs["layout"].dtype
        require(op, alike, "needs a tensor of its own element type")
    elif op.name == "host.reuse":
        alike = isinstance(types[0], TensorType) and types[0].device == op.attrs["layout"].device
        require(op, alike, "needs a tensor on its own device")
    elif op.name == "host.launch":
        name = op.attrs["kernel"]
        require(op, name in module.kernels, f"names '{name}', which is not a kernel")
        expected = [value.type for value in (*module.kernels[name].args, *module.kernels[name].returned)]
        require(op, types == expected, f"needs operands of the types ({', '.join(map(str, expected))})")
