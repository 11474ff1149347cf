"""What staging refuses, and that a refusal loses nothing."""

import dataclasses

import pytest
import torch

import foveal
from foveal import quantize
from support import layouts
from support.accuracy import assert_same
from support.features import random_mask
from support.kernels import random_inputs
from support.refusals import refusal
from support.staging import (
    QUANTISERS,
    eight_bit,
)

pytestmark = eight_bit


@pytest.fixture
def small():
    return random_inputs("cpu", 9, 20, dim=16)


def test_an_operand_in_the_wrong_place_is_refused(small):
    q, k, v = small
    with refusal(foveal.InvalidArgumentError, "v is a QuantizedKey", "as k"):
        foveal.attention(q, k, quantize.key(v))
    with refusal(foveal.InvalidArgumentError, "k is a QuantizedKey", "torch.Tensor"):
        quantize.key(quantize.key(k))


@pytest.mark.parametrize(
    ("name", "precision", "needed"),
    [("q", "exact", "balanced"), ("k", "exact", "balanced"), ("v", "balanced", "fast")],
)
def test_too_strict_a_precision_is_refused(small, name, precision, needed):
    inputs = dict(zip("qkv", small, strict=True))
    inputs[name] = QUANTISERS[name](inputs[name])
    with refusal(foveal.InvalidArgumentError, f"{name} is quantised", f'precision="{needed}"'):
        foveal.attention(**inputs, precision=precision)


def test_a_layout_that_cannot_serve_is_refused(small):
    q, k, v = small
    with refusal(foveal.InvalidArgumentError, 'no layout "sparc"', "cpu_portable"):
        quantize.key(k, layout="sparc")
    with refusal(foveal.UnsupportedError, "cuda: is for another kind of device"):
        quantize.key(k, layout="cuda")
    with refusal(foveal.UnsupportedError, "cpu_portable: the head dim is 1025"):
        quantize.key(torch.zeros(1, 1, 1, 1025))
    key = quantize.key(k, layout="cpu_portable")
    with refusal(foveal.UnsupportedError, "cannot read k", "cpu_portable", "dequantize()"):
        foveal.attention(q, key, v, kernel="cpu_avx2_balanced")
    with refusal(foveal.UnsupportedError, "no kernel can", "cannot read"):
        foveal.attention(
            q, key, dataclasses.replace(quantize.value(v, layout=key.layout), layout="cpu_avx512")
        )


@pytest.mark.gpu
def test_an_operand_on_or_for_another_device_is_refused():
    q, k, v = random_inputs("cuda")
    with refusal(foveal.InvalidArgumentError, "q is on cuda:0 but k is on cpu"):
        foveal.attention(q, quantize.key(k).to("cpu"), v)
    with refusal(foveal.UnsupportedError, "cannot read k", "cuda", "dequantize()"):
        foveal.attention(q.cpu(), quantize.key(k).to("cpu"), v.cpu())
    with refusal(foveal.UnsupportedError, "cannot read k", "cpu_", "dequantize()"):
        foveal.attention(q, quantize.key(k.cpu()).to("cuda"), v)


def test_a_staging_mask_is_not_joined_to_a_prepared_one(small):
    q, k, v = small
    mask = random_mask("cpu", 20)
    with refusal(foveal.UnsupportedError, "k was quantised under a mask"):
        foveal.attention(q, quantize.key(k, mask=mask), v, mask=foveal.prepare_mask(mask))


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (torch.ones(9, 20, dtype=torch.bool), "does not broadcast"),
        (torch.ones(21, dtype=torch.bool), "does not broadcast"),
        (torch.ones(20), "Convert it to bool"),
        ([True] * 20, "mask is a list"),
    ],
)
def test_a_staging_mask_that_is_not_of_keys_is_refused(small, mask, cause):
    with refusal(foveal.InvalidArgumentError, cause):
        quantize.value(small[2], mask=mask)


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (torch.zeros(2, 3, 8), "[batch, heads, tokens, dim]"),
        (torch.zeros(1, 2, 3, 0), "head dim above 0"),
        (torch.zeros(1, 2, 3, 8).to(torch.float8_e4m3fn), "Convert it to"),
    ],
)
def test_a_tensor_that_is_no_operand_is_refused(x, cause):
    with refusal(foveal.InvalidArgumentError, cause):
        quantize.key(x)


def test_gradients_are_refused(small):
    q, k, v = small
    with refusal(foveal.UnsupportedError, "q needs a gradient"):
        quantize.query(q.requires_grad_())
    with refusal(foveal.UnsupportedError, "q needs a gradient", "no_grad"):
        foveal.attention(q, quantize.key(k), v)
    with torch.no_grad():
        foveal.attention(quantize.query(q), quantize.key(k), v)


@pytest.mark.parametrize(
    "damage",
    [lambda x: x[..., :-4], lambda x: x.float(), layouts.misaligned, layouts.every_other_element],
    ids=["short", "type", "misaligned", "strided"],
)
def test_damaged_words_are_refused(small, damage):
    q, k, v = small
    key = quantize.key(k)
    key = dataclasses.replace(key, _words=damage(key._words))
    with refusal(foveal.InvalidArgumentError, "the quantised k is damaged"):
        foveal.attention(q, key, v)
    with refusal(foveal.InvalidArgumentError, "the quantised k is damaged"):
        key.dequantize()


def test_only_the_batch_and_the_heads_have_views(small):
    key = quantize.key(small[1])
    for index in (0, (slice(None), slice(None), slice(4)), ...):
        with refusal(foveal.InvalidArgumentError, "only the batch and the heads"):
            key[index]
    with refusal(foveal.InvalidArgumentError, "a batch of 2 cannot serve 3"):
        key.expand(3)


@pytest.mark.parametrize(
    "options",
    [{"precision": "exact"}, {"mask": torch.ones(7)}, {"kernel": "general_exact"}],
    ids=str,
)
def test_a_failed_call_leaves_everything_as_it_was(small, options):
    q, k, v = small
    staged = [quantize.query(q), quantize.key(k), quantize.value(v)]
    tensors = [q, k, v, *(x._words for x in staged)]
    before = [x.clone() for x in tensors]
    expected = foveal.attention(*staged)
    with pytest.raises(foveal.FovealError):
        foveal.attention(*staged, out=q, **options)
    assert_same(tensors, before)
    assert_same(foveal.attention(*staged), expected)


# Graphs, streams and memory on a GPU.
