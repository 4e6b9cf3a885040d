"""What a runtime needs to know of a kernel that has been lowered to TTIR."""

from dataclasses import dataclass

from braze.dialects.algebra.expr import Size
from braze.dialects.graph import Function
from braze.dialects.mlir import text
from braze.dialects.types import DTYPES, DType, TensorType

# A kernel may take a pointer to be a multiple of this many bytes, unless its variant says otherwise.
ALIGNMENT = 16

# The PTX of a kernel that starts early. It waits until the one ahead has ended, and then lets the next start. Only a
# kernel whose code has that wait is launched early.
START_NEXT = "griddepcontrol.launch_dependents;"
WAIT = "griddepcontrol.wait;"
# Of an address and a size. Where there are more threads than addresses, those past the count would repeat the others.
PREFETCH = (
    "{ .reg .pred p; .reg .u32 t; mov.u32 t, %tid.x; setp.lt.u32 p, t, $3; "
    "@p cp.async.bulk.prefetch.L2.global [$1], $2; }"
)
# Of a counter, the size of a team, and twice that less 1. Each program counts itself in, waits for the others, and
# counts itself out. The last step brings the counter round to 0. Only a cooperative launch may run this.
MEETS = "red.release.gpu.global.inc.u32"
MEET = (
    "{ .reg .pred p; .reg .u32 t; mov.u32 t, %tid.x; setp.ne.u32 p, t, 0; @p bra MET; "
    f"{MEETS} [$1], $3; AGAIN: ld.acquire.gpu.global.u32 t, [$1]; setp.lt.u32 p, t, $2; @p bra AGAIN; "
    "red.relaxed.gpu.global.inc.u32 [$1], $3; MET: }"
)
# Such a kernel is held to so many registers that each processor has room for this many of its threads.
MEETING_THREADS, MEETING_REGISTERS = 1024, 64


@dataclass(frozen=True)
class Launch:
    name: str
    ttir: str
    programs: Size
    warps: int


@dataclass(frozen=True)
class Scratch:
    type: TensorType
    zeroed: bool


@dataclass(frozen=True)
class Lowered:
    """One call of the kernel is these launches, in order, each on a grid of one dimension.

    Every launch takes the same parameters: the kernel's arguments, its results, the scratch, then the symbols. A tensor
    is a pointer to its first element. A number among the arguments is an f64 if it is a float, and otherwise an i64.
    """

    launches: tuple[Launch, ...]
    scratch: tuple[Scratch, ...]
    symbols: tuple[tuple[str, DType], ...]


def is_lowered(kernel: Function) -> bool:
    return "loop.parameters" in kernel.attrs


def describe(kernel: Function) -> Lowered:
    launches = []
    for grid in (op for op in kernel.ops if op.name == "loop.grid"):
        (module,) = grid.regions[0].ops
        name = module.regions[0].ops[0].attrs["sym_name"]
        launches.append(Launch(name, text.format_op(module), grid.attrs["programs"], grid.attrs["warps"]))
    scratch = [
        Scratch(op.result.tensor, op.attrs.get("zeroed", False)) for op in kernel.ops if op.name == "loop.scratch"
    ]
    symbols = [(name, DTYPES[dtype]) for name, dtype in kernel.attrs["loop.parameters"]]
    return Lowered(tuple(launches), tuple(scratch), tuple(symbols))
