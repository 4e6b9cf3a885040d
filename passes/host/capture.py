"""Whether a host program can be captured as a CUDA graph, and whether replaying it would pay."""

import math
from collections.abc import Iterator, Mapping

from braze.dialects.algebra import expr
from braze.dialects.graph import Module, Op, Value
from braze.dialects.ops.callees import PHILOX_STATE, Callee, callee
from braze.dialects.ops.host import draws, has_effect_on_host, is_idle_seed, layout_of, type_of
from braze.dialects.target import Gpu
from braze.dialects.types import OBJECT, DType, SizeType, TensorType, type_symbols
from braze.passes.host.aliasing import Aliasing, is_foreign
from braze.passes.host.footprint import Sizes, footprint

# The host's time for one step without replay.
LAUNCH_US = 5.0
PRODUCT_US = 12.0
CALL_US = 25.0
# Its time for a replayed call, to begin with.
REPLAY_US = 15.0
# The host has guards and its caller's work to do besides, and a newer device is quicker than the model's. A whole graph
# holds memory, so it is spent only where this much slower a host would hold the device up.
HOST_MARGIN = 3
# Fewer steps cost the host no more than the replay's own bookkeeping.
FEWEST_STEPS = 3
# Replay holds all outputs and the pool at once, so a program larger than this is replayed in bursts.
MOST_BYTES = 512 << 20

# Multiplications and additions of the tensor cores in 16 bits, and of the ordinary cores in 32.
PRODUCT_OPERATIONS_PER_US = {False: 6.0e8, True: 5.0e7}


def is_number(value: Value) -> bool:
    return isinstance(type_of(value), DType | SizeType)


def is_variable(value: Value) -> bool:
    """Whether it is a number, and not one that the sizes settle."""
    return isinstance(type_of(value), DType)


def is_elsewhere(value: Value) -> bool:
    """Whether it is a tensor that is not on the program's device."""
    type = type_of(value)
    return isinstance(type, TensorType) and type.device is not None


def is_host_work(op: Op) -> bool:
    """Whether the op touches only numbers and tensors on the CPU, so that it can run before all the device's work."""
    if op.name not in ("host.alloc", "host.reuse", "host.launch", "host.call"):
        return False
    types = [type_of(value) for value in (*op.operands, *op.results) if not is_number(value)]
    if is_foreign(op) and not op.attrs["target"].startswith("prims."):
        return not types and op.attrs["kind"] == "host" and not op.attrs["target"].startswith("object.")
    return all(isinstance(type, TensorType) and type.device == "cpu" for type in types)


def is_step(op: Op) -> bool:
    """Whether it may put work on the device."""
    return op.name in ("host.launch", "host.call") and not is_host_work(op)


def varying_numbers(module: Module) -> set[Value]:
    """The numbers that may differ between two calls with the same sizes."""
    varying: set[Value] = set()
    for op in module.main.ops:
        if op.name == "host.input" and isinstance(op.operands[0].type, DType):
            varying.add(op.result)
        elif is_host_work(op):
            reads = any(value in varying or not is_number(value) for value in op.operands)
            if reads or op.attrs.get("effect"):
                varying.update(filter(is_number, op.results))
    return varying


def obstacle(module: Module) -> str | None:
    """Why the program cannot be captured."""
    problem = next((problem for _, problem in obstacles(module)), None)
    return problem or (None if any(map(is_step, module.main.ops)) else "it puts no work on the device")


def obstacles(module: Module) -> Iterator[tuple[Op, str]]:
    """Each op that no graph can hold, and why."""
    aliasing, varying = Aliasing(module.main), varying_numbers(module)
    known = frozenset().union(*(type_symbols(value.type) for value in module.main.args))
    read = {value for op in module.main.ops for value in op.operands}
    has_drawn = False
    for op in module.main.ops:
        has_drawn = has_drawn or draws(op)
        if op.name == "host.launch":
            if is_step(op) and any(map(is_elsewhere, op.operands)):
                yield op, f"the kernel {op.attrs['kernel']} uses another device"
        elif op.name == "host.call":
            name = op.attrs["target"].removeprefix("object.")
            if any(type_symbols(type_of(value)) - known for value in op.results):
                yield op, f"{name} gives a size that depends on data"
            elif has_drawn and name == PHILOX_STATE:
                # A graph's kernels get their seed before it starts.
                yield op, "its kernels draw from torch's generator after attention has"
            elif is_step(op) and (problem := _call_problem(module, op, aliasing, varying, read)):
                yield op, f"{name} {problem}"


def _reads_groups_on_host(module: Module, op: Op) -> bool:
    """Where torch has no kernel for a grouped product, it loops over the groups."""
    if not op.attrs["target"].startswith("aten._grouped_mm."):
        return False
    dtypes = {layout_of(value).dtype for value in (op.operands[0], *op.results)}
    return not (isinstance(gpu := module.target, Gpu) and gpu.capability // 10 in (9, 10) and dtypes == {DType.BF16})


def _call_problem(module: Module, op: Op, aliasing: Aliasing, varying: set[Value], read: set[Value]) -> str | None:
    target = callee(op.attrs["target"])
    if target.is_foreign:
        return "may have effects on the host"
    gives_number = any(is_number(value) and value in read for value in op.results)
    if gives_number or target.may_wait or _reads_groups_on_host(module, op):
        return "may wait for the device"
    if has_effect_on_host(op):
        return "draws from torch's generator, or has another effect"
    if not varying.isdisjoint(op.operands):
        return "takes a number that changes between calls"
    kept = [value for value in op.results if value in aliasing.returned]
    # Of several results, one that only later steps use is checked there.
    used = kept if len(op.results) > 1 else op.results
    if any(is_elsewhere(value) and not is_idle_seed(op, value) for value in (*op.operands, *used)):
        return "uses another device"
    if any(type_of(value) == OBJECT for value in (*op.operands, *kept)) or not all(map(aliasing.is_fresh, kept)):
        return "passes on something other than a new tensor"
    return None


def product_operations(target: Callee, tensors: list[TensorType], sizes: Mapping[str, int]) -> int:
    """Of a matrix product, a convolution or attention. 0 for any other call."""
    shapes = [[expr.evaluate(size, sizes) for size in type.shape] for type in tensors if len(type.shape) > 1]
    if len(shapes) < 2:
        return 0
    if target.is_product:
        # Groups that each have a result of their own share the depth between them.
        groups = shapes[-1][0] if len(shapes[-1]) > max(map(len, shapes[:-1])) else 1
        return 2 * math.prod(shapes[-1]) * shapes[-2][-2] // max(groups, 1)
    if target.is_convolution and not target.is_gradient:
        return 2 * math.prod(shapes[-1]) * math.prod(shapes[1][1:])
    if target.is_convolution and len(shapes) > 2:
        return 4 * math.prod(shapes[0]) * math.prod(shapes[2][1:])
    if target.is_attention:
        return (10 if target.is_gradient else 4) * math.prod(shapes[0]) * shapes[min(2, len(shapes) - 1)][-2]
    return 0


class Costs:
    """Of the steps of a program, at given values of the symbols."""

    def __init__(self, module: Module, sizes: Mapping[str, int] | None = None) -> None:
        self._module, self._sizes = module, Sizes(module, sizes)

    def host_us(self, op: Op) -> float:
        if op.name == "host.launch":
            return LAUNCH_US
        return PRODUCT_US if op.attrs.get("out") else CALL_US

    def load_us(self, op: Op) -> float:
        """How long the step would take if it had all of the device busy. Steps that overlap still add this up."""
        types = [type for type in map(type_of, (*op.operands, *op.results)) if isinstance(type, TensorType)]
        rate = self._module.target.memory_bytes_per_us
        if op.name == "host.launch":
            # A kernel that gathers a few rows of a table touches no more elements than it has points.
            axes = self._module.kernels[op.attrs["kernel"]].attrs.get("loop.axes", {}).values()
            points = math.prod(expr.evaluate(extent, self._sizes.values) for extent in axes) if axes else math.inf
            return sum(min(self._sizes.estimate(type), points * type.dtype.itemsize) for type in types) / rate
        wide = bool(types) and types[0].dtype.itemsize > 2
        operations = product_operations(callee(op.attrs["target"]), types, self._sizes.values)
        return max(sum(map(self._sizes.estimate, types)) / rate, operations / PRODUCT_OPERATIONS_PER_US[wide])

    def is_bound_by_device(self, margin: float = HOST_MARGIN) -> bool:
        steps = list(filter(is_step, self._module.main.ops))
        return sum(map(self.load_us, steps)) > margin * sum(map(self.host_us, steps))

    def is_too_large(self) -> bool:
        return footprint(self._module, self._sizes).peak_bytes > MOST_BYTES

    def drawback(self) -> str | None:
        """Why replaying the whole program would not pay."""
        if sum(map(is_step, self._module.main.ops)) < FEWEST_STEPS:
            return "so few launches are as quick without it"
        if self.is_bound_by_device():
            return "the device takes much longer than the host"
        return "it would hold too much memory" if self.is_too_large() else None
