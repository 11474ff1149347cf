"""The core's calls that change a cache. `State` has their arguments that are the cache itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from foveal import _direct, _operators
from foveal._operation import Operation
from foveal._options import STORED, Tensors, Values

State: TypeAlias = dict[str, Any]

_BOOKS = """
    Tensor(a!) lengths, Tensor(b!) ledger, Tensor(c!)? page_table, int page_size, int max_tokens,
    Tensor? sequences
"""
_STORES = """
    Tensor(d!) keys, Tensor(e!) values, Tensor(f!)? k_coefficients, Tensor(g!)? v_coefficients,
    Tensor? cos, Tensor? sin, bool interleaved, Tensor? cu_seqlens
"""
_BOOK_NAMES = [parameter.split()[1] for parameter in _BOOKS.split(",")]
_STATE_NAMES = _BOOK_NAMES + [parameter.split()[1] for parameter in _STORES.split(",")]
# From here on, a call is a prompt, whose workspace has room for the rows that it is shown.
_LEAST_PROMPT_TOKENS = 17

_append = Operation(
    "cache_append",
    f"""{_BOOKS}, {_STORES}, Tensor k, Tensor v, Tensor? q, Tensor(h!) key_lengths,
    Tensor(i!)? rotated_q""",
)
write = Operation(
    "cache_write",
    """Tensor(a!) keys, Tensor(b!) values, Tensor lengths, Tensor? page_table, Tensor? cache_index,
    Tensor? key_starts, Tensor? cos, Tensor? sin, bool interleaved, bool queries_advance, Tensor k,
    Tensor v, Tensor q, Tensor(c!) key_lengths, Tensor(d!)? rotated_q, str axes""",
)
"""Appends to a cache whose books the caller keeps."""
_truncate = Operation("cache_truncate", f"{_BOOKS}, Tensor length")


def append(
    state: State, k: Tensor, v: Tensor, q: Tensor | None = None, rotated: Tensor | None = None
) -> Tensor:
    """Returns the sequences' new lengths."""
    offsets = state.get("cu_seqlens")
    count = k.shape[0] if offsets is None else max(0, offsets.numel() - 1)
    lengths: Tensor = state["lengths"].new_empty(count)
    _append("KVCache", **state, k=k, v=v, q=q, key_lengths=lengths, rotated_q=rotated)
    return lengths


def new_rotated(q: Tensor, cos: Tensor | None) -> Tensor | None:
    """On a GPU there is always a copy of q, since that is what turns NaN if there is no room."""
    return torch.empty_like(q) if cos is not None or q.is_cuda else None


def truncate(state: State, length: Tensor) -> None:
    _truncate("KVCache", **{name: state.get(name) for name in _BOOK_NAMES}, length=length)


def attend(
    state: State, tensors: Tensors, values: Values, look: Callable[[], int | None]
) -> tuple[Tensor, Tensor | None]:
    """Appends and attends, or leaves the cache as it was.

    `look` raises if a GPU refused the tokens, and returns a bound on the lengths if it knows one.
    """
    if not _operators.are_needed(tensors):
        return _attend(state, tensors, values, look)
    # One operator, since a graph cannot undo the first of two.
    arguments = dict.fromkeys(_STATE_NAMES) | state | tensors | _operators.flatten(values)
    target = arguments["target"] = arguments.pop("out", None)
    out, lse = torch.ops.foveal.cache_attend.default(**arguments)
    look()
    return out if target is None else target, lse if values.get("return_lse") else None


def _attend(
    state: State, tensors: Tensors, values: Values, look: Callable[[], int | None]
) -> tuple[Tensor, Tensor | None]:
    q, k, v = tensors["q"], tensors["k"], tensors["v"]
    rotated = new_rotated(q, state.get("cos"))
    lengths = append(state, k, v, q, rotated)
    longest = look()
    index, offsets = state.get("sequences"), state.get("cu_seqlens")
    try:
        if index is None and offsets is not None:  # Packed queries have no batch axis to go by.
            index = torch.arange(len(lengths), device=q.device)
        given = {
            "q": q if rotated is None else rotated,
            "key_lengths": lengths,
            "cache_index": index,
            "cu_seqlens_q": offsets,
            **operands(state),
        }
        tensors = tensors | {name: x for name, x in given.items() if x is not None}
        if k.shape[2] >= _LEAST_PROMPT_TOKENS and "mask" not in tensors and "bias" not in tensors:
            _narrow(tensors, int(lengths.max()) if q.is_cpu and len(lengths) else longest)
        return _direct.attend(tensors, values)
    except BaseException:
        truncate(state, lengths - (k.shape[2] if offsets is None else offsets.diff()))
        raise


def operands(state: State) -> dict[str, Tensor | None]:
    """The arguments by which `attention` reads the cache."""
    named = {name: state.get(name) for name in ("k_coefficients", "v_coefficients", "page_table")}
    return {"k": state["keys"], "v": state["values"], **named}


def _narrow(tensors: Tensors, longest: int | None) -> None:
    """Shows only the start of each row, in powers of two so that few plans serve all lengths."""
    if longest is None:
        return
    keys = 1 << max(0, longest - 1).bit_length()
    if "page_table" in tensors:
        tensors["page_table"] = tensors["page_table"][:, : -(-keys // tensors["k"].shape[2])]
        return
    for name in tensors.keys() & STORED:
        tensors[name] = tensors[name][:, :, :keys]


def _kernel(route: Callable[[State, Tensors, Values], tuple[Tensor, Tensor | None]]) -> Any:
    """With a `target`, the output that it returns is empty."""

    def run(*arguments: Any) -> tuple[Tensor, Tensor]:
        tensors, values = _operators.parse("cache_attend", arguments)
        state = {name: tensors.pop(name, values.pop(name, None)) for name in _STATE_NAMES}
        if "target" in tensors:
            tensors["out"] = tensors.pop("target")
        out, lse = route(state, tensors, values)
        return out.new_empty(0) if "out" in tensors else out, _operators.lse_or_empty(out, lse)

    return run


_operators.define(
    "cache_attend",
    _operators.schema_with_options(
        "cache_attend",
        f"{_BOOKS}, {_STORES}, Tensor q, Tensor k, Tensor v, Tensor(h!)? target",
        "(Tensor, Tensor)",
    ),
    _kernel(lambda state, tensors, values: _attend(state, tensors, values, lambda: None)),
    _kernel(lambda _, tensors, values: _operators.fake_attend(tensors, values)),
)
