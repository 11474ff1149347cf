"""`merge` joins attention over separate sets of keys."""

import functools
import math

import pytest
import torch

import foveal
from support.accuracy import assert_accurate, assert_same
from support.features import normal
from support.kernels import DTYPES, random_inputs
from support.layouts import dim_first, every_other_element, tokens_first
from support.refusals import refusal

SHAPE = (2, 3, 37, 40)


def parts(device, count, shape=SHAPE, dtype=torch.float32):
    outputs = [normal(device, *shape, dtype=dtype, seed=seed) for seed in range(count)]
    return outputs, [3 * normal(device, *shape[:3], seed=100 + seed) for seed in range(count)]


def assert_merged(result, outputs, lses):
    out, lse = result
    lses = torch.stack(lses).double()
    expected = (lses.softmax(0)[..., None] * torch.stack([x.double() for x in outputs])).sum(0)
    torch.testing.assert_close(
        out.double(), expected, rtol=torch.finfo(out.dtype).eps / 2, atol=2e-6
    )
    torch.testing.assert_close(lse, lses.logsumexp(0).float(), rtol=5e-7, atol=1e-6)


def test_two_halves_with_different_key_means_equal_one_call(kernel):
    q, k, v = kernel.inputs(256, 256, batch=1, dim=64, dtype=torch.float16)
    k[:, :, :128] += 3
    k[:, :, 128:] -= 3
    halves = [
        kernel(q, *half, return_lse=True) for half in zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)
    ]
    outputs, lses = zip(*halves, strict=True)
    assert_accurate(*foveal.merge(outputs, lses), q, k, v, kernel.precision)


@pytest.mark.parametrize("count", [1, 2, 5, 32])
@pytest.mark.parametrize("dim", [1, 40, 515])
def test_parts_are_weighed_by_their_lse(device, dim, count):
    outputs, lses = parts(device, count, (2, 3, 37, dim))
    assert_merged(foveal.merge(outputs, lses), outputs, lses)


@pytest.mark.parametrize("out_dtype", [None, *DTYPES])
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_part_and_the_result_have_their_own_type(device, dtype, out_dtype):
    outputs, lses = parts(device, 3)
    outputs[0], outputs[1] = outputs[0].to(dtype), outputs[1].half()
    out, lse = foveal.merge(outputs, lses, out_dtype=out_dtype)
    assert out.dtype == (out_dtype or dtype)
    assert_merged((out, lse), outputs, lses)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_number_is_read_and_rounded_as_in_pytorch(device, dtype):
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(1, 1, 256, 256)
    lse = torch.zeros(1, 1, 256, device=device)
    wide, _ = foveal.merge([numbers.to(device)], [lse], out_dtype=torch.float32)
    assert_same(wide.cpu(), numbers.float())
    ties = numbers.float() / 2 + numbers.float().roll(1) / 2
    for x in (ties, ties.nextafter(2 * ties), ties.nextafter(ties / 2), 1.0005 * ties):
        assert_same(foveal.merge([x.to(device)], [lse], out_dtype=dtype)[0].cpu(), x.to(dtype))


@pytest.mark.parametrize("level", [-1e4, 1e4, torch.finfo(torch.float32).min])
def test_extreme_lses_do_not_overflow(device, level):
    outputs, lses = parts(device, 3)
    lses = [lse + level for lse in lses]
    assert_merged(foveal.merge(outputs, lses), outputs, lses)


@pytest.mark.parametrize("position", [0, 1, 2])
def test_a_part_that_saw_no_key_is_ignored(device, position):
    outputs, lses = parts(device, 2)
    expected = foveal.merge(outputs, lses)
    outputs.insert(position, torch.full_like(outputs[0], math.nan))
    lses.insert(position, torch.full_like(lses[0], -math.inf))
    assert_same(foveal.merge(outputs, lses), expected)


def test_rows_in_which_no_part_saw_a_key_give_zero(device):
    outputs, lses = parts(device, 2)
    for lse in lses:
        lse[:, :, 5] = -math.inf
    out, lse = foveal.merge(outputs, lses)
    assert not out[:, :, 5].any()
    assert_same(lse == -math.inf, lses[0] == -math.inf)


@pytest.mark.parametrize("part", [0, 1])
def test_nan_is_never_hidden_and_stays_in_its_row(device, part):
    outputs, lses = parts(device, 2)
    out, lse = foveal.merge(outputs, lses)
    outputs[part][0, 1, 2, 3] = lses[part][1, 1, 1] = math.nan
    out[0, 1, 2, 3] = out[1, 1, 1] = lse[1, 1, 1] = math.nan
    assert_same(foveal.merge(outputs, lses), (out, lse))


def test_views_give_what_contiguous_copies_give(device):
    outputs, lses = parts(device, 3)
    layouts = (tokens_first, dim_first, every_other_element)
    views = ([f(x) for f, x in zip(layouts, group, strict=True)] for group in (outputs, lses))
    out, lse = foveal.merge(*views)
    assert_same((out, lse), foveal.merge(outputs, lses))
    assert out.transpose(1, 2).is_contiguous()


def test_no_queries_give_empty_results(device):
    out, lse = foveal.merge(*parts(device, 2, (2, 3, 0, 40)))
    assert (out.shape, lse.shape) == ((2, 3, 0, 40), (2, 3, 0))


def result_gradients(device, shape=SHAPE, dtype=torch.float32):
    return normal(device, *shape, dtype=dtype, seed=200), normal(device, *shape[:3], seed=201)


def gradients_by(merge, outputs, lses, gradients):
    """Of the outputs, then of the lses."""
    leaves = [x.detach().requires_grad_() for x in (*outputs, *lses)]
    results = merge(leaves[: len(outputs)], leaves[len(outputs) :])
    return torch.autograd.grad(results, leaves, gradients)


def plain_merge(outputs, lses):
    lses = torch.stack(lses)
    return (lses.softmax(0)[..., None] * torch.stack(outputs)).sum(0), lses.logsumexp(0)


def assert_differentiated(outputs, lses, gradients):
    """A gradient is rounded once. An lse's also sums over the channels, in float32."""
    merge = functools.partial(foveal.merge, out_dtype=gradients[0].dtype)
    found = gradients_by(merge, outputs, lses, gradients)
    wide = ([x.double() for x in group] for group in (outputs, lses, gradients))
    expected = gradients_by(plain_merge, *wide)
    for x, gradient, wanted in zip((*outputs, *lses), found, expected, strict=True):
        assert gradient.dtype == x.dtype
        atol = 2e-6 * (1 if x.ndim == 4 else 1 + math.sqrt(outputs[0].shape[3]))
        rtol = torch.finfo(x.dtype).eps / 2
        torch.testing.assert_close(gradient.double(), wanted, rtol=rtol, atol=atol)


@pytest.mark.parametrize("count", [1, 2, 5, 32])
@pytest.mark.parametrize("dim", [0, 1, 40, 515])
def test_gradients_are_those_of_the_formula(device, dim, count):
    shape = (2, 3, 47, dim)
    assert_differentiated(*parts(device, count, shape), result_gradients(device, shape))


@pytest.mark.parametrize("out_dtype", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_gradient_has_its_own_type(device, dtype, out_dtype):
    outputs, lses = parts(device, 3)
    outputs[0], outputs[1], lses[2] = outputs[0].to(dtype), outputs[1].half(), lses[2].to(dtype)
    assert_differentiated(outputs, lses, result_gradients(device, dtype=out_dtype))


@pytest.mark.parametrize("level", [-1e4, 1e4])
def test_extreme_lses_keep_their_gradients(device, level):
    outputs, lses = parts(device, 3)
    assert_differentiated(outputs, [lse + level for lse in lses], result_gradients(device))


@pytest.mark.parametrize(
    "view",
    [
        tokens_first,
        dim_first,
        every_other_element,
        pytest.param(lambda x: x[:1, :, :1].expand_as(x), id="expanded"),
        pytest.param(lambda x: x.flatten()[1].expand_as(x), id="scalar"),
    ],
)
def test_views_have_the_gradients_of_contiguous_copies(device, view):
    views = [[view(x) for x in group] for group in (*parts(device, 3), result_gradients(device))]
    copies = [[x.contiguous() for x in group] for group in views]
    assert_same(gradients_by(foveal.merge, *views), gradients_by(foveal.merge, *copies))


def test_lazily_negated_gradients_keep_their_sign(device):
    gradients = result_gradients(device)
    found = gradients_by(foveal.merge, *parts(device, 2), [torch._neg_view(-x) for x in gradients])
    assert_same(found, gradients_by(foveal.merge, *parts(device, 2), gradients))


@pytest.mark.parametrize("used", [0, 1], ids=["out", "lse"])
def test_a_loss_may_use_only_one_result(device, used):
    gradients = [x * (index == used) for index, x in enumerate(result_gradients(device))]
    found = gradients_by(lambda *x: foveal.merge(*x)[used], *parts(device, 2), gradients[used])
    assert_same(found, gradients_by(foveal.merge, *parts(device, 2), gradients))


def test_a_part_that_saw_no_key_gets_zero_and_changes_no_other(device):
    outputs, lses = parts(device, 2)
    gradients = result_gradients(device)
    expected = list(gradients_by(foveal.merge, outputs, lses, gradients))
    outputs.append(torch.full_like(outputs[0], math.nan))
    lses.append(torch.full_like(lses[0], -math.inf))
    expected.insert(2, torch.zeros_like(outputs[0]))
    expected.append(torch.zeros_like(lses[0]))
    for x in lses:
        x[:, :, 5] = -math.inf
    for x in gradients:
        x[:, :, 5] = math.nan
    for x in expected:
        x[:, :, 5] = 0
    assert_same(list(gradients_by(foveal.merge, outputs, lses, gradients)), expected)


def test_nan_reaches_the_gradients_of_its_row_only(device):
    outputs, lses = parts(device, 2)
    expected = gradients_by(foveal.merge, outputs, lses, result_gradients(device))
    outputs[0][0, 1, 2, 3] = lses[1][1, 1, 1] = math.nan
    for x in expected:
        x[1, 1, 1] = math.nan
    for x in expected[2:]:
        x[0, 1, 2] = math.nan
    assert_same(gradients_by(foveal.merge, outputs, lses, result_gradients(device)), expected)


def test_no_queries_give_empty_gradients(device):
    shape = (2, 3, 0, 40)
    assert_differentiated(*parts(device, 2, shape), result_gradients(device, shape))


@pytest.mark.parametrize(
    ("spoil", "phrases"),
    [
        (lambda outputs, lses: ([], []), ["no parts", "at least one"]),
        (lambda outputs, lses: (outputs * 17, lses * 17), ["34 parts", "1 to 32"]),
        (lambda outputs, lses: (outputs, lses[:1]), ["2 outputs but 1 lses", "one of each"]),
        (lambda outputs, lses: ([outputs[0], outputs[1][:1]], lses), ["part 1", "[1, 3, 37, 40]"]),
        (lambda outputs, lses: (outputs, [x.mT for x in lses]), ["part 0", "lse of [2, 37, 3]"]),
        (lambda outputs, lses: ([x[0] for x in outputs], lses), ["needs four axes"]),
        (lambda outputs, lses: (outputs, [x.int() for x in lses]), ["lses[0] is int32", "Convert"]),
        (lambda outputs, lses: (outputs, [1.0, 2.0]), ["is a float", "torch.Tensor"]),
    ],
)
def test_parts_that_do_not_fit_together(spoil, phrases):
    with refusal(foveal.InvalidArgumentError, "merge: ", *phrases):
        foveal.merge(*spoil(*parts("cpu", 2)))


@pytest.mark.gpu
def test_parts_on_different_devices():
    with refusal(foveal.InvalidArgumentError, "lses[0] is on cpu", "one device"):
        foveal.merge(parts("cuda", 2)[0], parts("cpu", 2)[1])


def test_the_explicit_backward_pass_takes_merged_results(device):
    q, k, v = random_inputs(device, 20, 48, dim=32, dtype=torch.float32)
    bias = torch.full((1,), 300.0, device=device)  # High enough that a row would be summed again.
    out, lse = foveal.attention(q, k, v, bias=bias, return_lse=True)
    whole = foveal.attention_backward(out, q, k, v, out, lse, bias=bias)
    shares = [
        foveal.attention_backward(out, q, *part, out, lse, bias=bias, merged=True)
        for part in zip(k.chunk(2, 2), v.chunk(2, 2), strict=True)
    ]
    found = sum(x.q for x in shares), torch.cat([x.v for x in shares], dim=2)
    torch.testing.assert_close(found, (whole.q, whole.v), rtol=1e-3, atol=1e-4)
    with pytest.raises(foveal.UnsupportedError, match='precision="exact"'):
        foveal.attention_backward(out, q, k, v, out, lse, merged=True, precision="balanced")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [0, 1])
def test_merged_rows_under_a_huge_mask_give_no_silently_wrong_share(device, dtype, size):
    q, k, v = random_inputs(device, 20, 48, dim=32, dtype=dtype)
    v *= size
    mask = torch.zeros(20, 1, device=device)
    mask[3] = -1e9
    out, lse = foveal.attention(q, k, v, mask=mask, return_lse=True)

    def share(gradient):
        half = k[:, :, :24], v[:, :, :24]
        return foveal.attention_backward(gradient, q, *half, out, lse, mask=mask, merged=True)

    gradient = q.clone()
    if device == "cpu":
        with refusal(ValueError, "query 3 of head 0 of batch item 0", "boolean mask"):
            share(gradient)
    else:
        assert share(gradient).q[:, :, 3].isnan().all()
    gradient[:, :, 3] = 0
    whole = foveal.attention_backward(gradient, q, k, v, out, lse, mask=mask)
    torch.testing.assert_close(share(gradient).v, whole.v[:, :, :24])


def test_parts_of_a_row_under_a_huge_mask_count_alike_and_spare_the_other_rows(device):
    """Its log-sum-exps have lost the number of their keys."""
    q, k, v = random_inputs(device, 20, 70, dim=32, dtype=torch.float32)
    mask = torch.zeros(20, 1, device=device)
    mask[3] = -1e9
    first, second, whole = (
        foveal.attention(q, k[:, :, keys], v[:, :, keys], mask=mask, return_lse=True)
        for keys in (slice(10), slice(10, 70), slice(70))
    )
    expected = whole[0].clone()
    expected[:, :, 3] = (first[0] + second[0])[:, :, 3] / 2
    torch.testing.assert_close(foveal.merge(*zip(first, second, strict=True))[0], expected)
