"""Show which kernel runs each kind of call on each device, with none of them at hand."""

from __future__ import annotations

import argparse
import dataclasses
import functools

from foveal import _core
from foveal._cli import arguments, described, output

_HEADS, _KEYS = 16, 16384


@dataclasses.dataclass(frozen=True)
class _Kind:
    precision: str = "exact"
    dtype: str = "bfloat16"
    dim: int = 128
    queries: int = _KEYS
    backward: bool = False


_KINDS = {
    "exact": _Kind(),
    "balanced": _Kind("balanced"),
    "fast": _Kind("fast"),
    "One query": _Kind(queries=1),
    "Backward": _Kind(backward=True),
    "float32": _Kind(dtype="float32"),
    "Head dim 256, fast": _Kind("fast", dim=256),
    "Head dim 512": _Kind(dim=512),
}


def _kernel(kind: _Kind, device: _core.DeviceInfo) -> str:
    tensor = functools.partial(described.tensor, device="cuda" if device.sm else "cpu")
    q, k = (tensor(kind.dtype, 1, _HEADS, tokens, kind.dim) for tokens in (kind.queries, _KEYS))
    options = {"precision": kind.precision, "return_lse": kind.backward}
    forward = _core.call({"q": q, "k": k, "v": k, "out": q}, options, 1)
    call: _core.Call | _core.BackwardCall = forward
    if kind.backward:
        lse = tensor("float32", 1, _HEADS, kind.queries)
        tensors = {"lse": lse, "grad_out": q, "grad_q": q, "grad_k": k, "grad_v": k}
        call = _core.backward_call(forward, tensors, None)
    chosen = call.explain_on(device).chosen
    return chosen.kernel if chosen else "none"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_json_argument(parser)


def run(options: argparse.Namespace) -> None:
    devices = {f"sm_{sm}": _core.described_gpu(sm) for sm in _core.architectures()}
    devices |= {cpu.isa: cpu for cpu in _core.described_cpus()}
    table = {
        name: {column: _kernel(kind, device) for column, kind in _KINDS.items()}
        for name, device in devices.items()
    }
    output.write_json(options.json, table)
    if output.replaces_text(options.json):
        return
    print("| Device | Such as |", " | ".join(_KINDS), "|")
    print("|---" * (2 + len(_KINDS)) + "|")
    for name, row in table.items():
        print(f"| {name} | {devices[name].name} |", " | ".join(row.values()), "|")
