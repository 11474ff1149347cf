"""The forms in which an operand crosses Ulysses' all-to-all."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from foveal import quantize
from foveal._quantizer_calls import from_parcel, new_parcel, to_parcel
from foveal.distributed._team import Team


class Plain:
    """Every parcel has the batch and then the heads as its first axes."""

    def __init__(self, x: Tensor) -> None:
        self._like = self._packed = x

    def parcel(self, heads: slice) -> Tensor:
        return self._packed[:, heads]

    def room(self, heads: slice, tokens: int) -> Tensor:
        batch, _, _, dim = self._like.shape
        return self._like.new_empty((batch, heads.stop - heads.start, tokens, dim))

    def unpacked(self, parcel: Tensor, heads: slice, tokens: int) -> Tensor:
        return parcel


class Int8(Plain):
    """Each `run` channels of a token have their own scale."""

    def __init__(
        self, x: Tensor, run: int, mean: Tensor | None = None, keeps_mean: bool = True
    ) -> None:
        self._like, self._run, self._mean = x, run, mean if keeps_mean else None
        self._packed = to_parcel(x, mean, run)

    def room(self, heads: slice, tokens: int) -> Tensor:
        return new_parcel(self._like, heads.stop - heads.start, tokens, self._run)

    def unpacked(self, parcel: Tensor, heads: slice, tokens: int) -> Tensor:
        mean = None if self._mean is None else self._mean[:, heads]
        return from_parcel(parcel, mean, self._run, super().room(heads, tokens))


def agreed_mean(x: Tensor, teams: Sequence[Team], is_token: Tensor | None) -> Tensor:
    """[batch, heads, dim]. One that is not finite becomes 0, or it would spoil every token."""
    count = x.new_full((len(x), 1, 1), x.shape[2], dtype=torch.float32)
    if is_token is not None:
        x, count = x.where(is_token[:, None, :, None], 0), is_token.sum(1).view_as(count).float()
    sums = quantize.token_mean(x) * x.shape[2]
    totals = torch.cat([sums, count.expand(-1, x.shape[1], 1)], dim=2)
    for team in teams:
        totals = team.sum_of(totals)
    return (totals[..., :-1] / totals[..., -1:]).nan_to_num(0, 0, 0)
