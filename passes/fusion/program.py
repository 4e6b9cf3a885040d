"""A graph's ops as steps that fusion can merge, with kernels kept as nests until the end."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from braze.dialects.graph import Location, Module, Op, Value
from braze.dialects.ops.host import is_bufferized
from braze.dialects.ops.loop import is_scheduled
from braze.dialects.ops.tensor import CALL, CONTRACT
from braze.dialects.target import Gpu
from braze.dialects.types import TensorType, type_symbols
from braze.passes.fusion.inline import Inliner
from braze.passes.fusion.products import (
    MOST_SHALLOW,
    Region,
    Shape,
    elements,
    library_us,
    note,
    stored_us,
    sums_beside_products,
    unstored,
)
from braze.passes.fusion.storage import COMPUTED, Storage, base_of, is_alias, is_computed, is_tiny
from braze.passes.nest.kernel import Kernel, add_kernel
from braze.passes.schedule.estimate import kernel_us

# The cost model is rough, and a library's speed is known. So its price counts for this much of itself.
TRUST = 0.9
# But where kernels overlap, one with this few rows fetches its weights for so long before a call could start.
STREAMED_ROWS, OVERLAP_US = 16, 1.0
LEAST_CHAIN = 3
# The elements of an input that is so small that the launch is all that its update costs.
MOST_DEFERRED = 1024


@dataclass(eq=False)
class Step:
    """A call of `kernel`, or else `op`. `depth` rises along every dependence.

    While a matrix product has merged with nothing it may still go to the library, and is written back as `product`.
    """

    operands: list[Value]
    results: list[Value]
    loc: Location
    kernel: Kernel | None = None
    op: Op | None = None
    product: Op | None = None
    position: int = 0
    depth: int = 0
    before: dict[Step, None] = field(default_factory=dict)
    after: dict[Step, None] = field(default_factory=dict)


def can_fuse(module: Module) -> bool:
    return not is_bufferized(module.main) and not any(map(is_scheduled, module.kernels.values()))


def has_few_rows(module: Module, op: Op, most: int) -> bool:
    """Whether it is a matrix product whose time goes to reading one deep operand."""
    if op.name != CONTRACT:
        return False
    batch, rows, columns, depth = Shape.of(module, op)
    return batch == 1 and min(rows, columns) <= most < max(rows, columns) and depth > MOST_SHALLOW // 4


class Program:
    """Reading a module gives each stored tensor a kernel. `readers` has the steps that take each value."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.steps: list[Step] = []
        self.readers: dict[Value, dict[Step, None]] = defaultdict(dict)
        self.writers: dict[Value, Step] = {}
        chained = sum(op.name in (CONTRACT, "func.call") for op in module.main.ops) > LEAST_CHAIN
        self._overlaps = chained and isinstance(module.target, Gpu) and module.target.overlaps_launches
        self._costs: dict[Kernel, float] = {}
        self._kernels: dict[tuple[Any, ...], Kernel] = {}
        known = {name: self.intern(Kernel.read(function, module.symbols)) for name, function in module.kernels.items()}
        _isolate_updates(module)
        regions = unstored(module)
        while dear := self._read(known, regions):
            regions = {product: region for product, region in regions.items() if product not in dear}
        undecided = {step.product for step in self.steps}
        for op in (op for op in module.main.ops if op.name == CONTRACT and op not in undecided):
            why = "it is tiny, and the library would pad it" if is_tiny(op) else "its large operand is not stored"
            note(module, op, "generated", "it is shallow and only reduced, so is not stored" if op in regions else why)
        self._drop_unused()
        for position, step in enumerate(self.steps):
            step.position = position
            self.register(step)
        self.deferred = set(filter(self._is_deferred, self.steps))

    def _is_deferred(self, step: Step) -> bool:
        """Whether it only updates small inputs, such as counters, whose old values other steps need.

        It then runs last and in place. Merged with another, it would have to write elsewhere, and be copied.
        """
        users = [reader for value in step.results for reader in self.readers[value]]
        if (
            step.kernel is None
            or step.kernel.initial
            or not all(user.op and user.op.name == "braze.assign" for user in users)
        ):
            return False
        small = all(v.op is None and elements(self.module, v) <= MOST_DEFERRED for v in step.operands)
        targets = [user.operands[0] for user in users]
        return (
            small
            and set(targets) <= set(step.operands)
            and all(self.readers[target].keys() - {step, *users} for target in targets)
        )

    def intern(self, kernel: Kernel) -> Kernel:
        return self._kernels.setdefault(kernel.key(), kernel)

    def kernel_us(self, kernel: Kernel) -> float:
        if kernel not in self._costs:
            self._costs[kernel] = kernel_us(kernel, self.module.target)
        return self._costs[kernel]

    def is_brief(self, kernel: Kernel) -> bool:
        """Whether its launch is most of its time."""
        return self.kernel_us(kernel) <= 2 * self.module.target.launch_us

    def library_us(self, product: Op) -> float:
        if self.module.attrs.get("braze.products") == "fused" or product.attrs.get("fixed"):
            return math.inf
        us = library_us(self.module, product)
        return us + OVERLAP_US if self._overlaps and has_few_rows(self.module, product, STREAMED_ROWS) else TRUST * us

    def step_us(self, step: Step) -> float:
        assert step.kernel is not None
        return min(self.kernel_us(step.kernel), self.library_us(step.product) if step.product else math.inf)

    def _read(self, known: Mapping[str, Kernel], regions: Mapping[Op, Region]) -> set[Op]:
        """Make the steps. Returns the products of `regions` that would be cheaper stored after all."""
        values = {value for region in regions.values() for value in region.values}
        storage, self.steps = Storage(self.module, values), []
        computing: dict[Step, frozenset[Op]] = {}
        broken: set[Op] = set()
        for op in self.module.main.ops:
            if op.name == "func.call":
                self.steps.append(Step(op.operands, op.results, op.loc, known[op.attrs["callee"]]))
            elif op.name not in COMPUTED or op.result in storage.views:
                self.steps.append(Step(op.operands, op.results, op.loc, op=op))
            elif op.result in storage.stored:
                step, computed = self._outline(storage, op)
                self.steps.append(step)
                if inlined := frozenset(computed & regions.keys()):
                    computing[step] = inlined
                elif op.name == CONTRACT and step.kernel and not is_tiny(op):
                    has_operands = all(
                        not is_computed(base) or base in storage.stored for base in map(base_of, op.operands)
                    )
                    step.product = op if has_operands or "fixed" not in op.attrs else None
                    # Something on the way here is stored after all, so the library must find its operands stored too.
                    if not has_operands:
                        broken.update(product for product, region in regions.items() if op in region.sinks)
        return broken or self._too_dear(computing, regions)

    def _too_dear(self, computing: Mapping[Step, frozenset[Op]], regions: Mapping[Op, Region]) -> set[Op]:
        """Products that share a kernel are judged together. A statistic that another of its shape needs, as a sum does
        its row's maximum, will merge into that one's kernel.
        """
        absorbed = {value for step in computing for value in step.operands if value.type == step.results[0].type}
        absorbed.update(value for region in regions.values() for value in sums_beside_products(self.module, region))
        groups: dict[frozenset[Op], list[Step]] = {}
        for step, products in computing.items():
            linked = [group for group in groups if group & products]
            steps = [other for group in linked for other in groups.pop(group)]
            groups[products.union(*linked)] = steps + [step] * absorbed.isdisjoint(step.results)
        dear: set[Op] = set()
        for group, steps in groups.items():
            forced = self.module.attrs.get("braze.products") == "fused"
            limit = math.inf if forced else stored_us(self.module, {product: regions[product] for product in group})
            if not sum(map(self.step_us, steps)) < limit:
                dear |= group
        return dear

    def _outline(self, storage: Storage, op: Op) -> tuple[Step, set[Op]]:
        """Also returns the ops that it computes."""
        if 0 in op.result.tensor.shape:
            return Step([], op.results, op.loc, op=Op("braze.empty", loc=op.loc)), set()
        inliner = Inliner(self.module, storage, op)
        initial = {op.result: inliner.initial} if inliner.initial else {}
        kernel, operands = Kernel.around(inliner.nest, op.results, initial)
        return Step(operands, op.results, op.loc, self.intern(kernel)), inliner.computed

    def _drop_unused(self) -> None:
        used: set[Value] = set()
        kept = []
        for step in reversed(self.steps):
            pure = step.op is None or step.op.name in ("braze.empty", "braze.integer", "braze.view")
            if not pure or used.intersection(step.results):
                used.update(step.operands)
                kept.append(step)
        self.steps = kept[::-1]

    def register(self, step: Step) -> None:
        for value in step.operands:
            self.readers[value][step] = None
        self.writers.update(dict.fromkeys(step.results, step))

    def linked(self) -> Iterable[Step]:
        """The steps in order. Each gets its dependences just before it is yielded, so merges see no later step."""
        known = frozenset().union(*(type_symbols(arg.type) for arg in self.module.main.args))
        effect: Step | None = None
        sizes: list[Step] = []
        for step in list(self.steps):
            sources = [self.writers[value] for value in step.operands if value in self.writers] + sizes
            # Sizes that depend on data, and assertions about them, must precede all that may rely on them.
            named = frozenset().union(*(type_symbols(value.type) for value in step.results))
            if step.op is not None and step.op.attrs.get("effect"):
                if effect is not None:
                    sources.append(effect)
                effect = step
                sizes = [step] if sizes else sizes
            if step.op is not None and not named <= known:
                known, sizes = known | named, [step]
            for source in sources:
                step.before[source] = source.after[step] = None
                step.depth = max(step.depth, source.depth + 1)
            yield step

    def replace(self, steps: list[Step], merged: Step) -> None:
        """Put one step in the place of several."""
        merged.position = min(step.position for step in steps)
        merged.depth = max(step.depth for step in steps)
        for step in steps:
            for value in step.operands:
                self.readers[value].pop(step, None)
            for source in (source for source in step.before if source not in steps):
                del source.after[step]
                merged.before[source] = source.after[merged] = None
            for user in (user for user in step.after if user not in steps):
                del user.before[step]
                merged.after[user] = user.before[merged] = None
            step.position = -1
        self.register(merged)
        self.steps.append(merged)
        pending = [merged]
        while pending:
            step = pending.pop()
            for user in step.after:
                if user.depth <= step.depth:
                    user.depth = step.depth + 1
                    pending.append(user)

    def _ordered(self) -> list[Step]:
        """The live steps, as near to their first order as their dependences allow."""
        live = [step for step in self.steps if step.position >= 0]
        waiting = {step: len(step.before) for step in live}
        at = {step.position: step for step in live}
        ready = sorted(step.position for step in live if not step.before)
        order = []
        while ready:
            order.append(at[heapq.heappop(ready)])
            for user in order[-1].after:
                waiting[user] -= 1
                if not waiting[user]:
                    heapq.heappush(ready, user.position)
        assert len(order) == len(live), "fusion made a cycle"
        return order

    def write(self) -> None:
        module = self.module
        module.kernels, module.main.ops = {}, []
        names: dict[Kernel, str] = {}
        for step in self._ordered():
            if step.product is not None:
                _write_product(step.product, step.operands, module.main.ops)
                continue
            if step.kernel is not None and step.kernel not in names:
                names[step.kernel] = add_kernel(module, step.kernel)
            op = step.op or Op("func.call", step.operands, (), {"callee": step.kernel and names[step.kernel]}, step.loc)
            op.results = list(step.results)
            for result in op.results:
                result.op = op
            module.main.ops.append(op)


def _write_product(product: Op, read: list[Value], ops: list[Op]) -> None:
    """An operand that its kernel does not read, such as a bias with a beta of 0, may be gone. Any memory will do."""
    for at, value in enumerate(product.operands):
        if base_of(value) in read:
            product.operands[at] = _viewed_again(value, ops)
        else:
            type = TensorType.dense(value.tensor.shape if at < 2 else (), value.dtype, value.tensor.device)
            ops.append(Op("braze.empty", [], [type], loc=product.loc))
            product.operands[at] = ops[-1].result
    ops.append(product)


def _viewed_again(value: Value, ops: list[Op]) -> Value:
    """Kernels read a tensor's memory directly, so the graph may have lost the aliases through which a product did."""
    chain = []
    while value.op is not None and is_alias(value.op):
        chain.append(value.op)
        value = value.op.operands[0]
    for view in reversed(chain):
        ops.append(Op(view.name, [value], [view.result.type], view.attrs, view.loc))
        value = ops[-1].result
    return value


def _isolate_updates(module: Module) -> None:
    """Make each value that is written into existing memory the result of a kernel, in the layout of that memory."""
    ops: list[Op] = []
    late: list[Op] = []
    taken = set(map(base_of, module.main.returned))

    def copied(value: Value, like: Value, loc: Location) -> Value:
        ops.append(Op("braze.convert", [value], [like.type], loc=loc))
        return ops[-1].result

    for op in module.main.ops[:-1]:
        if op.name == "braze.assign":
            target, value = op.operands
            base = base_of(value)
            from_call = base.op is not None and base.op.name == CALL
            own = base is value and value.op is not None and value.type == target.type and value not in taken
            if not (from_call or own):
                op.operands[1] = copied(value, target, op.loc)
            taken.add(op.operands[1])
            late.append(op)
            continue
        if op.name == "braze.scatter" and op.operands[0].type != op.result.type:
            op.operands[0] = copied(op.operands[0], op.result, op.loc)
        if op.name in ("braze.scatter", "braze.insert") and is_alias(op.operands[1].op):
            # A copy can be stored apart if the update turns out to overlap it. Otherwise it costs nothing.
            piece = op.operands[1].tensor
            like = Value(TensorType.dense(piece.shape, piece.dtype, piece.device))
            op.operands[1] = copied(op.operands[1], like, op.loc)
        ops.append(op)
    module.main.ops = [*ops, *late, module.main.ops[-1]]
