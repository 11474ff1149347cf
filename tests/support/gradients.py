"""Gradients by autograd through the plain formula, and the promise that a kernel's must keep."""

import dataclasses
import math

import torch

import foveal
from foveal import _core
from foveal._yardstick import per_query_head
from support.accuracy import LSE_ROUNDING
from support.dropout import kept
from support.emulation import int8_operands
from support.features import normal
from support.sequences import sequences

TERMS = ("bias", "mask", "sinks")


@dataclasses.dataclass
class Results:
    out: torch.Tensor
    lse: torch.Tensor
    gradients: dict
    score_gradients: tuple = ()
    """Of each sequence, with the sinks' in one more column."""


def wide_type(dtype):
    return torch.bfloat16 if dtype.itemsize == 1 else dtype


def differentiable_terms(options):
    return {
        name: x
        for name in TERMS
        if isinstance(x := options.get(name), torch.Tensor) and x.is_floating_point()
    }


def output_gradient(q, v, dtype=None, seed=11):
    return normal(q.device, *q.shape[:3], v.shape[3], dtype=dtype or wide_type(q.dtype), seed=seed)


def _product(a, b):
    """As PyTorch's, with float32 sums in both passes, but also fast for float16 on a CPU."""
    sum_type = torch.promote_types(a.dtype, torch.float32)
    return (a.to(sum_type) @ b.to(sum_type)).to(a.dtype)


@torch.no_grad()
def _int8_products(sequence, seen):
    q, k, shift = int8_operands(sequence.q.float(), sequence.k.float().where(seen, 0), seen)
    return (q @ per_query_head(k, q).mT + shift).to(sequence.q.dtype)


def _attend(sequence, gains, precision):
    """Output, log-sum-exp, and the scores with the sinks in one more column."""
    q, seen, options = sequence.q, sequence.seen_keys(), sequence.options
    k, v = (per_query_head(x.where(seen, 0), q) for x in (sequence.k, sequence.v))
    products = _product(q, k.mT)
    if precision == "balanced":  # The gradient goes straight through to the unrounded Q and K.
        products = _int8_products(sequence, seen) + (products - products.detach())
    scores = sequence.scores(products, torch.arange(q.shape[2], device=q.device))
    sinks = q.new_full((), -math.inf)
    if options.sinks is not None:
        sinks = sequence.by_head(options.sinks, q.dtype)
    scores = torch.cat([scores, sinks.expand(*q.shape[:3], 1)], dim=3)
    empty = (scores == -math.inf).all(3, keepdim=True)
    finite = scores.masked_fill(empty, 0)
    weights = finite.softmax(3).masked_fill(empty, 0)[..., :-1]
    if gains is not None:
        weights = (weights * sequence.part_of(gains)).to(q.dtype)
    out = _product(weights, v)
    if options.v_scale is not None:
        out = out * sequence.by_head(options.v_scale, q.dtype)
    lse = finite.to(torch.promote_types(q.dtype, torch.float32)).logsumexp(3)
    return out, lse.masked_fill(empty[..., 0], -math.inf), scores


def by_formula(dtype, q, k, v, grad_out, grad_lse=None, *, precision="exact", **options):
    """With every operation in `dtype`. The terms keep their own types, unless that is float64.

    In "balanced", Q·K has the value that `emulate` gives it.
    """
    dropout, dropout_state = options.pop("dropout", 0), options.pop("dropout_state", None)
    terms = differentiable_terms(options)
    leaves = {name: x.to(dtype) for name, x in zip("qkv", (q, k, v), strict=True)}
    leaves |= {name: x.double() if dtype == torch.float64 else x for name, x in terms.items()}
    leaves = {name: x.detach().requires_grad_() for name, x in leaves.items()}
    gains = None
    if dropout:
        gains = kept((*q.shape[:3], k.shape[2]), dropout, dropout_state).double()
        gains *= 1 / (1 - dropout) if dropout < 1 else 0

    out = torch.zeros_like(grad_out, dtype=dtype, memory_format=torch.contiguous_format)
    lse = q.new_full(q.shape[:3], -math.inf, dtype=torch.float64)
    all_scores = []
    for sequence in sequences(**options | leaves):
        if sequence.q.numel():
            out[sequence.place], lse[sequence.place], scores = _attend(sequence, gains, precision)
            all_scores.append(scores)
    loss = (out * grad_out.to(dtype).nan_to_num()).sum()
    if grad_lse is not None:
        loss = loss + (lse.nan_to_num(neginf=0) * grad_lse.nan_to_num()).sum()
    found = torch.autograd.grad(loss, [*leaves.values(), *all_scores], materialize_grads=True)
    gradients = dict(zip(leaves, found, strict=False))
    return Results(out.detach(), lse.detach(), gradients, found[len(leaves) :])


def _backward_name(kernel, q, k, options):
    """The family's own, but for the calls that a tuned one is known to leave to the general one."""
    scores = (*q.shape[:3], k.shape[2])
    summed = any(
        name != "sinks" and x.numel() != math.prod(scores)
        for name, x in differentiable_terms(options).items()
    )
    tuned = q.dtype.itemsize == 2 and all(scores) and not (summed and options.get("deterministic"))
    return "general_backward" if kernel.is_tuned and not tuned else kernel.backward_name


def _adds_to_scores(options):
    mask = options.get("mask")
    if isinstance(mask, foveal.PreparedMask):
        mask = mask._mask
    elif isinstance(mask, foveal.BlockMask):
        mask = mask.blocks
    return options.get("bias") is not None or (mask is not None and mask.dtype != torch.bool)


def _has_room_for_int8_scores(kernel, q, v):
    """In 99 KiB of shared memory, K may be 192 channels wide, or V 128."""
    cramped = kernel.family == "mma" and _core.gpus()[0].shared_memory_bytes <= 99 << 10
    return not cramped or q.shape[3] <= 192 or v.shape[3] <= 128


def backward_precision(kernel, q, k, v, **options):
    """What the backward pass of this call must run in. `by_kernel` asserts that it does."""
    repeats_int8_scores = (
        kernel.precision != "exact"
        and _backward_name(kernel, q, k, options) != "general_backward"
        and not (kernel.is_tuned and _adds_to_scores(options))
        and _has_room_for_int8_scores(kernel, q, v)
    )
    return "balanced" if repeats_int8_scores else "exact"


def by_kernel(kernel, q, k, v, grad_out, grad_lse=None, **options):
    """Through autograd, or for FP8 inputs by the explicit call."""
    terms = differentiable_terms(options)
    leaves = dict(zip("qkv", (q, k, v), strict=True)) | terms
    if q.dtype.itemsize > 1:
        leaves = {name: x.detach().requires_grad_() for name, x in leaves.items()}
    out, lse = kernel(**options | leaves, return_lse=True)

    arguments = (grad_out, q, k, v, out.detach(), lse.detach())
    explicit = {name: x for name, x in options.items() if name != "out_dtype"}
    explicit |= {"grad_lse": grad_lse, "terms": list(terms), **kernel.backward_forcing}
    explanation = foveal.explain_backward(*arguments, **explicit)
    assert explanation.kernel == _backward_name(kernel, q, k, options), explanation
    assert explanation.precision == backward_precision(kernel, q, k, v, **options), explanation
    if q.dtype.itemsize == 1:
        found = foveal.attention_backward(*arguments, **explicit)
        return Results(out, lse, {name: getattr(found, name) for name in leaves})
    roots = [(out, grad_out)] if grad_lse is None else [(out, grad_out), (lse, grad_lse)]
    found = torch.autograd.grad(
        [root for root, _ in roots], list(leaves.values()), [gradient for _, gradient in roots]
    )
    return Results(out.detach(), lse.detach(), dict(zip(leaves, found, strict=True)))


def _largest(x):
    return x.abs().max().item() if x.numel() else 0.0


def _typical_sum(score_gradients, name, gradient):
    """How large an element of a term's gradient is, if what it sums has random signs."""
    columns = slice(-1, None) if name == "sinks" else slice(-1)
    norm = math.hypot(*(x[..., columns].norm().item() for x in score_gradients))
    return norm / math.sqrt(max(1, gradient.numel()))


def assert_gradients_accurate(
    gradients, q, k, v, grad_out, grad_lse=None, *, precision="exact", **options
):
    """The worst element errs at most twice as much as plain PyTorch's, or thrice in dQ and dK.

    `precision` is the backward pass's. In "balanced", plain PyTorch has INT8 scores too.
    Two roundings are allowed besides. Weights are recomputed from a float32 log-sum-exp. And a
    term's gradient may be a single long sum, in which plain PyTorch can be right by luck. So with
    INT8 scores, its error there counts as no less than is typical of a sum of its own errors.
    Returns the float64 results and the plain ones.
    """
    options = {name: x for name, x in options.items() if name not in ("out_dtype", "deterministic")}
    dtype = wide_type(q.dtype)
    expected = by_formula(torch.float64, q, k, v, grad_out, grad_lse, **options)
    plain = by_formula(dtype, q, k, v, grad_out, grad_lse, precision=precision, **options)
    weight_rounding = LSE_ROUNDING * max(1, _largest(expected.lse.nan_to_num(neginf=0)))
    for name, gradient in gradients.items():
        wanted = expected.gradients[name]
        assert gradient.shape == wanted.shape, name
        plain_error = _largest(plain.gradients[name] - wanted)
        assert math.isfinite(plain_error), f"plain PyTorch's d{name} is no measure on these inputs"
        allowed = (3 if name in ("q", "k") else 2) * plain_error
        allowed += weight_rounding * _largest(wanted)
        if name in TERMS:
            summands = _typical_sum(expected.score_gradients, name, wanted)
            allowed += max(torch.finfo(dtype).eps, weight_rounding) * summands
        if name in TERMS and precision == "balanced":
            errors = map(torch.sub, plain.score_gradients, expected.score_gradients)
            allowed += 2 * max(0, _typical_sum(errors, name, wanted) - plain_error)
        error = _largest(gradient - wanted)
        assert error <= allowed, (
            f"d{name}: error {error:.3g} where {allowed:.3g} is allowed; plain PyTorch's is "
            f"{plain_error:.3g}, and the largest element is {_largest(wanted):.3g}"
        )
    return expected, plain


def check_gradients(kernel, q, k, v, grad_out=None, grad_lse=None, **options):
    """Runs both passes, asserts the promise, and returns the gradients by name."""
    if grad_out is None:
        grad_out = output_gradient(q, v, options.get("out_dtype"))
    found = by_kernel(kernel, q, k, v, grad_out, grad_lse, **options)
    precision = backward_precision(kernel, q, k, v, **options)
    expected, plain = assert_gradients_accurate(
        found.gradients, q, k, v, grad_out, grad_lse, precision=precision, **options
    )
    if options.get("dropout") and kernel.precision == "exact":  # `Kernel.check` knows no dropout.
        allowed = 2 * _largest(plain.out - expected.out) + LSE_ROUNDING * _largest(expected.out)
        assert _largest(found.out - expected.out) <= allowed
    return found.gradients
