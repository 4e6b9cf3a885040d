"""How the commands fail: with one line on standard error, and no traceback."""

import argparse
import os
import sys
from collections.abc import Callable

from braze.dialects.graph import IRError


class UsageError(Exception):
    """A command line that cannot be carried out."""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, not '{text}'")
    return int(text)


def exit_status(program: str, command: Callable[[], int]) -> int:
    """Run a command, and report the errors that are the user's to mend."""
    try:
        return command()
    except IRError as error:
        print(error, file=sys.stderr)
    except UsageError as error:
        print(f"{program}: error: {error}", file=sys.stderr)
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        reason = f"{error.filename}: {error.strerror}" if error.filename else error
        print(f"{program}: error: {reason}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 1
