"""Sums about a running maximum of `x`, the peak. With `d = x - peak`, which is never positive:

| value | the sum of |
| --- | --- |
| `total` | `exp(d)` |
| `moment` | `exp(d) * d` |
| `weighted` | `exp(d) * w` |
| `mixed` | `exp(d) * w * v`, for a widened `v`. For tensor cores, `exp(d) * w` is rounded to the type that `v` had |
| `gaps` | `d * w` |
| `weight` | `w` |

When the peak rises, each sum shrinks by a factor of at most 1, or gains a term of the sign that its own terms have.
So nothing cancels, and nothing leaves the range of the terms. `softmax` takes `fast_exp`, and `exact_softmax` `exp`.
"""

import math

from braze.dialects.reducers.number import LARGEST, Number
from braze.dialects.reducers.reducer import Merge, Partial, Reducer


def _shift(merge: Merge, part: Partial) -> Number:
    """From the part's peak to the merged one. It is finite, so that a sum of no elements stays 0."""
    gap = part["peak"] - merge["peak"]
    return gap if part.is_element else gap.apply("max", -LARGEST[gap.dtype])


def gaps_about(state: Partial, offset: Number) -> Number:
    """The sum of `(d + offset) * w`. An infinite one stays so, though `offset` may be 0 and a weight infinite."""
    gaps, weight = state["gaps"], state["weight"]
    settled = gaps.apply("abs").apply("eq", math.inf).apply("and", weight.apply("eq", weight))
    return settled.where(gaps, gaps + weight * offset)


def _define(name: str, exp: str) -> Reducer:
    reducer = Reducer(name, rounds=True)

    def scale(merge: Merge, part: Partial) -> Number:
        return (part["peak"] - merge["peak"]).apply(exp)

    @reducer.state(lambda x: x, lambda dtype: -LARGEST[dtype], ignores=-math.inf)
    def peak(merge: Merge) -> Number:
        # A finite peak never leaves inf - inf in an exponent, not even while all elements so far are -inf.
        highest = merge.total("max", lambda part: part["peak"])
        highest = highest.apply("min", LARGEST[highest.dtype])
        bounded = any(not part.is_element and part.mask is None for part in merge.parts)
        return highest if bounded else highest.apply("max", -LARGEST[highest.dtype])

    @reducer.state(lambda x: 1, needs="peak", ignores=-math.inf)
    def total(merge: Merge) -> Number:
        return merge.total("sum", lambda part: part["total"] * scale(merge, part))

    @reducer.state(lambda x: 0, needs="peak total")
    def moment(merge: Merge) -> Number:
        def moved(part: Partial) -> Number:
            return part["total"] * scale(merge, part) * _shift(merge, part) + part["moment"] * scale(merge, part)

        return merge.total("sum", moved)

    @reducer.state(lambda x, w: w, needs="peak", ignores=-math.inf)
    def weighted(merge: Merge) -> Number:
        return merge.total("sum", lambda part: part["weighted"] * scale(merge, part))

    def weight_of(state: Partial, x: Number, v: Number, w: Number) -> Number:
        return (x - state["peak"]).apply(exp) * w

    @reducer.state(lambda x, v, w: v * w, needs="peak", ignores=-math.inf, factor=weight_of)
    def mixed(merge: Merge) -> Number:
        return merge.total("sum", lambda part: part["mixed"] * scale(merge, part))

    reducer.plain("weight", "sum", lambda x, w: w)

    @reducer.state(lambda x, w: 0, needs="peak weight")
    def gaps(merge: Merge) -> Number:
        def moved(part: Partial) -> Number:
            # An infinite weight at the peak counts only once the peak has left it behind.
            shift = _shift(merge, part)
            return shift.apply("ne", 0).where(part["weight"], 0) * shift + part["gaps"]

        return merge.total("sum", moved)

    return reducer


# By their op for the exponential.
SOFTMAX = {"fast_exp": _define("softmax", "fast_exp"), "exp": _define("exact_softmax", "exp")}
