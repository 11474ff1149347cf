"""The mask hook. transformers describes a mask by nested functions, which this takes apart."""

from __future__ import annotations

import dataclasses
import functools
import typing
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from transformers import masking_utils

from foveal._prepare import PreparedMask, prepare_mask
from foveal.integrations.transformers._deferred import Deferred

MaskFunction: TypeAlias = Callable[..., Any]


@dataclasses.dataclass
class Structure:
    """A mask in `attention`'s terms."""

    causal: bool = False
    left: int | None = None
    right: int | None = None
    diagonal: int = 0
    mask: Tensor | PreparedMask | None = None
    cu_seqlens: Tensor | None = None
    """Counted through the batch's rows, laid end to end."""
    make_dense: Callable[[], Tensor] | None = None
    has_row_chunks: bool = False
    """Counted from the start of a row, and not of each sequence in it."""

    def narrow(self, left: int, right: int | None) -> None:
        self.left = left if self.left is None else min(self.left, left)
        if right is not None:
            self.right = right if self.right is None else min(self.right, right)

    def has_band(self) -> bool:
        return self.causal or self.left is not None


def _code_of(factory: str, *arguments: object) -> object:
    """All functions from one factory share it."""
    make = getattr(masking_utils, factory, None)
    return object() if make is None else make(*arguments).__code__


_BOTH = _code_of("and_masks")
_WINDOW = _code_of("sliding_window_overlay", 1)
_TWO_WAY_WINDOW = _code_of("sliding_window_bidirectional_overlay", 1)
_CHUNKS = _code_of("chunked_overlay", 1, None)
_PACKING = _code_of("packed_sequence_mask_function", None)
_RENUMBERING = _code_of("remap_positions_for_packed_sequence", None, None)


class _Parts:
    """What a mask function is made of. `known` is false if any part is of another kind."""

    def __init__(self, function: MaskFunction) -> None:
        self.structure = Structure()
        self.sequence_ids: list[Tensor] = []
        self.positions: list[Tensor] = []
        self.has_chunks = False
        self.known = self._add(function)

    def _add(self, function: MaskFunction) -> bool:
        if function is masking_utils.causal_mask_function:
            self.structure.causal = True
            return True
        if function is masking_utils.bidirectional_mask_function:
            return True
        if torch.compiler.is_compiling():  # It cannot look into a closure.
            return False
        code = getattr(function, "__code__", None)
        if code is _BOTH:
            return all([self._add(x) for x in _captured(function, "mask_functions")])  # noqa: C419
        if code is _RENUMBERING:
            self.positions.append(_captured(function, "position_ids"))
            ids = len(self.sequence_ids)
            return self._add(_captured(function, "mask_function")) and len(self.sequence_ids) == ids
        if code is _PACKING:
            self.sequence_ids.append(_captured(function, "packed_sequence_mask"))
            return True
        self.has_chunks |= code is _CHUNKS
        if code is not _WINDOW and code is not _TWO_WAY_WINDOW:
            return False
        size = _captured(function, "sliding_window")
        if not isinstance(size, int) or size < 1:
            return False
        self.structure.narrow(*((size - 1, None) if code is _WINDOW else (size, size)))
        return True

    def find_sequences(self, batch: int, tokens: int) -> bool:
        """Says whether they are runs of tokens, in which any other positions rise by one."""
        if len(self.sequence_ids) != 1 or self.sequence_ids[0].shape != (batch, tokens):
            return False
        steps = self.sequence_ids[0].diff()
        uneven = [(steps == 0) & (x.diff() != 1) for x in self.positions]
        if any(x.any() for x in [steps < 0, *uneven]):
            return False
        starts = torch.nn.functional.pad(steps != 0, (1, 0), value=True).flatten()
        self.structure.cu_seqlens = torch.cat([starts, starts[:1]]).nonzero()[:, 0]
        return True


def _captured(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def _structure_of(request: dict[str, Any], parts: _Parts) -> Structure | None:
    if "cache_position" in request and "q_length" not in request:  # As in transformers 5.0.
        queries, first_query = request["cache_position"].shape[0], request["cache_position"][0]
    else:
        queries, first_query = request["q_length"], request.get("q_offset", 0)
    keys, first_key = request["kv_length"], request.get("kv_offset", 0)
    structure, padding = parts.structure, request.get("attention_mask")
    compiling, is_packed = torch.compiler.is_compiling(), parts.sequence_ids or parts.positions
    if not parts.known or (compiling and isinstance(first_query, Tensor)):
        return None
    structure.diagonal = (first_query if compiling else int(first_query)) - first_key
    if is_packed:
        is_square = queries == keys and structure.diagonal == first_key == 0 and padding is None
        if not (is_square and parts.find_sequences(request["batch_size"], keys)):
            return None
    if padding is not None:
        padding = torch.nn.functional.pad(padding, (0, max(0, first_key + keys - padding.shape[1])))
        padding = padding[:, None, None, first_key : first_key + keys].bool()
        structure.mask = (
            padding if compiling or not _is_all_needed(padding, structure, queries) else None
        )
    return structure


def _is_all_needed(padding: Tensor, structure: Structure, queries: int) -> bool:
    """A static cache pads the mask past the last query, where a causal one sees nothing."""
    return bool(padding[..., : structure.diagonal + queries if structure.causal else None].all())


def mask_hook(**request: Any) -> Tensor | Structure:
    """Any code but foveal's sees what `eager` would give it, so that a model which does its own
    attention stays right. Even a mask that hides nothing is given, since a layer's `is_causal`
    may be wrong where `eager` never reads it."""
    queries = request["q_length"] if "q_length" in request else request["cache_position"].shape[0]
    whole: Any = request | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    additive: Any = functools.partial(masking_utils.eager_mask, **whole)
    boolean: Any = functools.partial(masking_utils.sdpa_mask, **whole)
    compiling = torch.compiler.is_compiling()
    # `generate` hands this one to a compiled model, step after step.
    is_static_step = queries == 1 and not request.get("allow_is_causal_skip", True)
    if is_static_step and not compiling:
        return typing.cast(Tensor, additive())

    parts = _Parts(request.get("mask_function", masking_utils.causal_mask_function))
    structure = _structure_of(request, parts)
    if structure is None:
        structure = Structure(mask=boolean() if compiling else prepare_mask(boolean()))
        structure.has_row_chunks = parts.has_chunks and not parts.positions
    if compiling:
        return structure
    structure.make_dense = boolean
    shape = (request["batch_size"], 1, queries, request["kv_length"])
    device = request["device"] if "device" in request else request["cache_position"].device
    return Deferred.of(structure, additive, shape, request.get("dtype", torch.float32), device)
