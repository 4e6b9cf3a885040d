"""`braze bench`: its tables, its handling of workers that fail, and on a GPU a short real run."""

import json
import sys

import pytest
import torch

import braze
from braze.tools import cli
from braze.tools.bench import jobs, tables, worker
from braze.tools.bench.suites import SUITES
from braze.tools.bench.work import Work, in_float64, make_step, workloads_of

BACKENDS = ["eager", "inductor", "inductor:reduce-overhead", "braze"]
COUNTS = {"cpu": 25, "kernels": 25, "launch": 4, "layouts": 7, "shapes": 168}
COUNTS |= {"attention": 10, "decode": 10, "products": 10, "product-shapes": 90, "product-variants": 4}


def rows(*times, **details):
    found = {column: {"device_us": time} for column, time in zip([jobs.FLOOR, *BACKENDS], times, strict=True) if time}
    found["braze"] = found.get("braze", {}) | details
    return found


def test_table():
    results = {
        "norm": rows(10, 80, 40, 20, 10, launches=1, fallbacks=[], same_bits=True, error=2e-3),
        "scan": rows(10, 40, 20, 80, 20, launches=3, fallbacks=["aten.erf", "aten.erf"], same_bits=False),
        "broken": rows(None, 5, 5, 5, None, failed="KeyError: 'x'"),
    }
    lines = [" ".join(line.split()) for line in tables.table(results, BACKENDS, "device_us").splitlines()]
    assert lines[1:4] == [
        "norm 10.0 80.0 40.0 20.0 10.0 (err 2e-03) 2.00 1 0 yes",
        "scan 10.0 40.0 20.0 80.0 20.0 1.00 3 2 NO",
        "broken - 5.0 5.0 5.0 FAILED - - - -",
    ]
    assert "inductor / braze: geomean 2.00, lowest 1.00 (scan), on 2 of 3" in lines
    assert "best of inductor, inductor:reduce-overhead / braze: geomean 1.41, lowest 1.00 (scan), on 2 of 3" in lines
    assert "best of all / braze: geomean 1.41, lowest 1.00 (scan), on 2 of 3" in lines
    assert list(tables.worst_first(results, BACKENDS, "device_us")) == ["broken", "scan", "norm"]
    assert tables.farthest_from_floor(results, "braze").splitlines()[1].split() == ["scan", "10.0", "20.0", "1.00"]
    assert "braze / floor: mean 1.50, highest 2.00 (scan), on 2 streaming" in lines
    assert tables.notes(results) == ["scan: braze fell back on aten.erf", "broken: braze failed: KeyError: 'x'"]


def test_the_table_of_saved_programs():
    results = {
        "bert": {"inductor": {"warm_s": 3}, "braze": {"saved_s": 0.5, "import_s": 0.2, "saved_bits": False}},
        "vit": {"inductor": {"warm_s": 3}, "braze": {"warm_s": 2, "failed": "RuntimeError"}},
    }
    lines = [" ".join(line.split()) for line in tables.saved(results, ["inductor", "braze"]).splitlines()]
    assert lines[1:] == [
        "bert 0.50 0.20 3.00 6.00 NO",
        "vit FAILED - - - -",
        "",
        "warm / saved: geomean 6.00, lowest 6.00",
    ]


@pytest.mark.sweep
def test_a_start_from_a_saved_program_is_measured(tmp_path):
    arguments = ["bench", "cpu", "--startup", "--only", "layer_norm_train", "--backends", "braze"]
    assert cli.main([*arguments, "--json", str(tmp_path / "figures.json")]) == 0
    row = json.loads((tmp_path / "figures.json").read_text())["layer_norm_train"]["braze"]
    assert row["saved_bits"] and row["saved_s"] > 0


@pytest.mark.parametrize(
    ("ending", "message"), [("sys.exit('lost')", "ended with status 1: lost"), ("time.sleep(60)", "stopped after 2 s")]
)
def test_a_worker_that_dies_loses_only_what_it_had_not_measured(tmp_path, monkeypatch, ending, message):
    script = "import json, sys, time\njob = json.loads(sys.argv[1])\n"
    script += (
        "with open(job['results'], 'a') as file: json.dump({job['names'][0]: {'braze': {'device_us': 1}}}, file)\n"
    )
    (tmp_path / "dying.py").write_text(script + ending)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jobs, "WORKER", "dying")
    (results,) = jobs.Run("shapes", ["braze"], False, 2, 2, tmp_path).waves(["a", "b", "c"])
    assert results["a"] == results["b"] == {"braze": {"device_us": 1}}
    assert message in results["c"]["braze"]["failed"]


def test_same_bits_sees_signed_zeros_and_accepts_nan_and_seeded_draws():
    zeros = iter([0.0, -0.0])
    assert not worker.same_bits(lambda: [torch.tensor(next(zeros))])
    assert worker.same_bits(lambda: [torch.tensor(torch.nan), torch.rand(3, 2).t(), torch.ones(2, dtype=torch.bool)])


def test_a_training_step_returns_outputs_and_gradients(monkeypatch, device):
    monkeypatch.setattr("braze.tools.bench.work.DEVICE", device)
    x = torch.ones(3, device=device, requires_grad=True)
    step = make_step(Work(lambda x: 2 * x, (x,), train=True), "eager")
    output, gradient = step()
    assert output.tolist() == [2, 2, 2] and torch.equal(gradient, step()[1])


def test_an_optimizer_steps_after_the_backward_pass(monkeypatch, device):
    monkeypatch.setattr("braze.tools.bench.work.DEVICE", device)
    w = torch.ones(3, device=device, requires_grad=True)
    step = make_step(Work(lambda: 2 * w, (), train=True, params=(w,), optimizer=torch.optim.SGD([w], lr=1)), "eager")
    _, gradient = step()
    assert gradient.any() and torch.equal(w, 1 - gradient)


def test_library_paths_can_be_left_out_of_one_backend(monkeypatch, device):
    ran = []
    for name in (
        "frontend.backend.drop_constant_masks",
        "passes.pipeline.ChannelsLast.run",
        "passes.pipeline.PadProducts.run",
    ):
        monkeypatch.setattr(f"braze.{name}", lambda *_, name=name: ran.append(name))
    monkeypatch.setattr("braze.tools.bench.work.DEVICE", device)
    work = Work(lambda x: x.sin(), (torch.ones(3, device=device, requires_grad=True),), train=True)
    # Masks are dropped once, and the two passes run on the forward and the backward graph.
    for backend, steps in [("braze:replay=false", 5), ("braze:replay=false,library_paths=false", 0)]:
        ran.clear()
        with braze.explain() as report:
            step = make_step(work, backend)
            assert all(map(torch.equal, step(), step()))
        assert (len(report.graphs), len(ran)) == (2, steps)


def test_errors_against_float64_stand_beside_eagers(monkeypatch):
    monkeypatch.setenv("BRAZE_OPTIONS", "")
    monkeypatch.setattr("braze.tools.bench.work.DEVICE", "cpu")
    monkeypatch.setattr(worker.timing, "wall_us", lambda step: 1.0)
    x, w = torch.randn(8, 32).bfloat16().requires_grad_(), torch.randint(9, (32, 4), dtype=torch.int8)
    work = Work(lambda x, w: (x @ w.to(x.dtype)).float().sin(), (x, w), train=True)
    output, _ = in_float64(work)
    assert torch.equal(output, (x.double() @ w.double()).sin())
    trial = worker.Trial(work, ["expert", "aot_eager"], on_cpu=True)
    trial.compile()
    trial.measure(SUITES["products"])
    header, line = (line.split() for line in tables.errors({"sines": trial.rows}, ["expert", "aot_eager"]).splitlines())
    assert header[1:4] == ["eager", "expert", "aot_eager"]
    assert 1e-4 < float(line[1]) < 0.5 and line[2:] == ["-", line[1], "1.00"]


@pytest.mark.parametrize(("suite", "count"), COUNTS.items())
def test_suites(suite, count):
    assert suite in SUITES and len(workloads_of(suite)) == count


def test_errors(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setitem(sys.modules, "transformers", None)
    for arguments, message in [
        (["launch", "--only", "nothing*"], "no workload matches 'nothing*'; the workloads are one_small_kernel, "),
        (["launch"], "need an NVIDIA GPU"),
        (["launch", "--seed", "1"], "--seed draws programs only for the suite 'shapes'"),
        (["models"], "needs the package transformers"),
    ]:
        assert cli.main(["bench", *arguments]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.sweep
def test_a_run_on_the_cpu(capsys, monkeypatch):
    monkeypatch.setenv("BRAZE_OPTIONS", "")
    assert cli.main(["bench", "cpu", "--only", "softmax_4k", "--backends", "eager", "braze"]) == 0
    out = capsys.readouterr().out
    assert "eager / braze: geomean" in out and "first_s" in out


def test_lengths_tell_steps_that_compile_from_those_that_do_not(monkeypatch):
    from braze.tools.bench.workloads import lengths

    monkeypatch.setenv("BRAZE_OPTIONS", "")
    monkeypatch.setattr("braze.tools.bench.work.DEVICE", "cpu")
    monkeypatch.setattr(lengths, "LENGTHS", [5, 6, 7, 1 << 21])
    monkeypatch.setattr(lengths, "REPEATS", 1)
    # As if each step took a second.
    monkeypatch.setattr(lengths.timing, "seconds_per_call", lambda step, calls: step() and 1.0)
    w = torch.ones((), requires_grad=True)
    work = Work(lambda ids: (ids * w).sin().sum(), (), train=True, dynamic=True, params=(w,))
    rows = {backend: lengths.measure(work, backend) for backend in ("eager", "braze")}
    assert rows["eager"]["variants_s"] == 0 and rows["braze"]["variants_s"] == 1 and rows["braze"]["worst_error"] < 1e-3
    line = tables.lengths({"sines": rows}).splitlines()[2].split()
    assert line[:8] == ["braze", *["1000000.0"] * 3, "1.0", "1.0", "7.0", "1.00"]


@pytest.mark.gpu
def test_a_real_run(tmp_path):
    name, output = "softmax_fp32_256x1024", tmp_path / "out.json"
    assert cli.main(["bench", "shapes", "--only", name, "--backends", "eager", "braze", "--json", str(output)]) == 0
    row = json.loads(output.read_text())[name]["braze"]
    assert (row["launches"], row["fallbacks"], row["same_bits"]) == (1, [], True)
    assert row["device_us"] > 0 and row["error"] < 1e-5 and row["peak_mib"] >= 1
