"""The INT8 form in which tokens cross Ulysses' all-to-all."""

import math

import pytest
import torch

from foveal import InvalidArgumentError
from foveal._quantizer_calls import from_parcel, to_parcel
from support.kernels import DTYPES, random_inputs
from support.quantizers import round_trip
from support.refusals import refusal


def emulated(x, run, mean):
    parts = []
    for part in (x.float() - mean[:, :, None]).split(run, 3):
        step = (part.abs().amax(3, keepdim=True) / 127).bfloat16().float()
        parts.append((part * (1 / step)).round() * step)
    return (torch.cat(parts, 3) + mean[:, :, None]).to(x.dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("dim", "run"), [(128, 16), (128, 128), (72, 128), (264, 64), (13, 8)])
def test_every_device_rounds_alike(device, dtype, dim, run):
    x = random_inputs("cpu", 3, heads=77, dim=dim, dtype=dtype)[0].transpose(1, 2) + 3
    mean = x.float().mean(2)
    assert round_trip(x.to(device), run, mean.to(device)).cpu().equal(emulated(x, run, mean))


@pytest.mark.parametrize("garbage", [math.nan, math.inf, 1e30])
def test_a_number_reaches_only_its_own_run(device, garbage):
    x = random_inputs(device, 70)[0]
    expected = round_trip(x, 16)
    x[1, 0, 5, 20] = garbage
    found = round_trip(x, 16)
    assert found[1, 0, 5, 16:32].isnan().all() != math.isfinite(garbage)
    found[1, 0, 5, 16:32] = expected[1, 0, 5, 16:32]
    assert found.equal(expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_ends_of_the_range(device, dtype):
    limits = torch.finfo(dtype)
    sizes = torch.tensor([limits.max, -limits.max, max(limits.tiny, 1e-30), 0], dtype=dtype)
    x = (sizes[:, None] * torch.ones(8, dtype=dtype))[None, None].to(device)
    torch.testing.assert_close(round_trip(x, 8), x, rtol=1 / 127, atol=0)


def test_no_tokens(device):
    assert round_trip(random_inputs(device, 0)[0], 16).shape == (2, 2, 0, 128)


def test_a_parcel_of_other_tokens_is_refused():
    x = random_inputs("cpu", 9)[0]
    with refusal(InvalidArgumentError, "the parcel has shape"):
        from_parcel(to_parcel(x[:, :, 1:], None, 16), None, 16, x)
    with refusal(InvalidArgumentError, "run is 24"):
        to_parcel(x, None, 24)
