"""`KVCache`. The core keeps its books, on the device; this allocates, and knows when to look."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias, overload

import torch
from torch import Tensor

from foveal import _cache_calls, _core
from foveal._cache_stores import Storage, Store, positive
from foveal._errors import InvalidArgumentError, UnsupportedError
from foveal._options import CacheOptions, sort_arguments
from foveal._tensors import check_tensors

if TYPE_CHECKING:
    from typing_extensions import Unpack

Integers: TypeAlias = Tensor | Sequence[int]


@dataclasses.dataclass(frozen=True, eq=False)
class Rotary:
    """The tables of a rotary embedding. The first 2 * pairs channels of q and k turn."""

    cos: Tensor
    """[positions, pairs]"""
    sin: Tensor
    interleaved: bool = False
    """Whether pair m is channels 2m and 2m + 1, as in GPT-J, or m and m + pairs, as in Llama."""


class KVCache:
    """The keys and values of one layer, for some sequences. It is for inference.

    Args:
        sequences: How many it holds. They are numbered from 0, and start empty.
        max_tokens: The most that one sequence may have.
        kv_heads, dim: Of k and v. `value_dim` is v's, if that differs.
        dtype: Of q, k and v as they are passed.
        storage: "fp8", "int8" or "int4"; None stores `dtype`. A pair is for k and for v.
        group_size: The channels that share a scale. By default 32 for "int4", and else all.
        page_size: A power of two from 16. Sequences then take pages as they grow.
        pages: How many there are. By default, enough for every sequence's `max_tokens`.
        rotary: Applied to q and k, at their tokens' places in the sequence.
    """

    def __init__(
        self,
        sequences: int,
        max_tokens: int,
        kv_heads: int,
        dim: int,
        *,
        value_dim: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | int | None = None,
        storage: Storage | tuple[Storage, Storage] = None,
        group_size: int | None = None,
        page_size: int | None = None,
        pages: int | None = None,
        rotary: Rotary | None = None,
    ) -> None:
        positive(sequences=sequences, max_tokens=max_tokens, kv_heads=kv_heads, dim=dim)
        given = {
            "value_dim": value_dim,
            "group_size": group_size,
            "page_size": page_size,
            "pages": pages,
        }
        positive(**{name: x for name, x in given.items() if x is not None})
        if pages is not None and page_size is None:
            raise InvalidArgumentError("KVCache: pages has no effect alone. Pass page_size too.")
        if page_size is not None and (page_size < 16 or page_size.bit_count() != 1):
            raise InvalidArgumentError(
                f"KVCache: page_size is {page_size}. Pass a power of two from 16."
            )
        storages = storage if isinstance(storage, tuple) and len(storage) == 2 else (storage,) * 2
        if group_size is not None and storages == (None, None):
            raise InvalidArgumentError("KVCache: group_size has no effect alone. Pass storage too.")

        self._page_size = page_size or max_tokens
        columns = -(-max_tokens // self._page_size)
        self._pages = pages or sequences * columns if page_size else 0
        self._max_tokens = max_tokens
        self._dtype = dtype
        # Tensors that are made in inference mode could not be changed outside it.
        with torch.inference_mode(False):
            self._lengths = torch.zeros(sequences, dtype=torch.int32, device=device)
            self._ledger = self._lengths.new_zeros(_core.ledger_words(sequences, self._pages))
            self._table = self._lengths.new_full((sequences, columns), -1) if page_size else None
            shape = (self._pages or sequences, kv_heads, self._page_size)
            self._keys, self._values = (
                Store.allocate(kind, (*shape, width), dtype, group_size, self.device)
                for kind, width in zip(storages, (dim, value_dim or dim), strict=True)
            )
        self._rotary = None if rotary is None else _checked(rotary, max_tokens, dim, self.device)
        for x in self._state().values():
            if isinstance(x, Tensor):  # Lets mode="reduce-overhead" change it within a CUDA graph.
                vars(x)["_dynamo_static_input_type"] = "unguarded"
        # What the host saw when it last asked a GPU, and the tokens that it has sent since.
        self._longest = self._used_pages = self._sent = 0
        self._in_graphs = False

    @overload
    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        sequences: Integers | None = ...,
        cu_seqlens: Integers | None = ...,
        return_lse: Literal[False] = ...,
        **options: Unpack[CacheOptions],
    ) -> Tensor: ...

    @overload
    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        sequences: Integers | None = ...,
        cu_seqlens: Integers | None = ...,
        return_lse: Literal[True],
        **options: Unpack[CacheOptions],
    ) -> tuple[Tensor, Tensor]: ...

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        sequences: Integers | None = None,
        cu_seqlens: Integers | None = None,
        return_lse: bool = False,
        **options: Unpack[CacheOptions],
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Appends k and v, and returns the attention of their tokens' q to the whole sequences.

        Args:
            q, k, v: [sequences, heads, tokens, dim], before the rotary embedding.
            sequences: Which of the cache's the call is for. By default, all.
            cu_seqlens: Offsets, if the tokens are packed in a batch of 1 and differ in number.
            options: As for `attention`. `causal` is "bottom_right" unless given.

        Raises:
            CacheFullError: There is no room. After this or any other error the cache is unchanged.
        """
        if unknown := [name for name in options if name not in CacheOptions.__annotations__]:
            raise TypeError(f"KVCache.attend() got an unexpected keyword argument {unknown[0]!r}")
        operands = {"q": q, "k": k, "v": v}
        tensors, values = sort_arguments(
            operands, return_lse, {"causal": "bottom_right", **options}
        )
        check_tensors("KVCache", tensors)
        state = self._state_for(k, sequences, cu_seqlens)
        always = sequences is not None or cu_seqlens is not None
        out, lse = _cache_calls.attend(
            state, tensors, values, lambda: self._look(always, k.shape[2])
        )
        return out if lse is None else (out, lse)

    def append(
        self,
        k: Tensor,
        v: Tensor,
        *,
        sequences: Integers | None = None,
        cu_seqlens: Integers | None = None,
    ) -> None:
        """`attend` without the attention."""
        check_tensors("KVCache", {"k": k})
        _cache_calls.append(self._state_for(k, sequences, cu_seqlens), k, v)
        self._look(sequences is not None or cu_seqlens is not None, k.shape[2])

    def truncate(self, length: int | Integers, sequences: Integers | None = None) -> None:
        """Keeps at most the first `length` tokens of the sequences, and frees the other pages."""
        index = None if sequences is None else self._integers("sequences", sequences)
        count = (self._lengths if index is None else index).numel()
        if isinstance(length, int):
            length = self._lengths.new_full((), max(-1, min(length, 2**30)))
        kept = self._integers("length", length)
        kept = kept.expand(count) if kept.ndim == 0 else kept
        _cache_calls.truncate(self._state() | {"sequences": index}, kept)
        self._look(always=True)

    def check(self) -> None:
        """Waits for the GPU, and raises the error of any call that was refused within a graph."""
        longest = self._lengths.max()[None]
        *status, self._longest = torch.cat([self._ledger[:4], longest]).tolist()
        self._used_pages, self._sent = status[0], 0
        if status[1] != 0:
            self._ledger[1:4] = 0
            _core.check_cache(*status)

    def read(self, sequence: int) -> tuple[Tensor, Tensor]:
        """The k and v that attention sees, as float32 [kv_heads, tokens, dim]. k is rotated."""
        if type(sequence) is not int or sequence not in range(len(self._lengths)):
            raise InvalidArgumentError(
                f"KVCache: sequence is {sequence}. Name one that the cache has."
            )
        length = int(self._lengths[sequence])
        items = (
            [sequence]
            if self._table is None
            else self._table[sequence, : -(-length // self._page_size)]
        )
        return self._keys.read(items, length), self._values.read(items, length)

    @property
    def lengths(self) -> Tensor:
        """A copy of each sequence's count of tokens: int32, on the cache's device."""
        return self._lengths.clone()

    @property
    def free_pages(self) -> int:
        """Waits for the GPU. It is 0 without pages."""
        return self._pages - int(self._ledger[0])

    @property
    def device(self) -> torch.device:
        return self._lengths.device

    @property
    def nbytes(self) -> int:
        """Of the keys and values, with their scales."""
        return self._keys.nbytes + self._values.nbytes

    def __deepcopy__(self, memo: dict[int, Any]) -> KVCache:
        twin = object.__new__(type(self))
        with torch.inference_mode(False):
            twin.__dict__ = copy.deepcopy(self.__dict__, memo)
        return twin

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "KVCache: it has no stored format. Save what read() returns, or use copy.deepcopy."
        )

    def _state(self) -> _cache_calls.State:
        rotary = self._rotary
        return {
            "lengths": self._lengths,
            "ledger": self._ledger,
            "page_table": self._table,
            "page_size": self._page_size,
            "max_tokens": self._max_tokens,
            "keys": self._keys.codes,
            "values": self._values.codes,
            "k_coefficients": self._keys.coefficients,
            "v_coefficients": self._values.coefficients,
            "cos": rotary.cos if rotary else None,
            "sin": rotary.sin if rotary else None,
            "interleaved": rotary.interleaved if rotary else False,
        }

    def _state_for(
        self, k: Tensor, sequences: Integers | None, cu_seqlens: Integers | None
    ) -> _cache_calls.State:
        if k.dtype != self._dtype or k.ndim != 4:
            raise InvalidArgumentError(
                f"KVCache: k is {list(k.shape)} {k.dtype}. "
                f"Pass [sequences, heads, tokens, dim] in {self._dtype}."
            )
        named = {"sequences": sequences, "cu_seqlens": cu_seqlens}
        return self._state() | {n: self._integers(n, x) for n, x in named.items() if x is not None}

    def _integers(self, name: str, given: Integers) -> Tensor:
        if isinstance(given, Tensor):
            return given
        if not isinstance(given, (list, tuple, range)) or any(type(x) is not int for x in given):
            raise InvalidArgumentError(
                f"KVCache: {name} is {given!r}. Pass a list of integers, or a tensor."
            )
        return torch.tensor(given, dtype=torch.int64, device=self.device)

    def _look(self, always: bool, tokens: int = 0) -> int | None:
        """Raises if a GPU refused the last call. It is asked only if it may have.

        Returns a bound on the lengths there, unless a graph may run without the host.
        """
        if not self._lengths.is_cuda:
            return None
        if torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing():
            self._in_graphs = True
            return None
        self._sent += tokens
        if always or self._in_graphs or self._may_be_full():
            self.check()
        return self._longest + self._sent

    def _may_be_full(self) -> bool:
        def pages_for(tokens: int) -> int:
            return len(self._lengths) * -(-tokens // self._page_size)

        longest = self._longest + self._sent
        pages = min(self._used_pages + pages_for(self._sent), pages_for(longest))
        return longest > self._max_tokens or (self._table is not None and pages > self._pages)


def _checked(rotary: Rotary, max_tokens: int, dim: int, device: torch.device) -> Rotary:
    if not isinstance(rotary, Rotary):
        raise InvalidArgumentError(
            f"KVCache: rotary is a {type(rotary).__name__}. Pass a foveal.Rotary."
        )
    check_tensors("KVCache", {"cos": rotary.cos, "sin": rotary.sin})
    shape = rotary.cos.shape
    if len(shape) != 2 or shape[0] < max_tokens or 2 * shape[1] > dim or rotary.sin.shape != shape:
        raise InvalidArgumentError(
            f"KVCache: cos is {list(shape)} and sin is {list(rotary.sin.shape)}. Pass "
            f"[positions, pairs] for both: at least {max_tokens}, and at most {dim // 2}."
        )
    dtype = torch.float32 if rotary.cos.dtype == torch.float64 else None
    cos, sin = (x.to(device=device, dtype=dtype) for x in (rotary.cos, rotary.sin))
    return Rotary(cos, sin, bool(rotary.interleaved))
