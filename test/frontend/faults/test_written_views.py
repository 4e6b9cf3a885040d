"""Writes through `unfold` and `expand`. As torch traces them, they clear or round elements of the base."""

import pytest
import torch
from support import compare, compile_afresh


@pytest.mark.parametrize(("size", "step", "dynamic"), [(3, 3, False), (3, 3, True), (1, 2, False)])
def test_elements_in_no_window_are_kept(size, step, dynamic):
    def f(x):
        windows = x.unfold(1, size, step)
        windows.sub_(windows.amax(0, keepdim=True))
        windows[1::2, :, 0] = -2
        return x * 2

    x = torch.randint(1, 50, (4, 7))
    with pytest.warns(UserWarning, match="writes through an unfold"):
        compare(f, compile_afresh(f, dynamic=dynamic), (x,))


def test_gradients_pass_through_elements_in_no_window():
    def f(x):
        y = x.sin()
        y.unfold(0, 2, 3).mul_(3)
        return y

    with pytest.warns(UserWarning, match="writes through an unfold"):
        compare(f, compile_afresh(f), (torch.randn(8),), grad=True)


def test_windows_that_cover_their_base_are_compiled_until_they_do_not():
    def f(x):
        x.unfold(-2, 3, 3).neg_()

    compiled, x = compile_afresh(f, dynamic=True, strict=True), torch.arange(60.0).view(12, 5)
    compare(f, compiled, (x,))
    assert x.signbit().all()
    with pytest.raises(Exception, match="strict, and a graph that writes through an unfold"):
        compiled(torch.ones(13, 5))


def test_a_write_through_windows_keeps_permuted_strides():
    def f(x):
        windows = x.unfold(0, 3, 3)
        windows[:, :, 1:] = 1
        return windows.isnan(), x * 2

    compare(f, compile_afresh(f, strict=True), (torch.randn(5, 6).t(),))


def test_windows_that_are_only_read_are_compiled():
    def f(x):
        return x.unfold(1, 3, 3) * 2, x.unfold(0, 1, 2).sin()

    compare(f, compile_afresh(f, strict=True), (torch.randn(4, 7),), grad=True)


def test_a_write_through_an_expansion_that_repeats_nothing_is_exact():
    def f(x, y):
        x.expand(1, 1, -1).contiguous()[0, :, :2] = 1
        torch.mul(x, 3, out=torch.broadcast_to(y, x.shape))
        return x.expand(2, 3).clone().add_(1), torch.nn.functional.relu(x.expand(2, 3), inplace=False)

    x = torch.tensor([1e10, torch.nan, 3])
    compare(f, compile_afresh(f, strict=True), (x, x.flip(0)))


def test_a_write_to_one_copy_of_a_repeated_element_is_exact():
    def f(x):
        x.expand(4, 3)[1].fill_(1)

    with pytest.warns(UserWarning, match="writes through an expanded tensor"):
        compare(f, compile_afresh(f), (torch.tensor([1e10, torch.nan, 3]),))


def test_an_expansion_is_reshaped_in_place_or_batched():
    def reshaped(x):
        return (x * 2).expand(1, 3).unsqueeze_(0).fill_(1)

    batched = torch.vmap(lambda row: row.expand(2, 3) * 2)
    with pytest.warns(UserWarning, match="writes through an expanded tensor"):
        compare(reshaped, compile_afresh(reshaped), (torch.full((3,), 1e10),))
    compare(batched, compile_afresh(batched, strict=True), (torch.randn(4, 3),))
