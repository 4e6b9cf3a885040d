"""A floor counts no work that a kernel may skip."""

import pytest
import torch
import torch.nn.functional as F
from support import compile_afresh

import braze
from braze.runtime.kernels.floors import kernel_load


def load_of(f, *args):
    with braze.explain() as report:
        compile_afresh(f)(*args)
    module = report.graphs[0].executor.module
    loads = [kernel_load(module, name, {}) for name in module.kernels]
    return sum(load.bytes for load in loads), sum(load.operations for load in loads)


def test_bags_may_be_short_and_all_name_one_row(device):
    table, indices = torch.ones(500, 16, device=device), torch.zeros(64, dtype=torch.int64, device=device)
    moved, operations = load_of(F.embedding_bag, indices, table, torch.arange(0, 64, 2, device=device))
    assert 32 * 16 * 4 <= moved < table.nbytes / 4 and operations <= 2 * 64 * 16


@pytest.mark.parametrize(
    ("f", "elements"),
    [
        (lambda x, y: torch.cat([x.sin(), y.cos()], 1), 4 * 8 * 16),
        (lambda x, y: x.unfold(1, 4, 1).sum(-1), 8 * 16 + 8 * 13),
        (lambda x, y: x[:, 1:] - x[:, :-1], 8 * 16 + 8 * 15),
    ],
)
def test_an_element_of_a_view_counts_once_at_most(f, elements, device):
    x, y = (torch.ones(8, 64, device=device)[:, :16] for _ in range(2))
    assert 0.9 * 4 * elements <= load_of(f, x, y)[0] <= 4 * elements
