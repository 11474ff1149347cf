"""foveal as the attention of a transformers model."""

from foveal.integrations.transformers._attention import enable, register
from foveal.integrations.transformers._cache import Cache

__all__ = ["Cache", "enable", "register"]
