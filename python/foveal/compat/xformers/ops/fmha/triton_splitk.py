"""foveal's kernels, under the names of the split-K operators. They choose their own splits."""

from __future__ import annotations

from typing import ClassVar

from foveal.compat.xformers.ops.fmha import flash
from foveal.compat.xformers.ops.fmha._kernel_operators import KernelFwOp
from foveal.compat.xformers.ops.fmha._records import InputsFp8

__all__ = [
    "FwOp",
    "FwOp_Map",
    "FwOp_S1",
    "FwOp_S2",
    "FwOp_S4",
    "FwOp_S8",
    "FwOp_S16",
    "FwOp_S32",
    "FwOp_S64",
    "FwOp_S128",
    "InputsFp8",
]


class FwOp(KernelFwOp):
    NAME = "triton_splitKF@foveal"
    SPLIT_K: ClassVar[int | None] = None
    _BACKWARD = flash.BwOp

    @classmethod
    def get_operator(cls, splitk: int, **tuning: object) -> type[FwOp]:
        """A subclass with another name. No argument changes what it does."""
        fields = {"NAME": f"triton_splitK{splitk}@foveal", "SPLIT_K": splitk}
        return type(f"FwOp_S{splitk}", (cls,), fields | {"__module__": cls.__module__})


FwOp_Map = {n: FwOp.get_operator(n) for n in (1, 2, 4, 8, 16, 32, 48, 64, 72, 80, 96, 112, 128)}
FwOp_S1, FwOp_S2, FwOp_S4, FwOp_S8, FwOp_S16, FwOp_S32, FwOp_S64, FwOp_S128 = (
    FwOp_Map[2**i] for i in range(8)
)
