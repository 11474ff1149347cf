"""The calls of other attention libraries, run by foveal."""

from foveal.compat._alias import alias
from foveal.compat._precision import precision

__all__ = ["alias", "precision"]
