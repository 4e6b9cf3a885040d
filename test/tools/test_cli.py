"""`braze run`, `braze info` and `braze cache`."""

import re

import pytest
import torch

from braze.dialects.mlir import text
from braze.runtime.cache.disk import Cache, digest
from braze.tools import cli, inputs, opt

ROWS = 'tensor<?x8xf32, {sizes = ["s0"], strides = [1, "s0"]}>'
COUNTS = 'tensor<?xf32, {sizes = ["s0"]}>'
COUNT_ROWS = f"""
module attributes {{braze.symbols = {{s0 = {{min = 4, max = 40, divisor = 4, hint = 12}}}}}} {{
  func.func @main(%x: {ROWS}, %step: f64, %rows: !braze.size<"2*s0">) -> {COUNTS} {{
    %same = "braze.eq"(%x, %x) : ({ROWS}, {ROWS}) -> {ROWS.replace("f32", "i1")}
    %ones = "braze.convert"(%same) : ({ROWS.replace("f32", "i1")}) -> {ROWS}
    %counts = "braze.reduce"(%ones) {{kind = "sum", dims = [1]}} : ({ROWS}) -> {COUNTS}
    return %counts : {COUNTS}
  }}
}}
"""


@pytest.fixture
def program(tmp_path):
    path = tmp_path / "count.mlir"
    path.write_text(COUNT_ROWS, encoding="utf-16")
    return str(path)


@pytest.mark.parametrize("passes", [[], ["--fuse-reductions"], ["--default-pipeline"]], ids=str)
def test_run_resumes_from_any_stage(program, passes, device, capsys):
    assert opt.main([*passes, program, "-o", program]) == 0
    assert cli.main(["run", program, "--size", "s0=20", "--device", device]) == 0
    out = capsys.readouterr().out
    assert "s0 = 20\nlaunches: 1, library calls: 0, fallbacks: 0, buffers: 1\n" in out
    assert "output 0: float32[20], min 8, mean 8, max 8\ntime: " in out


def test_inputs_have_the_types_sizes_and_strides():
    module = text.parse(COUNT_ROWS)
    x, step, rows = inputs.make_arguments(module, inputs.choose_sizes(module, {}), "cpu")
    assert (x.shape, x.stride(), x.dtype, step, rows) == ((12, 8), (1, 12), torch.float32, 1.0, 24)
    assert inputs.choose_sizes(text.parse(COUNT_ROWS.replace(", hint = 12", "")), {}) == {"s0": 40}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--size", "s0=6"], "s0 must be at least 4 and at most 40 and a multiple of 4, not 6"),
        (["--size", "n=8"], "the module has no symbol 'n'; it has s0"),
        (["--device", "abacus"], "abacus"),
    ],
)
def test_run_refuses(program, arguments, message, capsys):
    assert cli.main(["run", program, *arguments]) == 1
    assert message in capsys.readouterr().err


def test_run_locates_bad_ir(tmp_path, capsys):
    path = tmp_path / "bad.mlir"
    path.write_text(COUNT_ROWS.replace("[1]", "[2]"))
    assert cli.main(["run", str(path)]) == 1
    assert capsys.readouterr().err.startswith(f"{path}:6:15: error: 'braze.reduce' op needs increasing dimensions")


def test_info_and_clearing_the_cache(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))
    cache = Cache(tmp_path)
    cache.put(digest(1), b"one")
    cache.put(digest(2), b"two")
    others = {tmp_path / "notes.txt", cache.folder / "notes.txt", cache.folder / "mine.braze"}
    for path in others:
        path.write_text("not Braze's")

    assert cli.main(["info"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"^torch +2\.\d+", out, re.MULTILINE) and f"{tmp_path}: 2 entries" in out

    assert cli.main(["cache", "clear"]) == 0
    assert capsys.readouterr().out.startswith("deleted 2 entries")
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == others


def test_scaling_gives_a_row_for_each_size(capsys):
    assert cli.main(["scaling", "10", "30"]) == 0
    assert [row.split()[0] for row in capsys.readouterr().out.splitlines()] == ["ops", "10", "30"]
