"""Each rule against eager, with no fallback. Many ops share a function, since each compile has a fixed cost."""

import pytest
import torch
import torch.nn.functional as F
from support import check

INF, NAN = float("inf"), float("nan")
FLOATS = [torch.float32, torch.bfloat16]


def rounded(*shape, device, dtype=torch.float32):
    return torch.randn(shape, device=device).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_unary_functions(device, dtype):
    names = """abs neg exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh
        erf erfc erfinv lgamma sqrt rsqrt floor ceil trunc round frac sign signbit reciprocal sigmoid relu isnan isinf
        isfinite isposinf isneginf nan_to_num deg2rad logical_not square"""
    functions = [getattr(torch, name) for name in names.split()]
    x = torch.tensor([0.0, -0.0, 0.3, -0.7, 1.5, 2.5, -3.25, INF, -INF, NAN], device=device, dtype=dtype)
    check(lambda x: [function(x) for function in functions], x, strict=True)


def test_binary_functions_of_special_values(device):
    names = """add sub mul div floor_divide remainder fmod pow atan2 hypot copysign maximum minimum fmax fmin logaddexp
        logaddexp2 xlogy eq ne lt le gt ge logical_and logical_or logical_xor nextafter"""
    functions = [getattr(torch, name) for name in names.split()]
    x = torch.tensor([0.0, 0.3, -2.0, 7.0, INF, -INF, NAN], device=device)
    check(lambda x, y: [function(x, y) for function in functions], x[:, None].clone(), x, strict=True)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int64])
def test_integer_arithmetic(device, dtype):
    def f(x, y):
        arithmetic = x + y, x - 3, x * y, x // y, x % y, x.fmod(y), x / y, x**3, x ** (y & 3), -x, x.abs(), x.sign()
        bits = x & y, x | 5, x ^ y, ~x, x << y, x >> y
        return arithmetic, bits, x.clamp(2, 9), x.add(y, alpha=2), x < 2.5, x.sum(), x.cumsum(0), x.amin(), x.sqrt()

    x = torch.tensor([[0], [1], [-1], [-100], [127], [13]], device=device).to(dtype)
    check(f, x, torch.tensor([1, 3, -2, 7, 70], device=device).to(dtype), strict=True)


def test_booleans(device):
    def f(a, b):
        reduced = a.any(0), a.all(), a.sum(1), a.amax(0), a.max(1), a.count_nonzero(), a.any(dim=(0, 1), keepdim=True)
        return a + b, a * b, ~a, a ^ b, a == b, a < b, a * 2.5, a.where(b, False), a.cumsum(1), reduced

    check(f, rounded(4, 7, device=device) > 0, rounded(7, device=device) > 0, strict=True)


def test_promotion(device):
    def f(half, brain, whole, single):
        compared = half == 0.1, whole > half, half < single, whole == 2.0
        return (
            half + brain,
            half * whole,
            half * single,
            whole * single,
            whole + 0.5,
            torch.cat([half, whole]),
            compared,
        )

    half = torch.tensor([0.1, 2.0, -3.3], device=device).half()
    single = torch.tensor(0.1, device=device, dtype=torch.float64)
    check(f, half, half.bfloat16(), torch.tensor([2049, 2, -1], device=device), single, strict=True)


def test_conversions(device):
    dtypes = [torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16]
    dtypes += [torch.float64, torch.float8_e4m3fn, torch.float8_e5m2]

    def f(x):
        return [x.to(dtype).float() for dtype in dtypes], x.to(torch.float8_e4m3fn).view(torch.uint8) + 1

    check(f, torch.rand(50, device=device) * 100, strict=True, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_activations_and_their_gradients(device, dtype):
    functions = [F.relu, F.silu, F.gelu, F.mish, F.elu, F.selu, F.celu, F.softplus, F.leaky_relu, F.hardtanh, F.glu]
    functions += [F.hardswish, F.hardsigmoid, F.logsigmoid, F.softshrink, torch.tanh, torch.sigmoid]
    functions += [lambda x: F.gelu(x, approximate="tanh")]
    x = torch.cat([torch.linspace(-5, 5, 36), torch.tensor([-200.0, -30, 30, 200])]).to(device, dtype)
    # The derivatives of tanh and sigmoid round at each step in some of eager's narrow kernels.
    tolerance = {"rtol": 1.6e-2, "atol": 4e-3} if dtype == torch.bfloat16 else {}

    def f(*xs):
        return [function(x) for function, x in zip(functions, xs, strict=True)]

    check(f, *(x.clone() for _ in functions), grad=True, strict=True, **tolerance)


def test_views(device):
    def f(x):
        y = x * 2
        aliases = (
            y.permute(2, 0, 1),
            y[1, 1::2, -3:],
            y.diagonal(-1, 1, 2),
            y.unfold(2, 3, 2),
            y[:, None].expand(2, 3, 4, 6),
        )
        pieces = y.split([1, 5], 2), y.unbind(0), y.chunk(2, 1), y.view(8, 6).t(), y.as_strided((2, 2), (5, 1), 3)
        return aliases, pieces, y.transpose(0, 2).reshape(-1, 3), y.contiguous()[..., 10:], x[0]

    check(f, rounded(2, 4, 6, device=device), strict=True)


@pytest.mark.sweep
def test_moving_elements_and_their_gradients(device):
    def f(x):
        padded = (
            [F.pad(x, (2, 1), mode) for mode in ("constant", "reflect", "replicate")],
            F.pad(x, (-1, 2, 1, -2), value=3),
        )
        moved = (
            x.flip(0, 2),
            x.roll(2, 1),
            x.roll(-5),
            x[:0].roll(1, 0),
            x.repeat(2, 1, 2, 1),
            x.tril(1),
            x.triu(),
            x.diag_embed(),
        )
        joined = torch.cat([x, x[:, :1] * 2], 1), torch.stack([x, -x], -1)
        return padded, moved, joined, x[1, ::2] * 2, x.diagonal(1, 1, 2) * 2, x.unfold(2, 3, 2) * 2

    check(f, rounded(2, 4, 6, device=device), grad=True, strict=True)


def test_gradients_of_diagonals(device):
    def f(x):
        return [x.diagonal(*where) * 2 for where in [(0, 1, 2), (-1, 2, 0), (3, -2, -1), (-2, 1, 2), (9, 0, 1)]]

    check(f, rounded(2, 4, 6, device=device), grad=True, strict=True)


def test_writes_through_views(device):
    def f(x, y):
        z = x.clone()
        z[1::2, 1] = y[:2]
        z.diagonal().mul_(3)
        z[-1].zero_()
        x.t()[0].add_(y)
        return z, F.pad(z[None], (2, 1, 1, 1), "circular")

    check(f, rounded(5, 5, device=device), rounded(5, device=device), strict=True)


def test_creation(device):
    def f(x):
        ranges = torch.arange(3, 20, 4, device=device), torch.arange(0, 1, 0.125, device=device)
        filled = x.new_ones(2, 3), torch.full_like(x.t(), 7, dtype=torch.int8), torch.zeros((), device=device)
        constants = torch.tensor([1.0, 2, 3], device=device) + x, torch.tensor(4, device=device) * x
        return ranges, filled, constants, torch.eye(3, 4, device=device), torch.linspace(0, 1, 7, device=device)

    check(f, rounded(2, 3, device=device), strict=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_reductions(device, dtype):
    def f(x):
        sums = x.sum((0, 2)), x.mean(1, keepdim=True), x.sum(dtype=torch.float32), x.nansum(0), x.prod(0)
        extrema = x.amax((1, 2)), x.min(), x.max(1), x.argmin(2, keepdim=True), x.aminmax(dim=0)
        spreads = x.var(2), x.std((0, 1), correction=0), torch.var_mean(x, 1, keepdim=True), x.logsumexp(2)
        return sums, extrema, spreads, [torch.linalg.vector_norm(x, order, 2) for order in (0, 1, 2, 3, INF)]

    check(f, rounded(2, 5, 9, device=device, dtype=dtype), strict=True)


def test_reductions_of_rank_0(device):
    def f(x):
        return x.sum(), x.mean(0), x.argmax(), x.max(0), x.cumsum(0), x.softmax(0), x.any(), x.logsumexp(-1)

    check(f, torch.tensor(2.5, device=device), strict=True)


def test_scans(device):
    def f(x):
        return x.cumsum(0), x.cumprod(1), x.logcumsumexp(1), x.cummax(1), x.cummin(0)

    x = torch.randint(-2, 3, (5, 12), device=device).float()
    x[1, 4] = NAN
    check(f, x, strict=True)


def test_gradients_of_reductions(device):
    def f(x):
        return x.max(1).values, x.amin(0), x.var(1), x.norm(dim=0), x.logsumexp(1), x.cumsum(1), x.mean()

    check(f, rounded(6, 9, device=device), grad=True, strict=True)


def test_distances(device):
    args = rounded(2, 5, 3, device=device), rounded(7, 3, device=device)
    check(lambda x, y: (torch.cdist(x, y), torch.cdist(x, y, p=1)), *args, grad=True, strict=True)


def test_softmax(device):
    def f(x):
        return x.softmax(0), x.log_softmax(-1), x.transpose(0, 2).softmax(1)

    check(f, rounded(3, 5, 20, device=device), grad=True, strict=True)


NORMS = {
    "layer": lambda x, w, b: F.layer_norm(x.movedim(1, -1), w.shape, w, b),
    "rms": lambda x, w, b: F.rms_norm(x.movedim(1, -1), w.shape, w),
    "group": lambda x, w, b: F.group_norm(x, 2, w, b),
    "instance": lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
    "batch": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True).relu(),
    "frozen batch": lambda x, w, b: F.batch_norm(x, b.detach(), w.detach().exp(), w, b),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms(device, name):
    args = rounded(3, 6, 4, 5, device=device), rounded(6, device=device), rounded(6, device=device)
    check(NORMS[name], *args, grad=True, strict=True)


def test_batch_norm_updates_its_statistics(device):
    def f(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True, momentum=0.3)

    x = rounded(4, 3, 5, 2, device=device).contiguous(memory_format=torch.channels_last)
    check(f, x, rounded(3, device=device), torch.rand(3, device=device), strict=True)


def test_losses(device):
    weight = torch.rand(7, device=device)

    def f(x, y, target):
        entropies = [F.cross_entropy(x, target, reduction=how, ignore_index=2) for how in ("none", "mean", "sum")]
        weighted = (
            F.cross_entropy(x, target, weight),
            F.nll_loss(x[0], target[0]),
            F.nll_loss(x.t()[None], target[None]),
        )
        return entropies, weighted, F.mse_loss(x, y), F.smooth_l1_loss(x, y), F.binary_cross_entropy_with_logits(x, y)

    target = torch.tensor([0, 2, 6, 3, 3], device=device)
    check(f, rounded(5, 7, device=device), torch.rand(5, 7, device=device), target, grad=True, strict=True)


def test_gathers_and_their_gradients(device):
    def f(x, rows, grid):
        advanced = x[rows], x[:, rows, grid], x[rows, :, rows - 4], x[:, rows.int()]
        embedded = F.embedding(grid, x[0], padding_idx=1), F.embedding(grid, x[1], scale_grad_by_freq=True)
        return advanced, embedded, x[0].gather(1, grid), x.index_select(1, rows)

    rows = torch.tensor([3, 0, 3], device=device)
    check(f, rounded(4, 5, 6, device=device), rows, torch.randint(5, (2, 3), device=device), grad=True, strict=True)


def test_scatters(device):
    def f(x, rows, grid, values):
        slices = x.index_add(0, rows, values, alpha=2), x.index_copy(0, rows, values), x.index_fill(1, rows, 5)
        along = x.scatter(0, grid, values), x.scatter(0, grid, 1.5), x.scatter_add(0, grid // 2, values)
        put = x.index_put((rows,), values), x.index_put((grid // 2, grid), values, accumulate=True)
        masked = x.index_put((x > 0,), values[0, 0]), x.masked_scatter(x[0] > 0, x.t() * 2)
        greatest = grid.scatter_reduce(1, grid // 3, grid - 9, "amax", include_self=False)
        return slices, along, put, masked, greatest, torch.zeros_like(x).scatter(0, grid[:1], 1), x.take(grid - 3)

    grid = torch.rand(6, 6, device=device).argsort(0)[:3]
    rows = torch.tensor([4, 0, 2], device=device)
    check(f, rounded(6, 6, device=device), rows, grid, rounded(3, 6, device=device), strict=True)


POOLS = {
    "max": lambda x: (F.max_pool2d(x, 3, 2, 1, return_indices=True), F.max_pool2d(x, 2, dilation=2, ceil_mode=True)),
    "average": lambda x: (F.avg_pool2d(x, 2), F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False)),
    "adaptive": lambda x: (F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_avg_pool2d(x, (11, 1))),
    "volume": lambda x: (F.max_pool3d(x, 2), F.avg_pool3d(x, 2, 1)),
    "upsample": lambda x: (F.interpolate(x, scale_factor=2), F.interpolate(x, (5, 13), mode="bilinear")),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", POOLS)
def test_pooling_and_upsampling(device, name):
    check(POOLS[name], rounded(2, 3, 9, 10, device=device), grad=True, strict=True)


def test_max_pool_never_names_its_padding(device):
    check(POOLS["max"], torch.full((1, 1, 5, 5), -INF, device=device), strict=True)


def test_foreach(device):
    def f(xs, ys):
        torch._foreach_addcdiv_(xs, ys, torch._foreach_exp(ys), value=-0.1)
        torch._foreach_lerp_(ys, xs, 0.25)
        return torch._foreach_mul(xs, [2.0, 3.0]), torch._foreach_pow(2.0, ys), torch._foreach_norm(xs)

    xs, ys = ([rounded(3, 4, device=device), rounded(9, device=device)] for _ in range(2))
    check(f, xs, ys, strict=True)
