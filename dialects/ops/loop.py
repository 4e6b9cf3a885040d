"""The kernel level.

A kernel is a function from tensors to tensors, whose body computes numbers. Its attribute `loop.axes` names the loops
and their extents. Nesting follows from dependence: a value varies along the axes that its indices and operands name,
`loop.reduce` closes loops, and `loop.store` runs over those that are left. Reductions that name the same axis are
siblings, and share the values along it.

While it is being scheduled, a kernel is a list of `loop.stage`s. A scheduled one is a list of `loop.grid`s, one for
each launch. There an axis has become a coordinate of the program, the counter of an `scf.for` (its attribute
`loop.counter`), and a lane: a value that names lanes is a tile.

An `index` counts elements from the start of the tensor. A `mask` is a list of expressions, and holds where none is
negative. Expressions name the result of a `loop.check` by its `name`, and list it among the op's `indices`.
"""

import itertools
from typing import Any

from braze.dialects.algebra.expr import Size
from braze.dialects.graph import Function, Op, Value
from braze.dialects.ops.definitions import (
    ANY,
    DEVICE,
    FLAG,
    INT,
    SIZE,
    STRING,
    Kind,
    at_least,
    define,
    dict_of,
    list_of,
    one_of,
    optional,
    pair_of,
    require,
)
from braze.dialects.ops.tensor import (
    COMBINERS,
    FIXED,
    ORDERED,
    REDUCER,
    WRAP,
    product_dtype,
    verify_accumulation,
    verify_decay,
)
from braze.dialects.reducers import reducer_of
from braze.dialects.reducers.combine import COMBINATIONS
from braze.dialects.types import DType, TensorType

MASK = optional(list_of(SIZE))
KERNEL_ATTRS = {
    "loop.axes": optional(dict_of(SIZE)).means("each axis and its extent, until the kernel has stages"),
    "loop.device": optional(DEVICE).means("where it runs, if not on the module's device"),
    "loop.early": optional(list_of(at_least(0))).means("the arguments that it may read before it waits"),
    "loop.in_place": FLAG.means("a result may share its memory with an argument that the kernel reads"),
    "loop.narrow": FLAG.means("set by scheduling: every index fits in 32 bits"),
    "loop.parameters": optional(list_of(pair_of(STRING, one_of("i32", "i64")))).means(
        "set by lowering: the symbols that each launch takes, and their types"
    ),
    "loop.waits": FLAG.means("it may start before the step ahead of it has ended, and waits for that itself"),
}
FOR_ATTRS = {
    "loop.pipeline": optional(at_least(1)).means("how many trips load at once"),
    "loop.most": optional(SIZE).means("for a loop whose end is data, the most trips that it takes"),
    "loop.counter": optional(STRING).means("the name that expressions give its counter"),
    "loop.carried": optional(list_of(list_of(STRING))).means("for each carried value, the lanes that it varies along"),
}

WARPS = (1, 2, 4, 8, 16, 32)
_TILING_COUNTS = {"pipeline": 0, "tile": 1, "unroll": 1, "programs": 1, "trips": 1, "levels": 0, "cached": 0}


def _tiling(value: Any) -> dict[str, Any]:
    fields = dict_of(ANY).read(value)
    STRING.read(fields.get("axis"))
    for name, given in fields.items():
        counts = name in _TILING_COUNTS and type(given) is int and given >= _TILING_COUNTS[name]
        flags = name in ("loop", "chained", "descending", "back") and type(given) is bool
        if not (counts or flags or name == "axis" or (name, given) == ("programs", "each")):
            raise ValueError
    if fields.get("tile", 1).bit_count() != 1:
        raise ValueError
    return dict(fields)


TILING = Kind("a tiling, whose tile is a power of two", _tiling)

# The symbol for a program's number within its `loop.part`.
PROGRAM = "program"
# On a CPU, the device of scratch that each thread has to itself.
THREAD = "thread"


def is_scheduled(kernel: Function) -> bool:
    """Whether its schedule has been chosen, if only in part."""
    return any(op.name in ("loop.stage", "loop.grid") for op in kernel.ops)


def is_emitted(kernel: Function) -> bool:
    return any(op.name == "loop.grid" for op in kernel.ops)


def extents(kernel: Function) -> list[Size]:
    """Of its axes, or once it is emitted of its grids. While none is 0, every launch has programs."""
    axes = [kernel.attrs.get("loop.axes", {}), *(op.attrs["axes"] for op in kernel.ops if op.name == "loop.stage")]
    grids = (op.attrs["programs"] for op in kernel.ops if op.name == "loop.grid")
    return [*(extent for named in axes for extent in named.values()), *grids]


def most_trips(loop: Op) -> Size:
    """What the counter of an `scf.for` stays below."""
    end = loop.operands[1].op
    size: Size = end.attrs["value"] if end and end.name == "loop.index" else loop.attrs["loop.most"]
    return size


def _numbers(op: Op, values: list[Value]) -> None:
    require(op, all(isinstance(value.type, DType) for value in values), "works on numbers")


def _verify_access(op: Op, value: Value) -> None:
    tensor = op.operands[0]
    require(op, isinstance(tensor.type, TensorType), "needs a tensor as its first operand")
    require(op, value.type is tensor.dtype, f"accesses {tensor.type} as {value.type}")


@define("loop.output", "initial*")
def _output(op: Op) -> None:
    """A result of the kernel. It starts as `initial` if that is given, and is otherwise unspecified."""
    require(op, isinstance(op.result.type, TensorType), "returns a tensor")
    require(op, [value.type for value in op.operands] in ([], [op.result.type]), "starts as one tensor of its own type")


@define("loop.load", "tensor indices*", index=SIZE, mask=MASK, zeros=FLAG)
def _load(op: Op) -> None:
    """The element at `index`. Where the mask fails, nothing is read: the value is unspecified, or 0 with `zeros`."""
    _verify_access(op, op.result)


@define(
    "loop.store",
    "tensor value indices*",
    "",
    index=SIZE,
    mask=MASK,
    combine=optional(one_of(*COMBINERS)),
    axes=optional(list_of(STRING)),
)
def _store(op: Op) -> None:
    """Writes `value` at `index`, or combines it atomically, along `axes` and every axis that the op depends on."""
    _verify_access(op, op.operands[1])


@define("loop.index", "indices*", value=SIZE)
def _index(op: Op) -> None:
    """The value of an expression."""
    require(op, op.result.type in (DType.I32, DType.I64), "returns an i32 or an i64")


@define("loop.test", "indices*", mask=list_of(SIZE))
def _test(op: Op) -> None:
    """Whether the mask holds."""
    require(op, op.result.type is DType.BOOL, "returns an i1")


@define("loop.check", "value indices*", name=STRING, size=SIZE, wrap=WRAP, mask=MASK, clamp=FLAG)
def _check(op: Op) -> None:
    """Turns data into an index below `size`. Where the mask holds, any other value is an error at run time.

    With `clamp`, which only a scheduled kernel has, such a value becomes the nearest index instead.
    """
    require(op, op.operands[0].type is DType.I64 and op.result.type is DType.I64, "takes and returns an i64")


@define("loop.philox", "seed offset position")
def _philox(op: Op) -> None:
    """The word of `braze.random` at a row-major position, which must be a `loop.index`."""
    typed = all(value.type is DType.I64 for value in op.operands) and op.result.type is DType.U32
    require(op, typed, "takes three i64 and returns a ui32")


@define("loop.reduce", "value others*", kind=REDUCER, axes=list_of(STRING), ordered=ORDERED, state=optional(STRING))
def _reduce(op: Op) -> None:
    """Reduces along axes, or along lanes once scheduled. `argmax` and `argmin` also take each element's position.

    With `state`, it gives that value of its reducer's state, and takes the inputs that this value depends on.
    """
    _numbers(op, [*op.operands, op.result])
    reducer, given = reducer_of(op.attrs), [value.dtype for value in op.operands]
    verify_accumulation(op, given[0], op.result.dtype)
    if state := op.attrs.get("state"):
        count = reducer.states[state].inputs
        others = (DType.I32, DType.I64) if reducer.positional else (given[0],)
        fits = len(given) == count and all(dtype in others for dtype in given[1:])
        require(op, fits, f"takes {count} inputs for '{state}': positions as i32 or i64, and the rest of one type")
    else:
        positions = [DType.I64] * reducer.positional
        require(op, given[1:] == positions, "takes an i64 position for argmax and argmin, and none otherwise")


@define(
    "loop.contract",
    "left right total*",
    axes=list_of(STRING),
    lanes=optional(list_of(STRING)),
    tf32=FLAG,
    ordered=ORDERED,
    fixed=FIXED,
)
def _contract(op: Op) -> None:
    """The sum of `left * right` along axes, in f32 for narrow floats and in i32 for i8.

    Once scheduled, it is one product of tiles on tensor cores, which is added to `total`. `left` then varies along the
    first of `lanes`, `right` along the second, and both along the one lane in `axes`.
    """
    _numbers(op, [*op.operands, op.result])
    left, right, *total = (value.dtype for value in op.operands)
    require(
        op,
        left is right and product_dtype(left) is op.result.dtype,
        f"cannot sum {left} times {right} in {op.result.dtype}",
    )
    lanes = op.attrs.get("lanes", ())
    tiled = total == [op.result.dtype] and len({*lanes, *op.attrs["axes"]}) == 3 == len(lanes) + 1
    require(
        op,
        tiled or not (total or lanes),
        "needs a total, two lanes and another in 'axes', or else neither of the first",
    )


@define("loop.scan", "value decay*", kind=one_of(*COMBINATIONS), axes=list_of(STRING), ordered=ORDERED)
def _scan(op: Op) -> None:
    """The inclusive running reduction along one axis, or one lane once scheduled. `decay` is as in `braze.scan`."""
    _numbers(op, [*op.operands, op.result])
    verify_decay(op)
    require(op, len(op.attrs["axes"]) == 1, "runs along one axis")
    verify_accumulation(op, op.operands[0].dtype, op.result.dtype)


@define("loop.scratch", zeroed=FLAG)
def _scratch(op: Op) -> None:
    """Memory for one call of the kernel. If `zeroed`, it starts as zeros and the kernel leaves it so."""
    require(op, isinstance(op.result.type, TensorType), "returns a tensor")


@define(
    "loop.stage",
    "",
    "",
    1,
    axes=dict_of(SIZE),
    rounds=INT,
    tilings=optional(list_of(TILING)),
    warps=optional(INT),
    planner=optional(STRING).means("who offered the plan"),
    peel=optional(INT),
    copies=FLAG,
    teams=FLAG,
    cores=optional(at_least(1)),
    neighbours=optional(INT),
    blocks=optional(dict_of(STRING)),
    finishes=FLAG,
)
def _stage(op: Op) -> None:
    """A nest that is being scheduled. It runs after the stages whose scratch it reads.

    Its reductions may be split for `rounds` more launches. A plan gives it `warps` and `tilings`, slowest axis first:
    an `axis` is cut into blocks of `unroll` tiles of `tile` lanes, which `programs` share ("each": one each), and which
    a program takes in turn with `loop`. With `descending`, the first programs take the last blocks, and with `back` so
    do the first trips of a GPU's loop that only stores. With `pipeline`, that many of its trips load at once. A CPU's
    loops also have `trips`, `levels`, `cached` and `chained`. `peel` walks rows from their first address that is a
    multiple of it, `copies` allows copies of operands, and `neighbours` counts the stages that share the device. With
    `cores`, products run on tensor cores, and every loop has that pipeline. With `teams`, the programs along the
    reduced axes meet to finish each reduction, and the stage is never cut.

    Once it is cut, `blocks` maps each axis of its partial results to the axis whose programs that counts. One that
    `finishes` is run by the last program to arrive of the stage before it.
    """
    require(op, ("tilings" in op.attrs) == ("warps" in op.attrs), "needs both 'tilings' and 'warps', or neither")
    require(op, op.attrs.get("warps", 1) in WARPS, "needs 1, 2, 4, 8, 16 or 32 warps")
    require(op, op.attrs["rounds"] >= 0 and op.attrs.get("neighbours", 1) > 0, "has a count that is too small")
    named = [tiling["axis"] for tiling in op.attrs.get("tilings", ())]
    require(op, len(set(named)) == len(named), "has two tilings for one axis")
    named += itertools.chain(*op.attrs.get("blocks", {}).items())
    require(op, all(op.attrs["axes"].get(name, 1) != 1 for name in named), "names an axis that it does not have")


@define("loop.grid", "", "", 1, programs=SIZE, warps=INT)
def _grid(op: Op) -> None:
    """One launch. It holds `loop.part`s, which take the programs in turn, or after lowering a module of TTIR."""
    require(op, op.attrs["warps"] in WARPS, "needs 1, 2, 4, 8, 16 or 32 warps")


@define("loop.part", "", "", 1, programs=SIZE, lanes=dict_of(INT), order=list_of(STRING))
def _part(op: Op) -> None:
    """What some of a launch's programs do. `lanes` has the tiles' extents, and `order` their axes, fastest last."""
    lanes = op.attrs["lanes"]
    require(op, all(size > 0 and size & (size - 1) == 0 for size in lanes.values()), "needs powers of two as lanes")
    require(op, sorted(op.attrs["order"]) == sorted(lanes), "needs each lane once in 'order'")


@define("loop.barrier", "", "")
def _barrier(op: Op) -> None:
    """Orders the program's earlier accesses before its later ones."""


def _has_counters(op: Op) -> bool:
    return isinstance(counters := op.operands[0].type, TensorType) and counters.dtype is DType.I32


@define("loop.arrive", "counters", index=SIZE, count=SIZE)
def _arrive(op: Op) -> None:
    """True in the last of `count` programs to get here. That one sees the others' stores, and resets the counter."""
    require(op, _has_counters(op) and op.result.type is DType.BOOL, "takes a tensor of i32 and returns an i1")


@define("loop.meet", "counters", "", index=SIZE, count=at_least(2))
def _meet(op: Op) -> None:
    """Waits until `count` programs have got here. Each then sees the others' stores, and the counter is reset.

    Its launch is cooperative: all of its programs are on the device at once, or it is refused.
    """
    require(op, _has_counters(op), "takes a tensor of i32")
