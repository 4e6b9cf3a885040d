"""What is the native CPU target's own: its maths, sums, errors, threads and cache. `support.check` does the rest."""

import os
import subprocess
import sys

import pytest
import torch
from support import assert_same, check, compare, compile_afresh

import braze
from braze.dialects.target import Cpu
from braze.runtime.devices.cpu import elf
from braze.runtime.kernels import bank

NARROW = [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]


def native(f, **options):
    return compile_afresh(f, simulate=None, strict=True, **options)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def floats(count):
    """Bit patterns spread over every exponent, and the special ones."""
    bits = torch.randint(-(1 << 31), 1 << 31, (count,), dtype=torch.int32)
    return torch.cat([bits.view(torch.float32), torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan])])


@pytest.mark.parametrize(
    ("name", "reach", "ulps"), [("exp", 105, 1.1), ("log", 3, 1), ("erf", 5, 1.5), ("tanh", 10, 1.5), ("erfinv", 1, 3)]
)
def test_written_out_functions(name, reach, ulps):
    f = getattr(torch, name)
    x = torch.cat([floats(100_000), torch.linspace(-reach, reach, 400_001)])
    got, exact = native(f)(x), f(x.double())
    finite = exact.float().isfinite()
    assert_same(got[~finite], exact.float()[~finite])
    size = exact.float().abs()
    ulp = torch.nextafter(size, torch.tensor(torch.inf)) - size
    assert ((got - exact).abs() / ulp)[finite].max() <= ulps
    assert torch.equal(got.signbit()[finite], exact.signbit()[finite])


def test_narrow_floats_round_and_widen_as_in_eager():
    def f(x, patterns):
        return (
            [x.to(dtype) for dtype in NARROW],
            [x.to(dtype).float() for dtype in NARROW],
            [p.float() for p in patterns],
        )

    every = torch.arange(1 << 16, dtype=torch.int32)
    patterns = [every.to(torch.int16 if dtype.itemsize == 2 else torch.uint8).view(dtype) for dtype in NARROW]
    # Halves and bfloats hold every tie of the 8-bit formats, and one more bit makes theirs.
    ties = [(patterns[0].float().view(torch.int32) + 0x8000), (patterns[1].float().view(torch.int32) + 0x1000)]
    x = torch.cat([floats(50_000), patterns[1].float(), *(tie.view(torch.float32) for tie in ties)])
    for ours, theirs in zip(native(f)(x, patterns), f(x, patterns), strict=True):
        assert_same([t.float() for t in ours], [t.float() for t in theirs], rtol=0, atol=0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_long_sums_are_as_accurate_as_eagers(dynamic):
    def f(x):
        return x.sum(), x.view(32, -1).sum(1), x.view(-1, 16).sum(0), x.view(-1, 4, 64).sum((0, 2)), x.cumsum(0)[-1]

    # Equal terms round the same way each time, which is the worst case.
    x = torch.full((1 << 22,), 0.1)
    for ours, theirs, exact in zip(native(f, dynamic=dynamic)(x), f(x), f(x.double()), strict=True):
        assert (ours / exact - 1).abs().max() <= max(4e-7, 2 * (theirs / exact - 1).abs().max())


def test_bits_do_not_depend_on_the_threads(set_threads):
    def f(x, index):
        return x.var(), x.sum(0), x.softmax(1), x.t() + 1, x.new_zeros(7, 1031).index_add(0, index, x)

    compiled, args, results = native(f), (torch.randn(1027, 1031), torch.randint(7, (1027,))), []
    for threads in (1, 2, 3):
        set_threads(threads)
        results.append(compiled(*args))
    assert_same(results[0], f(*args), rtol=1e-4, atol=1e-4)
    assert_same(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_bad_index_raises(threads, set_threads):
    set_threads(threads)
    x, index = torch.randn(50, 8), torch.randint(-50, 50, (20_001,))
    read = native(lambda x, index: (x[index], x[index, 0]))
    assert_same(read(x, index), (x[index], x[index, 0]))
    for bad in (50, -51, 1 << 40):
        index[-1] = bad
        with pytest.raises(IndexError, match="out of bounds"):
            read(x, index)


def test_a_bad_index_touches_no_memory():
    x = torch.zeros(5)
    with pytest.raises(RuntimeError, match="out of bounds"):
        native(lambda x, index: x.scatter_(0, index, 1.0))(x, torch.tensor([2, 9]))
    assert x[0] == 0
    with pytest.raises(IndexError), torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compile_afresh(lambda x, index: x[x > 5][index] + 1, simulate=None)(x, torch.tensor([0, 1]))


def test_integer_division_raises_only_for_a_zero_that_counts():
    def f(a, b):
        # Lanes past the end, and the other piece of the concatenation, divide by zero too.
        countdown = 37 - torch.arange(37)
        return a // b, (a % b).sum(1), torch.cat([1000 // countdown, a[0], (a // b).amax(1)])

    compiled, a, b = native(f), torch.randint(-99, 99, (3, 203)), torch.randint(1, 9, (3, 203))
    assert_same(compiled(a, b), f(a, b))
    a[1, 7], b[1, 7] = torch.iinfo(torch.int64).min, -1
    assert compiled(a, b)[0][1, 7] == a[1, 7]
    b[2, 202] = 0
    for g in (f, lambda a, b: (a % b).sum(), lambda a, b: torch.where(b != 0, a // b, 0)):
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            native(g)(a, b)


def test_a_result_in_place_is_not_read_again():
    def f(x):
        x.div_(x.sum(0) + x.sum())

    compare(f, native(f), (torch.rand(11, 70) + 1,))


def test_pairwise_work_takes_linear_memory():
    a, b = torch.randn(16384, 1, 5), torch.randn(1, 16384, 5)
    with braze.explain() as report:
        result = native(lambda a, b: (a - b).sum(-1).amax(-1))(a, b)
    assert (report.graphs[0].buffers, report.graphs[0].kernels[0].ptx) == (1, None)
    assert_same(result[::512], (a[::512] - b).sum(-1).amax(-1))


def test_draws_are_those_of_the_gpus_plan():
    def f(x):
        return torch.rand_like(x), torch.rand_like(x[:, :37]), torch.rand_like(x.t())

    draws = []
    for simulate in (None, "sm_90"):
        torch.manual_seed(1)
        draws.append(compile_afresh(f, simulate=simulate)(torch.empty(9, 64)))
    assert_same(*draws, rtol=0, atol=0)


def mixture(x, y):
    return (
        x.softmax(-1),
        x.t().contiguous() * y.t(),
        x.cumsum(1),
        x.argmax(1),
        (x[:, None] - x).square().sum(-1).amax(1),
    )


@pytest.mark.parametrize("arch", ["avx512", "neon", "generic"])
def test_other_widths(arch, monkeypatch):
    """LLVM splits a vector that is too wide for this CPU. Only `generic` can call its library here."""

    def f(x, y):
        return *mixture(x, y), x.sin().atan2(y[0, 0]) if arch == "generic" else y * 2

    monkeypatch.setattr(bank, "host_target", lambda: Cpu(arch))
    compare(f, native(f), (torch.randn(45, 150), torch.randn(45, 150).bfloat16()), rtol=1e-5, atol=1e-5)


def test_an_object_that_cannot_be_linked_runs_in_its_engine(monkeypatch, tmp_path):
    monkeypatch.setenv("BRAZE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(elf, "X86_64", 0)
    compare(torch.sin, native(torch.sin), (torch.rand(99),))
    assert not any(elf.MAGIC in entry.read_bytes() for entry in tmp_path.glob("entries/*"))


def test_simulate_takes_only_a_gpu():
    with pytest.raises(Exception, match="takes a GPU architecture"):
        compile_afresh(torch.neg, simulate="avx2")(torch.ones(2))


def test_a_scheduled_stage_resumes_only_where_it_can_run():
    x = torch.randn(9, 70)
    with braze.explain() as report:
        native(lambda x: x.softmax(-1).log())(x)
    stages = report.graphs[0].stages
    for stage in (stages["schedule"], stages["lower-to-llvm"]):
        assert_same(braze.Executor(stage, "cpu", {"simulate": None})(x), [x.softmax(-1).log()])
        with pytest.raises(ValueError, match="scheduled for a CPU"):
            braze.Executor(stage, "cpu", {"simulate": "sm_90"})
    arch = bank.host_target().arch
    foreign = stages["lower-to-llvm"].replace(f'"{arch}"', '"avx2"' if arch == "neon" else '"neon"')
    with pytest.raises(ValueError, match="is lowered for"):
        braze.Executor(foreign, "cpu", {"simulate": None})


@pytest.mark.gpu
def test_a_graph_on_two_devices():
    def f(x, y):
        return (x.softmax(-1) + (y.log() * 2).cuda()).sum(0), y.cumsum(0) + x.sum(0).cpu()

    with braze.explain() as report:
        compiled = compile_afresh(f)
        for _ in range(3):
            compare(f, compiled, (torch.randn(9, 70, device="cuda"), torch.rand(70) + 1))
    assert {kernel.ptx is None for kernel in report.graphs[0].kernels} == {True, False}


PROCESS = """
import os, signal, sys, threading
sys.modules["triton"] = None
import torch
from braze.runtime.devices.cpu import code

if sys.argv[1] == "warm":
    code._compiled = None
torch.set_num_threads(2)
x = torch.rand(1 << 20)
want = x.sin().sum()
f = torch.compile(lambda x: x.sin().sum(), backend="braze")
# Dynamo starts CUDA and imports other packages, which have threads of their own.
torch.compile(lambda x: x.cos().sum(), backend="aot_eager")(x)
pool = len(os.listdir("/proc/self/task"))
assert torch.isclose(f(x), want)
assert len(os.listdir("/proc/self/task")) <= pool + (threading.active_count() - 1), "a second pool of threads"
if (child := os.fork()) == 0:
    signal.alarm(30)
    os._exit(not torch.isclose(f(x), want))
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.sweep
def test_a_process_needs_no_triton_forks_safely_and_starts_from_the_cache(tmp_path):
    environment = os.environ | {"BRAZE_OPTIONS": "", "BRAZE_CACHE_DIR": str(tmp_path), "PATH": ""}
    for start in ("cold", "warm"):
        subprocess.run([sys.executable, "-c", PROCESS, start], env=environment, check=True)


def test_masks_that_are_constant_in_a_few_lanes():
    """LLVM let these read the neighbouring element in the place of the padding."""

    def f(*tensors):
        return [torch.constant_pad_nd(x, (1,) * 6, 1) for x in tensors]

    cube = torch.arange(100, 181).view(3, 3, 3, 3)
    check(f, cube, cube.double(), cube.int(), cube.float(), simulate=None)
