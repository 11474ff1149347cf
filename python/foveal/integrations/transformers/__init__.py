"""foveal as the attention of a transformers model."""

from foveal.integrations.transformers._attention import enable, register
from foveal.integrations.transformers._cache import make_cache

__all__ = ["enable", "make_cache", "register"]
