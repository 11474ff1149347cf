"""The one way by which every integration reaches the kernels, so that an audit sees it."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from foveal._attention import attention
from foveal._options import Precision
from foveal._sdpa import translate

Observer: TypeAlias = Callable[[Tensor, Tensor, Tensor, dict[str, Any]], None]

OBSERVER = contextvars.ContextVar[Observer | None]("foveal_observer", default=None)

_TUNED_TYPES = (torch.float16, torch.bfloat16)
_LARGEST_CPU_DIM = 1024


def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    if not torch.compiler.is_compiling() and (observe := OBSERVER.get()):
        observe(q, k, v, options)
    out: Tensor = attention(q, k, v, **options)
    return out


def suits_foveal(query: Tensor, value: Tensor) -> bool:
    """PyTorch keeps what foveal cannot run, and what it has only its slow general kernel for."""
    if query.is_nested or torch._C._are_functorch_transforms_active():
        return False
    dims = (query.shape[-1], value.shape[-1])
    if query.is_cpu:
        return query.dtype in (*_TUNED_TYPES, torch.float32) and max(dims) <= _LARGEST_CPU_DIM
    is_narrow = query.dtype in _TUNED_TYPES or (
        query.dtype == torch.float32 and torch.is_autocast_enabled("cuda")
    )
    return query.is_cuda and is_narrow and all(dim % 8 == 0 and dim <= 256 for dim in dims)


def sdpa(precision: Precision, *arguments: Any, **keywords: Any) -> Tensor:
    """Takes PyTorch's arguments."""
    return translate(attend, precision, *arguments, **keywords)
