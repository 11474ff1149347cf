"""Joins `attention` and `merge` to autograd, in eager calls and behind the operators alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from foveal import _direct, _operators
from foveal._errors import UnsupportedError
from foveal._options import OPERANDS, Tensors, Values, check_call
from foveal._tensors import check_tensors, name_parts

# What a call that needs gradients adds to its values.
TRAINING: Values = {"return_lse": True, "with_backward": True}


def attend(tensors: Tensors, values: Values) -> tuple[Tensor, Tensor | None]:
    # Masks and slopes are often made once, under inference mode. Autograd cannot save those.
    inputs = [
        x.clone() if name not in OPERANDS and x.is_inference() else x for name, x in tensors.items()
    ]
    out, lse = _Attention.apply(tuple(tensors), values | TRAINING, *inputs)
    return out, lse if values.get("return_lse") else None


def merge(
    outputs: list[Tensor], lses: list[Tensor], out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    out, lse = _Merge.apply(out_dtype, *outputs, *lses)
    return out, lse


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, names: tuple[str, ...], values: Values, *inputs: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        tensors = dict(zip(names, inputs, strict=True))
        route = _operators.attend if _operators.are_needed(tensors) else _direct.attend
        if route is _direct.attend and values.get("precision", "exact") != "exact":
            # A hook may save the tensors in a layout for which another kernel would have run.
            plan = _direct.call_of(_direct.unpacked(tensors, values), values).plan()
            values = values | {"kernel": plan.kernel}
        out, lse = route(tensors, values)
        ctx.names, ctx.values = names, values
        ctx.save_for_backward(*inputs, out, lse)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> Any:
        tensors = dict(zip((*ctx.names, "output", "lse"), ctx.saved_tensors, strict=True))
        tensors["grad_out"] = torch.zeros_like(tensors["output"]) if grad_out is None else grad_out
        if grad_lse is not None:
            tensors["grad_lse"] = grad_lse
        needed = dict(zip(ctx.names, ctx.needs_input_grad[2:], strict=True))
        wanted = [name for name in ctx.names if needed[name] or name in OPERANDS]
        route = _operators.backward if _operators.are_needed(tensors) else _direct.backward
        gradients = first_order(
            "attention", lambda: route(tensors, ctx.values, wanted), list(tensors.values())
        )
        found = dict(zip(wanted, gradients, strict=True))
        return None, None, *[found[name] if needed[name] else None for name in ctx.names]


class _Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out_dtype: torch.dtype | None, *parts: Tensor) -> tuple[Tensor, Tensor]:
        outputs, lses = _halves(parts)
        needed = _operators.are_needed(name_parts(outputs, lses))
        ctx.save_for_backward(*parts)
        return (_operators.merge if needed else _direct.merge)(outputs, lses, out_dtype)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> Any:
        arguments = (*_halves(ctx.saved_tensors), grad_out, grad_lse)
        tensors = _name_merge_backward(*arguments)
        needed = _operators.are_needed(tensors)
        route = _operators.merge_backward if needed else _direct.merge_backward
        gradients = first_order("merge", lambda: route(*arguments), list(tensors.values()))
        return None, *gradients


def _halves(parts: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    return list(parts[: len(parts) // 2]), list(parts[len(parts) // 2 :])


def _name_merge_backward(
    outputs: list[Tensor], lses: list[Tensor], grad_out: Tensor, grad_lse: Tensor
) -> Tensors:
    return name_parts(outputs, lses) | {"grad_out": grad_out, "grad_lse": grad_lse}


def first_order(
    operation: str, compute: Callable[[], list[Tensor]], sources: list[Tensor]
) -> Sequence[Tensor]:
    """Gradients that raise if they are differentiated.

    PyTorch's `once_differentiable` would return them detached whenever the incoming gradient is a
    constant, and a gradient penalty would then silently be lost.
    """
    if not torch.is_grad_enabled():
        return compute()
    refusal = (
        f"{operation}: there is no double backward. Detach the first gradients, or use PyTorch's "
        "own operations where second derivatives are needed."
    )
    return without_backward(refusal, compute, sources)


def without_backward(
    refusal: str, compute: Callable[[], list[Tensor]], sources: list[Tensor]
) -> Sequence[Tensor]:
    """Results that raise `refusal` if a gradient reaches them."""
    results: Sequence[Tensor] = _NoBackward.apply(refusal, compute, *sources)
    return results


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, refusal: str, compute: Callable[[], list[Tensor]], *sources: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.refusal = refusal
        return tuple(compute())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise UnsupportedError(ctx.refusal)


def _register_attention(operator: str) -> None:
    def differentiate(*arguments: Any) -> tuple[Tensor, Tensor] | None:
        tensors, values = _operators.parse(operator, arguments)
        if not check_call(tensors, values):
            return None
        out, lse = attend(tensors, values)
        return out, _operators.lse_or_empty(out, lse)

    _operators.register_autograd(operator, differentiate)


def _differentiate_merge(
    outputs: list[Tensor], lses: list[Tensor], out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor] | None:
    parts = name_parts(outputs, lses)
    return merge(outputs, lses, out_dtype) if check_tensors("merge", parts, parts) else None


def _check_backward(*arguments: Any) -> None:
    check_tensors("attention_backward", _operators.parse("attention_backward", arguments)[0])


def _check_merge_backward(*arguments: Any) -> None:
    check_tensors("merge_backward", _name_merge_backward(*arguments))


def _check_prepare_mask(mask: Tensor, *block: int) -> None:
    check_tensors("prepare_mask", {"mask": mask})


_register_attention("attention")
_register_attention("attention_into")
_register_attention("attention_packed")
_operators.register_autograd("attention_backward", _check_backward)
_operators.register_autograd("merge", _differentiate_merge)
_operators.register_autograd("merge_backward", _check_merge_backward)
_operators.register_autograd("prepare_mask", _check_prepare_mask)
