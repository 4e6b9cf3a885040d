"""A product of 8-bit floats with few rows is generated, with the work round it."""

import pytest
import torch
from support import check, compile_afresh

from braze.frontend.tracing.scaled_products import MOST_SCALED_ROWS, ScaledProduct

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
CALL = "aten._scaled_mm.default"
sweep = pytest.mark.sweep


@pytest.fixture(autouse=True)
def _has_fp8(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU's library has no such product")


def whole(*shape, device, dtype=E4M3):
    """Small integers, so that no order of a sum rounds it."""
    return torch.randint(-3, 4, shape, device=device).to(dtype)


def operands(device, rows, depth=128, columns=256):
    scale = torch.tensor(0.25, device=device)
    return whole(rows, depth, device=device), whole(columns, depth, device=device), scale


def product(x, weight, scale, **settings):
    return torch._scaled_mm(x, weight.T, scale, scale * 2, **{"out_dtype": torch.bfloat16} | settings)


@pytest.mark.parametrize("rows", [1, pytest.param(16, marks=sweep)])
def test_quantisation_and_what_follows_join_the_product(device, rows):
    def layer(x, weight, scale, bias):
        own = x.abs().amax().float() / 6
        quantised = (x / own).to(E4M3)
        return torch._scaled_mm(quantised, weight.T, own, scale, bias, out_dtype=torch.bfloat16).relu()

    x, weight, scale = operands(device, rows)
    bias = whole(256, device=device, dtype=torch.bfloat16)
    (graph,) = check(layer, x.bfloat16(), weight, scale, bias, rtol=0, atol=0).graphs
    assert not graph.library_calls
    assert graph.launches <= (1 if rows == 1 else 2) and graph.peak_bytes < weight.numel()


@sweep
@pytest.mark.parametrize("out_dtype", [torch.float16, torch.float32])
def test_formats_may_differ_and_sums_stay_in_f32(device, out_dtype):
    """Unscaled, they are far beyond the range of f16."""
    x, weight, _ = operands(device, 3)
    x, weight = (x.float() * 4096).to(E5M2), (weight.float() * 64).to(E4M3)
    scale = torch.tensor(2.0**-10, device=device)
    (graph,) = check(lambda *args: product(*args, out_dtype=out_dtype), x, weight, scale, rtol=0, atol=0).graphs
    assert CALL not in graph.library_calls


@pytest.mark.parametrize(
    ("rows", "settings", "products", "called"),
    [
        (MOST_SCALED_ROWS + 1, {}, "auto", True),
        (4, {}, "library", True),
        (4, {"out_dtype": E4M3}, "auto", True),
        pytest.param(MOST_SCALED_ROWS + 1, {}, "fused", False, marks=sweep),
    ],
)
def test_who_computes_it(device, rows, settings, products, called):
    report = check(lambda *args: product(*args, **settings).float(), *operands(device, rows), products=products)
    assert (CALL in report.graphs[0].library_calls) == called


@sweep
@pytest.mark.parametrize(("products", "called"), [("auto", True), ("fused", False)])
def test_rows_that_may_grow(device, products, called):
    first, second = operands(device, 4), operands(device, 70)
    torch._dynamo.mark_dynamic(first[0], 0)
    (graph,) = check(product, *first, then=[second], dynamic=None, products=products).graphs
    assert (CALL in graph.library_calls) == called


@pytest.mark.parametrize("on_cores", [pytest.param(False, marks=sweep), True])
def test_each_row_and_column_has_its_scale(device, on_cores):
    """Not every release has an eager kernel for this on a CPU."""
    x, weight, _ = operands(device, 5)
    scales = [2.0 ** whole(*shape, device=device, dtype=torch.float32) for shape in [(5, 1), (1, 256)]]
    run = compile_afresh(lambda x, w, *scales: ScaledProduct(x, w.T, *scales).written_out(torch.float32, on_cores))
    assert ScaledProduct(x, weight.T, *scales).is_usual()
    assert torch.equal(run(x, weight, *scales).double(), x.double() @ weight.double().T * scales[0] * scales[1])


def by_rows(x, weight, scale, bias, out_dtype):
    return torch._scaled_mm(x, weight.T, scale.repeat(len(x), 1), scale.repeat(1, 256), bias, out_dtype=out_dtype)


def by_tensors(x, weight, scale, bias, out_dtype):
    return product(x, weight, scale, bias=bias, out_dtype=out_dtype)


@sweep
@pytest.mark.parametrize("f", [by_rows, by_tensors])
@pytest.mark.parametrize(
    ("operand", "bias_dtype", "out_dtype"),
    [
        (E4M3, torch.bfloat16, torch.bfloat16),
        (E5M2, torch.bfloat16, torch.bfloat16),
        (E4M3, torch.bfloat16, torch.float32),
        (E4M3, torch.float32, torch.float16),
    ],
)
def test_it_is_generated_just_where_eager_takes_it(device, f, operand, bias_dtype, out_dtype):
    x, weight, scale = operands(device, 4)
    args = x.to(operand), weight.to(operand), scale, whole(256, device=device, dtype=bias_dtype), out_dtype
    try:
        f(*args)
    except (RuntimeError, ValueError):
        with pytest.raises((RuntimeError, ValueError)):
            compile_afresh(f)(*args)
    else:
        assert not any("scaled_mm" in call for call in check(f, *args).graphs[0].library_calls)


@sweep
def test_a_layer_is_not_computed_again_for_the_next_ones_scale(device):
    def f(x, first, second, scale):
        hidden = product(x, first, scale).float()
        return product((hidden / hidden.abs().amax() * 4).round().to(E4M3), second, scale)

    x, first, scale = operands(device, 16, 512, 1024)
    (graph,) = check(f, x, first, whole(128, 1024, device=device), scale, products="fused").graphs
    assert graph.stages["fuse-independent"].count('"loop.contract"') == 2
