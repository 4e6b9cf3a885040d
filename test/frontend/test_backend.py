"""Options, the report, and what the importer promises about its output."""

import inspect

import pytest
import torch
from support import check, compile_afresh
from torch._dynamo.exc import BackendCompilerFailed

import braze
from braze.dialects.mlir import text


def test_an_unknown_option_lists_the_known_ones(device):
    with pytest.raises(BackendCompilerFailed, match=r"unknown Braze option 'fast'.*simulate, strict"):
        compile_afresh(torch.sin, fast=True)(torch.ones(2, device=device))


def test_modes_set_options(device):
    torch.compiler.reset()
    with braze.explain() as report:
        torch.compile(lambda x: x + 1, backend="braze", mode="reduce-overhead")(torch.ones(2, device=device))
    assert report.graphs[0].executor.options.replay is True


def test_strict_names_the_op_and_the_line(device):
    with pytest.raises(BackendCompilerFailed, match=r"aten.special_airy_ai.default at .*test_backend.py:\d+"):
        compile_afresh(lambda x: torch.special.airy_ai(x), strict=True)(torch.ones(2, device=device))


def test_dump_writes_the_stages(device, tmp_path):
    check(lambda x: x + 1, torch.ones(2, device=device), dump=tmp_path)
    assert {path.suffix for path in tmp_path.glob("*/*")} >= {".mlir", ".ttir", ".ptx"}


@pytest.mark.usefixtures("default_products")
def test_the_report_gets_a_backward_graph_that_compiles_later(device):
    x = torch.randn(4, 4, device=device, requires_grad=True)
    with braze.explain() as report:
        y = compile_afresh(lambda x: (x @ x).sin().sum())(x)
    y.backward()
    assert [graph.kind for graph in report.graphs] == ["forward", "backward"]
    header, forward, backward, *details = str(report).splitlines()
    assert header.split()[:3] == ["graph", "kernels", "launches"]
    assert forward.split()[:6] == ["0", "forward", "1", "1", "1", "0"]
    assert backward.startswith("1 backward") and "  library calls: aten.mm x2" in details


def test_ops_keep_the_users_line_and_the_aten_op(device):
    def f(x):
        return torch.nn.functional.silu(x)

    report = check(f, torch.ones(2, device=device))
    places = {op.loc for op in text.parse(report.graphs[0].stages["import"]).main.ops}
    assert {(loc.file, loc.line, loc.origin) for loc in places} == {
        (__file__, inspect.getsourcelines(f)[1] + 1, "aten.silu")
    }


def test_equal_work_is_done_once_but_outputs_stay_apart(device):
    report = check(lambda x: (x.exp(), x.exp(), x.exp()[1:], x.clone()), torch.ones(4, device=device))
    assert report.graphs[0].stages["import"].count("braze.exp") == 1


@pytest.mark.usefixtures("default_products")
def test_retained_graphs_keep_their_saved_tensors(device):
    x = torch.randn(8, 8, device=device, requires_grad=True)
    y = compile_afresh(lambda x: (x @ x).sin())(x).sum()
    assert torch.equal(*(torch.autograd.grad(y, x, retain_graph=True)[0] for _ in range(2)))


def test_autocast_and_inference_mode(device):
    x = torch.randint(3, (8, 8), device=device).float()
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        check(lambda x: (x @ x).softmax(-1) + x.sum(), x, strict=True)
