"""xFormers' attention, in `ops`. `foveal.compat.alias("xformers")` gives it that name too."""

from foveal.compat.xformers import ops

__version__ = "0.0.31"

__all__ = ["ops"]
