"""Measure what each precision costs and gains in each attention layer, and make a plan."""

from __future__ import annotations

import argparse
import dataclasses
import math
from pathlib import Path

import torch

from foveal._audit import DEFAULT_ROWS, Auditor, audit
from foveal._audit_report import Audit
from foveal._cli import arguments, hub_models, layers, output
from foveal._cli.info import describe_device


def _percentage(text: str) -> float:
    try:
        if 0 <= (number := float(text.removesuffix("%"))) < math.inf:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", help="a Hugging Face model's name or folder, or a safetensors file of q, k and v")
    add("--max-error", type=_percentage, default=2, metavar="PERCENT", help="default: 2")
    add("--plan", type=arguments.output_file, metavar="FILE", help="write the plan")
    add("--plot", type=arguments.output_file, metavar="FILE", help="draw the errors and times")
    add("--rows", type=arguments.positive, default=DEFAULT_ROWS, help="sampled in each head")
    add("--input", type=Path, metavar="FILE", help="the model's text, prompt or image")
    add("--tokens", type=arguments.positive, help="the most of a text to read; default: 4096")
    add("--steps", type=arguments.positive, help="of a diffusers pipeline; default: 4")
    add("--dtype", choices=["bfloat16", "float16", "float32"], help="default: bfloat16")
    arguments.add_device_arguments(parser)
    arguments.add_json_argument(parser)


def _audit_file(options: argparse.Namespace, device: str) -> Audit:
    arguments.require("demo", "safetensors")
    hub_models.refuse_unused(options, "a file of q, k and v", "input", "tokens", "steps", "dtype")
    auditor = Auditor(options.rows)
    for x in layers.load(Path(options.source), device):
        auditor.observe(x.name, x.q, x.k, x.v, {"scale": x.scale, "causal": x.causal})
    if not auditor.report.layers:
        raise arguments.CommandError(f"{options.source} has only empty tensors. Pass another file.")
    return auditor.report


def _audit_model(options: argparse.Namespace, device: str) -> Audit:
    model, run_model = hub_models.load(options, device)
    with audit(model, rows=options.rows) as report, torch.no_grad():
        run_model()
    return report


def run(options: argparse.Namespace) -> None:
    if options.plot:
        arguments.require("bench", "matplotlib")
    device = arguments.set_up_device(options)
    is_file = Path(options.source).is_file() or options.source.endswith(".safetensors")
    report = (_audit_file if is_file else _audit_model)(options, device)
    plan = report.plan(options.max_error)
    if not output.replaces_text(options.json):
        print(f"{options.source}, on {describe_device(device)}, within {options.max_error:g}%")
        print(report._table(plan))
    if options.plan:
        plan.save(options.plan)
    figures = {
        name: {precision: dataclasses.asdict(x) for precision, x in found.items()}
        for name, found in report.layers.items()
    }
    output.write_json(options.json, {"layers": figures, "plan": plan.layers})
    if options.plot:
        try:
            report.plot(options.plot, options.max_error)
        except ValueError as error:
            raise arguments.CommandError(f"cannot draw {options.plot}: {error}") from error
