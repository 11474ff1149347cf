"""Caches that hold given keys and values exactly. Every slot that is not in use is NaN."""

import math

import torch

from support.accuracy import assert_accurate
from support.features import integers, offsets

LAYOUTS = ("slots", "starts", "indexed", "pages16", "pages64", "pages256")
# The type of the codes, and how many groups a token has. 0 is for no coefficients.
CODES = {
    "wide": (None, 0),
    "e4m3": (torch.float8_e4m3fn, 1),
    "e5m2-bare": (torch.float8_e5m2, 0),
    "int8": (torch.int8, 1),
    "int8x2": (torch.int8, 2),
    "int4x4": (torch.int32, 4),
    "int4": (torch.int32, 1),
}


def pack_int4(codes):
    words = (codes.long().unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1)
    return words.where(words < 2**31, words - 2**32).int()


def encode(x, kind, seed=0):
    """Numbers near x that its type holds exactly, then their codes and coefficients."""
    dtype, groups = CODES[kind]
    if dtype is None:
        return x, x, None
    if groups == 0:
        return x.to(dtype).to(x.dtype), x.to(dtype), None
    generator = torch.Generator().manual_seed(seed)
    size = (*x.shape[:3], groups, 1)
    scale = 2.0 ** torch.randint(-1, 2, size, generator=generator) / (
        4 if dtype == torch.int32 else 32
    )
    grouped = x.float().unflatten(-1, (groups, -1))
    if dtype.is_floating_point:
        shift, codes = torch.zeros(size), (grouped / scale).clamp(-448, 448).to(dtype).float()
    else:
        low, high = (0, 15) if dtype == torch.int32 else (-128, 127)
        shift = scale * (torch.randint(-3, 4, size, generator=generator) - (low + high + 1) // 2)
        codes = ((grouped - shift) / scale).round().clamp(low, high)
    numbers, codes = (codes * scale + shift).flatten(-2), codes.flatten(-2)
    assert torch.equal(numbers.to(x.dtype).float(), numbers)
    stored = pack_int4(codes) if dtype == torch.int32 else codes.to(dtype)
    return (
        numbers.to(x.dtype),
        stored,
        torch.cat([scale, shift], -1).flatten(-2).to(torch.float16 if seed % 2 else torch.bfloat16),
    )


def _spoiled(like, items, tokens):
    shape = (items, like.shape[1], tokens, like.shape[3])
    return torch.full(shape, math.nan if like.is_floating_point() else -1).to(like.dtype)


def lay_out(tensors, lengths, layout):
    """Stores each [sequences, heads, keys, any] tensor, or None. Also returns the options."""
    count, keys = len(lengths), tensors[0].shape[2]
    page = int(layout.removeprefix("pages")) if layout.startswith("pages") else None
    starts = (
        [0] * count
        if layout in ("slots", "indexed", "pages16")
        else [37 * i % 150 for i in range(1, count + 1)]
    )
    indexed = layout in ("indexed", "pages64")
    rows = list(range(count + 1, 1, -1)) if indexed else list(range(count))
    room = -(-(keys + max(starts)) // (page or 1)) * (page or 1)
    options = {"key_lengths": torch.tensor(lengths, dtype=torch.int32)}
    if any(starts):
        options["key_starts"] = torch.tensor(starts)
    if indexed:
        options["cache_index"] = torch.tensor(rows, dtype=torch.int32)

    def in_rows(x):
        stored = _spoiled(x, max(rows) + 1, room)
        for i, (row, start, length) in enumerate(zip(rows, starts, lengths, strict=True)):
            stored[row, :, start : start + length] = x[i, :, :length]
        return stored

    stored = [x if x is None else in_rows(x) for x in tensors]
    if page is None:
        return stored, options
    order = torch.randperm(
        (max(rows) + 1) * room // page, generator=torch.Generator().manual_seed(0)
    )
    table = order.argsort().view(-1, room // page).to(torch.int64 if indexed else torch.int32)
    for row, start, length in zip(rows, starts, lengths, strict=True):
        table[row, -(-(start + length) // page) :] = -7
        table[row, : start // page] = 2**31 - 1

    def in_pages(x):
        """With heads inside tokens, as serving engines have them."""
        pages = x.view(torch.uint8).transpose(1, 2).unflatten(1, (-1, page)).flatten(0, 1)
        return pages[order].view(x.dtype).transpose(1, 2)

    return [x if x is None else in_pages(x) for x in stored], options | {"page_table": table}


def cache_of(k, v, lengths, layout, codes, device):
    """The plain k and v that the cache stands for, its own, and the options that go with those."""
    kinds = (codes, codes) if isinstance(codes, str) else codes
    (k, k_codes, k_terms), (v, v_codes, v_terms) = map(encode, (k.cpu(), v.cpu()), kinds, (0, 1))
    (*stored, k_terms, v_terms), options = lay_out(
        [k_codes, v_codes, k_terms, v_terms], lengths, layout
    )
    options |= {"k_coefficients": k_terms, "v_coefficients": v_terms}
    options = {name: x.to(device) for name, x in options.items() if x is not None}
    return [k.to(device), v.to(device)], [x.to(device) for x in stored], options


def check_cached(kernel, q, k, v, lengths, layout, codes="wide", **options):
    """The error promise holds, against plain attention on the same numbers."""
    plain, stored, where = cache_of(k, v, lengths, layout, codes, q.device)
    out, lse = kernel(q, *stored, return_lse=True, **where, **options)
    assert_accurate(
        out, lse, q, *plain, kernel.precision, key_lengths=where["key_lengths"], **options
    )


def check_packed(kernel, q, k, v, counts, lengths, layout, codes="wide", **options):
    """The same, where sequence i has only its first counts[i] queries, and they are packed."""
    (k, v), stored, where = cache_of(
        k, v, lengths, layout.replace("pool", "starts"), codes, q.device
    )
    if layout == "pool":  # One row, in which the sequences lie anywhere.
        where["key_starts"] += torch.arange(len(k), device=q.device) * stored[0].shape[2]
        stored = [_joined(x) for x in stored]
        where = {name: _joined(x) if x.ndim == 4 else x for name, x in where.items()}
    packed = torch.cat([q[i, :, :count] for i, count in enumerate(counts)], dim=1)[None]
    ends = offsets(q.device, counts)
    out, lse = kernel(packed, *stored, cu_seqlens=ends, return_lse=True, **where, **options)
    key_ends = offsets(q.device, [k.shape[2]] * len(k))
    assert_accurate(
        out,
        lse,
        packed,
        _joined(k),
        _joined(v),
        kernel.precision,
        cu_seqlens=(ends, key_ends),
        key_lengths=integers(q.device, lengths),
        **options,
    )


def _joined(x):
    return x.transpose(0, 1).flatten(1, 2)[None]
