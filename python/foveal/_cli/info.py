"""Show the devices, the instruction sets, NVRTC and the kernel cache."""

from __future__ import annotations

import argparse
import platform
from collections.abc import Callable

import torch

import foveal
from foveal import _core
from foveal._cli import arguments, output


def describe_device(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    cpu = _core.cpu()
    return f"{cpu.name} ({cpu.isa}, {torch.get_num_threads()} threads)"


def _gpus() -> str:
    lines = [
        f"cuda:{index} {gpu.name}, sm_{gpu.sm}, {gpu.multiprocessors} multiprocessors, "
        f"{gpu.memory_bytes / 2**30:.0f} GiB"
        for index, gpu in enumerate(_core.gpus())
    ]
    return "\n".join(lines) or "none"


def _driver() -> str:
    major, rest = divmod(_core.driver_version(), 1000)
    return f"CUDA {major}.{rest // 10}"


def _nvrtc() -> str:
    path, version = _core.nvrtc()
    return f"{version}, {path}"


def why_no_cache() -> str | None:
    folder = _core.cache()[0]
    if not folder:
        return "there is no folder for it. Set FOVEAL_CACHE_DIR to one."
    if not _core.cache_is_trusted():
        return (
            f"other users may write to {folder}, so it is not trusted. Make it yours or root's, "
            "with `chmod go-w`, or set FOVEAL_CACHE_DIR to another."
        )
    return None


def _cache() -> str:
    if reason := why_no_cache():
        return f"none: {reason}"
    folder, files, size_bytes = _core.cache()
    return f"{folder}, {files} kernels, {size_bytes / 2**20:.1f} MiB"


def _or_why_not(describe: Callable[[], str]) -> str:
    try:
        return describe()
    except foveal.BackendError as error:
        return f"none: {error}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_json_argument(parser)


def run(options: argparse.Namespace) -> None:
    driver = _or_why_not(_driver)
    facts = {
        "foveal": foveal.__version__,
        "Python": platform.python_version(),
        "PyTorch": str(torch.__version__),
        "CPU": describe_device("cpu"),
        "Instruction sets": ", ".join(_core.cpu_isas()),
        "Driver": driver,
        "GPUs": "none" if driver.startswith("none") else _or_why_not(_gpus),
        "NVRTC": _or_why_not(_nvrtc),
        "Kernel cache": _cache(),
    }
    output.write_json(options.json, facts)
    if not output.replaces_text(options.json):
        width = max(map(len, facts)) + 2
        for name, fact in facts.items():
            print(name.ljust(width) + fact.replace("\n", "\n" + " " * width))
