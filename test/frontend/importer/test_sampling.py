"""The draw of a token, in generated code."""

import math

import pytest
import torch
from support import compile_afresh

import braze

DRAWS = 4000


def chances(logits, temperature=0.7, top_k=6, top_p=0.9):
    best, tokens = (logits / temperature).topk(top_k)
    shares = best.softmax(-1)
    return shares.masked_fill(shares.cumsum(-1) - shares > top_p, 0), tokens


def sample(logits):
    shares, tokens = chances(logits)
    return tokens.gather(-1, torch.multinomial(shares, 1))


def _assert_follows(drawn, logits):
    shares, tokens = chances(logits)
    expected = shares[shares > 0] / shares.sum() * len(drawn)
    counts = drawn.flatten().bincount(minlength=len(logits))[tokens[shares > 0]]
    # At most five degrees of freedom: chance exceeds this once in a million times.
    assert counts.sum() == len(drawn) and 2 < len(counts) < 6 and ((counts - expected) ** 2 / expected).sum() < 36


def test_tokens_follow_their_distribution_and_the_seed_and_can_be_replayed(device):
    logits, compiled = torch.linspace(0, 8, 20, device=device), compile_afresh(sample, replay=True)
    batch = logits.repeat(DRAWS, 1)
    with braze.explain() as report:
        torch.manual_seed(1)
        drawn = compiled(batch)
    _assert_follows(drawn, logits)
    assert report.graphs[0].not_replayed is None and not torch.equal(compiled(batch), drawn)
    torch.manual_seed(1)
    assert torch.equal(compiled(batch), drawn)


@pytest.mark.gpu
def test_each_replay_draws_afresh(device):
    logits, compiled = torch.linspace(0, 8, 20, device=device), compile_afresh(sample)
    with braze.explain() as report:
        drawn = torch.stack([compiled(logits).clone() for _ in range(DRAWS)])
    _assert_follows(drawn, logits)
    assert report.graphs[0].executor.graphs


def test_bad_probabilities_raise_on_a_cpu():
    draw = compile_afresh(lambda p: torch.multinomial(p, 1), simulate=None)
    assert draw(torch.tensor([[0, 1e-44, 0], [0, 0, 3e38]])).tolist() == [[1], [2]]
    for row in ([0, 0, 0], [1, -1, 1], [1, math.nan, 1], [1, math.inf, 1]):
        with pytest.raises(RuntimeError, match="multinomial needs finite probabilities"):
            draw(torch.tensor([[1.0, 1, 1], row]))
