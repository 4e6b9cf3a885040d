"""Tiles whose addresses jump along two axes, which Triton 3.6 gets in reverse."""

import re

import pytest
import torch
import torch.nn.functional as F
import triton
from support import check

from braze.runtime.compat import mirror
from braze.runtime.devices.simulator import launcher

PROGRAMS = {
    "pointwise": lambda x: x[::2, :, ::2] + 1,
    "pooling": lambda x: F.avg_pool2d(x, 2),
    "reduction": lambda x: x[:, ::2, ::2].sum(-1),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_result_is_the_same(name, device, monkeypatch):
    interpret = launcher._interpreter
    monkeypatch.setattr(launcher, "_interpreter", lambda ttir: interpret(mirror.mirrored(ttir)))
    (graph,) = check(PROGRAMS[name], torch.randint(9, (6, 70, 41), device=device).float()).graphs
    assert mirror.mirrored(graph.kernels[0].ttir) != graph.kernels[0].ttir


@pytest.mark.parametrize("f", [lambda x: x[:, :40] + x[0, 0], lambda x: x[::2, ::2].cumsum(1)], ids=["rows", "scan"])
def test_scans_and_tiles_with_a_contiguous_axis_stay_as_they_are(f, device):
    (graph,) = check(f, torch.randint(9, (600, 64), device=device).float()).graphs
    assert mirror.mirrored(graph.kernels[0].ttir) == graph.kernels[0].ttir


def test_neighbouring_threads_load_neighbours(device, monkeypatch):
    compiled, compile = [], triton.compile
    monkeypatch.setattr(triton, "compile", lambda *args, **kw: compiled.append(compile(*args, **kw)) or compiled[-1])
    check(lambda x: x[::2, ::2].sum(1), torch.randn(8190, 128, device=device))
    text = compiled[0].asm["ttgir"]
    shape, layout = re.search(r"tt\.load .*tensor<(\d+x\d+)x!tt\.ptr<f32>, (#\w+)>", text).groups()
    fastest = int(re.search(rf"{layout} = .*order = \[(\d)", text)[1])
    assert shape.split("x")[fastest] == "64"
