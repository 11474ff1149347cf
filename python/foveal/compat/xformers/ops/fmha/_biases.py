"""The biases that treat all batch items alike."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from foveal._errors import InvalidArgumentError
from foveal._options import Corner, Tensors
from foveal.compat._calls import band_values
from foveal.compat.xformers.ops.fmha._lengths import Device

if TYPE_CHECKING:
    from typing_extensions import Self


class Band:
    """A query sees `left` keys before its level one, and `right` after. None is all."""

    def __init__(self, corner: Corner, left: int | None, right: int | None) -> None:
        self.corner, self.left, self.right = corner, left, right
        self.values = band_values(corner, left, right)

    def visible(self, queries: int, keys: int, device: Device) -> Tensor:
        level = keys - queries if self.corner == "bottom_right" else 0
        seen = torch.ones(queries, keys, dtype=torch.bool, device=device)
        seen = seen if self.right is None else seen.tril(level + self.right)
        return seen if self.left is None else seen.triu(level - self.left)


ALL_KEYS = Band("bottom_right", None, None)
CAUSAL_FROM_TOP = Band("top_left", None, 0)
CAUSAL_FROM_BOTTOM = Band("bottom_right", None, 0)


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -math.inf)


class AttentionBias:
    """A mask that is described rather than stored."""

    HOLDS_DENSE_TENSOR: ClassVar[bool] = False

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> Tensor:
        """What it adds to scores of this shape: 0, or -inf. No call of attention uses it."""
        return (
            additive(self._band().visible(shape[-2], shape[-1], device), dtype)
            .expand(*shape)
            .contiguous()
        )

    def __post_init__(self) -> None:
        """Subclasses check their fields here."""

    def to(self, device: Device) -> Self:
        return self

    def _band(self) -> Band:
        raise NotImplementedError(f"{type(self).__name__} must define materialize.")

    def _add_tensors(self, tensors: Tensors) -> None:
        """To a call that has its q, k and v, as [batch, tokens, heads, dim]."""


@dataclasses.dataclass(eq=False)
class LastKeys(AttentionBias):
    """Makes the next base causal, with only a query's last `_window_size` keys."""

    _window_size: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._window_size < 1:
            raise InvalidArgumentError(f"window_size is {self._window_size}. Pass at least 1.")

    def _band(self) -> Band:
        return Band(super()._band().corner, self._window_size - 1, 0)


@dataclasses.dataclass(eq=False)
class NearKeys(AttentionBias):
    """Leaves a query its level key, and so many before and after it."""

    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.window_left, self.window_right) < 0:
            raise InvalidArgumentError(
                f"window_left is {self.window_left} and window_right is {self.window_right}. "
                "Pass at least 0."
            )

    def _band(self) -> Band:
        return Band("bottom_right", self.window_left, self.window_right)


class LowerTriangularFromBottomRightMask(AttentionBias):
    """Causal, with the last query level with the last key."""

    def make_local_attention(
        self, window_size: int
    ) -> LowerTriangularFromBottomRightLocalAttentionMask:
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)

    def _band(self) -> Band:
        return CAUSAL_FROM_BOTTOM


@dataclasses.dataclass(unsafe_hash=True)
class LowerTriangularFromBottomRightLocalAttentionMask(
    LastKeys, LowerTriangularFromBottomRightMask
):
    """The same, but a query sees only its last `_window_size` keys."""


@dataclasses.dataclass(unsafe_hash=True)
class LocalAttentionFromBottomRightMask(NearKeys):
    """A query sees its level key, and so many before and after it."""


class AttentionBiasSubTensor(AttentionBias):
    """A bias that is moved and converted as a tensor is, but cannot be mistaken for one."""

    _subtensor: Tensor

    def to(self, *arguments: Any, **keywords: Any) -> Self:
        return self._holding(self._subtensor.to(*arguments, **keywords))

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: Device | None = None) -> Self:
        return self._holding(self._subtensor.cuda(device))

    def detach(self) -> Self:
        return self._holding(self._subtensor.detach())

    def clone(self) -> Self:
        return self._holding(self._subtensor.clone())

    def backward(self, gradient: Tensor | None = None, **options: Any) -> None:
        self._subtensor.backward(gradient, **options)

    @property
    def device(self) -> torch.device:
        return self._subtensor.device

    @property
    def dtype(self) -> torch.dtype:
        return self._subtensor.dtype

    @property
    def shape(self) -> torch.Size:
        return self._subtensor.shape

    @property
    def requires_grad(self) -> bool:
        return self._subtensor.requires_grad

    @property
    def grad(self) -> Tensor | None:
        return self._subtensor.grad

    def _holding(self, tensor: Tensor) -> Self:
        twin = copy.copy(self)
        twin._subtensor = tensor
        return twin


class LowerTriangularMask(AttentionBiasSubTensor):
    """Causal, with the first query level with the first key. It serves inputs on any device."""

    _subtensor = torch.empty(0, device="cpu")

    def __init__(self, device: Device | None = None) -> None:
        if device is not None:
            self._subtensor = torch.empty(0, device=device)

    def add_bias(self, bias: Tensor) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(bias)

    def _band(self) -> Band:
        return CAUSAL_FROM_TOP


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    """The same, and a tensor that is added to the scores."""

    HOLDS_DENSE_TENSOR = True

    def __init__(self, bias: Tensor) -> None:
        if not isinstance(bias, Tensor):
            raise InvalidArgumentError(f"bias is a {type(bias).__name__}. Pass a torch.Tensor.")
        self._subtensor = bias

    def __getitem__(self, index: Any) -> Self:
        return self._holding(self._subtensor[index])

    def add_bias(self, bias: Tensor) -> LowerTriangularMaskWithTensorBias:
        return LowerTriangularMaskWithTensorBias(self._subtensor + bias)

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> Tensor:
        return super().materialize(shape, dtype, device) + self._subtensor.to(device, dtype)


def dense_part(bias: object) -> Tensor | None:
    if isinstance(bias, AttentionBias):
        return bias._subtensor if isinstance(bias, LowerTriangularMaskWithTensorBias) else None
    return bias if isinstance(bias, Tensor) else None
