"""An internal error names where Braze was, the op and the user's line, and its reproducer fails in the same way."""

import shlex
from pathlib import Path

import pytest
import torch
from support import compile_afresh

import braze
from braze.dialects.graph import Op
from braze.frontend.importer.rules import RULES, Rule
from braze.passes.blame import blame, is_blamed
from braze.passes.fusion import inline
from braze.passes.lower.ttir import arithmetic
from braze.runtime.compat import triton_adapter
from braze.tools import cli, opt


def program(x):
    y = torch.special.airy_ai(x + 1)
    return y[1:].atan().sum(0)


PLACE = f"{__file__}:{program.__code__.co_firstlineno + 2}"


@pytest.fixture(autouse=True)
def private_folders(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("BRAZE_OPTIONS", "")


def notes_of(call, *args):
    with pytest.raises(Exception) as caught:
        call(*args)
    return getattr(caught.value, "inner_exception", caught.value).__notes__


def replay(note, monkeypatch):
    settings, *words = shlex.split(note.removeprefix("To repeat this: "))
    monkeypatch.setenv(*settings.split("=", 1))
    assert words[:2] == ["braze", "run"]
    return cli.main(words[1:])


def test_in_the_importer(monkeypatch):
    monkeypatch.setitem(RULES, torch.ops.aten.atan.default, Rule(lambda builder, x: {}["planted"]))
    assert notes_of(compile_afresh(program), torch.ones(3, 5)) == [f"in Braze's importer, at aten.atan, from {PLACE}"]


def test_in_a_pass(monkeypatch, capsys):
    with monkeypatch.context() as planted:
        planted.setattr(inline, "accumulate", lambda nest, op, args, axes: {}["planted"])
        place, command = notes_of(compile_afresh(program, simulate="sm_80", products="fused"), torch.ones(3, 5))
        assert place == f"in Braze's pass --fuse-elementwise, at aten.sum.dim_IntList, from {PLACE}"
        assert "BRAZE_OPTIONS=simulate=sm_80,products=fused " in command
        assert opt.main(["--default-pipeline", command.split()[-1]]) == 1
        assert replay(command, monkeypatch) == 1
        assert capsys.readouterr().err.count("KeyError: 'planted'") == 2
    assert replay(command, monkeypatch) == 0


def test_in_a_kernel_for_a_later_size(monkeypatch, capsys):
    compiled = compile_afresh(program, dynamic=True, simulate="sm_90")
    compiled(torch.ones(3, 5))
    with monkeypatch.context() as planted:
        planted.delitem(arithmetic.LIBDEVICE, "atan")
        place, command = notes_of(compiled, torch.ones(4, 4099))
        assert place == f"in Braze's scheduling and lowering of the kernel braze_sum_atan, at aten.atan, from {PLACE}"
        assert "=4099" in command and replay(command, monkeypatch) == 1
        assert "KeyError: 'atan'" in capsys.readouterr().err
    assert replay(command, monkeypatch) == 0
    torch.testing.assert_close(compiled(torch.ones(4, 4099)), program(torch.ones(4, 4099)))


def test_in_triton(monkeypatch):
    def refuse(ttir, warps, capability):
        raise triton_adapter.TritonError("planted")

    monkeypatch.setattr(triton_adapter, "compile_ttir", refuse)
    place, command = notes_of(compile_afresh(lambda x: x.sin(), simulate="sm_90"), torch.ones(9)[1:])
    assert "braze_sin, at aten.sin" in place and replay(command, monkeypatch) == 1
    assert '"host.view"' in Path(command.split()[-1]).read_text(), "the input is no longer misaligned"


def test_a_users_mistake_leaves_no_reproducer(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "pairwise.mlir"
    assert opt.main(["--fuse-reductions", "--schedule", str(example), "-o", str(tmp_path / "scheduled")]) == 0
    executor = braze.Executor((tmp_path / "scheduled").read_text(), "cpu")
    with pytest.raises(ValueError, match="takes no constraints"):
        executor(torch.ones(16384, 1, 5), torch.ones(1, 16384, 5), constraints=braze.Constraints(warps=2))
    assert not list(tmp_path.glob("*.mlir"))


def test_an_error_while_an_op_is_half_built_is_still_blamed():
    def build():
        op = Op.__new__(Op)
        raise RecursionError(type(op).__name__)

    with pytest.raises(RecursionError) as caught:
        build()
    blame(caught.value, "scheduling")
    assert is_blamed(caught.value)
