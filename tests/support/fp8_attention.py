"""FP8 attention and its statistics in float64, from the descaled operands."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from foveal._yardstick import per_query_head
from support.dropout import kept


class Expected(NamedTuple):
    out: torch.Tensor
    row_max: torch.Tensor
    peaks: torch.Tensor
    gradients: tuple
    bias_gradient: torch.Tensor | None
    product_amax: float
    rounded_gradients: Callable
    """From round(weights) and round(product gradients) to what FP8 products would give."""


def relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def _visible(q, k, causal=False, mask=None, key_lengths=None, cu_seqlens=None):
    query, key = [torch.arange(x.shape[2], device=q.device) for x in (q, k)]
    visible = torch.ones(len(q), 1, len(query), len(key), dtype=torch.bool, device=q.device)
    if cu_seqlens is not None:
        pair = cu_seqlens if isinstance(cu_seqlens, tuple) else (cu_seqlens, cu_seqlens)
        own, other = [
            torch.searchsorted(x.long(), i, right=True)
            for x, i in zip(pair, (query, key), strict=True)
        ]
        visible &= (own[:, None] == other) & (other < len(pair[1]))
        query, key = query - pair[0][own - 1], key - pair[1][other - 1]
    if causal:
        visible &= key <= query[:, None] + (
            len(key) - len(query) if causal == "bottom_right" else 0
        )
    if key_lengths is not None:
        visible &= key < key_lengths.view(-1, 1, 1, 1)
    return visible if mask is None else visible & mask


def expected(
    q,
    k,
    v,
    grad_out,
    *,
    scale=None,
    bias=None,
    bias_before_scale=False,
    dropout=0,
    dropout_state=None,
    **masks,
):
    q, k, v = [x.double().requires_grad_() for x in (q, k, v)]
    scale = q.shape[3] ** -0.5 if scale is None else scale
    products = q @ per_query_head(k, q).mT
    scores, leaves = scale * products, [products, q, k, v]
    if bias is not None:
        leaves.append(bias.double().requires_grad_())
        scores = scores + leaves[-1] * (scale if bias_before_scale else 1)
    visible = _visible(q, k, **masks)
    blind = ~visible.any(-1, keepdim=True)
    scores = scores.masked_fill(~visible, -math.inf)
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    gains = kept(weights.shape, dropout, dropout_state) / (1 - dropout) if dropout else 1
    out = (weights * gains) @ per_query_head(v, q)
    of_products, *gradients = torch.autograd.grad(out, leaves, grad_out.double())

    def rounded_gradients(round_weights, round_products):
        kept_weights = round_weights(weights.detach() * (gains != 0)) * gains
        again = (q @ per_query_head(k, q).mT, kept_weights @ per_query_head(v, q))
        return torch.autograd.grad(
            again, (q, k, v), (round_products(of_products), grad_out.double())
        )

    return Expected(
        out.detach(),
        scores.detach().amax(-1),
        weights.detach().amax(-1),
        tuple(gradients[:3]),
        None if bias is None else gradients[3],
        of_products.abs().max().item(),
        rounded_gradients,
    )
