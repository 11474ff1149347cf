"""A call is honoured or refused, with a message that names the cause and a way out."""

import math

import pytest
import torch
from torch.autograd import forward_ad

import foveal
from support.kernels import random_inputs
from support.processes import run_python
from support.refusals import refusal

Q_SHAPE = (2, 4, 8, 64)
KV_SHAPE = (2, 2, 16, 64)


def arguments(device="cpu"):
    return dict(zip("qkv", random_inputs(device, 8, 16, heads=4, kv_heads=2, dim=64), strict=True))


@pytest.fixture(params=[foveal.attention, foveal.explain])
def call(request):
    return request.param


@pytest.mark.parametrize(
    ("name", "shape", "cause", "way_out"),
    [
        ("k", (1, 2, 16, 64), "batch sizes differ", "expand()"),
        ("v", (3, 2, 16, 64), "batch sizes differ", "expand()"),
        ("v", (2, 2, 15, 64), "k and v differ in heads or tokens", "one value for each key"),
        ("v", (2, 4, 16, 64), "k and v differ in heads or tokens", "one value for each key"),
        ("k", (2, 2, 16, 128), "same head dim", "Put the head dim last"),
        ("q", (2, 3, 8, 64), "heads are not a multiple", "transpose(1, 2)"),
        ("q", (4, 8, 64), "needs four axes", "[batch, heads, tokens, dim]"),
        ("k", (1, 2, 2, 16, 64), "needs four axes", "[batch, heads, tokens, dim]"),
        ("out", (2, 4, 16, 64), "the result is [2, 4, 8, 64]", "leave out unset"),
    ],
)
def test_mismatched_shapes(call, name, shape, cause, way_out):
    with refusal(foveal.InvalidArgumentError, cause, way_out) as raised:
        call(**arguments() | {name: torch.zeros(shape, dtype=torch.bfloat16)})
    assert str(list(shape)) in str(raised.value)


@pytest.mark.parametrize("name", ["k", "v"])
def test_mismatched_types(call, name):
    other = torch.zeros(KV_SHAPE, dtype=torch.float16)
    with refusal(foveal.InvalidArgumentError, f"q is bfloat16 but {name} is float16", "Convert"):
        call(**arguments() | {name: other})


@pytest.mark.parametrize("dtype", [torch.float64, torch.int8, torch.float8_e4m3fnuz])
def test_unsupported_types(call, dtype):
    name = str(dtype).removeprefix("torch.")
    with refusal(foveal.UnsupportedError, f"q is {name}", "Convert it to bfloat16"):
        call(**{key: x.to(dtype) for key, x in arguments().items()})


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["k", "v", "out"])
def test_mismatched_devices(call, name):
    other = torch.zeros(Q_SHAPE if name == "out" else KV_SHAPE, dtype=torch.bfloat16)
    with refusal(foveal.InvalidArgumentError, f"q is on cuda:0 but {name} is on cpu", "Move them"):
        call(**arguments("cuda") | {name: other})


def test_unsupported_device(call):
    with refusal(foveal.UnsupportedError, "k is on a meta device", "Move it"):
        call(**arguments() | {"k": arguments("meta")["k"]})


@pytest.mark.gpu
def test_a_head_dim_that_no_gpu_kernel_takes():
    with refusal(foveal.UnsupportedError, "limit of 512", "scaled_dot_product_attention"):
        foveal.attention(*random_inputs("cuda", 8, 16, dim=513))


@pytest.mark.parametrize(
    ("option", "value", "cause", "way_out"),
    [
        ("precision", "fp8", "precision is 'fp8'", '"exact", "balanced" or "fast"'),
        ("precision", None, "precision is None", '"exact", "balanced" or "fast"'),
        ("kernel", "turbo", 'no kernel "turbo"', "cpu_portable_exact"),
        ("kernel", "", "kernel is ''", "foveal.explain"),
        ("causal", "lower", "causal is 'lower'", '"top_left" or "bottom_right"'),
        ("causal", True, "ambiguous for 8 queries and 16 keys", 'causal="bottom_right"'),
        ("scale", "1", "scale is '1'", "Pass a number"),
        ("scale", True, "scale is True", "Pass a number"),
        ("return_lse", "no", "return_lse is 'no'", "True or False"),
        ("scale", math.nan, "must be finite", "Leave it unset"),
        ("scale", 1e39, "fit float32", "Leave it unset"),
        ("scale", torch.tensor(0.5), "scale is a tensor", "float(scale)"),
        ("v", [[1.0]], "v is a list", "torch.Tensor"),
    ],
)
def test_meaningless_options(call, option, value, cause, way_out):
    with refusal(foveal.InvalidArgumentError, cause, way_out):
        call(**arguments() | {option: value})


@pytest.mark.parametrize("keyword", ["attn_mask", "is_causal", "sm_scale"])
def test_an_unknown_keyword_is_not_dropped(call, keyword):
    with refusal(TypeError, keyword):
        call(**arguments(), **{keyword: True})


def test_values_with_no_channels(call):
    given = arguments()
    with refusal(foveal.InvalidArgumentError, "v needs a head dim above 0"):
        call(**given | {"v": given["v"][..., :0]}, return_lse=True)


def test_an_expanded_out(call):
    out = torch.zeros(64, dtype=torch.bfloat16).expand(Q_SHAPE)
    with refusal(foveal.InvalidArgumentError, "elements of out share memory", "not expanded"):
        call(**arguments(), out=out)


def test_a_forced_kernel_may_not_break_the_precision_asked_for():
    with refusal(foveal.UnsupportedError, 'needs precision="fast"', "leave kernel unset"):
        foveal.attention(**arguments(), kernel="cpu_portable_fast", precision="balanced")


def test_a_forced_kernel_of_another_device():
    with refusal(foveal.UnsupportedError, "the tensors are on cpu", "leave kernel unset"):
        foveal.attention(**arguments(), kernel="hopper_exact")


@pytest.mark.parametrize("name", ["q", "k", "v", "out"])
def test_no_gradient_passes_through_out(name):
    tensors = arguments() | {"out": torch.zeros(Q_SHAPE, dtype=torch.bfloat16)}
    tensors[name].requires_grad_()
    with refusal(foveal.UnsupportedError, "needs a gradient", "torch.no_grad()"):
        foveal.attention(**tensors)
    with torch.no_grad():
        assert foveal.attention(**tensors).any()


def test_a_forward_mode_tangent():
    q, k, v = arguments().values()
    with forward_ad.dual_level(), refusal(foveal.UnsupportedError, "q needs a gradient", "detach"):
        foveal.attention(forward_ad.make_dual(q, torch.ones_like(q)), k, v)


def test_inference_mode_is_accepted():
    expected = foveal.attention(**arguments())
    with torch.inference_mode():
        q, k, v = arguments().values()
        assert torch.equal(foveal.attention(q, k, v, out=q), expected)


def test_a_sparse_tensor(call):
    q, k, v = arguments().values()
    with refusal(foveal.UnsupportedError, "k is sparse", "dense copy"):
        call(q, k.to_sparse(), v)


@pytest.mark.parametrize(
    ("ours", "standard"),
    [
        (foveal.InvalidArgumentError, ValueError),
        (foveal.UnsupportedError, NotImplementedError),
        (foveal.BackendError, RuntimeError),
    ],
)
def test_errors_are_caught_as_ours_and_as_pythons(ours, standard):
    assert issubclass(ours, foveal.FovealError)
    assert issubclass(ours, standard)


@pytest.mark.parametrize(
    "statement",
    [
        pytest.param(
            "foveal._core.programs(foveal._core.described_gpu(80))[0].cubin()", id="compiling"
        ),
        pytest.param("foveal.attention(*[x.cuda()] * 3)", id="attention", marks=pytest.mark.gpu),
    ],
)
def test_a_missing_nvrtc(statement, tmp_path):
    missing = tmp_path / "libnvrtc.so"
    code = f"""
        import torch, foveal
        x = torch.ones(1, 1, 8, 64, dtype=torch.bfloat16)
        assert torch.equal(foveal.attention(x, x, x), x), "the CPU needs no NVRTC"
        try:
            {statement}
        except foveal.BackendError as error:
            print(error)
    """
    message = run_python(code, FOVEAL_NVRTC=missing)
    for phrase in ("NVRTC", "not found", str(missing), "Set FOVEAL_NVRTC", "pip install"):
        assert phrase in message
