"""Diagonals, windows, and dense and block masks."""

import math

import pytest
import torch

import foveal
from support.accuracy import assert_same
from support.features import (
    additive,
    check_unseen_keys_have_no_effect,
    normal,
    random_mask,
)
from support.kernels import DTYPES, HEAD_DIMS
from support.layouts import dim_first, every_other_element, misaligned, tokens_first

SCORES = BATCH, HEADS, QUERIES, KEYS = 2, 4, 150, 280


@pytest.fixture
def inputs(kernel):
    return kernel.inputs(QUERIES, KEYS, batch=BATCH, heads=HEADS, kv_heads=2, dim=64)


@pytest.fixture
def many_heads(kernel):
    """A band's corner gives each head one row with one key. The worst of a few would be luck."""
    return kernel.inputs(QUERIES, KEYS, heads=16, kv_heads=4, dim=64)


@pytest.mark.parametrize("diagonal", [-200, -70, -1, 1, 64, 279, 10**6])
def test_causal_from_any_diagonal(kernel, many_heads, diagonal):
    kernel.check(*many_heads, causal=True, diagonal=diagonal)


@pytest.mark.parametrize(
    ("window", "diagonal"),
    [
        ((0, 0), "bottom_right"),
        ((1, 0), "top_left"),
        ((63, 0), "bottom_right"),
        ((128, 0), "bottom_right"),
        ((20, 45), "top_left"),
        ((None, 30), "top_left"),
        ((30, None), "bottom_right"),
        ((10, 10), -60),
        ((10, 10), 220),
        ((2**62, 2**62), 5),
    ],
    ids=str,
)
def test_windows(kernel, many_heads, window, diagonal):
    kernel.check(*many_heads, window=window, diagonal=diagonal)


@pytest.mark.parametrize("dim", HEAD_DIMS)
def test_a_window_slides_over_many_tiles(kernel, dim):
    inputs = kernel.inputs(900, 900, batch=1, dim=dim)
    kernel.check(*inputs, causal=True, window=(300, None))


@pytest.mark.parametrize(
    ("options", "visible"),
    [
        ({"window": (1, 2), "diagonal": "top_left"}, [3, 4, 4, 4]),
        ({"window": (1, 2), "diagonal": "bottom_right"}, [4, 4, 3, 2]),
        ({"window": (1, 2), "causal": "top_left"}, [1, 2, 2, 2]),
        ({"window": (1, 0), "diagonal": 5}, [2, 1, 0, 0]),
        ({"causal": True, "diagonal": -2}, [0, 0, 1, 2]),
    ],
)
def test_both_edges_of_a_window_are_inclusive(kernel, options, visible):
    q, k, v = kernel.inputs(4, 6, dim=64)
    # With equal scores, the sum of exponentials counts the visible keys.
    _, lse = kernel(q.zero_(), k, v, return_lse=True, **options)
    assert_same(lse.exp().round(), lse.new_tensor(visible).expand_as(lse))


@pytest.mark.parametrize(
    "shape",
    [
        (KEYS,),
        (QUERIES, 1),
        (QUERIES, KEYS),
        (HEADS, 1, KEYS),
        (BATCH, 1, 1, KEYS),
        (BATCH, HEADS, 1, 1),
        (BATCH, 1, QUERIES, KEYS),
        SCORES,
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["boolean", "additive"])
def test_masks_broadcast(kernel, inputs, kind, shape):
    mask = random_mask(kernel.device, *shape)
    if kind == "additive":
        mask = (additive(mask) + normal(kernel.device, *shape)).bfloat16()
    kernel.check(*inputs, mask=mask)


@pytest.mark.parametrize("keep", [False, True])
def test_a_mask_of_no_axes(kernel, inputs, keep):
    kernel.check(*inputs, mask=torch.tensor(keep, device=kernel.device))


@pytest.mark.parametrize("mask_dtype", [torch.float16, torch.float32])
def test_an_additive_mask_has_its_own_type(kernel, inputs, mask_dtype):
    mask = additive(random_mask(kernel.device, *SCORES)) + 3 * normal(kernel.device, *SCORES)
    kernel.check(*inputs, mask=mask.to(mask_dtype))


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.bfloat16])
def test_a_strided_mask_gives_what_its_copy_gives(kernel, inputs, mask_dtype):
    mask = random_mask(kernel.device, *SCORES)
    mask = mask if mask_dtype == torch.bool else additive(mask, mask_dtype)
    expected = kernel(*inputs, mask=mask)
    for layout in (tokens_first, dim_first, every_other_element, misaligned):
        assert_same(kernel(*inputs, mask=layout(mask)), expected)
    kernel.check(*inputs, mask=mask[:1, :, :1].expand(SCORES))


def test_any_byte_but_zero_is_true(kernel, inputs):
    mask = random_mask(kernel.device, QUERIES, KEYS)
    codes = torch.arange(KEYS, device=kernel.device) % 255 + 1
    odd_mask = (mask * codes).to(torch.uint8).view(torch.bool)
    assert_same(kernel(*inputs, mask=odd_mask), kernel(*inputs, mask=mask))


def test_rows_with_every_key_masked_give_zero(kernel):
    mask = torch.ones(8, 8, dtype=torch.bool, device=kernel.device)
    mask[4:] = False
    out, lse = kernel.check(*kernel.inputs(8, 8, heads=32, dim=64), mask=mask)
    assert not out[:, :, 4:].any()
    assert (lse[:, :, 4:] == -math.inf).all()


@pytest.mark.parametrize("causal", [False, True])
def test_mask_scale_and_causal_all_take_effect(kernel, causal):
    mask = torch.arange(16, device=kernel.device) < 8
    kernel.check(*kernel.inputs(16, 16, heads=32, dim=64), mask=mask, scale=0.5, causal=causal)


@pytest.mark.parametrize("dim", HEAD_DIMS)
def test_a_mask_with_dead_full_and_cut_tiles(kernel, dim):
    """Tokens see their own segment, and the last segment is padding that sees nothing."""
    sizes = torch.tensor([300, 5, 400, 63])
    segment = torch.arange(4).repeat_interleave(sizes).to(kernel.device)
    mask = (segment[:, None] == segment) & (segment < 3)
    check_unseen_keys_have_no_effect(kernel, *kernel.inputs(768, 768, batch=1, dim=dim), mask=mask)


def test_one_element_makes_a_tile_live_or_cut(kernel):
    q, k, v = kernel.inputs(256, 512, batch=1, dim=64)
    mask = (torch.arange(512, device=kernel.device) < 256).repeat(256, 1)
    mask[255, 511], mask[127, 127] = True, False
    k[:, :, 511], k[:, :, 127] = q[:, :, 255], q[:, :, 127]  # Each would carry its row.
    kernel.check(q, k, v, mask=mask)


@pytest.mark.parametrize(
    "block", [(1, 7), (16, 16), (50, 33), (64, 128), (128, 64), (999, 70)], ids=str
)
def test_block_masks(kernel, inputs, block):
    shape = (BATCH, HEADS, math.ceil(QUERIES / block[0]), math.ceil(KEYS / block[1]))
    kernel.check(*inputs, mask=foveal.BlockMask(random_mask(kernel.device, *shape), block))


@pytest.mark.parametrize("causal", [False, True])
def test_a_sparse_block_mask_over_many_tiles(kernel, causal):
    blocks = random_mask(kernel.device, 2, 7, 7, keep=0.3)
    inputs = kernel.inputs(850, 850, batch=1)
    kernel.check(*inputs, mask=foveal.BlockMask(blocks, (128, 128)), causal=causal)


def test_an_additive_block_mask(kernel, inputs):
    blocks = additive(random_mask(kernel.device, 5, 9)) + normal(kernel.device, 5, 9)
    kernel.check(*inputs, mask=foveal.BlockMask(blocks, (32, 32)))


def hiding(way, device):
    keys = torch.arange(KEYS, device=device)
    hole = (keys < 40) | (keys >= 171)
    dense = random_mask(device, *SCORES) & random_mask(device, BATCH, HEADS, 1, KEYS, seed=3)
    return {
        "window": {"window": (20, 10), "diagonal": 70},
        "hole": {"mask": hole},
        "dense": {"mask": dense},
        "additive": {"mask": additive(dense, torch.bfloat16)},
        "bias": {"bias": additive(hole) + normal(device, QUERIES, KEYS)},
        "early bias": {"bias": additive(hole), "bias_before_scale": True, "softcap": 5.0},
        "blocks": {"mask": foveal.BlockMask(hole[::20], (QUERIES, 20))},
        # The mask shows the late keys only to the queries from which causal hides them.
        "mask and causal": {
            "mask": (keys < 200) | (keys[:QUERIES, None] < 60),
            "causal": "bottom_right",
        },
    }[way]


@pytest.mark.parametrize(
    "way",
    ["window", "hole", "dense", "additive", "bias", "early bias", "blocks", "mask and causal"],
)
def test_keys_that_no_query_sees_have_no_effect(kernel, inputs, way):
    check_unseen_keys_have_no_effect(kernel, *inputs, **hiding(way, kernel.device))


@pytest.mark.parametrize("name", ["k", "v", "mask"])
def test_a_mask_does_not_hide_a_nan_that_is_seen(kernel, inputs, name):
    mask = additive(random_mask(kernel.device, *SCORES))
    mask[..., 200] = -math.inf
    mask[1, 3, 77, 200] = 0
    arguments = dict(zip("qkv", inputs, strict=True), mask=mask)
    clean = kernel(**arguments)
    arguments[name][(1, 3, 77, 200) if name == "mask" else (1, 1, 200, 9)] = math.nan
    out = kernel(**arguments)
    assert out[1, 3, 77, 9].isnan()
    out[1, 2:] = clean[1, 2:]
    assert_same(out, clean)


@pytest.mark.parametrize("mask_dtype", DTYPES)
def test_the_most_negative_value_masks_like_false(kernel, inputs, mask_dtype):
    mask = random_mask(kernel.device, BATCH, 1, QUERIES, KEYS)
    mask[..., :140] = False  # Whole tiles come before the first key that counts.
    kernel.check(*inputs, mask=additive(mask, mask_dtype, torch.finfo(mask_dtype).min))


@pytest.mark.parametrize("mask_dtype", DTYPES)
@pytest.mark.parametrize("also", ["nothing", "bias", "early bias"])
def test_rows_of_the_most_negative_value_stay_finite(kernel, inputs, mask_dtype, also):
    """Only -inf hides a key, so such a row is still an average of the values."""
    q, k, v = inputs
    keep = random_mask(kernel.device, QUERIES, KEYS)
    keep[::3] = False
    mask = additive(keep, mask_dtype, torch.finfo(mask_dtype).min)
    options = {} if also == "nothing" else {"bias": mask, "bias_before_scale": also != "bias"}
    out, lse = kernel(q, k, v + 8, mask=mask, scale=2.0, return_lse=True, **options)
    assert lse.isfinite().all()
    assert ((out - 8).abs() < 6).all()


def test_a_mask_of_minus_ten_thousand(kernel, inputs):
    mask = random_mask(kernel.device, BATCH, 1, 1, KEYS)
    kernel.check(*inputs, mask=additive(mask, torch.bfloat16, -10000))
