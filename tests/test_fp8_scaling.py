"""Delayed scaling, and scaling from the tensor at hand."""

import math

import pytest
import torch

from foveal import fp8
from support.features import normal
from support.fp8 import E4M3, E5M2, FORMATS, assert_same_codes, saturated


def updated(device, history, dtype=E4M3, before=3.0, **options):
    history = torch.as_tensor(history, dtype=torch.float32).to(device)
    scale, descale = [torch.full_like(history[0], value) for value in (before, 7.0)]
    fp8.update_scales(history, scale, descale, dtype, **options)
    return history, scale, descale


@pytest.mark.parametrize("length", [1, 2, 255, 256, 257, 1024])
@pytest.mark.parametrize("rule", ["max", "most_recent"])
def test_the_history_gives_the_scale_and_moves_up(device, length, rule):
    before = (4 * normal(device, length, 5)).exp()
    history, scale, descale = updated(device, before.clone(), E5M2, margin=2, rule=rule)
    amaxes = (before.amax(0) if rule == "max" else before[0]).tolist()
    assert scale.tolist() == [2.0 ** (math.floor(math.log2(57344 / x)) - 2) for x in amaxes]
    assert torch.equal(descale, 1 / scale)
    expected = before.roll(-1, 0)
    expected[0] = 0
    assert torch.equal(history, expected)


def test_the_largest_is_found_in_any_row(device):
    history = 1 + 447 * torch.eye(300)
    assert updated(device, history)[1].tolist() == [1] * 300


@pytest.mark.parametrize("bad", [0, math.inf, math.nan])
@pytest.mark.parametrize("rule", ["max", "most_recent"])
def test_a_useless_amax_keeps_the_scale(device, bad, rule):
    _, scale, descale = updated(device, [[bad, 448], [0, 0]], before=4.0, rule=rule)
    assert scale.tolist() == [4, 1]
    assert descale.tolist() == [0.25, 1]


def test_the_scale_never_takes_the_amax_past_the_format(device):
    amax = torch.tensor([448.0, 224.0, 3.5]).nextafter(torch.tensor(math.inf))
    assert updated(device, amax[None])[1].tolist() == [0.5, 1, 64]
    amax = (9 * normal(device, 1, 500)).exp()
    scale = updated(device, amax.clone(), power_of_two=False, margin=1)[1]
    product = scale.double() * amax[0].double()
    assert ((product <= 224) & (product > 224 * (1 - 2.0**-23))).all()


@pytest.mark.parametrize("power_of_two", [True, False])
def test_scales_and_descales_stay_finite(device, power_of_two):
    _, scale, descale = updated(device, [[1e-38, 1e-45]], power_of_two=power_of_two)
    assert scale.tolist() == [2.0**126] * 2
    assert descale.tolist() == [2.0**-126] * 2
    _, scale, descale = updated(device, [[3e38]], margin=100, power_of_two=power_of_two)
    assert (scale.item(), descale.item()) == (2.0**-126, 2.0**126)


def test_a_given_amax_and_kept_descales(device):
    options = {
        "amax": torch.tensor([112.0, 56.0], device=device),
        "keep_descale": torch.tensor([False, True], device=device),
    }
    history, scale, descale = updated(device, [[1, 2], [3, 4]], **options)
    assert (scale.tolist(), descale.tolist()) == ([4, 8], [0.25, 7])
    assert history.tolist() == [[0, 0], [1, 2]]


def test_slices_of_larger_tables(device):
    history = torch.full((4, 6), 7.0, device=device)
    scales = torch.zeros(3, 2, device=device)
    fp8.update_scales(history[:, ::2], scales[:, 0], scales[:, 1], E4M3)
    assert scales.tolist() == [[64, 1 / 64]] * 3
    assert history[0].tolist() == [0, 7] * 3


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("largest", [1e-38, 1e-20, 1.0, 1e30])
def test_the_current_scale_fills_the_format(device, dtype, largest):
    x = normal(device, 5, 77)
    x = x / x.abs().max() * largest
    scale, descale = fp8.current_scale(x, dtype)
    limit = torch.finfo(dtype).max
    assert scale.item() == min(2.0 ** math.floor(math.log2(limit / largest)), 2.0**126)
    codes = fp8.cast(x, dtype, scale=scale)
    assert_same_codes(codes, saturated(x * scale, dtype))
    error = fp8.cast(codes, x.dtype, descale=descale).double() - x.double()
    assert error.abs().max() <= largest * torch.finfo(dtype).eps / 2


@pytest.mark.parametrize("size", [0, 9])
def test_the_current_scale_of_zeros_is_one(device, size):
    assert [x.item() for x in fp8.current_scale(torch.zeros(size, device=device), E4M3)] == [1, 1]
