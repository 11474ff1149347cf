"""The tensors that hold a `KVCache`'s keys, or its values."""

from __future__ import annotations

import dataclasses
import math
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from foveal._errors import InvalidArgumentError

Storage: TypeAlias = Literal["fp8", "int8", "int4"] | None

_CODES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8, "int4": torch.int32}
_WORD_CODES = 8
_INT4_GROUP = 32


def positive(**counts: object) -> None:
    for name, count in counts.items():
        if type(count) is not int or count <= 0:
            raise InvalidArgumentError(f"KVCache: {name} is {count!r}. Pass a positive integer.")


@dataclasses.dataclass(frozen=True, eq=False)
class Store:
    """As `attention` takes them."""

    codes: Tensor
    coefficients: Tensor | None = None

    @staticmethod
    def allocate(
        storage: object,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        group_size: int | None,
        device: torch.device,
    ) -> Store:
        if dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise InvalidArgumentError(
                f"KVCache: dtype is {dtype}. Pass bfloat16, float16 or float32; "
                "storage= chooses a smaller type."
            )
        if storage is None:
            return Store(torch.empty(shape, dtype=dtype, device=device))
        if not isinstance(storage, str) or storage not in _CODES:
            raise InvalidArgumentError(
                f"KVCache: storage is {storage!r}. "
                "Pass None, 'fp8', 'int8' or 'int4', or a tuple of two."
            )
        *rows, dim = shape
        per_element = _WORD_CODES if storage == "int4" else 1
        size = group_size or (math.gcd(dim, _INT4_GROUP) if storage == "int4" else dim)
        if dim % size != 0 or size % per_element != 0:
            raise InvalidArgumentError(
                f"KVCache: {dim} channels do not fall into {storage} groups of {size}. Pass a "
                "group_size that divides them; for 'int4', a multiple of 8."
            )
        return Store(
            torch.empty((*rows, dim // per_element), dtype=_CODES[storage], device=device),
            torch.empty((*rows, 2 * dim // size), dtype=torch.bfloat16, device=device),
        )

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + (0 if self.coefficients is None else self.coefficients.nbytes)

    def read(self, items: Tensor | list[int], length: int) -> Tensor:
        """The first tokens of these rows or pages, as float32 [heads, tokens, dim]."""

        def gather(x: Tensor) -> Tensor:
            return (
                x.view(torch.uint8)[items].view(x.dtype).transpose(0, 1).flatten(1, 2)[:, :length]
            )

        codes = gather(self.codes)
        if self.coefficients is None:
            return codes.float()
        if codes.dtype == torch.int32:
            shifts = torch.arange(0, 32, 4, device=codes.device)
            codes = (codes[..., None] >> shifts & 15).flatten(-2)
        scale, shift = gather(self.coefficients).float().unflatten(-1, (-1, 2, 1)).unbind(-2)
        groups = self.coefficients.shape[-1] // 2
        numbers: Tensor = codes.float().unflatten(-1, (groups, -1)) * scale + shift
        return numbers.flatten(-2)
