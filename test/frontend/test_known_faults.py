"""Small programs of the kinds that fusing compilers have got wrong."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import check, compile_afresh, tensors

INF = float("inf")
NAN = float("nan")


def case(holds=None, **settings):
    """Turn a function from the device to a program and its calls' arguments into a test against eager.

    A random program is judged by `holds` instead, which gets its output, and with `grad` the input's gradient too.
    """

    def make_test(build):
        @functools.wraps(build)
        def test(device):
            f, calls = build(device)
            if holds is None:
                check(f, *calls[0], then=calls[1:], **settings)
            else:
                check_random(f, calls[0], holds, **settings)

        return test

    return make_test


def check_random(f, args, holds, grad=False):
    compiled = compile_afresh(f)
    out = compiled(*(arg.requires_grad_(grad) for arg in args))
    assert holds((out, *torch.autograd.grad(out.sum(), args)) if grad else out)
    assert not all(map(torch.equal, tensors(out), tensors(compiled(*args)))), "samples repeat"


def tiled(values, device, dtype=torch.float32):
    """Repeat `values` so that they land in both full vectors and the loop tail."""
    return torch.tensor(values, dtype=dtype, device=device).repeat(19)


def correlation(a, b):
    return torch.corrcoef(torch.stack([a.flatten(), b.flatten()]).double())[0, 1].item()


# Mutation and aliasing


@case()
def test_scatter_then_add_mirror(device):
    """An update that reads mirrored positions sees none of its own writes."""

    def f(table, rows, fresh):
        table[rows] = fresh
        table += table.flip(0)
        return table.sum(1)

    rows = torch.tensor([5, 0, 41], device=device)
    table = torch.randint(9, (48, 40), device=device).float()
    return f, [(table, rows, torch.full((3, 40), 20.0, device=device))]


@case()
def test_sliding_history_update(device):
    """Shifting a history buffer in either direction moves the old contents."""

    def f(newest_last, newest_first, frame):
        newest_last.copy_(torch.cat([newest_last, frame])[3:])
        newest_first.copy_(torch.cat([frame, newest_first])[:-3])

    return f, [tuple(torch.randn(n, 96, device=device) for n in (500, 500, 3))]


@case()
def test_snapshot_before_update(device):
    """A copy taken before its source is updated keeps the earlier values."""

    def f(backup, weights):
        backup[0:] = weights[0:]
        weights.mul_(0.5)

    return f, [(torch.zeros(6, 11, device=device), torch.randn(6, 11, device=device))]


@case()
def test_neutral_arithmetic_returns_new_storage(device):
    """Multiplying by one or subtracting zero does not hand back the input's storage."""

    def f(a, b):
        return a * 1, b - 0

    return f, [(torch.randn(21, device=device), torch.randn(21, device=device))]


# Views, strides and storage offsets


@case()
def test_views_of_offset_argument(device):
    """Views of an argument start from that argument's offset, call after call."""

    def f(x):
        return x[:, 3], x.diagonal(1) * 2

    stack = torch.randn(4, 7, 9, device=device)
    return f, [(stack[1],), (stack[3],), (stack[0],)]


@case()
def test_restride_slice_of_intermediate(device):
    """as_strided on a slice addresses the storage of the whole intermediate."""

    def f(x):
        every_third = (x * 3)[4::3]
        return every_third.as_strided((3, 2), (2, 1)) + 1

    return f, [(torch.arange(40.0, device=device),)]


@case()
def test_output_keeps_requested_row_pitch(device):
    """An output allocated with gaps between its rows keeps those strides."""

    def f(x):
        pitched = torch.empty_strided((5, 9), (13, 1), device=x.device)
        return pitched.copy_(x.tanh())

    return f, [(torch.randn(5, 9, device=device),)]


# NaN, infinity and signed zero


@case()
def test_nan_survives_min_max_and_clamp(device):
    """NaN in either operand or in a bound reaches the result."""

    def f(a, b):
        return torch.maximum(a, b), torch.minimum(a, b), a.clamp(-1, 1), a.clamp(max=b)

    a = tiled([NAN, 2.0, NAN, -INF, 0.25], device)
    return f, [(a, tiled([1.0, NAN, NAN, NAN, INF], device))]


@case()
def test_times_zero_keeps_nan(device):
    """Infinity or NaN times zero is NaN, so the product cannot become a constant."""

    def f(x, y):
        return y + x * 0

    x = tiled([INF, 4.0, NAN, -INF, -1.0], device)
    return f, [(x, torch.randn_like(x))]


@case()
def test_softmax_of_huge_scaled_logits(device):
    """Softmax of large finite products is finite, and fully masked rows are NaN."""

    def f(scores, gain):
        return (scores * gain).softmax(-1), (scores * 3e13).softmax(-1)

    scores = torch.randn(6, 45, device=device)
    scores[1, :40] = -INF
    scores[2] = -INF
    return f, [(scores, torch.full((6, 1), 7e12, device=device))]


# argmax and argmin


@case()
def test_ties_pick_first_index(device):
    """Among equal extrema the lowest index wins, along any axis."""

    def f(x):
        return x.argmax(0), x.argmin(1), x.argmax()

    return f, [(torch.randint(3, (67, 1100), device=device).float(),)]


@case()
def test_flat_index_follows_logical_order(device):
    """A flat index counts in logical order, whatever the memory order."""

    def f(x):
        shifted = x.permute(2, 0, 1) * 2 - 1
        return shifted.argmax(), shifted.argmin()

    return f, [(torch.randn(3, 10, 7, device=device),)]


# Integer and division semantics


@case()
def test_division_with_mixed_signs(device):
    """// and % round down; trunc division and fmod round towards zero."""

    def f(a, b):
        return a // b, a % b, a.div(b, rounding_mode="trunc"), a.fmod(b), a // -4

    a = torch.arange(-17, 18, device=device).unsqueeze(1)
    return f, [(a, torch.tensor([-7, -3, -1, 1, 2, 5], device=device))]


@case()
def test_float_floor_division_near_integer(device):
    """A quotient that only rounds up to an integer still floors to the one below."""

    def f(position, width):
        return position // width

    position = torch.arange(1.0, 41.0, device=device)
    return f, [(position, torch.tensor([[0.1], [0.2], [0.05]], device=device))]


@case()
def test_unsigned_wraps_before_widening(device):
    """uint8 arithmetic wraps before promotion, for constants as well as inputs."""

    def f(pixels, x):
        level = torch.full((), 40, dtype=torch.uint8, device=x.device)
        return x * -level, x + (pixels - 100), (pixels * 3) // 2

    pixels = tiled([0, 1, 99, 128, 255], device, torch.uint8)
    return f, [(pixels, torch.randn(95, device=device))]


# Half precision and type promotion


@case(rtol=0, atol=0)
def test_explicit_downcast_rounds(device):
    """A cast to 16 bits and back rounds, so the rounding error is recoverable."""

    def f(x):
        return x - x.half().float(), x - x.bfloat16().float()

    return f, [(torch.randn(203, device=device),)]


@case()
def test_half_intermediate_overflows(device):
    """A float16 product beyond the format's range is infinite when widened."""

    def f(a, b):
        return (a * b).float()

    a = tiled([300.0, -700.0, 2.0], device, torch.float16)
    return f, [(a, tiled([400.0, 128.0, 8.0], device, torch.float16))]


@case()
def test_where_with_python_scalars(device):
    """Python scalars in where give the default dtype or defer to the tensor's."""

    def f(x, fill):
        return torch.where(x < 0, fill, 2 * fill), torch.where(x < 0, fill, x)

    return f, [(torch.randn(29, device=device).half(), 1.25)]


# Variance and norms


@case(rtol=1e-3, atol=0)
def test_variance_around_large_mean(device):
    """A large common offset does not destroy a small variance."""

    def f(x):
        return x.var(1), x.std(1)

    return f, [(torch.randn(8, 3000, device=device) + 8e4,)]


@case()
def test_layer_norm_of_huge_constant_rows(device):
    """Rows of one huge finite value normalise to zero, although their sum of squares overflows."""

    def f(x):
        return F.layer_norm(x, x.shape[-1:])

    return f, [(torch.full((3, 96), 2.0**63, device=device),)]


@case()
def test_norm_of_single_element(device):
    """The norm over an axis of length one is the magnitude, without overflow."""

    def f(x):
        return torch.linalg.vector_norm(x, 6, dim=1)

    return f, [(tiled([4e9, -2e12, 0.5], device).unsqueeze(1),)]


# Empty and 0-d tensors


@pytest.mark.filterwarnings("ignore:var_mean")
@case()
def test_statistics_of_no_samples(device):
    """Both the mean and the variance of zero samples are NaN."""

    def f(x):
        return torch.var_mean(x, 0)

    return f, [(torch.empty(0, 6, device=device),)]


@case()
def test_reductions_across_and_along_empty_axis(device):
    """Reducing an empty axis gives the identity; reducing another gives nothing."""

    def f(x):
        y = x.exp()
        return y.sum(0), y.sum(1), y.prod(1), (y > 1).all(1)

    return f, [(torch.empty(7, 0, device=device),)]


@case()
def test_cat_skips_one_dimensional_empty(device):
    """cat ignores a shape-(0,) operand when it resolves a negative axis."""

    def f(past, step):
        return torch.cat((past, step), -3) * 2

    past = torch.empty(0, device=device)
    return f, [(past, torch.randn(2, n, 3, 5, device=device)) for n in (4, 0)]


# Dynamic shapes


@case(dynamic=True)
def test_float_argument_changes_between_calls(device):
    """Each call uses its own float argument, not one from an earlier call."""

    def f(x, cap):
        return x.clamp(-cap, cap) * x.sigmoid().clamp(max=cap)

    return f, [(4 * torch.randn(5, 13, device=device), cap) for cap in (0.5, 2.5, 0.125, 6.0)]


@case(dynamic=True)
def test_pooling_window_depends_on_size(device):
    """Area resampling works when the window size is symbolic."""

    def f(image):
        return F.interpolate(image, scale_factor=1.5, mode="area")

    return f, [(torch.randn(2, 3, h, w, device=device),) for h, w in [(10, 14), (7, 22)]]


# Gather, scatter, cat and pad


@case()
def test_negative_indices_count_from_end(device):
    """Negative indices wrap, whether they are literals or tensor values."""

    def f(x, picks):
        return x[:, [-2]] + 1, x[:, picks] * 2

    return f, [(torch.randn(2, 9, 20, device=device), torch.tensor([-9, 4, -1], device=device))]


@case()
def test_repeated_index_updates_once(device):
    """An augmented assignment through repeated indices reads only the old values."""

    def f(x):
        x[[0, 0, 0]] *= 3
        return x + 1

    return f, [(torch.randn(n, 10, device=device),) for n in (1, 4)]


@case()
def test_crop_by_negative_padding(device):
    """Negative padding crops an intermediate that then feeds a matrix product."""

    def f(x, w):
        return F.pad(x.relu() + 1, (0, -45)) @ w

    x = torch.randint(-4, 5, (6, 57), device=device).float()
    return f, [(x, torch.randint(-2, 3, (12, 7), device=device).float())]


# Random numbers


@case(holds=lambda out: bool((out == out[0]).all() and 0.9 < out.mean() < 1.1))
def test_broadcast_dropout_shares_mask(device):
    """A mask drawn once and then broadcast is the same in every row."""

    def f(gate, x):
        return x * F.dropout(gate, 0.25)

    return f, [(torch.ones(3000, device=device), torch.ones(12, 3000, device=device))]


@case(
    holds=lambda out: all(t.min() >= 0 and t.max() < 1 and abs(t.double().mean() - 0.5) < 0.01 for t in out),
)
def test_half_uniform_excludes_one(device):
    """Uniform samples in 16-bit formats stay below one."""

    def f(x):
        return torch.rand_like(x, dtype=torch.float16), torch.rand_like(x, dtype=torch.bfloat16)

    return f, [(torch.zeros(100_000, device=device),)]


@case(holds=lambda out: abs(correlation(*out)) < 0.03)
def test_identical_draws_are_not_merged(device):
    """Two textually identical draws are independent."""

    def f(x):
        return x + torch.randn_like(x), x + torch.randn_like(x)

    return f, [(torch.zeros(40_000, device=device),)]


@case(grad=True, holds=lambda out: torch.equal(*out) and bool(out[0].std() > 0.9))
def test_dropout_backward_reuses_mask(device):
    """The backward pass applies the forward masks, whether saved or recomputed."""

    def f(x):
        return F.dropout(F.dropout(x, 0.5).t(), 0.5).t()

    return f, [(torch.ones(40, 130, device=device),)]


# Gradients


@case(grad=True)
def test_extremum_of_recomputed_value(device):
    """The backward pass finds the same extremum as the forward pass."""

    def f(rise, run):
        return torch.atan2(rise, run).amax(0)

    return f, [(torch.randn(13, 37, device=device), torch.randn(13, 37, device=device))]


@case(grad=True, rtol=1e-3, atol=1e-3)
def test_stacked_norms_share_one_parameter(device):
    """Every slice of a parameter shared by two norm layers gets its gradient."""

    def f(x, table):
        for gain, bias in table.unbind():
            x = x + torch.addcmul(bias, F.layer_norm(x, (48,)), gain)
        return x

    return f, [(torch.randn(2000, 48, device=device), torch.randn(2, 2, 48, device=device))]
