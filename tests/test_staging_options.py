"""Masks, sequences and score terms with quantised operands."""

import math

import pytest
import torch

import foveal
from foveal import quantize
from support import dropout
from support.accuracy import assert_accurate, assert_same
from support.features import additive, integers, normal, offsets, random_mask, slopes
from support.kernels import random_inputs, reader_of
from support.sequences import seen_keys
from support.staging import (
    check_accurate,
    check_same_bits,
    cpu_only,
    eight_bit,
    fast_only,
    padding_mask,
    stage,
)

pytestmark = eight_bit


def test_keys_hidden_at_staging_may_hold_nan(kernel):
    q, k, v = kernel.inputs()
    mask = padding_mask(q.device)
    spoiled = [x.where(mask.mT, math.nan) for x in (k, v)]
    out, lse = check_same_bits(kernel, q, *spoiled, "kv", mask, mask=mask)
    assert_accurate(out, lse, q, k, v, kernel.precision, mask=mask)
    for quantiser, x, other in zip((quantize.key, quantize.value), (k, v), spoiled, strict=True):
        assert_same(*(quantiser(y, mask=mask, layout=kernel.layout)._words for y in (x, other)))


@cpu_only
def test_key_lengths_with_the_same_mask_at_staging(kernel):
    q, k, v = kernel.inputs(batch=4)
    lengths = integers(q.device, [333, 130, 77, 0])
    mask = torch.arange(333) < lengths.view(4, 1, 1, 1)
    k, v = (x.where(mask.mT, math.nan) for x in (k, v))
    check_same_bits(kernel, q, k, v, "kv", mask, key_lengths=lengths)
    check_same_bits(kernel, q, k, v, "qkv", mask, key_lengths=lengths)


def options_that_see_every_key(device):
    return {
        "causal": {"causal": "bottom_right"},
        "window": {"window": (140, 20), "diagonal": "bottom_right"},
        "mask": {"mask": random_mask(device, 2, 4, 200, 333)},
        "prepared mask": {"mask": foveal.prepare_mask(random_mask(device, 200, 333))},
        "additive mask": {"mask": additive(random_mask(device, 200, 333), hidden=-30.0)},
        "bias": {"bias": normal(device, 4, 200, 333)},
        "early bias": {"bias": normal(device, 200, 333), "bias_before_scale": True},
        "alibi": {"alibi_slopes": slopes(device, 4), "diagonal": 5},
        "dropout": {"dropout": 0.3, "dropout_state": dropout.state(device)},
        "out_dtype": {"out_dtype": torch.float32},
    }


@cpu_only
@pytest.mark.parametrize("names", ["kv", "qkv"])
@pytest.mark.parametrize("case", options_that_see_every_key("cpu"))
def test_options_give_the_bits_of_one_call(kernel, case, names):
    q, k, v = kernel.inputs(heads=4, kv_heads=2, dim=64)
    check_same_bits(kernel, q, k + 3, v, names, **options_that_see_every_key("cpu")[case])


def test_softcap_and_sinks_give_the_bits_of_one_call_if_q_is_plain(kernel):
    q, k, v = kernel.inputs()
    options = {"softcap": 5.0, "sinks": normal(q.device, 2) + 4, "causal": "bottom_right"}
    check_same_bits(kernel, q, k + 1, v, "kv", **options)


@pytest.mark.kernels(device="cpu", precision="balanced")  # Whose codes dequantize() reads.
@pytest.mark.parametrize("scale", [None, -0.1])
@pytest.mark.parametrize("name", ["softcap", "sinks"])
def test_a_quantised_query_is_scored_against_the_keys_mean(kernel, name, scale):
    """Its rounding is all that may differ from a plain one's."""
    q, k, v = kernel.inputs(dtype=torch.float32)
    k += 1
    options = {"softcap": 5.0} if name == "softcap" else {"sinks": normal("cpu", 2) + 4}
    staged = stage(kernel, q, k, v)
    out, lse = kernel(*staged, scale=scale, return_lse=True, **options)
    assert_accurate(
        out, lse, staged[0].dequantize(), k, v, kernel.precision, scale=scale, **options
    )


def options_that_skip_keys(device):
    """For 200 queries and 500 keys. Sequences start and end inside the tensor's tiles."""
    packed = (
        offsets(device, [50, 0, 90, 40], start=3),
        offsets(device, [131, 9, 60, 270], start=7),
    )
    mask = random_mask(device, 4, 200, 500)
    return {
        "causal": {"causal": "top_left"},
        "causal, blind rows": {"causal": True, "diagonal": -30},
        "causal, offset": {"causal": True, "diagonal": 170},
        "window": {"window": (37, 5), "diagonal": "bottom_right"},
        "window, lengths": {
            "window": (100, 0),
            "diagonal": "bottom_right",
            "key_lengths": integers(device, [427]),
        },
        "window, alibi": {"window": (20, 9), "diagonal": 170, "alibi_slopes": slopes(device, 4)},
        "packed": {"cu_seqlens": packed},
        "packed, causal": {"cu_seqlens": packed, "causal": "bottom_right"},
        "packed, window": {"cu_seqlens": packed, "window": (30, 4), "diagonal": "top_left"},
        "packed, terms": {"cu_seqlens": packed, "mask": mask, "bias": normal(device, 200, 500)},
        "packed, key mask": {"cu_seqlens": packed, "mask": mask[0, 0], "softcap": 9.0},
    }


def skipping_inputs(kernel):
    return kernel.inputs(200, 500, batch=1, heads=4, kv_heads=2)


@pytest.mark.parametrize("case", ["window, lengths", "packed, causal"])
def test_sequences_that_start_inside_a_tile(kernel, case):
    check_accurate(kernel, *skipping_inputs(kernel), **options_that_skip_keys(kernel.device)[case])


@cpu_only
@pytest.mark.parametrize("names", ["k", "v", "qkv"])
@pytest.mark.parametrize("case", options_that_skip_keys("cpu"))
def test_options_that_skip_keys_keep_the_promise(kernel, case, names):
    check_accurate(kernel, *skipping_inputs(kernel), names, **options_that_skip_keys("cpu")[case])


@cpu_only
@pytest.mark.parametrize("case", options_that_skip_keys("cpu"))
def test_a_plain_v_is_not_read_where_no_query_sees_a_staged_k(kernel, case):
    q, k, v = skipping_inputs(kernel)
    options = options_that_skip_keys("cpu")[case]
    spoiled = v.where(seen_keys(q, k, **options), math.nan)
    key = quantize.key(k, layout=kernel.layout)
    assert_same(kernel(q, key, spoiled, **options), kernel(q, key, v, **options))


@cpu_only
@pytest.mark.parametrize("case", ["window", "packed"])
def test_dropout_drops_the_same_weights_from_inside_a_tile(kernel, case):
    q, k, _ = kernel.inputs(200, 500, batch=1, heads=4, kv_heads=2, dtype=torch.float32)
    v = torch.eye(500).expand(1, 2, -1, -1)
    options = options_that_skip_keys("cpu")[case] | {"scale": 0.0}
    options |= {"dropout": 0.5, "dropout_state": dropout.state("cpu")}
    weights = kernel(*stage(kernel, q, k, v), **options)
    expected = foveal.attention(q, k, v, **options)
    assert_same(weights > 1 / 270, expected > 0)


@cpu_only
@pytest.mark.parametrize("lengths", [[127, 900], [5, 300] * 20], ids=["waves", "a head a thread"])
def test_every_thread_count_gives_the_same_bits_for_packed_sequences(kernel, set_threads, lengths):
    staged = stage(kernel, *kernel.inputs(sum(lengths), sum(lengths), batch=1, dim=64))
    results = []
    for threads in (1, 3):
        set_threads(threads)
        results.append(kernel(*staged, cu_seqlens=offsets("cpu", lengths), return_lse=True))
    assert_same(*results)


def test_dropout_draws_its_own_state():
    q, k, v = random_inputs("cpu")
    staged = quantize.query(q), quantize.key(k), quantize.value(v)
    forcing = {"precision": "fast", "kernel": reader_of(staged[0].layout).name}
    outputs = [
        foveal.attention(*x, dropout=0.5, generator=torch.Generator().manual_seed(3), **forcing)
        for x in (staged, (q, k, v))
    ]
    assert_same(*outputs)


@cpu_only
@pytest.mark.parametrize("other", [None, "bias", "key_lengths", "mask", "additive"])
def test_the_staging_mask_applies_to_every_call_and_view(kernel, other):
    q, k, v = kernel.inputs(40, 200, heads=6, kv_heads=3)
    held, shown = random_mask("cpu", 2, 3, 1, 200, keep=0.3), random_mask("cpu", 40, 200)
    given = held.clone()
    _, key, value = stage(kernel, q, k, v, "kv", given)
    given.fill_(True)
    options = {
        None: {},
        "bias": {"bias": normal("cpu", 40, 200)},
        "key_lengths": {"key_lengths": integers("cpu", [150])},
        "mask": {"mask": shown},
        "additive": {"mask": additive(shown)},
    }[other]
    q, mask = q[1:, 2:], held.repeat_interleave(2, 1)[1:, 2:] & (shown | ("mask" not in options))
    results = kernel(q, key[1:, 1:], value[1:, 1:], return_lse=True, **options)
    options["mask"] = mask
    assert_accurate(*results, q, k[1:, 1:], v[1:, 1:], kernel.precision, **options)


@fast_only
def test_a_head_with_no_key_to_hold_dequantises_to_finite_numbers(kernel):
    q, k, v = kernel.inputs()
    mask = torch.zeros(2, 1, 1, k.shape[2], dtype=torch.bool, device=k.device)
    assert all(x.dequantize().isfinite().all() for x in stage(kernel, q, k, v, mask=mask))
