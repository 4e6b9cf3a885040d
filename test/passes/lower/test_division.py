"""Quotients and roots have eager's bits, whichever instructions make them."""

import pytest
import torch
from support import compile_afresh

SPECIAL = [0.0, -0.0, float("inf"), float("nan")]


def assert_same_bits(got, want):
    assert torch.equal(got.isnan(), want.isnan())
    assert torch.equal(got.nan_to_num(1).view(torch.uint8), want.nan_to_num(1).view(torch.uint8))


@pytest.mark.parametrize("divisors", ["rows", "columns", "each"])
@pytest.mark.parametrize("exponents", ["ordinary", "any"])
def test_f32(exponents, divisors, device):
    rows = 16384 if device == "cuda" else 128

    def floats(*shape):
        bits = torch.randint(-(1 << 31), 1 << 31, shape, device=device).int()
        # Mantissas of nearly all ones or zeros are the hardest to round.
        bits.view(-1)[::3] |= 0x7FFFF0
        bits.view(-1)[1::7] &= ~0x7FFFF0
        return (bits & ~(0x7C << 24) | 0x3C << 24 if exponents == "ordinary" else bits).view(torch.float32)

    x, y = floats(rows, 4096), floats(*{"rows": (rows, 1), "columns": (4096,), "each": (rows, 4096)}[divisors])
    x[:, :4] = x[:4].T[:] = y.view(-1)[:4] = torch.tensor(SPECIAL, device=device)
    assert_same_bits(compile_afresh(torch.div)(x, y), x / y)


def test_f32_by_every_mantissa(device):
    """A GPU takes them all, and the interpreter those next to a power of two."""
    count = 1 << (23 if device == "cuda" else 16)
    y = (torch.arange(-count // 2, count // 2, device=device).int() + 0x40000000).view(torch.float32)
    x = torch.cat([torch.tensor([1, 2 - 2**-23, 1 + 2**-23]), 1 + torch.rand(5)]).to(device)[:, None]
    assert_same_bits(compile_afresh(torch.div)(x, y), x / y)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits(dtype, device):
    """A GPU takes every pair. The interpreter takes every dividend, with divisors from both ends of the range."""
    every = torch.arange(-(1 << 15), 1 << 15, device=device).short().view(dtype)
    info, divide = torch.finfo(dtype), compile_afresh(torch.div)
    chosen = [*SPECIAL, 3, -6, 7.25, info.max, info.max / 3, info.tiny, info.tiny * 3 / 64, info.tiny * info.eps]
    for y in every.view(-1, 1024, 1) if device == "cuda" else [torch.tensor(chosen).to(dtype)[:, None]]:
        assert_same_bits(divide(every, y), every / y)


@pytest.mark.parametrize("count", [1, 4, 6])
def test_a_mean_divides_by_its_count(count, device):
    x = torch.zeros(8, count, device=device)
    x[:, 0] = torch.tensor([*SPECIAL, 3e38, 7, 7e-45, 1.3e-38])
    total = x.double().sum(1).cpu()
    assert_same_bits(compile_afresh(lambda x: x.mean(1))(x).cpu() + 0, (total / count).float() + 0)


def any_floats(device):
    """Of every exponent, with the smallest subnormals in a row: a quotient of one of those can be a tie."""
    bits = torch.randint(-(1 << 31), 1 << 31, (1 << (26 if device == "cuda" else 15),), device=device).int()
    bits[:4096] = torch.arange(4096, device=device)
    floats = bits.view(torch.float32)
    floats[-10:] = torch.tensor([*SPECIAL, -SPECIAL[2], *(torch.finfo().max / n for n in (1, -1, 3, 6, 7))])
    return floats


def test_f32_by_constants(device):
    x, counts = any_floats(device), (3, 6, 82, 768, 1000002, (1 << 20) + 2)
    quotients = compile_afresh(lambda x: [x / torch.full_like(x, count) for count in counts])(x)
    for got, count in zip(quotients, counts, strict=True):
        assert_same_bits(got, x / torch.full_like(x, count))


def test_f32_with_few_for_each_thread(device):
    values = torch.tensor([*SPECIAL, -3, 7, 1e-45, -1e-40, 3e38], device=device)
    x, y = torch.cartesian_prod(values, values).T.contiguous()
    assert_same_bits(compile_afresh(torch.div)(x, y), x / y)


def test_square_roots(device):
    x = any_floats(device)
    assert_same_bits(compile_afresh(torch.sqrt)(x), x.double().sqrt().float())
