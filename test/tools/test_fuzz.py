"""A seeded slice of `braze fuzz` passes, and the fuzzer catches faults that are planted in the compiler."""

import re
import time

import pytest
import torch
import torch.nn.functional as F

from braze.dialects.algebra.facts import Facts
from braze.passes.fusion.align import Alignment
from braze.passes.host import aliasing
from braze.tools import cli
from braze.tools.fuzz import products, second_process
from braze.tools.fuzz.check import check
from braze.tools.fuzz.compare import Disagreement, compare_values, observe
from braze.tools.fuzz.generate import ProgramBuilder, generate
from braze.tools.fuzz.program import Input, Settings, make_inputs
from braze.tools.fuzz.shrink import Failure, run, shrink

ELEMENTS = 2048
SIMULATED = Settings(simulate="sm_90", skip_triton=True)
SHAPES = [(16, 16), (2, 16, 16)] * 4


def with_operand(shape, seed):
    builder = ProgramBuilder(seed, ELEMENTS, multiplies=True)
    builder.input(shape, torch.float32)
    return builder


def test_a_slice_passes_on_the_interpreter():
    results = {seed: run(generate(seed, ELEMENTS, SIMULATED)) for seed in range(1, 13)}
    assert {seed: result for seed, result in results.items() if isinstance(result, Failure)} == {}
    assert sum(result in ("passed", "warm") for result in results.values()) >= 10


@pytest.mark.sweep
def test_a_slice_of_products_passes_on_the_interpreter():
    programs = [generate(seed, ELEMENTS, SIMULATED, static=True, multiplies=True) for seed in range(1, 7)]
    assert [run(program) for program in programs] == ["passed"] * 6


def test_every_template_of_products_can_be_filled_in():
    for family, _ in products.FAMILIES[:7]:
        for template in family:
            assert any(
                with_operand(shape, seed).add(template, family is products.UPDATES) for seed, shape in enumerate(SHAPES)
            ), template


@pytest.mark.sweep
def test_the_command_runs_a_slice_on_the_device(device, capsys):
    assert cli.main(["fuzz", "--device", device, "--seed", "23", "--count", "4", "--elements", str(ELEMENTS)]) == 0
    assert capsys.readouterr().out.startswith("# 4 programs from seed 23 in ")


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
    [
        pytest.param(plant_in_fusion, SIMULATED, 118, marks=pytest.mark.sweep),
        (plant_in_indexing, SIMULATED, 71),
        pytest.param(plant_in_reuse, Settings(), 54, marks=pytest.mark.sweep),
    ],
)
def test_planted_faults_are_caught_and_shrunk(plant, target, start):
    programs = (generate(seed, ELEMENTS, target) for seed in range(start, start + 300))
    with pytest.MonkeyPatch.context() as patch:
        plant(patch)
        # A busy machine then shrinks as far as an idle one.
        patch.setattr(time, "monotonic", time.process_time)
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
    with pytest.raises(Disagreement):
        compare(lambda x: [x * 3 + x], lambda x: [(x.double() * 3 + x).float().nextafter(x)], x)
    with pytest.raises(Disagreement):
        compare(lambda x: [x.sum(1)], lambda x: [x.half().float().sum(1)], x)
    with pytest.raises(Disagreement):
        compare(lambda x: [x * 0], lambda x: [torch.zeros_like(x)], x)


def test_an_ill_conditioned_program_raises_no_alarm():
    def f(x):
        rest = (x - x.mean(1, keepdim=True)).sum(1)
        return [1 / rest, rest > 0, rest.argmax()]

    compare(f, lambda x: f(x.flip(1)), Input(0, (50, 300), fill="shifted"))
    assert check(f, [Input(0, (50, 300), fill="shifted")], SIMULATED) == "passed"


def expanded_distance(a, b):
    p, q = a.norm(dim=1), b.norm(dim=1)
    return [((a * a).sum(1) / p**2 - 2 * (a * b).sum(1) / (p * q) + (b * b).sum(1) / q**2).sqrt()]


ROWS = (2, 4000)


@pytest.mark.parametrize(
    ("f", "unsound", "inputs"),
    [
        (
            lambda a, b: [(F.normalize(a) - F.normalize(b)).norm(dim=1)],
            expanded_distance,
            [Input(0, ROWS), Input(1, ROWS, like=0, jitter=1e-3, scale=3)],
        ),
        (lambda x: [x.var(1, False)], lambda x: [(x * x).mean(1) - x.mean(1) ** 2], [Input(0, ROWS, shift=1e3)]),
        *(
            (
                lambda x: [(x / x.amax()).square().sum()],
                lambda x: [x.square().sum() / x.amax() / x.amax()],
                [Input(0, ROWS, scale=scale)],
            )
            for scale in (1e25, 1e-25)
        ),
        (lambda x: [F.silu(x)], lambda x: [F.silu(x) + 1e-9], [Input(0, ROWS, scale=1e-6)]),
        (lambda x: [x.sum(1)], lambda x: [x.sum(1) * (1 + 2e-5)], [Input(0, ROWS, fill="positive")]),
    ],
)
def test_a_rewrite_that_cancels_or_leaves_the_range_is_caught(f, unsound, inputs):
    compare(f, lambda *rows: f(*(x.flip(1) for x in rows)) if f(*rows)[0].dim() < 2 else f(*rows), *inputs)
    with pytest.raises(Disagreement):
        compare(f, unsound, *inputs)


def test_a_sum_that_may_overflow_excuses_only_its_own_row():
    def f(x):
        return [(x * torch.tensor([[5e37], [1]])).sum(1)]

    compare(f, lambda x: [f(x)[0] * torch.tensor([torch.nan, 1])], Input(0, ROWS))
    with pytest.raises(Disagreement):
        compare(f, lambda x: [f(x)[0] * torch.tensor([1, 1.01])], Input(0, ROWS))


def test_a_result_that_tracing_gets_wrong_is_a_failure():
    def f(x):
        return [x + (type(x) is not torch.Tensor)]

    with pytest.raises(Disagreement):
        check(f, [Input(0, (3,))], SIMULATED)


def test_inputs_can_be_nearly_parallel():
    (a, b), _ = make_inputs([Input(0, ROWS), Input(1, ROWS, like=0, jitter=1e-4, scale=3)], "cpu", False)
    assert 0 < (b / 3 - a).abs().max() < 1e-3


@pytest.mark.sweep
def test_a_second_process_runs_from_the_cache(device, capsys):
    assert generate(28, ELEMENTS, Settings()).settings.resizes
    assert cli.main(["fuzz", "--device", device, "--seed", "28", "--count", "1", "--elements", str(ELEMENTS)]) == 0
    assert "1 passed from a warm cache too" in capsys.readouterr().out


@pytest.mark.sweep
def test_an_error_in_the_second_process_is_a_failure():
    with pytest.raises(Disagreement, match=r"(?s)warm cache.*TypeError"):
        second_process.call(divmod, lambda: [], [], Settings())
