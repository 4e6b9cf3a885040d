"""Mutation, aliasing, views and storage."""

import torch
from cases import case

# Mutation and aliasing


@case()
def test_scatter_then_add_mirror(device):
    """An update that reads mirrored positions sees none of its own writes."""

    def f(table, rows, fresh):
        table[rows] = fresh
        table += table.flip(0)
        return table.sum(1)

    rows = torch.tensor([5, 0, 41], device=device)
    table = torch.randint(9, (48, 40), device=device).float()
    return f, [(table, rows, torch.full((3, 40), 20.0, device=device))]


@case()
def test_sliding_history_update(device):
    """Shifting a history buffer in either direction moves the old contents."""

    def f(newest_last, newest_first, frame):
        newest_last.copy_(torch.cat([newest_last, frame])[3:])
        newest_first.copy_(torch.cat([frame, newest_first])[:-3])

    return f, [tuple(torch.randn(n, 96, device=device) for n in (500, 500, 3))]


@case()
def test_snapshot_before_update(device):
    """A copy taken before its source is updated keeps the earlier values."""

    def f(backup, weights):
        backup[0:] = weights[0:]
        weights.mul_(0.5)

    return f, [(torch.zeros(6, 11, device=device), torch.randn(6, 11, device=device))]


@case()
def test_neutral_arithmetic_returns_new_storage(device):
    """Multiplying by one or subtracting zero does not hand back the input's storage."""

    def f(a, b):
        return a * 1, b - 0

    return f, [(torch.randn(21, device=device), torch.randn(21, device=device))]


# Views, strides and storage offsets


@case()
def test_views_of_offset_argument(device):
    """Views of an argument start from that argument's offset, call after call."""

    def f(x):
        return x[:, 3], x.diagonal(1) * 2

    stack = torch.randn(4, 7, 9, device=device)
    return f, [(stack[1],), (stack[3],), (stack[0],)]


@case()
def test_restride_slice_of_intermediate(device):
    """as_strided on a slice addresses the storage of the whole intermediate."""

    def f(x):
        every_third = (x * 3)[4::3]
        return every_third.as_strided((3, 2), (2, 1)) + 1

    return f, [(torch.arange(40.0, device=device),)]


@case()
def test_output_keeps_requested_row_pitch(device):
    """An output allocated with gaps between its rows keeps those strides."""

    def f(x):
        pitched = torch.empty_strided((5, 9), (13, 1), device=x.device)
        return pitched.copy_(x.tanh())

    return f, [(torch.randn(5, 9, device=device),)]
