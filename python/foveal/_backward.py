"""`attention_backward` and `explain_backward`, for callers who do without autograd."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from torch import Tensor

from foveal import _direct, _operators
from foveal._attention import Explanation, explanation_of
from foveal._errors import InvalidArgumentError
from foveal._options import SharedOptions, Tensors, Values, sort_arguments
from foveal._tensors import check_tensors

if TYPE_CHECKING:
    from typing_extensions import Unpack

Term: TypeAlias = Literal["bias", "mask", "sinks"]

_NAME = "attention_backward"
_TERMS = ("bias", "mask", "sinks")


class Gradients(NamedTuple):
    """What `attention_backward` returns. The last three are float32, or None unless asked for."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    mask: Tensor | None = None
    sinks: Tensor | None = None


class BackwardOptions(SharedOptions, total=False):
    grad_lse: Tensor | None
    terms: Sequence[Term]
    grad_q: Tensor | None
    grad_k: Tensor | None
    grad_v: Tensor | None
    kernel: str | None
    forward_kernel: str | None
    merged: bool


_KEYWORDS = frozenset(BackwardOptions.__annotations__)


def attention_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    **options: Unpack[BackwardOptions],
) -> Gradients:
    """The gradients of `out, lse = attention(q, k, v, return_lse=True, **options)`.

    Pass the options of that call, with its `dropout_state` if it had dropout, but without `out`,
    `out_dtype` and `generator`. The gradients cannot themselves be differentiated.

    Args:
        grad_out: Of out's shape and type, with any strides.
        grad_lse: The gradient of the log-sum-exp, if the loss depends on it.
        terms: Those of "bias", "mask" and "sinks" whose gradients are wanted too.
        grad_q, grad_k, grad_v: Where to write. They are of one floating type, and may be slices of
            one tensor. By default they have q's type, or bfloat16 for FP8 inputs.
        kernel: Forces a backward kernel by the name that `explain_backward` gives it.
        forward_kernel: The forward call's `kernel`.
        merged: Whether `out` and `lse` may come from `merge`, over more keys than k has. The
            gradient of q is then these keys' share. Otherwise they must be that call's own.
    """
    tensors, values, wanted = _sort(grad_out, q, k, v, out, lse, options)
    check_tensors(_NAME, tensors)
    route = _operators.backward if _operators.are_needed(tensors) else _direct.backward
    gradients = route(tensors, values, wanted)
    return Gradients(**dict(zip(wanted, gradients, strict=True)))


def explain_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    **options: Unpack[BackwardOptions],
) -> Explanation:
    """The kernel that `attention_backward` would run, and why each other would not.

    Autograd makes the same choice. Nothing is compiled or run.
    """
    tensors, values, wanted = _sort(grad_out, q, k, v, out, lse, options)
    check_tensors(_NAME, tensors, tensors)
    return explanation_of(_direct.explain_backward(tensors, values, wanted))


def _sort(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    options: Mapping[str, Any],
) -> tuple[Tensors, Values, list[str]]:
    for name in options:
        if name not in _KEYWORDS:
            raise TypeError(f"{_NAME}() got an unexpected keyword argument {name!r}")
    options = dict(options)
    operands = {"grad_out": grad_out, "q": q, "k": k, "v": v, "output": out, "lse": lse}
    for name in ("grad_lse", "grad_q", "grad_k", "grad_v"):
        if (tensor := options.pop(name, None)) is not None:
            operands[name] = tensor
    terms, kernel = options.pop("terms", ()), options.pop("kernel", None)
    options["kernel"] = options.pop("forward_kernel", None)
    merged = options.pop("merged", False)
    tensors, values = sort_arguments(operands, True, options)
    values |= {"backward_kernel": kernel, "merged": merged}
    present = [name for name in _TERMS if name in tensors]
    if isinstance(terms, str) or any(name not in present for name in terms):
        raise InvalidArgumentError(
            f"{_NAME}: terms is {terms!r}. Pass a list of names from the call's own: {present}."
        )
    return tensors, values, ["q", "k", "v", *[name for name in present if name in terms]]
