"""The buffers of tensor parallelism, and the four ways to overlap a product with their transfer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from foveal import fp8
from foveal.compat.transformer_engine._types import UbufOverlapAlgo, require
from foveal.distributed import _products
from foveal.distributed._agreement import Description, agree
from foveal.distributed._team import Team


class _Buffer:
    """Every rank of `group` must make one. Each run of `tp_size` of them shares theirs."""

    def __init__(self, sample: Tensor, rank: int, tp_size: int, splits: int, group: Any) -> None:
        everyone = Team.of(group)

        def describe() -> Description:
            require(
                tp_size >= 1 and len(everyone) % tp_size == 0 and splits >= 1,
                f"tp_size is {tp_size} and num_splits is {splits}. Pass a divisor of the group's "
                f"{len(everyone)} ranks, and at least 1.",
            )
            require(
                rank in (dist.get_rank(), everyone.index),
                f"rank is {rank}, but this is rank {dist.get_rank()}.",
            )
            require(
                sample.ndim == 2 and len(sample) % tp_size == 0,
                f"sample is {list(sample.shape)}. Pass a matrix of {tp_size} equal shares.",
            )
            shared = {"the shape": list(sample.shape), "the type": sample.dtype, "tp_size": tp_size}
            return shared | {"num_splits": splits}, None

        agree(type(self).__name__, [everyone], describe)
        # NCCL wants a whole group in its first call, and the teams may not work at the same time.
        everyone.raise_to_largest(sample.new_zeros(1, dtype=torch.float32))
        self._team, self._splits = everyone.runs(tp_size)[1], splits
        self._whole = sample.new_zeros(sample.shape)

    def get_ubuf_output(self, comm_type: int) -> Tensor:
        """With 1 the whole buffer, and with 0 this rank's rows."""
        require(comm_type in (0, 1), f"comm_type is {comm_type!r}. Pass 0 or 1.")
        return self._whole[:] if comm_type else self._whole[self._own_rows()]

    def _own_rows(self) -> slice:
        return _products.rows_of(self._team, len(self._whole), self._team.index)

    @torch.no_grad()
    def _fill(self, x: Tensor, only_own_rows: object) -> None:
        target = self.get_ubuf_output(0 if only_own_rows else 1)
        require(
            (x.numel(), x.dtype) == (target.numel(), target.dtype),
            f"input is {list(x.shape)} {x.dtype}. Pass {list(target.shape)} {target.dtype}.",
        )
        target.copy_(x.reshape(target.shape))


class UbufCommOverlap(_Buffer):
    """For all but SPLIT_PIPELINED_AG. Of the tuning arguments, only `num_splits` has an effect."""

    def __init__(
        self,
        sample: Tensor,
        rank: int,
        tp_size: int,
        num_comm_sm: int = 16,
        comm_cga_size: int = 2,
        num_splits: int = 4,
        set_sm_margin: bool = False,
        num_max_streams: int = 3,
        *,
        group: Any = None,
    ) -> None:
        super().__init__(sample, rank, tp_size, num_splits, group)

    def copy_input_to_ubuf(self, input: Tensor, comm_type: int) -> None:
        """With 1, for an all-gather, into this rank's rows. With 0, into the whole buffer."""
        self._fill(input, comm_type)


class UbufP2PCommOverlap(_Buffer):
    """For SPLIT_PIPELINED_AG. The tuning arguments have no effect."""

    def __init__(
        self,
        sample: Tensor,
        rank: int,
        tp_size: int,
        aggregate2: bool = False,
        num_max_streams: int = 3,
        *,
        group: Any = None,
    ) -> None:
        super().__init__(sample, rank, tp_size, 1, group)

    def copy_input_to_ubuf(self, input: Tensor, chunk: bool) -> None:
        """With `chunk` into this rank's rows, and otherwise into the whole buffer."""
        self._fill(input, chunk)


def overlapped_gemm(
    algorithm: UbufOverlapAlgo | None,
    buffer: Any,
    extra: Tensor | None,
    a: Tensor,
    b: Tensor,
    **options: Any,
) -> fp8.Product:
    """`fp8.gemm`, beside a transfer if an algorithm is given."""
    if algorithm is None:
        require(buffer is None and extra is None, "ub and extra_output_tensor need a ub_algo.")
        return fp8.gemm(a, b, **options)
    require(
        algorithm in list(UbufOverlapAlgo), f"ub_algo is {algorithm!r}. Pass a UbufOverlapAlgo."
    )
    algorithm = UbufOverlapAlgo(algorithm)
    kind = (
        UbufP2PCommOverlap if algorithm is UbufOverlapAlgo.SPLIT_PIPELINED_AG else UbufCommOverlap
    )
    require(isinstance(buffer, kind), f"{algorithm.name} needs a {kind.__name__} as ub.")
    has_gelu = options["gelu"] or options.get("gelu_input") is not None
    require(not has_gelu, "GELU cannot go with ub_algo. Apply it afterwards.")
    return _ALGORITHMS[algorithm](buffer, extra, a, b, options)


def _beside_gather(
    buffer: _Buffer, extra: Tensor | None, a: Tensor, b: Tensor, options: dict[str, Any]
) -> fp8.Product:
    require(extra is None, "BULK_OVERLAP_AG writes no extra_output_tensor. Leave it unset.")
    transfer = _products.start_gather(buffer._team, buffer._whole)
    try:
        return fp8.gemm(a, b, **options)
    finally:
        transfer.wait()


def _beside_scatter(
    buffer: _Buffer, extra: Tensor | None, a: Tensor, b: Tensor, options: dict[str, Any]
) -> fp8.Product:
    require(extra is None, "BULK_OVERLAP_RS writes no extra_output_tensor. Leave it unset.")
    require(buffer._whole.itemsize > 1, "FP8 codes cannot be summed. Make ub of a wider type.")
    finish = _products.start_scatter(buffer._team, buffer._whole)
    try:
        return fp8.gemm(a, b, **options)
    finally:
        finish(buffer.get_ubuf_output(0))


def _output_for(rows: int, a: Tensor, b: Tensor, options: dict[str, Any]) -> Tensor:
    """Takes it out of the options, which are checked on a product of no rows."""
    require(options.get("bias_gradient") is None, "a split product gives no grad_bias.")
    out: Tensor | None = options.pop("out")
    require(
        out is None or out.shape == (rows, b.shape[1]),
        f"out does not fit the product. Pass a tensor of shape {[rows, b.shape[1]]}.",
    )
    empty = fp8.gemm(a[:0], b, **options, out=None if out is None else out[:0]).out
    return empty.new_empty((rows, b.shape[1])) if out is None else out


def _after_gather(
    buffer: _Buffer, extra: Tensor | None, a: Tensor, b: Tensor, options: dict[str, Any]
) -> fp8.Product:
    whole, own = buffer._whole, buffer.get_ubuf_output(0)
    is_whole = (a.data_ptr(), a.shape, a.stride()) == (
        whole.data_ptr(),
        whole.shape,
        whole.stride(),
    )
    require(
        a.itemsize == whole.itemsize and (is_whole or a.shape == own.shape),
        f"B must be ub.get_ubuf_output(1), or this rank's {list(own.shape)}, in layout TN or NN.",
    )
    require(
        extra is None or (extra.shape, extra.dtype) == (own.shape, own.dtype),
        f"extra_output_tensor must be {list(own.shape)} {own.dtype}.",
    )
    out, whole = _output_for(len(whole), a, b, options), whole.view(a.dtype)
    if not is_whole:
        own.view(a.dtype).copy_(a)
    if extra is not None:
        extra.copy_(own)
    descale = options.pop("a_descale", None)

    def multiply(rows: slice, descale: Tensor | None = None) -> None:
        fp8.gemm(whole[rows], b, a_descale=descale, out=out[rows], **options)

    _products.gather_and_multiply(
        buffer._team, whole, multiply, [] if descale is None else [descale]
    )
    return fp8.Product(out, None, None)


def _before_scatter(
    buffer: _Buffer, extra: Tensor | None, a: Tensor, b: Tensor, options: dict[str, Any]
) -> fp8.Product:
    shape = (len(buffer.get_ubuf_output(0)), b.shape[1])
    require(
        (len(a), b.shape[1]) == buffer._whole.shape,
        f"the product is {[len(a), b.shape[1]]}, but ub is {list(buffer._whole.shape)}.",
    )
    if extra is None or extra.shape != shape or extra.itemsize == 1:
        raise AssertionError(
            f"SPLIT_PIPELINED_RS needs a wide extra_output_tensor of {list(shape)}."
        )
    out = _output_for(len(a), a, b, options)
    require(out.dtype == buffer._whole.dtype, f"the product is {out.dtype}, but ub is not.")
    bias = options.pop("bias")

    def multiply(columns: slice) -> Tensor:
        own_bias = None if bias is None else bias[columns]
        return fp8.gemm(a, b[:, columns], bias=own_bias, out=out[:, columns], **options).out

    _products.multiply_and_scatter(buffer._team, extra, multiply, buffer._splits)
    return fp8.Product(out, None, None)


_ALGORITHMS: dict[UbufOverlapAlgo, Callable[..., fp8.Product]] = {
    UbufOverlapAlgo.BULK_OVERLAP_AG: _beside_gather,
    UbufOverlapAlgo.BULK_OVERLAP_RS: _beside_scatter,
    UbufOverlapAlgo.SPLIT_PIPELINED_AG: _after_gather,
    UbufOverlapAlgo.SPLIT_PIPELINED_RS: _before_scatter,
}
