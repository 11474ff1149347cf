"""The gradients of q, k and v, and how autograd and explicit calls ask for them."""

import math

import pytest
import torch

import foveal
from foveal._yardstick import error_percent
from support.accuracy import assert_same
from support.features import normal
from support.gradients import (
    assert_gradients_accurate,
    by_formula,
    by_kernel,
    check_gradients,
    output_gradient,
)
from support.kernels import EXACT_OR_CPU_BALANCED, GPU_SM, TABLE, planned_precision, random_inputs
from support.layouts import amid_nan, dim_first, fused, misaligned, tokens_first
from support.refusals import refusal

exact = pytest.mark.kernels(precision="exact")
exact_or_balanced = pytest.mark.kernels(precision=("exact", "balanced"))
exact_or_cpu_balanced = pytest.mark.kernels(name=EXACT_OR_CPU_BALANCED)
eight_bit = pytest.mark.kernels(precision=("balanced", "fast"))
BUDGET_PERCENT = {"balanced": 3, "fast": 8}


def leaves(tensors):
    return [x.detach().requires_grad_() for x in tensors]


def finished_call(device="cpu", **options):
    """The positional arguments of `attention_backward`."""
    q, k, v = random_inputs(device, 40, 50, heads=4, kv_heads=2)
    out, lse = foveal.attention(q, k, v, return_lse=True, **options)
    return {"grad_out": output_gradient(q, v), "q": q, "k": k, "v": v, "out": out, "lse": lse}


@exact
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dim", [40, 64, 80, 96, 128])
def test_head_dims(kernel, dim, dtype):
    check_gradients(kernel, *kernel.inputs(dim=dim, dtype=dtype))


@exact
@pytest.mark.parametrize(
    ("dim", "value_dim"), [(64, 128), (160, 160), (192, 128), (256, 256), (128, 256), (136, 8)]
)
def test_wide_and_unequal_head_dims(kernel, dim, value_dim):
    check_gradients(kernel, *kernel.inputs(dim=dim, value_dim=value_dim))


@pytest.mark.kernels(precision="balanced")
@pytest.mark.parametrize(("dim", "dtype"), [(40, torch.float16), (256, torch.bfloat16)])
def test_head_dims_with_int8_scores(kernel, dim, dtype):
    check_gradients(kernel, *kernel.inputs(dim=dim, dtype=dtype))


@exact_or_cpu_balanced
@pytest.mark.parametrize(("dim", "value_dim", "dtype"), [(33, 7, torch.float32)])
def test_odd_head_dims_in_float32(kernel, dim, value_dim, dtype):
    check_gradients(kernel, *kernel.inputs(dim=dim, value_dim=value_dim, dtype=dtype))


@exact_or_balanced
def test_a_float32_output(kernel):
    check_gradients(kernel, *kernel.inputs(100, 150), out_dtype=torch.float32)


@exact_or_cpu_balanced
@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (257, 129), (130, 515)])
@pytest.mark.parametrize("causal", [False, "top_left", "bottom_right"])
def test_lengths(kernel, queries, keys, causal):
    check_gradients(kernel, *kernel.inputs(queries, keys), causal=causal)


@exact_or_cpu_balanced
def test_one_query(kernel):
    check_gradients(kernel, *kernel.inputs(1, 300, heads=8, kv_heads=2))


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_grouped_heads(kernel, kv_heads):
    check_gradients(kernel, *kernel.inputs(100, 150, heads=6, kv_heads=kv_heads))


@eight_bit
def test_8_bit_gradients_keep_their_budget_without_bias(kernel):
    q, k, v = kernel.inputs(512, 512, batch=1)
    grad_out = output_gradient(q, v)
    found = by_kernel(kernel, q, k, v, grad_out).gradients
    for name, expected in by_formula(torch.float64, q, k, v, grad_out).gradients.items():
        assert error_percent(found[name], expected) <= BUDGET_PERCENT[kernel.precision]
        error = found[name] - expected
        assert error.mean().abs() <= 5 * error.std() / math.sqrt(error.numel())
        assert abs((error * expected).sum() / expected.square().sum()) < 1e-3  # Nor is it shrunk.


def assert_rows_of_dq_keep_the_budget(kernel, q, k, v, grad_out, **options):
    found = by_kernel(kernel, q, k, v, grad_out, **options).gradients["q"]
    expected = by_formula(torch.float64, q, k, v, grad_out, **options).gradients["q"]
    errors = 100 * (found - expected).norm(dim=3) / expected.norm(dim=3)
    assert errors.nanquantile(0.9) <= BUDGET_PERCENT["balanced"]
    assert found.isfinite().all()


@pytest.mark.kernels(precision="balanced")
@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_dq_of_int8_scores_has_the_range_of_its_type(kernel, size):
    """A GPU sums it in float16. Rows differ in size, and one value dwarfs the others."""
    q, k, v = kernel.inputs(300, 300)
    v[:, :, -1, 0] = 1e4
    rows = torch.logspace(-9, 9, 300, device=q.device)[:, None]
    grad_out = (output_gradient(q, v) * rows).to(q.dtype)
    assert_rows_of_dq_keep_the_budget(kernel, q, k, size * v, grad_out, causal=True)


@pytest.mark.kernels(precision="balanced")
@pytest.mark.parametrize("keys", [1024, 32768])
def test_dq_of_int8_scores_where_every_term_has_one_sign(kernel, keys):
    q, k, v = kernel.inputs(16, keys, batch=1, heads=1)
    signs = k[..., :1].sign()
    k, v = (1000 * signs.expand_as(x).contiguous() for x in (k, v))
    assert_rows_of_dq_keep_the_budget(kernel, 0 * q, k, v, torch.ones_like(q))


@pytest.mark.kernels(device="cuda", precision="balanced")
@pytest.mark.parametrize("keys", [32768, 1 << 20])
def test_dq_of_int8_scores_over_many_keys(kernel, keys):
    """With values that are the keys, every tile adds about the same."""
    q, k, _ = kernel.inputs(64, keys, batch=1, heads=1)
    assert_rows_of_dq_keep_the_budget(kernel, q, k, k, output_gradient(q, k))


@pytest.mark.gpu
def test_a_hook_that_realigns_the_saved_tensors_does_not_change_the_scores():
    q, k, v = random_inputs("cuda", 4096, 8192, batch=1, heads=8)
    assert foveal.explain(q, k, v, precision="balanced", return_lse=True).precision == "balanced"
    q = misaligned(q).requires_grad_()

    def gradient():
        out = foveal.attention(q, k, v, precision="balanced")
        return torch.autograd.grad(out, q, output_gradient(q, v))[0]

    with torch.autograd.graph.save_on_cpu():
        hooked = gradient()
    assert_same(hooked, gradient())


def test_a_call_that_needs_gradients_takes_no_kernel_that_would_be_rerun(device):
    q, k, v = random_inputs(device, 8192, 8192, batch=1, heads=16)
    inference = foveal.explain(q, k, v, precision="fast")
    training = foveal.explain(q.requires_grad_(), k, v, precision="fast")
    if inference.precision == "exact":
        pytest.skip("needs 8-bit kernels that gain on this processor")
    assert inference.precision == planned_precision(device, "fast")
    assert training.precision == ("exact" if device == "cuda" and GPU_SM < 80 else "balanced")
    if training.kernel != inference.kernel:
        assert "backward pass" in training.reasons[inference.kernel]


def test_the_score_gradients_of_a_row_sum_to_zero(kernel):
    """Or else a part that all keys share would leak into dQ."""
    q, k, v = kernel.inputs()
    check_gradients(kernel, 2 * q, k + 3, v)


@eight_bit
@pytest.mark.parametrize("shift", [0, 64])
def test_the_score_gradients_of_int8_scores_sum_to_zero(kernel, shift):
    """To the type's rounding, which exact weights under the 8-bit log-sum-exp are far from."""
    q, k, v = kernel.inputs()
    q, k = 4 * q, (2 * k).round() / 2 + shift  # Peaked scores, and a shift that rounds nothing.
    k[..., 0] = 1  # That channel of dQ is then the sum of a row's score gradients.
    grad_out = output_gradient(q, v)

    def remainders(grad_q, grad_k):
        """What should cancel, over what it would be if the signs were random."""
        grad_q, grad_k = grad_q.double(), grad_k.double()
        typical = expected["q"][..., 1:].norm() / math.sqrt(q.shape[3] - 1)
        return grad_q[..., 0].norm() / typical, grad_k.sum(2).norm() / grad_k.norm()

    expected = by_formula(torch.float64, q, k, v, grad_out).gradients
    found = by_kernel(kernel, q, k, v, grad_out)
    mismatched = foveal.attention_backward(
        grad_out, q, k, v, found.out, found.lse, precision="exact", kernel=kernel.backward_name
    )
    rounding = torch.finfo(q.dtype).eps
    assert max(remainders(found.gradients["q"], found.gradients["k"])) < rounding
    assert min(remainders(mismatched.q, mismatched.k)) > 2 * rounding


@eight_bit
@pytest.mark.parametrize("growth", [1, 10])
@pytest.mark.parametrize("earlier", [20, 200])
def test_later_tokens_only_change_the_rounding_of_earlier_ones(kernel, earlier, growth):
    """Within the budget. On a GPU keys share scales, so it grows as the later ones do."""

    def earlier_results(inputs):
        found = by_kernel(kernel, *inputs, grad_out, causal=True)
        assert not any(x[:, :, earlier:].any() for x in found.gradients.values())
        return [x[:, :, :earlier].double() for x in (found.out, *found.gradients.values())]

    inputs, changed = (kernel.inputs(300, 300, seed=seed) for seed in (0, 1))
    for x, y in zip(inputs, changed, strict=True):
        y *= growth
        y[:, :, :earlier] = x[:, :, :earlier]
    grad_out = output_gradient(inputs[0], inputs[2])
    grad_out[:, :, earlier:] = 0
    out, *gradients = map(error_percent, earlier_results(changed), earlier_results(inputs))
    factor = growth if kernel.is_tuned else 1
    assert out <= factor * BUDGET_PERCENT[kernel.precision]
    assert max(gradients) <= factor * BUDGET_PERCENT["balanced"]


@exact
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.new_ones(()).expand_as(x),
        lambda x: x[:, :, :1].expand_as(x),
        tokens_first,
        dim_first,
        misaligned,
        amid_nan,
    ],
    ids=["sum", "one_row", "tokens_first", "dim_first", "misaligned", "amid_nan"],
)
def test_the_outputs_gradient_has_any_strides(kernel, view):
    q, k, v = kernel.inputs(100, 150)
    check_gradients(kernel, q, k, v, view(output_gradient(q, v)))


@exact
def test_inputs_that_are_slices_or_expanded(kernel):
    q, k, v = kernel.inputs(150, 150)
    check_gradients(kernel, *fused(q, k, v))
    check_gradients(kernel, amid_nan(q), k[:1].expand_as(k), v[:, :1].expand_as(v))


@exact
@pytest.mark.usefixtures("much_memory")
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "heads", "tokens"])
def test_strides_of_2_to_the_30(kernel, axis):
    q, k, v = kernel.inputs(5, 5, batch=5, heads=5)
    out, lse = kernel(q, k, v, return_lse=True)
    inputs = (output_gradient(q, v), q, k, v, out)
    strides = list(q.stride())
    strides[axis] = 2**30
    buffer = q.new_empty(2**32 + 8 * q.numel())  # On a CPU, untouched pages take no memory.
    views = [buffer.as_strided(q.shape, strides, index * q.numel()) for index in range(8)]
    for view, x in zip(views, inputs, strict=False):
        view.copy_(x)
    options = {"kernel": kernel.backward_name, "deterministic": True}
    targets = dict(zip(("grad_q", "grad_k", "grad_v"), views[5:], strict=True))
    foveal.attention_backward(*views[:5], lse, **targets, **options)
    assert_same(views[5:], list(foveal.attention_backward(*inputs, lse, **options)[:3]))


@pytest.mark.kernels(precision=("exact", "fast"))
@pytest.mark.parametrize(
    "shape",
    [{"queries": 0}, {"keys": 0}, {"batch": 0}, {"heads": 0, "kv_heads": 2}],
    ids=["queries", "keys", "batch", "heads"],
)
def test_an_empty_call_has_zero_gradients(kernel, shape):
    q, k, v = kernel.inputs(**{"queries": 5, "keys": 7} | shape)
    terms = {"bias": normal(q.device, q.shape[2], k.shape[2]), "sinks": normal(q.device, 1)}
    torch.use_deterministic_algorithms(True)  # Which fills new tensors with NaN.
    try:
        found = by_kernel(kernel, q, k, v, output_gradient(q, v), **terms).gradients
    finally:
        torch.use_deterministic_algorithms(False)
    for name, x in (dict(zip("qkv", (q, k, v), strict=True)) | terms).items():
        assert_same(found[name], torch.zeros_like(x))


@exact_or_balanced
@pytest.mark.parametrize("causal", [False, True])
def test_deterministic_runs_are_equal_and_batch_items_apart(kernel, causal):
    tuned = kernel.is_tuned
    tokens, heads, runs = (1024, 12, 30) if tuned else (300, 4, 4)
    q, k, v = kernel.inputs(tokens, tokens, heads=heads, kv_heads=heads // 2, dim=64)
    grad_out = output_gradient(q, v)
    options = {"deterministic": True, "causal": causal}
    first = by_kernel(kernel, q, k, v, grad_out, **options).gradients
    for _ in range(runs - 1):
        assert_same(by_kernel(kernel, q, k, v, grad_out, **options).gradients, first)
    for x in (q, k, v, grad_out):
        x[1] *= 100
    second = by_kernel(kernel, q, k, v, grad_out, **options).gradients
    assert_same([x[0] for x in second.values()], [x[0] for x in first.values()])


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("argument", [None, False, True])
def test_deterministic_follows_pytorchs_flag_unless_given(monkeypatch, argument, flag):
    out = foveal.attention(*leaves(random_inputs("cpu", 4, 4)), deterministic=argument)
    seen, call = [], foveal._core.call
    monkeypatch.setattr(foveal._core, "call", lambda *x: seen.append(x[1]) or call(*x))
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: flag)
    out.sum().backward()
    assert [x["deterministic"] for x in seen] == [flag if argument is None else argument]


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_one_input_needs_a_gradient(device, name):
    tensors = dict(zip("qkv", random_inputs(device, 40, 50), strict=True))
    tensors[name].requires_grad_()
    out, lse = foveal.attention(**tensors, precision="fast", return_lse=True)
    out.sum().backward()
    inputs, grad_out = [x.detach() for x in tensors.values()], torch.ones_like(out)
    ran = foveal.explain_backward(grad_out, *inputs, out.detach(), lse.detach(), precision="fast")
    found = {name: tensors[name].grad}
    assert_gradients_accurate(found, *inputs, grad_out, precision=ran.precision)


def test_the_explicit_call_is_autograds_and_writes_in_place(device):
    call = finished_call(device, causal="bottom_right")
    options = {"causal": "bottom_right", "deterministic": True}
    inputs = leaves(call[name] for name in "qkv")
    expected = torch.autograd.grad(foveal.attention(*inputs, **options), inputs, call["grad_out"])
    assert_same(foveal.attention_backward(**call, **options), (*expected, None, None, None))

    wide = torch.full((2, *call["k"].shape), math.nan, device=device)
    found = foveal.attention_backward(**call, **options, grad_k=wide[0], grad_v=wide[1])
    assert found.q.dtype == torch.float32
    assert_gradients_accurate(
        {"q": found.q, "k": wide[0], "v": wide[1]}, *inputs, call["grad_out"], **options
    )


def test_every_backward_kernel_is_chosen_or_has_a_reason(device):
    explanation = foveal.explain_backward(**finished_call(device))
    names = {f"{kernel.family}_backward" for kernel in TABLE}
    assert sorted([explanation.kernel, *explanation.reasons]) == sorted(names)
    assert all(explanation.reasons.values())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: {"grad_out": x["grad_out"][:, :, 1:]}, "grad_out is [2, 4, 39, 128] but out"),
        (lambda x: {"grad_out": x["grad_out"].float()}, "but grad_out is float32"),
        (lambda x: {"lse": x["lse"][:, :2]}, "lse is [2, 2, 40]"),
        (lambda x: {"lse": x["lse"].half()}, "lse is float16"),
        (lambda x: {"grad_lse": x["lse"][0]}, "grad_lse is [1, 4, 40]"),
        (lambda x: {"grad_k": x["q"].clone()}, "grad_k is [2, 4, 40, 128] but k"),
        (lambda x: {"grad_q": x["q"].float(), "grad_v": x["v"].clone()}, "one type"),
        (lambda x: {"grad_q": x["q"][:1].clone().expand(2, -1, -1, -1)}, "elements of grad_q"),
        (lambda x: {"grad_q": x["grad_out"]}, "grad_q shares memory with grad_out"),
        (lambda x: {"grad_k": x["v"]}, "grad_k shares memory with v"),
        (lambda x: dict.fromkeys(["grad_k", "grad_v"], x["k"].clone()), "memory with grad_v"),
        (lambda x: {"out": x["q"]}, "out shares memory with q"),
        (lambda x: {"terms": ["bias"]}, "terms is ['bias']"),
        (lambda x: {"terms": ["mask"], "mask": torch.ones(50).bool()}, "has no gradient"),
        (lambda x: {"dropout": 0.1}, "there is no dropout_state"),
        (lambda x: {"key_lengths": torch.tensor([50, 51])}, "key_lengths[1] is 51"),
        (lambda x: {"deterministic": 1}, "deterministic is 1"),
        (lambda x: {"kernel": "cpu_portable_exact"}, "there is no kernel"),
    ],
)
def test_an_explicit_call_is_validated(change, cause):
    call = finished_call()
    with refusal(foveal.InvalidArgumentError, cause):
        foveal.attention_backward(**call | change(call))


def test_a_backward_kernel_of_another_device():
    with refusal(foveal.UnsupportedError, "attention_backward", "the tensors are on cpu"):
        foveal.attention_backward(**finished_call(), kernel="general_backward")


def test_double_backward_is_refused():
    q, k, v = leaves(random_inputs("cpu", 8, 8))
    (gradient,) = torch.autograd.grad(foveal.attention(q, k, v).sum(), q, create_graph=True)
    with refusal(foveal.UnsupportedError, "there is no double backward"):
        (gradient.square().sum() + q.sum()).backward()
    call = finished_call()
    call["grad_out"].requires_grad_()
    with refusal(foveal.UnsupportedError, "there is no double backward"):
        foveal.attention_backward(**call)


def test_autograd_notices_an_overwritten_input():
    q, k, v = random_inputs("cpu", 8, 8)
    out = foveal.attention(q.requires_grad_(), k, v)
    k.zero_()
    with refusal(RuntimeError, "modified by an inplace operation"):
        out.sum().backward()
