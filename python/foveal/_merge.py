"""`merge`, which joins attention over separate sets of keys."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from foveal import _autograd, _direct, _operators
from foveal._errors import InvalidArgumentError
from foveal._tensors import check_tensors, name_parts


def merge(
    outputs: Sequence[Tensor], lses: Sequence[Tensor], *, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp that one call over the keys of all parts would give.

    Both are differentiable, once, in the outputs and the lses. In a row that is masked throughout
    by a huge finite number, the lses no longer tell the parts' shares, and they count alike.

    Args:
        outputs: For each of up to 32 parts, [batch, heads, queries, dim].
        lses: For each, what `return_lse=True` gave. A part with -inf saw no key, and is ignored.
        out_dtype: The first output's type if None.
    """
    parts = name_parts(outputs, lses)
    if len(outputs) == 0:
        raise InvalidArgumentError("merge: there are no parts. Pass at least one.")
    needs_gradients = check_tensors("merge", parts, parts)
    if _operators.are_needed(parts):
        return _operators.merge(list(outputs), list(lses), out_dtype)
    route = _autograd.merge if needs_gradients else _direct.merge
    return route(list(outputs), list(lses), out_dtype)
