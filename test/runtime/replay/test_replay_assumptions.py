"""What replay takes for granted: the allocator, the backends' flags, the context, and room for one more graph."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from cuda.bindings import driver as cuda
from support import compile_afresh
from torch.nn.attention import SDPBackend, sdpa_kernel

import braze
from braze.runtime.compat import torch_adapter
from braze.runtime.replay import captures, lanes, policy

pytestmark = pytest.mark.usefixtures("default_products")


def layers(x, w):
    return ((x.sin() @ w).tanh() @ w).cos()


def convolutions(x, w):
    return F.conv2d(F.conv2d(x.sin(), w, padding=1).tanh(), w, padding=1).cos()


def checked(f, device, *shapes, **options):
    """The executor of `f`, and a function that calls it on new values, without Dynamo's guards, and checks them."""
    x, w = (torch.randn(shape, device=device) / 4 for shape in shapes or [(8, 16), (16, 16)])
    with braze.explain() as report:
        compile_afresh(f, **options)(x, w)
    executor = report.graphs[0].executor

    def call(times=1):
        for _ in range(times):
            (got,) = executor.run_boxed([x.normal_(), w])
            assert torch.equal(got, executor(x, w)[0])

    return executor, call


@contextlib.contextmanager
def setting(name, *values):
    """By torch's own setters, since its public flags are frozen once its tests' helpers are imported."""
    *place, value = values
    get = getattr(torch._C, f"_get_{name}".replace("setter", "getter"))
    put, before = getattr(torch._C, f"_set_{name}"), get(*place)
    put(*place, value)
    try:
        yield
    finally:
        put(*place, *(before if isinstance(before, tuple) else [before]))


PRODUCT_CHANGES = [
    ("fp32_precision_setter", "cuda", "matmul", "tf32"),
    ("fp32_precision_setter", "generic", "all", "tf32"),
    ("cublas_allow_fp16_accumulation", True),
    ("cublas_allow_bf16_reduced_precision_reduction", False),
    ("cublas_allow_fp16_reduced_precision_reduction", False),
    ("blas_preferred_backend", torch._C._BlasBackend.Cublaslt),
    ("deterministic_algorithms", True),
]
OTHER_CHANGES = [
    ("cudnn_allow_tf32", False),
    ("fp32_precision_setter", "cuda", "conv", "ieee"),
    ("cudnn_enabled", False),
    ("cudnn_benchmark", True),
    ("cudnn_deterministic", True),
]


def test_every_flag_is_read():
    def flags(products_only=False):
        return [read() for read in torch_adapter.flag_readers(products_only)]

    usual, of_products = flags(), flags(True)
    for change in PRODUCT_CHANGES + OTHER_CHANGES:
        with setting(*change):
            assert flags() != usual and (flags(True) != of_products) == (change in PRODUCT_CHANGES), change
    with sdpa_kernel(SDPBackend.MATH):
        assert flags() != usual
    assert flags() == usual
    missing = {name for name in torch_adapter.PRODUCT_FLAGS + torch_adapter.OTHER_FLAGS if not hasattr(torch._C, name)}
    assert all(any(new in name for new in ("depthwise", "grouped", "fa4")) for name in missing)


@pytest.mark.parametrize(
    ("f", "change"), [(layers, PRODUCT_CHANGES[0]), (convolutions, OTHER_CHANGES[0])], ids=["products", "convolutions"]
)
def test_a_flag_that_is_set_after_the_capture_is_followed(device, counts, f, change):
    # On a GPU, wide enough for TF32 to change the bits.
    width = 128 if device == "cuda" else 4
    shapes = [(width, width)] * 2 if f is layers else [(2, width, 8, 8), (width, width, 3, 3)]
    executor, call = checked(f, device, *shapes, replay=True)
    call(3)
    assert counts["launch"] == 2
    with setting(*change):
        call(2)
        assert counts["launch"] == 2 and "flag" in executor.not_replayed
        call(2)
        assert counts["launch"] > 2 and executor.not_replayed is None
    call(3)


def test_an_allocator_that_keeps_no_pool(device, driver, counts):
    enable = (
        torch.cuda.memory.caching_allocator_enable if driver is None else lambda on: vars(driver).update(caching=on)
    )
    executor, call = checked(layers, device)
    enable(False)
    try:
        call(4)
    finally:
        enable(True)
    assert counts["launch"] == 0 and "caching is off" in executor.not_replayed
    call(policy.CALM_CALLS)
    assert counts["launch"] > 0 and executor.not_replayed is None


def test_another_allocator(device, counts, monkeypatch):
    monkeypatch.setattr(lanes.torch.cuda, "get_allocator_backend", lambda: "pluggable")
    executor, call = checked(layers, device)
    call(4)
    assert counts["launch"] == 0 and "pluggable" in executor.not_replayed


def test_graphs_are_dropped_if_their_pool_has_lost_memory(device, counts, monkeypatch):
    w, *inputs = (torch.randn(rows, 16, device=device) for rows in (16, 5, 6))
    fast = compile_afresh(layers, dynamic=True)
    with braze.explain() as report:
        for _ in range(3):
            fast(inputs[0], w)
    monkeypatch.setattr(lanes.Pool, "check", lambda pool: None)
    monkeypatch.setattr(lanes.Pool, "owns", lambda pool, spans: False)
    for _ in range(3):
        fast(inputs[1], w)
    assert counts["__init__"] == 2 and report.graphs[0].executor.graphs == 1


@pytest.mark.parametrize(
    ("limit", "reason"), [("MOST_SIGNATURES", "signatures"), ("MOST_POOLS", "streams"), ("FREE_CAPTURES", "captured")]
)
def test_a_limit_is_reported_and_costs_no_judgement(device, counts, monkeypatch, limit, reason):
    executor, call = checked(layers, device)
    monkeypatch.setattr(policy if limit == "MOST_SIGNATURES" else captures, limit, 0)
    monkeypatch.setattr(policy, "Costs", None)
    call(4)
    assert counts["launch"] == 0 and reason in executor.not_replayed


def test_the_caller_s_context_stays_current(device, driver, counts):
    api = cuda if driver is None else driver.driver()
    x, w = torch.ones(8, 16, device=device), torch.ones(16, 16, device=device)
    # Without the libraries, whose handles belong to the context that made them.
    with braze.explain() as report:
        fast = compile_afresh(lambda x, w: (x * 2).cumsum(1) + w[0], replay=True)
        want = [fast(x, w) for _ in range(3)][-1].cpu()
    assert counts["launch"] == 1
    if driver is None:
        from torch.cuda.green_contexts import GreenContext

        green = GreenContext.create(num_sms=16, device_id=0)
        green.set_context()
    else:
        api.cuCtxPushCurrent(2)
    try:
        own = int(api.cuCtxGetCurrent()[1])
        got = [fast(x, w).cpu() for _ in range(4)]
        problem = report.graphs[0].not_replayed
        got.append(compile_afresh(lambda x, w: (x * 4).cumsum(1) / 2 + w[0])(x, w).cpu())
        assert int(api.cuCtxGetCurrent()[1]) == own
    finally:
        green.pop_context() if driver is None else api.cuCtxPopCurrent()
    assert all(torch.equal(one, want) for one in got) and counts["launch"] == 1 and "context" in problem


PLUG = """
import ctypes
from cuda.bindings import driver as cuda

@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
def allocate(size, device, stream):
    return int(cuda.cuMemAlloc(max(size, 1))[1])

@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
def free(address, size, device, stream):
    cuda.cuCtxSynchronize()
    cuda.cuMemFree(address)

cuda.cuInit(0)
cuda.cuCtxSetCurrent(cuda.cuDevicePrimaryCtxRetain(cuda.cuDeviceGet(0)[1])[1])
addresses = (ctypes.cast(function, ctypes.c_void_p).value for function in (allocate, free))
torch._C._cuda_changeCurrentAllocator(torch._C._cuda_customAllocator(*addresses))
"""
CALLS = """
def f(x, w):
    return ((x.sin() @ w).tanh() @ w).cos()

x, w = torch.randn(2, 64, 64, device="cuda") / 8
fast = torch.compile(f, backend="braze", options={"products": "library"})
with braze.explain() as report:
    for _ in range(12):
        others = [torch.full_like(x, 7) for _ in range(8)]
        torch.testing.assert_close(fast(x.normal_(), w), f(x, w), rtol=1e-3, atol=1e-3)
        assert all((other == 7).all() for other in others)
print(report.graphs[0].not_replayed, report.graphs[0].executor.graphs > 0, flush=True)
os._exit(0)
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("environment", "first", "expected"),
    [
        ({"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, "", "caching is off"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, "", "cudaMallocAsync"),
        ({}, PLUG, "pluggable"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}, "", "None True"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:32,garbage_collection_threshold:0.1"}, "", "None True"),
    ],
    ids=["uncached", "asynchronous", "pluggable", "expandable", "unsplit"],
)
def test_allocators(environment, first, expected):
    command = [sys.executable, "-c", "import os, torch, braze\n" + first + CALLS]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0 and expected in process.stdout, process.stdout + process.stderr


@pytest.mark.gpu
def test_a_graph_uses_no_memory_of_the_user_s_pool(device):
    _, call = checked(layers, device)
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        for _ in range(6):
            others = [torch.full((8, 16), 7.0, device=device) for _ in range(8)]
            call()
            assert all((other == 7).all() for other in others)
        del others


@pytest.mark.gpu
def test_a_draw_leaves_the_dropout_of_cudnn_s_rnns_alone(device):
    rnn, x = torch.nn.LSTM(16, 16, 2, dropout=0.5).to(device), torch.randn(4, 3, 16, device=device)
    fast = compile_afresh(lambda: torch.rand(8, device=device))
    fast()

    def second_output(between):
        torch.manual_seed(1)
        rnn(x)
        between()
        return rnn(x)[0]

    assert torch.equal(second_output(fast), second_output(lambda: None))
