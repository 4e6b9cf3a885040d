"""Keeps what the planners chose for a kernel, so that another process need not ask them.

An outcome holds for all sizes that give the same answers to the planners' questions. A kernel's outcomes fill numbered
slots, which are read in turn.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import NamedTuple

from braze.dialects.algebra import expr
from braze.passes.variants import Question, Variant
from braze.runtime.cache.disk import digest
from braze.runtime.cache.pass_results import Memo
from braze.runtime.signatures.formulas import Sizes

# Trying more would take longer than planning.
MOST_OUTCOMES = 32


class Choice(NamedTuple):
    """A variant by its digest. `variant` gives the variant itself, and may have to plan it."""

    identity: str
    asked: tuple[Question, ...]
    variant: Callable[[], Variant]


class _Outcome(NamedTuple):
    variants: list[tuple[str, tuple[Question, ...]]]
    answers: dict[Question, bool]


def _answer(question: Question, sizes: Sizes) -> bool:
    return expr.evaluate(question.size, sizes) >= question.least


class Choices:
    def __init__(self, memo: Memo) -> None:
        self._memo = memo
        self._known: dict[Hashable, list[_Outcome]] = defaultdict(list)

    def find(self, subject: Hashable, sizes: Sizes, plan: Callable[[], list[Variant]]) -> list[Choice]:
        """`subject` is all that `plan` depends on, beside the memo's own subject and the sizes."""
        plan = functools.cache(plan)

        def make() -> _Outcome:
            answers = {question: _answer(question, sizes) for variant in plan() for question in variant.asked}
            return _Outcome([(digest(variant), variant.asked) for variant in plan()], answers)

        found = self._outcome(subject, sizes, make)
        return [Choice(*each, functools.partial(lambda at: plan()[at], at)) for at, each in enumerate(found.variants)]

    def _outcome(self, subject: Hashable, sizes: Sizes, make: Callable[[], _Outcome]) -> _Outcome:
        known = self._known[subject]
        for slot in range(MOST_OUTCOMES):
            if slot == len(known):
                # If it is empty, it gets the outcome for these sizes.
                known.append(self._memo.recall(("choice", subject, slot), make)[0])
            if all(_answer(question, sizes) == answer for question, answer in known[slot].answers.items()):
                return known[slot]
        return make()
