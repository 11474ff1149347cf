"""The exceptions that foveal raises. Each message names the cause and a way out."""


class FovealError(Exception):
    """Base of every error of the library."""


class InvalidArgumentError(FovealError, ValueError):
    """The call has no meaning, on any device."""


class UnsupportedError(FovealError, NotImplementedError):
    """The call is valid, but no kernel can run it here."""


class BackendError(FovealError, RuntimeError):
    """The CUDA driver or NVRTC is missing, or failed."""


class CacheFullError(FovealError, RuntimeError):
    """A cache has no room for more tokens. It keeps those that it had."""
