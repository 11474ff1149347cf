"""Matrix products that run while their operands or results travel. Rows are shared out evenly."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from foveal.distributed._team import Team, Transfer


def rows_of(team: Team, rows: int, member: int) -> slice:
    return slice(rows // len(team) * member, rows // len(team) * (member + 1))


def start_gather(team: Team, whole: Tensor) -> Transfer:
    """Fills the other members' rows. This one's must be there."""
    shares, others = [whole[rows_of(team, len(whole), m)] for m in range(len(team))], team.others()
    return team.exchange(
        {m: [shares[team.index]] for m in others}, {m: [shares[m]] for m in others}
    )


def start_scatter(team: Team, partial: Tensor) -> Callable[[Tensor], object]:
    """Returns what writes this member's rows of the members' sum. That is taken in float32, in a
    fixed order."""
    shares = [partial[rows_of(team, len(partial), m)] for m in range(len(team))]
    parts, others = partial.new_empty((len(team), *shares[0].shape)), team.others()
    transfer = team.exchange({m: [shares[m]] for m in others}, {m: [parts[m]] for m in others})
    parts[team.index] = shares[team.index]

    def finish(result: Tensor) -> object:
        transfer.wait()
        return result.copy_(parts.sum(0))

    return finish


def gather_and_multiply(
    team: Team, whole: Tensor, multiply: Callable[..., object], beside: Sequence[Tensor] = ()
) -> None:
    """The members' rows go round a ring, and multiply(rows, *beside) is called as each arrive.

    `beside` are small tensors that travel with them, such as a scale.
    """
    for step in range(len(team)):
        rows, coming = (
            rows_of(team, len(whole), (team.index - x) % len(team)) for x in (step, step + 1)
        )
        next_beside, transfer = [x.new_empty(x.shape) for x in beside], None
        if step + 1 < len(team):
            transfer = team.pass_on([whole[rows], *beside], [whole[coming], *next_beside])
        multiply(rows, *beside)
        if transfer is not None:
            transfer.wait()
        beside = next_beside


def multiply_and_scatter(
    team: Team, result: Tensor, multiply: Callable[[slice], Tensor], pieces: int
) -> None:
    """multiply(columns) gives all rows of those. A piece travels while the next is computed."""
    # cuBLASLt is fastest on columns that start on 16 bytes.
    width = max(16, -(-result.shape[1] // (16 * pieces)) * 16)
    columns = [slice(x, min(x + width, result.shape[1])) for x in range(0, result.shape[1], width)]
    for piece, finish in [(x, start_scatter(team, multiply(x))) for x in columns]:
        finish(result[:, piece])
