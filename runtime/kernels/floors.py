"""The least time that a step can take: its bytes at the bandwidth of the cache that holds them, or its arithmetic.

Work is never counted too high, and each rate is above the best that this device is seen to reach. So a floor can be too
low, but no step should come in under it.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, runtime_checkable

import torch

from braze.dialects.algebra import expr
from braze.dialects.graph import Module, Op, Value
from braze.dialects.ops.callees import callee
from braze.dialects.ops.host import type_of
from braze.dialects.types import TensorType
from braze.passes.host.capture import product_operations
from braze.passes.nest.kernel import Kernel
from braze.passes.nest.nest import Node
from braze.passes.nest.ragged import ragged_axes
from braze.runtime.devices.interface import Device
from braze.runtime.signatures.layouts import extent_bytes

# Sizes at which bandwidth is measured. The last is far more than any cache holds.
LEVELS = (16 << 10, 128 << 10, 1 << 20, 8 << 20, 32 << 20, 256 << 20)
# The sides of the square products at which arithmetic is measured. On a busy CPU, only a short one runs undisturbed.
SIDES = {"cpu": (256, 512), "cuda": (4096,)}
REPEATS = 3
# Those measurements are of torch's ops, which fall short of the hardware. Steps were seen to beat them by 1.16 times.
HEADROOM = 1.25

_NO_ARITHMETIC = ("load", "store", "index", "check", "constant", "number", "convert")


@runtime_checkable
class Timer(Device, Protocol):
    """A device whose timings mean something."""

    device: torch.device
    is_capturing: Callable[[], bool]

    def time_us(self, run: Callable[[], object], repeats: int) -> float: ...


class Load(NamedTuple):
    """`operations` are counted as a matrix product of elements of `itemsize` bytes counts them."""

    bytes: int = 0
    operations: int = 0
    itemsize: int = 4


_rates: dict[tuple[torch.device, str, int], float] = {}


def _bytes_per_us(timer: Timer, level: int) -> float:
    if (key := (timer.device, "bytes", level)) not in _rates:
        source = torch.ones(level // 4, dtype=torch.float32, device=timer.device)
        # One op goes over the same memory many times, so that no launch is counted and every thread has work.
        again, halves = source.expand(LEVELS[-1] // level, -1), source.chunk(2)
        runs = [lambda: again.sum(1), lambda: again.sum(0)]
        if level == LEVELS[-1]:
            runs = [source.sum, source.zero_, lambda: halves[0].copy_(halves[1])]
        _rates[key] = LEVELS[-1] / min(timer.time_us(run, REPEATS) for run in runs)
    return _rates[key]


def _operations_per_us(timer: Timer, itemsize: int) -> float:
    """A GPU's tensor cores are taken to double their rate each time that the elements halve."""
    if (key := (timer.device, "operations", itemsize)) not in _rates:
        on_gpu, sides = timer.device.type == "cuda", SIDES[timer.device.type]
        # A CPU without instructions for 16 bits is quickest in 32.
        dtypes = [torch.bfloat16] if on_gpu else [torch.float32] + [torch.bfloat16] * (itemsize < 4)
        squares = (torch.ones(side, side, dtype=dtype, device=timer.device) for dtype in dtypes for side in sides)
        rate = max(2 * len(x) ** 3 / timer.time_us(functools.partial(torch.mm, x, x), REPEATS) for x in squares)
        _rates[key] = rate * (2 / itemsize if on_gpu else max(1, 2 / itemsize))
    return _rates[key]


def floor_us(timer: Timer, load: Load, warm: bool) -> float:
    """With `warm`, the bytes may be in any cache that they fit."""
    level = max((level for level in LEVELS if level <= load.bytes), default=LEVELS[0]) if warm else LEVELS[-1]
    with torch.autocast(timer.device.type, enabled=False):
        moving = load.bytes / max(_bytes_per_us(timer, level), _bytes_per_us(timer, LEVELS[-1]))
        computing = load.operations and load.operations / _operations_per_us(timer, load.itemsize)
    return max(moving, computing) / HEADROOM


def _elements(access: Node, extents: Mapping[str, int], sizes: Mapping[str, int]) -> int:
    """How many distinct elements a load or a store is sure to touch. All of a gather's indices may be the same."""
    lengths = dict(extents)
    for term in access.mask:
        named = expr.symbols(term) - sizes.keys()
        slope, rest = expr.factor_out(term, axis := min(named, default=""))
        if named - {axis} or axis not in extents or slope not in (1, -1) or axis in expr.symbols(rest):
            return 0
        # The positions that it masks lie at one end of the axis.
        least = expr.evaluate(rest, sizes) - (extents[axis] - 1) * (slope == -1)
        lengths[axis] = max(0, lengths[axis] + min(0, least))
    steps = []
    for axis in access.free:
        stride, rest = expr.factor_out(access.index, axis)
        if not lengths[axis]:
            return 0
        if axis not in expr.symbols(rest) and expr.symbols(stride) <= sizes.keys():
            steps.append((abs(expr.evaluate(stride, sizes)), lengths[axis]))
    count = span = 1
    for step, length in sorted(pair for pair in steps if pair[0]):
        # Where windows overlap, only every so many of them count.
        apart = -(-span // step)
        count, span = count * -(-length // apart), span + step * (length - 1)
    return count


def kernel_load(module: Module, name: str, sizes: Mapping[str, int]) -> Load:
    """Each element that the kernel is sure to read or write, once, and each op on each element."""
    nest, touched = Kernel.read(module.kernels[name], module.symbols).nest, dict[Value, int]()
    nodes = nest.nodes()
    extents = {axis: expr.evaluate(extent, sizes) for axis, extent in nest.axes.items()}
    # Such an axis is as long as all segments together, and each of them may be empty.
    extents |= dict.fromkeys(ragged_axes(nodes), 0)

    def points(axes: frozenset[str]) -> int:
        return math.prod(extents[axis] for axis in axes)

    for node in (node for node in nodes if node.op in ("load", "store")):
        count, known = _elements(node, extents, sizes), touched.get(node.tensor, 0)
        # Plain stores never meet, but any other two accesses may.
        is_apart = node.op == "store" and not (node.kind or node.checks)
        touched[node.tensor] = known + count if is_apart else max(known, count)
    moved = sum(count * tensor.dtype.itemsize for tensor, count in touched.items())
    products = [node for node in nodes if node.op == "contract"]
    if len(products) > 1:
        # As in attention, whose mask may spare it any share of its work.
        return Load(moved)
    for node in products:
        return Load(moved, 2 * points(node.free.union(node.axes)), min(arg.dtype.itemsize for arg in node.args))
    computed = (node for node in nodes if node.op not in _NO_ARITHMETIC and node.dtype.is_float)
    return Load(moved, sum(points(node.free.union(node.axes)) for node in computed))


def call_load(op: Op, sizes: Mapping[str, int]) -> Load:
    """Of a call of ATen. Other than a product, it may read as little of an operand as it writes."""
    known = callee(op.attrs["target"])
    types = [type for type in map(type_of, (*op.operands, *op.results)) if isinstance(type, TensorType)]
    if known.is_foreign or not types or any(type.symbols - sizes.keys() for type in types):
        return Load()
    counts = [min(expr.evaluate(size, sizes) for size in (extent_bytes(t), t.numel * t.dtype.itemsize)) for t in types]
    # Attention may be causal.
    operations = product_operations(known, types, sizes) // (2 if known.is_attention else 1)
    if not operations:
        counts = [min(count, counts[-1]) for count in counts]
    return Load(sum(counts), operations, types[0].dtype.itemsize)
