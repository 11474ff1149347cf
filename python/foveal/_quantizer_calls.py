"""Allocates the results of the plain quantisers, and runs the core on them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from foveal import _core
from foveal._tensors import address, current_stream

_FP8_TOKEN_MULTIPLE = 64


@dataclasses.dataclass(frozen=True)
class Quantizer:
    schema: str
    allocate: Callable[..., list[Tensor]]
    """Takes the schema's arguments, with sizes that may be symbolic."""
    fill: Callable[..., None]
    """Takes the results, then those arguments."""

    def run(self, *arguments: Any) -> list[Tensor]:
        results = self.allocate(*arguments)
        self.fill(results, *arguments)
        return results


def _new(x: Tensor, shape: tuple[int, ...], dtype: torch.dtype, heads_inner: bool) -> Tensor:
    order = (0, 2, 1, 3) if heads_inner else (0, 1, 2, 3)
    return torch.empty_permuted(shape, order, dtype=dtype, device=x.device)


def _new_table(x: Tensor, over_batch: bool = False, dtype: torch.dtype = torch.float32) -> Tensor:
    return x.new_empty((1 if over_batch else x.shape[0], x.shape[1], x.shape[3]), dtype=dtype)


def _resources(x: Tensor, workspace: Tensor | None = None) -> _core.Resources:
    return torch.get_num_threads(), current_stream(x), address(workspace)


def _new_workspace(operation: str, x: Tensor) -> Tensor:
    return x.new_empty(_core.quantizer_workspace_bytes(operation, x), dtype=torch.uint8)


def _new_int8(
    x: Tensor,
    mean: Tensor | None,
    multiplier: float,
    rule: str,
    heads_inner: bool,
    *groups: Any,
) -> list[Tensor]:
    batch, heads, tokens, _ = x.shape
    block_scales = _core.scale_count("to_int8", groups, 1)
    count = (tokens + groups[0] - 1) // groups[0] * block_scales
    scales = x.new_empty((batch, heads, count), dtype=torch.float32)
    return [_new(x, x.shape, torch.int8, heads_inner), scales]


def _to_int8(
    results: list[Tensor],
    x: Tensor,
    mean: Tensor | None,
    multiplier: float,
    rule: str,
    heads_inner: bool,
    *groups: Any,
) -> None:
    codes, scales = results
    _core.to_int8(x, mean, groups, multiplier, rule, codes, scales, _resources(x))


def _new_converted(x: Tensor, dtype: torch.dtype, heads_inner: bool, *_: Any) -> list[Tensor]:
    return [_new(x, x.shape, dtype, heads_inner)]


def _from_int8(
    results: list[Tensor],
    codes: Tensor,
    dtype: torch.dtype,
    heads_inner: bool,
    scales: Tensor,
    *groups: Any,
) -> None:
    result = results[0]
    _core.from_int8(codes, scales, groups, result, _resources(codes))


def _normalize(
    results: list[Tensor],
    x: Tensor,
    dtype: torch.dtype,
    heads_inner: bool,
    mean: Tensor | None,
    scales: Tensor | None,
) -> None:
    result = results[0]
    _core.normalize(x, mean, scales, result, _resources(x))


def _new_fp8(x: Tensor, largest_code: float, center: bool, heads_inner: bool) -> list[Tensor]:
    batch, heads, tokens, dim = x.shape
    padded = (tokens + _FP8_TOKEN_MULTIPLE - 1) // _FP8_TOKEN_MULTIPLE * _FP8_TOKEN_MULTIPLE
    codes = _new(x, (batch, heads, dim, padded), torch.float8_e4m3fn, heads_inner)
    return [codes, _new_table(x), *([_new_table(x)] if center else [])]


def _to_fp8(
    results: list[Tensor], x: Tensor, largest_code: float, center: bool, heads_inner: bool
) -> None:
    workspace = _new_workspace("to_fp8", x)
    codes, scales, *mean = results
    resources = _resources(x, workspace)
    _core.to_fp8(x, largest_code, codes, scales, mean[0] if center else None, resources)


def _statistic(name: str) -> Quantizer:
    def fill(results: list[Tensor], x: Tensor, *_: Any) -> None:
        workspace = _new_workspace(name, x)
        getattr(_core, name)(x, results[0], _resources(x, workspace))

    schema = "Tensor x, bool over_batch, ScalarType dtype"
    return Quantizer(schema, lambda *arguments: [_new_table(*arguments)], fill)


def new_parcel(like: Tensor, heads: int, tokens: int, run: int) -> Tensor:
    size = _core.parcel_bytes(tokens, like.shape[3], run)
    return like.new_empty((len(like), heads, size), dtype=torch.int8)


def to_parcel(x: Tensor, mean: Tensor | None, run: int) -> Tensor:
    """x - mean as INT8 [batch, heads, bytes], with a scale for each `run` channels of a token."""
    parcel = new_parcel(x, x.shape[1], x.shape[2], run)
    _core.to_parcel(x, mean, run, parcel, _resources(x))
    return parcel


def from_parcel(parcel: Tensor, mean: Tensor | None, run: int, result: Tensor) -> Tensor:
    _core.from_parcel(parcel, mean, run, result, _resources(result))
    return result


_GROUPS = "int block, int? warp, str? per_thread"
_CONVERTED = "Tensor x, ScalarType dtype, bool heads_inner"

QUANTIZERS = {
    "to_int8": Quantizer(
        f"Tensor x, Tensor? mean, Scalar multiplier, str rule, bool heads_inner, {_GROUPS}",
        _new_int8,
        _to_int8,
    ),
    "from_int8": Quantizer(f"{_CONVERTED}, Tensor scales, {_GROUPS}", _new_converted, _from_int8),
    "normalize": Quantizer(
        f"{_CONVERTED}, Tensor? mean, Tensor? scales", _new_converted, _normalize
    ),
    "to_fp8": Quantizer(
        "Tensor x, Scalar largest_code, bool center, bool heads_inner", _new_fp8, _to_fp8
    ),
    "token_mean": _statistic("token_mean"),
    "power_of_two_scales": _statistic("power_of_two_scales"),
}
