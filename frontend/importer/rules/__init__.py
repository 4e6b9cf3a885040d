"""The rules that turn ATen ops into tensor ops. Importing a file registers its rules.

They import the builder and the registry, and not the importer that applies them.
"""

from braze.frontend.importer.registry import RULES, Rule
from braze.frontend.importer.rules import (  # noqa: F401
    activations,
    creation,
    foreach,
    indexing,
    irregular,
    losses,
    norms,
    pointwise,
    pooling,
    products,
    random,
    reductions,
    signals,
    views,
)

__all__ = ["RULES", "Rule"]
