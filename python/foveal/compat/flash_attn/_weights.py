"""`S_dmask`: the weights of a call with dropout, which its kernels never store."""

from __future__ import annotations

import torch
from torch import Tensor

from foveal import _direct
from foveal._errors import UnsupportedError
from foveal._options import Tensors, Values
from foveal.compat import _calls
from foveal.compat._ragged import Ragged

# Both lengths are rounded up to it.
_TILE = 128


def signed_weights(tensors: Tensors, values: Values, longest: tuple[int, int] | None) -> Tensor:
    """[batch, heads, queries, keys]: exp(score - the row's largest), negative where dropped.

    Attention to one-hot values returns its weights, a tile of keys at a time.
    """
    if "page_table" in tensors:
        raise UnsupportedError(
            "attention: the weights of a paged call with dropout cannot be returned. "
            "Pass return_attn_probs=False."
        )
    tensors = _direct.unpacked(_calls.detached(tensors), values)
    values = values | {"precision": "exact", "out_dtype": torch.float32, "return_lse": False}
    q, k = tensors["q"], tensors["k"]
    queries, keys = map(int, longest or (q.shape[1], k.shape[1]))
    place = torch.arange(k.shape[-3], device=k.device)
    if longest:
        starts = tensors["cu_seqlens_k"].long().contiguous()
        place -= starts[(torch.searchsorted(starts, place, right=True) - 1).clamp(min=0)]

    weights = q.new_zeros((*q.shape[:-1], keys + -keys % _TILE), dtype=torch.float32)
    for first in range(0, keys, _TILE):
        one_hot = place[:, None, None] == torch.arange(first, first + _TILE, device=k.device)
        tensors["v"] = one_hot.to(k.dtype).expand(*k.shape[:-1], _TILE).contiguous()
        kept, whole = (_calls.attend(tensors, x)[0] for x in (values, values | {"dropout": 0}))
        weights[..., first : first + _TILE] = whole.where(kept != 0, -whole)
    if keys > 0:
        weights /= weights.abs().amax(-1, keepdim=True).clamp(min=torch.finfo().tiny)
    weights = weights.to(q.dtype)
    if longest:
        weights = Ragged(tensors["cu_seqlens_q"], len(q), queries).pad(weights)
    return torch.nn.functional.pad(weights.transpose(1, 2), (0, 0, 0, -queries % _TILE))
