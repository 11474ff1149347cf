"""Runs `Inputs` on an operator, and says why not if it cannot.

foveal's own operators are asked for their reasons only after a call has failed, since the core
checks the same things.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from foveal._errors import FovealError, InvalidArgumentError, UnsupportedError
from foveal.compat.xformers.ops.fmha import _translation, cutlass, flash, flash3, triton_splitk
from foveal.compat.xformers.ops.fmha._biases import dense_part
from foveal.compat.xformers.ops.fmha._kernel_operators import KernelFwOp
from foveal.compat.xformers.ops.fmha._operator_bases import (
    AttentionBwOpBase,
    AttentionFwOpBase,
    AttentionOpBase,
)
from foveal.compat.xformers.ops.fmha._records import Context, Gradients, Inputs

ALL_FW_OPS: list[type[AttentionFwOpBase]] = [
    cutlass.FwOp,
    flash.FwOp,
    flash3.FwOp,
    triton_splitk.FwOp,
]
ALL_BW_OPS: list[type[AttentionBwOpBase]] = [cutlass.BwOp, flash.BwOp, flash3.BwOp]

_PACKAGE = __name__.rpartition(".")[0]


def is_stock(op: type[AttentionOpBase] | None) -> bool:
    return op is None or op.__module__.startswith(_PACKAGE)


def check_kind(op: object, base: type[AttentionOpBase]) -> None:
    if op is not None and not (isinstance(op, type) and issubclass(op, base)):
        raise InvalidArgumentError(f"attention: op has {op!r}. Pass a subclass of {base.__name__}.")


def require(
    inp: Inputs, op: type[AttentionOpBase] | None, others: Sequence[type[AttentionOpBase]] = ()
) -> None:
    """Raises unless `op` supports the inputs or, if it is None, one of the others does."""
    reasons = {x.NAME: x.not_supported_reasons(inp) for x in (others if op is None else [op])}
    if not reasons or not all(reasons.values()):
        return
    lines = "".join(f"\n  {name}: {'; '.join(found)}" for name, found in reasons.items())
    facts = f"query {list(inp.query.shape)} {inp.query.dtype} on {inp.device}"
    if op is None:
        raise UnsupportedError(f"attention: no operator can run {facts}.{lines}") from None
    raise InvalidArgumentError(f"attention: the operator cannot run {facts}.{lines}") from None


def with_heads(inp: Inputs) -> Inputs:
    """As a user's operator expects them."""
    inp = copy.copy(inp)
    inp.normalize_bmhk()
    return inp


def _forward(
    inp: Inputs, op: type[AttentionFwOpBase] | None, needs_gradient: bool
) -> tuple[Tensor, Context | None]:
    inp.validate_inputs()
    check_kind(op, AttentionFwOpBase)
    chosen = op or flash3.FwOp
    if is_stock(op) and issubclass(chosen, KernelFwOp):
        try:
            return chosen._run(inp, needs_gradient)
        except FovealError:
            require(inp, op, ALL_FW_OPS)
            raise
    require(given := with_heads(inp), op)
    with torch.no_grad():
        out, context = chosen.apply(given, needs_gradient)
    return out[:, :, 0] if inp.query.ndim == 3 else out, context


def _memory_efficient_attention_forward(inp: Inputs, op: type[AttentionFwOpBase] | None) -> Tensor:
    return _forward(inp, op, needs_gradient=False)[0]


def _memory_efficient_attention_forward_requires_grad(
    inp: Inputs, op: type[AttentionFwOpBase] | None
) -> tuple[Tensor, Context]:
    out, context = _forward(inp, op, needs_gradient=True)
    if context is None:
        raise InvalidArgumentError("attention: the operator returned no Context. Return one.")
    return out, context


def _memory_efficient_attention_backward(
    ctx: Context, inp: Inputs, grad: Tensor, op: type[AttentionBwOpBase] | None
) -> Gradients:
    inp.validate_inputs()
    check_kind(op, AttentionBwOpBase)
    given = with_heads(inp)
    shape = given.normalize_bmhk()
    out, grad = (x[:, :, None] if x.ndim == 3 else x for x in (ctx.out, grad))
    if not out.shape == grad.shape == shape:
        raise InvalidArgumentError(
            f"attention: output is {list(ctx.out.shape)} and grad is {list(grad.shape)}. Give "
            "both the shape of query, with the last axis of value."
        )
    op = backward_operator(inp, ctx.op_bw, op)
    packed = _translation.is_lse_packed(ctx.lse, inp)
    if op is not None and packed is not None and packed != op.VARLEN_LSE_PACKED:
        raise InvalidArgumentError(
            f"attention: {op.NAME} needs a {'padded' if packed else 'packed'} lse. Pass the "
            "backward operator that goes with the forward one, or None."
        )
    if not is_stock(op):
        require(given, op)
    context = Context(ctx.lse, out, ctx.op_bw, ctx.rng_state, ctx.qkv_share_storage)
    try:
        with torch.no_grad():
            found = (op or flash3.BwOp).apply(context, given, grad)
    except FovealError:
        require(given, op, ALL_BW_OPS)
        raise
    dense = dense_part(inp.attn_bias)
    return Gradients(
        found.dq.reshape(inp.query.shape),
        found.dk.reshape(inp.key.shape),
        found.dv.reshape(inp.value.shape),
        None if found.db is None or dense is None else found.db.reshape(dense.shape),
    )


def backward_operator(
    inp: Inputs, tied: type[AttentionBwOpBase] | None, named: type[AttentionBwOpBase] | None
) -> type[AttentionBwOpBase] | None:
    """`tied` is the one that the forward operator asks for."""
    if (tied is not None and named not in (None, tied)) or (inp.p and not (tied or named)):
        raise InvalidArgumentError(
            "attention: with dropout, the backward operator must be the forward one's own. Pass "
            "a matching pair as op."
        )
    return named or tied
