"""The records, base classes and helpers with which operators are written."""

from torch import Tensor

from foveal.compat.xformers.ops.fmha._operator_bases import (
    AttentionBwOpBase,
    AttentionFwOpBase,
    AttentionOp,
    AttentionOpBase,
)
from foveal.compat.xformers.ops.fmha._records import Context, Gradients, Inputs
from foveal.compat.xformers.ops.fmha._scaled import ScaledTensor, pack_fp8_tensorwise_per_head

__all__ = [
    "AttentionBwOpBase",
    "AttentionFwOpBase",
    "AttentionOp",
    "AttentionOpBase",
    "Context",
    "Gradients",
    "Inputs",
    "ScaledTensor",
    "bmk2bmhk",
    "check_lastdim_alignment_stride1",
    "pack_fp8_tensorwise_per_head",
]


def bmk2bmhk(tensor: Tensor, num_heads: int) -> Tensor:
    """Views [batch * heads, tokens, dim] as [batch, tokens, heads, dim], unless it is that."""
    return tensor if tensor.ndim == 4 else tensor.unflatten(0, (-1, num_heads)).transpose(1, 2)


def check_lastdim_alignment_stride1(
    reasons: list[str], name: str, x: Tensor, alignment: int
) -> None:
    """Adds a reason unless x's rows are dense, and their length and stride are aligned."""
    if x.shape[-1] % alignment != 0:
        reasons.append(f"{name}.shape[-1] is {x.shape[-1]}, not a multiple of {alignment}")
    elif x.stride(-2) % alignment != 0:
        reasons.append(f"{name}.stride(-2) is {x.stride(-2)}, not a multiple of {alignment}")
    if x.stride(-1) > 1:
        reasons.append(f"{name}.stride(-1) is {x.stride(-1)}, not 1")
