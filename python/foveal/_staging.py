"""Quantises q, k and v one at a time, ahead of `attention`."""

from __future__ import annotations

from typing import Literal, TypeVar

import torch
from torch import Tensor

from foveal import _core
from foveal._direct import compact_copy
from foveal._errors import InvalidArgumentError
from foveal._quantized import Prefix, Quantized, QuantizedKey, QuantizedQuery, QuantizedValue
from foveal._tensors import address, check_tensors, current_stream, outside_graphs

Kind = TypeVar("Kind", bound=Quantized)


def query(q: Tensor, *, layout: str | None = None) -> QuantizedQuery:
    """[batch, heads, queries, dim] as INT8, for `balanced` and `fast`, with any `scale`.

    `layout` forces a family of kernels; by default it is the best for the tensor's device.
    """
    return _stage(QuantizedQuery, q, None, layout)


def key(k: Tensor, *, mask: Tensor | None = None, layout: str | None = None) -> QuantizedKey:
    """[batch, kv_heads, keys, dim] as INT8, for `balanced` and `fast`.

    `mask` is boolean, and broadcasts to [batch, kv_heads, 1, keys]. Where it is False a key enters
    no mean and no scale, may hold NaN, and is hidden from every call.
    """
    return _stage(QuantizedKey, k, mask, layout)


def value(v: Tensor, *, mask: Tensor | None = None, layout: str | None = None) -> QuantizedValue:
    """[batch, kv_heads, keys, value_dim] in 8 bits, for `fast`. `mask` is as for `key`."""
    return _stage(QuantizedValue, v, mask, layout)


def prefix(
    k: Tensor,
    v: Tensor,
    *,
    precision: Literal["balanced", "fast"] = "fast",
    mask: Tensor | None = None,
    layout: str | None = None,
) -> Prefix:
    """K and V, quantised once for many calls of `attention_with_prefix`.

    With "balanced", V is copied as it is. `mask` is as for `key`.
    """
    if precision not in ("balanced", "fast"):
        raise InvalidArgumentError(
            f'quantize: precision is {precision!r}. Pass "balanced" or "fast".'
        )
    check_tensors("quantize", {"k": k, "v": v})
    if k.shape[:3] != v.shape[:3] or (k.dtype, k.device) != (v.dtype, v.device):
        raise InvalidArgumentError(
            f"quantize: k is {list(k.shape)} {k.dtype} on {k.device}, but v is {list(v.shape)} "
            f"{v.dtype} on {v.device}. Pass one value for each key, of its type and device."
        )
    staged = key(k, mask=mask, layout=layout)
    if precision == "balanced":
        return Prefix(staged, v.clone(memory_format=torch.contiguous_format))
    return Prefix(staged, value(v, mask=mask, layout=staged.layout))


@outside_graphs
def _stage(kind: type[Kind], x: Tensor, mask: Tensor | None, layout: str | None) -> Kind:
    check_tensors("quantize", {kind._name: x} if mask is None else {kind._name: x, "mask": mask})
    if layout is not None and not (isinstance(layout, str) and layout):
        raise InvalidArgumentError(
            f"quantize: layout is {layout!r}. Pass None, or a family's name."
        )
    plan = _core.staging(kind._name, x, mask, layout or "", torch.get_num_threads())
    words = (x.new_empty if x.numel() else x.new_zeros)(plan.shape, dtype=torch.int32)
    workspace_bytes = plan.workspace_bytes
    workspace = x.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
    plan.run(words.data_ptr(), address(workspace), current_stream(x))
    if mask is not None:
        mask = compact_copy(mask[(None,) * (4 - mask.ndim)])
    _, _, tokens, dim = x.shape
    heads_inside_tokens = 0 < x.stride(1) < x.stride(2)
    return kind(words, tokens, dim, x.dtype, plan.layout, mask, heads_inside_tokens)
