"""From validated `Inputs` to a call of the core, and back."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from foveal._errors import InvalidArgumentError, UnsupportedError
from foveal._options import Tensors, Values, check_call
from foveal.compat import _calls
from foveal.compat._ragged import Ragged
from foveal.compat.xformers.ops.fmha import attn_bias
from foveal.compat.xformers.ops.fmha._biases import AttentionBias, dense_part
from foveal.compat.xformers.ops.fmha._block_biases import Blocks
from foveal.compat.xformers.ops.fmha._records import Inputs
from foveal.compat.xformers.ops.fmha._scaled import ScaledTensor, scale_each_head

# A subclass could mean anything by its `materialize`, so only these exact types run.
MASK_TYPES: tuple[type[AttentionBias], ...] = tuple(
    getattr(attn_bias, name) for name in attn_bias.__all__ if "Mask" in name
)
_WITHOUT_TENSOR = (type(None), *(x for x in MASK_TYPES if not x.HOLDS_DENSE_TENSOR))


def call_of(inp: Inputs, int4_groups: int, every_head: bool = False) -> tuple[Tensors, Values]:
    """Heads of K and V that are expansions of one are read once, unless `every_head` is set."""
    tensors, values = _unmasked_call_of(inp, int4_groups, every_head)
    _add_mask(inp.attn_bias, tensors, values)
    return tensors, values


def _unmasked_call_of(inp: Inputs, int4_groups: int, every_head: bool) -> tuple[Tensors, Values]:
    q, k, v, bias = inp.query, inp.key, inp.value, inp.attn_bias
    rank = q.ndim
    tensors = {"q": q, "k": k, "v": v}
    values: Values = {"axes": "btd" if rank == 3 else "bthd"}
    if inp.scale is not None:
        values["scale"] = float(inp.scale)
    if inp.p:
        values["dropout"] = float(inp.p)
    if inp.output_dtype is not None or inp.is_partial:
        values["out_dtype"] = inp.get_output_dtype()

    plain = type(q) is type(k) is type(v) is Tensor  # `isinstance` is slow on tensors.
    if not plain and any(isinstance(x, ScaledTensor) for x in (q, k, v)):
        _unpack_scaled(tensors)
        values["out_dtype"], every_head = inp.get_output_dtype(), True
    elif k.dtype is torch.int32:
        _unpack_words(tensors, inp, int4_groups)
    shared = rank > 3 and not every_head and k.stride()[-2] == 0 == v.stride()[-2]
    shared = shared and (heads := q.shape[-2]) > 0
    if rank == 4 and shared:
        tensors |= {name: x.narrow(2, 0, 1) for name, x in tensors.items() if name != "q"}
    elif rank == 5 and shared:
        values["axes"], strides = "btghd", q.stride()
        if strides[2] != heads * strides[3]:
            tensors["q"] = q.clone(memory_format=torch.contiguous_format)
    elif rank == 5:
        tensors = {name: x.flatten(2, 3) for name, x in tensors.items()}

    if type(bias) not in _WITHOUT_TENSOR and (dense := dense_part(bias)) is not None:
        tensors["bias"] = (
            dense if rank == 4 else dense[:, None] if rank == 3 else dense.flatten(1, 2)
        )
    return tensors, values


def _add_mask(bias: Any, tensors: Tensors, values: Values) -> None:
    if type(bias) in MASK_TYPES:
        bias._add_tensors(tensors)
        values.update(bias._band().values)
    elif bias is not None and not isinstance(bias, Tensor):
        raise UnsupportedError(
            f"attention: attn_bias is a {type(bias).__name__}. Pass a tensor, or one of the masks "
            "of attn_bias."
        )


def _unpack_scaled(tensors: Tensors) -> None:
    """The kernels apply a scale for each head. Anything else is dequantised first."""
    scaled = {name: x for name, x in tensors.items() if isinstance(x, ScaledTensor)}
    if len(scaled) < 3 and tensors["q"].dtype.itemsize == 1:
        raise InvalidArgumentError(
            f"attention: of q, k and v, only {list(scaled)} have a scale. Slicing, expanding or "
            "copying a ScaledTensor drops it: pack the result again."
        )
    if all(x.dequant_func is scale_each_head and x.ndim == 4 for x in scaled.values()):
        for name, x in scaled.items():
            tensors[name] = x.view_as(x) if x.requires_grad else x.unpack()[0]
            tensors[f"{name}_scale"] = x.scale
        return
    dtype = next(iter(scaled.values())).original_dtype
    for name, given in tensors.items():
        tensors[name] = (scaled[name].dequantize() if name in scaled else given).to(dtype)


def _unpack_words(tensors: Tensors, inp: Inputs, groups: int) -> None:
    """Views int32 rows as codes and coefficients."""
    dim = inp.query.shape[-1]
    given = [getattr(inp, f"{name}_fp8_scale_shift", None) for name in "kv"]
    for name, words in zip("kv", given, strict=True):
        x = tensors[name]
        if x.stride(-1) != 1 or x.shape[-1] != (groups + dim / 8 if words is None else dim / 4):
            raise InvalidArgumentError(
                f"attention: {name} has rows of {x.shape[-1]} int32, for {dim} channels. Pass "
                f"dense rows of NUM_GROUPS ({groups}) + dim / 8 words for INT4, or of dim / 4 "
                "with InputsFp8."
            )
        if words is None:
            codes, words = x[..., groups:], x[..., :groups]
        elif words.dtype == torch.int32 and words.shape == x.shape[:-1]:
            codes, words = x.view(torch.float8_e4m3fn), words[..., None]
        else:
            raise InvalidArgumentError(
                f"attention: {name}_fp8_scale_shift is {list(words.shape)} {words.dtype}. "
                f"Pass int32 {list(x.shape[:-1])}."
            )
        tensors[name], tensors[f"{name}_coefficients"] = codes, words.view(torch.float16)


def needs_gradients(inp: Inputs) -> bool:
    if not torch.is_grad_enabled():
        return False
    if inp.query.requires_grad or inp.key.requires_grad or inp.value.requires_grad:
        return True
    return (dense := dense_part(inp.attn_bias)) is not None and dense.requires_grad


def attend(
    inp: Inputs, int4_groups: int, differentiable: bool, options: Values | None = None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The output, the packed log-sum-exp if `options` ask for it, and any state of dropout."""
    tensors, values = _unmasked_call_of(inp, int4_groups, every_head=False)
    if not differentiable and needs_gradients(inp):
        tensors = _calls.detached(tensors)
    trains = check_call(tensors, values)  # A mask's own tensors are indices, which need no check.
    if trains and inp.key.stride()[-2] == 0:
        tensors, values = _unmasked_call_of(inp, int4_groups, every_head=True)
    _add_mask(inp.attn_bias, tensors, values)
    if options:
        values |= options
    out, lse = _calls.attend_checked(tensors, values, trains)
    if values["axes"] == "bthd" and inp.query.ndim == 5:
        out = out.unflatten(2, inp.query.shape[2:4])
    if lse is not None and out.ndim == 5:
        lse = lse.unflatten(1, out.shape[2:4])
    return out, lse, tensors.get("dropout_state")


def backward_call_of(
    inp: Inputs, out: Tensor, lse: Tensor, grad: Tensor, dropout_state: Tensor | None
) -> tuple[Tensors, Values, list[str]]:
    """`lse` is packed. The last result names the gradients."""
    tensors, values = call_of(inp, int4_groups=1, every_head=True)
    values.pop("out_dtype", None)
    if out.ndim == 5:
        out, lse, grad = out.flatten(2, 3), lse.flatten(1, 2), grad.flatten(2, 3)
    tensors |= {"output": out, "lse": lse, "grad_out": grad.to(out.dtype)}
    if dropout_state is not None:
        tensors["dropout_state"] = dropout_state
    wants_bias = "bias" in tensors and dense_part(inp.attn_bias).requires_grad  # type: ignore[union-attr]
    return tensors, values, ["q", "k", "v", "bias"] if wants_bias else ["q", "k", "v"]


def _ragged(inp: Inputs, bias: Blocks, longest: int) -> Ragged:
    return Ragged(bias.q_seqinfo.seqstart, inp.query.shape[1], longest)


def padded_lse(lse: Tensor, inp: Inputs) -> Tensor:
    """With a row for each block, if there are blocks."""
    if not isinstance(bias := inp.attn_bias, Blocks):
        return lse
    rows = _ragged(inp, bias, bias.q_seqinfo.max_seqlen).pad(lse[0].movedim(-1, 0), math.inf)
    return rows.movedim(1, -1).contiguous()


def is_lse_packed(lse: Tensor, inp: Inputs) -> bool | None:
    """None where both forms are the same."""
    batch, queries, *heads, _ = inp.query.shape
    shapes = {True: (batch, *(heads or [1]), queries)}
    if isinstance(bias := inp.attn_bias, Blocks) and len(bias.q_seqinfo.seqstart_py) != 2:
        shapes[False] = (len(bias.q_seqinfo.seqstart_py) - 1, *heads, bias.q_seqinfo.max_seqlen)
    for packed, shape in shapes.items():
        if lse.shape[:-1] == shape[:-1] and lse.shape[-1] >= shape[-1]:
            return packed if len(shapes) > 1 else None
    raise InvalidArgumentError(
        f"attention: lse has shape {list(lse.shape)}. "
        f"Pass {' or '.join(str(list(x)) for x in shapes.values())}, as the forward pass returns."
    )


def packed_lse(lse: Tensor, inp: Inputs) -> Tensor:
    """From either form, and without any padding."""
    if is_lse_packed(lse, inp) is False and isinstance(bias := inp.attn_bias, Blocks):
        tokens = _ragged(inp, bias, lse.shape[-1]).pack(lse.movedim(-1, 1), -math.inf)
        return tokens.movedim(0, -1)[None]
    return lse[..., : inp.query.shape[1]]
