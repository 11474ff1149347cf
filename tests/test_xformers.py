"""xFormers' attention functions, on plain and quantised inputs."""

import math

import pytest
import torch

import foveal
from foveal.compat.xformers import ops
from foveal.compat.xformers.ops import fmha
from foveal.compat.xformers.ops.fmha import attn_bias as biases
from foveal.compat.xformers.ops.fmha.common import ScaledTensor, pack_fp8_tensorwise_per_head
from support.accuracy import assert_same
from support.caches import encode
from support.compat import (
    assert_near,
    assert_near_with_gradients,
    assert_same_lse,
    formula,
    halves,
    leaves,
)
from support.features import normal
from support.refusals import refusal

HEADS = {"BMK": (), "BMHK": (4,), "BMGHK": (2, 2)}


def operands(device, layout="BMHK", queries=20, keys=48):
    return halves(device, *[(2, tokens, *HEADS[layout]) for tokens in (queries, keys, keys)])


def expected_of(q, k, v, bias=None, scale=None):
    rows = (len(q), *(q.shape[2:-1] or [1]), q.shape[1])
    added = 0 if bias is None else bias.reshape(len(q), -1, *bias.shape[-2:])
    out, lse = formula(*[x.reshape(*x.shape[:2], -1, x.shape[-1]) for x in (q, k, v)], added, scale)
    return out.reshape(*q.shape[:-1], -1), lse.detach().view(rows)


@pytest.mark.parametrize("layout", HEADS)
def test_every_function_in_every_layout(device, layout):
    bias = torch.nn.Parameter(normal(device, 2, *HEADS[layout], 20, 48, dtype=torch.float16))
    inputs = [*leaves(operands(device, layout)), bias]
    expected, expected_lse = expected_of(*inputs, scale=0.3)
    out, lse = ops.memory_efficient_attention_forward_requires_grad(*inputs, scale=0.3)
    plain = ops.memory_efficient_attention_forward(*inputs, scale=0.3)
    assert not plain.requires_grad
    assert plain.is_contiguous()
    assert_near(plain, expected)
    assert_same_lse(lse, expected_lse)
    found = ops.memory_efficient_attention_backward(out, out, lse, *inputs, scale=0.3)
    wanted = torch.autograd.grad(expected, inputs[:3], out.double(), retain_graph=True)
    for pair in zip(found, wanted, strict=True):
        assert_near(*pair, percent=0.2)
    assert_near_with_gradients(ops.memory_efficient_attention(*inputs, scale=0.3), expected, inputs)


def test_the_bias_alone_may_need_a_gradient_and_output_dtype_holds():
    q, k, v = operands("cpu")
    [bias] = leaves([normal("cpu", 2, 4, 20, 48)])
    out = ops.memory_efficient_attention(q, k, v[..., :8], bias, output_dtype=torch.float32)
    assert out.dtype == torch.float32
    assert_near_with_gradients(out, expected_of(q, k, v[..., :8], bias)[0], [bias])


@pytest.mark.parametrize("layout", ["BMHK", "BMGHK"])
def test_expanded_heads_are_read_once_but_keep_their_own_gradients(device, layout):
    q, k, v = operands(device, layout, queries=1, keys=300)
    shared = [x[..., :1, :] for x in (k, v)]
    inputs = [q, *[x.expand_as(k) for x in shared]]
    native = foveal.attention(*[x.flatten(2, -2).transpose(1, 2) for x in (q, *shared)])
    compiled = torch.compile(ops.memory_efficient_attention, fullgraph=True, backend="aot_eager")
    for attend in (ops.memory_efficient_attention, compiled):
        for query in (q, q.transpose(2, -2).contiguous().transpose(2, -2)):
            assert_same(attend(query, *inputs[1:]), native.transpose(1, 2).view_as(q))
    out = ops.memory_efficient_attention(*leaves(inputs))
    assert_near_with_gradients(out, expected_of(*inputs)[0], inputs)


@pytest.mark.parametrize("shape", [(2, 0, 5), (2, 5, 0), (0, 5, 5)])
def test_empty_inputs_give_zeros(device, shape):
    batch, queries, keys = shape
    inputs = leaves(halves(device, (batch, queries, 2), *[(batch, keys, 2)] * 2))
    out = ops.memory_efficient_attention(*inputs)
    gradients = torch.autograd.grad(out.sum(), inputs)
    assert_same([out, *gradients], [torch.zeros_like(x) for x in (inputs[0], *inputs)])


def test_dropout_is_the_native_one(device):
    inputs = operands(device)
    torch.manual_seed(3)
    out = ops.memory_efficient_attention(*inputs, p=0.3)
    torch.manual_seed(3)
    assert_same(
        out.transpose(1, 2), foveal.attention(*[x.transpose(1, 2) for x in inputs], dropout=0.3)
    )
    for function in (
        ops.memory_efficient_attention_forward_requires_grad,
        fmha.memory_efficient_attention_partial,
    ):
        with refusal(NotImplementedError, "p=0"):
            function(*inputs, p=0.3)
    with refusal(NotImplementedError, "p=0"):
        ops.memory_efficient_attention_backward(out, out, out, *inputs, p=0.3)


@pytest.mark.parametrize(("layout", "parts"), [("BMHK", 2), ("BMGHK", 3), ("BMHK", 48)])
def test_partial_results_merge_with_gradients(device, layout, parts):
    q, k, v = inputs = leaves(operands(device, layout))
    pieces = zip(k.chunk(parts, 1), v.chunk(parts, 1), strict=True)
    outs, lses = zip(*[fmha.memory_efficient_attention_partial(q, *x) for x in pieces], strict=True)
    assert outs[0].dtype == torch.float32
    out, lse = fmha.merge_attentions(outs, lses, output_dtype=torch.float16)
    expected, expected_lse = expected_of(*inputs)
    assert_same_lse(lse.detach(), expected_lse)
    with torch.no_grad():
        stacked, nothing = fmha.merge_attentions(torch.stack(outs), torch.stack(lses), False)
    assert nothing is None
    assert_same(stacked.half(), out.detach())
    with refusal(ValueError, "write_lse=True"):
        fmha.merge_attentions(outs, lses, write_lse=False)
    with refusal(ValueError, "the same for every part"):
        fmha.merge_attentions(outs, [x[..., 1:] for x in lses])
    assert_near_with_gradients(out, expected, inputs)


def test_parts_that_saw_nothing_merge_to_nothing():
    parts = torch.full((2, 1, 3, 2, 8), math.nan), torch.full((2, 1, 2, 3), -math.inf)
    assert_same(fmha.merge_attentions(*parts), (torch.zeros(1, 3, 2, 8), parts[1][0]))


@pytest.mark.parametrize(("level", "percent"), [(0, 0.2), (1000, 0.2), (-65504, 1)])
def test_the_backward_function_takes_merged_results(device, level, percent):
    """As ring attention calls it. Far from 0, float32 rounds the scores by up to 0.4%."""
    q, k, v = inputs = leaves(operands(device))
    bias = torch.full((2, 4, 20, 48), level, dtype=torch.float16, device=device)
    out, lse = ops.memory_efficient_attention_forward_requires_grad(*inputs, bias)
    pieces = zip(k.chunk(2, 1), v.chunk(2, 1), bias.chunk(2, -1), strict=True)
    shares = [ops.memory_efficient_attention_backward(out, out, lse, q, *x) for x in pieces]
    dq, dk, dv = zip(*shares, strict=True)
    wanted = torch.autograd.grad(expected_of(*inputs)[0], inputs, out.double())
    for pair in zip((sum(dq), torch.cat(dk, 1), torch.cat(dv, 1)), wanted, strict=True):
        assert_near(*pair, percent)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("codes", ["int4", "int4x4", "e4m3"])
def test_rows_of_int32(device, codes, paged):
    q, *plain = halves("cpu", (1, 3, 2, 4), *[(1, 64, 2)] * 2)
    rows, fields = [], {}
    for i, name in enumerate("kv"):
        plain[i], words, pairs = encode(plain[i], codes, seed=1)
        words, pairs = words.view(torch.int32), pairs.view(torch.int32)
        row = words if codes == "e4m3" else torch.cat([pairs, words], dim=-1)
        rows.append(row.to(device)[:, :, :, None].expand(-1, -1, -1, 4, -1))
        if codes == "e4m3":
            fields[f"{name}_fp8_scale_shift"] = pairs.to(device).repeat(1, 1, 1, 4)
    bias = biases.BlockDiagonalPaddedKeysMask.from_seqlens([1, 2], 32, [20, 32], device=device)
    if paged:
        table = torch.tensor([[3, 0], [1, 2]], device=device)
        bias = bias.make_paged(table, 16, biases.PagedBlockDiagonalPaddedKeysMask)
    op = type("Op", (fmha.triton_splitk.FwOp_S4,), {"NUM_GROUPS": 4}) if codes == "int4x4" else None
    inp = fmha.triton_splitk.InputsFp8(q.to(device), *rows, bias, **fields)
    out = fmha._memory_efficient_attention_forward(inp, op)
    assert_near(
        out.cpu().flatten(2, 3), formula(q.flatten(2, 3), *plain, bias.materialize((3, 64)))[0]
    )
    if codes != "int4":
        with refusal(NotImplementedError, "NUM_GROUPS (1)"):
            ops.memory_efficient_attention(inp.query, *rows, bias)


def test_scaled_tensors(device):
    scales = [1 + normal(device, 2, 4).abs(), 0.5, torch.tensor(2.0)]
    codes = [x.to(torch.float8_e4m3fn) for x in operands(device)]
    packed = [
        pack_fp8_tensorwise_per_head(*x, torch.float32) for x in zip(codes, scales, strict=True)
    ]
    plain = [x.dequantize() for x in packed]
    assert type(plain[0]) is type(packed[0].unpack()[0]) is torch.Tensor
    assert_same(plain[0], codes[0].float() * scales[0][:, None, :, None])
    assert_same(plain[1], codes[1].float() / 2)
    out = ops.memory_efficient_attention_forward(*packed, op=fmha.flash3.FwOp)
    assert out.dtype == torch.bfloat16
    assert_near(out, formula(*plain)[0], percent=0.3)
    with refusal(NotImplementedError, "pack the result again"):
        ops.memory_efficient_attention(packed[0][:, :3], *packed[1:])
    packed[2] = ScaledTensor(codes[2], scales[2].to(device), torch.add, torch.float32)
    expected, _ = formula(*plain[:2], codes[2].float() + 2)
    assert_near(ops.memory_efficient_attention(*packed), expected, percent=0.3)
    with refusal(ValueError, "[2, 4]"):
        pack_fp8_tensorwise_per_head(codes[0], torch.ones(4), torch.float32)


def blocks(*lengths):
    return biases.BlockDiagonalMask.from_seqlens(*lengths, device="cpu")


def first_items(inputs):
    return {name: inputs[name][:1] for name in ("query", "key", "value")}


@pytest.mark.parametrize(
    ("layout", "change", "phrase"),
    [
        ("BMHK", lambda x: {"key": x["key"][0]}, "axes do not fit"),
        ("BMHK", lambda x: {"value": x["value"].float()}, "types differ"),
        ("BMHK", lambda x: {"value": x["value"].to("meta")}, "devices differ"),
        ("BMHK", lambda x: {"value": None}, "no tensor"),
        ("BMHK", lambda x: {n: x[n][:, :, :2] for n in ("key", "value")}, "expand()"),
        ("BMHK", lambda x: {"value": x["value"][:, 1:]}, "shapes differ"),
        ("BMHK", lambda x: {"p": math.nan}, "p is nan"),
        ("BMK", lambda x: {"attn_bias": torch.ones(20, 48)}, "to [2, 20, 48]"),
        ("BMGHK", lambda x: {"attn_bias": torch.ones(2, 4, 20, 48)}, "to [2, 2, 2, 20, 48]"),
        (
            "BMK",
            lambda x: {"attn_bias": biases.LowerTriangularFromBottomRightMask()},
            "needs heads",
        ),
        ("BMHK", lambda x: {"attn_bias": blocks([20], [48])}, "batch of 1"),
        ("BMHK", lambda x: {**first_items(x), "attn_bias": blocks([20], [49])}, "49 keys"),
        ("BMHK", lambda x: {**first_items(x), "attn_bias": blocks([20]).to("meta")}, "is on meta"),
        ("BMHK", lambda x: {"op": fmha.flash.FwOp}, "(forward, backward)"),
        ("BMHK", lambda x: {"op": (fmha.flash.BwOp, None)}, "AttentionFwOpBase"),
    ],
)
def test_bad_inputs_are_value_errors(layout, change, phrase):
    inputs = dict(zip(("query", "key", "value"), operands("cpu", layout), strict=True))
    with refusal(ValueError, phrase):
        ops.memory_efficient_attention(**inputs | change(inputs))


def test_calls_compile():
    inputs, bias = leaves([x[:1].clone() for x in operands("cpu")]), blocks([5, 15], [40, 8])

    def attend(q, k, v):
        pair = ops.MemoryEfficientAttentionFlashAttentionOp
        one_head = [ops.unbind(x, 2)[0] for x in (q, k, v)]
        causal = ops.memory_efficient_attention(*one_head, ops.LowerTriangularMask(), op=pair)
        return ops.memory_efficient_attention(q, k, v, bias) + causal[:, :, None]

    outs = [
        f(*inputs) for f in (attend, torch.compile(attend, fullgraph=True, backend="aot_eager"))
    ]
    assert_same(*outs)
    assert_same(*[torch.autograd.grad(out.sum(), inputs) for out in outs])
