"""`foveal.compat.flash_attn`, apart from its cache."""

import inspect
import itertools
import math

import pytest
import torch

import foveal
from foveal.compat import flash_attn
from foveal.compat.flash_attn import bert_padding, flash_attn_interface
from support.accuracy import assert_same
from support.compat import (
    assert_near,
    assert_near_with_gradients,
    assert_same_lse,
    band,
    distance,
    formula,
    halves,
    leaves,
)
from support.features import integers, offsets, slopes
from support.refusals import refusal

OPTIONS = (
    "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic "
    "return_attn_probs"
)
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SIGNATURES = {
    "func": f"q k v {OPTIONS}",
    "qkvpacked_func": f"qkv {OPTIONS}",
    "kvpacked_func": f"q kv {OPTIONS}",
    "varlen_func": f"q k v {LENGTHS} {OPTIONS} block_table",
    "varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {OPTIONS}",
    "varlen_kvpacked_func": f"q kv {LENGTHS} {OPTIONS}",
    "with_kvcache": "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx "
    "cache_leftpad block_table softmax_scale causal window_size softcap rotary_interleaved "
    "alibi_slopes num_splits return_softmax_lse",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments_come_in_upstreams_order(name):
    parameters = inspect.signature(getattr(flash_attn, f"flash_attn_{name}")).parameters
    assert list(parameters) == SIGNATURES[name].split()


def expected_of(q, k, v, causal=False, window_size=(-1, -1), alibi_slopes=None, **options):
    sizes = q.shape[-3], k.shape[-3]
    left, right = (math.inf if x < 0 else int(x) for x in window_size)
    added = band(*sizes, left, 0 if causal else right).to(q.device)
    if alibi_slopes is not None:
        added = added - alibi_slopes[..., None, None] * distance(*sizes).abs().to(q.device)
    out, lse = formula(
        q,
        k,
        v,
        added,
        options.get("softmax_scale"),
        options.get("softcap"),
        options.get("gains", 1),
    )
    return out, lse.detach().nan_to_num(neginf=math.inf)


@pytest.mark.parametrize(("queries", "keys"), [(40, 90), (90, 40)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "softmax_scale": 0.3},
        {"causal": 1, "window_size": (7, 30), "deterministic": True},
        {"window_size": (5, -1)},  # With more queries than keys, both sides reach past the keys.
        {"window_size": torch.tensor([-1, 45])},
        {"softcap": 2.0, "alibi_slopes": (2, 4)},
        {"causal": True, "alibi_slopes": (4,)},
    ],
    ids=lambda options: "+".join(options),
)
def test_the_formula(device, options, queries, keys):
    if "alibi_slopes" in options:
        options = options | {"alibi_slopes": slopes(device, *options["alibi_slopes"])}
    inputs = leaves(halves(device, (2, queries, 4), (2, keys, 2), (2, keys, 2)))
    out, lse, weights = flash_attn.flash_attn_func(*inputs, **options, return_attn_probs=True)
    expected, expected_lse = expected_of(*inputs, **options)
    assert out.is_contiguous()
    assert (weights.numel(), lse.requires_grad) == (0, False)
    assert_same_lse(lse, expected_lse)
    assert_near_with_gradients(out, expected, inputs)


@pytest.mark.parametrize("dim", [32, 27])
@pytest.mark.parametrize("packing", ["", "kvpacked_", "qkvpacked_"])
@pytest.mark.parametrize("varlen", ["", "varlen_"])
def test_every_packing(device, varlen, packing, dim):
    [x] = leaves(halves(device, (70, 3, 2) if varlen else (2, 35, 3, 2), dim=dim))
    q, k, v = x.unbind(-3)
    operands = {"": (q, k, v), "kvpacked_": (q, x[..., 1:, :, :]), "qkvpacked_": (x,)}[packing]
    starts = offsets(device, [20, 0, 50])
    lengths = (starts, 50) if packing == "qkvpacked_" else (starts, starts, 50, 50)
    function = getattr(flash_attn, f"flash_attn_{varlen}{packing}func")
    out, lse, _ = function(*operands, *lengths * bool(varlen), causal=True, return_attn_probs=True)
    parts = [
        expected_of(*y.unbind(-3), causal=True) for y in (x.split([20, 50]) if varlen else [x])
    ]
    assert out.is_contiguous()
    assert_same_lse(lse, torch.cat([part[1] for part in parts], dim=-1))
    assert_near_with_gradients(out, torch.cat([part[0] for part in parts]), [x])


@pytest.mark.parametrize("varlen", [False, True])
def test_the_signed_weights_tell_what_was_dropped(device, varlen):
    inputs = leaves(halves(device, (2, 30, 2), (2, 150, 1), (2, 150, 1)))
    options = {"dropout_p": 0.25, "causal": True, "return_attn_probs": True}
    if varlen:
        lengths = (offsets(device, [30, 30]), offsets(device, [150, 150]), 30, 150)
        rows = [x.flatten(0, 1) for x in inputs]
        out, _, signed = flash_attn.flash_attn_varlen_func(*rows, *lengths, **options)
    else:
        out, _, signed = flash_attn.flash_attn_func(*inputs, **options)
    assert (signed.shape, signed.dtype) == ((2, 2, 128, 256), torch.float16)
    signed = signed[..., :30, :150]
    assert (signed[..., :120] < 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    one_hot = torch.eye(150, device=device)[None, :, None].expand(2, -1, -1, -1)
    weights = expected_of(*inputs[:2], one_hot, causal=True)[0].transpose(1, 2)
    assert_near(signed.abs(), weights / weights.amax(-1, keepdim=True))
    expected, _ = expected_of(*inputs, causal=True, gains=(signed >= 0) / 0.75)
    assert_near_with_gradients(out.view_as(expected), expected, inputs)


@pytest.mark.parametrize("page_size", [32, 96])
def test_packed_queries_read_pages_and_refuse_only_the_backward_pass(device, page_size):
    q, k, v = halves(device, (9, 4), (4, page_size, 2), (4, page_size, 2))
    table, keys = integers(device, [[3, 0], [2, -1]]), [page_size + 5, 11]
    lengths = (offsets(device, [6, 3]), offsets(device, keys), 6, max(keys))
    out = flash_attn.flash_attn_varlen_func(
        q.requires_grad_(), k, v, *lengths, causal=True, block_table=table
    )
    for rows, part, pages, count in zip(
        out.split([6, 3]), q.split([6, 3]), table, keys, strict=True
    ):
        used = (x[pages].flatten(0, 1)[:count] for x in (k, v))
        assert_near(rows, expected_of(part, *used, causal=True)[0])
    with refusal(foveal.UnsupportedError, "no backward pass"):
        out.sum().backward()


def test_the_output_is_contiguous_whatever_the_strides():
    q, k, v = halves("cpu", (2, 2, 20), (2, 20, 2), (2, 20, 2))
    inputs = q.transpose(1, 2), k, v.mT.contiguous().mT
    for operands in (inputs, (*inputs[:2], v)):
        out = flash_attn.flash_attn_func(*operands)
        assert out.is_contiguous()
        assert_near(out, formula(*operands)[0])


@pytest.mark.parametrize("dropout_p", [0.0, 0.2])
def test_the_private_pair_that_diffusers_calls(device, dropout_p):
    q, k, v, grad = halves(device, *[(2, 40, 2)] * 4)
    options = (dropout_p, 0.2, True, 9, -1, 0.0, None)
    torch.manual_seed(0)
    out, lse, _, state = flash_attn_interface._wrapped_flash_attn_forward(q, k, v, *options, False)
    found = [torch.empty_like(x) for x in (q, k, v)]
    flash_attn_interface._wrapped_flash_attn_backward(
        grad, q, k, v, out, lse, *found, *options, False, rng_state=state
    )
    torch.manual_seed(0)
    expected = flash_attn.flash_attn_func(*leaves([q, k, v]), dropout_p, 0.2, True, (9, -1))
    assert_same(out, expected)
    for pair in zip(found, torch.autograd.grad(expected, (q, k, v), grad), strict=True):
        assert_near(*pair)


def test_any_scalars_and_slopes_from_inference_mode_serve():
    inputs = leaves(halves("cpu", *[(1, 20, 2)] * 3))
    with torch.inference_mode():
        made_once = slopes("cpu", 2)
    plain = {"window_size": (3, 4), "softcap": 2.0, "alibi_slopes": slopes("cpu", 2)}
    odd = {"window_size": torch.tensor([3, 4]).numpy(), "softcap": torch.tensor(2.0)}
    with torch.device("cpu"):  # A mode, so the call goes through its operator.
        out = flash_attn.flash_attn_func(*inputs, **odd, alibi_slopes=made_once)
    assert_near_with_gradients(out, expected_of(*inputs, **plain)[0], inputs)
    assert_same(*[flash_attn.flash_attn_func(*inputs, softcap=cap) for cap in (0.0, -1.0)])
    with refusal(foveal.InvalidArgumentError, "no place for its scale"):
        flash_attn.flash_attn_func(*[x.detach().to(torch.float8_e4m3fn) for x in inputs])


def test_calls_compile():
    [x] = leaves(halves("cpu", (30, 3, 2)))
    starts = offsets("cpu", [10, 20])

    def attend(x):
        dense = flash_attn.flash_attn_func(*x[None].unbind(2), window_size=(3, 1))
        out, lse, _ = flash_attn.flash_attn_varlen_qkvpacked_func(
            x, starts, 20, return_attn_probs=True
        )
        return dense[0] + out, lse

    results = [f(x) for f in (attend, torch.compile(attend, fullgraph=True, backend="aot_eager"))]
    assert_same(*results)
    assert_same(*[torch.autograd.grad(out.sum(), x) for out, _ in results])


@pytest.mark.parametrize(
    ("name", "shapes", "options", "phrase"),
    [
        ("func", [(9, 2)] * 3, {}, "View it as [batch, tokens, heads, dim]"),
        ("func", [(1, 9, 3), (1, 9, 2), (1, 9, 2)], {}, "Pass a multiple"),
        ("func", [(1, 9, 2)] * 3, {"window_size": 5}, "window_size is 5"),
        ("func", [(1, 9, 2)] * 3, {"window_size": (1.5, 2)}, "window_size is"),
        ("func", [(1, 9, 2)] * 3, {"dropout_p": -0.1}, "dropout is"),
        ("func", [(1, 9, 2)] * 3, {"softcap": math.nan}, "softcap is"),
        ("qkvpacked_func", [(1, 9, 2, 3)], {}, "tokens, 3, heads"),
        ("kvpacked_func", [(1, 9, 2), (1, 9, 3, 2)], {}, "tokens, 2, heads"),
    ],
)
def test_bad_calls_are_refused(name, shapes, options, phrase):
    with refusal(foveal.InvalidArgumentError, phrase):
        getattr(flash_attn, f"flash_attn_{name}")(*halves("cpu", *shapes), **options)


def test_padding_does_not_hide_unequal_head_dims():
    [q], [k] = (halves("cpu", (1, 9, 2), dim=dim) for dim in (27, 29))
    with refusal(foveal.InvalidArgumentError, "same head dim"):
        flash_attn.flash_attn_func(q, k, k)


def test_unpadding_and_padding_undo_each_other(device):
    [x] = leaves(halves(device, (3, 4)))
    mask = integers(device, [[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]])
    rows, indices, starts, longest, used = bert_padding.unpad_input(x, mask)
    assert (indices.tolist(), longest) == ([0, 1, 9, 10, 11], 3)
    assert_same(
        (rows, starts, used),
        (x[mask.bool()], offsets(device, [2, 0, 3]), integers(device, [2, 0, 3])),
    )
    padded = bert_padding.pad_input(rows, indices, 3, 4)
    assert_same(padded, x * mask[..., None])
    assert_same(torch.autograd.grad(padded.sum(), x)[0], mask[..., None].expand_as(x).half())
    _, _, starts, longest, used = bert_padding.unpad_input(x, mask, 1 - mask)
    assert (starts.tolist(), longest, used.tolist()) == ([0, 4, 8, 12], 4, [2, 0, 3])
    assert_same(bert_padding.index_first_axis_residual(x, indices[:1]), (x[:1], x))
    with refusal(foveal.InvalidArgumentError, "Pass [3, 4]"):
        bert_padding.unpad_input(x, mask[:, :3])


def test_a_row_may_hold_several_sequences():
    [x] = halves("cpu", (2, 6))
    lengths = torch.tensor([[2, 3, 0, 0, 0, 0], [4, 0, 0, 0, 0, 0]])
    rows, indices, starts, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert indices.tolist() == [*itertools.chain(range(5), range(6, 10))]
    assert (starts.tolist(), longest) == ([0, 2, 5, 9], 4)
    assert_same(rows, x.flatten(0, 1)[indices])
