"""Programs near to plain attention, for which one of its shortcuts does not hold."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import compile_afresh

BF16 = torch.bfloat16
LOWEST = torch.finfo(BF16).min

pytestmark = pytest.mark.sweep


def qkv(device, length, dtype=BF16):
    return torch.randn(3, 1, 2, length, 16, device=device, dtype=dtype).unbind()


def future(device, length):
    return torch.ones(length, length, device=device, dtype=torch.bool).triu(1)


def as_in_float64(f, *args):
    want = f(*(x.double() if x.is_floating_point() else x for x in args))
    torch.testing.assert_close(compile_afresh(f)(*args), want, atol=0.03, rtol=0.02, check_dtype=False)


@pytest.mark.parametrize(("length", "dtype"), [(200, BF16), (190, torch.float16)], ids=str)
def test_powers_that_are_masked_and_then_normalised(length, dtype, device):
    """Their sum has a loop of its own, and they may all lie far below the row's maximum."""

    def f(q, k, v, hidden):
        scores = q @ k.mT * 2
        powers = (scores - scores.amax(-1, keepdim=True)).exp() * ~hidden
        return powers / powers.sum(-1, keepdim=True) @ v

    as_in_float64(f, *qkv(device, length, dtype), future(device, length))


def test_a_fill_after_the_softmax_clears_the_rows_that_show_nothing(device):
    def f(q, k, v, hidden):
        return (q @ k.mT / 4).masked_fill(hidden, -math.inf).softmax(-1).masked_fill(hidden, 0) @ v

    as_in_float64(f, *qkv(device, 190), future(device, 190) | (torch.arange(190, device=device) < 70))


@pytest.mark.parametrize(
    "both",
    [lambda s, v: (s.sigmoid() @ v, s.amax(-1)), lambda s, v: s.softmax(-1) @ v + (s * 1e-38).softmax(-1) @ v],
    ids=["maximum", "cooled"],
)
def test_a_finite_fill_stays_finite_for_its_other_readers(both, device):
    def f(q, k, v, hidden):
        return both((q @ k.mT / 4).masked_fill(hidden, LOWEST), v)

    as_in_float64(f, *qkv(device, 200), future(device, 200) | (torch.arange(200, device=device)[:, None] >= 128))


@pytest.mark.parametrize(
    "between",
    [lambda s: s.transpose(0, 1), lambda s: s.slice_scatter(s.new_full((2, 2, 200, 1), 5), -1, 199)],
    ids=["moved", "overwritten"],
)
def test_a_mask_hides_nothing_once_its_fill_has_gone_elsewhere(between, device):
    def f(q, k, v, first, second):
        return between((q @ k.mT / 4).masked_fill(first, -math.inf)).masked_fill(second, -math.inf).softmax(-1) @ v

    at, lengths = torch.arange(200, device=device), torch.tensor([30, 190], device=device).view(2, 1, 1, 1)
    as_in_float64(f, *(torch.cat([x, -x]) for x in qkv(device, 200)), at > lengths, at == 5)


def test_one_result_of_an_op_may_lead_away_from_the_scores(device):
    def split(q, k, v):
        weights, sink = (q @ k.mT / 4).softmax(-1).split([31, 1], -1)
        return weights @ v[:, :, :31], sink.sum(-2)

    def greatest(q, k, v):
        scores = q @ k.mT
        peak, place = scores.max(-1, keepdim=True)
        return (scores - peak).exp() @ v, place

    q, _, v = qkv(device, 32)
    as_in_float64(split, *qkv(device, 32))
    as_in_float64(greatest, q / q.norm(dim=-1, keepdim=True), q / q.norm(dim=-1, keepdim=True), v / 32)


def test_keys_that_data_chooses_may_be_none(device):
    def f(q, k, v, kept):
        return (q @ k[:, :, kept].mT).softmax(-1) @ v[:, :, kept]

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        as_in_float64(f, *qkv(device, 32), torch.zeros(32, device=device, dtype=torch.bool))


@pytest.mark.parametrize("autocasts", [False, True])
def test_only_autocast_rounds_the_mask_of_sdpa(autocasts, device):
    args, mask = qkv(device, 32), torch.randn(32, 32, device=device) + 200
    with torch.autocast(device, BF16, autocasts):
        got = compile_afresh(lambda *x: F.scaled_dot_product_attention(*x))(*args, mask)
    want = F.scaled_dot_product_attention(*(x.double() for x in (*args, mask.to(BF16) if autocasts else mask)))
    torch.testing.assert_close(got, want, atol=0.03, rtol=0.02, check_dtype=False)


def test_sdpa_under_vmap(device):
    def f(q, k, v, shown):
        return torch.vmap(lambda *x: F.scaled_dot_product_attention(*x, shown))(q[None], k[None], v[None])

    as_in_float64(f, *qkv(device, 32), ~future(device, 32))
