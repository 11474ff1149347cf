"""The biases for sequences that are packed into a batch of 1, with their keys end to end."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from foveal._errors import InvalidArgumentError
from foveal._options import Tensors
from foveal.compat.xformers.ops.fmha._biases import (
    ALL_KEYS,
    CAUSAL_FROM_BOTTOM,
    CAUSAL_FROM_TOP,
    AttentionBias,
    Band,
    LastKeys,
    additive,
)
from foveal.compat.xformers.ops.fmha._lengths import Device, _SeqLenInfo

if TYPE_CHECKING:
    from typing_extensions import Self


class _BlindQueriesError(InvalidArgumentError, RuntimeError):
    """Upstream raises a RuntimeError for it."""


@dataclasses.dataclass(eq=False)
class Blocks(AttentionBias):
    """Each block of queries sees its own block of keys, within the band."""

    q_seqinfo: _SeqLenInfo
    k_seqinfo: _SeqLenInfo

    def __post_init__(self) -> None:
        blocks = [len(list(info.intervals())) for info in (self.q_seqinfo, self.k_seqinfo)]
        if blocks[0] != blocks[1]:
            raise InvalidArgumentError(
                f"{type(self).__name__}: there are {blocks[0]} blocks of queries but {blocks[1]} "
                "of keys. Pass a length of each for every sequence."
            )

    def to(self, device: Device) -> Self:
        fields = {n: x for n, x in vars(self).items() if isinstance(x, (Tensor, _SeqLenInfo))}
        moved: dict[str, Any] = {name: x.to(device) for name, x in fields.items()}
        return dataclasses.replace(self, **moved)

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> Tensor:
        self._check_within(*shape[-2:])
        rows = list(self._key_rows())
        if any(len(keys) and not 0 <= keys.min() <= keys.max() < shape[-1] for keys in rows):
            raise InvalidArgumentError(
                f"materialize: a page lies outside the {shape[-1]} keys. Count those of all pages."
            )
        visible = torch.zeros(*shape[-2:], dtype=torch.bool, device=device)
        for (begin, end), keys in zip(self.q_seqinfo.intervals(), rows, strict=True):
            visible[begin:end, keys.to(device)] = self._band().visible(
                end - begin, len(keys), device
            )
        return additive(visible, dtype).expand(*shape)

    def _band(self) -> Band:
        return ALL_KEYS

    def _sizes(self) -> Iterator[tuple[int, int]]:
        """The queries and the keys of each block."""
        for queries, keys in zip(
            self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True
        ):
            yield queries[1] - queries[0], keys[1] - keys[0]

    def _key_rows(self) -> Iterator[Tensor]:
        return (torch.arange(*interval) for interval in self.k_seqinfo.intervals())

    def _least_keys(self) -> int:
        return self.k_seqinfo._end

    def _check_within(self, queries: int, keys: int) -> None:
        if queries < self.q_seqinfo._end or keys < self._least_keys():
            raise InvalidArgumentError(
                f"{type(self).__name__} spans {self.q_seqinfo._end} queries and "
                f"{self._least_keys()} keys, but there are {queries} and {keys}. "
                "Pass the tensors that it describes."
            )

    def _add_tensors(self, tensors: Tensors) -> None:
        tensors["cu_seqlens_q"] = self.q_seqinfo.seqstart
        tensors["cu_seqlens_k"] = self.k_seqinfo.seqstart


@dataclasses.dataclass(eq=False)
class BlockDiagonalMask(Blocks):
    """Each sequence sees all of its own keys."""

    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqlen: Sequence[int] | None = None,
        *,
        device: Device | None = None,
    ) -> Self:
        queries = _SeqLenInfo.from_seqlens(q_seqlen, device=device)
        keys = queries if kv_seqlen is None else _SeqLenInfo.from_seqlens(kv_seqlen, device=device)
        return cls(queries, keys)

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Self, Tensor]:
        """The mask of some [batch, tokens, ...] tensors, and all their tokens as a batch of 1."""
        info, joined = _joined(tensors)
        return cls(info, info, [len(x) for x in tensors]), joined

    @classmethod
    def from_tensor_lists_qkv(
        cls,
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple[Self, Tensor, Tensor, Tensor | None]:
        batch_sizes = [len(x) for x in tensors_q]
        if batch_sizes != [len(x) for x in tensors_k] or (
            tensors_v is not None
            and [x.shape[:2] for x in tensors_k] != [x.shape[:2] for x in tensors_v]
        ):
            raise InvalidArgumentError(
                "from_tensor_lists_qkv: the lists differ in their batches, or k and v in their "
                "tokens. Pass a k and a v for each q."
            )
        (queries, q), (keys, k) = _joined(tensors_q), _joined(tensors_k)
        v = None if tensors_v is None else _joined(tensors_v)[1]
        return cls(queries, keys, batch_sizes), q, k, v

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def split(self, tensor: Tensor) -> list[Tensor]:
        """Undoes `from_tensor_list`."""
        if self.q_seqinfo.seqstart_py != self.k_seqinfo.seqstart_py:
            raise InvalidArgumentError(
                "split: queries and keys differ in length. Call split_queries or split_kv."
            )
        return self.split_queries(tensor)

    def make_causal(self) -> BlockDiagonalCausalMask:
        return BlockDiagonalCausalMask(*self._blocks())

    def make_causal_from_bottomright(self) -> BlockDiagonalCausalFromBottomRightMask:
        return BlockDiagonalCausalFromBottomRightMask(*self._blocks())

    def make_local_attention(self, window_size: int) -> BlockDiagonalCausalLocalAttentionMask:
        return BlockDiagonalCausalLocalAttentionMask(*self._blocks(), window_size)

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> BlockDiagonalCausalLocalAttentionFromBottomRightMask:
        return BlockDiagonalCausalLocalAttentionFromBottomRightMask(*self._blocks(), window_size)

    def _blocks(self) -> tuple[_SeqLenInfo, _SeqLenInfo, Sequence[int] | None]:
        return self.q_seqinfo, self.k_seqinfo, self._batch_sizes


def _joined(tensors: Sequence[Tensor]) -> tuple[_SeqLenInfo, Tensor]:
    joined = torch.cat([x.flatten(0, 1) for x in tensors])[None]
    lengths = [x.shape[1] for x in tensors for _ in range(len(x))]
    return _SeqLenInfo.from_seqlens(lengths, device=joined.device), joined


class BlockDiagonalCausalMask(BlockDiagonalMask):
    """Causal, with each block's first query level with its first key."""

    def _band(self) -> Band:
        return CAUSAL_FROM_TOP


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    """Causal, with each block's last query level with its last key."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(keys < queries for queries, keys in self._sizes()):
            raise InvalidArgumentError(
                f"{type(self).__name__}: a block has fewer keys than queries, some of which would "
                "see none. Pass at least as many keys."
            )

    def _band(self) -> Band:
        return CAUSAL_FROM_BOTTOM


@dataclasses.dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionMask(LastKeys, BlockDiagonalCausalMask):
    """A query sees only its last `_window_size` keys."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(queries - self._window_size >= keys for queries, keys in self._sizes()):
            raise _BlindQueriesError(
                f"{type(self).__name__}: a block's last query would see no key within "
                f"{self._window_size}. Pass more keys, or a wider window."
            )


@dataclasses.dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(
    LastKeys, BlockDiagonalCausalFromBottomRightMask
):
    """A query sees only its last `_window_size` keys."""
