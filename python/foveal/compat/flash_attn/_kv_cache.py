"""`flash_attn_with_kvcache`, whose caller keeps the cache and its books."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from foveal import _cache_calls
from foveal._errors import CacheFullError, InvalidArgumentError
from foveal._options import Tensors, Values
from foveal.compat import _calls
from foveal.compat.flash_attn._options import Window, exported_lse, score_values

_NAME = "flash_attn_with_kvcache"


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches at `cache_seqlens`, and attends to all that they then hold.

    q, k and v are [batch, tokens, heads, dim]. The caches are [rows, tokens, heads, dim], or with
    `block_table` pages of that shape. `cache_seqlens` counts `cache_leftpad` too, and is not
    changed. `num_splits=1` keeps the keys whole; otherwise the kernel chooses the splits.

    Raises:
        CacheFullError: A sequence has no room. If that is known only on a GPU, the sequence is not
            written to, and its output is NaN.
    """
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise InvalidArgumentError(f"{_NAME}: k goes with v, and cos with sin. Pass both or none.")
    if cache_seqlens is None if k is not None else rotary_cos is not None:
        raise InvalidArgumentError(
            f"{_NAME}: rotary tables need new k and v, and those need cache_seqlens. Pass them."
        )
    given = {
        "q": q,
        "k": k_cache,
        "v": v_cache,
        "new_k": k,
        "new_v": v,
        "cos": rotary_cos,
        "sin": rotary_sin,
        "key_lengths": None if isinstance(cache_seqlens, int) else cache_seqlens,
        "cache_index": cache_batch_idx,
        "key_starts": cache_leftpad,
        "page_table": block_table,
    }
    tensors: Any = {name: x for name, x in given.items() if x is not None or name in "qkv"}
    values = score_values(tensors, softmax_scale, causal, window_size, softcap, alibi_slopes)
    values |= {"axes": "bthd", "return_lse": bool(return_softmax_lse)}
    if num_splits == 1:
        values["unsplit_keys"] = True
    length = cache_seqlens if isinstance(cache_seqlens, int) else None
    out, lse = _calls.without_backward(
        _NAME,
        lambda: _append_and_attend(tensors, values, length, bool(rotary_interleaved)),
        tensors,
    )
    return out if lse is None else (out, exported_lse(lse))


def _append_and_attend(
    tensors: Tensors, values: Values, length: int | None, interleaved: bool
) -> tuple[Tensor, Tensor | None]:
    q = tensors["q"]
    for name in "qkv":
        if tensors[name].ndim != 4:
            raise InvalidArgumentError(
                f"{_NAME}: {name if name == 'q' else name + '_cache'} has shape "
                f"{list(tensors[name].shape)}. View it as [batch, tokens, heads, dim]."
            )
    batch = q.shape[0]
    if "page_table" in tensors:
        _calls.split_pages(tensors)
    elif "cache_index" not in tensors and tensors["k"].shape[0] > batch:
        tensors["k"], tensors["v"] = tensors["k"][:batch], tensors["v"][:batch]
    if length is not None:
        _check_room(tensors, length)
        tensors["key_lengths"] = q.new_full((batch,), length, dtype=torch.int32)
    if "new_k" in tensors:
        _append(tensors, interleaved, queries_advance="causal" in values or "window" in values)
    elif "key_starts" in tensors and "key_lengths" in tensors:
        tensors["key_lengths"] = tensors["key_lengths"] - tensors["key_starts"]
    return _calls.attend_checked(tensors, values, trains=False)


def _check_room(tensors: Tensors, length: int) -> None:
    """For a length that the host knows."""
    pages = tensors["page_table"].shape[-1] if "page_table" in tensors else 1
    room = pages * tensors["k"].shape[1]
    if not 0 <= length <= room:
        raise InvalidArgumentError(
            f"{_NAME}: cache_seqlens is {length}. Keep it between 0 and the cache's {room}."
        )
    if "new_k" in tensors and (end := length + tensors["new_k"].shape[1:2].numel()) > room:
        raise CacheFullError(
            f"{_NAME}: the sequences would have {end} tokens, but have room for {room}. "
            "Use a larger cache."
        )


def _append(tensors: Tensors, interleaved: bool, queries_advance: bool) -> None:
    """Leaves in `tensors` the call that attends."""
    q = tensors["q"]
    rotated = _cache_calls.new_rotated(q, tensors.get("cos"))
    lengths = q.new_empty(q.shape[0], dtype=torch.int32)
    _cache_calls.write(
        _NAME,
        keys=tensors["k"],
        values=tensors["v"],
        lengths=tensors["key_lengths"],
        page_table=tensors.get("page_table"),
        cache_index=tensors.get("cache_index"),
        key_starts=tensors.get("key_starts"),
        cos=tensors.pop("cos", None),
        sin=tensors.pop("sin", None),
        interleaved=interleaved,
        queries_advance=queries_advance,
        k=tensors.pop("new_k"),
        v=tensors.pop("new_v"),
        q=q,
        key_lengths=lengths,
        rotated_q=rotated,
        axes="bthd",
    )
    tensors["q"], tensors["key_lengths"] = q if rotated is None else rotated, lengths
