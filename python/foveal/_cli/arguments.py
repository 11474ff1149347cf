"""Arguments that the commands share, and checks made before any work starts."""

from __future__ import annotations

import argparse
import importlib.util
from pathlib import Path

import torch

from foveal import FovealError

_MAX_THREADS = 4096


class CommandError(FovealError):
    """A command cannot do what it was asked. Shown without a traceback."""


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def output_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in a folder that exists")
    return path


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        type=output_file,
        metavar="FILE",
        help="write the results as JSON; with no FILE, print them in place of the text",
    )


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if any")
    parser.add_argument("--threads", type=positive, help="CPU threads; default: PyTorch's")


def set_up_device(options: argparse.Namespace) -> str:
    if options.threads:
        if options.threads > _MAX_THREADS:
            raise CommandError(
                f"--threads is {options.threads}, but may be {_MAX_THREADS} at most."
            )
        torch.set_num_threads(options.threads)
    if options.device == "cuda" and not torch.cuda.is_available():
        raise CommandError("PyTorch sees no GPU. Run `foveal info`, or pass --device cpu.")
    return str(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))


def require(extra: str, *packages: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise CommandError(
            f"this needs {' and '.join(missing)}. Run `pip install 'foveal[{extra}]'`."
        )
