"""Makes Triton 3.6 lay its threads along the faster axes of a tile.

Where the addresses are contiguous along neither of two axes, that release gives neighbouring threads the first one, and
later releases the last. Our tiles have their fastest axis last, so each thread would load a sector of its own.
So 3.6 gets such a kernel with the axes of every tile in reverse.
"""

import re

from braze.passes.lower.ttir.part import NEAREST_FIRST, NEAREST_LATER

_SHAPE = re.compile(r"(?<=tensor<)(?:\d+x)+")
_AXIS = re.compile(r"(?<=\baxis = )(\d+)( : i32.*)")
# Ops that give their axes a meaning by position, and those with an axis in a form that Braze does not write. Triton
# aborts on some mirrored scans.
_POSITIONAL = re.compile(
    r'tt\.(scan|dot|trans|reshape|join|split|cat|gather|histogram)|(?<!")tt\.expand_dims|\}>\s*\(\{'
)


def _from_the_end(found: re.Match[str]) -> str:
    ranks = [shape.count("x") for shape in _SHAPE.findall(found[2])]
    return f"{max(ranks) - 1 - int(found[1])}{found[2]}" if ranks else found[0]


def mirrored(ttir: str) -> str:
    """The same text unless an access would gain, and no store would lose."""
    if NEAREST_LATER not in ttir or NEAREST_FIRST in ttir or _POSITIONAL.search(ttir):
        return ttir
    return _SHAPE.sub(lambda shape: "".join(re.findall(r"\d+x", shape[0])[::-1]), _AXIS.sub(_from_the_end, ttir))
