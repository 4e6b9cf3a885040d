"""`braze fuzz --attention` makes variants that eager runs, and its judge tells rounding from faults."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F

from braze.tools import cli
from braze.tools.fuzz.attention import generate as attention
from braze.tools.fuzz.attention.compare import compare_errors, compare_runs
from braze.tools.fuzz.check import check
from braze.tools.fuzz.compare import Disagreement, observe
from braze.tools.fuzz.program import Input, Settings

SETTINGS = Settings(attention=True, grad=True, dynamo=True)


def test_eager_runs_the_variants_in_their_own_type_and_in_float64():
    scripts = [attention.generate(seed, 256, Settings()).script() for seed in range(100)]
    for script in [script for script in scripts if "= flex_attention" not in script]:
        scope = {}
        exec(script.rstrip().rpartition("\n")[0], scope)
        call = scope["f"], scope["inputs"], SETTINGS
        assert observe(*call, widened=observe(*call)).tensors["output 0"].dtype == torch.float64, script


@pytest.mark.sweep
def test_the_command_runs_a_slice_on_the_device(device, capsys):
    assert cli.main(["fuzz", "--attention", "--device", device, "--count", "8", "--elements", "1024"]) == 0
    assert ": 8 passed" in capsys.readouterr().out


def causal(q, k, v, reach=0, lowest=-math.inf, dtype=None):
    hidden = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1 + reach)
    q, k, v, own = *(x.to(dtype or x.dtype) for x in (q, k, v)), q.dtype
    return [((q @ k.mT / 4).masked_fill(hidden, lowest).softmax(-1) @ v).to(own)]


def operands(dtype):
    return [Input(at, (2, 40, 16), dtype) for at in range(3)]


def judge(f, other, specs, settings=SETTINGS):
    compare_errors(observe(other, specs, settings), f, specs, settings, None)


def test_more_bits_than_eagers_are_no_fault():
    judge(causal, lambda *x: causal(*x, dtype=torch.float32), operands(torch.bfloat16))


@pytest.mark.parametrize(
    ("dtype", "wrong"),
    [
        (torch.bfloat16, lambda *x: causal(*x, reach=1)),
        (torch.bfloat16, lambda q, k, v: causal(q, k * 1.04, v)),
        (torch.bfloat16, lambda q, k, v: causal(q, k.detach() + 0 * k, v)),
        (torch.float16, lambda *x: causal(*x, dtype=torch.bfloat16)),
        (torch.float32, lambda *x: causal(*x, lowest=-12)),
    ],
)
def test_a_wrong_mask_scale_gradient_or_precision_is_caught(dtype, wrong):
    with pytest.raises(Disagreement, match="wrong values"):
        judge(causal, wrong, operands(dtype))


def test_a_row_with_no_key_must_be_as_in_eager():
    empty, uniform = (lambda *x, lowest=lowest: causal(*x, -1, lowest) for lowest in (-math.inf, -1e30))
    with pytest.raises(Disagreement, match="wrong finite values"):
        judge(empty, uniform, operands(torch.float32))
    with pytest.raises(Disagreement, match="wrong NaN"):
        judge(uniform, empty, operands(torch.float32))


def test_a_hidden_nan_may_be_skipped_but_not_spread():
    def with_hidden(key, value):
        def f(q, k, v, nan):
            k, v = (torch.cat([x, x[:, :8] + (nan if spoilt else 0)], 1) for x, spoilt in ((k, key), (v, value)))
            return causal(q, k, v)

        return f

    specs, settings = [*operands(torch.float32), Input(3, (), scale=math.nan)], Settings(attention=True)
    judge(with_hidden(False, True), with_hidden(False, False), specs, settings)
    with pytest.raises(Disagreement, match="wrong NaN"):
        judge(with_hidden(True, False), with_hidden(True, True), specs, settings)


def test_two_runs_must_have_the_same_bits():
    first, second = (observe(f, operands(torch.float32), SETTINGS) for f in (causal, lambda *x: causal(*x, 0, -16)))
    compare_runs(first, first, causal, operands(torch.float32), SETTINGS)
    with pytest.raises(Disagreement, match="second run"):
        compare_runs(first, second, causal, operands(torch.float32), SETTINGS)


@pytest.mark.parametrize(("dtype", "simulate"), [(torch.float32, None), (torch.bfloat16, "sm_90")])
def test_dropout_is_judged_with_the_mask_that_was_drawn(dtype, simulate):
    def f(q, k, v):
        return [F.dropout((q @ k.mT).softmax(-1), 0.25) @ v]

    settings = dataclasses.replace(SETTINGS, simulate=simulate, skip_triton=True, products="fused")
    assert check(f, operands(dtype), settings) == "passed"
