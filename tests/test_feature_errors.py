"""Masks, sequences and score terms that have no meaning are refused, with a way out."""

import math

import pytest
import torch

import foveal
from support.kernels import random_inputs
from support.refusals import refusal

TENSORS = ["mask", "key_lengths", "cu_seqlens", "bias", "alibi_slopes", "sinks"]
SCALES = ["q_scale", "k_scale", "v_scale"]


def inputs(device="cpu", *, queries=8, batch=1, dtype=torch.bfloat16):
    return random_inputs(device, queries, 16, batch=batch, heads=4, kv_heads=2, dim=64, dtype=dtype)


def floats(*shape):
    return torch.zeros(shape)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def blocks(shape, size):
    return foveal.BlockMask(torch.ones(shape, dtype=torch.bool), size)


@pytest.fixture(params=[foveal.attention, foveal.explain])
def call(request):
    return request.param


# Options, then phrases of the message.
MEANINGLESS = {
    "window of one number": ({"window": 4}, "window is 4", "(left, right)"),
    "window of three": ({"window": (1, 2, 3)}, "window is (1, 2, 3)", "(left, right)"),
    "window of floats": ({"window": (1.5, 0)}, "window is (1.5, 0)", "integer or None"),
    "window of bools": ({"window": (True, 0)}, "window is (True, 0)", "integer or None"),
    "negative window": ({"window": (-1, 0)}, "side of -1", "None for no limit"),
    "window with no diagonal": ({"window": (1, 0)}, "ambiguous for 8 queries", "diagonal="),
    "ALiBi with no diagonal": ({"alibi_slopes": floats(4)}, "ambiguous for 8 queries", "diagonal="),
    "unknown diagonal": ({"diagonal": "middle"}, "diagonal is 'middle'", "or an integer"),
    "diagonal of a bool": ({"diagonal": True}, "diagonal is True", "or an integer"),
    "idle diagonal": ({"diagonal": 3}, "diagonal has no effect", "Leave it unset"),
    "far diagonal": ({"causal": True, "diagonal": 2**31}, "offset is 2147483648", "Keep it"),
    "two diagonals": ({"causal": "top_left", "diagonal": 3}, "different diagonals", "causal=True"),
    "mask of integers": ({"mask": ints(8, 16)}, "mask is int32", "Convert it to bool"),
    "mask transposed": ({"mask": floats(16, 8)}, "mask is [16, 8]", "[4, 8, 16]", "or 1"),
    "mask by K/V head": ({"mask": floats(2, 8, 16)}, "mask is [2, 8, 16]", "does not broadcast"),
    "mask of five axes": ({"mask": floats(1, 1, 1, 8, 16)}, "four axes at most", "Flatten"),
    "too few blocks": ({"mask": blocks((2, 3), (4, 5))}, "[2, 3]", "key blocks] = [4, 2, 4]"),
    "empty blocks": ({"mask": blocks((1, 1), (0, 4))}, "blocks are 0 by 4", "Pass sizes from 1"),
    "one block size": ({"mask": blocks((1, 1), 4)}, "block_size is 4", "(queries, keys)"),
    "bias of bools": ({"bias": floats(8, 16).bool()}, "bias is bool", "Convert it"),
    "bias too short": ({"bias": floats(15)}, "bias is [15]", "does not broadcast"),
    "no bias to move": ({"bias_before_scale": True}, "there is no bias", "Pass bias="),
    "bias_before_scale": ({"bias_before_scale": "no"}, "is 'no'", "True or False"),
    "return_lse": ({"return_lse": "no"}, "return_lse is 'no'", "True or False"),
    "lengths of floats": ({"key_lengths": floats(1)}, "key_lengths is float32", "int32 or int64"),
    "too many lengths": ({"key_lengths": ints(2)}, "key_lengths is [2]", "need [1]"),
    "offsets of floats": ({"cu_seqlens": (floats(3), ints(3))}, "cu_seqlens_q is float32"),
    "no offsets": ({"cu_seqlens": (ints(0), ints(0))}, "cu_seqlens_q is [0]", "one offset more"),
    "unequal offsets": ({"cu_seqlens": (ints(3), ints(4))}, "cu_seqlens_k is [4]", "need [3]"),
    "shared offsets": ({"cu_seqlens": ints(3)}, "8 queries and 16 keys", "cu_seqlens_k)"),
    "half a pair": ({"cu_seqlens": (ints(3), None)}, "is a NoneType", "torch.Tensor"),
    "a length per item": (
        {"cu_seqlens": (ints(3), ints(3)), "key_lengths": ints(1)},
        "key_lengths is [1]",
        "need [2]",
    ),
    "slopes by K/V head": (
        {"alibi_slopes": floats(2), "diagonal": 0},
        "alibi_slopes is [2]",
        "[sequences, heads] = [4]",
    ),
    "sinks of integers": ({"sinks": ints(4)}, "sinks is int32", "Convert it"),
    "sinks of two sequences": ({"sinks": floats(2, 4)}, "sinks is [2, 4]", "does not broadcast"),
    "softcap of 0": ({"softcap": 0.0}, "softcap is 0", "positive number"),
    "negative softcap": ({"softcap": -1.0}, "softcap is -1", "positive number"),
    "infinite softcap": ({"softcap": math.inf}, "softcap is inf", "fits float32"),
    "softcap of NaN": ({"softcap": math.nan}, "softcap is nan", "positive number"),
    "softcap of a tensor": ({"softcap": floats()}, "softcap is a tensor", "float(softcap)"),
    "scale without FP8": ({"v_scale": floats(1)}, "for FP8 inputs", "pass scale="),
    "FP8 output": ({"out_dtype": torch.float8_e5m2}, "out is float8_e5m2", "Convert it"),
    "two output types": (
        {"out": floats(1, 4, 8, 64), "out_dtype": torch.float16},
        "out is float32 but out_dtype is float16",
        "only one",
    ),
}


@pytest.mark.parametrize("case", MEANINGLESS)
def test_meaningless_options(call, case):
    options, *phrases = MEANINGLESS[case]
    with refusal(foveal.InvalidArgumentError, "attention: ", *phrases):
        call(*inputs(), **options)


@pytest.mark.parametrize(
    "options", [{"key_lengths": ints(1)}, {"cu_seqlens": (ints(2), ints(2))}], ids="+".join
)
def test_causal_needs_a_corner_when_keys_have_their_own_lengths(call, options):
    with refusal(foveal.InvalidArgumentError, "lengths of their own", 'causal="bottom_right"'):
        call(*inputs(queries=16), causal=True, **options)


def test_packed_sequences_need_a_batch_of_one(call):
    with refusal(foveal.InvalidArgumentError, "batch of 1", "[1, heads, total, dim]"):
        call(*inputs(batch=2), cu_seqlens=(ints(3), ints(3)))


@pytest.mark.parametrize(("name", "heads"), [("q_scale", 2), ("k_scale", 4), ("v_scale", 4)])
def test_a_scale_follows_the_heads_of_its_tensor(call, name, heads):
    with refusal(foveal.InvalidArgumentError, f"{name} is [{heads}]", "[sequences, heads]"):
        call(*inputs(dtype=torch.float8_e4m3fn), **{name: floats(heads)})


@pytest.mark.parametrize("name", TENSORS + SCALES)
def test_a_list_is_no_tensor(call, name):
    with refusal(foveal.InvalidArgumentError, name, "is a list", "torch.Tensor"):
        call(*inputs(), **{name: [0, 1, 2]})


@pytest.mark.parametrize("name", ["alibi_slopes", *SCALES])
def test_a_term_that_has_no_gradient(name):
    with refusal(foveal.UnsupportedError, f"{name} needs a gradient", "torch.no_grad()"):
        foveal.attention(*inputs(), **{name: floats(1).requires_grad_()})


@pytest.mark.gpu
@pytest.mark.parametrize("name", TENSORS + SCALES)
def test_a_term_on_another_device(call, name):
    with refusal(foveal.InvalidArgumentError, "q is on cuda:0", name, "is on cpu", "Move them"):
        call(*inputs("cuda"), **{name: floats(1)})


def test_out_may_not_overlap_a_bias():
    out = floats(1, 4, 8, 64)
    with refusal(foveal.InvalidArgumentError, "out shares memory with bias"):
        foveal.attention(*inputs(), bias=out[..., :16], out=out)
