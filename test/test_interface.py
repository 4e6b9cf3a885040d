"""What a release promises. Add to these lists freely, but never take a name out or change a default."""

import dataclasses
import inspect
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import braze
from braze.frontend.report import GraphReport, Report
from braze.runtime.compat import triton_adapter, versions
from braze.runtime.devices.interface import CompiledKernel
from braze.runtime.options import MODES, Options
from braze.tools import cli, opt

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def parameters(function):
    plain = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return str(inspect.Signature(plain))


def help_of(main, capsys, *words):
    with pytest.raises(SystemExit):
        main([*words, "--help"])
    return capsys.readouterr().out


def test_names():
    assert braze.__all__ == ["Constraints", "Executor", "compare", "explain"]
    assert PROJECT["name"] == "torch-braze" and PROJECT["scripts"].keys() == {"opt-tool", "braze"}
    assert PROJECT["entry-points"]["torch_dynamo_backends"].keys() == {"braze"}


def test_signatures():
    assert parameters(braze.explain) == "(*, timed=False, stop_at_nan=False)"
    assert parameters(Report.save) == "(path)"
    assert (
        parameters(braze.Constraints) == "(warps=None, tiles=(), strategy=None, shrink=0, unroll=None, programs=None)"
    )
    assert parameters(braze.Executor).startswith("(program, device=None, options=None, objects=None, *")
    assert parameters(braze.Executor.__call__) == "(*inputs, outputs=None, constraints=None)"
    assert parameters(braze.Executor.evict) == "(*inputs)"
    assert parameters(braze.Executor.replace_kernel) == "(kernel, code)"


@pytest.mark.parametrize(
    ("kind", "members"),
    [
        (Report, "graphs save measure step compiles breaks findings compile_seconds nan"),
        (GraphReport, "kind kernels launches library_calls fallbacks refused buffers streams not_replayed stages"),
        (GraphReport, "products"),
        (GraphReport, "peak_bytes peak_bytes_without_reuse timings"),
        (CompiledKernel, "name ttir ptx warps"),
        (
            braze.Executor,
            "compile is_compiled kernels plans evict graphs streams not_replayed replace_kernel run_boxed",
        ),
    ],
)
def test_members(kind, members):
    assert set(members.split()) <= {*dir(kind), *kind.__annotations__}


def test_options_and_modes():
    assert dataclasses.asdict(Options()) == {
        "simulate": None,
        "strict": False,
        "verify": False,
        "dump": None,
        "replay": "auto",
        "streams": "auto",
        "rng": "fused",
        "autotune": False,
        "products": "auto",
        "batch_invariant": False,
    }
    assert list(MODES) == ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]


def test_the_flags_of_opt_tool(capsys):
    text = help_of(opt.main, capsys)
    flags = """
        help pass-pipeline default-pipeline split-input-file verify-diagnostics mlir-print-debuginfo
        mlir-print-ir-after-all mlir-timing fix-order fold-batches fold-bias join-products follow-products
        call-large-products channels-last pad-products bound-masks fuse-few-rows fuse-elementwise fuse-reductions
        lower-to-library
        join-sweeps fuse-independent order-launches bufferize assign-streams reuse-buffers overlap-launches
        mark-bursts schedule lower-to-llvm lower-to-ttir
        plan copy-operands correction-terms split-scans split-reductions last-arrival emit-loops
        print-facts cse canonicalize
    """
    assert re.findall(r"^  (?:-\w, )?--([\w-]+)", text, re.MULTILINE) == flags.split()
    assert "-o FILE" in text and "-p TEXT" in text
    options = "launches streams replayed in-place recycle when warps tiles strategy warps tiles strategy"
    assert re.findall(r"^      ([\w-]+)=", text, re.MULTILINE) == options.split()


FLAGS = {
    "run": "device size seed",
    "bench": "backends only seed count startup jobs timeout json",
    "import": "",
    "scaling": "shapes",
    "fuzz": "seed count device simulate jobs seconds skip-triton elements static products attention shrink",
    "opinfo": "dtypes only device simulate jobs seconds samples seed json",
    "info": "",
    "cache": "",
    "codegen": "",
}


def test_the_commands_of_braze(capsys):
    found = {name: re.findall(r"^  --([\w-]+)", help_of(cli.main, capsys, name), re.MULTILINE) for name in cli.COMMANDS}
    assert found == {name: flags.split() for name, flags in FLAGS.items()}


@pytest.mark.filterwarnings("ignore:Braze is tested with")
def test_the_oldest_versions_are_those_that_pip_is_told():
    for package, (major, minor) in versions.OLDEST.items():
        assert any(line.split(";")[0] == f"{package}>={major}.{minor}" for line in PROJECT["dependencies"])
        for supported in (f"{major}.{minor}.0a0+git1234", f"{major}.{minor + 100}.1", f"{major + 1}.0.0"):
            versions.require(package, supported)


@pytest.mark.sweep
def test_an_old_torch_is_refused_clearly():
    script = """
import torch, braze
torch.__version__ = "2.9.1+cu128"
for use in (lambda: braze.Executor, lambda: braze.explain, lambda: torch.compile(torch.sin, backend="braze")):
    try:
        use()
    except ImportError as error:
        print(error)
"""
    message = "Braze needs torch 2.11 or later, and this is 2.9.1+cu128: pip install --upgrade 'torch>=2.11'\n"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == 3 * message


def test_an_old_triton_is_refused_clearly(tmp_path, monkeypatch):
    (tmp_path / "triton").mkdir()
    (tmp_path / "triton" / "__init__.py").write_text("__version__ = '3.5.1'\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "triton", raising=False)
    with pytest.raises(ImportError, match=r"needs triton 3\.6 or later, and this is 3\.5\.1"):
        triton_adapter._installed.__wrapped__()
