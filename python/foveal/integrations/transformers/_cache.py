"""transformers' cache interface over `KVCache`."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any, cast

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, cache_utils

from foveal import _cache_calls
from foveal._cache import KVCache
from foveal._cache_stores import Storage, positive
from foveal._errors import InvalidArgumentError, UnsupportedError
from foveal._tensors import outside_graphs
from foveal.integrations.transformers._deferred import Deferred

_PLAIN = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


@dataclasses.dataclass
class Stored:
    """What a `Deferred` k or v stands for."""

    codes: Tensor
    coefficients: Tensor | None


def make_cache(
    model: PreTrainedModel,
    max_tokens: int,
    *,
    storage: Storage | tuple[Storage, Storage] = None,
    group_size: int | None = None,
) -> cache_utils.Cache:
    """A cache for `generate` or the model, with self-attention's keys and values in `KVCache`s.

    Args:
        max_tokens: Of the prompt, with its padding, and all that is generated.
        storage, group_size: As for `KVCache`.
    """
    config = getattr(model, "config", None)
    if not isinstance(config, PreTrainedConfig):
        raise InvalidArgumentError(
            f"make_cache: model is a {type(model).__name__}. Pass transformers'."
        )
    positive(max_tokens=max_tokens)
    options: Any = {"storage": storage, "group_size": group_size}
    KVCache(1, 1, 1, 8 * (group_size or 1), device="cpu", **options)  # Refuses bad ones now.
    layers = [
        _Layer(max_tokens, getattr(x, "sliding_window", None), options) if type(x) in _PLAIN else x
        for x in cache_utils.DynamicCache(config=config).layers
    ]
    if not any(isinstance(x, _Layer) for x in layers):
        raise UnsupportedError(
            f"make_cache: no layer of {type(model).__name__} keeps keys and values alone. "
            "Use the model's own cache."
        )
    cache = _Cache(layers=layers)
    if config.is_encoder_decoder:
        return cache_utils.EncoderDecoderCache(cache, cache_utils.DynamicCache())
    return cache


class _Cache(cache_utils.Cache):
    @property
    def nbytes(self) -> int:
        """Of the keys and values, with their scales."""
        return sum(x.cache.nbytes for x in self.layers if isinstance(x, _Layer) and x.cache)


class _Layer(cache_utils.CacheLayerMixin):
    is_croppable = True

    def __init__(self, max_tokens: int, window: int | None, options: dict[str, Any]) -> None:
        cast(Any, super()).__init__()
        self._max_tokens, self._options = max_tokens, options
        self.sliding_window, self.is_sliding = window, window is not None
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
        return self._show(self._length + key_states.shape[2], self._first_in_window())

    def _stores(self) -> list[Tensor | None]:
        assert self.cache is not None
        named = _cache_calls.operands(self.cache._state())
        return [named[name] for name in ("k", "v", "k_coefficients", "v_coefficients")]

    def _first_in_window(self) -> int:
        """Some models have no window but their cache's."""
        return 0 if self.sliding_window is None else max(0, self._length - self.sliding_window + 1)

    def _show(self, length: int, first: int = 0) -> tuple[Tensor, Tensor]:
        self._length, shown = length, slice(first, length)
        cache, stores = self.cache, [x if x is None else x[:, :, shown] for x in self._stores()]

        def deferred(index: int) -> Tensor:
            codes = stores[index]
            assert cache is not None
            assert codes is not None

            def read() -> Tensor:
                rows = [cache.read(row)[index][:, shown] for row in range(len(codes))]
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
        first = self._first_in_window()
        return self._length + queries - first, first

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
