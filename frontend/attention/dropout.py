"""Draws a word for each row and each column of the scores, from which any kernel can work out what is dropped.

A saved mask would be as large as the scores, and Philox for each of them takes several times as long as attention.
"""

import torch

from braze.dialects.types import DType
from braze.frontend.attention.scores import Scores
from braze.frontend.chunks.rows import example
from braze.frontend.importer.builder import Builder, Tensor
from braze.frontend.importer.rules import RULES, Rule
from braze.frontend.importer.rules.random import WORD

aten = torch.ops.aten

# Odd, so that each step is a bijection: any three scores then have independent words.
FIRST, SHIFT, SECOND = 0x7FEB352D, 15, 0x846CA68B


def kept_by(rows: torch.Tensor, columns: torch.Tensor, threshold: int) -> torch.Tensor:
    word = (rows.long() + columns.long()) * FIRST % WORD
    return ((word ^ word >> SHIFT) * SECOND % WORD < threshold).contiguous()


def _kept_by(b: Builder, rows: Tensor, columns: Tensor, threshold: int) -> Tensor:
    word = (b.bitcast(rows, DType.U32) + b.bitcast(columns, DType.U32)) * FIRST
    return word.apply("xor", word >> SHIFT) * SECOND < threshold


RULES[kept_by] = Rule(_kept_by, cheap=True)


def draw_by_keys(scores: Scores) -> None:
    for node in scores.find(aten.native_dropout.default):
        x, p, train = node.args
        if train is False or not isinstance(p, float) or not 0 < (threshold := round((1 - p) * WORD)) < WORD:
            continue
        if example(x).dim() < 2:
            continue
        with scores.writing(node) as write:
            lines = [write(aten.slice.Tensor, x, dim, 0, 1) for dim in (-1, -2)]
            words = [
                write(aten.randint_like.low_dtype, line, -WORD // 2, WORD // 2, dtype=torch.int32) for line in lines
            ]
            kept = write(kept_by, *words, threshold)
            results = write(aten.native_dropout_backward.default, x, kept, 1 / (1 - p)), kept
        scores.nodes.difference_update(words)
        for item in list(node.users):
            scores.replace(item, results[item.args[1]])  # type: ignore[index]
        scores.replace(node, results[0])
