"""Where a mask shows anything. An element is 0 where it hides, 1 where it changes a value, and 2 where it does not.

The result packs three numbers: the first position that is shown, the one past the last, and whether all between are 2.
Where nothing is shown, all three are 0.
"""

from braze.dialects.reducers.number import Number
from braze.dialects.reducers.reducer import Partial, Reducer
from braze.dialects.types import DType

HIDDEN, CHANGED, UNTOUCHED = 0, 1, 2
# Of the result, from the lowest bit: one for the flag, then so many for the end, and the rest for the first position.
BITS = 31


def _packed(state: Partial) -> Number:
    first, end, count = (Number((x := state[name]).ops, x.ops.convert(x.value, DType.I64)) for name in STRETCH.states)
    is_plain = count.apply("eq", end - first).where(count.like(1), 0)
    return end.apply("gt", 0).where((first.apply("shl", BITS) + end).apply("shl", 1) + is_plain, 0)


STRETCH = Reducer("stretch", _packed, takes=("signed",), positional=True)
STRETCH.plain("first", "min", lambda x, at: x.apply("ne", HIDDEN).where(at, (1 << BITS) - 1))
STRETCH.plain("end", "max", lambda x, at: x.apply("ne", HIDDEN).where(at.apply("add", 1), 0))
STRETCH.plain("count", "sum", lambda x, at: x.apply("eq", UNTOUCHED).where(at.like(1), 0))
