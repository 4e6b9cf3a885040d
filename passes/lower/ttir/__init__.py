"""Lowering: from scheduled kernels to Triton's IR. It decides nothing."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.algebra.facts import Facts, Symbol
from braze.dialects.graph import Block, Function, IRError, Module, Op, Raw, Value
from braze.dialects.mlir.lowered import ALIGNMENT, is_lowered
from braze.dialects.ops.loop import PROGRAM, is_emitted
from braze.dialects.target import Gpu, Target
from braze.dialects.types import DType, TensorType
from braze.passes.base import Pass
from braze.passes.lower.common.names import launch_names, symbol_names
from braze.passes.lower.common.tiles import Tile, i32, spelled
from braze.passes.lower.ttir.arithmetic import GpuArithmetic
from braze.passes.lower.ttir.indices import Indices, alignment
from braze.passes.lower.ttir.overlap import EarlyPartLowering
from braze.passes.lower.ttir.part import PartLowering, conditional
from braze.passes.lower.ttir.tiles import Tiles, pointer
from braze.passes.scopes import without_dead


class _Lowering:
    def __init__(
        self,
        kernel: Function,
        symbols: Mapping[str, Symbol],
        multiples: Mapping[Size, int],
        misaligned: Collection[int],
        target: Target,
    ) -> None:
        self.symbols, self.multiples, self.target = symbols, multiples, target
        self.index = DType.I32 if kernel.attrs.get("loop.narrow") else DType.I64
        scratch = [op.result for op in kernel.ops if op.name == "loop.scratch"]
        self.values = [*kernel.args, *kernel.returned, *scratch]
        self.names = symbol_names(kernel, symbols)
        self.misaligned = [value for at, value in enumerate(self.values) if at in misaligned]
        self.waits = kernel.attrs.get("loop.waits") and isinstance(target, Gpu) and target.overlaps_launches
        self.early = [kernel.args[at] for at in kernel.attrs.get("loop.early", ())]

    def _facts(self) -> Facts:
        return Facts(self.symbols, self.multiples)

    def _parameter(self, key: Value | str) -> Tile:
        if isinstance(key, Value) and isinstance(key.type, TensorType):
            return Tile(Value(pointer(key.dtype)), frozenset(), pointer(key.dtype), key.dtype)
        dtype = self.index if isinstance(key, str) else DType.F64 if key.dtype.is_float else DType.I64
        return Tile(Value(spelled(dtype)), frozenset(), spelled(dtype), dtype)

    def _dispatch(self, parts: list[Op], parameters: dict[Value | str, Tile], program: Tile, warps: int) -> list[Op]:
        """Find a program's part by halving, so that none pays for a long list."""
        if len(parts) == 1:
            given = parts[0], parameters | {PROGRAM: program}, self._facts(), self.index, warps, self.target
            if self.waits:
                return EarlyPartLowering(*given).lower_early(self.early, self.misaligned)
            return PartLowering(*given).lower()
        tiles = Tiles({}, [])
        ops = GpuArithmetic(tiles)
        low, high = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        sizes = Indices(tiles, self._facts(), self.index, {name: parameters[name] for name in self.names})
        middle = ops.convert(sizes.value(expr.total(part.attrs["programs"] for part in low)), DType.I32)
        below, rest = ops.apply("lt", program, middle), ops.apply("sub", program, middle)
        branches = self._dispatch(low, parameters, program, warps), self._dispatch(high, parameters, rest, warps)
        return [*tiles.scopes.open[0].ops, conditional(below, *branches)]

    def launch(self, grid: Op, name: str) -> Op:
        keys: list[Value | str] = [*self.values, *self.names]
        parameters = {key: self._parameter(key) for key in keys}
        aligned = [isinstance(value.type, TensorType) and value not in self.misaligned for value in self.values]
        divisors = [ALIGNMENT if known else 1 for known in aligned]
        divisors += [alignment(self._facts().divisor(expr.symbol(symbol))) for symbol in self.names]
        number = Op("tt.get_program_id", [], ["i32"], {"axis": i32(0)})
        program = Tile(number.result, frozenset(), "i32", DType.I32)
        body = self._dispatch(grid.regions[0].ops, parameters, program, grid.attrs["warps"])
        attrs = {
            "sym_name": name,
            "function_type": Raw(f"({', '.join(tile.element for tile in parameters.values())}) -> ()"),
            "arg_attrs": tuple({"tt.divisibility": i32(divisor)} if divisor > 1 else {} for divisor in divisors),
        }
        block = Block([tile.value for tile in parameters.values()], without_dead([number, *body, Op("tt.return")]))
        module = Op("builtin.module", regions=[Block([], [Op("tt.func", [], [], attrs, grid.loc, [block])])])
        return Op(grid.name, [], [], grid.attrs, grid.loc, [Block([], [module])])


def lowered(
    kernel: Function,
    symbols: Mapping[str, Symbol],
    multiples: Mapping[Size, int],
    misaligned: Collection[int],
    target: Target,
) -> Function:
    """`misaligned` are the arguments and results, by position, that are not at a multiple of 16 bytes."""
    lowering = _Lowering(kernel, symbols, multiples, misaligned, target)
    names = launch_names(kernel)
    ops = [lowering.launch(op, names[op]) if op in names else op for op in kernel.ops]
    parameters = tuple((name, lowering.index.text) for name in lowering.names)
    return Function(kernel.name, kernel.args, ops, kernel.attrs | {"loop.parameters": parameters}, kernel.loc)


@dataclass(frozen=True)
class LowerToTTIR(Pass):
    """Turn each launch of a scheduled kernel into a module of Triton IR.

    A value's tile has an axis for each lane that it varies along. Triton skips its own clean-up for IR that it is
    handed, so this pass emits each op once, and outside the loops that it does not depend on. The result takes tensors
    that are aligned to 16 bytes; the runtime lowers another variant for those that are not.
    """

    name = "lower-to-ttir"

    def run(self, module: Module) -> None:
        for name, kernel in module.kernels.items():
            if not is_emitted(kernel):
                raise IRError(f"kernel '{name}' is not scheduled: run --schedule first", kernel.loc)
            if not is_lowered(kernel):
                module.kernels[name] = lowered(kernel, module.symbols, {}, (), module.target)
