"""`distributed.attention`: the ranks agree on the call, and lay its tokens and heads out."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveal import _core
from foveal._attention import explain
from foveal._errors import InvalidArgumentError, UnsupportedError
from foveal._kernel_choice import forced_kernel, refusal
from foveal._options import Causal, Precision
from foveal._tensors import check_tensors, outside_graphs
from foveal.distributed._agreement import Description, agree
from foveal.distributed._passes import Attention, Job
from foveal.distributed._ring import Band, Place, Ring
from foveal.distributed._team import Team
from foveal.distributed._tokens import Sharding, Span, axes_of, check_sharding, runs_of, spans_of
from foveal.distributed._ulysses import AllToAll

_NAME = "distributed.attention"


@outside_graphs
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Any = None,
    ulysses: int | None = None,
    sharding: Sharding = "consecutive",
    precision: Precision = "exact",
    scale: float | None = None,
    causal: Causal = False,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    key_mask: Tensor | None = None,
    deterministic: bool | None = None,
    kernel: str | None = None,
) -> Tensor:
    """This rank's share of the attention over all ranks' tokens. Every rank must call it.

    It is differentiable, once. The options that are not listed are `foveal.attention`'s, and
    `causal` and `window` go by the tokens' places in the whole sequence.

    Args:
        q, k, v: This rank's tokens, as [batch, heads, tokens, dim]. Their numbers may differ.
        group: A process group or a device mesh; by default, all ranks. Of a mesh with two axes, or
            a pair of groups, the first is the ring and the second is Ulysses'.
        ulysses: With one axis: so many neighbouring ranks trade tokens for heads, and those teams
            form a ring. 1, the default, is a plain ring, and the group's size is plain Ulysses.
        sharding: Which tokens each rank holds. See `shard`.
        key_mask: Boolean [batch, this rank's keys]. False marks padding.
    """
    options = {"precision": precision, "scale": scale, "softcap": softcap, "kernel": kernel}
    options |= {"deterministic": deterministic}
    axes = axes_of(group)
    q, k, v, key_mask = map(_arrived, (q, k, v, key_mask))

    def describe() -> Description:
        check_sharding(sharding)
        tensors = {"q": q, "k": k, "v": v}
        trains = check_tensors(_NAME, tensors, tensors)
        _check_call(q, k, v, key_mask, options | {"causal": causal, "window": window})
        _check_ulysses(ulysses, axes, q.shape[1])
        if trains and kernel is not None and precision != "exact" and len(axes[0]) > (ulysses or 1):
            raise UnsupportedError(
                f'{_NAME}: a ring trains in "exact". Pass that precision, or leave kernel unset.'
            )
        shared: dict[str, object] = {
            f"{name} without its tokens": [*x.shape[:2], x.shape[3]] for name, x in tensors.items()
        }
        shared |= {"the type": q.dtype, "the device": q.device.type, "needing gradients": trains}
        shared |= {"ulysses": ulysses or 1, "sharding": sharding, "causal": causal}
        shared |= {"window": window and tuple(window), **options}
        shared["the layout of quantised keys"] = None if trains else _layout_for(q, v, options)
        return shared, [q.shape[2], k.shape[2], key_mask is not None]

    queries, keys, has_mask = zip(*agree(_NAME, axes, describe), strict=True)
    if key_mask is None and any(has_mask):
        key_mask = k.new_ones((len(k), k.shape[2]), dtype=torch.bool)
    ring_team, team = axes if len(axes) == 2 else axes[0].runs(ulysses or 1)
    k, v = _with_heads_for(team, q, k, v)

    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    band = _band_of(causal, window, sum(queries), sum(keys))
    if band.left is None and band.right is None:  # The order of the tokens makes no difference.
        sharding = "consecutive"
    if trains and len(ring_team) > 1:  # A backward pass on merged results needs exact scores.
        options["precision"] = "exact"
    query_runs, key_runs = (_runs_by_team(x, sharding, len(team)) for x in (queries, keys))
    ring = Ring(
        ring_team,
        _places(query_runs[ring_team.index]),
        [_places(runs) for runs in key_runs],
        band,
        options,
        _layout_for(q, v, options) if len(ring_team) > 1 else None,
    )
    first = ring_team.index * len(team)
    of_queries, of_keys = (
        AllToAll(team, first, lengths[first : first + len(team)], runs[ring_team.index])
        for lengths, runs in ((queries, query_runs), (keys, key_runs))
    )
    job = Job(ring, of_queries, of_keys, q.shape[1] // k.shape[1], k.shape[1], trains)
    out: Tensor = Attention.apply(job, q, k, v, key_mask)
    return out


def _arrived(x: Any) -> Any:
    """The result of a functional collective is a wrapper, which any arithmetic takes off."""
    return x.clone() if hasattr(x, "trigger_wait") else x


def _check_call(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Any) -> None:
    """The shares may well differ in length where the whole sequences do not."""
    causal, window = options["causal"], options["window"]
    has_band = causal is True or (causal is False and window not in (None, (None, None)))
    found = explain(q, k, v, **options, diagonal="top_left" if has_band else None)
    if found.kernel is None:
        raise refusal(found, q.device)
    if q.itemsize == 1 or k.dtype != q.dtype or v.dtype != q.dtype or 0 in q.shape[:2]:
        raise UnsupportedError(
            f"{_NAME}: pass q, k and v in 16 or 32 bits, with a batch and heads."
        )
    if mask is None:
        return
    check_tensors(_NAME, {"key_mask": mask})
    if (mask.shape, mask.dtype, mask.device) != ((len(k), k.shape[2]), torch.bool, k.device):
        raise InvalidArgumentError(
            f"{_NAME}: key_mask is {list(mask.shape)} {mask.dtype} on {mask.device}. "
            f"Pass a boolean [{len(k)}, {k.shape[2]}] on {k.device}."
        )


def _check_ulysses(ulysses: object, axes: Sequence[Team], heads: int) -> None:
    if ulysses is not None and len(axes) == 2:
        raise InvalidArgumentError(
            f"{_NAME}: the group's second axis is Ulysses'. Leave ulysses out."
        )
    size = len(axes[1]) if len(axes) == 2 else 1 if ulysses is None else ulysses
    if type(size) is not int or size < 1 or len(axes[-1]) % size != 0 or size > heads:
        raise InvalidArgumentError(
            f"{_NAME}: ulysses is {size!r}. Pass a divisor of the group's {len(axes[-1])} ranks, "
            f"up to the {heads} heads."
        )


def _with_heads_for(team: Team, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Repeats K/V heads until every member can have one."""
    size = q.shape[1] // k.shape[1]
    times = next(n for n in range(1, size + 1) if size % n == 0 and n * k.shape[1] >= len(team))
    return (k, v) if times == 1 else (k.repeat_interleave(times, 1), v.repeat_interleave(times, 1))


def _band_of(
    causal: Causal, window: tuple[int | None, int | None] | None, queries: int, keys: int
) -> Band:
    left, right = window or (None, None)
    band = Band(keys - queries if causal == "bottom_right" else 0, left, 0 if causal else right)
    if queries != keys and not isinstance(causal, str) and (band.left, band.right) != (None, None):
        raise InvalidArgumentError(
            f"{_NAME}: there are {queries} queries and {keys} keys in all, so the diagonal is "
            'unclear. Pass causal="top_left" or "bottom_right".'
        )
    return band


def _runs_by_team(lengths: Sequence[int], sharding: Sharding, size: int) -> list[list[list[Span]]]:
    spans: list[list[Span]] = [[] for _ in range(len(lengths) // size)]
    for span in spans_of(lengths, sharding):
        spans[span.rank // size].append(span)
    return [runs_of(x) for x in spans]


def _places(runs: Sequence[Sequence[Span]]) -> list[Place]:
    return [Place(run[0].start, sum(span.length for span in run)) for run in runs]


def _layout_for(q: Tensor, v: Tensor, options: dict[str, Any]) -> str | None:
    if options["precision"] == "exact" or v.shape[3] > q.shape[3]:
        return None
    return _layout(
        q.device, q.dtype, q.shape[3], v.shape[3], options["precision"], options["kernel"]
    )


@functools.lru_cache(64)
def _layout(
    device: torch.device, dtype: torch.dtype, dim: int, value_dim: int, precision: Any, forced: Any
) -> str | None:
    """None where no 8-bit kernel would run."""
    q, v = (torch.empty(1, 1, 1, x, dtype=dtype, device=device) for x in (dim, value_dim))
    try:
        kernel: str = forced or forced_kernel(q, q, v, {"precision": precision})
    except UnsupportedError:
        return None
    return _core.staged_layout_of(kernel) if kernel.endswith(precision) else None
