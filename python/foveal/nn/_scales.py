"""The scales of one layer. A *slot* is a tensor that the layer quantises."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from foveal import fp8
from foveal.nn._recipe import Recipe

Result = TypeVar("Result")
Reduce = Callable[[Tensor], None]
"""Raises amaxes to the largest of all ranks."""


class History:
    """Of the slots of one pass. These are no buffers, since `module.half()` must not round them."""

    def __init__(self, amaxes: Tensor, scales: Tensor) -> None:
        """A scale of 0 marks a slot that has seen no tensor yet."""
        with torch.inference_mode(False):  # Training will write them.
            self.amaxes, self.scales = [
                x.detach().to(torch.float32, copy=True) for x in (amaxes, scales)
            ]
        self.started: list[bool] = (scales != 0).tolist()

    @classmethod
    def blank(cls, length: int, slots: int) -> History:
        amaxes = torch.zeros(length, slots, dtype=torch.float32, device="cpu")
        return cls(amaxes, amaxes[0])

    def move_to(self, device: torch.device) -> None:
        if self.scales.device != device:
            self.amaxes, self.scales = self.amaxes.to(device), self.scales.to(device)


class Quantizer:
    """Serves one pass of one call. Without a history, every scale comes from its own tensor."""

    def __init__(
        self,
        recipe: Recipe,
        dtype: torch.dtype,
        history: History | None,
        device: torch.device,
        advances: bool,
        reduce: Reduce | None = None,
    ) -> None:
        self.reduce = reduce
        self.dtype, self._recipe, self._history, self._device = dtype, recipe, history, device
        if history is None:
            return
        history.move_to(device)
        # They are the call's own, since the backward pass reads them after later updates. Each
        # starts on 16 bytes, as cuBLASLt wants.
        self._descales = history.scales.new_empty(len(history.scales), 4)[:, 0]
        if advances:
            self._update(history.amaxes, history.scales, self._descales)
        else:
            torch.reciprocal(history.scales, out=self._descales)

    def store(self, slot: int, operation: Callable[..., Result]) -> tuple[Result, Tensor]:
        """What an operation with `cast`'s keywords gives, and the descale of its codes."""
        # Saturated, an infinity would go unseen, and it would leave the history without an amax.
        operation = functools.partial(operation, dtype=self.dtype, infinity_as_nan=True)
        history = self._history
        if history is not None and history.started[slot]:
            scale, descale = history.scales[slot], self._descales[slot]
        else:
            found = torch.zeros(1, 1, dtype=torch.float32, device=self._device)
            operation(amax=found)
            scale, descale = found.new_ones(()), found.new_empty(())
            self._update(found, scale, descale)
            if history is None:
                return operation(scale=scale), descale
            history.scales[slot] = scale
            history.started[slot] = True
        return operation(scale=scale, amax=history.amaxes[0, slot]), descale

    def _update(self, amaxes: Tensor, scales: Tensor, descales: Tensor) -> None:
        recipe = self._recipe
        if self.reduce is not None:
            self.reduce(amaxes[0])
        fp8.update_scales(
            amaxes,
            scales,
            descales,
            self.dtype,
            margin=recipe.margin,
            rule=recipe.rule,
            power_of_two=recipe.power_of_two,
        )


@dataclasses.dataclass
class Call:
    """One FP8 call of a layer, which may span several autograd functions."""

    recipe: Recipe
    forward: Quantizer
    out_dtype: torch.dtype
    keeps_graph: bool
    backward_history: History | None

    def backward(self, device: torch.device, is_first: bool) -> Quantizer:
        """Only the call's first backward function starts a new step of the history."""
        dtype = self.recipe.gradient_dtype
        return Quantizer(
            self.recipe, dtype, self.backward_history, device, is_first, self.forward.reduce
        )
