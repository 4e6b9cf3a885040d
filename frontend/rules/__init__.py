"""The rules that turn ATen ops into tensor ops. Importing a file registers its rules."""

from braze.frontend.rules import (  # noqa: F401
    activations,
    creation,
    foreach,
    indexing,
    losses,
    norms,
    pointwise,
    pooling,
    random,
    reductions,
    views,
)
from braze.frontend.rules.registry import RULES, Rule

__all__ = ["RULES", "Rule"]
