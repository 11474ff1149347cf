"""The commands' questions to the planner."""

from __future__ import annotations

import torch
from torch import Tensor

import foveal
from foveal._kernel_choice import forced_kernel, refusal
from foveal._options import PRECISIONS, SharedOptions


def backward_kernel(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, options: SharedOptions, forced: str | None
) -> str:
    """What autograd runs after a forward call, whose kernel may have been `forced`."""
    given: SharedOptions = {**options}
    if given.get("dropout"):
        given["dropout_state"] = q.new_zeros(2, dtype=torch.int64)
    out, lse = torch.empty_like(grad_out), q.new_empty(q.shape[:3], dtype=torch.float32)
    explanation = foveal.explain_backward(
        grad_out, q, k, v, out, lse, forward_kernel=forced, **given
    )
    if explanation.kernel is None:
        raise refusal(explanation, q.device)
    return explanation.kernel


def typical_input(device: str, tokens: int = 4096) -> Tensor:
    return torch.randn(1, 8, tokens, 128, dtype=torch.bfloat16, device=device)


def why_no_kernels(device: str) -> str | None:
    x = typical_input(device, tokens=1)
    try:
        for precision in PRECISIONS:
            forced_kernel(x, x, x, {"precision": precision})
    except foveal.FovealError as error:
        return str(error)
    return None
