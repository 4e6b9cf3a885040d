"""A seeded slice of `braze fuzz` passes, and the fuzzer catches faults that are planted in the compiler."""

import re

import pytest
import torch

from braze.dialects.facts import Facts
from braze.passes.fusion.align import Alignment
from braze.passes.host import aliasing
from braze.tools import cli
from braze.tools.fuzz.check import check
from braze.tools.fuzz.compare import Mismatch, compare_values, observe
from braze.tools.fuzz.generate import generate
from braze.tools.fuzz.program import Input, Settings
from braze.tools.fuzz.shrink import Failure, run, shrink

ELEMENTS = 2048
SIMULATED = Settings(simulate="sm_90", skip_triton=True)


def test_a_slice_passes_on_the_interpreter():
    results = {seed: run(generate(seed, ELEMENTS, SIMULATED)) for seed in range(16)}
    assert {seed: result for seed, result in results.items() if isinstance(result, Failure)} == {}
    assert list(results.values()).count("passed") >= 13


def test_the_command_runs_a_slice_on_the_device(device, capsys):
    assert cli.main(["fuzz", "--device", device, "--seed", "20", "--count", "8", "--elements", str(ELEMENTS)]) == 0
    assert capsys.readouterr().out.startswith("# 8 programs from seed 20 in ")


def test_the_command_refuses_what_it_cannot_do(capsys):
    assert cli.main(["fuzz", "--skip-triton"]) == 1
    assert "--skip-triton needs --simulate" in capsys.readouterr().err


def test_a_seed_determines_its_program():
    assert generate(5, ELEMENTS, SIMULATED).script() == generate(5, ELEMENTS, SIMULATED).script()


def plant_in_fusion(patch):
    """Loops of different lengths are taken for the same loop."""
    absorb = Alignment._absorb

    def careless(self, large, small):
        self.extents[large] = self.extents[small]
        return absorb(self, large, small)

    patch.setattr(Alignment, "_absorb", careless)


def plant_in_indexing(patch):
    """An index that reaches its bound is taken to stay below it."""
    within = Facts.within
    patch.setattr(Facts, "within", lambda self, e, extent: within(self, e, extent + 1))


def plant_in_reuse(patch):
    """A result may overwrite any argument that dies."""
    patch.setattr(aliasing, "may_overwrite", lambda kernel, argument, result: True)


# Each search starts at a seed that catches the fault, to save time. The simulator would catch a bad reuse by itself.
@pytest.mark.parametrize(
    ("plant", "target", "start"),
    [(plant_in_fusion, SIMULATED, 100), (plant_in_indexing, SIMULATED, 40), (plant_in_reuse, Settings(), 75)],
)
def test_planted_faults_are_caught_and_shrunk(plant, target, start):
    programs = (generate(seed, ELEMENTS, target) for seed in range(start, start + 300))
    with pytest.MonkeyPatch.context() as patch:
        plant(patch)
        program, failure = next((p, result) for p in programs if isinstance(result := run(p), Failure))
        small, failure = shrink(program, failure, seconds=2)
        assert len(small.script()) < len(program.script())
        with pytest.raises(Exception, match=re.escape(failure.message.splitlines()[-1][-20:])):
            exec(small.script(), {})
    assert run(small) == "passed"


def compare(f, other, *specs):
    specs, settings = list(specs), Settings()
    compare_values(observe(other, specs, settings), observe(f, specs, settings), f, specs, settings)


def test_rounding_is_allowed_only_where_an_op_is_inexact():
    x = Input(0, (50, 300))
    compare(lambda x: [x.sum(1), x.exp()], lambda x: [x.flip(1).cumsum(1)[:, -1], x.double().exp().float()], x)
    with pytest.raises(Mismatch):
        compare(lambda x: [x * 3 + x], lambda x: [(x.double() * 3 + x).float().nextafter(x)], x)
    with pytest.raises(Mismatch):
        compare(lambda x: [x.sum(1)], lambda x: [x.half().float().sum(1)], x)
    with pytest.raises(Mismatch):
        compare(lambda x: [x * 0], lambda x: [torch.zeros_like(x)], x)


def test_an_ill_conditioned_program_raises_no_alarm():
    def f(x):
        rest = (x - x.mean(1, keepdim=True)).sum(1)
        return [1 / rest, rest > 0, rest.argmax()]

    compare(f, lambda x: f(x.flip(1)), Input(0, (50, 300), fill="shifted"))
    assert check(f, [Input(0, (50, 300), fill="shifted")], SIMULATED) == "passed"
