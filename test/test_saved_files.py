"""Files that users stored keep opening. `inputs/format-N` has the stages of `program` as that format wrote them,
and an archive for each of `saved_programs.py`, with the dump after every pass for a GPU and for a CPU.

Never write those files again. A change that breaks one needs a new format version, a migration and a new folder.
"""

import functools
import tarfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from saved_programs import PROGRAMS
from support import assert_same

import braze
from braze.dialects.graph import FORMAT_VERSION
from braze.dialects.mlir import text
from braze.dialects.types import SizeType
from braze.runtime.devices.cpu import host_target
from braze.tools import opt

FOLDER = Path(__file__).with_name("inputs")
FILES = {f"{path.parent.name}/{path.stem}": path for path in sorted(FOLDER.glob("format-*/*.mlir"))}
LEVELS = {"tensors", "nests", "host", "scheduled-gpu", "scheduled-cpu", "lowered-gpu"}


def program(x, w, rows, table):
    y = (x @ w).softmax(-1)
    table.index_add_(0, rows, y[rows])
    return F.pad(y.cumsum(1), (1, 0), value=2).digamma().amax(1), x.argmax(1)


def arguments(count):
    return [torch.randn(count, 16), torch.randn(16, 8), torch.tensor([2, 0, 2]), torch.randn(4, 8)]


def test_every_format_has_a_file_of_each_level():
    assert FILES.keys() == {f"format-{version + 1}/{level}" for version in range(FORMAT_VERSION) for level in LEVELS}


@pytest.mark.parametrize("name", FILES)
def test_a_saved_file_opens_and_runs(name, device, tmp_path):
    assert opt.main(["--default-pipeline", str(FILES[name]), "-o", str(tmp_path / "out.mlir")]) == 0
    assert f"braze.version = {FORMAT_VERSION} " in text.format(text.parse(FILES[name].read_text()))
    device, options = ("cpu", {"simulate": None}) if name.endswith("cpu") else (device, {})
    x, w, rows, table = (tensor.to(device) for tensor in arguments(7))
    expected = table.clone()
    want = program(x, w, rows, expected)
    assert_same(braze.Executor(FILES[name].read_text(), device, options)(7, x, w, table, rows), list(want))
    assert_same(table, expected)


@functools.cache
def stages(name):
    """The distinct texts of a program, each under the first name that it has, such as `gpu/09-reuse-buffers`."""
    with tarfile.open(FOLDER / "format-1" / f"{name}.tar.xz") as archive:
        texts = {file.name.removesuffix(".mlir"): archive.extractfile(file).read().decode() for file in archive}
    first = {saved: stage for stage, saved in reversed(texts.items())}
    return {stage: saved for stage, saved in texts.items() if first[saved] == stage}


def run_stage(name, stage, device):
    saved = stages(name)[stage]
    module = text.parse(saved)
    native = stage.startswith("cpu")
    # A GPU's generator gives other numbers, and the donation's last kernel names the CPU.
    device = "cpu" if native or name in ("random", "donation") else device
    options = {"simulate": None if native or device != "cpu" else "sm_90"}
    if native and "loop.parameters" in saved and module.target.arch != host_target().arch:
        with pytest.raises(ValueError, match="is lowered for"):
            braze.Executor(saved, device, options)
        return
    f, *tensors = PROGRAMS[name]()
    given = [tensor.to(device, copy=True) for tensor in tensors]
    want, rest = f(*tensors), iter(given)
    types = [value.type for value in module.main.args]
    shaped = zip((type for type in types if not isinstance(type, SizeType)), given, strict=True)
    sizes = {size: actual for type, x in shaped for size, actual in zip(type.shape, x.shape, strict=True)}
    inputs = [sizes[type.value] if isinstance(type, SizeType) else next(rest) for type in types]
    torch.manual_seed(0)
    got = braze.Executor(saved, device, options)(*inputs)
    kept = [at for at in range(len(given)) if at not in module.main.attrs.get("braze.donated", ())]
    got = [x.cpu() if isinstance(x, torch.Tensor) else x for x in (*got, *(given[at] for at in kept))]
    want = [*(want if isinstance(want, tuple) else [want]), *(tensors[at] for at in kept)]
    # The softmax of a long row is tiny throughout.
    assert_same(got, want, stage, rtol=1e-4, atol=1e-9 if name == "long_rows" else 1e-4)


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_stage_opens(name):
    for stage, saved in stages(name).items():
        assert text.parse(saved).main.name == "main", stage


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        ("long_rows", "gpu/10-schedule"),
        ("long_rows", "cpu/04-fuse-reductions"),
        ("scans", "cpu/10-schedule"),
        ("mutation", "cpu/09-reuse-buffers"),
        ("random", "cpu/00-import"),
        ("reproducer", "cpu/launch"),
    ],
)
def test_a_stage_runs(name, stage, device):
    run_stage(name, stage, device)


def test_stored_assembly_still_runs(device):
    (stage, *_) = (stage for stage, saved in stages("symbolic").items() if "div.rn.f32" in saved)
    run_stage("symbolic", stage, device)


@pytest.mark.sweep
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_stage_runs(name, device):
    for stage in stages(name):
        run_stage(name, stage, device)
