"""Compiles TTIR on a pool of threads, through the disk cache."""

import functools
import json
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from braze.runtime import forks
from braze.runtime.cache.disk import Bundle, Cache, digest
from braze.runtime.compat import triton_adapter
from braze.runtime.compat.triton_adapter import Binary

MAX_THREADS = 16

# Graphs that are alive at once share their equal kernels.
_started: weakref.WeakValueDictionary[str, Future[Binary]] = weakref.WeakValueDictionary()
_lock = threading.Lock()


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process: a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(min(MAX_THREADS, len(os.sched_getaffinity(process))), "braze-compile")


def _key(ttir: str, warps: int, capability: int) -> str | None:
    triton = triton_adapter.fingerprint()
    return None if triton is None else digest("binary", ttir, warps, capability, triton)


def _submit(work: Callable[..., Binary], *arguments: object) -> Future[Binary]:
    with forks.this.thread:
        future = _pool(os.getpid()).submit(work, *arguments)
        forks.pending.add(future)
    return future


def _packed(binary: Binary) -> bytes:
    facts = binary._asdict()
    del facts["image"]
    return json.dumps(facts).encode() + b"\n" + binary.image


def _unpacked(stored: bytes) -> Future[Binary]:
    future: Future[Binary] = Future()
    head, _, image = stored.partition(b"\n")
    future.set_result(Binary(image=image, **json.loads(head)))
    return future


def _bundled_key(ttir: str, warps: int, capability: int) -> str:
    """A saved program keeps its binaries whichever Triton is installed, or none."""
    return digest("binary", ttir, warps, capability)


def keep(ttir: str, warps: int, capability: int, binary: Binary, bundle: Bundle) -> None:
    if (key := _bundled_key(ttir, warps, capability)) not in bundle:
        bundle[key] = _packed(binary)


def start(ttir: str, warps: int, capability: int, cache: Cache, bundle: Bundle | None = None) -> Future[Binary]:
    if bundle and (stored := bundle.get(_bundled_key(ttir, warps, capability))):
        return _unpacked(stored)
    if (key := _key(ttir, warps, capability)) is None:
        return _submit(triton_adapter.compile_ttir, ttir, warps, capability)
    with forks.this.thread, _lock:
        future = _started.get(f"{cache.folder}/{key}")
        if future is None or (future.done() and future.exception()):
            if (stored := cache.get(key)) is None:
                future = _submit(_compile, ttir, warps, capability, cache, key)
            else:
                future = _unpacked(stored)
            _started[f"{cache.folder}/{key}"] = future
    return future


def _compile(ttir: str, warps: int, capability: int, cache: Cache, key: str) -> Binary:
    binary = triton_adapter.compile_ttir(ttir, warps, capability)
    # A setting may have changed while this waited for a thread.
    if key == _key(ttir, warps, capability):
        cache.put(key, _packed(binary))
    return binary
