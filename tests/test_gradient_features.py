"""Gradients with masks, sequences and score terms, and through the log-sum-exp and `merge`."""

import math

import pytest
import torch

import foveal
from support.accuracy import assert_same
from support.features import additive, integers, normal, offsets, random_mask, slopes, with_unseen
from support.gradients import (
    assert_gradients_accurate,
    backward_precision,
    by_kernel,
    check_gradients,
    output_gradient,
)
from support.kernels import EXACT_OR_CPU_BALANCED, random_inputs
from support.refusals import refusal

exact = pytest.mark.kernels(precision="exact")
exact_or_cpu_balanced = pytest.mark.kernels(name=EXACT_OR_CPU_BALANCED)
QUERIES, KEYS = 150, 200


def inputs(kernel, **shape):
    return kernel.inputs(QUERIES, KEYS, **{"heads": 4, "kv_heads": 2} | shape)


FEATURES = {
    "window": lambda device: {"window": (40, 9), "diagonal": 20, "scale": -0.1},
    "block_mask": lambda device: {
        "mask": foveal.BlockMask(random_mask(device, 4, 3, 4), (50, 64)),
    },
    "additive_mask": lambda device: {
        "mask": additive(random_mask(device, 2, 1, QUERIES, KEYS)) + normal(device, KEYS),
    },
    "alibi_and_sinks": lambda device: {
        "causal": "bottom_right",
        "alibi_slopes": slopes(device, 2, 4),
        "sinks": 2 + normal(device, 4),
    },
    "capped_early_bias": lambda device: {
        "softcap": 2.0,
        "bias": 8 * normal(device, 4, QUERIES, KEYS),
        "bias_before_scale": True,
    },
}


@exact_or_cpu_balanced
@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature(kernel, feature):
    check_gradients(kernel, *inputs(kernel), **FEATURES[feature](kernel.device))


@pytest.mark.kernels(precision="balanced")
def test_int8_scores_with_terms_that_notice_the_mean_of_k(kernel):
    q, k, v = inputs(kernel)
    options = FEATURES["alibi_and_sinks"](kernel.device) | {"softcap": 5.0, "scale": -0.1}
    check_gradients(kernel, q, k + 1, v, **options)


@exact_or_cpu_balanced
@pytest.mark.parametrize(
    "shape", [(2, 4, QUERIES, KEYS), (QUERIES, KEYS), (2, 1, 1, KEYS), (4, QUERIES, 1)], ids=str
)
def test_a_bias_is_summed_over_its_broadcast_axes(kernel, shape):
    bias = normal(kernel.device, *shape, dtype=torch.bfloat16)
    assert check_gradients(kernel, *inputs(kernel), bias=bias)["bias"].dtype == bias.dtype


def test_a_bias_is_the_only_input_that_needs_a_gradient(kernel):
    q, k, v = inputs(kernel)
    bias = normal(kernel.device, QUERIES, KEYS, dtype=torch.bfloat16).requires_grad_()
    kernel(q, k, v, bias=bias).backward(grad_out := output_gradient(q, v))
    precision = backward_precision(kernel, q, k, v, bias=bias)
    found = {"bias": bias.grad}
    assert_gradients_accurate(found, q, k, v, grad_out, precision=precision, bias=bias)


@exact_or_cpu_balanced
def test_a_prepared_mask(kernel):
    q, k, v = inputs(kernel)
    mask, grad_out = random_mask(kernel.device, QUERIES, KEYS), output_gradient(q, v)
    found = by_kernel(kernel, q, k, v, grad_out, mask=foveal.prepare_mask(mask))
    precision = backward_precision(kernel, q, k, v, mask=mask)
    assert_gradients_accurate(found.gradients, q, k, v, grad_out, precision=precision, mask=mask)


@exact_or_cpu_balanced
def test_fp8_inputs_in_an_explicit_call(kernel):
    scales = {"q_scale": 1 + slopes(kernel.device, 4), "v_scale": 2 + slopes(kernel.device, 2, 2)}
    check_gradients(kernel, *inputs(kernel, dtype=torch.float8_e4m3fn), **scales)


@pytest.mark.kernels(precision=("exact", "balanced"))
def test_rows_that_see_no_key(kernel):
    mask = torch.ones(8, 8, dtype=torch.bool, device=kernel.device)
    mask[4:] = False
    q, k, v = kernel.inputs(8, 8, batch=8)
    grad_lse = normal(kernel.device, *q.shape[:3])
    assert not check_gradients(kernel, q, k, v, None, grad_lse, mask=mask)["q"][:, :, 4:].any()


@pytest.mark.kernels(precision=("exact", "fast"))
@pytest.mark.parametrize("hidden_by", ["mask", "key_lengths", "window"])
def test_unseen_keys_hold_nan(kernel, hidden_by):
    options = {
        "mask": {"mask": random_mask(kernel.device, QUERIES, KEYS, keep=0.02)},
        "key_lengths": {"key_lengths": integers(kernel.device, [77, 0])},
        "window": {"window": (20, 0), "diagonal": 35},
    }[hidden_by]
    q, k, v = inputs(kernel)
    k, v = with_unseen(math.nan, q, k, v, **options)
    found = check_gradients(kernel, q, k, v, **options)
    assert k.isnan().any()
    assert not found["k"][k.isnan()].any()
    assert not found["v"][v.isnan()].any()


@pytest.mark.kernels(precision=("exact", "balanced"))
@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize(("queries", "keys"), [([0, 1, 0, 1], [0, 3, 0, 5]), ([0, 40], [50, 60])])
def test_empty_sequences(kernel, queries, keys, dim):
    tensors = kernel.inputs(sum(queries), sum(keys), batch=1, heads=8, dim=dim)
    cu_seqlens = (offsets(kernel.device, queries), offsets(kernel.device, keys))
    found = check_gradients(kernel, *tensors, cu_seqlens=cu_seqlens)
    assert not any(found[name][:, :, : keys[0]].any() for name in "kv")


@pytest.mark.kernels(precision=("exact", "fast"))
def test_spare_tokens_hold_nan(kernel):
    q, k, v = kernel.inputs(946, 946, batch=1, heads=1)
    grad_out = output_gradient(q, v)
    for x in (q, k, v, grad_out):
        x[:, :, 944:] = math.nan
    options = {"cu_seqlens": integers(kernel.device, [0, 144, 432, 944]), "causal": True}
    out, lse = kernel(q, k, v, return_lse=True, **options)
    targets = {f"grad_{name}": torch.full_like(q, math.nan) for name in "qkv"}
    found = foveal.attention_backward(
        grad_out, q, k, v, out, lse, **targets, **options, **kernel.backward_forcing
    )[:3]
    assert not any(x[:, :, 944:].any() for x in found)
    options["precision"] = backward_precision(kernel, q, k, v, **options)
    assert_gradients_accurate(dict(zip("qkv", found, strict=True)), q, k, v, grad_out, **options)


def test_a_loss_on_the_log_sum_exp_alone(kernel):
    q, k, v = (x.requires_grad_() for x in inputs(kernel))
    _, lse = kernel(q, k, v, return_lse=True)
    lse.sum().backward()
    found = {"q": q.grad, "k": k.grad, "v": v.grad}
    roots = 0 * output_gradient(q, v), torch.ones_like(lse)
    assert_gradients_accurate(found, q, k, v, *roots, precision=backward_precision(kernel, q, k, v))


@exact
def test_merged_halves_have_the_gradients_of_one_call(kernel):
    q, k, v = kernel.inputs(256, 256, batch=1, dim=64)
    k[:, :, :128] += 3
    k[:, :, 128:] -= 3
    q, k, v = (x.requires_grad_() for x in (q, k, v))
    halves = zip(k.chunk(2, dim=2), v.chunk(2, dim=2), strict=True)
    parts = [kernel(q, *half, return_lse=True) for half in halves]
    gradients = output_gradient(q, v), normal(kernel.device, *q.shape[:3])
    torch.autograd.backward(foveal.merge(*zip(*parts, strict=True)), gradients)
    assert_gradients_accurate({"q": q.grad, "k": k.grad, "v": v.grad}, q, k, v, *gradients)


def test_the_gradients_of_merge(device):
    outputs = torch.stack([normal(device, 2, 3, 9, 8, seed=seed) for seed in range(3)])
    lses = 3 * normal(device, 3, 2, 3, 9)
    gradients = normal(device, 2, 3, 9, 8, seed=5), normal(device, 2, 3, 9, seed=6)
    lses[0, :, :, :4] = -math.inf
    wide = [x.double().requires_grad_() for x in (outputs, lses)]
    merged = (wide[1].softmax(0)[..., None] * wide[0]).sum(0), wide[1].logsumexp(0)
    expected = [x.float() for x in torch.autograd.grad(merged, wide, gradients)]

    lses[:, :, :, 0] = -math.inf  # A row that no part has anything for.
    expected[0][:, :, :, 0] = expected[1][:, :, :, 0] = 0
    outputs[lses == -math.inf] = math.nan
    parts = outputs.requires_grad_(), lses.requires_grad_()
    merged = foveal.merge(outputs.unbind(), lses.unbind())
    found = torch.autograd.grad(merged, parts, gradients, create_graph=True)
    torch.testing.assert_close(list(found), expected)
    with refusal(foveal.UnsupportedError, "merge: there is no double backward"):
        found[0].sum().backward()


def test_fp8_inputs_and_block_masks_have_no_gradient_in_autograd():
    q, k, v = random_inputs("cpu", 8, 8, dtype=torch.float8_e4m3fn)
    with refusal(foveal.UnsupportedError, "k needs a gradient", "FP8", "k.detach()"):
        foveal.attention(q, k.requires_grad_(), v)
    mask = foveal.BlockMask(torch.zeros(2, 2, requires_grad=True), (4, 4))
    with refusal(foveal.UnsupportedError, "mask needs a gradient", "block mask"):
        foveal.attention(*random_inputs("cpu", 8, 8), mask=mask)


@exact
def test_deterministic_term_gradients_are_equal(kernel):
    q, k, v = inputs(kernel)
    options = {"bias": normal(kernel.device, KEYS), "sinks": normal(kernel.device, 4)}
    first, *others = (
        by_kernel(kernel, q, k, v, output_gradient(q, v), deterministic=True, **options).gradients
        for _ in range(4)
    )
    assert_same(others, [first] * 3)


@exact_or_cpu_balanced
@pytest.mark.parametrize("lowest", [-1e9, torch.finfo(torch.float32).min])
def test_the_weights_of_rows_masked_by_a_huge_number_still_sum_to_one(kernel, lowest):
    """Their log-sum-exp cannot tell how many keys share the weight. dV adds up to dO if it is 1."""
    q, k, v = inputs(kernel)
    keep = random_mask(kernel.device, QUERIES, KEYS)
    keep[::3] = False
    out = kernel(q, k, v.requires_grad_(), mask=additive(keep, hidden=lowest))
    out.sum().backward()
    rows = QUERIES * q.shape[1] / v.shape[1]
    total = v.grad.float().sum(2)
    torch.testing.assert_close(total, torch.full_like(total, rows), rtol=2**-7, atol=0)


@exact
@pytest.mark.parametrize("lowest", [-(2.0**15), -(2.0**30)])
def test_a_sink_as_low_as_a_huge_mask_has_the_weight_of_one_key(kernel, lowest):
    q, k, v = inputs(kernel)
    mask = torch.full((1, KEYS), lowest, device=kernel.device)
    sinks = torch.full((4,), lowest, device=kernel.device, requires_grad=True)
    out = kernel(torch.zeros_like(q), k, v + 1, mask=mask, sinks=sinks, scale=1.0)
    out.sum().backward()
    expected = -out.detach().float().sum((0, 2, 3)) / (KEYS + 1)
    torch.testing.assert_close(sinks.grad, expected, rtol=1e-4, atol=0)


def test_a_list_that_changes_after_the_call_does_not_reach_the_backward_pass():
    q, k, v = random_inputs("cpu", 30, 30)
    window = [3, 3]
    first, second = (foveal.attention(q.requires_grad_(), k, v, window=x) for x in (window, (3, 3)))
    window[0] = 20
    assert_same(*(torch.autograd.grad(out.sum(), q) for out in (first, second)))
