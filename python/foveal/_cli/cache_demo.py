"""`foveal demo --caches`: a pretrained model's perplexity with each type of `KVCache`."""

from __future__ import annotations

import argparse
import dataclasses
from typing import Any

from torch import Tensor

import foveal
from foveal._cli import arguments, output
from foveal._cli.info import describe_device
from foveal._cli.language_model import DEFAULT_MODEL, MODELS, LanguageModel, OfflineError
from foveal._cli.layers import Layer

_CACHES: dict[str, dict[str, Any]] = {
    "bfloat16": {},
    "int8": {"storage": "int8"},
    "fp8": {"storage": "fp8"},
    "k int8, v int4": {"storage": ("int8", "int4")},
    "int4, groups of 16": {"storage": "int4", "group_size": 16},
    "int4": {"storage": "int4"},
}


@dataclasses.dataclass(frozen=True)
class _Result:
    cache: str
    bits: float
    """Of an element, with its share of the scales."""
    perplexity: float


def _measure(model: LanguageModel, name: str) -> _Result:
    """A token sees the same stored keys as if it were decoded alone, its own among them."""
    bits = 0.0

    def attend(layer: Layer) -> Tensor:
        nonlocal bits
        batch, heads, tokens, dim = layer.k.shape
        cache = foveal.KVCache(batch, tokens, heads, dim, device=layer.k.device, **_CACHES[name])
        bits = 8 * cache.nbytes / (layer.k.numel() + layer.v.numel())
        return cache.attend(layer.q, layer.k, layer.v, scale=layer.scale)

    perplexity, _layers = model.run(attend)
    return _Result(name, bits, perplexity)


def run(options: argparse.Namespace, device: str) -> None:
    if options.layers:
        raise arguments.CommandError("--caches needs a whole model. Leave --layers out.")
    arguments.require("demo", "rich", "safetensors", "transformers")
    name = MODELS[options.model or DEFAULT_MODEL]
    try:
        model = LanguageModel(name, device, options.tokens)
    except OfflineError as reason:
        raise arguments.CommandError(f"--caches needs a model, but {reason}.") from reason
    with output.progress_bar() as progress:
        results = [_measure(model, x) for x in progress.track(_CACHES, description="Perplexity")]

    source = f"{name}, {options.tokens} tokens"
    report = {
        "source": source,
        "device": describe_device(device),
        "results": [dataclasses.asdict(result) for result in results],
    }
    output.write_json(options.json, report)
    if output.replaces_text(options.json):
        return
    print(f"{source}, on {describe_device(device)}")
    output.print_table(
        ["Cache"],
        ["Bits", "Perplexity", "Against\nbfloat16"],
        (
            [
                x.cache,
                output.number(x.bits, 1),
                output.number(x.perplexity, 3),
                f"{x.perplexity / results[0].perplexity - 1:+.2%}",
            ]
            for x in results
        ),
    )
