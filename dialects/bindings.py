"""The upstream MLIR Python bindings. No other file names the distribution that they come from."""

from torch_mlir import ir, passmanager
from torch_mlir.dialects import irdl

__all__ = ["ir", "irdl", "passmanager"]
