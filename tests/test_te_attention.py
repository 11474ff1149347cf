"""Transformer Engine's fused attention calls, against float64 for one sequence at a time."""

import itertools
import math

import pytest
import torch

from foveal.compat import transformer_engine as te
from support.features import normal, offsets
from support.fp8 import E4M3, E5M2, saturated, scalar
from support.fp8_attention import expected, relative_error
from support.kernels import TUNED
from support.refusals import refusal

HEADS, SPARE = 2, 5  # Tokens after the last sequence.
SCALES = {"qkv": 30, "o": 100, "do": 1e10, "dp": 1e10, "dqkv": 3e9}
FORWARD = ("d_scale_qkv", "q_scale_s", "q_scale_o", "amax_s", "amax_o")
BACKWARD = ("d_scale_qkv", "d_scale_s", "d_scale_o", "d_scale_do", "q_scale_s", "q_scale_dp")
BACKWARD += ("q_scale_dqkv", "amax_dp", "amax_dqkv")


class Case:
    """With `key_lengths`, K and V are packed apart from Q."""

    def __init__(self, device, dtype, lengths, key_lengths=None, dim=64, **options):
        self.is_fp8, self.dtype, self.options = dtype == E4M3, dtype, options
        self.kind = te.DType.kFloat8E4M3 if self.is_fp8 else te.TE_DType[dtype]
        self.lengths = [lengths, key_lengths] if key_lengths else [lengths]
        shapes = [(), (2,)] if key_lengths else [(3,)]
        self.operands = [
            self.store(
                "qkv", normal(device, sum(sizes) + SPARE, *parts, HEADS, dim, seed=len(parts))
            )
            for sizes, parts in zip(self.lengths, shapes, strict=True)
        ]
        self.d_o = self.store(
            "do",
            (1e-7 if self.is_fp8 else 1) * normal(device, sum(lengths) + SPARE, HEADS, dim, seed=4),
        )
        self.longest = [max(sizes) + 3 for sizes in self.lengths]
        self.bias = None
        if "bias_type" in options:
            shape = (1, HEADS, self.longest[0], self.longest[-1])
            self.bias = normal(device, *shape, dtype=torch.bfloat16 if self.is_fp8 else dtype)
        self.scalars = {
            name: scalar(device, self._first_value(name)) for name in FORWARD + BACKWARD
        }
        self.sizes = [*self.longest, *[offsets(device, sizes) for sizes in self.lengths]]
        self.suffix = "kvpacked" if key_lengths else "qkvpacked"

    @staticmethod
    def _first_value(name):
        scale = SCALES.get(name.rpartition("_")[2], 64)
        return 0 if name.startswith("amax") else scale if name.startswith("q_") else 1 / scale

    def format_of(self, role):
        return E5M2 if role.startswith("d") else E4M3

    def store(self, role, x):
        if not self.is_fp8:
            return x.to(self.dtype)
        return saturated(x * SCALES[role], self.format_of(role)).view(torch.uint8)

    def read(self, role, x):
        return x.view(self.format_of(role)).double() / SCALES[role] if self.is_fp8 else x.double()

    def given(self, names):
        return {name: self.scalars[name] for name in names if self.is_fp8} | self.options

    def forward(self, is_training=True, **changes):
        call = getattr(te, f"fused_attn_fwd_{self.suffix}")
        options = self.given(FORWARD) | {"bias": self.bias} | changes
        return call(is_training, *self.sizes, *self.operands, self.kind, **options)

    def backward(self, o, aux, **changes):
        call = getattr(te, f"fused_attn_bwd_{self.suffix}")
        options = self.given(BACKWARD) | changes
        return call(*self.sizes, *self.operands, o, self.d_o, self.kind, aux, **options)

    def by_sequence(self, role, tensors):
        """For each sequence its q, k and v, or whichever of them the tensors hold."""
        parts = []
        for x, sizes in zip(tensors, self.lengths, strict=False):
            x = self.read(role, x)[:-SPARE]
            parts += [
                part.transpose(0, 1)[None].split(sizes, 2)
                for part in (x.unbind(1) if x.ndim == 4 else [x])
            ]
        return list(zip(*parts, strict=True))

    def references(self):
        gradients = self.by_sequence("do", [self.d_o])
        for (q, k, v), (d_o,) in zip(
            self.by_sequence("qkv", self.operands), gradients, strict=True
        ):
            yield expected(
                q,
                k,
                v,
                d_o,
                scale=self.options.get("attn_scale"),
                causal=self.options.get("attn_mask_type") == "causal",
                bias=None if self.bias is None else self.bias[:, :, : q.shape[2], : k.shape[2]],
                bias_before_scale=self.options.get("bias_type") == "pre_scale_bias",
            )


def with_rounded_dp(device, error):
    """Hopper rounds dP to E5M2 and S to E4M3, as upstream does. The first costs more: 5.3%."""
    return math.hypot(error, 0.053) if (device, TUNED) == ("cuda", "hopper") else error


def joined(tensors):
    return torch.cat([x.flatten() for x in tensors])


@pytest.mark.parametrize("dtype", [E4M3, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("key_lengths", [None, [150, 30, 77]], ids=["qkv", "kv"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"attn_mask_type": "causal", "dim": 128},
        {"attn_mask_type": "no_mask", "bias_type": "pre_scale_bias", "attn_scale": 0.2},
        {"attn_mask_type": "causal", "bias_type": "post_scale_bias"},
    ],
    ids=["padding", "causal", "pre", "post"],
)
def test_both_passes(device, dtype, key_lengths, options):
    case = Case(device, dtype, [70, 1, 140], key_lengths, **options)
    references = list(case.references())
    o, aux = case.forward()
    gradients = case.backward(o, aux)
    assert torch.is_tensor(gradients) == (key_lengths is None and case.bias is None)
    gradients = [gradients] if torch.is_tensor(gradients) else gradients
    # Rounding costs 2.65% in E4M3 and 5.3% in E5M2. A GPU may round weights and V to E4M3 too.
    out_error, gradient_error, weight_error = (
        (0.05, 0.07, 0.07) if case.is_fp8 else (4e-3, 8e-3, 1e-4)
    )

    exact_o = joined(x.out for x in references)
    assert relative_error(joined(x for (x,) in case.by_sequence("o", [o])), exact_o) < out_error
    row_max, z_inv, *biases, rng_state = aux
    assert biases == ([] if case.bias is None else [case.bias])
    te.check_rng_state(rng_state)
    for stats, name in ((row_max, "row_max"), (z_inv, "peaks")):
        te.check_stats(stats, 3, HEADS, 143)
        for own, reference in zip(stats, references, strict=True):
            exact = getattr(reference, name)[0]
            torch.testing.assert_close(
                own[:, : exact.shape[1], 0].double(),
                exact,
                rtol=weight_error,
                atol=weight_error * (name == "row_max"),
            )

    d_bias = gradients.pop() if biases else None
    actual = case.by_sequence("dqkv", gradients)
    for i in range(3):
        exact = joined(x.gradients[i] for x in references)
        allowed = (
            with_rounded_dp(device, gradient_error) if case.is_fp8 and i < 2 else gradient_error
        )
        assert relative_error(joined(x[i] for x in actual), exact) < allowed
    for x, like in zip([o, *gradients], [case.d_o, *case.operands], strict=True):
        assert (x.shape, x.dtype, x.is_contiguous()) == (like.shape, like.dtype, True)
        assert not x[-SPARE:].any()
    if biases:
        exact = torch.zeros_like(case.bias, dtype=torch.float64)
        for x in references:
            exact[:, :, : x.bias_gradient.shape[2], : x.bias_gradient.shape[3]] += x.bias_gradient
        assert d_bias.dtype == case.bias.dtype
        assert relative_error(d_bias, exact) < gradient_error
    if case.is_fp8:
        amaxes = {
            "amax_s": max(x.peaks.max().item() for x in references),
            "amax_o": exact_o.abs().max().item(),
            "amax_dp": max(x.product_amax for x in references),
            "amax_dqkv": joined(itertools.chain(*[x.gradients for x in references]))
            .abs()
            .max()
            .item(),
        }
        found = {name: case.scalars[name].item() for name in amaxes}
        assert found == pytest.approx(amaxes, rel=gradient_error, abs=0)


@pytest.mark.parametrize(
    "options", [{}, {"bias_type": "post_scale_bias"}], ids=["packed", "padded"]
)
def test_dropout_follows_rng_state(device, options):
    case = Case(device, E4M3, [90], dropout=0.3, **options)
    o, aux = case.forward()
    (q, k, v), (d_o,) = (
        case.by_sequence("qkv", case.operands)[0],
        case.by_sequence("do", [case.d_o])[0],
    )
    bias = None if case.bias is None else case.bias[:, :, :90, :90]
    reference = expected(q, k, v, d_o, bias=bias, dropout=0.3, dropout_state=aux[-1])
    assert relative_error(case.by_sequence("o", [o])[0][0], reference.out) < 0.05
    d_qkv = case.backward(o, aux)
    (actual,) = case.by_sequence("dqkv", [d_qkv[0] if options else d_qkv])
    assert max(map(relative_error, actual, reference.gradients)) < with_rounded_dp(device, 0.07)
    assert not torch.equal(case.forward()[0], o)

    inference, aux = case.forward(is_training=False)
    assert torch.equal(inference, case.forward(dropout=0.0)[0])
    te.check_rng_state(*aux)
    assert not case.read("o", case.forward(dropout=1.0)[0]).any()


def test_the_scale_of_dp_counts_on_hopper_and_that_of_s_nowhere(device):
    case = Case(device, E4M3, [600])
    o, aux = case.forward()
    exact = next(case.references()).gradients
    stale = {"q_scale_s": scalar(device, 1), "q_scale_dp": scalar(device, 1)}
    ((dq, dk, dv),) = case.by_sequence("dqkv", [case.backward(o, aux, **stale)])
    assert relative_error(dv, exact[2]) < 0.07
    is_lost = (device, TUNED) == ("cuda", "hopper")  # dP is about 1e-9.
    assert (not dq.any(), not dk.any()) == (is_lost, is_lost)


def test_a_generator_repeats_a_call(device):
    case = Case(device, torch.float16, [20], dropout=0.5)
    first, second = [
        case.forward(rng_gen=torch.Generator(device).manual_seed(3))[0] for _ in range(2)
    ]
    assert torch.equal(first, second)


@pytest.mark.gpu
def test_each_call_advances_a_gpus_generator():
    case, generator = Case("cuda", torch.float16, [97]), torch.Generator("cuda").manual_seed(3)
    states = [case.forward(rng_gen=generator)[1][-1].tolist() for _ in range(2)]
    assert states == [[3, 0], [3, 80]]  # 100 * 100 / 128, rounded up to a multiple of 4.


@pytest.mark.parametrize(
    "options", [{}, {"bias_type": "post_scale_bias"}], ids=["packed", "padded"]
)
def test_empty_sequences(device, options):
    case = Case(device, E4M3, [0, 9, 4], [5, 7, 0], **options)
    o, aux = case.forward()
    d_q, d_kv, *_ = case.backward(o, aux)
    for x in (case.read("o", o), case.read("dqkv", d_q)):
        assert x[:9].isfinite().all()
        assert not x[9:].any()
    assert not case.read("dqkv", d_kv)[:5].any()
    assert (aux[0][2] == -math.inf).all()
    assert not aux[1][2].any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{}, {"bias_type": "post_scale_bias"}], ids=["packed", "padded"]
)
def test_on_a_gpu_too_long_a_sequence_gives_nan(options):
    case = Case("cuda", E4M3, [9, 20], **options)
    case.sizes[1][2] += 4
    d_qkv = case.backward(*case.forward())
    d_qkv = case.read("dqkv", d_qkv[0] if options else d_qkv)
    assert d_qkv[:9].isfinite().all()
    assert d_qkv[9:].isnan().any()


def test_failed_checks_raise_assertion_error():
    case, wide = Case("cpu", E4M3, [9, 4]), Case("cpu", torch.float16, [9, 4])
    o, aux = Case("cpu", E4M3, [9, 4]).forward()
    bias = torch.zeros(1, HEADS, 12, 12)
    for call, phrase in [
        (lambda: case.forward(amax_s=None), "amax_s is needed"),
        (lambda: case.forward(q_scale_o=torch.ones(2)), "one float32"),
        (lambda: wide.forward(amax_o=torch.ones(1)), "only for FP8"),
        (lambda: case.forward(bias=bias), "bias_type"),
        (
            lambda: case.forward(bias=bias[..., 1:].clone(), bias_type="pre_scale_bias"),
            "[1, 2, 12, 12]",
        ),
        (lambda: case.forward(bias=bias.byte(), bias_type="pre_scale_bias"), "FP8 bias"),
        (lambda: case.forward(attn_mask_type="window"), "attn_mask_type is 'window'"),
        (lambda: case.forward(qkv_layout="kv_interleaved"), "'qkv_interleaved'"),
        (lambda: case.forward(dropout=2), "dropout is 2"),
        (lambda: case.backward(o, None), "aux_ctx_tensors"),
        (lambda: case.backward(o[1:], aux), "[17, 2, 64]"),
        (
            lambda: te.fused_attn_fwd_qkvpacked(True, 8, wide.sizes[1], *wide.operands, wide.kind),
            "longer",
        ),
        (lambda: te.check_tensor(o.mT), "contiguous"),
        (lambda: te.check_qkv(o, o.dtype), "[tokens, 3, heads, dim]"),
        (lambda: te.check_kv(case.operands[0], o.dtype), "[tokens, 2, heads, dim]"),
        (lambda: te.check_q(o, torch.float16), "torch.float16"),
        (lambda: te.check_cu_seqlens(case.sizes[1].long()), "torch.int32"),
    ]:
        with refusal(AssertionError, phrase):
            call()
    assert not any(x.item() for name, x in case.scalars.items() if name.startswith("amax"))
