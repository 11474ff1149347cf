"""The precision of calls whose own signatures have no place for one."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch

from foveal._errors import InvalidArgumentError
from foveal._options import PRECISIONS, Precision
from foveal._tensors import may_be_checkpointed

# Not a subclass with a default, whose instance `torch.compile` would not look at.
_THREAD = threading.local()
_THREAD.precision = "exact"  # Falling back on a default is slow.


@contextlib.contextmanager
def precision(precision: Precision) -> Iterator[None]:
    """Inside it, this thread's calls of `compat.flash_attn` and `compat.xformers` may use 8 bits.

    Outside any, they are "exact". Scopes nest, and one also serves as a decorator.
    """
    if precision not in PRECISIONS:
        raise InvalidArgumentError(
            f'precision: {precision!r} is none. Pass "exact", "balanced" or "fast".'
        )
    outer, _THREAD.precision = current_precision(trains=False), precision
    try:
        yield
    finally:
        _THREAD.precision = outer


def current_precision(trains: bool) -> Precision:
    """A checkpoint repeats a call outside its scope, and the backward pass then mixes the results
    of one precision with the scores of another. So a call that may be repeated is exact."""
    own: Precision = getattr(_THREAD, "precision", "exact")
    return "exact" if own != "exact" and trains and _may_be_repeated() else own


def _may_be_repeated() -> bool:
    # A graph may later run within a checkpoint.
    return torch.compiler.is_dynamo_compiling() or may_be_checkpointed()
