"""What `foveal bench` times: foveal's precisions and their peers, each as a whole call."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import foveal
from foveal._cli.inputs import Inputs
from foveal._cli.kernels import backward_kernel
from foveal._cli.output import first_line
from foveal._kernel_choice import forced_kernel, planned_kernel
from foveal._options import Options, Precision, SharedOptions


class Call(NamedTuple):
    kernel: str
    run: Callable[[], Tensor]
    backward_kernel: str | None = None
    """If it has a name of its own."""


class CannotRunError(Exception):
    """Its text is the reason."""


# The call is valid within the context.
Contender = Callable[[Inputs], contextlib.AbstractContextManager[Call]]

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
# Of a boolean mask made for SDPA, which copies it into the inputs' type at every call.
_MAX_MASK_BYTES = 2**30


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
def _foveal(precision: Precision, force_8bit: bool, inputs: Inputs) -> Iterator[Call]:
    q, k, v = inputs.q, inputs.k, inputs.v
    shared: SharedOptions = {**inputs.options, "precision": precision}
    options = cast(Options, shared.copy())
    backward = None
    try:
        kernel = (forced_kernel if force_8bit else planned_kernel)(q, k, v, options)
        if force_8bit:
            options["kernel"] = kernel
        if inputs.grad_out is not None:
            backward = backward_kernel(inputs.grad_out, q, k, v, shared, options.get("kernel"))
    except foveal.UnsupportedError as error:
        raise CannotRunError(str(error)) from error
    yield Call(kernel, lambda: foveal.attention(q, k, v, **options), backward)


@contextlib.contextmanager
def _sdpa(backend: SDPBackend, inputs: Inputs) -> Iterator[Call]:
    shape = inputs.shape
    if backend == SDPBackend.MATH and (score_bytes := 4 * shape.scores) > _MAX_MATH_SCORE_BYTES:
        raise CannotRunError(f"its scores alone would take {score_bytes / 2**30:.0f} GiB")
    if (mask_bytes := inputs.attn_mask_bytes()) > _MAX_MASK_BYTES:
        raise CannotRunError(f"it needs a dense mask, of {mask_bytes / 2**30:.1f} GiB")
    run = functools.partial(
        torch.nn.functional.scaled_dot_product_attention,
        inputs.q,
        inputs.k,
        inputs.v,
        attn_mask=inputs.attn_mask() if shape.has_mask else None,
        dropout_p=inputs.options.get("dropout", 0.0),
        is_causal=shape.causal and not shape.has_mask,
        enable_gqa=shape.heads != shape.kv_heads,
    )
    determinism = _determinism if inputs.options.get("deterministic") else contextlib.nullcontext
    with sdpa_kernel(backend), determinism():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                run()
            except RuntimeError as error:
                raise CannotRunError(_sdpa_reason(caught) or first_line(error)) from error
        yield Call(backend.name.lower(), run)


@contextlib.contextmanager
def _determinism() -> Iterator[None]:
    """PyTorch's mode, without its filling of new tensors, which would be timed too."""
    settings: Any = torch.utils.deterministic
    before = torch.are_deterministic_algorithms_enabled(), settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0])
        settings.fill_uninitialized_memory = before[1]


def _sdpa_reason(caught: list[warnings.WarningMessage]) -> str:
    """PyTorch gives its reasons as warnings, among headings and notes on the disabled back ends."""
    texts = [str(warning.message).partition(" (Triggered")[0].strip() for warning in caught]
    reasons = [text for text in texts if not text.endswith("because:") and "disabled" not in text]
    return reasons[0].partition(". ")[0] if reasons else ""


@contextlib.contextmanager
def _library(name: str, inputs: Inputs) -> Iterator[Call]:
    module, function, causal_argument, tokens_first = _LIBRARIES[name]
    if not _is_installed(module):
        raise CannotRunError(f"{module} is not installed")
    if inputs.shape.has_mask:
        raise CannotRunError(f"{function} applies no mask, bias or offsets")
    if inputs.shape.feature == "dropout":
        raise CannotRunError(f"{function} is not timed with dropout")
    keywords = {causal_argument: inputs.shape.causal}
    if inputs.options.get("deterministic"):
        keywords["deterministic"] = True
    operands = [x.transpose(1, 2) if tokens_first else x for x in (inputs.q, inputs.k, inputs.v)]

    def run() -> Tensor:
        result = attend(*operands, **keywords)
        out: Tensor = result[0] if isinstance(result, tuple) else result
        return out.transpose(1, 2) if tokens_first else out

    try:
        attend = getattr(importlib.import_module(module), function)
        run()
    except Exception as error:  # These refuse with assertions and errors of many types.
        raise CannotRunError(first_line(error)) from error
    yield Call(function, run)
