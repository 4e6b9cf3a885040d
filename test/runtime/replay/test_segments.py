"""What a pool reserves: the model of torch's allocator, and the segments that it leads to."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from support import compile_afresh

import braze
from braze.runtime.replay import lanes, segments

pytestmark = pytest.mark.usefixtures("default_products")

MIB = 1 << 20
# The small buffers split the large block that the first has left, so the last needs another.
BOTTLENECK = [(0, 96 * MIB), (1, 24 * MIB), (0, 0), (2, 24 * MIB), (1, 0), (3, 96 * MIB), (2, 0), (3, 0)]


def test_a_segment_for_a_small_buffer_saves_a_large_one():
    first = segments.first_segments(BOTTLENECK)
    assert first == [24 * MIB] * 2
    assert [segments.reserved_bytes(BOTTLENECK, given) // MIB for given in ([], first)] == [216, 144]


def test_none_is_added_where_free_blocks_merge():
    requests = [(0, 48 * MIB), (0, 0), (1, 24 * MIB), (2, 24 * MIB), (1, 0), (2, 0), (3, 48 * MIB)]
    assert segments.reserved_bytes(requests, []) == 48 * MIB
    assert segments.first_segments(requests) == segments.first_segments([]) == []


def test_an_output_is_no_request(device):
    x, w = torch.randn(1024, 512, device=device), torch.randn(512, 512, device=device)
    with braze.explain() as report:
        torch.compiler.reset()
        torch.compile(lambda: x @ w @ w, backend="braze", options={"simulate": None})()
    assert segments.pool_requests(report.graphs[0].executor.module, {}) == [(0, 2 * MIB), (0, 0)]


def reserved_in_pools():
    return sum(each["total_size"] for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"]))


@pytest.mark.gpu
def test_the_model_agrees_with_the_allocator(device):
    draw, requests, live, pool = random.Random(0), [], {}, lanes.Pool(0)
    with pool:
        for number in range(40):
            requests.append((number, draw.randrange(3, 120) * MIB // 2))
            live[number] = torch.empty(requests[-1][1], dtype=torch.uint8, device=device)
            if len(live) > 4:
                requests.append((draw.choice(list(live)), 0))
                del live[requests[-1][0]]
    assert sum(map(len, pool.segments())) == segments.reserved_bytes(requests, [])


@pytest.mark.gpu
@pytest.mark.parametrize("cudnn", [True, False])
def test_convolutions_get_a_workspace_of_cublas_only_if_they_use_it(device, monkeypatch, cudnn):
    def f(x, w):
        return F.conv2d(F.conv2d(x.sin(), w).tanh(), w).cos()

    monkeypatch.setattr(lanes, "_lanes", {})
    x, w = torch.randn(2, 8, 16, 16, device=device), torch.randn(8, 8, 3, 3, device=device)
    fast, held = compile_afresh(f), reserved_in_pools()
    with torch.backends.cudnn.flags(enabled=cudnn):
        assert all(torch.equal(*pair) for pair in itertools.pairwise(fast(x, w) for _ in range(6)))
    (lane,) = lanes._lanes.values()
    # Some releases keep no workspace.
    ours = [each for each in torch.cuda.memory_snapshot() if each["stream"] == lane.streams[0].cuda_stream]
    assert bool(lane._kept) == any(each["allocated_size"] for each in ours)
    assert not cudnn or (reserved_in_pools() - held < 16 * MIB and not lane._kept)
