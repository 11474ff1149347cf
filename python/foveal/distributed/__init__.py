"""Attention over tokens that are spread across the ranks of `torch.distributed`."""

from foveal.distributed._attention import attention
from foveal.distributed._tokens import gather, shard

__all__ = ["attention", "gather", "shard"]
