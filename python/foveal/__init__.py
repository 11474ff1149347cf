"""Fused attention at 8-bit speed."""

from foveal import compat, distributed, fp8, integrations, nn, quantize
from foveal._attention import Explanation, attention, explain
from foveal._audit import audit
from foveal._audit_report import Audit
from foveal._backward import Gradients, attention_backward, explain_backward
from foveal._cache import KVCache, Rotary
from foveal._errors import (
    BackendError,
    CacheFullError,
    FovealError,
    InvalidArgumentError,
    UnsupportedError,
)
from foveal._merge import merge
from foveal._options import BlockMask
from foveal._packed import attention_packed
from foveal._plan import PrecisionPlan
from foveal._prefix import attention_with_prefix
from foveal._prepare import PreparedMask, prepare_mask
from foveal._sdpa import scaled_dot_product_attention
from foveal._toolkit import prefer_pytorch_toolkit as _prefer_pytorch_toolkit

__version__ = "0.1.0"

__all__ = [
    "Audit",
    "BackendError",
    "BlockMask",
    "CacheFullError",
    "Explanation",
    "FovealError",
    "Gradients",
    "InvalidArgumentError",
    "KVCache",
    "PrecisionPlan",
    "PreparedMask",
    "Rotary",
    "UnsupportedError",
    "__version__",
    "attention",
    "attention_backward",
    "attention_packed",
    "attention_with_prefix",
    "audit",
    "compat",
    "distributed",
    "explain",
    "explain_backward",
    "fp8",
    "integrations",
    "merge",
    "nn",
    "prepare_mask",
    "quantize",
    "scaled_dot_product_attention",
]

_prefer_pytorch_toolkit()
