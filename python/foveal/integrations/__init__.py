"""foveal inside other libraries. Each submodule imports its host when it is first used."""

from __future__ import annotations

import importlib
from types import ModuleType

from foveal.integrations._routing import route_sdpa

__all__ = ["route_sdpa"]


def __getattr__(name: str) -> ModuleType:
    if name in ("comfyui", "diffusers", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
