"""Who computes each matrix product, and what it is fused with."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F
from support import check, compile_afresh

import braze
from braze.frontend.autograd import shallow_products
from braze.frontend.verify import Mismatch
from braze.passes.lower.ttir import across
from braze.runtime.options import Options

BF16 = torch.bfloat16


def whole(*shapes, device, dtype=BF16):
    """Small integers, whose products have the same sums in any order."""
    return [torch.randint(-2, 3, shape, device=device).to(dtype) for shape in shapes]


def who(graph):
    return sorted(choice.split(": ")[1] for choice in graph.products)


def test_the_report_says_who_computes_each_product(device, tmp_path):
    def f(x, w, points, pairs):
        for _ in range(2):
            x = x @ w
        z = torch.view_as_complex(pairs)
        return x, points @ points.mT, torch.addbmm(points[0], points, points), z @ z

    args = whole((300, 300), (300, 300), (500, 3, 3), (4, 4, 2), device=device, dtype=torch.float32)
    report = check(f, *args)
    (graph,) = report.graphs
    assert who(graph) == ["generated", *["library"] * 4] and (graph.launches, len(graph.library_calls)) == (1, 4)
    report.save(tmp_path / "page.html")
    remarks = " ".join(re.findall("<li>.*?</li>", (tmp_path / "page.html").read_text()))
    for fact in (
        f"2 products: 300 x 300 by 300 x 300 at {__file__}:{f.__code__.co_firstlineno + 2}:",
        "product: 500 x 3 x 3 by 3 x 3 at",
        "generated: it is tiny",
        "product: aten.addbmm at",
        "library: Braze has no rule for it",
        "product: aten.mm at",
    ):
        assert str(report).count(fact) == 1 == remarks.count(fact), fact


@pytest.mark.parametrize("products", ["auto", "fused"])
def test_a_bias_that_is_not_read_need_not_be_computed(device, products):
    def f(a, b):
        scores = torch.baddbmm(a.new_empty(1, 3, 90), a[None], b[None], beta=0, alpha=0.5)
        return scores, torch.addmm(b[0].sin(), a, b, beta=0, alpha=2)

    check(f, *whole((3, 40), (40, 90), device=device), products=products)


def test_a_product_reads_what_is_stored_on_the_way_from_a_shallow_one(device):
    def f(q, k, v):
        scores = (q @ k).clamp(-2, 2)
        return sum(scores[:, at : at + 290] for at in range(7)) @ v

    (graph,) = check(f, *whole((200, 16), (16, 300), (290, 16), device=device, dtype=torch.float32)).graphs
    assert len(graph.products) == 2


def test_a_product_that_reads_two_shallow_ones_is_reported_once(device):
    args = whole((200, 16), (16, 300), (300, 16), device=device)
    (graph,) = check(lambda q, k, v: ((q @ k).sign() * (q.abs() @ k)) @ v, *args, products="fused").graphs
    assert who(graph) == ["generated"] * 3


def test_a_product_that_is_compared_with_its_own_maximum_is_computed_once(device):
    def f(a, b):
        scores = a @ b
        return (scores - scores.amax(1, keepdim=True) == 0).sum(0)

    args = whole((200, 16), (16, 300), device=device, dtype=torch.float32)
    (graph,) = check(f, *args, products="fused").graphs
    assert graph.stages["fuse-independent"].count("loop.contract") == 1


def test_a_softmax_of_large_f32_scores_meets_its_own_peak(device):
    queries, keys = (torch.randn(rows, 16, device=device) * 3e4 for rows in (100, 640))
    check(lambda q, k: (q @ k.T).softmax(1) @ k, queries, keys, products="fused")


def test_every_stage_resumes_to_the_same_choices(device):
    x, w = whole((300, 32), (32, 96), device=device)
    (graph,) = check(lambda x, w: (x @ w).relu().amax(-1, keepdim=True) + x @ w, x, w, rtol=0, atol=0).graphs
    assert (graph.launches, graph.library_calls) == (1, [])
    want = graph.executor(x, w)
    for name, stage in graph.stages.items():
        resumed = braze.Executor(stage, device)
        assert (resumed.launches, resumed.products) == (1, graph.products), name
        assert torch.equal(*resumed(x, w), *want)


def byte_weights(device):
    x, scale = whole((1, 1024), (256,), device=device)
    w = torch.randint(-8, 8, (256, 1024), device=device, dtype=torch.int8)
    return lambda x, w, scale: F.linear(x, w.to(x.dtype)) * scale, x, w, scale


def packed_weights(device):
    def f(x, packed, scale):
        w = torch.stack([packed & 15, packed >> 4], -1).view(128, 4, 128).to(x.dtype) - 8
        return F.linear(x, (w * scale).flatten(1))

    x, scale = whole((16, 512), (128, 4, 1), device=device)
    return f, x, torch.randint(256, (128, 256), device=device, dtype=torch.uint8), scale


def shared_input(device):
    args = whole((8, 256), (96, 256), (96, 256), (96,), device=device)
    return lambda x, gate, up, bias: F.linear(x, gate, bias).relu() * F.linear(x, up), *args


def tiny_matrices(device):
    args = whole((3000, 3, 3), (3000, 1, 3), device=device, dtype=torch.float32)
    return lambda m, scale: (m * scale) @ (m * scale).mT, *args


def nearest(device):
    return lambda x, codes, norms: (norms - 2 * x @ codes.T).amin(1), *whole(
        (500, 32), (200, 32), (200,), device=device
    )


def narrow_layers(device):
    args = whole((1000, 32), (64, 32), (16, 64), device=device)
    return lambda x, first, second: F.linear(F.linear(x, first).relu(), second).abs(), *args


def attention(device):
    q, k, v = whole(*[(2, 200, 32)] * 3, device=device)
    return lambda q, k, v: (q @ k.mT * 0.125).softmax(-1) @ v, q, k, v


@pytest.mark.parametrize(
    "make", [byte_weights, packed_weights, shared_input, tiny_matrices, nearest, narrow_layers, attention]
)
def test_only_the_result_is_stored(make, device):
    tolerance = 0.02 if make is attention else 0
    (graph,) = check(*make(device), products="fused", rtol=tolerance, atol=tolerance).graphs
    assert (graph.launches, graph.library_calls, graph.buffers) == (1, [], 1)
    assert set(who(graph)) == {"generated"}


def without_itself(a, b):
    return (a @ b.T).fill_diagonal_(-9).float().logsumexp(1)


def after_a_positive(a, b):
    return torch.cat([(a * b).sum(1, keepdim=True), a @ b.T], 1).float().log_softmax(1)[:, 0] * 2


def below_the_diagonal(a, b):
    scores = (a @ b.T).float()
    return (scores - scores.diag()[:, None]).sigmoid().sum(1)


@pytest.mark.sweep
@pytest.mark.parametrize("loss", [without_itself, after_a_positive, below_the_diagonal])
def test_a_diagonal_or_one_more_column_stores_no_scores(loss, device):
    args = [x / 4 for x in whole((384, 16), (384, 16), device=device)]
    report = check(loss, *args, grad=True, products="fused", rtol=0.02, atol=0.1)
    assert all(not graph.library_calls and graph.peak_bytes < 384 * 384 for graph in report.graphs)


@pytest.mark.parametrize(
    ("shapes", "products"), [(((300, 400), (400, 300)), "auto"), (((500, 3, 3), (500, 3, 3)), "library")]
)
def test_the_library_keeps_large_products_and_those_it_is_asked_to(shapes, products, device):
    (graph,) = check(lambda a, b: a.abs() @ b, *whole(*shapes, device=device), products=products).graphs
    assert (graph.launches, len(graph.library_calls), graph.buffers, who(graph)) == (1, 1, 2, ["library"])


@pytest.mark.parametrize("weights", [lambda s, bias: (s + bias).sigmoid(), lambda s, _: s.softmax(-1)])
def test_products_round_a_saved_result_stay_with_the_library(weights, device, monkeypatch):
    monkeypatch.setattr(shallow_products, "LEAST_CALLED_BYTES", 0)
    args = [x.requires_grad_() for x in whole(*[(2, 128, 8)] * 3, (128, 128), device=device, dtype=torch.float32)]
    with braze.explain() as report:
        compile_afresh(lambda q, k, v, bias: weights(q @ k.mT, bias) @ v, products="auto")(*args).sum().backward()
    assert [who(graph) for graph in report.graphs] == [["library"] * 2, ["library"] * 4]


def test_tiles_are_loaded_ahead_and_multiplied_on_tensor_cores(device):
    args = whole((128, 1024), (1024, 128), device=device)
    (graph,) = check(torch.mm, *args, products="fused", **{"simulate": "sm_90"} if device == "cpu" else {}).graphs
    ptx = graph.kernels[0].ptx
    assert "cp.async" in ptx and ("wgmma.mma_async" if ".target sm_90" in ptx else "mma") in ptx


TF32 = """
!t = tensor<64x64xf32>
func.func @main(%a: !t, %b: !t) -> !t {
  %c = "braze.contract"(%a, %b) {tf32} : (!t, !t) -> !t
  return %c : !t
}
"""


@pytest.mark.parametrize(("arch", "rounded"), [("sm_90", 1 + 2**-10), ("sm_75", 1 + 3 * 2**-12)])
def test_tf32_rounds_operands_where_the_gpu_has_it(arch, rounded):
    executor = braze.Executor(TF32, "cpu", Options(simulate=arch, products="fused"))
    (got,) = executor(torch.full((64, 64), 1 + 3 * 2**-12), torch.eye(64))
    assert got.unique().tolist() == [rounded]


@pytest.mark.gpu
def test_float32_follows_torchs_precision_from_call_to_call(device, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "allow_tf32", matmul.allow_tf32))
    compiled = compile_afresh(torch.mm, products="fused")
    a, b = torch.full((64, 64), 1 + 3 * 2**-12, device=device), torch.eye(64, device=device)
    for allowed, want in ((False, 1 + 3 * 2**-12), (True, 1 + 2**-10), (False, 1 + 3 * 2**-12)):
        matmul.allow_tf32 = allowed
        assert compiled(a, b).unique().tolist() == [want]


def test_verify_checks_generated_products(device, monkeypatch):
    f, *args = attention(device)
    compile_afresh(f, verify=True, products="fused")(*args)
    contract = across.contract
    monkeypatch.setattr(across, "contract", lambda *args: contract(*args[:3], contract(*args), *args[4:]))
    with pytest.raises(Mismatch, match=r"differs from eager at aten\.mm"):
        compile_afresh(torch.mm, verify=True, products="fused")(*whole((64, 64), (64, 64), device=device))
