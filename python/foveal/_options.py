"""The keywords of `attention`, and their translation for the core."""

from __future__ import annotations

import dataclasses
from typing import Literal, TypeAlias, TypedDict

import torch
from torch import Tensor

from foveal import _core
from foveal._errors import InvalidArgumentError
from foveal._tensors import describe, dtype_name

Precision: TypeAlias = Literal["exact", "balanced", "fast"]
Corner: TypeAlias = Literal["top_left", "bottom_right"]
Causal: TypeAlias = bool | Corner


@dataclasses.dataclass(frozen=True, eq=False)
class BlockMask:
    """A mask with one element for each block of scores. Pass it as `mask=`."""

    blocks: Tensor
    """Broadcasts to [batch, heads, query blocks, key blocks]. The last blocks may be short."""
    block_size: tuple[int, int]
    """The queries and the keys of a block."""


class Options(TypedDict, total=False):
    """All keywords but `return_lse`, on which the result's type depends."""

    precision: Precision
    scale: float | None
    causal: Causal
    diagonal: Corner | int | None
    window: tuple[int | None, int | None] | None
    mask: Tensor | BlockMask | None
    key_lengths: Tensor | None
    cu_seqlens: Tensor | tuple[Tensor, Tensor] | None
    bias: Tensor | None
    bias_before_scale: bool
    alibi_slopes: Tensor | None
    softcap: float | None
    sinks: Tensor | None
    q_scale: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    out: Tensor | None
    out_dtype: torch.dtype | None
    kernel: str | None


_KEYWORDS = frozenset(Options.__annotations__) | {"return_lse"}
_TENSORS = frozenset(
    ["mask", "key_lengths", "bias", "alibi_slopes", "sinks", "q_scale", "k_scale", "v_scale"]
)


def call_of(q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, object]) -> _core.Call:
    """Sorts the keywords into tensors and plain values. The core checks what they hold."""
    extras: dict[str, _core.TensorFields] = {}
    options: dict[str, object] = {}
    out = out_dtype = None
    for name, value in keywords.items():
        if name not in _KEYWORDS:
            raise TypeError(f"attention() got an unexpected keyword argument {name!r}")
        if value is None:
            options[name] = None
        elif name == "out":
            out = describe(name, value)
        elif name == "out_dtype":
            out_dtype = dtype_name(value)
        elif name == "cu_seqlens":
            if isinstance(value, tuple | list) and len(value) == 2:
                value, key_offsets = value
                extras["cu_seqlens_k"] = describe("cu_seqlens_k", key_offsets)
            extras["cu_seqlens_q"] = describe(name, value)
        elif name == "mask" and isinstance(value, BlockMask):
            extras[name] = describe(name, value.blocks)
            options["mask_block"] = value.block_size
        elif name in _TENSORS:
            extras[name] = describe(name, value)
        elif isinstance(value, Tensor):
            raise InvalidArgumentError(
                f"attention: {name} is a tensor, whose gradient would be lost. Pass float({name})."
            )
        else:
            options[name] = value
    inputs = describe("q", q), describe("k", k), describe("v", v)
    return _core.call(*inputs, out, out_dtype, extras, options, torch.get_num_threads())
