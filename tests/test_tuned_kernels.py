"""What only the tuned GPU kernels can get wrong: their accumulators, schedules and needs."""

import math

import pytest
import torch

import foveal
from foveal._yardstick import error_percent, inputs, reference
from support.accuracy import assert_same
from support.features import additive, integers, normal, offsets, random_mask, with_unseen
from support.kernels import (
    GPU_SM,
    HEAD_DIMS,
    SUMS_IN_FLOAT16,
    TUNED,
    planned_precision,
    random_inputs,
)

pytestmark = [pytest.mark.gpu, pytest.mark.kernels(family=TUNED)]

NORMAL_BUDGET = {"exact": 0.25, "balanced": 1.4, "fast": 4.0}


@pytest.mark.parametrize("causal", [False, "top_left", "bottom_right"])
@pytest.mark.parametrize("dim", HEAD_DIMS)
def test_a_multiprocessor_carries_nothing_from_one_block_to_the_next(kernel, dim, causal):
    """Many more blocks than multiprocessors, each head against the same head run alone."""
    q, k, v = kernel.inputs(900, 2300, batch=3, heads=40, kv_heads=8, dim=dim)
    together = kernel(q, k, v, causal=causal)
    for batch, head in [(0, 0), (1, 17), (2, 39)]:
        alone = [
            x[batch, None, index, None] for x, index in ((q, head), (k, head // 5), (v, head // 5))
        ]
        assert_same(kernel(*alone, causal=causal)[0, 0], together[batch, head])
    expected = reference(q, k, v, causal=causal)[0]
    assert error_percent(together, expected) <= 1.1 * NORMAL_BUDGET[kernel.precision]
    assert_same(kernel(q, k, v, causal=causal, out=q), together)


def test_attended_values_of_one_sign_are_not_truncated_away(kernel):
    """V averages to zero, but the half that the queries attend to does not."""
    q, k, v = (x.cuda() for x in inputs("normal", 2, 256, 16896))
    sign = torch.where(torch.arange(16896, device="cuda") < 8448, 1, -1)[:, None]
    q *= 0.3
    q[..., 0], k[..., :1] = 6, 6 * sign
    v += 2 * sign
    assert error_percent(kernel(q, k, v), reference(q, k, v)[0]) <= NORMAL_BUDGET[kernel.precision]


@pytest.mark.parametrize("position", [100, 8191, 8192, 20000])
@pytest.mark.parametrize("dim", [128, 256])
def test_a_late_dominant_key_rescales_what_was_set_aside(kernel, dim, position):
    q, k, v = kernel.inputs(64, 20001, batch=1, heads=3, dim=dim)
    v += 1
    # If all rows had one height, the emulation would round it without error.
    q[..., 0], k[..., 0] = torch.linspace(7.5, 8.5, 64), 0
    k[:, :, position] = 0
    k[:, :, position, 0] = 15 * (dim / 128) ** 0.5
    kernel.check(q, k, v)


@pytest.mark.kernels(precision="exact")
@pytest.mark.parametrize("out_dtype", [torch.float16, torch.float32])
def test_what_is_set_aside_stays_inside_the_output(kernel, out_dtype):
    """The sums are beyond float16 until they are divided."""
    q, k, v = kernel.inputs(70, 12500, batch=1, dim=40, dtype=torch.float16)
    v *= 1000
    expected, _ = kernel.check(q, k, v, out_dtype=out_dtype)
    room = torch.full((1, 2, 72, 48), 7, dtype=out_dtype, device="cuda")
    assert_same(kernel(q, k, v, out=room[:, :, :70, :40]), expected)
    room[:, :, :70, :40] = 7
    assert (room == 7).all()


@pytest.mark.kernels(precision=("exact", "balanced"))
@pytest.mark.parametrize("largest", [1e3, 1e6, 1e13])
def test_a_huge_value_barely_reaches_the_earlier_rows_of_its_own_step(kernel, largest):
    q, k, v = kernel.inputs(64, 64, batch=1, heads=1)
    before = kernel(q, k, v, causal=True, out_dtype=torch.float32)
    v[0, 0, 20, 0] = largest
    change = (kernel(q, k, v, causal=True, out_dtype=torch.float32) - before)[0, 0, :20].abs()
    if kernel.precision == "exact":
        assert change[:, :8].max() <= (2**-20 if GPU_SM == 75 else 0)
    else:
        rounding = 2**-26 * largest + 2**-8 * before.abs().max()
        assert change[:, :8].max() <= (rounding if SUMS_IN_FLOAT16 else 0)
    assert change[:, 8:].max() == 0


@pytest.mark.kernels(precision="exact")
@pytest.mark.parametrize("dim", [40, 256])
def test_values_that_grow_through_the_whole_range_keep_each_causal_row(kernel, dim):
    q, k, v = kernel.inputs(130, 130, batch=1, heads=1, dim=dim)
    sizes = torch.logspace(-25, 25, 130, device="cuda")[:, None]
    v = (v * sizes).to(v.dtype)
    v[..., 8:16] = 0
    expected = reference(q, k, v, causal=True)[0]
    errors = (kernel(q, k, v, causal=True) - expected).norm(dim=3) / expected.norm(dim=3)
    assert errors.max() < 2**-7


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_the_largest_weights_on_the_largest_values_overflow_no_short_sum(kernel, size):
    """All keys after the first tile stand as high as a row's own step, which sweeps 10 octaves."""
    q, k, v = (torch.zeros_like(x) for x in kernel.inputs(256, 512, batch=1, heads=1))
    q[..., 0] = torch.linspace(0, 10, 256) * math.log(2)
    k[:, :, 128:, 0] = 1
    v[:, :, :256], v[:, :, 256:] = -255 * size, 255 * size
    v[..., ::2] = 255 * size
    expected = reference(q, k, v, scale=1.0)[0]
    assert error_percent(kernel(q, k, v, scale=1.0), expected) <= NORMAL_BUDGET[kernel.precision]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x: x.float(), "float16, bfloat16 or FP8"),
        (lambda x: x.new_zeros(2, 2, 9, 264), "up to 256, not 264"),
        (lambda x: x[..., ::2], "last stride is 2"),
        (lambda x: x[..., 1:65], "multiple of 2 bytes"),
        (lambda x: x.new_zeros(2, 2, 9, 68)[..., :64], "steps by 1224 bytes"),
    ],
)
def test_what_they_cannot_run_goes_to_the_general_kernel_with_the_reason(spoil, cause):
    found = foveal.explain(*map(spoil, random_inputs("cuda")), precision="fast")
    assert found.kernel == "general_exact"
    assert cause in found.reasons[f"{TUNED}_fast"]


@pytest.mark.parametrize(
    ("dim", "value_dim"), [(8, 8), (72, 72), (96, 96), (40, 120), (128, 24), (136, 216), (248, 168)]
)
def test_narrow_heads_touch_nothing_beside_their_channels(kernel, dim, value_dim):
    wide = kernel.inputs(300, 700, dim=256)
    for x, width in zip(wide, (dim, dim, value_dim), strict=True):
        x[..., width:] = torch.nan
    q, k, v = wide[0][..., :dim], wide[1][..., :dim], wide[2][..., :value_dim]
    expected, _ = kernel.check(q, k, v, causal=True, diagonal=-5)
    room = torch.full_like(wide[0], 7)
    kernel(q, k, v, causal=True, diagonal=-5, out=room[..., :value_dim], return_lse=True)
    assert_same(room[..., :value_dim], expected)
    assert (room[..., value_dim:] == 7).all()


@pytest.mark.parametrize("diagonal", [-300, 0, 500, "bottom_right"])
@pytest.mark.parametrize("window", [(0, 0), (100, 30), (700, 0), (129, None)])
def test_windows_slide_over_many_tiles_and_blocks(kernel, window, diagonal):
    kernel.check(*kernel.inputs(1500, 1700, heads=10, kv_heads=2), window=window, diagonal=diagonal)


def hiding(way, queries, keys):
    """Options under which the scout finds dead, whole and cut tiles, and unseen keys."""
    tiles = random_mask("cuda", 4, -(-queries // 128), -(-keys // 128), keep=0.5)
    spread = tiles.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :queries, :keys]
    columns = random_mask("cuda", keys, keep=0.998, seed=4)
    patchy = spread & columns & random_mask("cuda", 4, queries, keys, keep=0.9999, seed=5)
    aligned = torch.zeros(4, queries, keys + -keys % 8, dtype=torch.bfloat16, device="cuda")
    aligned = aligned[..., :keys].copy_(additive(patchy))
    return {
        "keys": {"mask": columns & spread[0, 0]},
        "dense": {"mask": patchy},
        "blocks": {"mask": foveal.BlockMask(tiles, (128, 128))},
        "additive": {"mask": aligned},
        "bias": {"bias": aligned.add_(normal("cuda", queries, keys)) if way == "bias" else None},
    }[way]


@pytest.mark.parametrize("way", ["keys", "dense", "blocks", "additive", "bias"])
@pytest.mark.parametrize(("queries", "keys"), [(200, 9001), (7000, 1301)])
def test_masks_over_long_rows_and_many_blocks(kernel, way, queries, keys):
    """More tiles than the scout sorts at once, then more blocks than multiprocessors."""
    q, k, v = kernel.inputs(queries, keys, batch=2, heads=4, kv_heads=2)
    options = hiding(way, queries, keys)
    k, v = with_unseen(math.nan, q, k, v, **options)
    expected = kernel.check(q, k, v, **options)
    assert_same(kernel(q, k, v, out=q, return_lse=True, **options), expected)


@pytest.mark.parametrize("dim", [64, 256])
def test_a_packed_sequence_gives_what_it_gives_alone(kernel, dim):
    """There are more sequences than the listing kernel takes at once."""
    lengths = [index * 37 % 50 for index in range(600)]
    lengths[5], lengths[300], lengths[599] = 5000, 700, 1500
    starts = offsets("cuda", lengths)
    q, k, v = kernel.inputs(*[sum(lengths)] * 2, batch=1, heads=4, kv_heads=2, dim=dim)
    together = kernel(q, k, v, cu_seqlens=starts, causal=True, return_lse=True)
    for index in (1, 5, 254, 255, 256, 300, 511, 599):
        part = slice(int(starts[index]), int(starts[index + 1]))
        alone = kernel(
            *(x[:, :, part] for x in (q, k, v)),
            cu_seqlens=offsets("cuda", [lengths[index]]),
            causal=True,
            return_lse=True,
        )
        assert_same([x[:, :, part] for x in together], list(alone))
    kernel.check(
        *(x[:, :, : sum(lengths[:9])] for x in (q, k, v)), cu_seqlens=starts[:10], causal=True
    )


@pytest.mark.parametrize("name", ["q", "k"])
def test_a_nan_does_not_pass_for_a_row_that_the_mask_hides(kernel, name):
    """The first tile shows a single key, so most lanes meet the NaN only through their scales."""
    inputs = dict(zip("qkv", kernel.inputs(), strict=True))
    mask = torch.arange(333, device="cuda") >= 127
    inputs[name][1, 0, 150, 3] = math.nan
    assert kernel(**inputs, mask=mask)[1, 0, 150].isnan().all()


@pytest.mark.parametrize("dim", [40, 256])
def test_fp8_inputs_with_narrow_and_wide_heads(kernel, dim):
    inputs = kernel.inputs(dim=dim, dtype=torch.float8_e4m3fn)
    signs = torch.tensor([-0.5, 2], device="cuda")
    kernel.check(*inputs, key_lengths=integers("cuda", [333, 130]), k_scale=signs, v_scale=signs)


@pytest.mark.parametrize(("tokens", "expected"), [(256, "exact"), (16384, "fast")])
def test_fast_quantises_only_where_that_pays(tokens, expected):
    q = torch.empty(1, 12, tokens, 128, device="cuda", dtype=torch.bfloat16)
    expected = planned_precision("cuda", expected)
    assert foveal.explain(q, q, q, precision="fast").kernel == f"{TUNED}_{expected}"
