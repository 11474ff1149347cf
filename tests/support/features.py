"""Masks, score terms and offsets for tests, the same on every device."""

import itertools
import math

import torch

from support.accuracy import assert_same
from support.sequences import seen_keys


def normal(device, *shape, dtype=torch.float32, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype).to(device)


def random_mask(device, *shape, keep=0.6, seed=2):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(seed)) < keep).to(device)


def additive(mask, dtype=torch.float32, hidden=-math.inf):
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, hidden)


def integers(device, values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def offsets(device, lengths, dtype=torch.int32, start=0):
    return integers(device, list(itertools.accumulate(lengths, initial=start)), dtype)


def slopes(device, *shape):
    """From 1/4 down to 1/256, and all different."""
    return torch.logspace(-2, -8, math.prod(shape), base=2).view(shape).to(device)


def with_unseen(filler, q, k, v, **options):
    """k and v, with `filler` in every key that no query sees."""
    seen = seen_keys(q, k, **options)
    return [x.float().where(seen, filler).to(x.dtype) for x in (k, v)]


def check_unseen_keys_have_no_effect(kernel, q, k, v, **options):
    """Not one bit may change: so they enter no sum, no mean and no scale."""
    assert not seen_keys(q, k, **options).all()
    expected = kernel.check(q, k, v, **options)
    for filler in (math.nan, -math.inf, 3e4):
        spoiled = with_unseen(filler, q, k, v, **options)
        assert_same(kernel(q, *spoiled, return_lse=True, **options), expected)
