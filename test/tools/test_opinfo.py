"""A seeded slice of the OpInfo sweep."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.sweep
def test_a_slice_of_the_sweep(device, tmp_path):
    # In a process of its own, since importing the database freezes torch's flags.
    braze = shutil.which("braze", path=Path(sys.executable).parent) or "braze"
    command = [braze, "opinfo", "--device", device, "--json", tmp_path / "out.json"]
    names = ["cumsum", "special.airy_ai", "index_add", "nn.functional.layer_norm", "roll", "kthvalue"]
    command += ["--dtypes", "float32", "int64", "--samples", "2", "--only", *names]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout
    assert "float32: 6 of 6 entries ran: 4 generated, 1 with library calls, 1 fall back" in output
    assert "generated" in json.loads((tmp_path / "out.json").read_text())["int64"]["roll"]
    assert output.count(" 0 fail\n") == 2
