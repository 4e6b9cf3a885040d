"""A list of the blocks along an axis, as the bits of words.

The condition of a `known` node tests a position's bit: `word >> (position >> 6 & 63) & 1 != 0`.
"""

from collections.abc import Iterable

from braze.dialects.algebra import expr
from braze.passes.nest.nest import Node, reachable

BLOCK_SHIFT = WORD_SHIFT = 6
# The positions in a block, and the blocks in a word.
BLOCK, WORD = 1 << BLOCK_SHIFT, 1 << WORD_SHIFT


def _operand(node: Node | None, op: str, constant: int) -> Node | None:
    """The `x` of `op(x, constant)`."""
    if node is None or node.op != op:
        return None
    first, second = node.args
    return first if second.op == "constant" and second.value == constant else None


def tested_word(condition: Node, axis: str) -> Node | None:
    shifted = _operand(_operand(condition, "ne", 0), "and", 1)
    if shifted is None or shifted.op != "shr" or shifted.dtype.bits != WORD:
        return None
    word, bit = shifted.args
    place = _operand(_operand(bit, "and", WORD - 1), "shr", BLOCK_SHIFT)
    return word if place is not None and place.op == "index" and place.index == expr.symbol(axis) else None


def blockwise(load: Node) -> set[str]:
    """The axes along which it has one entry for a block or more."""
    atoms = (atom for atom in expr.atoms(load.index) if isinstance(atom, expr.Atom) and atom.op == "//")
    return {name for atom in atoms if isinstance(atom.b, int) and atom.b % BLOCK == 0 for name in expr.symbols(atom.a)}


def listed_axes(nodes: Iterable[Node]) -> set[str]:
    """Those along which conditions of `known` nodes look up whole blocks."""
    sources = reachable(node.args[0] for node in nodes if node.op == "known")
    return {axis for node in sources if node.op == "load" for axis in blockwise(node)}
