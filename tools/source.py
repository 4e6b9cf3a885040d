"""Reads an `.mlir` file as people save it, and refuses one that would overwhelm MLIR's parser."""

import codecs
import re
import sys
from dataclasses import dataclass

from braze.dialects.graph import IRError, Location

# A graph of 10,000 ops is about 3 MB of text, and a lowered kernel nests about 12 deep.
MAX_BYTES = 128 << 20
# MLIR's parser and printer recurse, and overflow the stack on very deep input.
MAX_NESTING = 128

STDIN = "-"

# UTF-32 comes first, since its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_STRING_OR_COMMENT = re.compile(rf"({_STRING})|//.*")
_NOT_TEXT = re.compile("[\0\ufffd]")
_ESCAPED_BYTES = re.compile(r"\\\\|((?:\\[0-9A-Fa-f]{2})+)")
_TOKEN = re.compile(
    rf"{_STRING}|->|[<>]=|(?P<open>[(\[{{<])|(?P<close>[)\]}}>])|(?P<newline>\n)"
    rf"|(?P<alias>[#!][\w$.-]+)(?P<defines>\s*=\s*)?|(?P<negations>-(?:\s*-){{{MAX_NESTING}}})"
)


@dataclass(frozen=True)
class Source:
    name: str
    text: str

    def location(self, offset: int) -> Location:
        return Location(self.name, self.text.count("\n", 0, offset) + 1, offset - self.text.rfind("\n", 0, offset))

    def without_comments(self) -> "Source":
        return Source(self.name, _STRING_OR_COMMENT.sub(r"\1", self.text))


def read(path: str) -> Source:
    """The text of a file, or of standard input. Raises `IRError`, or `OSError` if it cannot be read."""
    if path == STDIN:
        name, data = "<stdin>", sys.stdin.buffer.read(MAX_BYTES + 1)
    else:
        with open(path, "rb") as file:
            name, data = path, file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise IRError(f"the input is larger than the limit of {MAX_BYTES >> 20} MiB", Location(name, 1, 1))
    text = data.decode(_encoding(data), errors="replace")
    # A mark can also stand in the middle of files that were joined, and DOS ended a file with Ctrl-Z.
    source = Source(name, re.sub("\r+\n|\r", "\n", text).replace("\ufeff", "").removesuffix("\x1a"))
    # A comment may be in any legacy code page: nothing depends on it.
    code = source.without_comments()
    if stray := _NOT_TEXT.search(code.text):
        raise IRError("this is not text in UTF-8, UTF-16 or UTF-32", code.location(stray.start()))
    _check_strings(code)
    _check_nesting(code)
    return source


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of the first character, which is ASCII.
    return {(False, True): "utf-16-le", (True, False): "utf-16-be"}.get(
        (data[:1] == b"\0", data[1:2] == b"\0"), "utf-8"
    )


def _check_strings(code: Source) -> None:
    """MLIR's strings are bytes, and the bindings fail on any that are not UTF-8."""
    for escapes in _ESCAPED_BYTES.finditer(code.text):
        try:
            bytes.fromhex((escapes[1] or "").replace("\\", "")).decode()
        except UnicodeDecodeError:
            raise IRError("a string is not valid UTF-8", code.location(escapes.start())) from None


@dataclass
class _Alias:
    """The depth and length of what `#name` or `!name` stands for, with the aliases that it uses written out."""

    depth: int = 0
    length: int = 0


def _check_nesting(code: Source) -> None:
    aliases: dict[str, _Alias] = {}
    defining: _Alias | None = None
    depth, length, previous = 0, len(code.text), 0
    for token in _TOKEN.finditer(code.text):
        kind, used = token.lastgroup, aliases.get(token["alias"])
        depth = max(0, depth + (kind == "open") - (kind == "close"))
        reach, added = (depth + used.depth, used.length) if used and kind == "alias" else (depth, 0)
        if defining:
            defining.depth = max(defining.depth, reach)
            defining.length += token.end() - previous + added
        if depth == 0 and kind in ("defines", "newline"):
            defining = aliases.setdefault(token["alias"], _Alias()) if kind == "defines" else None
        length, previous = length + added, token.end()
        if reach > MAX_NESTING or kind == "negations":
            raise IRError(f"the input nests deeper than the limit of {MAX_NESTING}", code.location(token.start()))
        if length > MAX_BYTES:
            message = f"with its aliases written out, the input is larger than the limit of {MAX_BYTES >> 20} MiB"
            raise IRError(message, code.location(token.start()))
