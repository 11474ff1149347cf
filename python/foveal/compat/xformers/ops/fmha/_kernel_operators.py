"""foveal's kernels as operators. Upstream's names are all subclasses of these two."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from foveal import _core, _direct
from foveal._errors import FovealError
from foveal.compat import _calls
from foveal.compat.xformers.ops.fmha import _translation, attn_bias
from foveal.compat.xformers.ops.fmha._biases import dense_part
from foveal.compat.xformers.ops.fmha._operator_bases import (
    AttentionBwOpBase,
    AttentionFwOpBase,
    AttentionOpBase,
)
from foveal.compat.xformers.ops.fmha._records import Context, Gradients, Inputs

_FLOATS = frozenset([torch.float32, torch.float16, torch.bfloat16])
_WITHOUT_BACKWARD = (
    attn_bias.BlockDiagonalGappyKeysMask,
    attn_bias.PagedBlockDiagonalPaddedKeysMask,
    attn_bias.PagedBlockDiagonalGappyKeysMask,
)


class _Kernels(AttentionOpBase):
    """The attributes are outer bounds. The kernel table has the last word."""

    SUPPORTED_DEVICES = frozenset(["cpu", "cuda"])
    CUDA_MINIMUM_COMPUTE_CAPABILITY = (7, 5)
    SUPPORTED_MAX_K = 1024
    SUPPORTED_MIN_K = 1
    SUPPORTS_DROPOUT = SUPPORTS_CUSTOM_SCALE = SUPPORTS_DIFFERENT_VALUE_EMBED = True
    SUPPORTS_OUTPUT_DTYPE = SUPPORTS_PARTIAL = SUPPORTS_BMGHK = True
    _TAKES_ANY_STRIDES = True


def _table_reasons(d: Inputs, explain: Callable[[], _core.Explanation]) -> list[str]:
    try:
        found = explain()
    except FovealError as error:
        return [str(error)]
    rivals = [x for x in found.others if x.kernel.startswith("cpu_") == d.query.is_cpu]
    return [] if found.chosen else [f"{x.kernel}: {x.reason}" for x in rivals]


def _any_state(d: Inputs) -> Tensor:
    return torch.empty(2, dtype=torch.int64, device=d.device)


class KernelBwOp(_Kernels, AttentionBwOpBase):
    SUPPORTED_DTYPES = _FLOATS
    SUPPORTED_ATTN_BIAS_TYPES = (
        type(None),
        Tensor,
        *[kind for kind in _translation.MASK_TYPES if not issubclass(kind, _WITHOUT_BACKWARD)],
    )
    SUPPORTS_ATTN_BIAS_GRAD = True

    @classmethod
    def not_supported_reasons(cls, d: Inputs) -> list[str]:
        def explain() -> _core.Explanation:
            d.validate_inputs()
            batch, queries, *heads, _ = d.query.shape
            out = d.query.new_empty(copy.copy(d).normalize_bmhk())
            lse = out.new_empty((batch, *(heads or [1]), queries), dtype=torch.float32)
            call = _translation.backward_call_of(d, out, lse, out, _any_state(d))
            return _direct.explain_backward(*call)

        return super().not_supported_reasons(d) or _table_reasons(d, explain)

    @classmethod
    def apply(cls, ctx: Context, inp: Inputs, grad: Tensor) -> Gradients:
        inp.validate_inputs()
        lse = _translation.packed_lse(ctx.lse, inp)
        call = _translation.backward_call_of(inp, ctx.out, lse, grad, ctx.rng_state)
        sources = (inp.query, inp.key, inp.value, dense_part(inp.attn_bias))
        found = zip(_calls.backward(*call), sources, strict=False)
        return Gradients(*[x.view(y.shape).to(y.dtype) for x, y in found if y is not None])


class KernelFwOp(_Kernels, AttentionFwOpBase):
    SUPPORTED_DTYPES = _FLOATS | {torch.float8_e4m3fn}
    SUPPORTED_ATTN_BIAS_TYPES = (type(None), Tensor, *_translation.MASK_TYPES)
    NUM_GROUPS: ClassVar[int] = 1
    """The words of coefficients that each INT4 row begins with."""

    _BACKWARD: ClassVar[type[KernelBwOp]]

    @classmethod
    def not_supported_reasons(cls, d: Inputs) -> list[str]:
        def explain() -> _core.Explanation:
            d.validate_inputs()
            tensors, values = _translation.call_of(d, cls.NUM_GROUPS)
            return _direct.call_of(tensors | {"dropout_state": _any_state(d)}, values).explain()

        return super().not_supported_reasons(d) or _table_reasons(d, explain)

    @classmethod
    def apply(cls, inp: Inputs, needs_gradient: bool) -> tuple[Tensor, Context | None]:
        inp.validate_inputs()
        return cls._run(inp, needs_gradient)

    @classmethod
    def _run(cls, inp: Inputs, needs_gradient: bool) -> tuple[Tensor, Context | None]:
        if not needs_gradient:
            return _translation.attend(inp, cls.NUM_GROUPS, differentiable=False)[0], None
        # The backward operator trusts this log-sum-exp, and computes exact scores.
        out, lse, state = _translation.attend(
            inp, cls.NUM_GROUPS, False, {"return_lse": True, "precision": "exact"}
        )
        assert lse is not None
        if not cls.VARLEN_LSE_PACKED and not inp.is_partial:
            lse = _translation.padded_lse(lse, inp)
        return out, Context(lse, out, cls._BACKWARD if inp.p else None, state)
