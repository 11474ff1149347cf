"""The kernel that the planner chooses, and the one that computes in exactly a precision."""

from __future__ import annotations

import torch
from torch import Tensor

from foveal._attention import Explanation, explain
from foveal._errors import UnsupportedError
from foveal._options import Options


def refusal(explanation: Explanation, device: torch.device) -> UnsupportedError:
    reasons = dict.fromkeys(
        reason
        for name, reason in reversed(list(explanation.reasons.items()))  # The most general first.
        if name.startswith("cpu_") == (device.type == "cpu") and "too coarse" not in reason
    )
    return UnsupportedError("; ".join(reasons))


def planned_kernel(q: Tensor, k: Tensor, v: Tensor, options: Options) -> str:
    """The planner's choice, which may compute in a stricter precision."""
    explanation = explain(q, k, v, **options)
    if explanation.kernel is None:
        raise refusal(explanation, q.device)
    return explanation.kernel


def forced_kernel(q: Tensor, k: Tensor, v: Tensor, options: Options) -> str:
    """The first kernel that can run the call and computes in exactly its precision."""
    unforced = explain(q, k, v, **options)
    for name in (unforced.kernel, *unforced.reasons):
        forcing: Options = {**options, "kernel": name}
        forced = explain(q, k, v, **forcing)
        if forced.kernel and forced.precision == options["precision"]:
            return forced.kernel
    raise refusal(unforced, q.device)
