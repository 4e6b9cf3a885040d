"""Turn a .pt2 file from torch.export into .mlir, for opt-tool and `braze run`.

The module takes the program's parameters, buffers, constants and inputs, as a comment at its top lists them. It is
for inference, and keeps the sizes that were exported as dynamic. Reading a .pt2 file can run code that is in it.
"""

import argparse
import sys
import warnings
import zipfile
import zlib
from pathlib import Path

from braze.dialects.mlir import text
from braze.tools.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="what torch.export.save wrote")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="by default, standard output")


def _check_archive(path: Path) -> None:
    """torch reads one without looking at its checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            damaged = archive.testzip()
    except (zipfile.BadZipFile, zlib.error):
        raise UsageError(f"{path} is truncated, or is not a .pt2 file") from None
    if damaged:
        raise UsageError(f"{path} is damaged: the checksum of {damaged} fails")


def run(args: argparse.Namespace) -> int:
    _check_archive(args.file)

    import torch

    from braze.frontend.saved.exported import import_program

    try:
        # Given a path, torch objects to any other extension. It also warns of a buffer of its own.
        with args.file.open("rb") as file, warnings.catch_warnings(action="ignore"):
            program = torch.export.load(file)
    except Exception as error:
        raise UsageError(f"torch cannot load {args.file}: {error}") from None
    module, arguments, fixed, objects, assumptions = import_program(program)
    limits = [f"it holds only where {condition}" for condition in assumptions]
    if objects:
        limits.append(f"it runs only in an executor that is given the objects {', '.join(objects)}")
    for limit in limits:
        print(f"braze: warning: {args.file}: {limit}", file=sys.stderr)
    notes = [f"argument {at}: {what}" for at, what in enumerate(arguments)]
    notes += [*(f"the program's result {at} is left out: it is {value}" for at, value in fixed.items()), *limits]
    written = "".join(f"// {note}\n" for note in notes) + text.format(module)
    if args.output:
        args.output.write_text(written, encoding="utf-8")
    else:
        sys.stdout.write(written)
    return 0
