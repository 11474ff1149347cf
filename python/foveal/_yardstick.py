"""The inputs, reference and error measure behind every accuracy figure of the project."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from foveal._options import Causal

KINDS = ("normal", "peaked", "outlier", "sink", "offset")

# 128 MiB in float64.
_SCORES_PER_CHUNK = 2**24


def inputs(
    kind: str, heads: int, queries: int, keys: int, dim: int = 128, seed: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """BF16 q, k and v, [1, heads, tokens, dim], drawn on the CPU so that all devices agree."""
    generator = torch.Generator().manual_seed(seed)

    def normal(tokens: int) -> Tensor:
        return torch.randn(heads, tokens, dim, generator=generator)

    q, k, v = normal(queries), normal(keys), normal(keys)
    if kind == "peaked":  # Few keys carry each row.
        q *= 3
    elif kind == "outlier":  # A few channels of q and of k have a large constant part.
        for x in (q, k):
            x += 8 * normal(1) * (torch.rand(heads, 1, dim, generator=generator) < 0.06)
    elif kind == "offset":  # v's channels do not average to zero.
        v += 2 * normal(1)
    elif kind == "sink":  # Key 0 takes about 73% of every row and has a tiny value.
        axis = torch.nn.functional.normalize(normal(1), dim=-1)
        q, k = (x - (x * axis).sum(-1, keepdim=True) * axis for x in (q, k))
        q += 8 * axis
        k[:, :1] = axis * (math.log(keys) + 1.5) * dim**0.5 / 8
        v[:, :1] *= 0.01
    elif kind != "normal":
        raise ValueError(f"unknown kind {kind!r}")
    return q[None].bfloat16(), k[None].bfloat16(), v[None].bfloat16()


def score_chunks(
    q: Tensor, k: Tensor, scale: float, causal: Causal, rows: Tensor | None = None
) -> Iterator[Tensor]:
    """The scaled and masked scores in k's type, a few rows at a time. Heads must match."""
    queries, keys = q.shape[2], k.shape[2]
    rows = torch.arange(queries, device=q.device) if rows is None else rows.to(q.device)
    diagonal = keys - queries if causal == "bottom_right" else 0
    for chunk in rows.split(max(1, _SCORES_PER_CHUNK // max(1, k.shape[:3].numel()))):
        scores = (q[:, :, chunk].to(k.dtype) @ k.mT).mul_(scale)
        if causal:
            hidden = torch.arange(keys, device=q.device) > chunk[:, None] + diagonal
            scores.masked_fill_(hidden, -math.inf)
        yield scores


def softmax_terms(scores: Tensor) -> tuple[Tensor, Tensor]:
    """exp(scores - row_max), in place, and row_max. A row with no visible key gives zeros."""
    row_max = scores.amax(-1, keepdim=True)
    row_max.masked_fill_(row_max == -math.inf, 0)
    return scores.sub_(row_max).exp_(), row_max


def per_query_head(x: Tensor, q: Tensor) -> Tensor:
    """k or v, with each head repeated for the query heads that read it."""
    return x.repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: Causal = False,
    rows: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Output and log-sum-exp by the plain formula in float64, for all queries or for `rows`."""
    k, v = per_query_head(k, q).double(), per_query_head(v, q).double()
    outs, lses = [], []
    for scores in score_chunks(q, k, q.shape[3] ** -0.5 if scale is None else scale, causal, rows):
        weights, row_max = softmax_terms(scores)
        row_sum = weights.sum(-1, keepdim=True)
        outs.append(weights @ v / row_sum.clamp(min=1))  # Only an empty row sums to less.
        lses.append((row_max + row_sum.log()).squeeze(-1))
    return torch.cat(outs, dim=2), torch.cat(lses, dim=2)


def error_percent(out: Tensor, expected: Tensor) -> float:
    return 100 * float((out.double() - expected).norm() / expected.norm())
