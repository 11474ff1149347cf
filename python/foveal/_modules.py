"""The modules of a user's model, by name."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from types import FrameType
from typing import Generic, TypeVar

from torch.nn import Module

from foveal._errors import InvalidArgumentError

Label = TypeVar("Label")


def modules_of(model: object) -> dict[str, Module]:
    """Of a module, or of each model in a diffusers pipeline. A compiled one keeps its names."""
    roots = {"": model} if isinstance(model, Module) else getattr(model, "components", None)
    if not isinstance(roots, Mapping):
        raise InvalidArgumentError(
            f"model is a {type(model).__name__}. Pass a torch.nn.Module or a diffusers pipeline."
        )
    return {
        ".".join(part for part in name.split(".") if part != "_orig_mod"): module
        for prefix, root in roots.items()
        if isinstance(root, Module)
        for name, module in root.named_modules(prefix=prefix)
    }


class RunningModule(Generic[Label]):
    """Tells which of some modules this thread is innermost in.

    It reads the call stack. Hooks would change a model that other threads may be running, and
    an interrupt would leave them half undone.
    """

    def __init__(self, modules: Mapping[str, Module], labels: Mapping[str, Label]) -> None:
        self._labels = {id(modules[name]): label for name, label in labels.items()}
        self._modules = modules  # So that no id is used again.

    def label(self, outside: Label) -> Label:
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            is_call = frame.f_code is Module._call_impl.__code__
            if is_call and (module := id(frame.f_locals["self"])) in self._labels:
                return self._labels[module]
            frame = frame.f_back
        return outside
