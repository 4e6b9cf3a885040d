"""The disk cache: entries named by a digest of all that they depend on.

It holds code, so it is used only if its folder belongs to the user and nobody else can write there. No fault in it is
an error: an entry that cannot be read is a miss, and one that cannot be written is dropped.
"""

import contextlib
import hashlib
import os
import re
import stat
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

SUFFIX = ".braze"
PARTIAL = ".partial" + SUFFIX
DEFAULT_LIMIT_MIB = 2048
# Listing the folder is slow, so a process makes room for this share of the limit at a time.
HEADROOM = 0.1
# A partial entry this old was left by a process that died.
ABANDONED_SECONDS = 3600

_NAME = re.compile(rf"[0-9a-f]{{64}}{re.escape(SUFFIX)}|tmp\w+{re.escape(PARTIAL)}")
_DIGEST_BYTES = hashlib.sha256().digest_size

# The entries that travel with one saved program. They are read before the disk's, and need no Triton to be found.
Bundle = dict[str, bytes]

# The bytes that this process may still write into each folder, under each limit, before it looks again.
_allowances: dict[tuple[Path, int], float] = {}
# Each is told the key and the payload of every entry that this process reads or makes.
listeners: list[Callable[[str, bytes], None]] = []


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class Cache:
    """Past `limit` bytes, the entries that were used longest ago are deleted."""

    def __init__(self, root: Path, limit: int = DEFAULT_LIMIT_MIB << 20) -> None:
        self.root, self.folder, self.limit = root, root / "entries", limit

    @staticmethod
    def default() -> "Cache":
        usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "braze"
        limit = os.environ.get("BRAZE_CACHE_MIB") or str(DEFAULT_LIMIT_MIB)
        if not limit.isdecimal():
            raise ValueError(f"BRAZE_CACHE_MIB must be a whole number of MiB, not '{limit}'")
        return Cache(Path(os.path.expanduser(os.environ.get("BRAZE_CACHE_DIR") or usual)), int(limit) << 20)

    def _is_usable(self) -> bool:
        try:
            self.root.mkdir(0o700, parents=True, exist_ok=True)
            self.folder.mkdir(0o700, exist_ok=True)
            status = self.folder.stat()
        except OSError:
            return False
        if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            warnings.warn(f"Braze does not use the cache {self.folder}, since others can write to it", stacklevel=1)
            return False
        return True

    def get(self, key: str) -> bytes | None:
        if not self._is_usable():
            return None
        path = self.folder / (key + SUFFIX)
        try:
            data = path.read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        if data[:_DIGEST_BYTES] != _checksum(key, payload := data[_DIGEST_BYTES:]):
            return None
        _announce(key, payload)
        return payload

    def put(self, key: str, payload: bytes) -> None:
        _announce(key, payload)
        self.store(key, payload)

    def store(self, key: str, payload: bytes) -> None:
        """Like `put`, for an entry that this process has not needed yet."""
        data = _checksum(key, payload) + payload
        if len(data) > self.limit or not self._is_usable():
            return
        with contextlib.suppress(OSError):
            self._make_room(len(data))
            descriptor, partial = tempfile.mkstemp(PARTIAL, dir=self.folder)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(data)
                os.replace(partial, self.folder / (key + SUFFIX))
            finally:
                Path(partial).unlink(missing_ok=True)

    def entries(self) -> dict[Path, os.stat_result]:
        """The files that Braze wrote, partial ones included."""
        found = {}
        for path in self.folder.glob("*" + SUFFIX):
            # Another process may have deleted it meanwhile.
            with contextlib.suppress(FileNotFoundError):
                if _NAME.fullmatch(path.name) and stat.S_ISREG((status := path.lstat()).st_mode):
                    found[path] = status
        return found

    def _make_room(self, size: int) -> None:
        place = self.folder, self.limit
        if _allowances.get(place, 0) < size:
            room = _allowances[place] = max(size, HEADROOM * self.limit)
            entries = self.entries()
            total = sum(status.st_size for status in entries.values())
            for path, status in sorted(entries.items(), key=lambda entry: entry[1].st_mtime_ns):
                abandoned = path.name.endswith(PARTIAL) and time.time() - status.st_mtime > ABANDONED_SECONDS
                if abandoned or total + room > self.limit:
                    path.unlink(missing_ok=True)
                    total -= status.st_size
        _allowances[place] -= size


def _announce(key: str, payload: bytes) -> None:
    for listener in listeners:
        listener(key, payload)


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()
