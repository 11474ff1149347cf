"""Matrix products. B is the left factor.

`workspace` is not used: a call may need more than upstream's fixed size, so it allocates its own.
"""

from __future__ import annotations

import torch
from torch import Tensor

from foveal.compat.transformer_engine._overlap import overlapped_gemm
from foveal.compat.transformer_engine._types import (
    FORMATS,
    DType,
    FP8TensorMeta,
    TORCH_DType,
    UbufOverlapAlgo,
    as_fp8,
    as_stored,
    buffer_as_fp8,
    require,
    scaling_of,
    slot_of,
)


@torch.no_grad()
def fp8_gemm(
    A: Tensor,
    A_scale_inv: Tensor,
    A_fp8_tensor: int,
    A_dtype: DType,
    B: Tensor,
    B_scale_inv: Tensor,
    B_fp8_tensor: int,
    B_dtype: DType,
    out_dtype: torch.dtype,
    workspace: Tensor,
    gelu: bool = False,
    accumulate: bool = False,
    out: Tensor | None = None,
    out_index: int | None = None,
    fp8_meta_tensor: FP8TensorMeta | None = None,
    bias: Tensor | None = None,
    use_bias: bool = False,
    use_split_accumulator: bool = False,
    D_dtype: DType | None = None,
    ub_algo: UbufOverlapAlgo | None = None,
    ub: object = None,
    extra_output_tensor: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor] | None:
    """B @ A.T. Returns those of `out` (unless it was passed) and `gelu_input` that there are."""
    _check_matrices(A, B)
    require(bias is not None or not use_bias, "use_bias is set, but there is no bias. Pass one.")
    if bias is not None and not use_bias:  # It still gives its type to gelu_input.
        bias = torch.zeros_like(bias) if gelu else None
    target, scale, amax = out, None, None
    if out is not None:
        out_dtype = out.dtype
    require(
        D_dtype is None or TORCH_DType[D_dtype] == out_dtype,
        f"D_dtype is {D_dtype!r}, but the output is {out_dtype}. Store FP8 as torch.uint8.",
    )
    if D_dtype is not None and D_dtype in FORMATS:
        if fp8_meta_tensor is None or out_index is None:
            raise AssertionError("an FP8 output needs fp8_meta_tensor and out_index. Pass both.")
        scale, amax = scaling_of(fp8_meta_tensor, out_index)
        target, out_dtype = buffer_as_fp8("out", out, D_dtype), FORMATS[D_dtype]
    else:
        require(out_index is None, "out_index is for an FP8 output. Pass an FP8 D_dtype as well.")
    result, gelu_input, _ = overlapped_gemm(
        ub_algo,
        ub,
        extra_output_tensor,
        as_fp8("B", B, B_dtype),
        as_fp8("A", A, A_dtype).T,
        a_descale=slot_of(B_scale_inv, B_fp8_tensor),
        b_descale=slot_of(A_scale_inv, A_fp8_tensor),
        out_dtype=out_dtype,
        bias=bias,
        gelu=gelu,
        accumulate=accumulate,
        split_accumulator=use_split_accumulator,
        scale=scale,
        amax=amax,
        out=target,
    )
    if out is not None:
        return gelu_input
    return as_stored(result) if gelu_input is None else (as_stored(result), gelu_input)


@torch.no_grad()
def gemm(
    A: Tensor,
    B: Tensor,
    dtype: torch.dtype,
    workspace: Tensor,
    gelu: bool = False,
    gelu_input: Tensor | None = None,
    grad: bool = False,
    accumulate: bool = False,
    layout: str = "TN",
    out: Tensor | None = None,
    bias: Tensor | None = None,
    use_bias: bool = False,
    ub_algo: UbufOverlapAlgo | None = None,
    ub: object = None,
    extra_output_tensor: Tensor | None = None,
) -> tuple[Tensor | None, Tensor, Tensor]:
    """Returns `out` (None if it was passed), `grad_bias` and `gelu_input`. Unused ones are empty.

    The product is B @ A.T for "TN", B @ A for "NN", and B.T @ A for "NT".
    """
    _check_matrices(A, B)
    require(layout in ("TN", "NN", "NT"), f"layout is {layout!r}. Pass 'TN', 'NN' or 'NT'.")
    require(
        A.dtype == B.dtype == dtype, f"A is {A.dtype} and B is {B.dtype}. Convert both to {dtype}."
    )
    gelu_input = gelu_input if gelu and grad else None
    require(gelu_input is not None or not (gelu and grad), "gelu with grad needs gelu_input.")
    adds_bias = use_bias and not grad
    require(bias is not None or not adds_bias, "use_bias is set, but there is no bias. Pass one.")
    result, pre_activation, grad_bias = overlapped_gemm(
        ub_algo,
        ub,
        extra_output_tensor,
        B.T if layout == "NT" else B,
        A.T if layout == "TN" else A,
        bias=bias if adds_bias else None,
        gelu=gelu and not grad,
        gelu_input=gelu_input,
        bias_gradient=("out" if gelu else "a") if use_bias and grad else None,
        accumulate=accumulate,
        tf32=dtype == torch.float32,
        out=out,
    )
    if pre_activation is not None:
        gelu_input = pre_activation.to(dtype)
    return (
        result if out is None else None,
        A.new_empty(0) if grad_bias is None else grad_bias,
        A.new_empty(0) if gelu_input is None else gelu_input,
    )


def _check_matrices(A: Tensor, B: Tensor) -> None:
    require(A.ndim == B.ndim == 2, f"A is {list(A.shape)} and B is {list(B.shape)}. Pass matrices.")
