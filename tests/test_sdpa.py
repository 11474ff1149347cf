"""`scaled_dot_product_attention` means what PyTorch's does."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import foveal
from foveal import _sdpa
from support.accuracy import assert_same
from support.features import additive, normal, random_mask
from support.kernels import PRECISIONS, random_inputs
from support.refusals import refusal

QUERIES, KEYS, DIM, VALUE_DIM = 9, 13, 16, 24

ours = foveal.scaled_dot_product_attention


def pytorchs(*args, **kwargs):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)


def inputs(device, query=(2, 4), key=(2, 4), value=(2, 4)):
    """Float32, with these leading axes."""
    shapes = ((*query, QUERIES, DIM), (*key, KEYS, DIM), (*value, KEYS, VALUE_DIM))
    return [normal(device, *shape, seed=seed) for seed, shape in enumerate(shapes)]


def assert_agrees(*args, **kwargs):
    torch.testing.assert_close(ours(*args, **kwargs), pytorchs(*args, **kwargs))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "leading",
    [
        ((), (), ()),
        ((3,), (3,), (3,)),
        ((2, 4), (2, 4), (2, 4)),
        ((2, 3, 4), (2, 3, 4), (2, 3, 4)),
        ((2, 1, 3, 4), (2, 1, 3, 4), (2, 1, 3, 4)),
        ((2, 4), (), ()),
        ((), (2, 4), (2, 4)),
        ((2, 4), (1, 4), (2, 1)),
        ((2, 1), (1, 4), (4,)),
        ((2, 4), (2, 1), (2, 1)),
        ((1, 1), (1, 1), (2, 4)),
        ((2, 3, 4), (2, 3, 1), (2, 3, 1)),
        ((2, 1, 4), (1, 3, 4), (3, 1)),
        ((0, 4), (1, 4), (1, 4)),
        ((2, 0, 4), (2, 0, 4), (2, 0, 4)),
    ],
    ids=str,
)
def test_any_rank_broadcasts(device, leading, is_causal):
    assert_agrees(*inputs(device, *leading), is_causal=is_causal)


@pytest.mark.parametrize(
    "leading",
    [
        ((2, 6), (2, 2), (2, 2)),
        ((6,), (3,), (3,)),
        ((2, 3, 6), (1, 3, 2), (2, 1, 2)),
        ((2, 6), (2, 2), (2, 3)),
        ((2, 6), (1, 1), (2, 3)),
        ((2, 6), (2, 6), (2, 2)),
    ],
    ids=str,
)
def test_grouped_heads(device, leading):
    assert_agrees(*inputs(device, *leading), enable_gqa=True)


@pytest.mark.parametrize("kind", ["boolean", "additive"])
@pytest.mark.parametrize(
    ("leading", "shape"),
    [
        ((), (QUERIES, KEYS)),
        ((3,), (3, 1, KEYS)),
        ((2, 4), (1, KEYS)),
        ((2, 4), (4, QUERIES, KEYS)),
        ((2, 4), (2, 1, QUERIES, KEYS)),
        ((2, 3, 4), (QUERIES, KEYS)),
        ((2, 3, 4), (3, 1, QUERIES, KEYS)),
        ((2, 3, 4), (2, 1, 4, QUERIES, 1)),
    ],
    ids=str,
)
def test_masks_broadcast(device, leading, shape, kind):
    mask = random_mask(device, *shape)
    mask = mask if kind == "boolean" else additive(mask) + normal(device, *shape)
    assert_agrees(*inputs(device, leading, leading, leading), mask)


@pytest.mark.parametrize("scale", [None, 0.7, 0.0])
def test_arguments_come_in_pytorchs_order_and_under_its_names(device, scale):
    query, key, value = inputs(device)
    assert_agrees(query, key, value, None, 0.0, True, scale=scale)
    mask = random_mask(device, QUERIES, KEYS)
    assert_agrees(query=query, key=key, value=value, attn_mask=mask, dropout_p=0, scale=scale)


def test_a_mask_and_is_causal_both_apply(device):
    mask = random_mask(device, QUERIES, KEYS)
    out = ours(*inputs(device), mask, is_causal=True)
    torch.testing.assert_close(out, pytorchs(*inputs(device), mask.tril()))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_precision_is_passed_on(device, precision):
    q, k, v = random_inputs(device, 4096, 4096, batch=1, heads=32 if device == "cuda" else 1)
    assert_same(ours(q, k, v, precision=precision), foveal.attention(q, k, v, precision=precision))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_converts_the_inputs_and_an_additive_mask(device, dtype):
    q, k, v = inputs(device)
    for mask in (random_mask(device, QUERIES, KEYS), normal(device, QUERIES, KEYS)):
        with torch.autocast(device, dtype):
            out, theirs = (f(q, k.to(dtype), v, mask) for f in (ours, pytorchs))
        assert out.dtype == theirs.dtype == dtype
        converted = (x if x.dtype == torch.bool else x.to(dtype) for x in (q, k, v, mask))
        assert_same(out, ours(*converted))


@pytest.mark.parametrize(
    "leading",
    [
        ((), (), ()),
        ((2, 4), (4,), (1, 1)),
        ((2, 1), (1, 4), (2, 4)),
        ((2, 3, 4), (2, 3, 1), (1, 1, 4)),
    ],
    ids=str,
)
def test_broadcasting_makes_no_copy(leading, monkeypatch):
    passed = []

    def attention(q, k, v, mask, **options):
        passed.extend([q, k, v, mask, foveal.attention(q, k, v, mask=mask, **options)])
        return passed[-1]

    monkeypatch.setattr(_sdpa, "attention", attention)
    given = [*inputs("cpu", *leading), random_mask("cpu", QUERIES, KEYS)]
    given.append(ours(*given))
    assert [x.data_ptr() for x in passed] == [x.data_ptr() for x in given]


@pytest.mark.parametrize(
    "leading",
    [((2, 6), (2, 3), (2, 3)), ((2, 3, 6), (3, 3), (1, 1, 3)), ((6,), (2,), (3,))],
    ids=str,
)
def test_it_compiles_to_one_graph_under_autocast(device, leading):
    def attend(q, k, v, mask):
        with torch.autocast(device, torch.bfloat16):
            return ours(q, k, v, mask, is_causal=True, enable_gqa=True)

    torch.compiler.reset()
    graph = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    arguments = (*inputs(device, *leading), normal(device, 6, QUERIES, KEYS))
    assert_same(graph(*arguments), attend(*arguments))


@pytest.mark.parametrize(
    ("leading", "options", "phrases"),
    [
        (((2, 4), (2, 2), (2, 2)), {}, ["do not broadcast", "[2, 2, 13, 16]", "enable_gqa=True"]),
        (((2, 4), (3, 4), (3, 4)), {"enable_gqa": True}, ["do not broadcast"]),
        (((4,), (3,), (3,)), {"enable_gqa": True}, ["heads do not divide"]),
        (((2, 4), (2, 3), (2, 3)), {"enable_gqa": True}, ["heads are not a multiple"]),
        (((4,), (4,), (4,)), {"attn_mask": torch.ones(2, 4, 9, 13)}, ["attn_mask does not"]),
        (((2, 3, 4),) * 3, {"attn_mask": torch.ones(6, 4, 9, 13)}, ["attn_mask does not"]),
        (((2, 4),) * 3, {"attn_mask": torch.ones(13, 9)}, ["mask is [13, 9]"]),
    ],
)
def test_shapes_that_pytorch_refuses_are_refused(leading, options, phrases):
    with pytest.raises(RuntimeError):
        pytorchs(*inputs("cpu", *leading), **options)
    with refusal(foveal.InvalidArgumentError, *phrases):
        ours(*inputs("cpu", *leading), **options)


def test_meaningless_arguments():
    q, k, v = inputs("cpu")
    with refusal(foveal.InvalidArgumentError, "fewer than two axes", "query is [16]"):
        ours(q[0, 0, 0], k, v)
    with refusal(foveal.InvalidArgumentError, "is_causal is 'bottom_right'", "True or False"):
        ours(q, k, v, is_causal="bottom_right")
    with refusal(foveal.InvalidArgumentError, "attn_mask is a list"):
        ours(q, k, v, [True])


@pytest.mark.parametrize(
    "leading", [((2, 4), (2, 2), (2, 2)), ((3, 2, 4), (1, 4), (2, 1))], ids=["plain", "broadcast"]
)
def test_gradients(device, leading):
    tensors = [x.requires_grad_() for x in (*inputs(device, *leading), normal(device, 4, 1, KEYS))]
    found, expected = (
        torch.autograd.grad(attend(*tensors, enable_gqa=True).square().sum(), tensors)
        for attend in (ours, pytorchs)
    )
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)


def test_gradients_under_autocast(device):
    tensors = [x.requires_grad_() for x in inputs(device)]
    with torch.autocast(device, torch.bfloat16):
        out = ours(*tensors)
    expected = torch.autograd.grad(ours(*[x.bfloat16() for x in tensors]).sum(), tensors)
    assert_same(torch.autograd.grad(out.sum(), tensors), expected)


@pytest.mark.parametrize(
    ("make", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, KEYS - QUERIES)]
)
def test_pytorchs_symbolic_causal_masks_are_not_read_as_numbers(make, diagonal):
    arguments, bias = inputs("cpu"), make(QUERIES, KEYS)
    mask = torch.ones(QUERIES, KEYS, dtype=torch.bool).tril(diagonal)
    torch.testing.assert_close(ours(*arguments, bias), pytorchs(*arguments, mask))
    with refusal(foveal.InvalidArgumentError, "for 9 queries and 20 keys", "inputs' lengths"):
        ours(*arguments, make(QUERIES, 20))
    with refusal(foveal.InvalidArgumentError, "CausalBias", "leave is_causal unset"):
        ours(*arguments, bias, is_causal=True)
    with refusal(foveal.InvalidArgumentError, "mask is a CausalBias", "causal="):
        foveal.attention(*arguments, mask=bias)


def test_a_mask_shared_by_several_batch_axes_is_not_expanded():
    """Its gradient would be allocated at the expanded size."""
    mask = torch.zeros(1, 1, 4, QUERIES, KEYS)
    assert _sdpa._with_four_axes(mask, [2, 32]).shape == (1, 4, QUERIES, KEYS)
