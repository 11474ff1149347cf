"""What `foveal bench` times: foveal's precisions and their peers, each as a whole call."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import foveal
from foveal._cli.kernels import forced_kernel, planned_kernel
from foveal._cli.output import first_line
from foveal._options import Precision


class Call(NamedTuple):
    kernel: str
    run: Callable[[], Tensor]


class CannotRunError(Exception):
    """Its text is the reason."""


# Takes q, k, v and causal. The call is valid within the context.
Contender = Callable[[Tensor, Tensor, Tensor, bool], contextlib.AbstractContextManager[Call]]

_SDPA_BACKENDS = {
    "sdpa-cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa-flash": SDPBackend.FLASH_ATTENTION,
    "sdpa-efficient": SDPBackend.EFFICIENT_ATTENTION,
    "sdpa-math": SDPBackend.MATH,
}
# Module, function, the name of its causal argument, and whether it takes tokens before heads.
_LIBRARIES = {
    "sage": ("sageattention", "sageattn", "is_causal", False),
    "fa2": ("flash_attn", "flash_attn_func", "causal", True),
    "fa3": ("flash_attn_interface", "flash_attn_func", "causal", True),
}
PEERS = (*_SDPA_BACKENDS, *_LIBRARIES)

# The math back end holds several copies of the scores, in float32.
_MAX_MATH_SCORE_BYTES = 4 * 2**30


def default_peers(device: str) -> list[str]:
    if device == "cpu":
        return ["sdpa-flash", "sdpa-math"]
    installed = [name for name, (module, *_) in _LIBRARIES.items() if _is_installed(module)]
    return [*_SDPA_BACKENDS, *installed]


def _is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def peer(name: str) -> Contender:
    if name in _SDPA_BACKENDS:
        return functools.partial(_sdpa, _SDPA_BACKENDS[name])
    return functools.partial(_library, name)


def ours(precision: Precision, force_8bit: bool) -> Contender:
    return functools.partial(_foveal, precision, force_8bit)


@contextlib.contextmanager
def _foveal(
    precision: Precision, force_8bit: bool, q: Tensor, k: Tensor, v: Tensor, causal: bool
) -> Iterator[Call]:
    try:
        kernel = (forced_kernel if force_8bit else planned_kernel)(q, k, v, precision, causal)
    except foveal.UnsupportedError as error:
        raise CannotRunError(str(error)) from error
    forced = kernel if force_8bit else None
    yield Call(
        kernel, lambda: foveal.attention(q, k, v, precision=precision, causal=causal, kernel=forced)
    )


@contextlib.contextmanager
def _sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Iterator[Call]:
    score_bytes = 4 * q.shape[:3].numel() * k.shape[2]
    if backend == SDPBackend.MATH and score_bytes > _MAX_MATH_SCORE_BYTES:
        raise CannotRunError(f"its scores alone would take {score_bytes / 2**30:.0f} GiB")
    run = functools.partial(
        torch.nn.functional.scaled_dot_product_attention,
        q,
        k,
        v,
        is_causal=causal,
        enable_gqa=q.shape[1] != k.shape[1],
    )
    with sdpa_kernel(backend):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                run()
            except RuntimeError as error:
                raise CannotRunError(_sdpa_reason(caught) or first_line(error)) from error
        yield Call(backend.name.lower(), run)


def _sdpa_reason(caught: list[warnings.WarningMessage]) -> str:
    """PyTorch gives its reasons as warnings, among headings and notes on the disabled back ends."""
    texts = [str(warning.message).partition(" (Triggered")[0].strip() for warning in caught]
    reasons = [text for text in texts if not text.endswith("because:") and "disabled" not in text]
    return reasons[0].partition(". ")[0] if reasons else ""


@contextlib.contextmanager
def _library(name: str, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Iterator[Call]:
    module, function, causal_argument, tokens_first = _LIBRARIES[name]
    if not _is_installed(module):
        raise CannotRunError(f"{module} is not installed")
    inputs = [x.transpose(1, 2) if tokens_first else x for x in (q, k, v)]

    def run() -> Tensor:
        result = attend(*inputs, **{causal_argument: causal})
        out: Tensor = result[0] if isinstance(result, tuple) else result
        return out.transpose(1, 2) if tokens_first else out

    try:
        attend = getattr(importlib.import_module(module), function)
        run()
    except Exception as error:  # These refuse with assertions and errors of many types.
        raise CannotRunError(first_line(error)) from error
    yield Call(function, run)
