"""The forms in which an operand crosses Ulysses' all-to-all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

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
    """Centred on a mean that all ranks agree on. The keys' can then stay out, as it shifts all
    of a row's scores alike. Two tokens' runs of channels share a scale."""

    _GROUPS: ClassVar[dict[str, Any]] = {"block": 64, "warp": 16, "per_thread": "query"}
    _BLOCK_SCALES = 32

    def __init__(
        self, x: Tensor, teams: Sequence[Team], run: int, is_token: Tensor | None, keeps_mean: bool
    ) -> None:
        batch, heads, tokens, dim = x.shape
        self._run = next((n for n in (run, 16, 8) if dim % n == 0), dim)
        self._mean = _agreed_mean(x, teams, is_token)
        self._keeps_mean = keeps_mean
        if is_token is not None:  # Padding must not enter a scale.
            x = x.where(is_token[:, None, :, None], self._mean.to(x.dtype)[:, :, None])
        runs = heads * dim // self._run
        as_heads = x.transpose(1, 2).reshape(batch, tokens, runs, self._run).transpose(1, 2)
        mean = self._mean.view(batch, runs, self._run)
        self._like = x
        parts = quantize.to_int8(as_heads, mean=mean, **self._GROUPS)
        self._parts = [part.unflatten(1, (heads, dim // self._run)) for part in parts]

    def room(self, heads: slice, tokens: int) -> list[Tensor]:
        codes, scales = self._parts
        outer = (len(codes), heads.stop - heads.start, codes.shape[2])
        groups = -(-tokens // self._GROUPS["block"]) * self._BLOCK_SCALES
        return [codes.new_empty((*outer, tokens, self._run)), scales.new_empty((*outer, groups))]

    def unpacked(self, parcel: Sequence[Tensor], heads: slice) -> Tensor:
        codes, scales = (x.flatten(1, 2) for x in parcel)
        # Added to rounded numbers, a mean would be rounded the same way for every token.
        dtype = torch.float32 if self._keeps_mean else self._like.dtype
        runs = quantize.from_int8(codes, scales, dtype=dtype, heads_inner=True, **self._GROUPS)
        x: Tensor = (
            runs.transpose(1, 2).unflatten(2, parcel[0].shape[1:3]).flatten(3).transpose(1, 2)
        )
        if not self._keeps_mean:
            return x
        return torch.add(
            x, self._mean[:, heads, None], out=torch.empty_like(x, dtype=self._like.dtype)
        )


def _agreed_mean(x: Tensor, teams: Sequence[Team], is_token: Tensor | None) -> Tensor:
    """[batch, heads, dim]. One that is not finite becomes 0, or it would spoil every token."""
    count = x.new_full((len(x), 1, 1), x.shape[2], dtype=torch.float32)
    if is_token is not None:
        x, count = x.where(is_token[:, None, :, None], 0), is_token.sum(1).view_as(count).float()
    sums = quantize.token_mean(x) * x.shape[2]
    totals = torch.cat([sums, count.expand(-1, x.shape[1], 1)], dim=2)
    for team in teams:
        totals = team.sum_of(totals)
    return (totals[..., :-1] / totals[..., -1:]).nan_to_num(0, 0, 0)
