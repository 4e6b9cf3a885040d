"""Buffers, updates in place, and random programs with views and mutation."""

import os
import random

import pytest
import torch
from support import assert_same, check, compile_afresh

import braze
from braze.passes import pipeline
from braze.passes.host import Bufferize


@pytest.mark.usefixtures("default_products")
def test_products_and_activations_take_two_buffers(device):
    def f(x, w):
        for _ in range(6):
            x = (x @ w).tanh()
        return x + 1

    for dynamic in (False, True):
        x, w = torch.randn(8, 16, device=device), torch.randn(16, 16, device=device) / 4
        (graph,) = check(f, x, w, dynamic=dynamic).graphs
        assert graph.buffers == 2
        assert (graph.peak_bytes, graph.peak_bytes_without_reuse) == (2 * 512, 12 * 512)


def put_row(cache, at, row):
    cache[at] = row * 2


def test_a_row_of_a_cache_is_written_in_place(device):
    def slices(cache, at, row):
        cache[3] = row[0] * 2
        cache[5:9, ::2] += 1

    for f, most in ((put_row, 0), (slices, 2 * 4 * 16 * 4)):
        cache, at = torch.randn(4096, 16, device=device), torch.tensor([7], device=device)
        (graph,) = check(f, cache, at, torch.randn(1, 16, device=device)).graphs
        assert graph.peak_bytes <= most
        assert "copy = true" not in graph.stages["reuse-buffers"]


def test_an_updated_cache_is_read_with_no_copy(device):
    def f(cache, at, row, query):
        before = (cache @ query).sum()
        cache.index_copy_(0, at, row)
        return before, cache @ query

    cache, at = torch.randn(256, 16, device=device), torch.tensor([7], device=device)
    (graph,) = check(f, cache, at, torch.randn(1, 16, device=device), torch.randn(16, 1, device=device)).graphs
    assert graph.peak_bytes < cache.nbytes / 4


def test_a_user_s_op_reads_an_updated_cache_with_no_copy(device):
    @torch.library.custom_op("braze_test::total", mutates_args=())
    def total(cache: torch.Tensor) -> torch.Tensor:
        return cache.sum()

    total.register_fake(lambda cache: cache.new_empty(()))

    def f(cache, at, row):
        before = total(cache)
        put_row(cache, at, row)
        return before, total(cache)

    cache, at = torch.randn(256, 16, device=device), torch.tensor([7], device=device)
    (graph,) = check(f, cache, at, torch.randn(1, 16, device=device)).graphs
    assert (graph.launches, graph.buffers) == (1, 2)


@pytest.mark.parametrize("foreach", [False, True])
def test_adamw_allocates_nothing_like_a_parameter(device, foreach):
    def optimizer():
        torch.manual_seed(0)
        parameters = [torch.randn(shape, device=device, requires_grad=True) for shape in ((64, 32), (1000,))]
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        return parameters, torch.optim.AdamW(parameters, foreach=foreach)

    (ours, compiled), (theirs, eager) = optimizer(), optimizer()
    step = compile_afresh(compiled.step, fullgraph=False)
    with braze.explain() as report:
        for _ in range(2):
            step()
            eager.step()
    torch.testing.assert_close(ours, theirs)
    assert report.graphs and all(graph.peak_bytes < 1000 for graph in report.graphs)


def test_running_statistics_are_updated_in_place(device):
    def f(x, mean, variance):
        return torch.nn.functional.batch_norm(x, mean, variance, training=True)

    statistics = torch.zeros(8, device=device), torch.ones(8, device=device)
    (graph,) = check(f, torch.randn(32, 8, device=device), *statistics).graphs
    assert "copy = true" not in graph.stages["reuse-buffers"]


@pytest.mark.usefixtures("default_products")
def test_backward_overwrites_a_saved_activation(device):
    x, w = torch.randn(32, 16, device=device), torch.randn(16, 16, device=device)
    _, backward = check(lambda x, w: (x @ w).sin().sum(), x, w, grad=True).graphs
    assert backward.buffers == 2


@pytest.mark.usefixtures("default_products")
def test_an_output_pins_no_more_than_it_needs(device):
    def f(x, w):
        return ((x @ w).tanh() @ w)[:, :12].sin() @ w[:12, :12]

    out = compile_afresh(f)(torch.randn(8, 16, device=device), torch.randn(16, 16, device=device))
    assert out.untyped_storage().nbytes() == out.nbytes


def test_overlapping_updates(device):
    def shift(x):
        x[1:] = x[:-1] + 1

    def mirror(x):
        x.copy_(x.flip(0) * 2)

    for f in (shift, mirror):
        check(f, torch.randn(1 << 24 if device == "cuda" else 20_000, device=device))


def test_assignments_that_cannot_all_be_in_place(device):
    def f(a, b, c, d):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        product = c @ c
        c.copy_(product)
        d.copy_(product.t())
        return product

    check(f, *(torch.randn(5, 5, device=device) for _ in range(3)), torch.randn(5, 12, device=device)[:, 1:11:2])


@pytest.mark.usefixtures("default_products")
def test_buffers_live_on_in_views_of_other_dtypes(device):
    def f(x, w):
        y = x @ w
        halves, pairs = y.view(torch.int16)[1:, 1:], torch.view_as_complex(y.view(-1, 2))
        z = (y.sin() @ w).half().repeat(1, 2) @ torch.ones(8, 8, dtype=torch.half, device=device)
        return z, halves + 1, torch.view_as_real(pairs * 2j) + 1

    check(f, *(torch.randint(-3, 4, (4, 4), device=device).float() for _ in range(2)), rtol=1e-2, atol=1e-2)


@pytest.mark.gpu
def test_an_update_allocates_nothing_on_a_gpu(device):
    arguments = torch.zeros(1 << 16, 256, device=device), torch.tensor([7], device=device)
    row, compiled = torch.ones(1, 256, device=device), compile_afresh(put_row)
    compiled(*arguments, row)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    compiled(*arguments, row)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


@torch.library.custom_op("braze_test::negate", mutates_args=["x"])
def negate(x: torch.Tensor) -> None:
    x.neg_()


# Each keeps a square matrix of small integers square, so that any two values combine and every result is exact.
VIEWS = [lambda x: x.t(), lambda x: x[:, :], lambda x: x.unsqueeze(0)[0]]
PARTS = [lambda x: x[1:], lambda x: x[:-1], lambda x: x.t()[1:], lambda x: x[:, :-1].t()]
FUNCTIONS = [
    lambda a, b: a + b,
    lambda a, b: (a @ b) % 7,
    lambda a, b: a.flip(0) - b,
    lambda a, b: a - b.amax(1, keepdim=True),
    lambda a, b: a.clone(),
    lambda a, b: torch.cat([a[1:], b[:1]]),
    lambda a, b: a.sort(1).values,
    lambda a, b: a.cumsum(0) % 5,
    lambda a, b: (a.to(torch.int32) * 3).float() % 11,
    lambda a, b: a.index_add(0, torch.arange(2, device=a.device), b[:2]),
]
UPDATES = [
    lambda a, b, p, q: a.add_(1),
    lambda a, b, p, q: a.copy_(b + 2),
    lambda a, b, p, q: p(a).copy_(q(b) + 1),
    lambda a, b, p, q: p(a).mul_(-1),
    lambda a, b, p, q: negate(p(a)),
    lambda a, b, p, q: a[2].copy_(b.sum(0) % 3),
    lambda a, b, p, q: a.index_put_((torch.arange(1, 3, device=a.device),), b[:2] * 2),
    lambda a, b, p, q: a.copy_((a @ b) % 3),
]


def random_program(seed, overlapping):
    draw = random.Random(seed)
    steps, count = [], 3
    for _ in range(draw.randint(4, 10)):
        table = draw.choice([VIEWS, FUNCTIONS, FUNCTIONS, UPDATES, UPDATES])
        operands = [draw.randrange(count) for _ in range(1 if table is VIEWS else 2)]
        steps.append((draw.choice(table), operands, draw.choices(PARTS, k=2) if table is UPDATES else []))
        count += table is not UPDATES
    returned = draw.sample(range(count), draw.randint(1, 3))

    def program(x, y, z):
        values = [x, y, z]
        for step, operands, parts in steps:
            result = step(*[values[at] for at in operands], *parts)
            if not parts:
                values.append(result)
        # AOTAutograd cannot rebuild a result that is a view of arguments which it has merged.
        return [values[at] * 2 if overlapping else values[at] for at in returned]

    return program


def random_arguments(seed, device, overlapping):
    pool = torch.randint(-3, 4, (116,), device=device).float()
    starts = random.Random(seed).choice([(0, 36, 72), (1, 20, 75), (0, 0, 40)])
    views = [pool[start : start + 36].view(6, 6) for start in starts]
    return views if overlapping else [view.clone() for view in views]


SEEDS = range(int(os.environ.get("BRAZE_TEST_PROGRAMS", 2)))


@pytest.mark.parametrize(
    "seed", [*SEEDS, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(len(SEEDS), 12))]
)
def test_random_programs(device, seed, monkeypatch):
    overlapping = seed % 2 == 1
    program = random_program(seed, overlapping)
    check(program, *random_arguments(seed, device, overlapping), dynamic=seed % 4 == 2)
    monkeypatch.setattr(pipeline, "HOST", (Bufferize(),))
    check(program, *random_arguments(seed, device, overlapping))


@pytest.mark.usefixtures("each_target")
@pytest.mark.parametrize("held", [None, lambda tensor: tensor, torch.Tensor.detach], ids=["no", "itself", "an alias"])
def test_a_saved_tensor_is_donated_unless_a_hook_keeps_it(held, device):
    def f(x):
        return ((x @ x).tanh() @ x).sin().sum()

    def pack(tensor):
        kept.extend([(held(tensor), tensor.clone())] if held else [])
        return tensor

    compiled, kept, x = compile_afresh(f), [], torch.randn(4, 4, device=device, requires_grad=True)
    with braze.explain() as report:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            loss = compiled(x)
        assert_same(torch.autograd.grad(loss, x), torch.autograd.grad(f(x), x), rtol=1e-4, atol=1e-4)
    assert all(torch.equal(*pair) for pair in kept)
    assert ("braze.donated" in report.graphs[1].stages["import"]) == (held is None)
