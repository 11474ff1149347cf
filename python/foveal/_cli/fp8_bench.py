"""`foveal bench --fp8`: the FP8 operations, each beside what it replaces."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import foveal
from foveal import _meters, fp8
from foveal._cli import output, quantizer_bench, shapes
from foveal._cli.arguments import CommandError

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


class _Sizes(NamedTuple):
    tokens: int
    columns: int  # Of the casts' matrix, and each side of the GEMM.
    features: int  # Of the MLP, whose hidden layer is four times as wide.


_SIZES = {"cuda": _Sizes(16384, 8192, 4096), "cpu": _Sizes(2048, 1024, 512)}
_DEFAULT_SHAPES = {"cuda": "long", "cpu": "dit"}


class _Case(NamedTuple):
    operation: str
    ours: _meters.Run
    work: float
    unit: str  # "B" or "FLOP"
    peer: str
    theirs: _meters.Run


@dataclasses.dataclass(frozen=True)
class _Result:
    operation: str
    burst_ms: float
    per_second: float
    unit: str
    peer: str
    peer_ms: float | None  # None if it cannot run here.


def _gradients(y: Tensor, leaves: list[Tensor], gradient: Tensor) -> _meters.Run:
    return partial(torch.autograd.grad, y, leaves, gradient, retain_graph=True)


def _casts(sizes: _Sizes, device: str, dtype: torch.dtype) -> Iterator[_Case]:
    x, gradient = torch.randn(2, sizes.tokens, sizes.columns, device=device, dtype=dtype)
    weight, bias = torch.randn(2, sizes.columns, device=device, dtype=dtype)
    scale, amax = torch.ones(1, device=device), torch.zeros(1, device=device)

    def plain(y: Tensor) -> Tensor:
        torch.maximum(amax, y.abs().max().float(), out=amax)
        return (y * scale.to(dtype)).clamp_(-448, 448).to(E4M3)

    def case(name: str, ours: _meters.Run, wide: int, codes: int, theirs: _meters.Run) -> _Case:
        return _Case(name, ours, x.numel() * (wide * x.itemsize + codes), "B", "eager", theirs)

    def normalize(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias)

    yield case("cast", partial(fp8.cast, x, E4M3, scale=scale, amax=amax), 1, 1, partial(plain, x))
    both = partial(fp8.cast_transpose, x, E4M3, scale=scale, amax=amax)
    yield case("cast_transpose", both, 1, 2, lambda: plain(x).T.contiguous())
    ours = partial(fp8.layer_norm, x, weight, bias, dtype=E4M3, scale=scale, amax=amax)
    yield case("layer_norm", ours, 1, 1, lambda: plain(normalize(x, weight, bias)))
    backward = partial(fp8.layer_norm_backward, gradient, x, *ours()[1:], weight)
    leaves = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
    yield case(
        "layer_norm_backward", backward, 3, 0, _gradients(normalize(*leaves), leaves, gradient)
    )


def _products(sizes: _Sizes, device: str, dtype: torch.dtype) -> Iterator[_Case]:
    a, b = torch.randn(2, sizes.columns, sizes.columns, device=device).to(E4M3)
    one = torch.ones((), device=device)
    for name, split in (("gemm", False), ("gemm, split", True)):
        ours = partial(
            fp8.gemm, a, b.T, a_descale=one, b_descale=one, out_dtype=dtype, split_accumulator=split
        )
        theirs = partial(
            torch._scaled_mm, a, b.T, one, one, out_dtype=dtype, use_fast_accum=not split
        )
        yield _Case(name, ours, 2 * sizes.columns**3, "FLOP", "_scaled_mm", theirs)


def _mlp(sizes: _Sizes, device: str, dtype: torch.dtype) -> Iterator[_Case]:
    layer = foveal.nn.LayerNormMLP(sizes.features, 4 * sizes.features, device=device, dtype=dtype)
    x, gradient = torch.randn(2, sizes.tokens, sizes.features, device=device, dtype=dtype)
    leaves = [x.requires_grad_(), *layer.parameters()]

    def step(in_fp8: bool) -> object:
        with foveal.nn.fp8_autocast(in_fp8):
            return torch.autograd.grad(layer(x), leaves, gradient)

    work = 3 * 2 * 2 * sizes.tokens * 4 * sizes.features**2
    yield _Case("LayerNormMLP", partial(step, True), work, "FLOP", "eager", partial(step, False))


def _attention(shape: shapes.Shape, device: str, dtype: torch.dtype) -> Iterator[_Case]:
    if (
        shape.feature
        or shape.dim != shape.value_dim
        or (shape.causal and shape.queries != shape.keys)
    ):
        raise CommandError(
            f"--fp8 takes plain or square causal shapes, and {shape.name} is not one."
        )
    wide = [x.transpose(1, 2) for x in quantizer_bench.tokens_first_inputs(shape, device, dtype)]
    codes, gradient = [fp8.cast(x, E4M3) for x in wide], torch.randn_like(wide[0])
    one, amaxes = torch.ones(1, device=device), torch.zeros(4, device=device)
    work = 4 * wide[0].numel() * shape.keys / (2 if shape.causal else 1)

    forward = partial(
        fp8.attention,
        codes,
        descale=one,
        precision="fast",
        out_scale=one,
        out_amax=amaxes[0],
        weight_amax=amaxes[1],
        causal=shape.causal,
    )
    exact = partial(
        foveal.attention, wide[0], wide[1], wide[2], causal=shape.causal, return_lse=True
    )
    yield _Case(f"attention {shape.name}, fast", forward, work, "FLOP", "exact", exact)
    balanced = partial(forward, precision="balanced")
    yield _Case(f"attention {shape.name}, balanced", balanced, work, "FLOP", "exact", exact)
    backward = partial(
        fp8.attention_backward,
        fp8.cast(gradient, E5M2),
        codes,
        *forward()[:2],
        descale=one,
        out_descale=one,
        grad_out_descale=one,
        grad_scale=one,
        grad_amax=amaxes[2],
        product_amax=amaxes[3],
        causal=shape.causal,
    )
    theirs = partial(foveal.attention_backward, gradient, *wide, *exact(), causal=shape.causal)
    yield _Case(f"attention_backward {shape.name}", backward, 2.5 * work, "FLOP", "exact", theirs)
    backward()  # Its amax gives the scale, as in delayed scaling.
    scales = {
        "weight_scale": torch.finfo(E4M3).max / amaxes[1],
        "product_scale": torch.finfo(E5M2).max / amaxes[3],
    }
    name = f"attention_backward {shape.name}, all FP8"
    yield _Case(name, partial(backward, **scales), 2.5 * work, "FLOP", "exact", theirs)


def _time(case: _Case, device: str) -> _Result:
    case.ours()
    ms = _meters.burst_ms(case.ours, device)
    try:
        case.theirs()
        peer_ms = _meters.burst_ms(case.theirs, device)
    except (RuntimeError, ValueError):  # As _scaled_mm raises on a device without FP8.
        peer_ms = None
    return _Result(case.operation, ms, 1000 * case.work / ms, case.unit, case.peer, peer_ms)


def run(options: argparse.Namespace, device: str) -> None:
    dtype = getattr(torch, options.dtype)
    chosen = options.shapes or [shapes.parse(_DEFAULT_SHAPES[device])]
    groups = [_attention(shape, device, dtype) for shape in chosen]
    if not options.shapes:
        groups += [group(_SIZES[device], device, dtype) for group in (_casts, _products, _mlp)]
    results = [_time(case, device) for group in groups for case in group]
    quantizer_bench.report(results, options, device)
    if output.replaces_text(options.json):
        return
    prefix, size = ("T", 1e12) if device == "cuda" else ("G", 1e9)
    output.print_table(
        ["Operation", "Peer"],
        ["ms", "Speed", "Peer ms", "x peer"],
        (
            [
                x.operation,
                x.peer,
                f"{x.burst_ms:.3f}",
                f"{x.per_second / size:.2f} {prefix}{x.unit}/s",
                *(
                    ["", ""]
                    if x.peer_ms is None
                    else [f"{x.peer_ms:.3f}", f"{x.peer_ms / x.burst_ms:.2f}"]
                ),
            ]
            for x in results
        ),
    )
