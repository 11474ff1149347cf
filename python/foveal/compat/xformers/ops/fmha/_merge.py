"""`merge_attentions`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from foveal._errors import InvalidArgumentError
from foveal._merge import merge
from foveal._tensors import check_tensors, name_parts

_MOST_PARTS = 32  # Of one `merge`.


def merge_attentions(
    attn_split: Tensor | Sequence[Tensor],
    lse_split: Tensor | Sequence[Tensor],
    write_lse: bool = True,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Joins the results of `memory_efficient_attention_partial` over separate keys.

    The parts are listed, or stacked on a first axis: outputs as
    [batch, queries, (groups,) heads, dim], and log-sum-exps as [batch, (groups,) heads, queries].
    """
    outputs, lses = list(attn_split), list(lse_split)
    parts = name_parts(outputs, lses)
    if check_tensors("merge_attentions", parts, parts) and not write_lse:
        raise InvalidArgumentError(
            "merge_attentions: a part needs a gradient. Pass write_lse=True."
        )
    shape = outputs[0].shape if outputs else ()
    rows = (*shape[:1], *shape[2:-1], *shape[1:2])
    if (
        len(shape) not in (4, 5)
        or [x.shape for x in outputs] != [shape] * len(lses)
        or any(x.shape != rows for x in lses)
    ):
        raise InvalidArgumentError(
            f"merge_attentions: the outputs are {[list(x.shape) for x in outputs]} and the lses "
            f"{[list(x.shape) for x in lses]}. Pass [batch, queries, (groups,) heads, dim] and "
            "[batch, (groups,) heads, queries], the same for every part."
        )
    dtype = output_dtype or outputs[0].dtype
    outputs = [x.flatten(2, -2).transpose(1, 2) for x in outputs]
    lses = [x.flatten(1, -2) for x in lses]
    while len(outputs) > _MOST_PARTS:
        out, lse = merge(outputs[:_MOST_PARTS], lses[:_MOST_PARTS], out_dtype=torch.float32)
        outputs, lses = [*outputs[_MOST_PARTS:], out], [*lses[_MOST_PARTS:], lse]
    out, lse = merge(outputs, lses, out_dtype=dtype)
    return out.transpose(1, 2).contiguous().view(shape), lse.view(rows) if write_lse else None
