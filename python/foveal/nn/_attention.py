"""Multi-head attention, with its projections."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from foveal import fp8
from foveal._attention import attention, draw_dropout_state
from foveal._errors import InvalidArgumentError, UnsupportedError
from foveal._packed import attention_packed
from foveal._tensors import check_tensors, outside_graphs
from foveal.nn._checkpointing import is_repeated, may_be_repeated, unseen_by_selection
from foveal.nn._linear import Device
from foveal.nn._module import HISTORY_LENGTH, Fp8Module
from foveal.nn._products import project
from foveal.nn._scales import Call

# Maps 0 to 2 make q, k and v, or several of them at once. The slots of attention follow the maps'.
_OUT_MAP = 3
_OPERANDS_SLOT, _GRADIENT_SLOT = 8, 4
_TENSOR_OPTIONS = ("mask", "dropout_state")


class MultiheadAttention(Fp8Module):
    """As `torch.nn.MultiheadAttention`, with one width for all inputs. It returns no weights."""

    _SLOTS = (_OPERANDS_SLOT + 1, _GRADIENT_SLOT + 1)
    _qkv_same_embed_dim = False  # Otherwise TransformerEncoderLayer would bypass forward().

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        batch_first: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        history_length: int = HISTORY_LENGTH,
    ) -> None:
        super().__init__()
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads != 0 or not 0 <= dropout <= 1:
            raise InvalidArgumentError(
                f"MultiheadAttention: embed_dim is {embed_dim}, num_heads {num_heads} and dropout "
                f"{dropout}. Pass a positive multiple of the heads, and a probability."
            )
        self.embed_dim, self.num_heads = embed_dim, num_heads
        self.dropout, self.batch_first = dropout, batch_first
        counterpart = torch.nn.MultiheadAttention(
            embed_dim, num_heads, bias=bias, device=device, dtype=dtype
        )
        self.in_proj_weight, self.in_proj_bias = (
            counterpart.in_proj_weight,
            counterpart.in_proj_bias,
        )
        self.out_proj = counterpart.out_proj
        self._start_scaling(history_length)
        self._last_sharing = (False, False)

    @outside_graphs
    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = False,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, None]:
        """`key` is the query if None, and `value` the key. In a boolean mask, True hides.

        With `is_causal`, `attn_mask` may be left out. If given, it must be that very mask.
        """
        if need_weights:
            raise UnsupportedError(
                "MultiheadAttention: the weights are never stored. Pass need_weights=False."
            )
        key = query if key is None else key
        value = key if value is None else value
        inputs = {"query": query, "key": key, "value": value}
        options = self._options(*self._sizes(inputs), key_padding_mask, attn_mask, is_causal)
        if (recipe := self._recipe()) is None:
            return self._attend(None, query, key, value, options), None
        with unseen_by_selection():
            call = self._begin(recipe, self.embed_dim, **inputs)
            return self._attend(call, query, key, value, options), None

    def _sharing(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[bool, bool]:
        """Whether the query is the key, and the key the value. It decides which slots are used.

        A reentrant checkpoint repeats a call with an alias for each argument.
        """
        if is_repeated():
            first, second = self._last_sharing
            return query is key or (first and _is_alias(query, key)), key is value or (
                second and _is_alias(key, value)
            )
        if may_be_repeated():
            self._last_sharing = (query is key, key is value)
        return query is key, key is value

    def _attend(
        self, call: Call | None, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> Tensor:
        query_is_key, key_is_value = self._sharing(query, key, value)
        if not key_is_value:
            sources = [(query, 0, 1), (key, 1, 2), (value, 2, 3)]
        else:
            sources = [(query, 0, 3)] if query_is_key else [(query, 0, 1), (key, 1, 3)]
        operands = [self._project(call, *source) for source in sources]
        if self.training and self.dropout > 0:
            options = options | {
                "dropout": self.dropout,
                "dropout_state": draw_dropout_state(query, None),
            }
        if call is not None and call.recipe.attention:
            heads = _Attention.apply(call, options, options.pop("bias", None), *operands)
        else:
            heads = (attention if len(operands) == 3 else attention_packed)(*operands, **options)

        order = (2, 0, 1, 3) if query.ndim == 3 and not self.batch_first else (0, 2, 1, 3)
        joined = heads.permute(order).reshape(query.shape)
        out_map = (self.out_proj.weight, self.out_proj.bias)
        if call is None:
            return functional.linear(joined, *out_map)
        return project(call, joined, [out_map], first_map=_OUT_MAP)

    def _by_batch(self, x: Tensor) -> Tensor:
        """[batch, tokens, channels]"""
        return x[None] if x.ndim == 2 else x if self.batch_first else x.transpose(0, 1)

    def _sizes(self, inputs: dict[str, Tensor]) -> tuple[int, int, int]:
        """Of the batch, the queries and the keys."""
        check_tensors("MultiheadAttention", inputs, inputs)
        if {x.ndim for x in inputs.values()} in ({2}, {3}):
            query, key, value = [self._by_batch(x).shape for x in inputs.values()]
            if key == value and query[::2] == key[::2] and key[2] == self.embed_dim:
                return query[0], query[1], key[1]
        shapes = ", ".join(f"{name} is {list(x.shape)}" for name, x in inputs.items())
        axes = "batch, tokens" if self.batch_first else "tokens, batch"
        raise InvalidArgumentError(
            f"MultiheadAttention: {shapes}. Pass [{axes}, {self.embed_dim}], with one batch size "
            "and a value for each key."
        )

    def _options(
        self,
        batch: int,
        queries: int,
        keys: int,
        padding: Tensor | None,
        pairs: Tensor | None,
        is_causal: bool,
    ) -> dict[str, Any]:
        options: dict[str, Any] = {"causal": "top_left" if is_causal else False}
        device = self.in_proj_weight.device
        if padding is not None:
            _check_mask(
                "key_padding_mask", padding, device, (batch, keys), *[(keys,)] * (batch == 1)
            )
            options["mask"] = _keeping(padding).reshape(batch, 1, 1, keys)
        if pairs is not None:
            shapes = (queries, keys), (batch * self.num_heads, queries, keys)
            _check_mask("attn_mask", pairs, device, *shapes)
        if pairs is None or is_causal:
            return options
        if pairs.ndim == 3:
            pairs = pairs.unflatten(0, (batch, self.num_heads))
        if pairs.dtype != torch.bool:
            options["bias"] = pairs
        elif padding is None:
            options["mask"] = ~pairs
        else:
            options["bias"] = torch.zeros_like(pairs, dtype=torch.bfloat16).masked_fill_(
                pairs, -math.inf
            )
        return options

    def _project(self, call: Call | None, x: Tensor, first: int, end: int) -> Tensor:
        """Those of q, k and v in the range, as the attention calls take them."""
        weight: Tensor = self.in_proj_weight
        bias: Tensor | None = self.in_proj_bias
        if end - first < 3:
            rows = slice(first * self.embed_dim, end * self.embed_dim)
            weight, bias = weight[rows], None if bias is None else bias[rows]
        if call is None:
            y = functional.linear(x, weight, bias)
        else:
            y = project(call, x, [(weight, bias)], first_map=first, is_last=False)
        parts: Tensor = self._by_batch(y).unflatten(2, (end - first, self.num_heads, -1))
        return parts.permute(2, 0, 3, 1, 4).squeeze(0)


def _is_alias(a: Tensor, b: Tensor) -> bool:
    return a.is_set_to(b) and a.requires_grad == b.requires_grad


def _keeping(mask: Tensor) -> Tensor:
    return ~mask if mask.dtype == torch.bool else mask


def _check_mask(name: str, mask: Tensor, device: torch.device, *shapes: tuple[int, ...]) -> None:
    check_tensors("MultiheadAttention", {name: mask}, ["attn_mask"])
    dtypes = (torch.bool, torch.bfloat16, torch.float16, torch.float32)
    if mask.shape not in shapes or mask.dtype not in dtypes or mask.device != device:
        raise InvalidArgumentError(
            f"MultiheadAttention: {name} is {list(mask.shape)} {mask.dtype} on {mask.device}. Pass "
            f"{' or '.join(str(list(x)) for x in shapes)} on {device}, boolean or added."
        )


def _cast_each(operands: Sequence[Tensor], **quantizing: Any) -> list[Tensor]:
    return [fp8.cast(x, **quantizing) for x in operands]


class _Attention(torch.autograd.Function):
    """Its output and its gradients are wide. The projections quantise them with their own slots."""

    @staticmethod
    def forward(ctx: Any, call: Call, options: Any, bias: Any, *operands: Tensor) -> Tensor:
        codes, descale = call.forward.store(_OPERANDS_SLOT, partial(_cast_each, operands))
        out, lse, _ = fp8.attention(
            codes, descale=descale, out_dtype=call.out_dtype, bias=bias, **options
        )
        ctx.call, ctx.options = call, {k: x for k, x in options.items() if k not in _TENSOR_OPTIONS}
        ctx.save_for_backward(out, lse, descale, bias, *map(options.get, _TENSOR_OPTIONS), *codes)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        call: Call = ctx.call
        out, lse, descale, bias, mask, dropout_state, *codes = ctx.saved_tensors
        quantizer = call.backward(gradient.device, is_first=False)
        grad_out, grad_out_descale = quantizer.store(_GRADIENT_SLOT, partial(fp8.cast, gradient))
        operands, grad_bias = fp8.attention_backward(
            grad_out,
            codes,
            out,
            lse,
            descale=descale,
            grad_out_descale=grad_out_descale,
            grad_dtype=call.out_dtype,
            bias=bias,
            bias_gradient=ctx.needs_input_grad[2],
            mask=mask,
            dropout_state=dropout_state,
            **ctx.options,
        )
        return None, None, grad_bias, *operands
