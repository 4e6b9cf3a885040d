"""Makes the program of a seed. Each statement runs in eager as it is written, which tells what can follow it."""

import dataclasses
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from braze.tools.fuzz import products, templates
from braze.tools.fuzz.fields import FLOATS, INTEGERS, SMALL, Fields
from braze.tools.fuzz.program import Fill, Input, RandomProgram, Settings, Statement, make_inputs

FILLS: tuple[Fill, ...] = ("normal",) * 4 + ("ties", "ties", "special", "special", "shifted")
ATTEMPTS = 200
# One seed in this many gives a program built round matrix products.
PRODUCTS = 8
# The share of programs that reduce a few long rows.
ROWS = 0.3
# The most that such a row holds, in units of `elements`, and the least is half of it. By default, most then have over
# 32,768 elements, which neither target keeps on chip.
ROW_LENGTHS = (1, 5, 5, 5, 5, 8)
ROW_FILLS: tuple[Fill, ...] = ("normal",) * 6 + (
    "positive",
    "positive",
    "sorted",
    "outliers",
    "outliers",
    "ties",
    "special",
)
SHIFTS = (3, -30, 50, 1e3, -1e4)
# As powers of the type's largest number. Past a half, squares overflow or underflow.
SCALES = (-0.65, -0.4, -0.1, 0.03, 0.1, 0.4, 0.65)


class ProgramBuilder:
    def __init__(self, seed: int, elements: int, multiplies: bool = False) -> None:
        self.random = rng = random.Random(seed)
        self.rows, self.multiplies = rng.random() < ROWS and not multiplies, multiplies
        self.elements = rng.choice((min(elements, 300), max(elements // 8, 1), elements))
        self.grad = rng.random() < (0.15 if self.rows else 0.25)
        self.dtype = rng.choice(FLOATS if self.grad or self.rows or rng.random() < 0.7 else INTEGERS)
        self.fills = FILLS if rng.random() < 0.6 else FILLS[:1]
        self.emptiness = 0.3 if rng.random() < 0.08 else 0.005
        if self.rows:
            self.elements, self.fills = elements * rng.choice(ROW_LENGTHS), ROW_FILLS
            # A narrower type rounds every step, and so leaves less to rewrite.
            self.dtype = rng.choice((self.dtype, torch.float32))
        if multiplies:
            self.elements, self.dtype = elements, rng.choice(products.DTYPES)
        # The chance that an input is far from zero, and that it is very large or very small.
        self.extremes = 0.3 if self.rows or rng.random() < 0.15 else 0
        self.inputs: dict[str, Input] = {}
        self.statements: list[Statement] = []
        self.values: dict[str, torch.Tensor] = {}

    def size(self, most: int) -> int:
        rng = self.random
        if rng.random() < self.emptiness:
            return 0
        if rng.random() < 0.45 or most < 16:
            return min(rng.choice(SMALL), max(most, 1))
        tile = 1 << rng.randint(4, most.bit_length() - 1)
        return rng.choice((tile, tile, tile - 1, tile + 1, tile * 3 // 4, rng.randint(tile // 2, tile)))

    def shape(self) -> list[int]:
        if self.multiplies:
            return products.shape(self.random, self.elements)
        if self.rows:
            few = self.random.choice(([], [], [1], [2], [2], [2], [3], [2, 2]))
            most = max(self.elements, 2)
            length = self.random.choice((most, self.random.randint(most // 2, most)))
            return [*few, length] if self.random.random() < 0.8 else [*few[1:], length, *few[:1]]
        if self.random.random() < 0.2:
            # Equal sizes let any two axes meet.
            rank = self.random.choice((2, 2, 3))
            return [self.size(int(self.elements ** (1 / rank)))] * rank
        shape: list[int] = []
        for _ in range(self.random.choice((1, 2, 2, 2, 2, 3, 3, 3, 4, 4, 5))):
            most = self.elements // max(math.prod(shape), 1)
            square = shape and shape[-1] <= most and self.random.random() < 0.25
            shape.append(shape[-1] if square else self.size(most))
        self.random.shuffle(shape)
        return shape

    def input(self, shape: Sequence[int], dtype: torch.dtype) -> str:
        rng, dims = self.random, range(len(shape))
        spec = Input(rng.randrange(1 << 20), tuple(shape), dtype, rng.choice(self.fills))
        twins = [other for other in self.inputs.values() if other.dtype == dtype]
        changes: tuple[tuple[float, dict[str, Any]], ...] = (
            (0.25, {"order": tuple(rng.sample(dims, len(dims)))}),
            (0.07, {"step": rng.choice((2, 3))}),
            (0.1, {"gap": rng.choice((1, 3, 8))}),
            (0.15, {"offset": rng.choice((1, 2, 3, 4, 16))}),
            (0.06, {"expanded": tuple(rng.sample(dims, min(len(dims), 1)))}),
            (0.1, {"memory": rng.choice(twins).memory} if twins else {}),
            (self.extremes, {"shift": rng.choice(SHIFTS)}),
            (self.extremes, {"scale": _scale(rng, dtype)}),
        )
        for chance, change in changes:
            if rng.random() < chance:
                spec = dataclasses.replace(spec, **change)
        return self._declare(spec)

    def near(self, x: str) -> str:
        """Nearly the same values, perhaps moved or multiplied."""
        rng, value = self.random, self.values[x]
        jitter, factor, move = (
            rng.choice((0, 1e-5, 1e-4, 1e-4, 1e-3, 1e-3, 0.03)),
            rng.choice((1, 1, 1, 1, 3, 0.7)),
            rng.choice((0, 0, 0, 0, 2)),
        )
        if (spec := self.inputs.get(x)) is None:
            other = self._declare(Input(rng.randrange(1 << 20), tuple(value.shape), value.dtype, scale=jitter))
            return f"({x} * ({other} + {factor}) + {move})"
        like = spec.memory if spec.like is None else spec.like
        changes: dict[str, Any] = {"jitter": jitter, "scale": spec.scale * factor, "shift": spec.shift + move}
        return self._declare(dataclasses.replace(spec, memory=rng.randrange(1 << 20), like=like, **changes))

    def _declare(self, spec: Input) -> str:
        name = f"a{len(self.values)}"
        self.inputs[name], self.values[name] = spec, make_inputs([spec], "cpu", self.grad)[0][0]
        return name

    def pick(self, fits: Callable[[torch.Tensor], bool] = lambda _: True) -> str | None:
        """Mostly a recent value, so that chains grow."""
        names = [name for name, value in self.values.items() if fits(value)]
        return self.random.choice(names[-self.random.choice((1, 2, 4, 100)) :]) if names else None

    def _main_operand(self) -> str:
        if not self.rows:
            return self.pick(lambda value: not self.multiplies or value.is_floating_point()) or ""
        first = next(iter(self.inputs))
        long = self.pick(lambda value: value.is_floating_point() and value.numel() >= self.values[first].numel() // 2)
        return long if long and self.random.random() < 0.6 else first

    def add(self, template: str, updates: bool) -> bool:
        known = len(self.values)
        try:
            fields = Fields(self, self._main_operand())
            code = template.format_map(fields.fill(template))
            statement = Statement("" if updates else f"v{len(self.values)}", code)
            if updates and not self._writable(fields.x):
                raise ValueError("its elements may share memory")
            scope = {"torch": torch, "F": F, "device": "cpu", **self.values}
            exec(str(statement), scope)
            if not updates:
                value = scope[statement.name]
                if not isinstance(value, torch.Tensor) or value.numel() > 4 * self.elements or value.dim() > 6:
                    raise ValueError("too large")
                self.values[statement.name] = value
        except (RuntimeError, ValueError, IndexError, TypeError, ZeroDivisionError, AssertionError):
            for name in list(self.values)[known:]:
                del self.values[name], self.inputs[name]
            return False
        self.statements.append(statement)
        return True

    def _writable(self, name: str) -> bool:
        reach, value = 1, self.values[name]
        for stride, size in sorted(zip(value.stride(), value.shape, strict=True)):
            if size > 1 and stride < reach:
                return False
            reach += stride * (size - 1)
        return True


def _scale(rng: random.Random, dtype: torch.dtype) -> float:
    return float(f"{torch.finfo(dtype).max ** rng.choice(SCALES):.0e}") if dtype.is_floating_point else 1


def _schedule(rng: random.Random, rows: bool) -> dict[str, Any] | None:
    choices: dict[str, Sequence[Any]] = {
        "strategy": ("loop", "loop", "split", "split", "resident"),
        "shrink": (1, 2, 4, -1),
        "warps": (1, 2, 8),
        "unroll": (1, 2, 4),
        "programs": (2, 3, 7),
    }
    chosen = {
        name: rng.choice(values) for name, values in choices.items() if rng.random() < (0.8, 0.3)[name != "strategy"]
    }
    if rows:
        # These loop and split by themselves.
        chosen.pop("strategy", None)
    return chosen if chosen and rng.random() < 0.6 else None


def _resize(rng: random.Random, inputs: dict[str, Input]) -> dict[int, int]:
    sizes = sorted({size for spec in inputs.values() for size in spec.shape if size > 1})
    return {size: max(2, rng.choice((size, size - 1, size + 1, size + 2, size // 2, size // 5, 3))) for size in sizes}


def generate(
    seed: int, elements: int, settings: Settings, static: bool = False, multiplies: bool = False
) -> RandomProgram:
    """`elements` is about the most that an input holds, and `settings` names the target. `static` fixes every size,
    and `multiplies` builds the program round matrix products.
    """
    builder = ProgramBuilder(seed, elements, multiplies or seed % PRODUCTS == 0)
    rng = builder.random
    share = rng.choice((0.25, 0.7))
    families = [family for family in templates.FAMILIES if rng.random() < share] or list(templates.FAMILIES)
    families = list(templates.ROW_FAMILIES) if builder.rows else families
    families = list(products.FAMILIES) if builder.multiplies else families
    dynamic, sized_by_data = (rng.random() < chance and not static for chance in (0.2, 0.06))
    if sized_by_data := sized_by_data and not builder.rows:
        # torch traces such a size as if it were never 1, so `squeeze` keeps it.
        families = [([code for code in family if ".squeeze" not in code], weight) for family, weight in families]
        families += [(templates.SIZED_BY_DATA, 4)]
    builder.input(builder.shape(), builder.dtype)
    # Torch is slow to trace gradients with symbolic sizes.
    length = rng.randint(1, 3) if builder.rows else rng.randint(3, 6 if dynamic and builder.grad else 16)
    length = rng.randint(1, 4) if builder.multiplies else length
    for _ in range(ATTEMPTS):
        if len(builder.statements) == length:
            break
        (family,) = rng.choices([family for family, _ in families], [weight for _, weight in families])
        if builder.add(rng.choice(family), family in (templates.UPDATES, products.UPDATES)) and rng.random() < 0.04:
            builder.input(builder.shape(), builder.dtype)
    used = {name for statement in builder.statements for name in statement.uses}
    outputs = [name for name, _ in builder.statements if name and (name not in used or rng.random() < 0.15)]
    warm = rng.random() < (0.3 if dynamic else 0.03)
    settings = dataclasses.replace(
        settings,
        grad=builder.grad,
        # Braze prepares writes in Dynamo's graph, and cannot see those inside a call that only AOTAutograd traces.
        dynamo=dynamic or sized_by_data or warm or not all(name for name, _ in builder.statements),
        # A GPU replays a program from its third call on.
        calls=5 if settings.device == "cuda" else 1 if settings.simulate else 2,
        resizes=tuple(_resize(rng, builder.inputs) for _ in range(2 * dynamic)),
        schedule=_schedule(rng, builder.rows),
        # A report makes every stage run, and leaves the cache empty.
        round_trip=rng.random() < 0.1 and not warm,
        warm=rng.choice(("forwards", "backwards")) if warm else None,
        products=rng.choice(products.CHOICES),
    )
    return RandomProgram(builder.inputs, tuple(builder.statements), tuple(outputs), settings)
