"""Loads a Hugging Face model for `foveal audit`, with an input to run it on."""

from __future__ import annotations

import argparse
import contextlib
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from foveal._cli import arguments, language_model
from foveal._cli.arguments import CommandError
from foveal._cli.output import first_line
from foveal._errors import UnsupportedError

_DEFAULT_TOKENS = 4096
_DEFAULT_STEPS = 4
_DEFAULT_PROMPT = "A lighthouse on a rocky coast at sunset, with waves breaking below"

Run = Callable[[], object]


def refuse_unused(options: argparse.Namespace, source: str, *names: str) -> None:
    for name in names:
        if getattr(options, name) is not None:
            raise CommandError(f"--{name} has no effect on {source}. Leave it out.")


def load(options: argparse.Namespace, device: str) -> tuple[object, Run]:
    arguments.require("demo", "transformers")
    from transformers.utils.hub import cached_file

    dtype = getattr(torch, options.dtype or "bfloat16")
    try:
        index = cached_file(
            options.source, "model_index.json", _raise_exceptions_for_missing_entries=False
        )
        return (_pipeline if index else _model)(options, device, dtype)
    except (ValueError, ImportError) as error:
        raise CommandError(f"cannot load {options.source}: {first_line(error)}") from error


def _text(file: Path | None, default: str) -> str:
    try:
        text = default if file is None else file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise CommandError(f"{file} is not UTF-8 text. Save it as that.") from error
    if not text.strip():
        raise CommandError(f"{file} is empty. Pass a file with text.")
    return text


def _pipeline(options: argparse.Namespace, device: str, dtype: torch.dtype) -> tuple[object, Run]:
    arguments.require("diffusers", "diffusers")
    from diffusers import DiffusionPipeline

    refuse_unused(options, "a pipeline", "tokens")
    pipeline: Any = DiffusionPipeline.from_pretrained(options.source, torch_dtype=dtype).to(device)
    inputs: dict[str, Any] = {"num_inference_steps": options.steps or _DEFAULT_STEPS}
    if "prompt" in inspect.signature(pipeline.__call__).parameters:
        inputs["prompt"] = _text(options.input, _DEFAULT_PROMPT).strip()
    else:
        refuse_unused(options, "a pipeline that takes no prompt", "input")
    return pipeline, functools.partial(
        pipeline, **inputs, generator=torch.Generator().manual_seed(0)
    )


def _model(options: argparse.Namespace, device: str, dtype: torch.dtype) -> tuple[object, Run]:
    import transformers

    from foveal.integrations.transformers import enable

    refuse_unused(options, "a transformers model", "steps")
    config = transformers.AutoConfig.from_pretrained(options.source)
    # The layers' names start from the class that its users load.
    kind = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
    model = kind.from_pretrained(options.source, dtype=dtype)
    if model.main_input_name == "input_ids":
        inputs = _tokens(options, config)
    elif model.main_input_name == "pixel_values" and options.input:
        refuse_unused(options, "a model of images", "tokens")
        processor = transformers.AutoImageProcessor.from_pretrained(options.source)
        image = transformers.image_utils.load_image(str(options.input))
        inputs = {"pixel_values": processor(image, return_tensors="pt").pixel_values.to(dtype)}
    else:
        raise CommandError(
            f"{options.source} takes {model.main_input_name}. Pass an image as --input if that "
            "serves, or else run the model inside foveal.audit() in Python."
        )
    model.to(device)
    with contextlib.suppress(UnsupportedError):  # It may still call SDPA, which the audit sees.
        enable(model)
    return model, functools.partial(model, **{name: x.to(device) for name, x in inputs.items()})


def _tokens(options: argparse.Namespace, config: Any) -> dict[str, torch.Tensor]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.source)
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    wanted = options.tokens or _DEFAULT_TOKENS
    tokens = tokenizer(
        _text(options.input, language_model.demo_text()),
        return_tensors="pt",
        truncation=True,
        max_length=min(wanted, limit or wanted, tokenizer.model_max_length),
    ).input_ids
    return {"input_ids": tokens} | (
        {"decoder_input_ids": tokens} if config.is_encoder_decoder else {}
    )
