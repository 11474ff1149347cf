"""The problems that `foveal bench` times."""

from __future__ import annotations

import argparse
import dataclasses
import re

SYNTAX = "BATCH,HEADS[/KV_HEADS],QUERIES[xKEYS],DIM[/V_DIM][,causal][,FEATURE]"
FEATURES = "keys, dense, bias, blocksQUERIESxKEYS, packed, dropout or peaked"

# A device's group is its default.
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
    "on request": {
        "long-96": "1,12,16896,96",
        "long-peaked": "1,12,16896,128,peaked",
        "deepseek": "1,32,8192,192/128,causal",
        "flux-keys": "1,24,4608,128,keys",
        "flux-dense": "1,24,4608,128,dense",
        "flux-bias": "1,24,4608,128,bias",
        "flux-dropout": "1,24,4608,128,dropout",
        "wan-sparse": "1,12,32760,128,blocks128x128",
        "wan-sparse-384": "1,12,32760,128,blocks384x128",
        "packed": "1,32/8,32768,128,causal,packed",
        "decode-batch": "64,32/8,1x8192,128",
        "decode-long": "1,32/8,1x131072,128",
        "decode-short": "1,32/8,1x4096,128",
        "decode-cpu": "8,32/8,1x8192,128",
    },
}

_PATTERN = re.compile(
    "N,N(?:/N)?,N(?:xN)?,N(?:/N)?(,causal)?(?:,(keys|dense|bias|packed|dropout|peaked)|,blocksNxN)?".replace(
        "N", r"([1-9]\d*)"
    )
)


@dataclasses.dataclass(frozen=True)
class Shape:
    name: str = dataclasses.field(compare=False)
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int
    value_dim: int
    causal: bool
    feature: str | None
    block_size: tuple[int, int] | None
    """Of the feature "blocks"."""

    @property
    def scores(self) -> int:
        return self.batch * self.heads * self.queries * self.keys

    @property
    def group(self) -> int:
        """The query heads that share a K/V head."""
        return self.heads // self.kv_heads

    @property
    def has_mask(self) -> bool:
        """Whether SDPA needs an `attn_mask`."""
        return self.feature not in (None, "dropout", "peaked")

    def without_feature(self) -> Shape:
        return dataclasses.replace(self, feature=None, block_size=None)


def _fault(shape: Shape) -> str | None:
    if shape.heads % shape.kv_heads != 0:
        return "HEADS must be a multiple of KV_HEADS"
    if shape.causal and shape.queries != shape.keys:
        return "QUERIES must equal KEYS: libraries align other causal masks differently"
    if shape.feature == "packed":
        if shape.batch != 1 or shape.queries != shape.keys:
            return "packed needs a BATCH of 1, and as many QUERIES as KEYS"
    elif shape.has_mask and shape.causal:
        return "the only FEATURE that goes with causal is packed, dropout or peaked"
    if shape.block_size and (
        shape.block_size[0] > shape.queries or shape.block_size[1] > shape.keys
    ):
        return "a block may be no larger than QUERIES x KEYS"
    return None


def parse(text: str) -> Shape:
    """A name, or sizes in SYNTAX."""
    names = {name: sizes for group in NAMED.values() for name, sizes in group.items()}
    match = _PATTERN.fullmatch(names.get(text, text))
    if match is None:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a shape. Pass one of {', '.join(names)}; or {SYNTAX}, "
            f"where FEATURE is {FEATURES}."
        )
    batch, heads, kv_heads, queries, keys, dim, value_dim, causal, feature, *block = match.groups()
    shape = Shape(
        name=text,
        batch=int(batch),
        heads=int(heads),
        kv_heads=int(kv_heads or heads),
        queries=int(queries),
        keys=int(keys or queries),
        dim=int(dim),
        value_dim=int(value_dim or dim),
        causal=causal is not None,
        feature="blocks" if block[0] else feature,
        block_size=(int(block[0]), int(block[1])) if block[0] else None,
    )
    if fault := _fault(shape):
        raise argparse.ArgumentTypeError(f"in {text!r}, {fault}")
    return shape
