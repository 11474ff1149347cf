"""flash-attn's conventions for masks, score terms and the log-sum-exp."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TypeAlias

from torch import Tensor

from foveal._errors import InvalidArgumentError
from foveal._options import Tensors, Values
from foveal.compat._calls import band_values

Window: TypeAlias = Sequence[int] | Tensor


def score_values(
    tensors: Tensors,
    softmax_scale: float | None,
    causal: bool,
    window_size: Window,
    softcap: float,
    alibi_slopes: Tensor | None,
) -> Values:
    """Adds the slopes to `tensors`."""
    try:
        left, right = window_size
        if type(left) is Tensor or type(right) is Tensor:
            left, right = operator.index(left), operator.index(right)
        sides = None if left < 0 else left, 0 if causal else None if right < 0 else right
    except (TypeError, ValueError):
        raise InvalidArgumentError(
            f"attention: window_size is {window_size!r}. Pass (left, right); -1 is no limit."
        ) from None
    values = band_values("bottom_right", *sides)
    if softmax_scale is not None:
        values["scale"] = float(softmax_scale)
    if softcap:
        values["softcap"] = softcap
    if alibi_slopes is not None:
        constant = isinstance(alibi_slopes, Tensor) and alibi_slopes.requires_grad
        tensors["alibi_slopes"] = alibi_slopes.detach() if constant else alibi_slopes
        values["diagonal"] = "bottom_right"
    return values


def exported_lse(lse: Tensor) -> Tensor:
    """+inf for a query that sees no key, and no gradient."""
    return lse.detach().nan_to_num(math.nan, math.inf, math.inf)


def imported_lse(lse: Tensor) -> Tensor:
    return lse.nan_to_num(math.nan, -math.inf, -math.inf)
