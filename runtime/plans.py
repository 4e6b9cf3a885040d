"""Plans: everything that a stretch of the host program needs, worked out once for each signature."""

import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from braze.dialects.facts import Symbol
from braze.runtime.kernels import KernelBank, Request, Wishes
from braze.runtime.symbols import Source, solve

MAX_PLANS = 256

Sizes = Mapping[str, int]


@dataclass(eq=False)
class Segment:
    """The steps up to the next call whose results tell a size or an alignment.

    The program looks a plan up in `plans` by a flat key: the constraints, the symbols known so far, the numbers read
    from `sources`, the addresses of `unaligned` modulo 16, and last the thread and streams that the plan is for.
    """

    symbols: Mapping[str, Symbol]
    bank: KernelBank
    sources: list[Source]
    # What a size that breaks the facts about its symbol raises: the caller's mistake, or a failed assertion.
    error: type[Exception]
    unaligned: dict[str, None] = field(default_factory=dict)
    constants: dict[str, Callable[[Sizes], Any]] = field(default_factory=dict)
    launches: dict[str, Request] = field(default_factory=dict)
    uses: set[str] = field(default_factory=set)
    # The symbols that later segments use. Passing on no others keeps their keys from multiplying.
    carried: tuple[str, ...] = ()
    plans: dict[tuple[Hashable, ...], tuple[Any, ...]] = field(default_factory=dict)
    _lock: threading.RLock = field(default_factory=threading.RLock)

    @property
    def names(self) -> list[str]:
        """The variables that a plan fills."""
        return ["known", *self.constants, *self.launches]

    def sizes(self, key: tuple[Any, ...]) -> dict[str, int]:
        sizes = dict(key[1])
        try:
            solve(self.sources, key[2 : 2 + len(self.sources)], sizes, self.symbols)
        except ValueError as error:
            raise self.error(str(error)) from None
        return sizes

    def resolve(self, key: tuple[Any, ...]) -> tuple[Any, ...]:
        wishes: Wishes = key[0]
        sizes = self.sizes(key)
        residues = dict(zip(self.unaligned, key[2 + len(self.sources) :], strict=False))
        constants = [constant(sizes) for constant in self.constants.values()]
        launchers = self.bank.launchers(list(self.launches.values()), sizes, residues, wishes)
        plan = tuple((name, sizes[name]) for name in self.carried), *constants, *launchers
        with self._lock:
            if len(self.plans) >= MAX_PLANS:
                del self.plans[next(iter(self.plans))]
            self.plans[key] = plan
        return plan

    def evict(self, sizes: Sizes | None = None) -> None:
        with self._lock:
            for key in [key for key in self.plans if sizes is None or self.sizes(key) == sizes]:
                del self.plans[key]
