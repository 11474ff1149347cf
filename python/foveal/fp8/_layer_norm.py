"""LayerNorm over the last axis, in both passes."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from foveal._errors import InvalidArgumentError
from foveal._operation import Operation
from foveal._tensors import check_tensors
from foveal.fp8._calls import as_matrix, as_written_matrix, matrix_shape, result_for

_NORM = "Tensor x, Tensor weight, bool zero_centered_gamma, int sm_margin"
_FORWARD = Operation(
    "fp8_layer_norm",
    f"""{_NORM}, Tensor? bias, float eps, bool infinity_as_nan, Tensor? scale,
    Tensor(a!)? amax, Tensor(b!) out, Tensor(c!) mean, Tensor(d!) rstd""",
)
_BACKWARD = Operation(
    "fp8_layer_norm_backward",
    f"""{_NORM}, Tensor grad_out, Tensor mean, Tensor rstd, Tensor(a!) grad_x,
    Tensor(b!) grad_weight, Tensor(c!) grad_bias""",
)


class Normalized(NamedTuple):
    out: Tensor
    mean: Tensor
    rstd: Tensor


class NormGradients(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor


def layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dtype: torch.dtype | None = None,
    scale: Tensor | None = None,
    amax: Tensor | None = None,
    infinity_as_nan: bool = False,
    zero_centered_gamma: bool = False,
    sm_margin: int = 0,
    out: Tensor | None = None,
) -> Normalized:
    """As `cast`, with y = (x - mean) * rstd * gamma + bias. The statistics are float32 [rows].

    Args:
        dtype: That of x if None.
        zero_centered_gamma: gamma is 1 + weight, and not weight.
        sm_margin: So many of a GPU's multiprocessors are left to other work.
    """
    operation = "fp8.layer_norm"
    check_tensors(operation, {"x": x, "weight": weight})
    out = result_for(operation, x, x.shape, x.dtype if dtype is None else dtype, out)
    mean, rstd = [x.new_empty(matrix_shape(x)[0], dtype=torch.float32) for _ in range(2)]
    _FORWARD(
        operation,
        x=as_matrix(x),
        weight=weight,
        zero_centered_gamma=zero_centered_gamma,
        sm_margin=sm_margin,
        bias=bias,
        eps=eps,
        scale=scale,
        amax=amax,
        infinity_as_nan=infinity_as_nan,
        out=as_written_matrix(operation, out),
        mean=mean,
        rstd=rstd,
    )
    return Normalized(out, mean, rstd)


def layer_norm_backward(
    grad_out: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor,
    *,
    zero_centered_gamma: bool = False,
    sm_margin: int = 0,
) -> NormGradients:
    """The gradients of `layer_norm`'s inputs, given that of y. The bias's has the weight's type."""
    operation = "fp8.layer_norm_backward"
    check_tensors(operation, {"grad_out": grad_out, "x": x, "weight": weight})
    if grad_out.shape != x.shape:
        raise InvalidArgumentError(
            f"{operation}: grad_out is {list(grad_out.shape)}. Give it the shape of x, "
            f"{list(x.shape)}."
        )
    grad_x, grad_weight, grad_bias = [like.new_empty(like.shape) for like in (x, weight, weight)]
    _BACKWARD(
        operation,
        x=as_matrix(x),
        weight=weight,
        zero_centered_gamma=zero_centered_gamma,
        sm_margin=sm_margin,
        grad_out=as_matrix(grad_out),
        mean=mean,
        rstd=rstd,
        grad_x=as_written_matrix(operation, grad_x),
        grad_weight=grad_weight,
        grad_bias=grad_bias,
    )
    return NormGradients(grad_x, grad_weight, grad_bias)
