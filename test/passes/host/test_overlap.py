"""Kernels that start before the one ahead of them has ended."""

import re

import pytest
import torch
import torch.nn.functional as F
from support import check, compile_afresh

from braze.dialects.graph import IRError
from braze.dialects.mlir import text
from braze.passes.host.races import check_overlaps


def chain(x, *weights):
    for w in weights:
        x = F.linear(x, w).sign()
    return x


def _chain(device, rows, widths, **options):
    shapes = [(rows, widths[0]), *zip(widths[1:], widths, strict=False)]
    args = [torch.randint(-1, 2, shape, device=device).bfloat16() for shape in shapes]
    return check(chain, *args, products="fused", **options).graphs[0]


def _order(kernel):
    return re.findall(r"ld\.global|st\.global|cp\.async[\w.]*|griddepcontrol\.\w+", kernel.ptx)


def test_weights_are_loaded_before_the_wait_and_all_else_after_it(device):
    gate, later = map(_order, _chain(device, 1, (512, 1024, 512)).kernels)
    assert gate[:2] == ["griddepcontrol.wait", "griddepcontrol.launch_dependents"]
    wait = later.index("griddepcontrol.wait")
    assert later[wait + 1] == "griddepcontrol.launch_dependents" and set(later[:wait]) == {"ld.global"}
    assert set(later[wait + 2 :]) == {"ld.global", "st.global"}


def test_a_loop_asks_the_cache_for_its_weights_before_the_wait(device):
    later = _order(_chain(device, 8, (512, 1024, 512)).kernels[-1])
    assert set(later[: later.index("griddepcontrol.wait")]) == {"cp.async.bulk.prefetch.L2.global"}


def test_older_gpus_start_nothing_early():
    assert not any("griddepcontrol" in k.ptx for k in _chain("cpu", 1, (512, 1024, 512), simulate="sm_80").kernels)


def test_the_checker_refuses_an_early_read_of_what_is_written_and_a_missing_gate(device):
    stage = _chain(device, 1, (512, 1024, 512)).stages["overlap-launches"]
    check_overlaps(text.parse(stage))
    for at, early, message in [(1, (0, 1), "may read operand . early"), (0, (1,), "before work from outside")]:
        module = text.parse(stage)
        list(module.kernels.values())[at].attrs["loop.early"] = early
        with pytest.raises(IRError, match=message):
            check_overlaps(module)


@pytest.mark.gpu
@pytest.mark.parametrize("replay", [False, True])
def test_weights_that_another_program_has_just_written_are_seen(device, replay):
    def update(weights):
        for w in weights:
            w.copy_(w.roll(1, 0).cumsum(1).sign())

    weights = [torch.randint(-1, 2, (2048, 2048), device=device).float() for _ in range(3)]
    x, twins = torch.randint(-1, 2, (1, 2048), device=device).float(), [w.clone() for w in weights]

    step, forward = (compile_afresh(f, replay=replay, products="fused") for f in (update, chain))
    got = [(step(weights), forward(x, *weights))[1] for _ in range(50)]
    assert all(torch.equal(ours, (update(twins), chain(x, *twins))[1]) for ours in got)
