"""foveal as the attention of a diffusers pipeline or model."""

from __future__ import annotations

import copy
import dataclasses
import types
from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from torch import Tensor
from torch.nn import Module

from foveal import distributed
from foveal._errors import UnsupportedError
from foveal._modules import modules_of
from foveal._options import PRECISIONS, Precision
from foveal._plan import Choice, named_precisions, plan_of, precisions_for
from foveal._sdpa import autocast
from foveal.integrations import _calls
from foveal.integrations._routing import RoutedForward

__all__ = ["disable", "enable", "register"]

# Kept on the module, so that a copy of the model can be restored as well.
_UNDO = "_foveal_undo"
_ATTENTION_CALLS = frozenset(["scaled_dot_product_attention", "dispatch_attention_fn"])


def register() -> None:
    """Adds the back ends "foveal", "foveal_balanced" and "foveal_fast" to diffusers' own."""
    for precision in PRECISIONS:
        add = _AttentionBackendRegistry.register(
            _name_of(precision), supports_context_parallel=True
        )
        add(_backend(precision))


def enable(model: object, precision: Choice = "exact") -> None:
    """Switches a pipeline or a model over. A second call replaces the first.

    Args:
        precision: A precision, a `PrecisionPlan` or the path of one.
    """
    plan, modules = plan_of(precision), modules_of(model)
    precisions, named = precisions_for(plan, modules), named_precisions(plan, modules)
    layers = [name for name, module in modules.items() if _attends(module) or name in named]
    if not layers:
        raise UnsupportedError(
            f"enable: {type(model).__name__} has no attention layer of diffusers'. "
            "For other models, use foveal.integrations.route_sdpa."
        )
    register()
    disable(model)
    claimed: dict[int, Precision] = {}
    for name in layers:
        module = modules[name]
        processor: Any = getattr(module, "processor", None)
        if not hasattr(processor, "_attention_backend"):
            vars(module)[_UNDO] = _Wrapping.of(module, precisions[name])
            continue
        is_shared = claimed.setdefault(id(processor), precisions[name]) != precisions[name]
        vars(module)[_UNDO] = _Assignment(processor, processor._attention_backend)
        if is_shared:
            setattr(module, "processor", copy.copy(processor))  # noqa: B010
    for name in layers:  # Only now, since a shared processor's old back end is read for each layer.
        if isinstance(vars(modules[name])[_UNDO], _Assignment):
            processor = modules[name].processor
            processor._attention_backend = _name_of(precisions[name])


def disable(model: object) -> None:
    """Restores what `enable` changed."""
    for module in modules_of(model).values():
        if undo := vars(module).pop(_UNDO, None):
            undo.restore(module)


@dataclasses.dataclass
class _Assignment:
    """Of a back end, to a processor inside diffusers' registry."""

    processor: Any
    backend: object

    def restore(self, module: Any) -> None:
        if _is_ours(module.processor):  # Otherwise the user has since made another choice.
            module.processor = self.processor
        if _is_ours(self.processor):
            self.processor._attention_backend = self.backend


@dataclasses.dataclass
class _Wrapping:
    """Of a layer that calls SDPA by itself."""

    routed: RoutedForward
    had_own_forward: bool

    @classmethod
    def of(cls, module: Module, precision: Precision) -> _Wrapping:
        wrapping = cls(RoutedForward(module.forward), "forward" in vars(module))
        wrapping.routed.precision = precision
        vars(module)["forward"] = wrapping.routed
        return wrapping

    def restore(self, module: Module) -> None:
        self.routed.precision = None  # An offloading hook may have wrapped it in turn.
        if vars(module).get("forward") is not self.routed:
            return
        del vars(module)["forward"]
        if self.had_own_forward:
            vars(module)["forward"] = self.routed.forward


def _is_ours(processor: object) -> bool:
    return getattr(processor, "_attention_backend", None) in [_name_of(x) for x in PRECISIONS]


def _attends(module: Module) -> bool:
    if hasattr(module, "processor") or isinstance(module, torch.nn.MultiheadAttention):
        return True
    return any(
        isinstance(method, types.FunctionType) and _ATTENTION_CALLS & set(method.__code__.co_names)
        for kind in type(module).__mro__[:-2]
        for method in vars(kind).values()
    )


def _name_of(precision: Precision) -> AttentionBackendName:
    """diffusers takes only members of its enum, so this adds one."""
    value = "foveal" if precision == "exact" else f"foveal_{precision}"
    names: Any = AttentionBackendName
    if value not in names._value2member_map_:
        member = str.__new__(names, value)
        member._name_, member._value_ = value.upper(), value
        names._member_map_[member._name_] = names._value2member_map_[value] = member
    return AttentionBackendName(value)


def _across_ranks(
    config: Any,
    precision: Precision,
    scale: float | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
) -> Tensor:
    """diffusers shares the tokens out. The ring and the all-to-all are foveal's."""
    axes = (config._ring_mesh, config._ulysses_mesh)
    if mask is not None and mask.shape[-1] != k.shape[2]:  # It is of all ranks' keys.
        mask = distributed.shard(mask, -1, group=axes)
    is_key_mask = mask is None or (mask.dtype == torch.bool and set(mask.shape[1:-1]) <= {1})
    if dropout or is_causal or not is_key_mask:
        raise UnsupportedError(
            "under diffusers' context parallelism, foveal takes no dropout, no causal mask, and no "
            "other mask than a boolean one of the keys. Run this model on one device."
        )
    key_mask = None if mask is None else mask.flatten(1).expand(len(k), -1)
    operands = map(autocast, (q, k, v))
    return distributed.attention(
        *operands, group=axes, precision=precision, scale=scale, key_mask=key_mask
    )


def _backend(precision: Precision) -> Callable[..., Tensor]:
    # diffusers drops each argument that this does not name.
    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        return_lse: bool = False,
        _parallel_config: object = None,
    ) -> Tensor:
        if return_lse:
            raise UnsupportedError(
                "foveal's back end returns no log-sum-exp. Use foveal.attention."
            )
        if attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1]):
            attn_mask = attn_mask[:, None, None]
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        call = (q, k, v, attn_mask, dropout_p, is_causal)
        if shared := getattr(_parallel_config, "context_parallel_config", None):
            out = _across_ranks(shared, precision, scale, *call)
        elif _calls.suits_foveal(q, v):
            out = _calls.sdpa(precision, *call, scale=scale, enable_gqa=enable_gqa)
        else:
            out = torch.nn.functional.scaled_dot_product_attention(
                *call, scale=scale, enable_gqa=enable_gqa
            )
        return out.transpose(1, 2)

    return attend
