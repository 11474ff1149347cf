"""foveal's kernels, with a log-sum-exp that has a row for each block of a mask."""

from foveal.compat.xformers.ops.fmha._kernel_operators import KernelBwOp, KernelFwOp


class BwOp(KernelBwOp):
    NAME = "cutlassB@foveal"
    VARLEN_LSE_PACKED = False


class FwOp(KernelFwOp):
    NAME = "cutlassF@foveal"
    VARLEN_LSE_PACKED = False
    _BACKWARD = BwOp
