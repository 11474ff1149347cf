"""The attention hook, and the calls that put both hooks in place."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from foveal._errors import InvalidArgumentError, UnsupportedError
from foveal._modules import modules_of
from foveal._options import PRECISIONS, Precision
from foveal._plan import Choice, plan_of, precisions_for
from foveal._sdpa import autocast
from foveal.integrations import _calls
from foveal.integrations.transformers._cache import Stored
from foveal.integrations.transformers._deferred import Deferred, plain
from foveal.integrations.transformers._masks import Structure, mask_hook

_NAME = "foveal"


def register(precision: Precision = "exact") -> None:
    """Makes `attn_implementation="foveal"` valid. A later call changes its precision."""
    if precision not in PRECISIONS:
        raise InvalidArgumentError(
            f'register: precision is {precision!r}. Pass "exact", "balanced" or "fast". '
            "A plan goes to enable, with its model."
        )
    AttentionInterface.register(_NAME, functools.partial(_attend, precision))
    AttentionMaskInterface.register(_NAME, mask_hook)


def enable(model: PreTrainedModel, precision: Choice = "exact") -> None:
    """Switches one model over, at a precision of its own.

    Args:
        precision: A precision, a `PrecisionPlan` or the path of one.
    """
    modules = modules_of(model)
    precisions = precisions_for(plan_of(precision), modules)
    hosts = [x for x in modules.values() if isinstance(x, PreTrainedModel)]
    if not hosts:
        raise InvalidArgumentError(
            f"enable: model is a {type(model).__name__}. Pass transformers'."
        )
    if _NAME not in AttentionInterface():
        register()
    for host in hosts:
        if host.config._attn_implementation != _NAME:
            host.set_attn_implementation(_NAME)
    if not any(host.config._attn_implementation == _NAME for host in hosts):
        raise UnsupportedError(
            f"enable: {type(model).__name__} does not let its attention be replaced. "
            "If it calls SDPA, use foveal.integrations.route_sdpa."
        )
    for name, module in modules.items():
        vars(module)["_foveal_precision"] = precisions[name]


def _attend(
    precision: Precision,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | Structure | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Models pass on all their own keywords, so one that is unknown is no error."""
    sinks = keywords.get("s_aux", keywords.get("sinks"))
    _check_supported(keywords, attention_mask is not None, sinks)
    structure = _structure(module, attention_mask, query, key, keywords)
    if structure.cu_seqlens is not None and position_bias is not None and len(query) > 1:
        assert structure.make_dense is not None
        structure = Structure(mask=structure.make_dense())
    if position_bias is not None and position_bias.stride(-1) != 1:
        position_bias = position_bias.contiguous()

    options: dict[str, Any] = {
        "precision": getattr(module, "_foveal_precision", precision),
        "scale": scaling,
        "dropout": dropout,
        "mask": structure.mask,
        "bias": position_bias,
        "softcap": keywords.get("softcap"),
        "sinks": sinks,
        **_band(structure, query.shape[2], key.shape[2]),
    }
    q, k, v = _operands(query, key, value, options)
    if structure.cu_seqlens is not None:
        q, k, v = (x.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for x in (q, k, v))
        options["cu_seqlens"] = structure.cu_seqlens
    elif keywords.get("cu_seq_lens_q") is not None:
        if structure.has_row_chunks and len(keywords["cu_seq_lens_q"]) > 2:
            raise UnsupportedError(
                "this model's chunks would ignore where the packed sequences start. "
                "Pass position_ids and use_cache=False."
            )
        offsets = (keywords["cu_seq_lens_q"], keywords["cu_seq_lens_k"])
        options["cu_seqlens"] = tuple([x.to(q.device) for x in offsets])
    out = _calls.attend(q, k, v, **options).transpose(1, 2)
    return out.reshape(query.shape[0], query.shape[2], *out.shape[2:]).contiguous(), None


def _check_supported(keywords: dict[str, Any], has_mask: bool, sinks: Tensor | None) -> None:
    if keywords.get("output_attentions"):
        raise UnsupportedError(
            'foveal never forms the attention weights. For output_attentions, use "eager".'
        )
    # A model that gives a mask has written its choice of keys into that too.
    if not has_mask and any(keywords.get(x) is not None for x in ("indices", "block_indices")):
        raise UnsupportedError('foveal takes no list of keys in place of a mask. Use "sdpa".')
    if sinks is not None and sinks.ndim > 2:
        raise UnsupportedError('foveal takes a sink for each head, not each query. Use "eager".')


def _structure(
    module: torch.nn.Module,
    mask: Tensor | Structure | None,
    query: Tensor,
    key: Tensor,
    keywords: dict[str, Any],
) -> Structure:
    if isinstance(mask, Structure):
        return mask
    fits = mask is not None and mask.shape == (len(query), 1, query.shape[2], key.shape[2])
    if fits and isinstance(mask, Deferred) and isinstance(found := mask.description(), Structure):
        return found
    if mask is not None:
        return Structure(mask=plain(mask)[..., : key.shape[2]])

    # Where a layer says that it is causal, as for "sdpa": one query sees every key, and more
    # start level with the first.
    causal = keywords.get("is_causal")
    causal = getattr(module, "is_causal", False) if causal is None else causal
    structure = Structure(
        causal=bool(causal), diagonal=key.shape[2] - 1 if query.shape[2] == 1 else 0
    )
    if (window := keywords.get("sliding_window")) is not None:
        structure.narrow(window - 1, None if causal else window - 1)
    return structure


def _band(structure: Structure, queries: int, keys: int) -> dict[str, Any]:
    if not structure.has_band():
        return {}
    at_the_end = structure.diagonal == keys - queries
    return {
        "causal": structure.causal,
        "window": None if structure.left is None else (structure.left, structure.right),
        "diagonal": "bottom_right" if at_the_end else structure.diagonal,
    }


def _operands(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> list[Tensor]:
    """Adds a quantised cache's coefficients to the options."""
    operands = [autocast(query)]
    for name, x in (("k", key), ("v", value)):
        stored = x.description() if isinstance(x, Deferred) else None
        if isinstance(stored, Stored) and x.dtype == operands[0].dtype:
            options[f"{name}_coefficients"] = stored.coefficients
            operands.append(stored.codes)
        else:
            operands.append(autocast(plain(x)))
    return operands
