"""Time whole calls beside PyTorch's SDPA and other libraries, with their error and memory."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Iterator

import torch

import foveal
from foveal._cli import (
    arguments,
    bench_report,
    contenders,
    decode_bench,
    first_call,
    fp8_bench,
    host_bench,
    output,
    passes,
    quantizer_bench,
    quoted,
    shapes,
    staging_bench,
)
from foveal._cli.info import describe_device
from foveal._cli.measurement import Measurement, compare_with_dense, measure
from foveal._options import PRECISIONS

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_MODES = {
    "quantizers": quantizer_bench.run,
    "staging": staging_bench.run,
    "fp8": fp8_bench.run,
    "decode": decode_bench.run,
    "host": host_bench.run,
}
_TITLE_ENDINGS = {"forward": "", "backward": ", backward", "both": ", forward and backward"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_device_arguments(parser)
    parser.add_argument(
        "--shapes",
        nargs="+",
        type=shapes.parse,
        metavar="SHAPE",
        help=f"names, or {shapes.SYNTAX}, where FEATURE is {shapes.FEATURES}; "
        f"default on a GPU: {' '.join(shapes.NAMED['cuda'])}; "
        f"on a CPU: {' '.join(shapes.NAMED['cpu'])}; "
        f"other names: {' '.join(shapes.NAMED['on request'])}",
    )
    parser.add_argument(
        "--pass",
        dest="which",
        choices=list(passes.WORK),
        default="forward",
        help="what to time; backward finds the gradients of q, k and v",
    )
    parser.add_argument(
        "--deterministic",
        action="store_true",
        help="ask every backward pass for the same bits on each run",
    )
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=contenders.PEERS,
        metavar="PEER",
        help=f"none or more of {' '.join(contenders.PEERS)}; default: all that the machine has",
    )
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument(
        "--force-8bit",
        action="store_true",
        help="run the 8-bit kernels even where the planner would choose a stricter one",
    )
    parser.add_argument(
        "--no-sustained", action="store_true", help="skip the timing that takes a second a row"
    )
    parser.add_argument(
        "--first-call",
        action="store_true",
        help="also time the first call of a new process, with an empty kernel cache and a full one",
    )
    parser.add_argument(
        "--quantizers",
        action="store_true",
        help="time the INT8 and FP8 quantisers in place of attention",
    )
    parser.add_argument(
        "--staging",
        action="store_true",
        help="time fast attention with operands quantised beforehand, and with a cached prefix",
    )
    parser.add_argument(
        "--fp8",
        action="store_true",
        help="time FP8 attention, casts, LayerNorm, GEMM and an MLP; with --shapes, only attention",
    )
    parser.add_argument(
        "--decode",
        action="store_true",
        help="time how fast a few queries read each layout and type of cache",
    )
    parser.add_argument(
        "--host",
        action="store_true",
        help="time the host's share of a small call, beside SDPA and the compat modules",
    )
    arguments.add_json_argument(parser)
    parser.add_argument(
        "--plot", type=arguments.output_file, metavar="FILE", help="draw the burst speeds"
    )
    parser.add_argument(
        "--quoted",
        type=quoted.read,
        metavar="FILE",
        help="a CSV of other libraries' TFLOPS by shape, which the plot shows hatched",
    )


def _measure_all(
    options: argparse.Namespace, device: str, chosen_shapes: list[shapes.Shape]
) -> Iterator[Measurement]:
    peers = contenders.default_peers(device) if options.peers is None else options.peers
    field = {name: contenders.peer(name) for name in peers}
    field |= {name: contenders.ours(name, options.force_8bit) for name in options.precisions}
    dtype = getattr(torch, options.dtype)
    with output.progress_bar() as progress:
        task = progress.add_task("", total=len(chosen_shapes) * len(field))
        for shape in chosen_shapes:
            progress.update(task, description=shape.name, refresh=True)
            for result in measure(
                shape,
                field,
                device,
                dtype,
                which=options.which,
                deterministic=options.deterministic,
                sustained=not options.no_sustained,
            ):
                progress.update(task, advance=1, refresh=True)
                yield result


def _refuse_other_options(options: argparse.Namespace, mode: str) -> None:
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    shared = {mode, "device", "threads", "shapes", "dtype", "json", "no_sustained"}
    defaults = vars(parser.parse_args([]))
    if any(getattr(options, name) != defaults[name] for name in defaults.keys() - shared):
        raise arguments.CommandError(
            f"--{mode} goes only with --shapes, --dtype, --device, --threads and --json."
        )


def run(options: argparse.Namespace) -> None:
    arguments.require("bench", "rich", *(["matplotlib"] if options.plot else []))
    if options.plot and options.plot.suffix not in _PLOT_SUFFIXES:
        raise arguments.CommandError(f"--plot needs a name ending in {', '.join(_PLOT_SUFFIXES)}.")
    if options.quoted is not None and not options.plot:
        raise arguments.CommandError("--quoted is for the plot. Add --plot FILE.")
    if options.deterministic and options.which == "forward":
        raise arguments.CommandError(
            "--deterministic is about gradients. Add --pass backward or --pass both."
        )
    device = arguments.set_up_device(options)
    for mode, run_mode in _MODES.items():
        if getattr(options, mode):
            _refuse_other_options(options, mode)
            run_mode(options, device)
            return
    chosen_shapes = options.shapes or [shapes.parse(name) for name in shapes.NAMED[device]]
    names = [shape.name for shape in chosen_shapes]
    if options.quoted is not None and not any(shape in names for _, shape in options.quoted):
        raise arguments.CommandError(f"--quoted has no speed for any of: {' '.join(names)}.")
    title = f"{describe_device(device)}, {options.dtype}, PyTorch {torch.__version__}"
    title += _TITLE_ENDINGS[options.which] + (", deterministic" if options.deterministic else "")

    results: list[Measurement] = []
    first_calls: list[first_call.FirstCall] = []
    try:
        results.extend(_measure_all(options, device, chosen_shapes))
        if options.first_call:
            first_calls.extend(first_call.measure(name, device) for name in options.precisions)
    finally:  # A run that is interrupted still shows what it measured.
        compare_with_dense(results, chosen_shapes)
        report = {
            "foveal": foveal.__version__,
            "torch": str(torch.__version__),
            "device": describe_device(device),
            "dtype": options.dtype,
            "pass": options.which,
            "deterministic": options.deterministic,
            "shapes": [dataclasses.asdict(shape) for shape in chosen_shapes],
            "results": [dataclasses.asdict(result) for result in results],
            "first_calls": [dataclasses.asdict(call) for call in first_calls],
        }
        output.write_json(options.json, report)
        if not output.replaces_text(options.json):
            print(title)
            bench_report.print_results(results, device)
            if first_calls:
                bench_report.print_first_calls(first_calls)
    if options.plot:
        bench_report.plot(results, options.quoted or {}, device, title, options.plot)
