"""Binds a launch's arguments and runs its programs in batches."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from braze.runtime.devices.simulator.checks.errors import Site
from braze.runtime.devices.simulator.checks.memory import Pointer
from braze.runtime.devices.simulator.formats import DTYPES, Array, from_numbers, is_float
from braze.runtime.devices.simulator.interpreter.launch import CheckedLaunch, Lockstep, describe_argument, pointer_value
from braze.runtime.devices.simulator.interpreter.reader import read
from braze.runtime.devices.simulator.interpreter.translate import Translation

# Enough lanes to hide Python's cost per op, and few enough that the live tiles stay in cache.
_LANES_PER_BATCH = 1 << 16


class Interpreter:
    """One kernel, read once and launched any number of times.

    The programs of a batch run in lockstep. That is one interleaving that a GPU allows, and races are judged by
    happens-before, so they are found whether or not this interleaving gives a wrong result.
    """

    def __init__(self, ttir: str) -> None:
        with np.errstate(all="ignore"):
            self._kernel = read(ttir)
            self._translation = Translation(self._kernel)
        largest_tile = max((math.prod(value.type.shape) for value in self._kernel.values), default=1)
        self._batch = max(_LANES_PER_BATCH // largest_tile, 1)

    def run(self, programs: int, arguments: Sequence[Pointer | int | float]) -> None:
        expected = len(self._kernel.body.arguments)
        if len(arguments) != expected:
            raise TypeError(f"kernel {self._kernel.name} takes {expected} arguments, not {len(arguments)}")
        if programs < 0:
            raise ValueError(f"kernel {self._kernel.name} cannot run {programs} programs")
        if programs == 0:
            return
        with np.errstate(all="ignore"):
            values = [self._bind(position, argument) for position, argument in enumerate(arguments)]
            launch = CheckedLaunch(programs, arguments, self._translation.memory_ops)
            size = programs if self._translation.meets else self._batch
            for first in range(0, programs, size):
                launch.ordering.start_batch()
                batch = np.arange(first, min(first + size, programs), dtype=np.int64)
                self._translation.code.run(Lockstep(launch, batch, {}), values)

    def _bind(self, position: int, argument: Any) -> Array:
        kernel, name = self._kernel, describe_argument(position, argument)
        parameter, divisor = kernel.body.arguments[position].type, kernel.divisibility[position]
        if parameter.is_pointer != isinstance(argument, Pointer):
            raise TypeError(
                f"{name} of kernel {kernel.name} must be a {'Pointer' if parameter.is_pointer else 'number'}"
            )
        if parameter.is_pointer:
            # An empty memory has no address worth checking: any access to it is out of bounds.
            data = argument.memory.data
            claimed = data.ctypes.data + argument.offset if len(data) else 0
            value = pointer_value(position, argument.offset)
        elif is_float(parameter.element):
            return from_numbers([argument], parameter.element)
        else:
            claimed, bits = operator.index(argument), 8 * DTYPES[parameter.element].itemsize
            if not -(1 << bits - 1) <= claimed < 1 << bits:
                raise ValueError(f"{name} of kernel {kernel.name} is {claimed}, which does not fit {parameter.element}")
            value = from_numbers([claimed], parameter.element)
        if claimed % divisor:
            problem = f"false divisibility claim: {name} is {claimed % divisor} past a multiple of {divisor}"
            raise Site(kernel.name, "tt.func").fault(0, problem)
        return value
