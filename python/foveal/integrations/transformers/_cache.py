"""transformers' cache interface over `KVCache`."""

from __future__ import annotations

import copy
import dataclasses
import functools
from typing import Any, cast

import torch
from torch import Tensor
from transformers import cache_utils

from foveal import _cache_calls
from foveal._cache import KVCache
from foveal._cache_stores import Storage, positive
from foveal._tensors import outside_graphs
from foveal.integrations.transformers._deferred import Deferred


@dataclasses.dataclass
class Stored:
    """What a `Deferred` k or v stands for."""

    codes: Tensor
    coefficients: Tensor | None


class Cache(cache_utils.Cache):
    """Keys and values in a `foveal.KVCache` for each layer. Give it to `generate` or to a model.

    Args:
        max_tokens: Of the prompt, with its padding, and all that is generated.
        storage, group_size: As for `KVCache`.
    """

    def __init__(
        self,
        max_tokens: int,
        *,
        storage: Storage | tuple[Storage, Storage] = None,
        group_size: int | None = None,
    ) -> None:
        positive(max_tokens=max_tokens)
        layer: Any = functools.partial(_Layer, max_tokens, storage=storage, group_size=group_size)
        super().__init__(layer_class_to_replicate=layer)

    @property
    def nbytes(self) -> int:
        """Of the keys and values, with their scales."""
        return sum(x.cache.nbytes for x in self.layers if isinstance(x, _Layer) and x.cache)


class _Layer(cache_utils.CacheLayerMixin):
    is_sliding = False
    is_croppable = True

    def __init__(self, max_tokens: int, **options: Any) -> None:
        cast(Any, super()).__init__()
        self._max_tokens, self._options = max_tokens, options
        self.cache: KVCache | None = None
        self._length = 0

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        batch, heads, _, dim = key_states.shape
        self.dtype, self.device = value_states.dtype, value_states.device
        self._dims = (dim, value_states.shape[3])
        self.cache = self._new_cache(batch, heads)
        self.is_initialized = True

    def _new_cache(self, batch: int, heads: int) -> KVCache:
        dim, value_dim = self._dims
        like: Any = {"value_dim": value_dim, "dtype": self.dtype, "device": self.device}
        return KVCache(batch, self._max_tokens, heads, dim, **like, **self._options)

    @outside_graphs
    def update(
        self, key_states: Tensor, value_states: Tensor, *arguments: Any, **keywords: Any
    ) -> tuple[Tensor, Tensor]:
        if self.cache is None:
            self.lazy_initialization(key_states, value_states)
        assert self.cache is not None
        # Under autocast, a rotary embedding may have widened the keys.
        self.cache.append(key_states.to(self.dtype), value_states)
        return self._show(self._length + key_states.shape[2])

    def _stores(self) -> list[Tensor | None]:
        assert self.cache is not None
        named = _cache_calls.operands(self.cache._state())
        return [named[name] for name in ("k", "v", "k_coefficients", "v_coefficients")]

    def _show(self, length: int) -> tuple[Tensor, Tensor]:
        self._length = length
        cache, stores = self.cache, [x if x is None else x[:, :, :length] for x in self._stores()]

        def deferred(index: int) -> Tensor:
            codes = stores[index]
            assert cache is not None
            assert codes is not None

            def read() -> Tensor:
                rows = [cache.read(row)[index][:, :length] for row in range(len(codes))]
                return torch.stack(rows).to(self.dtype)

            shape = (*codes.shape[:3], self._dims[index])
            return Deferred.of(
                Stored(codes, stores[2 + index]), read, shape, self.dtype, self.device
            )

        self.keys, self.values = deferred(0), deferred(1)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int | Tensor) -> tuple[int, int]:
        """transformers 5.0 gives it the queries' positions."""
        queries = query_length.shape[0] if isinstance(query_length, Tensor) else query_length
        return self._length + queries, 0

    def get_seq_length(self) -> int:
        return self._length

    def get_max_length(self) -> int:
        return self._max_tokens

    def get_max_cache_shape(self) -> int:
        return self._max_tokens

    def reset(self) -> None:
        self.cache, self._length, self.is_initialized = None, 0, False
        self.keys = self.values = None

    def crop(self, tokens: int) -> None:
        """A positive number is how many stay, and a negative one how many go."""
        if self.cache is not None:
            length = min(tokens, self._length) if tokens > 0 else max(0, self._length + tokens)
            self.cache.truncate(length)
            self._show(length)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.cache is None:
            return
        old, rows = self._stores(), self.cache.lengths[indices.to(self.device)]
        assert old[0] is not None
        self.cache = self._new_cache(len(rows), old[0].shape[1])
        self.cache._lengths.copy_(rows)
        self.cache.check()
        for source, target in zip(old, self._stores(), strict=True):
            if source is not None and target is not None:
                used = source.view(torch.uint8)[:, :, : self._length]
                target.view(torch.uint8)[:, :, : self._length] = used[indices.to(self.device)]
        self._show(self._length)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.cache is not None:
            rows = torch.arange(len(self.cache.lengths))
            self.batch_select_indices(rows.repeat_interleave(repeats))

    def __deepcopy__(self, memo: dict[int, Any]) -> _Layer:
        """As for a prompt that many generations share."""
        twin = copy.copy(self)
        if self.cache is not None:
            twin.cache = copy.deepcopy(self.cache, memo)
            twin._show(self._length)
        return twin
