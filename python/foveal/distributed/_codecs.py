"""The forms in which an operand crosses Ulysses' all-to-all."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from foveal import quantize
from foveal.distributed._team import Team


class Plain:
    """Every tensor that travels has the batch and then the heads as its first axes."""

    def __init__(self, x: Tensor) -> None:
        self._like, self._parts = x, [x]

    def parcel(self, heads: slice) -> list[Tensor]:
        return [x[:, heads] for x in self._parts]

    def room(self, heads: slice, tokens: int) -> list[Tensor]:
        batch, _, _, dim = self._like.shape
        return [self._like.new_empty((batch, heads.stop - heads.start, tokens, dim))]

    def unpacked(self, parcel: Sequence[Tensor], heads: slice) -> Tensor:
        return parcel[0]


class Int8(Plain):
    """Each run of a token's channels has its own scale. The library's quantisers share one among
    tokens, and would let padding, which may hold anything, spoil its neighbours."""

    def __init__(
        self, x: Tensor, run: int, mean: Tensor | None = None, keeps_mean: bool = True
    ) -> None:
        self._like, self._mean = x, mean if keeps_mean else None
        runs = (x if mean is None else x - mean).unflatten(3, (-1, math.gcd(run, x.shape[3])))
        largest = torch.linalg.vector_norm(runs, math.inf, dim=4, keepdim=True).float()
        # Rounding takes less than 0.5 / 127 off a scale, so no code passes 127.
        scales = (largest / 127).clamp(min=torch.finfo(torch.bfloat16).tiny).bfloat16()
        self._parts = [(runs / scales.float()).round_().to(torch.int8), scales]

    def room(self, heads: slice, tokens: int) -> list[Tensor]:
        count = heads.stop - heads.start
        return [x.new_empty((len(x), count, tokens, *x.shape[3:])) for x in self._parts]

    def unpacked(self, parcel: Sequence[Tensor], heads: slice) -> Tensor:
        codes, scales = parcel[0], parcel[1].float()
        x = self._like.new_empty(codes.shape)
        if self._mean is None:
            return torch.mul(codes, scales, out=x).flatten(3)
        # Added to rounded numbers, a mean would be rounded the same way for every token.
        mean = self._mean[:, heads].unflatten(3, codes.shape[3:])
        return torch.addcmul(mean, codes, scales, out=x).flatten(3)


def agreed_mean(x: Tensor, teams: Sequence[Team], is_token: Tensor | None) -> Tensor:
    """[batch, heads, 1, dim]. One that is not finite becomes 0, or it would spoil every token."""
    count = x.new_full((len(x), 1, 1), x.shape[2], dtype=torch.float32)
    if is_token is not None:
        x, count = x.where(is_token[:, None, :, None], 0), is_token.sum(1).view_as(count).float()
    sums = quantize.token_mean(x) * x.shape[2]
    totals = torch.cat([sums, count.expand(-1, x.shape[1], 1)], dim=2)
    for team in teams:
        totals = team.sum_of(totals)
    return (totals[..., :-1] / totals[..., -1:]).nan_to_num(0, 0, 0)[:, :, None]
