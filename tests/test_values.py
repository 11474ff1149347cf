"""Values that break quantisers, accumulators and running maxima."""

import math

import pytest
import torch

from foveal._yardstick import reference
from support.accuracy import assert_same
from support.kernels import DTYPES, HEAD_DIMS

BFLOAT16_EPS = torch.finfo(torch.bfloat16).eps


def assert_constant(out, value):
    torch.testing.assert_close(out, torch.full_like(out, value), rtol=BFLOAT16_EPS, atol=0)


@pytest.mark.parametrize("causal", [False, "bottom_right"])
@pytest.mark.parametrize("scale", [0.3, 0.01, -0.1, 0.0])
def test_scale_is_honoured(kernel, scale, causal):
    kernel.check(*kernel.inputs(), scale=scale, causal=causal)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.bfloat16, 2.0**n) for n in (4, 12, 40)] + [(torch.float16, 2.0**n) for n in (4, 12)],
)
def test_huge_logits_pick_one_value(kernel, dtype, size):
    """Each query is a copy of one key, which wins by a margin that no rounding can close."""
    _, k, v = kernel.inputs(dtype=dtype)
    k *= size
    kernel.check(k.flip(2)[:, :, :200], k, v)


def test_logits_far_below_zero_are_not_taken_for_masked(kernel):
    q, k, v = kernel.inputs()
    q[..., 0], k[..., 0] = 8, -512
    kernel.check(q, k, v, causal="bottom_right")


@pytest.mark.parametrize(
    ("dtype", "exponents"),
    [
        (torch.bfloat16, (-80, 80, 0)),
        (torch.bfloat16, (80, -80, 0)),
        (torch.bfloat16, (-80, -80, 0)),
        (torch.bfloat16, (0, 0, -100)),
        (torch.bfloat16, (0, 0, 100)),
        (torch.float16, (-12, 12, 0)),
        (torch.float16, (0, 0, -10)),
        (torch.float16, (0, 0, 13)),
    ],
    ids=lambda value: "2^{},2^{},2^{}".format(*value) if isinstance(value, tuple) else None,
)
def test_tiny_and_huge_magnitudes(kernel, dtype, exponents):
    inputs = kernel.inputs(dtype=dtype)
    kernel.check(*(x * 2.0**exponent for x, exponent in zip(inputs, exponents, strict=True)))


def test_tokens_of_very_different_sizes(kernel):
    q, k, v = kernel.inputs(256, 768)
    q[:, :, 128:] *= 2**-10
    k[:, :, 256:512] *= 2**-10
    kernel.check(q, k, v)


def test_constant_and_zero_value_channels_come_out_unchanged(kernel):
    q, k, v = kernel.inputs(512, 512, batch=1)
    v[..., 3], v[..., 70] = 0.001, 0
    out, _ = kernel.check(q, k, v)
    assert_constant(out[..., 3], 0.001)
    assert_constant(out[..., 70], 0)


def test_zero_keys_and_values_give_zero(kernel):
    q, k, v = kernel.inputs(512, 512, batch=1)
    out, _ = kernel.check(q, k.zero_(), v.zero_())
    assert_constant(out, 0)


@pytest.mark.parametrize(
    ("dtype", "level"), [(torch.bfloat16, 1e3), (torch.bfloat16, 1e5), (torch.float16, 5e4)]
)
def test_a_flat_row_averages_large_values_without_overflow(kernel, dtype, level):
    q, k, v = kernel.inputs(256, 4096, batch=1, heads=1, dim=64, dtype=dtype)
    kernel.check(q.zero_(), k, (level * (1 + v.float() / 32)).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_shifted_key_channels_cost_no_accuracy(kernel, dtype):
    q, k, v = kernel.inputs(256, 2048, batch=1, heads=4, dtype=dtype)
    k[..., 5::32] += 200
    kernel.check(q, k, v)


def test_shifted_query_channels_stay_finite(kernel):
    q, k, v = kernel.inputs(256, 2048, batch=1, heads=4, dtype=torch.float16)
    q[..., 5::32] += 200
    if kernel.precision == "exact":
        kernel.check(q, k, v)
    assert all(result.isfinite().all() for result in kernel(q, k, v, return_lse=True))


@pytest.mark.parametrize("causal", [False, "bottom_right"])
@pytest.mark.parametrize("key_mean", [3, -3])
@pytest.mark.parametrize("dim", HEAD_DIMS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_lse_is_of_the_callers_keys_not_the_centred_ones(kernel, dtype, dim, key_mean, causal):
    q, k, v = kernel.inputs(heads=4, kv_heads=2, dim=dim, dtype=dtype)
    k[:, 0] += key_mean
    k[:, 1] -= 2 * key_mean
    kernel.check(q, k, v, causal=causal)


@pytest.mark.parametrize("sink", [0, -1], ids=["first", "last"])
def test_the_faint_tail_beside_a_sink_survives(kernel, sink):
    """One key scores 8 above the other 8191, which together hold 73.3% of the row."""
    q, k, v = (x.zero_() for x in kernel.inputs(64, 8192, batch=1, heads=1))
    q[..., 0], k[:, :, sink, 0] = 1, 8
    assert_constant(kernel(q, k, v.fill_(1), scale=1.0), 1)
    v[:, :, sink] = 0
    kernel.check(q, k, v, scale=1.0)


@pytest.mark.parametrize("slope", [1, -1], ids=["rising", "falling"])
def test_scores_that_drift_along_the_keys(kernel, slope):
    q, k, v = kernel.inputs(256, 4096, batch=1, heads=1)
    q[..., 0] = torch.linspace(2, 4, 256, device=q.device)
    k[..., 0] = slope * torch.linspace(-32, 32, 4096, device=k.device)
    kernel.check(q, k, v)


@pytest.mark.parametrize("keys", [4096, 131072])
def test_long_sums_of_positive_values_do_not_drift(kernel, keys):
    q, k, v = kernel.inputs(64, keys, batch=1, heads=1)
    uniform = torch.special.ndtr(v.float())
    kernel.check(q / 16, k, (1 + uniform).bfloat16())


def test_a_later_value_barely_reaches_earlier_causal_rows(kernel):
    q, k, v = kernel.inputs(128, 128, batch=1, heads=1)
    q.fill_(1), k.fill_(1), v.zero_()
    v[0, 0, 0, 0] = 2**-10
    before = kernel(q, k, v, causal=True)
    v[0, 0, 64, 0] = largest = 1024
    after = kernel(q, k, v, causal=True)
    change = (after.double() - before.double())[0, 0, :64].abs()
    # 8-bit kernels share V's mean and scale along the sequence: half a step of an 8-bit code.
    assert change[:, 0].max() <= (0 if kernel.precision == "exact" else largest / 256)
    assert change[:, 1:].max() == 0


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("token", [70, -1])
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_nan_and_infinity_are_never_hidden_and_stay_in_their_head(kernel, name, token, poison):
    inputs = dict(zip("qkv", kernel.inputs(heads=3), strict=True))
    clean = kernel(**inputs, return_lse=True)
    inputs[name][1, 1, token, 9] = poison
    results = kernel(**inputs, return_lse=True)
    assert_same(kernel(**inputs).isfinite(), results[0].isfinite())
    expected = reference(**inputs)
    assert not expected[0].isfinite().all()
    for result, plain, unpoisoned in zip(results, expected, clean, strict=True):
        assert not result[~plain.isfinite()].isfinite().any()
        result[1, 1] = unpoisoned[1, 1]
        assert_same(result, unpoisoned)


@pytest.mark.parametrize("causal", [False, "bottom_right"])
def test_repeated_calls_are_bit_equal(kernel, causal):
    inputs = kernel.inputs(400, 1100, heads=3)
    first = kernel(*inputs, causal=causal, return_lse=True)
    for _ in range(30 if kernel.device == "cuda" else 3):
        assert_same(kernel(*inputs, causal=causal, return_lse=True), first)


def test_asking_for_the_lse_changes_the_output_only_where_documented(kernel):
    inputs = kernel.inputs()
    same = torch.equal(kernel(*inputs), kernel(*inputs, return_lse=True)[0])
    assert same != kernel.lse_changes_output


def test_one_batch_item_never_affects_another(kernel):
    inputs = kernel.inputs(batch=3)
    out, lse = kernel(*inputs, return_lse=True)
    for x, other in zip(inputs, kernel.inputs(batch=3, seed=1), strict=True):
        x[::2] = 100 * other[::2] + 50
    new_out, new_lse = kernel(*inputs, return_lse=True)
    assert_same((new_out[1], new_lse[1]), (out[1], lse[1]))
    assert_same(kernel(*(x[1:2] for x in inputs), return_lse=True), (out[1:2], lse[1:2]))


@pytest.mark.parametrize("dim", [64, 256])
def test_an_infinite_query_spoils_only_its_own_row(kernel, dim):
    """A long call on NaN comes first, to fill whatever a kernel sets its sums aside in."""
    kernel(*(x.fill_(math.nan) for x in kernel.inputs(64, 8300, batch=1, dim=dim)))
    q, k, v = kernel.inputs(64, 300, batch=1, dim=dim)
    q[:, :, 3, 0] = math.inf
    spoiled = ~kernel(q, k, v).isfinite().all(-1)
    assert_same(spoiled, q.isinf().any(-1))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("low", "high", "scale"), [(-8, 8, None), (-3, 3, 1.0), (-3.1, -3, 1.0)], ids=str
)
def test_scores_up_to_the_largest_float_give_an_average_of_values(kernel, low, high, scale, masked):
    q, k, v = kernel.inputs(64, 300, batch=1, dim=64)
    q.zero_()[..., 0] = 1e19
    k.zero_()[..., 0] = 1e19 * torch.linspace(low, high, 300)
    mask = torch.ones(300, dtype=torch.bool, device=q.device) if masked else None
    assert ((kernel(q, k, v + 8, scale=scale, mask=mask) - 8).abs() < 6).all()


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("size", "scale"), [(1e19, 1.0), (1e21, 1e-2)], ids=str)
def test_a_row_that_sees_only_the_lowest_of_huge_scores(kernel, size, scale, masked):
    """Centred on the mean of K, the early rows' scores lie below the lowest float."""
    q, k, v = kernel.inputs(300, 300, batch=1, dim=64)
    q.zero_()[..., 0] = 1e19
    k.zero_()[..., 0] = 3 * size
    k[:, :, :40] *= -1
    mask = torch.ones(300, dtype=torch.bool, device=q.device) if masked else None
    options = {"scale": scale, "mask": mask, "causal": True}
    out, lse = kernel(q, k, v + 8, **options, return_lse=True)
    assert lse.isfinite().all()
    for x in (out, kernel(q, k, v + 8, **options)):
        assert ((x - 8).abs() < 6).all()
