"""Plans: everything that a stretch of the host program needs for one signature.

A new plan walks no expression and plans no kernel that it need not: it fills in formulas and looks variants up.
"""

import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from braze.dialects.algebra import expr
from braze.dialects.algebra.facts import Symbol
from braze.runtime import forks
from braze.runtime.devices.interface import Launcher
from braze.runtime.kernels.bank import KernelBank
from braze.runtime.signatures.formulas import Formula, Sizes, formula
from braze.runtime.signatures.requests import Request, Requests
from braze.runtime.signatures.symbols import SymbolSource, solve

# Within these limits, a segment keeps plans with `MOST_ENTRIES` in all. An entry is a size, a launch or an input.
FEWEST_PLANS, MAX_PLANS = 256, 4096
MOST_ENTRIES = 1 << 17


@dataclass(eq=False)
class Segment:
    """The steps up to the next call whose results tell a size or an alignment.

    The program looks a plan up in `plans` by a flat key: the constraints, the symbols known so far, the numbers read
    from `sources`, the addresses of `unaligned` modulo 16, and last the thread and streams that the plan is for.
    """

    symbols: Mapping[str, Symbol]
    bank: KernelBank
    sources: list[SymbolSource]
    # What a size that breaks the facts about its symbol raises: the caller's mistake, or a failed assertion.
    error: type[Exception]
    unaligned: dict[str, None] = field(default_factory=dict)
    # Templates, by the variables that they fill.
    constants: dict[str, Any] = field(default_factory=dict)
    launches: dict[str, Request] = field(default_factory=dict)
    uses: set[str] = field(default_factory=set)
    # The symbols that later segments use. Passing on no others keeps their keys from multiplying.
    carried: tuple[str, ...] = ()
    plans: dict[tuple[Hashable, ...], tuple[Any, ...]] = field(default_factory=dict)
    _compiled: tuple[Formula, Requests] | None = None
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

    def _compile(self) -> tuple[Formula, Requests]:
        known = tuple((name, expr.symbol(name)) for name in self.carried)
        requests = Requests(list(self.launches.values()), list(self.unaligned))
        self._compiled = formula((known, *self.constants.values())), requests
        return self._compiled

    def _launchers(self, requests: Requests, key: tuple[Any, ...], sizes: Sizes) -> Iterator[Launcher]:
        at = 2 + len(self.sources)
        return self.bank.launchers(requests.uses(sizes, key[at : at + len(self.unaligned)]), sizes, key[0])

    def launchers(self, names: Sequence[str], key: tuple[Any, ...]) -> Iterator[Launcher]:
        """New ones, for some of a plan's launches."""
        requests = Requests([self.launches[name] for name in names], list(self.unaligned))
        return self._launchers(requests, key, self.sizes(key))

    def resolve(self, key: tuple[Any, ...]) -> tuple[Any, ...]:
        sizes, (constants, requests) = self.sizes(key), self._compiled or self._compile()
        plan = *constants(sizes), *self._launchers(requests, key, sizes)
        with forks.this.thread, self._lock:
            if len(self.plans) >= min(MAX_PLANS, max(FEWEST_PLANS, MOST_ENTRIES // (len(plan) + len(key)))):
                del self.plans[next(iter(self.plans))]
            self.plans[key] = plan
        return plan

    def evict(self, sizes: Sizes | None = None) -> None:
        with forks.this.thread, self._lock:
            for key in [key for key in self.plans if sizes is None or self.sizes(key) == sizes]:
                del self.plans[key]
