"""Which tokens of the sequence each rank holds."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from foveal._errors import InvalidArgumentError
from foveal._tensors import check_tensors, outside_graphs
from foveal.distributed._agreement import Description, agree
from foveal.distributed._team import Team

Sharding: TypeAlias = Literal["consecutive", "balanced"]


@dataclasses.dataclass(frozen=True)
class Span:
    """Tokens that are adjacent both on one rank and in the sequence."""

    rank: int
    offset: int
    """Among the rank's tokens."""
    start: int
    """In the sequence."""
    length: int


def check_sharding(sharding: object) -> None:
    if sharding not in ("consecutive", "balanced"):
        raise InvalidArgumentError(f'sharding is {sharding!r}. Pass "consecutive" or "balanced".')


def spans_of(lengths: Sequence[int], sharding: Sharding) -> list[Span]:
    """In the sequence's order. A balanced rank has its second half as far from the end as its first
    is from the start, so that all have equal work under a causal mask."""
    firsts = [n if sharding == "consecutive" else (n + 1) // 2 for n in lengths]
    places = [(rank, 0, first) for rank, first in enumerate(firsts)]
    places += [(r, firsts[r], lengths[r] - firsts[r]) for r in reversed(range(len(lengths)))]
    starts = itertools.accumulate((length for *_, length in places), initial=0)
    pairs = zip(places, starts, strict=False)
    return [Span(rank, offset, start, length) for (rank, offset, length), start in pairs if length]


def runs_of(spans: Sequence[Span]) -> list[list[Span]]:
    """Groups those that follow each other."""
    runs: list[list[Span]] = []
    for span in spans:
        if not runs or runs[-1][-1].start + runs[-1][-1].length != span.start:
            runs.append([])
        runs[-1].append(span)
    return runs


def joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    with torch.autocast(parts[0].device.type, enabled=False):  # It refuses the other 16-bit type.
        return torch.cat(list(parts), dim)


def axes_of(group: Any) -> list[Team]:
    """One team, or the ring's and Ulysses' if the group has two axes."""
    if getattr(group, "ndim", None) == 2 and hasattr(group, "get_group"):
        names = group.mesh_dim_names or ()
        is_swapped = names[:1] == ("ulysses",) or names[1:] == ("ring",)
        group = [group.get_group(axis) for axis in ((1, 0) if is_swapped else (0, 1))]
    if isinstance(group, (tuple, list)) and len(group) == 2:
        return [Team.of(x) for x in group]
    return [Team.of(group)]


def place_in(axes: Sequence[Team]) -> tuple[int, int]:
    """This rank's index, and how many there are."""
    index, count = 0, 1
    for team in axes:
        index, count = index * len(team) + team.index, count * len(team)
    return index, count


def shard(
    x: Tensor, dim: int = 2, *, group: Any = None, sharding: Sharding = "consecutive"
) -> Tensor:
    """This rank's share of a tensor that all ranks hold whole. Shares differ by a token at most."""
    check_sharding(sharding)
    rank, ranks = place_in(axes_of(group))
    lengths = [(x.shape[dim] + ranks - 1 - other) // ranks for other in range(ranks)]
    own = [x.narrow(dim, s.start, s.length) for s in spans_of(lengths, sharding) if s.rank == rank]
    return joined(own or [x.narrow(dim, 0, 0)], dim)


@outside_graphs
def gather(
    x: Tensor, dim: int = 2, *, group: Any = None, sharding: Sharding = "consecutive"
) -> Tensor:
    """The whole tensor, on every rank, from the ranks' shares. It is not differentiable."""

    def describe() -> Description:
        check_sharding(sharding)
        check_tensors("gather", {"x": x})
        if not -x.ndim <= dim < x.ndim:
            raise InvalidArgumentError(f"gather: dim is {dim}, but x has {x.ndim} axes.")
        others = list(x.movedim(dim, 0).shape[1:])
        shared = {"dim": dim % x.ndim, "the other axes": others, "the type": x.dtype}
        return shared | {"sharding": sharding}, x.shape[dim]

    axes = axes_of(group)
    lengths = agree("gather", axes, describe)
    rank, _ = place_in(axes)
    own = x.movedim(dim, 0)
    shares = [
        own if r == rank else own.new_empty((n, *own.shape[1:])) for r, n in enumerate(lengths)
    ]
    held = 1
    for team in reversed(axes):
        first = rank // (held * len(team)) * held * len(team)
        of_member = [shares[first + m * held : first + (m + 1) * held] for m in range(len(team))]
        others = team.others()
        team.exchange(
            dict.fromkeys(others, of_member[team.index]), {m: of_member[m] for m in others}
        ).wait()
        held *= len(team)
    parts = [shares[s.rank].narrow(0, s.offset, s.length) for s in spans_of(lengths, sharding)]
    return joined(parts or [own], 0).movedim(0, dim)
