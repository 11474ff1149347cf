"""Attention between FP8 tensors, against float64 on the same stored numbers."""

import math

import pytest
import torch

import foveal
from foveal import InvalidArgumentError, UnsupportedError, fp8
from support.dropout import state
from support.features import integers, normal, offsets, random_mask, with_unseen
from support.fp8 import E4M3, E5M2, assert_same_codes, saturated, scalar
from support.fp8_attention import expected, relative_error
from support.kernels import KERNELS
from support.layouts import tokens_first
from support.refusals import refusal

DESCALE, GRADIENT_DESCALE = 0.03, 1e-7
# `fast` rounds the weights to E4M3, and V once more after centring it: 2.65% each.
OUTPUT_ERRORS = {"exact": 5e-4, "balanced": 2e-3, "fast": 0.045}
# The tensor cores keep 13 bits of a score, and `fast` sums rounded weights.
PEAK_ERRORS = {"exact": 1e-4, "balanced": 4e-3, "fast": 0.07}
# Those of bfloat16 weights.
GRADIENT_ERROR = 5e-3

every_fp8_kernel = pytest.mark.kernels(
    name=[x.name for x in KERNELS if x.precision == "exact" or x.family == "hopper"]
)
every_family = pytest.mark.kernels(precision="exact")


def codes(device, *shape, dtype=E4M3, seed=1):
    return tokens_first(saturated(normal(device, *shape, seed=seed) / DESCALE, dtype))


def inputs(device, queries, keys, dim, batch=2, heads=2, kv_heads=2, dtype=E4M3):
    shapes = [(batch, heads, queries, dim), *[(batch, kv_heads, keys, dim)] * 2]
    return [codes(device, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


CASES = {
    "plain": lambda device: (inputs(device, 200, 300, 128), {}),
    "e5m2, negative scale": lambda device: (
        inputs(device, 70, 130, 64, dtype=E5M2),
        {"scale": -0.1},
    ),
    "causal, grouped": lambda device: (inputs(device, 257, 257, 128, 1, 4), {"causal": True}),
    "narrow": lambda device: (inputs(device, 65, 140, 48), {"causal": "bottom_right"}),
    "packed": lambda device: (
        inputs(device, 300, 300, 128, 1),
        {"cu_seqlens": offsets(device, [130, 0, 1, 150])},
    ),
    "packed, dropout": lambda device: (
        inputs(device, 300, 300, 64, 1),
        {
            "cu_seqlens": offsets(device, [45, 230]),
            "dropout": 0.25,
            "dropout_state": state(device),
        },
    ),
    "lengths, bias": lambda device: (
        inputs(device, 100, 160, 64),
        {
            "key_lengths": integers(device, [150, 0]),
            "bias": normal(device, 1, 2, 100, 160, dtype=torch.bfloat16),
        },
    ),
    "mask, early bias": lambda device: (
        inputs(device, 100, 160, 128),
        {
            "mask": random_mask(device, 2, 1, 100, 1),
            "bias": 8 * normal(device, 1, 2, 100, 160),
            "bias_before_scale": True,
        },
    ),
}


def gradient_for(q):
    return saturated(3000 * normal(q.device, *q.shape, seed=9), E5M2)


def reference_of(operands, options):
    grad_out = gradient_for(operands[0][..., : operands[2].shape[3]]).double() * GRADIENT_DESCALE
    return expected(*[x.double() * DESCALE for x in operands], grad_out, **options)


def forward(kernel, operands, **options):
    descale = scalar(kernel.device, DESCALE) if operands[0].itemsize == 1 else None
    return fp8.attention(operands, descale=descale, **kernel.forcing, **options)


def backward(kernel, operands, result, **options):
    return fp8.attention_backward(
        options.pop("grad_out") if "grad_out" in options else gradient_for(result.out),
        operands,
        result.out,
        result.lse,
        descale=scalar(kernel.device, DESCALE),
        grad_out_descale=scalar(kernel.device, GRADIENT_DESCALE),
        kernel=kernel.backward_name,
        **options,
    )


def assert_statistics(result, reference, error):
    torch.testing.assert_close(result.peaks.double(), reference.peaks, rtol=error, atol=0)
    row_max = result.lse.double() + result.peaks.log()
    torch.testing.assert_close(row_max, reference.row_max, rtol=0, atol=error)


@every_fp8_kernel
@pytest.mark.parametrize("case", CASES)
def test_forward(kernel, case):
    operands, options = CASES[case](kernel.device)
    amaxes = {name: scalar(kernel.device, 0) for name in ("out_amax", "weight_amax")}
    result = forward(kernel, operands, out_dtype=torch.float32, **amaxes, **options)
    reference = reference_of(operands, options)
    assert relative_error(result.out, reference.out) < OUTPUT_ERRORS[kernel.precision]
    assert (result.out[reference.peaks == 0] == 0).all()
    assert_statistics(result, reference, PEAK_ERRORS[kernel.precision])
    assert amaxes["out_amax"] == result.out.abs().max()
    assert amaxes["weight_amax"] == result.peaks.max()

    scale = scalar(kernel.device, 77)
    stored = forward(kernel, operands, out_scale=scale, **options).out
    assert_same_codes(stored, saturated(result.out * scale, operands[0].dtype))
    assert stored.stride() == result.out.stride()


@every_family
@pytest.mark.parametrize("case", CASES)
def test_backward(kernel, case):
    operands, options = CASES[case](kernel.device)
    result = forward(kernel, operands, out_dtype=torch.float32, **options)
    amaxes = {name: scalar(kernel.device, 0) for name in ("grad_amax", "product_amax")}
    options |= {"bias_gradient": "bias" in options}
    gradients = backward(kernel, operands, result, grad_dtype=torch.float32, **amaxes, **options)
    del options["bias_gradient"]
    reference = reference_of(operands, options)
    for actual, exact in zip(gradients.operands, reference.gradients, strict=True):
        assert relative_error(actual, exact) < GRADIENT_ERROR
    if "bias" in options:
        assert gradients.bias.dtype == options["bias"].dtype
        assert relative_error(gradients.bias, reference.bias_gradient) < GRADIENT_ERROR
    assert amaxes["grad_amax"] == max(x.abs().max() for x in gradients.operands)
    assert amaxes["product_amax"].item() == pytest.approx(
        reference.product_amax, rel=GRADIENT_ERROR
    )


def fp8_scales(kernel, reference, dtype, headroom=1.1):
    """As delayed scaling would choose them."""
    weight = torch.finfo(dtype).max / headroom / reference.peaks.max().item()
    product = torch.finfo(E5M2).max / headroom / reference.product_amax
    return {
        "weight_scale": scalar(kernel.device, weight),
        "product_scale": scalar(kernel.device, product),
    }


def rounding(dtype, scale):
    return lambda x: saturated((x * scale).float(), dtype).double() / scale


LONG_CASES = {
    "many queries": lambda device: (inputs(device, 1100, 140, 96, 1, 2, 1), {}),
    "narrower values": lambda device: (
        [*inputs(device, 70, 140, 128, 1)[:2], codes(device, 1, 2, 140, 64)],
        {},
    ),
    "many narrow queries": lambda device: (inputs(device, 2200, 140, 64, 1, 1, 1), {}),
}


@every_family
@pytest.mark.parametrize("case", CASES | LONG_CASES)
def test_backward_with_every_product_in_fp8(kernel, case):
    """Only Hopper rounds the weights and dS. The others keep their smaller error."""
    operands, options = (CASES | LONG_CASES)[case](kernel.device)
    result = forward(kernel, operands, out_dtype=torch.float32, **options)
    reference, amax = reference_of(operands, options), scalar(kernel.device, 0)
    scales = fp8_scales(kernel, reference, operands[0].dtype)
    options |= scales | {"bias_gradient": "bias" in options, "product_amax": amax}
    gradients = backward(kernel, operands, result, grad_dtype=torch.float32, **options)
    rounded = reference.rounded_gradients(
        *map(rounding, (operands[0].dtype, E5M2), scales.values())
    )
    for actual, exact, coarse in zip(gradients.operands, reference.gradients, rounded, strict=True):
        if kernel.family == "hopper":
            assert relative_error(actual, exact) < relative_error(coarse, exact) + GRADIENT_ERROR
            assert relative_error(actual, coarse) < relative_error(coarse, exact) / 2
        else:
            assert relative_error(actual, exact) < GRADIENT_ERROR
    if "bias" in options:
        assert relative_error(gradients.bias, reference.bias_gradient) < GRADIENT_ERROR
    assert amax.item() == pytest.approx(reference.product_amax, rel=GRADIENT_ERROR)


@pytest.mark.kernels(name="hopper_exact")
@pytest.mark.parametrize("dim", [64, 128])
def test_long_fp8_sums_of_one_sign_keep_their_size(kernel, dim):
    """Left in the accumulators, they would stop growing after a few thousand queries."""
    operands = inputs(kernel.device, 40_000, 128, dim, 1, 1, 1)
    result = forward(kernel, operands, out_dtype=torch.float32)
    scales = {"weight_scale": scalar("cuda", 448), "product_scale": scalar("cuda", 1e8)}
    ones = saturated(torch.ones_like(result.out), E5M2)
    found = backward(kernel, operands, result, grad_out=ones, grad_dtype=torch.float32, **scales)
    total = found.operands[2].sum(2) / GRADIENT_DESCALE
    assert (total / 40_000 - 1).abs().max() < 0.03


@every_family
@pytest.mark.parametrize("product_scale", [1, math.inf])
def test_fp8_sums_with_a_scale_of_zero(kernel, product_scale):
    """The amax of the products' gradients is then 0, so their scale may well be infinite."""
    operands, options = inputs(kernel.device, 70, 130, 64), {"scale": 0.0}
    result = forward(kernel, operands, out_dtype=torch.float32, **options)
    options |= {
        "weight_scale": scalar(kernel.device, 130),
        "product_scale": scalar(kernel.device, product_scale),
    }
    dq, dk, dv = backward(kernel, operands, result, grad_dtype=torch.float32, **options).operands
    assert not dq.any()
    assert not dk.any()
    assert relative_error(dv, reference_of(operands, {"scale": 0.0}).gradients[2]) < GRADIENT_ERROR


@every_family
def test_fp8_sums_keep_a_nan_and_survive_an_infinite_scale(kernel):
    operands = inputs(kernel.device, 70, 130, 64)
    result = forward(kernel, operands, out_dtype=torch.float32)
    grad_out = saturated(torch.zeros_like(result.out), E5M2)
    grad_out.view(torch.uint8)[1, 0, 9, 3] = 0x7F
    scales = dict.fromkeys(("weight_scale", "product_scale"), scalar(kernel.device, math.inf))
    found = backward(
        kernel, operands, result, grad_out=grad_out, grad_dtype=torch.float32, **scales
    )
    for gradient in found.operands:
        assert gradient[1, 0].isnan().any()
        assert not gradient[0].any()


@every_fp8_kernel
def test_both_passes_through_fp8_results(kernel):
    """Rounding to E5M2 costs 5.3%. The rest is the coarse output's, and `fast`'s log-sum-exp."""
    operands, options = CASES["causal, grouped"](kernel.device)
    out_scale, grad_scale = scalar(kernel.device, 100), scalar(kernel.device, 3e6)
    result = forward(kernel, operands, out_scale=out_scale, **options)
    gradients = backward(
        kernel, operands, result, out_descale=1 / out_scale, grad_scale=grad_scale, **options
    )
    for actual, exact in zip(
        gradients.operands, reference_of(operands, options).gradients, strict=True
    ):
        assert actual.dtype == E5M2
        assert relative_error(actual.double() / 3e6, exact) < 0.065


@every_family
@pytest.mark.parametrize("parts", [3, 2])
def test_packed_operands_get_packed_gradients(kernel, parts):
    apart = inputs(kernel.device, 100, 100, 64)
    stacked = torch.stack([x.transpose(1, 2).view(torch.uint8) for x in apart[-parts:]], dim=2)
    operands = [*apart[:-parts], stacked.view(E4M3).permute(2, 0, 3, 1, 4)]
    result = forward(kernel, operands)
    assert_same_codes(result.out, forward(kernel, apart).out)
    options = {"grad_scale": scalar(kernel.device, 3e6), "deterministic": True}
    *first, packed = backward(kernel, operands, result, **options).operands
    assert packed.stride() == operands[-1].stride()
    separate = backward(kernel, apart, result, **options).operands
    for actual, exact in zip([*first, *packed], separate, strict=True):
        assert_same_codes(actual, exact)


@every_family
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_operands(kernel, dtype):
    operands = kernel.inputs(dtype=dtype)
    grad_out, amax = normal(kernel.device, 2, 2, 200, 128, dtype=dtype), scalar(kernel.device, 0)
    options = {"causal": "top_left"}
    result = forward(kernel, operands, **options)
    assert torch.equal(result.out, kernel(*operands, **options))
    reference = expected(*operands, grad_out, **options)
    assert_statistics(result, reference, PEAK_ERRORS["exact"])
    gradients = fp8.attention_backward(
        grad_out, operands, *result[:2], product_amax=amax, kernel=kernel.backward_name, **options
    )
    for actual, exact in zip(gradients.operands, reference.gradients, strict=True):
        assert actual.dtype == dtype
        assert relative_error(actual, exact) < GRADIENT_ERROR
    assert amax.item() == pytest.approx(reference.product_amax, rel=GRADIENT_ERROR)


@every_fp8_kernel
def test_unseen_keys_have_no_effect_in_either_pass(kernel):
    q, k, v = inputs(kernel.device, 300, 300, 128, 1)
    options = {"cu_seqlens": offsets(kernel.device, [130, 90], start=10), "deterministic": True}
    results = []
    for filler in (0, math.nan):
        operands = [q, *with_unseen(filler, q, k, v, cu_seqlens=options["cu_seqlens"])]
        result = forward(kernel, operands, **options)
        gradients = backward(kernel, operands, result, grad_dtype=torch.float32, **options)
        scales = {"weight_scale": scalar(q.device, 400), "product_scale": scalar(q.device, 1e6)}
        coarse = backward(kernel, operands, result, grad_dtype=torch.float32, **scales, **options)
        results.append([*result, *gradients.operands, *coarse.operands])
    for clean, spoiled in zip(*results, strict=True):
        assert_same_codes(spoiled, clean)


@every_fp8_kernel
@pytest.mark.parametrize("operand", range(3))
def test_a_nan_is_not_hidden(kernel, operand):
    operands = inputs(kernel.device, 100, 200, 128)
    operands[operand].view(torch.uint8)[1, 0, 70, 3] = 0x7F
    spoiled = forward(kernel, operands).out.float().isnan()
    assert spoiled[1, 0, 70].any()
    assert not spoiled[0].any()


@every_fp8_kernel
def test_rows_under_a_huge_negative_bias_are_averages(kernel):
    operands = inputs(kernel.device, 70, 128, 64)
    bias = torch.zeros(70, 128, device=kernel.device)
    bias[50:] = -1e12
    result = forward(kernel, operands, out_dtype=torch.float32, bias=bias)
    assert (result.peaks[:, :, 50:] * 128 - 1).abs().max() < 1e-4
    amax = scalar(kernel.device, 0)
    backward(kernel, operands, result, bias=bias, product_amax=amax)
    reference = reference_of(operands, {"bias": bias})
    assert amax.item() == pytest.approx(reference.product_amax, rel=PEAK_ERRORS["fast"])


@every_fp8_kernel
@pytest.mark.parametrize("spread", [0, 0.03, 0.1, 0.3])
def test_nearly_flat_rows_keep_their_statistics(kernel, spread):
    """As at the start of training. All weights of a row then round the same way."""
    operands, options = inputs(kernel.device, 100, 700, 64), {"scale": spread / 8}
    result = forward(kernel, operands, out_dtype=torch.float32, **options)
    reference = reference_of(operands, options)
    assert relative_error(result.out, reference.out) < OUTPUT_ERRORS[kernel.precision]
    assert_statistics(result, reference, min(PEAK_ERRORS[kernel.precision], 0.025))


@every_fp8_kernel
@pytest.mark.parametrize("scale", [1e-40, 20, 3e3, 1e5, 1e12, 1e33])
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_of_any_size_find_their_key(kernel, scale, sign):
    """Small integers, whose products are exact. Every row has one key that leads by 1."""
    q, k, v = [torch.zeros(1, 1, 300, 64, device=kernel.device) for _ in range(3)]
    tokens = torch.arange(300, device=kernel.device)
    q[..., 0], k[..., 0], v[0, 0, tokens, tokens % 64] = 7 * sign, 13, 1
    for digit, first in ((tokens % 20, 1), (tokens // 20, 21)):
        q[0, 0, tokens, first + digit] = k[0, 0, tokens, first + digit] = 1
    operands, options = [x.to(E4M3) for x in (q, k, v)], {"scale": scale, "causal": True}
    result = fp8.attention(operands, out_dtype=torch.float32, **kernel.forcing, **options)
    reference = expected(q, k, v, q, **options)
    assert relative_error(result.out, reference.out) < OUTPUT_ERRORS[kernel.precision]
    torch.testing.assert_close(result.peaks.double(), reference.peaks, rtol=0.07, atol=0)
    lse = reference.row_max - reference.peaks.log()
    torch.testing.assert_close(result.lse.double(), lse, rtol=1e-6, atol=0.07)


def test_the_planners_kernels_agree_on_large_scores(device):
    """If the passes took their scores differently, no row of weights would sum to 1."""
    q, k, v = [saturated(x.float() + 120, E4M3) for x in inputs(device, 100, 60, 64)]
    scales = {"descale": scalar(device, DESCALE)}
    result = fp8.attention([q, k, v], out_dtype=torch.float32, **scales)
    ones = saturated(torch.ones_like(result.out), E5M2)
    found = fp8.attention_backward(ones, [q, k, v], *result[:2], grad_dtype=torch.float32, **scales)
    assert (found.operands[2].sum(2) / 100 - 1).abs().max() < 2e-3


@every_family
def test_a_row_with_no_keys_at_all(kernel):
    result = forward(kernel, inputs(kernel.device, 10, 0, 64))
    assert not result.out.float().any()
    assert not result.peaks.any()


def test_earlier_larger_amaxes_stay(device):
    operands, amaxes = inputs(device, 20, 30, 64), [scalar(device, 1e30) for _ in range(4)]
    result = fp8.attention(operands, out_amax=amaxes[0], weight_amax=amaxes[1])
    fp8.attention_backward(
        gradient_for(result.out), operands, *result[:2], grad_amax=amaxes[2], product_amax=amaxes[3]
    )
    assert all(amax == scalar(device, 1e30) for amax in amaxes)


@pytest.mark.kernels(device="cpu", precision=["balanced", "fast"])
def test_a_kernel_with_int8_scores_refuses(kernel):
    with refusal(UnsupportedError, kernel.name, "INT8"):
        forward(kernel, inputs("cpu", 20, 30, 64))


def test_an_fp8_gradient_serves_the_plain_backward_pass_too(device):
    q, k, v = [x.bfloat16() * DESCALE for x in inputs(device, 70, 130, 64)]
    out, lse = foveal.attention(q, k, v, return_lse=True)
    gradients = foveal.attention_backward(gradient_for(q), q, k, v, out, lse)
    for actual, exact in zip(gradients, expected(q, k, v, gradient_for(q)).gradients, strict=False):
        assert relative_error(actual, exact) < GRADIENT_ERROR


def test_bad_input_is_refused_and_raises_no_amax():
    q, k, v = inputs("cpu", 20, 30, 64)
    amax = scalar("cpu", 0)
    for operands, options, phrases in [
        (q, {}, ["(q, k, v), (q, kv) or (qkv,)"]),
        ([q], {}, ["qkv has shape [2, 2, 20, 64]", "[3, batch"]),
        ([q, k, v], {"weight_amax": torch.zeros(2)}, ["weight_amax is [2]", "one float32"]),
        ([q, k, v], {"descale": 0.5}, ["descale is a float"]),
        ([q, k, v], {"out_dtype": torch.int8}, ["out_dtype is torch.int8"]),
        ([q, k, v], {"dropout": 0.5}, ["dropout_state"]),
        ([q.half(), k.half(), v.half()], {"descale": torch.ones(1)}, ["FP8"]),
    ]:
        with refusal(InvalidArgumentError, *phrases):
            fp8.attention(operands, out_amax=amax, **options)
    with refusal(TypeError, "softcap"):
        fp8.attention([q, k, v], softcap=1.0)
    result = fp8.attention([q, k, v])
    with refusal(InvalidArgumentError, "there is no bias"):
        fp8.attention_backward(q, [q, k, v], *result[:2], grad_amax=amax, bias_gradient=True)
    one = torch.ones(1)
    scales = {"weight_scale": one, "product_scale": one}
    with refusal(InvalidArgumentError, "scale is 'a'"):
        fp8.attention_backward(q, [q, k, v], *result[:2], scale="a", **scales)
    with refusal(InvalidArgumentError, "dim"):
        fp8.attention_backward(q, [q[..., :0], k[..., :0], v], *result[:2], **scales)
    with refusal(InvalidArgumentError, "weight_scale and product_scale"):
        fp8.attention_backward(q, [q, k, v], *result[:2], grad_amax=amax, weight_scale=one)
    with refusal(InvalidArgumentError, "weight_scale is for FP8"):
        fp8.attention_backward(
            q.half(), [q, k, v], *result[:2], product_amax=amax, weight_scale=one, product_scale=one
        )
    assert amax == 0
