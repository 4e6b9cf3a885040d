"""From MLIR to machine code in this process, through the disk cache."""

import contextlib
import ctypes
import os
import re
import resource
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from braze.dialects.mlir import bindings, text
from braze.dialects.mlir.bindings import ExecutionEngine, passmanager
from braze.runtime import forks
from braze.runtime.cache.disk import Bundle, Cache, digest
from braze.runtime.devices.cpu import elf, host

PIPELINE = "builtin.module(convert-scf-to-cf,convert-vector-to-llvm,convert-to-llvm,reconcile-unrealized-casts)"
# The loops are vectorised and unrolled already, which is most of what higher levels add.
OPT_LEVEL = 1
# The engine looks a name up with this before it, to find a wrapper that unpacks arguments. Named so, a function is
# found itself.
PREFIX = "_mlir_"
# Far more than the object code of any kernel.
MOST_OBJECT_BYTES = 256 << 20


@dataclass(frozen=True, eq=False)
class MachineCode:
    """The addresses of some functions, which are valid while `owner` lives. `image` is their object file, if any."""

    addresses: tuple[int, ...]
    owner: object
    image: bytes = b""


# Graphs that are alive at once share their equal kernels.
_loaded: weakref.WeakValueDictionary[str, MachineCode] = weakref.WeakValueDictionary()
# LLVM is entered by one thread at a time.
_lock = threading.Lock()


def load(source: str, names: Sequence[str], cache: Cache, bundle: Bundle | None = None) -> MachineCode:
    key = digest("cpu", source, host.features(), bindings.build(), PIPELINE, OPT_LEVEL, PREFIX)
    with forks.this.thread, _lock:
        if (code := _loaded.get(f"{cache.folder}/{key}")) is None:
            stored = (bundle or {}).get(key) or cache.get(key)
            code = (stored and _linked(stored, names)) or _compiled(source, names, cache, key)
            _loaded[f"{cache.folder}/{key}"] = code
    if bundle is not None and code.image:
        bundle[key] = code.image
    return code


def _linked(image: bytes, names: Sequence[str]) -> MachineCode | None:
    try:
        memory, symbols = elf.link(image, host.address_of)
    except elf.Unsupported:
        return None
    return MachineCode(tuple(symbols[PREFIX + name] for name in names), memory, image)


def _compiled(source: str, names: Sequence[str], cache: Cache, key: str) -> MachineCode:
    for name in names:
        source = source.replace(f"@{name}(", f"@{PREFIX}{name}(")
    module = text.parse_mlir(source)
    passmanager.PassManager.parse(PIPELINE, module.context).run(module.operation)
    # Naming torch's library in `shared_libs` would take half a second for each engine.
    engine = ExecutionEngine(module, opt_level=OPT_LEVEL)
    for name in re.findall(r"llvm\.func @(\w+)\([^{\n]*$", source, re.MULTILINE):
        if (address := host.address_of(name)) is None:
            raise ValueError(f"the kernel {names[0]} calls {name}, which this build of torch does not have")
        engine.raw_register_runtime(name, ctypes.c_void_p(address))
    addresses = tuple(map(engine.raw_lookup, names))
    if not all(addresses):
        raise ValueError(f"the code does not define {' and '.join(names)}")
    image = _object(engine) if host.features() else b""
    # An engine holds far more memory than its code does, so it is kept only if its object cannot be linked.
    code = _linked(image, names)
    if code:
        cache.put(key, image)
    return code or MachineCode(addresses, engine)


def _object(engine: ExecutionEngine) -> bytes:
    """Its code, or nothing. LLVM ends the process if a write fails, so it writes to memory, where only a limit can."""
    if 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < MOST_OBJECT_BYTES:
        return b""
    with contextlib.suppress(OSError), os.fdopen(os.memfd_create("braze-kernel"), "rb") as file:
        engine.dump_to_object_file(f"/proc/self/fd/{file.fileno()}")
        return file.read()
    return b""
