"""The error promise on arbitrary inputs: twice an emulation's error, plus the result's rounding."""

import math

import torch

from support.emulation import emulate
from support.reference import reference

# A log-sum-exp is rounded to float32 at each of a scaling, a logarithm, a sum and a change of base.
LSE_ROUNDING = 4 * torch.finfo(torch.float32).eps


def _row_errors(out, expected):
    """Relative. A row that should be zero has an error of 0 or of infinity."""
    distance = (out.double() - expected).norm(dim=-1)
    return torch.where(distance == 0, 0.0, distance / expected.norm(dim=-1))


def _lse_errors(lse, expected):
    return torch.where(lse == expected, 0.0, (lse.double() - expected).abs())


def _assert_within(what, errors, emulated_errors, rounding):
    emulated = emulated_errors.max().item()
    assert math.isfinite(emulated), f"the emulation's {what} is no measure on these inputs"
    excess = (errors - 2 * emulated - rounding).nan_to_num(nan=math.inf)
    worst = tuple(int(index) for index in torch.unravel_index(excess.argmax(), excess.shape))
    assert excess[worst].item() <= 0, (
        f"{what}: error {errors[worst]:.3g} at [batch, head, query] {list(worst)}, where the "
        f"emulation's worst is {emulated:.3g}; {(excess > 0).sum()} of {excess.numel()} rows fail"
    )


def assert_accurate(out, lse, q, k, v, precision, *, out_dtype=None, **options):
    expected_out, expected_lse = reference(q, k, v, **options)
    emulated_out, emulated_lse = emulate(q, k, v, precision, out_dtype=out_dtype, **options)
    assert (out.shape, out.dtype) == (expected_out.shape, emulated_out.dtype)
    assert (lse.shape, lse.dtype) == (expected_lse.shape, torch.float32)
    _assert_within(
        "output",
        _row_errors(out, expected_out),
        _row_errors(emulated_out, expected_out),
        torch.finfo(out.dtype).eps / 2,
    )
    _assert_within(
        "log-sum-exp",
        _lse_errors(lse, expected_lse),
        _lse_errors(emulated_lse, expected_lse),
        LSE_ROUNDING * expected_lse.nan_to_num(neginf=0).abs().clamp(min=1),
    )


def assert_same(actual, expected):
    """Tensors, or tuples of them, are equal in every element, and NaN in the same places."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
