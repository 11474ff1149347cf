"""Hands PyTorch's tensors and streams to the core."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from foveal._errors import InvalidArgumentError, UnsupportedError

Function = TypeVar("Function", bound=Callable[..., Any])


def outside_graphs(function: Function) -> Function:
    """`torch.compile` runs it eagerly, between graphs. Unlike the public decorator, this one does
    not load the compiler on import."""
    eager: Any = torch._compile._disable_dynamo(function)

    @functools.wraps(function)
    def choose(*arguments: Any, **keywords: Any) -> Any:
        return (eager if torch.compiler.is_dynamo_compiling() else function)(*arguments, **keywords)

    return cast(Function, choose)


def check_tensors(
    operation: str, tensors: Mapping[str, object], differentiable: Container[str] = ()
) -> bool:
    """Whether any needs a gradient, as only the `differentiable` ones may. All must be dense.

    `torch.compile` traces this.
    """
    needs_gradients = False
    grad_enabled = torch.is_grad_enabled()
    may_be_dual = forward_ad._current_level >= 0
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise InvalidArgumentError(
                f"{operation}: {name} is a {type(tensor).__name__}. Pass a torch.Tensor."
            )
        if grad_enabled and tensor.requires_grad:
            needs_gradients = True
            if name not in differentiable:
                raise no_gradient(operation, name)
        if may_be_dual and forward_ad.unpack_dual(tensor).tangent is not None:
            raise UnsupportedError(
                f"{operation}: {name} needs a gradient in forward mode, but there is only a "
                f"backward pass. Use that, or pass {name}.detach()."
            )
        if tensor.layout != torch.strided or tensor.is_nested:
            raise UnsupportedError(
                f"{operation}: {name} is sparse or nested. Pass a plain dense copy."
            )
    if needs_gradients and _is_under_functorch():
        raise UnsupportedError(
            f"{operation}: an input needs a gradient inside a torch.func transform. "
            "Use backward() or torch.autograd.grad, outside the transform."
        )
    return needs_gradients


def _is_under_functorch() -> bool:
    return not torch.compiler.is_dynamo_compiling() and torch._C._are_functorch_transforms_active()


def may_be_checkpointed() -> bool:
    """Whether there are hooks on saved tensors."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def no_gradient(operation: str, name: str, kind: str = "it") -> UnsupportedError:
    if operation.endswith("_backward"):
        cause = "there is no double backward"
    else:
        cause = f"none is computed for {kind}"
    return UnsupportedError(
        f"{operation}: {name} needs a gradient, but {cause}. "
        f"Call it under torch.no_grad(), or pass {name}.detach()."
    )


def is_causal_bias(mask: object) -> bool:
    """PyTorch's symbolic causal mask is a tensor whose elements were never written."""
    return type(mask).__name__ == "CausalBias"  # Importing its module would load the compiler.


def name_parts(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> dict[str, Tensor]:
    """The arguments of `merge`, as its messages call them."""
    groups = (("outputs", outputs), ("lses", lses))
    return {f"{name}[{i}]": x for name, group in groups for i, x in enumerate(group)}


@functools.cache
def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def current_stream(tensor: Tensor) -> int:
    """The cudaStream_t on which PyTorch would work on this tensor now; 0 on a CPU."""
    # What Inductor's code calls. torch.cuda.current_stream builds an object, in microseconds.
    return torch._C._cuda_getCurrentRawStream(tensor.get_device()) if tensor.is_cuda else 0
