"""The classes from which operators derive. Their checks follow their attributes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from typing import Any, ClassVar

import torch
from torch import Tensor

from foveal.compat.xformers.ops.fmha._biases import dense_part
from foveal.compat.xformers.ops.fmha._records import Context, Gradients, Inputs


class AttentionOpBase:
    NAME: ClassVar[str]
    OPERATOR: ClassVar[Any] = True
    """None if it is not available."""
    OPERATOR_CATEGORY: ClassVar[str] = "memory_efficient_attention"

    SUPPORTED_DEVICES: ClassVar[Set[str]]
    CUDA_MINIMUM_COMPUTE_CAPABILITY: ClassVar[tuple[int, int]] = (5, 0)
    SUPPORTED_DTYPES: ClassVar[Set[torch.dtype]]
    SUPPORTED_MAX_K: ClassVar[float]
    SUPPORTED_MIN_K: ClassVar[int] = 0
    SUPPORTED_ATTN_BIAS_TYPES: ClassVar[Iterable[Any]] = (type(None),)
    SUPPORTS_DROPOUT: ClassVar[bool] = False
    SUPPORTS_CUSTOM_SCALE: ClassVar[bool] = False
    SUPPORTS_DIFFERENT_VALUE_EMBED: ClassVar[bool] = False
    SUPPORTS_OUTPUT_DTYPE: ClassVar[bool] = False
    SUPPORTS_PARTIAL: ClassVar[bool] = False
    SUPPORTS_BMGHK: ClassVar[bool] = False
    IS_DETERMINISTIC: ClassVar[bool] = True
    VARLEN_LSE_PACKED: ClassVar[bool] = True
    """With a block mask: whether the log-sum-exp is [1, ..., all queries], or has a row a block."""

    _TAKES_ANY_STRIDES: ClassVar[bool] = False

    @classmethod
    def is_available(cls) -> bool:
        return cls.OPERATOR is not None

    @classmethod
    def supports(cls, d: Inputs) -> bool:
        return not cls.not_supported_reasons(d)

    @classmethod
    def shape_not_supported_reasons(cls, Mq: int, Mkv: int, K: int, Kv: int) -> list[str]:
        return _failed(
            (Kv != K and not cls.SUPPORTS_DIFFERENT_VALUE_EMBED, f"head dims {K} and {Kv} differ"),
            (max(K, Kv) > cls.SUPPORTED_MAX_K, f"a head dim is above {cls.SUPPORTED_MAX_K}"),
            (min(K, Kv) < cls.SUPPORTED_MIN_K, f"a head dim is below {cls.SUPPORTED_MIN_K}"),
        )

    @classmethod
    def not_supported_reasons(cls, d: Inputs) -> list[str]:
        """Every check that fails."""
        q, bias, least = d.query, d.attn_bias, cls.CUDA_MINIMUM_COMPUTE_CAPABILITY
        value_dim = (q if d.value.dtype == torch.int32 else d.value).shape[-1]
        bias_type = Tensor if isinstance(bias, Tensor) else type(bias)
        strided = any(x.stride(-1) > 1 and x.shape[-1] > 1 for x in (q, d.key, d.value))
        return cls.shape_not_supported_reasons(
            q.shape[1], d.key.shape[1], q.shape[-1], value_dim
        ) + _failed(
            (not cls.is_available(), "it is not available"),
            (q.device.type not in cls.SUPPORTED_DEVICES, f"it does not run on {q.device.type}"),
            (
                q.is_cuda and torch.cuda.get_device_capability(q.device) < least,
                f"it needs compute capability {least} or higher",
            ),
            (q.dtype not in cls.SUPPORTED_DTYPES, f"it does not take {q.dtype}"),
            (
                bias_type not in cls.SUPPORTED_ATTN_BIAS_TYPES,
                f"it does not take an attn_bias of type {bias_type.__name__}",
            ),
            (
                d.output_dtype not in (None, q.dtype) and not cls.SUPPORTS_OUTPUT_DTYPE,
                "it has no output_dtype",
            ),
            (d.is_partial and not cls.SUPPORTS_PARTIAL, "it has no partial attention"),
            (d.p != 0 and not cls.SUPPORTS_DROPOUT, "it has no dropout"),
            (d.scale is not None and not cls.SUPPORTS_CUSTOM_SCALE, "it has no custom scale"),
            (q.ndim == 5 and not cls.SUPPORTS_BMGHK, "it does not take groups of heads"),
            (strided and not cls._TAKES_ANY_STRIDES, "it needs a last stride of 1"),
            (
                not cls.IS_DETERMINISTIC and torch.are_deterministic_algorithms_enabled(),
                "it is not deterministic, which torch.use_deterministic_algorithms asks for",
            ),
        )


def _failed(*checks: tuple[bool, str]) -> list[str]:
    return [reason for fails, reason in checks if fails]


def _by_dtype(*figures: float) -> dict[torch.dtype, float]:
    return dict(zip((torch.float32, torch.float16, torch.bfloat16), figures, strict=True))


class AttentionFwOpBase(AttentionOpBase):
    ERROR_ATOL: ClassVar[Mapping[torch.dtype, float]] = _by_dtype(3e-4, 4e-3, 2e-2)
    ERROR_RTOL: ClassVar[Mapping[torch.dtype, float]] = _by_dtype(2e-5, 4e-4, 5e-3)

    @classmethod
    def apply(cls, inp: Inputs, needs_gradient: bool) -> tuple[Tensor, Context | None]:
        raise NotImplementedError(f"{cls.__name__} must define apply.")


class AttentionBwOpBase(AttentionOpBase):
    ERROR_ATOL: ClassVar[Mapping[torch.dtype, float]] = _by_dtype(9e-4, 0.2, 0.9)
    ERROR_RTOL: ClassVar[Mapping[torch.dtype, float]] = _by_dtype(1e-4, 2e-2, 0.1)
    SUPPORTS_ATTN_BIAS_GRAD: ClassVar[bool] = False
    SUPPORTS_PARTIAL = True

    @classmethod
    def not_supported_reasons(cls, d: Inputs) -> list[str]:
        dense = dense_part(d.attn_bias)
        lost = dense is not None and dense.requires_grad and not cls.SUPPORTS_ATTN_BIAS_GRAD
        return super().not_supported_reasons(d) + _failed((lost, "it has no gradient for a bias"))

    @classmethod
    def apply(cls, ctx: Context, inp: Inputs, grad: Tensor) -> Gradients:
        raise NotImplementedError(f"{cls.__name__} must define apply.")


AttentionOp = tuple[type[AttentionFwOpBase] | None, type[AttentionBwOpBase] | None]
