"""The keywords of `attention`, and their translation for the core."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, TypedDict

import torch
from torch import Tensor

from foveal._errors import InvalidArgumentError, UnsupportedError
from foveal._tensors import check_tensors, is_causal_bias, no_gradient

Precision: TypeAlias = Literal["exact", "balanced", "fast"]
PRECISIONS: tuple[Precision, ...] = ("exact", "balanced", "fast")
Corner: TypeAlias = Literal["top_left", "bottom_right"]
Causal: TypeAlias = bool | Corner

# The arguments of a call that were given, under the core's names. With the value `axes`, such as
# "bthd", the operands have their axes in that order, and a packed one has its parts at axis -3.
Tensors: TypeAlias = dict[str, Tensor]
Values: TypeAlias = dict[str, Any]

# A call has q, k and v, or a tensor that packs several of them and is named after those.
OPERANDS = ("q", "k", "v", "kv", "qkv")
# What a cache holds for each key.
STORED = frozenset(["k", "v", "k_coefficients", "v_coefficients"])
DIFFERENTIABLE = frozenset([*OPERANDS, "bias", "mask", "sinks"])


@dataclasses.dataclass(frozen=True, eq=False)
class BlockMask:
    """A mask with one element for each block of scores. Pass it as `mask=`."""

    blocks: Tensor
    """Broadcasts to [batch, heads, query blocks, key blocks]. The last blocks may be short."""
    block_size: tuple[int, int]
    """The queries and the keys of a block."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SummarizedMask:
    """All that a call needs of a `PreparedMask`."""

    # The summary is of exactly this tensor, which must reach the core neither expanded nor cast.
    _mask: Tensor
    _summary: Tensor
    _block_size: tuple[int, int]


class ScoreOptions(TypedDict, total=False):
    """The keywords that say what a query attends to."""

    precision: Precision
    scale: float | None
    causal: Causal
    diagonal: Corner | int | None
    window: tuple[int | None, int | None] | None
    mask: Tensor | BlockMask | SummarizedMask | None
    bias: Tensor | None
    bias_before_scale: bool
    alibi_slopes: Tensor | None
    softcap: float | None
    sinks: Tensor | None


class SharedOptions(ScoreOptions, total=False):
    """The keywords of both passes."""

    key_lengths: Tensor | None
    cu_seqlens: Tensor | tuple[Tensor, Tensor] | None
    q_scale: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    dropout: float
    dropout_state: Tensor | None
    deterministic: bool | None


class CacheOptions(ScoreOptions, total=False):
    """The keywords that `KVCache.attend` passes on."""

    out: Tensor | None
    out_dtype: torch.dtype | None
    kernel: str | None
    workspace_limit: int | None


class Options(SharedOptions, CacheOptions, total=False):
    """All keywords of `attention` but `return_lse`, on which the result's type depends."""

    generator: torch.Generator | None
    key_starts: Tensor | None
    cache_index: Tensor | None
    page_table: Tensor | None
    k_coefficients: Tensor | None
    v_coefficients: Tensor | None


_TAKES_TENSOR = {name: "Tensor" in str(kind) for name, kind in Options.__annotations__.items()}


def sort_arguments(
    tensors: Tensors, return_lse: bool, options: Mapping[str, Any]
) -> tuple[Tensors, Values]:
    """Adds the tensors among the options to `tensors`, apart from the plain values."""
    values: Values = {} if return_lse is False else {"return_lse": return_lse}
    for name, value in options.items():
        if name not in _TAKES_TENSOR:
            raise TypeError(f"attention() got an unexpected keyword argument {name!r}")
        if not _TAKES_TENSOR[name]:
            if isinstance(value, Tensor):
                raise InvalidArgumentError(
                    f"attention: {name} is a tensor, whose gradient would be lost. "
                    f"Pass float({name})."
                )
            # The backward pass reads it again, when a list may have changed.
            values[name] = tuple(value) if isinstance(value, list) else value
        elif value is None:
            continue
        elif name == "cu_seqlens" and is_pair(value):
            tensors["cu_seqlens_q"], tensors["cu_seqlens_k"] = value
        elif name == "cu_seqlens":
            tensors["cu_seqlens_q"] = value
        elif name == "mask" and isinstance(value, BlockMask):
            size = value.block_size
            if not is_pair(size) or size[0] is None or size[1] is None:
                raise InvalidArgumentError(
                    f"attention: block_size is {size}. Pass (queries, keys)."
                )
            tensors[name], values["mask_block"] = value.blocks, tuple(size)
        elif name == "mask" and isinstance(value, SummarizedMask):
            tensors[name], tensors["mask_summary"] = value._mask, value._summary
            values["mask_block"] = value._block_size
        elif is_causal_bias(value):
            raise InvalidArgumentError(
                f"attention: {name} is a CausalBias, which holds no numbers. Pass causal= instead."
            )
        else:
            tensors[name] = value
    return tensors, values


def check_call(tensors: Tensors, values: Values) -> bool:
    """Whether an attention call needs gradients. The core checks what its arguments hold."""
    if not check_tensors("attention", tensors, DIFFERENTIABLE):
        return False
    for name, tensor in tensors.items():
        if tensor.requires_grad and tensor.dtype.itemsize == 1:
            raise no_gradient("attention", name, "FP8")
        if tensor.requires_grad and name == "mask" and "mask_block" in values:
            raise no_gradient("attention", name, "a block mask")
    if "out" in tensors:
        raise UnsupportedError(
            "attention: an input needs a gradient, which cannot pass through out=. "
            "Leave out unset, or call it under torch.no_grad()."
        )
    return True


def is_pair(value: object) -> bool:
    return isinstance(value, (tuple, list)) and len(value) == 2
