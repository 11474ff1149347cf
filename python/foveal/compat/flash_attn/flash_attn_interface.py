"""flash-attn's functions, translated into calls of the core.

Causal masks, windows and ALiBi are aligned at each sequence's bottom right. With
`return_attn_probs`, a function returns (out, lse, S_dmask): lse is float32 [batch, heads, queries],
or [heads, tokens] for packed sequences, and S_dmask is empty without dropout.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from foveal._errors import InvalidArgumentError
from foveal._options import OPERANDS, Tensors, Values
from foveal._tensors import check_tensors
from foveal.compat import _calls
from foveal.compat.flash_attn._kv_cache import flash_attn_with_kvcache as flash_attn_with_kvcache
from foveal.compat.flash_attn._options import Window, exported_lse, imported_lse, score_values
from foveal.compat.flash_attn._weights import signed_weights


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """q is [batch, queries, heads, dim], and k and v are [batch, keys, kv_heads, dim]."""
    tensors = {"q": q, "k": k, "v": v}
    values = score_values(tensors, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(tensors, values, dropout_p, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [batch, tokens, 3, heads, dim]."""
    tensors = {"qkv": _packed("qkv", qkv)}
    values = score_values(tensors, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(tensors, values, dropout_p, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is [batch, keys, 2, kv_heads, dim]."""
    tensors = {"q": q, "kv": _packed("kv", kv)}
    values = score_values(tensors, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(tensors, values, dropout_p, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """q, k and v are [tokens, heads, dim]. With `block_table`, k and v are pages of that shape.

    The offsets alone say where the sequences lie: the two maxima only size S_dmask.
    """
    tensors = {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    if block_table is not None:
        _look_up_pages(tensors, block_table)
    values = score_values(tensors, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(
        tensors, values, dropout_p, deterministic, return_attn_probs, (max_seqlen_q, max_seqlen_k)
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [tokens, 3, heads, dim]."""
    tensors = {"qkv": _packed("qkv", qkv), "cu_seqlens_q": cu_seqlens, "cu_seqlens_k": cu_seqlens}
    values = score_values(tensors, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(
        tensors, values, dropout_p, deterministic, return_attn_probs, (max_seqlen, max_seqlen)
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """kv is [tokens, 2, kv_heads, dim]."""
    tensors = {
        "q": q,
        "kv": _packed("kv", kv),
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
    }
    values = score_values(tensors, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(
        tensors, values, dropout_p, deterministic, return_attn_probs, (max_seqlen_q, max_seqlen_k)
    )


def _packed(name: str, x: Tensor) -> Tensor:
    if isinstance(x, Tensor) and (x.ndim < 4 or x.shape[-3] != len(name)):
        raise InvalidArgumentError(
            f"attention: {name} has shape {list(x.shape)}. "
            f"View it as [..., tokens, {len(name)}, heads, dim]."
        )
    return x


def _look_up_pages(tensors: Tensors, block_table: Tensor) -> None:
    tensors["page_table"] = block_table
    check_tensors("attention", tensors, OPERANDS)
    tensors["key_lengths"] = tensors.pop("cu_seqlens_k").diff()
    tensors["q"] = tensors["q"][None]
    _calls.split_pages(tensors)


def _attend(
    tensors: Tensors,
    values: Values,
    dropout_p: float,
    deterministic: bool,
    return_attn_probs: bool,
    longest: tuple[int, int] | None = None,
) -> Any:
    """`longest` has the most queries and keys of a sequence, if they are packed."""
    paged = "page_table" in tensors
    values["axes"] = "thd" if longest and not paged else "bthd"
    if dropout_p:
        values["dropout"] = float(dropout_p)
    if deterministic:
        values["deterministic"] = True
    if return_attn_probs:
        values["return_lse"] = True
    if paged:
        out, lse = _calls.without_backward(
            "attention", lambda: _calls.attend(tensors, values), tensors
        )
        out = out[0]
    else:
        dim = _pad_channels(tensors, values) if _has_odd_rows(tensors) else None
        out, lse = _calls.attend(tensors, values)
        out = out if dim is None else out[..., :dim].contiguous()
    if lse is None:
        return out
    weights = signed_weights(tensors, values, longest) if dropout_p else out.new_empty(0)
    return out, exported_lse(lse[0] if longest else lse), weights


def _has_odd_rows(tensors: Tensors) -> bool:
    """Whether upstream would copy an operand. Here that keeps the call on the tuned kernels."""
    for name, x in tensors.items():
        if name in OPERANDS and isinstance(x, Tensor):
            strides = x.stride()
            if strides and (strides[-1] != 1 or x.shape[-1] % 8 != 0):
                return True
    return False


def _pad_channels(tensors: Tensors, values: Values) -> int | None:
    """Returns v's head dim as it was."""
    operands = [(name, x) for name in OPERANDS if isinstance(x := tensors.get(name), Tensor)]
    dims = {name[0]: x.shape[-1] for name, x in operands if x.ndim > 0}
    if dims.get("k", dims.get("q")) != dims.get("q") or not dims.get("q"):
        return None  # The core refuses these.
    values.setdefault("scale", dims["q"] ** -0.5)
    for name, x in operands:
        tensors[name] = torch.nn.functional.pad(x, (0, -x.shape[-1] % 8)).contiguous()
    return operands[-1][1].shape[-1]


# What follows is private upstream, but diffusers imports it for context parallelism.


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """out, lse, S_dmask and the state of dropout, outside autograd. It is exact, as its pair is."""
    tensors, window = (
        _calls.detached({"q": q, "k": k, "v": v}),
        (window_size_left, window_size_right),
    )
    values = score_values(tensors, softmax_scale, causal, window, softcap, alibi_slopes)
    values |= {"axes": "bthd", "dropout": dropout_p, "return_lse": True, "precision": "exact"}
    out, lse = _calls.attend(tensors, values)
    assert lse is not None
    wanted = return_softmax and dropout_p
    weights = signed_weights(tensors, values, None) if wanted else out.new_empty(0)
    state = tensors["dropout_state"] if dropout_p else out.new_empty(2, dtype=torch.int64)
    return out, exported_lse(lse), weights, state


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> None:
    """Writes dq, dk and dv."""
    tensors = {"q": q, "k": k, "v": v, "grad_q": dq, "grad_k": dk, "grad_v": dv}
    tensors |= {"grad_out": dout, "output": out, "lse": imported_lse(softmax_lse)}
    if dropout_p and rng_state is not None:
        tensors["dropout_state"] = rng_state
    window = (window_size_left, window_size_right)
    values = score_values(tensors, softmax_scale, causal, window, softcap, alibi_slopes)
    values |= {"axes": "bthd", "dropout": dropout_p, "deterministic": bool(deterministic) or None}
    _calls.backward(tensors, values, "qkv")


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
