"""`explain` tells what `attention` would do."""

import pytest
import torch

import foveal
from foveal import _core
from support.accuracy import assert_same
from support.kernels import PRECISIONS, TABLE, planned_precision, random_inputs


def test_every_kernel_is_chosen_or_has_a_reason(device):
    """Also fails for a kernel that the suite does not know, and so would not test."""
    explanation = foveal.explain(*random_inputs(device))
    known = [kernel.name for kernel in TABLE]
    assert sorted([explanation.kernel, *explanation.reasons]) == sorted(known)
    assert all(explanation.reasons.values())


@pytest.mark.parametrize("tokens", [16, 2048])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_named_kernel_is_the_one_that_runs_and_keeps_the_promise(device, precision, tokens):
    inputs = random_inputs(device, tokens, tokens, batch=1)
    explanation = foveal.explain(*inputs, precision=precision)
    assert PRECISIONS.index(explanation.precision) <= PRECISIONS.index(precision)
    assert_same(
        foveal.attention(*inputs, precision=precision),
        foveal.attention(*inputs, precision=precision, kernel=explanation.kernel),
    )


def test_the_default_is_exact(device):
    assert foveal.explain(*random_inputs(device, 4096, 4096)).precision == "exact"


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_long_sequence_gets_the_precision_asked_for(device, precision):
    if device == "cpu" and _core.cpu().isa == "portable":
        pytest.skip("needs a CPU with 8-bit vector instructions")
    x = torch.empty(1, 12, 16896, 128, dtype=torch.bfloat16, device=device)
    found = foveal.explain(x, x, x, precision=precision)
    assert found.precision == planned_precision(device, precision)


def test_fast_runs_an_exact_kernel_on_a_single_query(device):
    explanation = foveal.explain(*random_inputs(device, 1, 64), precision="fast")
    assert explanation.precision == "exact"


def test_reasons_name_the_device_and_the_precision():
    reasons = foveal.explain(*random_inputs("cpu")).reasons
    assert "tensors are on cpu" in reasons["hopper_exact"]
    assert 'needs precision="fast"' in reasons["cpu_portable_fast"]


def test_it_prints_as_a_table():
    explanation = foveal.explain(*random_inputs("cpu"))
    heading, *rows = str(explanation).splitlines()
    assert heading == f"{explanation.kernel} would run."
    assert [row.split(maxsplit=1) for row in rows] == [
        [f"{name}:", reason] for name, reason in explanation.reasons.items()
    ]


def test_a_call_that_no_kernel_can_run_is_explained_not_raised():
    explanation = foveal.explain(*random_inputs("cpu"), kernel="hopper_exact")
    assert (explanation.kernel, explanation.precision) == (None, None)
    assert str(explanation).startswith("No kernel can run")


def test_nothing_is_written(device):
    q, k, v = random_inputs(device)
    out = torch.zeros_like(q)
    foveal.explain(q, k, v, out=out)
    assert not out.any()
