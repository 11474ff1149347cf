"""The kernels for a few queries, which split the keys."""

import math

import pytest
import torch

import foveal
from foveal import _yardstick
from support.accuracy import assert_same
from support.caches import check_cached
from support.features import (
    additive,
    check_unseen_keys_have_no_effect,
    integers,
    normal,
    offsets,
    random_mask,
)
from support.kernels import DECODERS, over, random_inputs

every_decoder = over(DECODERS)


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize(("queries", "chosen"), [(1, True), (8, True), (128, False)])
def test_the_planner_picks_them(device, precision, queries, chosen):
    q, k, v = random_inputs(device, queries, 512, heads=8, kv_heads=2)
    assert foveal.explain(q, k, v, precision=precision).kernel.endswith("_decode") == chosen


@every_decoder
@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "queries", "keys", "dim", "dtype"),
    [
        (1, 8, 2, 1, 9000, 128, torch.bfloat16),
        (70, 8, 8, 1, 130, 64, torch.float16),
        (2, 6, 2, 5, 1500, 72, torch.bfloat16),
        (3, 8, 2, 7, 700, 128, torch.float16),
        (1, 14, 2, 16, 2100, 128, torch.bfloat16),
        (2, 16, 1, 2, 600, 256, torch.bfloat16),
        (2, 2, 2, 9, 5, 8, torch.float8_e4m3fn),
        (2, 3, 1, 2, 1100, 21, torch.float32),
    ],
)
def test_shapes(kernel, batch, heads, kv_heads, queries, keys, dim, dtype):
    tensors = kernel.inputs(
        queries, keys, batch=batch, heads=heads, kv_heads=kv_heads, dim=dim, dtype=dtype
    )
    kernel.check(*tensors, causal="bottom_right")


@every_decoder
@pytest.mark.parametrize(
    "lengths", [[3000, 1, 0, 64, 65, 700], [0, 0], [i * i % 97 for i in range(1100)]], ids=len
)
def test_mixed_lengths(kernel, lengths):
    q, k, v = kernel.inputs(1, max(1, *lengths), batch=len(lengths), heads=4, kv_heads=1, dim=32)
    kernel.check(q, k, v, key_lengths=integers(kernel.device, lengths))


@every_decoder
@pytest.mark.parametrize("keys", [1000, 2300])
def test_a_short_and_a_long_line_of_pages(kernel, keys):
    """A GPU cuts the short one into half as many stretches."""
    q, k, v = kernel.inputs(1, keys, batch=1, heads=32, kv_heads=32)
    check_cached(kernel, q, k, v, [keys], "pages64")


@every_decoder
def test_packed_sequences_and_tokens_outside_them(kernel):
    q, k, v = kernel.inputs(50, 2000, batch=1, heads=4, kv_heads=2, dim=32)
    spans = (
        offsets(kernel.device, [1, 0, 40, 2], start=3),
        offsets(kernel.device, [1200, 9, 700, 0], start=5),
    )
    check_unseen_keys_have_no_effect(kernel, q, k, v, cu_seqlens=spans, causal="bottom_right")


@every_decoder
@pytest.mark.parametrize("feature", ["window", "mask", "additive", "bias"])
def test_hidden_keys_have_no_effect(kernel, feature):
    q, k, v = kernel.inputs(2, 1300, heads=4, kv_heads=2, dim=64)
    mask = random_mask(kernel.device, 2, 4, 2, 1300, keep=0.2)
    mask[0, 1] = False
    options = {
        "window": {"window": (700, 3), "diagonal": 1001},
        "mask": {"mask": mask},
        "additive": {"mask": additive(mask, torch.bfloat16)},
        "bias": {"bias": additive(mask) + normal(kernel.device, 1300), "bias_before_scale": True},
    }
    check_unseen_keys_have_no_effect(kernel, q, k, v, **options[feature])


@every_decoder
@pytest.mark.parametrize("kind", _yardstick.KINDS)
def test_kinds_of_input(kernel, kind):
    kernel.check(*(x.to(kernel.device) for x in _yardstick.inputs(kind, 2, 4, 5000)))


@every_decoder
@pytest.mark.parametrize("operand", range(3))
def test_a_nan_that_is_seen_shows_in_its_head_alone(kernel, operand):
    tensors = kernel.inputs(1, 3000, batch=1)
    expected = kernel(*tensors)
    tensors[operand][0, 1, -1] = expected[0, 1] = math.nan
    assert_same(kernel(*tensors), expected)


@every_decoder
def test_the_output_may_be_q(kernel):
    q, k, v = kernel.inputs(2, 3000)
    expected = kernel(q, k, v)
    assert_same(kernel(q, k, v, out=q), expected)


@over(DECODERS[1:])
def test_threads_change_no_result(kernel, set_threads):
    tensors = kernel.inputs(1, 5000, batch=1)
    set_threads(1)
    expected = kernel(*tensors)
    set_threads(3)
    assert_same(kernel(*tensors), expected)
