"""Times several schedules of a kernel at its first launch, and remembers the winner on disk."""

from collections.abc import Callable, Hashable, Sequence

from braze.runtime.cache.disk import Bundle, Cache, digest
from braze.runtime.devices.interface import Call, Launcher
from braze.runtime.kernels.floors import Timer
from braze.runtime.kernels.timing import trials_us

# The default schedule keeps its place unless another beats it by more than the timings' noise.
MARGIN = 0.98

# The cache on disk may be off, full or cleared, and a kernel's bits must not change within a process.
_winners: dict[Hashable, int] = {}


def launcher(
    device: Timer,
    default: Call,
    count: int,
    candidates: Callable[[Sequence[int]], dict[int, Call]],
    adopt: Callable[[Call], Launcher],
    cache: Cache,
    bundle: Bundle | None,
) -> Launcher:
    """`candidates` compiles those at the given positions below `count`, and returns the ones that fit.

    `adopt` gives the winner's launcher.
    """
    # Sizes within a factor of two share a winner.
    scale = tuple(kind.bit_length() for kind in default.operands if isinstance(kind, int))
    subject = tuple((kernel.ttir, kernel.warps) for kernel, _ in default.launches), scale, count, device.capability
    key = digest("winner", subject)

    def settle(winner: int) -> Launcher:
        winner = _winners.setdefault(subject, winner)
        if bundle is not None:
            winner = int(bundle.setdefault(key, str(winner).encode()))
        return adopt(candidates([winner]).get(winner, default) if winner >= 0 else default)

    if subject in _winners:
        return settle(_winners[subject])
    if (stored := (bundle or {}).get(key) or cache.get(key)) is not None:
        return settle(int(stored))
    chosen: Launcher | None = None

    def launch(*operands: int | float) -> None:
        nonlocal chosen
        if chosen is None:
            if device.is_capturing():
                return device.launcher(default)(*operands)
            calls = {-1: default, **candidates(range(count))}
            times = dict(zip(calls, trials_us(device, list(calls.values()), operands), strict=True))
            times[-1] *= MARGIN
            winner = min(times, key=times.__getitem__)
            cache.put(key, str(winner).encode())
            chosen = settle(winner)
        return chosen(*operands)

    return launch
