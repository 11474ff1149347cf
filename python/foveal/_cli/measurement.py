"""Measures contenders on a shape."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from foveal import _meters, _yardstick
from foveal._cli import inputs, passes
from foveal._cli.arguments import CommandError
from foveal._cli.contenders import CannotRunError, Contender
from foveal._cli.output import first_line
from foveal._cli.shapes import Shape

_SAMPLED_ROWS = 128


@dataclasses.dataclass(kw_only=True)
class Measurement:
    shape: str
    contender: str
    why_not: str | None = None
    kernel: str | None = None
    burst_ms: float | None = None
    burst_tflops: float | None = None
    sustained_ms: float | None = None
    sustained_tflops: float | None = None
    error_percent: float | None = None
    memory_in_q: float | None = None
    gain_over_dense: float | None = None


def _sampled_rows(queries: int) -> torch.Tensor:
    """The middle of each of equal spans. A causal mask's first rows would outweigh all others."""
    count = min(queries, _SAMPLED_ROWS)
    return (2 * torch.arange(count) + 1) * queries // (2 * count)


def _error_meter(given: inputs.Inputs) -> Callable[[Sequence[torch.Tensor]], float | None]:
    """For a pass's results: the output's error, or the largest of the gradients'."""
    if given.options.get("dropout"):  # Each library drops other weights.
        return lambda _: None
    if given.grad_out is not None:
        gradients = given.reference_gradients()
        # Unlike Python's max(), a tensor's keeps a NaN.
        return lambda found: float(
            torch.tensor([*map(_yardstick.error_percent, found, gradients)]).max()
        )
    rows = _sampled_rows(given.shape.queries).to(given.q.device)
    expected = given.reference(rows)
    return lambda found: _yardstick.error_percent(found[0][:, :, rows], expected)


def measure(
    shape: Shape,
    contenders: Mapping[str, Contender],
    device: str,
    dtype: torch.dtype,
    *,
    which: passes.Pass,
    deterministic: bool,
    sustained: bool,
) -> Iterator[Measurement]:
    try:
        given = inputs.generate(
            shape, device, dtype, training=which != "forward", deterministic=deterministic
        )
    except RuntimeError as error:  # What PyTorch raises for any size that it cannot allocate.
        raise CommandError(f"the inputs of {shape.name} do not fit: {first_line(error)}") from error
    error_of, flops = _error_meter(given), given.flops() * passes.WORK[which]
    for name, contender in contenders.items():
        result = Measurement(shape=shape.name, contender=name)
        try:
            with contender(given) as call:
                result.kernel, run = passes.select(which, call, given)
                result.error_percent = error_of(run())
                result.memory_in_q = _meters.peak_extra_bytes(run, device) / given.q.nbytes
                result.burst_ms = _meters.burst_ms(run, device)
                result.burst_tflops = flops / result.burst_ms / 1e9
                if sustained:
                    result.sustained_ms = _meters.sustained_ms(run, device)
                    result.sustained_tflops = flops / result.sustained_ms / 1e9
        except CannotRunError as reason:
            result.why_not = str(reason)
        except torch.OutOfMemoryError:
            result.why_not = "out of memory"
        yield result


def compare_with_dense(results: Sequence[Measurement], shapes: Sequence[Shape]) -> None:
    """Gives each block-sparse result its gain over the same call with no mask, if that ran."""
    named = {shape.name: shape for shape in shapes}
    times = {(named[result.shape], result.contender): result.burst_ms for result in results}
    for result in results:
        shape = named[result.shape]
        dense_ms = times.get((shape.without_feature(), result.contender))
        if shape.block_size and dense_ms and result.burst_ms:
            result.gain_over_dense = dense_ms / result.burst_ms
