"""Where the blocks of a bias lie: on the host for `materialize`, and on the device for the kernels.

A caller may change the tensors in place, as CUDA graphs need, so a call takes no length from the
lists.
"""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias

import torch
from torch import Tensor

from foveal._errors import InvalidArgumentError

if TYPE_CHECKING:
    from typing_extensions import Self

Device: TypeAlias = torch.device | str | int


def counts(name: str, given: Iterable[int], most: int = 2**31 - 1) -> list[int]:
    try:
        numbers = [operator.index(x) for x in given]
    except TypeError:
        numbers = [-1]
    if not all(0 <= x <= most for x in numbers):
        raise InvalidArgumentError(f"{name} is {given!r}. Pass integers from 0 to {most}.")
    return numbers


def _on_device(numbers: list[int], device: Device | None) -> Tensor:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    # From pinned memory, the copy does not wait for the GPU.
    pinned = torch.device(device).type == "cuda"
    staged = torch.tensor(numbers, dtype=torch.int32, device="cpu", pin_memory=pinned)
    return staged.to(device, non_blocking=pinned)


@dataclasses.dataclass(eq=False)
class _SeqLenInfo:
    """Blocks that lie end to end. `seqstart` also has the end of the last."""

    seqstart: Tensor
    max_seqlen: int
    min_seqlen: int
    seqstart_py: list[int]

    def __post_init__(self) -> None:
        # Reading it from the list would compile a graph for each count of blocks.
        self._end = self.seqstart_py[-1] if self.seqstart_py else 0

    @staticmethod
    def from_seqlens(seqlens: Iterable[int], *, device: Device | None = None) -> _SeqLenInfo:
        lengths = counts("a list of lengths", seqlens)
        return _SeqLenInfo(*_fields([0, *itertools.accumulate(lengths)], lengths, device))

    def from_seqlens_inplace(self, seqlens: Iterable[int]) -> None:
        """For as many blocks as before."""
        self._take(self.from_seqlens(seqlens, device=self.seqstart.device))

    def _take(self, other: _SeqLenInfo) -> None:
        if type(other) is not type(self) or len(other.seqstart_py) != len(self.seqstart_py):
            raise InvalidArgumentError(
                "a mask's blocks cannot change in kind or number in place. Make a new mask."
            )
        for name, x in vars(other).items():
            setattr(self, name, getattr(self, name).copy_(x) if isinstance(x, Tensor) else x)

    def intervals(self) -> Iterator[tuple[int, int]]:
        return itertools.pairwise(self.seqstart_py)

    def to(self, device: Device) -> Self:
        tensors = {name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return dataclasses.replace(self, **tensors)  # type: ignore[arg-type]

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        """The blocks of [1, tokens, ...], with `batch_sizes` of equally long ones to a tensor."""
        starts = self.seqstart_py
        if x.shape[:2] != (1, starts[-1]):
            raise InvalidArgumentError(
                f"split: the tensor has shape {list(x.shape)}. Pass [1, {starts[-1]}, ...]."
            )
        firsts = [0, *itertools.accumulate(batch_sizes)] if batch_sizes else range(len(starts))
        return [
            x[0, starts[first] : starts[end]].unflatten(
                0, (end - first, starts[first + 1] - starts[first] if end > first else 0)
            )
            for first, end in itertools.pairwise(firsts)
        ]


@dataclasses.dataclass(eq=False)
class _GappySeqInfo(_SeqLenInfo):
    """Blocks that lie anywhere. `seqstart` also has the count of all keys."""

    seqlen: Tensor
    seqlen_py: list[int]

    @staticmethod
    def from_seqlens_gappy(
        seqstarts: Iterable[int],
        seqlens: Iterable[int],
        paged: bool,
        *,
        device: Device | None = None,
    ) -> _GappySeqInfo:
        starts, lengths = counts("kv_seqstarts", seqstarts), counts("kv_seqlen", seqlens)
        ends = [start + length for start, length in zip(starts, lengths, strict=False)]
        if len(starts) != len(lengths) + (not paged) or (
            not paged and max([0, *ends]) > starts[-1]
        ):
            raise InvalidArgumentError(
                f"kv_seqstarts is {starts} and kv_seqlen is {lengths}. Pass a start for each block"
                + ("." if paged else ", and then the count of keys that they all lie within.")
            )
        kind, stored = (_PagedGappySeqInfo, ends) if paged else (_GappySeqInfo, lengths)
        return kind(*_fields(starts, lengths, device), _on_device(stored, device), stored)

    def intervals(self) -> Iterator[tuple[int, int]]:
        return ((x, x + n) for x, n in zip(self.seqstart_py, self.seqlen_py, strict=False))


class _PagedGappySeqInfo(_GappySeqInfo):
    """Each block lies in a row of its own. `seqlen` has their ends, and `seqstart` nothing more."""

    def intervals(self) -> Iterator[tuple[int, int]]:
        return zip(self.seqstart_py, self.seqlen_py, strict=True)


@dataclasses.dataclass(eq=False)
class _PaddedSeqLenInfo(_GappySeqInfo):
    """Blocks that start `padding` apart."""

    padding: int

    @staticmethod
    def from_seqlens_padded(
        seqlens: Iterable[int], padding: int, *, device: Device | None = None
    ) -> _PaddedSeqLenInfo:
        [padding] = counts("kv_padding", [padding])
        lengths = counts("kv_seqlen", seqlens, most=padding)
        starts = [block * padding for block in range(len(lengths) + 1)]
        fields = _fields(starts, lengths, device)
        return _PaddedSeqLenInfo(*fields, _on_device(lengths, device), lengths, padding)

    def from_seqlens_padded_inplace(self, seqlens: Iterable[int]) -> None:
        """For as many blocks as before."""
        self._take(self.from_seqlens_padded(seqlens, self.padding, device=self.seqstart.device))


def _fields(
    starts: list[int], lengths: list[int], device: Device | None
) -> tuple[Tensor, int, int, list[int]]:
    return _on_device(starts, device), max(lengths, default=0), min(lengths, default=0), starts
