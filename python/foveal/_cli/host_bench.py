"""`foveal bench --host`: the host's time for a small call, beside SDPA's and `compat`'s."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import statistics
from collections.abc import Iterator

import torch

import foveal
from foveal import _meters
from foveal._cli import output, quantizer_bench, shapes
from foveal._cli.arguments import CommandError
from foveal._kernel_choice import forced_kernel
from foveal._meters import Run
from foveal.compat import flash_attn
from foveal.compat.xformers.ops import fmha

_DEFAULT_SHAPES = {"cuda": ["2,4/2,1x64,64"], "cpu": ["2,4/2,1x16,16"]}
_ROUNDS = 41
_CALLS = 20


@dataclasses.dataclass(frozen=True)
class _Result:
    shape: str
    call: str
    native_us: float
    other_us: float


def _sdpa_pairs(k: torch.Tensor) -> Iterator[tuple[str, Run, Run]]:
    x = k.transpose(1, 2)
    sdpa = functools.partial(torch.nn.functional.scaled_dot_product_attention, x, x, x)
    yield "SDPA, beside exact", lambda: foveal.attention(x, x, x), sdpa
    try:
        kernel = forced_kernel(x, x, x, {"precision": "fast"})
    except foveal.UnsupportedError:
        return
    yield (
        "SDPA, beside fast, forced",
        lambda: foveal.attention(x, x, x, precision="fast", kernel=kernel),
        sdpa,
    )


def _flash_attn_pairs(q: torch.Tensor, k: torch.Tensor) -> Iterator[tuple[str, Run, Run]]:
    """The native calls get their views ready made. k serves as v too."""
    (batch, queries, _, dim), (_, keys, kv_heads, _) = q.shape, k.shape
    by_q, by_k = q.transpose(1, 2), k.transpose(1, 2)
    yield (
        "flash_attn_func",
        lambda: foveal.attention(by_q, by_k, by_k, causal="bottom_right"),
        lambda: flash_attn.flash_attn_func(q, k, k, causal=True),
    )
    leaf, by_leaf = q.detach().requires_grad_(), by_q.detach().requires_grad_()
    yield (
        "flash_attn_func, under autograd",
        lambda: foveal.attention(by_leaf, by_k, by_k),
        lambda: flash_attn.flash_attn_func(leaf, k, k),
    )
    starts = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    offsets = (starts * queries, starts * keys)
    rows_q, rows_k = q.flatten(0, 1), k.flatten(0, 1)
    packed_q, packed_k = (x[None].transpose(1, 2) for x in (rows_q, rows_k))
    yield (
        "flash_attn_varlen_func",
        lambda: foveal.attention(packed_q, packed_k, packed_k, cu_seqlens=offsets),
        lambda: flash_attn.flash_attn_varlen_func(rows_q, rows_k, rows_k, *offsets, queries, keys),
    )
    lengths = starts.new_full((batch,), max(0, keys - queries))
    yield (
        "flash_attn_with_kvcache",
        lambda: foveal.attention(by_q, by_k, by_k, key_lengths=lengths),
        lambda: flash_attn.flash_attn_with_kvcache(q, k, k, cache_seqlens=lengths),
    )
    new = q[:, :, :kv_heads]
    by_new, caches = new.transpose(1, 2), (k.clone(), k.clone())
    room = queries * (_ROUNDS * _CALLS + 1)
    cache = foveal.KVCache(batch, room, kv_heads, dim, dtype=q.dtype, device=q.device)
    yield (
        "flash_attn_with_kvcache, appending",
        lambda: cache.attend(by_q, by_new, by_new, window=(keys, 0)),
        lambda: flash_attn.flash_attn_with_kvcache(q, *caches, new, new, cache_seqlens=lengths),
    )


def _xformers_pairs(q: torch.Tensor, k: torch.Tensor) -> Iterator[tuple[str, Run, Run]]:
    (batch, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
    attend = fmha.memory_efficient_attention
    one_q, one_k = q[:, :, 0], k[:, :, 0]
    by_one_q, by_one_k = one_q[:, None], one_k[:, None]
    yield (
        "xFormers, BMK",
        lambda: foveal.attention(by_one_q, by_one_k, by_one_k),
        lambda: attend(one_q, one_k, one_k),
    )
    few, causal = q[:, :, :kv_heads], fmha.LowerTriangularMask()
    by_few, by_k = few.transpose(1, 2), k.transpose(1, 2)
    yield (
        "xFormers, causal",
        lambda: foveal.attention(by_few, by_k, by_k, causal="top_left"),
        lambda: attend(few, k, k, causal),
    )
    bias = fmha.attn_bias.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(
        [queries] * batch, keys, [keys] * batch, device=q.device
    )
    offsets, lengths = (bias.q_seqinfo.seqstart, bias.k_seqinfo.seqstart), bias.k_seqinfo.seqlen
    rows_q, rows_k = (x.flatten(0, 1)[None] for x in (q, k))
    packed_q, packed_k = rows_q.transpose(1, 2), rows_k.transpose(1, 2)
    grouped_q = rows_q.unflatten(2, (kv_heads, -1))
    grouped_k = rows_k[:, :, :, None].expand(-1, -1, -1, heads // kv_heads, -1)
    yield (
        "xFormers, BMGHK with padded keys",
        lambda: foveal.attention(
            packed_q,
            packed_k,
            packed_k,
            cu_seqlens=offsets,
            key_lengths=lengths,
            causal="bottom_right",
        ),
        lambda: attend(grouped_q, grouped_k, grouped_k, bias),
    )


def _measure(shape: shapes.Shape, device: str, dtype: torch.dtype) -> Iterator[_Result]:
    if shape.causal or shape.feature:
        raise CommandError(f"--host takes plain shapes, and {shape.name} is not one.")
    q, k, _ = quantizer_bench.tokens_first_inputs(shape, device, dtype)
    for name, *runs in (*_sdpa_pairs(k), *_flash_attn_pairs(q, k), *_xformers_pairs(q, k)):
        for run in runs:
            run()
        rounds = [[_meters.host_us(run, device, _CALLS) for run in runs] for _ in range(_ROUNDS)]
        yield _Result(shape.name, name, *map(statistics.median, zip(*rounds, strict=True)))


def run(options: argparse.Namespace, device: str) -> None:
    results = quantizer_bench.measure_and_report(_measure, options, device, _DEFAULT_SHAPES)
    if output.replaces_text(options.json):
        return
    output.print_table(
        ["Shape", "Call"],
        ["Native µs", "Other µs", "More"],
        (
            [
                x.shape,
                x.call,
                *[f"{us:.1f}" for us in (x.native_us, x.other_us, x.other_us - x.native_us)],
            ]
            for x in results
        ),
    )
