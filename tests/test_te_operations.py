"""Transformer Engine's casts, products and scaling. The native tests cover the arithmetic."""

import pytest
import torch

from foveal import InvalidArgumentError
from foveal.compat import transformer_engine as te
from support.features import normal
from support.fp8 import E4M3, E5M2, assert_rounded, assert_same_codes, gelu, gelu_slope
from support.refusals import refusal

FORWARD, BACKWARD = te.DType.kFloat8E4M3, te.DType.kFloat8E5M2
SLOT = te.FP8FwdTensors.GEMM2_INPUT
SCALE, DESCALE = 24, 0.5  # No reciprocals, so that a test tells which was used.


@pytest.fixture
def meta(device):
    meta = te.FP8TensorMeta(length=2, device=device)
    meta.scale[SLOT], meta.scale_inv[SLOT] = SCALE, DESCALE
    before = meta.scale.clone(), meta.scale_inv.clone()
    yield meta
    assert all(map(torch.equal, (meta.scale, meta.scale_inv), before))


def assert_quantized(stored, y, meta, dtype=E4M3):
    assert stored.dtype == torch.uint8
    assert_rounded(stored.view(dtype), SCALE * y.double(), 1e-3)
    amaxes = torch.zeros_like(meta.amax_history)
    amaxes[0, SLOT] = y.abs().max()
    torch.testing.assert_close(meta.amax_history, amaxes)


def small_integers(device, *shape, seed=1):
    return (2 * normal(device, *shape, seed=seed)).round().clamp(-4, 4)


def test_the_enums_and_tables():
    assert [(x.name, int(x)) for x in te.DType] == [
        ("kByte", 0),
        ("kInt32", 1),
        ("kFloat32", 3),
        ("kFloat16", 4),
        ("kBFloat16", 5),
        ("kFloat8E4M3", 6),
        ("kFloat8E5M2", 7),
    ]
    assert (te.FP8FwdTensors.GEMM2_OUTPUT, te.FP8BwdTensors.GRAD_INPUT2) == (5, 3)
    assert te.UbufOverlapAlgo.SPLIT_PIPELINED_RS == 3
    assert all(te.TORCH_DType[kind] == dtype for dtype, kind in te.TE_DType.items())
    assert te.TORCH_DType[FORWARD] == te.TORCH_DType[BACKWARD] == torch.uint8
    assert te.TORCH_DType[te.DType.kInt32] == torch.int32


def test_casts_both_ways(device, meta):
    x = normal(device, 2, 5, 7).requires_grad_()
    stored = te.cast_to_fp8(x, meta, SLOT, FORWARD)
    assert_quantized(stored, x.detach(), meta)
    out = torch.zeros_like(stored)
    assert te.cast_to_fp8(x, meta, SLOT, FORWARD, out) is None
    assert torch.equal(out, stored)
    back = te.cast_from_fp8(stored, meta, SLOT, FORWARD, te.DType.kBFloat16)
    assert_same_codes(back, stored.view(E4M3).bfloat16() * DESCALE)


@pytest.mark.parametrize(
    "given", [(), ("cast_out",), ("transpose_out",), ("cast_out", "transpose_out")]
)
def test_cast_with_transpose_fills_any_buffer(device, meta, given):
    x = normal(device, 5, 7, dtype=torch.float16)
    shapes = {"cast_out": (5, 7), "transpose_out": (7, 5)}
    buffers = {name: x.new_zeros(shapes[name], dtype=torch.uint8) for name in given}
    result = te.fp8_cast_transpose_fused(x, meta, SLOT, BACKWARD, **buffers)
    assert (result is None) == (len(given) == 2)
    codes, transposed = result or buffers.values()
    assert codes is buffers.get("cast_out", codes)
    assert transposed is buffers.get("transpose_out", transposed)
    assert_quantized(codes, x, meta, E5M2)
    assert torch.equal(transposed, codes.T)


@pytest.mark.parametrize("through_gelu", [False, True])
def test_bias_gradients(device, meta, through_gelu):
    x, z = [normal(device, 9, 13, dtype=torch.bfloat16, seed=seed) for seed in (1, 2)]
    if through_gelu:
        y = x * gelu_slope(z)
        sums, codes, transposed = te.fp8_cast_transpose_bgrad_dgelu_fused(
            x, z, meta, SLOT, BACKWARD
        )
    else:
        y = x.double()
        sums, codes, transposed = te.fp8_cast_transpose_bgrad_fused(x, meta, SLOT, BACKWARD)
    assert sums.dtype == x.dtype
    assert_rounded(sums, y.sum(0), 1e-5)
    sums, again = te.fp8_transpose_bgrad_fused(codes, meta, SLOT, BACKWARD, torch.float32)
    assert_rounded(sums, codes.view(E5M2).double().sum(0) * DESCALE, 1e-4)
    assert torch.equal(transposed, codes.T)
    assert torch.equal(again, codes.T)
    assert_quantized(codes, y, meta, E5M2)


def test_gelu(device, meta):
    x = normal(device, 9, 13)
    assert_quantized(te.fp8_gelu(x, meta, SLOT, FORWARD), gelu(x), meta)


@pytest.mark.parametrize("centred", [False, True])
def test_layer_norms(device, meta, centred):
    x, weight, bias = normal(device, 9, 13), normal(device, 13, seed=2), normal(device, 13, seed=3)
    y = torch.nn.functional.layer_norm(
        x.double(), [13], weight.double() + centred, bias.double(), 0.1
    )
    codes = te.layernorm_fwd_fp8_inf(x, weight, bias, 0.1, meta, SLOT, FORWARD, centred)
    assert_quantized(codes, y, meta)
    meta.amax_history[0, SLOT], ln_out = 99, torch.zeros_like(codes)
    out, mu, rsigma = te.layernorm_fwd_fp8(
        x, weight, bias, 0.1, meta, SLOT, FORWARD, 1, centred, ln_out
    )
    assert out is ln_out
    assert torch.equal(out, codes)
    assert meta.amax_history[0, SLOT] == 99
    torch.testing.assert_close((mu, rsigma), (x.mean(1), (x.var(1, correction=0) + 0.1).rsqrt()))
    assert_rounded(te.layernorm_fwd_inf(x, weight, bias, 0.1, centred), y, 1e-5)


def fp8_product(meta, out_dtype=torch.float32, **options):
    """The result, and the exact product."""
    a, b = (
        small_integers(meta.scale.device, 7, 20),
        small_integers(meta.scale.device, 5, 20, seed=2),
    )
    descales = meta.scale.new_tensor([9, 0.125])
    left = (a.to(E4M3).view(torch.uint8), descales, 1, FORWARD)
    right = (b.to(E5M2).view(torch.uint8), meta.scale_inv, SLOT, BACKWARD)
    workspace = a.new_empty(4 << 20, dtype=torch.uint8)
    return te.fp8_gemm(*left, *right, out_dtype, workspace, **options), (b @ a.T).double() / 16


def test_fp8_gemm(device, meta):
    bias = small_integers(device, 7, seed=3).half()
    out, z = fp8_product(meta, bias=bias)
    assert_same_codes(out, z.float())
    assert fp8_product(meta, out=out, accumulate=True, use_split_accumulator=True)[0] is None
    assert_same_codes(out, 2 * z.float())
    gelu_input, _ = fp8_product(meta, out=out, gelu=True, bias=bias, use_bias=True)
    assert_same_codes(gelu_input, (z + bias).half())
    assert_rounded(out, gelu(z + bias), 1e-5)
    (_, gelu_input), _ = fp8_product(meta, gelu=True)
    assert gelu_input.dtype == torch.bfloat16
    assert_same_codes(fp8_product(meta, gelu=True, bias=bias)[0][1], z.half())


def test_fp8_gemm_to_fp8(meta):
    options = {"D_dtype": FORWARD, "fp8_meta_tensor": meta, "out_index": SLOT}
    out, z = fp8_product(meta, torch.uint8, **options)
    assert_quantized(out, z, meta)
    with refusal(InvalidArgumentError, "accumulate"):
        fp8_product(meta, torch.uint8, out=out, accumulate=True, **options)


@pytest.mark.parametrize("layout", ["TN", "NN", "NT"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_gemm_in_every_mode(device, layout, dtype):
    left, right, bias, z = [
        small_integers(device, *shape, seed=seed).to(dtype)
        for seed, shape in enumerate([(5, 11), (11, 7), (7,), (5, 7)])
    ]
    a, b = right.T if layout == "TN" else right, left.T if layout == "NT" else left
    product = left.double() @ right.double()

    def run(**options):
        return te.gemm(
            a.contiguous(), b.contiguous(), dtype, a.new_empty(0), layout=layout, **options
        )

    out, grad_bias, gelu_input = run(bias=bias, grad=True, gelu_input=z)
    assert_same_codes(out, product.to(dtype))
    assert grad_bias.numel() == gelu_input.numel() == 0

    out, _, gelu_input = run(bias=bias, use_bias=True, gelu=True)
    assert_same_codes(gelu_input, (product + bias).to(dtype))
    assert_rounded(out, gelu(product + bias), 1e-5)

    total = torch.ones(5, 7, device=device)
    out, grad_bias, _ = run(grad=True, use_bias=True, out=total, accumulate=True)
    assert out is None
    assert_same_codes(total, (product + 1).float())
    assert torch.equal(grad_bias, left.float().sum(1))

    out, grad_bias, _ = run(grad=True, use_bias=True, gelu=True, gelu_input=z)
    assert_rounded(out, product * gelu_slope(z), 1e-4)
    assert_rounded(grad_bias, (product * gelu_slope(z)).sum(0), 1e-3)


def updated(device, history, forward=True, calls=1, keeps=False, **recipe):
    meta = te.FP8TensorMeta()
    meta.amax_history = torch.tensor(history, dtype=torch.float32, device=device)
    meta.scale, meta.scale_inv = [torch.full_like(meta.amax_history[0], x) for x in (2, 7)]
    key = "scaling_fwd" if forward else "scaling_bwd"
    fp8_meta = {"recipe": te.DelayedScaling(**recipe), key: meta}
    fp8_meta[f"{key}_non_weight_mask"] = torch.tensor([True, False], device=device)
    for _ in range(calls):
        te.amax_and_scale_update(fp8_meta, forward, update_weight_scale_inv=not keeps)
    return meta.scale.tolist(), meta.scale_inv.tolist(), meta.amax_history.tolist()


def test_the_update(device):
    history, moved = [[7, float("inf")], [28, 0], [14, 0]], [[0, 0], [14, 0], [7, float("inf")]]
    assert updated(device, history) == ([16, 2], [1 / 16, 0.5], moved)
    assert updated(device, history, keeps=True)[1] == [1 / 16, 7]
    assert updated(device, history, amax_compute_algo="most_recent", margin=1)[0] == [32, 2]
    assert updated(device, history, forward=False)[0] == [2048, 2]
    assert updated(device, history, forward=False, fp8_format=te.Format.E4M3)[0] == [16, 2]
    assert updated(device, history, amax_compute_algo=lambda rows: rows[2])[0] == [32, 2]
    assert updated(device, history, calls=2, interval=2)[2] == moved
    assert updated(device, history, calls=3, interval=2) == updated(device, history, calls=2)


def test_the_update_with_a_rule_of_ones_own(device):
    def rule(amax, scale, fp8_max, recipe):
        return fp8_max / amax + scale + recipe.margin

    result = updated(device, [[7, 448], [224, 0]], margin=4, scaling_factor_compute_algo=rule)
    assert result == ([8, 7], [0.125, pytest.approx(1 / 7)], [[0, 0], [7, 448]])


def test_bad_input_is_refused():
    meta, x = te.FP8TensorMeta(slots=4), torch.ones(3, 3)
    state = {"recipe": te.DelayedScaling(), "scaling_fwd": meta}
    for call, phrase in [
        (lambda: te.DelayedScaling(fp8_format=te.Format.E5M2), "Format.HYBRID"),
        (lambda: te.DelayedScaling(amax_compute_algo="mean"), "'mean'"),
        (lambda: te.amax_and_scale_update(state, True, False), "scaling_fwd_non_weight_mask"),
        (lambda: te.cast_to_fp8(x, meta, 4, FORWARD), "no slot 4"),
        (lambda: te.cast_to_fp8(x, meta, -1, FORWARD), "no slot -1"),
        (lambda: te.cast_to_fp8(x, meta, 0, te.DType.kFloat16), "no FP8 type"),
        (lambda: te.cast_from_fp8(x, meta, 0, FORWARD, te.DType.kFloat16), "inp is torch.float32"),
        (lambda: te.gemm(x, x.half(), x.dtype, x), "B is torch.float16"),
        (lambda: te.gemm(x, x, x.dtype, x, layout="TT"), "layout is 'TT'"),
        (lambda: te.gemm(x, x, x.dtype, x, use_bias=True), "no bias"),
        (lambda: te.gemm(x, x, x.dtype, x, gelu=True, grad=True), "gelu_input"),
        (lambda: fp8_product(meta, torch.uint8, D_dtype=FORWARD), "out_index"),
        (lambda: fp8_product(meta, D_dtype=FORWARD), "Store FP8 as torch.uint8"),
    ]:
        with refusal(AssertionError, phrase):
            call()
    with refusal(InvalidArgumentError, "no out to add to"):
        te.gemm(x, x, x.dtype, x, accumulate=True)
    with refusal(AssertionError, "needs a UbufCommOverlap"):
        te.gemm(x, x, x.dtype, x, ub_algo=te.UbufOverlapAlgo.BULK_OVERLAP_AG)
    assert not meta.amax_history.any()
