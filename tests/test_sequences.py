"""Key lengths and packed sequences."""

import math

import pytest
import torch

import foveal
from support.accuracy import assert_same
from support.features import (
    check_unseen_keys_have_no_effect,
    integers,
    normal,
    offsets,
    random_mask,
    slopes,
)
from support.kernels import HEAD_DIMS, random_inputs
from support.layouts import amid_nan, every_other_element, framed
from support.refusals import refusal

QUERY_LENGTHS = [130, 0, 1, 64, 7, 200]
KEY_LENGTHS = [70, 9, 300, 64, 0, 257]
LINES = {
    "full": {},
    "top_left": {"causal": "top_left"},
    "bottom_right": {"causal": "bottom_right"},
    "window": {"window": (40, 9), "diagonal": "bottom_right"},
    "shifted": {"causal": True, "diagonal": 20},
}


def packed(kernel, query_lengths=QUERY_LENGTHS, key_lengths=KEY_LENGTHS, **shape):
    """Inputs and their cu_seqlens."""
    shape = {"batch": 1, "heads": 4, "kv_heads": 2, "dim": 64} | shape
    inputs = kernel.inputs(sum(query_lengths), sum(key_lengths), **shape)
    return inputs, (offsets(kernel.device, query_lengths), offsets(kernel.device, key_lengths))


@pytest.mark.parametrize("line", LINES)
def test_key_lengths(kernel, line):
    lengths = integers(kernel.device, [280, 0, 1, 128, 193])
    kernel.check(*kernel.inputs(140, 280, batch=5, dim=64), key_lengths=lengths, **LINES[line])


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("dim", HEAD_DIMS)
def test_unused_cache_slots_have_no_effect(kernel, dim, queries):
    inputs = kernel.inputs(queries, 128, batch=4, heads=64 if queries == 1 else 2, dim=dim)
    lengths = integers(kernel.device, [32, 64, 96, 48])
    check_unseen_keys_have_no_effect(kernel, *inputs, key_lengths=lengths, causal="bottom_right")


@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize("dim", HEAD_DIMS)
def test_packed_sequences(kernel, dim, line):
    inputs, cu_seqlens = packed(kernel, dim=dim)
    kernel.check(*inputs, cu_seqlens=cu_seqlens, **LINES[line])


@pytest.mark.parametrize("causal", [False, True])
def test_one_vector_of_offsets_serves_queries_and_keys(kernel, causal):
    inputs, (cu_seqlens, _) = packed(kernel, QUERY_LENGTHS, QUERY_LENGTHS)
    kernel.check(*inputs, cu_seqlens=cu_seqlens, causal=causal)


def test_many_short_sequences(kernel):
    lengths = [index * 7 % 11 for index in range(150)]
    inputs, (cu_seqlens, _) = packed(kernel, lengths, lengths)
    kernel.check(*inputs, cu_seqlens=cu_seqlens)


@pytest.mark.parametrize(
    ("query_lengths", "key_lengths"), [([0, 1, 0, 1], [0, 3, 0, 5]), ([0, 40], [50, 60])], ids=str
)
@pytest.mark.parametrize("dim", [64, 256])
def test_empty_sequences(kernel, dim, query_lengths, key_lengths):
    heads = 256 // sum(query_lengths)
    inputs, cu_seqlens = packed(
        kernel, query_lengths, key_lengths, heads=heads, kv_heads=heads, dim=dim
    )
    kernel.check(*inputs, cu_seqlens=cu_seqlens)


@pytest.mark.parametrize("starts", [[0, 144, 432, 944], [130, 144, 500], [0, 0], [0]], ids=str)
def test_spare_tokens_give_zero(kernel, starts):
    q, k, v = kernel.inputs(946, 946, batch=1, dim=64)
    spare = torch.ones(946, dtype=torch.bool, device=kernel.device)
    spare[starts[0] : starts[-1]] = False
    for x in (q, k, v):
        x[:, :, spare] = math.nan
    options = {"cu_seqlens": integers(kernel.device, starts), "sinks": normal(kernel.device, 2)}
    expected = kernel.check(q, k, v, **options)
    out, lse = kernel(q, k, v, out=torch.full_like(q, math.nan), return_lse=True, **options)
    assert_same((out, lse), expected)
    assert not out[:, :, spare].any()
    assert (lse[:, :, spare] == -math.inf).all()


@pytest.mark.parametrize("line", ["full", "bottom_right", "window"])
def test_packed_sequences_with_key_lengths(kernel, line):
    inputs, cu_seqlens = packed(kernel)
    lengths = integers(kernel.device, [33, 9, 129, 0, 0, 256])
    check_unseen_keys_have_no_effect(
        kernel, *inputs, cu_seqlens=cu_seqlens, key_lengths=lengths, **LINES[line]
    )


@pytest.mark.parametrize("name", ["mask", "blocks", "bias"])
def test_masks_and_bias_are_indexed_by_packed_token(kernel, name):
    inputs, cu_seqlens = packed(kernel)
    device, shape = kernel.device, (sum(QUERY_LENGTHS), sum(KEY_LENGTHS))
    blocks = random_mask(device, *(math.ceil(size / 32) for size in shape))
    options = {
        "mask": {"mask": random_mask(device, *shape)},
        "blocks": {"mask": foveal.BlockMask(blocks, (32, 32))},
        "bias": {"bias": normal(device, *shape)},
    }[name]
    kernel.check(*inputs, cu_seqlens=cu_seqlens, **options)


@pytest.mark.parametrize("causal", [False, "bottom_right"])
def test_masked_sequences_may_start_and_end_anywhere_in_a_tile(kernel, causal):
    """They end on the 33rd, 65th and 97th key of a tile."""
    inputs, cu_seqlens = packed(kernel, [64, 128, 64], [161, 160, 160])
    mask = torch.arange(481, device=kernel.device) % 7 != 1
    kernel.check(*inputs, cu_seqlens=cu_seqlens, mask=mask.view(1, 1, 1, -1), causal=causal)


def test_tables_are_indexed_by_sequence(kernel):
    inputs, cu_seqlens = packed(kernel)
    tables = {"alibi_slopes": slopes(kernel.device, 6, 4), "sinks": normal(kernel.device, 6, 4)}
    kernel.check(*inputs, cu_seqlens=cu_seqlens, diagonal="bottom_right", **tables)


@pytest.mark.parametrize("filler", [3e4, math.nan])
def test_one_packed_sequence_never_affects_another(kernel, filler):
    inputs, (cu_seqlens, _) = packed(kernel, [50, 150, 70], [50, 150, 70])
    before = kernel(*inputs, cu_seqlens=cu_seqlens, return_lse=True)
    for x in inputs:
        x[:, :, :50] = x[:, :, 200:] = filler
    after = kernel(*inputs, cu_seqlens=cu_seqlens, return_lse=True)
    assert_same([x[:, :, 50:200] for x in after], [x[:, :, 50:200] for x in before])


def test_out_may_be_q_with_packed_sequences(kernel):
    (q, k, v), cu_seqlens = packed(kernel)
    expected = kernel(q, k, v, cu_seqlens=cu_seqlens)
    assert_same(kernel(q, k, v, cu_seqlens=cu_seqlens, out=q), expected)


def test_lengths_may_be_int64_and_strided(kernel):
    inputs, cu_seqlens = packed(kernel)
    vectors = (*cu_seqlens, integers(kernel.device, [33, 9, 129, 0, 0, 256]))
    expected = kernel(*inputs, cu_seqlens=vectors[:2], key_lengths=vectors[2])
    vectors = [every_other_element(x.long()) for x in vectors]
    assert_same(kernel(*inputs, cu_seqlens=tuple(vectors[:2]), key_lengths=vectors[2]), expected)


@pytest.mark.kernels(device="cuda")
def test_a_graph_replays_on_new_lengths_and_masks(kernel):
    inputs, cu_seqlens = packed(kernel)
    mask = random_mask("cuda", sum(QUERY_LENGTHS), sum(KEY_LENGTHS))
    options = {"cu_seqlens": cu_seqlens, "mask": mask, "causal": "bottom_right"}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = kernel(*inputs, return_lse=True, **options)
    for x, lengths in zip(cu_seqlens, (QUERY_LENGTHS, KEY_LENGTHS), strict=True):
        x.copy_(offsets("cuda", reversed(lengths)))
    mask.logical_not_()
    graph.replay()
    assert_same(captured, kernel(*inputs, return_lse=True, **options))


GARBAGE = [
    [0, 310, 340, 400],
    [-3, -1, 100, 300],
    [300, 200, 100, 0],
    [0, 300, 0, 300],
    [-(2**31), 2**31 - 1, -(2**31), 2**31 - 1],
    [2**32 + 5, -(2**63), 2**63 - 1, 2**40],
]


@pytest.mark.kernels(device="cuda")
@pytest.mark.parametrize("line", ["full", "bottom_right", "window"])
@pytest.mark.parametrize("name", ["key_lengths", "query offsets", "key offsets", "all", "masked"])
def test_garbage_lengths_touch_nothing_outside_the_tensors(kernel, name, line):
    """All round the tensors lies NaN: a stray read brings it in, and a stray write replaces it."""
    batch = 4 if name == "key_lengths" else 1
    inputs = [amid_nan(x) for x in kernel.inputs(300, 300, batch=batch, dim=64)]
    sound = offsets("cuda", [100, 100, 100])
    for values in GARBAGE:
        bad = integers("cuda", values, torch.int64 if max(values) >= 2**31 else torch.int32)
        options = {
            "key_lengths": {"key_lengths": bad},
            "query offsets": {"cu_seqlens": (bad, sound)},
            "key offsets": {"cu_seqlens": (sound, bad)},
            "all": {"cu_seqlens": (bad, bad), "key_lengths": bad[1:]},
            "masked": {"cu_seqlens": (sound, bad), "mask": random_mask("cuda", 300, 300)},
        }[name]
        out, buffer = framed(torch.zeros_like(inputs[0]))
        kernel(*inputs, out=out, return_lse=True, **options, **LINES[line])
        assert out.isfinite().all(), values
        assert buffer.isnan().sum() == buffer.numel() - out.numel(), values


@pytest.mark.kernels(device="cuda")
def test_key_lengths_are_clamped_on_a_gpu(kernel):
    inputs = kernel.inputs(100, 200, dim=64)
    bad, clamped = (integers("cuda", values) for values in ([-5, 201], [0, 200]))
    assert_same(
        kernel(*inputs, key_lengths=bad, causal="bottom_right"),
        kernel(*inputs, key_lengths=clamped, causal="bottom_right"),
    )


@pytest.mark.parametrize(
    ("query_starts", "key_starts", "lengths", "cause"),
    [
        (None, None, [17], "key_lengths[0] is 17, outside [0, 16]"),
        (None, None, [-1], "key_lengths[0] is -1, outside [0, 16]"),
        ([-1, 4, 8], [0, 6, 16], None, "cu_seqlens_q[0] is -1, outside [0, 8]"),
        ([0, 5, 4], [0, 6, 16], None, "cu_seqlens_q[2] is 4, outside [5, 8]"),
        ([0, 4, 8], [0, 6, 17], None, "cu_seqlens_k[2] is 17, outside [6, 16]"),
        ([0, 4, 8], [0, 6, 16], [6, 11], "key_lengths[1] is 11, outside [0, 10]"),
    ],
)
def test_bad_lengths_raise_on_a_cpu_and_on_request_on_a_gpu(
    device, query_starts, key_starts, lengths, cause, monkeypatch
):
    if device == "cuda":
        monkeypatch.setenv("FOVEAL_CHECK", "1")
    q, k, v = random_inputs(device, 8, 16, batch=1, dim=64)
    options = {"out": torch.zeros_like(q)}
    if query_starts:
        options["cu_seqlens"] = (integers(device, query_starts), integers(device, key_starts))
    if lengths:
        options["key_lengths"] = integers(device, lengths)
    with refusal(foveal.InvalidArgumentError, cause, "Pass"):
        foveal.attention(q, k, v, **options)
    assert not options["out"].any()


@pytest.mark.kernels(device="cuda")
def test_the_check_passes_sound_lengths(kernel, monkeypatch):
    inputs, cu_seqlens = packed(kernel)
    expected = kernel(*inputs, cu_seqlens=cu_seqlens)
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    strided = tuple(every_other_element(x.long()) for x in cu_seqlens)
    assert_same(kernel(*inputs, cu_seqlens=strided), expected)
