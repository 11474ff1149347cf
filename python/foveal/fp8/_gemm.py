"""Matrix products, and what is fused with them."""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from foveal._errors import InvalidArgumentError
from foveal._operation import Operation
from foveal._tensors import check_tensors
from foveal.fp8._calls import FORMATS, WIDE_TYPES, check_dtype, result_for

_GEMM = Operation(
    "fp8_gemm",
    """Tensor a, Tensor b, Tensor? a_descale, Tensor? b_descale, Tensor? bias, bool gelu,
    Tensor? gelu_input, bool accumulate, bool split_accumulator, bool tf32, Tensor? scale,
    Tensor(a!)? amax, Tensor(b!) out, Tensor(c!)? pre_activation, Tensor(d!)? column_sums,
    Tensor(e!)? a_sums, Tensor(f!)? workspace""",
)


class Product(NamedTuple):
    out: Tensor
    pre_activation: Tensor | None
    bias_gradient: Tensor | None


def gemm(
    a: Tensor,
    b: Tensor,
    *,
    a_descale: Tensor | None = None,
    b_descale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    bias: Tensor | None = None,
    gelu: bool = False,
    gelu_input: Tensor | None = None,
    bias_gradient: Literal["out", "a"] | None = None,
    accumulate: bool = False,
    split_accumulator: bool = False,
    scale: Tensor | None = None,
    amax: Tensor | None = None,
    tf32: bool = False,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Product:
    """y * scale, where y is z = (a * a_descale) @ (b * b_descale) + bias, or its activation.

    Args:
        a: [rows, k], with any strides.
        b: [k, columns], of a's type. The two FP8 types may be mixed, and only they take descales.
        out_dtype: If None, that of `out`, else bfloat16 for FP8 factors, else theirs.
        gelu: y = gelu(z) in the form with tanh, and z is returned as `pre_activation`.
        gelu_input: y = z * gelu'(gelu_input).
        bias_gradient: "out" for the column sums of y, or "a" for a * a_descale summed over k.
        accumulate: z also adds what `out` holds.
        split_accumulator: Keeps a GPU's long sums of FP8 products in float32.
        amax: Rises to the largest |y| that is not NaN.
        tf32: Lets a GPU round float32 factors to 11 significant bits.
        workspace: Contiguous uint8 scratch. If None, it is allocated when the call needs one.
    """
    given = {"bias": bias, "out": out, "workspace": workspace}
    check_tensors("gemm", {"a": a, "b": b} | {k: x for k, x in given.items() if x is not None})
    _check_what_shapes_the_results(a, b, bias_gradient, accumulate, out)
    rows, columns = a.shape[0], b.shape[1]

    natural = a.dtype if a.dtype in WIDE_TYPES else torch.bfloat16
    if out_dtype is None:
        out_dtype = natural if out is None else out.dtype
    check_dtype("gemm", "out_dtype", out_dtype, FORMATS + WIDE_TYPES)
    out = result_for("gemm", a, (rows, columns), out_dtype, out)
    wide = out_dtype if out_dtype in WIDE_TYPES else natural

    pre_activation = sums = None
    if gelu:
        dtype = bias.dtype if bias is not None else natural if a.dtype in FORMATS else wide
        pre_activation = a.new_empty((rows, columns), dtype=dtype)
    if bias_gradient is not None:
        sums = a.new_empty(rows if bias_gradient == "a" else columns, dtype=wide)

    _GEMM(
        "gemm",
        a=a,
        b=b,
        a_descale=a_descale,
        b_descale=b_descale,
        bias=bias,
        gelu=gelu,
        gelu_input=gelu_input,
        accumulate=accumulate,
        split_accumulator=split_accumulator,
        tf32=tf32,
        scale=scale,
        amax=amax,
        out=out,
        pre_activation=pre_activation,
        column_sums=sums if bias_gradient == "out" else None,
        a_sums=sums if bias_gradient == "a" else None,
        workspace=None if workspace is None else _as_bytes(workspace),
    )
    return Product(out, pre_activation, sums)


def _check_what_shapes_the_results(
    a: Tensor, b: Tensor, bias_gradient: object, accumulate: bool, out: Tensor | None
) -> None:
    if a.ndim != 2 or b.ndim != 2:
        raise InvalidArgumentError(
            f"gemm: a is {list(a.shape)} and b is {list(b.shape)}. "
            "View them as [rows, k] and [k, columns]."
        )
    if bias_gradient not in (None, "out", "a"):
        raise InvalidArgumentError(
            f"gemm: bias_gradient is {bias_gradient!r}. Pass 'out', 'a' or None."
        )
    if accumulate and out is None:
        raise InvalidArgumentError(
            "gemm: accumulate is set, but there is no out to add to. Pass it."
        )


def _as_bytes(workspace: Tensor) -> Tensor:
    """A vector of bool, since the core has no uint8."""
    if workspace.dtype != torch.uint8 or not workspace.is_contiguous():
        raise InvalidArgumentError(
            f"gemm: workspace is {workspace.dtype} with strides {list(workspace.stride())}. "
            "Pass a contiguous uint8 tensor."
        )
    return workspace.view(-1).view(torch.bool)
