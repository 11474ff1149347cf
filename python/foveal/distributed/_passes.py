"""Both passes of distributed attention: Ulysses on the outside, and the ring within."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from foveal.distributed._codecs import Int8, Plain, agreed_mean
from foveal.distributed._ring import Keys, Ring
from foveal.distributed._ulysses import AllToAll, Heads, all_heads, rounds_of

# The channels that share a scale on the way. `fast` has more room in its error than in its bytes.
_RUN_CHANNELS = {"balanced": 16, "fast": 128}
# Padding could spoil a mean of the queries, so it is short runs that contain their outliers.
_QUERY_RUN_CHANNELS = 16


@dataclasses.dataclass(frozen=True)
class Job:
    ring: Ring
    queries: AllToAll
    keys: AllToAll
    group_size: int
    kv_heads: int
    trains: bool

    def rounds(self) -> list[tuple[Heads, Heads]]:
        """The heads of queries, and of keys."""
        size = self.group_size
        return [
            ([slice(x.start * size, x.stop * size) for x in heads], heads)
            for heads in rounds_of(self.kv_heads, len(self.keys.team))
        ]

    def travelling(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> list[Plain]:
        team, options = self.keys.team, self.ring.options
        if len(team) == 1 or self.trains or options["precision"] == "exact":
            return [Plain(x) for x in (q, k, v)]
        run, teams = _RUN_CHANNELS[options["precision"]], (team, self.ring.team)
        # A mean that all keys share shifts a row's scores alike, and can stay out. But float16
        # may not hold the keys without it.
        needs_mean = options["softcap"] is not None or k.dtype == torch.float16
        return [
            Int8(q, _QUERY_RUN_CHANNELS),
            Int8(k, run, agreed_mean(k, teams, mask), keeps_mean=needs_mean),
            Int8(v, run, agreed_mean(v, teams, mask))
            if options["precision"] == "fast"
            else Plain(v),
        ]

    def keys_like(self, k: Tensor, v: Tensor, mask: Tensor | None, heads: Heads) -> Keys:
        k, v = (Plain(x).room(heads[self.keys.team.index], 0) for x in (k, v))
        return Keys(k, v, None if mask is None else mask[:, None, None, :0])

    def masks(self, mask: Tensor | None) -> Sequence[Tensor | None]:
        if mask is None:
            return [None] * len(self.keys.runs)
        everyone = [slice(0, 1)] * len(self.keys.team)
        return [x.mT for x in self.keys.to_heads(Plain(mask[:, None, :, None]), everyone)()]


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        masks, rounds = job.masks(mask), job.rounds()
        query, key, value = job.travelling(q, k, v, mask)
        arrivals = [
            (job.queries.to_heads(query, of_q), *(job.keys.to_heads(x, of_k) for x in (key, value)))
            for of_q, of_k in rounds
        ]
        returns, saved, likes = [], [], []
        for of_q, of_k in rounds:
            qs, ks, vs = (finish() for finish in arrivals.pop(0))
            keys = list(map(Keys, ks, vs, masks))
            likes.append(job.keys_like(k, v, mask, of_k))
            results = job.ring.attend(qs, keys, likes[-1], job.trains)
            outs = [out for out, _ in results]
            returns.append(job.queries.to_tokens(outs, of_q, Plain(v)))
            if job.trains:
                saved += [*qs, *outs, *[lse for _, lse in results], *ks, *vs]
        ctx.job, ctx.masks, ctx.likes = job, masks, likes
        # A rank without tokens must save something too, or a checkpoint would not repeat its call.
        ctx.save_for_backward(*saved, q.new_empty(0))
        return all_heads(returns)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        job: Job = ctx.job
        saved, rounds = iter(ctx.saved_tensors), job.rounds()
        arrivals = [job.queries.to_heads(Plain(grad_out), of_q) for of_q, _ in rounds]
        returns = []
        for (of_q, of_k), arrival, like in zip(rounds, arrivals, ctx.likes, strict=True):
            sides = (job.queries,) * 3 + (job.keys,) * 2
            qs, outs, lses, ks, vs = ([next(saved) for _ in side.runs] for side in sides)
            rows = list(zip(qs, outs, lses, arrival(), strict=True))
            gradients = job.ring.backward(rows, list(map(Keys, ks, vs, ctx.masks)), like)
            ways = ((job.queries, of_q, like.k), (job.keys, of_k, like.k), (job.keys, of_k, like.v))
            returns.append(
                [
                    side.to_tokens([x.to(model.dtype) for x in runs], heads, Plain(model))
                    for runs, (side, heads, model) in zip(gradients, ways, strict=True)
                ]
            )
        return None, *[all_heads(x) for x in zip(*returns, strict=True)], None
