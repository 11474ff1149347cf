"""Dropout's mask in plain PyTorch, from the generator's definition in docs/training.md."""

import torch

WORD = 0xFFFFFFFF


def philox(counter, key, rounds=7):
    """Philox 4x32 on int64 tensors, whose products wrap round."""
    (a, b, c, d), (low, high) = counter, key
    for _ in range(rounds):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b = (second >> 32 & WORD) ^ b ^ low, second & WORD
        c, d = (first >> 32 & WORD) ^ d ^ high, first & WORD
        low, high = (low + 0x9E3779B9) & WORD, (high + 0xBB67AE85) & WORD
    return a, b, c, d


def state(device, seed=0x1234_5678_9ABC_DEF0, offset=-0x0FED_CBA9_8765_4321):
    return torch.tensor([seed, offset], device=device)


def kept(shape, dropout, dropout_state):
    """Boolean [batch, heads, queries, keys]."""
    batch, heads, queries, keys = shape
    seed, offset = dropout_state.tolist()
    runs = -(-keys // 32)
    head, query, draw = torch.meshgrid(
        *(torch.arange(n, device=dropout_state.device) for n in (batch * heads, queries, 4 * runs)),
        indexing="ij",
    )
    words = philox(
        (query, draw, head, offset & WORD),
        (seed & WORD, (seed >> 32 ^ offset >> 32 ^ 0x666F7665) & WORD),
    )
    threshold = int(dropout * 2**16 + 0.5)
    keep = torch.stack([half >= threshold for x in words for half in (x & 0xFFFF, x >> 16)], dim=-1)
    by_key = keep.view(batch, heads, queries, runs, 4, 4, 2).transpose(4, 5)
    return by_key.flatten(3)[..., :keys]
