"""A wide product whose result is used row by row runs in chunks."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from chunked import LOOP, ONCE, TWICE, compiled, loops, results

import braze
from braze.frontend.chunks import wide_products
from braze.frontend.fx import chunk_loop


def inputs(device, rows=(13,), columns=43, depth=12, dtype=torch.float32):
    x, w, bias = (torch.randn(shape, device=device) for shape in [(*rows, depth), (columns, depth), (columns,)])
    leaves = [each.to(dtype).requires_grad_() for each in (x, w / depth**0.5, bias)]
    return *leaves, torch.randint(columns, rows, device=device)


def plain(x, w, bias, labels):
    return F.cross_entropy(F.linear(x, w, bias).flatten(0, -2).float(), labels.flatten())


def capped(x, w, bias, labels):
    return F.cross_entropy(3 * torch.tanh(F.linear(x, w, bias) / 3), labels)


def capped_smoothed_weighted(x, w, bias, labels):
    logits = 3 * torch.tanh(F.linear(x, w, bias) / 3)
    weights = bias.detach().abs()
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), weights, ignore_index=5, label_smoothing=0.1)


def clipped_ratio(x, w, bias, labels):
    chosen = (x @ w.T.contiguous() * bias[0]).log_softmax(-1).gather(-1, labels[..., None]).squeeze(-1)
    return ((chosen + 4).exp().clamp(0.8, 1.2) * (labels[0] > 9)).mean()


def squared_with_z_loss(x, w, bias, labels):
    logits = F.linear(x, w).flatten(0, 1)
    return (F.cross_entropy(logits, labels.flatten(), reduction="sum") + logits.logsumexp(-1).square().mean()).log()


def unreduced(x, w, bias, labels):
    return F.cross_entropy(F.linear(x, w, bias).flatten(0, 1), labels.flatten(), reduction="none")


def preference(x, w, bias, labels):
    sequences = F.linear(x, w).log_softmax(-1).gather(-1, labels[..., None]).sum((1, 2))
    return F.logsigmoid(sequences - labels[:, 0]).sum()


def shifted(x, w, bias, labels):
    logits = F.linear(x, w, bias).float()[:, :-1].contiguous()
    return F.cross_entropy(logits.view(-1, logits.shape[-1]), labels[:, 1:].reshape(-1))


def shifted_log_probabilities(x, w, bias, labels):
    return (F.linear(x, w)[:, 1:] / 0.7).log_softmax(-1).gather(-1, labels[:, :-1, None])


def best_columns(x, w, bias, labels):
    logits = F.linear(x, w)[..., :40]
    return (logits.amax(-1) + logits.max(-1).values * (logits.argmax(-1) == labels)).sum(1).sin()


class ClipGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return grad.clamp(-0.01, 0.01)


def clipped_gradient(x, w, bias, labels):
    return F.cross_entropy(ClipGradient.apply(F.linear(x, w)).flatten(0, 1), labels.flatten())


def returned_logits(x, w, bias, labels):
    return F.linear(x, w).log_softmax(-1)


def over_columns(x, w, bias, labels):
    return F.linear(x, w).flatten(0, 1).logsumexp(0)


def centred_by_all_rows(x, w, bias, labels):
    logits = F.linear(x, w)
    return (logits - logits.sum((0, 1)) / 9).logsumexp(-1).sum()


def classes_in_the_middle(x, w, bias, labels):
    return F.cross_entropy(torch.einsum("btd,vd->btv", x, w).transpose(1, 2).float() / 2, labels, ignore_index=3)


def by_hand(x, w, bias, labels):
    logits = F.linear(x, w).flatten(0, 1)
    logits = logits - logits.max(-1, keepdim=True).values
    return (logits.exp().sum(-1).log() - logits[torch.arange(len(logits)), labels.flatten() - 20]).mean()


def distilled(x, w, bias, labels):
    teacher = F.linear(x.detach().sin(), w.detach(), bias.detach()).softmax(-1)
    return F.kl_div(F.linear(x, w).log_softmax(-1), teacher, reduction="batchmean")


def many_labels(x, w, bias, labels):
    logits = F.linear(x, w, bias)
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, 0.1).scatter(-1, labels[..., None], 1))


def after_a_positive(x, w, bias, labels):
    x = x.flatten(0, 1)
    logits = torch.cat([(x * w[0]).sum(1, keepdim=True), x @ w.T], 1) / 0.7
    return F.cross_entropy(logits, labels.flatten())


def pairs(x, w, bias, labels):
    logits = x.flatten(0, 1) @ w.T * bias[0]
    return -F.logsigmoid((2 * torch.eye(*logits.shape, device=x.device) - 1) * logits).mean()


sweep = pytest.mark.sweep


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        pytest.param(capped_smoothed_weighted, ONCE, marks=sweep),
        pytest.param(clipped_ratio, ONCE, marks=sweep),
        pytest.param(squared_with_z_loss, ONCE, marks=sweep),
        pytest.param(unreduced, TWICE, marks=sweep),
        pytest.param(preference, TWICE, marks=sweep),
        (shifted, ONCE),
        pytest.param(shifted_log_probabilities, TWICE, marks=sweep),
        (clipped_gradient, TWICE),
        pytest.param(best_columns, TWICE, marks=sweep),
        (returned_logits, []),
        pytest.param(over_columns, TWICE, marks=sweep),
        pytest.param(centred_by_all_rows, TWICE, marks=sweep),
        (distilled, ONCE),
        pytest.param(after_a_positive, ONCE, marks=sweep),
        *(pytest.param(f, ONCE, marks=sweep) for f in (classes_in_the_middle, by_hand, many_labels, pairs)),
    ],
)
def test_gradients_come_with_the_loss_only_if_one_scalar_scales_them(device, f, expected):
    assert loops(f, inputs(device, (2, 7))) == expected


@pytest.mark.parametrize(
    "f", [plain, *(pytest.param(f, marks=sweep) for f in (unreduced, shifted, classes_in_the_middle, distilled, pairs))]
)
def test_one_body_serves_all_sizes(device, each_target, f):
    calls = inputs(device, (2, 7)), inputs(device, (3, 7), 50, 9), inputs(device, (2, 3))
    assert loops(f, *calls, dynamic=True) == (TWICE if f is unreduced else ONCE)


def test_the_gradient_overwrites_the_logits(device):
    args = inputs(device, (40,), 500, 24)
    with braze.explain() as report:
        results(compiled(capped), args)
    losses, gradients = (graph.peak_bytes for graph in report.graphs if graph.kind == "body")
    chunk = 16 * 500 * 4
    assert chunk <= losses < 1.25 * chunk
    assert gradients < 0.25 * chunk


def test_a_cached_graph_keeps_its_loop(device, monkeypatch):
    args = inputs(device)
    first = results(compiled(plain), args)
    monkeypatch.delattr(wide_products, "_chunk")
    torch.testing.assert_close(results(compiled(plain), args), first, rtol=0, atol=0)


def shifted_remainder(x, w, bias, labels):
    logits = F.linear(x, w)[:, 1:]
    return (logits * (logits.argmax(-1, keepdim=True) % (labels[:, 1:, None] + 1))).logsumexp(-1).sum()


def shifted_computed_index(x, w, bias, labels):
    logits = F.linear(x, w)[:, 1:]
    return logits.gather(2, torch.minimum(logits.argmax(-1, keepdim=True) + 1, labels[:, 1:, None] + 1) - 1).sum()


@pytest.mark.sweep
@pytest.mark.parametrize("f", [shifted_remainder, shifted_computed_index])
def test_rows_that_are_sliced_away_fail_no_check(device, f):
    assert loops(f, inputs(device, (3, 7))) == []


def test_inference(device):
    assert loops(plain, [x.detach() for x in inputs(device)], verify=True) == ["inference"]


@pytest.mark.parametrize("products", [pytest.param("auto", marks=sweep), "library"])
def test_small_products_are_left_whole(device, products):
    assert loops(plain, inputs(device), products=products) == []


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 0.7), pytest.param(torch.float16, 1024.0, marks=sweep)])
@pytest.mark.parametrize("roundings", [pytest.param(4, marks=sweep), 1])
def test_autocast_is_as_near_to_float64_as_eager(device, monkeypatch, dtype, scale, roundings):
    """With one rounding allowed, the weights' gradient is added up in f32. The columns need padding."""
    monkeypatch.setattr(chunk_loop, "MOST_ROUNDINGS", roundings)

    def f(*args):
        with torch.autocast(device, dtype):
            return plain(*args)

    args = inputs(device, (23,))
    exact = results(plain, [x.double() if x.requires_grad else x for x in args], scale)
    with braze.explain() as report:
        ours = results(compiled(f), args, scale)
    assert [graph.kind for graph in report.graphs if LOOP in graph.library_calls] == (ONCE if scale < 1 else TWICE)
    for got, eager, wanted in list(zip(ours, results(f, args, scale), exact, strict=True))[1:]:
        assert (got - wanted).norm() <= 2 * (eager - wanted).norm()


def test_a_retained_graph_gives_its_gradients_twice(device):
    args = inputs(device)
    loss = compiled(plain)(*args) * 3
    first = [grad.clone() for grad in torch.autograd.grad(loss, args[:3], retain_graph=True)]
    torch.testing.assert_close(list(torch.autograd.grad(loss, args[:3])), first, rtol=0, atol=0)


def test_chunks_cover_the_rows_and_none_has_one_row():
    for rows in range(2, 200):
        for most in (2, 5, 16, 40):
            edges = chunk_loop.bounds(rows, most, spare=8)
            heights = [stop - start for start, stop in itertools.pairwise(edges)]
            assert (edges[0], edges[-1]) == (0, rows)
            assert 2 <= min(heights) <= max(heights) <= most + 8 + chunk_loop.ROW_STEP


def peak_bytes(work):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [8192, 32768])
def test_memory_does_not_grow_with_the_logits(rows):
    args = inputs("cuda", (rows,), 128256, 2048, torch.bfloat16)
    run = compiled(plain, products="auto")
    first, second = results(run, args), []
    # The gradient of the bias is ATen's sum of each chunk, which takes scratch memory.
    chunk = args[1].new_empty(2048, 128256)
    scratch = peak_bytes(lambda: chunk.sum(0, dtype=torch.float32))
    copies = 1 if rows == 8192 else 2
    most = copies * args[1].nbytes + wide_products.CHUNK_BYTES + args[0].nbytes + scratch + (128 << 20)
    assert peak_bytes(lambda: second.extend(results(run, args))) <= most
    assert all(torch.equal(*pair) for pair in zip(first, second, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "columns"), [(8192, 128256), (32768, 50257)])
def test_large_gradients_are_as_near_to_float32_as_eager(rows, columns):
    """The first adds up the weights' gradient in bfloat16. The second does in f32, and is padded."""
    args = inputs("cuda", (rows,), columns, 1024, torch.bfloat16)
    exact = results(plain, [x.detach().float().requires_grad_() if x.requires_grad else x for x in args], 1.0)
    with braze.explain() as report:
        ours = results(compiled(plain, products="auto"), args, 1.0)
    assert LOOP in report.graphs[0].library_calls
    for got, eager, wanted in list(zip(ours, results(plain, args, 1.0), exact, strict=True))[1:]:
        assert (got - wanted).norm() <= 2 * (eager - wanted).norm()


def test_padded_gradients_in_chunks_of_unequal_heights():
    """Only a GPU's rows are padded. Padding a gradient must not fix the height of the body."""

    def f(x, w, bias):
        return F.linear(x, w, bias).amax(-1)

    # Small integers, so that nothing is rounded.
    x, w, bias = torch.arange(32).view(16, 2) % 3, torch.arange(28).view(14, 2) % 2, torch.arange(14)
    args = [each.bfloat16().requires_grad_() for each in (x, w, bias)]
    with braze.explain() as report:
        torch.testing.assert_close(results(compiled(f, simulate="sm_90"), args, 2), results(f, args, 2), rtol=0, atol=0)
    assert [graph.kind for graph in report.graphs if LOOP in graph.library_calls] == ["forward", "backward"]


def by_distance(queries, points):
    nearest = torch.cdist(queries, points).topk(4, largest=False)
    return points[nearest.indices] / (nearest.values[..., None] + 1)


def by_pairs(queries, points):
    return (queries[:, None] - points).abs().sum(-1).topk(6, largest=False).indices


def by_batches(queries, points):
    clouds = queries.view(6, -1, 3)
    return (clouds @ clouds.mT).topk(3, dim=2).indices


def beside_a_mask(queries, points):
    hidden = (points[:, 0] > 2).expand(len(queries), -1)
    return (queries[:, :1] - points[:, 0]).abs().masked_fill(hidden, 9).topk(3, largest=False)


def test_a_search_whose_first_dimension_is_not_the_queries_runs_whole():
    queries, clouds = torch.randn(20, 2), torch.randn(20, 20, 2)
    assert loops(lambda x, y: torch.cdist(x, y, p=1).topk(3), (queries, clouds), simulate=None) == []


@pytest.mark.parametrize("search", [by_distance, by_pairs, by_batches, beside_a_mask])
def test_a_search_runs_in_chunks_and_keeps_eagers_order_of_ties(search):
    queries, points = (torch.randint(-3, 4, (count, 3)).float() for count in (60, 300))
    assert loops(search, (queries, points), simulate=None) == ["inference"]


def test_a_large_search_runs_in_chunks_unasked_and_has_gradients(monkeypatch):
    def attend(queries, points):
        best = (queries @ points.T).topk(4)
        return (best.values.softmax(-1)[..., None] * points[best.indices]).sum(1)

    monkeypatch.setattr(wide_products, "CPU_SEARCH_BYTES", 1 << 16)
    args = tuple(torch.randn(count, 40, requires_grad=True) for count in (600, 200))
    assert loops(by_pairs, args, products="auto", simulate=None) == ["inference"]
    assert loops(attend, args, products="auto", simulate=None) == ["forward"]
