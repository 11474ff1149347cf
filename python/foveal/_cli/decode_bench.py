"""`foveal bench --decode`: the bytes of cache that attention reads in a second."""

from __future__ import annotations

import argparse
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import foveal
from foveal import _cache_calls, _meters, _yardstick
from foveal._cli import output, quantizer_bench, shapes
from foveal._cli.arguments import CommandError

_DEFAULT_SHAPES = {
    "cuda": ["decode-batch", "decode-long", "decode-short"],
    "cpu": ["decode-cpu", "decode-short"],
}
_CACHES: dict[str, dict[str, Any]] = {
    "slots": {},
    "pages of 16": {"page_size": 16},
    "pages of 256": {"page_size": 256},
    "fp8": {"storage": "fp8"},
    "int8": {"storage": "int8"},
    "int4": {"storage": "int4"},
    "fp8, pages of 16": {"storage": "fp8", "page_size": 16},
}


@dataclasses.dataclass(frozen=True)
class _Result:
    shape: str
    cache: str
    burst_ms: float
    terabytes_per_second: float
    error_percent: float


def _filled(k: Tensor, v: Tensor, **options: Any) -> tuple[dict[str, Any], int]:
    """The arguments by which attention reads such a cache, and its bytes. Pages are shuffled."""
    batch, heads, keys, dim = k.shape
    cache = foveal.KVCache(
        batch, keys, heads, dim, value_dim=v.shape[3], dtype=k.dtype, device=k.device, **options
    )
    cache.append(k, v)
    arguments: dict[str, Any] = _cache_calls.operands(cache._state())
    if (table := arguments.pop("page_table")) is not None:
        order = torch.randperm(table.numel(), device=k.device)
        arguments = {
            name: x.view(torch.uint8)[order].view(x.dtype)
            for name, x in arguments.items()
            if x is not None
        }
        arguments["page_table"] = order.argsort()[table].int()
    return arguments | {"key_lengths": cache.lengths}, cache.nbytes


def _mixed_lengths(batch: int, keys: int, device: str) -> Tensor:
    """Spread evenly in their logarithm, from all keys down to a 64th, and shuffled."""
    lengths = (keys * torch.logspace(0, -6, batch, base=2)).ceil().int()
    order = torch.randperm(batch - 1, generator=torch.Generator().manual_seed(0))
    return torch.cat([lengths[:1], lengths[1:][order]]).to(device)


def _measure(shape: shapes.Shape, device: str, dtype: torch.dtype) -> Iterator[_Result]:
    if shape.causal or shape.feature:
        raise CommandError(f"--decode takes plain shapes, and {shape.name} is not one.")
    q, k, v = (x.transpose(1, 2) for x in quantizer_bench.tokens_first_inputs(shape, device, dtype))
    # Of the first sequence's first group of heads.
    expected, _ = _yardstick.reference(q[:1, : shape.group], k[:1, :1], v[:1, :1])

    def timed(name: str, size: float, function: Any, **arguments: Any) -> _Result:
        call = functools.partial(function, q, **arguments)
        error = _yardstick.error_percent(call()[:1, : shape.group], expected)
        ms = _meters.burst_ms(call, device)
        return _Result(shape.name, name, ms, size / ms / 1e9, error)

    size = k.nbytes + v.nbytes
    sdpa = torch.nn.functional.scaled_dot_product_attention
    yield timed("tensors, by SDPA", size, sdpa, key=k, value=v, enable_gqa=True)
    yield timed("tensors", size, foveal.attention, k=k, v=v)
    for name, options in _CACHES.items():
        arguments, size = _filled(k, v, **options)
        yield timed(name, size, foveal.attention, **arguments)
        del arguments
    if shape.batch > 1:
        lengths = _mixed_lengths(shape.batch, shape.keys, device)
        size = (k.nbytes + v.nbytes) * int(lengths.sum()) // (shape.batch * shape.keys)
        yield timed("tensors, mixed lengths", size, foveal.attention, k=k, v=v, key_lengths=lengths)


def run(options: argparse.Namespace, device: str) -> None:
    results = quantizer_bench.measure_and_report(_measure, options, device, _DEFAULT_SHAPES)
    if output.replaces_text(options.json):
        return
    unit, factor = quantizer_bench.BANDWIDTH_UNITS[device]
    output.print_table(
        ["Shape", "Cache"],
        ["ms", unit, "Error %"],
        (
            [
                x.shape,
                x.cache,
                f"{x.burst_ms:.4f}",
                f"{factor * x.terabytes_per_second:.2f}",
                f"{x.error_percent:.2f}",
            ]
            for x in results
        ),
    )
