"""Gradients by autograd through the plain formula, and the promise that a kernel's must keep."""

import dataclasses
import math

import torch

import foveal
from foveal._yardstick import per_query_head
from support.accuracy import LSE_ROUNDING
from support.dropout import kept
from support.features import normal
from support.sequences import sequences

TERMS = ("bias", "mask", "sinks")


@dataclasses.dataclass
class Results:
    out: torch.Tensor
    lse: torch.Tensor
    gradients: dict
    score_norms: dict = None
    """The Euclidean norm of all the gradients that each term sums."""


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


def _attend(sequence, gains):
    """Output, log-sum-exp, and the scores with the sinks in one more column."""
    q, seen, options = sequence.q, sequence.seen_keys(), sequence.options
    k, v = (per_query_head(x.where(seen, 0), q) for x in (sequence.k, sequence.v))
    scores = sequence.scores(_product(q, k.mT), torch.arange(q.shape[2], device=q.device))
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


def by_formula(dtype, q, k, v, grad_out, grad_lse=None, dropout=0, dropout_state=None, **options):
    """With every operation in `dtype`. The terms keep their own types, unless that is float64."""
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
            out[sequence.place], lse[sequence.place], scores = _attend(sequence, gains)
            all_scores.append(scores)
    loss = (out * grad_out.to(dtype).nan_to_num()).sum()
    if grad_lse is not None:
        loss = loss + (lse.nan_to_num(neginf=0) * grad_lse.nan_to_num()).sum()
    found = torch.autograd.grad(loss, [*leaves.values(), *all_scores], materialize_grads=True)

    def norm(columns):
        return math.hypot(*(x[..., columns].double().norm().item() for x in found[len(leaves) :]))

    norms = {name: norm(slice(-1, None) if name == "sinks" else slice(-1)) for name in terms}
    return Results(out.detach(), lse.detach(), dict(zip(leaves, found, strict=False)), norms)


def _backward_name(kernel, q, k, out, options):
    """The family's own, but for the calls that Hopper's is known to leave to the general one."""
    scores = (*q.shape[:3], k.shape[2])
    summed = any(
        name != "sinks" and x.numel() != math.prod(scores)
        for name, x in differentiable_terms(options).items()
    )
    tuned = (
        q.dtype == out.dtype
        and max(q.shape[3], out.shape[3]) <= 128
        and all(scores)
        and not (summed and options.get("deterministic"))
    )
    return "general_backward" if kernel.family == "hopper" and not tuned else kernel.backward_name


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
    assert explanation.kernel == _backward_name(kernel, q, k, out, options), explanation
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


def assert_gradients_accurate(gradients, q, k, v, grad_out, grad_lse=None, **options):
    """The worst element errs at most twice as much as plain PyTorch's, or thrice in dQ and dK.

    Two roundings are allowed besides. Weights are recomputed from a float32 log-sum-exp. And a
    term's gradient may be a single long sum, in which plain PyTorch can be right by luck.
    Returns the float64 results and the plain ones.
    """
    options = {name: x for name, x in options.items() if name not in ("out_dtype", "deterministic")}
    dtype = wide_type(q.dtype)
    expected, plain = (
        by_formula(x, q, k, v, grad_out, grad_lse, **options) for x in (torch.float64, dtype)
    )
    weight_rounding = LSE_ROUNDING * max(1, _largest(expected.lse.nan_to_num(neginf=0)))
    for name, gradient in gradients.items():
        wanted = expected.gradients[name]
        assert gradient.shape == wanted.shape, name
        plain_error = _largest(plain.gradients[name] - wanted)
        assert math.isfinite(plain_error), f"plain PyTorch's d{name} is no measure on these inputs"
        allowed = (3 if name in ("q", "k") else 2) * plain_error
        allowed += weight_rounding * _largest(wanted)
        if name in TERMS:
            summands = expected.score_norms[name] / math.sqrt(max(1, wanted.numel()))
            allowed += max(torch.finfo(dtype).eps, weight_rounding) * summands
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
    expected, plain = assert_gradients_accurate(
        found.gradients, q, k, v, grad_out, grad_lse, **options
    )
    if options.get("dropout") and kernel.precision == "exact":  # `Kernel.check` knows no dropout.
        allowed = 2 * _largest(plain.out - expected.out) + LSE_ROUNDING * _largest(expected.out)
        assert _largest(found.out - expected.out) <= allowed
    return found.gradients
