"""What the layers share: their scaling state, and how it is stored."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

from foveal._errors import InvalidArgumentError
from foveal._tensors import check_tensors
from foveal.fp8._calls import WIDE_TYPES
from foveal.nn._checkpointing import is_repeated, may_be_repeated
from foveal.nn._recipe import ACTIVE, Recipe
from foveal.nn._scales import Call, History, Quantizer, Reduce

FORMAT_VERSION = 1
HISTORY_LENGTH = 1024

_VERSION = "fp8_format_version"
_PASSES = ("forward", "backward")
_KEYS = (_VERSION, *[f"fp8_{x}_{part}" for x in _PASSES for part in ("amax_history", "scale")])


class Fp8Module(torch.nn.Module):
    # The stored state follows their order: a new slot needs a new format version.
    _SLOTS: ClassVar[tuple[int, int]]

    _reduce: Reduce | None = None

    def _start_scaling(self, history_length: int) -> None:
        check_history_length(history_length)
        self._histories = [History.blank(history_length, slots) for slots in self._SLOTS]
        self._last_recipe: Recipe | None = None

    def _recipe(self) -> Recipe | None:
        """Checkpointing repeats a call during the backward pass, outside the caller's context."""
        if is_repeated():
            return self._last_recipe
        recipe = ACTIVE.get()
        if may_be_repeated():
            self._last_recipe = recipe
        return recipe

    def _check_inputs(self, width: int, inputs: dict[str, Tensor]) -> None:
        operation = type(self).__name__
        check_tensors(operation, inputs, inputs)
        parameter = next(self.parameters())
        for name, x in inputs.items():
            if (
                x.shape[-1:] != (width,)
                or x.device != parameter.device
                or not (x.dtype in WIDE_TYPES and parameter.dtype in WIDE_TYPES)
            ):
                raise InvalidArgumentError(
                    f"{operation}: {name} is {list(x.shape)} {x.dtype} on {x.device}, and the "
                    f"weights are {parameter.dtype} on {parameter.device}. Pass [..., {width}] on "
                    "that device, with both in bfloat16, float16 or float32."
                )

    def _begin(self, recipe: Recipe, width: int, **inputs: Tensor) -> Call:
        """Checks the inputs first, so that a refused call leaves the state as it was."""
        self._check_inputs(width, inputs)
        x = next(iter(inputs.values()))
        is_delayed = recipe.scaling == "delayed" and self.training and x.numel() > 0
        forward, backward = (
            self._histories
            if is_delayed and not torch.is_inference_mode_enabled()
            else (None, None)
        )
        return Call(
            recipe,
            Quantizer(
                recipe, torch.float8_e4m3fn, forward, x.device, not is_repeated(), self._reduce
            ),
            output_dtype(x),
            torch.is_grad_enabled(),
            backward,
        )

    # torch.distributed.checkpoint wants an attribute for each key of the state.
    fp8_format_version = property(lambda _: torch.tensor(FORMAT_VERSION, device="cpu"))
    fp8_forward_amax_history = property(lambda self: self._histories[0].amaxes)
    fp8_forward_scale = property(lambda self: self._histories[0].scales)
    fp8_backward_amax_history = property(lambda self: self._histories[1].amaxes)
    fp8_backward_scale = property(lambda self: self._histories[1].scales)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + key: getattr(self, key) for key in _KEYS})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        """Weights without any FP8 key are the torch.nn counterpart's, and scales restart."""
        stored = {key: state_dict.pop(prefix + key) for key in _KEYS if prefix + key in state_dict}
        errors: list[str] = arguments[-1]
        if stored and (reason := self._why_unreadable(stored)):
            errors.append(f"the FP8 state of {prefix.rstrip('.') or 'the model'} {reason}")
            return
        if stored:
            tensors = [stored[key] for key in _KEYS[1:]]
            self._histories = [History(*tensors[:2]), History(*tensors[2:])]
        elif any(prefix + name in state_dict for name, _ in self.named_parameters()):
            self._start_scaling(len(self._histories[0].amaxes))
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _why_unreadable(self, stored: dict[str, Tensor]) -> str | None:
        if _VERSION in stored and (version := int(stored[_VERSION])) != FORMAT_VERSION:
            return (
                f"has format version {version}, but this release reads "
                f"{FORMAT_VERSION}. Upgrade foveal."
            )
        way_out = "Remove its fp8_ keys to load the weights alone."
        if missing := [key for key in _KEYS if key not in stored]:
            return f"lacks {', '.join(missing)}. {way_out}"
        for name, slots in zip(_PASSES, self._SLOTS, strict=True):
            amaxes, scales = stored[f"fp8_{name}_amax_history"], stored[f"fp8_{name}_scale"]
            if amaxes.shape[1:] != (slots,) or len(amaxes) == 0 or scales.shape != (slots,):
                return f"is of another kind of layer than {type(self).__name__}. {way_out}"
            if not (scales.isfinite() & (scales >= 0)).all():
                return f"has a {name} scale that is negative or not finite. {way_out}"
        return None


def output_dtype(x: Tensor) -> torch.dtype:
    autocasts = torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if autocasts else x.dtype


def check_history_length(length: int) -> None:
    if type(length) is not int or length < 1:
        raise InvalidArgumentError(f"history_length is {length!r}. Pass an integer, 1 or more.")
