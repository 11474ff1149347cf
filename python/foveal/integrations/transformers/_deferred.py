"""A tensor that foveal reads by its description, and anything else by its elements."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


@dataclasses.dataclass
class _Contents:
    description: object
    make: Callable[[], Tensor]
    elements: Tensor | None = None


class Deferred(Tensor):
    """Models may do anything with a mask, or with what a cache returns. Most only pass it on."""

    __torch_function__ = cast(Any, torch._C._disabled_torch_function_impl)
    _contents: _Contents

    @staticmethod
    def of(
        description: object,
        make: Callable[[], Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device | str,
    ) -> Deferred:
        return Deferred._with(_Contents(description, make), shape, dtype, device)

    @staticmethod
    def _with(
        contents: _Contents, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str
    ) -> Deferred:
        tensor: Deferred = Tensor._make_wrapper_subclass(
            Deferred, shape, dtype=dtype, device=torch.device(device)
        )
        tensor._contents = contents
        return tensor

    def description(self) -> object:
        """None once the elements have been handed out, since they may have been changed."""
        return self._contents.description if self._contents.elements is None else None

    def elements(self) -> Tensor:
        contents = self._contents
        if contents.elements is None:
            contents.elements = contents.make().contiguous()
        return contents.elements

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, kinds: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.detach.default:  # Checkpoints do this.
            return cls._with(args[0]._contents, args[0].shape, args[0].dtype, args[0].device)
        args, kwargs = tree_map_only(Deferred, Deferred.elements, (args, kwargs or {}))
        return func(*args, **kwargs)


def plain(tensor: Tensor) -> Tensor:
    return tensor.elements() if isinstance(tensor, Deferred) else tensor
