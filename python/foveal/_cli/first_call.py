"""Times the first call of a process, with an empty kernel cache and with a filled one."""

from __future__ import annotations

import dataclasses
import os
import subprocess
import sys
import tempfile

import foveal
from foveal import _meters
from foveal._cli.arguments import CommandError
from foveal._cli.kernels import typical_input
from foveal._kernel_choice import forced_kernel
from foveal._options import Precision


@dataclasses.dataclass(frozen=True)
class FirstCall:
    kernel: str
    empty_cache_ms: float
    cached_ms: float


def measure(precision: Precision, device: str) -> FirstCall:
    x = typical_input(device)
    kernel = forced_kernel(x, x, x, {"precision": precision})
    with tempfile.TemporaryDirectory(prefix="foveal-") as cache:
        empty_cache_ms = _in_new_process(device, precision, kernel, cache)
        return FirstCall(kernel, empty_cache_ms, _in_new_process(device, precision, kernel, cache))


def _in_new_process(device: str, precision: Precision, kernel: str, cache: str) -> float:
    code = f"from {__name__} import time_here; print(time_here{(device, precision, kernel)!r})"
    process = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"FOVEAL_CACHE_DIR": cache},
        capture_output=True,
        text=True,
        check=False,
    )
    if process.returncode != 0:
        raise CommandError(f"the first call of {kernel} failed:\n{process.stderr}")
    return float(process.stdout.split()[-1])


def time_here(device: str, precision: Precision, kernel: str) -> float:
    x = typical_input(device)  # Starts CUDA, which is not ours to count.
    return _meters.wall_ms(
        lambda: foveal.attention(x, x, x, precision=precision, kernel=kernel), device
    )
