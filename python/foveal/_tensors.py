"""Hands PyTorch's tensors and streams to the core."""

from __future__ import annotations

import functools

import torch
from torch.autograd import forward_ad

from foveal import _core
from foveal._errors import InvalidArgumentError, UnsupportedError


@functools.cache
def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def describe(name: str, tensor: object, operation: str = "attention") -> _core.TensorFields:
    """The tensor as the core reads it. Refuses one whose meaning is more than its memory."""
    if not isinstance(tensor, torch.Tensor):
        raise InvalidArgumentError(
            f"{operation}: {name} is a {type(tensor).__name__}. Pass a torch.Tensor."
        )
    if (tensor.requires_grad and torch.is_grad_enabled()) or _has_tangent(tensor):
        raise UnsupportedError(
            f"{operation}: {name} needs a gradient, but there is no backward pass. "
            f"Call it under torch.no_grad(), or pass {name}.detach()."
        )
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
        raise UnsupportedError(
            f"{operation}: {name} is sparse, nested or lazily negated. Pass a plain dense copy."
        )
    return (
        tensor.data_ptr(),
        tensor.shape,
        tensor.stride(),
        dtype_name(tensor.dtype),
        "cuda" if tensor.is_cuda else tensor.device.type,
        tensor.get_device(),
    )


def _has_tangent(tensor: torch.Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def current_stream(tensor: torch.Tensor) -> int:
    """The cudaStream_t on which PyTorch would work on this tensor now; 0 on a CPU."""
    if not tensor.is_cuda:
        return 0
    return int(torch.cuda.current_stream(tensor.get_device()).cuda_stream)
