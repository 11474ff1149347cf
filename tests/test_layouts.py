"""Strided views are read in place, and `out=` is written and nothing else."""

import math

import pytest
import torch

import foveal
from support.accuracy import assert_same
from support.kernels import DTYPES, HEAD_DIMS
from support.layouts import (
    amid_nan,
    batch_innermost,
    dim_first,
    every_other_element,
    framed,
    fused,
    misaligned,
    tokens_first,
)


@pytest.mark.parametrize("dim", HEAD_DIMS)
@pytest.mark.parametrize("layout", [tokens_first, batch_innermost, amid_nan])
def test_views_give_what_contiguous_copies_give(kernel, layout, dim):
    inputs = kernel.inputs(heads=4, kv_heads=2, dim=dim)
    assert_same(kernel(*map(layout, inputs), return_lse=True), kernel(*inputs, return_lse=True))


def test_each_input_has_its_own_layout(kernel):
    q, k, v = kernel.inputs()
    assert_same(kernel(amid_nan(q), tokens_first(k), batch_innermost(v)), kernel(q, k, v))


@pytest.mark.parametrize("causal", [False, True])
def test_slices_of_a_fused_projection(kernel, causal):
    inputs = kernel.inputs(300, 300, heads=3)
    assert_same(kernel(*fused(*inputs), causal=causal), kernel(*inputs, causal=causal))


@pytest.mark.parametrize("axis", [0, 1], ids=["batch", "heads"])
def test_keys_and_values_expanded_with_stride_zero(kernel, axis):
    q, k, v = kernel.inputs(batch=3, heads=3)
    kernel.check(q, *(x.narrow(axis, 0, 1).expand_as(x) for x in (k, v)))


def test_the_stride_of_an_axis_of_one_means_nothing(kernel):
    inputs = kernel.inputs(batch=1, heads=1)
    views = [x.as_strided(x.shape, (3, 1, *x.stride()[2:])) for x in inputs]
    assert_same(kernel(*views), kernel(*inputs))


@pytest.mark.parametrize("name", ["q", "k", "v", "out"])
@pytest.mark.parametrize("layout", [misaligned, every_other_element, dim_first])
def test_awkward_views_are_right_or_refused(kernel, layout, name):
    q, k, v = kernel.inputs(70, 136)
    arguments = {"q": q, "k": k, "v": v, "out": torch.zeros_like(q)}
    arguments[name] = layout(arguments[name])
    if not kernel.is_tuned or foveal.explain(**arguments, **kernel.forcing).kernel:
        assert_same(kernel(**arguments), kernel(q, k, v))
    else:
        with pytest.raises(foveal.UnsupportedError, match=kernel.name):
            foveal.attention(**arguments, **kernel.forcing)


@pytest.mark.kernels(family=("general", "cpu_amx", "cpu_avx512", "cpu_avx2", "cpu_portable"))
def test_float32_views_at_any_offset_and_stride(kernel):
    q, k, v = inputs = kernel.inputs(64, 64, heads=4, dim=64, dtype=torch.float32)
    expected = kernel.check(*inputs)
    for views in (
        map(misaligned, inputs, (1, 2, 3)),
        map(every_other_element, inputs),
        (q, k, dim_first(v)),
    ):
        assert_same(kernel(*views, return_lse=True), expected)


def test_the_output_is_laid_out_like_q(kernel):
    q, k, v = kernel.inputs()
    assert kernel(q, k, v).is_contiguous()
    assert kernel(tokens_first(q), k, v).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("dtype", DTYPES)
def test_inputs_are_not_modified(kernel, dtype):
    inputs = [x + 1 for x in kernel.inputs(dtype=dtype)]
    copies = [x.clone() for x in inputs]
    kernel(*inputs, causal="bottom_right", return_lse=True)
    assert_same(inputs, copies)


@pytest.mark.parametrize("causal", [False, "bottom_right"])
@pytest.mark.parametrize("dim", HEAD_DIMS)
def test_out_is_filled_and_its_surroundings_are_untouched(kernel, dim, causal):
    q, k, v = kernel.inputs(333, 100, dim=dim)
    out, buffer = framed(torch.full_like(q, math.nan))
    assert kernel(q, k, v, causal=causal, out=out) is out
    assert_same(buffer, framed(kernel(q, k, v, causal=causal))[1])


@pytest.mark.parametrize("causal", [False, "top_left", "bottom_right"])
@pytest.mark.parametrize("dim", HEAD_DIMS)
def test_out_may_be_q(kernel, dim, causal):
    q, k, v = kernel.inputs(700, 500, heads=4, kv_heads=2, dim=dim)
    k += 1  # The log-sum-exp then needs q's product with the mean key.
    expected = kernel(q, k, v, causal=causal, return_lse=True)
    _, lse = kernel(q, k, v, causal=causal, return_lse=True, out=q)
    assert_same((q, lse), expected)


def test_out_may_be_q_within_a_fused_projection(kernel):
    inputs = kernel.inputs(300, 300, heads=3)
    q, k, v = fused(*inputs)
    kernel(q, k, v, out=q)
    assert_same([q, k, v], [kernel(*inputs), *inputs[1:]])


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_out_that_overlaps_an_input_is_refused(kernel, name):
    longer = dict(zip("qkv", kernel.inputs(201, 201), strict=True))
    copies = {key: x.clone() for key, x in longer.items()}
    inputs = {key: x[:, :, :-1] for key, x in longer.items()}
    shifted = longer[name][:, :, 1:]
    for out in [shifted] if name == "q" else [shifted, inputs[name]]:
        with pytest.raises(foveal.InvalidArgumentError, match=f"out shares memory with {name}"):
            kernel(**inputs, out=out)
    assert_same(longer, copies)


def test_out_may_not_be_q_if_q_is_also_k(kernel):
    q, _, v = kernel.inputs(200, 200)
    with pytest.raises(foveal.InvalidArgumentError, match="out shares memory with k"):
        kernel(q, q, v, out=q)


def test_autograd_learns_that_out_was_overwritten(device):
    q = torch.randn(1, 1, 8, 64, dtype=torch.bfloat16, device=device)
    out = torch.zeros_like(q)
    loss = (torch.ones_like(q, requires_grad=True) * out).sum()
    foveal.attention(q, q, q, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
