"""Each precision in plain PyTorch. Their errors are the measure of a kernel's."""

import torch

from foveal._yardstick import per_query_head, score_chunks, softmax_terms

INT8_MAX = 127
E4M3_MAX = 448
QUERY_BLOCK = 128
KEY_BLOCK = 64


def _step(largest, largest_code):
    return torch.where(largest > 0, largest / largest_code, 1.0)


def _through_int8(x, block_tokens):
    tokens = x.shape[2]
    padded = torch.nn.functional.pad(x, (0, 0, 0, -tokens % block_tokens))
    blocks = padded.unflatten(2, (-1, block_tokens))
    step = _step(blocks.abs().amax((3, 4), keepdim=True), INT8_MAX)
    return ((blocks / step).round() * step).flatten(2, 3)[:, :, :tokens]


def _through_e4m3(x, step):
    return (x / step).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).float() * step


def emulate(q, k, v, precision, *, scale=None, causal=False):
    """Output in the input type and log-sum-exp in float32.

    exact:    P is rounded to the input type, as in FlashAttention.
    balanced: also, K is centred, and Q and K are INT8 with a scale a block, as in SageAttention 1.
    fast:     also, V is E4M3 with a scale a channel and P is E4M3, as in SageAttention 2. Rows are
              divided by the sum of the rounded P.
    """
    dtype = q.dtype
    scale = q.shape[3] ** -0.5 if scale is None else scale
    if causal == "top_left":
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    q, k, v = q.float(), per_query_head(k, q).float(), per_query_head(v, q).float()

    lse_of_mean = 0
    if precision != "exact":
        key_mean = k.mean(2, keepdim=True)
        lse_of_mean = (q @ key_mean.mT).squeeze(-1) * scale
        q, k = _through_int8(q, QUERY_BLOCK), _through_int8(k - key_mean, KEY_BLOCK)
    if precision == "fast":
        v = _through_e4m3(v, _step(v.abs().amax(2, keepdim=True), E4M3_MAX))

    outs, lses = [], []
    for scores in score_chunks(q, k, scale, causal):
        weights, row_max = softmax_terms(scores)
        if precision == "fast":
            rounded = weights = _through_e4m3(weights, 1 / E4M3_MAX)
        else:
            rounded = weights.to(dtype).float()
        row_sum = weights.sum(-1, keepdim=True)
        outs.append(rounded @ v / row_sum.where(row_sum > 0, 1.0))
        lses.append((row_max + row_sum.log()).squeeze(-1))
    return torch.cat(outs, dim=2).to(dtype), torch.cat(lses, dim=2) + lse_of_mean
