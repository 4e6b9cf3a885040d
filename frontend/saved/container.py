"""Braze's part of a saved file: a line that names the format, a line of JSON that says what follows, and that body.

Every release can read the first line of every format. The rest is read only once its checksum holds.
"""

import hashlib
import json
import re
from typing import Any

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
