"""Braze, a torch.compile backend on MLIR and Triton."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from braze.frontend.report import explain
    from braze.frontend.report.comparison import compare
    from braze.passes.variants import Constraints
    from braze.runtime.executor import Executor

__all__ = ["Constraints", "Executor", "compare", "explain"]

_HOMES = {
    "Constraints": "passes.variants",
    "Executor": "runtime.executor",
    "compare": "frontend.report.comparison",
    "explain": "frontend.report",
}


def __getattr__(name: str) -> Any:
    # Loaded at first use, so that opt-tool starts without torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'braze' has no attribute '{name}'")
    return getattr(importlib.import_module(f"braze.{_HOMES[name]}"), name)
