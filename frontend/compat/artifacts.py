"""Carries Braze's cache entries through `torch.compiler.save_cache_artifacts` and `load_cache_artifacts`.

A process may load before it has imported Braze, and torch drops all artifacts if it does not know the type of one. So
the entries travel as AOTAutograd's, under a key of their own. Loading leaves them in that key's folder of torch's
cache, and the next compile moves them to Braze's.
"""

import contextlib
import hashlib
import os
import re
import stat
import warnings
from pathlib import Path

from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache, AOTAutogradCacheArtifact
from torch.compiler._cache import CacheArtifactManager

from braze.runtime.cache import disk

KEY = "braze"

# A checksum of all that follows it, then the entry's key. Its payload is the rest.
_HEAD = re.compile(rb"([0-9a-f]{64})([0-9a-f]{64})")


def _checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


def _record(key: str, payload: bytes) -> None:
    entry = key.encode() + payload
    CacheArtifactManager.record_artifact(AOTAutogradCacheArtifact.type(), KEY, _checksum(entry) + entry)


disk.listeners.append(_record)


def _take(path: Path, cache: disk.Cache) -> None:
    with path.open("rb") as file:
        status, data = os.fstat(file.fileno()), file.read()
    # torch's folder may be in /tmp, and entries are code.
    if status.st_uid != os.getuid() or status.st_mode & stat.S_IWOTH:
        warnings.warn(f"Braze does not use the artifacts in {path.parent}, since others can write them", stacklevel=1)
        return
    if (head := _HEAD.match(data)) and head[1] == _checksum(data[head.end(1) :]):
        cache.store(head[2].decode(), data[head.end() :])
    path.unlink()


def collect() -> None:
    """Move what has been loaded. Processes may do so at once: each entry is stored before it is deleted."""
    with contextlib.suppress(OSError):
        # torch is still writing those whose names begin with a dot.
        for path in list(Path(AOTAutogradCache._get_tmp_dir_for_key(KEY)).glob("[!.]*")):
            with contextlib.suppress(OSError):
                _take(path, disk.Cache.default())
