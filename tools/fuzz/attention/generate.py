"""Makes the attention variant of a seed: its operands, the work between its two products, its mask and its spelling.

The text takes every length and type from its arguments, so that it holds for other sizes, and in float64.
"""

import dataclasses
import math
import random
import string
from collections.abc import Sequence
from typing import Any

import torch

from braze.tools.fuzz.attention import templates
from braze.tools.fuzz.program import Input, RandomProgram, Settings, Statement

DTYPES = (torch.bfloat16, torch.bfloat16, torch.float16, torch.float32, torch.float32)
WIDTHS = (8, 16, 16, 24, 32, 32, 40, 64, 64, 64, 72, 80, 96, 128, 128, 200, 256)
# The most scores, in units of `elements`.
SCORES = 12
TABLES: dict[str, dict[str, Any]] = {
    "table": {},
    "share": {"fill": "positive"},
    "count": {"fill": "positive", "dtype": torch.int64},
    "flag": {"dtype": torch.bool},
}


def _length(rng: random.Random, most: int) -> int:
    tiles = 32 * rng.randint(1, max(most // 32, 1))
    return min(rng.choice((tiles, tiles, tiles - 1, tiles + 1, *[rng.randint(2, most)] * 3)), most)


class VariantBuilder:
    """`names` has the code for each field of a template that is known so far, and `sizes` each axis's extent."""

    def __init__(self, seed: int, elements: int) -> None:
        self.random = rng = random.Random(seed)
        self.dtype, self.form = rng.choice(DTYPES), rng.choice(("written",) * 5 + ("sdpa", "sdpa", "flex"))
        most = max(math.isqrt(6 * elements), 2)
        batch, self.heads, self.groups = rng.choice((1, 2, 2, 3)), rng.choice((1, 2, 2, 3)), rng.choice((1, 1, 1, 2, 3))
        queries = keys = _length(rng, most)
        if (kind := rng.random()) < 0.3:
            keys = _length(rng, most)
        elif kind < 0.45:
            queries, keys = rng.choice((1, 1, 1, 2, 5)), _length(rng, most * rng.choice((1, 6)))
        elif kind < 0.52:
            batch, queries, keys = rng.choice((20, 37)), *[rng.choice((4, 16, 49))] * 2
        while batch * self.heads * self.groups * queries * keys > SCORES * elements and batch * self.heads > 1:
            batch, self.heads = (batch - 1, self.heads) if batch >= self.heads else (batch, self.heads - 1)
        self.sizes = {"b": batch, "h": self.heads * self.groups, "i": queries, "j": keys}
        self.inputs: dict[str, Input] = {}
        self.statements: list[Statement] = []
        self.names: dict[str, str] = {"heads": str(self.sizes["h"]), "groups": str(self.groups)}

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def input(self, shape: Sequence[int], **fields: Any) -> str:
        name = f"a{len(self.inputs)}"
        self.inputs[name] = Input(self.random.randrange(1 << 20), tuple(shape), **{"dtype": self.dtype, **fields})
        return name

    def code(self, templates: str | Sequence[str], **names: str) -> str:
        template = templates if isinstance(templates, str) else self.random.choice(templates)
        names = self.names | names
        fields = dict.fromkeys(field for _, field, _, _ in string.Formatter().parse(template) if field)
        return template.format_map({field: names[field] if field in names else self._field(field) for field in fields})

    def let(self, name: str, templates: str | Sequence[str], **names: str) -> None:
        self.statements.append(Statement(f"v{len(self.statements)}", self.code(templates, **names)))
        self.names[name] = self.statements[-1].name

    def _field(self, field: str) -> str:
        rng, sizes = self.random, self.sizes
        kind, _, axes = field.partition("_")
        if kind == "few":
            return str(rng.choice((1, 3, 16, 32, 50, 64, 100, 128)))
        if kind == "documents":
            return self.input([max(sizes["i"], sizes["j"])], dtype=torch.int64, fill="sorted")
        if kind == "lowest":
            return self.code(templates.LOWEST)
        if kind == "distances":
            return self.input([sizes["h"], 33], gathered=True)
        if kind in ("b", "h", "i", "j"):
            return self.code(templates.INDICES[kind])
        # A table over the axes that its field names. Over some of them, if it names none.
        axes = axes or "".join(axis for axis in "bhi" if self.chance(0.5)) + "j" * self.chance(0.9) or "h"
        if self.form == "flex":
            return f"{self.input([sizes[axis] for axis in axes], **TABLES[kind])}[{', '.join(axes)}]"
        shape = [sizes[axis] if axis in axes else 1 for axis in "bhij"]
        return self.input(shape["bhij".index(axes[0]) * rng.randrange(2) :], **TABLES[kind])

    def operands(self) -> None:
        rng, (batch, heads, queries, keys) = self.random, self.sizes.values()
        width = rng.choice(WIDTHS)
        other = rng.choice(WIDTHS) if self.chance(0.25) else width
        shapes = {"q": (heads, queries, width), "k": (self.heads, keys, width), "v": (self.heads, keys, other)}
        self.names |= {"width": str(width), "scale": f"{width**-0.5 * rng.choice((1,) * 6 + (3, 0.1, -1)):.3g}"}
        if len(set(shapes.values())) == 1 and self.chance(0.4):
            packed = self.input([batch, queries, 3 * heads * width])
            spelling = rng.choice(templates.PACKED)
            for at, name in enumerate("qkv"):
                self.let(name, spelling, x=packed, at=str(at))
            return
        for name, (count, length, size) in shapes.items():
            fields = rng.choice(({},) * 6 + ({"offset": rng.choice((1, 8))}, {"gap": 8}, {"shift": 1}, {"scale": 3}))
            if self.chance(0.3):
                self.let(name, templates.SPLIT, x=self.input([batch, length, count * size], **fields), parts=str(count))
            elif name == "v" and shapes["k"] == shapes["v"] and self.chance(0.1):
                self.names["v"] = self.names["k"]
            else:
                order = rng.choice(((),) * 5 + ((0, 2, 1, 3), (0, 2, 1, 3), (0, 1, 3, 2)))
                self.names[name] = self.input([batch, count, length, size], order=order, **fields)

    def mask(self) -> None:
        """Before the first product, since what is made `outside` ends the graph."""
        rng = self.random
        terms = [self.code(rng.choice(templates.MASKS)) for _ in range(rng.choice((1, 1, 2)))]
        visible = rng.choice((" & ", " & ", " | ")).join(f"({term})" for term in terms)
        if self.form == "flex":
            self.let("blocks", templates.BLOCK_MASKS, visible=visible)
            return
        self.let("visible", templates.MADE, x=visible)
        if self.chance(0.4):
            self.let("added", templates.MADE, x=self.code(templates.ADDED))
        if self.chance(0.15):
            spoiler = self.input([], scale=rng.choice((math.nan, math.inf)))
            for name in rng.choice(("k", "v", "kv")):
                self.let(name, templates.SPOILT, x=self.names[name], spoiler=spoiler)

    def prepare(self) -> None:
        if self.chance(0.2):
            template = self.random.choice(templates.PREPARED)
            for name in "qk":
                self.let(name, template, x=self.names[name])
        grouped = self.groups > 1
        if grouped and (self.form == "written" or self.chance(0.4)):
            template, grouped = self.random.choice(templates.REPEATED), False
            for name in "kv":
                self.let(name, template, x=self.names[name])
        self.names["grouped"] = str(grouped)

    def weights(self, normaliser: str, scores: Sequence[str], **names: str) -> None:
        self.let("s", scores, **names)
        for _ in range(self.random.choice((0, 0, 1, 1, 2))):
            self.let("s", templates.BIASED + templates.MODIFIED)
        if self.chance(0.15):
            self.let("s", "{s}.to({wide})")
        if "visible" in self.names and normaliser in templates.NORMALISED:
            self.let("s", "{s} + {added}" if "added" in self.names else templates.HIDDEN)
        self.let("p", normaliser)
        if "visible" in self.names and normaliser not in templates.NORMALISED:
            self.let("p", templates.ZEROED)

    def written(self) -> list[str]:
        normaliser = self.random.choice(templates.NORMALISED if self.chance(0.8) else templates.PLAIN)
        self.weights(normaliser, templates.SCORES)
        if self.chance(0.08):
            first = self.names["p"]
            self.weights(normaliser, templates.OTHER_SCORES)
            self.let("p", "{first} - {table_h}.sigmoid() * {p}", first=first)
        if self.chance(0.2):
            self.let("p", templates.WEIGHTED)
        self.let("p", "{p}.to({v}.dtype)")
        self.let("o", templates.AVERAGED)
        if normaliser == templates.UNDIVIDED:
            self.let("o", "{o} / {p}.sum(-1, True)")
        return [self.code(extra) for extra, share in templates.RETURNED if self.chance(share)]

    def sdpa(self) -> list[str]:
        if "visible" not in self.names and self.chance(0.3):
            self.let("added", "{q}.new_zeros({queries}, {keys})")
        if "added" in self.names and self.chance(0.5):
            self.let("added", templates.BIASED, s=self.names["added"])
        mask = self.names.get("added") or self.names.get("visible") or self.code(("None", "is_causal=True"))
        self.let("o", templates.SDPA, mask=mask)
        return []

    def flex(self) -> list[str]:
        score = "s"
        for _ in range(self.random.choice((0, 1, 1, 2))):
            score = f"({self.code(templates.BIASED + templates.MODIFIED, s=score)})"
        self.let("pair", templates.FLEX, score=score, blocks=self.names.get("blocks", "None"))
        self.let("o", "{pair}[0]")
        return [self.code("{pair}[1].lse")] if self.chance(0.3) else []


def generate(seed: int, elements: int, settings: Settings, static: bool = False) -> RandomProgram:
    """A longer side of the scores has about the root of 6 times `elements`: 313 by default."""
    variant = VariantBuilder(seed, elements)
    rng, names = variant.random, variant.names
    variant.operands()
    names |= {field: variant.code(template) for field, template in templates.MEASURES.items()}
    if variant.form == "flex":
        names |= {axis: axis for axis in "bhij"}
    if variant.chance(0.75):
        variant.mask()
    variant.prepare()
    extras = getattr(variant, variant.form)()
    if variant.chance(0.4):
        variant.let("o", templates.FINISHED)
    # A length that equals another size would take that along.
    lengths = {variant.sizes[axis] for axis in "ij"} - {1, *WIDTHS, *range(10)}
    resize = {size: rng.choice((size - 1, size + 1, size + 32, size // 2, size // 3)) for size in sorted(lengths)}
    settings = dataclasses.replace(
        settings,
        attention=True,
        grad=variant.chance(0.6),
        dynamo=True,
        # A GPU replays a program from its third call on, and each call is made twice.
        calls=2 if settings.device == "cuda" else 1,
        resizes=(resize,) if variant.chance(0.15) and resize and not static else (),
        schedule={"shrink": rng.choice((1, 2))} if variant.chance(0.1) else None,
        round_trip=variant.chance(0.05),
        products=rng.choice(("fused", "fused", "auto")),
    )
    return RandomProgram(variant.inputs, tuple(variant.statements), (names["o"], *extras), settings)
