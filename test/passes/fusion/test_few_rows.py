"""A decoder's layer in a few launches, and the copies of computations that this takes."""

import pytest
import torch
import torch.nn.functional as F
from support import check

BF16 = torch.bfloat16
WIDTH, HEAD = 128, 32


def whole(*shapes, device, dtype=torch.float32):
    """Small integers, whose products have the same sums in any order."""
    return [torch.randint(-2, 3, shape, device=device).to(dtype) for shape in shapes]


def norm(x, gain):
    return (x.float() * (x.float().pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype) * gain


def halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def pairs(x, cos, sin):
    turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * cos + turned * sin


def partly(x, cos, sin):
    part = HEAD // 2
    return torch.cat([halves(x[..., :part], cos[:part], sin[:part]), x[..., part:]], -1)


@pytest.mark.parametrize(
    ("packed", "rotate"), [(True, halves), (False, pairs), pytest.param(False, partly, marks=pytest.mark.sweep)]
)
def test_the_norm_three_projections_their_rotation_and_the_cache_take_one_launch(device, packed, rotate):
    def f(x, gain, weights, keys, values, at, cos, sin):
        h = norm(x, gain)
        parts = F.linear(h, *weights).chunk(3, -1) if packed else [F.linear(h, w) for w in weights]
        q, k, v = (part.view(1, -1, 1, HEAD) for part in parts)
        keys[:, :, at], values[:, :, at] = rotate(k, cos, sin), v
        return rotate(q, cos, sin)

    weights = whole(*[(3 * WIDTH, WIDTH)] if packed else [(WIDTH, WIDTH)] * 3, device=device)
    x, gain, *cache, cos, sin = whole((1, WIDTH), (WIDTH,), *[(1, 4, 8, HEAD)] * 2, (HEAD,), (HEAD,), device=device)
    at = torch.tensor([5], device=device)
    (graph,) = check(f, x, gain, weights, *cache, at, cos, sin, rtol=1e-5, atol=1e-4).graphs
    assert (graph.launches, graph.library_calls) == (1, [])


@pytest.mark.parametrize(("rows", "most"), [(1, 2), pytest.param(8, 3, marks=pytest.mark.sweep)])
def test_a_gated_block_of_packed_int8_weights(device, rows, most):
    def f(x, gain, up, scale, down):
        gate, value = (F.linear(norm(x, gain), up.to(x.dtype)) * scale).chunk(2, -1)
        return x + F.linear(F.relu(gate) * value, down)

    x, gain, up, down = whole((rows, WIDTH), (WIDTH,), (512, WIDTH), (WIDTH, 256), device=device, dtype=BF16)
    # The norm of signs is exact.
    x, scale = (x > 0).to(BF16) * 2 - 1, torch.full((512,), 0.25, device=device, dtype=BF16)
    (graph,) = check(f, x, gain, up.to(torch.int8), scale, down, products="fused").graphs
    assert graph.launches <= most


def test_a_product_that_two_kernels_read_at_one_index_is_computed_once(device):
    def f(x, w):
        y = F.linear(x, w)[0]
        return y[:100].sin(), y[99:].cos()

    (graph,) = check(f, *whole((1, WIDTH), (200, WIDTH), device=device), products="fused").graphs
    assert graph.stages["fuse-independent"].count('"loop.contract"') == 1


def test_products_that_are_written_into_or_have_one_tensor_on_both_sides(device):
    def f(x, w, banned):
        logits, other, rows = F.linear(x, w), F.linear(-x, w), w + 1
        logits[:, banned], other[:, 5:9] = -torch.inf, 7
        return logits, other, rows[:1] @ rows.T

    check(f, *whole((1, WIDTH), (200, WIDTH), device=device), torch.tensor([3, 9], device=device), simulate=None)


def test_counters_that_others_read_are_advanced_in_place_by_one_launch(device):
    def f(x, counters):
        for counter in counters:
            x = x.roll(1).cumsum(0) * counter
            counter += 1
        return x

    counters = [torch.tensor(n, device=device) for n in range(1, 4)]
    (graph,) = check(f, *whole((50,), device=device), counters).graphs
    assert "copy = true" not in graph.stages["bufferize"] and graph.launches == 4


def test_short_tiles_take_the_place_of_a_cut_depth(device):
    args = whole((8, 1024), (1000, 1024), device=device, dtype=BF16)
    (kernel,) = check(F.linear, *args, products="fused").graphs[0].kernels
    assert "tensor<16x16xf32>" in kernel.ttir and "atomic" not in kernel.ttir


def test_every_byte_widens_to_its_value(device):
    codes = torch.arange(-128, 128, device=device).to(torch.int8).repeat(8)
    (kernel,) = check(lambda x: x.to(BF16).float() * 3, codes, rtol=0.0).graphs[0].kernels
    assert "0x4b000000" in kernel.ptx


def nibbles(words, dim):
    shifts = torch.arange(0, 32, 4, device=words.device, dtype=torch.int32)
    return ((words.movedim(dim, -1)[..., None] >> shifts) & 15).flatten(-2).movedim(-1, dim)


@pytest.mark.parametrize(
    ("rows", "depth_first"),
    [(16, True), *(pytest.param(*c, marks=pytest.mark.sweep) for c in [(16, False), (1, True), (1, False)])],
)
def test_groups_that_an_index_assigns_are_looked_up_on_the_way_in(device, rows, depth_first):
    def f(x, words, zeros, scales, groups):
        if depth_first:
            return x @ ((nibbles(words, 0) - nibbles(zeros, 1)[groups]).to(x.dtype) * scales[groups])
        return F.linear(x, (nibbles(words, 1) - nibbles(zeros, 0)[:, groups]).to(x.dtype) * scales[:, groups])

    depth, columns = 512, 256
    x, scales = whole((rows, depth), (4, columns), device=device, dtype=torch.float16)
    shapes = (depth // 8, columns), (4, columns // 8)
    tables = *(torch.randint(-(2**31), 2**31, shape, device=device).int() for shape in shapes), scales
    tables = [table if depth_first else table.T.contiguous() for table in tables]
    (graph,) = check(f, x, *tables, torch.randint(4, (depth,), device=device), products="fused", rtol=0, atol=0).graphs
    assert not graph.library_calls and graph.peak_bytes < depth * columns
