"""The problems that `foveal bench` times."""

from __future__ import annotations

import argparse
import dataclasses
import re

import torch
from torch import Tensor

SYNTAX = "BATCH,HEADS[/KV_HEADS],QUERIES[xKEYS],DIM[,causal]"

NAMED = {
    "cuda": {
        "long": "1,12,16896,128",
        "wan": "1,12,32760,128",
        "flux": "1,24,4608,128",
        "llama": "2,32/8,8192,128,causal",
        "gemma": "2,8/4,8192,256,causal",
        "ltx": "1,32,7392,64",
        "sdxl": "2,10,4096,64",
        "short": "16,16,1024,128",
        "cross": "1,12,32760x512,128",
        "bert": "64,16,512,64",
    },
    "cpu": {
        "dit": "1,4,4096,128",
        "llm": "1,8,4096,128,causal",
        "whisper": "1,12,1500,64",
    },
}

_PATTERN = re.compile("N,N(?:/N)?,N(?:xN)?,N(,causal)?".replace("N", r"([1-9]\d*)"))


@dataclasses.dataclass(frozen=True)
class Shape:
    name: str
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int
    causal: bool

    @property
    def scores(self) -> int:
        return self.batch * self.heads * self.queries * self.keys

    @property
    def flops(self) -> int:
        return (2 if self.causal else 4) * self.scores * self.dim

    def inputs(self, device: str, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """N(0, 1) q, k and v: views of [batch, tokens, heads, dim], as a model has them."""
        generator = torch.Generator(device).manual_seed(0)

        def normal(tokens: int, heads: int) -> Tensor:
            size = (self.batch, tokens, heads, self.dim)
            x = torch.randn(size, generator=generator, device=device, dtype=dtype)
            return x.transpose(1, 2)

        q = normal(self.queries, self.heads)
        return q, normal(self.keys, self.kv_heads), normal(self.keys, self.kv_heads)


def parse(text: str) -> Shape:
    """A name, or sizes in SYNTAX."""
    names = NAMED["cuda"] | NAMED["cpu"]
    match = _PATTERN.fullmatch(names.get(text, text))
    if match is None:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a shape. Pass {SYNTAX}, or one of {', '.join(names)}."
        )
    batch, heads, kv_heads, queries, keys, dim, causal = match.groups()
    shape = Shape(
        name=text,
        batch=int(batch),
        heads=int(heads),
        kv_heads=int(kv_heads or heads),
        queries=int(queries),
        keys=int(keys or queries),
        dim=int(dim),
        causal=causal is not None,
    )
    if shape.heads % shape.kv_heads != 0:
        raise argparse.ArgumentTypeError(f"in {text!r}, HEADS must be a multiple of KV_HEADS")
    if shape.causal and shape.queries != shape.keys:
        raise argparse.ArgumentTypeError(
            f"in {text!r}, QUERIES must equal KEYS: libraries align other causal masks differently"
        )
    return shape
