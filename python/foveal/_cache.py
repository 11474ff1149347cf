"""`KVCache`. The core keeps its books, on the device; this allocates, and knows when to look."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias, overload

import torch
from torch import Tensor

from foveal import _core
from foveal._attention import attention
from foveal._cache_stores import Storage, Store, positive
from foveal._errors import InvalidArgumentError, UnsupportedError
from foveal._operation import Operation
from foveal._options import CacheOptions
from foveal._tensors import check_tensors

if TYPE_CHECKING:
    from typing_extensions import Unpack

Integers: TypeAlias = Tensor | Sequence[int]

_BOOKS = """
    Tensor(a!) lengths, Tensor(b!) ledger, Tensor(c!)? page_table, int page_size, int max_tokens,
    Tensor? sequences
"""
_append = Operation(
    "cache_append",
    f"""{_BOOKS}, Tensor k, Tensor v, Tensor? q, Tensor? cu_seqlens, Tensor? cos, Tensor? sin,
    bool interleaved, Tensor(d!) keys, Tensor(e!) values, Tensor(f!)? k_coefficients,
    Tensor(g!)? v_coefficients, Tensor(h!) key_lengths, Tensor(i!)? rotated_q""",
)
_truncate = Operation("cache_truncate", f"{_BOOKS}, Tensor length")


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
        self._rotary = rotary and _checked(rotary, max_tokens, dim, self.device)
        # What the host knows without asking a GPU: upper bounds, or nothing once graphs may run.
        self._longest = self._used_pages = 0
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
        check_tensors("KVCache", {"q": q})
        index, offsets = (
            self._integers("sequences", sequences),
            self._integers("cu_seqlens", cu_seqlens),
        )
        # On a GPU it is this copy that turns NaN, if a graph finds no room.
        rotated = torch.empty_like(q) if self._rotary or q.is_cuda else None
        lengths = self._append(q, rotated, k, v, index, offsets)
        if index is None and offsets is not None:  # Packed queries have no batch axis to go by.
            index = torch.arange(len(self._lengths), device=self.device)
        arguments: dict[str, Any] = {"causal": "bottom_right", **options, **self._operands()}
        try:
            return attention(
                q if rotated is None else rotated,
                key_lengths=lengths,
                cache_index=index,
                cu_seqlens=offsets,
                return_lse=return_lse,
                **arguments,
            )
        except Exception:
            self.truncate(lengths - (k.shape[2] if offsets is None else offsets.diff()), index)
            raise

    def append(
        self,
        k: Tensor,
        v: Tensor,
        *,
        sequences: Integers | None = None,
        cu_seqlens: Integers | None = None,
    ) -> None:
        """`attend` without the attention."""
        index, offsets = (
            self._integers("sequences", sequences),
            self._integers("cu_seqlens", cu_seqlens),
        )
        self._append(None, None, k, v, index, offsets)

    def truncate(self, length: int | Integers, sequences: Integers | None = None) -> None:
        """Keeps at most the first `length` tokens of the sequences, and frees the other pages."""
        index = self._integers("sequences", sequences)
        if isinstance(length, int):
            count = (self._lengths if index is None else index).numel()
            kept: Tensor | None = self._lengths.new_full((count,), max(-1, min(length, 2**30)))
        else:
            kept = self._integers("length", length)
        _truncate("KVCache", **self._books(index), length=kept)
        self._look(always=True)

    def check(self) -> None:
        """Waits for the GPU, and raises the error of any call that was refused within a graph."""
        longest = self._lengths.max()[None]
        *status, self._longest = torch.cat([self._ledger[:4], longest]).tolist()
        self._used_pages = status[0]
        if status[1] != 0:
            self._ledger[1:4] = 0
            _core.check_cache(*status)

    def read(self, sequence: int) -> tuple[Tensor, Tensor]:
        """The k and v that attention sees, as float32 [kv_heads, tokens, dim]. k is rotated."""
        if sequence not in range(len(self._lengths)):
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

    def _operands(self) -> dict[str, Any]:
        return {
            "k": self._keys.codes,
            "v": self._values.codes,
            "k_coefficients": self._keys.coefficients,
            "v_coefficients": self._values.coefficients,
            "page_table": self._table,
        }

    def _integers(self, name: str, given: Integers | None) -> Tensor | None:
        if given is None or isinstance(given, Tensor):
            return given
        if not isinstance(given, (list, tuple, range)) or any(type(x) is not int for x in given):
            raise InvalidArgumentError(
                f"KVCache: {name} is {given!r}. Pass a list of integers, or a tensor."
            )
        return torch.tensor(given, dtype=torch.int64, device=self.device)

    def _books(self, index: Tensor | None) -> dict[str, Any]:
        return {
            "lengths": self._lengths,
            "ledger": self._ledger,
            "page_table": self._table,
            "page_size": self._page_size,
            "max_tokens": self._max_tokens,
            "sequences": index,
        }

    def _append(
        self,
        q: Tensor | None,
        rotated: Tensor | None,
        k: Tensor,
        v: Tensor,
        index: Tensor | None,
        offsets: Tensor | None,
    ) -> Tensor:
        """Returns the sequences' new lengths."""
        check_tensors("KVCache", {"k": k})
        if k.dtype != self._dtype or k.ndim != 4:
            raise InvalidArgumentError(
                f"KVCache: k is {list(k.shape)} {k.dtype}. "
                f"Pass [sequences, heads, tokens, dim] in {self._dtype}."
            )
        lengths = self._lengths.new_empty(
            k.shape[0] if offsets is None else max(0, offsets.numel() - 1)
        )
        rotary = self._rotary
        _append(
            "KVCache",
            **self._books(index),
            k=k,
            v=v,
            q=q,
            cu_seqlens=offsets,
            cos=rotary.cos if rotary else None,
            sin=rotary.sin if rotary else None,
            interleaved=rotary.interleaved if rotary else False,
            keys=self._keys.codes,
            values=self._values.codes,
            k_coefficients=self._keys.coefficients,
            v_coefficients=self._values.coefficients,
            key_lengths=lengths,
            rotated_q=rotated,
        )
        self._look(always=index is not None or offsets is not None, tokens=k.shape[2])
        return lengths

    def _look(self, always: bool, tokens: int = 0) -> None:
        """Raises if a GPU refused the last call. It is asked only if it may have."""
        if not self._lengths.is_cuda:
            return
        if torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing():
            self._in_graphs = True
            return
        self._longest += tokens
        if self._pages:
            self._used_pages += len(self._lengths) * -(-tokens // self._page_size)
        full = self._longest > self._max_tokens or self._used_pages > self._pages
        if always or full or self._in_graphs:
            self.check()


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
    return Rotary(rotary.cos.to(device), rotary.sin.to(device), rotary.interleaved)
