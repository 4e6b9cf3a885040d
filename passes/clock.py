"""Splits the time of a compile among its phases. A phase's time leaves out that of the phases inside it."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Iterator

# Seconds, by phase.
Account = defaultdict[str, float]


def new_account() -> Account:
    return defaultdict(float)


class _Running(threading.local):
    def __init__(self) -> None:
        self.phases: list[tuple[Account, str]] = []
        self.since = 0.0

    def charge(self) -> None:
        start, self.since = self.since, time.perf_counter()
        for account, name in self.phases[-1:]:
            account[name] += self.since - start


_running = _Running()


@contextlib.contextmanager
def phase(name: str, account: Account | None = None) -> Iterator[None]:
    """Without an account, it goes to that of the phase that it is in, if any."""
    if account is None:
        account = _running.phases[-1][0] if _running.phases else new_account()
    _running.charge()
    _running.phases.append((account, name))
    try:
        yield
    finally:
        _running.charge()
        _running.phases.pop()
