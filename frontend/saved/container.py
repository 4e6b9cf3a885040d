"""Braze's part of a saved file: a line that names the format, a line of JSON that says what follows, and that body.

Every release can read the first line of every format. The rest is read only once its checksum holds. A seal at the
start of the file does the same for torch's part, which is read first.
"""

import hashlib
import json
import re
from typing import Any

from braze.frontend.compat import aot_files

FORMAT = 1

_FIRST_LINE = re.compile(rb"braze program, format (\d+), sha256 ([0-9a-f]{64})\n")


class LoadError(RuntimeError):
    """A saved program cannot run in this process."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"Braze cannot load this program: {reason}")


def pack(header: dict[str, Any], body: bytes) -> bytes:
    rest = json.dumps(header).encode() + b"\n" + body
    return f"braze program, format {FORMAT}, sha256 {hashlib.sha256(rest).hexdigest()}\n".encode() + rest


def unpack(data: bytes) -> tuple[dict[str, Any], bytes]:
    if (first := _FIRST_LINE.match(data)) is None:
        raise LoadError("the file is damaged")
    if int(first[1]) != FORMAT:
        remedy = "upgrade Braze" if int(first[1]) > FORMAT else "save it again"
        raise LoadError(f"it has format {int(first[1])}, and this release reads format {FORMAT}: {remedy}")
    rest = data[first.end() :]
    if hashlib.sha256(rest).hexdigest() != first[2].decode():
        raise LoadError("the file is truncated or damaged, since its checksum fails")
    header, _, body = rest.partition(b"\n")
    return json.loads(header), body


def seal(pickled: bytes) -> bytes:
    """The same pickle, after opcodes that call `check_seal` and drop its result. They leave the memo as it is."""
    call = f"c{__name__}\ncheck_seal\n(I{len(pickled)}\nV{hashlib.sha256(pickled).hexdigest()}\ntR0"
    return call.encode() + pickled


def check_seal(length: int, checksum: str) -> None:
    """Files name this function and its module, so both must stay where they are."""
    if (data := aot_files.file_being_loaded()) is None:
        return
    pickled = data.partition(f"{checksum}\ntR0".encode())[2][:length]
    if len(pickled) < length:
        raise LoadError(
            f"the file is truncated: it has {len(data):,} of its {len(data) + length - len(pickled):,} bytes"
        )
    if hashlib.sha256(pickled).hexdigest() != checksum:
        raise LoadError("the file is damaged, since its checksum fails")
