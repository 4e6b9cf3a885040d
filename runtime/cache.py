"""The disk cache: entries named by a digest of all that they depend on.

It holds code, so it is used only if its folder belongs to the user and nobody else can write there. No fault in it is
an error: an entry that cannot be read is a miss, and one that cannot be written is dropped.
"""

import contextlib
import hashlib
import os
import stat
import tempfile
import warnings
from pathlib import Path

SUFFIX = ".braze"
_DIGEST_BYTES = hashlib.sha256().digest_size


def default_folder() -> Path:
    if chosen := os.environ.get("BRAZE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "braze"


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder / "entries"

    def _is_usable(self) -> bool:
        try:
            self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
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
        try:
            data = (self.folder / (key + SUFFIX)).read_bytes()
        except OSError:
            return None
        payload = data[_DIGEST_BYTES:]
        return payload if data[:_DIGEST_BYTES] == _checksum(key, payload) else None

    def put(self, key: str, payload: bytes) -> None:
        if not self._is_usable():
            return
        with contextlib.suppress(OSError):
            descriptor, partial = tempfile.mkstemp(".partial" + SUFFIX, dir=self.folder)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(_checksum(key, payload) + payload)
                os.replace(partial, self.folder / (key + SUFFIX))
            finally:
                Path(partial).unlink(missing_ok=True)


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()
