"""The types, shapes and results of the FP8 operations."""

from __future__ import annotations

import torch
from torch import Tensor

from foveal._errors import InvalidArgumentError
from foveal._tensors import check_tensors

FORMATS = (torch.float8_e4m3fn, torch.float8_e5m2)
WIDE_TYPES = (torch.bfloat16, torch.float16, torch.float32)


def check_dtype(operation: str, name: str, dtype: object, allowed: tuple[torch.dtype, ...]) -> None:
    if dtype not in allowed:
        choices = " or ".join(map(str, allowed))
        raise InvalidArgumentError(f"{operation}: {name} is {dtype}. Pass {choices}.")


def result_for(
    operation: str,
    x: Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    given: Tensor | None,
    name: str = "out",
) -> Tensor:
    """The caller's tensor if there is one, or else a contiguous one beside x."""
    check_dtype(operation, "dtype", dtype, FORMATS + WIDE_TYPES)
    if given is None:
        return x.new_empty(shape, dtype=dtype)
    check_tensors(operation, {name: given})
    if given.shape != shape or given.dtype != dtype:
        raise InvalidArgumentError(
            f"{operation}: {name} is {list(given.shape)} {given.dtype}. "
            f"Pass one of {list(shape)} {dtype}."
        )
    return given


def matrix_shape(x: Tensor) -> tuple[int, int]:
    """All axes but the last count as rows."""
    rows = 1
    for size in x.shape[:-1]:
        rows *= size
    return rows, x.shape[-1] if x.ndim else 1


def as_matrix(x: Tensor) -> Tensor:
    """An input, copied if its rows are not evenly spaced."""
    return x if x.ndim == 2 else x.reshape(matrix_shape(x))


def as_written_matrix(operation: str, result: Tensor) -> Tensor:
    try:
        return result if result.ndim == 2 else result.view(matrix_shape(result))
    except RuntimeError:
        raise InvalidArgumentError(
            f"{operation}: the rows of out are not evenly spaced (shape {list(result.shape)}, "
            f"strides {list(result.stride())}). Pass a contiguous tensor."
        ) from None
