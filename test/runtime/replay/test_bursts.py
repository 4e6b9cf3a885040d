"""Replay of the steps between those that cannot be captured. Without a GPU, the driver's stand-in replays."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import compile_afresh

import braze
from braze.dialects.mlir import text
from braze.dialects.ops.host import bursts_of
from braze.passes.host import bursts, capture
from braze.passes.host.footprint import footprint
from braze.runtime.replay import lanes, results

pytestmark = pytest.mark.usefixtures("default_products")

CALLS = []


@torch.library.custom_op("braze_bursts::noted", mutates_args=())
def noted(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(x.sum().item())
    return x.flip(0)


noted.register_fake(torch.empty_like)
noted.register_autograd(lambda context, grad: noted(grad))


@pytest.fixture(autouse=True)
def caching(driver):
    if driver:
        driver.recycles = True


def layers(x, w):
    return (((x @ w).tanh() @ w).tanh() @ w).tanh()


def interrupted(x, w):
    return layers(noted(layers(x, w)), w)


def pair(f, **settings):
    """Compiled as it is, and without replay."""
    fast = compile_afresh(f, **settings)
    return fast, torch.compile(f, backend="braze", dynamic=settings.get("dynamic"), options={"replay": False})


def test_the_steps_round_a_custom_op_replay_and_the_op_still_runs(device, counts):
    x, w = torch.randn(8, 16, device=device), torch.randn(16, 16, device=device)
    fast, plain = pair(interrupted)
    with braze.explain() as report:
        fast(x, w)
    for _ in range(12):
        x.normal_()
        CALLS.clear()
        assert torch.equal(fast(x, w), plain(x, w)) and len(CALLS) == 2 and CALLS[0] == CALLS[1]
    executor = report.graphs[0].executor
    assert executor.bursts == 2 and "noted" in executor.not_replayed and "replayed apart: 2" in str(report)
    assert counts["launch"] >= 8 and executor.graphs == counts["__init__"]
    executor.evict()
    assert executor.graphs == 0


def test_gradients_and_fresh_dropout_at_each_size(device, counts):
    def step(f, x, seed):
        torch.manual_seed(seed)
        y = f(x, w)
        return y.tolist(), torch.autograd.grad(y, w, x)[0].tolist()

    w = torch.randn(16, 16, device=device, requires_grad=True)
    fast, plain = pair(lambda x, w: noted(layers(F.dropout(x, 0.5), w)), dynamic=True)
    for x in (torch.randn(rows, 16, device=device) for rows in (8, 12)):
        launched = counts["launch"]
        got = [step(fast, x, seed) for seed in range(6)]
        assert counts["launch"] >= launched + 3 and got == [step(plain, x, seed) for seed in range(6)]


def attending(x, w):
    heads = (x @ w).tanh().view(1, 2, 8, 8)
    mixed = F.scaled_dot_product_attention(heads, heads * 2, heads + 1).reshape(8, 16)
    return noted((mixed.sort().values @ w).tanh())


def test_a_library_s_own_results_are_part_of_a_burst(device, counts):
    def step(f):
        y = f(x, w)
        return y.tolist(), torch.autograd.grad(y, w, x)[0].tolist()

    x, w = torch.randn(8, 16, device=device), torch.randn(16, 16, device=device, requires_grad=True)
    fast = compile_afresh(attending, products="library")
    plain = torch.compile(attending, backend="braze", options={"replay": False, "products": "library"})
    with braze.explain() as report:
        step(fast)
    for _ in range(8):
        x.normal_()
        torch.testing.assert_close(step(fast), step(plain), rtol=1e-4, atol=1e-4)
    for graph in report.graphs:
        (burst,) = bursts_of(graph.executor.module.main)
        assert any("attention" in op.attrs.get("target", "") for op in burst) and "nor is" not in graph.not_replayed
    assert counts["launch"] >= 4


def test_a_burst_that_cannot_be_captured_leaves_the_others_alone(device, counts, monkeypatch):
    def failing(*args, **kwargs):
        raise RuntimeError("it waited")

    monkeypatch.setattr(results, "fill", failing)
    x, w = torch.randn(8, 16, device=device), torch.randn(16, 16, device=device)
    fast, plain = pair(lambda x, w: layers(noted(layers(x, w).sort().values), w))
    assert all(torch.equal(fast(x, w), plain(x, w)) for _ in range(8)) and counts["launch"] >= 3


def test_results_that_are_kept_are_never_overwritten(device, counts):
    w, *inputs = (torch.randn(16, 16, device=device) for _ in range(7))
    fast, plain = pair(interrupted)
    for _ in range(4):
        fast(inputs[0], w)
    outputs = [fast(x, w) for x in inputs]
    assert counts["launch"] and all(torch.equal(y, plain(x, w)) for x, y in zip(inputs, outputs, strict=True))


def test_a_flag_that_changes_gets_another_graph_and_a_failure_is_reported(device, counts, monkeypatch):
    x, w = torch.randn(8, 16, device=device), torch.randn(16, 16, device=device)
    fast, plain = pair(interrupted)
    with braze.explain() as report:
        for _ in range(6):
            fast(x, w)
    run, launched = report.graphs[0].executor.run_boxed, counts["launch"]
    monkeypatch.setattr(lanes.Pool, "owns", lambda pool, spans: False)
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        outputs = [run([x, w])[0].tolist() for _ in range(6)]
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False
    assert launched and counts["launch"] == launched and outputs == [plain(x, w).tolist()] * 6
    assert "nor is a burst of it, since torch's allocator gives a graph no pool" in report.graphs[0].not_replayed


def test_a_large_program_keeps_its_peak(device, monkeypatch):
    def widening(x, *weights):
        for w in weights:
            x = (x @ w).tanh()
        return x

    monkeypatch.setattr(capture, "MOST_BYTES", 0)
    monkeypatch.setattr(bursts, "SPARE_BYTES", 0)
    widths = (8, 24, 72, 216, 72, 24, 8, 3, 8, 24)
    weights = [torch.randn(*shape, device=device) for shape in itertools.pairwise(widths)]
    with braze.explain() as report:
        compile_afresh(widening)(torch.randn(4, 8, device=device), *weights)
    (graph,) = report.graphs
    before, after = (text.parse(graph.stages[name]) for name in ("overlap-launches", "mark-bursts"))
    assert graph.not_replayed == "it would hold too much memory" and len(bursts_of(after.main)) > 1
    assert footprint(after).peak_bytes == footprint(before).peak_bytes
