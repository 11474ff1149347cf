"""The formulas that flash-attn and xFormers document, in float64, with tokens before heads."""

import math

import torch

from foveal._yardstick import error_percent
from support.features import normal


def halves(device, *shapes, dim=32):
    """A float16 [*shape, dim] for each shape."""
    return [
        normal(device, *shape, dim, dtype=torch.float16, seed=i) for i, shape in enumerate(shapes)
    ]


def band(queries, keys, left=math.inf, right=math.inf, top_left=False):
    """0 where a query sees a key, and else -inf."""
    after = distance(queries, keys, top_left)
    return torch.where((-after <= left) & (after <= right), 0, -math.inf)


def distance(queries, keys, top_left=False):
    """How far each key lies after each query's level key."""
    return torch.arange(keys) - torch.arange(queries)[:, None] - (0 if top_left else keys - queries)


def formula(q, k, v, added=0, scale=None, softcap=None, gains=1):
    """[..., tokens, heads, dim] to the output and [..., heads, queries]. `added` hides by -inf."""
    q, k, v = (x.double().transpose(-2, -3) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], dim=-3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if softcap is None else softcap * (scores / softcap).tanh()
    scores = scores + torch.as_tensor(added).to(q.device)
    blind = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    out = (scores.softmax(-1).masked_fill(blind, 0) * gains) @ v
    return out.transpose(-2, -3), scores.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)


def assert_near(actual, expected, percent=0.1):
    """The default is for float16, whose rounding alone errs by 0.02%."""
    assert actual.shape == expected.shape
    assert error_percent(actual.detach(), expected.detach().double()) <= percent


def assert_same_lse(actual, expected):
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-3)


def assert_near_with_gradients(out, expected, inputs):
    assert_near(out, expected)
    grad = normal(out.device, *out.shape, dtype=out.dtype, seed=9)
    found = torch.autograd.grad(out, inputs, grad)
    for pair in zip(found, torch.autograd.grad(expected, inputs, grad.double()), strict=True):
        assert_near(*pair, percent=0.2)


def leaves(tensors):
    return [x.requires_grad_() for x in tensors]
