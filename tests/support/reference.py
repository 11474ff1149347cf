"""Attention with every feature, by the plain formula in float64."""

import torch

from foveal._yardstick import per_query_head, softmax_terms
from support.sequences import over_sequences


def _attend(sequence):
    q, seen = sequence.q.double(), sequence.seen_keys()
    k, v = (per_query_head(x.double().where(seen, 0), q) for x in (sequence.k, sequence.v))
    for rows in sequence.row_chunks():
        weights, row_max = softmax_terms(sequence.scores(q[:, :, rows] @ k.mT, rows))
        row_sum = weights.sum(-1, keepdim=True)
        # Only an empty row sums to less than 1.
        yield weights @ v / row_sum.clamp(min=1), (row_max + row_sum.log()).squeeze(-1)


def reference(q, k, v, **options):
    """Output and log-sum-exp."""
    return over_sequences(_attend, torch.float64, q, k, v, **options)
