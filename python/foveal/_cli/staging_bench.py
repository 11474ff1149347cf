"""`foveal bench --staging`: the time and memory of `fast` with operands quantised beforehand."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import foveal
from foveal import _meters, quantize
from foveal._cli import output, quantizer_bench, shapes
from foveal._cli.arguments import CommandError


@dataclasses.dataclass(frozen=True)
class _Result:
    shape: str
    call: str
    burst_ms: float
    peak_memory_over_q: float


def _measure(shape: shapes.Shape, device: str, dtype: torch.dtype) -> Iterator[_Result]:
    if shape.causal or shape.feature or shape.dim != shape.value_dim:
        raise CommandError(f"--staging takes plain shapes, and {shape.name} is not one.")
    q, k, v = (x.transpose(1, 2) for x in quantizer_bench.tokens_first_inputs(shape, device, dtype))
    key, value, half = quantize.key(k), quantize.value(v), shape.keys // 2
    prefix = quantize.prefix(k[:, :, :half], v[:, :, :half])

    # The first two make their inputs, by copying, so that those count.
    def plain() -> Tensor:
        query = q.clone()
        return foveal.attention(query, k.clone(), v.clone(), precision="fast", out=query)

    def staged() -> Tensor:
        value, key, query = quantize.value(v.clone()), quantize.key(k.clone()), q.clone()
        return foveal.attention(quantize.query(query), key, value, out=query)

    calls: dict[str, Callable[[], Tensor]] = {
        "plain, making inputs": plain,
        "staged, making inputs": staged,
        "plain": lambda: foveal.attention(q, k, v, precision="fast"),
        "K and V cached": lambda: foveal.attention(q, key, value),
        "half as a prefix": lambda: foveal.attention_with_prefix(
            q, prefix, k[:, :, half:], v[:, :, half:]
        ),
    }
    for name, call in calls.items():
        call()
        peak = _meters.peak_extra_bytes(call, device) / q.nbytes
        yield _Result(shape.name, name, _meters.burst_ms(call, device), peak)


def run(options: argparse.Namespace, device: str) -> None:
    results = quantizer_bench.measure_and_report(_measure, options, device)
    if not output.replaces_text(options.json):
        output.print_table(
            ["Shape", "Call"],
            ["ms", "Memory / q"],
            (
                [x.shape, x.call, f"{x.burst_ms:.3f}", f"{x.peak_memory_over_q:.2f}"]
                for x in results
            ),
        )
