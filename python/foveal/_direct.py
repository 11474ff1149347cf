"""Runs the core on tensors that have memory, and allocates its results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from foveal import _core
from foveal._options import OPERANDS, Tensors, Values
from foveal._quantized import Quantized
from foveal._tensors import address, current_stream

_BACKWARD_ONLY = ("lse", "score_amax", "weight_scale", "score_scale")


def call_of(
    tensors: Tensors, values: Values, staged: Mapping[str, Quantized] | None = None
) -> _core.Call:
    """`staged` has those of q, k and v that are not among the tensors."""
    if not staged:
        return _core.call(tensors, values, torch.get_num_threads())
    facts = {name: x._facts() for name, x in staged.items()}
    call = _core.call(tensors | facts, values, torch.get_num_threads())
    for name, x in staged.items():
        _core.substitute_staged(call, name, x.layout, x._words, x._mask is not None)
    return call


def attend(
    tensors: Tensors,
    values: Values,
    staged: Mapping[str, Quantized] | None = None,
    peaks: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The output, and the log-sum-exp if it was asked for. `peaks` goes with `with_peaks`."""
    if "k" not in tensors:
        tensors = unpacked(tensors, values)
    call = call_of(tensors, values, staged)
    plan = call.plan()
    q = staged["q"]._words if staged and "q" in staged else tensors["q"]
    out = tensors.get("out")
    if out is None:
        shape, strides, dtype = call.output_layout
        if dtype is None:  # A keyword would take as long again.
            out = q.new_empty_strided(shape, strides)
        else:
            out = q.new_empty_strided(shape, strides, dtype=getattr(torch, dtype))
    else:
        # Autograd may have saved the old values, and must learn that they are gone.
        torch.autograd.graph.increment_version(out)
    lse = q.new_empty(call.lse_shape, dtype=torch.float32) if values.get("return_lse") else None
    workspace_bytes = plan.workspace_bytes
    workspace = q.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
    plan.run(
        call, out.data_ptr(), address(lse), address(peaks), address(workspace), current_stream(q)
    )
    return out, lse


def unpacked(tensors: Tensors, values: Values, prefix: str = "") -> Tensors:
    """With views of q, k and v, or of their gradients, in place of a packed tensor."""
    tensors = tensors.copy()
    for name in ("kv", "qkv"):
        if prefix + name in tensors:
            parts = tensors.pop(prefix + name).unbind(-3 if "axes" in values else 0)
            tensors.update({prefix + letter: x for letter, x in zip(name, parts, strict=True)})
    return tensors


def new_gradients(tensors: Tensors, values: Values, wanted: Sequence[str]) -> list[Tensor]:
    """For each wanted name, the caller's `grad_<name>` or a new tensor."""
    given = [tensors[f"grad_{name}"] for name in wanted if f"grad_{name}" in tensors]
    dtype = given[0].dtype if given else values.get("gradient_dtype")
    gradients = []
    for name in wanted:
        x = tensors[name]
        if f"grad_{name}" in tensors:
            gradients.append(tensors[f"grad_{name}"])
        elif name in OPERANDS:
            default = torch.bfloat16 if x.dtype.itemsize == 1 else x.dtype
            gradients.append(torch.empty_like(x, dtype=dtype or default))
        else:
            gradients.append(x.new_empty(x.shape, dtype=torch.float32))
    return gradients


def backward(tensors: Tensors, values: Values, wanted: Sequence[str]) -> list[Tensor]:
    """`tensors` has the forward call's inputs, `output`, `lse`, `grad_out` and maybe `grad_lse`."""
    gradients = new_gradients(tensors, values, wanted)
    ready = _readable(tensors, lambda x: x.clone(memory_format=torch.contiguous_format))
    call = _backward_call_of(ready, values, dict(zip(wanted, gradients, strict=True)))
    plan, out = call.plan(), tensors["output"]
    for name in wanted:
        if f"grad_{name}" in tensors:
            torch.autograd.graph.increment_version(tensors[f"grad_{name}"])
    workspace_bytes = plan.workspace_bytes
    workspace = out.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
    plan.run(call, address(workspace), current_stream(out))
    return gradients


def explain_backward(tensors: Tensors, values: Values, wanted: Sequence[str]) -> _core.Explanation:
    gradients = dict(zip(wanted, new_gradients(tensors, values, wanted), strict=True))
    ready = _readable(tensors, lambda x: x.new_empty(x.shape))
    return _backward_call_of(ready, values, gradients).explain()


def _readable(tensors: Tensors, make_dense: Callable[[Tensor], Tensor]) -> Tensors:
    """Autograd hands over any strides. The core needs dense statistics, and a GPU aligned rows."""
    tensors = tensors.copy()
    for name in ("lse", "grad_lse"):
        if name in tensors and (tensors[name].is_neg() or not tensors[name].is_contiguous()):
            tensors[name] = make_dense(tensors[name])
    grad_out = tensors["grad_out"]
    if grad_out.is_neg() or (grad_out.is_cuda and not _has_aligned_rows(grad_out)):
        tensors["grad_out"] = make_dense(grad_out)
    return tensors


def _has_aligned_rows(x: Tensor) -> bool:
    if x.data_ptr() % 16 != 0:
        return False
    return x.is_contiguous() or (
        x.stride(-1) == 1
        and all(
            size == 1 or (stride > 0 and stride * x.itemsize % 16 == 0)
            for size, stride in zip(x.shape[:-1], x.stride(), strict=False)
        )
    )


def _backward_call_of(tensors: Tensors, values: Values, gradients: Tensors) -> _core.BackwardCall:
    """The call holds only addresses, so the tensors must outlive it."""
    tensors = tensors | {f"grad_{name}": x for name, x in gradients.items()}
    tensors = unpacked(unpacked(tensors, values), values, "grad_")
    tensors["out"] = tensors.pop("output")
    own = [name for name in tensors if name in _BACKWARD_ONLY or name.startswith("grad_")]
    fields = {name: tensors.pop(name) for name in own}
    values = values | {"return_lse": True}
    values.pop("gradient_dtype", None)
    kernel = values.pop("backward_kernel", None)
    if values.get("deterministic") is None:
        values["deterministic"] = torch.are_deterministic_algorithms_enabled()
    return _core.backward_call(call_of(tensors, values), fields, kernel)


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
    summary = mask.new_zeros(_core.mask_summary_size(mask, block), dtype=torch.int32)
    copy = compact_copy(mask)
    _core.summarize_mask(copy, block, summary, torch.get_num_threads(), current_stream(copy))
    return copy, summary


def new_lse(rows: Tensor) -> Tensor:
    return rows.new_empty(tuple(rows.shape)[:3], dtype=torch.float32)


def new_merged(
    outputs: list[Tensor], lses: list[Tensor], out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    return torch.empty_like(outputs[0], dtype=out_dtype), new_lse(outputs[0])


def merge(
    outputs: list[Tensor],
    lses: list[Tensor],
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    out, lse = new_merged(outputs, lses, out_dtype) if out is None else (out, new_lse(out))
    _core.merge(
        outputs,
        lses,
        out,
        lse.data_ptr(),
        torch.get_num_threads(),
        current_stream(out),
    )
    return out, lse


def new_merge_gradients(
    outputs: list[Tensor], lses: list[Tensor], grad_out: Tensor, grad_lse: Tensor
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (*outputs, *lses)]


def merge_backward(
    outputs: list[Tensor], lses: list[Tensor], grad_out: Tensor, grad_lse: Tensor
) -> list[Tensor]:
    """The gradients of the outputs, then of the lses."""
    gradients = new_merge_gradients(outputs, lses, grad_out, grad_lse)
    grad_out, grad_lse = grad_out.resolve_neg(), grad_lse.resolve_neg()
    _core.merge_backward(
        outputs,
        lses,
        grad_out,
        grad_lse,
        [x.data_ptr() for x in gradients],
        torch.get_num_threads(),
        current_stream(grad_out),
    )
    return gradients
