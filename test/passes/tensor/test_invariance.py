"""With `batch_invariant`, a row has the same bits whatever is beside it."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, check, compile_afresh

import braze


def block(x, gain, up, down, head):
    h = F.rms_norm(x, x.shape[-1:], gain)
    gate, value = F.linear(h, up).chunk(2, -1)
    x = x + F.linear(F.silu(gate) * value, down)
    logits = F.layer_norm(x, x.shape[-1:]) @ head
    return logits, logits.softmax(-1, torch.promote_types(x.dtype, torch.float32)).cumsum(-1), x @ gain


def _alike_at(sizes, dtype, device, width, **options):
    shapes = (width,), (4 * width, width), (width, 2 * width), (width, 333)
    weights = [(torch.randn(shape, device=device) / width**0.5).to(dtype) for shape in shapes]
    x, found = torch.randn(max(sizes), width, device=device).to(dtype), []
    for size in sizes:
        # The same row, at the end of each batch.
        batch = x[-size:].clone()
        if size == 3:
            torch._dynamo.mark_dynamic(batch, 0)
        compiled = compile_afresh(block, batch_invariant=True, strict=True, dynamic=None, **options)
        found.append([result[-1] for result in compiled(batch, *weights)])
    tolerance = 30 * torch.finfo(dtype).eps
    assert_same(found[0], [result[-1] for result in block(x, *weights)], rtol=tolerance, atol=tolerance)
    assert all(torch.equal(a, b) for results in found[1:] for a, b in zip(found[0], results, strict=True))


def test_a_row_has_the_same_bits_alone_and_among_others(device):
    _alike_at((1, 19), torch.float32, device, 72, simulate=None)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_at_every_size_and_type(device, dtype):
    _alike_at((1, 3, 16, 200), dtype, device, 2080 if device == "cuda" else 200, simulate=None)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_under_a_gpus_plans(device, dtype):
    _alike_at((1, 3, 16, 200), dtype, device, 136, simulate="sm_90" if device == "cpu" else None)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_sequence_has_the_same_logits_in_any_batch(device, dtype):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=500, **sizes)
    model = transformers.LlamaForCausalLM(config).to(device, dtype).requires_grad_(False)
    tokens, past = torch.randint(500, (200, 1), device=device), torch.randn(2, 200, 2, 90, 64, device=device).to(dtype)

    def logits(size, run):
        cache = transformers.StaticCache(config, max_cache_len=100)
        cache.update(*past[:, -size:], 0)
        return run(tokens[-size:].clone(), None, None, cache).logits[-1]

    options = {"batch_invariant": True, "strict": True, "simulate": None}
    first, *others = (logits(size, compile_afresh(model, **options)) for size in (1, 3, 16, 200))
    assert_same(first, logits(1, model), atol=2e-2 if dtype is torch.bfloat16 else 1e-5)
    assert all(torch.equal(first, other) for other in others)


def test_a_single_row_and_a_single_number_go_through_tensor_cores(device):
    x, w = (torch.randint(-2, 3, shape, device=device).bfloat16() for shape in [(40,), (50, 40)])
    (graph,) = check(lambda x, w: (w @ x + 1, w[0] @ x), x, w, batch_invariant=True).graphs
    assert sum(kernel.ttir.count("tt.dot") for kernel in graph.kernels) == 2


@pytest.mark.sweep
def test_deep_products_of_every_rank_are_cut_into_parts(device):
    def f(x, w, bias):
        scaled = torch.addmm(bias, x[0], w[0], beta=2, alpha=0.5)
        return scaled, torch.addmm(bias, x[1], w[1], beta=0), x @ w, x[0] @ x[1, 0], x[0, 0] @ x[0, 1]

    args = (torch.randint(-1, 2, shape, device=device).half() for shape in [(2, 3, 4160), (2, 4160, 5), (5,)])
    (graph,) = check(f, *args, batch_invariant=True).graphs
    assert len(graph.products) == 5 and all(" x 1040 by 1040 x " in product for product in graph.products)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sums_are_exact_in_any_order_and_keep_infinities(device, dtype):
    x = torch.randn(8, 300, device=device, dtype=dtype) * torch.logspace(-4, 4, 300, device=device, dtype=dtype)
    x[1, 7], x[2, 8], x[3, 9], x[3, 10], x[4] = math.inf, math.nan, math.inf, -math.inf, 0
    x[5] *= torch.finfo(dtype).tiny * 1e8
    x[6] *= torch.finfo(dtype).max / 1e16
    total = compile_afresh(lambda x: x.sum(-1), batch_invariant=True)
    exact = [math.fsum(row) if at != 3 else math.nan for at, row in enumerate(x.tolist())]
    assert_same(total(x).cpu(), torch.tensor(exact, dtype=dtype), rtol=2 * torch.finfo(dtype).eps)
    assert_same(total(x[:, torch.randperm(300)]), total(x), rtol=0.0)


def test_a_slice_of_one_sequence_rounds_as_the_strided_slices_of_several_do(device):
    def f(h, w, bias, v):
        return F.linear(h[:, -1:], w.T, bias), (h[:, :20] @ w * 0.37).relu() @ v

    h, *weights = (torch.randn(shape, device=device).bfloat16() for shape in [(3, 24, 32), (32, 40), (40,), (40, 16)])
    alone, among = (compile_afresh(f, batch_invariant=True, simulate=None)(x, *weights) for x in (h[2:].clone(), h))
    assert all(torch.equal(one[0], several[2]) for one, several in zip(alone, among, strict=True))


def test_a_large_term_leaves_the_running_sums_before_it_alone(device):
    x = torch.tensor([[1, 2, -1e30, 0], [1e-30, 1, math.inf, 1]], device=device)
    check(lambda x: x.cumsum(-1), x, batch_invariant=True, rtol=0.0)


def test_a_wide_product_is_not_cut_into_chunks(device):
    def f(x, w, labels):
        return F.cross_entropy(x @ w, labels, reduction="none")

    args = torch.randn(8, 300, device=device), torch.randn(300, 600, device=device), torch.arange(8, device=device)
    (graph,) = check(f, *args, batch_invariant=True, products="fused", simulate=None, rtol=1e-4, atol=1e-3).graphs
    assert graph.not_invariant == []


def test_what_cannot_be_promised_is_named_and_refused_when_strict(device):
    def f(x, kernel):
        spectrum = torch.fft.fft(torch.view_as_complex(kernel))
        return F.conv1d(x, kernel).prod(-1).sort().values, spectrum, torch.randperm(2, device=device)

    args = torch.randn(2, 3, 8, device=device), torch.randn(4, 3, 2, device=device)
    with braze.explain() as report:
        compile_afresh(f, batch_invariant=True)(*args)
    names = [doubt.split(" at ")[0] for doubt in report.graphs[0].not_invariant]
    ops = "_fft_c2c.default convolution.default prod.dim_int randperm.default"
    assert names == [f"aten.{op}" for op in ops.split()]
    assert str(report).count("not batch-invariant: ") == len(names)
    with pytest.raises(Exception, match=r"may depend on the batch:\s+aten.convolution"):
        compile_afresh(F.conv1d, batch_invariant=True, strict=True)(*args)
