"""Positions: those that ops find, and those that they read and write."""

import torch
import torch.nn.functional as F
from cases import INF, NAN, case, refused

# argmax and argmin


@case()
def test_ties_pick_first_index(device):
    """Among equal extrema the lowest index wins, along any axis."""

    def f(x):
        return x.argmax(0), x.argmin(1), x.argmax()

    return f, [(torch.randint(3, (67, 1100), device=device).float(),)]


@case()
def test_flat_index_follows_logical_order(device):
    """A flat index counts in logical order, whatever the memory order."""

    def f(x):
        shifted = x.permute(2, 0, 1) * 2 - 1
        return shifted.argmax(), shifted.argmin()

    return f, [(torch.randn(3, 10, 7, device=device),)]


# Gather, scatter, cat and pad


@case()
def test_negative_indices_count_from_end(device):
    """Negative indices wrap, whether they are literals or tensor values."""

    def f(x, picks):
        return x[:, [-2]] + 1, x[:, picks] * 2

    return f, [(torch.randn(2, 9, 20, device=device), torch.tensor([-9, 4, -1], device=device))]


@case()
def test_repeated_index_updates_once(device):
    """An augmented assignment through repeated indices reads only the old values."""

    def f(x):
        x[[0, 0, 0]] *= 3
        return x + 1

    return f, [(torch.randn(n, 10, device=device),) for n in (1, 4)]


@case()
def test_crop_by_negative_padding(device):
    """Negative padding crops an intermediate that then feeds a matrix product."""

    def f(x, w):
        return F.pad(x.relu() + 1, (0, -45)) @ w

    x = torch.randint(-4, 5, (6, 57), device=device).float()
    return f, [(x, torch.randint(-2, 3, (12, 7), device=device).float())]


@case()
def test_updates_through_masks_and_skipped_axes(device):
    """index_put accumulates through repeated indices or a mask, on an axis other than the first."""

    def f(x, picks, mask, amount):
        put = torch.ops.aten.index_put
        return put(x, [None, picks], x[:, :1], True), put(x, [None, mask], amount, True)

    x, picks = torch.randint(9, (5, 7), device=device).float(), torch.tensor([2, -5, 0], device=device)
    return f, [(x, picks, x[0] > 3, torch.tensor(2.5, device=device))]


@case()
def test_scatter_of_one_number_counts_each_index_once(device):
    """Spare lanes add nothing, although neither the value nor the address depends on the lane."""

    def f(amount):
        rows = torch.zeros(37, dtype=torch.int64, device=amount.device)
        return amount.new_zeros(2).index_add(0, rows, amount.expand(37))

    return f, [(torch.tensor([1.5], device=device),)]


@case()
def test_padding_hides_divisions_and_lookups(device):
    """Positions in the padding divide by no zero and check no index."""

    def f(table, counts):
        return F.pad(table[12 // counts - 13], (3, 5), value=2.0)

    return f, [(torch.randn(13, device=device), torch.randint(1, 13, (21,), device=device))]


def test_scatter_into_a_constant_checks_its_index():
    """One index a row is out of range as any other is. On a GPU the error would end the process."""
    for bad in (4, -1):
        refused(lambda at: torch.zeros(2, 4).scatter(1, at, 1.0), torch.tensor([[0], [bad]]), match="out of bounds")


def test_piece_of_the_wrong_shape_is_refused(device):
    """A piece that does not fit its slice is an error, even if it has the shape of the whole."""
    refused(lambda x: x.slice_scatter(x + 1, 0, 0, 1), torch.ones(3, 4, device=device), match="size")


@case()
def test_slices_beyond_both_ends(device):
    """Bounds outside a tensor are clipped, in a read and in a write."""

    def f(x):
        return x[-99:2] + 1, x[3:1] + 1, x.slice_scatter(x[:, :2] * 2, 1, -5, 99, 3), x.roll((9, -13), (0, 1))

    return f, [(torch.randn(4, 6, device=device),)]


# Windows and resampling


@case()
def test_windows_that_overhang(device):
    """The last window of ceil_mode averages over what it covers, and a dilated one finds a real element."""

    def f(x):
        average = F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)
        return average, *F.max_pool2d(x, 2, 3, 1, dilation=2, ceil_mode=True, return_indices=True)

    return f, [(-torch.rand(1, 2, 6, 8, device=device),)]


@case()
def test_border_padding_keeps_channels_last(device):
    """Reflected and replicated borders, which may also crop, leave the layout that eager leaves."""

    def f(x):
        return F.pad(x, (2, -1, 0, 3), "reflect"), F.pad(x, (-2, 4, 1, 0), "replicate")

    return f, [(torch.randn(2, 3, 5, 6, device=device).contiguous(memory_format=torch.channels_last),)]


@case()
def test_nearest_neighbours_at_exact_boundaries(device):
    """Where a source position is a whole number, rounding picks the same pixel as eager."""

    def f(x):
        return F.interpolate(x, 49), F.interpolate(x, 21, mode="nearest-exact")

    return f, [(torch.randn(1, 2, 14, device=device),)]


@case()
def test_sampling_at_nan(device):
    """With border padding, a NaN coordinate reads the first pixel."""

    def f(image, grid):
        return F.grid_sample(image, grid, "nearest", "border", align_corners=False)

    grid = torch.tensor([[[[NAN, 0.1], [0.6, NAN], [5.0, -INF]]]], device=device)
    return f, [(torch.randn(1, 2, 4, 5, device=device), grid)]


@case()
def test_narrow_grid_rounds_its_coordinates(device):
    """Sampling in bf16 reads where eager's rounded coordinates point."""
    image, grid = torch.randn(1, 2, 40, 40, device=device), torch.rand(1, 5, 5, 2, device=device) * 2 - 1
    return lambda x, at: F.grid_sample(x, at, align_corners=False), [(image.bfloat16(), grid.bfloat16())]
