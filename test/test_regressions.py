"""Programs that once went wrong, most of them shrunk by `braze fuzz`."""

import re

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, check, compile_afresh
from torch import nn

import braze
from braze.dialects.mlir import text
from braze.passes.lower.llvm import LowerToLLVM
from braze.passes.variants import Constraints, Variants


@pytest.fixture
def force(monkeypatch):
    choose = Variants.choose

    def force(**wishes):
        forced = Constraints(**wishes)
        monkeypatch.setattr(Variants, "choose", lambda self, sizes, off, _=None: choose(self, sizes, off, forced))

    return force


def test_an_update_does_not_reach_a_reduction_that_a_loop_repeats(force, device):
    def f(x, y, w):
        x.copy_(x - x.amax(0, keepdim=True) - x.amax(1, keepdim=True))
        y.copy_(y - y.amax(0, keepdim=True) - w.amax(1, keepdim=True))

    force(strategy="loop")
    check(f, *(torch.randn(40, 50, device=device) for _ in range(3)))


def test_deviations_are_not_taken_about_an_outlier(force, device):
    def f(x):
        return (x - x.amin(1, keepdim=True)).sum(1)

    x = torch.rand(2, 3000, device=device) * 30
    x[:, 5] = 1e7
    force(strategy="loop")
    check(f, x, rtol=2e-5)


def test_halves_of_a_symbolic_size(device):
    def f(x):
        return torch.cat(x.chunk(2)[::-1])

    check(f, torch.randn(64, device=device), then=[(torch.randn(257, device=device),)], dynamic=True)


def test_a_copy_with_two_empty_axes(device):
    def f(x, y):
        x.index_copy_(2, torch.zeros(1, dtype=torch.int64, device=device), y)

    check(f, *(torch.ones(0, 3, 1, 0, device=device) for _ in range(2)))


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_an_empty_split_axis_leaves_a_program_for_other_stores(force, device):
    def f(x, w):
        total = w.sum()
        return x[x[:, 0] > 100] * total, total

    force(strategy="split")
    check(f, torch.randn(8, 1024, device=device), torch.randn(30, device=device))


def test_gradients_see_inputs_as_they_were_before_an_update(device):
    def f(w, scales, counts, x):
        y = (w + 1) * (scales + 1) * counts.t()[1:].sin() + (x + 1).sin()
        counts.add_(5)
        x.mul_(2)
        with torch.no_grad():
            w.add_(5)
        return y * y

    def gradient(f):
        torch.manual_seed(0)
        w, x = (torch.randn(4, 3, device=device, requires_grad=True) for _ in range(2))
        result = f(w, torch.randn(3, device=device), torch.randn(3, 5, device=device), x * 1)
        return torch.autograd.grad(result.sum(), [w, x])

    assert_same(gradient(compile_afresh(f)), gradient(f))


def test_an_empty_slice_beside_symbolic_rows(device):
    def f(x):
        return x[2:].sum(0) + x[0]

    check(f, torch.randn(2, 7, device=device), dynamic=True)


def test_a_full_tensor_is_not_a_python_number(device):
    def f(x):
        return x.pow(torch.full_like(x, 0.5)), x.half() / torch.full_like(x.half(), 2**-26)

    check(f, torch.tensor([-torch.inf, 0, 1e-4], device=device))


def test_a_kept_row_is_filled_before_a_hoisted_sweep_reads_it(device):
    def f(x, y, values):
        weights = (-(x[:, None] - y).square().sum(-1)).softmax(1)
        return (weights[..., None] * values).sum(1)

    check(f, *(torch.randn(shape, device=device) for shape in ((2, 4), (33, 4), (33, 5))), dynamic=True)


def test_a_compared_sum_rounds_its_products_alike_in_both_graphs(device):
    def f(x, y):
        products = x[:, None] * y
        return products.sum(-1).amax(1), products

    check(f, torch.randn(30, 3, device=device), torch.randn(40, 3, device=device), grad=True, rtol=1e-4, atol=1e-4)


def test_a_size_that_a_guard_fixes_at_one_broadcasts(device):
    def f(x):
        pieces = x.chunk(4)
        return pieces[-1] - x, pieces[-1].expand_as(x) * 2, torch.cat(pieces[::-1]), pieces[-1].squeeze(0) + 1

    check(f, torch.randn(4, 9, device=device), then=[(torch.randn(4, 11, device=device),)], dynamic=True)


def test_a_stride_that_is_traced_as_a_product_of_three_sizes():
    def f(x, keep, overlapping):
        x[..., 2].zero_()
        kept = x[..., keep > 0]
        x.index_copy_(3, torch.zeros(1, dtype=torch.int64), overlapping.clone())
        return kept.copy_(kept.softmax(0))

    memory = torch.randn(4096)
    x = memory.as_strided((32, 1, 1, 1, 64), (128, 4096, 2, 2, 2))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        args = x, torch.randn(64), memory.as_strided((32, 1, 1, 1, 64), (1, 1, 1, 1, 32))
        check(f, *args, dynamic=True, simulate=None)


def reflections(x):
    for _ in range(6):
        x = F.pad(x, (1, 1), mode="reflect") * 2
    return x


def shuffles(x):
    for _ in range(12):
        x = x.reshape(16, -1).t().reshape(x.shape).roll(1)
    return x + 1


def slopes(x):
    y = x - x.mean(-1, keepdim=True)
    for _ in range(24):
        y = y + 0.125 * y
    return (y * y).sum(-1)


def doubled_terms(x):
    y = (x - x.amax(-1, keepdim=True)).exp()
    for _ in range(20):
        y = y + y
    return y.sum(-1)


def shared_column_values(x):
    w = x[0].sigmoid()
    for _ in range(24):
        w = w * w - w
    return x * w


def deep_column_values(x):
    w = x[0].bfloat16()
    for _ in range(120):
        w = w.neg()
    return x.bfloat16() * w


@pytest.mark.parametrize("f", [reflections, shuffles, slopes, doubled_terms, shared_column_values, deep_column_values])
def test_code_grows_with_the_program_and_not_exponentially(f, force, device):
    force(strategy="loop" if f in (slopes, doubled_terms) else None)
    (graph,) = check(f, torch.randn(4, 60, device=device), strict=True, rtol=1e-4, atol=1e-5).graphs
    assert sum(kernel.ttir.count("\n") for kernel in graph.kernels) < 4000


def test_pieces_that_overlap_are_written_in_order(device):
    whole, one = "tensor<3x4xf32>", "tensor<1x1xf32>"
    starts = [[0, 2], [1, 0], [2, 1], [0, 2], [1, 3]]
    lines = [f"func.func @main({', '.join(f'%p{at}: {one}' for at in range(5))}) -> {whole} {{"]
    lines.append(f'%t0 = "braze.empty"() : () -> {whole}')
    for at, start in enumerate(starts):
        lines.append(f'%t{at + 1} = "braze.insert"(%t{at}, %p{at}) {{starts = {start}}} : ({whole}, {one}) -> {whole}')
    executor = braze.Executor("\n".join([*lines, f"return %t5 : {whole} }}"]), device)
    (result,) = executor(*(torch.full((1, 1), float(at), device=device) for at in range(5)))
    assert [result[tuple(start)].item() for start in starts] == [3, 1, 2, 3, 4]


def test_lowering_for_a_cpu_is_the_same_from_text():
    def f(x, keep):
        y = torch.where(keep > 0, x, -1.5)
        y[:4] = -2
        return y.argmin(-1)

    stages = check(f, torch.randn(3, 8), torch.randn(1, 8), simulate=None).graphs[0].stages
    LowerToLLVM().run(module := text.parse(stages["schedule"]))
    assert text.format(module) == stages["lower-to-llvm"]


def test_a_size_from_data_whose_bound_passes_64_bits(device):
    def f(x):
        places = x.nonzero()
        return places.masked_select(places > 0) + 1

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(f, torch.randn(2, 3, 4, device=device), dynamic=True)


def test_a_softmax_of_no_integers(device):
    x = torch.zeros(3, 0, dtype=torch.int64, device=device)
    check(lambda x: x.softmax(-1) + 1, x)
    check(lambda x, w: (x.softmax(-1) * w).sum(-1), x, x.float(), grad=True)


def test_an_update_of_an_empty_input_with_no_stride(device):
    check(lambda x: x.add_(1) * 2, torch.ones(1, device=device).expand(0))
    check(
        lambda x, at: x.scatter_(0, at, 1).sum(),
        torch.ones(1, device=device).expand(0),
        torch.zeros(0, device=device).long(),
    )


def test_a_scan_beside_a_deeper_store_carries_its_total(device):
    def f(x, w, keep):
        best = w == w.amax(1, keepdim=True)
        alive = (best.unsqueeze(-2) * keep).amax(-1).cumprod(0)
        return (x.softmax(-1)[..., None] * w).sum(-2), best, alive, keep.cummin(1)[0]

    w, keep = torch.eye(2, 4, device=device), torch.tensor([[False, True, True, True]], device=device)
    check(f, torch.randn(2, 2, 2, device=device), w, keep)


def test_a_sum_that_waits_for_a_split_one_keeps_its_own_count(force, device):
    force(strategy="split")
    x, w = torch.randn(3, 3, device=device), torch.randn(1, device=device)
    check(
        lambda x, w: (x.sum(0).log_softmax(0) * w).sum(0),
        x,
        w,
        then=[(x.repeat(50, 9), w)],
        dynamic=True,
        atol=1e-3,
        rtol=1e-4,
    )


@pytest.mark.parametrize("f", [F.hardsigmoid, F.hardswish])
def test_the_sixth_of_hard_activations_in_f64(f, device):
    check(f, torch.randn(9, dtype=torch.float64, device=device), grad=True, rtol=1e-14, atol=0)


def test_narrow_scatter_sums_stall_only_where_eagers_do(device):
    def f(x, rows, ones):
        spread = rows[:, None].expand_as(ones)
        scattered = x.scatter_add(0, spread, ones), x.scatter_reduce(0, spread, ones, "sum", include_self=False)
        return *scattered, x.index_add(0, rows, ones), x.index_put((rows,), ones, accumulate=True)

    ones = torch.ones(400, 3, dtype=torch.bfloat16, device=device)
    check(f, ones[:2] * 0, torch.zeros(400, dtype=torch.int64, device=device), ones, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (lambda x: x.repeat_interleave(2, 1).cumsum(0), [(3, 1)]),
        (lambda x, w: (x.argmin(-1).cumsum(0)[:, None] * w.t()).sum(0), [(9, 2), (9, 9)]),
        (lambda x, w: x.sum(-1).cumsum(-1)[..., None] + w, [(5, 70, 4), (8,)]),
    ],
)
def test_a_scan_beside_other_lanes(f, shapes, device):
    """Triton 3.6 scanned across the wrong threads where it had laid some along an axis of size 1."""
    (graph,) = check(f, *(torch.randn(shape, device=device) for shape in shapes), rtol=1e-4, atol=1e-4).graphs
    scans = [scan for kernel in graph.kernels for scan in re.findall(r'(?s)"tt.scan".*?-> tensor<(\w+)>', kernel.ttir)]
    assert scans and not any("1" in scan.split("x") for scan in scans)


@pytest.mark.parametrize("make", [lambda: nn.BatchNorm2d(4), lambda: nn.GroupNorm(2, 4), lambda: nn.LayerNorm(16)])
def test_a_cpu_norm_with_f32_parameters_keeps_its_statistics_in_f32(make):
    torch.manual_seed(0)
    norm, x, grad = make(), (torch.randn(8, 4, 16, 16) + 50.1).bfloat16(), (torch.randn(8, 4, 16, 16) + 1).bfloat16()
    want = torch.autograd.grad(norm(x.float()), norm.parameters(), grad.float())
    y = compile_afresh(norm, strict=True, verify=True)(x)
    assert y.dtype == x.dtype
    assert_same(torch.autograd.grad(y, norm.parameters(), grad), want, rtol=1e-4, atol=2e-2)


@pytest.mark.gpu
def test_a_gpu_batch_norm_with_f32_parameters_keeps_its_statistics_in_f32():
    norm, grad = nn.BatchNorm2d(4).cuda(), (torch.randn(8, 4, 16, 16, device="cuda") + 1).bfloat16()
    x = (torch.randn(8, 4, 16, 16, device="cuda") + 50.1).bfloat16()
    want = torch.autograd.grad(norm(x.float()), norm.parameters(), grad.float())
    assert_same(torch.autograd.grad(compile_afresh(norm)(x), norm.parameters(), grad), want, rtol=1e-4, atol=2e-2)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_the_gradient_of_cumprod_does_not_grow_with_its_length(dynamic, device):
    x = torch.rand(4, 300, device=device) * 0.2 + 0.9
    x[1, 0] = x[2, 7] = x[2, 200] = x[3, -1] = 0
    report = check(lambda x: x.cumprod(1), x, grad=True, dynamic=dynamic, strict=True, rtol=1e-4, atol=1e-4)
    assert report.graphs[1].launches <= 3


def test_the_gradient_of_cumprod_of_few_or_complex_numbers(device):
    shapes = [((), torch.float32), ((0, 2), torch.float32), ((1, 2), torch.float32), ((5, 2), torch.complex64)]
    inputs = [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape, dtype in shapes]

    def f(*inputs):
        return sum(x.cumprod(0).abs().sum() for x in inputs)

    assert_same(*(torch.autograd.grad(g(*inputs), inputs) for g in (compile_afresh(f), f)))


@pytest.mark.usefixtures("each_target")
def test_a_jagged_nested_tensor(device):
    def f(x):
        return (x.sin() * 2).values()

    rows = [torch.randn(length, 4, device=device) for length in (2, 3)]
    x = torch.nested.nested_tensor(rows, layout=torch.jagged, requires_grad=True)
    got, want = compile_afresh(f)(x), f(x)
    assert_same(got, want)
    assert_same(*(torch.autograd.grad(y.sum(), x)[0].values() for y in (got, want)))


SCAN_BESIDE_AN_ORDERED_SUM = """
func.func @main(%x: tensor<ROWSx8xf32>) -> (tensor<ROWSx8xf32>, tensor<8xf32>) {
  %0:2 = call @both(%x) : (tensor<ROWSx8xf32>) -> (tensor<ROWSx8xf32>, tensor<8xf32>)
  return %0#0, %0#1 : tensor<ROWSx8xf32>, tensor<8xf32>
}
func.func private @both(%x: tensor<ROWSx8xf32>) -> (tensor<ROWSx8xf32>, tensor<8xf32>)
    attributes {loop.axes = {i0 = 8, i1 = ROWS}} {
  %scans = "loop.output"() : () -> tensor<ROWSx8xf32>
  %sums = "loop.output"() : () -> tensor<8xf32>
  %0 = "loop.load"(%x) {index = "i0 + 8*i1"} : (tensor<ROWSx8xf32>) -> f32
  %1 = "loop.scan"(%0) {axes = ["i1"], kind = "sum"} : (f32) -> f32
  "loop.store"(%scans, %1) {index = "i0 + 8*i1"} : (tensor<ROWSx8xf32>, f32) -> ()
  %2 = "loop.reduce"(%0) {axes = ["i1"], kind = "sum", ordered = true} : (f32) -> f32
  "loop.store"(%sums, %2) {index = "i0"} : (tensor<8xf32>, f32) -> ()
  return %scans, %sums : tensor<ROWSx8xf32>, tensor<8xf32>
}"""


@pytest.mark.usefixtures("each_target")
@pytest.mark.parametrize("rows", [12, 40])
def test_a_scan_along_the_axis_of_an_ordered_sum(rows, device):
    """Such a sum takes its elements in copies of the code, and the scan began anew in each."""
    x = torch.randn(rows, 8, device=device)
    executor = braze.Executor(SCAN_BESIDE_AN_ORDERED_SUM.replace("ROWS", str(rows)), device)
    assert_same(executor(x), [x.cumsum(0), x.sum(0)], rtol=1e-5, atol=1e-5)


def test_a_split_product_whose_programs_each_take_several_blocks_of_rows(device, force):
    """The last program to arrive was given the merging of them all, and scheduling raised an error."""

    def f(x, y, weight, bias):
        hidden = x @ (y.mT @ y)
        return hidden, F.linear(hidden, weight, bias)

    force(strategy="split", shrink=2)
    args = [torch.randn(shape, device=device).half() / 8 for shape in ((16, 256), (4, 256), (19, 256), (19,))]
    check(f, *args, products="fused", rtol=1e-2, atol=1e-2)


def test_pairwise_work_has_few_copies_of_a_sine(device):
    """Each copy is eight sines for a thread. With 512 of those, Triton took minutes."""
    x, w = torch.randn(2000, 16, device=device), torch.randn(16, device=device)
    (graph,) = check(lambda x, w: (x[..., None] * w).sin().sum(-2), x, w, rtol=1e-4, atol=1e-4).graphs
    assert sum(kernel.ttir.count("__nv_sinf") for kernel in graph.kernels) <= 8


@pytest.mark.usefixtures("each_target")
def test_row_and_column_sums_that_need_each_other(device):
    """Both row sums shared one loop and both column sums another, so that each loop waited for the other."""

    def f(x):
        rows, columns = x.sum(1, keepdim=True), x.sum(0, keepdim=True)
        return x + (x * columns).sum(1, keepdim=True) + (x * rows).sum(0, keepdim=True)

    x = torch.randn(40, 40, device=device)
    (graph,) = check(f, x, rtol=1e-4, atol=1e-3).graphs
    executor = braze.Executor(graph.stages["import"], device)
    assert_same(executor(x, constraints=Constraints(strategy="loop"))[0], f(x), rtol=1e-4, atol=1e-3)
