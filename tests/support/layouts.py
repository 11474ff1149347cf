"""Copies of a tensor that lie differently in memory."""

import math

import torch


def tokens_first(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def batch_innermost(x):
    return x.permute(2, 1, 0, 3).contiguous().permute(2, 1, 0, 3)


def framed(x):
    """A copy of x with NaN on every side and rows aligned to 16 bytes, and the buffer round it."""
    batch, heads, tokens, dim = x.shape
    buffer = x.new_full((batch + 2, heads + 2, tokens + 200, dim + 24), math.nan)
    return buffer[1:-1, 1:-1, 3 : 3 + tokens, 8 : 8 + dim].copy_(x), buffer


def amid_nan(x):
    return framed(x)[0]


def misaligned(x, elements=1):
    return x.new_empty(x.numel() + elements)[elements:].view(x.shape).copy_(x)


def every_other_element(x):
    return x.new_empty(*x.shape, 2)[..., 0].copy_(x)


def dim_first(x):
    return x.mT.contiguous().mT


def fused(q, k, v):
    """Slices of one [batch, tokens, 3, heads, dim] buffer, as a QKV projection leaves them."""
    buffer = torch.stack([x.transpose(1, 2) for x in (q, k, v)], dim=2)
    return [x.transpose(1, 2) for x in buffer.unbind(2)]
