"""flash-attn's conventions for masks, score terms and the log-sum-exp."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias, cast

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
    if isinstance(q := next(iter(tensors.values())), Tensor) and q.dtype.itemsize == 1:
        raise InvalidArgumentError(
            f"attention: q is {q.dtype}, and this call has no place for its scale. Pass float16, "
            "bfloat16 or float32, or call foveal.attention."
        )
    try:
        left, right = cast("Sequence[Any]", window_size)
        right = 0 if causal else None if right < 0 else right
        values = band_values("bottom_right", None if left < 0 else left, right)
    except (TypeError, ValueError):
        raise InvalidArgumentError(
            f"attention: window_size is {window_size!r}. Pass (left, right); -1 is no limit."
        ) from None
    if softmax_scale is not None:
        values["scale"] = float(softmax_scale)
    if softcap is not None and not softcap <= 0:
        values["softcap"] = float(softcap)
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
