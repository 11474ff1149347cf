"""Quantises a call's operands for one kernel, and checks the result."""

import pytest

from foveal import quantize
from support.accuracy import assert_accurate, assert_same
from support.features import random_mask
from support.kernels import SUMS_IN_FLOAT16

QUANTISERS = {"q": quantize.query, "k": quantize.key, "v": quantize.value}

eight_bit = pytest.mark.kernels(precision=("balanced", "fast"))
fast_only = pytest.mark.kernels(precision="fast")
# On a GPU, each mix of operands, type, head dim and features is a program to compile.
cpu_only = pytest.mark.kernels(device="cpu")


def stage(kernel, q, k, v, names="qkv", mask=None):
    """With the named ones quantised, but V only if the kernel can read it so."""
    operands = {"q": q, "k": k, "v": v}
    for name in names if kernel.precision == "fast" else names.replace("v", ""):
        options = {} if name == "q" else {"mask": mask}
        operands[name] = QUANTISERS[name](operands[name], layout=kernel.layout, **options)
    return list(operands.values())


def unstaged(kernel, q, k, v, names="qkv", mask=None):
    """The plainest operands that give the bits of a call with the named ones staged."""
    has_other_codes = kernel.device == "cuda" and SUMS_IN_FLOAT16 and "v" in names
    return stage(kernel, q, k, v, "v" if has_other_codes else "", mask)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def check_same_bits(kernel, q, k, v, names="qkv", key_mask=None, **options):
    expected_out, expected_lse = kernel(
        *unstaged(kernel, q, k, v, names, key_mask), return_lse=True, **options
    )
    out, lse = kernel(*stage(kernel, q, k, v, names, key_mask), return_lse=True, **options)
    assert_same(out, expected_out)
    assert out.stride() == expected_out.stride()
    if "q" not in names:
        assert_same(lse, expected_lse)
    return out, lse


def check_accurate(kernel, q, k, v, names="qkv", **options):
    out, lse = kernel(*stage(kernel, q, k, v, names), return_lse=True, **options)
    assert_accurate(out, lse, q, k, v, kernel.precision, **options)


def padding_mask(device):
    """Whole tiles, ragged edges and, in one head, every key are hidden."""
    mask = random_mask(device, 2, 2, 1, 333)
    mask[0, 0, :, :140] = False
    mask[0, 1, :, 250:] = False
    mask[1, 1] = False
    return mask
