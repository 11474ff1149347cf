"""`attention_packed`, whose inputs, and so their gradients, lie in one tensor."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, overload

from torch import Tensor

from foveal import _direct
from foveal._attention import attend
from foveal._errors import InvalidArgumentError
from foveal._options import Options, check_call, sort_arguments

if TYPE_CHECKING:
    from typing_extensions import Unpack


@overload
def attention_packed(
    first: Tensor,
    kv: Tensor | None = ...,
    /,
    *,
    return_lse: Literal[False] = ...,
    **options: Unpack[Options],
) -> Tensor: ...


@overload
def attention_packed(
    first: Tensor,
    kv: Tensor | None = ...,
    /,
    *,
    return_lse: Literal[True],
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor]: ...


@overload
def attention_packed(
    first: Tensor, kv: Tensor | None = ..., /, *, return_lse: bool, **options: Unpack[Options]
) -> Tensor | tuple[Tensor, Tensor]: ...


def attention_packed(
    first: Tensor,
    kv: Tensor | None = None,
    /,
    *,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention(*qkv)` or `attention(q, *kv)`, with one gradient for the packed tensor.

    The kernels write that gradient in place, in the packed tensor's own layout, where autograd
    would gather it from parts. Any layout is a view: for [batch, tokens, 3, heads, dim], pass
    `x.permute(2, 0, 3, 1, 4)`. The options are those of `attention`.

    Args:
        first: qkv, as [3, batch, heads, tokens, dim]; or q, if kv follows.
        kv: [2, batch, kv_heads, keys, dim].
    """
    operands = {"qkv": first} if kv is None else {"q": first, "kv": kv}
    tensors, values = sort_arguments(operands, return_lse, options)
    needs_gradients = check_call(tensors, values)
    name = "qkv" if kv is None else "kv"
    if tensors[name].ndim != 5 or tensors[name].shape[0] != len(name):
        raise InvalidArgumentError(
            f"attention_packed: {name} has shape {list(tensors[name].shape)}. "
            f"View it as [{len(name)}, batch, heads, tokens, dim], with permute()."
        )
    return attend(
        tensors if needs_gradients else _direct.unpacked(tensors, values), values, needs_gradients
    )
