"""Matrix products and attention: masks, odd shapes, special values, and their neighbours."""

import pytest
import torch
import torch.nn.functional as F
from cases import INF, NAN, case
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

SINGLE = {"rtol": 1e-4, "atol": 2e-5}
HALF = {"rtol": 2e-2, "atol": 2e-2}

sdpa = F.scaled_dot_product_attention

pytestmark = [
    pytest.mark.usefixtures("default_products"),
    pytest.mark.parametrize(
        "default_products", ["auto", pytest.param("fused", marks=pytest.mark.sweep)], indirect=True
    ),
]


def normal(device, *shapes, dtype=torch.float32):
    return tuple(torch.randn(shape, device=device).to(dtype) for shape in shapes)


def qkv(device, queries, keys, width, heads=(2, 3)):
    return normal(device, (*heads, queries, width), *[(*heads, keys, width)] * 2)


# Masks


@case(grad=True, **SINGLE)
def test_query_with_no_visible_key(device):
    """A query that sees no key gives zeros, and adds nothing to any gradient."""

    def f(q, k, v, visible):
        return sdpa(q, k, v, attn_mask=visible)

    visible = torch.rand(2, 1, 21, 70, device=device) < 0.6
    visible[0, :, [0, 9, 20]] = False
    visible[1] = False
    return f, [(*qkv(device, 21, 70, 16), visible)]


@case(**SINGLE)
def test_row_of_lowest_floats_is_uniform(device):
    """A row biased by the lowest finite float averages the values; one of -inf gives NaN."""

    def f(q, k, v, hidden):
        bias = hidden * torch.finfo(q.dtype).min
        scores = q @ k.mT * 0.25
        return (scores + bias).softmax(-1) @ v, scores.masked_fill(hidden, -INF).softmax(-1) @ v

    hidden = torch.ones(37, 37, dtype=torch.bool, device=device).triu(1)
    hidden[:, :6] = True
    return f, [(*qkv(device, 37, 37, 16), hidden)]


@case(**SINGLE)
def test_added_boolean_is_zero_or_one(device):
    """Booleans added to the scores count as 0 and 1, and hide nothing."""

    def f(q, k, v, bonus):
        return torch.softmax(q @ k.transpose(-2, -1) / 4.0 + bonus, dim=-1) @ v

    bonus = torch.rand(19, 26, device=device) < 0.3
    bonus[4:8] = False
    return f, [(*qkv(device, 19, 26, 16), bonus)]


# Attention


@pytest.mark.sweep
@case(**SINGLE)
def test_softmax_over_another_axis(device):
    """Weights that are normalised over queries or heads are not normalised over keys."""

    def f(q, k, v):
        over_queries = (q @ k.transpose(-2, -1)).div(3.0).softmax(-2) @ v
        over_heads = (k @ q.transpose(-2, -1)).div(5.0).softmax(1) @ v
        return over_queries, over_heads

    return f, [qkv(device, 18, 18, 16)]


@pytest.mark.sweep
@case(grad=True, **SINGLE)
def test_scale_is_a_tensor(device):
    """A learned temperature, single or for each head, is read anew and gets its gradient."""
    padding = (torch.arange(23, device=device) > 19) * -1e4

    def f(q, k, v, temperature):
        return (q @ k.transpose(-2, -1) / temperature + padding.expand(11, 23)).softmax(-1) @ v

    temperatures = [5.0, -7.0, [[[4.0]], [[-6.0]], [[9.0]]]]
    return f, [(*qkv(device, 11, 23, 16), torch.tensor(t, device=device)) for t in temperatures]


@pytest.mark.sweep
@case(grad=True, **SINGLE)
def test_odd_head_widths(device):
    """Heads may be tiny or not a power of two wide, and values wider or narrower than keys."""

    def f(q, k, v):
        return sdpa(q, k, v, is_causal=True)

    return f, [normal(device, (1, 2, 35, qk), (1, 2, 35, qk), (1, 2, 35, v)) for qk, v in [(3, 20), (40, 1)]]


@case(grad=True, **SINGLE)
def test_probabilities_are_also_an_output(device):
    """Returned weights are fully normalised, and their gradient joins that of the result."""

    def f(q, k, v):
        weights = (q @ k.mT * 0.25).softmax(-1)
        return weights @ v, weights

    return f, [qkv(device, 9, 150, 16, heads=(1, 2))]


def dropped_weights_are_fair(weights):
    kept = weights != 0
    masks = kept.flatten(0, 1).flatten(1).double()
    between_heads = torch.corrcoef(masks).fill_diagonal_(0)
    return (
        torch.allclose(weights[kept], weights.new_tensor(1 / (48 * 0.75)), rtol=1e-4)
        and abs(masks.mean().item() - 0.75) < 0.03
        and between_heads.abs().max().item() < 0.15
    )


@pytest.mark.usefixtures("each_target")
@case(holds=dropped_weights_are_fair)
def test_dropout_differs_by_head_and_call(device):
    """Dropout acts on normalised weights, with a new mask for each head and each call."""

    def f(q, k, v):
        return sdpa(q, k, v, dropout_p=0.25)

    q, k, _ = qkv(device, 40, 48, 48)
    return f, [(q * 0, k, torch.eye(48, device=device).repeat(2, 3, 1, 1))]


@case(**SINGLE)
def test_rolling_cache_is_written_then_read(device):
    """Attention sees the shifted cache with its new entry; an earlier read sees the old one."""

    def f(q, k, v, keys, values, slot):
        before = q @ keys.mT
        for cache, entry in (keys, k), (values, v):
            cache.copy_(cache.roll(-1, 2))
            cache.index_copy_(2, slot, entry)
        return before, sdpa(q, keys, values)

    caches = normal(device, (2, 3, 45, 16), (2, 3, 45, 16))
    slots = [torch.tensor([n], device=device) for n in (44, 44, 17)]
    return f, [(*qkv(device, 1, 1, 16), *caches, slot) for slot in slots]


# flex_attention, forward only


@case(**SINGLE)
def test_keys_end_inside_a_block(device):
    """Positions past the last key get no weight, even where the mask would admit them."""
    ahead = create_block_mask(lambda b, h, i, j: j >= 2 * i, None, None, 50, 141, device=device)

    def f(q, k, v):
        return flex_attention(q, k, v, block_mask=ahead)

    q, k, v = qkv(device, 50, 141, 16, heads=(1, 2))
    return f, [(q, k, v + 3)]


@case(**SINGLE)
def test_five_query_heads_share_each_key_head(device):
    """Neighbouring query heads share keys, and the score function gets the query's head."""

    def f(q, k, v, slopes):
        def tilt(score, b, h, i, j):
            return score + slopes[h] * (j - i)

        return flex_attention(q, k, v, score_mod=tilt, enable_gqa=True)

    slopes = torch.linspace(-0.1, 0.1, 10, device=device)
    return f, [(*normal(device, (2, 10, 3, 24), (2, 2, 67, 24), (2, 2, 67, 24)), slopes)]


# Matrix products


@case(**SINGLE)
def test_zero_beta_ignores_nan_bias(device):
    """With beta = 0 the bias is not read, so its NaNs and infinities go nowhere."""

    def f(bias, a, b):
        return (
            torch.addmm(bias, a[0], b[0], beta=0, alpha=1.5).tanh(),
            torch.addmm(bias, a[1, :1], b[1], beta=0),
            torch.baddbmm(bias, a, b, beta=0),
            torch.addmv(bias, b[0].T, a[0, 0], beta=0),
        )

    bias = torch.tensor([NAN, INF, -INF], device=device).repeat(3)
    return f, [(bias, *normal(device, (2, 20, 7), (2, 7, 9)))]


@case(grad=True, **SINGLE)
def test_empty_contraction_keeps_bias(device):
    """A product over no terms is zero, to which the bias and the activation still apply."""

    def f(bias, a, b):
        return torch.baddbmm(bias, a, b, beta=-2), (a[0] @ b[0]).cos(), (a.mT @ bias).exp()

    return f, [normal(device, (3, 5, 18), (3, 5, 0), (3, 0, 18))]


@case(**SINGLE)
def test_operands_are_offset_strided_or_broadcast(device):
    """An operand's offset and strides, zero included, are honoured and nothing else is read."""

    def f(x, stack, row):
        return x @ stack[1], x.mT[:, 1::2] @ stack[2, :, :, 3:], row.expand(3, 19, 19) @ x

    frame = torch.full((3, 22, 25), NAN, device=device)
    frame[:, 1:20, 3:22] = torch.randn(3, 19, 19, device=device)
    return f, [(frame[:, 1:20, 3:22], *normal(device, (4, 3, 19, 11), (19,)))]


@pytest.mark.sweep
@case(grad=True, **SINGLE)
def test_computed_operands_with_ragged_depth(device):
    """Padding of the summed axis adds nothing, whatever the operands' functions make of zero."""

    def f(a, b):
        return a.sigmoid() @ b.cos(), a.log() @ b.reciprocal()

    return f, [(torch.rand(18, k, device=device) + 0.5, torch.rand(k, 21, device=device) + 1) for k in (5, 67)]


@case(**HALF)
def test_half_partial_sums_exceed_range(device):
    """Partial sums of float16 may pass its range and cancel; a result that passes it is inf."""

    def f(a, b):
        return a @ b, (a[:, :160] @ b[:160]).float() / 1024

    u = torch.randint(24, 32, (17, 160), device=device)
    w = torch.randint(24, 32, (160, 24), device=device)
    rest = torch.randint(-1, 2, (160, 24), device=device)
    return f, [(torch.cat([u, u], 1).half(), torch.cat([w, rest - w]).half())]


# Integer operands


@case(**HALF)
def test_byte_weights_with_channel_scales(device):
    """Signed and unsigned 8-bit weights keep their full range when cast to bfloat16."""

    def f(x, signed, unsigned, scales):
        return F.linear(x, signed.to(x.dtype)) * scales, x @ unsigned.to(x.dtype) * scales

    levels = torch.randperm(27 * 27, device=device).view(27, 27) % 256
    scales = torch.linspace(1e-3, 4e-3, 27, device=device).bfloat16()
    weights = (levels - 128).to(torch.int8), levels.to(torch.uint8)
    return f, [(*normal(device, (m, 27), dtype=torch.bfloat16), *weights, scales) for m in (1, 20)]


# A linear layer and its loss


@case(grad=True, **SINGLE)
def test_unreduced_loss_with_ignored_tokens(device):
    """Each token's loss takes its own upstream gradient, and an ignored token gets none."""

    def f(x, w, importance, labels):
        return F.cross_entropy(F.linear(x, w) / 4, labels, reduction="none") * importance

    labels = torch.randint(203, (26,), device=device)
    labels[::3] = -100
    return f, [(*normal(device, (26, 20), (203, 20), (26,)), labels)]


@case(grad=True, **SINGLE)
def test_every_token_is_ignored(device):
    """With no token left the mean is NaN and the sum is 0, and the gradients are zeros."""

    def f(x, w, bias, labels):
        logits = F.linear(x, w, bias)
        mean = F.cross_entropy(logits, labels, ignore_index=-1)
        return mean, F.cross_entropy(logits, labels, ignore_index=-1, reduction="sum")

    labels = torch.full((13,), -1, device=device)
    return f, [(*normal(device, (13, 24), (75, 24), (75,)), labels)]


# Neighbours of products


@case()
def test_nan_sorts_above_infinity(device):
    """NaN of either sign is the largest value for sort and top-k, and none is lost."""

    def f(x):
        return x.sort().values, x.sort(descending=True).values, x.topk(5).values

    x = torch.randn(6, 23, device=device)
    x[:4, [2, 22]] = NAN
    x[2:, [0, 7, 15]] = torch.tensor([INF, -NAN, -INF], device=device)
    return f, [(x,)]


@case(dynamic=True, grad=True, **SINGLE)
def test_causal_dilated_depthwise(device):
    """A depthwise filter padded on one side works for any number of channels and length."""

    def f(x, taps):
        return F.silu(F.conv1d(F.pad(x, (9, 0)), taps, dilation=3, groups=x.shape[1]))

    return f, [normal(device, (2, c, n), (c, 1, 4)) for c, n in [(5, 33), (7, 6)]]


@case(**SINGLE)
def test_empty_bags_are_zero(device):
    """A bag with no index gives zeros in every mode, be it first, last or in between."""

    def f(table, indices, starts):
        return [F.embedding_bag(indices, table, starts, mode=m) for m in ("sum", "mean", "max")]

    starts = torch.tensor([0, 0, 4, 4, 4, 5, 11], device=device)
    table = torch.randn(30, 13, device=device) - 2
    return f, [(table, torch.randint(30, (11,), device=device), starts)]


@case(grad=True, **SINGLE)
def test_product_with_conjugate_transpose(device):
    """A conjugated, transposed complex view is conjugated in products and in sums."""

    def f(pairs):
        z = torch.view_as_complex(pairs)
        return torch.view_as_real(z @ z.mH / 4 + z.mH)

    return f, [normal(device, (3, 7, 7, 2))]
