"""PyTorch's `scaled_dot_product_attention`, translated into a call of `attention`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from foveal._attention import attention
from foveal._errors import InvalidArgumentError, UnsupportedError
from foveal._options import Causal, Corner, Precision
from foveal._prepare import PreparedMask
from foveal._tensors import check_tensors, is_causal_bias

_NAME = "scaled_dot_product_attention"


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | PreparedMask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    precision: Precision = "exact",
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with a choice of precision.

    Args:
        query: [..., heads, queries, dim]. Axes before the last two are optional, and broadcast.
        key: [..., kv_heads, keys, dim].
        value: [..., kv_heads, keys, value_dim].
        attn_mask: Boolean (true keeps) or added to the scores; broadcasts to
            [..., heads, queries, keys]. Or a `torch.nn.attention.bias.CausalBias`, or a
            `PreparedMask`.
        dropout_p: The chance that a weight is dropped. As in PyTorch, pass 0 outside training.
        is_causal: The first query sees the first key alone. A mask applies as well.
        scale: 1 / sqrt(dim) if None.
        enable_gqa: Lets each head of key and of value serve a run of query heads.
        precision: As in `attention`.
    """
    call = (query, key, value, attn_mask, dropout_p, is_causal)
    return translate(attention, precision, *call, scale=scale, enable_gqa=enable_gqa)


def translate(
    attend: Callable[..., Any],
    precision: Precision,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | PreparedMask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """From PyTorch's arguments to a call of `attend`, which takes `attention`'s."""
    if not isinstance(is_causal, bool):
        raise InvalidArgumentError(f"{_NAME}: is_causal is {is_causal!r}. Pass True or False.")
    if isinstance(scale, Tensor) and scale.ndim == 0 and not scale.requires_grad:
        scale = float(scale)
    tensors = {"query": query, "key": key, "value": value}
    causal: Causal = "top_left" if is_causal else False
    prepared = None
    if is_causal_bias(attn_mask):
        causal = _corner_of(attn_mask, query, key, is_causal)
    elif isinstance(attn_mask, PreparedMask):
        prepared, tensors["attn_mask"] = attn_mask, attn_mask._mask
    elif attn_mask is not None:
        tensors["attn_mask"] = attn_mask
    check_tensors(_NAME, tensors, tensors)
    device = "cuda" if query.is_cuda else "cpu"
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        tensors = {name: autocast(x) for name, x in tensors.items()}
        if prepared is not None and tensors["attn_mask"].dtype != prepared._mask.dtype:
            raise UnsupportedError(
                f"{_NAME}: attn_mask was prepared as {prepared._mask.dtype}, but autocast would "
                f"convert it. Prepare mask.to({dtype}), or a boolean mask."
            )

    outer = None
    q, k, v, *mask = tensors.values()
    if not _are_operands(q, k, v, enable_gqa):
        outer = _outer_shape(tensors, enable_gqa)
        if prepared is not None:
            _check_needs_no_expanding(tensors.pop("attn_mask"), outer[:-1])
        q, k, v, *mask = [_with_four_axes(x, outer[:-1]) for x in tensors.values()]
        batch = math.prod(outer[:-1])
        q = q.expand(batch, outer[-1] if outer else 1, -1, -1)
        k, v = [x.expand(batch, -1, -1, -1) for x in _with_equal_heads(k, v, q.shape[1])]
    attn_mask = prepared if prepared is not None else mask[0] if mask else None
    out: Tensor = attend(
        q, k, v, mask=attn_mask, causal=causal, scale=scale, precision=precision, dropout=dropout_p
    )
    return out if outer is None else out.view(*outer, *out.shape[2:])


def _corner_of(bias: Any, query: Tensor, key: Tensor, is_causal: bool) -> Corner:
    if is_causal or (bias.seq_len_q, bias.seq_len_kv) != (query.shape[-2], key.shape[-2]):
        raise InvalidArgumentError(
            f"{_NAME}: attn_mask is a CausalBias for {bias.seq_len_q} queries and "
            f"{bias.seq_len_kv} keys. Give it the inputs' lengths, and leave is_causal unset."
        )
    return "bottom_right" if bias.variant.name == "LOWER_RIGHT" else "top_left"


def _are_operands(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> bool:
    """Whether `attention` takes them as they are, and means by them what PyTorch does."""
    if q.ndim != 4 or k.ndim != 4 or v.ndim != 4:
        return False
    (q_batch, q_heads, _, _), (k_batch, k_heads, _, _) = q.shape, k.shape
    v_batch, v_heads, _, _ = v.shape
    return (
        q_batch == k_batch == v_batch and k_heads == v_heads and (enable_gqa or q_heads == k_heads)
    )


def autocast(x: Tensor) -> Tensor:
    device = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(device))
    return x


def _outer_shape(tensors: dict[str, Tensor], enable_gqa: bool) -> list[int]:
    """The result's shape without its last two axes."""
    shapes = [tuple(tensors[name].shape) for name in ("query", "key", "value")]
    if min([len(shape) for shape in shapes]) < 2:
        raise _misfit(tensors, "an input has fewer than two axes", "View it as [tokens, dim].")
    outer = [1] * (max([len(shape) for shape in shapes]) - 2)
    for index, shape in enumerate(shapes):
        for axis in range(-1, 1 - len(shape), -1):
            size = shape[axis - 2]
            if size == 1 or size == outer[axis]:
                continue
            if enable_gqa and axis == -1 and index > 0:
                if size == 0 or outer[axis] % size != 0:
                    raise _misfit(
                        tensors, "the heads do not divide query's", "Put heads third from last."
                    )
            elif outer[axis] == 1:
                outer[axis] = size
            else:
                way_out = "For fewer K/V heads than query heads, pass enable_gqa=True."
                raise _misfit(tensors, "the leading axes do not broadcast", way_out)
    if "attn_mask" in tensors:
        sizes = tuple(tensors["attn_mask"].shape)[:-2]
        if len(sizes) > len(outer) or [
            axis
            for axis in range(-len(sizes), 0)
            if sizes[axis] != 1 and sizes[axis] != outer[axis]
        ]:
            raise _misfit(
                tensors, "attn_mask does not broadcast", "Give each axis the result's size, or 1."
            )
    return outer


def _misfit(tensors: dict[str, Tensor], cause: str, way_out: str) -> InvalidArgumentError:
    shapes = ", ".join([f"{name} is {list(x.shape)}" for name, x in tensors.items()])
    return InvalidArgumentError(f"{_NAME}: {cause}: {shapes}. {way_out}")


def _with_four_axes(x: Tensor, batch: Sequence[int]) -> Tensor:
    """Joins the batch axes. That copies only if there are several, and no one stride spans them."""
    if x.ndim < 4:
        return x[(None,) * (4 - x.ndim)]
    if len(batch) == 1:
        return x
    if all(size == 1 for size in x.shape[:-3]):  # Expanded, a mask would get a gradient as large.
        return x.flatten(0, -4)
    return x.expand(*batch, *x.shape[-3:]).flatten(0, -4)


def _check_needs_no_expanding(mask: Tensor, batch: Sequence[int]) -> None:
    """A prepared mask goes to `attention` as it is, while the inputs' batch axes are joined."""
    if mask.ndim == 4 and mask.shape[0] != 1 and mask.shape[0] != math.prod(batch):
        raise UnsupportedError(
            f"{_NAME}: attn_mask is prepared, and varies along one of the batch axes "
            f"{list(batch)}. Join those axes in the inputs and the mask, and then prepare it."
        )


def _with_equal_heads(k: Tensor, v: Tensor, query_heads: int) -> tuple[Tensor, Tensor]:
    """PyTorch lets them differ. A single head is shared in place; other counts need a copy."""
    if k.shape[1] == v.shape[1]:
        return k, v
    heads = k.shape[1] * v.shape[1] if k.shape[1] == 1 or v.shape[1] == 1 else query_heads
    k, v = [
        x.unsqueeze(2).expand(-1, -1, heads // max(x.shape[1], 1), -1, -1).flatten(1, 2)
        for x in (k, v)
    ]
    return k, v
