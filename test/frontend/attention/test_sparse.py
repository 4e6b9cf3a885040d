"""Masks with gaps: their hidden blocks are skipped wherever they lie, and a `BlockMask`'s lists say which those are."""

import math

import pytest
import torch
import torch.nn.functional as F
from attending import BF16, near_float64, qkv
from support import check, compile_afresh
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from braze.tools.fuzz.torch_adapter import flex_gradients_on_a_cpu

sweep = pytest.mark.sweep
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def masked(q, k, v, shown):
    return (q @ k.mT / 4).masked_fill(~shown, -math.inf).softmax(-1) @ v


def first_keys_and_window(q, k, v):
    i, j = torch.arange(q.shape[2], device=q.device)[:, None], torch.arange(k.shape[2], device=q.device)
    return masked(q, k, v, (j <= i) & ((j < 4) | ((i - j).abs() < 140)))


def with_gaps(device, rows, columns):
    """Every third block of keys is hidden from all queries, and the others are full, partial or hidden."""
    kinds = torch.randint(3, (rows // 64 + 1, columns // 64 + 1), device=device)
    kinds[:, 0], kinds[:, 1::3] = 2, 0
    kinds = kinds.repeat_interleave(64, 0).repeat_interleave(64, 1)[:rows, :columns]
    return kinds + torch.randint(2, kinds.shape, device=device) >= 2


@pytest.mark.parametrize(
    ("rows", "columns", "width"),
    [
        (70, 200, 16),
        pytest.param(20, 4300, 16, id="two words", marks=sweep),
        pytest.param(70, 2200, 256, id="tiles of half a block", marks=sweep),
        pytest.param(4500, 9000, 128, marks=pytest.mark.gpu),
    ],
)
def test_values_in_a_gap_are_never_read(rows, columns, width, device):
    (q, *_), (_, k, v) = qkv(device, length=rows, width=width), qkv(device, length=columns, width=width)
    shown = with_gaps(device, rows, columns)
    spoilt = torch.where(torch.arange(columns, device=device)[:, None] // 64 % 3 == 1, math.nan, v)
    exact = masked(q.double(), k.double(), v.double(), shown)
    ours = compile_afresh(masked)(q, k, spoilt, shown)
    assert (ours - exact).norm() <= 2 * (masked(q, k, v, shown) - exact).norm()


@sweep
@pytest.mark.parametrize("length", [450, 512, pytest.param(5000, marks=pytest.mark.gpu)])
def test_the_gradients_under_first_keys_and_a_window(length, device):
    near_float64(first_keys_and_window, *qkv(device, length=length))


@sweep
def test_the_gradients_under_a_stored_mask_with_an_empty_row(device):
    shown = with_gaps(device, 300, 330)
    (q, *_), (_, k, v) = qkv(device, length=300), qkv(device, length=330)
    near_float64(masked, q, k, v, shown)
    shown[77] = False
    near_float64(masked, q, k, v, shown, trains=False)


@sweep
def test_rows_that_show_only_distant_keys_are_computed(device):
    def f(q, k, v):
        at = torch.arange(q.shape[2], device=q.device)
        return masked(q, k, v, ((at[:, None] - at).abs() == 150) | (at[:, None] + at == 5))

    near_float64(f, *qkv(device, length=320))


@sweep
def test_differences_that_wrap_are_judged_as_eager_computes_them(device):
    def f(q, k, v, ids):
        return (q @ k.mT).masked_fill(ids[:, None] - ids > 1, -math.inf).sigmoid() @ v

    ids = torch.tensor([2**63 - 1, -(2**63), 0, 2**62], device=device).repeat_interleave(64)
    near_float64(f, *qkv(device, length=256), ids, trains=False)


@pytest.mark.parametrize(
    ("rows", "block", "dtype"),
    [
        (200, 128, BF16),
        pytest.param(1, 64, BF16, marks=sweep),
        pytest.param(250, (64, 128), BF16, marks=sweep),
        pytest.param(200, 32, BF16, marks=sweep),
        pytest.param(200, 64, torch.float32, marks=sweep),
    ],
)
def test_lists_decide_which_blocks_are_seen_and_which_are_masked(rows, block, dtype, device):
    columns, (height, width) = 380, (block, block) if isinstance(block, int) else block
    order = torch.rand(1, 4, -(-rows // height), -(-columns // width), device=device).argsort(-1).int()
    counts = torch.randint(1, order.shape[-1], order.shape[:-1], device=device, dtype=torch.int32)
    lists = counts, order, torch.ones_like(counts), order.flip(-1)
    mask = BlockMask.from_kv_blocks(*lists, block, lambda b, h, i, j: (i * j) % 3 == 0, (rows, columns))
    i, j = torch.arange(rows, device=device)[:, None], torch.arange(columns, device=device)
    rank = order.argsort(-1)[..., i // height, j // width]
    shown = (rank == order.shape[-1] - 1) | ((rank < counts[..., i // height]) & ((i * j) % 3 == 0))

    def f(q, k, v):
        if torch.compiler.is_compiling():
            return flex_attention(q, k, v, block_mask=mask, scale=1 / 4, enable_gqa=True)
        return masked(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), shown)

    (q, *_), (_, k, v) = qkv(device, 4, rows, dtype=dtype), qkv(device, 2, columns, dtype=dtype)
    with flex_gradients_on_a_cpu():
        graphs = near_float64(f, q, k, v, trains=rows > 1 and block != 128, products="fused")
    assert not any(graph.fallbacks or graph.library_calls for graph in graphs)


@sweep
def test_both_passes_read_the_lists_or_neither_does(device):
    """The gradient of this `score_mod` cannot be traced. Each row's weights add up to 1 either way."""
    columns = torch.tensor([[[[0, 1], [1, 0]]]], dtype=torch.int32, device=device)
    mask = BlockMask.from_kv_blocks(torch.ones_like(columns[..., 0]), columns, BLOCK_SIZE=16)
    q, k, v = (torch.randn(1, 2, 32, 16, device=device, requires_grad=True) for _ in range(3))
    with flex_gradients_on_a_cpu():
        run = compile_afresh(lambda *qkv: flex_attention(*qkv, lambda s, *_: F.mish(s), mask))
        (gradient,) = torch.autograd.grad(run(q, k, v).sum(), v)
    assert gradient.mean().item() == pytest.approx(1, abs=1e-3)


@sweep
@pytest.mark.parametrize(("batches", "heads"), [(4, 1), (1, 2)])
def test_a_mask_for_other_batches_or_heads_still_fuses(device, batches, heads):
    mask = create_block_mask(lambda b, h, i, j: i >= j, batches, heads, 200, 200, device)
    q, k, v = (torch.randn(2, 4, 200, 16, device=device) for _ in range(3))
    report = check(lambda *qkv: flex_attention(*qkv, block_mask=mask), q, k, v, products="fused", rtol=1e-4, atol=1e-4)
    assert not report.graphs[0].fallbacks
