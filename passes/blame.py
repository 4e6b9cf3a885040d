"""Says of an internal error where Braze was, and which of the user's ops it was working on."""

import traceback

from braze.dialects.graph import UNKNOWN, IRError, Location, Op
from braze.passes.nest.nest import Node

PREFIX = "in Braze's"


def _op_at_hand(error: Exception) -> Location | None:
    """From the innermost frame that holds an op. So no pass has to keep a record of where it is."""
    if isinstance(error, IRError):
        return error.location if error.location.origin else None
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        for value in frame.f_locals.values():
            if isinstance(value, Op | Node) and getattr(value, "loc", UNKNOWN) != UNKNOWN:
                return value.loc
    return None


def blame(error: Exception, place: str, otherwise: Location = UNKNOWN) -> None:
    """A lack of memory or of a package is not Braze's fault."""
    if isinstance(error, MemoryError | ImportError) or is_blamed(error):
        return
    loc = _op_at_hand(error) or otherwise
    op = f", at {loc.origin}" if loc.origin else ""
    error.add_note(f"{PREFIX} {place}{op}" + (f", from {loc.file}:{loc.line}" if loc.file else ""))


def is_blamed(error: Exception) -> bool:
    return any(note.startswith(PREFIX) for note in getattr(error, "__notes__", ()))
