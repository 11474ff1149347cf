"""A linear map whose weight is split across ranks, in FP8 or wider."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from foveal import fp8
from foveal._errors import InvalidArgumentError
from foveal.distributed import _products
from foveal.distributed._team import Team
from foveal.fp8._calls import as_matrix
from foveal.nn._scales import Call, Quantizer

Parallel: TypeAlias = Literal["column", "row"]

_PIECES = 4


@dataclasses.dataclass(frozen=True)
class Split:
    team: Team
    parallel: Parallel
    sequence_parallel: bool

    @classmethod
    def of(cls, parallel: Parallel, group: Any, sequence_parallel: bool, features: int) -> Split:
        if parallel not in ("column", "row"):
            raise InvalidArgumentError(f'Linear: parallel is {parallel!r}. Pass "column" or "row".')
        team = Team.of(group)
        if features % len(team) != 0:
            raise InvalidArgumentError(
                f"Linear: {len(team)} ranks cannot share {features} features evenly."
            )
        return cls(team, parallel, sequence_parallel)

    def key_for(self, name: str) -> str:
        """In a `state_dict`. Under one key, a checkpoint would take the shares for copies."""
        is_whole = len(self.team) == 1 or (self.parallel == "row" and name == "bias")
        return name if is_whole else f"{name}_share_{self.team.index}_of_{len(self.team)}"

    def share(self, name: str, whole: Tensor) -> Tensor:
        """Of the weight or the bias."""
        if self.parallel == "row" and name == "bias":
            return whole
        return whole.chunk(len(self.team), 0 if self.parallel == "column" else 1)[self.team.index]

    def project(
        self, call: Call | None, dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        """The first axis of x is the one that sequence parallelism shares out."""
        function = _Columns if self.parallel == "column" else _Rows
        y: Tensor = function.apply(_Step(self, call, dtype), as_matrix(x), weight, bias)
        first = list(x.shape[:-1])
        if self.sequence_parallel:
            ranks = len(self.team)
            first[0] = first[0] * ranks if self.parallel == "column" else first[0] // ranks
        return y.view(*first, y.shape[1])


class _Factor(NamedTuple):
    matrix: Tensor
    descale: Tensor | None = None

    def part(self, matrix: Tensor) -> _Factor:
        return _Factor(matrix, self.descale)

    def transposed(self) -> _Factor:
        return self.part(self.matrix.T)


@dataclasses.dataclass(frozen=True)
class _Step:
    """One call. The ranks' amaxes are reduced, so any rank's descale serves for all."""

    split: Split
    call: Call | None
    dtype: torch.dtype

    def forward_factors(self, x: Tensor, weight: Tensor) -> tuple[_Factor, _Factor]:
        quantizer = self.call.forward if self.call else None
        return self._factor(quantizer, 0, x), self._factor(quantizer, 1, weight)

    def gradient_factor(self, gradient: Tensor) -> _Factor:
        quantizer = self.call.backward(gradient.device, True) if self.call else None
        return self._factor(quantizer, 0, gradient)

    def _factor(self, quantizer: Quantizer | None, slot: int, x: Tensor) -> _Factor:
        if quantizer is None:
            return _Factor(x.to(self.dtype))
        return _Factor(*quantizer.store(slot, partial(fp8.cast, x)))

    def multiply(self, a: _Factor, b: _Factor, is_gradient: bool = False, **options: Any) -> Tensor:
        if "out" not in options:
            options.setdefault("out_dtype", self.dtype)
        options |= {"a_descale": a.descale, "b_descale": b.descale}
        accurate = is_gradient and self.call is not None
        return fp8.gemm(a.matrix, b.matrix, split_accumulator=accurate, **options).out

    def with_room(self, own: _Factor) -> _Factor:
        """All ranks' rows, of which only this one's are there yet."""
        team, (rows, columns) = self.split.team, own.matrix.shape
        whole = own.matrix.new_empty((rows * len(team), columns))
        whole[_products.rows_of(team, len(whole), team.index)] = own.matrix
        return own.part(whole)

    def gathered_product(self, own: _Factor, b: _Factor, **options: Any) -> tuple[Tensor, _Factor]:
        """All ranks' rows times b, and those rows."""
        if not self.split.sequence_parallel:
            return self.multiply(own, b, **options), own
        whole = self.with_room(own)
        y = b.matrix.new_empty((len(whole.matrix), b.matrix.shape[1]), dtype=self.dtype)
        _products.gather_and_multiply(
            self.split.team,
            whole.matrix,
            lambda rows: self.multiply(whole.part(whole.matrix[rows]), b, out=y[rows], **options),
        )
        return y, whole

    def own_rows(self, x: Tensor, columns: int) -> Tensor:
        return x.new_empty((len(x) // len(self.split.team), columns), dtype=self.dtype)


class _Columns(torch.autograd.Function):
    """It saves only this rank's rows of x, and gathers them again beside the first product back."""

    @staticmethod
    def forward(ctx: Any, step: _Step, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        left, right = step.forward_factors(x, weight)
        ctx.step, ctx.weight_dtype = step, weight.dtype
        ctx.save_for_backward(*left, *right)
        bias = None if bias is None else bias.to(step.dtype)
        return step.gathered_product(left, right.transposed(), bias=bias)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        step: _Step = ctx.step
        team, shares_rows = step.split.team, step.split.sequence_parallel
        _, needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        saved = ctx.saved_tensors
        x, weight, gradient = _Factor(*saved[:2]), _Factor(*saved[2:]), step.gradient_factor(grad_y)
        grad_x = grad_weight = gathering = scattering = None
        if needs_weight and shares_rows:
            x = step.with_room(x)
            gathering = _products.start_gather(team, x.matrix)
        if needs_x:
            grad_x = step.multiply(gradient, weight, True)
            scattering = _products.start_scatter(team, grad_x) if shares_rows else None
        if gathering is not None:
            gathering.wait()
        if needs_weight:
            grad_weight = step.multiply(gradient.transposed(), x, True, out_dtype=_wider(ctx))
        if grad_x is not None and scattering is not None:
            scattering(grad_x := step.own_rows(grad_x, grad_x.shape[1]))
        elif grad_x is not None:
            team.reduce(grad_x, dist.ReduceOp.SUM)
        return None, grad_x, grad_weight, grad_y.sum(0, dtype=torch.float32) if needs_bias else None


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: _Step, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        left, right = step.forward_factors(x, weight)
        ctx.step, ctx.weight_dtype = step, weight.dtype
        ctx.save_for_backward(*left, *right)

        def multiply(columns: slice) -> Tensor:
            return step.multiply(left, right.part(right.matrix[columns].T))

        if step.split.sequence_parallel:
            y = step.own_rows(x, len(weight))
            _products.multiply_and_scatter(step.split.team, y, multiply, _PIECES)
        else:
            step.split.team.reduce(y := multiply(slice(None)), dist.ReduceOp.SUM)
        return y if bias is None else y.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        step: _Step = ctx.step
        _, _, needs_weight, needs_bias = ctx.needs_input_grad
        saved = ctx.saved_tensors
        x, weight = _Factor(*saved[:2]), _Factor(*saved[2:])
        own = step.gradient_factor(grad_y)
        grad_x, gradient = step.gathered_product(own, weight, is_gradient=True)
        grad_weight = grad_bias = None
        if needs_weight:
            grad_weight = step.multiply(gradient.transposed(), x, True, out_dtype=_wider(ctx))
        if needs_bias:  # Every rank holds the whole bias, and gets its whole gradient.
            grad_bias = grad_y.sum(0, dtype=torch.float32)
            if step.split.sequence_parallel:
                grad_bias = step.split.team.sum_of(grad_bias)
        return None, grad_x, grad_weight, grad_bias


def _wider(ctx: Any) -> torch.dtype:
    """Of the weight's gradient. A product in 16 bits has no result in the other such type."""
    return torch.float32 if ctx.weight_dtype == torch.float32 else ctx.step.dtype
