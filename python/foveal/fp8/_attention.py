"""Attention between FP8 tensors, with the amaxes that delayed scaling needs."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from foveal import _direct
from foveal._errors import InvalidArgumentError
from foveal._options import (
    BlockMask,
    Causal,
    Precision,
    Tensors,
    Values,
    sort_arguments,
)
from foveal._prepare import PreparedMask
from foveal._tensors import check_tensors, outside_graphs
from foveal.fp8._calls import FORMATS, WIDE_TYPES, as_matrix, check_dtype
from foveal.fp8._casts import CONVERT, cast

if TYPE_CHECKING:
    from typing_extensions import Unpack

_NAMES = {1: ("qkv",), 2: ("q", "kv"), 3: ("q", "k", "v")}


class AttentionOptions(TypedDict, total=False):
    """As for `foveal.attention`. Both passes take the same, but each has its own `kernel`."""

    scale: float | None
    causal: Causal
    window: tuple[int | None, int | None] | None
    mask: Tensor | BlockMask | PreparedMask | None
    key_lengths: Tensor | None
    cu_seqlens: Tensor | tuple[Tensor, Tensor] | None
    bias: Tensor | None
    bias_before_scale: bool
    dropout: float
    dropout_state: Tensor | None
    deterministic: bool | None
    kernel: str | None


class Attended(NamedTuple):
    out: Tensor
    lse: Tensor
    peaks: Tensor
    """Each row's largest weight before dropout, or 0 if it sees no key. Shaped as `lse`."""


class AttentionGradients(NamedTuple):
    operands: tuple[Tensor, ...]
    bias: Tensor | None


@outside_graphs
def attention(
    operands: Sequence[Tensor],
    *,
    descale: Tensor | None = None,
    precision: Precision = "balanced",
    out_dtype: torch.dtype | None = None,
    out_scale: Tensor | None = None,
    out_amax: Tensor | None = None,
    weight_amax: Tensor | None = None,
    **options: Unpack[AttentionOptions],
) -> Attended:
    """Attention whose output is stored as `cast` would store it.

    Args:
        operands: (q, k, v), (q, kv) or (qkv,), as `foveal.attention` and `attention_packed` take
            them. They may be FP8 or wider.
        descale: Of all FP8 operands.
        precision: For FP8 operands on Hopper: "balanced" takes Q·K in FP8, and "fast" P·V too.
        out_dtype: That of the operands if None.
        weight_amax: Rises to the largest of the peaks.
    """
    operation = "fp8.attention"
    tensors, values = _sort(operation, operands, descale, options)
    first = operands[0]
    _check_scalars(
        operation, first, out_scale=out_scale, out_amax=out_amax, weight_amax=weight_amax
    )
    out_dtype = first.dtype if out_dtype is None else out_dtype
    check_dtype(operation, "out_dtype", out_dtype, FORMATS + WIDE_TYPES)
    is_plain = out_dtype in WIDE_TYPES and out_scale is None and out_amax is None
    values |= {
        "precision": precision,
        "out_dtype": out_dtype if is_plain else torch.float32,
        "with_peaks": True,
    }
    tensors = _direct.unpacked(tensors, values)
    peaks = _direct.new_lse(tensors["q"])
    out, lse = _direct.attend(tensors, values, peaks=peaks)
    assert lse is not None
    if not is_plain:
        out = cast(out, out_dtype, scale=out_scale, amax=out_amax)
    if weight_amax is not None:
        CONVERT(operation, x=as_matrix(peaks), amax=weight_amax)
    return Attended(out, lse, peaks)


@outside_graphs
def attention_backward(
    grad_out: Tensor,
    operands: Sequence[Tensor],
    out: Tensor,
    lse: Tensor,
    *,
    descale: Tensor | None = None,
    out_descale: Tensor | None = None,
    grad_out_descale: Tensor | None = None,
    grad_dtype: torch.dtype | None = None,
    grad_scale: Tensor | None = None,
    grad_amax: Tensor | None = None,
    weight_scale: Tensor | None = None,
    product_scale: Tensor | None = None,
    product_amax: Tensor | None = None,
    bias_gradient: bool = False,
    **options: Unpack[AttentionOptions],
) -> AttentionGradients:
    """The gradients of `attention`'s operands, in their layouts, stored as `cast` would store them.

    They are with respect to the descaled numbers.

    Args:
        grad_dtype: That of grad_out if None.
        grad_amax: Rises over all operands' gradients.
        weight_scale: With product_scale, lets the weights and the gradients of the descaled q·k be
            rounded to FP8 at these scales. Hopper then takes all five products in FP8.
        product_amax: Rises to the largest gradient of a descaled q·k.
        bias_gradient: Asks for that of the bias too, in the bias's type.
    """
    operation = "fp8.attention_backward"
    tensors, values = _sort(operation, operands, descale, options)
    check_tensors(operation, {"grad_out": grad_out, "out": out, "lse": lse})
    _check_scalars(
        operation,
        operands[0],
        out_descale=out_descale,
        grad_out_descale=grad_out_descale,
        grad_scale=grad_scale,
        grad_amax=grad_amax,
        weight_scale=weight_scale,
        product_scale=product_scale,
        product_amax=product_amax,
    )
    grad_dtype = grad_out.dtype if grad_dtype is None else grad_dtype
    check_dtype(operation, "grad_dtype", grad_dtype, FORMATS + WIDE_TYPES)
    if bias_gradient and "bias" not in tensors:
        raise InvalidArgumentError(f"{operation}: there is no bias. Pass the forward call's.")
    if (weight_scale is None) != (product_scale is None):
        raise InvalidArgumentError(f"{operation}: pass weight_scale and product_scale, or neither.")
    if out.dtype in FORMATS or out_descale is not None:
        wide = torch.bfloat16 if grad_out.dtype in FORMATS else grad_out.dtype
        out = cast(out, wide, descale=out_descale)
    tensors |= {"grad_out": grad_out, "output": out, "lse": lse}
    if product_amax is not None:
        tensors["score_amax"] = torch.zeros_like(product_amax)
    scale: Any = values.get("scale")
    if not isinstance(scale, numbers.Real):  # The core refuses all but None.
        scale = max(1, operands[0].shape[-1]) ** -0.5
    if weight_scale is not None and product_scale is not None:
        unit = scale if grad_out_descale is None else scale * grad_out_descale.view(1)
        tensors["weight_scale"] = weight_scale.view(1)
        # An amax of 0 makes the scale infinite, and comes with a unit of 0 if `scale` is.
        tensors["score_scale"] = product_scale.view(1).clamp(max=2.0**126) * unit

    # The core's gradients are of the stored operands, and proportional to the stored grad_out.
    factor = grad_out_descale
    if descale is not None:
        factor = (1 if factor is None else factor) / descale
    is_plain = grad_dtype in WIDE_TYPES and all(x is None for x in (factor, grad_scale, grad_amax))
    values["gradient_dtype"] = grad_dtype if is_plain else torch.float32
    values["backward_kernel"] = values.pop("kernel", None)
    wanted = [*_NAMES[len(operands)], *(["bias"] if bias_gradient else [])]
    gradients = _direct.backward(tensors, values, wanted)

    grad_bias = None
    if bias_gradient:
        bias_dtype = tensors["bias"].dtype
        grad_bias = cast(gradients.pop(), bias_dtype, descale=grad_out_descale)
    if not is_plain:
        scaling: dict[str, Any] = {"descale": factor, "scale": grad_scale, "amax": grad_amax}
        gradients = [cast(x, grad_dtype, **scaling) for x in gradients]
    if product_amax is not None:
        largest = tensors["score_amax"] * scale
        CONVERT(operation, x=largest, descale=grad_out_descale, amax=product_amax)
    return AttentionGradients(tuple(gradients), grad_bias)


def _sort(
    operation: str, operands: Sequence[Tensor], descale: Tensor | None, options: Mapping[str, Any]
) -> tuple[Tensors, Values]:
    for name in options:
        if name not in AttentionOptions.__annotations__:
            raise TypeError(f"{operation}() got an unexpected keyword argument {name!r}")
    if not isinstance(operands, (tuple, list)) or len(operands) not in _NAMES:
        raise InvalidArgumentError(f"{operation}: pass operands as (q, k, v), (q, kv) or (qkv,).")
    named = dict(zip(_NAMES[len(operands)], operands, strict=True))
    scales = dict.fromkeys(("q_scale", "k_scale", "v_scale"), descale)
    tensors, values = sort_arguments(named.copy(), True, {**options, **scales})
    check_tensors(operation, named)
    _check_scalars(operation, operands[0], descale=descale)
    check_tensors(operation, tensors)
    for name, x in named.items():
        parts = [len(name)] if len(name) > 1 else []
        if list(x.shape[:-4]) != parts or x.ndim < 4:
            axes = ", ".join(map(str, [*parts, "batch, heads, tokens, dim"]))
            raise InvalidArgumentError(
                f"{operation}: {name} has shape {list(x.shape)}. View it as [{axes}]."
            )
    return tensors, values


def _check_scalars(operation: str, beside: Tensor, **scalars: Tensor | None) -> None:
    """Before anything runs, so that a refused call has raised no amax."""
    given = {name: x for name, x in scalars.items() if x is not None}
    check_tensors(operation, given)
    for name, x in given.items():
        if (x.numel(), x.dtype, x.device) != (1, torch.float32, beside.device):
            raise InvalidArgumentError(
                f"{operation}: {name} is {list(x.shape)} {x.dtype} on {x.device}. "
                f"Pass one float32 on {beside.device}."
            )
