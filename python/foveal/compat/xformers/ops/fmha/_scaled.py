"""FP8 inputs that carry their scales."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from foveal._errors import InvalidArgumentError

if TYPE_CHECKING:
    from typing_extensions import Self


class ScaledTensor(Tensor):
    """Codes that stand for `dequant_func(codes, scale)`. Other operations see only the codes."""

    scale: Tensor
    dequant_func: Callable[[Tensor, Tensor], Tensor]
    original_dtype: torch.dtype
    _codes: Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls,
        data: Tensor,
        scale: Tensor,
        dequant_func: Callable[[Tensor, Tensor], Tensor],
        original_dtype: torch.dtype,
        require_grad: bool = False,
    ) -> Self:
        self = Tensor._make_subclass(cls, data, require_grad)
        self._codes, self.scale = data.detach(), scale
        self.dequant_func, self.original_dtype = dequant_func, original_dtype
        return self

    def unpack(self) -> tuple[Tensor, Tensor]:
        return self._codes, self.scale

    def dequantize(self) -> Tensor:
        return self.dequant_func(self.float(), self.scale).to(self.original_dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ScaledTensor({self._codes}, scale={self.scale}, {self.original_dtype})"


def scale_each_head(x: Tensor, scale: Tensor) -> Tensor:
    return x * scale[:, None, :, None]


def pack_fp8_tensorwise_per_head(
    x: Tensor, scale: Tensor | float, original_dtype: torch.dtype
) -> ScaledTensor:
    """Wraps E4M3 codes, [batch, tokens, heads, dim], that stand for x * scale[batch, head]."""
    if x.ndim != 4 or x.dtype != torch.float8_e4m3fn:
        raise InvalidArgumentError(
            f"pack_fp8_tensorwise_per_head: x is {list(x.shape)} {x.dtype}. "
            "Pass [batch, tokens, heads, dim] in float8_e4m3fn."
        )
    heads = (x.shape[0], x.shape[2])
    scale = torch.as_tensor(scale, dtype=torch.float32, device=x.device)
    if scale.shape != heads and scale.numel() != 1:
        raise InvalidArgumentError(
            f"pack_fp8_tensorwise_per_head: scale is {list(scale.shape)}. "
            f"Pass one number, or {list(heads)}."
        )
    table = scale if scale.shape == heads else scale.reshape(1, 1).expand(heads)
    return ScaledTensor(x, table, scale_each_head, original_dtype)
