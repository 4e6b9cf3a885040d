"""The random programs of `braze bench shapes --seed`, and the fit of the cost model to their times."""

import json

import numpy as np
import pytest

from braze.dialects.mlir import text
from braze.dialects.target import Gpu
from braze.passes import pipeline
from braze.tools.bench import drawn, fit, worker
from braze.tools.bench.work import make_step


@pytest.fixture
def small(monkeypatch, device):
    monkeypatch.setattr("braze.tools.bench.work.DEVICE", device)
    monkeypatch.setattr(drawn, "LEAST_BITS", 8)
    monkeypatch.setattr(drawn, "MOST_BITS", 12)


def test_a_seed_gives_the_same_programs_and_each_runs(small):
    programs = drawn.drawn_workloads(3, 60)
    assert list(programs)[:5] == list(drawn.drawn_workloads(3, 5)) != list(drawn.drawn_workloads(4, 5))
    for name, make in programs.items():
        results = make_step(work := make(), "eager")()
        assert len(results) == 1 + work.train * (len(work.args) - ("_mask" in name)) and results[0].isfinite().all(), (
            name
        )


def test_a_trial_keeps_the_kernels_that_the_fit_reads(small, tmp_path):
    name, make = next((name, make) for name, make in drawn.drawn_workloads(3, 60).items() if "mm" not in name)
    trial = worker.Trial(make(), ["braze"], on_cpu=False)
    trial.compile(keeps_kernels=True)
    (tmp_path / "times.json").write_text(json.dumps({name: {"braze": trial.rows["braze"] | {"device_us": 5}}}))
    (program,) = fit.read(tmp_path / "times.json")
    assert len(program.launches) == trial.rows["braze"]["launches"]


def test_the_fit_finds_the_rates_behind_the_times(tmp_path, capsys):
    def fused(size):
        module = text.parse(f"""!t = tensor<{size}xf32>
            func.func @main(%x: !t) -> !t {{ %y = "braze.neg"(%x) : (!t) -> !t  return %y : !t }}""")
        pipeline.run_levels(module, [pipeline.FUSION])
        return text.format(module)

    path, usual = tmp_path / "times.json", np.array([getattr(Gpu, name) for name in fit.RATES])
    rows = {str(size): {"fused": [fused(size)], "device_us": 1} for size in (1 << 12, 1 << 20, 1 << 23, 1 << 26)}
    path.write_text(json.dumps({name: {"braze": row} for name, row in rows.items()}))
    times = np.exp(fit.errors(fit.read(path), usual * [1.5, 1, 1, 1, 3]))
    path.write_text(json.dumps({n: {"braze": rows[n] | {"device_us": us}} for n, us in zip(rows, times, strict=True)}))
    found = fit.fitted(fit.read(path), usual) / usual
    assert found[[0, 4]] == pytest.approx([1.5, 3], rel=0.05)
    assert fit.main([str(path)]) == 0 and "typical factor off" in capsys.readouterr().out
    path.write_text("[1]")
    assert fit.main([str(path)]) == 1 and "is not a file that" in capsys.readouterr().err
