"""From TTIR to a cubin: the one module that knows Triton's interface. Triton is imported only to compile."""

import functools
import importlib.util
import os
import re
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from braze.runtime import versions

# With FP fusion a multiply, a rounding and an add become one FMA, and with FTZ libdevice flushes denormals. Our loops
# have no matrix product to pipeline.
OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "num_stages": 1}

_starting = threading.Lock()
# `folder` is set while this thread compiles one of our kernels.
_compiling = threading.local()


class Binary(NamedTuple):
    entry: str
    warps: int
    shared_bytes: int
    ptx: str
    image: bytes


class TritonError(RuntimeError):
    """Triton refused a kernel."""


@functools.cache
def fingerprint() -> tuple[object, ...]:
    """What a cubin depends on, beside its TTIR, its warps and its target."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        raise ImportError("compiling for a GPU needs Triton 3.6 or later, which is not installed")
    root = Path(spec.origin)
    version = "".join(re.findall(r"""__version__ = ['"](.+)['"]""", root.read_text()))
    versions.require("triton", version)
    # Builds from source share a version.
    builds = sorted((path.name, path.stat().st_size) for path in (root.parent / "_C").glob("libtriton.*"))
    settings = sorted(item for item in os.environ.items() if re.fullmatch(r"TRITON_\w+(?<!_DIR)(?<!_HOME)", item[0]))
    return version, builds, settings, OPTIONS


@functools.cache
def _triton() -> Any:
    """Triton, set to keep our kernels out of its own cache, which has no checksums and no limit.

    Its key for them is not needed either, and takes a hash of all of Triton. Other callers see no change.
    """
    import triton
    import triton.backends.compiler
    from triton.compiler import compiler
    from triton.runtime.cache import FileCacheManager

    class Temporary(FileCacheManager):
        def __init__(self, key: str) -> None:
            self.key, self.cache_dir, self.lock_path = key, _compiling.folder, ""

    def ours_or(usual: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (ours if getattr(_compiling, "folder", None) else usual)(*args, **kwargs)

    compiler.get_cache_manager = ours_or(compiler.get_cache_manager, Temporary)
    compiler.get_cache_key = ours_or(compiler.get_cache_key, lambda *args, **kwargs: "")
    return triton


def compile_ttir(ttir: str, warps: int, capability: int) -> Binary:
    with _starting:
        triton = _triton()
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    with tempfile.TemporaryDirectory(prefix="braze-") as folder:
        path = Path(folder) / "kernel.ttir"
        path.write_text(ttir, encoding="utf-8")
        try:
            _compiling.folder = folder
            compiled = triton.compile(str(path), target=target, options={"num_warps": warps, **OPTIONS})
        except (RuntimeError, triton.TritonError) as error:
            name = "".join(re.findall(r'(?:tt\.func \w* ?@|sym_name = ")(\w+)', ttir)[:1])
            raise TritonError(f"Triton cannot compile the kernel {name} (see its output above): {error}") from error
        finally:
            _compiling.folder = None
    facts = compiled.metadata
    if facts.global_scratch_size or facts.profile_scratch_size:
        raise TritonError(f"the kernel {facts.name} needs Triton's own scratch memory, which Braze does not provide")
    return Binary(facts.name, facts.num_warps, facts.shared, compiled.asm["ptx"], compiled.asm["cubin"])
