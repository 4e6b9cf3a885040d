"""Library calls in a graph: their results go into given buffers, and their dropout follows torch's generator."""

import threading

import pytest
import torch
import torch.nn.functional as F
from support import compile_afresh
from torch.nn.attention import SDPBackend, sdpa_kernel

import braze
from braze.passes.host import capture
from braze.runtime.replay import results

aten = torch.ops.aten
BACKENDS = pytest.mark.parametrize("backend", ["CUDNN_ATTENTION", "FLASH_ATTENTION"])


def copies_in_filling(op, args, kept, monkeypatch):
    """Checks the results at the positions `kept`, and counts those that were copied."""
    want, copies = op(*args), []
    want = [want] if isinstance(want, torch.Tensor) else want
    buffers = [torch.full_like(x, 7) if at in kept else None for at, x in enumerate(want)]
    copy = torch.Tensor.copy_
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "copy_", lambda target, source: copies.append(0) or copy(target, source))
        got = results.fill(op, buffers, *args)
    for at, buffer in enumerate(buffers):
        assert buffer is None or got[at] is buffer
        if at in kept or len(want) == 2:
            torch.testing.assert_close(got[at], want[at])
    return len(copies)


def test_attention_writes_into_the_buffers(device, monkeypatch):
    q, k, v = torch.randn(3, 2, 64, 2, 64, device=device, dtype=torch.bfloat16).transpose(2, 3)
    q, k, v = (x.clone() for x in (q, k, v))
    if device == "cpu":
        calls = [(aten._scaled_dot_product_flash_attention_for_cpu.default, (q, k, v))]
    else:
        calls = [
            (aten._scaled_dot_product_flash_attention.default, (q, k, v)),
            (aten._scaled_dot_product_cudnn_attention.default, (q, k, v, None, True)),
            (aten._scaled_dot_product_efficient_attention.default, (q, k, v, None, True)),
        ]
    assert [copies_in_filling(op, args, (0, 1), monkeypatch) for op, args in calls] == [0] * len(calls)


@pytest.mark.gpu
def test_a_grouped_product_writes_into_the_buffer(device, monkeypatch):
    x, w = (torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in ((64, 32), (2, 48, 32)))
    ends = torch.tensor([16, 64], device=device, dtype=torch.int32)
    assert copies_in_filling(aten._grouped_mm.default, (x, w.mT, ends), (0,), monkeypatch) == 0


def test_any_other_result_is_copied(device, monkeypatch):
    assert copies_in_filling(aten.sort.default, (torch.randn(9, device=device),), (1,), monkeypatch) == 1


LIBRARY = torch.library.Library("braze_buffers", "DEF")
LIBRARY.define("crossed(Tensor x) -> (Tensor, Tensor)")


@torch.library.impl(LIBRARY, "crossed", "CompositeExplicitAutograd")
def crossed(x):
    second, first = torch.empty_like(x), torch.empty_like(x)
    return torch.sin(x, out=first).mT, torch.cos(x, out=second)


@pytest.mark.parametrize("kept", [(0,), (0, 1)])
def test_a_result_in_the_buffer_of_another_is_moved(device, monkeypatch, kept):
    monkeypatch.setattr(results, "_takes_buffers", lambda name: "crossed" in name)
    op, x = torch.ops.braze_buffers.crossed.default, torch.randn(4, 4, device=device)
    assert copies_in_filling(op, (x,), kept, monkeypatch) == len(kept)


def test_a_result_of_another_shape_is_an_error(device):
    with pytest.raises(RuntimeError, match=r"result 0 of aten.sort.default has the shape \[9\], not \[1, 9\]"):
        results.fill(aten.sort.default, [torch.empty(1, 9, device=device), None], torch.randn(9, device=device))


def attend(x, w):
    for _ in range(2):
        heads = (x @ w).tanh()
        x = F.scaled_dot_product_attention(heads, heads * 2, heads + 1, dropout_p=0.5)
    return x.sin()


def kernels_first(x, w):
    return attend(F.dropout(x, 0.5), w)


def attention_first(x, w):
    return F.dropout(attend(x, w), 0.5)


def trained(f, device, backend, **options):
    """Its report, and a function that gives the results of some steps from a seed, and the generator's next number."""

    def steps(seed):
        torch.manual_seed(seed)
        outputs, gradients = x.new_empty(6, *x.shape), w.new_empty(6, *w.shape)
        with sdpa_kernel(getattr(SDPBackend, backend)):
            for at in range(6):
                y = fast(x, w)
                outputs[at], gradients[at] = y.detach(), torch.autograd.grad(y, w, x)[0]
                del y
        return outputs, gradients, torch.rand((), device=device).item()

    torch.manual_seed(0)
    x, w = (torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in ((2, 2, 64, 64), (64, 64)))
    w = (w / 8).requires_grad_()
    fast = compile_afresh(f, products="library", **options)
    with braze.explain() as report:
        steps(0)
    return report, steps


@pytest.mark.gpu
@BACKENDS
@pytest.mark.parametrize(("f", "is_large"), [(kernels_first, False), (kernels_first, True), (attention_first, False)])
def test_dropout_in_attention_is_that_of_an_ordinary_call(device, counts, monkeypatch, backend, f, is_large):
    if is_large:
        monkeypatch.setattr(capture, "MOST_BYTES", 0)
    want = trained(f, device, backend, replay=False)[1](1)
    report, steps = trained(f, device, backend)
    steps(2)
    launched = counts["launch"]
    outputs, gradients, following = steps(1)
    assert torch.equal(outputs, want[0]) and len(outputs.unique(dim=0)) == 6 and following == want[2]
    assert (gradients - want[1]).norm() < 0.01 * want[1].norm()
    forward, is_whole = report.graphs[0], f is kernels_first and not is_large
    # How many of the calls find their addresses again is up to the allocator.
    assert counts["launch"] > launched and forward.executor.graphs and (forward.not_replayed is None) == is_whole


@pytest.mark.gpu
def test_attention_that_keeps_its_seed_on_the_host_is_left_out(device):
    want = trained(attend, device, "EFFICIENT_ATTENTION", replay=False)[1](1)
    report, steps = trained(attend, device, "EFFICIENT_ATTENTION")
    assert torch.equal(steps(1)[0], want[0]) and all("torch's generator" in g.not_replayed for g in report.graphs)


@pytest.mark.gpu
def test_the_generator_serves_others_during_a_capture_and_after_it_has_failed(device, monkeypatch):
    def meddling(op, buffers, *args, fill=results.fill, **kwargs):
        if op is not aten.sort.default:
            return fill(op, buffers, *args, **kwargs)
        other = threading.Thread(target=lambda: drawn.append(torch.rand(4, device=device)))
        other.start()
        other.join()
        return args[0].sum().item()

    drawn, x = [], torch.randn(2, 2, 64, 64, device=device, dtype=torch.bfloat16)
    monkeypatch.setattr(results, "fill", meddling)
    fast = compile_afresh(lambda x: attend(x, x[0, 0]).sort().values, products="library")
    with braze.explain() as report, sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        outputs = [fast(x).sum().item() for _ in range(5)]
    assert "its capture failed" in report.graphs[0].not_replayed and len(drawn) == 1 and len(set(outputs)) > 3
    held = torch.cuda.memory_reserved()
    torch.rand(1 << 26, device=device)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= held


@pytest.mark.gpu
def test_a_graph_that_draws_can_be_captured_again_and_in_inference_mode(device, counts):
    x = torch.randn(2, 2, 64, 64, device=device, dtype=torch.bfloat16)
    with braze.explain() as report, sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        compile_afresh(lambda x: attend(x, x[0, 0]), products="library")(x)
    executor = report.graphs[0].executor
    for is_inference in (True, False):
        executor.evict(x)
        with torch.inference_mode(is_inference):
            sums = [executor.run_boxed([x])[0].float().sum().item() for _ in range(6)]
        assert len(set(sums)) == 6 and executor.not_replayed is None
    assert counts["launch"] >= 4
