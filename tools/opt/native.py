"""MLIR's own passes, as Braze passes."""

from dataclasses import dataclass

from braze.dialects import text
from braze.dialects.bindings import ir, passmanager
from braze.dialects.graph import Module
from braze.passes.base import Pass


@dataclass(frozen=True)
class NativePass(Pass):
    def run(self, module: Module) -> None:
        source = text.to_mlir(module)
        try:
            passmanager.PassManager.parse(f"builtin.module({self.name})", source.context).run(source.operation)
        except ir.MLIRError as error:
            raise text.first_error(error) from None
        vars(module).update(vars(text.from_mlir(source)))


@dataclass(frozen=True)
class CSE(NativePass):
    """MLIR's common subexpression elimination."""

    name = "cse"


@dataclass(frozen=True)
class Canonicalize(NativePass):
    """MLIR's canonicalizer."""

    name = "canonicalize"
