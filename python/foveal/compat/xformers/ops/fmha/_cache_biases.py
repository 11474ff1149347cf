"""The biases for packed queries whose keys lie in a cache: padded, gappy, or either in pages.

Slots that belong to no block may hold anything. All masks are aligned at the bottom right.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from foveal._errors import InvalidArgumentError
from foveal._options import STORED, Tensors
from foveal.compat._calls import split_pages
from foveal.compat.xformers.ops.fmha._biases import (
    CAUSAL_FROM_BOTTOM,
    Band,
    LastKeys,
    NearKeys,
)
from foveal.compat.xformers.ops.fmha._block_biases import Blocks
from foveal.compat.xformers.ops.fmha._lengths import (
    Device,
    _GappySeqInfo,
    _PaddedSeqLenInfo,
    _SeqLenInfo,
)

if TYPE_CHECKING:
    from typing_extensions import Self

PagedPadded = TypeVar("PagedPadded", bound="PagedBlockDiagonalPaddedKeysMask")
PagedGappy = TypeVar("PagedGappy", bound="PagedBlockDiagonalGappyKeysMask")


def _padded(
    q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], device: Device | None
) -> tuple[_SeqLenInfo, _PaddedSeqLenInfo]:
    return (
        _SeqLenInfo.from_seqlens(q_seqlen, device=device),
        _PaddedSeqLenInfo.from_seqlens_padded(kv_seqlen, kv_padding, device=device),
    )


class BlockDiagonalPaddedKeysMask(Blocks):
    """Block b has the first `kv_seqlen[b]` keys from `b * kv_padding` on."""

    k_seqinfo: _PaddedSeqLenInfo

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: object = None,
        *,
        device: Device | None = None,
    ) -> Self:
        """`causal_diagonal` has no effect, as upstream."""
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen, device))

    def make_paged(
        self, block_tables: Tensor, page_size: int, paged_type: type[PagedPadded]
    ) -> PagedPadded:
        """It shares the tensor of lengths."""
        given, room = self.k_seqinfo, _row_keys(block_tables, page_size)
        keys = given.from_seqlens_padded(given.seqlen_py, room, device=given.seqlen.device)
        keys.seqlen = given.seqlen
        return paged_type(self.q_seqinfo, keys, block_tables, page_size)

    def _add_tensors(self, tensors: Tensors) -> None:
        super()._add_tensors(tensors)
        tensors["key_lengths"] = self.k_seqinfo.seqlen


@dataclasses.dataclass(eq=False)
class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    """The same, and causal."""

    causal_diagonal: Any = None

    def _band(self) -> Band:
        return CAUSAL_FROM_BOTTOM


@dataclasses.dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionPaddedKeysMask(LastKeys, BlockDiagonalPaddedKeysMask):
    """Causal, and a query sees only its last `_window_size` keys."""

    @classmethod
    def from_seqlens_local(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        window_size: int,
        *,
        device: Device | None = None,
    ) -> Self:
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen, device), window_size)


@dataclasses.dataclass(eq=False)
class BlockDiagonalLocalAttentionPaddedKeysMask(NearKeys, BlockDiagonalPaddedKeysMask):
    """A query sees its level key, and so many before and after it."""

    @classmethod
    def from_seqlens_local(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        window_left: int,
        window_right: int,
        *,
        device: Device | None = None,
    ) -> Self:
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen, device), window_left, window_right)


class BlockDiagonalGappyKeysMask(Blocks):
    """Block b has `kv_seqlen[b]` keys from `kv_seqstarts[b]` on. Blocks may overlap."""

    k_seqinfo: _GappySeqInfo

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqstarts: Sequence[int],
        kv_seqlen: Sequence[int],
        *,
        device: Device | None = None,
    ) -> Self:
        """`kv_seqstarts` ends with the count of all keys."""
        keys = _GappySeqInfo.from_seqlens_gappy(kv_seqstarts, kv_seqlen, False, device=device)
        return cls(_SeqLenInfo.from_seqlens(q_seqlen, device=device), keys)

    def make_paged(
        self,
        block_tables: Tensor,
        page_size: int,
        notional_padding: int,
        paged_type: type[PagedGappy],
    ) -> PagedGappy:
        """Row b of the table stands for the keys from `b * notional_padding` on."""
        given = self.k_seqinfo
        starts = [x - b * notional_padding for b, x in enumerate(given.seqstart_py[:-1])]
        device = given.seqstart.device
        keys = _GappySeqInfo.from_seqlens_gappy(starts, given.seqlen_py, True, device=device)
        rows = torch.arange(len(starts), dtype=torch.int32, device=device)
        keys.seqstart = given.seqstart[:-1] - rows * notional_padding
        keys.seqlen = keys.seqstart + given.seqlen
        return paged_type(self.q_seqinfo, keys, block_tables, page_size)

    def _add_tensors(self, tensors: Tensors) -> None:
        tensors["cu_seqlens_q"] = self.q_seqinfo.seqstart
        tensors["key_starts"] = self.k_seqinfo.seqstart[:-1]
        tensors["key_lengths"] = self.k_seqinfo.seqlen


class BlockDiagonalCausalWithOffsetGappyKeysMask(BlockDiagonalGappyKeysMask):
    """The same, and causal."""

    def _band(self) -> Band:
        return CAUSAL_FROM_BOTTOM


def _row_keys(block_tables: Tensor, page_size: int) -> int:
    if not isinstance(block_tables, Tensor) or block_tables.ndim != 2 or page_size <= 0:
        raise InvalidArgumentError(
            "block_tables or page_size is malformed. Pass a [blocks, pages] tensor, and a size "
            "above 0."
        )
    return block_tables.shape[1] * page_size


@dataclasses.dataclass(eq=False)
class _Pages(Blocks):
    """Key t of block b's row is key `t % page_size` of page `block_tables[b, t // page_size]`."""

    k_seqinfo: _GappySeqInfo
    block_tables: Tensor
    page_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        ends, room = self.k_seqinfo.seqlen_py, _row_keys(self.block_tables, self.page_size)
        if len(self.block_tables) != len(ends) or max(ends, default=0) > room:
            raise InvalidArgumentError(
                f"{type(self).__name__}: block_tables is {list(self.block_tables.shape)}, but "
                f"{len(ends)} blocks reach up to key {max(ends, default=0)}. Pass a row of pages "
                "for each."
            )

    def _starts(self) -> Sequence[int]:
        return [0] * len(self.block_tables)

    def _key_rows(self) -> Iterator[Tensor]:
        rows = zip(self.block_tables.cpu(), self._starts(), self.k_seqinfo.seqlen_py, strict=True)
        for pages, begin, end in rows:
            keys = torch.arange(begin, end)
            yield pages[keys // self.page_size] * self.page_size + keys % self.page_size

    def _least_keys(self) -> int:
        return 0  # Only the table knows.

    def _add_tensors(self, tensors: Tensors) -> None:
        if (keys := tensors["k"].shape[1]) % self.page_size != 0:
            raise InvalidArgumentError(
                f"attention: there are {keys} keys. Pass whole pages of {self.page_size}."
            )
        for name in tensors.keys() & STORED:
            x = tensors[name]
            tensors[name] = x.view(keys // self.page_size, self.page_size, *x.shape[2:])
        tensors["cu_seqlens_q"] = self.q_seqinfo.seqstart
        tensors["key_lengths"] = self.k_seqinfo.seqlen
        tensors["page_table"] = self.block_tables
        split_pages(tensors)


class PagedBlockDiagonalPaddedKeysMask(_Pages):
    """Block b has the first `kv_seqlen[b]` keys of its row of pages."""

    k_seqinfo: _PaddedSeqLenInfo

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: Device | None = None,
    ) -> Self:
        infos = _padded(q_seqlen, _row_keys(block_tables, page_size), kv_seqlen, device)
        return cls(*infos, block_tables, page_size)


class PagedBlockDiagonalCausalWithOffsetPaddedKeysMask(PagedBlockDiagonalPaddedKeysMask):
    """The same, and causal."""

    def _band(self) -> Band:
        return CAUSAL_FROM_BOTTOM


class PagedBlockDiagonalGappyKeysMask(_Pages):
    """Block b has `kv_seqlen[b]` keys of its row of pages, from `kv_seqstarts[b]` on."""

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqstarts: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: Device | None = None,
    ) -> Self:
        keys = _GappySeqInfo.from_seqlens_gappy(kv_seqstarts, kv_seqlen, True, device=device)
        return cls(_SeqLenInfo.from_seqlens(q_seqlen, device=device), keys, block_tables, page_size)

    def _starts(self) -> Sequence[int]:
        return self.k_seqinfo.seqstart_py

    def _add_tensors(self, tensors: Tensors) -> None:
        super()._add_tensors(tensors)
        tensors["key_starts"] = self.k_seqinfo.seqstart
        tensors["key_lengths"] = self.k_seqinfo.seqlen - self.k_seqinfo.seqstart


class PagedBlockDiagonalCausalWithOffsetGappyKeysMask(PagedBlockDiagonalGappyKeysMask):
    """The same, and causal."""

    def _band(self) -> Band:
        return CAUSAL_FROM_BOTTOM
