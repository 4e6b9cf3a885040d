import os
import subprocess
import sys
from pathlib import Path

import pytest

from braze.runtime import binaries, triton_adapter
from braze.runtime.cache import Cache, digest
from braze.runtime.executor import Executor

EXAMPLE = Path(__file__).parents[2] / "examples" / "pairwise.mlir"
KEY = digest("key")


def test_damaged_entries_are_misses(tmp_path):
    cache = Cache(tmp_path)
    assert cache.get(KEY) is None
    cache.put(KEY, b"payload")
    assert cache.get(KEY) == b"payload"
    (entry,) = cache.folder.iterdir()
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-1], whole[:-1] + b"?", whole + b"?"):
        entry.write_bytes(damaged)
        assert cache.get(KEY) is None
    entry.write_bytes(whole)
    entry.rename(entry.with_stem(digest("other")))
    assert cache.get(digest("other")) is None


def test_the_folder_is_private(tmp_path):
    cache = Cache(tmp_path / "new")
    cache.put(KEY, b"payload")
    assert cache.folder.stat().st_mode & 0o077 == 0
    cache.folder.chmod(0o777)
    with pytest.warns(UserWarning, match="others can write"):
        assert cache.get(KEY) is None


def test_a_failed_write_leaves_nothing(tmp_path, monkeypatch):
    def full(*paths):
        raise OSError("no space left on device")

    monkeypatch.setattr(os, "replace", full)
    cache = Cache(tmp_path)
    cache.put(KEY, b"payload")
    assert not list(cache.folder.iterdir())
    (tmp_path / "file").touch()
    Cache(tmp_path / "file").put(KEY, b"payload")


def test_the_key_covers_code_warps_target_and_triton(tmp_path, monkeypatch):
    monkeypatch.setattr(triton_adapter, "compile_ttir", lambda *key: triton_adapter.Binary("k", 1, 0, "", b"\n"))
    cache = Cache(tmp_path)
    for key in (("a", 4, 90), ("a", 4, 90), ("b", 4, 90), ("a", 8, 90), ("a", 4, 80)):
        assert binaries.start(*key, cache).result().image == b"\n"
    monkeypatch.setattr(triton_adapter, "fingerprint", lambda: "another")
    binaries.start("a", 4, 90, cache).result()
    assert len(list(cache.folder.iterdir())) == 5


def test_a_warm_process_does_not_import_triton(tmp_path, monkeypatch):
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))
    ptx = Executor(EXAMPLE.read_text(), "cpu", {"simulate": "sm_90"}).kernels[0].ptx
    script = f"""
import sys
from braze.runtime.executor import Executor
print(Executor(open({str(EXAMPLE)!r}).read(), "cpu", {{"simulate": "sm_90"}}).kernels[0].ptx, end="")
assert "triton.compiler" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == ptx


def test_bad_ttir_is_an_error():
    with pytest.raises(triton_adapter.TritonError, match="cannot compile the kernel broken"):
        triton_adapter.compile_ttir("module { tt.func public @broken() { tt.nothing } }", 4, 90)
