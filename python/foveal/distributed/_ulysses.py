"""The all-to-all that trades a share of the tokens for a share of the heads, and back."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from torch import Tensor

from foveal.distributed._codecs import Plain
from foveal.distributed._team import Team
from foveal.distributed._tokens import Span, joined

Heads = Sequence[slice]
"""Those that each member of the team takes."""


def rounds_of(kv_heads: int, members: int) -> list[Heads]:
    """K/V heads, in two rounds if each member has two. One travels while the other is used."""
    rounds = 2 if members > 1 and kv_heads >= 2 * members else 1
    edges = [kv_heads * i // (members * rounds) for i in range(members * rounds + 1)]
    shares = [slice(*edges[i : i + 2]) for i in range(members * rounds)]
    return [shares[i::rounds] for i in range(rounds)]


@dataclasses.dataclass(frozen=True)
class AllToAll:
    """For queries or for keys. Each method starts a transfer, and returns what finishes it."""

    team: Team
    first_rank: int
    """Of the team, as the spans count them."""
    lengths: Sequence[int]
    """Of each member."""
    runs: Sequence[Sequence[Span]]
    """The team's tokens."""

    def to_heads(self, operand: Plain, heads: Heads) -> Callable[[], list[Tensor]]:
        """Gives this member's heads of each run."""
        own, others = heads[self.team.index], self.team.others()
        parcels = {m: [operand.room(own, self.lengths[m])] for m in others}
        transfer = self.team.exchange({m: [operand.parcel(heads[m])] for m in others}, parcels)

        def finish() -> list[Tensor]:
            transfer.wait()
            arrived = parcels | {self.team.index: [operand.parcel(own)]}
            shares = {
                self.first_rank + m: operand.unpacked(x, own, self.lengths[m])
                for m, [x] in arrived.items()
            }
            return [
                joined([shares[s.rank].narrow(2, s.offset, s.length) for s in run], 2)
                for run in self.runs
            ]

        return finish

    def to_tokens(
        self, results: Sequence[Tensor], heads: Heads, like: Plain
    ) -> Callable[[], list[Tensor]]:
        """From this member's heads of each run, gives each member's heads of this one's tokens."""
        index, others = self.team.index, self.team.others()
        pieces: list[list[Tensor]] = [[] for _ in self.lengths]
        for run, x in zip(self.runs, results, strict=True):
            for span, piece in zip(run, x.split([s.length for s in run], 2), strict=True):
                pieces[span.rank - self.first_rank].append(piece)
        shares = [joined(x or [like.room(heads[index], 0)], 2) for x in pieces]
        parcels = {m: [like.room(heads[m], self.lengths[index])] for m in others}
        transfer = self.team.exchange({m: [shares[m]] for m in others}, parcels)

        def finish() -> list[Tensor]:
            transfer.wait()
            return [shares[m] if m == index else parcels[m][0] for m in range(len(self.team))]

        return finish


def all_heads(rounds: Sequence[Callable[[], list[Tensor]]]) -> Tensor:
    """Finishes `to_tokens` of every round. Heads lie inside tokens, as a model wants them."""
    members = zip(*[finish() for finish in rounds], strict=True)
    return joined([x.transpose(1, 2) for parts in members for x in parts], 2).transpose(1, 2)
