"""foveal's kernels, under the names of FlashAttention 2's operators."""

from foveal.compat.xformers.ops.fmha._kernel_operators import KernelBwOp, KernelFwOp


class BwOp(KernelBwOp):
    NAME = "fa2B@foveal"


class FwOp(KernelFwOp):
    NAME = "fa2F@foveal"
    _BACKWARD = BwOp
