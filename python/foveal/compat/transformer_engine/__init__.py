"""The FP8 primitives of Transformer Engine 0.9, on CPUs and GPUs. None joins autograd.

FP8 data is torch.uint8, and a `DType` names its format.
"""

from foveal.compat.transformer_engine._attention import (
    fused_attn_bwd_kvpacked,
    fused_attn_bwd_qkvpacked,
    fused_attn_fwd_kvpacked,
    fused_attn_fwd_qkvpacked,
)
from foveal.compat.transformer_engine._casts import (
    cast_from_fp8,
    cast_to_fp8,
    fp8_cast_transpose_bgrad_dgelu_fused,
    fp8_cast_transpose_bgrad_fused,
    fp8_cast_transpose_fused,
    fp8_gelu,
    fp8_transpose_bgrad_fused,
    layernorm_fwd_fp8,
    layernorm_fwd_fp8_inf,
    layernorm_fwd_inf,
)
from foveal.compat.transformer_engine._checks import (
    check_cu_seqlens,
    check_kv,
    check_o,
    check_q,
    check_qkv,
    check_rng_state,
    check_scalar,
    check_stats,
    check_tensor,
)
from foveal.compat.transformer_engine._gemm import fp8_gemm, gemm
from foveal.compat.transformer_engine._overlap import UbufCommOverlap, UbufP2PCommOverlap
from foveal.compat.transformer_engine._recipe import DelayedScaling, Format, amax_and_scale_update
from foveal.compat.transformer_engine._types import (
    DType,
    FP8BwdTensors,
    FP8FwdTensors,
    FP8TensorMeta,
    TE_DType,
    TORCH_DType,
    UbufOverlapAlgo,
)

__all__ = [
    "DType",
    "DelayedScaling",
    "FP8BwdTensors",
    "FP8FwdTensors",
    "FP8TensorMeta",
    "Format",
    "TE_DType",
    "TORCH_DType",
    "UbufCommOverlap",
    "UbufOverlapAlgo",
    "UbufP2PCommOverlap",
    "amax_and_scale_update",
    "cast_from_fp8",
    "cast_to_fp8",
    "check_cu_seqlens",
    "check_kv",
    "check_o",
    "check_q",
    "check_qkv",
    "check_rng_state",
    "check_scalar",
    "check_stats",
    "check_tensor",
    "fp8_cast_transpose_bgrad_dgelu_fused",
    "fp8_cast_transpose_bgrad_fused",
    "fp8_cast_transpose_fused",
    "fp8_gelu",
    "fp8_gemm",
    "fp8_transpose_bgrad_fused",
    "fused_attn_bwd_kvpacked",
    "fused_attn_bwd_qkvpacked",
    "fused_attn_fwd_kvpacked",
    "fused_attn_fwd_qkvpacked",
    "gemm",
    "layernorm_fwd_fp8",
    "layernorm_fwd_fp8_inf",
    "layernorm_fwd_inf",
]
