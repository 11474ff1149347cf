"""Delayed scaling."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal import fp8
from foveal.compat.transformer_engine._types import FP8TensorMeta, require
from foveal.distributed._team import Team


class _Limits(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(enum.Enum):
    E4M3 = _Limits(448, 448)
    E5M2 = _Limits(57344, 57344)
    HYBRID = _Limits(448, 57344)


@dataclasses.dataclass
class DelayedScaling:
    """`override_linear_precision` is for the caller's own layers to read."""

    margin: int = 0
    interval: int = 1
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: fp8.AmaxRule | Callable[[Tensor], Tensor] = "max"
    override_linear_precision: tuple[bool, bool, bool] = (False, False, False)
    scaling_factor_compute_algo: (
        Callable[[Tensor, Tensor, float, DelayedScaling], Tensor] | None
    ) = None
    reduce_amax: bool = True

    def __post_init__(self) -> None:
        require(
            self.fp8_format in (Format.E4M3, Format.HYBRID),
            f"fp8_format is {self.fp8_format}. Pass Format.HYBRID or Format.E4M3.",
        )
        require(
            self.interval >= 1 and self.amax_history_len >= 1,
            "interval and amax_history_len must be at least 1.",
        )
        require(
            callable(self.amax_compute_algo) or self.amax_compute_algo in ("max", "most_recent"),
            f"amax_compute_algo is {self.amax_compute_algo!r}. "
            "Pass 'max', 'most_recent' or a function of the history.",
        )


@torch.no_grad()
def amax_and_scale_update(
    fp8_meta: MutableMapping[str, Any], fwd_update: bool, update_weight_scale_inv: bool = True
) -> None:
    """Updates `fp8_meta["scaling_fwd"]` or `["scaling_bwd"]` in place, by `fp8_meta["recipe"]`.

    Without `update_weight_scale_inv`, only the slots that `"scaling_fwd_non_weight_mask"` (or
    `_bwd_`) marks get a new `scale_inv`. With an `interval`, the calls are counted in `fp8_meta`,
    and those in between do nothing. With `reduce_amax`, the ranks of any `fp8_meta["fp8_group"]`
    first take the largest of their latest amaxes.
    """
    key = "scaling_fwd" if fwd_update else "scaling_bwd"
    recipe: DelayedScaling = fp8_meta["recipe"]
    meta: FP8TensorMeta = fp8_meta[key]
    mask = f"{key}_non_weight_mask"
    require(
        update_weight_scale_inv or mask in fp8_meta,
        f"the weights' slots are unknown. Put a boolean [slots] tensor in fp8_meta[{mask!r}].",
    )
    kept = None if update_weight_scale_inv else ~fp8_meta[mask]
    calls = fp8_meta.get(f"{key}_calls", 0)
    if calls % recipe.interval == 0:
        if recipe.reduce_amax and fp8_meta.get("fp8_group") is not None:
            Team.of(fp8_meta["fp8_group"]).raise_to_largest(meta.amax_history[0])
        hybrid = not fwd_update and recipe.fp8_format is Format.HYBRID
        _update(meta, recipe, torch.float8_e5m2 if hybrid else torch.float8_e4m3fn, kept)
    if recipe.interval > 1:
        fp8_meta[f"{key}_calls"] = calls + 1


def _update(
    meta: FP8TensorMeta, recipe: DelayedScaling, dtype: torch.dtype, kept: Tensor | None
) -> None:
    history, rule = meta.amax_history, recipe.amax_compute_algo
    amax = None
    if callable(rule):
        # A copy, since it may be a row of the history.
        amax, rule = rule(history).to(torch.float32, copy=True), "max"
    if recipe.scaling_factor_compute_algo is not None:
        if amax is None:
            amax = history.amax(0) if rule == "max" else history[0].clone()
        largest = torch.finfo(dtype).max
        meta.scale.copy_(recipe.scaling_factor_compute_algo(amax, meta.scale, largest, recipe))
        amax = torch.zeros_like(meta.scale)  # Which keeps that scale.
    fp8.update_scales(
        history,
        meta.scale,
        meta.scale_inv,
        dtype,
        margin=recipe.margin,
        rule=rule,
        amax=amax,
        keep_descale=kept,
    )
