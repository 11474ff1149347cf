"""`prepare_mask`, which does once what every call with a mask would do again."""

from __future__ import annotations

from torch import Tensor

from foveal import _direct, _operators
from foveal._errors import InvalidArgumentError
from foveal._options import BlockMask, PreparedMask, is_pair
from foveal._tensors import check_tensors, is_causal_bias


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
