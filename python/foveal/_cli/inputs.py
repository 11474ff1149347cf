"""The seeded arguments of a shape, and what peers and the reference need to match them."""

from __future__ import annotations

import dataclasses
import itertools
import math

import torch
from torch import Tensor

from foveal import BlockMask, _yardstick
from foveal._cli.shapes import Shape
from foveal._options import SharedOptions

# Flux's keys are 512 of text, the last 100 of them padding, and 4,096 of image.
_HOLE_START, _HOLE_END, _HOLE_KEYS = 412, 512, 4608
_KEPT_SCORES = 0.9
_KEPT_BLOCKS = 0.25
_DROPOUT = 0.1
_PEAKED_SPREAD = 3
# 128 MiB in float64.
_SCORES_AT_ONCE = 2**24
# 32,768 tokens, skewed as documents are.
_PACKED_LENGTHS = (
    *(731, 96, 4410, 263, 1187, 50, 8192, 342, 158, 2075, 617, 71),
    *(5903, 209, 894, 1530, 124, 455, 2961, 83, 301, 1384, 187, 545),
)


@dataclasses.dataclass(frozen=True)
class Inputs:
    shape: Shape
    q: Tensor
    k: Tensor
    v: Tensor
    options: SharedOptions
    grad_out: Tensor | None = None
    """If there is one, q, k and v need gradients."""

    def flops(self) -> float:
        return 2 * self._counted_scores() * (self.shape.dim + self.shape.value_dim)

    def _counted_scores(self) -> float:
        shape = self.shape
        if isinstance(mask := self.options.get("mask"), BlockMask):
            heights = _block_lengths(shape.queries, mask.block_size[0])
            widths = _block_lengths(shape.keys, mask.block_size[1])
            return shape.batch * int((mask.blocks.cpu() * heights[:, None] * widths).sum())
        if isinstance(offsets := self.options.get("cu_seqlens"), Tensor):
            lengths = offsets.diff().long()
            pairs = lengths * (lengths + 1) // 2 if shape.causal else lengths * lengths
            return shape.heads * int(pairs.sum())
        return shape.scores / 2 if shape.causal else shape.scores

    def attn_mask(self, rows: Tensor | slice = slice(None)) -> Tensor | None:
        """All the options as one boolean or additive mask with four axes, for these queries."""
        device = self.q.device
        queries = torch.arange(self.shape.queries, device=device)[rows]
        keys = torch.arange(self.shape.keys, device=device)
        given = self.options.get("mask", self.options.get("bias"))
        if isinstance(given, BlockMask):
            height, width = given.block_size
            return given.blocks[:, :, queries // height][..., keys // width]
        if isinstance(given, Tensor):
            return given if given.shape[2] == 1 else given[:, :, rows]
        seen = keys <= queries[:, None] if self.shape.causal else None
        if isinstance(offsets := self.options.get("cu_seqlens"), Tensor):
            sequences = torch.bucketize(keys, offsets, right=True)
            together = sequences[queries, None] == sequences
            seen = together if seen is None else together.logical_and_(seen)
        return None if seen is None else seen[None, None]

    def attn_mask_bytes(self) -> int:
        """What `attn_mask()` allocates for a feature that SDPA cannot take as it is."""
        scores_per_head = self.shape.queries * self.shape.keys
        if self.shape.block_size:
            return self.shape.heads * scores_per_head
        return scores_per_head if self.shape.feature == "packed" else 0

    def _head(self, head: int, rows: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
        """In float64: these queries of one head, its keys and values, and the softmax weights."""
        shape = self.shape
        q = self.q[:, head, rows].double()
        k, v = (x[:, head // shape.group].double() for x in (self.k, self.v))
        scores = (q @ k.mT).mul_(shape.dim**-0.5)
        if mask is not None:
            term = mask.expand(-1, shape.heads, -1, -1)[:, head]
            scores += torch.where(term, 0, -math.inf) if term.dtype == torch.bool else term
        weights, _ = _yardstick.softmax_terms(scores)
        return q, k, v, weights.div_(weights.sum(-1, keepdim=True).clamp(min=1))

    @torch.no_grad()
    def reference(self, rows: Tensor) -> Tensor:
        """The output for these queries in float64, a head at a time to save memory."""
        mask = self.attn_mask(rows)
        heads = (self._head(head, rows, mask) for head in range(self.shape.heads))
        return torch.stack([weights @ v for _, _, v, weights in heads], dim=1)

    @torch.no_grad()
    def reference_gradients(self) -> list[Tensor]:
        """Of q, k and v in float64, a few rows of a head at a time."""
        assert self.grad_out is not None
        shape = self.shape
        grad_q, grad_k, grad_v = (
            torch.zeros_like(x, dtype=torch.float64) for x in (self.q, self.k, self.v)
        )
        rows_at_once = max(1, _SCORES_AT_ONCE // (shape.batch * shape.keys))
        for rows in torch.arange(shape.queries, device=self.q.device).split(rows_at_once):
            mask = self.attn_mask(rows)
            for head in range(shape.heads):
                q, k, v, weights = self._head(head, rows, mask)
                grad_out = self.grad_out[:, head, rows].double()
                row_terms = (grad_out * (weights @ v)).sum(-1, keepdim=True)
                grad_scores = (grad_out @ v.mT).sub_(row_terms).mul_(weights)
                grad_q[:, head, rows] = grad_scores @ k
                grad_k[:, head // shape.group] += grad_scores.mT @ q
                grad_v[:, head // shape.group] += weights.mT @ grad_out
        return [grad_q.mul_(shape.dim**-0.5), grad_k.mul_(shape.dim**-0.5), grad_v]


def _block_lengths(tokens: int, block: int) -> Tensor:
    return (tokens - torch.arange(0, tokens, block)).clamp(max=block)


def _feature(shape: Shape, generator: torch.Generator, dtype: torch.dtype) -> SharedOptions:
    device = generator.device
    if shape.block_size:
        height, width = shape.block_size
        size = (1, shape.heads, -(-shape.queries // height), -(-shape.keys // width))
        order = torch.rand(size, generator=generator, device=device).argsort(stable=True)
        return {"mask": BlockMask(order < math.ceil(_KEPT_BLOCKS * size[3]), shape.block_size)}
    if shape.feature == "keys":
        start, end = (shape.keys * edge // _HOLE_KEYS for edge in (_HOLE_START, _HOLE_END))
        mask = torch.ones(1, 1, 1, shape.keys, dtype=torch.bool, device=device)
        mask[..., start:end] = False
        return {"mask": mask}
    if shape.feature == "dense":
        size = (1, 1, shape.queries, shape.keys)
        return {"mask": torch.rand(size, generator=generator, device=device) < _KEPT_SCORES}
    if shape.feature == "bias":
        size = (1, shape.heads, shape.queries, shape.keys)
        return {"bias": torch.randn(size, generator=generator, device=device, dtype=dtype)}
    if shape.feature == "packed":
        ends = list(itertools.accumulate(_PACKED_LENGTHS, initial=0))
        offsets = [end * shape.queries // ends[-1] for end in ends]
        return {"cu_seqlens": torch.tensor(offsets, dtype=torch.int32, device=device)}
    return {"dropout": _DROPOUT} if shape.feature == "dropout" else {}


def generate(
    shape: Shape,
    device: str,
    dtype: torch.dtype,
    *,
    training: bool = False,
    deterministic: bool = False,
) -> Inputs:
    """q, k and v are N(0, 1) views of [batch, tokens, heads, dim], as a model has them."""
    generator = torch.Generator(device).manual_seed(0)

    def normal(tokens: int, heads: int, dim: int) -> Tensor:
        size = (shape.batch, tokens, heads, dim)
        return torch.randn(size, generator=generator, device=device, dtype=dtype).transpose(1, 2)

    q = normal(shape.queries, shape.heads, shape.dim)
    if shape.feature == "peaked":
        q *= _PEAKED_SPREAD
    k = normal(shape.keys, shape.kv_heads, shape.dim)
    v = normal(shape.keys, shape.kv_heads, shape.value_dim)
    options: SharedOptions = {"causal": shape.causal, **_feature(shape, generator, dtype)}
    if not training:
        return Inputs(shape, q, k, v, options)
    options["deterministic"] = deterministic
    q, k, v = (x.requires_grad_() for x in (q, k, v))
    return Inputs(shape, q, k, v, options, normal(shape.queries, shape.heads, shape.value_dim))
