"""Makes all ranks raise together, before any of them waits for data that will never come."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.distributed as dist

from foveal._errors import InvalidArgumentError, UnsupportedError
from foveal.distributed._team import Team

Description = tuple[Mapping[str, object], object]
"""What must be equal on all ranks, by name, and what may differ."""


def agree(operation: str, teams: Sequence[Team], describe: Callable[[], Description]) -> list[Any]:
    """Returns what may differ, of each rank. `describe` may raise for bad arguments.

    The teams are the axes of a grid, the outer one first.
    """
    record: dict[str, Any] = {"rank": dist.get_rank()}
    failure = None
    try:
        shared, record["own"] = describe()
        record["same"] = {name: repr(x) for name, x in {"operation": operation, **shared}.items()}
    except Exception as error:
        failure = error
        record |= {"error": str(error), "unsupported": isinstance(error, UnsupportedError)}
    records = [record]
    for team in reversed(teams):
        records = [x for part in team.collect(records) for x in part]
    if failure is not None:
        raise failure

    for other in (x for x in records if "error" in x):
        kind = UnsupportedError if other["unsupported"] else InvalidArgumentError
        raise kind(f"on rank {other['rank']}, {other['error']}")
    first = records[0]
    for other in records:
        for name in (x for x in first["same"] if first["same"][x] != other["same"].get(x)):
            raise InvalidArgumentError(
                f"{operation}: the ranks disagree on {name}: {first['same'][name]} on rank "
                f"{first['rank']}, but {other['same'].get(name)} on rank {other['rank']}. "
                "Make it the same on all."
            )
    return [x["own"] for x in records]
