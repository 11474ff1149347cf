"""The reference and the accuracy check, on which the other tests rest."""

import math

import pytest
import torch

from foveal import _yardstick
from support.accuracy import assert_accurate
from support.emulation import emulate
from support.kernels import PRECISIONS, random_inputs


@pytest.mark.parametrize(
    ("causal", "diagonal"), [(False, 50), ("top_left", 0), ("bottom_right", 20)]
)
def test_the_reference_agrees_with_pytorch(causal, diagonal, monkeypatch):
    monkeypatch.setattr(_yardstick, "_SCORES_PER_CHUNK", 3000)
    q, k, v = random_inputs("cpu", 30, 50, heads=4, kv_heads=2, dtype=torch.float64)
    visible = torch.ones(30, 50, dtype=torch.bool).tril(diagonal)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    scores = q @ k[:, [0, 0, 1, 1]].mT / math.sqrt(128)
    lse = scores.masked_fill(~visible, -math.inf).logsumexp(-1)
    torch.testing.assert_close(_yardstick.reference(q, k, v, causal=causal), (out, lse))

    rows = torch.tensor([3, 29])
    sample = _yardstick.reference(q, k, v, causal=causal, rows=rows)
    torch.testing.assert_close(sample, (out[:, :, rows], lse[:, :, rows]))


@pytest.mark.parametrize(("factor", "shift"), [(1.2, 0), (math.nan, 0), (1, 0.1), (1, math.nan)])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_accuracy_check_notices_one_wrong_row(precision, factor, shift):
    inputs = random_inputs("cpu")
    out, lse = emulate(*inputs, precision)
    assert_accurate(out, lse, *inputs, precision)
    out[1, 0, 7] *= factor
    lse[1, 0, 7] += shift
    with pytest.raises(AssertionError, match=r"\[1, 0, 7\]"):
        assert_accurate(out, lse, *inputs, precision)
