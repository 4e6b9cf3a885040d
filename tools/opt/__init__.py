"""`opt-tool`: reads a module, runs passes on it and prints it, with the habits of `mlir-opt`."""

from braze.tools.opt.driver import main

__all__ = ["main"]
