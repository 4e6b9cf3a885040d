"""Graph replay, and each way that it could go wrong. Without a GPU, the driver's stand-in replays."""

import gc
import itertools
import threading

import pytest
import torch
import torch.nn.functional as F
from stand_in import installed
from support import compile_afresh
from torch.nn.attention import SDPBackend, sdpa_kernel

import braze
from braze.dialects.ops.callees import callee
from braze.passes.host import capture
from braze.runtime.replay import policy

pytestmark = pytest.mark.usefixtures("default_products")

close = torch.testing.assert_close


def compiled(f, *args, **options):
    """The function after its first call, and its first graph's report."""
    fast = compile_afresh(f, **options)
    with braze.explain() as report:
        fast(*args)
    return fast, report.graphs[0]


def normal(device, *shapes):
    return [torch.randn(shape, device=device) for shape in shapes]


def layers(x, w):
    """Kernels read `x` and write the result, and only the library reads `w`."""
    return ((x.sin() @ w).tanh() @ w).cos()


def products(x, w):
    """The library reads `x` and writes the result."""
    return (((x @ w).tanh() @ w).tanh() @ w).tanh() @ w


def towers(xs, ws):
    for _ in range(3):
        xs = [F.gelu(F.layer_norm(x @ w, w.shape[1:])) for x, w in zip(xs, ws, strict=True)]
    return torch.cat(xs, dim=-1)


def test_our_kernels_follow_tensors_that_move(device, counts):
    w, *inputs = normal(device, (16, 16), *[(8, 16)] * 20)
    fast, report = compiled(layers, inputs[0], w)
    outputs = [fast(x, w) for x in inputs]
    close(outputs, [layers(x, w) for x in inputs], rtol=1e-4, atol=1e-4)
    assert counts == {"__init__": 1, "launch": 19} and report.not_replayed is None


def test_small_tensors_of_a_library_are_copied_if_they_keep_moving(device, counts):
    w, *inputs = normal(device, (16, 16), *[(8, 16)] * 30)
    fast, _ = compiled(products, inputs[0], w)
    outputs = [fast(x, w) for x in inputs]
    close(outputs, [products(x, w) for x in inputs], rtol=1e-3, atol=1e-3)
    assert counts["__init__"] == 2 and counts["launch"] > 20


def test_addresses_that_never_settle_run_normally(device, counts, monkeypatch):
    monkeypatch.setattr(policy, "COPY_SHARE", 0)
    w, *inputs = normal(device, (16, 16), *[(8, 16)] * 30)
    fast, report = compiled(products, inputs[0], w)
    close([fast(x, w) for x in inputs], [products(x, w) for x in inputs], rtol=1e-3, atol=1e-3)
    assert counts == {"__init__": 1, "launch": 1} and report.not_replayed == policy.RESTLESS


def test_parameters_are_updated_and_replaced(device, counts):
    x, *weights = normal(device, (8, 16), (16, 16), (16, 16))
    fast, _ = compiled(layers, x, weights[0])
    for w in weights:
        launched = counts["launch"]
        for _ in range(4):
            w.mul_(0.9)
            close(fast(x, w), layers(x, w), rtol=1e-4, atol=1e-4)
        assert counts["launch"] >= launched + 3


def test_a_misaligned_input_gets_other_kernels(device, counts):
    memory, w = normal(device, (140,), (16, 16))
    fast, _ = compiled(layers, memory[:128].view(8, 16), w)
    for start in (0, 0, 4, 1, 0, 1, 5, 1, 0):
        x = memory[start : start + 128].view(8, 16)
        close(fast(x, w), layers(x, w), rtol=1e-4, atol=1e-4)
    assert counts["launch"] >= 7


def test_inputs_are_mutated_and_returned(device, counts):
    def f(state, x, w):
        state.add_((x.sin() @ w).tanh() @ w)
        y = state * 2
        return y, y[1:], x.t()

    x, w, *states = normal(device, (8, 16), (16, 16), *[(8, 16)] * 3)
    fast, _ = compiled(f, states[0].clone(), x, w)
    twins = [state.clone() for state in states]
    for state, twin in list(zip(states, twins, strict=True)) * 3:
        got = fast(state, x, w)
        close((got, state), (f(twin, x, w), twin), rtol=1e-4, atol=1e-4)
        assert got[1].data_ptr() == got[0][1].data_ptr() and got[2].data_ptr() == x.data_ptr()
    assert counts["launch"] == 8


def test_shapes_alternate(device, counts):
    w, *inputs = normal(device, (16, 16), (8, 16), (5, 16), (33, 16))
    fast, report = compiled(layers, inputs[0], w, dynamic=True)
    for x in inputs * 5:
        close(fast(x.mul_(0.9), w), layers(x, w), rtol=1e-4, atol=1e-4)
    assert counts["launch"] == 10 and report.executor.graphs >= 3
    report.executor.evict()
    assert report.executor.graphs == 0


def test_two_forward_calls_precede_their_backward_calls(device, counts):
    def f(x, w):
        heads = (x.sin() @ w).view(1, 2, 8, 8)
        return (F.scaled_dot_product_attention(heads, heads, heads).reshape(8, 16) @ w).tanh().sum(0)

    def gradients(f):
        outputs = [f(x, w) for x in inputs]
        return outputs, [torch.autograd.grad(y, w, upstream) for y in outputs]

    w, upstream, *inputs = normal(device, (16, 16), (16,), (8, 16), (8, 16))
    w = (w / 4).requires_grad_()
    fast = compile_afresh(f)
    with braze.explain() as report:
        for _ in range(6):
            for x in inputs:
                x.normal_()
            close(gradients(fast), gradients(f), rtol=1e-3, atol=1e-3)
    # Whether the saved tensors' addresses settle is up to the allocator.
    assert len(report.graphs) == 2 and not {graph.not_replayed for graph in report.graphs} - {None, policy.RESTLESS}
    assert counts["launch"] >= 2


def test_numbers_change_between_calls(device, counts):
    def f(x, w, scale):
        return layers(x * scale, w)

    x, w = normal(device, (8, 16), (16, 16))
    fast = compile_afresh(f, dynamic=None)
    with braze.explain() as report:
        for scale in (0.5, 0.25, 1.5, -2.0, 0.125, 0.125, 3.0):
            close(fast(x, w, scale), f(x, w, scale), rtol=1e-4, atol=1e-4)
    assert report.graphs[-1].not_replayed is None
    assert counts["launch"] >= 4


def test_the_cpu_s_part_runs_at_each_call(device, counts):
    step, matrix = 'tensor<f32, {device = "cpu"}>', "tensor<8x8xf32>"
    text = f"""
    func.func @main(%step: {step}, %x: {matrix}) -> ({matrix}, {step}) {{
      %next = "braze.add"(%step, %step) : ({step}, {step}) -> {step}
      %square = "braze.mul"(%next, %next) : ({step}, {step}) -> {step}
      %same = call @convert(%square) : ({step}) -> {step}
      %number = call @item(%same) : ({step}) -> f64
      %scale = "braze.convert"(%number) : (f64) -> tensor<f32>
      %y = "braze.mul"(%x, %scale) : ({matrix}, tensor<f32>) -> {matrix}
      "braze.assign"(%step, %next) : ({step}, {step}) -> ()
      return %y, %square : {matrix}, {step}
    }}
    func.func private @convert({step}) -> {step} attributes {{braze.target = "prims.convert_element_type.default",
      braze.kind = "host", braze.args = [{{operand = 0}}, {{dtype = "float32"}}]}}
    func.func private @item({step}) -> f64 attributes {{
      braze.target = "aten._local_scalar_dense.default", braze.kind = "host", braze.args = [{{operand = 0}}]}}"""
    executor, count, x = braze.Executor(text, device, {"replay": True}), torch.ones(()), torch.ones(8, 8, device=device)
    results = [executor.run_boxed([count, x]) for _ in range(5)]
    close(results, [[x * 4.0**at, torch.tensor(4.0**at)] for at in range(1, 6)])
    assert count == 32 and counts["launch"] == 3


def noisy(x, w):
    return F.dropout(F.dropout(x, 0.5) @ w, 0.5), torch.rand_like(x)


def test_random_numbers_are_fresh_and_follow_the_seed(device, counts):
    def draws(**options):
        fast, _ = compiled(noisy, x, w, **options)
        torch.manual_seed(1)
        return torch.stack([torch.stack(fast(x, w)) for _ in range(6)])

    x, w = normal(device, (8, 16), (16, 16))
    replayed = draws()
    assert counts["launch"] == 5
    assert torch.equal(replayed, draws(replay=False)) and len(replayed.flatten(0, 1).unique(dim=0)) == 12


def test_a_seed_is_drawn_on_the_device_inside_a_capture(device, monkeypatch):
    x, w = normal(device, (8, 16), (16, 16))
    if device == "cpu":
        with installed(monkeypatch, graphs=True) as fake:
            fast, _ = compiled(noisy, x, w)
            fake.capturing = True
            first, second = fast(x, w), fast(x, w)
    else:
        fast, _ = compiled(noisy, x, w)
        with torch.cuda.graph(users := torch.cuda.CUDAGraph()):
            outputs = fast(x, w)
        rounds = []
        for seed in (1, None, 1):
            if seed:
                torch.manual_seed(seed)
            users.replay()
            rounds.append([output.clone() for output in outputs])
        first, second, again = rounds
        close(first, again, rtol=0, atol=0)
    assert not any(map(torch.equal, first, second)) and 0.3 < first[1].mean() < 0.7


calls = []


@torch.library.custom_op("braze_test::logged", mutates_args=())
def logged(x: torch.Tensor) -> torch.Tensor:
    calls.append(None)
    return x.clone()


logged.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda x, w: logged(layers(x, w)), "braze_test.logged.default may have effects on the host"),
        (lambda x, w: torch.linalg.inv(layers(w, w)), "may wait for the device"),
        (lambda x, w: layers(x, w)[torch.randperm(8, device=x.device)], "draws from torch's generator"),
        (lambda x, w: (x @ w).sin(), "so few launches"),
    ],
)
def test_the_report_says_why_not(device, counts, f, reason):
    x, w = normal(device, (8, 16), (16, 16))
    fast, report = compiled(f, x, w)
    calls.clear()
    for _ in range(4):
        fast(x, w)
    # Only a burst may have a graph.
    assert counts["__init__"] <= report.executor.bursts and len(calls) == 4 * ("logged" in reason)
    assert any(line.startswith("not replayed: ") and reason in line for line in report.details())


def test_streams_give_the_same_bits(device, counts):
    widths = (16, 24, 32, 40)
    xs, ws = normal(device, *((8, n) for n in widths)), normal(device, *((n, n) for n in widths))
    one, report = compiled(towers, xs, ws, streams=1, replay=False)
    want = one(xs, ws)
    assert report.streams == 1
    for most in (2, "auto"):
        fast, report = compiled(towers, xs, ws, streams=most)
        assert report.streams == (4 if most == "auto" else 2)
        assert all(torch.equal(fast(xs, ws), want) for _ in range(100 if device == "cuda" else 3))
    assert counts["launch"] >= 4


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
def test_libraries_replay_in_training(device, counts, backend):
    def f(x, w):
        heads = F.conv2d(x, w, padding=1).tanh()
        return F.scaled_dot_product_attention(heads, heads * 2, heads + 1, is_causal=True).sin()

    def step(f):
        y = f(x, w)
        return y.detach(), *torch.autograd.grad(y, w, upstream)

    x, upstream, w = (t.bfloat16() for t in normal(device, (2, 8, 64, 64), (2, 8, 64, 64), (8, 8, 3, 3)))
    w.requires_grad_()
    fast = compile_afresh(f)
    plain = torch.compile(f, backend="braze", options={"replay": False})
    with braze.explain() as report, sdpa_kernel(getattr(SDPBackend, backend)):
        step(fast)
        for _ in range(10):
            x.normal_()
            for got, want in zip(step(fast), step(plain), strict=True):
                assert (got - want).norm() < 0.01 * want.norm()
    assert [graph.not_replayed for graph in report.graphs[:2]] == [None, None] and counts["launch"] > 6


@pytest.mark.gpu
def test_kernels_overlap_in_a_trace(device):
    widths = range(128, 640, 64)
    xs, ws = normal(device, *((64, n) for n in widths)), normal(device, *((n, n) for n in widths))
    fast, _ = compiled(towers, xs, ws)
    for _ in range(5):
        fast(xs, ws)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        for _ in range(5):
            fast(xs, ws)
        torch.cuda.synchronize()
    events = (event.time_range for event in trace.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    spans = sorted((span.start, span.end) for span in events)
    assert sum(later[0] < earlier[1] for earlier, later in itertools.pairwise(spans)) > len(spans) / 4


@pytest.mark.gpu
def test_a_failed_capture_runs_normally(device, counts, monkeypatch):
    def f(x, w):
        return layers(x, w) + torch.histc(x * 2, 16)  # Reads its range on the host.

    monkeypatch.setattr(capture, "callee", lambda target: callee(target)._replace(may_wait=False))
    x, w = normal(device, (16, 16), (16, 16))
    fast, report = compiled(f, x, w)
    for _ in range(5):
        close(fast(x, w), f(x, w), rtol=1e-3, atol=1e-3)
    assert report.not_replayed.startswith("its capture failed") and counts["launch"] == 0
    fast, _ = compiled(layers, x, w)
    for _ in range(3):
        close(fast(x, w), layers(x, w), rtol=1e-3, atol=1e-3)
    assert counts["launch"] == 2


@pytest.mark.gpu
def test_a_replayed_function_runs_inside_the_user_s_capture(device):
    x, w = normal(device, (8, 16), (16, 16))
    fast, _ = compiled(layers, x, w)
    for _ in range(5):
        fast(x, w)
    with torch.cuda.graph(users := torch.cuda.CUDAGraph()):
        y = [fast(x, w) for _ in range(5)][-1]
    x.normal_()
    users.replay()
    close(y, layers(x, w), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_threads_and_streams_replay_at_once(device, counts):
    def f(x, w):
        return (layers(x, w) @ w).sin().sum()

    def work(at):
        with torch.cuda.stream(streams[at % 2]):
            results[at] = [fast(inputs[at], w) for _ in range(200)]

    w, *inputs = normal(device, (64, 64), *[(4096, 64)] * 4)
    fast, _ = compiled(f, inputs[0], w, replay=True)
    plain = torch.compile(f, backend="braze", options={"replay": False})
    want = [plain(x, w) for x in inputs]
    streams, results = [torch.cuda.Stream() for _ in range(2)], {}
    torch.cuda.synchronize()
    threads = [threading.Thread(target=work, args=(at,)) for at in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    assert all((torch.stack(results[at]) == want[at]).all() for at in range(4)) and counts["launch"] > 700


@pytest.mark.gpu
def test_memory_stays_flat_and_is_freed_with_the_function(device, counts):
    def held():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    def run(calls):
        fast = compile_afresh(layers, dynamic=True)
        for call in range(calls):
            fast(x[: 2 + 97 * (call * 7 % 40)], w)
            if call == calls // 5:
                early = held()
        return early, held()

    x, w = normal(device, (4096, 256), (256, 256))
    run(200)
    torch.compiler.reset()
    before = held()
    early, late = run(10_000)
    assert late == early and counts["launch"] > 3000
    torch.compiler.reset()
    assert held() == before
