"""foveal's kernels, under the names of FlashAttention 3's operators."""

from foveal.compat.xformers.ops.fmha._kernel_operators import KernelBwOp, KernelFwOp


class BwOp(KernelBwOp):
    NAME = "fa3B@foveal"


class FwOp(KernelFwOp):
    NAME = "fa3F@foveal"
    _BACKWARD = BwOp


class FwOp_KVSplit(FwOp):
    NAME = "fa3F_splitKV@foveal"
