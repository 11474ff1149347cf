"""`xformers.ops.fmha`: the attention functions, their biases and their operators."""

from foveal.compat.xformers.ops.fmha import attn_bias, common, cutlass, flash, flash3, triton_splitk
from foveal.compat.xformers.ops.fmha._dispatch import (
    ALL_BW_OPS,
    ALL_FW_OPS,
    _memory_efficient_attention_backward,
    _memory_efficient_attention_forward,
    _memory_efficient_attention_forward_requires_grad,
)
from foveal.compat.xformers.ops.fmha._functions import (
    memory_efficient_attention,
    memory_efficient_attention_backward,
    memory_efficient_attention_forward,
    memory_efficient_attention_forward_requires_grad,
    memory_efficient_attention_partial,
)
from foveal.compat.xformers.ops.fmha._merge import merge_attentions
from foveal.compat.xformers.ops.fmha.attn_bias import (
    AttentionBias,
    BlockDiagonalMask,
    LowerTriangularMask,
)
from foveal.compat.xformers.ops.fmha.common import (
    AttentionBwOpBase,
    AttentionFwOpBase,
    AttentionOp,
    AttentionOpBase,
    Context,
    Gradients,
    Inputs,
    bmk2bmhk,
)

__all__ = [
    "ALL_BW_OPS",
    "ALL_FW_OPS",
    "AttentionBias",
    "AttentionBwOpBase",
    "AttentionFwOpBase",
    "AttentionOp",
    "AttentionOpBase",
    "BlockDiagonalMask",
    "Context",
    "Gradients",
    "Inputs",
    "LowerTriangularMask",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "_memory_efficient_attention_backward",
    "_memory_efficient_attention_forward",
    "_memory_efficient_attention_forward_requires_grad",
    "attn_bias",
    "bmk2bmhk",
    "common",
    "cutlass",
    "flash",
    "flash3",
    "memory_efficient_attention",
    "memory_efficient_attention_backward",
    "memory_efficient_attention_forward",
    "memory_efficient_attention_forward_requires_grad",
    "memory_efficient_attention_partial",
    "merge_attentions",
    "triton_splitk",
]

MemoryEfficientAttentionCutlassOp = (cutlass.FwOp, cutlass.BwOp)
MemoryEfficientAttentionCutlassFwdFlashBwOp = (cutlass.FwOp, flash.BwOp)
MemoryEfficientAttentionFlashAttentionOp = (flash.FwOp, flash.BwOp)

_uses_fa3 = True


def _set_use_fa3(use_flash_attention3: bool) -> None:
    """Every operator runs the same kernels, so this changes only what `_get_use_fa3` returns."""
    global _uses_fa3
    _uses_fa3 = use_flash_attention3


def _get_use_fa3() -> bool:
    return _uses_fa3
