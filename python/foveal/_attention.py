"""`attention` and `explain`. Validation and choice live in the core; this only moves tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, overload

import torch
from torch import Tensor

from foveal._options import BlockMask, Causal, Corner, Options, Precision, call_of
from foveal._tensors import address, current_stream

if TYPE_CHECKING:
    from typing_extensions import Unpack


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = ..., **options: Unpack[Options]
) -> Tensor: ...


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[Options]
) -> tuple[Tensor, Tensor]: ...


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    precision: Precision = "exact",
    scale: float | None = None,
    causal: Causal = False,
    diagonal: Corner | int | None = None,
    window: tuple[int | None, int | None] | None = None,
    mask: Tensor | BlockMask | None = None,
    key_lengths: Tensor | None = None,
    cu_seqlens: Tensor | tuple[Tensor, Tensor] | None = None,
    bias: Tensor | None = None,
    bias_before_scale: bool = False,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    kernel: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(scale * q @ k.mT) @ v, on the tensors' device and its current stream.

    Args:
        q: [batch, heads, queries, dim]. Strided views are read in place.
        k: [batch, kv_heads, keys, dim]. Query head h reads head h // (heads // kv_heads).
        v: [batch, kv_heads, keys, value_dim].
        precision: A promise about error; the fastest kernel that keeps it runs. "exact" keeps
            the input type, "balanced" allows 8 bits in q @ k.mT, "fast" in both products.
        scale: 1 / sqrt(dim) if None.
        causal: With "top_left" the first query sees the first key alone; with "bottom_right"
            the last query sees every key. True is accepted where the two agree.
        diagonal: The line from which causal, window and ALiBi are measured: a corner, or an
            integer n that puts query i level with key i + n.
        window: (left, right): the keys seen before and after the diagonal. None is no limit.
        mask: Boolean (true keeps) or added to the scores; broadcasts to
            [batch, heads, queries, keys]. Or a `BlockMask`.
        key_lengths: [sequences] integers: the keys in use, from the start of each.
        cu_seqlens: [sequences + 1] integers: where each of the sequences packed into a batch of 1
            starts. A pair gives the queries' and the keys' own.
        bias: Added to the scores, and broadcast as a mask is.
        bias_before_scale: Adds the bias to q @ k.mT instead, before scale and softcap.
        alibi_slopes: [heads] or [sequences, heads]: subtracts slope * distance from the diagonal.
        softcap: Scaled scores become softcap * tanh(score / softcap).
        sinks: [heads] or [sequences, heads]: one more score in each row, with no value.
        q_scale, k_scale, v_scale: For FP8 inputs, the factor that gives their true values: a
            single element, [heads] or [sequences, heads].
        return_lse: Also return the natural log-sum-exp of the scaled scores, as float32
            [batch, heads, queries].
        out: Where to write the result. It may be q, and may overlap no other input.
        out_dtype: The result's type. By default q's, or bfloat16 for FP8 inputs.
        kernel: Forces a kernel by the name that `explain` gives it.

    Returns:
        The output, or (output, lse). A query that sees no key gives 0, and an lse of -inf.

    Raises:
        InvalidArgumentError: The arguments do not fit together.
        UnsupportedError: No kernel can run the call here, or an input needs a gradient.
        BackendError: The CUDA driver or NVRTC is missing, or failed.
    """
    keywords = {
        "precision": precision, "scale": scale, "causal": causal, "diagonal": diagonal,
        "window": window, "mask": mask, "key_lengths": key_lengths, "cu_seqlens": cu_seqlens,
        "bias": bias, "bias_before_scale": bias_before_scale, "alibi_slopes": alibi_slopes,
        "softcap": softcap, "sinks": sinks, "q_scale": q_scale, "k_scale": k_scale,
        "v_scale": v_scale, "return_lse": return_lse, "out": out, "out_dtype": out_dtype,
        "kernel": kernel,
    }  # fmt: skip
    call = call_of(q, k, v, keywords)
    plan = call.plan()
    if out is None:
        dtype = getattr(torch, call.output_dtype)
        out = q.new_empty_strided(call.output_shape, call.output_strides, dtype=dtype)
    else:
        # Autograd may have saved the old values, and must learn that they are gone.
        torch.autograd.graph.increment_version(out)
    lse = q.new_empty(q.shape[:3], dtype=torch.float32) if return_lse else None
    workspace_bytes = plan.workspace_bytes
    workspace = q.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
    plan.run(call, out.data_ptr(), address(lse), address(workspace), current_stream(q))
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
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = False, **options: Unpack[Options]
) -> Explanation:
    """The kernel that `attention` would run with these arguments, and why each other would not.

    Nothing is compiled or run. Invalid arguments raise as they do in `attention`.
    """
    found = call_of(q, k, v, {"return_lse": return_lse, **options}).explain()
    chosen = found.chosen
    return Explanation(
        kernel=chosen.kernel if chosen else None,
        precision=chosen.precision if chosen else None,
        reasons={verdict.kernel: verdict.reason for verdict in found.others},
    )
