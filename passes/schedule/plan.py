"""A schedule's choices: how each axis is spread over programs, loop trips, copies of the code and lanes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size

Strategy = Literal["resident", "loop", "split"]
MOST_LANES = 1 << 17


@dataclass(frozen=True)
class Tiling:
    """An axis is cut into blocks of `unroll` tiles of `tile` lanes.

    `programs` share the blocks, and None means one each. With `loop` a program takes its share in turn; without, it
    has one block at most. So one program and no loop keeps the whole axis in registers. With `descending`, the
    programs that start first take the last blocks. With `back`, a loop that only stores runs backwards. With
    `pipeline`, that many trips of a GPU's loop load at once.
    """

    tile: int = 1
    unroll: int = 1
    programs: int | None = 1
    loop: bool = False
    descending: bool = False
    back: bool = False
    pipeline: int = 0

    @property
    def block(self) -> int:
        return self.tile * self.unroll

    @property
    def on_grid(self) -> bool:
        return self.programs != 1

    @property
    def resident(self) -> bool:
        return not self.on_grid and not self.loop

    def program_count(self, extent: Size) -> Size:
        blocks = expr.ceil_divide(extent, self.block)
        if self.programs is None:
            return blocks
        # Even an empty axis needs a program, to write the result of reducing nothing.
        return 1 if self.programs == 1 else expr.maximum(1, expr.minimum(self.programs, blocks))


@dataclass(frozen=True)
class Plan:
    """`tilings` go from the slowest axis to the fastest.

    With `peel`, the fastest axis is walked from the first address that is a multiple of that many elements, and the
    few elements before and after are taken apart. Rows of odd length then load whole vectors. With `copies`, operands
    may be copied so that their lanes are side by side.

    With `cores`, products run on tensor cores, and that many trips of a loop load at once. A tile is then too large
    for each lane to have accumulators, so every trip reduces its lanes.

    With `teams`, the programs along the reduced axes wait for each other's partial results.
    """

    tilings: tuple[tuple[str, Tiling], ...]
    warps: int
    peel: int = 0
    copies: bool = False
    cores: int = 0
    teams: bool = False
    # Who offered it.
    planner: str = ""


@dataclass(frozen=True)
class Constraints:
    """What a caller may fix. `shrink` halves the tiles that many times; `programs` is for axes that are split."""

    warps: int | None = None
    tiles: tuple[tuple[str, int], ...] = ()
    strategy: Strategy | None = None
    shrink: int = 0
    unroll: int | None = None
    programs: int | None = None

    def __post_init__(self) -> None:
        # A mapping serves as well as pairs.
        object.__setattr__(self, "tiles", tuple(dict(self.tiles).items()))
        numbers = [self.warps, self.unroll, self.programs, self.shrink, *(tile for _, tile in self.tiles)]
        for number in numbers:
            if number is not None and type(number) is not int:
                raise TypeError(f"a constraint must be an integer, not {number!r}")
        if self.warps not in (None, 1, 2, 4, 8, 16, 32):
            raise ValueError(f"warps must be 1, 2, 4, 8, 16 or 32, not {self.warps}")
        if self.strategy not in (None, *get_args(Strategy)):
            raise ValueError(f"the strategy must be one of {', '.join(get_args(Strategy))}, not {self.strategy!r}")
        for axis, tile in self.tiles:
            if not 1 <= tile <= MOST_LANES or tile & (tile - 1):
                raise ValueError(f"the tile of {axis} must be a power of two up to {MOST_LANES}, not {tile}")
        if self.unroll is not None and not 1 <= self.unroll <= 64:
            raise ValueError(f"unroll must be from 1 to 64, not {self.unroll}")
        if self.programs is not None and self.programs < 1:
            raise ValueError(f"programs must be positive, not {self.programs}")
        if not -2 <= self.shrink <= 16:
            raise ValueError(f"shrink must be from -2 to 16, not {self.shrink}")

    def scaled(self, elements: int) -> int:
        return max(1, int(elements / 2**self.shrink))


def elements(tilings: Mapping[str, Tiling], axes: Iterable[str], least: int = 1) -> int:
    """How many elements along `axes` one program computes in one trip. A tile counts as at least `least` lanes."""
    own = [tilings[axis] for axis in axes if axis in tilings]
    return max(least, math.prod(tiling.tile for tiling in own)) * math.prod(tiling.unroll for tiling in own)


def power_above(n: int) -> int:
    return 1 << max(0, n - 1).bit_length()


def power_below(n: int) -> int:
    return 1 << max(1, n).bit_length() - 1
