"""What the flash-attn and xFormers modules both need in order to call the core."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from foveal import _attention, _autograd, _direct, _operators
from foveal._errors import InvalidArgumentError
from foveal._options import STORED, Corner, Tensors, Values, check_call
from foveal._tensors import check_tensors
from foveal.compat._precision import current_precision


def attend(tensors: Tensors, values: Values) -> tuple[Tensor, Tensor | None]:
    """In the scope's precision, unless the values name one. A drawn state goes to `tensors`."""
    return attend_checked(tensors, values, check_call(tensors, values))


def attend_checked(tensors: Tensors, values: Values, trains: bool) -> tuple[Tensor, Tensor | None]:
    if (precision := current_precision(trains)) != "exact":
        values.setdefault("precision", precision)
    results = _attention.attend(tensors, values, trains)
    return results if isinstance(results, tuple) else (results, None)


def without_backward(
    operation: str, compute: Callable[[], tuple[Tensor, Tensor | None]], tensors: Tensors
) -> tuple[Tensor, Tensor | None]:
    """For a call that upstream runs even if an input needs a gradient, and then gives none."""
    if not check_tensors(operation, tensors, tensors):
        return compute()
    out, *lse = _autograd.without_backward(
        f"{operation}: there is no backward pass from a cache. Train with plain k and v.",
        lambda: [x for x in compute() if x is not None],
        list(tensors.values()),
    )
    return out, lse[0] if lse else None


def backward(tensors: Tensors, values: Values, wanted: Sequence[str]) -> list[Tensor]:
    """As in both libraries, the output and the log-sum-exp may be merged ones."""
    tensors = detached(tensors)
    check_tensors("attention_backward", tensors)
    route = _operators.backward if _operators.are_needed(tensors) else _direct.backward
    return route(tensors, values | {"merged": True}, wanted)


def detached(tensors: Tensors) -> Tensors:
    return {
        name: x.detach() if isinstance(x, Tensor) and x.requires_grad else x
        for name, x in tensors.items()
    }


def band_values(corner: Corner, left: int | None, right: int | None) -> Values:
    """For a query that sees `left` keys before its level one and `right` after. None is all."""
    left, right = _plain(left), _plain(right)
    if right == 0:
        return {"causal": corner} if left is None else {"causal": corner, "window": (left, None)}
    return {} if left is None and right is None else {"diagonal": corner, "window": (left, right)}


def _plain(side: int | None) -> int | None:
    """An operator's schema takes no NumPy or tensor scalar."""
    return side if side is None or isinstance(side, (int, torch.SymInt)) else operator.index(side)


def split_pages(tensors: Tensors) -> None:
    """Views pages, [pages, size, heads, dim], as smaller ones if their size is no power of two."""
    size = tensors["k"].shape[1]
    part = size & -size
    if part == size >= 16:
        return
    for name in tensors.keys() & STORED:
        x = tensors[name]
        if part < 16 or (len(x) > 1 and x.stride(0) != size * x.stride(1)):
            raise InvalidArgumentError(
                f"attention: a page has {size} keys. Pass pages of a power of two from 16, or "
                "of a multiple of 16 that lie end to end."
            )
        tensors[name] = x.view(-1, part, *x.shape[2:])
    table = tensors["page_table"]
    steps = torch.arange(size // part, device=table.device)
    tensors["page_table"] = (table[..., None] * (size // part) + steps).flatten(-2)
