"""Turns a contender's forward call into the pass that `foveal bench` times."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from foveal._cli.contenders import Call, CannotRunError
from foveal._cli.inputs import Inputs
from foveal._cli.output import first_line

Pass: TypeAlias = Literal["forward", "backward", "both"]
# Gives the output, or the gradients of q, k and v.
Run: TypeAlias = Callable[[], Sequence[Tensor]]

# In forward passes. The backward pass has five products to the forward's two.
WORK: dict[Pass, float] = {"forward": 1, "backward": 2.5, "both": 3.5}


def select(which: Pass, call: Call, inputs: Inputs) -> tuple[str, Run]:
    """The kernels of that pass, and a function that runs it."""
    if which == "forward":
        return call.kernel, lambda: [call.run()]

    kept = call.run() if which == "backward" else None

    def run() -> Sequence[Tensor]:
        out = call.run() if kept is None else kept
        operands = (inputs.q, inputs.k, inputs.v)
        return torch.autograd.grad(out, operands, inputs.grad_out, retain_graph=kept is not None)

    try:
        run()
    except RuntimeError as error:  # Also how autograd says that there is no backward pass.
        raise CannotRunError(first_line(error)) from error
    backward_kernel = call.backward_kernel or call.kernel
    names = [backward_kernel] if which == "backward" else [call.kernel, backward_kernel]
    return " + ".join(dict.fromkeys(names)), run
