"""The tuples of `staged`: how they are made from foveal's quantisers, and attended."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from foveal import _core, quantize
from foveal._attention import attention, explain
from foveal._errors import InvalidArgumentError
from foveal._tensors import check_tensors, dtype_name

# Codes [batch * tokens, heads, dim], scales [batch * blocks, heads], and the offsets into each.
Int8Rows = tuple[Tensor, Tensor, Tensor, Tensor]
# Values [batch, tokens, heads, dim], their scales, and a mean that these stages never have.
Values = tuple[Tensor, Tensor | None, None]

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
QUERY_BLOCK, KEY_BLOCK = 128, 64

# The most that is decoded at once, unless one head needs more.
_DECODED_BYTES = 32 * 2**20


def check_operands(operation: str, **tensors: Tensor) -> None:
    check_tensors(operation, tensors)
    for name, x in tensors.items():
        if x.ndim != 4 or x.dtype not in DTYPES:
            raise InvalidArgumentError(
                f"{operation}: {name} is {list(x.shape)} {dtype_name(x.dtype)}. Pass "
                "[batch, tokens, heads, dim] of bfloat16, float16 or float32."
            )


def overlap(a: Tensor, b: Tensor) -> bool:
    return _core.may_overlap(a, b)


def encode(x: Tensor, block: int, mean: Tensor | None, multiplier: float) -> tuple[Tensor, Tensor]:
    """Contiguous codes in x's shape, and scales [batch, blocks, heads]."""
    codes, scales = quantize.to_int8(
        x.transpose(1, 2),
        block=block,
        mean=mean,
        multiplier=multiplier,
        rule="triton",
        heads_inner=True,
    )
    return codes.transpose(1, 2), scales.transpose(1, 2).contiguous()


def as_rows(codes: Tensor, scales: Tensor) -> Int8Rows:
    items = torch.arange(len(codes) + 1, dtype=torch.int32, device=codes.device)
    return (
        codes.contiguous().flatten(0, 1),
        scales.contiguous().flatten(0, 1),
        items * codes.shape[1],
        items * scales.shape[1],
    )


def attend(
    out: Tensor,
    query: Int8Rows,
    key: Int8Rows,
    value: Values,
    mask: Tensor | None,
    return_lse: bool,
) -> Tensor | None:
    """Fills `out`, and returns the log-sum-exp if it is wanted. Checks all before it writes."""
    check_operands("staged_attention", out=out)
    v = _ValueOperand(value, out)
    q = _Int8Operand("Q", query, QUERY_BLOCK, out, out.shape[1])
    k = _Int8Operand("K", key, KEY_BLOCK, out, v.shape[2])
    result = out.transpose(1, 2)
    like_q, like_k, like_v = (out.new_empty(()).expand(x.shape) for x in (q, k, v))
    explain(like_q, like_k, like_v, mask=mask, out=result)
    if mask is not None:
        check_tensors("staged_attention", {"attn_mask": mask})
        mask = _apart_from(out, mask)

    lse = out.new_empty(result.shape[:3], dtype=torch.float32) if return_lse else None
    for kv_heads, query_heads in _head_groups(like_q, like_k, like_v if v.is_copied else None):
        keys, values = k.decode(kv_heads), v.decode(kv_heads)
        for heads in query_heads:
            per_head = mask is not None and mask.ndim > 2 and mask.shape[-3] > 1
            found = attention(
                q.decode(heads),
                keys,
                values,
                precision="exact",
                scale=math.log(2),  # Q holds the softmax's scale, in units of log2.
                mask=mask[..., heads, :, :] if mask is not None and per_head else mask,
                out=result[:, heads],
                return_lse=return_lse,
            )
            if lse is not None:
                torch.mul(found[1], math.log2(math.e), out=lse[:, heads])
        del keys, values  # Before the next are made.
    return lse


def _head_groups(q: Tensor, k: Tensor, v: Tensor | None) -> Iterator[tuple[slice, list[slice]]]:
    """Runs of K/V heads, each with its query heads in runs. `v` is None if it takes no memory."""
    if q.shape[1] == 0:
        return
    group = q.shape[1] // k.shape[1]
    q_bytes, k_bytes, v_bytes = (0 if x is None else x[:, 0].nbytes for x in (q, k, v))
    kv_step = max(_DECODED_BYTES // max(k_bytes + v_bytes + group * q_bytes, 1), 1)
    query_step = max((_DECODED_BYTES - kv_step * (k_bytes + v_bytes)) // max(q_bytes, 1), 1)
    if kv_step > 1:
        query_step = kv_step * group
    for first in range(0, k.shape[1], kv_step):
        end = min(first + kv_step, k.shape[1])
        starts = range(first * group, end * group, query_step)
        yield slice(first, end), [slice(i, min(i + query_step, end * group)) for i in starts]


def _apart_from(out: Tensor, x: Tensor) -> Tensor:
    """A staged V may be the caller's v, and so in self-attention the q that `out` overwrites."""
    return x.clone() if overlap(out, x) else x


def _misfit(name: str, parts: object, out: Tensor) -> InvalidArgumentError:
    found: object = type(parts).__name__
    if isinstance(parts, (tuple, list)):
        found = [list(x.shape) if isinstance(x, Tensor) else x for x in parts]
    return InvalidArgumentError(
        f"staged_attention: {name} is {found}, which is no staged {name} for an out of "
        f"{list(out.shape)} on {out.device}. Pass what staged_quantize_{name.lower()} returned, "
        "for the same batch and device. Q needs out's tokens, and K needs V's."
    )


class _Int8Operand:
    """The offsets stay unread, since that would wait for the device: all items are equally long."""

    def __init__(self, name: str, rows: Int8Rows, block: int, out: Tensor, tokens: int) -> None:
        if not isinstance(rows, (tuple, list)) or len(rows) != 4:
            raise _misfit(name, rows, out)
        check_tensors("staged_attention", {f"{name}[{i}]": x for i, x in enumerate(rows)})
        codes, scales, offsets, _ = rows
        if codes.ndim != 3:
            raise _misfit(name, rows, out)
        batch, blocks = len(out), -(-tokens // block)
        if (
            (codes.dtype, scales.dtype) != (torch.int8, torch.float32)
            or (codes.device, scales.device) != (out.device, out.device)
            or (len(codes), offsets.shape) != (batch * tokens, (batch + 1,))
            or scales.shape != (batch * blocks, codes.shape[1])
        ):
            raise _misfit(name, rows, out)
        self._codes = _apart_from(out, codes).unflatten(0, (batch, tokens)).transpose(1, 2)
        self._scales = _apart_from(out, scales).unflatten(0, (batch, blocks)).transpose(1, 2)
        self._block, self._dtype = block, out.dtype
        self.shape = self._codes.shape

    def decode(self, heads: slice) -> Tensor:
        codes, scales = self._codes[:, heads], self._scales[:, heads]
        return quantize.from_int8(codes, scales, block=self._block, dtype=self._dtype)


class _ValueOperand:
    """Decodes to out's type, which undoes `fp16_v` without error if that was v's."""

    def __init__(self, parts: Values, out: Tensor) -> None:
        if not isinstance(parts, (tuple, list)) or len(parts) != 3 or parts[2] is not None:
            raise _misfit("V", parts, out)
        values, scales, _ = parts
        check_operands("staged_attention", V=values)
        if values.device != out.device:
            raise _misfit("V", parts, out)
        self._values, self._scales = _apart_from(out, values).transpose(1, 2), None
        self._dtype, self.shape = out.dtype, self._values.shape
        self.is_copied = scales is not None or values.dtype != out.dtype
        if scales is None:
            return
        check_operands("staged_attention", v_scale=scales)
        sizes = zip(scales.shape, values.shape, strict=True)
        if scales.device != out.device or any(size not in (1, full) for size, full in sizes):
            raise _misfit("V", parts, out)
        self._scales = _apart_from(out, scales).expand(values.shape).transpose(1, 2)

    def decode(self, heads: slice) -> Tensor:
        values = self._values[:, heads]
        if self._scales is None:
            return values.to(self._dtype)
        decoded = values.new_empty(values.shape, dtype=self._dtype)
        return torch.mul(values, self._scales[:, heads], out=decoded)
