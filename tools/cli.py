"""The `braze` command. Each subcommand is a module with `add_arguments` and `run`, and imports torch only to run."""

import argparse
from collections.abc import Sequence

from braze.tools import cache, exported, info, run
from braze.tools.bench import command as bench
from braze.tools.bench import scaling
from braze.tools.codegen import command as codegen
from braze.tools.errors import exit_status
from braze.tools.fuzz import command as fuzz
from braze.tools.opinfo import command as opinfo

COMMANDS = {
    "run": run,
    "import": exported,
    "bench": bench,
    "scaling": scaling,
    "codegen": codegen,
    "fuzz": fuzz,
    "opinfo": opinfo,
    "info": info,
    "cache": cache,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("braze", description="Tools of Braze, a torch.compile backend.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        description = module.__doc__ or ""
        layout = argparse.RawDescriptionHelpFormatter
        summary = description.partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=description, formatter_class=layout))
    args = parser.parse_args(argv)
    return exit_status("braze", lambda: COMMANDS[args.command].run(args))
