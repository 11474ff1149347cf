"""Q, K and V as they are once quantised: objects that `attention` takes in place of tensors."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from foveal import _core
from foveal._errors import InvalidArgumentError, UnsupportedError
from foveal._tensors import dtype_name

if TYPE_CHECKING:
    from typing_extensions import Self


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """What `foveal.quantize.query`, `key` and `value` return. It holds no reference to its tensor.

    Slicing the batch and the heads, as in `x[:, 4:8]`, and `expand` give views.
    """

    _words: Tensor  # int32 [batch, heads, 1, words]
    _tokens: int
    _dim: int
    dtype: torch.dtype
    """The tensor's."""
    layout: str
    """The family of kernels that can read it, such as "cuda" or "cpu_avx2"."""
    _mask: Tensor | None  # Of the keys that it holds. Broadcasts to [batch, heads, 1, tokens].
    _heads_inside_tokens: bool  # The output of attention is nested as q was.

    _name: ClassVar[str]

    @property
    def shape(self) -> torch.Size:
        """The tensor's: [batch, heads, tokens, dim]."""
        return torch.Size((*self._words.shape[:2], self._tokens, self._dim))

    @property
    def device(self) -> torch.device:
        return self._words.device

    @property
    def nbytes(self) -> int:
        return self._words.nbytes + (0 if self._mask is None else self._mask.nbytes)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """The same bytes on `device`, which can hold them even if it cannot attend to them."""
        return self._copied(lambda x: x.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        return self._copied(Tensor.pin_memory)

    def expand(self, batch: int) -> Self:
        """A batch of 1, shared by `batch` items."""
        if self.shape[0] not in (1, batch) or batch < 0:
            raise InvalidArgumentError(
                f"expand: a batch of {self.shape[0]} cannot serve {batch} items. "
                "Quantise one item, or as many as there are."
            )
        return dataclasses.replace(self, _words=self._words.expand(batch, -1, -1, -1))

    def __getitem__(self, index: slice | tuple[slice, slice]) -> Self:
        slices = index if isinstance(index, tuple) else (index,)
        if len(slices) > 2 or not all(isinstance(x, slice) for x in slices):
            raise InvalidArgumentError(
                f"{type(self).__name__}: only the batch and the heads can be sliced, as in "
                "x[0:1, 4:8]. For other parts, slice the tensor before it is quantised."
            )
        mask = self._mask
        if mask is not None:
            cuts = zip(slices, mask.shape, strict=False)
            mask = mask[tuple(slice(None) if size == 1 else cut for cut, size in cuts)]
        return dataclasses.replace(self, _words=self._words[index], _mask=mask)

    def dequantize(self) -> Tensor:
        """The numbers that it stands for, in its type and on its device. The host does the work."""
        words = self._words.cpu()
        numbers = torch.empty(self.shape, dtype=torch.float32, device="cpu")
        _core.dequantize_staged(self._name, self.shape, self.layout, words, numbers.data_ptr())
        largest = torch.finfo(self.dtype).max  # Rounding may have carried a number past it.
        return numbers.clamp_(-largest, largest).to(self.dtype).to(self.device)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(shape={list(self.shape)}, dtype={self.dtype}, "
            f"layout={self.layout!r}, device='{self.device}')"
        )

    def _copied(self, copy: Callable[[Tensor], Tensor]) -> Self:
        """`copy` sees an expanded batch item only once."""
        words, mask = self._words, self._mask
        words = copy(words[:1] if words.stride(0) == 0 else words).expand(words.shape)
        return dataclasses.replace(self, _words=words, _mask=None if mask is None else copy(mask))

    def _facts(self) -> _core.TensorFacts:
        """Of a dense tensor like the one that it was made from."""
        _, heads, tokens, dim = self.shape
        inner = (dim, heads * dim) if self._heads_inside_tokens else (tokens * dim, dim)
        kind, index = self.device.type, self._words.get_device()
        strides = (heads * tokens * dim, *inner, 1)
        return 0, self.shape, strides, dtype_name(self.dtype), kind, index

    def __getstate__(self) -> dict[str, Any]:
        """The stored format."""
        alone = self._copied(_alone)
        return {
            "version": _core.STAGED_FORMAT_VERSION,
            "words": alone._words,
            "tokens": self._tokens,
            "dim": self._dim,
            "dtype": self.dtype,
            "layout": self.layout,
            "mask": alone._mask,
            "heads_inside_tokens": self._heads_inside_tokens,
        }

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        kind = type(self).__name__
        version = state.get("version") if isinstance(state, Mapping) else None
        if not isinstance(version, int):
            raise _damaged(kind, "version")
        if version != _core.STAGED_FORMAT_VERSION:
            raise UnsupportedError(
                f"{kind}: it was stored in format {version}, but this release reads only "
                f"{_core.STAGED_FORMAT_VERSION}. Upgrade foveal, or quantise the tensor again."
            )
        for field in dataclasses.fields(self):
            name = field.name.removeprefix("_")
            if name not in state or not isinstance(state[name], _STORED_TYPES[name]):
                raise _damaged(kind, name)
            object.__setattr__(self, field.name, state[name])
        if self.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise _damaged(kind, "dtype")
        if not (0 <= self._tokens < 2**31 and 0 < self._dim < 2**31):
            raise _damaged(kind, "shape")
        count = _core.staged_head_words(self._name, self.layout, self._tokens, self._dim)
        if count is None:
            raise UnsupportedError(
                f'{kind}: this release has no layout "{self.layout}". '
                "Upgrade foveal, or quantise the tensor again."
            )
        if count == 0 or (self._words.dtype, self._words.shape[2:]) != (torch.int32, (1, count)):
            raise _damaged(kind, "tensor of words")
        mask, whole = self._mask, (*self.shape[:2], 1, self._tokens)
        if mask is not None and not (
            mask.dtype == torch.bool and mask.ndim == 4 and _broadcasts(mask, whole)
        ):
            raise _damaged(kind, "mask")


def _broadcasts(x: Tensor, shape: Sequence[int]) -> bool:
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    return x.ndim <= len(shape) and all(own in (1, size) for own, size in pairs)


def hide_missing_keys(
    operand: Quantized, query_shape: Sequence[int], tensors: dict[str, Tensor]
) -> None:
    """Joins the mask under which it was quantised to the call's. The core refuses what is amiss."""
    held, given = operand._mask, tensors.get("mask")
    if held is None or len(query_shape) != 4 or query_shape[1] % max(held.shape[1], 1) != 0:
        return
    if 1 < held.shape[1] < query_shape[1]:
        held = held.repeat_interleave(query_shape[1] // held.shape[1], 1)
    scores = (*query_shape[:3], operand._tokens)
    if given is None:
        tensors["mask"] = held
    elif given.device == held.device and _broadcasts(given, scores) and _broadcasts(held, scores):
        if given.dtype == torch.bool:
            tensors["mask"] = given & held
        elif given.is_floating_point() and given.itemsize > 1:
            tensors["mask"] = given.where(held, -math.inf)


def _alone(x: Tensor) -> Tensor:
    """Of a view, `torch.save` would store all that it views."""
    if x.is_contiguous() and x.untyped_storage().nbytes() == x.nbytes:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _damaged(kind: str, name: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{kind}: its stored {name} is missing or damaged. Quantise the tensor again."
    )


_STORED_TYPES: dict[str, type | tuple[type, ...]] = {
    "words": Tensor,
    "tokens": int,
    "dim": int,
    "dtype": torch.dtype,
    "layout": str,
    "mask": (Tensor, type(None)),
    "heads_inside_tokens": bool,
}


class QuantizedQuery(Quantized):
    """Pass it as `q`."""

    _name = "q"


class QuantizedKey(Quantized):
    """Pass it as `k`. It keeps the mean on which it was centred."""

    _name = "k"


class QuantizedValue(Quantized):
    """Pass it as `v`."""

    _name = "v"


@dataclasses.dataclass(frozen=True, eq=False)
class Prefix:
    """Keys and values that come before the new ones in `attention_with_prefix`."""

    key: QuantizedKey
    value: QuantizedValue | Tensor

    @property
    def device(self) -> torch.device:
        return self.key.device

    @property
    def nbytes(self) -> int:
        return self.key.nbytes + self.value.nbytes

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Prefix:
        key, value = self.key, self.value
        return Prefix(key.to(device, non_blocking), value.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Prefix:
        return Prefix(self.key.pin_memory(), self.value.pin_memory())

    def __getitem__(self, index: slice | tuple[slice, slice]) -> Prefix:
        """A view of some batch items and K/V heads."""
        return Prefix(self.key[index], self.value[index])

    def __getstate__(self) -> dict[str, Any]:
        """The stored format, whose version is the key's."""
        value = _alone(self.value) if isinstance(self.value, Tensor) else self.value
        return {"key": self.key, "value": value}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        for name, kinds in (("key", QuantizedKey), ("value", (QuantizedValue, Tensor))):
            if not isinstance(state, Mapping) or not isinstance(state.get(name), kinds):
                raise _damaged("Prefix", name)
            object.__setattr__(self, name, state[name])


# Files name the classes by their public module, and `torch.load` may then build them.
for _stored in (QuantizedQuery, QuantizedKey, QuantizedValue, Prefix):
    _stored.__module__ = "foveal.quantize"
    torch.serialization.add_safe_globals([_stored])
