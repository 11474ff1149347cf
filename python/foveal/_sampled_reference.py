"""Some rows of an attention call, by the plain formula in float64."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from foveal._options import is_pair
from foveal._prepare import PreparedMask
from foveal._yardstick import softmax_terms


def reference_rows(
    q: Tensor, k: Tensor, v: Tensor, rows: Tensor, options: Mapping[str, Any]
) -> Tensor:
    """[batch, heads, rows, value dim]. It knows the options that the integrations pass."""
    batch, heads, queries, dim = q.shape
    scale = dim**-0.5 if options.get("scale") is None else options["scale"]
    mask = options.get("mask")
    terms = [
        x.expand(batch, heads, queries, k.shape[2])
        for x in (mask._mask if isinstance(mask, PreparedMask) else mask, options.get("bias"))
        if x is not None
    ]
    in_band = _in_band(rows, queries, k.shape[2], options)

    def of_head(head: int) -> Tensor:
        keys, values = (x[:, head // (heads // k.shape[1])].double() for x in (k, v))
        scores = (q[:, head, rows].double() @ keys.mT).mul_(scale)
        if (cap := options.get("softcap")) is not None:
            scores = cap * (scores / cap).tanh()
        visible = in_band.expand(scores.shape)
        for term in (x[:, head, rows] for x in terms):
            visible = visible & (term if term.dtype == torch.bool else term != -math.inf)
            scores = scores if term.dtype == torch.bool else scores + term
        scores = scores.masked_fill(~visible, -math.inf)
        if (sinks := options.get("sinks")) is not None:
            sink = sinks.expand(batch, heads)[:, head, None, None].expand(-1, len(rows), 1)
            scores = torch.cat([scores, sink], dim=2)
        weights, _ = softmax_terms(scores)
        seen_values = values.where(visible.any(1)[..., None], 0)
        return weights[..., : k.shape[2]] @ seen_values / weights.sum(2, keepdim=True).clamp(min=1)

    return torch.stack([of_head(head) for head in range(heads)], dim=1)


def _in_band(rows: Tensor, queries: int, keys: int, options: Mapping[str, Any]) -> Tensor:
    offsets: Any = options.get("cu_seqlens")
    if offsets is None:
        offsets = (rows.new_tensor([0, queries]), rows.new_tensor([0, keys]))
    of_queries, of_keys = (x.long() for x in (offsets if is_pair(offsets) else [offsets] * 2))
    sequence = torch.bucketize(rows, of_queries, right=True)
    exists = (sequence > 0) & (sequence < len(of_queries))
    sequence = sequence.clamp(1, len(of_queries) - 1)[:, None]
    key = torch.arange(keys, device=rows.device)
    visible: Tensor = exists[:, None] & (key >= of_keys[sequence - 1]) & (key < of_keys[sequence])

    causal = options.get("causal", False)
    diagonal = causal if isinstance(causal, str) else options.get("diagonal")
    edge = sequence if diagonal == "bottom_right" else sequence - 1
    level = rows[:, None] - of_queries[edge] + of_keys[edge]
    distance = key - level - (diagonal if isinstance(diagonal, int) else 0)
    left, right = options.get("window") or (None, None)
    right = 0 if causal else right
    if right is not None:
        visible &= distance <= right
    return visible if left is None else visible & (distance >= -left)
