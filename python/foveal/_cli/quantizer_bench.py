"""`foveal bench --quantizers`: SageAttention's four quantisers, as foveal runs them."""

from __future__ import annotations

import argparse
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

import foveal
from foveal import _meters
from foveal._cli import output, shapes
from foveal._cli.arguments import CommandError
from foveal._cli.info import describe_device
from foveal.compat.sageattention import quant

# With the factor from TB/s.
BANDWIDTH_UNITS = {"cuda": ("TB/s", 1), "cpu": ("GB/s", 1000)}
_DEFAULT_SHAPES = {"cuda": ["wan"], "cpu": ["dit"]}


@dataclasses.dataclass(frozen=True)
class _Timing:
    shape: str
    quantizer: str
    burst_ms: float
    terabytes_per_second: float


def tokens_first_inputs(shape: shapes.Shape, device: str, dtype: torch.dtype) -> list[torch.Tensor]:
    normal = functools.partial(torch.randn, device=device, dtype=dtype)
    try:
        q = normal(shape.batch, shape.queries, shape.heads, shape.dim)
        k = normal(shape.batch, shape.keys, shape.kv_heads, shape.dim)
        v = normal(shape.batch, shape.keys, shape.kv_heads, shape.value_dim)
    except RuntimeError as error:  # What PyTorch raises for any size that it cannot allocate.
        reason = output.first_line(error)
        raise CommandError(f"the inputs of {shape.name} do not fit: {reason}") from error
    return [q, k, v]


def _measure(shape: shapes.Shape, device: str, dtype: torch.dtype) -> Iterator[_Timing]:
    q, k, v = tokens_first_inputs(shape, device, dtype)
    km = k.mean(1, keepdim=True)
    int8_bytes = (q.numel() + k.numel()) * (dtype.itemsize + 1)
    calls: dict[str, tuple[tuple[torch.Tensor, ...], int]] = {
        "per_block_int8": ((q, k, km), int8_bytes),
        "per_warp_int8": ((q, k, km), int8_bytes),
        "sub_mean": ((v,), v.numel() * (dtype.itemsize + 2)),
        "per_channel_fp8": ((v,), v.numel() * (dtype.itemsize + 1)),
    }
    for name, (tensors, moved_bytes) in calls.items():
        call = functools.partial(getattr(quant, name), *tensors, tensor_layout="NHD")
        call()
        ms = _meters.burst_ms(call, device)
        yield _Timing(shape.name, name, ms, moved_bytes / ms / 1e9)


def measure_and_report(
    measure: Callable[[shapes.Shape, str, torch.dtype], Iterator[Any]],
    options: argparse.Namespace,
    device: str,
    default_shapes: Mapping[str, list[str]] = _DEFAULT_SHAPES,
) -> list[Any]:
    """Runs every shape, and writes the JSON or a title. The results are dataclasses."""
    chosen = options.shapes or [shapes.parse(name) for name in default_shapes[device]]
    dtype = getattr(torch, options.dtype)
    results = [timing for shape in chosen for timing in measure(shape, device, dtype)]
    report(results, options, device)
    return results


def report(results: list[Any], options: argparse.Namespace, device: str) -> None:
    fields = {
        "foveal": foveal.__version__,
        "torch": str(torch.__version__),
        "device": describe_device(device),
        "dtype": options.dtype,
        "results": [dataclasses.asdict(result) for result in results],
    }
    output.write_json(options.json, fields)
    if not output.replaces_text(options.json):
        print(f"{describe_device(device)}, {options.dtype}, PyTorch {torch.__version__}")


def run(options: argparse.Namespace, device: str) -> None:
    results = measure_and_report(_measure, options, device)
    if output.replaces_text(options.json):
        return
    unit, factor = BANDWIDTH_UNITS[device]
    output.print_table(
        ["Shape", "Quantiser"],
        ["ms", unit],
        (
            [x.shape, x.quantizer, f"{x.burst_ms:.3f}", f"{factor * x.terabytes_per_second:.2f}"]
            for x in results
        ),
    )
