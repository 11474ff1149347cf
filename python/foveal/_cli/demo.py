"""Run a pretrained model on real text with SDPA and with each precision, 8-bit kernels forced."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from foveal import _meters, _yardstick
from foveal._cli import arguments, cache_demo, layers, output
from foveal._cli.info import describe_device
from foveal._cli.kernels import why_no_kernels
from foveal._cli.language_model import DEFAULT_MODEL, MODELS, LanguageModel, OfflineError
from foveal._cli.layers import Layer
from foveal._cli.output import number
from foveal._options import PRECISIONS, Precision

_CALLS: dict[str, Precision | None] = {"sdpa": None} | {name: name for name in PRECISIONS}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    call: str
    kernel: str
    perplexity: float | None
    attention_ms: float
    """For all layers, one after another."""
    error_percent: dict[str, float]
    """By layer, against float64."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_device_arguments(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", choices=MODELS, help=f"default: {DEFAULT_MODEL}")
    source.add_argument(
        "--layers", type=Path, metavar="FILE", help="run saved q, k and v in place of a model"
    )
    parser.add_argument(
        "--tokens", type=arguments.positive, default=4096, help="of text to score; default: 4096"
    )
    task = parser.add_mutually_exclusive_group()
    task.add_argument(
        "--caches", action="store_true", help="compare the types of KVCache, not the precisions"
    )
    task.add_argument(
        "--save-layers",
        type=arguments.output_file,
        metavar="FILE",
        help="save every layer's q, k and v as safetensors",
    )
    arguments.add_json_argument(parser)


def _choose_device(options: argparse.Namespace) -> str:
    device = arguments.set_up_device(options)
    if device == "cuda" and (reason := why_no_kernels(device)):
        problem = f"foveal cannot run on {describe_device(device)}: {reason}"
        if options.device:
            raise arguments.CommandError(f"{problem}. Pass --device cpu.")
        output.note(f"{problem}. Using the CPU.")
        return "cpu"
    return device


def _attend(precision: Precision | None, layer: Layer) -> Tensor:
    _kernel, run = layer.call(precision)
    return run()


def _run_model(model: LanguageModel) -> tuple[list[Layer], dict[str, float]]:
    """The layers as they were under SDPA, and the perplexity under each call."""
    perplexities = {}
    captured: list[Layer] = []
    with output.progress_bar() as progress:
        task = progress.add_task("", total=len(_CALLS))
        for name, precision in _CALLS.items():
            progress.update(task, description=f"Perplexity: {name}", refresh=True)
            perplexities[name], seen = model.run(functools.partial(_attend, precision))
            captured = captured or seen
            progress.advance(task)
    return captured, perplexities


def _gather(options: argparse.Namespace, device: str) -> tuple[str, list[Layer], dict[str, float]]:
    """Where the layers come from, the layers, and the perplexities if there is a model."""
    if options.layers:
        arguments.require("demo", "rich", "safetensors")
        return str(options.layers), layers.load(options.layers, device), {}
    arguments.require("demo", "rich", "safetensors", "transformers")
    name = MODELS[options.model or DEFAULT_MODEL]
    try:
        model = LanguageModel(name, device, options.tokens)
    except OfflineError as reason:
        output.note(f"No network: {reason}. Running on generated inputs instead.")
        return "generated inputs", layers.generate(device), {}
    return f"{name}, {options.tokens} tokens", *_run_model(model)


def _measure(
    operands: Sequence[Layer], perplexities: Mapping[str, float], device: str
) -> list[Result]:
    references = [layer.reference() for layer in operands]

    def result(name: str) -> Result:
        kernels, runs = zip(*(layer.call(_CALLS[name]) for layer in operands), strict=True)
        errors = {
            layer.name: _yardstick.error_percent(run(), expected)
            for layer, run, expected in zip(operands, runs, references, strict=True)
        }
        return Result(
            call=name,
            kernel=", ".join(dict.fromkeys(kernels)),
            perplexity=perplexities.get(name),
            attention_ms=_meters.burst_ms(lambda: [run() for run in runs], device),
            error_percent=errors,
        )

    return [result(name) for name in _CALLS]


def _print_summary(results: Sequence[Result]) -> None:
    baseline = results[0].perplexity

    def row(result: Result) -> list[str]:
        layer, error = max(
            result.error_percent.items(),
            key=lambda item: math.inf if math.isnan(item[1]) else item[1],
        )
        cells = [result.call, result.kernel]
        if baseline and result.perplexity:
            cells += [number(result.perplexity, 3), f"{result.perplexity / baseline - 1:+.2%}"]
        return [*cells, layer, number(error, 2), number(result.attention_ms, 2)]

    figures = ["Worst\nlayer", "Its\nerror %", "Attention\nms"]
    if baseline:
        figures = ["Perplexity", "Against\nSDPA", *figures]
    output.print_table(["Call", "Kernel"], figures, map(row, results))


def _print_layers(results: Sequence[Result]) -> None:
    output.print_table(
        ["Error %"],
        [result.call for result in results],
        (
            [layer, *(number(result.error_percent[layer], 2) for result in results)]
            for layer in results[0].error_percent
        ),
    )


def run(options: argparse.Namespace) -> None:
    device = _choose_device(options)
    if options.caches:
        cache_demo.run(options, device)
        return
    source, operands, perplexities = _gather(options, device)
    if options.save_layers:
        layers.save(operands, options.save_layers)
    results = _measure(operands, perplexities, device)

    report = {
        "source": source,
        "device": describe_device(device),
        "results": [dataclasses.asdict(result) for result in results],
    }
    output.write_json(options.json, report)
    if not output.replaces_text(options.json):
        print(f"{source}, on {describe_device(device)}")
        if not perplexities:
            _print_layers(results)
        _print_summary(results)
