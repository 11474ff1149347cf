"""FP8 inputs with their scales, and the output's type."""

import pytest
import torch

from support.accuracy import assert_same
from support.features import normal, offsets
from support.kernels import DTYPES, FP8_DTYPES, HEAD_DIMS


def scales(device, query_shape, key_shape):
    shapes = {"q_scale": query_shape, "k_scale": key_shape, "v_scale": key_shape}
    return {
        name: (normal(device, *shape, seed=seed) / 3).exp()
        for seed, (name, shape) in enumerate(shapes.items())
    }


@pytest.mark.parametrize("out_dtype", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES + FP8_DTYPES)
def test_every_input_type_gives_every_output_type(kernel, dtype, out_dtype):
    inputs = kernel.inputs(150, 280, dim=64, dtype=dtype)
    out, _ = kernel.check(*inputs, out_dtype=out_dtype)
    given = torch.zeros_like(out)
    kernel(*inputs, out=given, return_lse=True)
    assert_same(given, out)


@pytest.mark.parametrize("dim", HEAD_DIMS)
@pytest.mark.parametrize("dtype", FP8_DTYPES)
@pytest.mark.parametrize(
    "shapes", [((), ()), ((4,), (2,)), ((2, 4), (2, 2))], ids=["tensor", "head", "sequence"]
)
def test_fp8_scales(kernel, shapes, dtype, dim):
    inputs = kernel.inputs(150, 280, heads=4, kv_heads=2, dim=dim, dtype=dtype)
    out, _ = kernel.check(*inputs, causal="bottom_right", **scales(kernel.device, *shapes))
    assert out.dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", FP8_DTYPES)
def test_fp8_inputs_that_fill_their_range(kernel, dtype):
    inputs = kernel.inputs(150, 280, dim=64, dtype=torch.float32)
    steps = [x.abs().max() / torch.finfo(dtype).max for x in inputs]
    codes = [(x / step).to(dtype) for x, step in zip(inputs, steps, strict=True)]
    kernel.check(*codes, **dict(zip(("q_scale", "k_scale", "v_scale"), steps, strict=True)))


def test_fp8_scales_come_before_softcap_and_leave_an_early_bias_alone(kernel):
    device = kernel.device
    kernel.check(
        *kernel.inputs(200, 200, batch=1, heads=4, kv_heads=2, dim=64, dtype=torch.float8_e4m3fn),
        cu_seqlens=offsets(device, [70, 0, 130]),
        bias=8 * normal(device, 200, 200),
        bias_before_scale=True,
        softcap=2.0,
        **scales(device, (3, 4), (3, 2)),
    )


@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.parametrize("dtype", FP8_DTYPES)
def test_all_256_codes_are_decoded(kernel, dtype, name):
    """Each head has one key and one code, which comes out as its score or as its value."""
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    inputs = {key: torch.zeros(1, 256, 1, 64) for key in "qkv"}
    for x in inputs.values():
        x[..., 5] = 1
    inputs = {key: x.to(dtype) for key, x in inputs.items()}
    inputs[name][0, :, 0, 5] = codes
    inputs = {key: x.to(kernel.device) for key, x in inputs.items()}
    out, lse = kernel(**inputs, scale=1.0, out_dtype=torch.float32, return_lse=True)
    decoded, expected = (out[..., 5] if name == "v" else lse).flatten().cpu(), codes.float()
    finite = expected.isfinite()
    assert_same(decoded.isfinite(), finite)
    # Neighbouring codes differ by at least a sixteenth, and by at least 2^-16.
    torch.testing.assert_close(decoded[finite], expected[finite], rtol=2**-8, atol=2**-20)
