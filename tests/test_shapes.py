"""Types, head dims, lengths, head groups and masks."""

import math

import pytest
import torch

from support.accuracy import assert_same
from support.kernels import DTYPES, HEAD_DIMS

ALIGNMENTS = ("top_left", "bottom_right")

# One short of, on and one past the edges of tiles of 64, 128 and 192.
RAGGED_LENGTHS = [
    (1, 1),
    (1, 385),
    (257, 1),
    (63, 65),
    (64, 64),
    (65, 63),
    (127, 193),
    (128, 128),
    (129, 127),
    (191, 129),
    (192, 192),
    (193, 191),
    (385, 257),
    (256, 641),
]


def heads_for(queries):
    """Enough that the worst row is a steady figure, in the kernel and in the emulation."""
    return max(2, 256 // queries)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dim", HEAD_DIMS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type_and_head_dim(kernel, dtype, dim, causal):
    kernel.check(*kernel.inputs(450, 450, dim=dim, dtype=dtype), causal=causal)


@pytest.mark.parametrize("causal", [False, *ALIGNMENTS])
@pytest.mark.parametrize("dim", HEAD_DIMS)
@pytest.mark.parametrize(("queries", "keys"), RAGGED_LENGTHS)
def test_lengths_round_the_tile_edges(kernel, queries, keys, dim, causal):
    inputs = kernel.inputs(queries, keys, batch=1, heads=heads_for(queries), dim=dim)
    kernel.check(*inputs, causal=causal)


@pytest.mark.kernels(name=["hopper_exact", "cpu_portable_exact"])
@pytest.mark.parametrize("causal", [False, "bottom_right"])
@pytest.mark.parametrize("bound", [None, "key_lengths", "mask"])
@pytest.mark.parametrize("keys", [160, 161, 192, 193, 224, 225])
def test_a_narrowed_last_tile_keeps_its_last_key(kernel, keys, bound, causal):
    q, k, v = kernel.inputs(128, 256 if bound == "key_lengths" else keys, batch=1, dim=128)
    bounds = {
        "key_lengths": torch.tensor([keys], dtype=torch.int32, device=q.device),
        "mask": (torch.arange(keys, device=q.device) % 7 != 1).view(1, 1, 1, keys),
    }
    kernel.check(q, k, v, causal=causal, **({bound: bounds[bound]} if bound else {}))


@pytest.mark.parametrize("causal", ALIGNMENTS)
def test_long_causal_rows(kernel, causal):
    queries = 300 if causal == "bottom_right" else 4500
    kernel.check(*kernel.inputs(queries, 4700, batch=1, heads=1, dim=64), causal=causal)


@pytest.mark.kernels(family="hopper")
@pytest.mark.parametrize("options", [{"causal": True}, {"window": (300, 0)}], ids=str)
def test_enough_causal_blocks_to_be_dealt_in_pairs(kernel, options):
    kernel.check(*kernel.inputs(1100, 1100, batch=1, heads=121, dim=128), **options)


@pytest.mark.kernels(family="hopper")
@pytest.mark.parametrize("dim", [128, 256])
def test_long_rows_take_nothing_from_the_totals_of_an_earlier_call(kernel, dim):
    """Under the causal mask, only some of the rows are long enough to set sums aside."""
    q, k, v = kernel.inputs(4500, 4500, batch=1, heads=2, dim=dim)
    checked, _ = kernel.check(q, k, v, causal=True)
    plain, poison = kernel(q, k, v, causal=True), torch.full_like(v, math.nan)
    kernel(q, k, poison)
    assert torch.equal(kernel(q, k, v, causal=True), plain)
    kernel(q, k, poison, return_lse=True)
    assert torch.equal(kernel(q, k, v, causal=True, return_lse=True)[0], checked)


@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (12, 12), (1001, 503)])
def test_an_earlier_call_on_nan_leaves_nothing_behind(kernel, queries, keys):
    shape = {"batch": 1, "heads": heads_for(queries), "dtype": torch.float16}
    inputs = kernel.inputs(queries, keys, **shape)
    padded = kernel.inputs(math.ceil(queries / 192) * 192, math.ceil(keys / 128) * 128, **shape)
    for poisoned in (padded, inputs):
        kernel(*(torch.full_like(x, math.nan) for x in poisoned), return_lse=True)
    kernel.check(*inputs)


@pytest.mark.parametrize("causal", [False, *ALIGNMENTS])
def test_no_keys_give_zero(kernel, causal):
    q, k, v = kernel.inputs(200, 0)
    out, lse = kernel(q, k, v, causal=causal, return_lse=True, out=torch.full_like(q, math.nan))
    assert_same(out, torch.zeros_like(q))
    assert_same(lse, torch.full(q.shape[:3], -math.inf, device=q.device))


@pytest.mark.parametrize(
    "shape",
    [{"queries": 0}, {"queries": 0, "keys": 0}, {"batch": 0}, {"heads": 0}],
    ids="+".join,
)
def test_empty_inputs_give_empty_results(kernel, shape):
    q, k, v = kernel.inputs(**shape)
    out, lse = kernel(q, k, v, return_lse=True)
    assert (out.shape, out.dtype, out.device) == (q.shape, q.dtype, q.device)
    assert lse.shape == q.shape[:3]


@pytest.mark.parametrize("causal", [False, "bottom_right"])
@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 3), (6, 2), (5, 1)])
def test_query_heads_share_key_heads(kernel, heads, kv_heads, causal):
    kernel.check(*kernel.inputs(130, 200, heads=heads, kv_heads=kv_heads), causal=causal)


@pytest.mark.parametrize(
    ("causal", "keys", "visible"),
    [
        ("top_left", 5, [1, 2]),
        ("bottom_right", 5, [4, 5]),
        ("top_left", 2, [1, 2, 2, 2, 2]),
        ("bottom_right", 2, [0, 0, 0, 1, 2]),
    ],
)
def test_causal_alignment_is_the_one_asked_for(kernel, causal, keys, visible):
    q, k, v = kernel.inputs(len(visible), keys, heads=64)
    kernel.check(q, k, v, causal=causal)
    # With equal scores, the sum of exponentials counts the visible keys.
    _, lse = kernel(torch.zeros_like(q), k, v, causal=causal, return_lse=True)
    assert_same(lse.exp().round(), lse.new_tensor(visible).expand_as(lse))


def test_the_alignments_agree_on_a_square(kernel):
    inputs = kernel.inputs(200, 200)
    for causal in ALIGNMENTS:
        assert_same(kernel(*inputs, causal=causal), kernel(*inputs, causal=True))


@pytest.mark.parametrize("queries", [1, 100, 128, 200])
def test_keys_that_no_query_sees_are_not_read(kernel, queries):
    q, k, v = kernel.inputs(queries, 333)
    expected = kernel(q, k, v, causal="top_left", return_lse=True)
    k[:, :, queries:] = v[:, :, queries:] = math.nan
    assert_same(kernel(q, k, v, causal="top_left", return_lse=True), expected)


@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [(dim, dim) for dim in (40, 72, 80, 96, 160, 256, 384, 512)]
    + [(128, 256), (192, 128), (128, 64), (1, 33), (511, 17)],
)
def test_other_head_dims(kernel, dim, value_dim):
    inputs = kernel.inputs(150, 270, dim=dim, value_dim=value_dim)
    kernel.check(*inputs, causal="bottom_right")
