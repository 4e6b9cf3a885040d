"""A form of the host program that tells a profiler where each of its steps begins and ends."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from braze.dialects.algebra import expr
from braze.dialects.graph import Module, Op
from braze.runtime.devices.placement import Machine
from braze.runtime.host.translation import Entry, HostProgram
from braze.runtime.kernels.bank import KernelBank


class Marks(Protocol):
    def begin(self, step: Any, sizes: tuple[int, ...] = ()) -> None: ...

    def end(self) -> None: ...


def is_shown(op: Op) -> bool:
    """Whether it is a step that does work on a device."""
    return op.name == "host.launch" or (op.name == "host.call" and op.attrs["kind"] != "host")


class MarkedProgram(HostProgram):
    """`label` makes what `marks` is given for a step, from its op and the names of the sizes that come with it."""

    def __init__(
        self,
        module: Module,
        machine: Machine,
        bank: KernelBank,
        objects: Mapping[str, Any],
        marks: Marks,
        label: Callable[[Op, list[str]], object],
    ) -> None:
        self._marks, self._label = marks, label
        super().__init__(module, machine, bank, objects, Entry())

    def _step(self, op: Op) -> None:
        if not is_shown(op):
            return super()._step(op)
        source = self._source
        names, marks = sorted(source.bound), source.constant(self._marks)
        sizes = self._sizes(tuple(map(expr.symbol, names)))
        source.line(f"{marks}.begin({source.constant(self._label(op, names))}, {sizes})")
        super()._step(op)
        source.line(f"{marks}.end()")
