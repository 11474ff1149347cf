"""`merge`, which joins attention over separate sets of keys."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from foveal import _core
from foveal._errors import InvalidArgumentError
from foveal._tensors import current_stream, describe


def merge(
    outputs: Sequence[Tensor], lses: Sequence[Tensor], *, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp that one call over the keys of all parts would give.

    Args:
        outputs: For each of up to 32 parts, [batch, heads, queries, dim].
        lses: For each, what `return_lse=True` gave. A part with -inf saw no key, and is ignored.
        out_dtype: The first output's type if None.
    """
    output_fields = [describe("an output", output, "merge") for output in outputs]
    lse_fields = [describe("an lse", lse, "merge") for lse in lses]
    if not output_fields:
        raise InvalidArgumentError("merge: there are no parts. Pass at least one.")
    out = torch.empty_like(outputs[0], dtype=out_dtype)
    lse = out.new_empty(out.shape[:3], dtype=torch.float32)
    _core.merge(
        output_fields,
        lse_fields,
        describe("the result", out, "merge"),
        lse.data_ptr(),
        torch.get_num_threads(),
        current_stream(out),
    )
    return out, lse
