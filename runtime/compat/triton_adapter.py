"""From TTIR to a cubin: the one module that knows Triton's interface. Triton is imported only to compile."""

import functools
import importlib.util
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from braze.dialects.mlir.lowered import MEETING_REGISTERS, MEETS
from braze.dialects.target import Gpu
from braze.runtime.compat import descriptors, mirror, versions

# With FP fusion a multiply, a rounding and an add become one FMA, and with FTZ libdevice flushes denormals. A loop that
# should be pipelined names its own stages.
OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "num_stages": 1}

# The variables that Triton's compiler, LLVM or ptxas may read. Most of them do not start with `TRITON`.
SETTINGS = re.compile(
    r"(TRITON|PTXAS|NVPTX|LLVM|MLIR)_\w+(?<!_DIR)(?<!_HOME)|DISABLE_(\w+_OPT|MMA_\w+)|USE_IR_LOC|\w+_TMEM_\w+"
)
_NAMES_FILES = re.compile(r"\w+(PTXAS|LIBDEVICE|PLUGIN)\w*_PATHS?")
_UNCACHED = ("TRITON_KERNEL_OVERRIDE", "TRITON_ALWAYS_COMPILE", "TRITON_INSTRUMENTATION_MODE")

# What the patch in `_triton` relies on. Without it, our kernels also enter Triton's own cache.
PRIVATE_CACHE = {
    "triton.compiler.compiler:compile": "2dbfc35f28ae",
    "triton.runtime.cache:get_cache_key": "e82febbe09fd",
    "triton.runtime.cache:get_cache_manager": "3a6a0b19e66f",
    "triton.runtime.cache:FileCacheManager": "30377f8cf64b",
}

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
def _installed() -> tuple[Path, str]:
    """Triton's folder and its version."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        raise ImportError("compiling for a GPU needs Triton 3.6 or later, which is not installed")
    root = Path(spec.origin)
    version = "".join(re.findall(r"""__version__ = ['"](.+)['"]""", root.read_text()))
    versions.require("triton", version)
    return root.parent, version


@functools.cache
def _build() -> list[tuple[str, int]]:
    """Builds from source share a version, and users swap the assembler for another."""
    patterns = ("_C/libtriton.*", "backends/nvidia/bin/ptxas*", "backends/nvidia/lib/libdevice*")
    return sorted((path.name, path.stat().st_size) for pattern in patterns for path in _installed()[0].glob(pattern))


@functools.cache
def _rewrites() -> str:
    """The source of what changes the TTIR on its way in, and the PTX on its way out."""
    return "".join(Path(path).read_text(encoding="utf-8") for path in (mirror.__file__, descriptors.__file__))


def _is_steered() -> bool:
    """Whether a user's hooks or files take part in a compile, or Triton is told to keep nothing."""
    if any(os.environ.get(name, "").lower() not in ("", "0", "false") for name in _UNCACHED):
        return True
    # While another thread imports the module, it has no hooks yet.
    knobs = vars(sys.modules.get("triton.knobs", sys))
    return bool(
        getattr(knobs.get("runtime"), "add_stages_inspection_hook", None)
        or getattr(knobs.get("compilation"), "instrumentation_mode", None)
    )


def fingerprint() -> tuple[object, ...] | None:
    """What a cubin depends on just now, beside its TTIR, its warps and its target. `None` if no key can say that.

    A knob that is set from Python sets its variable too.
    """
    settings = sorted((name, os.environ.get(name, "")) for name in list(os.environ) if SETTINGS.fullmatch(name))
    files = [path for name, paths in settings if _NAMES_FILES.fullmatch(name) for path in paths.split(os.pathsep)]
    stamps = [(os.path.getsize(path), os.path.getmtime(path)) for path in files if os.path.isfile(path)]
    return None if _is_steered() else (_installed()[1], _build(), settings, stamps, OPTIONS, _rewrites())


@functools.cache
def _triton() -> Any:
    """Triton, set to keep our kernels out of its own cache, which has no checksums and no limit.

    Its key for them is not needed either, and takes a hash of all of Triton. Other callers see no change.
    """
    import triton
    import triton.backends.compiler

    if not versions.may_patch("triton", _installed()[1], PRIVATE_CACHE):
        return triton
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
    if not Gpu(f"sm_{capability}").converts_fp8 and "tt.fp_to_fp" in ttir:
        raise TritonError(f"sm_{capability} cannot convert 8-bit floats as this kernel does: lower it for that GPU")
    with _starting:
        triton = _triton()
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    # Triton's default is what the variable held when Triton was imported.
    options = {"num_warps": warps, "ptx_options": triton.knobs.nvidia.ptxas_options, **OPTIONS}
    options |= {"maxnreg": MEETING_REGISTERS} if MEETS in ttir else {}
    with tempfile.TemporaryDirectory(prefix="braze-") as folder:
        path = Path(folder) / "kernel.ttir"
        path.write_text(mirror.mirrored(ttir) if _installed()[1].startswith("3.6.") else ttir, encoding="utf-8")
        try:
            _compiling.folder = folder
            compiled = triton.compile(str(path), target=target, options=options)
        except (RuntimeError, triton.TritonError) as error:
            name = "".join(re.findall(r'(?:tt\.func \w* ?@|sym_name = ")(\w+)', ttir)[:1])
            raise TritonError(f"Triton cannot compile the kernel {name} (see its output above): {error}") from error
        finally:
            _compiling.folder = None
    facts = compiled.metadata
    if facts.global_scratch_size or facts.profile_scratch_size:
        raise TritonError(f"the kernel {facts.name} needs Triton's own scratch memory, which Braze does not provide")
    ptx, image = descriptors.built_from_halves(compiled.asm["ptx"]), compiled.asm["cubin"]
    if ptx != compiled.asm["ptx"]:
        backend = triton.compiler.make_backend(target)
        image = backend.make_cubin(ptx, {}, backend.parse_options(options), capability)
    return Binary(facts.name, facts.num_warps, facts.shared, ptx, image)
