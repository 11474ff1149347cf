"""The precision of calls whose own signatures have no place for one."""

from __future__ import annotations

import contextlib
import threading
import typing
from collections.abc import Iterator

import torch

from foveal._errors import InvalidArgumentError
from foveal._options import Precision

# Not a subclass with a default, whose instance `torch.compile` would not look at.
_THREAD = threading.local()
# The open scopes of all threads.
_OPEN: list[Precision] = []


@contextlib.contextmanager
def precision(precision: Precision) -> Iterator[None]:
    """Inside it, this thread's calls of `compat.flash_attn` and `compat.xformers` may use 8 bits.

    Outside any, they are "exact". Scopes nest, and one also serves as a decorator.
    """
    if precision not in typing.get_args(Precision):
        raise InvalidArgumentError(
            f'precision: {precision!r} is none. Pass "exact", "balanced" or "fast".'
        )
    outer, _THREAD.precision = getattr(_THREAD, "precision", None), precision
    _OPEN.append(precision)
    try:
        yield
    finally:
        _THREAD.precision = outer
        del _OPEN[-1 - _OPEN[::-1].index(precision)]


def current_precision() -> Precision:
    if not _OPEN:
        return "exact"
    own: Precision | None = getattr(_THREAD, "precision", None)
    if own is not None or torch.compiler.is_dynamo_compiling():
        return own or "exact"
    # On a GPU, a checkpoint's forward pass is repeated by a thread of autograd's own.
    latest = _OPEN[-1:] if torch._C._current_graph_task_id() != -1 else []
    return latest[0] if latest else "exact"
