"""The choice of scales: from earlier tensors, or from the one at hand."""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from foveal._operation import Operation
from foveal._tensors import check_tensors
from foveal.fp8._calls import FORMATS, as_matrix, check_dtype
from foveal.fp8._casts import CONVERT

_UPDATE = Operation(
    "fp8_update_scales",
    """Tensor(a!) amax_history, Tensor(b!) scale, Tensor(c!) descale, ScalarType dtype, int margin,
    str rule, bool power_of_two, Tensor? amax, Tensor? keep_descale""",
)

AmaxRule = Literal["max", "most_recent"]


class Scales(NamedTuple):
    scale: Tensor
    descale: Tensor


def update_scales(
    amax_history: Tensor,
    scale: Tensor,
    descale: Tensor,
    dtype: torch.dtype,
    *,
    margin: int = 0,
    rule: AmaxRule = "max",
    power_of_two: bool = True,
    amax: Tensor | None = None,
    keep_descale: Tensor | None = None,
) -> None:
    """One step of delayed scaling, in place, in one launch.

    Each slot gets the scale that brings its amax to the format's largest value, unless that amax
    is 0 or not finite. Then the history moves up by a row: row 0 becomes the last, and is cleared.

    Args:
        amax_history: float32 [length, slots]. Row 0 is where operations record their amaxes.
        scale: float32 [slots].
        descale: float32 [slots]. It becomes 1 / scale.
        margin: Halves the scale so many times.
        rule: Whether the amax is the history's largest, or row 0.
        power_of_two: Rounds the scale down to one.
        amax: float32 [slots], in place of the rule's.
        keep_descale: bool [slots]. Marks those whose stored codes outlive the update.
    """
    operation = "fp8.update_scales"
    check_tensors(operation, {"amax_history": amax_history})
    check_dtype(operation, "dtype", dtype, FORMATS)
    _UPDATE(
        operation,
        amax_history=amax_history,
        scale=scale,
        descale=descale,
        dtype=dtype,
        margin=margin,
        rule=rule,
        power_of_two=power_of_two,
        amax=amax,
        keep_descale=keep_descale,
    )


def current_scale(
    x: Tensor, dtype: torch.dtype, *, margin: int = 0, power_of_two: bool = True
) -> Scales:
    """The scale that `update_scales` would choose from x's own amax, or else 1. It reads x once."""
    operation = "fp8.current_scale"
    check_tensors(operation, {"x": x})
    check_dtype(operation, "dtype", dtype, FORMATS)
    amax = x.new_zeros((1, 1), dtype=torch.float32)
    scales = Scales(x.new_ones(1, dtype=torch.float32), x.new_empty(1, dtype=torch.float32))
    CONVERT(operation, x=as_matrix(x), amax=amax)
    update_scales(amax, *scales, dtype, margin=margin, power_of_two=power_of_two)
    return scales
