"""Runs the core on tensors that have memory, and allocates its results."""

from __future__ import annotations

import torch
from torch import Tensor

from foveal import _core
from foveal._options import Tensors, Values
from foveal._tensors import address, current_stream, describe, dtype_name


def call_of(tensors: Tensors, values: Values) -> _core.Call:
    fields = {name: describe(tensor) for name, tensor in tensors.items()}
    q, k, v, out = fields.pop("q"), fields.pop("k"), fields.pop("v"), fields.pop("out", None)
    values = values.copy()
    out_dtype = values.pop("out_dtype", None)
    out_dtype = None if out_dtype is None else dtype_name(out_dtype)
    return _core.call(q, k, v, out, out_dtype, fields, values, torch.get_num_threads())


def attend(tensors: Tensors, values: Values) -> tuple[Tensor, Tensor | None]:
    """The output, and the log-sum-exp if it was asked for."""
    call = call_of(tensors, values)
    plan = call.plan()
    q, out = tensors["q"], tensors.get("out")
    if out is None:
        dtype = getattr(torch, call.output_dtype)
        out = q.new_empty_strided(call.output_shape, call.output_strides, dtype=dtype)
    else:
        # Autograd may have saved the old values, and must learn that they are gone.
        torch.autograd.graph.increment_version(out)
    lse = new_lse(q) if values.get("return_lse") else None
    workspace_bytes = plan.workspace_bytes
    workspace = q.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
    plan.run(call, out.data_ptr(), address(lse), address(workspace), current_stream(q))
    return out, lse


def compact_copy(mask: Tensor) -> Tensor:
    """Contiguous, with one element along each axis that was expanded."""
    sizes = [
        torch.sym_min(size, 1) if stride == 0 else size
        for size, stride in zip(mask.shape, mask.stride(), strict=True)
    ]
    return mask.as_strided(sizes, mask.stride()).clone(memory_format=torch.contiguous_format)


def prepare_mask(mask: Tensor, block_queries: int, block_keys: int) -> tuple[Tensor, Tensor]:
    """A copy of the mask, and its summary."""
    block = (block_queries, block_keys)
    # Zeros, since the core does not write the padding.
    summary = mask.new_zeros(_core.mask_summary_size(describe(mask), block), dtype=torch.int32)
    copy = compact_copy(mask)
    _core.summarize_mask(
        describe(copy), block, describe(summary), torch.get_num_threads(), current_stream(copy)
    )
    return copy, summary


def new_lse(rows: Tensor) -> Tensor:
    return rows.new_empty(tuple(rows.shape)[:3], dtype=torch.float32)


def new_merged(
    outputs: list[Tensor], lses: list[Tensor], out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    return torch.empty_like(outputs[0], dtype=out_dtype), new_lse(outputs[0])


def merge(
    outputs: list[Tensor], lses: list[Tensor], out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    out, lse = new_merged(outputs, lses, out_dtype)
    _core.merge(
        [describe(x) for x in outputs],
        [describe(x) for x in lses],
        describe(out),
        lse.data_ptr(),
        torch.get_num_threads(),
        current_stream(out),
    )
    return out, lse
