"""`prepare_mask`, which does once what every call with a mask would do again."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils import _pytree

from foveal import _direct, _operators
from foveal._errors import InvalidArgumentError
from foveal._options import BlockMask, SummarizedMask, is_pair
from foveal._tensors import check_tensors, is_causal_bias


class PreparedMask(SummarizedMask):
    """What `prepare_mask` returns. Pass it as `mask=`."""

    @property
    def device(self) -> torch.device:
        return self._mask.device

    def to(self, device: torch.device | str | int) -> PreparedMask:
        """The same mask, prepared for `device`."""
        moved = self._mask.to(device=device)
        return self if moved is self._mask else prepare_mask(BlockMask(moved, self._block_size))

    def __repr__(self) -> str:
        return (
            f"PreparedMask(shape={list(self._mask.shape)}, dtype={self._mask.dtype}, "
            f"block_size={self._block_size}, device='{self.device}')"
        )


def _from_leaves(tensors: Iterable[Tensor], block_size: tuple[int, int]) -> PreparedMask:
    mask, summary = tensors
    return PreparedMask(mask, summary, block_size)


# An exported program can then take one, and be saved with it as an example.
_pytree.register_pytree_node(
    PreparedMask,
    lambda x: ([x._mask, x._summary], x._block_size),
    _from_leaves,
    serialized_type_name="foveal.PreparedMask",
    to_dumpable_context=list,
    from_dumpable_context=tuple,
    flatten_with_keys_fn=lambda x: (
        [(_pytree.GetAttrKey("_mask"), x._mask), (_pytree.GetAttrKey("_summary"), x._summary)],
        x._block_size,
    ),
)
PreparedMask.__module__ = "foveal"  # A stored one names its class.
torch.serialization.add_safe_globals([PreparedMask])


def prepare_mask(mask: Tensor | BlockMask | PreparedMask) -> PreparedMask:
    """A copy of the mask, with a record of the tiles of scores that it hides or leaves alone.

    Pass it as `mask=` to any call that the mask fits. The results are the same, bit for bit, and
    its tiles are not sorted again. Later writes to the tensor do not reach it.

    Args:
        mask: Anything that `attention` takes as `mask`. A `PreparedMask` is returned as it is.
    """
    if isinstance(mask, PreparedMask):
        return mask
    tensor, block = (
        (mask.blocks, mask.block_size) if isinstance(mask, BlockMask) else (mask, (1, 1))
    )
    if not is_pair(block):
        raise InvalidArgumentError(f"prepare_mask: block_size is {block}. Pass (queries, keys).")
    if is_causal_bias(tensor):
        raise InvalidArgumentError(
            "prepare_mask: mask is a CausalBias, which holds no numbers. "
            "Pass causal= to attention instead."
        )
    tensors = {"mask": tensor}
    check_tensors("prepare_mask", tensors)
    route = _operators.prepare_mask if _operators.are_needed(tensors) else _direct.prepare_mask
    copy, summary = route(tensor, *block)
    return PreparedMask(copy, summary, (block[0], block[1]))
