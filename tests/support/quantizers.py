"""The quantisers' rules in plain PyTorch, on the CPU, for [batch, heads, tokens, dim]."""

import math

import torch
import torch.nn.functional as F

from foveal import quantize
from foveal._quantizer_calls import from_parcel, to_parcel
from support.accuracy import assert_same

TOKEN_ORDER = [0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15]
LEAST_REACH = 2.0**-100


def group_of_tokens(tokens, block=64, warp=None, per_thread=None):
    """For the tokens of whole blocks."""
    i = torch.arange(-(-tokens // block) * block)
    run = i // (warp or block)
    return {None: run, "query": run * 8 + i % 8, "key": run * 4 + i % 8 // 2}[per_thread]


def int8(x, mean=None, multiplier=1.0, rule="nearest_even", **groups):
    x, tokens = x.cpu(), x.shape[2]
    y = x.float() if mean is None else x.float() - mean.cpu().float().unsqueeze(-2)
    y = (y.to(x.dtype).float() if rule == "triton" else y) * torch.tensor(multiplier)
    group = group_of_tokens(tokens, **groups)
    rows = F.pad(y.abs().amax(-1), (0, len(group) - tokens))
    reach = torch.stack([rows[..., group == g].amax(-1) for g in group.unique()], dim=-1)
    if rule == "triton":
        scales = reach.clamp(min=LEAST_REACH) / 127 + (1e-7 if groups.get("per_thread") else 0)
        steps = y / scales[..., group[:tokens], None]
        return (steps + 0.5 * steps.sign()).to(torch.int8), scales
    reach = reach.clamp(min=1e-7)
    inverses = torch.full_like(reach, 127) / reach
    return (y * inverses[..., group[:tokens], None]).round().to(torch.int8), reach / 127


def fp8(x, mean=None, largest_code=448.0):
    x = x.cpu().float()
    centre = 0 if mean is None else mean.cpu()[:, :, None]
    reach = (x - centre).abs().amax(2).clamp(min=LEAST_REACH)
    padded = F.pad(x, (0, 0, 0, -x.shape[2] % 64))
    scaled = (padded - centre) * (torch.full_like(reach, largest_code) / reach)[:, :, None]
    columns = scaled.mT.unflatten(-1, (-1, 16))[..., TOKEN_ORDER].flatten(-2)
    return columns.clamp(-448, 448).to(torch.float8_e4m3fn), reach / largest_code


def everything(x):
    """The results of each of foveal's own quantisers."""
    mean = quantize.token_mean(x)
    codes, scales = quantize.to_int8(x, mean=mean, multiplier=0.3)
    powers = quantize.power_of_two_scales(x, over_batch=True)
    return [
        mean,
        codes,
        scales,
        powers,
        quantize.from_int8(codes, scales, dtype=x.dtype),
        quantize.normalize(x, mean=mean, scales=powers, dtype=torch.float16),
        *quantize.to_int8(x, mean=mean, rule="triton", heads_inner=True),
        *quantize.to_fp8(x, center=True),
    ]


def assert_mean(mean, x, dims=2):
    """Within the rounding of a float32 sum, and of the result."""
    x = x.cpu().double()
    error = (mean.cpu().double() - x.mean(dims)).abs()
    assert (
        error <= 2e-7 * x.abs().mean(dims) + torch.finfo(mean.dtype).eps / 2 * mean.cpu().abs()
    ).all()


def assert_same_bits(actual, expected):
    """Of sequences of tensors on any devices."""

    def comparable(x):
        return x if x is None else (x.view(torch.int8) if x.itemsize == 1 else x).cpu()

    assert_same([*map(comparable, actual)], [*map(comparable, expected)])


def round_trip(x, run, mean=None):
    """Through a parcel."""
    return from_parcel(to_parcel(x, mean, run), mean, run, torch.full_like(x, math.nan))
