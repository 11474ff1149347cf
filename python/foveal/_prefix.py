"""`attention_with_prefix`: two calls, joined by their log-sum-exps."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, overload

import torch
from torch import Tensor

from foveal import _core, _direct
from foveal._attention import Key, Query, Value, attend_staged
from foveal._errors import InvalidArgumentError, UnsupportedError
from foveal._options import Options, sort_arguments
from foveal._quantized import Prefix, Quantized, QuantizedKey, QuantizedValue
from foveal._tensors import check_tensors, outside_graphs

if TYPE_CHECKING:
    from typing_extensions import Unpack

# These concern every key. Those that are not named here or below concern only the new ones.
_SHARED = ("precision", "scale", "softcap", "out_dtype", "kernel", "workspace_limit")
# These would need a key's place in the whole sequence.
_REFUSED = ("window", "alibi_slopes", "cu_seqlens", "dropout_state", "generator")


@overload
def attention_with_prefix(
    q: Query,
    prefix: Prefix,
    k: Key,
    v: Value,
    *,
    prefix_mask: Tensor | None = ...,
    return_lse: Literal[False] = ...,
    **options: Unpack[Options],
) -> Tensor: ...


@overload
def attention_with_prefix(
    q: Query,
    prefix: Prefix,
    k: Key,
    v: Value,
    *,
    prefix_mask: Tensor | None = ...,
    return_lse: Literal[True],
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor]: ...


def attention_with_prefix(
    q: Query,
    prefix: Prefix,
    k: Key,
    v: Value,
    *,
    prefix_mask: Tensor | None = None,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` over the prefix's keys followed by `k`, with no work on the prefix itself.

    A prefix with a batch of 1 serves every item. Each query sees all of it but what `prefix_mask`
    hides; `causal`, `mask`, `bias` and `key_lengths` concern only the new keys. The precision is by
    default the prefix's.
    """
    if not (
        isinstance(prefix, Prefix)
        and isinstance(prefix.key, QuantizedKey)
        and isinstance(prefix.value, (QuantizedValue, Tensor))
    ):
        raise InvalidArgumentError(
            f"attention_with_prefix: prefix is a {type(prefix).__name__}, not a Prefix with a "
            "quantised key and a value. Pass what foveal.quantize.prefix returns."
        )
    given: dict[str, Any] = dict(options)
    for name, value in given.items():
        if (name in _REFUSED and value is not None) or (name == "dropout" and value != 0):
            raise UnsupportedError(
                f"attention_with_prefix: {name} cannot reach into a prefix. Leave it out, or "
                "attend to the joined tensors."
            )
    if not isinstance(return_lse, bool):
        raise InvalidArgumentError(
            f"attention_with_prefix: return_lse is {return_lse!r}. Pass a bool."
        )
    out, lse = _attend_and_merge(q, prefix, k, v, prefix_mask, return_lse, given)
    return (out, lse) if return_lse else out


@outside_graphs
def _attend_and_merge(
    q: Query,
    prefix: Prefix,
    k: Key,
    v: Value,
    prefix_mask: Tensor | None,
    return_lse: bool,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    def attend(k: Key, v: Value, options: dict[str, Any]) -> tuple[Tensor, Any]:
        operands: dict[str, Any] = {"q": q, "k": k, "v": v}
        tensors, values = sort_arguments(operands, True, options)
        return attend_staged(tensors, values | {"lse_only_merged": not return_lse})

    all_fast = any(isinstance(x, QuantizedValue) for x in (prefix.value, v))
    options.setdefault("precision", "fast" if all_fast else "balanced")
    out = options.pop("out", None)
    if out is not None:
        check_tensors("attention_with_prefix", {"out": out})
        options["out_dtype"] = options.get("out_dtype") or out.dtype
    new = attend(k, v, options)
    shared = {name: options[name] for name in _SHARED if name in options}
    old = attend(*_over_batch(prefix, k, v), shared | {"mask": prefix_mask})
    if out is not None:
        _check_out(out, new[0])
        _check_apart(out, options | {"k": k, "v": v, "the prefix": prefix.value})
        torch.autograd.graph.increment_version(out)
    return _direct.merge([old[0], new[0]], [old[1], new[1]], out=out)


def _over_batch(prefix: Prefix, k: Key, v: Value) -> tuple[QuantizedKey, Tensor | QuantizedValue]:
    batch, key, value = k.shape[0], prefix.key, prefix.value
    for name, old, new in (("k", key, k), ("v", value, v)):
        shape = old.shape
        if len(shape) != 4 or shape[0] not in (1, batch) or shape[1::2] != new.shape[1::2]:
            raise InvalidArgumentError(
                f"attention_with_prefix: {name} is {list(new.shape)}, but the prefix's is "
                f"{list(shape)}. Pass the same heads and head dim, and the same batch or one of 1."
            )
    if isinstance(value, Quantized):
        return key.expand(batch), value.expand(batch)
    return key.expand(batch), value.expand(batch, -1, -1, -1)


def _check_out(out: Tensor, result: Tensor) -> None:
    wanted = (result.shape, result.dtype, result.device)
    if (out.shape, out.dtype, out.device) != wanted or any(
        size > 1 and step == 0 for size, step in zip(out.shape, out.stride(), strict=True)
    ):
        raise InvalidArgumentError(
            f"attention_with_prefix: out does not fit the result, {list(result.shape)} "
            f"{result.dtype} on {result.device}. Pass such a tensor, not expanded, or "
            "leave out unset."
        )


def _check_apart(out: Tensor, inputs: dict[str, Any]) -> None:
    for name, x in inputs.items():
        if isinstance(x, Tensor) and _core.may_overlap(out, x):
            raise InvalidArgumentError(
                f"attention_with_prefix: out shares memory with {name}, which would be "
                "overwritten. Pass q, a separate tensor, or leave out unset."
            )
