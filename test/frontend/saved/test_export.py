"""Programs of `torch.export`: compiled as modules, and turned into text."""

import copy

import pytest
import torch
from support import check

import braze
from braze.tools import cli


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.steps = torch.nn.Linear(6, 4), torch.nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.steps.add_(1)
        return self.fc(x).softmax(-1) * self.steps


def exported(net, device):
    rows = torch.export.Dim("rows", min=2, max=64)
    return torch.export.export(net, (torch.randn(3, 6, device=device),), dynamic_shapes=[{0: rows}])


def test_a_pt2_file_becomes_text_that_runs_at_any_exported_size(device, tmp_path):
    net = Net().to(device).requires_grad_(False)
    torch.export.save(exported(net, device), tmp_path / "net.pt2")
    assert cli.main(["import", str(tmp_path / "net.pt2"), "-o", str(tmp_path / "net.mlir")]) == 0
    text = (tmp_path / "net.mlir").read_text()
    names = ["parameter fc.weight", "parameter fc.bias", "buffer steps", "user input x"]
    assert [line for line in text.splitlines() if line.startswith("//")] == [
        f"// argument {at}: {name}" for at, name in enumerate(names)
    ]
    executor, steps, x = braze.Executor(text), net.steps.clone(), torch.randn(9, 6, device=device)
    torch.testing.assert_close([executor(net.fc.weight, net.fc.bias, steps, x), steps], [[net(x)], net.steps])
    with pytest.raises(ValueError, match="64"):
        executor(net.fc.weight, net.fc.bias, steps, torch.randn(65, 6, device=device))


def test_sizes_may_be_several_and_derived_and_a_convolution_takes_any_batch(device, tmp_path, capsys):
    class Pairs(torch.nn.Module):
        def forward(self, x, w):
            return None, torch.nn.functional.conv1d(x, w).unflatten(2, (-1, 2)).sum(3)

    x, w = torch.randn(3, 2, 8, device=device), torch.ones(2, 2, 1, device=device)
    sizes = [{0: torch.export.Dim("batch", min=2, max=99), 2: 2 * torch.export.Dim("half", min=2, max=99)}, None]
    torch.export.save(torch.export.export(Pairs(), (x, w), dynamic_shapes=sizes), tmp_path / "pairs.pt2")
    assert cli.main(["import", str(tmp_path / "pairs.pt2")]) == 0
    text, x = capsys.readouterr().out, torch.randn(20, 2, 12, device=device).round()
    assert "result 0 is left out: it is None" in text
    torch.testing.assert_close(braze.Executor(text)(x, w), [Pairs()(x, w)[1]])


def test_a_file_that_is_no_program_is_refused(tmp_path, capsys):
    torch.save(torch.ones(2), tmp_path / "weights.pt2")
    (tmp_path / "cut.pt2").write_bytes((tmp_path / "weights.pt2").read_bytes()[:200])
    (tmp_path / "changed.pt2").write_bytes((tmp_path / "weights.pt2").read_bytes().replace(b"little", b"lettle"))
    reasons = {"weights": "torch cannot load", "cut": "is truncated", "changed": "is damaged", "absent": "No such file"}
    for name, reason in reasons.items():
        assert cli.main(["import", str(tmp_path / f"{name}.pt2")]) == 1
        assert reason in capsys.readouterr().err


@pytest.mark.sweep
def test_what_text_cannot_hold_is_named(device, tmp_path, capsys):
    class Branch(torch.nn.Module):
        def forward(self, x, scale):
            with torch.no_grad():
                y = x * torch.tensor([1.0, 2.0], device=x.device) * scale
            return torch.cond(y.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), [y])

    torch.export.save(torch.export.export(Branch(), (torch.ones(2, device=device), 3)), tmp_path / "branch.pt2")
    assert cli.main(["import", str(tmp_path / "branch.pt2")]) == 0
    text, errors = capsys.readouterr()
    assert "given the objects cond" in errors and "// argument 2: user input scale" in text


@pytest.mark.sweep
@pytest.mark.parametrize("grad", [False, True])
def test_the_module_of_an_exported_program_compiles(device, grad):
    net = torch.nn.Sequential(torch.nn.Linear(6, 4), torch.nn.LayerNorm(4), torch.nn.GELU()).to(device)
    module = exported(copy.deepcopy(net), device).module()
    with torch.set_grad_enabled(grad):
        inputs = [torch.randn(rows, 6, device=device) for rows in (3, 9)]
        check(module, inputs[0], then=[inputs[1:]], grad=grad, dynamic=None, strict=True)
