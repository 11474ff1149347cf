"""`attention` and `explain`. Validation and choice live in the core; this only moves tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Literal, TypeAlias, overload

import torch
from torch import Tensor

from foveal import _core
from foveal._errors import InvalidArgumentError
from foveal._tensors import address, current_stream, describe

Precision: TypeAlias = Literal["exact", "balanced", "fast"]
Causal: TypeAlias = bool | Literal["top_left", "bottom_right"]


def _problem(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    precision: Precision,
    scale: float | None,
    causal: Causal,
    return_lse: bool,
    out: Tensor | None,
    kernel: str | None,
) -> _core.Problem:
    if isinstance(scale, Tensor):
        raise InvalidArgumentError(
            "attention: scale is a tensor, whose gradient would be lost. Pass float(scale)."
        )
    return _core.problem(
        describe("q", q),
        describe("k", k),
        describe("v", v),
        None if out is None else describe("out", out),
        precision,
        scale,
        causal,
        bool(return_lse),
        kernel,
        torch.get_num_threads(),
    )


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    precision: Precision = ...,
    scale: float | None = ...,
    causal: Causal = ...,
    return_lse: Literal[False] = ...,
    out: Tensor | None = ...,
    kernel: str | None = ...,
) -> Tensor: ...


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    precision: Precision = ...,
    scale: float | None = ...,
    causal: Causal = ...,
    return_lse: Literal[True],
    out: Tensor | None = ...,
    kernel: str | None = ...,
) -> tuple[Tensor, Tensor]: ...


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    precision: Precision = "exact",
    scale: float | None = None,
    causal: Causal = False,
    return_lse: bool = False,
    out: Tensor | None = None,
    kernel: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(scale * q @ k.mT) @ v, on the tensors' device and its current stream.

    Args:
        q: [batch, heads, queries, dim]. Strided views are read in place.
        k: [batch, kv_heads, keys, dim]. Query head h reads head h // (heads // kv_heads).
        v: [batch, kv_heads, keys, dim].
        precision: A promise about error; the fastest kernel that keeps it runs. "exact" keeps
            the input type, "balanced" allows 8 bits in q @ k.mT, "fast" in both products.
        scale: 1 / sqrt(dim) if None.
        causal: With "top_left" the first query sees the first key alone; with "bottom_right"
            the last query sees every key. True is accepted where the two agree.
        return_lse: Also return the natural log-sum-exp of the scaled scores, as float32
            [batch, heads, queries].
        out: Where to write the result. It may be q, and may overlap no other input.
        kernel: Forces a kernel by the name that `explain` gives it.

    Returns:
        The output, or (output, lse). A query that sees no key gives 0, and an lse of -inf.

    Raises:
        InvalidArgumentError: The arguments do not fit together.
        UnsupportedError: No kernel can run the call here, or an input needs a gradient.
        BackendError: The CUDA driver or NVRTC is missing, or failed.
    """
    problem = _problem(q, k, v, precision, scale, causal, return_lse, out, kernel)
    plan = _core.Plan(problem)
    if out is None:
        out = q.new_empty_strided(problem.output_shape, problem.output_strides)
    else:
        # Autograd may have saved the old values, and must learn that they are gone.
        torch.autograd.graph.increment_version(out)
    lse = q.new_empty(q.shape[:3], dtype=torch.float32) if return_lse else None
    workspace_bytes = plan.workspace_bytes
    workspace = q.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
    plan.run(
        q.data_ptr(),
        k.data_ptr(),
        v.data_ptr(),
        out.data_ptr(),
        address(lse),
        address(workspace),
        current_stream(q),
    )
    return out if lse is None else (out, lse)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Explanation:
    """What `explain` found. Print it for a table."""

    kernel: str | None
    """The kernel that would run, or None if none can."""
    precision: Precision | None
    """The precision in which it computes, which may be stricter than the one asked for."""
    reasons: Mapping[str, str]
    """For every other kernel, why it would not run."""

    def __str__(self) -> str:
        heading = f"{self.kernel} would run." if self.kernel else "No kernel can run this call."
        width = max(map(len, self.reasons), default=0) + 1
        rows = [f"  {name + ':':{width}} {reason}" for name, reason in self.reasons.items()]
        return "\n".join([heading, *rows])


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    precision: Precision = "exact",
    scale: float | None = None,
    causal: Causal = False,
    return_lse: bool = False,
    out: Tensor | None = None,
    kernel: str | None = None,
) -> Explanation:
    """The kernel that `attention` would run with these arguments, and why each other would not.

    Nothing is compiled or run. Invalid arguments raise as they do in `attention`.
    """
    found = _core.explain(_problem(q, k, v, precision, scale, causal, return_lse, out, kernel))
    chosen = found.chosen
    return Explanation(
        kernel=chosen.kernel if chosen else None,
        precision=chosen.precision if chosen else None,
        reasons={verdict.kernel: verdict.reason for verdict in found.others},
    )
