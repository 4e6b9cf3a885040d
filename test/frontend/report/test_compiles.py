"""What a report says of Dynamo's graph breaks and recompiles."""

import pytest
import torch

import braze
from braze.frontend.report.findings import DYNAMIC


@pytest.fixture(autouse=True)
def afresh():
    torch.compiler.reset()


def compiled(f, **settings):
    return torch.compile(f, backend="braze", **settings)


def test_torchs_own_modules_are_told_apart_and_placed_at_their_call():
    first, second = (compiled(torch.nn.Sequential(torch.nn.Flatten(0))) for _ in range(2))
    with braze.explain() as report:
        first(torch.ones(2, 2)), second(torch.ones(3, 2))
        assert len(report.compiles) == 2 and not report.findings
        first(torch.ones(2, 2).double())
    ((title, place, *_),) = report.findings
    assert title == "Sequential was compiled 2 times" and place.startswith(__file__)


def test_every_kind_of_guard_is_shown_and_earlier_compiles_count():
    f = compiled(lambda x: x.t())
    f(torch.ones(3)), f(torch.ones(3).double())
    with braze.explain() as report:
        f(torch.ones(4))
    (found,) = report.findings
    assert "3 times" in found.title and "expected 3, actual 4" in found.cause and found.remedy == DYNAMIC


def test_the_limit_is_no_graph_break_and_only_sizes_can_be_dynamic():
    f = compiled(lambda x, size: x[: len(size)])
    with braze.explain() as report, torch._dynamo.config.patch(recompile_limit=2):
        for size in ("a", "bb", "ccc"):
            f(torch.ones(4), size)
    (found,) = report.findings
    assert "limit after 2 compiles" in found.title and "recompile_limit" in found.remedy and not report.breaks


def test_a_break_that_raises_leaves_nothing_to_eager():
    with braze.explain() as report, pytest.raises(torch._dynamo.exc.Unsupported):
        compiled(lambda x: (print(end=""), x.t()), fullgraph=True)(torch.ones(3))
    assert [found.title for found in report.findings] == ["A graph break"]


def test_torchs_own_breaks_are_not_the_users_to_remove():
    weight = torch.ones(2, requires_grad=True)
    weight.grad = torch.ones(2)
    with braze.explain() as report:
        compiled(torch.optim.SGD([weight]).step)()
    assert report.breaks and not report.findings and not any(each.hint for each in report.breaks)
