"""The custom node that `foveal comfyui` installs. It imports nothing of ComfyUI's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foveal._modules import RunningModule, modules_of
from foveal._options import PRECISIONS, Precision
from foveal._plan import plan_of, precisions_for
from foveal.integrations import _calls

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]

_SLOT = "optimized_attention_override"
_Attention = Callable[..., Tensor]


class _Override:
    """ComfyUI has one slot for these. An earlier one stays, and gets foveal as its original."""

    def __init__(
        self, default: Precision, layers: RunningModule[Precision] | None, earlier: Any
    ) -> None:
        self._default, self._layers = default, layers
        self._earlier: _Attention | None = (
            earlier._earlier if isinstance(earlier, _Override) else earlier
        )

    def __call__(self, original: _Attention, *arguments: Any, **keywords: Any) -> Tensor:
        if self._earlier is None:
            return self._attend(original, *arguments, **keywords)
        return self._earlier(functools.partial(self._attend, original), *arguments, **keywords)

    def __deepcopy__(self, memo: object) -> _Override:
        """A model's clones share its modules."""
        return self

    def _attend(
        self,
        original: _Attention,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        **keywords: Any,
    ) -> Tensor:
        query, key, value = q, k, v
        if not skip_reshape:
            query, key, value = (x.flatten(2) for x in (q, k, v))  # Some have their heads apart.
            dim = query.shape[2] // heads
            query, key = (x.unflatten(2, (-1, dim)).transpose(1, 2) for x in (query, key))
            value = value.unflatten(2, (key.shape[1], -1)).transpose(1, 2)
        if not _calls.suits_foveal(query, value):
            layout = {"skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape}
            return original(
                q, k, v, heads, mask=mask, attn_precision=attn_precision, **layout, **keywords
            )

        precision = self._default if self._layers is None else self._layers.label(self._default)
        if attn_precision == torch.float32 or not keywords.get("low_precision_attention", True):
            precision = "exact"
        if mask is not None and mask.ndim == 3:
            mask = mask[:, None]
        out = _calls.sdpa(
            precision, query, key, value, mask, scale=keywords.get("scale"), enable_gqa=True
        )
        return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


class _Node:
    CATEGORY = "advanced/model"
    DESCRIPTION = "Runs the model's attention on foveal, in 8 bits where the precision allows."
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        plan = "The path of a plan from foveal's audit. It takes the place of the precision."
        return {
            "required": {"model": ("MODEL",), "precision": (list(PRECISIONS), {"default": "fast"})},
            "optional": {"plan": ("STRING", {"default": "", "tooltip": plan})},
        }

    @classmethod
    def IS_CHANGED(cls, plan: str | None = "", **others: object) -> str:
        """ComfyUI runs a node again only if this or an input differs."""
        path = _path_of(plan or "")
        return str(path.stat().st_mtime_ns) if path and path.is_file() else ""

    def patch(self, model: Any, precision: Precision, plan: str = "") -> tuple[Any]:
        chosen, layers = plan_of(_path_of(plan) or precision), None
        if chosen.layers:
            modules = modules_of(model.get_model_object("diffusion_model"))
            layers = RunningModule(modules, precisions_for(chosen, modules))
        patched = model.clone()
        options = patched.model_options.setdefault("transformer_options", {})
        options[_SLOT] = _Override(chosen.default, layers, options.get(_SLOT))
        return (patched,)


def _path_of(text: str) -> Path | None:
    """Windows copies a path with quotes around it."""
    text = text.strip().strip('"')
    return Path(text).expanduser() if text else None


NODE_CLASS_MAPPINGS = {"FovealAttention": _Node}
NODE_DISPLAY_NAME_MAPPINGS = {"FovealAttention": "foveal attention"}
