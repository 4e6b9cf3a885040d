"""What is known when a kernel is scheduled, and what the choices then relied on."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.algebra.facts import Facts, Symbol
from braze.dialects.target import Target
from braze.dialects.types import TensorType
from braze.passes.nest.kernel import Kernel
from braze.passes.nest.nest import Nest, expressions
from braze.passes.schedule.plan import MOST_LANES, Constraints

# What a size with no bound is taken to be.
LONG = 1 << 20
# Leaves room for a last tile that hangs over the end of an axis.
LARGEST_NARROW = (1 << 31) - 1 - 64 * MOST_LANES
# Each range lies inside the one before. The last, a sixteenth of the size or less, decides. The others save planning.
RANGE_BITS = (6, 0, -5)


class Question(NamedTuple):
    """Whether a size is at least a number."""

    size: Size
    least: int


@dataclass
class Situation:
    """What is known when a kernel is scheduled. Without `sizes`, the schedule must suit any value of the symbols.

    `multiples` collects the divisors that the planners observed and relied on, which a variant must check. Planners
    learn of `sizes` only by questions, which `asked` collects: other sizes with the same answers have the same plans.
    """

    target: Target
    constraints: Constraints = field(default_factory=Constraints)
    sizes: Mapping[str, int] | None = None
    narrow: bool = False
    multiples: dict[Size, int] = field(default_factory=dict)
    asked: dict[Question, None] = field(default_factory=dict)
    # Whether a result may share its memory with an argument.
    in_place: bool = False
    # How many parts share the launch, and with it the device.
    neighbours: int = 1
    # Whether a product may be balanced over all the processors. The cost model does not see what that gains, so a
    # kernel is priced without.
    balances: bool = True
    # Whether programs may wait for each other.
    teams: bool = True
    # How many of the cheapest candidates to pass over.
    passed_over: int = 0

    def reaches(self, size: Size, least: int, nest: Nest) -> bool:
        """Whether the size is at least that. Without `sizes`, it is taken to be its bound, or else long."""
        if self.sizes is None:
            return min(nest.facts.interval(size)[1], LONG) >= least
        if not isinstance(size, int):
            self.asked[Question(size, least)] = None
        return expr.evaluate(size, self.sizes) >= least

    def divides(self, divisor: int, size: Size, nest: Nest) -> bool:
        if Facts(nest.symbols, self.multiples).divisor(size) % divisor == 0:
            return True
        if self.sizes is None or not expr.symbols(size) <= self.sizes.keys() or self.reaches(size % divisor, 1, nest):
            return False
        self.multiples[size] = math.lcm(divisor, self.multiples.get(size, 1))
        return True


def is_narrow(kernel: Kernel, situation: Situation) -> bool:
    """Whether every index, and each step in computing one, fits in 32 bits. It is proved for a range of sizes."""
    nest = kernel.nest
    nodes = nest.nodes()
    tensors = [value.type for value in (*kernel.args, *kernel.outputs) if isinstance(value.type, TensorType)]
    indices = [*expressions(nodes), *(node.index for node in nodes), *(tensor.span for tensor in tensors)]
    indices += [*nest.axes.values(), *(expr.product(nest.axes[axis] for axis in store.free) for store in nest.stores)]
    indices += [expr.symbol(name) for index in indices for name in expr.symbols(index)]
    scales = (abs(scale) for index in indices for scale in expr.terms_of(index).values())
    if max(scales, default=0) > LARGEST_NARROW:
        return False
    distinct = set(indices)
    named = frozenset().union(*map(expr.symbols, distinct))
    sizes = {name: size for name, size in (situation.sizes or {}).items() if name in named}
    for bits in RANGE_BITS if sizes else RANGE_BITS[:1]:
        ranges = {name: _range(size, bits, nest.symbols[name]) for name, size in sizes.items()}
        facts = Facts(nest.facts.symbols | {name: Symbol(low, end - 1) for name, (low, end) in ranges.items()})
        if narrow := all(abs(end) <= LARGEST_NARROW for index in distinct for end in facts.interval(index)):
            break
    for name, ends in ranges.items():
        for end in ends:
            situation.reaches(expr.symbol(name), end, nest)
    return narrow


def _range(size: int, bits: int, known: Symbol) -> tuple[int, int]:
    """The aligned range that holds the size, and is `bits` bits wider than it."""
    shift = max(0, size.bit_length() + bits)
    low = size >> shift << shift
    return max(low, min(size, known.min)) if isinstance(known.min, int) else low, low + (1 << shift)
