"""Bias, ALiBi, soft-capping and sinks."""

import math

import pytest
import torch

from support.accuracy import assert_same
from support.features import additive, integers, normal, random_mask, slopes
from support.kernels import DTYPES, HEAD_DIMS

SCORES = BATCH, HEADS, QUERIES, KEYS = 2, 4, 150, 280


@pytest.fixture
def inputs(kernel):
    return kernel.inputs(QUERIES, KEYS, batch=BATCH, heads=HEADS, kv_heads=2, dim=64)


@pytest.mark.parametrize("before_scale", [False, True])
@pytest.mark.parametrize("shape", [(KEYS,), (QUERIES, 1), (HEADS, QUERIES, KEYS), SCORES], ids=str)
def test_a_bias_broadcasts(kernel, inputs, shape, before_scale):
    bias = normal(kernel.device, *shape, dtype=torch.bfloat16) * (8 if before_scale else 1)
    kernel.check(*inputs, bias=bias, bias_before_scale=before_scale)


@pytest.mark.parametrize("bias_dtype", DTYPES)
def test_a_bias_has_its_own_type(kernel, inputs, bias_dtype):
    kernel.check(*inputs, bias=3 * normal(kernel.device, QUERIES, KEYS, dtype=bias_dtype))


@pytest.mark.parametrize(("keys", "shape"), [(700, (2, 1, 1, 700)), (43, (2, 2, 350, 43))], ids=str)
def test_the_rows_of_a_bias_need_no_alignment(kernel, keys, shape):
    bias = normal(kernel.device, *shape, dtype=torch.bfloat16)
    kernel.check(*kernel.inputs(350, keys, dim=64), bias=bias)


@pytest.mark.parametrize("before_scale", [False, True])
@pytest.mark.parametrize("scale", [-0.2, 0.0])
def test_minus_infinity_hides_a_key_at_any_scale(kernel, inputs, scale, before_scale):
    bias = additive(random_mask(kernel.device, QUERIES, KEYS)) + normal(kernel.device, KEYS)
    kernel.check(*inputs, bias=bias, bias_before_scale=before_scale, scale=scale)


@pytest.mark.parametrize("shape", [(HEADS,), (BATCH, HEADS)], ids=str)
@pytest.mark.parametrize(
    "line",
    [{"causal": "bottom_right"}, {"diagonal": "top_left"}, {"diagonal": -40}],
    ids=["causal", "top_left", "shifted"],
)
def test_alibi(kernel, inputs, line, shape):
    kernel.check(*inputs, alibi_slopes=slopes(kernel.device, *shape), **line)


def test_alibi_loses_nothing_far_along_a_sequence(kernel):
    """slope * key - slope * query would cancel away the score's low bits."""
    inputs = kernel.inputs(64, 20000, batch=1, heads=4, kv_heads=1, dim=64, dtype=torch.float16)
    kernel.check(*inputs, alibi_slopes=3 * slopes(kernel.device, 4), causal="bottom_right")


@pytest.mark.parametrize("causal", [False, "bottom_right"])
@pytest.mark.parametrize("softcap", [0.5, 5.0, 50.0, 1e6])
def test_softcap(kernel, inputs, softcap, causal):
    kernel.check(*inputs, softcap=softcap, scale=0.4, causal=causal)


def test_softcap_is_of_the_callers_keys_not_the_centred_ones(kernel):
    q, k, v = kernel.inputs(heads=4, kv_heads=2, dim=64, dtype=torch.float16)
    kernel.check(q, k + 3, v, softcap=4.0)


def test_softcap_tames_huge_scores(kernel, inputs):
    q, k, v = inputs
    q[..., 0], k[..., 0] = 2.0**30, 2.0**30 * k[..., 0].sign()
    kernel.check(q, k, v, softcap=2.0)


@pytest.mark.parametrize("before_scale", [False, True])
def test_softcap_comes_between_an_early_and_a_late_bias(kernel, inputs, before_scale):
    bias = normal(kernel.device, QUERIES, KEYS) * (16 if before_scale else 2)
    kernel.check(*inputs, bias=bias, bias_before_scale=before_scale, softcap=2.0)


@pytest.mark.parametrize("sink_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(HEADS,), (BATCH, HEADS)], ids=str)
def test_sinks(kernel, inputs, shape, sink_dtype):
    sinks = 4 + normal(kernel.device, *shape, dtype=sink_dtype)
    kernel.check(*inputs, sinks=sinks, causal="top_left")


def test_sinks_far_above_and_below_the_scores(kernel, inputs):
    kernel.check(*inputs, sinks=torch.tensor([-math.inf, -200, 14, 30], device=kernel.device))


def test_a_sink_is_weighed_against_the_callers_keys_not_the_centred_ones(kernel):
    q, k, v = kernel.inputs(heads=4, kv_heads=2, dim=64, dtype=torch.float16)
    kernel.check(q, k + 3, v, sinks=6 + normal(kernel.device, 4))


@pytest.mark.parametrize("way", ["no keys", "causal", "mask"])
def test_a_row_with_only_its_sink(kernel, way):
    q, k, v = kernel.inputs(150, 0 if way == "no keys" else 10, dim=64)
    options = {
        "no keys": {},
        "causal": {"causal": "bottom_right"},
        "mask": {"mask": torch.arange(150, device=kernel.device)[:, None] >= 140},
    }[way]
    sinks = torch.tensor([-3.0, 2.5], device=kernel.device)
    out, lse = (x[:, :, :140] for x in kernel(q, k, v, sinks=sinks, return_lse=True, **options))
    assert not out.any()
    torch.testing.assert_close(lse, sinks[:, None].expand_as(lse), rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", ["bias", "alibi_slopes", "sinks"])
def test_nan_in_a_term_is_never_hidden_and_stays_in_its_head(kernel, inputs, name):
    table = slopes(kernel.device, BATCH, HEADS)
    options = {name: table[..., None, None] if name == "bias" else table, "causal": "top_left"}
    clean = kernel(*inputs, **options)
    table[1, 2] = math.nan
    out = kernel(*inputs, **options)
    assert out[1, 2].isnan().all()
    out[1, 2] = clean[1, 2]
    assert_same(out, clean)


@pytest.mark.parametrize("dim", HEAD_DIMS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_term_at_once(kernel, dtype, dim):
    device = kernel.device
    kernel.check(
        *kernel.inputs(QUERIES, KEYS, heads=HEADS, kv_heads=2, dim=dim, dtype=dtype),
        causal="bottom_right",
        window=(170, None),
        key_lengths=integers(device, [KEYS, 201]),
        mask=random_mask(device, BATCH, 1, QUERIES, KEYS),
        bias=normal(device, HEADS, QUERIES, KEYS, dtype=dtype),
        alibi_slopes=slopes(device, HEADS),
        softcap=3.0,
        sinks=normal(device, BATCH, HEADS),
    )
