"""The `memory_efficient_attention` functions.

query, key and value are [batch, tokens, dim], [batch, tokens, heads, dim] or
[batch, tokens, groups, heads, dim]. For fewer K/V heads, expand them. The output is contiguous, and
the log-sum-exp float32 [batch, (groups,) heads, queries].
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from foveal import _autograd
from foveal._errors import FovealError, InvalidArgumentError, UnsupportedError
from foveal._options import is_pair
from foveal.compat.xformers.ops.fmha import _dispatch, _translation, cutlass
from foveal.compat.xformers.ops.fmha._biases import (
    AttentionBias,
    AttentionBiasSubTensor,
    dense_part,
)
from foveal.compat.xformers.ops.fmha._kernel_operators import KernelBwOp, KernelFwOp
from foveal.compat.xformers.ops.fmha._operator_bases import (
    AttentionBwOpBase,
    AttentionFwOpBase,
    AttentionOp,
)
from foveal.compat.xformers.ops.fmha._records import Context, Inputs


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | None = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """dropout(softmax(scale * query @ key.mT + attn_bias)) @ value, under autograd."""
    inp = Inputs(query, key, value, attn_bias, p, scale, output_dtype)
    return _attend(inp, op)[0]


def memory_efficient_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: type[AttentionFwOpBase] | None = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """The same, outside autograd."""
    inp = Inputs(query, key, value, attn_bias, p, scale, output_dtype)
    return _dispatch._memory_efficient_attention_forward(inp, op)


def memory_efficient_attention_forward_requires_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: type[AttentionFwOpBase] | None = None,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp that the backward function takes. It is always exact."""
    inp = _without_dropout(Inputs(query, key, value, attn_bias, p, scale, output_dtype))
    out, context = _dispatch._memory_efficient_attention_forward_requires_grad(inp, op)
    return out, context.lse


def memory_efficient_attention_backward(
    grad: Tensor,
    output: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: type[AttentionBwOpBase] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of query, key and value. `output` and `lse` may be merged ones."""
    inp = _without_dropout(Inputs(query, key, value, attn_bias, p, scale))
    found = _dispatch._memory_efficient_attention_backward(Context(lse, output), inp, grad, op)
    return found.dq, found.dk, found.dv


def memory_efficient_attention_partial(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | type[AttentionFwOpBase] | None = None,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """A float32 output and its log-sum-exp, for `merge_attentions`. Both are differentiable."""
    inp = Inputs(query, key, value, attn_bias, p, scale, output_dtype, is_partial=True)
    out, lse = _attend(_without_dropout(inp), (op, None) if isinstance(op, type) else op)
    assert lse is not None
    return out, lse


def _without_dropout(inp: Inputs) -> Inputs:
    if inp.p != 0:
        raise UnsupportedError(
            "attention: this function has no place for the state of dropout. Pass p=0, or call "
            "memory_efficient_attention."
        )
    return inp


def _attend(inp: Inputs, op: AttentionOp | None) -> tuple[Tensor, Tensor | None]:
    inp._validate_arguments()
    forward = backward = None
    int4_groups = KernelFwOp.NUM_GROUPS
    if op is not None:
        inp._validate_devices()
        if not is_pair(op):
            raise InvalidArgumentError(f"attention: op is {op!r}. Pass (forward, backward).")
        forward, backward = op
        _dispatch.check_kind(forward, AttentionFwOpBase)
        _dispatch.check_kind(backward, AttentionBwOpBase)
        trains = _translation.needs_gradients(inp)
        if not _runs_kernels(forward, KernelFwOp) or (
            trains and not _runs_kernels(backward, KernelBwOp)
        ):
            return _attend_by_operators(inp, forward, backward, trains)
        for named in op if trains else op[:1]:
            if not _dispatch.is_stock(named):
                _dispatch.require(inp, named)
        if forward is not None and issubclass(forward, KernelFwOp):
            int4_groups = forward.NUM_GROUPS
            if inp.p and trains:
                _dispatch.backward_operator(inp, forward._BACKWARD, backward)
    try:
        options = {"return_lse": True} if inp.is_partial else None
        return _translation.attend(inp, int4_groups, True, options)[:2]
    except FovealError:
        inp._validate_devices()
        _dispatch.require(inp, forward, _dispatch.ALL_FW_OPS)
        if _translation.needs_gradients(inp):
            _dispatch.require(inp, backward, _dispatch.ALL_BW_OPS)
        raise


def _runs_kernels(op: Any, base: Any) -> bool:
    return _dispatch.is_stock(op) or op.apply.__func__ is base.apply.__func__


def _attend_by_operators(
    inp: Inputs,
    forward: type[AttentionFwOpBase] | None,
    backward: type[AttentionBwOpBase] | None,
    trains: bool,
) -> tuple[Tensor, Tensor | None]:
    """Where an `apply` is a user's own."""
    if not trains:
        if not inp.is_partial:
            return _dispatch._memory_efficient_attention_forward(inp, forward), None
        out, context = _dispatch._memory_efficient_attention_forward_requires_grad(inp, forward)
        return out, context.lse
    _dispatch.require(_dispatch.with_heads(inp), backward)
    if forward is None and backward is not None and not backward.VARLEN_LSE_PACKED:
        forward = cutlass.FwOp
    tensors = (inp.query, inp.key, inp.value, dense_part(inp.attn_bias))
    out, lse = _Operators.apply(inp, forward, backward, *tensors)
    return out, lse


class _Operators(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inp: Inputs, forward: Any, backward: Any, *tensors: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        out, context = _dispatch._memory_efficient_attention_forward_requires_grad(inp, forward)
        ctx.operator = _dispatch.backward_operator(inp, context.op_bw, backward)
        ctx.rng_state = context.rng_state
        # Without its tensors, which only autograd may hold.
        ctx.inputs = _with_tensors(inp, *[x if x is None else x.new_empty(0) for x in tensors])
        ctx.save_for_backward(out, context.lse, *tensors)
        ctx.set_materialize_grads(False)
        return out, context.lse

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_lse: Tensor | None) -> Any:
        if grad_lse is not None:
            raise UnsupportedError(
                "attention: a backward operator cannot take the gradient of the log-sum-exp. "
                "Pass op=None."
            )
        out, lse, *tensors = ctx.saved_tensors

        def compute() -> list[Any]:
            context = Context(lse, out, ctx.operator, ctx.rng_state)
            inp = _with_tensors(ctx.inputs, *tensors)
            found = _dispatch._memory_efficient_attention_backward(context, inp, grad, None)
            return [found.dq, found.dk, found.dv, found.db]

        return None, None, None, *_autograd.first_order("attention", compute, [grad, *tensors])


def _with_tensors(inp: Inputs, *tensors: Any) -> Inputs:
    query, key, value, dense = tensors
    bias = inp.attn_bias
    if dense is not None:
        bias = bias._holding(dense) if isinstance(bias, AttentionBiasSubTensor) else dense
    return dataclasses.replace(inp, query=query, key=key, value=value, attn_bias=bias)
