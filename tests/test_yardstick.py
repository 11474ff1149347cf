"""The reference and the accuracy check, on which the other tests rest."""

import itertools
import math

import pytest
import torch

import foveal
from foveal import _yardstick
from support import sequences
from support.accuracy import assert_accurate, assert_same
from support.emulation import emulate
from support.features import integers, normal, offsets, random_mask, slopes, with_unseen
from support.kernels import PRECISIONS, random_inputs
from support.reference import reference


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
    torch.testing.assert_close(reference(q, k, v, causal=causal), (out, lse))

    rows = torch.tensor([3, 29])
    sample = _yardstick.reference(q, k, v, causal=causal, rows=rows)
    torch.testing.assert_close(sample, (out[:, :, rows], lse[:, :, rows]))


def every_feature(before_scale=False):
    """Packed sequences of 5, 0 and 9 queries, with a spare token at each end."""
    inputs = random_inputs(
        "cpu", 16, 24, batch=1, heads=4, kv_heads=2, dim=8, dtype=torch.float8_e4m3fn
    )
    return inputs, {
        "scale": 0.7,
        "window": (4, 1),
        "diagonal": "bottom_right",
        "cu_seqlens": (offsets("cpu", [5, 0, 9], start=1), offsets("cpu", [12, 3, 8])),
        "key_lengths": integers("cpu", [11, 3, 6]),
        "mask": foveal.BlockMask(random_mask("cpu", 4, 8, 8, keep=0.8), (2, 3)),
        "bias": normal("cpu", 16, 24),
        "bias_before_scale": before_scale,
        "alibi_slopes": slopes("cpu", 3, 4),
        "softcap": 2.0,
        "sinks": normal("cpu", 3, 4),
        "q_scale": 1 + slopes("cpu", 3, 4),
        "k_scale": 2 + slopes("cpu", 2),
        "v_scale": 3 + slopes("cpu", 3, 2),
    }


@pytest.mark.parametrize("before_scale", [False, True])
def test_the_reference_agrees_with_the_formula_score_by_score(before_scale, monkeypatch):
    monkeypatch.setattr(sequences, "SCORES_PER_CHUNK", 100)
    inputs, options = every_feature(before_scale)
    q, k, v = (x[0].double() for x in inputs)
    given = {name: x.double() for name, x in options.items() if isinstance(x, torch.Tensor)}
    out, lse = torch.zeros_like(q), q.new_full((4, 16), -math.inf)
    spans = {0: (range(1, 6), range(11)), 2: (range(6, 15), range(15, 21))}
    for sequence, (queries, keys) in spans.items():
        for head, query in itertools.product(range(4), queries):
            level = keys[-1] - (queries[-1] - query)
            scores, values = [given["sinks"][sequence, head]], [torch.zeros(8)]
            for key in keys:
                if -4 <= key - level <= 1 and options["mask"].blocks[head, query // 2, key // 3]:
                    product = q[head, query] @ k[head // 2, key]
                    product *= given["q_scale"][sequence, head] * given["k_scale"][head // 2]
                    bias = given["bias"][query, key]
                    early, late = (bias, 0) if before_scale else (0, bias)
                    alibi = given["alibi_slopes"][sequence, head] * abs(key - level)
                    scores.append(2 * torch.tanh(0.7 * (product + early) / 2) + late - alibi)
                    values.append(v[head // 2, key] * given["v_scale"][sequence, head // 2])
            out[head, query] = torch.stack(scores).softmax(0) @ torch.stack(values).double()
            lse[head, query] = torch.stack(scores).logsumexp(0)
    torch.testing.assert_close(reference(*inputs, **options), (out[None], lse[None]))


@pytest.mark.parametrize(
    ("precision", "percent"), list(zip(PRECISIONS, (0.4, 1.5, 5), strict=True))
)
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_the_emulation_is_close_to_the_reference_and_ignores_unseen_keys(
    softcap, precision, percent
):
    """An emulation that misread a feature would err so much that any kernel passed."""
    (q, k, v), options = every_feature()
    options |= {"softcap": softcap, "scale": 0.15}
    out, lse = emulate(q, k, v, precision, **options)
    expected_out, expected_lse = reference(q, k, v, **options)
    assert _yardstick.error_percent(out, expected_out) < percent
    torch.testing.assert_close(lse.double(), expected_lse, rtol=0, atol=0.05)
    spoiled = with_unseen(math.nan, q, k, v, **options)
    assert spoiled[0].float().isnan().any()
    assert_same(emulate(q, *spoiled, precision, **options), (out, lse))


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
