"""The command line of `opt-tool`."""

import argparse
import textwrap
from collections.abc import Sequence
from typing import NoReturn

from braze.passes.base import Pass
from braze.passes.pipeline import default_pipeline
from braze.tools import source
from braze.tools.errors import UsageError
from braze.tools.opt.registry import REGISTRY, build, build_pipeline, option_types, spelling, summary

SWITCHES = {
    "split-input-file": "treat each part between lines of `// -----` as a file of its own",
    "verify-diagnostics": "succeed only if the errors are those that `// expected-error {{...}}` comments name",
    "mlir-print-debuginfo": "print locations",
    "mlir-print-ir-after-all": "print the module to standard error after each pass",
    "mlir-timing": "print the time of each step to standard error",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see opt-tool --help)")

    def format_help(self) -> str:
        lines = ["passes, run in the order given, as --name or --name='option=value option=value':"]
        for name, kind in REGISTRY.items():
            lines.append(textwrap.fill(summary(kind), 100, initial_indent=f"  --{name:24}", subsequent_indent=" " * 28))
            lines += [f"      {option}={spelling(hint)}" for option, hint in option_types(kind).items()]
        return "\n".join([super().format_help(), *lines, ""])


class _AddPasses(argparse.Action):
    """Adds to the one list of passes, so that their order is the command line's."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: object, option: str | None = None
    ) -> None:
        namespace.passes = [*namespace.passes, *self._passes(values)]

    def _passes(self, values: object) -> Sequence[Pass]:
        if self.dest == "default_pipeline":
            return default_pipeline()
        return [build(self.const, str(values))] if self.const else build_pipeline(str(values))


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Raises `UsageError`."""
    description = "Read a Braze module, run passes on it, verifying after each, and print it."
    parser = _Parser("opt-tool", "%(prog)s [options] [passes] [input]", description, allow_abbrev=False)
    parser.set_defaults(passes=[])
    parser.add_argument("input", nargs="?", default=source.STDIN, help="an .mlir file; by default, standard input")
    parser.add_argument("-o", dest="output", default="-", metavar="FILE", help="write here, and only on success")
    parser.add_argument(
        "--pass-pipeline", "-p", action=_AddPasses, metavar="TEXT", help="run 'builtin.module(one,two{a=1 b=x})'"
    )
    parser.add_argument("--default-pipeline", action=_AddPasses, nargs=0, help="run every pass that the backend runs")
    for name, description in SWITCHES.items():
        parser.add_argument(f"--{name}", action="store_true", help=description)
    for name in REGISTRY:
        parser.add_argument(f"--{name}", action=_AddPasses, const=name, help=argparse.SUPPRESS)
    return parser.parse_args([_normalized(argument) for argument in argv])


def _normalized(argument: str) -> str:
    """As in LLVM's tools, one dash is as good as two, and a pass takes its options only after an `=`."""
    name, _, value = argument.lstrip("-").partition("=")
    if not argument.startswith("-") or len(name) < 2 or (argument.startswith("-o") and name not in REGISTRY):
        return argument
    return f"--{name}={value}" if name in REGISTRY else f"--{argument.lstrip('-')}"
