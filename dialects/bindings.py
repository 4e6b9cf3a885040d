"""The upstream MLIR Python bindings. No other file names the distribution that they come from."""

import functools
import importlib.metadata

from torch_mlir import execution_engine, ir, passmanager
from torch_mlir.dialects import irdl

__all__ = ["build", "execution_engine", "ir", "irdl", "passmanager"]


@functools.cache
def build() -> str:
    """Tells one build of MLIR and LLVM from another."""
    return importlib.metadata.version("torch-mlir")
