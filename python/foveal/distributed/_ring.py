"""Ring attention: queries stay, and each rank's keys and values visit all the others."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal import _core, _direct, quantize
from foveal._attention import attend_staged
from foveal._backward import attention_backward
from foveal._options import sort_arguments
from foveal._quantized import Quantized
from foveal.distributed._team import Team


class Place(NamedTuple):
    """Of a run of tokens in the sequence."""

    start: int
    length: int


@dataclasses.dataclass(frozen=True)
class Band:
    """Query i sees the keys from i + offset - left to i + offset + right."""

    offset: int
    left: int | None
    right: int | None

    def options_for(self, queries: Place, keys: Place) -> dict[str, Any] | None:
        """None if it hides all of their scores."""
        diagonal = queries.start - keys.start + self.offset
        lowest, highest = -diagonal - queries.length + 1, keys.length - 1 - diagonal
        left = None if self.left is None or -self.left <= lowest else self.left
        right = None if self.right is None or self.right >= highest else self.right
        if (left is not None and -left > highest) or (right is not None and right < lowest):
            return None
        if left is None and right is None:
            return {}
        band = {"causal": True, "window": (left, None)} if right == 0 else {"window": (left, right)}
        return {"diagonal": diagonal, **band}


class Keys(NamedTuple):
    """One run of them."""

    k: Tensor | Quantized
    v: Tensor | Quantized
    mask: Tensor | None
    """[batch, 1, 1, keys]"""

    def tensors(self) -> list[Tensor]:
        return [x._words if isinstance(x, Quantized) else x for x in self if x is not None]


@dataclasses.dataclass(frozen=True)
class Ring:
    team: Team
    queries: Sequence[Place]
    keys: Sequence[Sequence[Place]]
    """Of each member."""
    band: Band
    options: dict[str, Any]
    layout: str | None
    """In which keys travel quantised, if they do."""

    def is_one_call(self) -> bool:
        return len(self.team) == 1 and len(self.queries) <= 1 and len(self.keys[0]) <= 1

    def attend(
        self, qs: Sequence[Tensor], own: Sequence[Keys], like: Keys, true_lse: bool
    ) -> list[tuple[Tensor, Tensor]]:
        """The output and log-sum-exp of each run of queries. `like` has no tokens."""
        own, like = [self._staged(x) for x in own], self._staged(like)
        qs = qs if self.layout is None else [_aligned(q) for q in qs]
        options = self.options.copy()
        if not self.is_one_call():
            options["out_dtype"] = torch.float32  # So that the result is rounded only once.
        results: list[Any] = [None] * len(qs)
        for places, visitors in self._visits(own, like):
            for i, j, band in self._pairs(places):
                part = _attend(qs[i], visitors[j], options | band, true_lse)
                if results[i] is not None:
                    outs, lses = map(list, zip(results[i], part, strict=True))
                    part = _direct.merge(outs, lses, torch.float32)
                results[i] = part
        found = [
            x or _attend(q, like, self.options, True) for q, x in zip(qs, results, strict=True)
        ]
        return [(out.to(q.dtype), lse) for q, (out, lse) in zip(qs, found, strict=True)]

    def backward(
        self, rows: Sequence[Sequence[Tensor]], own: Sequence[Keys], like: Keys
    ) -> list[list[Tensor]]:
        """From q, out, lse and grad_out of each run, the gradients of its q, and of each own k and
        v. Those of the keys follow them round the ring, a step behind."""
        options = self.options | {"merged": not self.is_one_call()}
        options["forward_kernel"] = options.pop("kernel")
        grad_qs = [_zeros(q) for q, *_ in rows]
        arrived: list[Tensor] = []
        transfer = None
        for step, (places, visitors) in enumerate(self._visits(own, like)):
            sums = [_zeros(x) for keys in visitors for x in keys.tensors()[:2]]
            for i, j, band in self._pairs(places):
                (q, out, lse, grad_out), (k, v, *_) = rows[i], visitors[j].tensors()
                call: Any = options | band | {"mask": visitors[j].mask}
                call["grad_q"] = torch.empty_like(grad_qs[i])
                found: Any = attention_backward(grad_out, q, k, v, out, lse, **call)
                for total, x in zip((grad_qs[i], *sums[2 * j : 2 * j + 2]), found, strict=False):
                    total += x
            if transfer is not None:
                transfer.wait()
                for total, x in zip(sums, arrived, strict=True):
                    total += x
            if len(self.team) == 1:
                return [grad_qs, sums[::2], sums[1::2]]
            coming = [_room(like, place.length) for place in self._places_at(step + 1)]
            arrived = [_zeros(x) for keys in coming for x in keys.tensors()[:2]]
            transfer = self.team.pass_on(sums, arrived)
        assert transfer is not None
        transfer.wait()
        return [grad_qs, arrived[::2], arrived[1::2]]

    def _places_at(self, step: int) -> Sequence[Place]:
        return self.keys[(self.team.index - step) % len(self.team)]

    def _visits(
        self, visitors: Sequence[Keys], like: Keys
    ) -> Iterator[tuple[Sequence[Place], Sequence[Keys]]]:
        """Each member's keys in turn. The next ones travel while the caller works."""
        for step in range(len(self.team) - 1):
            coming = [_room(like, place.length) for place in self._places_at(step + 1)]
            parcels = ([x for keys in runs for x in keys.tensors()] for runs in (visitors, coming))
            transfer = self.team.pass_on(*parcels)
            yield self._places_at(step), visitors
            transfer.wait()
            visitors = coming
        yield self._places_at(-1), visitors

    def _pairs(self, keys: Sequence[Place]) -> Iterator[tuple[int, int, dict[str, Any]]]:
        for i, of_queries in enumerate(self.queries):
            for j, of_keys in enumerate(keys):
                if (band := self.band.options_for(of_queries, of_keys)) is not None:
                    yield i, j, band

    def _staged(self, keys: Keys) -> Keys:
        """A share keeps its own mean, which its log-sum-exp accounts for."""
        k, v, mask = keys
        if self.layout is None or not (isinstance(k, Tensor) and isinstance(v, Tensor)):
            return keys
        given: Any = {"mask": mask, "layout": self.layout}
        staged: list[Any] = [quantize.key(_aligned(k), **given), _aligned(v)]
        if self.options["precision"] == "fast":
            staged[1] = quantize.value(staged[1], **given)
        k, v = (x if isinstance(x, Tensor) else dataclasses.replace(x, _mask=None) for x in staged)
        return Keys(k, v, mask)


def _attend(q: Tensor, keys: Keys, options: dict[str, Any], true_lse: bool) -> tuple[Tensor, Any]:
    operands: dict[str, Any] = {"q": q, "k": keys.k, "v": keys.v}
    tensors, values = sort_arguments(operands, True, options | {"mask": keys.mask})
    values["with_backward" if true_lse else "lse_only_merged"] = True
    return (attend_staged if isinstance(keys.k, Quantized) else _direct.attend)(tensors, values)


def _aligned(x: Tensor) -> Tensor:
    """Quantised keys leave a GPU no general kernel to fall back on."""
    steps = [x.data_ptr(), *(stride * x.itemsize for stride in x.stride()[:3])]
    suits = x.stride(3) == 1 and all(step % 16 == 0 for step in steps)
    return x if suits else x.clone(memory_format=torch.contiguous_format)


def _zeros(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=torch.float32)


def _room(like: Keys, tokens: int) -> Keys:
    def for_operand(x: Tensor | Quantized) -> Tensor | Quantized:
        batch, heads, _, dim = x.shape
        if isinstance(x, Tensor):
            return x.new_empty((batch, heads, tokens, dim))
        words = _core.staged_head_words(x._name, x.layout, tokens, dim) or 0
        return dataclasses.replace(
            x, _words=x._words.new_empty((batch, heads, 1, words)), _tokens=tokens
        )

    mask = None if like.mask is None else like.mask.new_empty((len(like.mask), 1, 1, tokens))
    return Keys(for_operand(like.k), for_operand(like.v), mask)
