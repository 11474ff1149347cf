"""What the four fused attention calls share: the way between upstream's tensors and foveal's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal import fp8
from foveal._attention import draw_dropout_state
from foveal.compat._ragged import Ragged, fill
from foveal.compat.transformer_engine import _checks
from foveal.compat.transformer_engine._types import FORMATS, DType, TORCH_DType, as_stored, require

_BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias")
_MASK_TYPES = ("padding", "causal", "no_mask")
# The weights of longer rows fall below E4M3's range, if any other row has a weight near 1.
_MOST_ROUNDED_KEYS = 16384
# It leaves room for the error of ZInv.
_PEAK_CODE = 256


class ForwardScalars(NamedTuple):
    d_scale_qkv: Tensor | None
    q_scale_s: Tensor | None
    q_scale_o: Tensor | None
    amax_s: Tensor | None
    amax_o: Tensor | None


class BackwardScalars(NamedTuple):
    d_scale_qkv: Tensor | None
    d_scale_s: Tensor | None
    d_scale_o: Tensor | None
    d_scale_do: Tensor | None
    q_scale_s: Tensor | None
    q_scale_dp: Tensor | None
    q_scale_dqkv: Tensor | None
    amax_dp: Tensor | None
    amax_dqkv: Tensor | None


class AttentionCall:
    """Sequences stay packed, unless there is a bias: it is indexed within each, so they are padded.

    `operands` are (qkv,) or (q, kv). The offsets and the longest lengths are of queries and keys.
    """

    def __init__(
        self,
        operands: Sequence[Tensor],
        offsets: tuple[Tensor, Tensor],
        longest: tuple[int, int],
        kind: DType,
        attn_scale: float | None,
        dropout: float,
        qkv_layout: str,
        bias_type: str,
        attn_mask_type: str,
    ) -> None:
        _check_operands(operands, offsets, kind, qkv_layout)
        require(bias_type in _BIAS_TYPES, f"bias_type is {bias_type!r}. Pass one of {_BIAS_TYPES}.")
        require(
            attn_mask_type in _MASK_TYPES,
            f"attn_mask_type is {attn_mask_type!r}. Pass one of {_MASK_TYPES}.",
        )
        require(0 <= dropout <= 1, f"dropout is {dropout}. Pass a probability.")
        self._operands, self._longest, self._is_fp8 = operands, longest, kind in FORMATS
        self._dtype = FORMATS.get(kind, TORCH_DType[kind])
        self._padded = bias_type != "no_bias"
        self._queries = Ragged(offsets[0], len(operands[0]), longest[0])
        self._keys = Ragged(offsets[1], len(operands[-1]), longest[1])
        self._too_long = self._queries.too_long() | self._keys.too_long()
        require(
            not (operands[0].is_cpu and self._too_long.any()),
            "a sequence is longer than max_seqlen. Raise it.",
        )
        self._options: fp8.AttentionOptions = {
            "scale": attn_scale,
            "causal": "top_left" if attn_mask_type == "causal" else False,
            "dropout": dropout,
        }
        if self._padded:
            self._options["bias_before_scale"] = bias_type == "pre_scale_bias"
            self._options["key_lengths"] = self._keys.lengths
            self._options["mask"] = ~self._queries.padding()[:, None, :, None]
        else:
            self._options["cu_seqlens"] = offsets

    def forward(
        self,
        is_training: bool,
        bias: Tensor | None,
        scalars: ForwardScalars,
        rng_gen: torch.Generator | None,
    ) -> tuple[Tensor, list[Tensor]]:
        self._check_scalars(scalars)
        self._set_bias(bias)
        rng_state = _next_rng_state(self._operands[0], rng_gen, math.prod(self._longest))
        if not is_training:
            self._options["dropout"] = 0.0
        self._set_rng_state(rng_state)
        out, lse, peaks = fp8.attention(
            self._native_operands(),
            descale=scalars.d_scale_qkv,
            precision="fast",
            out_scale=scalars.q_scale_o,
            out_amax=scalars.amax_o,
            weight_amax=scalars.amax_s,
            **self._options,
        )
        o = self._from_native(out, self._queries)
        if not is_training:
            return o, [rng_state]
        row_max, z_inv = (
            self._by_sequence(lse + peaks.log(), -math.inf),
            self._by_sequence(peaks, 0),
        )
        return o, [row_max, z_inv, *([] if bias is None else [bias]), rng_state]

    def backward(
        self,
        o: Tensor,
        d_o: Tensor,
        aux: Sequence[Tensor] | None,
        scalars: BackwardScalars,
    ) -> list[Tensor]:
        """The gradient of each operand, and then of the bias if there is one."""
        self._check_scalars(scalars)
        first = self._operands[0]
        for x in (o, d_o):
            _checks.check_o(x, first.dtype)
            shape = [len(first), *first.shape[-2:]]
            require(list(x.shape) == shape, f"o or d_o is {list(x.shape)}. Pass {shape}.")
        if aux is None or len(aux) != 3 + self._padded:
            raise AssertionError(
                "aux_ctx_tensors must be what the forward call returned, with is_training and "
                "the same bias_type."
            )
        row_max, z_inv, *bias, rng_state = aux
        for stats in (row_max, z_inv):
            _checks.check_stats(stats, len(self._too_long), first.shape[-2], self._longest[0])
        _checks.check_rng_state(rng_state)
        self._set_bias(bias[0] if bias else None)
        self._set_rng_state(rng_state)

        lse = (row_max - z_inv.log()).masked_fill_(row_max == -math.inf, -math.inf)[..., 0]
        if not self._padded:
            lse = self._queries.pack(lse.transpose(1, 2), -math.inf).T[None]
        gradients, d_bias = fp8.attention_backward(
            self._to_native(d_o, self._queries, torch.float8_e5m2 if self._is_fp8 else self._dtype),
            self._native_operands(),
            self._to_native(o, self._queries, self._dtype),
            lse,
            descale=scalars.d_scale_qkv,
            out_descale=scalars.d_scale_o,
            grad_out_descale=scalars.d_scale_do,
            grad_scale=scalars.q_scale_dqkv,
            grad_amax=scalars.amax_dqkv,
            **self._rounding_scales(z_inv, scalars.q_scale_dp),
            product_amax=scalars.amax_dp,
            bias_gradient=self._padded,
            **self._options,
        )
        results = list(map(self._from_native, gradients, (self._queries, self._keys)))
        return results if d_bias is None else [*results, d_bias]

    def _rounding_scales(self, z_inv: Tensor, of_products: Tensor | None) -> dict[str, Any]:
        """The weights' amax is known by now, and a stale q_scale_s could round them to 0."""
        if of_products is None or z_inv.numel() == 0 or self._longest[1] > _MOST_ROUNDED_KEYS:
            return {}
        of_weights = _PEAK_CODE / z_inv.nan_to_num(0).amax()
        return {"weight_scale": of_weights, "product_scale": of_products}

    def _check_scalars(self, scalars: ForwardScalars | BackwardScalars) -> None:
        for name, scalar in scalars._asdict().items():
            if scalar is None:
                require(not self._is_fp8, f"{name} is needed for FP8. Pass one float32.")
            else:
                require(self._is_fp8, f"{name} is only for FP8. Leave it unset.")
                _checks.check_scalar(scalar)

    def _set_bias(self, bias: Tensor | None) -> None:
        require(
            (bias is not None) == self._padded, "pass a bias exactly if bias_type is not 'no_bias'."
        )
        if bias is not None:
            wide = bias.dtype if self._is_fp8 and bias.itemsize > 1 else self._operands[0].dtype
            require(
                wide != torch.uint8, "an FP8 bias would have no scale. Pass it in 16 or 32 bits."
            )
            _checks.check_bias(bias, wide, self._operands[0].shape[-2], *self._longest)
            self._options["bias"] = bias

    def _set_rng_state(self, rng_state: Tensor) -> None:
        if self._options["dropout"] > 0:
            self._options["dropout_state"] = rng_state

    def _native_operands(self) -> list[Tensor]:
        sides = zip(self._operands, (self._queries, self._keys), strict=False)
        return [self._to_native(x, sequences, self._dtype) for x, sequences in sides]

    def _to_native(self, x: Tensor, sequences: Ragged, dtype: torch.dtype) -> Tensor:
        """A GPU is not waited for, so there NaN stands in for the error about a long sequence."""
        x = (fill(sequences.pad(x), self._too_long, math.nan) if self._padded else x[None]).view(
            dtype
        )
        return x.transpose(1, 2) if x.ndim == 4 else x.permute(2, 0, 3, 1, 4)

    def _from_native(self, x: Tensor, sequences: Ragged) -> Tensor:
        x = as_stored(x.transpose(1, 2) if x.ndim == 4 else x.permute(1, 3, 0, 2, 4))
        return (sequences.pack(x) if self._padded else x[0]).contiguous()

    def _by_sequence(self, statistic: Tensor, filler: float) -> Tensor:
        if not self._padded:
            statistic = self._queries.pad(statistic[0].T, filler).transpose(1, 2)
        return statistic.contiguous()[..., None]


def _check_operands(
    operands: Sequence[Tensor], offsets: tuple[Tensor, Tensor], kind: DType, qkv_layout: str
) -> None:
    require(
        kind in (*FORMATS, DType.kFloat16, DType.kBFloat16, DType.kFloat32),
        f"qkv_dtype is {kind!r}. Pass a floating DType.",
    )
    if len(operands) == 1:
        _checks.check_qkv(operands[0], TORCH_DType[kind])
    else:
        _checks.check_q(operands[0], TORCH_DType[kind])
        _checks.check_kv(operands[1], TORCH_DType[kind])
    layout = "qkv_interleaved" if len(operands) == 1 else "kv_interleaved"
    require(qkv_layout == layout, f"qkv_layout is {qkv_layout!r}, but this call's is {layout!r}.")
    for cu_seqlens in offsets:
        _checks.check_cu_seqlens(cu_seqlens)
    require(len(offsets[0]) == len(offsets[1]), "cu_seqlens_q and cu_seqlens_kv differ in length.")


def _next_rng_state(like: Tensor, generator: torch.Generator | None, scores: int) -> Tensor:
    """[seed, offset]. Only a GPU's generator has an offset, and a CUDA graph could not move it."""
    is_foreign = generator is not None and generator.device.type != "cuda"
    if like.device.type != "cuda" or is_foreign or torch.cuda.is_current_stream_capturing():
        return draw_dropout_state(like, generator)
    generator = generator or torch.cuda.default_generators[like.device.index]
    offset, seed = generator.get_offset(), generator.initial_seed()
    generator.set_offset(offset + math.ceil(scores / 128 / 4) * 4)  # PyTorch takes no other step.
    state = like.new_full((2,), (seed + 2**63) % 2**64 - 2**63, dtype=torch.int64)
    state[1:].fill_(offset)
    return state
