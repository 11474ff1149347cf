"""Each of xFormers' bias classes, against its rule."""

import math

import pytest
import torch

import foveal
from foveal.compat.xformers.ops import fmha
from foveal.compat.xformers.ops.fmha import attn_bias as biases
from support.accuracy import assert_same
from support.compat import (
    assert_near,
    assert_near_with_gradients,
    assert_same_lse,
    band,
    formula,
    halves,
    leaves,
)
from support.features import integers, normal
from support.refusals import refusal

QUERIES, KEYS, PADDING, PAGE = [9, 1, 20], [30, 17, 25], 32, 16
ALL_QUERIES, ALL_KEYS = 30, 96
STARTS, PAGED_STARTS, TABLE = [50, 0, 40], [2, 15, 0], [[4, 1], [0, 5], [3, 2]]

TOP_LEFT, CAUSAL = {"right": 0, "top_left": True}, {"right": 0}
LOCAL, WINDOW = {"left": 5, "right": 0}, {"left": 3, "right": 2}


def spans(starts):
    return [torch.arange(start, start + count) for start, count in zip(starts, KEYS, strict=True)]


def in_pages(starts):
    rows = zip(torch.tensor(TABLE), spans(starts), strict=True)
    return [pages[keys // PAGE] * PAGE + keys % PAGE for pages, keys in rows]


def cases():
    """By the class's name: a bias, the keys of each block, and the rule within it."""
    whole, packed, padded = None, spans([0, 30, 47]), spans([0, 32, 64])
    table = integers("cpu", TABLE)
    blocks = biases.BlockDiagonalMask.from_seqlens(QUERIES, KEYS)
    slots = (QUERIES, PADDING, KEYS)
    found = [
        (biases.LowerTriangularMask(), whole, TOP_LEFT),
        (biases.LowerTriangularFromBottomRightMask(), whole, CAUSAL),
        (biases.LowerTriangularFromBottomRightMask().make_local_attention(6), whole, LOCAL),
        (biases.LocalAttentionFromBottomRightMask(3, 2), whole, WINDOW),
        (blocks, packed, {}),
        (blocks.make_causal(), packed, TOP_LEFT),
        (blocks.make_causal_from_bottomright(), packed, CAUSAL),
        (blocks.make_local_attention(6), packed, LOCAL | TOP_LEFT),
        (blocks.make_local_attention_from_bottomright(6), packed, LOCAL),
        (
            biases.BlockDiagonalCausalLocalAttentionPaddedKeysMask.from_seqlens_local(*slots, 6),
            padded,
            LOCAL,
        ),
        (
            biases.BlockDiagonalLocalAttentionPaddedKeysMask.from_seqlens_local(*slots, 3, 2),
            padded,
            WINDOW,
        ),
    ]
    for infix, rule in {"": {}, "CausalWithOffset": CAUSAL}.items():
        factories = {
            f"BlockDiagonal{infix}Padded": (slots, padded),
            f"BlockDiagonal{infix}Gappy": ((QUERIES, [*STARTS, ALL_KEYS], KEYS), spans(STARTS)),
            f"PagedBlockDiagonal{infix}Padded": ((QUERIES, KEYS, table, PAGE), in_pages([0] * 3)),
            f"PagedBlockDiagonal{infix}Gappy": (
                (QUERIES, PAGED_STARTS, KEYS, table, PAGE),
                in_pages(PAGED_STARTS),
            ),
        }
        for name, (arguments, keys) in factories.items():
            found.append((getattr(biases, f"{name}KeysMask").from_seqlens(*arguments), keys, rule))
    return {type(case[0]).__name__: case for case in found}


NAMES = [name for name in biases.__all__ if name.endswith("Mask")]


def by_rule(keys, rule):
    if keys is None:
        return band(ALL_QUERIES, ALL_KEYS, **rule)
    added = torch.full((ALL_QUERIES, ALL_KEYS), -math.inf)
    for rows, columns in zip(added.split(QUERIES), keys, strict=True):
        rows[:, columns] = band(len(rows), len(columns), **rule)
    return added


@pytest.mark.parametrize("name", NAMES)
def test_it_materialises_as_its_rule(name):
    bias, keys, rule = cases()[name]
    shape = (1, 2, ALL_QUERIES, ALL_KEYS)
    assert_same(bias.materialize(shape, torch.float16), by_rule(keys, rule).half().expand(shape))


@pytest.mark.parametrize("name", NAMES)
def test_it_attends_by_its_rule_without_materialising(device, name, monkeypatch):
    bias, keys, rule = cases()[name]
    monkeypatch.setattr(type(bias), "materialize", None)
    bias, added = bias.to(device), by_rule(keys, rule)
    assert type(bias).__name__ == name
    q, k, v = inputs = halves(device, (1, ALL_QUERIES, 2), *[(1, ALL_KEYS, 2)] * 2)
    unseen = added.isneginf().all(0).to(device)[:, None, None]
    spoiled = [x.masked_fill(unseen, math.nan) for x in (k, v)]
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(q, *spoiled, bias)
    expected, expected_lse = formula(*leaves(inputs), added)
    assert_near(out, expected)
    assert_same_lse(lse, expected_lse.detach())
    if "Gappy" in name or "Paged" in name:
        with refusal(NotImplementedError, "fa3B", name):
            fmha.memory_efficient_attention(*inputs, bias)
    else:
        assert_near_with_gradients(fmha.memory_efficient_attention(*inputs, bias), expected, inputs)


def test_a_causal_mask_carries_a_tensor_and_its_gradient(device):
    dense = normal(device, 2, 2, 20, 24, dtype=torch.float16)
    *operands, dense = inputs = leaves([*halves(device, (2, 20, 2), *[(2, 24, 2)] * 2), dense])
    bias = biases.LowerTriangularMask().add_bias(dense)
    added = dense + band(20, 24, **TOP_LEFT).to(device)
    assert_same(bias.materialize(dense.shape, device=device), added)
    assert_same(bias[1].materialize(dense.shape[1:], device=device), added[1])
    assert (bias.HOLDS_DENSE_TENSOR, bias.detach().requires_grad) == (True, False)
    assert bias.to(torch.float32).dtype == torch.float32 != bias.dtype
    out = fmha.memory_efficient_attention(*operands, bias)
    assert_near_with_gradients(out, formula(*operands, added)[0], inputs)


def test_unpaged_masks_become_paged_ones():
    known, table = cases(), integers("cpu", TABLE)
    kind = biases.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
    padded = known["BlockDiagonalCausalWithOffsetPaddedKeysMask"][0].make_paged(table, PAGE, kind)
    starts = [start + 100 * block for block, start in enumerate(PAGED_STARTS)]
    gappy = biases.BlockDiagonalGappyKeysMask.from_seqlens(QUERIES, [*starts, 300], KEYS)
    gappy = gappy.make_paged(table, PAGE, 100, biases.PagedBlockDiagonalGappyKeysMask)
    for bias in (padded, gappy):
        assert_same(
            bias.materialize((ALL_QUERIES, ALL_KEYS)), by_rule(*known[type(bias).__name__][1:])
        )
    assert (gappy.k_seqinfo.seqstart.tolist(), gappy.k_seqinfo.seqlen_py) == (
        PAGED_STARTS,
        [32, 32, 25],
    )


def test_the_fields_are_there_and_a_call_reads_their_tensors(device):
    bias = biases.BlockDiagonalPaddedKeysMask.from_seqlens([1, 2], 8, [3, 5], device=device)
    queries, keys = bias.q_seqinfo, bias.k_seqinfo
    assert_same(
        (queries.seqstart, keys.seqlen), (integers(device, [0, 1, 3]), integers(device, [3, 5]))
    )
    assert (queries.min_seqlen, queries.max_seqlen, keys.padding) == (1, 2, 8)
    assert (keys.seqstart_py, list(keys.intervals())) == ([0, 8, 16], [(0, 3), (8, 13)])
    q, k = halves(device, (1, 3, 2), (1, 16, 2))
    keys.seqlen.add_(2)
    out = fmha.memory_efficient_attention(q, k, k, bias)
    assert_near(out[:, 1:], formula(q[:, 1:], k[:, 8:15], k[:, 8:15])[0])


def test_lengths_change_in_place_and_pages_follow_them():
    padded = biases.BlockDiagonalPaddedKeysMask.from_seqlens([1, 2], 16, [3, 5], device="cpu")
    tensors = padded.q_seqinfo.seqstart, padded.k_seqinfo.seqlen
    padded.q_seqinfo.from_seqlens_inplace([3, 1])
    padded.k_seqinfo.from_seqlens_padded_inplace([9, 7])
    assert [x.tolist() for x in tensors] == [[0, 3, 4], [9, 7]]
    assert (padded.q_seqinfo.max_seqlen, padded.k_seqinfo.seqlen_py) == (3, [9, 7])
    with refusal(ValueError, "in place"):
        padded.q_seqinfo.from_seqlens_inplace([4])

    gappy = biases.BlockDiagonalGappyKeysMask.from_seqlens(
        [3, 1], [0, 16, 32], [2, 2], device="cpu"
    )
    gappy.k_seqinfo.seqlen.copy_(tensors[1])
    paged = gappy.make_paged(
        torch.tensor([[0], [1]]), 16, 16, biases.PagedBlockDiagonalGappyKeysMask
    )
    q, k = halves("cpu", (1, 4, 2), (1, 32, 2))
    assert_same(*[fmha.memory_efficient_attention(q, k, k, bias) for bias in (padded, paged)])
    with refusal(ValueError, "outside the 16 keys"):
        paged.materialize((4, 16))


def test_one_graph_serves_any_count_of_blocks():
    attend = torch.compile(
        fmha.memory_efficient_attention, fullgraph=True, dynamic=True, backend="eager"
    )
    for count in range(2, 6):
        [x] = halves("cpu", (1, 3 * count, 2))
        bias = biases.BlockDiagonalMask.from_seqlens([3] * count, device="cpu")
        with torch.compiler.set_stance("fail_on_recompile" if count > 2 else "default"):
            assert_same(attend(x, x, x, bias), fmha.memory_efficient_attention(x, x, x, bias))


def test_lists_of_tensors_are_joined_and_split():
    qs, ks = halves("cpu", (1, 3, 2), (2, 4, 2)), halves("cpu", (1, 5, 2), (2, 1, 2))
    bias, joined = biases.BlockDiagonalMask.from_tensor_list(qs)
    assert (bias.q_seqinfo.seqstart_py, joined.shape[:2]) == ([0, 3, 7, 11], (1, 11))
    assert_same(bias.make_causal().split(joined), qs)
    bias, q, k, v = biases.BlockDiagonalMask.from_tensor_lists_qkv(qs, ks, ks)
    assert_same([bias.split_queries(q), bias.split_kv(k), bias.split_kv(v)], [qs, ks, ks])
    for wrong in (lambda: bias.split(q), lambda: bias.split_kv(q)):
        with refusal(foveal.InvalidArgumentError, "split"):
            wrong()


@pytest.mark.parametrize(
    ("make", "error", "phrase"),
    [
        (lambda b: b.BlockDiagonalMask.from_seqlens([2, -1]), ValueError, "from 0"),
        (lambda b: b.BlockDiagonalMask.from_seqlens([2.5]), ValueError, "integers"),
        (
            lambda b: b.BlockDiagonalMask.from_seqlens([2, 1], [2]),
            ValueError,
            "2 blocks of queries",
        ),
        (
            lambda b: b.BlockDiagonalCausalFromBottomRightMask.from_seqlens([3], [2]),
            ValueError,
            "fewer keys",
        ),
        (
            lambda b: b.BlockDiagonalMask.from_seqlens([5], [2]).make_local_attention(3),
            RuntimeError,
            "no key",
        ),
        (
            lambda b: b.BlockDiagonalMask.from_seqlens([5]).make_local_attention(0),
            ValueError,
            "at least 1",
        ),
        (lambda b: b.LocalAttentionFromBottomRightMask(0, -1), ValueError, "window_right is -1"),
        (lambda b: b.BlockDiagonalPaddedKeysMask.from_seqlens([1], 4, [5]), ValueError, "0 to 4"),
        (
            lambda b: b.BlockDiagonalGappyKeysMask.from_seqlens([1], [0], [5]),
            ValueError,
            "count of keys",
        ),
        (
            lambda b: b.BlockDiagonalGappyKeysMask.from_seqlens([1], [3, 7], [5]),
            ValueError,
            "lie within",
        ),
        (
            lambda b: b.PagedBlockDiagonalGappyKeysMask.from_seqlens(
                [1], [9], [8], torch.ones(1, 1), 16
            ),
            ValueError,
            "up to key 17",
        ),
        (
            lambda b: b.BlockDiagonalMask.from_seqlens([5]).materialize((4, 5)),
            ValueError,
            "spans 5",
        ),
    ],
)
def test_bad_masks_are_refused(make, error, phrase):
    with refusal(error, phrase):
        make(biases)
