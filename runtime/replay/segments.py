"""Chooses segments for a new pool to start with, so that torch's allocator wastes less of it.

The allocator splits the smallest free block that fits. A small buffer may so land in the only large block, and the next
large buffer then needs a segment of its own. A graph's requests are known beforehand, so this tries them on a model.
"""

from collections.abc import Mapping, Sequence

from braze.dialects.graph import Module
from braze.passes.host.aliasing import Aliasing
from braze.passes.host.footprint import Sizes, footprint

# Torch's: requests up to the first have a pool of their own. Those under the second share segments of the third, and
# others get a multiple of the last.
SMALL_BYTES, LARGE_BYTES, SHARED_SEGMENT_BYTES, ROUNDING_BYTES = 1 << 20, 10 << 20, 20 << 20, 2 << 20
# Only so many of the largest sizes are tried.
MOST_SIZES = 8

# A buffer's number, and its bytes as it is allocated, or 0 as it is freed.
Request = tuple[int, int]


def _segment_for(size: int) -> int:
    return SHARED_SEGMENT_BYTES if size < LARGE_BYTES else size + -size % ROUNDING_BYTES


def reserved_bytes(requests: Sequence[Request], first: Sequence[int]) -> int:
    """What the allocator holds in the end, if it starts with these segments."""
    free: dict[int, int] = {}
    live: dict[int, tuple[int, int]] = {}
    ends = [0]

    def add(size: int) -> int:
        # A gap keeps segments from merging.
        start = ends[-1] + 1
        free[start] = size
        ends.append(start + size)
        return start

    for size in first:
        add(size)
    for buffer, size in requests:
        if size:
            fitting = [(room, start) for start, room in free.items() if room >= size]
            start = min(fitting)[1] if fitting else add(_segment_for(size))
            if (room := free.pop(start)) - size > SMALL_BYTES:
                free[start + size], room = room - size, size
            live[buffer] = start, room
        else:
            start, room = live.pop(buffer)
            before = next((other for other, length in free.items() if other + length == start), start)
            free[before] = start - before + room + free.pop(start + room, 0)
    return ends[-1] - (len(ends) - 1)


def first_segments(requests: Sequence[Request]) -> list[int]:
    """Adds one or two of a size at a time, for as long as that lowers the total."""
    sizes = sorted({_segment_for(size) for _, size in requests if size})[-MOST_SIZES:]
    least, chosen = reserved_bytes(requests, []), list[int]()
    while True:
        trials = ([*chosen, *[size] * count] for size in sizes for count in (1, 2))
        total, best = min(((reserved_bytes(requests, trial), trial) for trial in trials), default=(least, chosen))
        if total >= least:
            return chosen
        least, chosen = total, best


def pool_requests(module: Module, sizes: Mapping[str, int]) -> list[Request]:
    """Of a program that is replayed whole. An output is not in the pool, though earlier tenants of its buffer are."""
    returned, events = Aliasing(module.main).returned, []
    for number, block in enumerate(footprint(module, Sizes(module, sizes)).blocks):
        (start, _), (last, tenant) = block.tenants[0], block.tenants[-1]
        end = last if tenant in returned else block.end or len(module.main.ops)
        if block.bytes > SMALL_BYTES and end > start:
            events += [(start, number, block.bytes), (end, number, 0)]
    return [(number, size) for _, number, size in sorted(events)]
