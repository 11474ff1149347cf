"""Estimates how one attention call of Wan 14B at 720p scales over H100s, from a single GPU.

It times the work of one rank, whose transfers become local copies, and adds what the counted bytes
would take at the links' published rates.
"""

from __future__ import annotations

import argparse
import collections
import functools
import statistics
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import foveal

NODE_GPUS = 8
NVLINK_BYTES_PER_MS = 450e6
INFINIBAND_BYTES_PER_MS = 50e6
RING_AND_ULYSSES = [(1, 1), (1, 8), (8, 1), (2, 8), (4, 8), (8, 8), (64, 1)]


def echo(sent: collections.Counter[int], operations: Sequence[Any]) -> list[Any]:
    """With even shares, a rank receives tensors like those that it sends."""
    sends = [x for x in operations if x.op is dist.isend]
    for send, receive in zip(sends, [x for x in operations if x.op is dist.irecv], strict=True):
        receive.tensor.copy_(send.tensor)
        sent[send.peer] += send.tensor.nbytes
    return []


def copy_to_all(parts: list[torch.Tensor], own: torch.Tensor, group: object) -> None:
    for part in parts:
        part.copy_(own)


def measure(qkv: torch.Tensor, ring: int, ulysses: int, precision: Any) -> tuple[float, float]:
    """The milliseconds of one rank's work, and of the whole call."""
    sent: collections.Counter[int] = collections.Counter()
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ring * ulysses)
    q, k, v = (foveal.distributed.shard(x).contiguous() for x in qkv)
    times = []
    with mock.patch.multiple(
        dist, batch_isend_irecv=functools.partial(echo, sent), all_gather=copy_to_all
    ):
        for _ in range(4):
            sent.clear()
            start = time.perf_counter()
            out = foveal.distributed.attention(q, k, v, ulysses=ulysses, precision=precision)
            out[0, 0, 0, 0].item()
            times.append(1000 * (time.perf_counter() - start))
    dist.destroy_process_group()

    work = statistics.median(times[1:])
    all_to_all = sum(size for peer, size in sent.items() if peer < ulysses)
    slowest_link = NVLINK_BYTES_PER_MS if ring * ulysses <= NODE_GPUS else INFINIBAND_BYTES_PER_MS
    round_the_ring = (sent.total() - all_to_all) / slowest_link
    return work, max(work, round_the_ring + work / ring) + all_to_all / NVLINK_BYTES_PER_MS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=75_600)
    parser.add_argument("--heads", type=int, default=40)
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    shape = (3, 1, options.heads, options.tokens, 128)
    qkv = torch.randn(shape, dtype=torch.bfloat16, device=options.device)
    print("GPUs  ring  ulysses  exact: work  estimate  fast: work  estimate (ms)")
    for ring, ulysses in RING_AND_ULYSSES:
        times = [x for p in ("exact", "fast") for x in measure(qkv, ring, ulysses, p)]
        print(f"{ring * ulysses:4}{ring:6}{ulysses:9}", *(f"{x:10.1f}" for x in times))


if __name__ == "__main__":
    main()
