"""Tensors that the core can plan for with no device at hand."""

from __future__ import annotations

import math

from foveal import _core

_ALIGNED_ADDRESS = 1 << 20


def tensor(dtype: str, *shape: int, device: str = "cuda") -> _core.TensorFacts:
    """A contiguous one. Nothing reads it."""
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return _ALIGNED_ADDRESS, shape, strides, dtype, device, 0
