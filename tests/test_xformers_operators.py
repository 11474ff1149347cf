"""xFormers' operator classes, a user's own operators, and the records that they pass."""

import math

import pytest
import torch

from foveal.compat.xformers.ops import fmha
from foveal.compat.xformers.ops.fmha import attn_bias as biases
from foveal.compat.xformers.ops.fmha import common
from support.accuracy import assert_same
from support.compat import assert_near, assert_near_with_gradients, formula, halves, leaves
from support.features import normal
from support.refusals import refusal


class Doubling(common.AttentionFwOpBase):
    """Not attention, so that it shows when it runs."""

    NAME = "doublingF"
    SUPPORTED_DEVICES = frozenset(["cpu"])
    SUPPORTED_DTYPES = frozenset([torch.float16])
    SUPPORTED_MAX_K = 32
    SUPPORTED_ATTN_BIAS_TYPES = (type(None), torch.Tensor)
    IS_DETERMINISTIC = False

    @classmethod
    def apply(cls, inp, needs_gradient):
        out = 2 * inp.query
        lse = torch.zeros_like(out[..., 0], dtype=torch.float32).transpose(1, 2)
        return out, common.Context(lse, out) if needs_gradient else None


class DoublingBackward(common.AttentionBwOpBase):
    NAME = "doublingB"
    SUPPORTED_DEVICES, SUPPORTED_DTYPES = Doubling.SUPPORTED_DEVICES, Doubling.SUPPORTED_DTYPES
    SUPPORTED_MAX_K = 32
    SUPPORTED_ATTN_BIAS_TYPES = Doubling.SUPPORTED_ATTN_BIAS_TYPES

    @classmethod
    def apply(cls, ctx, inp, grad):
        return common.Gradients(2 * grad, inp.key, -inp.value)


class Wrapped(fmha.flash.FwOp):
    @classmethod
    def apply(cls, inp, needs_gradient):
        assert inp.query.ndim == 4
        return super().apply(inp, needs_gradient)


@pytest.mark.parametrize("heads", [(), (2,)], ids=["BMK", "BMHK"])
def test_a_users_operators_run(heads):
    q, k, v = inputs = leaves(halves("cpu", *[(2, 9, *heads)] * 3))
    out = fmha.memory_efficient_attention(*inputs, op=(Doubling, DoublingBackward))
    assert_same(out, 2 * q)
    assert_same(fmha.memory_efficient_attention_forward(*inputs, op=Doubling), out.detach())
    assert_same(torch.autograd.grad(out.sum(), inputs), (torch.full_like(q, 2), k, -v))
    bias = torch.zeros(2, *heads, 9, 9, requires_grad=True)
    with refusal(ValueError, "doublingB", "no gradient for a bias"):
        fmha.memory_efficient_attention(*inputs, bias, op=(Doubling, DoublingBackward))


def test_a_users_forward_operator_trains_with_our_backward_one(device):
    bias = normal(device, 2, 9, 9, dtype=torch.float16)
    inputs = leaves([*halves(device, *[(2, 9)] * 3), bias])
    out = fmha.memory_efficient_attention(*inputs, op=(Wrapped, None))
    expected, _ = formula(*[x[:, :, None] for x in inputs[:3]], bias[:, None])
    assert_near_with_gradients(out, expected[:, :, 0], inputs)

    results = []
    for op in (None, (Wrapped, None)):
        torch.manual_seed(0)
        out = fmha.memory_efficient_attention(*inputs, p=0.3, op=op)
        results.append([out, *torch.autograd.grad(out, inputs, out.detach())])
    for pair in zip(*results, strict=True):
        assert_near(*pair)
    _, lse = fmha.memory_efficient_attention_partial(*inputs, op=Wrapped)
    with refusal(NotImplementedError, "gradient of the log-sum-exp"):
        lse.sum().backward()


def test_every_failed_check_is_listed():
    q = torch.ones(1, 4, 1, 1, 80)[..., ::2]
    inp = common.Inputs(
        q, q, q[..., :8], biases.LowerTriangularMask(), 0.1, 1.0, torch.float16, True
    )
    torch.use_deterministic_algorithms(True)
    try:
        reasons = Doubling.not_supported_reasons(inp)
    finally:
        torch.use_deterministic_algorithms(False)
    phrases = "differ above float32 Lower output_dtype partial dropout scale groups stride determin"
    assert [x in reason for x, reason in zip(phrases.split(), reasons, strict=True)] == [True] * 11
    assert not Doubling.supports(inp)
    assert all(op.supports(inp) for op in fmha.ALL_FW_OPS + fmha.ALL_BW_OPS)
    assert Doubling.shape_not_supported_reasons(1, 1, 32, 32) == []
    with refusal(ValueError, "doublingF", "no dropout"):
        fmha.memory_efficient_attention(q, q, q, p=0.1, op=(Doubling, None))


def test_a_subclass_may_narrow_one_of_ours():
    narrow = type("Narrow", (fmha.flash.FwOp,), {"SUPPORTED_MAX_K": 16})
    with refusal(ValueError, "above 16"):
        fmha.memory_efficient_attention(*halves("cpu", *[(1, 9)] * 3), op=(narrow, None))


def test_our_operators_answer_from_the_kernel_table(device):
    x = torch.ones(1, 4, 1, 600, device=device)
    for op in fmha.ALL_FW_OPS + fmha.ALL_BW_OPS:
        assert op.is_available()
        assert op.OPERATOR_CATEGORY == "memory_efficient_attention"
        reasons = " ".join(op.not_supported_reasons(common.Inputs(x, x, x)))
        assert ("above its limit of 512" in reasons) if device == "cuda" else not reasons
    flags = torch.ones(1, 1, 4, 4, dtype=torch.bool, device=device)
    [reason] = fmha.flash.FwOp.not_supported_reasons(common.Inputs(x, x, x, flags))
    assert "bias is bool" in reason


def test_a_call_that_nothing_runs_names_each_operator():
    x = torch.ones(1, 4, 1, 8, dtype=torch.float64)
    with refusal(NotImplementedError, *[op.NAME for op in fmha.ALL_FW_OPS], "float64"):
        fmha.memory_efficient_attention(x, x, x)
    with refusal(ValueError, fmha.flash.FwOp.NAME, "float64"):
        fmha.memory_efficient_attention_forward(x, x, x, op=fmha.flash.FwOp)
    custom = type("Custom", (biases.LowerTriangularMask,), {})()
    with refusal(NotImplementedError, "Custom"):
        fmha.memory_efficient_attention(*[x.float()] * 3, custom)


def test_dropout_ties_the_backward_operator():
    inputs = leaves(halves("cpu", *[(1, 9)] * 3))
    with refusal(ValueError, "matching pair"):
        fmha.memory_efficient_attention(
            *inputs, p=0.1, op=fmha.MemoryEfficientAttentionCutlassFwdFlashBwOp
        )
    assert fmha.memory_efficient_attention(
        *inputs, p=0.1, op=fmha.MemoryEfficientAttentionCutlassOp
    ).requires_grad


@pytest.mark.parametrize("heads", [(2,), (2, 1)], ids=["BMHK", "BMGHK"])
def test_the_log_sum_exp_of_blocks_is_packed_or_padded(device, heads):
    inputs = (
        *halves(device, *[(1, 12, *heads)] * 3),
        biases.BlockDiagonalMask.from_seqlens([5, 7], device=device),
    )
    forward = fmha.memory_efficient_attention_forward_requires_grad
    (out, packed), (_, padded) = forward(*inputs), forward(*inputs, op=fmha.cutlass.FwOp)
    assert (packed.shape, padded.shape) == ((1, *heads, 12), (2, *heads, 7))
    assert_same(torch.cat([padded[:1, ..., :5], padded[1:]], dim=-1), packed)

    def backward(lse, op=None):
        return fmha.memory_efficient_attention_backward(out, out, lse, *inputs, op=op)

    wider = common.Context(padded, out).get_padded_lse(32)
    for lse, op in ((padded, None), (wider, fmha.cutlass.BwOp)):
        assert_same(backward(lse, op), backward(packed, fmha.flash.BwOp))
    with refusal(ValueError, "needs a packed lse"):
        backward(padded, fmha.flash.BwOp)
    with refusal(ValueError, "lse has shape"):
        backward(packed[..., :11])


def test_the_helpers_of_inputs():
    x = torch.ones(3, 2, 5, 16)
    inp = common.Inputs(x[0], x[1], x[2, ..., :4], torch.ones(2, 5, 5))
    assert (inp.device, inp.scale_float, inp.nbytes) == (x.device, 0.25, x.nbytes)
    assert [y.shape[2:] for y in inp.get_qkv_in_bmghk()] == [(1, 1, 16), (1, 1, 16), (1, 1, 4)]
    assert inp.normalize_bmhk() == (2, 5, 4)
    assert (inp.query.shape, inp.attn_bias.shape) == ((2, 5, 1, 16), (2, 1, 5, 5))
    assert common.Inputs(x, x, x).get_qkv_in_bmghk()[0].shape == (3, 2, 1, 5, 16)
    for given, partial, expected in (
        (x.half(), False, x.half()),
        (x.half(), True, x),
        (x.double(), True, x.double()),
    ):
        assert (
            common.Inputs(given, given, given, is_partial=partial).get_output_dtype()
            == expected.dtype
        )


def test_padding_the_log_sum_exp_leaves_it_alone():
    context = common.Context(torch.zeros(1, 2, 2, 4), torch.zeros(1, 3, 2, 2, 8))
    assert context.get_padded_lse(3)[0, 0, 0].tolist() == [0] * 4 + [math.inf] * 2
    assert context.get_padded_lse(4, force_pad_inf=True)[0, 1, 1].tolist() == [0] * 3 + [math.inf]
    assert not context.lse.any()


def test_the_helpers_for_layouts():
    x = normal("cpu", 6, 5, 16)
    assert_same(common.bmk2bmhk(x, 3)[1, :, 2], x[5])
    assert_same(common.bmk2bmhk(x[None], 3), x[None])
    for tensor, count in ((x, 0), (x[..., :12], 1), (torch.ones(4, 9)[:, :8], 1), (x[..., ::2], 1)):
        common.check_lastdim_alignment_stride1(reasons := [], "x", tensor, 8)
        assert len(reasons) == count
