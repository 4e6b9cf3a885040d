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


@case()
def test_scatter_into_expanded_base(device):
    """A scatter into a broadcast tensor gives every element of its result a place of its own."""

    def f(row, piece):
        base = row.expand(6, 6)
        return base.select_scatter(piece, 0, 2), base.diagonal_scatter(piece).t()[1:]

    return f, [(torch.randn(6, device=device), torch.randn(6, device=device))]


@case()
def test_restride_after_a_view_as_integers(device):
    """as_strided counts from the start of the storage, through a slice and a change of type."""

    def f(x):
        return (x * 2)[1:].view(torch.int32).as_strided((3,), (2,), 1) + 1

    return f, [(torch.randn(5, 6, device=device),)]


@case()
def test_restride_reaches_around_a_scattered_slice(device):
    """A scatter into a slice carries along the rest of the storage, where as_strided finds it."""

    def f(x, row):
        updated = (x * 2)[2:, :4].select_scatter(row, 0, 1)
        return updated.as_strided((9,), (1,), 15) + 1

    return f, [(torch.randn(6, 8, device=device), torch.randn(4, device=device))]


@case()
def test_update_through_a_view_of_another_type(device):
    """Two views of one memory with different types see each other's writes."""

    def f(x):
        x.view(torch.int32).bitwise_and_(0x7FFFFFFF)
        doubled = x * 2
        bits = doubled.view(torch.int32)
        doubled.add_(1)
        return bits >> 23, bits

    return f, [(torch.randn(5, 9, device=device),)]


# Results written into arguments


@case()
def test_scattered_result_outlives_its_write_back(device):
    """A result that is also copied into an argument shares no memory with it."""

    def f(x, rows):
        merged = x.slice_scatter(rows, 0, 1, 3)
        x.copy_(merged)
        return merged

    return f, [(torch.randn(5, 9, device=device), torch.randn(2, 9, device=device))]


@case()
def test_foreach_update_from_rearranged_self(device):
    """An in-place foreach op reads old values at other positions, and heeds alpha."""

    def f(a, b):
        torch._foreach_sub_([a, b], [a.flip(0), b.t() * 1], alpha=3)

    return f, [(torch.randint(9, (40, 33), device=device).float(), torch.randint(9, (37, 37), device=device))]


@case()
def test_out_arguments(device):
    """`out=` may name an operand, a row of another tensor, or a tensor of a wider type."""

    def f(x, table, wide):
        torch.mul(x[0], 2, out=table[1])
        torch.add(x, table, out=wide)
        return torch.cumsum(x, 0, out=x)

    return f, [(*(torch.randn(4, 7, device=device) for _ in range(2)), torch.zeros(4, 7, device=device).double())]


@case()
def test_restride_after_updating_a_misaligned_window(device):
    """`as_strided` reaches the elements around an argument, after part of the argument has been written."""

    def f(x):
        x[0] = 1
        return x.as_strided((4,), (2,)) * 1

    return f, [(torch.randn(9, 6, device=device)[:, 1:5],)]


@case()
def test_scatter_into_overlapping_windows(device):
    """A scatter keeps its base's strides, so a write shows in every window that holds the element."""

    def f(x, row):
        return x.unfold(0, 3, 1).select_scatter(row, 0, 2) * 2

    return f, [(torch.randn(9, device=device), torch.randn(3, device=device))]


@case(grad=True, dynamic=True)
def test_a_write_in_place_keeps_permuted_strides(device):
    """The pure forms of these ops give contiguous results."""

    def f(x, y):
        at = torch.arange(4, device=device).flip(0)
        viewed = y * 2
        viewed.t().cumsum_(0)
        chained = (x + 1).masked_fill_(y > 0, 1).tril_()
        return (x * 2).index_copy_(1, at, y), (x * 3).zero_() + 1, chained, viewed

    return f, [(torch.randn(4, 4, device=device).t(), torch.randn(4, 4, device=device))]


@case(dynamic=True)
def test_what_is_computed_from_a_written_input_has_its_strides(device):
    def f(permuted, spaced, plain, rows):
        permuted.masked_fill_(permuted > 0, -2)
        spaced.index_copy_(0, torch.arange(2, device=device), rows)
        plain.t().cumsum_(0)
        return permuted * permuted, spaced + 1, plain * 2

    x, y, z = torch.randn(3, 4, 6, device=device)
    return f, [(x.clone().t(), y.clone()[:, :5].t(), z.clone(), torch.randn(2, 4, device=device))]


@case()
def test_views_of_written_arguments_that_overlap_are_returned(device):
    """AOTAutograd merges such arguments into their base, and would take the views of that."""

    def f(a, b):
        a.add_(1)
        return a.flatten(1), a.view(-1)[:4], b.view(-1)[:4], b.t()

    base = torch.arange(48.0, device=device).view(12, 4)
    return f, [(base[2:6], base[5:9])]


@case()
def test_writes_to_float64_numbers_on_the_host(device):
    """Tracing keeps the value of such a tensor, as it does for a Python float."""

    def f(x, steps, total):
        steps.add_(1)
        total.view(1).mul_(3)
        return x * steps + total.item()

    numbers = (torch.tensor(value, dtype=torch.float64) for value in (0.25, 2.0, 7.0, 5.0))
    return f, [(torch.ones(3, device=device), next(numbers), next(numbers)) for _ in range(2)]


@case(rtol=1e-5, atol=1e-5)
def test_a_written_input_whose_maximum_scales_a_larger_result(device):
    """Each program along the rows takes that maximum for itself."""

    def f(z, x, y):
        top, peak, columns = x.amax(), y.amax(), z.amax(0)
        results = z * top, (z - columns) * peak
        x.div_(top)
        y.copy_(y / peak + columns)
        return results

    return f, [(torch.randn(8192, 64, device=device), *(torch.rand(64, device=device) + 2 for _ in range(2)))]
