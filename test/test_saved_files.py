"""Files that users stored keep opening. `inputs/format-N` has the stages of `program` as that format wrote them.

Never write those files again. A change that breaks one needs a new format version, a migration and a new folder.
"""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import assert_same

import braze
from braze.dialects import text
from braze.dialects.graph import FORMAT_VERSION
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
