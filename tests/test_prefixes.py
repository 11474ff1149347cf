"""`attention_with_prefix`, against attention over the joined keys."""

import math

import pytest
import torch

import foveal
from foveal import quantize
from support.accuracy import assert_accurate, assert_same
from support.features import integers, normal, random_mask
from support.kernels import random_inputs
from support.memory import reset_peak_memory
from support.refusals import refusal
from support.staging import cpu_only, eight_bit, stage, unstaged

pytestmark = eight_bit

QUERIES, OLD_KEYS, NEW_KEYS = 150, 270, 150


def inputs(kernel, *, keys=OLD_KEYS + NEW_KEYS, seed=0):
    return kernel.inputs(QUERIES, keys, heads=4, kv_heads=2, seed=seed)


def prefix_of(kernel, k, v, **options):
    return quantize.prefix(k, v, precision=kernel.precision, layout=kernel.layout, **options)


def attend(kernel, q, prefix, k, v, **options):
    return foveal.attention_with_prefix(
        q, prefix, k, v, return_lse=True, **kernel.forcing, **options
    )


def attend_split(kernel, q, k, v, **options):
    old, new = zip(*(x.split([OLD_KEYS, NEW_KEYS], dim=2) for x in (k, v)), strict=True)
    return attend(kernel, q, prefix_of(kernel, *old), *new, **options)


@pytest.mark.parametrize("shift", [0, 0.5], ids=["alike", "another mean"])
def test_it_is_attention_over_the_joined_keys(kernel, shift):
    q, k, v = inputs(kernel)
    k[:, :, :OLD_KEYS] += shift
    assert_accurate(*attend_split(kernel, q, k, v), q, k, v, kernel.precision)


@pytest.mark.parametrize("spread", [0.05, 1, 3])
def test_without_the_lse_the_parts_still_weigh_rightly(kernel, spread):
    """`hopper_fast` then merges by rounded sums, which err most on nearly flat scores."""
    q, k, v = inputs(kernel)
    k[:, :, :OLD_KEYS] *= spread
    v[:, :, :OLD_KEYS] += 0.25
    old, new = zip(*(x.split([OLD_KEYS, NEW_KEYS], dim=2) for x in (k, v)), strict=True)
    out = foveal.attention_with_prefix(q, prefix_of(kernel, *old), *new, **kernel.forcing)
    assert_accurate(out, attend_split(kernel, q, k, v)[1], q, k, v, kernel.precision)


def test_causal_concerns_the_new_keys_and_a_sink_counts_once(kernel):
    q, k, v = inputs(kernel)
    options = {"causal": "bottom_right", "sinks": normal(q.device, 4) + 5}
    assert_accurate(*attend_split(kernel, q, k, v, **options), q, k, v, kernel.precision, **options)


@cpu_only
@pytest.mark.parametrize(
    "options", [{"scale": -0.2}, {"softcap": 2.0}, {"out_dtype": torch.float32}], ids=str
)
def test_options_that_concern_every_key(kernel, options):
    q, k, v = inputs(kernel)
    assert_accurate(*attend_split(kernel, q, k, v, **options), q, k, v, kernel.precision, **options)


@cpu_only
def test_options_that_concern_the_new_keys(kernel):
    q, k, v = inputs(kernel)
    mask, bias = random_mask("cpu", QUERIES, NEW_KEYS), normal("cpu", NEW_KEYS)
    lengths = integers("cpu", [90, 0])
    results = attend_split(kernel, q, k, v, mask=mask, bias=bias, key_lengths=lengths)
    joined = {
        "mask": torch.nn.functional.pad(mask, (OLD_KEYS, 0), value=True),
        "bias": torch.nn.functional.pad(bias, (OLD_KEYS, 0)),
        "key_lengths": lengths + OLD_KEYS,
    }
    assert_accurate(*results, q, k, v, kernel.precision, **joined)


def test_padding_in_a_prefix_may_hold_nan(kernel):
    q, k, v = inputs(kernel)
    mask = random_mask(q.device, 2, 1, 1, OLD_KEYS + NEW_KEYS)
    mask[1, ..., :OLD_KEYS] = False
    mask[..., OLD_KEYS:] = True
    old = (x.where(mask.mT, math.nan)[:, :, :OLD_KEYS] for x in (k, v))
    prefix_mask = mask[..., :OLD_KEYS].contiguous()
    prefix = prefix_of(kernel, *old, mask=prefix_mask)
    new = [x[:, :, OLD_KEYS:] for x in (k, v)]
    results = attend(kernel, q, prefix, *new)
    assert_accurate(*results, q, k, v, kernel.precision, mask=mask)
    assert_same(attend(kernel, q, prefix, *new, prefix_mask=prefix_mask), results)


@cpu_only
def test_a_mask_of_the_prefix(kernel):
    q, k, v = inputs(kernel)
    mask = random_mask("cpu", QUERIES, OLD_KEYS)
    joined = torch.nn.functional.pad(mask, (0, NEW_KEYS), value=True)
    results = attend_split(kernel, q, k, v, prefix_mask=mask)
    assert_accurate(*results, q, k, v, kernel.precision, mask=joined)


def test_the_output_may_overwrite_no_input_but_q():
    q, k, v = random_inputs("cpu", 20, 20, dim=16)
    prefix = quantize.prefix(k, v, precision="balanced")
    for out in (prefix.value, k, v):
        with refusal(foveal.InvalidArgumentError, "out shares memory"):
            foveal.attention_with_prefix(q, prefix, k, v, out=out)


@pytest.mark.parametrize("old_keys", [0, OLD_KEYS], ids=["no prefix", "no new keys"])
def test_either_part_may_be_empty(kernel, old_keys):
    q, k, v = inputs(kernel, keys=OLD_KEYS)
    prefix = prefix_of(kernel, k[:, :, :old_keys], v[:, :, :old_keys])
    results = attend(kernel, q, prefix, k[:, :, old_keys:], v[:, :, old_keys:])
    assert_accurate(*results, q, k, v, kernel.precision)


def test_one_prefix_serves_every_step_and_batch_item_after_its_tensors_change(kernel):
    _, *old = (x[:1] for x in inputs(kernel, keys=OLD_KEYS))
    originals = [x.expand(2, -1, -1, -1).clone() for x in old]
    prefix = prefix_of(kernel, *old)
    for x in old:
        x.fill_(math.nan)
    for step in (1, 2):
        q, *new = inputs(kernel, keys=NEW_KEYS, seed=step)
        joined = (torch.cat(parts, dim=2) for parts in zip(originals, new, strict=True))
        assert_accurate(*attend(kernel, q, prefix, *new), q, *joined, kernel.precision)


def test_ranges_of_heads_fill_one_output(kernel):
    prefix = prefix_of(kernel, *inputs(kernel, keys=OLD_KEYS)[1:])
    q, k, v = inputs(kernel, keys=NEW_KEYS, seed=1)
    expected, _ = attend(kernel, q, prefix, k, v)
    for head in range(2):
        heads, kv_heads = slice(2 * head, 2 * head + 2), slice(head, head + 1)
        part = q[:, heads]
        out, _ = attend(kernel, part, prefix[:, kv_heads], k[:, kv_heads], v[:, kv_heads], out=part)
        assert out is part
    assert_same(q, expected)


def test_the_new_keys_may_be_quantised(kernel):
    prefix = prefix_of(kernel, *inputs(kernel, keys=OLD_KEYS)[1:])
    q, k, v = inputs(kernel, keys=NEW_KEYS, seed=1)
    _, key, value = stage(kernel, q, k, v, "kv")
    _, k, v = unstaged(kernel, q, k, v)
    assert_same(attend(kernel, q, prefix, key, value), attend(kernel, q, prefix, k, v))


@cpu_only
def test_the_query_may_be_quantised(kernel):
    q, k, v = inputs(kernel)
    results = attend_split(kernel, quantize.query(q, layout=kernel.layout), k, v)
    assert_accurate(*results, q, k, v, kernel.precision)


@pytest.mark.parametrize("precision", ["balanced", "fast"])
def test_the_precision_is_by_default_the_prefixs(precision):
    q, k, v = random_inputs("cpu")
    prefix = quantize.prefix(k, v, precision=precision)
    assert_same(
        foveal.attention_with_prefix(q, prefix, k, v),
        foveal.attention_with_prefix(q, prefix, k, v, precision=precision),
    )


def test_a_compiled_function_may_use_a_prefix():
    q, k, v = random_inputs("cpu")
    prefix = quantize.prefix(k[:1], v[:1])

    def step(q):
        return foveal.attention_with_prefix(2 * q, prefix, k, v) + 1

    torch.compiler.reset()
    assert_same(torch.compile(step, backend="aot_eager")(q), step(q))


@pytest.mark.kernels(device="cuda")
def test_a_long_prefix_needs_no_more_workspace(kernel):
    q, k, v = inputs(kernel, keys=NEW_KEYS)

    def peak_bytes(old_keys):
        prefix = prefix_of(kernel, *inputs(kernel, keys=old_keys)[1:])
        reset_peak_memory()
        before = torch.cuda.memory_allocated()
        attend(kernel, q, prefix, k, v)
        return torch.cuda.max_memory_allocated() - before

    # Both are so long that any scratch for long sums is there already.
    assert peak_bytes(2**16) <= peak_bytes(2**15)


@pytest.mark.parametrize(
    "options",
    [{"window": (3, 0)}, {"alibi_slopes": torch.ones(2)}, {"dropout": 0.1}],
    ids=lambda options: next(iter(options)),
)
def test_options_that_need_a_keys_place_are_refused(options):
    q, k, v = random_inputs("cpu", 9, 20, dim=16)
    with refusal(foveal.UnsupportedError, *options, "cannot reach into a prefix"):
        foveal.attention_with_prefix(q, quantize.prefix(k, v), k, v, **options)


def test_arguments_that_do_not_fit_are_refused_and_change_nothing():
    q, k, v = random_inputs("cpu", 9, 20, batch=3, dim=16)
    prefix, before = quantize.prefix(k, v), q.clone()
    for wrong, cause in [
        ({"prefix": (k, v)}, "prefix is a tuple"),
        ({"prefix": quantize.Prefix(prefix.key, None)}, "not a Prefix"),
        ({"prefix": prefix[:2]}, "the same batch or one of 1"),
        ({"prefix": quantize.Prefix(prefix.key, v[:2])}, "the same batch or one of 1"),
        ({"prefix": prefix[:, :1]}, "the same heads"),
        ({"prefix": quantize.prefix(k, v[..., :8])}, "heads and head dim"),
        ({"prefix": quantize.prefix(k.half(), v.half())}, "one type"),
        ({"precision": "balanced"}, 'Pass precision="fast"'),
        ({"out": q[:2]}, "out does not fit"),
        ({"out": q[:1].expand_as(q)}, "out does not fit"),
    ]:
        with refusal(foveal.InvalidArgumentError, cause):
            foveal.attention_with_prefix(
                **{"q": q, "prefix": prefix, "k": k, "v": v, "out": q} | wrong
            )
    assert_same(q, before)
    with refusal(foveal.InvalidArgumentError, "one value for each key"):
        quantize.prefix(k, v[:, :, 1:])
    with refusal(foveal.InvalidArgumentError, "precision is 'exact'"):
        quantize.prefix(k, v, precision="exact")
