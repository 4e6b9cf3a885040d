"""Between text, real MLIR and the plain objects that passes work on. Each step through MLIR verifies."""

from braze.dialects import context, reader
from braze.dialects.bindings import ir
from braze.dialects.graph import IRError, Location, Module, Op
from braze.dialects.verify import verify_module
from braze.dialects.writer import Writer


def parse_mlir(text: str, filename: str = "-") -> ir.Module:
    """Parse and run each op's verifier. Raises `IRError`, with positions in the text put down to `filename`."""
    try:
        return ir.Module.parse(text, context.current()[0])
    except ir.MLIRError as error:
        if not error.error_diagnostics:
            raise IRError(error.message, Location(filename, 1, 1)) from None
        first = error.error_diagnostics[0]
        place = reader.location(ir.Location.from_attr(first.location.attr, context.current()[0]))
        raise IRError(first.message, place._replace(file=filename) if place.file == "-" else place) from None


def from_mlir(source: ir.Module) -> Module:
    module = context.current()[1].module(source)
    verify_module(module)
    return module


def to_mlir(module: Module) -> ir.Module:
    source = parse_mlir(Writer().module(module))
    verify_module(module)
    return source


def print_mlir(source: ir.Module, locations: bool = True) -> str:
    return source.operation.get_asm(enable_debug_info=locations, use_local_scope=True, assume_verified=True) + "\n"


def parse(text: str) -> Module:
    return from_mlir(parse_mlir(text))


def format(module: Module, locations: bool = True) -> str:
    return print_mlir(to_mlir(module), locations)


def format_op(op: Op) -> str:
    """An op that uses no outside value, without locations, so that equal code has equal text."""
    return print_mlir(parse_mlir(Writer().lone_op(op)), locations=False)
