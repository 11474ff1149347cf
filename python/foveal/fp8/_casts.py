"""Casts, and what is fused with them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal._errors import InvalidArgumentError
from foveal._operation import Operation
from foveal._tensors import check_tensors
from foveal.fp8._calls import (
    FORMATS,
    WIDE_TYPES,
    as_matrix,
    as_written_matrix,
    check_dtype,
    matrix_shape,
    result_for,
)

CONVERT = Operation(
    "fp8_convert",
    """Tensor x, Tensor? descale, bool? gelu, Tensor? gelu_input, bool? infinity_as_nan,
    Tensor? scale, Tensor(a!)? amax, Tensor(b!)? out, Tensor(c!)? transposed_out,
    Tensor(d!)? column_sums""",
)
_TRANSPOSE = Operation(
    "fp8_transpose", "Tensor x, Tensor? descale, Tensor(a!) out, Tensor(b!)? column_sums"
)


class CastPair(NamedTuple):
    out: Tensor
    transposed: Tensor
    column_sums: Tensor | None


class Transposed(NamedTuple):
    out: Tensor
    column_sums: Tensor | None


def cast(
    x: Tensor,
    dtype: torch.dtype,
    *,
    descale: Tensor | None = None,
    scale: Tensor | None = None,
    amax: Tensor | None = None,
    infinity_as_nan: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """y * scale as `dtype`, where y = x * descale. Either type may be FP8.

    As with `Tensor.to`, a new result has its axes in memory in the order of x's.

    Args:
        amax: Rises to the largest |y| that is not NaN.
        infinity_as_nan: An infinite y becomes NaN, and does not saturate or enter the amax.
    """
    return _each(
        "fp8.cast",
        x,
        dtype,
        out,
        descale=descale,
        scale=scale,
        amax=amax,
        infinity_as_nan=infinity_as_nan,
    )


def gelu(
    x: Tensor,
    dtype: torch.dtype,
    *,
    scale: Tensor | None = None,
    amax: Tensor | None = None,
    infinity_as_nan: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """As `cast`, with y = gelu(x) in the form with tanh."""
    return _each(
        "fp8.gelu",
        x,
        dtype,
        out,
        gelu=True,
        scale=scale,
        amax=amax,
        infinity_as_nan=infinity_as_nan,
    )


def cast_transpose(
    x: Tensor,
    dtype: torch.dtype,
    *,
    scale: Tensor | None = None,
    amax: Tensor | None = None,
    infinity_as_nan: bool = False,
    gelu: bool = False,
    gelu_input: Tensor | None = None,
    sums_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    transposed_out: Tensor | None = None,
) -> CastPair:
    """As `cast`, giving the transpose [columns, rows] as well. All axes but the last are rows.

    Args:
        gelu: y = gelu(x).
        gelu_input: y = x * gelu'(gelu_input), which takes a gradient back through GELU.
        sums_dtype: Asks for the column sums of y, before rounding: the gradient of a bias.
    """
    operation = "fp8.cast_transpose"
    check_tensors(operation, {"x": x})
    if gelu_input is not None:
        check_tensors(operation, {"gelu_input": gelu_input})
        if gelu_input.shape != x.shape:
            raise InvalidArgumentError(
                f"{operation}: gelu_input is {list(gelu_input.shape)}. Give it the shape of x, "
                f"{list(x.shape)}."
            )
    rows, columns = matrix_shape(x)
    out = result_for(operation, x, x.shape, dtype, out)
    transposed = result_for(operation, x, (columns, rows), dtype, transposed_out, "transposed_out")
    sums = _new_sums(operation, x, sums_dtype)
    CONVERT(
        operation,
        x=as_matrix(x),
        gelu=gelu,
        gelu_input=None if gelu_input is None else as_matrix(gelu_input),
        scale=scale,
        amax=amax,
        infinity_as_nan=infinity_as_nan,
        out=as_written_matrix(operation, out),
        transposed_out=transposed,
        column_sums=sums,
    )
    return CastPair(out, transposed, sums)


def transpose(
    x: Tensor,
    *,
    descale: Tensor | None = None,
    sums_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Transposed:
    """The codes of an FP8 tensor as [columns, rows].

    Args:
        sums_dtype: Asks for the column sums of x * descale.
    """
    operation = "fp8.transpose"
    check_tensors(operation, {"x": x})
    rows, columns = matrix_shape(x)
    out = result_for(operation, x, (columns, rows), x.dtype, out)
    sums = _new_sums(operation, x, sums_dtype)
    _TRANSPOSE(operation, x=as_matrix(x), descale=descale, out=out, column_sums=sums)
    return Transposed(out, sums)


def _each(
    operation: str, x: Tensor, dtype: torch.dtype, out: Tensor | None, **arguments: Any
) -> Tensor:
    check_tensors(operation, {"x": x})
    if out is None and not x.is_contiguous():
        check_dtype(operation, "dtype", dtype, FORMATS + WIDE_TYPES)
        out = torch.empty_like(x, dtype=dtype)
    out = target = result_for(operation, x, x.shape, dtype, out)
    if not out.is_contiguous():
        order = out.dim_order()
        x, target = x.permute(order), out.permute(order)
    CONVERT(operation, x=as_matrix(x), out=as_written_matrix(operation, target), **arguments)
    return out


def _new_sums(operation: str, x: Tensor, dtype: torch.dtype | None) -> Tensor | None:
    if dtype is None:
        return None
    check_dtype(operation, "sums_dtype", dtype, WIDE_TYPES)
    return x.new_empty(matrix_shape(x)[1], dtype=dtype)
